"""Snapshots at round multiples of a span of time, each for the interval that ends then."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gridinv.errors import listing
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.sensors import Sensor
from gridinv.readings.record import Readings
from gridinv.readings.timing.drift import Drift
from gridinv.readings.timing.intervals import Intervals
from gridinv.readings.timing.reports import DAY, NO_REPORTS, SECOND, Reports, grace_of
from gridinv.readings.timing.zones import Axis, Schedule

_STEP_REPORTS, _STEP_VALUES, _STEP_ROWS = 500_000, 250_000, (16, 4096)
# A gap of more snapshots than this, and of over a day, is left out: it may be a mistyped year.
_LONGEST_GAP = 10_000
# A position stamped up to this long after a snapshot's other readings was polled with them.
_POLL = 10 * SECOND


class Resampler:
    """Turns reports into snapshots, with the same answer wherever the reports are cut.

    A sensor's value is the mean of its reports in the interval, or else its last report, held.
    A position is always the last. Where equipment moves in an interval, the reports from before
    the move are of another grid, and only those after it make the means.

    Args:
        spread: `SensorStatistics.spread`, if there is a model.
    """

    def __init__(
        self, sensors: Sequence[Sensor], spread: Reals | None, every: int, axis: Axis
    ) -> None:
        self._every, self._grace, self._axis = every, grace_of(every), axis
        self._drift, self._intervals = Drift(sensors, spread), Intervals(sensors, spread)
        self._names = [sensor.name for sensor in sensors]
        self._positions = np.array([sensor.quantity.is_position for sensor in sensors])
        self._instants = ~self._positions & ~self._intervals.mask
        self._turn = np.array([360 / s.scale * s.quantity.is_angle for s in sensors])
        self._rows = int(np.clip(_STEP_VALUES // len(sensors), *_STEP_ROWS))
        self._waiting = NO_REPORTS
        self._origin = 0  # a snapshot's time
        self._done: int | None = None  # the time of the latest snapshot
        self._reported = 0  # and of the latest that had a report
        self._gaps: list[str] = []

    def __call__(self, batches: Iterable[Reports]) -> Iterator[Readings]:
        """The reports are in time order, with one of a sensor at a time."""
        for count, reports in enumerate(own for own in batches if len(own.time)):
            if not count:
                self._schedule = Schedule(self._axis, self._every, int(reports.time[0]))
                self._origin = int(self._schedule.at(np.zeros(1, dtype=int))[0])
            for start in range(0, len(reports.time), _STEP_REPORTS):
                yield from self._add(reports.take(slice(start, start + _STEP_REPORTS)))
        self._intervals.add(NO_REPORTS, None)
        yield from self._snapshots(None)

    def _add(self, reports: Reports) -> Iterator[Readings]:
        slow = self._intervals.mask[reports.sensor]
        self._waiting = Reports.joined([self._waiting, reports.take(~slow)])
        latest = int(reports.time[-1]) - self._grace
        self._intervals.add(self._on_the_dot(reports.take(slow)), latest)
        yield from self._snapshots(latest - self._intervals.reach - self._every)

    def notes(self) -> list[str]:
        gaps = f"There are no readings, and so no snapshots, between {listing(self._gaps, 3)}."
        return [*self._intervals.notes(), *[gaps] * bool(self._gaps)]

    def _on_the_dot(self, reports: Reports) -> Reports:
        """An interval that ends seconds from a snapshot's time ends at it."""
        if not len(reports.time):
            return reports
        off = reports.time - self._schedule.at(self._schedule.due(reports.time - self._every // 2))
        near = np.abs(off) <= np.minimum(self._grace, self._intervals.length[reports.sensor] // 4)
        return reports._replace(time=reports.time - off * near)

    def _from(self, time: int, steps: Iterable[int] = (0,)) -> Indices:
        """The first snapshot's time from this one on, or those some `steps` later."""
        return self._schedule.at(self._schedule.due(np.array([time])) + np.array(steps))

    def _snapshots(self, until: int | None) -> Iterator[Readings]:
        every = self._every
        while (soonest := self._soonest()) is not None and (until is None or soonest <= until):
            if self._done is None or soonest - self._reported > max(_LONGEST_GAP * every, DAY):
                if self._done is not None:
                    ends = self._axis.index(np.array([self._reported, soonest]))
                    self._gaps.append(f"{ends[0]} and {ends[1]}")
                self._done = self._reported = int(self._from(soonest, [-1])[0])
            times = self._from(self._done + 1, range(self._rows))
            times = times if until is None else times[times <= until]
            count = np.searchsorted(self._waiting.time, times[-1] + self._grace)
            reports = self._waiting.take(slice(count))
            row = self._row_of(reports, times)
            inside = row < len(times)
            # No snapshot is made after the last report, since none may ever follow.
            ends = [int(times[row[inside].max()])] if inside.any() else []
            if extent := self._intervals.extent(self._done, int(times[-1])):
                ends.append(int(min(self._from(extent[1])[0], times[-1])))
            self._reported = max(ends, default=self._reported)
            times = times[times <= max(ends, default=times[-1])]
            self._waiting = Reports(
                *(_put_back(*pair, inside) for pair in zip(self._waiting, reports, strict=True))
            )
            readings = self._values(times, reports.take(inside), row[inside])
            self._done = int(times[-1])
            yield readings

    def _soonest(self) -> int | None:
        """The time of the next snapshot that may have a report."""
        firsts = [int(time) - self._grace + 1 for time in self._waiting.time[:1]]
        if extent := self._intervals.extent(self._done):
            firsts.append(extent[0] + 1)
        if not firsts:
            return None
        first = min(firsts) if self._done is None else max(min(firsts), self._done + 1)
        return int(self._from(first)[0])

    def _row_of(self, reports: Reports, times: Indices) -> Indices:
        """A report that is just after a snapshot's time belongs to it if none came nearer before.

        A position must have come with the other readings, or else it moved after they were taken.
        """
        counts = np.diff(
            reports.time.searchsorted(times, "right"), prepend=0, append=len(reports.time)
        )
        row = np.repeat(np.arange(len(counts)), counts)
        past = reports.time - times[row - 1]
        late = (past < self._grace) & (row > 0)
        if not late.any():
            return row
        order, before = reports.by_sensor(), self._drift.past.stamp[reports.sensor]
        again = np.flatnonzero(np.diff(reports.sensor[order]) == 0)
        before[order[again + 1]] = self._seconds(reports.time[order[again]])
        late &= ~(self._seconds(reports.time - 2 * past) <= before)
        position, polled = self._positions[reports.sensor], np.zeros(len(times) + 1, dtype=np.int64)
        polled[row[late & ~position]] = past[late & ~position]
        first = np.isnan(before)  # it tells where the equipment stood all along
        return row - (late & (~position | first | (past <= polled[row] + _POLL)))

    def _seconds(self, time: Indices) -> Reals:
        return (time - self._origin) / SECOND

    def _values(self, times: Indices, reports: Reports, row: Indices) -> Readings:
        shape, now = (len(times), len(self._names)), self._seconds(times)[:, None]
        cell = row * shape[1] + reports.sensor
        last, stamps = np.full((2, *shape), np.nan)
        last.flat[cell], stamps.flat[cell] = reports.value, self._seconds(reports.time)
        assert self._done is not None
        begins = np.append(self._done, times[:-1])
        moves = self._last_moves(begins, reports, row)
        early = self._instants[reports.sensor] & (reports.time < moves[row])
        mean, lag = self._means(reports.take(~early), cell[~early], last)
        cut = np.bincount(row[early], minlength=len(times)) > 0
        lengths = np.where(cut, (times - moves).clip(0), times - begins)
        slow = self._intervals.mask
        if slow.any():
            cover = self._intervals.cover(times, self._done, begins, lengths)
            mean = np.where(slow, cover.mean, mean)
            last[cover.fresh], stamps[cover.fresh] = (
                mean[cover.fresh],
                (now + cover.end)[cover.fresh],
            )
        past = self._drift.run(last, stamps)
        own: Flags = np.isfinite(mean)
        values = np.where(own, mean, past.value)
        variance = self._drift.after(past, np.where(own, lag, (now - past.stamp).clip(0)))
        variance = np.where(own & np.isnan(variance), past.change, variance)
        if slow.any():
            shorter = (1 - lengths[:, None] / np.maximum(self._intervals.length, 1)).clip(0)
            loose = np.where(own, cover.loose, shorter)
            variance += slow * loose * self._drift.within(past, values)
        variance[:, self._positions] = 0
        values[np.isnan(variance)] = np.nan
        held = np.isnan(last) & np.isfinite(values)
        return Readings(
            self._axis.index(times, one_zone=self._schedule.even),
            values,
            self._drift.added_std(variance),
            held if held.any() else None,
        )

    def _last_moves(self, begins: Indices, reports: Reports, row: Indices) -> Indices:
        """When a position last changed in each snapshot's interval, or else its start."""
        moves, own = begins.copy(), np.flatnonzero(self._positions[reports.sensor])
        own = own[reports.take(own).by_sensor()]
        time, sensor, value = reports.take(own)
        first = np.diff(sensor, prepend=-1) != 0
        before = np.where(first, self._drift.past.value[sensor], np.roll(value, 1))
        moved = np.abs(value - before) > 0
        # The readings of one poll may be stamped before the position that it found.
        np.maximum.at(moves, row[own][moved], time[moved] - min(_POLL, self._grace))
        return moves

    def _means(self, reports: Reports, cell: Indices, last: Reals) -> tuple[Reals, Reals]:
        """Each sensor's mean, and the age in seconds that it is as doubtful as.

        That is 0 for a sensor that reports when and as often as most do.
        """

        def total(terms: Reals | None = None) -> np.ndarray:
            return np.bincount(cell, terms, last.size).reshape(last.shape)

        count = np.where(self._instants, total(), 0.0)
        count[count == 0] = np.nan
        off, turn = reports.value - last.flat[cell], self._turn[reports.sensor]
        angles = np.flatnonzero(turn)
        off[angles] -= turn[angles] * np.round(off[angles] / turn[angles])
        middle = total(self._seconds(reports.time)) / count
        lag = np.abs(middle - _median(middle))
        lag[~(lag >= self._grace / SECOND)] = 0
        if np.fmax.reduce(count, axis=None) > 1:
            lag += np.fmax(1 / count - 1 / _median(count), 0) * self._every / SECOND / 4
        return last + total(off) / count, lag


def _median(values: Reals) -> Reals:
    """Of each row, without its NaN. The higher of two middle ones."""
    middle = np.isfinite(values).sum(1, keepdims=True) // 2
    return np.take_along_axis(np.sort(values, axis=1), middle.clip(max=values.shape[1] - 1), 1)


def _put_back(waiting: np.ndarray, taken: np.ndarray, used: Flags) -> np.ndarray:
    """What is left of `waiting` when those of its first, `taken`, that were used are gone."""
    left, unused = waiting[used.sum() :], taken[~used]
    left[: len(unused)] = unused
    return left
