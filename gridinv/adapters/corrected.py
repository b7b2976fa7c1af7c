"""Writing a corrected grid in the format of the file that it came from."""

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from gridinv.adapters.cases import list_cases, load_grid
from gridinv.adapters.converters import format_of
from gridinv.atomic import all_or_none, check_writable, protect
from gridinv.errors import GridError, OutputError
from gridinv.physics.edits import Edits, edited
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import Places

_HEADER = "! Corrections by gridinv."
_CAUTION = (
    "! If you change an element later, gridinv leaves out its correction. OpenDSS does not, so\n"
    "! delete that element's lines here, unless you changed only a line's length.\n"
)
_FORMATS = {".json": "a pandapower network", ".dss": "a script of edits for OpenDSS"}


def check_grid_target(case: Any, path: Path) -> None:
    """Raise an error if the corrections of this case cannot be written to `path`."""
    source = file_of(case)
    if source and (foreign := format_of(source)):
        raise OutputError(
            f"Cannot write {path}: corrections are not saved as {foreign.title}. Write their "
            "table with --corrections, and make them in the tool that the grid came from."
        )
    suffix = source.suffix.lower() if source else ".json"
    if source:
        protect(source, included=True)
    check_writable(path)
    if suffix in _FORMATS and path.suffix.lower() != suffix:
        raise OutputError(f"Cannot write {path}: it is {_FORMATS[suffix]}, so end it in {suffix}.")
    if suffix == ".dss" and path.exists():
        with path.open("rb") as file:
            start = file.read(len(_HEADER))
        if start not in (b"", _HEADER.encode()):
            raise OutputError(
                f"Cannot write {path}: gridinv did not write the script that is there, which may "
                "be a part of the model. Choose another name, or remove it."
            )


def write_corrected(case: Any, edits: Edits, wanted: Grid, path: Path) -> None:
    """Write `case` with `edits`, which must make it the grid `wanted`.

    Other corrections that are at `path` are kept, as `NAME.1.bak`, `NAME.2.bak` and so on.
    """
    check_grid_target(case, path)
    filed, source = load_grid(case), file_of(case)
    if not becomes(filed, edits, wanted):
        raise GridError(
            f"Grid {filed.name!r} is not the grid that the model was trained on. Give that file "
            "as it was then, without the corrections, or train again."
        )
    if source and source.suffix.lower() == ".dss":
        from gridinv.adapters.opendss.edits import edit_script

        text = f"{_HEADER} Redirect this script after {source.name!r}, then solve.\n{_CAUTION}"
        text += edit_script(source, edits)
    else:
        from gridinv.adapters.pandapower.edits import edited_json

        text = edited_json(source or case, edits)
    files = {path: text.encode()}
    if path.exists() and (earlier := path.read_bytes()) not in (b"", files[path]):
        backups = (path.with_name(f"{path.name}.{k}.bak") for k in count(1))
        files[next(name for name in backups if not os.path.lexists(name))] = earlier
    with all_or_none(list(files)) as drafts:
        for draft, data in zip(drafts, files.values(), strict=True):
            draft.write_bytes(data)


def file_of(case: Any) -> Path | None:
    """The grid file, or None for a pandapower network."""
    if isinstance(case, str) and (known := list_cases().get(case)):
        return known.path
    if isinstance(case, str | os.PathLike):
        return Path(case)
    if isinstance(case, Mapping) and hasattr(case, "bus"):
        return None
    raise GridError(
        f"A {type(case).__name__} has no file to correct. Give the path of the pandapower .json "
        "or OpenDSS .dss file, or the pandapower net."
    )


def becomes(filed: Grid, edits: Edits, wanted: Grid) -> bool:
    sizes = [(len(g.nodes), len(g.branches), len(g.loads), len(g.taps)) for g in (filed, wanted)]
    if sizes[0] != sizes[1] or len(edits.errors) < Places.of(filed).ratio.stop:
        return False
    grid = edited(filed, edits)
    return (
        [load.port for load in grid.loads] == [load.port for load in wanted.loads]
        and [tap.position for tap in grid.taps] == [tap.position for tap in wanted.taps]
        and all(
            (a.index, a.nodes) == (b.index, b.nodes)
            and np.abs(a.admittance - b.admittance).max() <= 1e-6 * np.abs(b.admittance).max()
            for a, b in zip(grid.branches, wanted.branches, strict=True)
        )
    )
