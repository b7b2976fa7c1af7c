"""Other tools' files: which format a path is in, and the module that converts it."""

import os
from collections.abc import Sequence
from glob import glob
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gridinv import atomic, limits
from gridinv.errors import GridError, GridinvError, listing
from gridinv.physics.grid import Grid

_CGMES_SUFFIXES = (".xml", ".rdf", ".zip")


class Format(NamedTuple):
    """`extra` names both the extra and the module here. `library` is what the extra installs."""

    title: str
    extra: str
    library: str

    def read(self, files: Sequence[Path], name: str) -> Grid:
        where = listing(files, 3)
        if find_spec(self.library) is None:
            raise GridError(
                f"{where} is a {self.title} model, and {self.library} is not installed. "
                f"Install it with: pip install 'gridinv[{self.extra}]'"
            )
        module = import_module(f"{__name__}.{self.extra}")
        try:
            return module.read(files, name)
        except GridinvError:
            raise
        except Exception as error:  # a damaged file makes a converter raise nearly anything
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise GridError(
                f"{where} cannot be read as {self.title} ({type(error).__name__}: {cause}). "
                "Check that it is whole, and that the tool it came from opens it."
            ) from error


CGMES = Format("CGMES", "cgmes", "lxml")
MATPOWER = Format("MATPOWER", "matpower", "matpowercaseframes")
PGM = Format("power-grid-model", "pgm", "power_grid_model")


def format_of(path: Path) -> Format | None:
    """None for pandapower's and OpenDSS's files, and for what is no grid file."""
    from gridinv.io.measured import is_dataset  # pyarrow, which a saved model does without

    suffix = path.suffix.lower()
    if suffix in _CGMES_SUFFIXES or os.path.isdir(path):  # noqa: PTH112 (as in `files_of`)
        return CGMES
    if suffix in (".m", ".mat"):
        return MATPOWER
    return PGM if suffix == ".json" and is_dataset(path) else None


def files_of(*paths: Path) -> list[Path]:
    """The files of a case, within the limit. A folder or a pattern stands for its CGMES files."""
    files: list[Path] = []
    for path in paths:
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            files.append(path)
            continue
        if is_folder := os.path.isdir(path):  # noqa: PTH112
            names = [str(path / name) for name in glob("*", root_dir=path)]  # noqa: PTH207
        else:
            names = glob(str(path))  # noqa: PTH207 (the pattern may be absolute)
        found = [Path(name) for name in sorted(names) if name.lower().endswith(_CGMES_SUFFIXES)]
        if not (found := [file for file in found if file.is_file()]):
            raise GridError(
                f"{path} is a folder with no CGMES .xml or .zip file. Give the grid file itself."
                if is_folder
                else f"{path}: there is no such file. Check the path."
            )
        files += found
    for file in files:
        atomic.protect(file)
    limits.GRID_BYTES.check(sum(file.stat().st_size for file in files), listing(paths, 3))
    return files
