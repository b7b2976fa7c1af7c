"""The planning studies on feeders with few meters: their risks, and their cost on a large one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gridinv.adapters import opendss
from gridinv.benchmark.bench import Subject
from gridinv.benchmark.parts.process import run_gridinv
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, measured
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.network import Network, Variables
from gridinv.physics.powerflow import power_flow
from gridinv.physics.topology import Topology
from gridinv.simulation import make_scenario, noisy
from gridinv.studies.flow import Flows
from gridinv.studies.limits import Constraints

_LIMITS, _WIDE_LIMITS = (0.94, 1.06), ("0.85", "1.15")
_DAYS, _DAY, _HALVINGS, _MOST_MW = 3, 96, 12, 16.0
_SIGNS = {"export": -1, "import": 1}


class _Truth:
    """A day's true loads, solved with more power and with the controllers at work."""

    def __init__(self, trial: Trial) -> None:
        grid, scenario = trial.grid, trial.truth.scenario
        self.loads = np.zeros((len(customers_of(grid).places), len(grid.loads)))
        for k, place in enumerate(customers_of(grid).places):
            self.loads[k, list(place.loads)] = 1 / len(place.loads)
        self._flows = Flows(grid, [Topology.of(grid.closed)], [load.port for load in grid.loads])
        v = power_flow(Network(grid), scenario.y, drawn=True).x[:, : len(grid.nodes)]
        self.cases = self._flows.anchor(scenario.y, np.zeros(len(v), int), v)[0]
        self._limits = Constraints(grid, _LIMITS, (), Variables(self._flows.grid).size)

    def holds(self, rows: np.ndarray, mw: Reals, zeroed: Flags | None = None) -> Flags:
        """With this power added at each customer, and with some loads' own taken away."""
        cases = self._flows.add(self.cases.take(rows), mw @ self.loads + 0j)
        if zeroed is not None:
            cases.y[:, np.flatnonzero(zeroed)] = 0
        solved = self._flows.solve(cases)
        return solved.solved & (
            self._limits.excess(self._limits.values(solved.v, solved.x)) <= 0
        ).all(1)


def _bisect(holds: Callable[[Reals], Flags], count: int) -> Reals:
    low, high = np.zeros(count), np.full(count, _MOST_MW)
    for _ in range(_HALVINGS):
        good = holds(middle := (low + high) / 2)
        low, high = np.where(good, middle, low), np.where(good, high, middle)
    return high


def tables(subject: Subject) -> Iterator[Table]:
    options, grid = subject.options, subject.grid
    days = []
    for day in range(1 if options.quick else _DAYS):
        seed, count = options.test_seed + day, options.size(_DAY // 4)
        trial = subject.solved(make_scenario(grid, count, seed=seed, step=4, controls=True))
        days.append((_Truth(trial), subject.model().estimate(trial.readings)))
    note = (
        f"{len(days)} days of hourly snapshots, with the controllers at work, and limits of "
        "{:g} to {:g} pu. The truth is a search with gridinv's power flow and the true loads. The "
        "envelopes are for every other customer, used by all, by none and by eight random sets."
    ).format(*_LIMITS)
    rows = [{"direction": own, **_capacity(days, own), **_envelopes(days, own)} for own in _SIGNS]
    yield Table(f"Risks of the studies: {subject.name}", rows, note)
    path = subject.feeder.case.path
    if path and path.suffix == ".json":
        row = measured(
            "largest gap at any bus, pu", Barred(_snapshot_gap(days[0][1], path), most=0.0005)
        )
        yield Table(f"Saved snapshots: {subject.name}", [row], "Two, solved in pandapower.")


def _capacity(days: list[tuple[_Truth, Result]], direction: str) -> Row:
    best, safe, over = [], [], []
    for truth, result in days:
        table = result.hosting_capacity(limits=_LIMITS, direction=direction)
        count, rows = len(table), np.arange(len(result))

        def holds(mw: Reals, truth: _Truth = truth, rows: np.ndarray = rows) -> Flags:
            each = np.diag(_SIGNS[direction] * mw).repeat(len(rows), axis=0)
            return np.all(truth.holds(np.tile(rows, len(mw)), each).reshape(len(mw), -1), axis=1)

        true, mw = _bisect(holds, count), table.safe_p_mw.to_numpy()
        best += list(table.p_mw / true - 1)
        safe += list(1 - mw / true)
        over += list((mw > 0) & ~holds(mw))
    return {
        "capacity: median error, %": 100 * np.median(np.abs(best)),
        "safe over the truth, %": Barred(percent(np.array(over)), most=10),
        "its median shortfall, %": 100 * np.median(safe),
    }


def _envelopes(days: list[tuple[_Truth, Result]], direction: str) -> Row:
    broken, given, ideal = [], 0.0, 0.0
    for truth, result in days:
        chosen, rows = np.arange(len(truth.loads)) % 2 == 0, np.arange(len(result))
        names = customers_of(result.grid).names[chosen]
        mw = result.envelopes(names, limits=_LIMITS, direction=direction).iloc[:, 0].to_numpy()
        sets = np.random.default_rng(0).random((10, len(chosen))) < np.c_[[0, 1, *[0.7] * 8]]

        def holds(mw: Reals, truth: _Truth = truth, sets: Flags = sets & chosen) -> Flags:
            rows, zeroed = np.arange(len(mw)), sets[1] @ truth.loads > 0
            each = (
                truth.holds(rows, _SIGNS[direction] * np.outer(mw, used), zeroed) for used in sets
            )
            return np.all(list(each), axis=0)

        broken += list((mw > 0) & ~holds(mw))
        given, ideal = (
            given + mw.sum(),
            ideal + _bisect(lambda own: holds(own / 16), len(rows)).sum() / 16,
        )
    return {
        "envelopes: snapshots that break a limit, %": Barred(percent(np.array(broken)), most=10),
        "energy, % of the ideal": 100 * given / ideal,
    }


def _snapshot_gap(result: Result, path: Path) -> float:
    import pandapower as pp

    gaps = []
    with TemporaryDirectory() as folder:
        for row in (0, len(result) * 3 // 4):
            result.save_snapshot(row, path, saved := Path(folder, "snapshot.json"))
            pp.runpp(net := pp.from_json(str(saved)), numba=False)
            gaps.append((net.res_bus.vm_pu - result.vm_pu.iloc[row]).abs().max())
    return max(gaps)


def large(subject: Subject) -> Iterator[Table]:
    """A whole `gridinv capacity` process, from a saved model."""
    case, options, sensors = subject.feeder.case, subject.options, subject.sensors
    if not case.path or subject.feeder.solver != "OpenDSS":
        raise Skipped("it is for an OpenDSS model. Give one with --grid or --opendss.")
    day = make_scenario(case.grid, options.size(_DAY), seed=options.test_seed)
    truth = opendss.solve(case.path, case.grid, sensors, day, control=True)
    readings = noisy(truth, sensors, options.test_seed) / [sensor.scale for sensor in sensors]
    with TemporaryDirectory() as name:
        model, given, found = (
            Path(name, own) for own in ("m.safetensors", "in.parquet", "out.csv")
        )
        subject.tolerant.save(model)
        readings.rename_axis("time").reset_index().to_parquet(given)
        files = ["--model", str(model), "--measurements", str(given), "-o", str(found)]
        cost = run_gridinv(
            Path(name), "capacity", *files, "--limits", *_WIDE_LIMITS, "--device", "cpu"
        )
    row: Row = {
        "customers": len(customers_of(case.grid).places),
        "snapshots": len(readings),
        "CPU, s": Barred(cost.cpu_seconds, most=60),
        "GB": Barred(cost.gigabytes, most=3),
    }
    note = (
        "The whole process, with the estimate, for a grid within the usual tolerances. The limits "
        "are {} to {} pu, so that none is broken already and every customer is searched."
    ).format(*_WIDE_LIMITS)
    yield Table(f"Capacity at every customer: {subject.name}", [row], note)
