"""Recorded readings, made ready for a comparison."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gridinv.api import ReadingSource, load_readings
from gridinv.engines.answer import Batch
from gridinv.errors import ReadingError
from gridinv.inference.step import Context
from gridinv.model.model import Model
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.readings.times import seconds, time_order


@dataclass(frozen=True)
class Recording:
    """Snapshots in time order.

    Attributes:
        sound: The readings in pandapower's units with `Wiring` undone, and NaN for those that are
            absent, frozen, dead or out of range. Outliers stay.
        doubtful: Whether so much was rejected that a snapshot is `suspect`.
        marks: Equal for two snapshots with the same time, if they have times, and voltages.
    """

    sound: Reals
    doubtful: Flags
    marks: Indices

    @classmethod
    def read(
        cls, model: Model, source: ReadingSource, notes: list[str], **options: Any
    ) -> "Recording":
        params = model.params
        time, values = load_readings(source, params.sensors, params.grid, notes, **options)
        if not len(values):
            raise ReadingError("The readings have no rows. Give at least one snapshot.")
        order = time_order(time)
        values, at = values[order], seconds(time[order])
        voltages = values[:, [sensor.quantity.is_voltmeter for sensor in params.sensors]]
        marks = pd.DataFrame(voltages.astype(np.float32)).assign(time=0 if at is None else at)
        screened = model.estimator.screen(Batch(values), Context(at))[1]
        notes += screened.notes
        doubtful = np.isin(np.arange(len(values)), screened.suspect_rows)
        return cls(screened.kept, doubtful, pd.util.hash_pandas_object(marks, False).to_numpy())

    def __len__(self) -> int:
        return len(self.sound)

    def sample(self, most: int) -> "Recording":
        """One snapshot from each of `most` equal stretches, at a place that follows no rhythm."""
        if len(self) <= most:
            return self
        ends = np.arange(most + 1) * len(self) // most
        rows = np.random.default_rng(0).integers(ends[:-1], ends[1:])
        return Recording(self.sound[rows], self.doubtful[rows], self.marks[rows])

    def shared_with(self, other: "Recording") -> int:
        """How many of the snapshots the other has too."""
        return int((np.isin(self.marks, other.marks) & np.isfinite(self.sound).any(1)).sum())
