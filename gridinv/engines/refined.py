"""The learned methods with more readings than their dense matrices can take.

CIIRL reads a subset of the sensors, and finds the switching state, the load load prior and the
positions. Sparse weighted least squares then fits all the readings, with those as its prior.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gridinv.engines.answer import Answer, Batch, joined, rejection_cost
from gridinv.engines.classical import ClassicalEngine
from gridinv.engines.learned import LearnedEngine
from gridinv.physics.arrays import Indices
from gridinv.priors.loads import load_sizes
from gridinv.trained.parameters import ModelParameters

# The factorisations kept: as many as make up this many nodes, inputs and sensors, or one.
_ROOM = 150_000
# With this share of the load metered, the load priors' spreads make no difference.
_NEARLY_ALL = 0.95
# In a score, a snapshot that does not fit is as bad as this many rejections.
_MISFIT = 40


class RefinedEngine:
    """Implements `Engine`. `first` knows only the leading sensors."""

    def __init__(self, params: ModelParameters, first: LearnedEngine) -> None:
        self._params, self.first = params, first
        self._ranges = [np.arange(own.lowest, own.highest + 1) for own in params.settings]
        sizes = np.zeros(params.grid.layout.size)
        sizes[: params.grid.layout.q.stop] = np.tile(load_sizes(params.grid), 2)
        metered = abs(params.own_meters.directions).sum(axis=0) > 0
        self._means = np.array([load_prior.mean for load_prior in params.priors.loads])
        self._serves = np.arange(
            len(self._means)
        )  # the load prior whose factorisation each one takes
        if sizes @ metered >= _NEARLY_ALL * sizes.sum():
            self._serves[:] = np.argmax([load_prior.weight for load_prior in params.priors.loads])
        self._rejection = np.median(rejection_cost(params.stats))
        kept = max(_ROOM // (params.grid.size + len(params.sensors)), 1)
        self._second = lru_cache(maxsize=kept)(self._build)

    def __reduce__(self) -> tuple[type, tuple]:
        return RefinedEngine, (self._params, self.first)

    def _build(self, state: int, load_prior: int) -> ClassicalEngine:
        params, prior = self._params, self._params.priors.loads[load_prior]
        domains = (params.priors.domains[state],)
        return ClassicalEngine(params.with_priors(domains=domains, loads=(prior,)))

    def solve(self, batch: Batch) -> Answer:
        params, layout = self._params, self._params.grid.layout
        first = self.first.solve(
            batch._replace(values=batch.values[:, list(params.learned.subset)])
        )
        moves = self._likeliest(first) * first.solved[:, None]
        served = self._serves[first.load_prior]
        shift = self._means[first.load_prior] - self._means[served]
        shift += 0 if batch.shift is None else batch.shift
        shift[:, layout.controls.start + params.moving] = moves
        pairs, which = np.unique([first.state, served], axis=1, return_inverse=True)
        parts = []
        for k, (state, load_prior) in enumerate(pairs.T.tolist()):
            rows = np.flatnonzero(which.ravel() == k)
            own = self._second(state, load_prior).solve(
                Batch(batch.values[rows], shift=shift[rows])
            )
            own.spread = np.sqrt(own.spread**2 + params.priors.domains[state].extra_variance)
            parts.append((rows, own))
        answer = joined(parts)
        agreed = (self._likeliest(answer) == moves) & first.solved[:, None]
        agreed = agreed.repeat([len(own) for own in self._ranges], axis=1)
        return replace(
            answer,
            evidence=first.evidence,
            score=first.score - self._rejection * (_faults(answer) - _faults(first)).clip(min=0),
            state=first.state,
            load_prior=first.load_prior,
            settings=np.where(agreed, first.settings, answer.settings),
        )

    def _likeliest(self, answer: Answer) -> Indices:
        """Each moving control's steps from its normal position."""
        ends = np.cumsum([len(own) for own in self._ranges], dtype=int)
        each: Sequence[Indices] = [
            own[answer.settings[:, end - len(own) : end].argmax(1)]
            for own, end in zip(self._ranges, ends, strict=True)
        ]
        return np.reshape(each, (len(ends), len(answer.state))).T


def _faults(answer: Answer) -> Indices:
    return np.bincount(answer.rejected[0], minlength=len(answer.fits)) + _MISFIT * ~answer.fits
