"""Whether the error bars hold when the lines are not as filed, and what that costs in speed."""

from collections.abc import Iterator, Sequence

import numpy as np

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.calibration.draws import (
    LINE_ERRORS,
    pooled,
    seeds,
    trial_of,
    with_line_errors,
)
from gridinv.benchmark.parts.speed import own_lap
from gridinv.benchmark.peers.race import PGM, Race
from gridinv.benchmark.tables import Row, Table, barred
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.model import Model
from gridinv.simulation import make_scenario

_DRAWS, _SNAPSHOTS, _STEP = 8, 700, 49  # a year each, at every time of day
_YEAR, _TIMES_AS_FAST = 35_040, 15


def tables(subject: Subject) -> Iterator[Table]:
    yield accuracy(subject)
    yield speed(subject)


def accuracy(subject: Subject) -> Table:
    grid, count = subject.grid, subject.options.size(_SNAPSHOTS)
    trials = [
        trial_of(
            with_line_errors(grid, seed),
            subject.sensors,
            make_scenario(grid, count, seed=seed, step=_STEP),
            seed,
        )
        for seed in seeds(subject.options, _DRAWS)
    ]
    rows = [
        _row("with tolerances", subject.tolerant, trials, (90, 88, 2)),
        _row("the file taken as exact", subject.model(), trials, (None, None, None)),
    ]
    note = (
        f"{LINE_ERRORS} There is no history. The figures are over {len(trials)} draws of {count:,} "
        f"snapshots each, with the truth from {BATCHED}. × is the error over that of informed WLS, "
        "which is told the true lines."
    )
    return Table(f"Ordinary line errors: {subject.name}", rows, note)


def _row(what: str, model: Model, trials: Sequence[Trial], bars: Sequence[float | None]) -> Row:
    scored = [(trial, model.estimate(trial.readings)) for trial in trials]
    covered = np.array([trial.covered(result) for trial, result in scored])
    errors = pooled([trial.score(result) for trial, result in scored])
    ratio = errors.over(pooled([trial.informed for trial in trials]))
    return {
        "model": what,
        "magnitudes in ±2σ, %": barred(covered[:, 0].mean(), least=bars[0]),
        "angles in ±2σ, %": barred(covered[:, 1].mean(), least=bars[1]),
        "not ok, %": barred(percent([result.status != "ok" for _, result in scored]), most=bars[2]),
        "× magnitude": ratio.vm_pu,
        "× angle": ratio.va_degree,
        "worst draw, magnitudes in ±2σ": covered[:, 0].min(),
        "worst draw, angles in ±2σ": covered[:, 1].min(),
    }


def speed(subject: Subject) -> Table:
    count = subject.options.size(_YEAR)
    year = subject.bulk(count)
    ours = [
        own_lap(subject.tolerant, year, count, "with tolerances"),
        own_lap(subject.model(), year, count, "the file taken as exact"),
    ]
    race = Race(subject, year, (PGM,))
    rows = [lap.row() for lap in (*ours, *race.fastest.values())]
    if peer := race.fastest.get(PGM):
        for row, lap, least in zip(rows, ours, (_TIMES_AS_FAST, None), strict=False):
            row[f"× {PGM}"] = barred(peer.microseconds / lap.microseconds, least)
    note = "The race is that of the part speed, on a year of readings from the grid as filed."
    return Table(f"Speed with tolerances: {subject.name}", rows, " ".join([note, *race.notes]))
