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
from scipy import sparse

from gridinv.physics.arrays import Indices, Phasors, Reals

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


class Misfit:
    """The likelihood of one segment, for effects whose columns are whitened.

    Its logarithm is −½ of the mean square of the residuals about their mean, less ½ of a
    quadratic form in that mean.

    Args:
        residuals: (snapshots, checks), about their mean. Those past `count` are simulated.
        mean: Of the recorded ones.
        mean_root: Whitens the mean further, since the mean of a latent load is not known.
    """

    def __init__(self, residuals: Reals, count: int, mean: Reals, mean_root: Reals) -> None:
        self.count, self.mean, self.mean_root = count, mean, mean_root
        simulated = len(residuals) - count
        self.weights = np.repeat([1 / count, -1 / simulated], [count, simulated])
        self.residuals = residuals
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

    def normal_equations(self, effects: Sequence[Effect], sizes: Reals) -> tuple[Reals, ...]:
        """The information matrix, the score, and each effect's mean. `sizes` are the usual ones."""
        means = np.array([own.series[:, : self.count].sum(1) @ own.columns for own in effects])
        means /= self.count
        terms, owner = self._compressed(effects, sizes)
        gather = sparse.eye_array(len(effects), format="csr")[owner]
        series, white = terms.series[:, : self.count] / np.sqrt(self.count), means @ self.mean_root
        products = terms.columns @ terms.columns.T
        products *= series @ series.T
        information = white @ white.T
        for start in range(0, len(owner), _BLOCK_TERMS):
            rows = slice(start, start + _BLOCK_TERMS)
            own = slice(owner[rows][0], owner[rows][-1] + 1)
            information[own] += gather[rows, own].T @ products[rows] @ gather
        score = self._scores(terms) @ gather + white @ (self.mean @ self.mean_root)
        return information, score, means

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
