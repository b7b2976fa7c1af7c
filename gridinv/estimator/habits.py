"""A feeder's own load regimes, from clusters of its recorded readings.

The readings are linearised: z = (y − y₀) @ slope + noise, with unit noise. For each cluster the
likeliest standard regime is the starting point, and three things are fitted to z:

    the mean of y, as a posterior with that regime for its prior;
    a few patterns in which the loads move together, likewise;
    how much each load moves on its own, by fixed-point steps on the likelihood.

What the readings cannot see stays as the standard regime had it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import linalg, sparse

from gridinv.ciirl.clusters import Clusters
from gridinv.estimator.calibration import FLOOR
from gridinv.estimator.regimes import Regime
from gridinv.physics.arrays import Reals

_MOST_CLUSTERS, _SNAPSHOTS_A_CLUSTER, _FEWEST_SNAPSHOTS = 8, 300, 48
_CLUSTER_FEATURES = 4
_PATTERNS = 6
# A pattern counts if it has this many times the variance that the loads' own moves give it.
_PATTERN_EXCESS = 2.0
_SCALE_STEPS = 6
# A load's own spread stays between these shares of the standard regime's.
_SCALES = (0.2, 3.0)
# Next month is not quite like the last.
_WIDENING = 1.15
# Loads persist, so this many snapshots tell only as much of them as one independent one.
_PERSISTENCE = 4


def own_regimes(
    z: Reals, slope: Reals, origin: Reals, standard: Sequence[Regime], weight: float
) -> list[Regime]:
    """Regimes whose weights add up to `weight`. `origin` is y₀."""
    centred = z - z.mean(0)
    scale = np.sqrt(centred.var(0) + 1)
    axes = linalg.eigh((centred / scale).T @ (centred / scale))[1][:, -_CLUSTER_FEATURES:]
    features = torch.from_numpy(centred / scale @ axes)
    count = int(np.clip(len(z) // _SNAPSHOTS_A_CLUSTER, 1, _MOST_CLUSTERS))
    owner = Clusters.fit(features, count)(features).argmax(1).numpy()
    groups = [z[owner == k] for k in np.unique(owner) if (owner == k).sum() >= _FEWEST_SNAPSHOTS]
    total = sum(map(len, groups))
    return [
        Regime(f"history {k}", *_fit(own, slope, origin, standard), weight * len(own) / total)
        for k, own in enumerate(sorted(groups, key=len, reverse=True), start=1)
    ]


def likeliest_regime(z: Reals, slope: Reals, origin: Reals, regimes: Sequence[Regime]) -> Regime:
    def misfit(regime: Regime) -> float:
        root = regime.factor.T @ slope
        lower = linalg.cholesky(root.T @ root + np.eye(z.shape[1]), lower=True)
        r = linalg.solve_triangular(lower, (z - (regime.mean - origin) @ slope).T, lower=True)
        return 0.5 * np.mean((r**2).sum(0)) + np.log(lower.diagonal()).sum()

    return min(regimes, key=misfit)


def _fit(
    z: Reals, slope: Reals, origin: Reals, standard: Sequence[Regime]
) -> tuple[Reals, sparse.csr_array]:
    start = likeliest_regime(z, slope, origin, standard)
    root, identity = start.factor.T @ slope, np.eye(z.shape[1])
    scatter = np.atleast_2d(np.cov(z.T))
    error = _PERSISTENCE * scatter / len(z) + FLOOR**2 * identity
    lift = start.factor @ linalg.solve(root.T @ root + error, root.T, assume_a="pos").T
    mean = start.mean + lift @ (z.mean(0) - (start.mean - origin) @ slope)

    scales, patterns = np.ones(len(root)), np.zeros((len(mean), 0))
    for finding in (False, True, False):
        if finding:
            own = (root.T * scales**2) @ root + identity
            excess, axes = (part[..., -_PATTERNS:] for part in linalg.eigh(scatter, own))
            loadings = own @ axes * np.sqrt(np.where(excess > _PATTERN_EXCESS, excess - 1, 0))
            patterns = lift @ loadings[:, excess > _PATTERN_EXCESS]
            continue
        shared = (patterns.T @ slope).T @ (patterns.T @ slope) + identity
        for _ in range(_SCALE_STEPS):
            seen = linalg.solve((root.T * scales**2) @ root + shared, root.T, assume_a="pos").T
            found, expected = ((seen @ scatter) * seen).sum(1), (seen * root).sum(1)
            scales = (scales * np.sqrt((found + 1e-12) / (expected + 1e-12))).clip(*_SCALES)
    factor = sparse.hstack([start.factor * scales, sparse.csr_array(patterns)])
    return mean, sparse.csr_array(_WIDENING * factor)
