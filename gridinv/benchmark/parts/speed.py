"""The race: the same grid, readings and cores, with each peer at its best."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.peers import pandapower_for, power_grid_model_for
from gridinv.benchmark.peers.problem import Solver
from gridinv.benchmark.tables import Barred, Cell, Skipped, Table, barred, measured
from gridinv.benchmark.timing import REPEATS, Timed, time_estimate, timed
from gridinv.benchmark.trial import Errors, Trial

_BATCH, _YEAR = 10_000, 35_040
_PGM, _PANDAPOWER = "power-grid-model", "pandapower"
# A peer gets as many of the snapshots as it can do in this time, in each of a few repeats.
_PEER_SECONDS, _PEER_REPEATS = 1.5, 3
# The snapshots that each of a peer's settings is first tried on.
_PROBE = {_PGM: 200, _PANDAPOWER: 2}
_CALLS = {"gridinv": 1000, _PGM: 300, _PANDAPOWER: 20}
# A setting whose error is this many times that of the peer's best is not doing the same job.
_SAME_JOB = 1.5
# With this many readings to a node, the bar for a year is lower.
_DENSELY_METERED = 1
_ON_DEVICE_VALUES = {"cuda": 2**27, "cpu": 2**21}
_MATRIX = 1024


@dataclass(frozen=True)
class Lap:
    """One contestant's time and accuracy. `prepare` sets a peer up for other readings."""

    who: str
    setting: str
    snapshots: int
    time: Timed[Any]
    errors: Errors
    trial: Trial
    prepare: Callable[[np.ndarray], Solver] | None = None

    @property
    def microseconds(self) -> float:
        return 1e6 * self.time.median / self.snapshots

    def row(self) -> dict[str, Cell]:
        return {
            "estimator": f"{self.who}, {self.setting}",
            "snapshots": self.snapshots,
            "µs a snapshot": self.microseconds,
            "spread, %": self.time.spread_percent,
            **self.errors.cells("error, "),
        }


def tables(subject: Subject) -> Iterator[Table]:
    size = subject.options.size
    year = subject.bulk(size(_YEAR))
    ours = [_our_lap(subject, year, size(count), "no change") for count in (_BATCH, _YEAR)]
    if subject.grid.taps:
        moving = subject.bulk(size(_YEAR), "hourly-taps")
        ours.append(_our_lap(subject, moving, size(_YEAR), "taps moving hourly"))
    wls = _our_lap(subject, year, size(_BATCH), "no change", "wls")
    peers: list[Lap] = []
    note = (
        f"The median of {REPEATS} repeats ({_PEER_REPEATS} for a peer) after a warm-up. "
        f"The truth is from {BATCHED}."
    )
    for who, laps in ((_PGM, _pgm_laps), (_PANDAPOWER, _pandapower_laps)):
        try:
            peers += laps(subject, year)
        except Skipped as reason:
            note += f" {who} is skipped: {reason}"
    if subject.unbalanced and peers:
        note += f" {_PGM} solves three phases of a balanced stand-in with the same buses."
    rows = [lap.row() for lap in (*ours, wls, *peers)]
    for row, lap in zip(rows[-len(peers) :], peers, strict=False):
        if lap.trial is year:
            same = year.score(subject.model().estimate(year.readings[: lap.snapshots]))
            row.update(same.cells("gridinv on the same snapshots, "))
    yield Table(f"Speed in a batch: {subject.name}", rows, note)
    best = {lap.who: lap for lap in sorted(peers, key=lambda lap: -lap.microseconds)}
    if best:
        yield _ratios(subject, ours, wls, peers, best)
    yield _one_at_a_time(subject, year, best)
    if subject.method != "wls":
        yield _limits(subject, ours[1], best)


def _our_lap(subject: Subject, trial: Trial, count: int, what: str, method: Any = None) -> Lap:
    model = subject.model(method)
    time = time_estimate(model, trial.readings[:count], _PEER_REPEATS if method else REPEATS)
    who, errors = f"gridinv {model.method}", trial.score(time.answer)
    return Lap(who, what, count, replace(time, answer=None), errors, trial)


def _pgm_laps(subject: Subject, year: Trial) -> list[Lap]:
    """Each of its methods, on its best number of threads."""
    peer, own = power_grid_model_for(subject)
    from gridinv.benchmark.peers.pgm import METHODS

    trial, counts = (
        year if own is subject else own.bulk(len(year.values)),
        {1, torch.get_num_threads()},
    )
    families = [
        {f"{method}, threads: {n}": partial(peer.prepare, method=method, threads=n) for n in counts}
        for method in METHODS
    ]
    return _best_laps(_PGM, peer, families, trial, subject)


def _pandapower_laps(subject: Subject, year: Trial) -> list[Lap]:
    peer = pandapower_for(subject)
    from gridinv.benchmark.peers.pandapower import METHODS

    settings = {method: partial(peer.prepare, method=method) for method in METHODS}
    return _best_laps(_PANDAPOWER, peer, [settings], year, subject)


def _best_laps(
    who: str, peer: Any, families: list[dict[str, Any]], trial: Trial, subject: Subject
) -> list[Lap]:
    """The fastest setting of each family, among those that work and are as accurate."""

    def lap(setting: str, prepare: Any, count: int) -> Lap:
        time = timed(prepare(trial.values[:count]), _PEER_REPEATS)
        errors = trial.errors(*peer.voltages(time.answer))
        return Lap(who, setting, len(trial.values[:count]), time, errors, trial, prepare)

    def fastest(family: dict[str, Any]) -> Lap:
        probes = _working(partial(lap, *setting, _PROBE[who]) for setting in family.items())
        least = min(probe.errors.vm_pu for probe in probes)
        sound = [probe for probe in probes if not probe.errors.vm_pu > _SAME_JOB * least]
        best = min(sound, key=lambda probe: probe.microseconds)
        count = subject.options.size(ceil(1e6 * _PEER_SECONDS / best.microseconds))
        return lap(best.setting, best.prepare, count)

    return _working(partial(fastest, family) for family in families)


def _working(jobs: Iterator[Callable[[], Lap]]) -> list[Lap]:
    """The laps that can be run. If there is none, the last reason is raised."""
    laps, reason = [], Skipped()
    for job in jobs:
        try:
            laps.append(job())
        except Skipped as error:
            reason = error
    if not laps:
        raise reason
    return laps


def _ratios(
    subject: Subject, ours: list[Lap], wls: Lap, peers: list[Lap], best: dict[str, Lap]
) -> Table:
    heavy = subject.unbalanced or len(subject.sensors) > _DENSELY_METERED * len(subject.grid.shown)
    year = {_PGM: 5} if heavy else {_PGM: 10, _PANDAPOWER: 5000}
    bars = [{_PGM: 3, _PANDAPOWER: 1000}, year, year]
    rows = [
        {"estimator": f"{lap.who}, {lap.setting}", "snapshots": lap.snapshots}
        | {
            f"× {who}": barred(peer.microseconds / lap.microseconds, least.get(who))
            for who, peer in best.items()
        }
        for lap, least in zip(ours, bars, strict=False)
    ]
    for newton in (peer for peer in peers if peer.setting.startswith("newton")):
        ratio = Barred(newton.microseconds / wls.microseconds, 1)
        what = f"{wls.who}, against Newton-Raphson"
        rows.append({"estimator": what, "snapshots": wls.snapshots, f"× {_PGM}": ratio})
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
                np.median(each) / np.median(seconds["gridinv"]), 100 if who == _PANDAPOWER else None
            ),
        }
        for who, each in seconds.items()
    ]
    return Table(f"One snapshot a call: {subject.name}", rows)


def _latencies(jobs: list[Solver]) -> np.ndarray:
    turn = cycle(jobs)
    return timed(lambda: next(turn)(), len(jobs)).seconds


def _limits(subject: Subject, year: Lap, best: dict[str, Lap]) -> Table:
    """The floor, the speed on tensors alone, and when training has paid for itself."""
    model, device = subject.model(), subject.options.device
    readings = year.trial.readings[:_BATCH]
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model.estimate(readings)
    operations = counter.get_total_flops() / len(readings)
    square = torch.ones(_MATRIX * (8 if device.type == "cuda" else 1), device=device).diag()
    rate = 2 * len(square) ** 3 / timed(lambda: float((square @ square)[0, 0])).seconds.min()

    count = subject.options.size(_ON_DEVICE_VALUES[device.type] // len(subject.grid.shown))
    rows_of = torch.arange(count, device=device) % len(year.trial.values)
    tensor = torch.tensor(year.trial.readings.to_numpy(), dtype=torch.float32, device=device)[
        rows_of
    ]
    module = model.module()
    with torch.inference_mode():
        time = timed(lambda: int(module(tensor).status[0]))  # reading a value waits for the device
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the processor"
    millions = barred(count / time.median / 1e6, 20 if device.type == "cuda" else None)
    rows = [
        measured("matrix operations a snapshot", operations),
        measured("float32 matmul rate, GFLOP/s", rate / 1e9),
        measured("floor, µs a snapshot", 1e6 * operations / rate),
        measured("the year's time, × the floor", year.microseconds * rate / operations / 1e6),
        measured(f"{count:,} snapshots as tensors on {where}, millions a second", millions),
    ]
    if training := subject.training_s.get(subject.method):
        rows.append(measured("training, s", training))
        for who, peer in best.items():
            saved = 1e-6 * (peer.microseconds - year.microseconds)
            paid = ceil(training / saved) if saved > 0 else "never"
            rows.append(measured(f"snapshots at which training has paid off against {who}", paid))
    return Table(f"Floor and payback: {subject.name}", rows)
