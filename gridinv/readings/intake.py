"""Reading several tables into reports, with one of each channel at each time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pandas as pd

from gridinv.errors import GridinvError, ReadingError, listing
from gridinv.physics.arrays import Indices
from gridinv.readings.channels import Channels
from gridinv.readings.names import Names
from gridinv.readings.notes import Notes
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import FrameTable, Table
from gridinv.readings.parsing.layout import SHAPES
from gridinv.readings.parsing.matcher import Fault
from gridinv.readings.parsing.reader import Reader
from gridinv.readings.parsing.timer import Shared
from gridinv.readings.timing.reports import Reports, Rows
from gridinv.readings.timing.zones import Axis

Tables = Mapping[str, Callable[[Names], Table | None]]
"""What opens each table, by its name in messages. It gives None for one that is empty."""
_SAME = 1e-6  # relative; two exports of one reading may differ by single precision's rounding
_JOINED = ", and several files are joined by time. Give each a column `time`, as 2024-01-31 13:15."
_NO_ROWS = "There are no readings under the header. Give rows of at least one snapshot."


def of_frame(frame: pd.DataFrame) -> Tables:
    table = FrameTable(frame)
    return {"": lambda _: table}


def refuse(problems: Sequence[str]) -> None:
    raise ReadingError(*problems)


@contextmanager
def located(source: object) -> Iterator[None]:
    """Put the table's name before each fault that lacks it."""
    try:
        yield
    except GridinvError as error:
        if not source:
            raise
        raise type(error)(*(at(source, own) for own in error.problems)) from error.__cause__


def at(source: object, problem: str) -> str:
    if not source or problem.startswith((f"{source} ", f"{source},", f"{source}:")):
        return problem
    return f"{source}{',' if problem.startswith('row ') else ':'} {problem}"


class Intake:
    """Reads its tables once. It needs no grid, and with `survey.Meters` no sensors.

    Args:
        fault: Is told of faults that cost only some readings. By default they are raised.

    Attributes:
        reader: That of the table that is being read.
    """

    reader: Reader

    def __init__(
        self, tables: Tables, channels: Channels, options: ReadOptions, fault: Fault = refuse
    ) -> None:
        self.tables, self.channels, self.options, self.fault = tables, channels, options, fault
        self.axis, self.notes, self._common = Axis(options.zone), Notes(), cache(self._order)
        self._counts = np.zeros((2, len(tables)), dtype=int)  # readings, and those contradicted

    def __iter__(self) -> Iterator[Rows]:
        """Once a name is refused only the headers are read, so that one error tells of all."""
        unknown, several, empty, found = self.channels.unknown, len(self.tables) > 1, [], False
        for number, source in enumerate(self.tables):
            with located(source):
                if (reader := self._open(source, self.notes)) is None:
                    empty.append(source)
                    continue
                self.reader, layout, count = reader, reader.layout, 0
                timed = layout.times[0].columns
                if not several and (not layout.values or (self._refused and not timed)):
                    raise ReadingError(SHAPES, *unknown.problems()[: None if layout.values else 1])
                if not layout.values:
                    unknown.files.append(source)
                    continue
                if several and not timed:
                    raise ReadingError(f"There is no time column{_JOINED}")
                for rows in () if self._refused else reader:
                    if self._refused and not reader.table.live:
                        break
                    if several and self.axis.kind == "labels":
                        raise ReadingError(
                            f"{self.axis.index(rows.time)[0]!r} is not a date{_JOINED}"
                        )
                    self._remark(reader)
                    count += 1
                    yield rows._replace(table=number)
                for kind, sentence in reader.table.notes.items():
                    self.notes.remarks.setdefault(kind, at(source * several, sentence))
                    self.notes.files[kind] += 1
                found, empty = found or bool(count), empty + [source] * (not count)
        if self._refused and not (found and self.reader.table.live):
            raise ReadingError(*unknown.problems())
        if not found and not (empty and self.tables and self._live):
            problems = unknown.problems()[:1] or [_NO_ROWS if empty else SHAPES]
            if several:
                raise ReadingError(f"None of {listing(self.tables, 3)} has a reading.", *problems)
            raise ReadingError(at(*self.tables, *problems))
        if empty and several:
            self.notes.remarks["empty"] = f"These files have no readings: {listing(empty, 4)}."

    def sentences(self) -> list[str]:
        """What the user should know of the readings so far."""
        skipped = self.channels.unknown.notes() if self.fault is refuse or self._live else []
        return [
            *self.notes.sentences(),
            *self.channels.positions.notes(),
            *self.axis.notes(),
            *skipped,
        ]

    def once_each(
        self, reports: Reports, files: Indices, times: Callable[[Indices], pd.Index]
    ) -> Reports:
        """By time, with one report of a channel at a time: the mean, or the last position.

        `times` labels the reports' times. Values that mostly differ are of two things, and refused.
        """
        order = reports.by_sensor()
        order = order[np.argsort(reports.time[order], kind="stable")]
        (time, channel, value), channels = reports.take(order), self.channels
        self._counts[0] += np.bincount(files, minlength=len(self.tables))
        again = (np.diff(time) == 0) & (np.diff(channel) == 0)
        if not again.any():
            return Reports(time, channel, value)
        last, group = np.append(~again, True), np.append(0, np.cumsum(~again))
        good, found = np.flatnonzero(np.isfinite(value)), value[last]
        found[group[good]] = value[good]
        off = value[good] - found[group[good]]
        shift = np.bincount(group[good], off, len(found)) / np.bincount(
            group[good], None, len(found)
        ).clip(1)
        pairs = np.flatnonzero(np.diff(group[good]) == 0)
        pairs = pairs[~np.isclose(value[good[pairs]], value[good[pairs + 1]], _SAME, 0)]
        if len(pairs):
            differ = np.array([good[pairs], good[pairs + 1]])
            self._tell(Reports(time, channel, value), differ, files[order], channel[last], times)
        moving = channels.positions.mask[channels.owners(channel[last])]
        return Reports(time[last], channel[last], found + shift * ~moving)

    def _tell(
        self,
        reports: Reports,
        pairs: Indices,
        files: Indices,
        once: Indices,
        times: Callable[[Indices], pd.Index],
    ) -> None:
        notes, sources, name = self.notes, list(self.tables), self.channels.name
        counts = Counter(reports.sensor[pairs[0]].tolist())
        notes.merged.update({name(k): count for k, count in counts.items()})

        def example(first: int, second: int) -> str:
            values = (
                f"{reports.value[k]:.8g}{f' in {sources[files[k]]}' * (len(sources) > 1)}"
                for k in (first, second)
            )
            when = times(reports.time[[first]])[0]
            return f"At {when}, {name(reports.sensor[first])!r} is {' and '.join(values)}."

        across = files[pairs[0]] != files[pairs[1]]
        if across.any():
            clash = example(*pairs[:, across.argmax()])
            notes.remarks.setdefault("clash", f"Some files disagree. {clash}")
            self._counts[1] += np.bincount(files[pairs[:, across].ravel()], minlength=len(sources))
            for k in np.flatnonzero(2 * self._counts[1] > self._counts[0])[-1:]:
                raise ReadingError(
                    f"{sources[k]}: most of its readings are in another file too, with other "
                    f"values. {clash} Leave one out, or correct its times or its names."
                )
        sizes = np.bincount(once)
        for k in [
            k for k, count in counts.items() if 2 * count > max(sizes[k], 2) and notes.unused
        ][:1]:
            own = pairs[:, (reports.sensor[pairs[0]] == k).argmax()]
            raise ReadingError(
                at(sources[files[own[0]]], example(*own))
                + " Most of its times have several values, which "
                f"{listing(map(repr, notes.unused))} "
                'may tell apart. Give --column "HEADER=channel" for a column that does, or '
                '"HEADER=ignore" to average them.'
            )

    @property
    def _live(self) -> bool:
        return hasattr(self, "reader") and self.reader.table.live

    @property
    def _refused(self) -> bool:
        return bool(self.channels.unknown.found) and not self.options.skip_unknown

    def _open(self, source: str, notes: Notes) -> Reader | None:
        def fault(problems: Sequence[str]) -> None:
            self.fault([at(source, problem) for problem in problems])

        table = self.tables[source](self.channels.names)
        order = self._common if len(self.tables) > 1 else lambda: None
        shared = Shared(self.channels, self.options, self.axis, notes)
        return Reader(table, shared, fault, order) if table else None

    def _order(self) -> str | None:
        """That of the parts of dates, if all the tables that show one agree."""
        shown = set()
        for source in self.tables:
            with suppress(ReadingError):  # which is told when that table's turn comes
                if reader := self._open(source, Notes()):
                    shown.add(reader.order_shown())
        return shown.pop() if len(shown := shown - {None}) == 1 else None

    def _remark(self, reader: Reader) -> None:
        if not reader.layout.times[0].columns:
            self.notes.remarks["time"] = (
                "There is no time column, so the snapshots are numbered from 0."
            )
        elif self.axis.kind == "labels" and reader.table.index is None:
            self.notes.remarks["time"] = "The times are not dates, and are kept as they are."
