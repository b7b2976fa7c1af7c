"""One snapshot at a time: robust estimates, and tests of the inputs that were held."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.wls.conditions import Conditions, Given
from gridinv.physics.wls.fit import Fit, describe, unsolved
from gridinv.physics.wls.iterate import Stop, gauss_newton
from gridinv.physics.wls.tangent import Gaps, Tangent, causes_of, is_exact
from gridinv.physics.wls.weights import Weights

# Reweighting converges linearly, so each step that an iteration may take allows this many.
_ROUNDS_A_STEP = 20
# It also ends once a step gains less than this for each reading, whose noise alone costs about 1.
_SETTLED = 1e-6
# Its steps are too short, so some are stretched by the most of these that still lowers the cost.
_STRIDES = np.geomspace(1, 100, 30)
# A multiplier with less variance than this share of the largest is rounding.
_ROUNDING = 1e-18


def fit_at(conditions: Conditions, w: Reals, given: Given, steps: int) -> Fit:
    """The fit at the unknowns w, with the error bars of its own tangent."""
    tangent = Tangent(conditions, w[:, 0], given.used[:, 0])
    return describe(Gaps(tangent, given.used), w, given, np.array([steps]))


def reweighted(
    conditions: Conditions, w: Reals, given: Given, stages: Sequence[Weights], stop: Stop
) -> Fit:
    """The minimum for each of the weights in turn, by one Gauss-Newton step for each weighing."""
    sigma, steps = conditions.meters.std_dev, 0
    variance = Tangent(conditions, w[:, 0], given.used[:, 0]).noise.variance
    share, weighed = variance[-len(sigma) :], copy(conditions)
    weighed.meters = copy(conditions.meters)

    def misses(w: Reals) -> Reals:
        return conditions.misses(w, conditions.seen(w), given)[:, 0]

    for weights in stages:
        for count in range(_ROUNDS_A_STEP * stop.most_steps):
            weight = weights(r := misses(w), share)
            weighed.meters.std_dev = sigma / np.sqrt(weight)
            before, (w, done) = w, gauss_newton(weighed, w, given, Stop(stop.tolerance, 1))
            move, steps = misses(w) - r, steps + 1
            if done or 0 < weight @ np.square(move) < _SETTLED * len(r):
                break
            if count % 3 == 2:  # the steps between make up for the curvature that this leaves out
                ahead = r + _STRIDES[:, None] * move
                falling = (weights(ahead, share) * ahead) @ move < 0
                stride = _STRIDES[falling].max(initial=1.0)
                w[: weighed.a.start] += (stride - 1) * (w - before)[: weighed.a.start]
        else:
            return unsolved(conditions, 1)
    return fit_at(weighed, w, given, steps)


def release_gains(conditions: Conditions, w: Reals, given: Given, loads: Indices) -> Reals:
    """By how much the cost would fall if each of these held loads were free, to first order.

    That is aᵀ Cov(a)⁺ a for the Lagrange multiplier a of its current: the test of normalised
    multipliers, which is χ² with two degrees of freedom if the load is as it was held.
    """
    at, w = conditions, w.copy()
    tangent = Tangent(at, w[:, 0], given.used[:, 0])
    w[at.a.start :] = 0
    noise = np.zeros(at.size)
    noise[at.mu] = given.used[:, 0]
    steps = tangent.step(
        np.hstack([at.residual(w, at.seen(w), given), causes_of(noise, is_exact(at))])
    )
    rows = np.searchsorted(at.rows, at.network.variables.loads.start + loads)
    own = steps[at.a].reshape(2, len(at.rows), -1)[:, rows].swapaxes(0, 1)
    a, drawn = own[..., :1], own[..., 1:]
    variances, axes = np.linalg.eigh(drawn @ drawn.swapaxes(1, 2))
    along = np.square(axes.swapaxes(1, 2) @ a)[..., 0]
    return (along / np.where(variances > _ROUNDING * variances.max(), variances, np.inf)).sum(1)
