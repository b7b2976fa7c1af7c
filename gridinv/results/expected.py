"""What each sensor should read, given the estimate.

The power flow of the estimated loads gives most of it. What the readings that were used differ
from that shows the grid's errors in this snapshot, and those move the other readings too.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy import linalg

from gridinv import limits
from gridinv.ciirl.encoder import MISFIT
from gridinv.decoder.linear import Nuisance, average_inputs, nuisance, operating_point
from gridinv.decoder.residual import Residual
from gridinv.inference.estimate import Estimate, meters_of
from gridinv.inference.statuses import FAILED
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.trained.parameters import ModelParameters


def by_power_flow(estimate: Estimate, rows: Indices) -> Reals:
    """As `expected_readings`, with none of the grid's errors."""
    params, voltages = estimate.params, 2 * len(estimate.params.grid.shown)
    values = np.full((len(rows), len(params.sensors)), np.nan)
    for block, _, x in estimate.solutions(rows[estimate.status[rows] != FAILED]):
        state, y = (
            estimate.answer.state[block[0]],
            torch.from_numpy(estimate.y[block].astype(float)),
        )
        read = meters_of(params, state).read(x, y.numpy()) + params.stats.bias
        if residual := Residual.of(params.learned.residual, state, y, voltages):
            read = (
                residual.add(y, torch.from_numpy(read / params.stats.noise))[0].numpy()
                * params.stats.noise
            )
        values[np.searchsorted(rows, block)] = read
    return values


def expected_readings(estimate: Estimate, rows: Indices) -> Reals:
    """(rows, sensors), as `Estimate.readings` are. The rows are in rising order."""
    params, values = estimate.params, by_power_flow(estimate, rows)
    if params.priors.uncertainty is not None:
        off = (meters_of(params, 0).unwrap(estimate.readings[rows]) - values) / params.stats.noise
        for own, linear, used in _alike(estimate, rows):
            values[own] += linear.explained(off[own][:, used], used) * params.stats.noise
    return values


def expected_spread(estimate: Estimate) -> Reals:
    """One standard deviation of a reading about its expected value, with the meter's noise."""
    params, rows = estimate.params, np.arange(len(estimate.status))
    limits.EXPECTED_SENSORS.check(len(params.sensors), "The model")
    variance, settings = np.full(estimate.readings.shape, np.nan), setting_variance(estimate)
    for own, linear, used in _alike(estimate, rows):
        variance[own] = linear.variance(used, settings[own])
    return np.sqrt(variance) * params.stats.noise


def setting_variance(estimate: Estimate) -> Reals:
    ranges = [np.arange(s.lowest, s.highest + 1) for s in estimate.params.settings]
    values, chance = linalg.block_diag(np.zeros((0, 0)), *ranges).T, estimate.answer.settings
    return (chance @ values**2 - (chance @ values) ** 2).clip(min=0)


def _alike(estimate: Estimate, rows: Indices) -> Iterator[tuple[Indices, "_Linear", Flags]]:
    """The places in `rows` that share a state, a regime, and a mask of the readings used."""
    answer, solved = estimate.answer, np.flatnonzero(estimate.status[rows] != FAILED)
    used = estimate.used(rows[solved])
    keys = [answer.state[rows[solved]], answer.load_prior[rows[solved]], np.packbits(used, axis=1)]
    kinds, which = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    groups = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    for (state, load_prior, *_), own in zip(kinds.tolist(), groups, strict=False):
        yield solved[own], _linear(estimate.params, state, load_prior), used[own[0]]


def linearised(params: ModelParameters, state: int, load_prior: int) -> ReadingSensitivity:
    """The grid's derivatives in one state and regime, where the model's method takes them."""
    meters = meters_of(params, state)
    if params.method == "wls":
        from gridinv.engines import classical  # loads scipy.special

        return classical.start(meters)
    centre, mean = average_inputs(params, state), params.priors.loads[load_prior].mean
    return ReadingSensitivity(meters, *operating_point(meters.network, centre, mean))


class _Linear:
    """The readings over their noise as a Gaussian, in one state and regime."""

    def __init__(self, params: ModelParameters, state: int, load_prior: int) -> None:
        self._params, self._load_prior = params, params.priors.loads[load_prior]
        self._near, self._most = linearised(params, state, load_prior), len(params.sensors)
        if params.method == "wls" or params.learned.subset:
            from gridinv.engines import classical

            self._most = classical.MOST_CAUSES

    @cached_property
    def _nuisance(self) -> Nuisance:
        return nuisance(self._params, self._near, self._load_prior, self._most)

    def explained(self, off: Reals, used: Flags) -> Reals:
        """What the grid's errors add to every reading, given what is left of those used."""
        effect = self._nuisance.readings
        seen = effect[:, used] / (1 + self._nuisance.noise[used])
        gram = seen @ effect[:, used].T + np.eye(len(effect))
        return np.linalg.solve(gram, seen @ off.T).T @ effect

    @cached_property
    def _precision(self) -> tuple[Reals, Reals]:
        """W, and W times each setting's effect."""
        slope, params = self._near.by_input / self._params.stats.noise, self._params
        root = np.vstack([self._load_prior.factor.T @ slope, self._nuisance.readings])
        precision = linalg.inv(root.T @ root + np.diag(1 + self._nuisance.noise))
        return precision, precision @ slope[params.grid.layout.controls][params.moving].T

    def variance(self, used: Flags, settings: Reals) -> Reals:
        """Of each reading, for rows of the settings' variances."""
        (precision, pull), lost = self._precision, ~used
        covariance = np.linalg.inv(precision[lost][:, lost])
        filled = covariance @ precision[lost]
        variance = 1 - precision.diagonal() + (precision[lost] * filled).sum(0)
        effect = pull - filled.T @ pull[lost]
        variance[lost], effect[lost] = covariance.diagonal() - 1, covariance @ pull[lost]
        return 1 + MISFIT * variance.clip(min=0) + settings @ effect.T**2


_linear = lru_cache(maxsize=16)(_Linear)  # each block of a long file asks again
