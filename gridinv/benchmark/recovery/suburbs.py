"""Suburbs with no grid file: from a meter export to voltages, capacities and envelopes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import numpy as np
import pandas as pd
from scipy.optimize import newton

from gridinv.api import train
from gridinv.benchmark.bench import Options
from gridinv.benchmark.parts.process import Cost, run_gridinv
from gridinv.benchmark.suburb import LIMITS_V, Solver, Suburb, street
from gridinv.benchmark.suburb.loads import CHARGER_KW
from gridinv.benchmark.suburb.searches import Searches
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Table, barred
from gridinv.benchmark.trial import percent
from gridinv.model.model import Model, load_model
from gridinv.model.result import Result
from gridinv.physics.grid import Grid
from gridinv.validation import validate
from gridinv.validation.blanking import pooled

NOMINAL_V = 230.0
CHARGERS, SOLAR_SYSTEMS, SOLAR_KW = 12, 40, 5.0
_LIMITS = LIMITS_V[0] / NOMINAL_V, LIMITS_V[1] / NOMINAL_V
_DRAWS, _ENVELOPES, _QUICK_DAYS, _LONE_METERS = 2, 45, 10, 5
_UNMETERED = "a fifth unmetered"
# What the utility has. The bars are for the first.
_EXPORTS = ("volts, kW, kvar", "no kvar", _UNMETERED)


def some(homes: list[str], count: int) -> list[str]:
    return np.random.default_rng(count).permutation(homes)[:count].tolist()


def simulated(network: Network, draw: int = 0) -> Suburb:
    return network.simulate(draw, **{"days": _QUICK_DAYS} if network.options.quick else {})


@dataclass(frozen=True)
class _Trial:
    """A suburb, the homes in its export, and the model from that."""

    suburb: Suburb
    homes: list[str]
    has: str
    model: Model
    result: Result
    cost: Cost

    @classmethod
    def of(cls, suburb: Suburb, has: str, options: Options) -> "_Trial":
        absent = some(suburb.homes, len(suburb.homes) // 5 * (has == _UNMETERED))
        homes = [home for home in suburb.homes if home not in absent]
        with TemporaryDirectory() as name:
            export, model = Path(name, "export.csv"), Path(name, "model.safetensors")
            _export(suburb, suburb.history, homes, has).to_csv(export, index=False)
            words = f"--nominal {NOMINAL_V:g}V --seed {options.seed} --device cpu".split()
            words += ["--rating", f"{Solver(suburb.street).dss.Transformers.kVA():g}kVA"]
            files = "--history", export, "-o", model, "--save-grid", Path(name, "model.dss")
            cost = run_gridinv(Path(name), "train", *words, *map(str, files), threads=1)
            trained = load_model(model, device="cpu")
        result = trained.estimate(_export(suburb, suburb.further, homes, has))
        return cls(suburb, homes, has, trained, result, cost)

    def errors(self, result: Result, true: pd.DataFrame, homes: list[str]) -> list[np.ndarray]:
        """In pu, and over their standard deviations."""
        error = result.load_vm_pu[homes] - true.loc[result.time, homes] / NOMINAL_V
        return [own.to_numpy().ravel() for own in (error, error / result.load_vm_std_pu[homes])]


def _export(suburb: Suburb, readings: pd.DataFrame, homes: list[str], has: str) -> pd.DataFrame:
    table = suburb.export(readings)
    columns = [name for name in table if "kvar" not in name or has != "no kvar"]
    return table.loc[table.Meter.isin(homes), columns]


def _searches(suburb: Suburb) -> Searches:
    """With no ratings of the cables, which no meter shows."""
    cables = {name: replace(own, amps=0) for name, own in suburb.street.cables.items()}
    return Searches(replace(suburb, street=replace(suburb.street, cables=cables)))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def tables(network: Network) -> Iterator[Table]:
    options, columns = network.options, {}
    suburbs = [simulated(network, draw) for draw in range(1 if options.quick else _DRAWS)]
    for has in _EXPORTS[: 1 if options.quick else None]:
        trials = [_Trial.of(suburb, has, options) for suburb in suburbs]
        columns[has] = {
            what: barred(value, *bar if has == _EXPORTS[0] else ())
            for part in (_structure, _what_ifs, _estimates, _capacity, _envelopes, _cost)
            for what, value, *bar in part(trials)
        }
    rows: list[Row] = [
        {"what": what} | {has: own[what] for has, own in columns.items()}
        for what in columns[_EXPORTS[0]]
    ]
    note = (
        f"{len(suburbs)} simulated suburbs of {len(network.street.homes)} homes, each with "
        f"{len(suburbs[0].history):,} half-hours of history and no grid file. The truth is "
        "OpenDSS's, over the further days. The transformer's rating is given. The cables' are "
        "not, and do not count in the true searches either."
    )
    yield Table(f"No grid file: {network.name}", rows, note)


_Figure = tuple[str, float] | tuple[str, float, float | None, float | None]


def wrong_phases(grid: Grid, true: dict[str, int]) -> int:
    """Under the naming of the phases that fits best."""
    found = {load.name: "abc".index(grid.nodes[load.port[0]].phase) for load in grid.loads}
    return min(
        sum(order[found[home]] != phase for home, phase in true.items())
        for order in permutations((1, 2, 3))
    )


def _phases(suburb: Suburb, homes: list[str], prefix: str = "") -> dict[str, int]:
    return {prefix + home: suburb.street.homes[home].phases[0] for home in homes}


def _structure(trials: list[_Trial]) -> Iterator[_Figure]:
    wrong = sum(wrong_phases(t.model.grid, _phases(t.suburb, t.homes)) for t in trials)
    yield "homes on a wrong phase", wrong, None, 0


def _what_ifs(trials: list[_Trial]) -> Iterator[_Figure]:
    for what, count in (("chargers", CHARGERS), ("solar systems", SOLAR_SYSTEMS)):
        parts = []
        for t in trials:
            suburb, times, homes = t.suburb, t.result.time, some(t.homes, count)
            sun = suburb.sun[times].to_numpy()
            kw = np.full(len(times), CHARGER_KW) if count == CHARGERS else -SOLAR_KW * sun
            after = t.result.what_if(dict.fromkeys(homes, kw / 1e3))
            loads = suburb.kw.loc[times].to_numpy() + np.outer(kw, np.isin(suburb.homes, homes))
            rest = (own.loc[times].to_numpy() for own in (suburb.kvar, suburb.source_pu))
            true = pd.DataFrame(Solver(suburb.street).run(loads, *rest), times, suburb.homes)
            error, sigmas = t.errors(after, true, t.homes)
            change = (true - suburb.volts.loc[times])[t.homes].to_numpy().ravel() / NOMINAL_V
            parts.append([error - t.errors(t.result, suburb.volts, t.homes)[0], change, sigmas])
        missed, change, sigmas = np.hstack(parts)
        yield f"{len(homes)} {what}: change missed, %", 100 * _rms(missed) / _rms(change), None, 20
        yield f"{what}: within ±2σ, %", percent(np.abs(sigmas) < 2), 90, None


def _estimates(trials: list[_Trial]) -> Iterator[_Figure]:
    error, sigmas = np.hstack([t.errors(t.result, t.suburb.volts, t.homes) for t in trials])
    yield "all meters report: error, pu", _rms(error)
    yield "all meters: within ±2σ, %", percent(np.abs(sigmas) < 2)
    yield "snapshots not `ok`, %", percent(np.hstack([t.result.status != "ok" for t in trials]))
    parts, ratios = [], []
    for t in trials:
        suburb, few = t.suburb, some(t.homes, len(t.homes) // 5 + 1)
        result = t.model.estimate(_export(suburb, suburb.further, few, t.has))
        parts.append(t.errors(result, suburb.volts, [home for home in t.homes if home not in few]))
        now, past = (
            _export(suburb, own, t.homes, t.has) for own in (suburb.further, suburb.history)
        )
        blanked = pooled(validate(t.model, now, history=past))
        ratios.append(blanked["error_pu"] / blanked["regression_pu"])
    error, sigmas = np.hstack(parts)
    yield "a fifth report: error at the others, pu", _rms(error), None, 0.003
    yield "a fifth: within ±2σ, %", percent(np.abs(sigmas) < 2), 90, None
    yield "blanked voltmeters: error over a ridge's", float(np.mean(ratios)), None, 1.1


def _capacities(result: Result, suburb: Suburb, homes: list[str]) -> np.ndarray:
    """(2, homes in both directions). The best figure and the safe one, over the truth."""
    found, truth = [], _searches(suburb)
    for direction, sign in (("export", -1), ("import", 1)):
        true = truth.capacities(sign, np.ones(len(result)))[homes].to_numpy() / 1e3
        table = result.hosting_capacity(homes, limits=_LIMITS, direction=direction)
        figures = table[["p_mw", "safe_p_mw"]].to_numpy().T
        found.append(np.divide(figures, true, out=1.0 + (figures > 0), where=true > 0))
    return np.hstack(found)


def _capacity(trials: list[_Trial]) -> Iterator[_Figure]:
    best, safe = np.hstack([_capacities(t.result, t.suburb, t.homes) for t in trials])
    yield "hosting capacity: median error, %", 100 * np.median(np.abs(best - 1)), None, 10
    yield "safe figure over the truth, %", percent(safe > 1), None, 10
    yield "its median shortfall, %", 100 * np.median(1 - safe), None, 25


def _envelopes(trials: list[_Trial]) -> Iterator[_Figure]:
    broken, given, ideal = [], 0.0, 0.0
    for t in trials:
        homes, truth = some(t.homes, _ENVELOPES), _searches(t.suburb)
        kw = 1e3 * t.result.envelopes(homes, limits=_LIMITS)
        broken.append(truth.broken(kw, -1))
        given, ideal = given + kw.iloc[:, 0].sum(), ideal + truth.equal_envelopes(homes, -1).sum()
    yield "export envelopes: snapshots that break a limit, %", percent(np.hstack(broken)), None, 10
    yield "their energy, % of the ideal", 100 * given / ideal, 65, None


def _cost(trials: list[_Trial]) -> Iterator[_Figure]:
    replays = [t.cost.cpu_seconds / t.suburb.replay_seconds() for t in trials]
    yield "`gridinv train`, s of CPU", float(np.mean([t.cost.cpu_seconds for t in trials]))
    yield "in replays", float(np.mean(replays)), None, 40
    yield "GB", max(t.cost.gigabytes for t in trials), None, 1.2


def fed_by(grid: Grid) -> dict[object, str]:
    """The transformer that feeds each bus behind one."""
    ends = [(b, [grid.nodes[b.nodes[k]].bus for k in (0, -1)]) for b in grid.branches]
    lines = nx.Graph(buses for branch, buses in ends if branch.kind == "line")
    return {
        bus: branch.name
        for branch, buses in ends
        if branch.kind == "trafo"
        for bus in nx.node_connected_component(lines, buses[1])
    }


def several(network: Network) -> Iterator[Table]:
    """Transformers whose meters are mixed in one export."""
    options, rows = network.options, list[Row]()
    for sizes in ((9, 12),) if options.quick else ((60, 45), (60, 45, 30)):
        suburbs = {
            f"{size}_": simulated(Network(street(size, options.test_seed), options), size)
            for size in sizes
        }
        export = pd.concat(
            own.export(own.history).assign(Meter=lambda table, prefix=prefix: prefix + table.Meter)
            for prefix, own in suburbs.items()
        )
        grid = train(None, history=export, nominal_v=NOMINAL_V, device="cpu").grid
        fed, wrong = fed_by(grid), 0
        groups = [[fed[prefix + home] for home in own.homes] for prefix, own in suburbs.items()]
        for own in groups:
            usual = max(own, key=own.count)
            shared = sum(other.count(usual) for other in groups) - own.count(usual)
            wrong += len(own) - own.count(usual) + shared
        phases = sum(wrong_phases(grid, _phases(s, s.homes, k)) for k, s in suburbs.items())
        rows.append(
            {
                "homes": " + ".join(map(str, sizes)),
                "on a wrong transformer": Barred(wrong, most=0),
                "on a wrong phase": Barred(phases, most=0),
            }
        )
    yield Table("No grid file: several transformers in one export", rows)


def _own_capacity(suburb: Suburb, home: str, times: pd.Index) -> float:
    """The export in kW at which the home's own highest voltage reaches the limit."""
    solver, own = Solver(suburb.street), np.array(suburb.homes) == home
    kw, *rest = (
        table.loc[times].to_numpy() for table in (suburb.kw, suburb.kvar, suburb.source_pu)
    )

    def excess(more: float) -> float:
        return float(solver.run(kw - more * own, *rest)[:, own].max()) - LIMITS_V[1]

    return float(newton(excess, 5.0, x1=10.0, tol=0.01))


def lone(network: Network) -> Iterator[Table]:
    """Each home stays in its suburb, whose other homes have no meter."""
    options, rows = network.options, list[Row]()
    suburb = network.simulate(**{"days": 60 if options.quick else 2 * 365})
    for home in some(suburb.homes, 1 if options.quick else _LONE_METERS):
        sensors = suburb.sensors[suburb.sensors.element == home]
        past, now = (own[sensors.name] for own in (suburb.history, suburb.further))
        model = train(None, sensors, history=past, nominal_v=NOMINAL_V, device="cpu")
        result = model.estimate(now.dropna())
        found = 1e3 * result.hosting_capacity(limits=_LIMITS).iloc[0][["p_mw", "safe_p_mw"]]
        true = _own_capacity(suburb, home, result.time)
        rows.append(
            {
                "home": home,
                "solar, kW": suburb.solar_kw[home],
                "true capacity, kW": true,
                "error, %": Barred(100 * (found.p_mw / true - 1), least=-10, most=10),
                "safe figure, % of the truth": 100 * found.safe_p_mw / true,
            }
        )
    note = (
        f"One meter of a suburb of {len(suburb.homes)} homes, with {len(suburb.history):,} "
        "snapshots: as many as a year has quarter-hours. The limit is on that home's own voltage."
    )
    yield Table(f"No grid file, one lone meter: {network.name}", rows, note)
