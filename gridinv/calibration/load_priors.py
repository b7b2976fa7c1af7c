"""A feeder's own load regimes, from clusters of its recorded readings.

The readings are linearised: z = (y − y₀) @ slope + noise, with unit noise. The likeliest standard
regime is the starting point, and three things are fitted to all of z:

    the mean of y, as a posterior with that regime for its prior;
    a few patterns in which the loads move together, likewise;
    how much each load moves on its own, by fixed-point steps on the likelihood.

Each cluster of z then gets its own mean, and its own overall spread. What the readings cannot see
stays as the standard regime had it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, sparse

from gridinv.ciirl.clusters import Clusters
from gridinv.physics.arrays import Reals
from gridinv.priors.forecasts import Pattern, week_time
from gridinv.priors.loads import LoadPrior

_MOST_CLUSTERS, _SNAPSHOTS_A_CLUSTER, _FEWEST_SNAPSHOTS = 6, 300, 48
_CLUSTER_FEATURES = 4
_PATTERNS = 6
# A pattern counts if it has this many times the variance that the loads' own moves give it.
_PATTERN_EXCESS = 2.0
_SCALE_STEPS = 6
# A spread stays between these shares of what it was before each fit.
_SCALES = (0.5, 2.5)
# Next month is not quite like the last.
_WIDENING = 1.15
# No average is trusted to less than this many σ.
_FLOOR = 0.03
# Habits need this many days, and must leave at most this share of a sensor's variance, on average.
_FEWEST_DAYS, _WORTH_KEEPING = 3, 0.85
_HARMONICS, _RIDGE = 5, 0.01


@dataclass(frozen=True)
class Linearised:
    """Snapshots z, a row each, with `slope` (inputs, sensors) and y₀."""

    z: Reals
    slope: Reals
    origin: Reals

    def off(self, mean: Reals) -> Reals:
        """z less what the inputs `mean` would give."""
        return self.z - (mean - self.origin) @ self.slope

    @property
    def scatter(self) -> Reals:
        return np.atleast_2d(np.cov(self.z.T))

    def lift(self, factor: sparse.csr_array) -> Reals:
        """The map from an average over z to the y that explains it, under the prior `factor`."""
        root = factor.T @ self.slope
        error = self.scatter / len(self.z) + _FLOOR**2 * np.eye(root.shape[1])
        return factor @ linalg.solve(root.T @ root + error, root.T, assume_a="pos").T

    def scales(self, factor: sparse.csr_array, others: Reals, *, each: bool) -> Reals:
        """The likeliest scale of each column of `factor`, or of all, beside `others`."""
        root, fixed = factor.T @ self.slope, others.T @ self.slope
        rest, scatter = fixed.T @ fixed + np.eye(root.shape[1]), self.scatter
        scales = np.ones(len(root))
        for _ in range(_SCALE_STEPS):
            seen = linalg.solve((root.T * scales**2) @ root + rest, root.T, assume_a="pos").T
            found, expected = (
                (seen * part).sum(1 if each else None) + 1e-12 for part in (seen @ scatter, root)
            )
            scales = (scales * np.sqrt(found / expected)).clip(*_SCALES)
        return scales


def own_regimes(
    data: Linearised,
    start: LoadPrior,
    own: sparse.csr_array,
    sources: Reals,
    weight: float,
    tails: float,
) -> list[LoadPrior]:
    """Regimes whose weights add up to `weight`.

    Args:
        start, own: The likeliest standard regime, and its factor scaled to the history.
        sources: The columns of a factor that move the sources. They keep their wide prior.
        tails: Widens each load's own spread, so that its peaks are not taken for gross errors.
    """
    lift = data.lift(start.factor)
    mean = start.mean + lift @ data.off(start.mean).mean(0)
    shared = np.hstack([lift @ _patterns(data, own), sources])
    own = sparse.csr_array(own * data.scales(own, shared, each=True))
    overall = sparse.csr_array(sparse.hstack([own, sparse.csr_array(shared)]))

    groups, load_priors = _clusters(data, weight), []
    for part in groups:
        spread = tails * own * part.scales(own, shared, each=False)
        factor = sparse.csr_array(_WIDENING * sparse.hstack([spread, sparse.csr_array(shared)]))
        centre = mean + part.lift(overall) @ part.off(mean).mean(0)
        share = len(part.z) / sum(len(group.z) for group in groups)
        load_priors.append(LoadPrior("history", centre, factor, weight * share))
    return load_priors


def own_pattern(
    seconds: Reals,
    data: Linearised,
    start: LoadPrior,
    own: sparse.csr_array,
    sources: Reals,
    weight: float,
    tails: float,
) -> Pattern | None:
    """The loads' habits by time of day and week, if they predict days that the fit did not see.

    `seconds` is the time of each snapshot, and the rest is as for `own_regimes`.
    """
    terms, z, day = _time_terms(*week_time(seconds)), data.z - data.z.mean(0), seconds // 86_400
    odd = np.unique(day, return_inverse=True)[1] % 2 == 1
    if np.ptp(seconds) < _FEWEST_DAYS * 86_400 or not odd.any():
        return None

    def fitted(rows: np.ndarray) -> Reals:
        gram = terms[rows].T @ terms[rows] + _RIDGE * rows.sum() * np.eye(terms.shape[1])
        return linalg.solve(gram, terms[rows].T @ z[rows], assume_a="pos")

    left = z - np.where(odd[:, None], terms @ fitted(~odd), terms @ fitted(odd))
    if np.mean((left.var(0) + 1) / (z.var(0) + 1)) > _WORTH_KEEPING:
        return None
    habit = fitted(odd | ~odd) @ data.lift(sparse.csr_array(own)).T
    rest = Linearised(left + data.z.mean(0), data.slope, data.origin)
    (load_prior,) = own_regimes(rest, start, own, sources, weight / _MOST_CLUSTERS, tails)
    table = _time_terms(*np.divmod(np.arange(48), 24)) @ habit
    return Pattern(table.reshape(2, 24, -1), load_prior)


def _time_terms(weekend: np.ndarray, hour: np.ndarray) -> Reals:
    """Harmonics of the day, and the same for what a weekend changes."""
    angles = 2 * np.pi / 24 * hour[:, None] * np.arange(1, _HARMONICS + 1)
    day = np.hstack([np.ones((len(hour), 1)), np.cos(angles), np.sin(angles)])
    return np.hstack([day, day * weekend[:, None]])


def _patterns(data: Linearised, own: sparse.csr_array) -> Reals:
    """Columns in z for the variance that the loads' own moves leave unexplained."""
    root = own.T @ data.slope
    explained = root.T @ root + np.eye(root.shape[1])
    excess, axes = (part[..., -_PATTERNS:] for part in linalg.eigh(data.scatter, explained))
    counts = excess > _PATTERN_EXCESS
    return explained @ axes[:, counts] * np.sqrt(excess[counts] - 1)


def _clusters(data: Linearised, share: float) -> list[Linearised]:
    """The snapshots by cluster, the largest first."""
    scaled = (data.z - data.z.mean(0)) / np.sqrt(data.z.var(0) + 1)
    features = torch.from_numpy(scaled @ linalg.eigh(scaled.T @ scaled)[1][:, -_CLUSTER_FEATURES:])
    count = int(np.clip(len(scaled) // _SNAPSHOTS_A_CLUSTER, 1, np.ceil(share * _MOST_CLUSTERS)))
    owner = Clusters.fit(features, count)(features).argmax(1).numpy()
    sizes = np.bincount(owner)
    kept = [k for k in np.argsort(-sizes) if sizes[k] >= min(_FEWEST_SNAPSHOTS, sizes.max())]
    return [Linearised(data.z[owner == k], data.slope, data.origin) for k in kept]
