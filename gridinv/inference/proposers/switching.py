"""Proposes other positions of the equipment: a stale status, a further move, controls that move."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gridinv.errors import GridError
from gridinv.inference.chain import PRIOR_SHARE
from gridinv.inference.hypotheses import Candidate
from gridinv.inference.proposers.moves import Moves
from gridinv.inference.scorer import RIVAL, Scorer
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.trained.parameters import ModelParameters

# So many moves are scored for a snapshot, and so many in a round unless they plainly gain.
_MOST_FOR_A_SNAPSHOT, _MOST_IN_A_ROUND = 3, 6
# The linearised grid's log odds may be this far from the engine's.
_LINEAR_MARGIN = 12.0


class Neighbours(NamedTuple):
    """The topologies one move from `start`, with the linearised grid's log odds in some rows."""

    start: Topology
    rows: Indices
    topologies: list[Topology]
    odds: Reals


class SwitchingProposer:
    """
    Attributes:
        open_ended: For each trained domain, whether a further move could be hiding behind it.
    """

    def __init__(self, params: ModelParameters) -> None:
        self._params, self._normal = params, params.priors.domains[0].topology
        self._moves = lru_cache(maxsize=24)(lambda topology: Moves(params, topology))
        of_switch = np.array([own.element_type == "switch" for own in params.sensors])
        self._reports = np.flatnonzero(of_switch & params.positions)
        self._reported = [params.views[k].switch for k in self._reports]
        self._may_move = not (params.grid.closed.all() or params.priors.listed)
        # A rough domain stands for topologies that training left to the search.
        rough = np.array([own.rough or params.method != "ciirl" for own in params.priors.domains])
        self.open_ended = ((np.arange(len(rough)) > 0) | rough) & self._may_move
        self._any_rough = bool(rough.any())

    def reported(self, values: Reals) -> Iterator[tuple[Indices, Topology]]:
        """The snapshots whose status points give a topology that training never saw."""
        if not len(self._reports):
            return
        normal, told = self._normal.closed, values[:, self._reports]
        told = np.where(np.isnan(told), normal[self._reported], told > 0.5)
        moved = np.flatnonzero((told != normal[self._reported]).any(1))
        patterns, which = np.unique(told[moved], axis=0, return_inverse=True)
        for k, pattern in enumerate(patterns):
            closed = normal.copy()
            closed[self._reported] = pattern
            if all(Topology.of(closed) != own.topology for own in self._params.priors.domains):
                yield moved[which == k], Topology.of(closed)

    def stale(self, scorer: Scorer) -> Iterator[Candidate]:
        """Where the readings disagree with what is reported, one status point may be stale."""
        wanted = scorer.of_leader("faulty").copy()
        wanted[scorer.observed.with_dead_voltmeters] = True
        for parent, start, rows in (
            scorer.leaders("stale", np.flatnonzero(wanted)) if self._reported else ()
        ):
            if parent.switchings and parent.topology:
                continue
            if start == self._normal and scorer.trained > 1:  # the trained ones have had their say
                rows = np.concatenate(
                    [rows[:0], *(own[~a.fits] for _, own, a in scorer.answers(rows))]
                )
            for k in sorted({*self._reported}) if len(rows) else ():
                closed = start.closed
                closed[k] = ~closed[k]
                yield Candidate(
                    replace(parent, topology=Topology.of(closed, start.cut), switchings=()), rows
                )

    def controls(self, scorer: Scorer) -> Iterator[Candidate]:
        """For a method that holds taps and capacitors: the other of holding and freeing them."""
        if not self._params.held.any():
            return
        for parent, _, rows in scorer.leaders("controls", scorer.rows):
            if not (parent.free or self._params.grid.controllers):
                hinted = scorer.of_leader("faulty").copy()
                for _, own, answer in scorer.answers(rows):
                    hinted[own] |= np.asarray(answer.high_residual)
                rows = rows[hinted[rows]]
            if len(rows):
                yield Candidate(replace(parent, free=not parent.free), rows, parent)

    def moves(self, scorer: Scorer, strained: Flags, seen: list[Neighbours]) -> Iterator[Candidate]:
        """One more loop or transfer.

        Args:
            strained: The snapshots whose leader leaves something unexplained.
            seen: Gets the linearised grid's odds, so that error bars can cover the close ones.
        """
        if not self._may_move:
            return
        state = scorer.of_leader("state")
        strained = strained & ((state > 0) | self._any_rough)
        wanted, found = np.flatnonzero(strained | (state > 0) | self.open_ended[0]), []
        for parent, start, rows in scorer.leaders("moves", wanted):
            if start.cut:
                continue
            try:
                near = self._moves(start)
            except GridError:
                continue
            gains = near.gains(scorer.readings(parent, rows)[0].values)
            is_new = np.array([self._closes_a_tie(start, own) for own in near.topologies])
            seen.append(
                Neighbours(start, rows, near.topologies, gains - rates.TRANSFER.cost * is_new)
            )
            scored = [start, *scorer.topologies[: scorer.trained * (parent.topology is None)]]
            gains[:, [own in scored for own in near.topologies]] = -np.inf
            floor = np.sort(gains, axis=1)[:, -min(_MOST_FOR_A_SNAPSHOT, gains.shape[1])]
            floor = np.maximum(floor, gains.max(1).clip(min=RIVAL) - _LINEAR_MARGIN)
            odds = gains - rates.TRANSFER.cost * is_new * PRIOR_SHARE
            close = (gains >= floor[:, None]) & (strained[rows, None] | (odds > 1))
            for k in np.flatnonzero(close.any(0)):
                moved = parent.switched(near.topologies[k], *[rates.TRANSFER] * int(is_new[k]))
                promise = np.logaddexp(0, odds[close[:, k], k] - RIVAL)
                plain = (promise[strained[rows[close[:, k]]]] > _LINEAR_MARGIN).any()
                total = promise.clip(max=_LINEAR_MARGIN).sum()
                found.append((total, plain, Candidate(moved, rows[close[:, k]], parent)))
        found.sort(key=lambda own: -own[0])
        for rank, (total, plain, candidate) in enumerate(found):
            if plain or (rank < _MOST_IN_A_ROUND and total > np.exp(-RIVAL)):
                yield candidate

    def _closes_a_tie(self, start: Topology, other: Topology) -> bool:
        """A move that only shifts a loop's open point is no less likely than the loop."""
        ties = [(own.closed & ~self._normal.closed).sum() for own in (start, other)]
        return other != start and bool(ties[1] > ties[0] or start == self._normal)
