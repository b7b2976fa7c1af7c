"""Readings that are means or energies over an interval, and the snapshots that they inform."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridinv.errors import listing
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.sensors import Sensor
from gridinv.readings.timing.registers import Registers
from gridinv.readings.timing.reports import DAY, NO_REPORTS, SECOND, Reports
from gridinv.readings.units import ENERGIES

# A mean over up to this many intervals varies within them as a mean over one does.
_ALIKE = 4


class Cover(NamedTuple):
    """What the intervals say of some snapshots. Each is (snapshots, sensors).

    Attributes:
        mean: Of the readings, weighted by their overlap with the snapshot. NaN if there is none.
        end: The seconds from the snapshot's time to the end of the last of them.
        fresh: Whether one of them has informed no earlier snapshot.
        loose: The share of `Drift.within` that the mean is in doubt by. It is 0 where the
            intervals fill the snapshot exactly, and 1 for an instant.
    """

    mean: Reals
    end: Reals
    fresh: Flags
    loose: Reals


class Intervals:
    """Takes the reports of the sensors that have an interval, in time order.

    Attributes:
        mask: Those sensors.
        length: Each sensor's interval.
        cumulative: Whether each is known to be a register.
        reach: How long after a snapshot a report may still come that informs it.
    """

    def __init__(self, sensors: Sequence[Sensor], spread: Reals | None) -> None:
        self._names, self._registers = [s.name for s in sensors], Registers(sensors, spread)
        self.length = np.array([round(sensor.interval * SECOND) for sensor in sensors])
        self.mask = self.length > 0
        self.cumulative = np.array([bool(sensor.cumulative) for sensor in sensors])
        self._unsure = np.array([s.cumulative is None and s.unit in ENERGIES for s in sensors])
        self.reach = int(self.length.max()) + DAY * bool((self.cumulative | self._unsure).any())
        self._found: list[str] = []
        self._resets: Counter[str] = Counter()
        self.forget()

    def forget(self) -> None:
        """Begin again, as when the times do."""
        self._waiting = self._counts = self._means = NO_REPORTS
        self._starts = NO_REPORTS.time

    def add(self, reports: Reports, latest: int | None) -> None:
        """All reports before `latest` have now come. None says that there are no more."""
        reports = Reports.joined([self._waiting, reports])
        reports = reports.take(reports.by_sensor())
        self._judge(reports, latest)
        self._waiting = reports.take(self._unsure[reports.sensor])
        reports = reports.take(~self._unsure[reports.sensor])
        plain = reports.take(~self.cumulative[reports.sensor])
        starts, energies = self._differenced(reports.take(self.cumulative[reports.sensor]))
        self._means = Reports.joined([self._means, plain, energies])
        self._starts = np.concatenate(
            [self._starts, plain.time - self.length[plain.sensor], starts]
        )

    def _judge(self, reports: Reports, latest: int | None) -> None:
        """Decide from its first day whether a sensor that may be a register is one."""
        for k in np.flatnonzero(self._unsure).tolist():
            own = reports.take(slice(*np.searchsorted(reports.sensor, [k, k + 1])))
            if len(own.time) and (latest is None or own.time[0] + DAY < latest):
                own = own.take(own.time <= own.time[0] + DAY)
                self._unsure[k] = False
                if self._registers.looks_cumulative(k, own.time, own.value):
                    self.cumulative[k] = True
                    self._found.append(self._names[k])

    def _differenced(self, counts: Reports) -> tuple[Indices, Reports]:
        """The energies, with their starts. After a long gap, one informs only its last day."""
        counts = Reports.joined([self._counts, counts])
        counts = counts.take(counts.by_sensor())
        self._counts = counts.take(np.diff(counts.sensor, append=-1) != 0)
        pairs = np.flatnonzero((np.diff(counts.sensor) == 0) & (np.diff(counts.time) > 0))
        before, after = counts.take(pairs), counts.take(pairs + 1)
        intervals = (after.time - before.time) / self.length[after.sensor]
        energy = self._registers.energy(after.sensor, before.value, after.value, intervals)
        known = np.isfinite(energy)
        self._resets.update(self._names[k] for k in after.sensor[~known])
        starts = np.maximum(before.time, after.time - np.maximum(DAY, self.length[after.sensor]))
        return starts[known], after._replace(value=energy).take(known)

    def extent(self, after: int | None, before: int | None = None) -> tuple[int, int] | None:
        """The first start and the last end of the intervals that overlap these times, if any."""
        starts, ends = self._starts, self._means.time
        inside = np.ones(len(ends), dtype=bool) if after is None else ends > after
        if before is not None:
            inside &= starts < before
        return (int(starts[inside].min()), int(ends[inside].max())) if inside.any() else None

    def cover(self, times: Indices, previous: int, begins: Indices, lengths: Indices) -> Cover:
        """For snapshots that come after all earlier ones. Intervals that are past are forgotten.

        Args:
            times: In rising order. `previous` is that of the snapshot before the first.
            begins: When each begins. For an instant that is a nanosecond before its time.
            lengths: How long the other readings of each snapshot stand for.
        """
        near = np.flatnonzero(self._starts < times[-1])
        starts, (ends, sensor, value) = self._starts[near], self._means.take(near)
        first = np.searchsorted(times, starts, side="right")
        counts = (np.searchsorted(begins, ends) - first).clip(0)
        own = np.repeat(np.arange(len(near)), counts)
        row = first[own] + np.arange(len(own)) - np.repeat(np.cumsum(counts) - counts, counts)
        starts, ends, sensor, value = starts[own], ends[own], sensor[own], value[own]
        width = times - begins
        weight = (np.minimum(ends, times[row]) - np.maximum(starts, begins[row])) / width[row]
        shape, cell = (len(times), len(self.mask)), row * len(self.mask) + sensor

        def total(terms: Reals) -> Reals:
            return np.bincount(cell, terms, np.prod(shape)).reshape(shape).astype(float, copy=False)

        last, end = np.full((2, *shape), np.nan)
        last.flat[cell], end.flat[cell] = value, (ends - times[row]) / SECOND
        covered = np.maximum(total(weight), 1e-18)
        mean = last + total(weight * (value - last.flat[cell])) / covered  # exact if they are equal
        fit = total(weight * np.minimum(weight * lengths[row] / (ends - starts), 1))
        fit *= np.minimum(lengths / width, 1)[:, None]
        gaps = total(weight * np.maximum((ends - starts) / (_ALIKE * self.length[sensor]), 1))
        fresh = total(np.append(previous, times)[row] <= starts) > 0
        kept = self._means.time > times[-1]
        self._starts, self._means = self._starts[kept], self._means.take(kept)
        return Cover(mean, end, fresh, (1 - fit).clip(0) * gaps / covered)

    def notes(self) -> list[str]:
        resets = listing(f"{name} ({count:,})" for name, count in self._resets.most_common())
        notes = {
            f"These count upwards, and were read as cumulative registers: {listing(self._found)}. "
            "The sensor table's column cumulative settles that.": self._found,
            "A register fell by more than a roll-over explains, as when a meter is reset, and the "
            f"energy up to that reading counts as missing: {resets}.": resets,
        }
        return [note for note, applies in notes.items() if applies]
