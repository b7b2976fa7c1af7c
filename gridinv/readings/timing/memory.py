"""What readings that come one by one have shown so far. Its size is fixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.sensors import Sensor
from gridinv.readings.frozen import frozen, stalled
from gridinv.readings.timing.drift import Drift
from gridinv.readings.timing.registers import Registers
from gridinv.readings.units import ENERGIES

# Rows that frozen meters are judged on: more than the repeats that any meter is allowed unproven.
_WINDOW = 384
# A run that was found harmless is judged again when it is an eighth longer, or after these rows.
_REVIEW = 96
_WITNESSES = 3  # other meters, which show that the grid moves
# A reading stamped up to this long after a snapshot's time is not later data.
_SLACK_S = 60.0
_RISES = 3  # from beyond what an interval could hold, by no more than it could: a register


class Recalled(NamedTuple):
    """A snapshot's readings, as one row of `Readings` in the sensors' own units.

    Attributes:
        frozen: The readings of frozen meters, or None if there are none.
        stalled: All are, as the link repeats one row.
    """

    values: Reals
    added_std: Reals | None
    frozen: Flags | None = None
    stalled: bool = False


class Memory:
    """Holds each sensor's last reading, and watches for frozen meters.

    Args:
        spread: `SensorStatistics.spread`.
        noise: Each column's standard deviation, in its own unit.
    """

    def __init__(self, sensors: Sequence[Sensor], spread: Reals, noise: Reals) -> None:
        self._drift, self._registers = Drift(sensors, spread), Registers(sensors, spread)
        self._positions = np.array([sensor.quantity.is_position for sensor in sensors])
        self._interval = np.array([sensor.interval for sensor in sensors])
        self._instants = ~self._positions & (self._interval == 0)
        self._slow = bool(self._interval.any())
        self._counters = np.array(
            [s.unit in ENERGIES and s.cumulative is not False for s in sensors]
        )
        self._repeats = _Repeats(noise, self._positions)
        self._clock = np.array([-np.inf, np.inf])  # the latest time, and the snapshots' length
        self._behind = np.zeros(len(sensors), dtype=bool)
        self._counts = np.full((2, len(sensors)), np.nan)  # each register's last reading and time
        self._rises = np.array([_RISES * bool(sensor.cumulative) for sensor in sensors])

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """All of its state. Writing into them restores an earlier one."""
        own = ("_clock", "_behind", "_counts", "_rises")
        named = {name[1:]: getattr(self, name) for name in own}
        return named | {"drift": self._drift.table} | self._repeats.arrays

    def recall(
        self, now: float | None, values: Reals, given: Flags | None, stamps: Reals | None = None
    ) -> Recalled:
        """Take some readings, and give all that is known at their time.

        Args:
            now: In seconds. Without it, only positions are held.
            values: NaN for a sensor that has none.
            given: The sensors that were heard from, or None for all. The others are held.
            stamps: The readings' own times, if they are not `now`.
        """
        latest = float(self._clock[0])
        if now is None:
            now, given, again = max(latest, 0.0), None, False
        else:
            again = now == latest
        if now < latest:
            self._set_back(now, np.isfinite(values))
        elif now > latest:
            self._clock[0], self._behind[:] = now, False
        at = now if stamps is None else stamps
        if self._slow:
            values = self._energies(values, at)
            steps = (now - self._drift.past.stamp)[self._instants & np.isfinite(values)]
            if (steps := steps[steps > 0]).size:
                self._clock[1] = steps.min()
        self._drift.step(values, at)
        missing = np.isnan(values)
        stuck = self._repeats.add(values, missing, again)
        if not (self._slow or missing.any()):
            return Recalled(values, None, *stuck)
        past = self._drift.past
        age = now - past.stamp
        held = (
            missing
            & (age > -_SLACK_S)
            & (self._positions if given is None else self._positions | ~given)
        )
        values = np.where(held, past.value, values)
        if not self._slow and given is None:
            return Recalled(values, None, *stuck)
        variance = self._drift.after(past, np.where(held & ~self._positions & (age > 0), age, 0))
        values[np.isnan(variance)] = np.nan
        if self._slow:
            loose = np.maximum(1 - self._clock[1] / np.maximum(self._interval, 1e-9), 0)
            variance += np.where(self._interval > 0, loose * self._drift.within(past, values), 0)
        return Recalled(values, self._drift.added_std(variance), *stuck)

    def _set_back(self, now: float, heard: Flags) -> None:
        """Once most sensors give times before their last, it is the clock that went back."""
        past = self._drift.past
        self._behind |= heard & (now < past.stamp - _SLACK_S)
        known = np.isfinite(past.stamp) & ~self._positions
        if 2 * (self._behind & known).sum() > known.sum():
            shift = self._clock[0] - now + past.lag[known].min()
            past.stamp[:] -= shift
            self._counts[1] -= shift
            self._clock[0], self._behind[:] = now, False

    def _energies(self, values: Reals, at: Reals | float) -> Reals:
        """With each register's energy since its last reading in place of its count."""
        own = np.flatnonzero(self._counters & np.isfinite(values))
        if not len(own):
            return values
        counts, values = values[own], values.copy()
        stamps, (before, then) = np.broadcast_to(at, values.shape)[own], self._counts[:, own]
        energy = self._registers.energy(own, before, counts, (stamps - then) / self._interval[own])
        most, rises = self._registers.most[own], self._rises[own]
        rising = (before > most) & (energy >= 0) & (energy <= most)
        self._rises[own] = rises = np.where(rises < _RISES, rising * (rises + 1), rises)
        energy = np.where(stamps == then, self._drift.past.value[own], energy)
        values[own] = np.where(rises < _RISES, counts, energy)
        later = ~(stamps <= then)
        self._counts[:, own[later]] = counts[later], stamps[later]
        return values


class _Repeats:
    """Keeps the latest readings as a file would have them, and asks `frozen` when a run grows.

    A row ends when a sensor that is in it is heard from again.
    """

    def __init__(self, noise: Reals, positions: Flags) -> None:
        self._noise, self._analogue = noise, ~positions
        self._window = np.full((_WINDOW, len(noise)), np.nan)
        self._row = np.zeros(1, dtype=np.int64)
        self._before = np.full(len(noise), np.nan)  # each sensor's value before the present row
        # Its repeats before that row and with it, and the longest run that was found harmless.
        self._runs = np.zeros((3, len(noise)), dtype=np.int64)
        self._stuck, self._stalled = np.zeros(len(noise), dtype=bool), np.zeros(1, dtype=bool)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        own = ("_window", "_row", "_before", "_runs", "_stuck", "_stalled")
        return {name[1:]: getattr(self, name) for name in own}

    def add(self, values: Reals, missing: Flags, again: bool) -> tuple[Flags | None, bool]:
        """The last two of `Recalled`. `again` says that the time is that of the last readings."""
        row, heard = self._window[self._row[0] % _WINDOW], self._analogue & ~missing
        filled = row == row
        if not again and (filled & heard).any():
            np.copyto(self._before, row, where=filled)
            self._runs[0] = self._runs[1]
            self._row += 1
            row = self._window[self._row[0] % _WINDOW]
            row[:] = np.nan
            if not self._row[0] % _REVIEW:
                self._runs[2] = 0
        np.copyto(row, values, where=heard)
        same = values == self._before
        if not (same.any() or self._runs[1].any()):
            return None, False
        before, runs, harmless = self._runs
        np.copyto(runs, (before + 1) * (same & (values != 0)), where=heard)
        self._stuck &= runs > 0
        still = bool((same | ~heard).all())
        self._stalled &= still
        if (due := heard & (runs > np.maximum(harmless, 1)) & ~self._stuck).any():
            table = np.roll(self._window, -1 - self._row[0], axis=0)[-1 - self._row[0] :]
            self._stuck |= due & self._judged(table, due)
            # A row that is still being filled cannot show that every meter repeats.
            if still and not np.isnan(table[-1, table[-2] == table[-2]]).any():
                self._stalled |= stalled(table, self._noise, np.ones_like(self._noise), True)[-1]
            harmless[due] = runs[due] + runs[due] // 8
        if self._stalled[0]:
            return np.ones_like(self._stuck), True
        return self._stuck.copy() if self._stuck.any() else None, False

    def _judged(self, table: Reals, due: Flags) -> Flags:
        """As in a file of these rows. The meters that do not matter are left out, for speed."""
        moves = (np.abs(np.diff(table, axis=0)) > 0).sum(0)
        witnesses = np.lexsort((-moves, due, moves == 0, self._runs[1]))[:_WITNESSES]
        kept = due.copy()
        kept[witnesses] = True
        return frozen(np.where(kept, table, np.nan), self._noise)[-1]
