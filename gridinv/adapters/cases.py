"""Finding and opening a case: a built-in feeder, a file, a pandapower network or a grid.

A built-in case is a folder of data. It holds `case.toml`, the grid file that this names, and a
file `sensors/SET.csv` for each set of sensors.
"""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from gridinv import limits
from gridinv.adapters.converters import CGMES, Format, files_of, format_of
from gridinv.errors import GridError, SensorError, listing
from gridinv.physics.grid import Grid
from gridinv.physics.operation.controllers import regulator
from gridinv.physics.sensors import Sensor
from gridinv.simulation.positions import analogue, with_positions
from gridinv.simulation.scenario import Scenario, Truth

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the cases inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "cases" if (_PACKAGE / "cases").is_dir() else _PACKAGE.parent / "cases"


@dataclass(frozen=True)
class BuiltIn:
    """What a case's folder holds.

    Attributes:
        path: The grid file.
        sensor_sets: The name of each set, the default first.
        shifts: The equipment that some shifts move, as `make_scenario` takes it in `named`.
        regulators: For some taps, the settings that `regulator` takes.
    """

    name: str
    description: str
    source: str
    path: Path
    sensor_sets: tuple[str, ...]
    shifts: Mapping[str, Any]
    regulators: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """A grid together with the solver that gives its true states.

    Attributes:
        solve: Takes sensors and a scenario to their `Truth`. It runs pandapower or OpenDSS,
            whichever the grid came through, and otherwise gridinv's own power flow.
        path: The grid file, if there is one.
    """

    grid: Grid
    solve: Callable[[Sequence[Sensor], Scenario], Truth] = field(repr=False)
    path: Path | None = None
    shifts: Mapping[str, Any] = field(default_factory=dict)


def list_cases() -> dict[str, BuiltIn]:
    """The built-in cases, by name."""
    folders = sorted(file.parent for file in FOLDER.glob("*/case.toml"))
    return {folder.name: _describe(folder) for folder in folders}


def _describe(folder: Path) -> BuiltIn:
    file = folder / "case.toml"
    try:
        facts = tomllib.loads(file.read_text(encoding="utf-8"))
        others = sorted({path.stem for path in folder.glob("sensors/*.csv")} - {facts["sensors"]})
        about = facts["description"], facts["source"], folder / facts["grid"]
    except (ValueError, KeyError) as error:
        raise GridError(
            f"{file} cannot be read ({error}). It needs description, source, grid and sensors."
        ) from error
    tables = facts.get("shifts", {}), facts.get("regulators", {})
    return BuiltIn(folder.name, *about, (facts["sensors"], *others), *tables)


def sensor_file(case_name: str, set_name: str | None = None) -> Path:
    """The file of a built-in case's sensor set, or of its default set."""
    case = list_cases().get(case_name)
    if case is None:
        raise SensorError("Only a built-in case has named sensor sets. Give a sensor file.")
    set_name = set_name or case.sensor_sets[0]
    if set_name not in case.sensor_sets:
        raise SensorError(
            f"Case {case_name!r} has no sensor set {set_name!r}. "
            f"Use one of {listing(case.sensor_sets)}, or give a sensor file."
        )
    return FOLDER / case_name / "sensors" / f"{set_name}.csv"


def load_grid(grid: Any) -> Grid:
    """The grid of a built-in name, a path, a pandapower network or a `Grid`.

    The path is of a pandapower, OpenDSS, power-grid-model or MATPOWER file. A CGMES model is a
    zip, a folder, a pattern such as `model/*.xml`, or a list of paths.
    """
    return open_case(grid).grid


def open_case(case: Any) -> Case:
    """Open anything that `load_grid` takes."""
    if isinstance(case, Grid):
        from gridinv.simulation.batched import solve_batched

        limits.NODES.check(len(case.shown), f"Grid {case.name!r}")
        return Case(case, partial(solve_batched, case))
    if isinstance(case, str) and (known := list_cases().get(case)):
        opened = _open_file(known.path, known.name)
        added = (regulator(opened.grid, name, **own) for name, own in known.regulators.items())
        grid = replace(opened.grid, case=known.name, controllers=(*opened.grid.controllers, *added))
        return replace(opened, grid=grid, shifts=known.shifts)
    if isinstance(case, str | os.PathLike):
        return _open_file(Path(case), Path(case).stem)
    if isinstance(case, list | tuple) and case:
        if not all(isinstance(p, str | os.PathLike) and format_of(Path(p)) is CGMES for p in case):
            raise GridError("A list is a case only if it holds the paths of CGMES files.")
        return _open_converted(CGMES, [Path(path) for path in case], Path(case[0]).stem)
    if isinstance(case, Mapping) and hasattr(case, "bus"):
        return _open_net(case, "")
    raise GridError(
        f"A {type(case).__name__} is not a case. Give a built-in name, a path or a pandapower net."
    )


def _open_file(path: Path, name: str) -> Case:
    if foreign := format_of(path):
        name = path.resolve().parent.name if "*" in name else name or path.resolve().name
        return replace(_open_converted(foreign, [path], name), path=path)
    suffix = path.suffix.lower()
    if suffix not in (".json", ".dss"):
        near = get_close_matches(path.name.lower(), list_cases(), n=1)
        raise GridError(
            f"Case {str(path)!r} is unknown. {f'Did you mean {near[0]!r}? ' if near else ''}"
            f"Give a built-in name ({listing(list_cases())}), a pandapower or power-grid-model "
            ".json, an OpenDSS .dss, a MATPOWER .m or .mat, or a CGMES .zip or folder."
        )
    files_of(path)  # refuses one that is missing or too large
    if suffix == ".json":
        from gridinv.adapters.pandapower.files import read_net

        return replace(_open_net(read_net(path), name), path=path)
    from gridinv.adapters import opendss

    grid = opendss.read_grid(path, name=None if name.lower() == "master" else name)
    return Case(grid, partial(opendss.solve, path.absolute(), grid), path)


def _open_converted(foreign: Format, paths: Sequence[Path], name: str) -> Case:
    return open_case(foreign.read(files_of(*paths), name))


def _open_net(net: Any, name: str) -> Case:
    from gridinv.adapters.pandapower.convert import convert

    conversion = convert(net, name=name)

    def solve(sensors: Sequence[Sensor], scenario: Scenario) -> Truth:
        from gridinv.adapters.pandapower.truth import solve

        truth = solve(conversion, analogue(sensors), scenario)
        return with_positions(truth, conversion.grid, sensors)

    return Case(conversion.grid, solve)
