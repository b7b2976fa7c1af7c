"""A search over hypotheses: propose from the leaders, score, weigh, and go on while they change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from gridinv.engines.answer import Answer, Batch
from gridinv.engines.variants import Engines, Variant
from gridinv.inference import verdicts
from gridinv.inference.averaging import Average
from gridinv.inference.hypotheses import Candidate, Hypothesis
from gridinv.inference.indicators import Observed, SensorMap
from gridinv.inference.naming import alike_open_points, alike_outages, with_domains
from gridinv.inference.posterior import Posterior
from gridinv.inference.profiles import refine
from gridinv.inference.proposers.loads import LoadProposer
from gridinv.inference.proposers.meters import MeterProposer
from gridinv.inference.proposers.outages import Nested, OutageProposer
from gridinv.inference.proposers.switching import Neighbours, SwitchingProposer
from gridinv.inference.scorer import Scorer, Solved
from gridinv.inference.screening import FEWEST_JUDGED, Screened, some_rows
from gridinv.physics.arrays import Flags, Reals
from gridinv.priors.domains import Domain
from gridinv.priors.forecasts import Forecast

# How many changes deep the search goes.
_DEPTH = 4
_RARE_PRIOR = 0.01


class Inferred(NamedTuple):
    """A posterior whose leader's `state` counts along the model's domains and then these."""

    posterior: Posterior
    domains: Sequence[Domain] = ()


class Search:
    """What is kept from one batch to the next.

    Attributes:
        calls: Whether an answer in each domain and load prior calls for a search, though it fits.
    """

    def __init__(self, engines: Engines) -> None:
        self._engines, params = engines, engines.params
        self.sensors = SensorMap(params)
        self._switching, self._outages = SwitchingProposer(params), OutageProposer(self.sensors)
        self._meters, self._loads = MeterProposer(params), LoadProposer(params)
        weights = np.array([prior.weight for prior in params.priors.loads])
        self._rare = weights < _RARE_PRIOR * weights.sum()
        self.calls = self._switching.open_ended[:, None] | (
            self._rare & self._switching.open_ended.any()
        )
        self._holds = bool(params.held.any())

    def __call__(
        self, batch: Batch, values: Reals, screened: Screened, forecasts: Sequence[Forecast]
    ) -> Inferred:
        """What it finds of the meters and the supply goes into `screened`.

        Args:
            batch, values: What the screen kept, and the readings before it.
        """
        observed, first = Observed(self.sensors, values, screened), None
        reported = list(self._switching.reported(batch.values))
        if len(values) < FEWEST_JUDGED and not (
            reported or forecasts or observed.any or self._holds
        ):
            first = self._engines.solve(batch)
            if observed.wild is None and not self._is_odd(first):
                return Inferred(Posterior.of(self._engines.params, batch, first))
        scorer = Scorer(self._engines, batch, observed)
        self._begin(scorer, reported, first)
        nested, seen = list[Nested](), list[Neighbours]()
        proposers: list[Callable[[Scorer], Iterator[Candidate]]] = [
            self._switching.stale,
            self._switching.controls,
            partial(self._outages, nested=nested),
            lambda scorer: self._switching.moves(scorer, self._strained(scorer), seen),
            lambda scorer: chain(self._loads(scorer), self._meters(scorer)),
        ]
        for _ in range(_DEPTH):
            before = scorer.leader
            for propose in proposers:
                if candidates := list(propose(scorer)):
                    for candidate in candidates:
                        scorer.offer(candidate)
                    scorer.follow()
                    scorer.weigh()
            if (scorer.leader == before).all():
                break
        average = Average(scorer)
        trust = {own.name: refine(scorer, average, own) for own in forecasts}
        alike = alike_open_points(scorer, average, seen) | alike_outages(scorer, average, nested)
        verdicts.record(scorer, average, trust, screened)
        return Inferred(*with_domains(scorer, average.posterior(seen), alike))

    def _is_odd(self, answer: Answer) -> bool:
        faulty = len(answer.rejected[0]) or not answer.fits.all()
        return bool(faulty or self.calls[answer.state, answer.load_prior].any())

    def _begin(self, scorer: Scorer, reported: list, first: Answer | None) -> None:
        """Each snapshot in the topology that is reported, or else in the trained ones."""
        start, rest = Hypothesis(free=self._starts_free(scorer.batch)), scorer.rows
        if reported:
            rest = np.setdiff1d(rest, np.concatenate([rows for rows, _ in reported]))
        entry = scorer.entry(Candidate(start, rest))
        if first is None:
            scorer.score(entry, rest, smooth=True)
        else:
            scorer.record(
                entry, rest, Solved(Variant(), scorer.batch, first, scorer.likelihood(start, first))
            )
        for rows, topology in reported:
            own = scorer.entry(Candidate(replace(start, topology=topology), rows))
            scorer.score(own, rows)
            scorer.score(entry, rows[~np.isfinite(own.evidence[rows])])
        if reported:
            scorer.weigh()

    def _starts_free(self, batch: Batch) -> bool:
        """Whether the controls that the method holds fit far better free, in a few snapshots."""
        if not self._holds or len(batch.values) < 2 * FEWEST_JUDGED:
            return False
        few = batch.take(some_rows(np.arange(len(batch.values)), FEWEST_JUDGED))
        return bool(self._engines.solve(few).robust.mean() > 0.5)

    def _strained(self, scorer: Scorer) -> Flags:
        """The leader does not fit, rejects a reading, or needs loads that are seldom seen."""
        own = np.array([not entry.hypothesis.load_priors for entry in scorer.entries])[
            scorer.leader
        ]
        return scorer.of_leader("faulty") | (own & self._rare[scorer.of_leader("load_prior") * own])
