"""Readings that are rejected before any estimate, because no state of the grid could give them."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from gridinv.bad_data import most_rejected
from gridinv.inference.statuses import Cause
from gridinv.inference.supply import DEAD_PU, Supply
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.readings.frozen import frozen, stalled
from gridinv.readings.units import unit_faults, unproven
from gridinv.trained.parameters import ModelParameters

# A column is judged as a whole from this many snapshots on, by this many spread through it.
FEWEST_JUDGED, _JUDGED = 8, 48
# No overload or reverse flow takes a power this many standard deviations from its mean,
_POWER_RANGE = 25.0
# and no live bus is this far from its usual voltage, besides what the domains explain.
_VOLTAGE_RANGE_PU = 0.35


class Reason(IntEnum):
    """Why a reading was rejected."""

    OUTLIER = 0
    RANGE = 1
    FROZEN = 2
    UNIT = 3
    SIGN = 4
    DEAD = 5
    ABSENT = 6
    CLOCK = 7
    SWAP = 8


@dataclass
class Screened:
    """What is left of some readings.

    Attributes:
        kept: The readings, with NaN in place of those rejected.
        rejected: Arrays of the rows, the sensors and the reasons.
        doubts: Rows whose estimate cannot be trusted however well it fits, and why.
        in_order: Each row follows the last in time.
        reversed: The sensors that are used as given, though their sign may be flipped.
    """

    kept: Reals
    rejected: list[tuple[Indices, Indices, Reason]] = field(default_factory=list)
    doubts: list[tuple[Indices, Cause]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    in_order: bool = True
    reversed: list[int] = field(default_factory=list)

    def reject(self, mask: Flags, reason: Reason) -> None:
        if not mask.any():
            return
        rows, sensors = np.nonzero(mask & ~np.isnan(self.kept))
        self.kept = self.kept if self.rejected else self.kept.copy()
        self.kept[rows, sensors] = np.nan
        self.rejected.append((rows, sensors, reason))

    def reject_columns(self, columns: list[int], reason: Reason) -> None:
        """With many columns at fault, the others cannot be trusted either."""
        if columns:
            named = np.isin(np.arange(self.kept.shape[1]), columns)
            self.reject(np.broadcast_to(named, self.kept.shape), reason)
            many = len(columns) > most_rejected(len(named))
            self.doubt(np.full(len(self.kept), many), Cause.COLUMNS)

    def doubt(self, rows: Flags, cause: Cause) -> None:
        if rows.any():
            self.doubts.append((np.flatnonzero(rows), cause))

    @property
    def doubtful(self) -> Indices:
        return np.unique(np.concatenate([np.zeros(0, dtype=int), *(own for own, _ in self.doubts)]))

    def mask(self, *reasons: Reason) -> Flags | None:
        """The readings rejected for some reasons, if there are any."""
        if not (parts := [own[:2] for own in self.rejected if own[2] in reasons]):
            return None
        mask = np.zeros(self.kept.shape, dtype=bool)
        for cells in parts:
            mask[cells] = True
        return mask


def possible_range(params: ModelParameters) -> tuple[Reals, Reals]:
    """The least and the most that each sensor could read."""
    voltmeters = params.voltmeters
    reach = _POWER_RANGE * (params.stats.spread + params.stats.noise)
    reach[voltmeters] = _VOLTAGE_RANGE_PU + 3 * params.stats.spread[voltmeters]
    reach[[sensor.quantity.is_angle for sensor in params.sensors]] = np.inf
    reach[params.positions] = np.inf
    low, high = params.stats.typical - reach, params.stats.typical + reach
    low[voltmeters] = low[voltmeters].clip(max=1 - _VOLTAGE_RANGE_PU)
    high[voltmeters] = high[voltmeters].clip(min=1 + _VOLTAGE_RANGE_PU)
    return low, high


class Screen:
    """Checks readings against the range that the model expects of each sensor."""

    def __init__(self, params: ModelParameters) -> None:
        self._params = params
        self._voltmeters = params.voltmeters
        self._low, self._high = possible_range(params)
        self._coarsest = np.maximum(params.stats.noise, [s.std_dev for s in params.sensors])
        self._supply = Supply(params)

    def __call__(
        self,
        readings: Reals,
        untimely: Flags | None = None,
        held: Flags | None = None,
        timed: bool = False,
    ) -> Screened:
        """The readings are in time order.

        Args:
            untimely: As `Wiring` gives it.
            held: The values that only repeat a reading, as their meter gave no new one.
            timed: The snapshots have dates and times, so they are a recording.
        """
        screened = Screened(readings)
        if untimely is not None:
            screened.reject(untimely, Reason.CLOCK)
        if len(readings) >= FEWEST_JUDGED:
            self._units(screened)
        wild = (screened.kept < self._low) | (screened.kept > self._high)
        if wild.any():
            self._out_of_range(screened, wild)
        if len(readings) > 2:
            self._stuck(
                screened, readings if held is None else np.where(held, np.nan, readings), timed
            )
        return screened

    def each(self, readings: Reals, untimely: Flags | None) -> Screened:
        """For snapshots that say nothing of each other."""
        screened = Screened(readings, in_order=False)
        if untimely is not None:
            screened.reject(untimely, Reason.CLOCK)
        self._out_of_range(screened, (screened.kept < self._low) | (screened.kept > self._high))
        return screened

    def _stuck(self, screened: Screened, readings: Reals, timed: bool) -> None:
        params = self._params
        if params.positions.any():
            readings = np.where(params.positions, np.nan, readings)
        unit = np.abs(params.recorded_as[1])
        screened.reject(frozen(readings, self._coarsest, unit), Reason.FROZEN)
        if (repeats := stalled(readings, self._coarsest, unit, timed)).any():
            screened.reject(np.broadcast_to(repeats[:, None], readings.shape), Reason.FROZEN)
            screened.doubt(repeats, Cause.STALLED)
            screened.notes.append(
                "Every reading repeats that of the snapshot before for a stretch, as when a link "
                "stalls. The repeats are not readings, and have no estimate."
            )

    def _out_of_range(self, screened: Screened, wild: Flags) -> None:
        dead = wild & self._voltmeters & (screened.kept < DEAD_PU)
        if dead.any():
            screened.reject(self._supply(screened.kept, dead, screened.in_order), Reason.ABSENT)
        screened.reject(dead, Reason.DEAD)
        screened.reject(wild, Reason.RANGE)

    def _units(self, screened: Screened) -> None:
        params, some = self._params, some_rows(screened.kept)
        faults = unit_faults(
            some, params.sensors, params.stats.typical, params.stats.spread, params.grid
        )
        for k in unproven(faults, some, params.sensors):
            del faults[k]
            screened.notes.append(idle_note(params.sensors[k].name))
        screened.reject_columns(list(faults), Reason.UNIT)
        screened.notes += [f"{fault} Its readings were rejected." for fault in faults.values()]


def idle_note(name: str) -> str:
    return (
        f"Sensor {name!r} never reads as much as its std_dev. Either its load is next to nothing, "
        "or its unit is 1,000 times too small. The readings were used as given."
    )


def some_rows(readings: np.ndarray) -> np.ndarray:
    """A few snapshots from all times of day: multiples of the golden ratio fall into no rhythm."""
    places = np.arange(_JUDGED) * (5**0.5 - 1) / 2 % 1
    return readings if len(readings) <= _JUDGED else readings[(places * len(readings)).astype(int)]
