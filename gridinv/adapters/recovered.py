"""Writing a grid that was recovered from smart meters, and so has no file of its own."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from gridinv.adapters.opendss.writer import HEADER, model_script
from gridinv.adapters.snapshot import SolvedCase
from gridinv.atomic import check_writable, whole
from gridinv.errors import OutputError
from gridinv.physics.grid import Grid, Load
from gridinv.physics.parameters import corrected
from gridinv.recovery.grid import NAME


def is_recovered(grid: Grid) -> bool:
    return grid.name == NAME


def check_model_target(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() != ".dss":
        raise OutputError(f"Cannot write {path}: it is an OpenDSS model, so end it in .dss.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(HEADER)) not in (b"", HEADER.encode()):
                raise OutputError(
                    f"Cannot write {path}: the script that is there is not a recovered network. "
                    "Choose another name, or remove it."
                )


def write_model(grid: Grid, path: Path, loads: str = "Each load is at a high demand.") -> None:
    check_model_target(path)
    with whole(path) as draft:
        draft.write_text(model_script(grid, loads), encoding="utf-8")


def write_solved_model(case: SolvedCase, title: str, path: Path) -> None:
    """The whole model, with a source and a load for each phase."""
    grid, phases = case.grid, Counter(load.name for load in case.grid.loads)

    def on(name: str, node: int) -> str:
        return f"{name}_{grid.nodes[node].phase}"

    sources = (
        replace(
            source,
            name=on(source.name, node),
            nodes=(node,),
            va_degree=(float(np.angle(case.v[node], deg=True)),),
            vm_pu=float(abs(case.v[node])),
        )
        for source in grid.sources
        for node in source.nodes
    )
    loads = [
        replace(own, power=power, name=on(own.name, own.port[0]) if several else own.name)
        for own, power in zip(grid.loads, case.power, strict=True)
        for several in [phases[own.name] > 1]
    ]
    loads += [Load("load", k, f"what_if_{k}", *own) for k, own in enumerate(case.extra, start=1)]
    solved = replace(corrected(grid, case.errors), sources=tuple(sources), loads=tuple(loads))
    write_model(solved, path, f"The loads and sources are those of {title!a}.")
