"""The part `sweep-year`: a year's time beyond the limits and losses, as the report gives them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gridinv.adapters.cases import Case, open_case
from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.sweep.days import NEW_YEAR, SNAPSHOTS, ordinary
from gridinv.benchmark.sweep.feeders import simbench_net
from gridinv.benchmark.sweep.run import Sweep
from gridinv.benchmark.sweep.tables import METHODS
from gridinv.benchmark.tables import Barred, Row, Table
from gridinv.benchmark.trial import percent
from gridinv.physics.sensors import Sensor
from gridinv.report.bounds import load_bounds
from gridinv.report.branches import energy_lost
from gridinv.report.durations import Clock
from gridinv.report.violations import Violations
from gridinv.simulation import Scenario, noisy, solve_batched
from gridinv.studies.connections import across_loads

_CODE, _DAYS = "1-MV-rural--2-sw", 366
_CLOSE = 0.1
_CHECKED = 48  # snapshots


@dataclass(frozen=True)
class Year:
    options: Options
    name: str = _CODE


def subjects(bench: Bench) -> list[Year]:
    return [Year(bench.options)]


def tables(year: Year) -> Iterator[Table]:
    yield totals(open_case(simbench_net(year.name)), year.options.size(_DAYS), year.options)


def totals(case: Case, days: int, options: Options) -> Table:
    """The true losses are all that the sources feed and no load draws."""
    grid, seed = case.grid, options.test_seed
    device = str(options.device)
    sweep = Sweep(case, seed=seed, training_seed=options.seed, device=device)
    fed = [Sensor(f"source {k}", "p", own.kind, own.index, 1) for k, own in enumerate(grid.sources)]
    sensors, scenario = [*sweep.sensors, *fed], ordinary(grid, NEW_YEAR, days * SNAPSHOTS, seed)
    truth, count = solve_batched(grid, sensors, scenario), len(sweep.sensors)
    readings = noisy(truth, sensors, seed).iloc[:, :count] / [own.scale for own in sweep.sensors]
    clock, bounds = Clock(scenario.time), load_bounds(grid, None)
    v = np.zeros((len(readings), len(grid.nodes)), complex)
    v[:, grid.shown] = truth.vm_pu * np.exp(1j * np.radians(truth.va_degree))
    vm = np.abs(across_loads(grid) @ v.T).T
    beyond = ((vm < bounds.low) | (vm > bounds.high)).any(1)
    lost = truth.exact[:, count:].sum(1) - truth.scenario.y[:, grid.layout.p].sum(1)

    rows, notes = [], []
    for method in METHODS:
        result = sweep.model(method).estimate(readings, smooth=method == "ciirl")
        hours = clock.expected(Violations(result, None).anywhere)[:3]
        rows += [
            _row(method, "hours beyond a limit", float(clock.weight @ beyond), *hours),
            _row(method, "losses, MWh", float(clock.weight @ lost), *energy_lost(result, clock)),
        ]
        notes.append(f"With {method}, {percent(result.status != 'ok'):.2g}% are not ok.")
    some = slice(None, None, max(len(readings) // _CHECKED, 1))
    part = Scenario(scenario.time[some], scenario.y[some], scenario.closed[some])
    gap = np.nanmax(np.abs(case.solve(sensors, part).vm_pu - truth.vm_pu[some]))
    notes.append(
        f"The truth is gridinv's power flow, which is within {gap:.0e} pu of the grid's own "
        f"solver on {len(part.y)} of the snapshots. The true value must lie in the 95% interval, "
        "or the reported one within 10% of it."
    )
    return Table(f"{days} days of {grid.name}, with {count} sensors", rows, " ".join(notes))


def _row(method: str, what: str, true: float, mean: float, low: float, high: float) -> Row:
    least, most = min(low, mean / (1 + _CLOSE)), max(high, mean / (1 - _CLOSE))
    reported = {"reported": mean, "from": low, "to": high}
    return {"method": method, "what": what, **reported, "true": Barred(true, least, most)}
