"""The records of a region: which network each meter is on, and which networks have a grid file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gridinv import limits
from gridinv.errors import OptionError, listing
from gridinv.io.parsing.tables import open_table
from gridinv.readings.names import Names
from gridinv.readings.parsing.words import bare, role_of

_SUFFIX = "(id|name|number|no|nr|code|ref)?"
_HEADERS = {
    "network": re.compile(f"network{_SUFFIX}"),
    "transformer": re.compile(f"(distribution)?(transformer|trafo|xfmr|tx){_SUFFIX}"),
    "substation": re.compile(f"(distribution|secondary)?substation{_SUFFIX}"),
    "customer": re.compile(f"(customer|load|element|home|house|premise){_SUFFIX}"),
}
_GRID_SUFFIXES = (".dss", ".json", ".m", ".mat", ".zip")


@dataclass
class Network:
    """The `customers` and the recorded `transformers` are by meter."""

    name: str
    customers: dict[str, str] = field(default_factory=dict)
    transformers: dict[str, str] = field(default_factory=dict)


def read_register(path: Path) -> list[Network]:
    """The networks of a table of meters. A meter with no transformer is in none."""
    networks, first, problems = dict[str, Network](), dict[str, int](), []
    for row, meter, customer, transformer, name in _rows(path):
        if not (meter and name):
            continue
        network = networks.get(key := name.casefold()) or networks.setdefault(key, Network(name))
        customer = customer or meter
        if first.setdefault(meter, row) != row and network.customers.get(meter) != customer:
            problems.append(
                f"{path}, row {row}: row {first[meter]} has the meter {meter!r} in another place. "
                "Keep one of them."
            )
        network.customers[meter] = customer
        network.transformers[meter] = network.name if transformer in ("", name) else transformer
    limits.FEEDERS.check(len(networks), path)
    if problems or not networks:
        raise OptionError(*problems or [f"{path} has no meters. Add a row for each."])
    return list(networks.values())


def _rows(path: Path) -> Iterator[tuple[int, str, str, str, str]]:
    """Each row's number, meter, customer, transformer and network."""
    table = open_table(path, lambda cells: len(_columns(cells)), OptionError)
    if sheets := table.notes.get("sheets"):
        raise OptionError(f"{path}: {sheets} Keep the meters on one sheet.")
    found = _columns(table.header)
    meter = found.get("meter", found.get("customer"))
    transformer = found.get("transformer", found.get("substation", found.get("network")))
    if meter is None or transformer is None:
        raise OptionError(
            f"{path} needs the columns meter and transformer. It has {listing(table.header)}."
        )
    columns = meter, found.get("customer", meter), transformer, found.get("network", transformer)
    for block in table.blocks():
        cells = ([texts[k] for k in codes.tolist()] for codes, texts in map(block.texts, columns))
        yield from zip(block.rows.tolist(), *cells, strict=True)


def _columns(header: Sequence[str]) -> dict[str, int]:
    found = dict[str, int]()
    for k, cell in enumerate(header):
        roles = [role for role, words in _HEADERS.items() if words.fullmatch(bare(cell))]
        for role in roles or ["meter"] * (role_of(cell) == "name"):
            found.setdefault(role, k)
    return found


def find_grids(folder: Path, names: Sequence[str]) -> tuple[dict[str, Path], list[str]]:
    """The grid that is named after each network, and the names of the grids that are no one's.

    A grid is a file, a folder with a `Master.dss` or only one grid file, or a folder of CGMES.
    """
    if not folder.is_dir():
        raise OptionError(f"{folder} is not a folder. Give the one that the grid files are in.")
    known, found, others = Names(names), defaultdict[str, list[Path]](list), []
    for path in sorted(folder.absolute().iterdir()):
        if path.name.startswith(".") or not (path.is_dir() or _grid_files([path])):
            continue
        if (k := known.find(path.name if path.is_dir() else path.stem)) is None:
            others.append(path.name)
        else:
            found[names[k]].append(path)
    if twice := [path.name for paths in found.values() if paths[1:] for path in paths]:
        raise OptionError(f"{folder} has two grids for a network: {listing(twice)}. Keep one.")
    if not found:
        raise OptionError(
            f"No grid in {folder} is named after a network, as {names[0]}.dss would be. It has "
            f"{listing(others) or 'none'}. Rename them, or name each network's in a manifest."
        )
    return {name: _main_file(path) for name, (path,) in found.items()}, others


def _grid_files(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in _GRID_SUFFIXES]


def _main_file(path: Path) -> Path:
    files = _grid_files(path.iterdir()) if path.is_dir() else []
    files = [file for file in files if file.name.lower() == "master.dss"] or files
    return files[0] if len(files) == 1 else path
