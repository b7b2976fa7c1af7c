"""What a month of recorded readings, with no true states, is worth in the month after."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, barred
from gridinv.benchmark.trial import Trial
from gridinv.calibration.history import FEWEST_SNAPSHOTS
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals
from gridinv.simulation import Scenario, make_scenario, noisy, solve_batched

_MONTH = 30 * 96
_LOADS = {"ordinary": "none", "solar": "solar", "charging": "charging"}
_BIASED, _BIAS_PU = 3, 0.01


def tables(subject: Subject) -> Iterator[Table]:
    if subject.method == "wls":
        raise Skipped("the method wls learns nothing from history.")
    count = max(subject.options.size(_MONTH), FEWEST_SNAPSHOTS)
    rows = [
        {"loads": loads, **row}
        for loads, shift in _LOADS.items()
        if shift in subject.feeder.changes
        for row in _rows(subject, shift, count)
    ]
    note = (
        f"{count:,} quarter-hours of history, and the {count:,} after them for the test. The truth "
        f"is from {BATCHED}. × is the error over that of informed WLS, whose sensors have no bias."
    )
    yield Table(f"Learning from history: {subject.name}", rows, note)


def _rows(subject: Subject, shift: str, count: int) -> Iterator[Row]:
    scenario = _scenario(subject, shift, 2 * count)
    past, future = (_trial(subject, scenario, k * count, count) for k in range(2))
    model = _taught(subject, past)
    yield _row("the next month", subject, model, future, (1.05, 1.0))

    bias = _bias(subject)
    mended = _taught(subject, replace(past, values=past.values + bias))
    named, biased = mended.calibration["bias"].to_numpy() != 0, bias != 0
    yield {
        **_row(f"voltmeters biased by {_BIAS_PU} pu", subject, mended, future, (1.25, 1.25), bias),
        "biased and named": Barred(int((named & biased).sum()), least=int(biased.sum())),
        "sound but named": int((named & ~biased).sum()),
    }
    if "transfer" in subject.feeder.changes:
        moved = replace(scenario, closed=_scenario(subject, "transfer", 2 * count).closed)
        unseen = _trial(subject, moved, count, count)
        yield _row("a transfer never seen", subject, model, unseen, (1.25, None))


def _row(
    what: str,
    subject: Subject,
    model: Model,
    trial: Trial,
    most: tuple[float, float | None],
    bias: Reals | float = 0,
) -> Row:
    readings = replace(trial, values=trial.values + bias).readings
    ratio, before = (
        trial.score(own.estimate(readings)).over(trial.informed) for own in (model, subject.model())
    )
    return {
        "test": what,
        "× magnitude": Barred(ratio.vm_pu, most=most[0]),
        "× angle": barred(ratio.va_degree, most=most[1]),
        "no history, × magnitude": before.vm_pu,
        "no history, × angle": before.va_degree,
    }


def _scenario(subject: Subject, shift: str, count: int) -> Scenario:
    seed, named = subject.options.test_seed, subject.feeder.case.shifts
    return make_scenario(subject.grid, count, seed=seed, shift=shift, named=named)


def _trial(subject: Subject, scenario: Scenario, start: int, count: int) -> Trial:
    """A stretch of the scenario, with noise of its own."""
    grid, sensors, rows = subject.grid, subject.sensors, slice(start, start + count)
    part = Scenario(scenario.time[rows], scenario.y[rows], scenario.closed[rows])
    truth = solve_batched(grid, sensors, part)
    values = noisy(truth, sensors, subject.options.test_seed + start).to_numpy()
    return Trial(grid, sensors, truth, np.ascontiguousarray(values))


def _taught(subject: Subject, history: Trial) -> Model:
    return subject.trained(history=history.readings, exact_grid=True)


def _bias(subject: Subject) -> Reals:
    """For voltmeters drawn at random. Most stay sound, or nothing could tell which are."""
    rng = np.random.default_rng(subject.options.test_seed)
    voltmeters = np.flatnonzero([sensor.quantity.is_voltmeter for sensor in subject.sensors])
    chosen = rng.permutation(voltmeters)[: min(_BIASED, (len(voltmeters) - 1) // 2)]
    bias = np.zeros(len(subject.sensors))
    bias[chosen] = _BIAS_PU * rng.choice([-1, 1], len(chosen))
    return bias
