"""Readings that are rejected before any estimate, because no state of the grid could give them."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from scipy import sparse

from gridinv.bad_data import most_rejected
from gridinv.errors import listing
from gridinv.inference.statuses import Cause
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.readings.frozen import frozen, stalled
from gridinv.readings.units import unit_faults, unproven
from gridinv.trained.parameters import ModelParameters

# A column is judged as a whole from this many snapshots on, by this many spread through it.
FEWEST_JUDGED, _JUDGED = 8, 48
# No overload or reverse flow takes a power this many standard deviations from its mean,
_POWER_RANGE = 25.0
# though a lone customer's may go this many times as far,
_CUSTOMERS_RANGE = 4.0
# and no live bus is this far from its usual voltage, besides what the domains explain.
_VOLTAGE_RANGE_PU = 0.35
DEAD_PU = 0.5
"""A voltmeter that reads less shows no supply."""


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
        distrusted: Rows whose estimate cannot be trusted however well it fits, and why.
        in_order: Each row follows the last in time.
        never_heard: The readings of meters that have been absent or frozen from the start.
    """

    kept: Reals
    rejected: list[tuple[Indices, Indices, Reason]] = field(default_factory=list)
    distrusted: list[tuple[Indices, Cause]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    in_order: bool = True
    never_heard: Flags = np.False_  # type: ignore[assignment]

    def reject(self, mask: Flags, reason: Reason) -> None:
        if not mask.any():
            return
        rows, sensors = np.nonzero(mask & ~np.isnan(self.kept))
        self.kept = self.kept if self.rejected else self.kept.copy()
        self.kept[rows, sensors] = np.nan
        self.rejected.append((rows, sensors, reason))

    def reject_columns(self, columns: list[int], reason: Reason, rows: Flags | None = None) -> None:
        """With many columns at fault, the others cannot be trusted either.

        With `rows`, it only lists those readings: the search has dealt with them.
        """
        named = np.isin(np.arange(self.kept.shape[1]), columns)
        if rows is None:
            self.reject(np.broadcast_to(named, self.kept.shape), reason)
        else:
            own, sensors = np.nonzero(rows[:, None] & named & ~np.isnan(self.kept))
            self.rejected.append((own, sensors, reason))
        if len(columns) > most_rejected(len(named)):
            self.distrust(
                np.ones(len(self.kept), dtype=bool) if rows is None else rows, Cause.COLUMNS
            )

    def restore(self, rows: Indices, sensors: Flags, *reasons: Reason) -> None:
        """Take back the rejections that a hypothesis has accounted for."""
        for k, (own, columns, reason) in enumerate(self.rejected):
            if reason in reasons:
                still = ~(np.isin(own, rows) & sensors[columns])
                self.rejected[k] = own[still], columns[still], reason

    def distrust(self, rows: Flags, cause: Cause) -> None:
        if rows.any():
            self.distrusted.append((np.flatnonzero(rows), cause))

    @property
    def suspect_rows(self) -> Indices:
        return np.unique(
            np.concatenate([np.zeros(0, dtype=int), *(own for own, _ in self.distrusted)])
        )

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
    reach[params.own_meters.sensors] *= _CUSTOMERS_RANGE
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

    def __call__(
        self,
        readings: Reals,
        untimely: Flags | None = None,
        held: Flags | None = None,
        timed: bool = False,
        stuck: Flags | None = None,
        in_order: bool = True,
    ) -> Screened:
        """
        Args:
            untimely: As `Wiring` gives it.
            timed: The snapshots have dates and times, so they are a recording.
            held, stuck, in_order: As in `Context`.
        """
        screened = Screened(readings, in_order=in_order)
        judged = in_order and len(readings) >= FEWEST_JUDGED
        if untimely is not None:
            screened.reject(untimely, Reason.CLOCK)
        if judged:
            self._units(screened)
        wild = (screened.kept < self._low) | (screened.kept > self._high)
        if wild.any():
            self._out_of_range(screened, wild)
        if stuck is not None:
            screened.reject(stuck, Reason.FROZEN)
            screened.distrust(np.asarray(stuck.all(1)), Cause.STALLED)
        elif in_order and len(readings) > 2:
            self._stuck(
                screened, readings if held is None else np.where(held, np.nan, readings), timed
            )
        if judged and screened.rejected:
            self._never_heard(screened)
        return screened

    def _never_heard(self, screened: Screened) -> None:
        """A frozen meter's first value is a reading."""
        if (mask := screened.mask(Reason.ABSENT, Reason.FROZEN)) is None:
            return
        mask &= (~np.isnan(screened.kept)).cumsum(0) <= 1
        screened.never_heard = mask & (unheard := mask.sum(0) >= FEWEST_JUDGED - 1)
        if unheard.any():
            names = (repr(self._params.sensors[k].name) for k in np.flatnonzero(unheard))
            screened.notes.append(
                f"The meters {listing(names)} are absent or frozen from the first snapshot on. "
                "Those readings were rejected, and the statuses do not count that."
            )

    def _stuck(self, screened: Screened, readings: Reals, timed: bool) -> None:
        params = self._params
        if params.positions.any():
            readings = np.where(params.positions, np.nan, readings)
        unit = np.abs(params.recorded_as[1])
        screened.reject(frozen(readings, self._coarsest, unit), Reason.FROZEN)
        if (repeats := stalled(readings, self._coarsest, unit, timed)).any():
            screened.reject(np.broadcast_to(repeats[:, None], readings.shape), Reason.FROZEN)
            screened.distrust(repeats, Cause.STALLED)
            screened.notes.append(
                "Every reading repeats that of the snapshot before for a stretch, as when a link "
                "stalls. The repeats are not readings, and have no estimate."
            )

    def _out_of_range(self, screened: Screened, wild: Flags) -> None:
        dead = wild & self._voltmeters & (screened.kept < DEAD_PU)
        if dead.any():
            screened.reject(self._absent(screened, dead), Reason.ABSENT)
        screened.reject(dead, Reason.DEAD)
        screened.reject(wild, Reason.RANGE)

    def _absent(self, screened: Screened, dead: Flags) -> Flags:
        """A working meter on a dead bus reads noise. One that is not there reads a fixed value."""
        readings, sites = screened.kept, self._params.sites
        alive = self._voltmeters & (readings >= DEAD_PU)
        fixed, same = readings == 0, (readings[1:] == readings[:-1]) & screened.in_order
        fixed[1:] |= same
        fixed[:-1] |= same
        at = sparse.eye_array(sites.max() + 1, format="csr")[sites]

        def at_the_same_bus(mask: Flags) -> Flags:
            return (mask @ at @ at.T) > 0

        absent = (
            dead & fixed & ~at_the_same_bus(alive | (dead & ~fixed)) & alive.any(1, keepdims=True)
        )
        measured = ~self._params.positions
        blank = ~np.nan_to_num(readings[:, measured]).any(1, keepdims=True)  # a logger's fill
        return absent | ((at_the_same_bus(absent) | blank) & (readings == 0) & measured)

    def _units(self, screened: Screened) -> None:
        params, some = self._params, some_rows(screened.kept)
        faults = unit_faults(
            some, params.sensors, params.stats.typical, params.stats.spread, params.grid
        )
        for k in unproven(faults, some, params.sensors):
            del faults[k]
            screened.notes.append(idle_note(params.sensors[k].name))
        if faults:
            screened.reject_columns(list(faults), Reason.UNIT)
        screened.notes += [f"{fault} Its readings were rejected." for fault in faults.values()]


def idle_note(name: str) -> str:
    return (
        f"Sensor {name!r} never reads as much as its std_dev. Either its load is next to nothing, "
        "or its unit is 1,000 times too small. The readings were used as given."
    )


def some_rows(readings: np.ndarray, most: int = _JUDGED) -> np.ndarray:
    """A few snapshots from all times of day: multiples of the golden ratio fall into no rhythm."""
    places = np.arange(most) * (5**0.5 - 1) / 2 % 1
    return readings if len(readings) <= most else readings[(places * len(readings)).astype(int)]
