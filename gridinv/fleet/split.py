"""One pass over a region's export, which gives each network a small export of its own.

The cells are copied as they are written. What they mean is left to the networks' workers, so a
fault in one meter's rows costs only its network.
"""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridinv.errors import ReadingError, listing
from gridinv.io.folders import Source
from gridinv.io.parsing.tables import FileBlock
from gridinv.io.readings import tables_of
from gridinv.io.results import escape
from gridinv.physics.arrays import Indices
from gridinv.readings.intake import located
from gridinv.readings.names import Names
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import Block, Table
from gridinv.readings.parsing.words import role_of
from gridinv.readings.units import unit_named

# Rows wait in memory, so that an export in time order does not open every file for a few of them.
_WAITING_BYTES, _WAITING_BYTES_A_NETWORK = 1 << 25, 1 << 13
_NOBODY = -1


class Splitter:
    """Appends each row to a CSV file in its network's folder. Tables with one header share a file.

    Args:
        networks: The number of each meter's network.
        folders: One for each network.

    Attributes:
        unlisted: The number of rows of each meter that is in no network. A row with none is "".
        notes: What the user should know of how the export was read.
    """

    def __init__(
        self, networks: Mapping[str, int], folders: Sequence[Path], options: ReadOptions
    ) -> None:
        self._names, self._folders, self._options = Names(list(networks)), folders, options
        self._network = np.array([*networks.values(), _NOBODY])
        self._most = max(_WAITING_BYTES, _WAITING_BYTES_A_NETWORK * len(folders))
        self._files: dict[bytes, int] = {}  # the number of each header
        self._waiting: list[tuple[Indices, pa.Array]] = []
        self._bytes = 0
        self.unlisted, self.notes = Counter[str](), list[str]()

    def split(self, export: Source, progress: Callable[[float], None]) -> None:
        tables, self.notes = tables_of(export, self._options)
        remarks, listed = dict[str, str](), False
        for number, (source, opened) in enumerate(tables.items()):
            if (table := opened(Names([]))) is None:
                continue
            with located(source):
                for done, found in self._copy(table):
                    listed |= found
                    progress((number + done) / len(tables))
            remarks = {kind: f"{source}: {note}" for kind, note in table.notes.items()} | remarks
        self._flush()
        self.notes += remarks.values()
        if not listed:
            raise ReadingError(
                f"No meter of the export is in the table of meters. The export has "
                f"{listing(self.unlisted, 3) or 'no rows'}, and the table has "
                f"{listing(self._names.all, 3)}. Give both the same names."
            )

    def _copy(self, table: Table) -> Iterable[tuple[float, bool]]:
        """After each block: the share that is done, and whether it had a listed meter."""
        header = table.header
        named = [k for k, cell in enumerate(header) if role_of(self._options.meant(cell)) == "name"]
        if not named and self._names.find(table.meter) is None:
            raise ReadingError(
                "No column names the meter, and the file is not named after one. Say which column "
                'does, as in --column "Site=meter".'
            )
        top = b""
        for block in table.blocks():
            if not len(block.rows):
                continue
            cells = [_quoted(_cells(block, k)) for k in range(len(header))]
            if named:
                found = [self._networks(block, k) for k in named]
                best = int(np.argmax([(own != _NOBODY).sum() for own in found]))
                network, lines = found[best], _lines(cells)
                units = not top and _has_units(block, len(header), named[best])
                top = top or csv_line(header) + (lines[0].as_py().encode() if units else b"")
                self._count_others(block, header, named[best], np.flatnonzero(network < 0)[units:])
            else:
                network = np.full(len(block.rows), self._network[self._names.find(table.meter)])
                units = not top and _has_units(block, len(header), None)
                names = [""] * units + [table.meter] * (len(network) - units)
                lines = _lines([*cells, _quoted(pa.array(names))])
                top = top or csv_line([*header, "Meter"]) + lines[0].as_py().encode() * units
                network[:units] = _NOBODY
            file, kept = self._files.setdefault(top, len(self._files)), network != _NOBODY
            self._waiting.append((file * len(self._folders) + network[kept], lines.filter(kept)))
            self._bytes += lines.nbytes
            if self._bytes > self._most:
                self._flush()
            yield block.done, bool(kept.any())

    def _networks(self, block: Block, column: int) -> Indices:
        codes, meters = block.texts(column)
        found = [_NOBODY if k is None else k for k in map(self._names.find, meters)]
        return self._network[found][codes]

    def _count_others(self, block: Block, header: list[str], column: int, rows: Indices) -> None:
        """Of the rows of no listed meter, empty ones and the headers of joined files are none's."""
        if not len(rows):
            return
        block = block.take(rows)
        texts, words = [block.texts(k) for k in range(len(header))], set(map(str.lower, header))
        codes, meters = texts[column]
        filled = np.any([own.where(list(map(bool, own.distinct))) for own in texts], axis=0)
        again = texts[column].where([bool(name) and name.lower() in words for name in meters])
        for k in np.flatnonzero(again):
            row = [own.distinct[own.codes[k]].lstrip("\ufeff").lower() for own in texts]
            if row != [cell.lower() for cell in header]:
                raise ReadingError(
                    f"row {block.rows[k]}: a second header differs from the first. Give every "
                    "part the same columns, in the same order, or keep each in its own file."
                )
        counts = np.bincount(codes[filled & ~again], minlength=len(meters))
        for meter, count in zip(meters, counts.tolist(), strict=True):
            self.unlisted.update({meter: count} if count else {})

    def _flush(self) -> None:
        if not self._waiting:
            return
        keys = np.concatenate([own for own, _ in self._waiting])
        order = np.argsort(keys, kind="stable")
        lines = pa.concat_arrays([own for _, own in self._waiting]).take(order)
        self._waiting, self._bytes, tops = [], 0, list(self._files)
        found, starts = np.unique(keys[order], return_index=True)
        groups = pa.LargeListArray.from_arrays([*starts, len(keys)], lines)
        texts = pc.binary_join(groups, pa.scalar("", lines.type))
        for key, text in zip(found.tolist(), texts, strict=True):
            number, network = divmod(key, len(self._folders))
            with (self._folders[network] / f"{number + 1}.csv").open("ab") as file:
                file.writelines([b"" if file.tell() else tops[number], text.as_buffer()])


def csv_line(cells: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(escape, cells))
    return text.getvalue().encode()


def _cells(block: Block, column: int) -> pa.Array:
    if isinstance(block, FileBlock):
        return block.columns[column].cast(pa.string()).fill_null("")
    codes, texts = block.texts(column)
    return pa.array(texts, pa.string()).take(codes)


def _quoted(cells: pa.Array) -> pa.Array:
    """For CSV, and so that a spreadsheet runs none as a formula."""
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), "\t")
    if not pc.match_substring_regex(joined, r'[",\r\n]|(^|\t) *([=+@]|-[^\t]*[^\t\d.])')[0].as_py():
        return cells
    formula = pc.and_not(
        pc.match_substring_regex(cells, r"^\s*[-=+@]"),
        pc.match_substring_regex(cells, r"^\s*[-+][\d.,]*([eE][-+]?\d+)?\s*$"),
    )
    start = pc.if_else(formula, "\"'", '"')
    return pc.binary_join_element_wise(start, pc.replace_substring(cells, '"', '""'), '"', "")


def _lines(columns: Sequence[pa.Array]) -> pa.Array:
    *cells, last = columns
    lines = pc.binary_join_element_wise(*cells, pc.binary_join_element_wise(last, "\n", ""), ",")
    return lines.cast(pa.large_string())


def _has_units(block: Block, width: int, meter: int | None) -> bool:
    """Whether the first row gives the columns' units, and so belongs to the header."""
    first = block.take(np.array([0]))
    row = [first.texts(k).distinct[0].strip(" -[]()") for k in range(width)]
    numbers = any(cell[:1].isdigit() for cell in row)
    return not numbers and (meter is None or not row[meter]) and any(map(unit_named, row))
