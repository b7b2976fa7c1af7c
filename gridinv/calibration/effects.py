"""What an error would do to the predicted readings, throughout a history.

To first order, any error of a grid or a meter adds a few terms to the predictions, each a pattern
over the sensors times a series over time. A cable's resistance adds its current times the
voltmeters behind it; a reversed meter adds its own reading. So the inner product of two effects
over all sensors and snapshots is a sum of products of two small ones, and no effect is ever
written out in full.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals

# An effect keeps at most so many terms, and those that have this χ² at the error's usual size.
_MOST_TERMS, _FAINTEST = 32, 0.02
_BLOCK_TERMS = 1024


class Effect(NamedTuple):
    """columnsᵀ @ series.

    Attributes:
        columns: (terms, checks).
        series: (terms, snapshots): the recorded ones, and then those that `Segment` simulates.
    """

    columns: Reals
    series: Reals

    @classmethod
    def real_part(cls, columns: Phasors, series: Phasors) -> "Effect":
        return cls(
            np.concatenate([columns.real, -columns.imag]),
            np.concatenate([series.real, series.imag]),
        )

    @classmethod
    def total(cls, effects: Sequence["Effect"]) -> "Effect":
        return effects[0] if len(effects) == 1 else cls(*map(np.concatenate, zip(*effects)))  # noqa: B905

    def times(self, factor: Reals | float) -> "Effect":
        """By a number, or by one for each snapshot."""
        return Effect(self.columns, self.series * factor)

    def size(self, count: int) -> float:
        """The mean square over the first `count` snapshots."""
        series = self.series[:, :count]
        return float(np.vdot(self.columns @ self.columns.T, series @ series.T)) / count


class Equations(NamedTuple):
    """The log likelihood of some effects' sizes φ is scoreᵀφ − ½ φᵀ information φ.

    Attributes:
        means: Each effect's.
        terms, owners: All the terms of the effects about their means, and whose each is.
    """

    information: Reals
    score: Reals
    means: Reals
    terms: Effect
    owners: sparse.csr_array


class Misfit:
    """The likelihood of one segment, for effects whose columns are whitened.

    Its logarithm is −½ of the mean square of the residuals about their mean, less ½ of a
    quadratic form in that mean.

    Args:
        residuals: (snapshots, checks), about their mean. Those past `count` are simulated.
        mean: Of the recorded ones.
        mean_root: Whitens the mean further, since the mean of a latent load is not known.
        one_snapshot: Takes whitened columns to those that the precision of one snapshot gives.
        scales: Of making each latent cause twice as large. Its variance is learned from the same
            residuals, so an error that only does as much must not seem to be measured.
    """

    def __init__(
        self,
        residuals: Reals,
        count: int,
        mean: Reals,
        mean_root: Reals,
        one_snapshot: Reals,
        scales: Sequence[Effect],
    ) -> None:
        self._scales = [
            own._replace(series=own.series - own.series[:, :count].mean()) for own in scales
        ]
        self.count, self.mean, self.mean_root = count, mean, mean_root
        simulated = len(residuals) - count
        self.weights = np.repeat([1 / count, -1 / simulated], [count, simulated])
        self.residuals, self._one_snapshot = residuals, one_snapshot
        self._sketch = np.random.default_rng(0).standard_normal((count, _MOST_TERMS))
        self._sketch -= self._sketch.mean(0)

    def centred(self, series: Reals) -> Reals:
        centred = np.empty_like(series)
        for own in (slice(self.count), slice(self.count, None)):
            part = series[..., own]
            np.subtract(part, part.sum(-1, keepdims=True) / part.shape[-1], out=centred[..., own])
        return centred

    def match(self, effect: Effect) -> float:
        """How well it goes with the residuals, in σ, leaving the mean and other errors aside."""
        own = self._reduced(Effect(effect.columns, self.centred(effect.series)))
        return float(self._scores(own).sum() / np.sqrt(abs(own.size(self.count)) + 1e-12))

    def normal_equations(self, effects: Sequence[Effect], sizes: Reals, apart: Flags) -> Equations:
        """For effects with these usual sizes.

        The estimated loads depend on the readings, so an effect that is made of them holds only
        while the readings stay as they are. A change to the readings themselves is exact. It is
        weighed without the scales, and if it is `apart`, with only the mean of the other effects.
        """
        size, effects = len(effects), [*effects, *self._scales]
        sizes = np.append(sizes, np.ones(len(self._scales)))
        exact = np.array([not own.series[:, self.count :].any() for own in effects])
        means = np.array(
            [own.series[:, : self.count].sum(1) @ own.columns for own in effects[:size]]
        )
        means /= self.count
        terms, owner = self._compressed(effects, sizes)
        gather = sparse.eye_array(len(effects), format="csr")[owner]
        series = terms.series[:, : self.count] / np.sqrt(self.count)
        gram = np.zeros((len(effects),) * 2)
        for start in range(0, len(owner), _BLOCK_TERMS):
            rows, before = slice(start, start + _BLOCK_TERMS), slice(start + _BLOCK_TERMS)
            products = terms.columns[rows] @ terms.columns[before].T
            products *= series[rows] @ series[before].T
            products[:, start:] /= 2
            own = slice(owner[rows][0], owner[rows][-1] + 1)
            gram[own] += gather[rows, own].T @ products @ gather[before]
        gram += gram.T
        score, alone = self._scores(terms) @ gather, np.flatnonzero(apart)
        others = np.setdiff1d(np.arange(len(gram)), alone)
        gram[np.ix_(alone, others)], gram[np.ix_(others, alone)] = 0, 0

        lower = np.linalg.cholesky(gram[size:, size:] + np.eye(len(self._scales)))
        shared = np.column_stack([gram[size:, :size], score[size:]])
        shared = linalg.solve_triangular(lower, shared, lower=True)
        white = np.vstack([means, self.mean]) @ self.mean_root
        information = white[:-1] @ white[:-1].T
        information += gram[:size, :size]
        information -= shared[:, :-1].T @ shared[:, :-1]
        exact = exact[:size]
        information[np.ix_(exact, exact)] += shared[:, :-1][:, exact].T @ shared[:, :-1][:, exact]
        score = score[:size] - ~exact * (shared[:, -1] @ shared[:, :-1]) + white[:-1] @ white[-1]
        return Equations(information, score, means, terms, gather[:, :size])

    def tempered(self, effect: Effect, information: float, evidence: float) -> float:
        """The evidence for a fault that the variances have been fitted to.

        Without the fault they would be larger. With n samples of d directions, that turns a loss g
        in log likelihood into (nd / 2) log(1 + 2g / nd). The mean has no part in that.
        """
        columns, series = self._reduced(effect)
        size = Effect(columns, series).size(self.count)
        if size <= 0 or evidence <= 0:
            return evidence
        moments = columns @ columns.T @ series[:, : self.count] @ series[:, : self.count].T
        directions = moments.trace() ** 2 / np.vdot(moments, moments.T)
        samples = directions * size / Effect(columns @ self._one_snapshot, series).size(self.count)
        moving = evidence * min(size / information, 1)
        return float(evidence - moving + samples / 2 * np.log1p(2 * moving / samples))

    def _scores(self, effect: Effect) -> Reals:
        return (effect.columns @ self.residuals.T * effect.series) @ self.weights

    def _reduced(self, effect: Effect) -> Effect:
        """Projected on its main columns, if it has many terms."""
        if len(effect.columns) <= _MOST_TERMS:
            return effect
        sketch = effect.columns.T @ (effect.series[:, : self.count] @ self._sketch)
        basis = np.linalg.qr(sketch)[0].T
        return Effect(basis, basis @ effect.columns.T @ effect.series)

    def _compressed(self, effects: Sequence[Effect], sizes: Reals) -> tuple[Effect, Indices]:
        """The singular terms that matter of each effect about its mean, and whose each is."""
        reduced = [self._reduced(own) for own in effects]
        widths, parts, owners = np.array([len(own.columns) for own in reduced]), [], []
        for width in np.unique(widths).tolist():
            alike = np.flatnonzero(widths == width)
            for own in np.array_split(alike, -(-len(alike) * width // _BLOCK_TERMS)):
                columns, series = (
                    np.array(part) for part in zip(*(reduced[k] for k in own), strict=True)
                )
                basis, upper = np.linalg.qr(columns.swapaxes(1, 2))
                series = upper @ self.centred(series)
                recorded = series[..., : self.count]
                squares, axes = np.linalg.eigh(recorded @ recorded.swapaxes(1, 2) / self.count)
                axes = axes.swapaxes(1, 2)
                kept = squares * sizes[own, None] ** 2 > _FAINTEST
                parts.append(Effect((axes @ basis.swapaxes(1, 2))[kept], (axes @ series)[kept]))
                owners.append(own.repeat(kept.sum(1)))
        (columns, series), owner = Effect.total(parts), np.concatenate(owners)
        order = np.argsort(owner, kind="stable")
        return Effect(columns[order], series[order]), owner[order]
