"""The one scorer: every hypothesis gets its log evidence from an engine, and its log prior from the
table of rates. Scores are worked out only for the snapshots in which they could matter."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gridinv.engines.answer import Answer, Batch, joined, log_range
from gridinv.engines.variants import Engines, Variant
from gridinv.errors import GridError
from gridinv.inference.chain import PRIOR_SHARE, probabilities, sustained
from gridinv.inference.hypotheses import Candidate, Hypothesis
from gridinv.inference.indicators import Observed
from gridinv.inference.screening import FEWEST_JUDGED, some_rows
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.priors.rates import Rate

RIVAL = 5.0
"""A hypothesis within this many nats of the leader is still in contention."""
# From where it is, it is scored so many snapshots further, and then further by this factor.
_FIRST_REACH, _FURTHER = 8, 4
# A candidate is first scored in this many of its snapshots.
_FIRST_ROWS = 16
# How many times their added spread the loads stray in a burst, and their noise do noisy meters.
_BURST, _NOISY = 4.0, 8.0


class Solved(NamedTuple):
    """What an engine made of some snapshots under one hypothesis."""

    variant: Variant
    batch: Batch
    answer: Answer
    evidence: Reals


class Entry:
    """One hypothesis's scores, for every snapshot.

    Attributes:
        evidence: Its log, NaN where it has not been scored and −inf where it has no estimate.
        prior: Its log. `explained` is the part that the outage indicators give it.
        state: The topology's place in `Scorer.topologies`.
        faulty: The readings do not fit, or the engine rejected one.
    """

    def __init__(self, candidate: Candidate, parent: "Entry | None", reference: Reals) -> None:
        self.hypothesis, self.parent, count = candidate.hypothesis, parent, len(reference)
        self.indicated, self.ceiling, self._reference = (*candidate[3:], reference)
        self.evidence, self.faulty = np.full(count, np.nan), np.zeros(count, dtype=bool)
        self.prior, self.explained = np.zeros((2, count))
        self.state, self.load_prior = np.zeros((2, count), dtype=int)
        self.parts: list[tuple[Indices, Answer]] = []

    def extend(self, candidate: Candidate, reference: Reals) -> None:
        """To the snapshots in which it is proposed again, and was ruled out before."""
        if self.indicated is None or candidate.indicated is None:
            return
        new = np.isinf(self.indicated) & np.isfinite(candidate.indicated)
        self.indicated = np.where(new, candidate.indicated, self.indicated)
        self.evidence[new], self._reference[new] = np.nan, reference[new]
        if self.ceiling is not None and candidate.ceiling is not None:
            self.ceiling = np.where(new, candidate.ceiling, self.ceiling)

    def added_changes(self, controls: Rate) -> set[object]:
        """Those that its parent lacks."""
        before = self.parent.hypothesis.changes(controls) if self.parent else {}
        return self.hypothesis.changes(controls).keys() - before.keys()

    @property
    def is_capped(self) -> bool:
        return self.ceiling is not None or (self.parent is not None and self.parent.is_capped)

    def capped(self, share: float) -> Reals:
        """The evidence within this share of its ceiling, and of its parents'. −inf if unscored."""
        return np.where(np.isnan(self.evidence), -np.inf, self.evidence - self._excess(share))

    def _excess(self, share: float) -> Reals | float:
        excess = self.parent._excess(share) if self.parent else 0.0
        if self.ceiling is None:
            return excess
        with np.errstate(invalid="ignore"):
            over = self.evidence - excess - self._reference - share * self.ceiling
        return excess + np.nan_to_num(over, nan=0, posinf=0).clip(min=0)

    def answer(self, rows: Indices) -> Answer:
        """For rows that it has been scored in."""
        if len(self.parts) > 1:
            self.parts = [
                (np.sort(np.concatenate([own for own, _ in self.parts])), joined(self.parts))
            ]
        own, answer = self.parts[0]
        return answer.take(np.searchsorted(own, rows))


class Scorer:
    """The scores of one batch. Proposers read the leaders from it.

    Attributes:
        topologies: The trained ones, and then those that have been scored.
        leader: For each snapshot, the place in `entries` of its likeliest hypothesis.
        probability: (snapshots, entries).
    """

    def __init__(self, engines: Engines, batch: Batch, observed: Observed) -> None:
        self.params, self.engines = engines.params, engines
        self.batch, self.observed, self.rows = batch, observed, np.arange(len(batch.values))
        domains = self.params.priors.domains
        self.topologies, self.trained = [own.topology for own in domains], len(domains)
        usual = np.array([own.probability for own in domains])
        self._log_usual = np.log(usual / usual.sum())
        self._controls = (
            rates.CONTROLS_AT_WORK if self.params.grid.controllers else rates.CONTROLS_BY_HAND
        )
        self._at_work = bool(self.params.grid.controllers and self.params.held.any())
        self.entries: list[Entry] = []
        self._throughout, self._partial = set[object](), set[object]()
        self._by_hypothesis: dict[Hypothesis, Entry] = {}
        self.leader, self.probability = 0 * self.rows, np.ones((len(self.rows), 1))
        self._asked: dict[object, Flags] = defaultdict(lambda: np.zeros(len(self.rows), dtype=bool))

    def of_leader(self, name: str) -> np.ndarray:
        """One of `Entry`'s arrays."""
        if len(self.entries) == 1:
            return getattr(self.entries[0], name)
        values = getattr(self.entries[0], name).copy()
        for k in np.unique(self.leader[self.leader > 0]).tolist():
            np.copyto(values, getattr(self.entries[k], name), where=self.leader == k)
        return values

    def lasting(self, flags: Flags) -> Flags:
        """Those that a neighbour shares. In a long recording a lone one is chance, or no fault."""
        if not self.observed.in_order or len(flags) < FEWEST_JUDGED:
            return flags
        both = flags[1:] & flags[:-1]
        return np.append(both, False) | np.append(False, both)

    def answers(self, rows: Indices) -> Iterator[tuple[Entry, Indices, Answer]]:
        """The leaders' own, for those of some rising rows that have one."""
        for k in np.unique(self.leader[rows]).tolist():
            entry, own = self.entries[k], rows[self.leader[rows] == k]
            if len(own := own[np.isfinite(entry.evidence[own])]):
                yield entry, own, entry.answer(own)

    def leaders(self, key: str, rows: Indices) -> Iterator[tuple[Hypothesis, Topology, Indices]]:
        """Groups of the rows by leader and topology, less what was asked before under `key`.

        The hypothesis carries the prior of that topology, even if it is a trained one.
        """
        kind = (self.leader * len(self.topologies) + self.of_leader("state"))[rows]
        groups = [
            (*divmod(k, len(self.topologies)), rows[kind == k]) for k in np.unique(kind).tolist()
        ]
        for leader, state, own in groups:
            hypothesis, topology = self.entries[leader].hypothesis, self.topologies[state]
            if state < self.trained:
                chance = float(np.exp(self._log_usual[state]))
                hypothesis = replace(hypothesis, switchings=(Rate(chance),) * (state > 0))
            asked = self._asked[key, hypothesis, topology]
            if len(own := own[~asked[own]]):
                asked[own] = True
                yield hypothesis, topology, own

    def offer(self, candidate: Candidate) -> None:
        """Score it in a few of its snapshots, and in all of them if it is in contention there."""
        entry = self.entry(candidate)
        rows = candidate.rows[np.isnan(entry.evidence[candidate.rows])]
        self.score(entry, few := np.unique(some_rows(rows, _FIRST_ROWS)))
        if len(few) < len(rows) and self._contending(entry)[few].any():
            self.score(entry, rows)

    def entry(self, candidate: Candidate) -> Entry:
        own = candidate.hypothesis
        if own.topology in self.topologies[: self.trained] and not (
            own.load_priors or own.lines or own.sag
        ):
            own = replace(own, topology=None)
        if own not in self._by_hypothesis:
            parent = self._by_hypothesis.get(candidate.parent) if candidate.parent else None
            if (
                candidate.indicated is None
                and parent
                and parent.hypothesis.topology == own.topology
            ):
                candidate = candidate._replace(indicated=parent.indicated)
            reference = self.of_leader("evidence") if self.entries else 0.0 * self.rows
            entry = Entry(candidate._replace(hypothesis=own), parent, reference.copy())
            self.entries.append(self._by_hypothesis.setdefault(own, entry))
        elif candidate.indicated is not None:
            self._by_hypothesis[own].extend(candidate, self.of_leader("evidence"))
        return self._by_hypothesis[own]

    def score(self, entry: Entry, rows: Indices, smooth: bool = False) -> None:
        """In those of some rising rows where that has not been done."""
        rows = rows[np.isnan(entry.evidence[rows])]
        entry.evidence[rows], hypothesis = -np.inf, entry.hypothesis
        if entry.indicated is not None:
            rows = rows[entry.indicated[rows] > -np.inf]
        if not len(rows):
            return
        if entry.parent and entry.parent.is_capped:
            self.score(entry.parent, rows)
        try:
            solved = self.solve(hypothesis, rows, smooth=smooth)
        except GridError:
            if hypothesis == Hypothesis(free=hypothesis.free):
                raise
            entry.evidence[np.isnan(entry.evidence)] = -np.inf
            return
        self.record(entry, rows, solved)

    def record(self, entry: Entry, rows: Indices, solved: Solved) -> None:
        answer, own = solved.answer, entry.hypothesis
        if own.topology is None:
            state, prior = answer.state, self._log_usual[answer.state]
        else:
            self.topologies += [own.topology] * (own.topology not in self.topologies)
            state = np.full(len(rows), k := self.topologies.index(own.topology))
            costs = sum(rate.cost for rate in own.switchings)
            prior = np.full(len(rows), self._log_usual[k] if k < self.trained else -costs)
        entry.evidence[rows] = np.where(answer.solved, solved.evidence, -np.inf)
        entry.state[rows], entry.faulty[rows] = state, ~answer.fits
        entry.faulty[rows[answer.rejected[0]]], entry.load_prior[rows] = True, answer.load_prior
        # These count only where they fit outright. With controls held, a rejected voltmeter
        # can stand in for a moved tap. With loads of any size, too little is left to judge one by.
        if own.misfiled or (self._at_work and not own.free):
            entry.evidence[rows[entry.faulty[rows]]] = -np.inf
        for k in np.unique(state).tolist() if self.observed.any else ():
            alike = rows[state == k]
            entry.explained[alike] = self.observed.explained(alike, self.topologies[k])
        changes = own.changes(self._controls)
        prior = prior - sum(changes[key].cost for key in changes.keys() - self._throughout)
        indicated = 0 if entry.indicated is None else entry.indicated[rows]
        entry.prior[rows] = prior + entry.explained[rows] + indicated
        entry.parts.append((rows, answer))

    def readings(self, hypothesis: Hypothesis, rows: Indices) -> tuple[Batch, Reals]:
        """As they should have been, and what to add to their evidence for the change."""
        params, observed = self.params, self.observed
        batch = self.batch if len(rows) == len(self.rows) else self.batch.take(rows)
        values, added, extra = batch.values, batch.added_std, np.zeros(len(rows))
        if hypothesis.misfiled and observed.wild is not None:
            values = np.fmax(values, observed.wild[rows])
            extra += rates.OUT_OF_RANGE.cost * (~np.isnan(observed.wild[rows])).sum(1)
        for fault in hypothesis.faults:
            extra += fault.log_jacobian(values, log_range(params.stats))
            values = fault.undone(values, np.abs(params.recorded_as[1]))
        if hypothesis.topology is not None:
            values = observed.without_supply(values, rows, hypothesis.topology)
        if hypothesis.bursts and added is not None:
            # A load's own meter takes the place of its prior, so its spread predicts nothing.
            own = params.own_meters.sensors
            extra += np.log(_BURST) * ((added[:, own] > 0) & ~np.isnan(values[:, own])).sum(1)
            added = _BURST * added
        if hypothesis.noisy:
            more = _NOISY * params.stats.noise * np.isin(range(values.shape[1]), hypothesis.noisy)
            added = np.hypot(0 * np.nan_to_num(values) if added is None else added, more)
        return batch._replace(values=values, added_std=added), extra

    def solve(self, hypothesis: Hypothesis, rows: Indices, smooth: bool = False) -> Solved:
        batch, extra = self.readings(hypothesis, rows)
        variant = variant_of(hypothesis)
        answer = self.engines.solve(batch if smooth else batch._replace(minute=None), variant)
        return Solved(variant, batch, answer, self.likelihood(hypothesis, answer) + extra)

    def likelihood(self, hypothesis: Hypothesis, answer: Answer) -> Reals:
        """An engine's score, less the prior of the trained topology that it chose."""
        return answer.score - (0 if hypothesis.topology else self._log_usual[answer.state])

    def odds(self) -> Reals:
        """(snapshots, entries): log evidence plus log prior, for each snapshot by itself."""
        return np.transpose([own.capped(1) + own.prior for own in self.entries])

    def _sustained(self) -> Reals:
        return np.transpose([sustained(own.capped(PRIOR_SHARE), own.prior) for own in self.entries])

    def _contending(self, entry: Entry) -> Flags:
        k, odds, lasting = self.entries.index(entry), self.odds(), self._sustained()
        close = odds[:, k] > odds.max(1) - RIVAL
        return np.isfinite(odds[:, k]) & (close | (lasting[:, k] >= lasting.max(1)))

    def follow(self) -> None:
        """Score each hypothesis before and after the snapshots in which it is in contention."""
        for entry in self.entries[:] if self.observed.in_order else ():
            reach = _FIRST_REACH
            while (unscored := np.isnan(entry.evidence)).any() and entry.parts:
                edge = self._contending(entry) & _near(unscored, _FIRST_REACH // 2)
                if not edge.any():
                    break
                self.score(entry, np.flatnonzero(_near(edge, reach)))
                reach *= _FURTHER

    def weigh(self) -> None:
        """Find each hypothesis's probability, and the leaders."""
        odds = self.odds()
        scored = np.isfinite(odds)
        self.leader = np.where(scored.any(1), odds.argmax(1), self.leader)
        self.probability = 1.0 * (self.leader[:, None] == np.arange(len(self.entries)))
        rows = np.flatnonzero(_near(scored.sum(1) > 1, 1) & scored.any(1))
        if not len(rows):
            return
        if self.observed.in_order and len(self.rows) > 1:
            kept = np.flatnonzero(scored[rows].any(0))
            entries = [self.entries[k] for k in kept]
            evidence = np.transpose([own.capped(PRIOR_SHARE)[rows] for own in entries])
            prior = np.transpose([own.prior[rows] for own in entries])
            prior -= np.max([own.explained[rows] for own in entries], axis=0)[:, None]
            partial = [
                self._partial & own.hypothesis.changes(self._controls).keys() for own in entries
            ]
            prior -= np.log(rates.FOR_GOOD) * np.array([len(own) for own in partial])
            self.probability[rows] = 0
            self.probability[np.ix_(rows, kept)] = probabilities(
                evidence, prior, self._changes(entries)
            )
        else:
            chance = np.exp(odds[rows] - odds[rows].max(1, keepdims=True))
            self.probability[rows] = chance / chance.sum(1, keepdims=True)
        self.leader = self.probability.argmax(1)
        if self.observed.in_order and len(self.rows) >= FEWEST_JUDGED and self._settle():
            self.follow()
            self.weigh()

    def _settle(self) -> bool:
        """Judge the changes that are there for good by how often they lead. True if any is new.

        One that holds in most snapshots is no surprise in the rest. Any other must have begun or
        ended within the batch, which is rare. Either is past the doubt that its ceiling stands for.
        """
        share: dict[object, float] = defaultdict(float)
        changes = [own.hypothesis.changes(self._controls) for own in self.entries]
        for own, chance in zip(changes, self.probability.mean(0), strict=True):
            for key in (key for key, rate in own.items() if rate.lasts == rates.FOR_GOOD):
                share[key] += chance
        judged = self._throughout | self._partial
        new = {key for key, own in share.items() if own * len(self.rows) > 0.5} - judged
        capped = [own for own in self.entries if own.ceiling is not None]
        if proven := [own for own in capped if new & own.added_changes(self._controls)]:
            for entry in proven:
                entry.ceiling = None
            return True
        self._throughout |= (throughout := {key for key in new if share[key] > 0.5})
        self._partial |= new - throughout
        for entry, own in zip(self.entries, changes, strict=True):
            entry.prior += sum(own[key].cost for key in throughout & own.keys())
        for key in new - throughout:
            self._refute(np.array([key in own for own in changes]))
        return bool(new)

    def _refute(self, has: Flags) -> None:
        """Rule out the entries that have a change for good, if it would have to come and go."""
        evidence = np.array([own.capped(1) for own in self.entries])
        with np.errstate(invalid="ignore"):
            gain = evidence[has].max(0) - evidence[~has].max(0, initial=-np.inf)
        gain, leads = np.where(np.isfinite(gain), gain, 0), np.flatnonzero(has[self.leader])
        if len(leads) and max(gain[leads[0] :].sum(), gain[: leads[-1] + 1].sum()) < 0:
            others = np.isfinite(evidence[~has]).any(0)
            for entry in compress(self.entries, has):
                entry.evidence[others] = -np.inf

    def _changes(self, entries: list[Entry]) -> Reals:
        """A change that lasts longer begins and ends more seldom. Many switchings are brief."""
        changes = [own.hypothesis.changes(self._controls) for own in entries]
        every = {key: rate for own in changes for key, rate in own.items()}
        has = np.array([[key in own for key in every] for own in changes], dtype=bool)
        cost = (has[:, None] != has) @ np.log([rate.lasts for rate in every.values()])
        topologies = [own.hypothesis.topology for own in entries]
        switched = np.array([[a != b for a in topologies] for b in topologies])
        return cost + switched * np.log(rates.TRANSFER.lasts) / 2


def variant_of(own: Hypothesis) -> Variant:
    return Variant(own.topology, own.load_priors, own.free, own.lines, own.sag)


def _near(flags: Flags, reach: int) -> Flags:
    return ndimage.maximum_filter1d(flags, 2 * min(reach, len(flags)) + 1, mode="constant")
