"""The race: the same grid, readings and cores, with each peer at its best."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from math import ceil

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.parts import tensors
from gridinv.benchmark.peers.problem import Solver
from gridinv.benchmark.peers.race import PANDAPOWER, PEER_REPEATS, PGM, Lap, Race
from gridinv.benchmark.tables import Barred, Row, Table, barred, measured
from gridinv.benchmark.timing import REPEATS, time_estimate, timed
from gridinv.benchmark.trial import Trial
from gridinv.model.model import Model

_BATCH, _YEAR, _COUNTED = 10_000, 35_040, 4000
_MISSING, _IN_ERROR, _GROSS = 0.05, 0.01, 25
_CALLS = {"gridinv": 1000, PGM: 300, PANDAPOWER: 20}
# The side of the matrices whose product gives the device's rate.
_MATRIX = {"cuda": 8192, "cpu": 1024}


def tables(subject: Subject) -> Iterator[Table]:
    size, model = subject.options.size, subject.model()
    year = subject.bulk(size(_YEAR))
    ours = [own_lap(model, year, size(count), "no change") for count in (_BATCH, _YEAR)]
    ours.append(own_lap(model, _dirty(year), size(_BATCH), "5% missing, 1% in gross error"))
    if subject.grid.taps:
        moving = subject.bulk(size(_YEAR), "hourly-taps")
        ours.append(own_lap(model, moving, size(_YEAR), "taps moving hourly"))
    wls = own_lap(subject.model("wls"), year, size(_BATCH), "no change", PEER_REPEATS)
    race = Race(subject, year)
    rows = [lap.row() for lap in (*ours, wls)]
    for lap in race.laps:
        rows.append(lap.row())
        if lap.trial is year:
            same = year.score(model.estimate(year.readings[: lap.snapshots]))
            rows[-1] |= same.cells("gridinv on the same, ")
    note = (
        f"The median of {REPEATS} repeats after a warm-up, or of {PEER_REPEATS} for WLS and the "
        f"peers. The truth is from {BATCHED}."
    )
    yield Table(f"Speed in a batch: {subject.name}", rows, " ".join([note, *race.notes]))
    if race.laps:
        yield _ratios(subject, ours, wls, race)
    yield _one_at_a_time(subject, year, race.fastest)
    if subject.method != "wls":
        yield _limits(subject, ours[1], race.fastest)
        yield tensors.table(subject, year)


def own_lap(model: Model, trial: Trial, count: int, what: str, repeats: int = REPEATS) -> Lap:
    time = time_estimate(model, trial.readings[:count], repeats)
    who = f"gridinv {model.method}"
    return Lap(who, what, *Lap.pace(time, count), trial.score(time.answer), trial)


def _dirty(trial: Trial) -> Trial:
    rng, values = np.random.default_rng(0), trial.values.copy()
    rows = np.flatnonzero(rng.random(len(values)) < _IN_ERROR)
    sensors = rng.integers(values.shape[1], size=len(rows))
    values[rows, sensors] += _GROSS * np.array([own.std_dev for own in trial.sensors])[sensors]
    return replace(trial, values=np.where(rng.random(values.shape) < _MISSING, np.nan, values))


def _ratios(subject: Subject, ours: list[Lap], wls: Lap, race: Race) -> Table:
    heavy = subject.unbalanced or len(subject.sensors) > len(subject.grid.shown)
    year = {PGM: 5} if heavy else {PGM: 10, PANDAPOWER: 5000}
    batch, dirty = (10, 5) if heavy else (20, 15)
    bars = [{PGM: batch, PANDAPOWER: 1000}, year, {PGM: dirty}, year]
    rows: list[Row] = []
    for lap, least in zip(ours, bars, strict=False):
        ratios = {
            f"× {who}": barred(peer.microseconds / lap.microseconds, least.get(who))
            for who, peer in race.fastest.items()
        }
        rows.append(
            {"estimator": f"{lap.who}, {lap.setting}", "snapshots": lap.snapshots, **ratios}
        )
    for newton in (peer for peer in race.laps if peer.setting.startswith("newton")):
        ratio = Barred(newton.microseconds / wls.microseconds, 1.5)
        what = f"{wls.who}, against Newton-Raphson"
        rows.append({"estimator": what, "snapshots": wls.snapshots, f"× {PGM}": ratio})
    return Table(f"Times as fast as each peer's fastest: {subject.name}", rows)


def _one_at_a_time(subject: Subject, year: Trial, best: dict[str, Lap]) -> Table:
    size, model = subject.options.size, subject.model()
    snapshots = year.readings.to_numpy()[: size(_CALLS["gridinv"])]
    calls: dict[str, list[Solver]] = {
        "gridinv": [partial(model.estimate_one, s) for s in snapshots]
    }
    for who, lap in best.items():
        if lap.prepare:
            calls[who] = [lap.prepare(row[None]) for row in lap.trial.values[: size(_CALLS[who])]]
    seconds = {who: _latencies(jobs) for who, jobs in calls.items()}
    rows = [
        {
            "estimator": who,
            "calls": len(each),
            "median, µs": 1e6 * np.median(each),
            "99th percentile, µs": 1e6 * np.percentile(each, 99),
            "× gridinv's time": barred(
                np.median(each) / np.median(seconds["gridinv"]), 100 if who == PANDAPOWER else None
            ),
        }
        for who, each in seconds.items()
    ]
    return Table(f"One snapshot a call: {subject.name}", rows)


def _latencies(jobs: list[Solver]) -> np.ndarray:
    for job in jobs:  # each domain and load prior is set up when it is first met
        job()
    turn = cycle(jobs)
    return timed(lambda: next(turn)(), len(jobs)).seconds


def _operations(model: Model, readings: torch.Tensor) -> float:
    """Those of the matrix products, a snapshot. In float64 all of them run in torch."""
    module = model.module(torch.float64)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with torch.no_grad():
        module(readings)  # the first call also builds the matrices
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            module(readings)
    return counter.get_total_flops() / len(readings)


def _limits(subject: Subject, year: Lap, best: dict[str, Lap]) -> Table:
    """The floor, and when training has paid for itself."""
    model, device = subject.model(), subject.options.device
    readings = torch.tensor(year.trial.readings.to_numpy(), device=device)
    operations = _operations(model, readings[:_COUNTED])
    square = torch.rand(2 * [_MATRIX[device.type]], device=device)
    rate = 2 * len(square) ** 3 / timed(lambda: float((square @ square)[0, 0])).seconds.min()

    rows = [
        measured("matrix operations a snapshot", operations),
        measured("float32 matmul rate, GFLOP/s", rate / 1e9),
        measured("floor, µs a snapshot", 1e6 * operations / rate),
        measured("the year's time, × the floor", year.microseconds * rate / operations / 1e6),
    ]
    if training := subject.training_s.get(subject.method):
        rows.append(measured("training, s", training))
        for who, peer in best.items():
            saved = 1e-6 * (peer.microseconds - year.microseconds)
            paid = ceil(training / saved) if saved > 0 else "never"
            rows.append(measured(f"snapshots at which training has paid off against {who}", paid))
    return Table(f"Floor and payback: {subject.name}", rows)
