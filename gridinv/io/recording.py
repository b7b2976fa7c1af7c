"""The snapshots of one file of readings, or of many."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, listing
from gridinv.io.folders import Source, find_files
from gridinv.io.join import Join
from gridinv.io.measured import MeasuredValues
from gridinv.io.notes import FileNotes
from gridinv.io.ordering import Ordering, Zones, scratch
from gridinv.io.parsing.header import SHAPES
from gridinv.io.parsing.numbers import Numbers
from gridinv.io.parsing.rows import RowReader, Rows
from gridinv.io.parsing.tables import Table, located, open_table
from gridinv.io.parsing.text import uncompressed
from gridinv.io.snapshots import snapshots
from gridinv.physics.arrays import Indices
from gridinv.readings.columns import known_cells
from gridinv.readings.long import Pivot, spread
from gridinv.readings.record import Readings, joined
from gridinv.readings.timing.fill import Filler, needs_filling
from gridinv.readings.timing.options import AS_STAMPED, Timing, not_dates
from gridinv.readings.timing.reports import Reports, cells
from gridinv.readings.timing.resample import NO_VALUES, Resampler

_PIECE_VALUES = 1 << 20
_NO_ROWS = "There are no readings under the header. Add a row for each snapshot."


class Recording:
    """Reads the files of `source` once. Its errors name the file.

    Args:
        numbers: Makes the reader of one file's numbers.
    """

    def __init__(
        self,
        source: Source,
        pivot: Pivot,
        numbers: Callable[[], Numbers],
        dayfirst: bool | None,
        timing: Timing = AS_STAMPED,
    ) -> None:
        self._files, others = find_files(source)
        self._pivot, self._numbers, self._dayfirst = pivot, numbers, dayfirst
        self._timing, self._done = timing, 0.0
        self._aligner: Filler | Resampler | None = None
        self._events = True  # unless the rows are those of one wide file
        self._left_out = FileNotes()
        self._remarks: dict[str, str] = {}
        if others:
            self._remarks["others"] = (
                f"These are hidden or not files of readings, and were passed over: "
                f"{listing(others, 4)}."
            )

    def blocks(self, rows: int) -> Iterator[tuple[Readings, float]]:
        """`rows` snapshots at a go, in the sensors' own units, and the share done.

        The last block comes only when all has been read, so that its notes are complete.
        """
        width = len(self._pivot.names.all)
        held, count, before = list[Readings](), 0, 0.0
        for piece in self._as_stamped() if self._timing.every is None else self._resampled():
            held.append(piece)
            count += len(piece)
            limits.VALUES.check(min(count, rows) * width, "The table of readings")
            if count > rows:
                whole, cut = joined(held), (count - 1) // rows * rows
                for end in range(rows, cut + 1, rows):
                    share = before + (self._done - before) * end / count
                    yield whole.take(slice(end - rows, end)), share
                held, count, before = [whole.take(slice(cut, None))], count - cut, share
        if not count:
            raise ReadingError(f"{listing(self._files, 3)}: {NO_VALUES}")
        yield joined(held), 1.0

    def notes(self) -> list[str]:
        """What the user should know of the readings so far, but for the unknown names."""
        aligned = self._aligner.notes() if self._aligner else []
        aligned += self._left_out.bridged() if self._timing.every else []
        return [*self._left_out.sentences(self._pivot), *self._remarks.values(), *aligned]

    def _as_stamped(self) -> Iterator[Readings]:
        sensors = self._pivot.sensors

        def pieces() -> Iterator[Readings]:
            source = self._joined() if self._files[1:] else self._alone(self._snapshots)
            step = max(_PIECE_VALUES // len(sensors), 1)
            for times, values, found, done in source:
                self._done = done
                for rows in (slice(k, k + step) for k in range(0, len(times), step)):
                    yield Readings(times[rows], spread(values[rows], found, len(sensors)))

        if not needs_filling(sensors):
            return pieces()
        rest = pieces()
        first = next(rest)  # which shows whether the file is long
        self._aligner = Filler(sensors, self._timing.spread, self._events)
        return self._aligner(chain([first], rest))

    def _resampled(self) -> Iterator[Readings]:
        assert self._timing.every is not None
        with scratch() as store:
            ordering, zones, ends = Ordering(store), Zones(), list[int]()

            def add(file: str, pieces: Iterable[Rows], long: bool) -> bool:
                start = ordering.count
                for times, values, sensor, _ in pieces:
                    if not isinstance(times[0], pd.Timestamp):
                        raise not_dates(times[0])
                    instants, offsets = zones.instants(times, file)
                    rows, found, values = cells(values, np.zeros(1, int) if long else sensor)
                    ordering.add(
                        instants[rows], offsets[rows], sensor[rows] if long else found, values
                    )
                ends.append(ordering.count)
                return ordering.count > start

            if self._files[1:]:
                self._gather(lambda file, reader: add(file, reader, reader.header.long))
            else:
                with located(self._files[0]):
                    pieces = self._alone(iter)
                    add(str(self._files[0]), chain([next(pieces)], pieces), self._events)

            def batches() -> Iterator[tuple[Reports, Indices]]:
                for instants, _, sensor, value, place in ordering:
                    self._done += len(value) / ordering.count
                    reports = Reports(instants.view(np.int64), sensor, value)
                    yield reports, np.searchsorted(ends, place, side="right")

            sensors, timing = self._pivot.sensors, self._timing
            self._aligner = Resampler(sensors, timing.spread, self._timing.every, zones.first)
            self._aligner.merged = self._pivot.merged
            yield from self._aligner(batches())

    def _open(self, path: Path, pivot: Pivot) -> RowReader | None:
        """None for an empty file among several."""
        names, several = pivot.names.within(uncompressed(path).stem), len(self._files) > 1
        if several and path.is_file() and not path.stat().st_size:
            return None
        if path.suffix.lower() == ".json":
            table: Table = MeasuredValues(path, pivot.sensors, pivot.grid)
        else:
            score = partial(known_cells, names=names)
            table = open_table(path, score, ReadingError, may_be_empty=several)
        if not any(table.header):
            return None
        pivot.unknown.file = str(path)
        return RowReader(table, pivot, names, self._numbers(), self._order, self._timing.zone)

    def _order(self, reader: RowReader) -> bool | None:
        """Whether the day comes first: as given, as the file shows, or as all others agree."""
        dayfirst = reader.shows_dayfirst() if self._dayfirst is None else self._dayfirst
        return self._common_order if dayfirst is None and self._files[1:] else dayfirst

    @cached_property
    def _common_order(self) -> bool | None:
        shown, pivot = set(), Pivot(self._pivot.sensors, None)
        for path in self._files:
            with suppress(ReadingError):  # which is told when that file's turn comes
                if reader := self._open(path, pivot):
                    shown.add(reader.shows_dayfirst())
        shown.discard(None)
        return shown.pop() if len(shown) == 1 else None

    def _snapshots(self, reader: RowReader) -> Iterator[Rows]:
        return snapshots(reader, self._pivot)

    def _alone(self, read: Callable[[RowReader], Iterator[Rows]]) -> Iterator[Rows]:
        unknown, empty = self._pivot.unknown, True
        with located(self._files[0]):
            reader = self._open(self._files[0], self._pivot)
            assert reader is not None
            reader.header.check()
            self._left_out, self._events = reader.notes, reader.header.long
            if "time" not in reader.header.roles:
                self._remarks["time"] = (
                    "There is no time column, so the snapshots are numbered from 0."
                )
            for rows in read(reader):
                unknown.check()
                if reader.clock.kind == "label":
                    self._remarks["time"] = "The times are not dates, and are kept as they are."
                empty = False
                yield rows
            unknown.check()
            if empty:
                raise ReadingError(*unknown.problems() or [_NO_ROWS])

    def _joined(self) -> Iterator[Rows]:
        with scratch() as store:
            join = Join(self._pivot, store)
            self._gather(lambda file, reader: join.add(file, self._timed(reader)))
            for rows in join:
                if join.clash:
                    self._remarks["clash"] = f"Some files disagree. {join.clash}"
                yield rows

    def _gather(self, add: Callable[[str, RowReader], bool]) -> None:
        """`add` takes each file, and says whether it had readings.

        Once a name is refused only the headers are read, so that one error tells of all.
        """
        unknown, empty, found = self._pivot.unknown, [], False
        for path in self._files:
            with located(path):
                reader = self._open(path, self._pivot)
                if reader is None:
                    empty.append(path)
                elif not reader.header.values:
                    unknown.files.append(str(path))
                elif "time" not in reader.header.roles:
                    raise ReadingError(
                        "There is no time column, and several files are joined by time. "
                        "Head the column of times with `time`."
                    )
                elif not unknown.refused:
                    if add(str(path), reader):
                        found = True
                    else:
                        empty.append(path)
                    self._left_out.add(reader.notes, str(path))
        unknown.check()
        if not found:
            problems = unknown.problems()[:1] or [_NO_ROWS if empty else SHAPES]
            raise ReadingError(f"None of {listing(self._files, 3)} has a reading.", *problems)
        if empty:
            self._remarks["empty"] = f"These files have no readings: {listing(empty, 4)}."

    def _timed(self, reader: RowReader) -> Iterator[Rows]:
        for rows in snapshots(reader, self._pivot):
            if reader.clock.kind == "label":
                raise ReadingError(
                    f"{rows.times[0]!r} is not a date, and several files are joined by time. "
                    "Write the times as 2024-01-31 13:15."
                )
            yield rows
