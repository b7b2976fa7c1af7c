"""Equipment whose positions are reported, rightly or not, and changes that come in pairs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.layouts import position_sensors
from gridinv.benchmark.tables import Barred, Row, Skipped, Table
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.result import Result
from gridinv.simulation import Scenario, make_scenario
from gridinv.simulation.equipment import Equipment

_SNAPSHOTS, _STEP = 400, 49
_TAPS, _AT_ONCE, _STALE, _NAMED, _TWO, _RIGHT = 1.05, 1.1, 1.25, 98, 1.4, 95
_TAP_STEPS = 2, -3, 3


def tables(subject: Subject) -> Iterator[Table]:
    grid, equipment = subject.grid, Equipment(subject.grid, subject.feeder.case.shifts)
    if not (grid.taps and equipment.moves("transfer")):
        raise Skipped("it needs a tap changer, and a tie that can take over load.")
    told = Subject.of(
        grid, (*subject.sensors, *position_sensors(grid)), "reported", subject.options
    )

    def row(what: str, trial: Trial, result: Result, most: float) -> Row:
        return {
            "change": what,
            "× informed WLS": Barred(trial.score(result).over(trial.informed).vm_pu, most=most),
            "within ±2σ, %": trial.covered(result)[0],
            "suspect or failed, %": percent(result.status.isin(["suspect", "failed"])),
        }

    rows = []
    for what, scenario, most in (
        ("taps, reported", _scenario(subject, "random-taps"), _TAPS),
        ("a transfer, a loop, three taps and a capacitor, reported", _at_once(subject), _AT_ONCE),
    ):
        trial = told.solved(scenario)
        rows.append(row(what, trial, told.model().estimate(trial.readings), most))
    trial = told.solved(_scenario(subject, "transfer"))
    for k in np.flatnonzero(trial.truth.scenario.closed[0] != grid.closed):
        name = told.sensors[len(subject.sensors) + k].name
        result = told.model().estimate(trial.readings.assign(**{name: 1.0 * grid.closed[k]}))
        named = 100 * (result.rejected["sensor"] == name).sum() / len(trial.values)
        found = row(
            f"a transfer, with the status of {grid.switches[k].name} stale", trial, result, _STALE
        )
        rows.append({**found, "named, %": Barred(named, least=_NAMED)})
    if equipment.moves("two-transfers"):
        trial = subject.solved(_scenario(subject, "two-transfers"))
        result = subject.model().estimate(trial.readings)
        right = percent((result.switches == trial.truth.scenario.closed).all(axis=1))
        found = row("two transfers, unreported", trial, result, _TWO)
        rows.append({**found, "named, %": Barred(right, least=_RIGHT)})
    note = f"{len(trial.values)} simulated snapshots from a year each. The truth is from {BATCHED}."
    yield Table(f"Reported positions: {subject.name}", rows, note)


def _scenario(subject: Subject, shift: str) -> Scenario:
    options, named = subject.options, subject.feeder.case.shifts
    count = options.size(_SNAPSHOTS)
    return make_scenario(
        subject.grid, count, seed=options.test_seed, shift=shift, named=named, step=_STEP
    )


def _at_once(subject: Subject) -> Scenario:
    """A transfer and a capacitor, with another tie closed and some taps moved."""
    grid, scenario = subject.grid, _scenario(subject, "transfer")
    y, closed = scenario.y.copy(), scenario.closed.copy()
    closed[:, np.flatnonzero(~grid.closed & ~closed[0])[:1]] = True
    if grid.capacitors:
        y = _scenario(subject, "capacitor").y.copy()
    for k, (tap, steps) in enumerate(zip(grid.taps, _TAP_STEPS, strict=False)):
        y[:, grid.layout.taps.start + k] = np.clip(tap.position + steps, tap.lowest, tap.highest)
    return replace(scenario, y=y, closed=closed)
