"""Each peer at its best: its methods, thread counts and tolerances are tried, and then timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from typing import Any

import torch

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.peers import pandapower_for, power_grid_model_for
from gridinv.benchmark.peers.problem import Solver
from gridinv.benchmark.tables import Cell, Skipped
from gridinv.benchmark.timing import Timed, timed
from gridinv.benchmark.trial import Errors, Trial
from gridinv.physics.arrays import Reals

PGM, PANDAPOWER = "power-grid-model", "pandapower"
PEER_REPEATS = 3

# A peer gets as many of the snapshots as it can do in this time,
_PEER_SECONDS = 1.5
# after each of its settings has been tried on this many.
_PROBE = {PGM: 200, PANDAPOWER: 2}
TOLERANCES_PU = (1e-5, 1e-4, 1e-3)
# A setting may buy speed with no more error than this, over that of the method's most accurate.
_AS_ACCURATE = 1.05


@dataclass(frozen=True)
class Lap:
    """A contestant's time and accuracy on the first snapshots of a trial.

    Attributes:
        prepare: Sets a peer up for other readings.
    """

    who: str
    setting: str
    snapshots: int
    microseconds: float
    spread_percent: float
    errors: Errors
    trial: Trial
    prepare: Callable[[Reals], Solver] | None = None

    @staticmethod
    def pace(time: Timed[Any], snapshots: int) -> tuple[int, float, float]:
        return snapshots, 1e6 * time.median / snapshots, time.spread_percent

    def row(self) -> dict[str, Cell]:
        return {
            "estimator": f"{self.who}, {self.setting}",
            "snapshots": self.snapshots,
            "µs a snapshot": self.microseconds,
            "spread, %": self.spread_percent,
            **self.errors.cells("error, "),
        }


class Race:
    """The laps of each of the peers' methods on `trial`, and notes on those that cannot run."""

    def __init__(
        self, subject: Subject, trial: Trial, peers: Sequence[str] = (PGM, PANDAPOWER)
    ) -> None:
        self._subject = subject
        self.laps: list[Lap] = []
        self.notes: list[str] = []
        enter = {PGM: self._power_grid_model, PANDAPOWER: self._pandapower}
        for who in peers:
            try:
                enter[who](trial)
            except Skipped as reason:
                self.notes.append(f"{who} is skipped: {reason}")

    @property
    def fastest(self) -> dict[str, Lap]:
        return {lap.who: lap for lap in sorted(self.laps, key=lambda lap: -lap.microseconds)}

    def _power_grid_model(self, trial: Trial) -> None:
        peer, own = power_grid_model_for(self._subject)
        if own is not self._subject:
            trial = own.bulk(len(trial.values))
            self.notes.append(
                f"{PGM} solves three phases of a balanced stand-in with the same buses."
            )
        for method in peer.methods:
            self._enter(PGM, peer, method, trial, threads=sorted({1, torch.get_num_threads()}))

    def _pandapower(self, trial: Trial) -> None:
        peer = pandapower_for(self._subject)
        for method in peer.methods:
            self._enter(PANDAPOWER, peer, method, trial)

    def _enter(self, who: str, peer: Any, method: str, trial: Trial, **choices: list[int]) -> None:
        """Time one method at the fastest of its settings that lose no accuracy.

        Short probes choose the tolerance. They are too noisy to choose the rest, so each of those
        choices gets a whole lap.
        """

        def lap(setting: dict[str, float], count: int, repeats: int) -> Lap:
            prepare, values = partial(peer.prepare, method=method, **setting), trial.values[:count]
            time = timed(prepare(values), repeats)
            name = ", ".join([method, *(f"{key} {value:g}" for key, value in setting.items())])
            errors = trial.errors(*peer.voltages(time.answer))
            return Lap(who, name, *Lap.pace(time, len(values)), errors, trial, prepare)

        def best(others: dict[str, float]) -> Lap:
            size = self._subject.options.size
            settings = [{"tolerance": tolerance, **others} for tolerance in TOLERANCES_PU]
            probes = [lap(s, size(_PROBE[who]), PEER_REPEATS if others else 1) for s in settings]
            sound = [
                k
                for k, p in enumerate(probes)
                if not max(p.errors.over(probes[0].errors)) > _AS_ACCURATE
            ]
            k = min(sound, key=lambda k: probes[k].microseconds)
            count = size(ceil(1e6 * _PEER_SECONDS / probes[k].microseconds))
            return lap(settings[k], count, PEER_REPEATS)

        try:
            laps = [
                best(dict(zip(choices, own, strict=True))) for own in product(*choices.values())
            ]
            self.laps.append(min(laps, key=lambda lap: lap.microseconds))
        except Skipped as reason:
            self.notes.append(f"{who}'s {method} is left out: {reason}")
