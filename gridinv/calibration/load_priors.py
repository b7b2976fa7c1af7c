"""A feeder's own priors on its loads, from those of its history.

The history gives each metered load, and the likeliest value of each latent cause. The main
directions of the readings part the snapshots into clusters, and are the patterns in which the loads
move together. Each cluster's prior has its own mean, those patterns, and a variance for each load:
what the patterns leave of it, and for a latent cause what the readings could not resolve.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import linalg, sparse

from gridinv.calibration.generation import Plant
from gridinv.calibration.segment import Segment
from gridinv.ciirl.clusters import Clusters
from gridinv.physics.arrays import Flags, Reals
from gridinv.priors.forecasts import Pattern, week_time
from gridinv.priors.loads import SOURCE_SPREAD_PU, LoadPrior
from gridinv.trained.parameters import ModelParameters

_MOST_CLUSTERS, _SNAPSHOTS_A_CLUSTER, _FEWEST_SNAPSHOTS = 6, 300, 48
_PATTERNS, _CLUSTER_FEATURES = 6, 4
# A cluster's variances lean on those of the whole history as on so many snapshots.
_LEAN = 48
# Next month is not quite like the last.
_WIDENING = 1.15
# Habits need this many days, and must leave at most this share of a reading's variance, on average.
_FEWEST_DAYS, _WORTH_KEEPING = 3, 0.85
_HARMONICS, _RIDGE = 5, 0.01


class Loads:
    """Those of one segment, as y = mean + values @ to_inputs.

    Args:
        plant: Solar that came during the history is taken to have been there throughout.
    """

    def __init__(
        self, params: ModelParameters, segment: Segment, plant: Sequence[Plant] = ()
    ) -> None:
        inputs, count, at = segment.inputs, len(segment.rows), params.grid.layout
        readings = segment.fitted[:, :count].copy()
        for sensor, _, size, _, output, since in plant:
            if output is not None:
                added = size * output[segment.rows] * (segment.rows < since)
                readings[sensor] -= added / params.stats.noise[sensor]
        by_meter = inputs.by_meter * (params.stats.noise * ~segment.foreign)[inputs.metered, None]
        to_inputs, latent = sparse.vstack([by_meter, inputs.by_cause], "csr"), len(inputs.kinship)
        values = np.hstack([readings[inputs.metered].T, segment.causes[:, :latent]])
        unresolved = segment.spreads.causes[:latent] ** 2 - values[:, len(inputs.metered) :].var(0)
        added = (readings - segment.fitted[:, :count])[inputs.metered].mean(1) @ by_meter
        self._mean = segment.y.mean(0) + added
        self._mean[at.controls] = params.grid.nominal[at.controls]
        own = np.flatnonzero(abs(to_inputs[:, : at.q.stop]).sum(axis=1))
        self._to_inputs, self._values = to_inputs[own], (values - values.mean(0))[:, own]
        self._unresolved = np.pad(unresolved.clip(min=0), (len(inputs.metered), 0))[own]
        self._sources = SOURCE_SPREAD_PU * sparse.eye_array(at.size, format="csr")[at.sources]
        flows = readings[[sensor.quantity.is_flow for sensor in params.sensors]]
        flows = flows if flows.any() else readings
        self._readings = (flows.T - flows.mean(1)) / np.sqrt(flows.var(1) + 1)

    def priors(self, weight: float) -> list[LoadPrior]:
        """One for each cluster, the largest first. Their weights add up to `weight`."""
        scores = _main_scores(self._readings)
        count = len(scores) // _SNAPSHOTS_A_CLUSTER
        count = int(np.clip(count, 1, np.ceil(weight * _MOST_CLUSTERS)))
        features = torch.from_numpy(scores[:, :_CLUSTER_FEATURES].copy())
        owner = Clusters.fit(features, count)(features).argmax(1).numpy()
        sizes = np.bincount(owner)
        kept = [k for k in np.argsort(-sizes) if sizes[k] >= min(_FEWEST_SNAPSHOTS, sizes.max())]
        shares = weight * sizes / sizes[kept].sum()
        return [self._prior(self._values, scores, owner == k, shares[k]) for k in kept]

    def pattern(self, seconds: Reals, weight: float) -> Pattern | None:
        """The habits by time of day and week, if they predict days that the fit did not see."""
        terms, day = _time_terms(*week_time(seconds)), seconds // 86_400
        odd = np.unique(day, return_inverse=True)[1] % 2 == 1
        if np.ptp(seconds) < _FEWEST_DAYS * 86_400 or not odd.any():
            return None

        def fitted(series: Reals, rows: Flags) -> Reals:
            gram = terms[rows].T @ terms[rows] + _RIDGE * rows.sum() * np.eye(terms.shape[1])
            return linalg.solve(gram, terms[rows].T @ series[rows], assume_a="pos")

        def left(series: Reals) -> Reals:
            halves = terms @ fitted(series, ~odd), terms @ fitted(series, odd)
            return series - np.where(odd[:, None], *halves)

        readings = left(self._readings)
        if np.mean(readings.var(0) + 1 - self._readings.var(0)) > _WORTH_KEEPING:
            return None
        every, share = odd | ~odd, weight / _MOST_CLUSTERS
        habit = fitted(self._values, every) @ self._to_inputs
        table = _time_terms(*np.divmod(np.arange(48), 24)) @ habit
        prior = self._prior(left(self._values), _main_scores(readings), every, share)
        return Pattern(table.reshape(2, 24, -1), prior)

    def _prior(self, values: Reals, scores: Reals, rows: Flags, weight: float) -> LoadPrior:
        loadings = np.linalg.lstsq(scores, values - values.mean(0), rcond=None)[0]
        rest = values - scores @ loadings
        usual, count = rest.var(0), rows.sum()
        variance = (count * rest[rows].var(0) + _LEAN * usual) / (count + _LEAN)
        latent = self._unresolved > 0
        louder = np.mean(variance[latent] / (usual[latent] + 1e-300)) if latent.any() else 1
        spread = np.sqrt(variance + louder * self._unresolved)
        centred = (scores[rows] - scores[rows].mean(0)) / np.sqrt(count)
        patterns = np.linalg.qr(centred, mode="r") @ loadings @ self._to_inputs
        parts = [self._to_inputs * spread[:, None], sparse.csr_array(patterns), self._sources]
        mean = self._mean + values[rows].mean(0) @ self._to_inputs
        return LoadPrior(
            "history", mean, sparse.csr_array(_WIDENING * sparse.vstack(parts).T), weight
        )


def _main_scores(readings: Reals) -> Reals:
    """Each snapshot's place along the main directions, (snapshots, directions)."""
    readings = readings - readings.mean(0)
    basis = np.random.default_rng(0).standard_normal((readings.shape[1], 3 * _PATTERNS))
    for _ in range(3):
        basis = np.linalg.qr(readings.T @ (readings @ basis))[0]
    axes, sizes, _ = np.linalg.svd(readings @ basis, full_matrices=False)
    return (axes * sizes)[:, :_PATTERNS]


def _time_terms(weekend: np.ndarray, hour: np.ndarray) -> Reals:
    """Harmonics of the day, and the same for what a weekend changes."""
    angles = 2 * np.pi / 24 * hour[:, None] * np.arange(1, _HARMONICS + 1)
    day = np.hstack([np.ones((len(hour), 1)), np.cos(angles), np.sin(angles)])
    return np.hstack([day, day * weekend[:, None]])
