"""Readings that have been aligned into snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gridinv.errors import listing
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.sensors import Sensor


@dataclass(frozen=True, eq=False)
class Readings:
    """Aligned readings. The arrays are (snapshots, sensors).

    Attributes:
        values: NaN where missing. In the sensors' own units until `scaled`, as `align` does.
        added_std: The noise that each value has besides its meter's, as it was not taken
            at its snapshot's time. It is in the sensor's own unit, and never NaN. None is none.
        held: Whether alignment repeated the value, so that it is no sign of a frozen meter.
        notes: What the user should know of the alignment.
    """

    time: pd.Index
    values: Reals
    added_std: Reals | None = None
    held: Flags | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Indices | Flags | slice) -> "Readings":
        added_std = None if self.added_std is None else self.added_std[rows]
        held = None if self.held is None else self.held[rows]
        return Readings(self.time[rows], self.values[rows], added_std, held, self.notes)

    def scaled(self, sensors: Sequence[Sensor]) -> "Readings":
        """With new values, in pandapower's units."""
        scale = [sensor.scale for sensor in sensors]
        return replace(self, values=np.multiply(self.values, scale, order="C"))

    def simultaneous(self, sensors: Sequence[Sensor]) -> "Readings":
        """Only the values of their snapshot's own time, for what cannot weigh added noise."""
        loose = np.zeros(self.values.shape, dtype=bool)
        if self.held is not None:
            loose |= self.held & np.array([not sensor.quantity.is_position for sensor in sensors])
        if self.added_std is not None:
            loose |= self.added_std > [sensor.std_dev / sensor.scale for sensor in sensors]
        values, notes = np.where(loose, np.nan, self.values), self.notes
        if len(lost := np.flatnonzero(2 * loose.sum(0) > np.isfinite(self.values).sum(0))):
            names = [sensors[k].name for k in lost.tolist()]
            notes += (
                f"Most snapshots have no reading of their own time from "
                f"{listing(names)}, and held values are not used here. "
                "To use these sensors, give their interval as --every (every=).",
            )
        return Readings(self.time, values, notes=notes)


def joined(parts: Sequence[Readings]) -> Readings:
    """One after another, without their notes."""

    def stacked(name: str, kind: type) -> np.ndarray | None:
        arrays = [getattr(part, name) for part in parts]
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, parts, strict=True)
        return np.concatenate(
            [np.zeros(p.values.shape, kind) if a is None else a for a, p in pairs]
        )

    if len(parts) == 1:
        return replace(parts[0], notes=())
    values = np.concatenate([part.values for part in parts])
    time = parts[0].time.append([part.time for part in parts[1:]])
    return Readings(time, values, stacked("added_std", float), stacked("held", bool))
