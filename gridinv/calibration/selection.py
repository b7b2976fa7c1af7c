"""Which faults there are: Bayesian variable selection in a linear model.

The log likelihood of the errors φ is gᵀφ − ½ φᵀHφ. Each error is within its tolerance, which is a
Gaussian prior, and on top of that come faults. A fault is a direction in φ with a prior
probability, and either a Gaussian size (a ratio, a stretch of cable) or the size 1 (a reversed
meter, a wrong phase). The tolerances are integrated out once, and then the evidence of any set of
faults is exact and cheap.

Different sets can explain the same readings, such as one moved tap or a gain error in each
voltmeter behind it, with only poor sets between them. So the search is repeated with each fault of
the best set forbidden, and the sets that it finds are that fault's alternatives.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from gridinv.physics.arrays import Flags, Indices, Reals

_ROUNDING = 1e-3
_MOST_RESTARTS, _MOST_ALTERNATIVES = 150, 12


class Regression:
    """The likelihood with the tolerances integrated out.

    Args:
        tolerances: (errors, causes). The errors are this times standard normal causes.

    Attributes:
        gradient: g − H E[φ]. The posterior mean of any Gaussian unknown is its prior variance times
            its direction times this.
    """

    def __init__(self, information: Reals, score: Reals, tolerances: sparse.csc_array) -> None:
        self.information, self._score, self._tolerances = information, score, tolerances
        self._seen = tolerances.T @ information
        precision = self._seen @ tolerances
        precision[np.diag_indices_from(precision)] += 1
        self.upper = linalg.cholesky(precision, overwrite_a=True, check_finite=False)
        self.gradient = self.after(np.zeros(len(score)))

    def after(self, faults: Reals) -> Reals:
        """The gradient when faults add this to the errors."""
        score = self._score - self.information @ faults
        causes = linalg.cho_solve((self.upper, False), score @ self._tolerances, check_finite=False)
        return score - causes @ self._seen

    def curvature(self, directions: sparse.csc_array) -> Reals:
        """The information on faults of these directions that the tolerances leave."""
        half = linalg.solve_triangular(
            self.upper, self._seen @ directions, trans="T", check_finite=False
        )
        return directions.T @ self.information @ directions - half.T @ half


@dataclass(frozen=True)
class Faults:
    """Those that may be selected.

    Attributes:
        curvature, gradient: Of the log evidence in their sizes.
        spread: The prior standard deviation of each one's size, or 0 if its size is 1.
        odds: The prior log odds of each.
        clash: (faults, faults). Those that cannot be selected together.
    """

    curvature: Reals
    gradient: Reals
    spread: Reals
    odds: Reals
    clash: Flags


class Selection:
    """One set of faults.

    Attributes:
        sizes: The posterior mean of each fault's size, which is 0 if it is not selected.
        score: The log posterior of the set.
    """

    def __init__(self, faults: Faults, chosen: Iterable[int]) -> None:
        self.faults, self.chosen = faults, frozenset(chosen)
        every = np.array(sorted(self.chosen), dtype=int)
        whole, self._sized = every[faults.spread[every] == 0], every[faults.spread[every] > 0]
        gradient = faults.gradient - faults.curvature[whole].sum(0)
        spread, rows = faults.spread[self._sized], faults.curvature[self._sized]
        rows = rows * spread[:, None]
        lower = np.linalg.cholesky(rows[:, self._sized] * spread + np.eye(len(spread)))
        self._root = np.linalg.inv(lower)
        self._half, fitted = self._root @ rows, self._root @ (spread * gradient[self._sized])
        self._gradient = gradient - fitted @ self._half
        self.sizes = np.zeros(len(gradient))
        self.sizes[whole], self.sizes[self._sized] = 1, spread * (fitted @ self._root)
        self.score = float(
            (faults.gradient[whole] + gradient[whole]).sum() / 2
            + fitted @ fitted / 2
            - np.log(lower.diagonal()).sum()
            + faults.odds[every].sum()
        )

    @cached_property
    def gains(self) -> Reals:
        """In the score, from selecting each fault, or from dropping it if it is selected."""
        faults, on = self.faults, np.isin(np.arange(len(self.sizes)), list(self.chosen))
        left = (faults.curvature.diagonal() - (self._half**2).sum(0)).clip(min=0)
        way, factor = np.where(on, -1, 1), 1 + faults.spread**2 * left
        sized = ((faults.spread * self._gradient) ** 2 / factor - np.log(factor)) / 2
        variance = (self._root**2).sum(0)  # of a selected size, over its prior's
        squares = (self.sizes[self._sized] / faults.spread[self._sized]) ** 2
        sized[self._sized] = -(squares / variance + np.log(variance)) / 2
        gains = np.where(faults.spread > 0, sized, way * self._gradient - left / 2)
        return np.where(faults.clash[on].any(0) & ~on, -np.inf, gains + way * faults.odds)

    def flipped(self, *faults: int) -> "Selection":
        return Selection(self.faults, self.chosen.symmetric_difference(faults))

    def climbed(self, held: Sequence[int] | Indices = ()) -> "Selection":
        """The nearest set that no single change improves, but for those of the faults `held`."""
        best = self
        for _ in range(2 * len(self.sizes)):
            gains = best.gains.copy()
            gains[list(held)] = 0
            if gains.max(initial=0) < _ROUNDING:
                break
            best = best.flipped(int(gains.argmax()))
        return best

    def best(self, undoing: Sequence[int]) -> "Selection":
        """The best set that is found from here. `undoing` are faults that take an earlier back."""
        best, tried = self.climbed(), set[int]()
        for _ in range(_MOST_RESTARTS):
            waiting = sorted((best.chosen ^ set(undoing)) - tried)
            if not waiting:
                break
            tried.add(k := waiting[0])
            clashing = [j for j in best.chosen if j != k and self.faults.clash[k, j]]
            other = best.flipped(k, *clashing).climbed([k]).climbed()
            # If the earlier fault stays after all, the rest are vast effects that cancel in error.
            idle = k in undoing and k not in other.chosen
            best = other if other.score > best.score + _ROUNDING and not idle else best
        return best

    def alternatives(self, fault: int | None) -> list[tuple[float, "Selection"]]:
        """What else may stand in a selected fault's place, or for None, be there besides.

        Returns:
            The likeliest sets with their probabilities, which add up to 1 at most.
        """
        rest = self if fault is None else self.flipped(fault)
        gains = rest.gains.copy()
        gains[list(rest.chosen)] = -np.inf
        order = np.argsort(-gains)[:_MOST_ALTERNATIVES]
        sets = [rest, *(rest.flipped(int(k)) for k in order if gains[k] > gains.max() - 8)]
        if fault is not None:
            other = rest.climbed([fault])
            sets += [other] * all(other.chosen != own.chosen for own in sets)
        weights = softmax([own.score for own in sets])
        return list(zip(weights.tolist(), sets, strict=True))
