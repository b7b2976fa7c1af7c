"""A utility feeder with a meter at every customer, and the three errors that its records have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.calibration.draws import trained_by_command
from gridinv.benchmark.suburb import loads
from gridinv.benchmark.tables import Barred, Skipped, Table, measured
from gridinv.calibration.connections import Connections, Move
from gridinv.calibration.findings import SURE
from gridinv.calibration.tree import Tree
from gridinv.errors import listing
from gridinv.io.sensors import sensor_table
from gridinv.physics.edits import Edits, edited
from gridinv.physics.grid import Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.parameters import Places
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import element_name

_DAYS, _MISSING = 14, 0.02
_PLANTED = {"transformer": 20, "phase": 10, "generation": 12}
_MAY_MISS = {"transformer": 1, "phase": 0, "generation": 0}
_MOST_FALSE, _CPU_S, _GB = 2, 300, 4
_VOLTS, _GAIN, _KW, _SOLAR_KW = 0.2, 0.001, 0.01, 5.0


@dataclass(frozen=True)
class Misfiled:
    """A history from a grid that differs from its file.

    Attributes:
        errors: What a finding should have learned, by its kind and its element.
    """

    true: Grid
    sensors: list[Sensor]
    history: pd.DataFrame
    errors: dict[tuple[str, str], str | float]


def misfiled(grid: Grid, seed: int, days: int = _DAYS) -> Misfiled:
    """Homes on the next transformer along the feeder, transformers on another phase, and solar."""
    rng, links = np.random.default_rng(seed), Connections(grid, (), (), Tree(grid), exact=False)
    homes = [link for link in links.links if link.alike]
    transformers = [link for link in links.links if link.what == "Transformer" and link.phases]
    if not homes or not transformers:
        raise Skipped(
            "the grid has no homes on single-phase transformers. Give --grid ckt5's file."
        )
    moves, errors = [], dict[tuple[str, str], str | float]()
    for k in rng.permutation(len(homes))[: min(_PLANTED["transformer"], len(homes) // 10)]:
        home, order = homes[k], links.tree.bus
        others = [
            own
            for own in links.places[home.alike or ()]
            if links.transformer(own) != links.transformer(home.nodes)
        ]
        nodes = min(others, key=lambda own: abs(order[own[0]] - order[home.nodes[0]]))
        moves.append(Move(home, nodes, 0, 1, 0, True))
        errors["transformer", home.name] = element_name(grid.branches[links.transformer(nodes)])
    for k in rng.permutation(len(transformers))[: min(_PLANTED["phase"], len(transformers) // 5)]:
        link = transformers[k]
        nodes = link.phases[rng.integers(len(link.phases))]
        moves.append(Move(link, nodes, 0, 1, 0, True))
        errors["phase", link.name] = grid.nodes[nodes[0]].phase
    nothing = np.zeros(Places.of(grid).size), np.zeros(len(grid.taps), dtype=int)
    true = edited(grid, Edits(*nothing, links.reconnected(moves)[0]))

    count, at = len(grid.loads), grid.layout
    kw, kvar = loads.demand(loads.generated_days(400, rng), count, days, rng)
    sun, rated = loads.sunshine(days, rng), np.zeros(count)
    roofs = rng.permutation(count)[: min(_PLANTED["generation"], count // 10)]
    rated[roofs] = _SOLAR_KW
    errors |= {("generation", element_name(grid.loads[k])): _SOLAR_KW for k in roofs}
    y = np.tile(grid.nominal, (len(kw), 1))
    y[:, at.p], y[:, at.q] = (kw - loads.solar(sun, rated, rng)) / 1e3, kvar / 1e3
    y[:, at.sources] *= loads.primary(sun, rng)[:, None]
    time = pd.date_range("2025-05-05 00:30", periods=len(y), freq="30min", name="time")
    sensors = _meters(grid)
    network = Network(true)
    exact = Meters(network, sensors).read(power_flow(network, y, drawn=True, tolerance=1e-8).x, y)
    exact[:, :count] *= rng.normal(1, _GAIN, count)
    values = rng.normal(exact, [sensor.std_dev for sensor in sensors])
    absent = np.repeat(rng.random((days, count)) < _MISSING, loads.HALF_HOURS, axis=0)
    values[np.tile(absent, 3)] = np.nan
    return Misfiled(true, sensors, pd.DataFrame(values, time, [s.name for s in sensors]), errors)


def _meters(grid: Grid) -> list[Sensor]:
    if len({(load.kind, load.index) for load in grid.loads}) < len(grid.loads):
        raise Skipped("the grid has customers on several phases.")
    sensors = [
        Sensor(f"{kind}_{load.index}", kind, load.kind, load.index, _KW / 1e3)
        for kind in "vpq"
        for load in grid.loads
    ]
    for k, load in enumerate(grid.loads):
        sensors[k] = replace(sensors[k], std_dev=_VOLTS / 1e3 / grid.nodes[load.port[0]].base_kv)
    return sensors


def tables(subject: Subject) -> Iterator[Table]:
    if (path := subject.feeder.case.path) is None or subject.feeder.solver != "OpenDSS":
        raise Skipped("it needs an OpenDSS model. Give --grid ckt5's file.")
    options = subject.options
    case = misfiled(subject.grid, options.test_seed, max(options.size(_DAYS), 2))
    with TemporaryDirectory() as name:
        folder, sensors = Path(name), sensor_table(case.sensors)
        found, cost = trained_by_command(folder, path, sensors, case.history, options)
        both = folder / "both.dss"
        both.write_text(f'Redirect "{path.resolve()}"\nRedirect corrected.dss\n', encoding="utf-8")
        saved = load_grid(both)
    sure = found[found.probability >= SURE]
    right = np.array(
        [_is_right(case, *own) for own in zip(sure.kind, sure.element, sure.learned, strict=True)],
        dtype=bool,
    )
    rows = []
    for kind, what in (
        ("transformer", "homes on a neighbour's transformer"),
        ("phase", "transformers on the wrong phase"),
        ("generation", "unlisted solar systems"),
    ):
        planted, count = (
            sum(own == kind for own, _ in case.errors),
            (right & (sure.kind == kind)).sum(),
        )
        rows.append(
            measured(f"found, of {planted} {what}", Barred(count, planted - _MAY_MISS[kind]))
        )
    rows += [
        measured("false findings", Barred(int((~right).sum()), most=_MOST_FALSE)),
        measured(f"findings below {SURE:.0%}", len(found) - len(sure)),
        measured("plant in the saved grid", len(saved.loads) - len(subject.grid.loads)),
        measured("elements that it connects wrongly", len(ends(case.true) - ends(saved))),
        measured("`gridinv train`, s of CPU", Barred(cost.cpu_seconds, most=_CPU_S)),
        measured("GB", Barred(cost.gigabytes, most=_GB)),
    ]
    note = (
        f"{len(case.history):,} half-hours of V, P and Q at {len(subject.grid.loads):,} homes, "
        f"with a suburb's loads, noise and gaps. The truth is from {BATCHED}. Findings count from "
        f"{SURE:.0%}, and solar is right within a quarter of its size."
    )
    if not right.all():
        note += f" False: {listing(sure.kind[~right] + ' of ' + sure.element[~right])}."
    yield Table(f"Errors in a feeder's records: {subject.grid.name}", rows, note)


def _is_right(case: Misfiled, kind: str, element: str, learned: str) -> bool:
    true = case.errors.get((kind, element))
    return abs(float(learned) / true - 1) < 0.25 if isinstance(true, float) else true == learned


def ends(grid: Grid) -> set[tuple]:
    """Each branch with the buses and phases that it joins."""
    return {
        (
            own.kind,
            own.index,
            *((str(grid.nodes[k].bus).lower(), grid.nodes[k].phase) for k in own.nodes),
        )
        for own in grid.branches
    }
