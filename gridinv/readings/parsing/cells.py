"""A table as a header and blocks of cells, be it a file, a stream or a DataFrame."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.readings.parsing.clock import cell_text
from gridinv.readings.parsing.words import role_of

INDEX = -1
"""The number of the column that is a DataFrame's index."""


def unescape(text: str) -> str:
    """Trim a cell, and drop the apostrophe that keeps a spreadsheet from running it."""
    text = text.strip()
    return text[1:] if text[:1] == "'" and text.lstrip("'")[:1] in tuple("-=+@") else text


class Texts(NamedTuple):
    """Cells as the `codes` of `distinct` texts, which are trimmed, and "" for an empty cell."""

    codes: Indices
    distinct: list[str]

    def where(self, flags: Sequence[bool]) -> Flags:
        """A flag for each cell, from one for each distinct text."""
        return np.array(flags, dtype=bool)[self.codes]


NO_TEXTS = Texts(np.zeros(0, dtype=np.intp), [])


def combined(columns: Sequence[Texts]) -> tuple[Indices, list[tuple[str, ...]]]:
    """The distinct rows of some columns, and which of them each row is."""
    codes, rows = columns[0].codes, list[tuple[str, ...]](zip(columns[0].distinct))
    for other, texts in columns[1:]:
        codes, pairs = pd.factorize(codes.astype(np.int64) * len(texts) + other)
        rows = [(*rows[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs.tolist()]
    return codes, rows


class Block:
    """Some rows of a table. This class holds them as a DataFrame or an array of objects.

    Attributes:
        rows: What messages call each row.
        done: The share of the table that has been read with them.
    """

    def __init__(self, cells: pd.DataFrame | np.ndarray, rows: np.ndarray, done: float = 1) -> None:
        self._cells, self.rows, self.done = cells, rows, done

    def take(self, rows: Indices) -> Self:
        return type(self)(self._cells.take(rows, axis=0), self.rows[rows], self.done)

    def given(self, column: int) -> pd.Index | None:
        """A column as the user's own objects, unless it was read from text."""
        if not isinstance(frame := self._cells, pd.DataFrame):
            return None
        if column == INDEX:
            return frame.index.to_flat_index()
        cells = frame.iloc[:, column]
        return pd.Index(cells.array.copy(), dtype=cells.dtype)

    def texts(self, column: int) -> Texts:
        given = self.given(column)
        return _texts(self._cells[:, column] if given is None else given)

    def plain(self, columns: Sequence[int], mark: str) -> tuple[Reals, Indices, Texts]:
        """The plain numbers as (rows, columns), and the flat places and texts of other cells."""
        table = self._table(columns)
        if table.dtype.kind in "fiub":
            return table.astype(float), NO_TEXTS.codes, NO_TEXTS
        cells = table.astype(object).ravel()
        values = np.full(len(cells), np.nan)
        if mark == "." or not any(isinstance(cell, str) for cell in cells):
            with suppress(TypeError):
                values[:] = pd.to_numeric(cells, errors="coerce")
        else:
            typed = np.array([isinstance(cell, float | int) for cell in cells])
            values[typed] = cells[typed]
        others = np.flatnonzero(np.isnan(values) & pd.notna(cells))
        return values.reshape(table.shape), others, _texts(cells[others])

    def marked(self, columns: Sequence[int]) -> list[str]:
        """A sample of the cells that may show the decimal mark."""
        if isinstance(self._cells, pd.DataFrame):
            kinds = self._cells.dtypes.to_numpy()
            columns = [k for k in columns if kinds[k].kind in "OU"]
        cells = self._table(columns).ravel() if columns else NO_TEXTS.codes
        return [cell for cell in cells[:: 1 + len(cells) // 5000] if isinstance(cell, str)]

    def _table(self, columns: Sequence[int]) -> np.ndarray:
        if not isinstance(frame := self._cells, pd.DataFrame):
            return frame[:, columns]
        whole = list(columns) == list(range(frame.shape[1]))
        return (frame if whole else frame.take(columns, axis=1)).to_numpy()


def _texts(cells: np.ndarray | pd.Index) -> Texts:
    codes, distinct = pd.factorize(cells)
    texts = [unescape(cell_text(cell)) for cell in distinct]
    return Texts(codes % (len(texts) + 1), texts + [""] * bool((codes < 0).any()))


class Table:
    """A header, and the rows under it.

    Attributes:
        source: What messages call it, if it has a name.
        meter: The name of its file without the suffix, which may be a meter's.
        index: For a DataFrame, the header of its index.
        live: Its rows are read only once, and answered as they come.
        notes: What the user should know of how it was read, by kind.
    """

    header: list[str]
    notes: dict[str, str]
    source = meter = ""
    index: str | None = None
    live = False

    def blocks(self) -> Iterator[Block]:
        """The rows, from the top at each call."""
        raise NotImplementedError


class FrameTable(Table):
    def __init__(self, frame: pd.DataFrame) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise ReadingError(
                f"The readings are a {type(frame).__name__}. "
                "Give a DataFrame with a row for each snapshot and a column for each sensor."
            )
        levels = [str(name) for name in frame.index.names if name not in (None, *frame.columns)]
        if len(levels) == frame.index.nlevels and "name" in map(role_of, levels):
            frame = frame.reset_index()
        self.frame, self.notes = frame, {}
        self.header = [cell_text(cell).strip() for cell in frame.columns.tolist()]
        dated = frame.index.dtype.kind == "M" or isinstance(frame.index, pd.PeriodIndex)
        name = str(frame.index.name)
        self.index = name if role_of(name) in ("time", "date") else "time" * dated

    def blocks(self) -> Iterator[Block]:
        yield Block(self.frame, self.frame.index)
