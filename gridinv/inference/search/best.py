"""Each snapshot's best answer so far, among the hypotheses that were tried."""

from dataclasses import replace

import numpy as np

from gridinv.ciirl.posterior import ROUGH_ODDS
from gridinv.engines.answer import Answer
from gridinv.physics.arrays import Flags, Indices, Reals, set_cells
from gridinv.physics.topology import Topology
from gridinv.priors.domains import Domain, lone_domain
from gridinv.trained.parameters import ModelParameters


class Best:
    """It begins with an answer of the trained engine, or one of its shape, for some rows.

    Attributes:
        states: The model's own, and then those that were tried. `answer.state` counts along them.
        score, prior: The log probability of each snapshot's answer, and its state's part in that.
        refined: What a sharper prior on the loads has added to that score.
        rejected: A mask of the readings that it rejected.
    """

    def __init__(self, params: ModelParameters, count: int, rows: Indices, answer: Answer) -> None:
        self._params, self.states = params, [domain.topology for domain in params.priors.domains]
        self.answer, self.rejected = answer, np.zeros((count, len(params.sensors)), dtype=bool)
        if len(rows) < count:
            self.answer = replace(answer)
            for name, own in answer.arrays.items():
                setattr(self.answer, name, np.zeros((count, *own.shape[1:]), own.dtype))
                getattr(self.answer, name)[rows] = own[: len(rows)]
        if len(rows):
            self.rejected[rows[answer.rejected[0]], answer.rejected[1]] = True
        self.score, self.refined = np.full(count, -np.inf), np.zeros(count)
        self.score[rows] = np.where(self.answer.solved, self.answer.score, -np.inf)[rows]
        usual = np.array([domain.probability for domain in params.priors.domains])
        self.prior = np.log(usual / usual.sum())[self.answer.state]
        self._first, self._first_evidence = self.score.copy(), self.answer.evidence
        self._offers: list[tuple[Indices, int, Reals]] = []
        self._rivals: dict[int, tuple[Topology, ...]] = {}

    def credit(self, rows: Indices, nats: Reals) -> None:
        """Add to the scores of the first answer."""
        self.score[rows] += nats
        self._first[rows] += nats

    def number(self, state: Topology) -> int:
        if state not in self.states:
            self.states.append(state)
        return self.states.index(state)

    def gain(self, rows: Indices, other: Answer, score: Reals) -> Reals:
        """How much better another answer is."""
        gain = np.where(self.answer.solved[rows], score - self.score[rows], np.inf)
        return np.where(other.solved, gain - self.refined[rows], -np.inf)

    def offer(
        self,
        rows: Indices,
        state: Topology,
        other: Answer,
        score: Reals,
        prior: Reals,
        gain: Reals,
        same_state: bool = False,
    ) -> None:
        """Take another answer where it gains. Either way, the error bars cover a close second.

        With `same_state` it only refines the answer, and says nothing new of the state.
        """
        own, better, width = self.answer, gain > 0, other.spread.shape[1]
        apart = np.nan_to_num(other.targets[:, :width] - own.targets[rows, :width]) ** 2
        share = np.where(other.fits | better, _chance(-np.abs(gain)), 0)
        second = np.where(better[:, None], own.spread[rows], other.spread)
        rough = 0.25 * _chance(ROUGH_ODDS - np.abs(gain)) * (share > 0)
        widened = share if same_state else np.maximum(share, rough)
        for name, values in other.arrays.items():
            if name != "evidence" and name in own.arrays:
                getattr(own, name)[rows[better]] = values[better]
        variance = own.spread[rows] ** 2
        more = share[:, None] * np.nan_to_num(second**2 - variance).clip(min=0)
        own.spread[rows] = np.sqrt(variance + more + widened[:, None] * apart)
        rejected = np.zeros((len(rows), self.rejected.shape[1]), dtype=bool)
        rejected[other.rejected] = True
        won, number = rows[better], self.number(state)
        self.rejected[won], own.state[won] = rejected[better], number
        if same_state:
            self.refined[won] = np.maximum(self.refined[won], score[better] - self.score[won])
            return
        for row in won.tolist() if self._rivals else ():
            self._rivals.pop(row, None)
        counts = other.solved
        # One that was turned down for other reasons must not count for more than the one kept.
        level = np.where(better, score, np.minimum(score, self.score[rows] + gain.clip(max=0)))
        self._offers.append((rows[counts], number, level[counts]))
        self.score[won], self.prior[won] = score[better], prior[better]

    def add_rivals(self, row: int, rivals: tuple[Topology, ...]) -> None:
        self._rivals[row] = rivals

    def finish(self) -> tuple[Answer, list[Domain]]:
        """The answer, and the domains that it has besides the model's."""
        params, own, trained = self._params, self.answer, len(self._params.priors.domains)
        own.score = self.score
        own.rejected = set_cells(self.rejected)
        if not self._offers:
            return own, []
        found: dict[tuple[Topology, tuple[Topology, ...]], int] = {}
        number = own.state.copy()
        first: dict[frozenset[Topology], tuple[Topology, tuple[Topology, ...]]] = {}
        for row in np.flatnonzero(own.state >= trained).tolist():
            key = self.states[own.state[row]], self._rivals.get(row, ())
            key = first.setdefault(frozenset([key[0], *key[1]]), key)
            number[row] = trained + found.setdefault(key, len(found))
        own.evidence, own.state = self._evidence(number, [*found]), number
        domains = [self._domain(*key) for key in found]
        for k, domain in enumerate(domains, start=trained):
            dead = np.flatnonzero(np.tile(~domain.live(params.grid)[params.grid.shown], 2))
            cells = np.ix_(number == k, dead)
            own.targets[cells] = own.spread[cells] = np.nan
        return own, domains

    def _domain(self, state: Topology, rivals: tuple[Topology, ...]) -> Domain:
        share = np.mean([own.closed for own in (state, *rivals)], axis=0)
        return replace(lone_domain(self._params.grid, state), rivals=rivals, share_closed=share)

    def _evidence(
        self, number: Indices, found: list[tuple[Topology, tuple[Topology, ...]]]
    ) -> Reals:
        """Of the model's domains and those found. A state that never won is left out."""
        trained, first = len(self._params.priors.domains), self._first_evidence.astype(float)
        evidence = np.full((len(number), trained + len(found)), -np.inf)
        first -= np.logaddexp.reduce(first, axis=1, keepdims=True)
        evidence[:, : first.shape[1]] = first + np.nan_to_num(self._first, neginf=-1e15)[:, None]
        columns = {self.states[k]: k for k in range(trained)}
        columns |= {state: trained + k for k, (state, rivals) in enumerate(found) if not rivals}
        alike: Flags = np.isin(number, [trained + k for k, own in enumerate(found) if own[1]])
        for rows, state, score in self._offers:
            if self.states[state] in columns:
                cells = rows[~alike[rows]], columns[self.states[state]]
                evidence[cells] = np.maximum(evidence[cells], score[~alike[rows]])
        rows = np.flatnonzero(number >= trained)
        evidence[rows, number[rows]] = self.score[rows]
        return evidence


def _chance(log_odds: Reals) -> Reals:
    return np.exp(-np.logaddexp(0, -log_odds))
