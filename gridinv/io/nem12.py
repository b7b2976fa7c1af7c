"""Australia's NEM12 files of interval data, as a table with a row for each reading."""

import csv
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.io.parsing.text import lines, opened
from gridinv.readings.parsing.cells import Block, Table

_DAYS_AT_ONCE = 500
_FIELDS = ["uom", "t_start", "t_end", "quality_method", "read_value"]


def is_nem12(top: str) -> bool:
    """Whether text begins as such a file does: with its header, or with a meter's details."""
    cells = top.lstrip("\ufeff\r\n").replace('"', "").upper().split(",")
    return cells[:2] == ["100", "NEM12"] or (cells[0] == "200" and "\n300," in top)


class Nem12(Table):
    """nemreader reads it, some days at a time. The market's clock is UTC+10 all year."""

    def __init__(self, path: Path) -> None:
        self._path, self.source, self.notes = path, str(path), {}
        self.header = ["NMI", "Suffix", "Unit", "Start (UTC+10)", "End", "Quality", "Value"]

    def blocks(self) -> Iterator[Block]:
        with opened(self._path) as (file, raw):
            details: list[str] = []
            held: list[tuple[int, list[str]]] = []
            for number, row in enumerate(csv.reader(lines(file, self._path)), 1):
                kind = row[0].strip() if row else ""
                if kind in ("200", "300") and len(held) >= _DAYS_AT_ONCE:
                    yield self._block(held, raw.tell() / raw.size())
                    held = [(number, details)]
                details = row if kind == "200" else details
                held += [(number, row)] * (kind not in ("", "100", "500", "900"))
            yield self._block(held, 1)

    def _block(self, rows: list[tuple[int, list[str]]], done: float) -> Block:
        from nemreader.nem_reader import parse_nem12_rows

        readings, numbers, count = [], [], 0
        starts = np.cumsum([row[0].strip() == "200" for _, row in rows])
        for _, group in groupby(zip(starts, rows, strict=True), lambda pair: pair[0]):
            own = [row for _, row in group]
            days = [(number, row) for number, row in own if row[0].strip() == "300"]
            try:
                count = 24 * 60 // int(own[0][1][8])
                if short := [
                    n for n, row in days if len(row) < count + 3 or not row[count + 2][:1].isalpha()
                ]:
                    raise ReadingError(
                        f"row {short[0]}: this day does not have {count} values and a quality "
                        "flag, as its record 200 says. Correct it, or remove the row."
                    )
                found = parse_nem12_rows([*(row for _, row in own), ["900"]]).readings
            except (ValueError, LookupError, ZeroDivisionError) as error:
                raise ReadingError(
                    f"row {own[0][0]}: the records of this meter are not NEM12 "
                    f"({error.__cause__ or error}). Export the file again."
                ) from error
            for meter, channels in found.items():
                for suffix, values in channels.items():
                    readings += [(meter, suffix, *(getattr(v, f) for f in _FIELDS)) for v in values]
            numbers += [number for number, _ in days for _ in range(count)]
        return Block(pd.DataFrame(readings, columns=self.header), np.array(numbers), done)
