"""Putting reports in time order, at a memory that does not grow with their number.

Many go to a temporary file in sorted runs, and each run in pages. A sweep through time then loads
the pages in the order of their first times.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from gridinv.errors import OutputError
from gridinv.physics.arrays import Indices
from gridinv.readings.timing.reports import HOUR, Reports, Rows
from gridinv.readings.timing.zones import NIGHT, Axis

_RUN, _PAGE = 1 << 20, 1 << 13
_PAGES_AT_ONCE = 32
# Dates are cut at the same times each day, and never in the night, when clocks go back.
_CUT, _A_CUT = (NIGHT[1] - NIGHT[0]) % 24 * HOUR, NIGHT[1] * HOUR

_Columns = Sequence[np.ndarray]  # those of `Reports`, and each report's place as they came


class _Page(NamedTuple):
    first: Any
    start: int
    size: int
    kinds: tuple[np.dtype, ...]


def in_batches(
    pieces: Iterable[Rows], axis: Axis, gaps: bool
) -> Iterator[tuple[Reports, Indices, float]]:
    """Batches of reports, with the table that each is from and the share done.

    Each batch is later than the one before, and within it the reports keep their order. None comes
    before all have been read. Those with no value are left out, unless `gaps`.
    """
    with ExitStack() as stack:
        store: IO[bytes] | None = None
        run, pages, ends = list[_Columns](), list[_Page](), dict[int, int]()
        count = stored = 0
        for rows in pieces:
            if count - stored >= _RUN:
                store = store or stack.enter_context(_scratch())
                pages, run, stored = pages + _write(store, run), [], count
            time, channel, value = rows.reports(gaps)
            run.append((time, channel.astype(np.int32), value, count + np.arange(len(time))))
            ends[rows.table] = count = count + len(time)
        batches: Iterable[_Columns] = [_joined(run)] if count else []
        if store:
            batches, run = _sweep(store, sorted(pages + _write(store, run)), axis), []
        tables, done = np.array(list(ends)), 0
        for time, channel, value, place in batches:
            done += len(time)
            table = tables[np.searchsorted(list(ends.values()), place, side="right")]
            yield (
                axis.unfolded(Reports(time, channel.astype(np.intp), value), table),
                table,
                done / count,
            )


def _sweep(store: IO[bytes], pages: Sequence[_Page], axis: Axis) -> Iterator[_Columns]:
    def load(page: _Page) -> _Columns:
        store.seek(page.start)
        return [np.frombuffer(store.read(page.size * k.itemsize), k) for k in page.kinds]

    left: list[_Columns] = []
    for start in range(0, len(pages), _PAGES_AT_ONCE):
        stop = start + _PAGES_AT_ONCE
        whole = _joined([*left, *map(load, pages[start:stop])])
        ready = np.ones(len(whole[0]), dtype=bool)
        if stop < len(pages):
            first = pages[stop].first
            ready = whole[0] < (first - (first - _A_CUT) % _CUT if axis.dated else first)
        rows, left = np.flatnonzero(ready), [[column[~ready] for column in whole]]
        if len(rows := rows[np.argsort(whole[-1][rows], kind="stable")]):
            yield [column[rows] for column in whole]


def _joined(parts: Sequence[_Columns]) -> _Columns:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _write(store: IO[bytes], parts: Sequence[_Columns]) -> list[_Page]:
    run, pages = _joined(parts), []
    order = np.argsort(run[0], kind="stable")
    try:
        for start in range(0, len(order), _PAGE):
            page = [column[order[start : start + _PAGE]] for column in run]
            pages.append(_Page(page[0][0], store.tell(), len(page[0]), tuple(c.dtype for c in run)))
            store.writelines(column.tobytes() for column in page)
        store.flush()
    except OSError as error:
        raise _no_room(error) from error
    return pages


def _scratch() -> IO[bytes]:
    try:
        return TemporaryFile()
    except OSError as error:
        raise _no_room(error) from error


def _no_room(error: OSError) -> OutputError:
    return OutputError(
        f"Putting the readings in order needs a temporary file: {error}. "
        "Set TMPDIR to a folder with room for 30 bytes a reading."
    )
