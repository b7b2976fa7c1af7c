"""The manifest: a table with a row for each feeder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from typing import Any

from gridinv import limits
from gridinv.errors import OptionError, listing
from gridinv.fleet.ledger import RESULTS, STUDIES, aside
from gridinv.io.parsing.tables import open_table
from gridinv.readings.parsing.cells import unescape

# Most rows have no use for these, so a header that is like one of them is taken for the user's own.
_RARE = ("nominal_v", "transformers", "transformer_kva", "limits")
COLUMNS = (
    "name",
    "case",
    "sensors",
    "measurements",
    "model",
    "method",
    "history",
    "exact_grid",
    "skip_unknown",
    "seed",
    "smooth",
    "dayfirst",
    "decimal",
    "every",
    "timezone",
    "stamps",
    "tolerances",
    "profiles",
    *_RARE,
)
SUMMARY, PAGE, READINGS = "fleet.csv", "fleet.html", "fleet.readings"
_TAKEN = (SUMMARY, PAGE, READINGS, aside(Path(SUMMARY)).name, aside(Path(PAGE)).name)

_SAFE_NAME = re.compile(r"\w([\w .+()-]*[\w+()-])?")
_NAME_BYTES = 200  # file systems allow 255
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?")  # no folder's name on Windows
_MISSPELT = 0.8  # a header this like a known one is a slip, and not the user's own column
# Ignoring one of these would quietly give a feeder no estimates, other sensors or other dates.
_MEANT = {"readings": "measurements", "meters": "sensors", "monthfirst": "dayfirst"}


@dataclass(frozen=True)
class Settings:
    """What a run says of all its feeders. A row's own cells come first.

    Attributes:
        reading: Options of `ReadOptions.of`.
        of_region: The readings are split from an export. With no other history they are that too.
    """

    reading: Mapping[str, Any] = field(default_factory=dict)
    nominal_v: float | None = None
    studies: bool = False
    limits: tuple[float | str, float | str] | None = None
    direction: str = "export"
    risk: float = 0.05
    of_region: bool = False


@dataclass(frozen=True)
class Feeder:
    """One row, as text. Its cells are judged only when it runs, so that it fails alone.

    Attributes:
        base: The folder that its paths are relative to.
        cells: One for each of `COLUMNS`.
        folder: Where its results go.
    """

    name: str
    base: Path
    cells: dict[str, str]
    folder: Path
    settings: Settings = field(default_factory=Settings)

    @property
    def results(self) -> tuple[str, ...]:
        """The files that are made from its measurements."""
        return (*RESULTS, *STUDIES) if self.settings.studies else RESULTS

    def path(self, column: str) -> Path | None:
        """The cell as a path, which may have been typed on Windows or begin with ~."""
        text = self.cells[column].strip('"').replace("\\", "/")
        if text.startswith("~/"):
            return Path(text).expanduser()
        return self.base / text if text else None


def read_manifest(path: Path, output: Path, *, of_region: bool = False) -> list[Feeder]:
    """The feeders. Raises OptionError with every fault in the header or in the names.

    Args:
        of_region: The rows only say more of a region's networks, whose names may be any text.
    """
    table = open_table(path, lambda cells: sum(c.lower() in COLUMNS for c in cells), OptionError)
    headers = [header.lower() for header in table.header]
    if "case" not in headers:  # another name for `grid`
        headers = ["case" if header == "grid" else header for header in headers]
    columns = _columns(headers, path, of_region)
    feeders: list[Feeder] = []
    first: dict[str, int] = {}
    problems = []
    if sheets := table.notes.get("sheets"):
        problems.append(f"{path}: {sheets} Keep the feeders on one sheet.")
    for block in table.blocks():
        values = zip(*(block.columns[k].to_pylist() for k in columns.values()), strict=True)
        for row, given in zip(block.rows.tolist(), values, strict=True):
            cells = dict.fromkeys(COLUMNS, "") | dict(zip(columns, map(_text, given), strict=True))
            if not any(cells.values()):
                continue
            name = cells["name"]
            if not (_is_safe(name) or (of_region and name)):
                problems.append(
                    f"{path}, row {row}: the name {name!r} cannot be a folder's. Use letters, "
                    "digits and _, with spaces, dots and dashes between them."
                )
            elif first.setdefault(name.casefold(), row) != row:
                problems.append(
                    f"{path}, row {row}: row {first[name.casefold()]} is named {name!r} too. "
                    "Give each feeder a name that differs in more than letter case."
                )
            feeders.append(Feeder(name, path.absolute().parent, cells, output.absolute() / name))
        limits.FEEDERS.check(len(feeders), path)
    if problems or not feeders:
        raise OptionError(*problems or [f"{path} has no feeders. Add a row for each."])
    return feeders


def _columns(headers: list[str], path: Path, of_region: bool) -> dict[str, int]:
    problems = [
        f"{path} has the column {c} twice. Keep one." for c in COLUMNS if headers.count(c) > 1
    ]
    absent = {c: c for c in COLUMNS if c not in headers and (of_region or c not in _RARE)}
    absent |= {word: column for word, column in _MEANT.items() if column in absent}
    for header in headers:
        words = re.sub(r"[ _-]?(file|path|csv)(name)?$", "", header)
        near = get_close_matches(words, absent, n=1, cutoff=_MISSPELT)
        if header not in COLUMNS and near:
            problems.append(
                f"{path} has a column {header!r}. Did you mean {absent[near[0]]!r}? "
                "If it is your own, rename it."
            )
    if "name" not in headers or not (of_region or {"case", "model", "history"} & set(headers)):
        problems.append(
            f"{path} needs the column name, and case or model. It may have {listing(COLUMNS, 30)}."
        )
    if problems:
        raise OptionError(*problems)
    return {column: headers.index(column) for column in COLUMNS if column in headers}


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():  # whole numbers, in a column with gaps
        cell = int(cell)
    return "" if cell is None else unescape(str(cell))


def folder_name(name: str) -> str:
    """A network's name, if that can be a folder's. Otherwise its words and a mark of its own."""
    if _is_safe(name):
        return name
    words = "_".join(re.findall(r"\w+", name))[: _NAME_BYTES // 5]
    return f"{words}_{sha256(name.encode()).hexdigest()[:8]}"


def _is_safe(name: str) -> bool:
    reserved = name.lower() in _TAKEN or _DEVICE.fullmatch(name.lower())
    return bool(_SAFE_NAME.fullmatch(name)) and len(name.encode()) <= _NAME_BYTES and not reserved
