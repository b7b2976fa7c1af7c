"""What a part of the benchmark gives: tables whose figures may stand beside a bar."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class Skipped(Exception):
    """A part or a peer does not apply. The message says why."""


@dataclass(frozen=True)
class Barred:
    """A figure with its bar. One that is not a number misses it."""

    value: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        least = -math.inf if self.least is None else self.least
        return bool(least <= self.value <= (math.inf if self.most is None else self.most))

    def __str__(self) -> str:
        if self.least is not None and self.most is not None:
            bar = f"{_text(self.least)} to {_text(self.most)}"
        else:
            bar = f"≤ {_text(self.most)}" if self.least is None else f"≥ {_text(self.least)}"
        value = _text(self.value)
        return f"{value} ({bar}, met)" if self.met else f"**{value} ({bar}, missed)**"


Cell = str | float | Barred | None
Row = Mapping[str, Cell]


def barred(value: float, least: float | None = None, most: float | None = None) -> Cell:
    """The figure, with a bar if it has one."""
    return value if least is None and most is None else Barred(value, least, most)


def measured(what: str, cell: Cell) -> Row:
    """A row of a table that has one figure a row."""
    return {"what": what, "measured": cell}


@dataclass(frozen=True)
class Table:
    """Rows by column name. A row may lack some columns, and a skipped part has no rows."""

    title: str
    rows: Sequence[Row] = ()
    note: str = ""

    @property
    def bars(self) -> list[Barred]:
        return [cell for row in self.rows for cell in row.values() if isinstance(cell, Barred)]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        words = [any(isinstance(row.get(name), str) for row in self.rows) for name in columns]
        lines = [columns, ["---" if left else "--:" for left in words]] if columns else []
        lines += [[_text(row.get(name)) for name in columns] for row in self.rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return (
            "\n\n".join(filter(None, [f"### {_text(self.title)}", grid, _text(self.note)])) + "\n"
        )

    def record(self) -> dict[str, Any]:
        """The table, ready for JSON."""
        rows = [{name: _plain(cell) for name, cell in row.items()} for row in self.rows]
        return {"title": self.title, "rows": rows, "note": self.note}


def _text(cell: Cell) -> str:
    if cell is None or isinstance(cell, Barred):
        return str(cell or "")
    if isinstance(cell, str):  # it may hold a name from the user's grid
        return " ".join(cell.split()).replace("|", r"\|").replace("<", "&lt;").replace("[", r"\[")
    return f"{cell:,.0f}" if 999.5 <= abs(cell) < 1e9 else f"{cell:.3g}"


def _plain(cell: Cell) -> Any:
    if isinstance(cell, Barred):
        return {**vars(cell), "value": _plain(cell.value), "met": cell.met}
    if cell is None or isinstance(cell, str):
        return cell
    return float(cell) if math.isfinite(cell) else None
