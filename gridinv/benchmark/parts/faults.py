"""Missing readings and gross errors."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.tables import Barred, Row, Table, measured
from gridinv.benchmark.timing import time_estimate
from gridinv.benchmark.trial import Trial, percent
from gridinv.physics.arrays import Indices
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls.observability import observe
from gridinv.priors.loads import broad_load_prior

_GROSS_SIGMAS = 20
_TIMED_SNAPSHOTS, _REPEATS = 10_000, 3


def tables(subject: Subject) -> Iterator[Table]:
    rng, model = np.random.default_rng(subject.options.test_seed), subject.model()
    clean = subject.trial()
    gapped = with_gaps(clean, 0.2, rng)
    ratio = gapped.score(model.estimate(gapped.readings)).over(gapped.informed)
    lost = clean.readings.index.isin(model.estimate(clean.readings).rejected["time"])
    rows = [
        measured("20% missing: magnitude, × informed WLS", Barred(ratio.vm_pu, most=1.3)),
        measured("20% missing: angle, × informed WLS", Barred(ratio.va_degree, most=1.3)),
        *_gross_errors(subject, rng),
        measured("clean: % of snapshots that lose a reading", Barred(percent(lost), most=1)),
        _slowdown(subject, rng),
    ]
    note = "Informed WLS has the same gaps. No retraining takes place."
    yield Table(f"Missing and bad readings: {subject.name}", rows, note)


def with_gaps(trial: Trial, share: float, rng: np.random.Generator) -> Trial:
    missing = rng.random(trial.values.shape) < share
    return replace(trial, values=np.where(missing, np.nan, trial.values))


def with_errors(trial: Trial, rows: Indices, columns: Indices, rng: np.random.Generator) -> Trial:
    values, noise = trial.values.copy(), np.array([s.std_dev for s in trial.sensors])
    values[rows, columns] += _GROSS_SIGMAS * noise[columns] * rng.choice([-1, 1], len(rows))
    return replace(trial, values=values)


def _checked_voltmeters(subject: Subject) -> Indices:
    """Those that are not critical: other readings check them, wherever the taps are."""
    grid = subject.grid
    spread = broad_load_prior(grid).spread
    spread[grid.layout.sources] = spread[grid.layout.taps] = np.inf
    critical = observe(Meters(Network(grid), subject.sensors), spread=spread).critical
    return np.flatnonzero([s.quantity.is_voltmeter for s in subject.sensors] & ~critical)


def _gross_errors(subject: Subject, rng: np.random.Generator) -> Iterator[Row]:
    clean, model, voltmeters = subject.trial(), subject.model(), _checked_voltmeters(subject)
    what = f"one of the {len(voltmeters)} non-critical voltages off by {_GROSS_SIGMAS} σ"
    if not len(voltmeters):
        yield measured(what, None)
        return
    culprits = rng.choice(voltmeters, len(clean.values))
    spoiled = with_errors(clean, np.arange(len(culprits)), culprits, rng)
    result = model.estimate(spoiled.readings)
    rejected = set(zip(result.rejected["time"], result.rejected["sensor"], strict=True))
    wanted = zip(clean.readings.index, clean.readings.columns[culprits], strict=True)
    ratio = spoiled.score(result).over(clean.score(model.estimate(clean.readings)))
    yield measured(f"{what}: % named", Barred(percent([one in rejected for one in wanted]), 95))
    yield measured("the same: magnitude, × that on clean readings", Barred(ratio.vm_pu, most=1.3))
    yield measured("the same: angle, × that on clean readings", Barred(ratio.va_degree, most=1.3))


def _slowdown(subject: Subject, rng: np.random.Generator) -> Row:
    count = subject.options.size(_TIMED_SNAPSHOTS)
    clean, rows = subject.bulk(count), rng.choice(count, count // 100, replace=False)
    columns = rng.integers(len(subject.sensors), size=len(rows))
    flawed = with_gaps(with_errors(clean, rows, columns, rng), 0.05, rng)
    slow, fast = (time_estimate(subject.model(), t.readings, _REPEATS) for t in (flawed, clean))
    what = f"{count:,} snapshots, 5% missing and 1% with a gross error: × the time for clean ones"
    return measured(what, Barred(slow.median / fast.median, most=5))
