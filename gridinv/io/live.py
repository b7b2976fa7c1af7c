"""Lines of CSV as a table whose rows come as they arrive."""

import codecs
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np

from gridinv import limits
from gridinv.errors import ReadingError
from gridinv.io.parsing.tables import TITLE_ROWS
from gridinv.io.parsing.text import Row, Top, split
from gridinv.readings.intake import Tables
from gridinv.readings.names import Names
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import Block, Table, unescape
from gridinv.readings.parsing.layout import Layout, known_cells, name_and_unit
from gridinv.readings.parsing.matcher import Fault
from gridinv.readings.parsing.numbers import parse
from gridinv.readings.parsing.words import meaning_of

SOURCE = "Standard input"
_NOT_UTF8 = "It is not UTF-8 text. Send CSV in UTF-8."


def of_stream(stream: IO[bytes], options: ReadOptions, fault: Fault) -> Tables:
    return {SOURCE: lambda names: _Stream(stream, names, options, fault)}


class _Arrivals(io.TextIOBase):
    """The lines of a stream. Those in `waiting` have arrived, and can be read without a wait."""

    def __init__(self, stream: IO[bytes]) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a garbled byte costs one cell
        self._stream, self._decoder = stream, io.IncrementalNewlineDecoder(utf8, True)
        self.waiting, self._rest = deque[str](), ""

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        while not self.waiting:
            data = self._stream.read1(1 << 16)  # type: ignore[attr-defined]
            *lines, self._rest = (self._rest + self._decoder.decode(data, not data)).split("\n")
            limits.LINE_LENGTH.check(len(self._rest), SOURCE)
            self.waiting.extend(f"{line}\n" for line in lines)
            if not data:
                self.waiting.append(self._rest)
                self._rest = ""
        return self.waiting.popleft()


class _Stream(Table):
    """A block is the lines that have arrived. An empty line is a block with no rows."""

    source, live = SOURCE, True

    def __init__(self, stream: IO[bytes], names: Names, options: ReadOptions, fault: Fault) -> None:
        self._lines, self._fault, self.notes = _Arrivals(stream), fault, {}
        self._top = Top(self._lines, SOURCE)  # type: ignore[arg-type]
        self._heading = _find_header(self._top, names, options)
        self.header = self._heading.cells

    def blocks(self) -> Iterator[Block]:
        width, rows = len(self.header), dict[int, list[str]]()
        named = max(k for k, cell in enumerate(self.header, 1) if cell)
        for number, line in self._top.below(self._heading):
            row = split(line, self._heading.delimiter)
            if filled := bool("".join(row).strip()):
                if len(row) < named or any(row[width:]):
                    why = f"it has {len(row)} cells and the header {width}, so none of it is used."
                    self._fault([f"{SOURCE}, row {number}: {why}"])
                    row = row[:1]
                rows[number] = row[:width] + [""] * (width - len(row))
            if rows and not (filled and self._lines.waiting and self._lines.waiting[0]):
                yield Block(np.array(list(rows.values()), dtype=object), np.array(list(rows)))
                rows = {}
            if not filled:
                yield Block(np.zeros((0, width), dtype=object), np.zeros(0, dtype=int))


def _find_header(top: Top, names: Names, options: ReadOptions) -> Row:
    """The first line that names readings, since no later one can be waited for.

    Any other line is a title, unless a line of as many numbers follows. Then it is a faulty header.
    """

    def known(row: Row) -> int:
        return known_cells([options.meant(cell) for cell in row.cells], names)

    faulty: Row | None = None
    for rows in islice(top, TITLE_ROWS):
        trimmed = [row._replace(cells=[unescape(cell) for cell in row.cells]) for row in rows]
        row = max(trimmed, key=lambda row: (known(row), len(row.cells)))
        cells, line = [options.meant(cell) for cell in row.cells], "".join(row.cells)
        filled, count = sum(map(bool, cells)), known(row)
        numeric = sum(any(parse(cell, mark) is not None for mark in ".,") for cell in cells)
        if faulty and count < 2 and filled < 2 * numeric and len(cells) == len(faulty.cells):
            break
        if "\ufffd" in line and ("\0" in line or count > 1):  # UTF-16 begins with such a mark
            raise ReadingError(_NOT_UTF8)
        own = any(names.find(name_and_unit(cell, names)[0]) is not None for cell in cells)
        own = own or (count > 1 and any(meaning_of(cell).is_channel for cell in cells))
        if (count > 1 or len(cells) == 1) and (own or Layout(cells, names).long):
            return row
        if (count > 1 or filled > 1) and (faulty is None or count >= known(faulty)):
            faulty = row
    if faulty is None:
        raise ReadingError("There is no header. Begin with a line of time and the sensors' names.")
    return faulty
