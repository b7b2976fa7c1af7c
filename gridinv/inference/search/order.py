"""The order in which hypotheses are tried, and the snapshots that call for each."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gridinv.engines.answer import Answer, Batch, Found
from gridinv.engines.variants import Engines
from gridinv.inference.screening import FEWEST_JUDGED, some_rows
from gridinv.inference.search.attempts import Aside, Attempts
from gridinv.inference.search.best import Best
from gridinv.inference.search.equipment import (
    cover_rivals,
    odds_of_moving,
    try_free_controls,
    try_moves,
    try_stale,
)
from gridinv.inference.search.loads import try_bursts, try_forecast, try_misfiled
from gridinv.inference.search.moves import Moves
from gridinv.inference.search.outages import Outages
from gridinv.inference.search.steps import falls, try_unmetered
from gridinv.inference.search.trips import try_outages
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors.forecasts import Forecast
from gridinv.priors.loads import LoadPrior, misfiled_load_priors
from gridinv.trained.parameters import ModelParameters

# How many changes deep the search goes.
_DEPTH = 3
_RARE_REGIME = 0.01


class First(NamedTuple):
    """The trained engine's answer for some rows. The others' reported states are new to it.

    Attributes:
        free: It has let go of the controls that the method holds.
    """

    rows: Indices
    answer: Answer
    reported: list[tuple[Indices, Topology]]
    free: bool = False


class Search:
    """What is kept from one batch to the next.

    Attributes:
        calls: Whether an answer in each domain and regime calls for a search, though it fits.
    """

    def __init__(self, params: ModelParameters, engines: Engines) -> None:
        self.params, self.engines, self.outages = params, engines, Outages(params)
        self._moves = lru_cache(maxsize=24)(lambda state: Moves(params, state))
        self._normal = params.priors.domains[0].topology
        of_switch = np.array([own.element_type == "switch" for own in params.sensors])
        self._reports = np.flatnonzero(of_switch & params.positions)
        ties = not params.grid.closed.all()
        self._moving = ties and not params.priors.listed
        self._holds = bool(params.held.any())
        # A domain is rough if it stands for states that training left to the search.
        self._rough = np.array(
            [own.rough or params.method != "ciirl" for own in params.priors.domains]
        )
        weights = np.array([load_prior.weight for load_prior in params.priors.loads])
        self._rare = weights < _RARE_REGIME * weights.sum()
        moved = (np.arange(len(self._rough)) > 0) | self._rough
        self.calls = (moved[:, None] | self._rare) & self._moving

    @cached_property
    def _misfiled(self) -> tuple[LoadPrior, ...]:
        return misfiled_load_priors(self.params.grid)

    def first(self, batch: Batch) -> First:
        reported, rows = list(self._reported(batch.values)), np.arange(len(batch.values))
        if reported:
            rows = np.setdiff1d(rows, np.concatenate([own for own, _ in reported]))
            batch = batch.take(rows if len(rows) else slice(1))
        free = self._holds and len(rows) >= 2 * FEWEST_JUDGED and self._controls_at_work(batch)
        return First(rows, self.engines.solve(batch, free=free), reported, free)

    def __call__(
        self, batch: Batch, aside: Aside, first: First, forecasts: Sequence[Forecast] = ()
    ) -> Found:
        suspected, answer = (
            self.outages.sensing.suspected(batch.values, aside.dead, aside.absent),
            first.answer,
        )
        odd = first.reported or len(suspected) or aside.wild is not None or answer.robust.any()
        odd = odd or (self._holds and not first.free and bool(self.params.grid.controllers))
        odd = odd or (self._holds and bool(np.any(answer.strained)))
        fell = falls(self.outages, batch.values) if aside.in_order else []
        if not (odd or fell or forecasts or self.calls[answer.state, answer.load_prior].any()):
            return Found(answer, [], suspected)
        best = Best(self.params, len(batch.values), first.rows, answer)
        at = Attempts(self.engines, self.outages, batch, aside, best)
        at.freed[:] = first.free
        self._from_reports(at, first.reported, suspected)
        self._further(at, suspected)
        if fell:
            try_unmetered(at, fell)
        try_bursts(at)
        if at.faulty.any() or aside.wild is not None:
            try_misfiled(at, self._misfiled, int(self._rare.argmax()))
        trust = {own.name: try_forecast(at, own) for own in forecasts}
        cover_rivals(at)
        taken = _explained(at)
        return Found(*best.finish(), np.flatnonzero(at.unsure), taken, trust)

    def _controls_at_work(self, batch: Batch) -> bool:
        """Whether the controls had better be let go in nearly all of a few snapshots."""
        few = batch.take(some_rows(np.arange(len(batch.values)))[:FEWEST_JUDGED])
        held, odds = self.engines.solve(few), odds_of_moving(self.params)
        if odds < 0 and not held.robust.any():
            return False
        return bool(
            (self.engines.solve(few, free=True).score + odds > held.score).sum()
            >= FEWEST_JUDGED - 1
        )

    def _reported(self, values: Reals) -> Iterator[tuple[Indices, Topology]]:
        """The snapshots whose status points give a state that training never saw."""
        if not len(self._reports):
            return
        switches = [self.params.views[k].switch for k in self._reports]
        normal, told = self._normal.closed, values[:, self._reports]
        told = np.where(np.isnan(told), normal[switches], told > 0.5)
        moved = np.flatnonzero((told != normal[switches]).any(1))
        patterns, which = np.unique(told[moved], axis=0, return_inverse=True)
        for k, pattern in enumerate(patterns):
            closed = normal.copy()
            closed[switches] = pattern
            if all(Topology.of(closed) != domain.topology for domain in self.params.priors.domains):
                yield moved[which == k], Topology.of(closed)

    def _from_reports(
        self, at: Attempts, reported: list[tuple[Indices, Topology]], suspected: Indices
    ) -> None:
        """The states reported, those with one stale status, and the outages from them."""
        best, dead = at.best, at.dead.any(1)
        for rows, state in at.by_state(np.flatnonzero(dead)):
            best.credit(rows, at.sensing.credit(at.signs(rows), state))
        told, start = best.answer.state.copy(), np.zeros_like(at.rows)
        for rows, state in reported:
            at.attempt(rows, state, np.zeros(len(rows)))
            told[rows] = start[rows] = best.number(state)
        if switches := sorted({self.params.views[k].switch for k in self._reports}):
            for rows, state in at.by_state(np.flatnonzero(at.faulty | dead), told):
                if state == self._normal and len(self._rough) > 1:
                    rows = rows[~best.answer.fits[rows]]  # the trained states have had their say
                try_stale(at, rows, state, switches)
        for rows, state in at.by_state(suspected, start):
            try_outages(at, rows, state, np.zeros(len(rows)))

    def _further(self, at: Attempts, suspected: Indices) -> None:
        """One more change at a time, for as long as some snapshot gains by it."""
        own = at.best.answer
        for left in reversed(range(_DEPTH)):
            before = 2 * own.state + at.freed
            if self._holds:
                try_free_controls(at)
            if self._moving:
                open_ended = (own.state > 0) | self._rough.any()
                odd = open_ended & (at.faulty | self._rare[own.load_prior])
                try_moves(at, self._moves, odd, (own.state > 0) | self._rough[0])
            # Another open point may explain an idle line, so an outage comes after the last move.
            settled = (before // 2 == own.state) | (not left)
            for rows, state in at.by_state(suspected[settled[suspected]]):
                try_outages(at, rows, state, at.best.prior[rows])
            if (before == 2 * own.state + at.freed).all():
                break


def _explained(at: Attempts) -> Flags:
    """The readings set aside that the answers account for. It also notes what they do not."""
    taken = np.zeros_like(at.dead)
    for rows, state in at.by_state(at.rows):
        taken[np.ix_(rows, at.sensing.dark(state))] = True
        if len(own := rows[at.dead[rows].any(1)]):
            at.unsure[own] |= at.sensing.unexplained(at.signs(own), state)
    if at.aside.wild is not None:
        taken |= at.misfiled[:, None] & ~np.isnan(at.aside.wild)
    return taken
