"""From the scores to a posterior: each snapshot's leader, with error bars that cover its rivals.

A rival with the log odds o has the weight max(its probability, `covering`(o)), and adds that share
of its squared distance from the leader to the variance.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gridinv.ciirl.posterior import covering
from gridinv.engines.answer import Answer
from gridinv.errors import GridError
from gridinv.inference.posterior import (
    NEGLIGIBLE,
    Component,
    Posterior,
    added_variance,
    meters_in,
    rerouted,
)
from gridinv.inference.proposers.switching import Neighbours
from gridinv.inference.scorer import RIVAL, Scorer, Solved, variant_of
from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.physics.powerflow import power_flow
from gridinv.physics.topology import Topology

# The rivals together leave the leader this much weight at least.
_LEADERS_SHARE = 0.25
# So many neighbouring open points are covered, each solved at these quantiles of the load.
_MOST_NEIGHBOURS, _LEVELS = 16, np.array([0.2, 0.6, 0.95])
# A rival in the same topology whose voltages are within this many σ is the same answer.
_SAME = 0.05


class Average:
    """Gathers the leaders' answers into one, whose `state` counts along `Scorer.topologies`.

    Attributes:
        evidence: The log evidence of each snapshot's answer.
        behind: (snapshots, entries): the log odds of each against the leader, as the snapshot has
            them by itself or, if that is more, together with the others.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, odds, rows = scorer, scorer.odds(), scorer.rows
        with np.errstate(divide="ignore", invalid="ignore"):
            chance = np.log(scorer.probability)
            both = (own - own[rows, scorer.leader, None] for own in (odds, chance))
            self.behind = np.nan_to_num(np.fmax(*both), nan=-np.inf, posinf=0, neginf=-np.inf)
        self.behind[rows, scorer.leader] = -np.inf
        self._rivals = [own for k in range(len(scorer.entries)) if (own := self._rival(k))]
        self._of_topology = self._by_topology()
        self.evidence = scorer.of_leader("evidence").copy()
        self._gather()

    def _gather(self) -> None:
        """The first hypothesis's own arrays serve, if it was scored in every snapshot."""
        scorer, first = self._scorer, self._scorer.entries[0]
        self._batch, self._variant = scorer.batch._replace(minute=None), 0 * scorer.rows
        self._variants = [variant_of(first.hypothesis)]
        rows, self.answer = next(part for entry in scorer.entries for part in entry.parts)
        kept = (scorer.leader == 0) & (len(first.parts) == 1 and len(rows) == len(scorer.rows))
        others = list(scorer.answers(scorer.rows[~kept]))
        if not kept.any():
            blank = {
                name: np.zeros((len(kept), *values.shape[1:]), values.dtype)
                for name, values in self.answer.arrays.items()
            }
            self.answer = Answer(**blank, rejected=(rows[:0], rows[:0]))
        for entry, rows, answer in others:
            hypothesis = entry.hypothesis
            if scorer.batch.minute is not None or hypothesis.faults:
                self.put(rows, solved := scorer.solve(hypothesis.unused(), rows, smooth=True))
                self.answer.robust[rows] = solved.answer.robust | bool(hypothesis.faults)
            else:
                batch = scorer.readings(hypothesis, rows)[0]
                self.put(rows, Solved(variant_of(hypothesis), batch, answer, entry.evidence[rows]))

    def put(self, rows: Indices, solved: Solved) -> None:
        """Make an answer the leader's."""
        own, (variant, batch, answer, self.evidence[rows]) = self.answer, solved
        for name, values in answer.arrays.items():
            if name != "evidence" and name in own.arrays:
                getattr(own, name)[rows] = values
        if variant.topology is not None:
            own.state[rows] = self._scorer.topologies.index(variant.topology)
        others = ~np.isin(own.rejected[0], rows)
        own.rejected = (
            np.append(own.rejected[0][others], rows[answer.rejected[0]]),
            np.append(own.rejected[1][others], answer.rejected[1]),
        )
        self._variants += [variant] * (variant not in self._variants)
        self._variant[rows] = self._variants.index(variant)
        if self._batch.values is self._scorer.batch.values:
            self._batch = self._batch.take(self._scorer.rows)
        self._batch.values[rows] = batch.values
        if batch.added_std is not None:
            if (added := self._batch.added_std) is None:
                added = np.zeros(self._batch.values.shape)
            added[rows] = batch.added_std
            self._batch = self._batch._replace(added_std=added)

    def _rival(self, k: int) -> Component | None:
        scorer, entry = self._scorer, self._scorer.entries[k]
        weight = np.maximum(_covering(self.behind[:, k]), scorer.probability[:, k])
        rows = np.flatnonzero(
            (weight > NEGLIGIBLE) & np.isfinite(self.behind[:, k]) & np.isfinite(entry.evidence)
        )
        if not len(rows):
            return None
        answer = replace(entry.answer(rows), state=entry.state[rows])
        batch, variants = (
            scorer.readings(entry.hypothesis, rows)[0],
            (variant_of(entry.hypothesis),),
        )
        parts = rows, weight[rows], variants, 0 * rows, tuple(scorer.topologies), answer, batch
        return Component(scorer.params, *parts)

    def _by_topology(self) -> Reals:
        """The log probability of each."""
        scorer = self._scorer
        if len(scorer.entries) == 1 and scorer.entries[0].hypothesis.topology is None:
            return scorer.entries[0].parts[0][1].evidence
        chance = np.zeros((len(scorer.rows), len(scorer.topologies)))
        for entry, weight in zip(scorer.entries, scorer.probability.T, strict=True):
            rows = np.flatnonzero((weight > 0) & np.isfinite(entry.evidence))
            if entry.hypothesis.topology is not None:
                chance[rows, entry.state[rows]] += weight[rows]
            elif len(rows):
                own = torch.from_numpy(entry.answer(rows).evidence.astype(float)).softmax(1).numpy()
                chance[rows, : own.shape[1]] += weight[rows, None] * own
        return np.log(chance + 1e-300)

    def posterior(self, neighbours: Sequence[Neighbours]) -> Posterior:
        scorer, answer = self._scorer, self.answer
        answer.evidence = self._of_topology
        parts = tuple(self._variants), self._variant, tuple(scorer.topologies), answer, self._batch
        leader = Component(scorer.params, scorer.rows, np.ones(len(scorer.rows)), *parts)
        rivals = [own for own in (_if_different(leader, own) for own in self._rivals) if own]
        rivals += [own for near in neighbours for own in self._open_points(leader, near)]
        if not rivals:
            return Posterior(leader)
        total, width = np.zeros(len(scorer.rows)), answer.spread.shape[1]
        for own in rivals:
            total[own.rows] += own.weight
        scale = (1 - _LEADERS_SHARE) / np.maximum(total, 1 - _LEADERS_SHARE)
        rivals = [replace(own, weight=own.weight * scale[own.rows]) for own in rivals]
        variance = answer.spread**2
        for own in rivals:
            apart = own.answer.targets[:, :width] - answer.targets[own.rows, :width]
            variance[own.rows] += added_variance(
                own.weight, apart, own.answer.spread, answer.spread[own.rows]
            )
        answer.spread[:] = np.sqrt(variance)
        return Posterior(leader, tuple(rivals))

    def _open_points(self, leader: Component, near: Neighbours) -> list[Component]:
        """Those that were never scored, and that the linearised grid cannot tell from the leader's.

        A bus between two of them has the voltage of one feeder or of the other.
        """
        scorer = self._scorer
        still = (leader.answer.state == scorer.topologies.index(near.start)) & leader.answer.solved
        rows, odds = near.rows[still[near.rows]], near.odds[still[near.rows]]
        for entry in scorer.entries:
            if (scored := entry.hypothesis.topology) in near.topologies:
                odds[~np.isnan(entry.evidence[rows]), near.topologies.index(scored)] = -np.inf
        close = [
            k for k in np.flatnonzero((odds > -RIVAL).any(0)) if near.topologies[k] != near.start
        ]
        sensors = scorer.observed.sensors
        if (
            not close
            or sensors.feeding(sensors.normal).lost(near.start)[leader.params.grid.shown].any()
        ):
            return []
        y = leader.y[rows].astype(float)
        load = np.abs(y[:, leader.params.grid.layout.p]).sum(1)
        some = np.argsort(load)[(_LEVELS * len(rows)).astype(int)]
        like, found = np.abs(load[:, None] - load[some]).argmin(1), []
        own = self._voltages(near.start, y[some])
        for k in sorted(close, key=lambda k: -np.logaddexp.reduce(odds[:, k]))[:_MOST_NEIGHBOURS]:
            other, inside = self._voltages(near.topologies[k], y[some]), odds[:, k] > -RIVAL
            apart = np.hstack([abs(other) - abs(own), np.angle(other * own.conj(), deg=True)])
            rival = rerouted(leader, rows[inside], near.topologies[k], _covering(odds[inside, k]))
            rival.answer.targets[:, : apart.shape[1]] += np.nan_to_num(apart)[like[inside]]
            found.append(rival)
        return found

    def _voltages(self, topology: Topology, y: Reals) -> Phasors:
        """Of the nodes shown. They are NaN where there is none."""
        params = self._scorer.params
        try:
            x = power_flow(meters_in(params, topology).network, y, drawn=True, tolerance=1e-6).x
        except GridError:
            return np.full((len(y), len(params.grid.shown)), np.nan + 0j)
        return np.where(x == 0, np.nan, x)[:, params.grid.shown]


def _if_different(leader: Component, rival: Component) -> Component | None:
    own, width = leader.answer, leader.answer.spread.shape[1]
    apart = np.abs(rival.answer.targets[:, :width] - own.targets[rival.rows, :width])
    differs = (apart > _SAME * own.spread[rival.rows]).any(1)
    differs |= rival.answer.state != own.state[rival.rows]
    rows = np.flatnonzero(differs & (rival.answer.fits | ~own.fits[rival.rows]))
    return rival.take(rows, rival.rows[rows]) if len(rows) else None


def _covering(log_odds: Reals) -> Reals:
    return covering(torch.from_numpy(np.ascontiguousarray(log_odds))).numpy()
