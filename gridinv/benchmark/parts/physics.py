"""The cases against their check values, and the power flow and WLS against other programs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.peers import pandapower_for
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, measured
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.wls import WLS
from gridinv.priors.loads import broad_load_prior
from gridinv.simulation import make_scenario, solve_batched

# Magnitudes and angles at nominal load, and how closely each must be met. The balanced cases'
# are pandapower's solution, and the others are from the IEEE subcommittee's report.
_CHECKS: dict[str, tuple[dict[object, tuple[float, float]], float, float]] = {
    "ieee8": ({8: (0.996316, np.nan)}, 1e-6, np.nan),
    "ieee123": (
        {13: (1.019438, -1.458852), 83: (1.039959, -3.396229), 114: (1.023613, -3.222981)},
        1e-6,
        1e-6,
    ),
    "ieee123-3ph": (
        {
            ("13", "a"): (1.0079, -1.87),
            ("30", "b"): (1.0331, -121.18),
            ("65", "a"): (0.9856, -3.48),
            ("65", "c"): (0.9970, 117.70),
            ("83", "b"): (1.0375, -122.63),
            ("83", "c"): (1.0390, 117.07),
            ("114", "a"): (1.0216, -4.15),
        },
        0.002,
        0.15,
    ),
}
_FLOWS, _ESTIMATES = 40, 5
_FLOW_BAR_PU = {"pandapower": 1e-8, "OpenDSS": 1e-5}
_TIGHT_PU = 1e-9


def tables(subject: Subject) -> Iterator[Table]:
    rows, note = [*_check_values(subject)], "Each figure is the largest difference."
    for compare in (_power_flow, _wls):
        try:
            rows.append(compare(subject))
        except Skipped as reason:
            note += f" A comparison is skipped: {reason}"
    yield Table(f"Physics: {subject.grid.name}", rows, note)


def _check_values(subject: Subject) -> Iterator[Row]:
    grid = subject.grid
    if grid.case not in _CHECKS:
        return
    values, vm_bar, va_bar = _CHECKS[grid.case]
    state = power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown]
    v, (vm, va) = pd.Series(state, grid.labels)[list(values)], np.transpose(list(values.values()))
    what = f"check values at {len(v)} of the nodes"
    yield measured(f"{what}, pu", Barred(np.abs(v.abs() - vm).max(), most=vm_bar))
    if np.isfinite(va_bar):
        yield measured(f"{what}, °", Barred(np.abs(np.angle(v, deg=True) - va).max(), most=va_bar))


def _power_flow(subject: Subject) -> Row:
    feeder, grid, options = subject.feeder, subject.grid, subject.options
    if feeder.solver == BATCHED:
        raise Skipped("no other program here can solve this grid.")
    scenario = make_scenario(grid, options.size(_FLOWS), seed=options.test_seed, step=877)
    theirs = feeder.case.solve((), scenario)
    if feeder.solver == "pandapower":  # where a generator holds a voltage, its power is a result
        held = np.tile([load.role == "free" for load in grid.loads], 2).nonzero()[0]
        y = scenario.y.copy()
        y[:, held] = theirs.scenario.y[:, held]
        scenario = replace(scenario, y=y)
    ours = solve_batched(grid, (), scenario)
    apart = _apart(*(_phasors(truth.vm_pu, truth.va_degree) for truth in (ours, theirs)))
    what = f"batched power flow against {feeder.solver}, on {len(scenario.y)} random loads, pu"
    return measured(what, Barred(apart, most=_FLOW_BAR_PU[feeder.solver]))


def _wls(subject: Subject) -> Row:
    peer, grid = pandapower_for(subject), subject.grid
    values = subject.bulk(subject.options.size(_ESTIMATES)).values
    vm, va = peer.voltages(peer.prepare(values, peer.exact, _TIGHT_PU)())
    usual = broad_load_prior(grid)
    spread = usual.spread
    spread[grid.layout.sources] = np.inf  # pandapower has no prior on the source's voltage
    meters = Meters(Network(grid), subject.sensors)
    fit = WLS(meters, usual.mean, spread, tolerance=_TIGHT_PU).solve(values)
    apart = _apart(fit.x[:, grid.shown], _phasors(vm, va))
    what = f"WLS against pandapower's estimator, on the same {len(values)} snapshots, pu"
    return measured(what, Barred(apart, most=1e-6))


def _phasors(vm_pu: Reals, va_degree: Reals) -> Phasors:
    return np.multiply(vm_pu, np.exp(1j * np.radians(va_degree)))


def _apart(ours: Phasors, theirs: Phasors) -> float:
    return float(np.abs(ours - theirs)[np.isfinite(theirs)].max())
