"""The tables of a MATPOWER case, out of a `.m` or a `.mat` file, and checked."""

import struct
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matpowercaseframes.constants import COLUMNS
from scipy.io import loadmat

from gridinv import limits
from gridinv.adapters.converters.matpower_script import NAMES, TABLES, read_script
from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Reals

Row = dict[str, float]
"""By MATPOWER's names for the columns."""

_LAST = {"bus": "VMIN", "gen": "PMIN", "branch": "BR_STATUS"}
_MAY_BE_INFINITE = ("VMAX", "VMIN", "QMAX", "QMIN", "PMAX", "PMIN", "RATE_A", "RATE_B", "RATE_C")
_UNREAD = ("BUS_AREA", "ZONE", "MBASE")
_USED = (*TABLES, *NAMES, "baseMVA", "version")
# These change the power flow: callbacks, and the three-phase tables of MATPOWER 8.
_REFUSED = ("userfcn", "bus3p", "line3p", "load3p", "gen3p", "xfmr3p", "shunt3p", "buslink")
_MAT_HEADER, _MAT_COMPRESSED, _CHUNK = 128, 15, 1 << 14


class Case(NamedTuple):
    """`is_solved`: it has the branches' flows, so its voltages are no mere starting point."""

    base_mva: float
    bus: list[Row]
    gen: list[Row]
    branch: list[Row]
    bus_names: list[str]
    fuels: list[str]
    is_solved: bool
    notes: list[str]


def read_case(path: Path) -> Case:
    fields = read_script(path) if path.suffix.lower() == ".m" else _read_mat(path)
    if refused := [field for field in _REFUSED if field in fields]:
        raise GridError(
            f"{path} has the fields {listing(refused)}, which change its power flow and are not "
            "read. Remove them, and put what they stand for into bus, gen and branch."
        )
    bus, gen, branch = (
        [dict(zip(COLUMNS[kind], row, strict=False)) for row in table.tolist()]
        for kind, table in zip(TABLES, _checked(fields, path), strict=True)
    )
    names = [
        [str(own or "").strip() for own in np.ravel(np.array(fields.get(field)))] for field in NAMES
    ]
    bus_names, fuels = (
        own if len(own) == len(table) else [""] * len(table)
        for own, table in zip(names, (bus, gen), strict=True)
    )
    solved = any(row.get("QF") and "QT" in row for row in branch)
    unused = [field for field in fields if field not in _USED]
    notes = [f"These fields of the case are left out: {listing(unused)}."] * bool(unused)
    return Case(float(fields["baseMVA"]), bus, gen, branch, bus_names, fuels, solved, notes)


def _read_mat(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    if data.startswith((b"MATLAB 7.3", b"#")):
        raise GridError(
            f"{path} is in MATLAB's HDF5 format or Octave's text. Save it with the option -v7."
        )
    _check_unpacked(data, path)
    found = {k: v for k, v in loadmat(BytesIO(data), simplify_cells=True).items() if k[0] != "_"}
    cases = {k: v for k, v in found.items() if isinstance(v, dict) and "bus" in v}
    if len(cases) > 1 and "mpc" not in cases:
        raise GridError(f"{path} holds the cases {listing(cases)}. Save one, or name it mpc.")
    return cases.get("mpc") or next(iter(cases.values()), found)


def _check_unpacked(data: bytes, path: Path) -> None:
    """A variable does not state its unpacked size truly, so count it, keeping nothing."""
    at, total = _MAT_HEADER, 0
    order = ">" if data[_MAT_HEADER - 2 : _MAT_HEADER] == b"MI" else "<"
    while at + 8 <= len(data):
        kind, size = struct.unpack_from(f"{order}II", data, at)
        start, at = at + 8, at + 8 + size
        stream, end = zlib.decompressobj(), min(at, len(data))
        for k in range(start, end, _CHUNK) if kind == _MAT_COMPRESSED else ():
            total += len(stream.decompress(data[k : min(k + _CHUNK, end)]))
            limits.GRID_UNZIPPED_BYTES.check(total, path)


def _checked(fields: dict[str, Any], path: Path) -> list[Reals]:
    if missing := [field for field in ("baseMVA", *TABLES) if field not in fields]:
        raise GridError(f"{path} is not a MATPOWER case: it has no {listing(missing)}.")
    if not 0 < float(fields["baseMVA"]) < np.inf:
        raise GridError(f"{path}: baseMVA must be above zero.")
    tables = {kind: np.array(fields[kind], dtype=float, ndmin=2) for kind in TABLES}
    limits.NODES.check(len(tables["bus"]), path)
    rules = {}
    for kind, table in tables.items():
        if table.shape[1] < (width := COLUMNS[kind].index(_LAST[kind]) + 1):
            raise GridError(f"{path}: {kind} needs rows of at least {width} numbers.")
        for name, column in zip(COLUMNS[kind][:width], table.T, strict=False):
            if name not in (*_MAY_BE_INFINITE, *_UNREAD):
                rules[kind, f"{name} is not a number"] = ~np.isfinite(column)
    bus, gen, branch = tables.values()
    numbers = bus[:, 0]
    _, which, count = np.unique(numbers, return_inverse=True, return_counts=True)
    rules |= {
        ("bus", "each bus needs a whole number of its own"): (count[which] > 1)
        | ~((numbers >= 0) & (numbers == np.floor(numbers))),
        ("bus", "BUS_TYPE must be 1, 2, 3 or 4"): ~np.isin(bus[:, 1], (1, 2, 3, 4)),
        ("gen", "its bus is not in the bus table"): ~np.isin(gen[:, 0], numbers),
        ("branch", "an end is not in the bus table"): ~np.isin(branch[:, :2], numbers).all(axis=1),
    }
    problems = [
        f"{path}, {kind} row {listing(np.flatnonzero(broken) + 1)}: {rule}."
        for (kind, rule), broken in rules.items()
        if broken.any()
    ]
    if problems:
        raise GridError(*problems)
    return [bus, gen, branch]
