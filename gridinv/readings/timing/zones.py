"""One even axis for the times of all files, whose clocks may go back and forward."""

from collections.abc import Sequence
from datetime import timedelta, timezone, tzinfo
from itertools import pairwise

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Flags, Indices
from gridinv.readings.timing.reports import DAY, HOUR, MINUTE, SECOND, Reports

# Readings of one poll may be listed this far out of order. No clock goes back by less.
_JITTER = 5 * MINUTE
NIGHT = (23, 5)
"""Every clock that goes back repeats an hour between these."""
NEVER = pd.NaT.value
LOCAL, ZONED = "dates without a zone", "dates with a zone"


class Axis:
    """Times that can be compared, and the way back from them to the user's.

    Dates are nanoseconds from 1970. Those with a zone are in UTC. Others are as written, and an
    hour later for each time that the clocks are seen to go back. Numbers stay as they are, and
    labels are counted as they come.

    Attributes:
        kind: `LOCAL`, `ZONED`, `numbers` or `labels`.
        written: A DataFrame's own label for each time.
    """

    def __init__(self, zone: tzinfo | None) -> None:
        self.kind, self._source, self._given = "", "", zone is not None
        self._zones = [zone] if zone else []
        self._changes = np.zeros((2, 0), dtype=np.int64)  # times, and the offsets written there
        self._folds: list[int] = []  # where a second pass begins
        self._labels: dict[str, int] = {}
        self.written: pd.Series | None = None

    @property
    def dated(self) -> bool:
        return self.kind in (LOCAL, ZONED)

    def take(self, kind: str, source: str) -> None:
        """Say what kind of times a table has."""
        if not self.kind:
            self.kind, self._source = kind, source
        if kind != self.kind:
            dates = {kind, self.kind} == {LOCAL, ZONED}
            raise ReadingError(
                f"Its times are {kind}, and those of {self._source} are {self.kind}. Files are "
                "joined by time, so write the times of all in the same way"
                f"{', or name the local zone with --timezone' * dates}."
            )

    def count(self, labels: np.ndarray) -> Indices:
        codes, distinct = pd.factorize(labels)
        return np.array([self._labels.setdefault(own, len(self._labels)) for own in distinct])[
            codes
        ]

    def saw(self, zone: tzinfo, times: Indices) -> None:
        """These times were written in this zone."""
        if not self._given and len(times):
            self._zones += [zone] * (zone not in self._zones)
            times = pd.unique(times)
            both = np.hstack([self._changes, [times, _offsets(times, zone)]])
            both = both[:, np.unique(both[0], return_index=True)[1]]
            same = np.diff(both[1]) == 0
            self._changes = both[:, ~(np.append(False, same) & np.append(same, False))]

    def offsets(self, times: Indices) -> Indices:
        """How far the user's clock is ahead of the axis."""
        if self.kind != ZONED:
            return -HOUR * np.searchsorted(np.array(self._folds, np.int64), times, side="right")
        if len(self._zones) == 1:
            return _offsets(times, self._zones[0])
        return self._changes[1, (self._changes[0].searchsorted(times, side="right") - 1).clip(0)]

    def index(self, times: np.ndarray, one_zone: bool = False) -> pd.Index:
        """Several offsets stay as they were written, unless all are to be in the first zone."""
        if self.kind == LOCAL:
            times = times + self.offsets(times)
        if self.written is not None and (rows := self.written.index.get_indexer(times)).min() >= 0:
            return pd.Index(self.written.array[rows], dtype=self.written.dtype, name="time")
        if not self.dated:
            labels = np.array(list(self._labels), dtype=object)
            return pd.Index(labels[times] if len(labels) else times, name="time")
        dates = pd.DatetimeIndex(times.view("M8[ns]"), name="time")
        if self.kind == LOCAL:
            return dates
        dates, own = dates.tz_localize("UTC"), np.empty(len(times), dtype=object)
        if one_zone or len(self._zones) == 1:
            return dates.tz_convert(self._zones[0])
        for ahead in np.unique(offsets := self.offsets(times)).tolist():
            zone = timezone(timedelta(seconds=ahead / SECOND))
            own[offsets == ahead] = dates[offsets == ahead].tz_convert(zone).astype(object)
        return pd.Index(own, dtype=object, name="time")

    def unfolded(self, reports: Reports, files: Indices) -> Reports:
        """Reports with no zone on the axis. They come in the order of their numbered `files`."""
        if self.kind != LOCAL:
            return reports
        time, shift = reports.time, np.full(len(files), len(self._folds))
        hours, newest_first = _repeated_hours(reports, files)
        for end in (hour + HOUR for hour in hours):
            self._folds.append(end + HOUR * len(self._folds))
            shift += time > end
            near = np.flatnonzero((time >= end - HOUR) & (time <= end))
            cuts = np.flatnonzero((np.diff(near) > 1) | (np.diff(files[near]) != 0)) + 1
            for run in np.split(near, cuts):
                shift[run] += _Passes(newest_first)(
                    time[run], reports.sensor[run], time[run] == end
                )
        return reports._replace(time=time + HOUR * shift)

    def notes(self) -> list[str]:
        if not self._folds:
            return []
        hours = listing(self.index(np.array(self._folds)))
        return [f"The clocks seem to go back to {hours}, so that hour has its snapshots twice."]


class Schedule:
    """The round multiples of a span, by number. Those of over an hour follow the user's clock."""

    def __init__(self, axis: Axis, every: int, near: int | None = None) -> None:
        """They count from the midnight before `near`, or else from 1970."""
        self._axis, self._every = axis, every
        self.even = every <= HOUR or bool(DAY % every and every % DAY)
        ahead = int(axis.offsets(np.array([near or 0]))[0])
        self._origin = 0 if near is None else near + ahead - (near + ahead) % DAY
        self._origin -= ahead * self.even

    def at(self, numbers: Indices) -> Indices:
        shown = self._origin + numbers * self._every
        return shown if self.even else shown - self._axis.offsets(shown - self._axis.offsets(shown))

    def due(self, times: Indices) -> Indices:
        """The number of the first multiple from each time on."""
        if self.even:
            return -((self._origin - times) // self._every)
        numbers = -((self._origin - times - self._axis.offsets(times)) // self._every)
        return numbers + (self.at(numbers) < times) - (self.at(numbers - 1) >= times)


def _offsets(times: Indices, zone: tzinfo) -> Indices:
    if (fixed := zone.utcoffset(None)) is not None:
        return np.full(len(times), int(fixed.total_seconds()) * SECOND)
    dates = pd.DatetimeIndex(times.view("M8[ns]"), tz="UTC")
    return dates.tz_convert(zone).tz_localize(None).asi8 - times


class _Passes:
    """Tells the two passes through a repeated hour apart, by the order of a run of rows in it."""

    def __init__(self, newest_first: bool = False) -> None:
        self._sign, self._back, self._twice = -1 if newest_first else 1, False, False
        self._latest: int | None = None
        self._seen: set[tuple[int, int]] = set()

    def __call__(self, times: Indices, keys: Indices, ends: Flags, more: bool = False) -> Flags:
        """Whether each row is of the second pass.

        A row that `ends` the hour is, unless its channel comes again after it: some meters stamp
        the last interval of summer time 03:00, and others 02:00. If `more` rows may follow, the
        channel is taken to come again.
        """
        last, second = {key: k for k, key in enumerate(keys.tolist())}, []
        for k, (time, key) in enumerate(
            zip((times * self._sign).tolist(), keys.tolist(), strict=True)
        ):
            self._latest = time if self._latest is None else max(self._latest, time)
            seen = (time, key) in self._seen
            self._back |= time < self._latest - _JITTER or (seen and bool(ends[k]))
            self._twice |= (again := self._back or seen)
            self._seen.add((time, key))
            final = ends[k] and k == last[key] and (self._twice or not more)
            second.append(not again if self._sign < 0 else again or final)
        return np.array(second, dtype=bool)


class Localiser:
    """Turns the times of one table, block by block, from a zone's clock into UTC."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone, self._passes = zone, _Passes()
        self._before = (NEVER, False)  # the last time, and whether it was in a repeated hour

    def __call__(self, shown: Indices, keys: Indices, ends: bool, intervals: bool) -> Indices:
        """`NEVER` for a time that the clocks skipped.

        Args:
            keys: The channel of each row.
            ends: The very time at which clocks change may be the end of the time before it.
            intervals: It surely is, if no later row says otherwise.
        """
        if self._zone.utcoffset(None) is not None or not len(shown):
            return shown - _offsets(shown, self._zone)
        codes, distinct = pd.factorize(shown)
        first, second = self._both(distinct)
        top = np.zeros(len(distinct), dtype=bool)
        if ends:
            early, late = self._both(distinct - 1000)
            top = (first == second) & (early != late)
            second = np.where((second == NEVER) & (late != NEVER), late + 1000, second)
            first = np.where(top, early + 1000, np.where(first == NEVER, second, first))
        times, twice = first[codes], (first != second)[codes]
        near = np.flatnonzero(twice)
        for run in np.split(near, np.flatnonzero(np.diff(near) > 1) + 1) if len(near) else ():
            before, inside = (int(shown[run[0] - 1]), False) if run[0] else self._before
            if not inside or abs(before - shown[run[0]]) > DAY:
                self._passes = _Passes(before > shown[run[0]] and not inside)
            more = intervals and run[-1] == len(shown) - 1
            later = run[self._passes(shown[run], keys[run], top[codes[run]], more)]
            times[later] = second[codes[later]]
        self._before = int(shown[-1]), bool(twice[-1])
        return times

    def _both(self, shown: Indices) -> Sequence[Indices]:
        """The earlier and the later instant at which the clock showed each."""
        local = pd.DatetimeIndex(shown.view("M8[ns]"))
        found = [
            local.tz_localize(self._zone, np.full(len(local), summer), "NaT").asi8
            for summer in (True, False)
        ]
        return np.minimum(*found), np.maximum(*found)


def _repeated_hours(reports: Reports, files: Indices) -> tuple[list[int], bool]:
    """The hours of the night that most sensors go through twice, with other values, as they do
    through no hour nearby. And whether the reports are newest first."""
    order = reports.by_sensor()
    if not (telling := np.isfinite(reports.value) & (reports.value != 0)).all():
        order = order[telling[order]]
    (time, sensor, value), files = reports.take(order), files[order]
    same, step = (np.diff(sensor) == 0) & (np.diff(files) == 0), np.diff(time)
    backs, forwards = (step[same] < 0).sum(), (step[same] > 0).sum()
    newest_first, unordered = bool(backs > forwards), 4 * min(backs, forwards) > backs + forwards
    back = np.flatnonzero(same & ((step >= 0) if newest_first else (step <= 0)))
    back = back[(np.abs(step[back]) < HOUR) & (value[back] != value[back + 1])]
    its_hour = np.minimum(time[back], time[back + 1]) // HOUR
    hours, found = np.unique(its_hour).tolist(), []
    near = {hour for pair in pairwise(hours) if pair[1] - pair[0] <= 6 for hour in pair}
    # Where each time's two rows stand together, the end of the hour may come twice too.
    near -= {
        a
        for a, b in pairwise(hours)
        if b == a + 1 and (time[back][its_hour == b] == b * HOUR).all()
    }
    for hour in (own for own in hours if own not in near and not NIGHT[1] <= own % 24 < NIGHT[0]):
        inside = pd.DataFrame({"s": sensor, "t": time, "v": value})[time // HOUR == hour]
        own = back[its_hour == hour]
        twice, turns, counts = (
            len(np.unique(sensor[own])),
            own[step[own] != 0],
            inside.s.value_counts(),
        )
        overlap = 2 * inside.duplicated().sum() > inside.duplicated(["s", "t"]).sum()  # of exports
        again = 2 * twice > (counts > 1).sum() and 4 * twice > min(len(counts), 8)
        shuffled = len(turns) > 2 * len(set(zip(sensor[turns], files[turns], strict=True)))
        shuffled |= unordered and not inside.duplicated(["s", "t"]).any()
        if again and not overlap and not shuffled:
            found.append(hour * HOUR)
    return found, newest_first
