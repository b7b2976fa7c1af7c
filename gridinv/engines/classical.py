"""The method `wls`: weighted least squares in one switching state."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from gridinv.ciirl.posterior import IMPOSSIBLE
from gridinv.decoder.linear import no_nuisance, nuisance
from gridinv.engines.answer import Answer, Batch, rejection_cost
from gridinv.errors import OptionError
from gridinv.physics.arrays import Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.physics.wls import WLS, Fit
from gridinv.priors.loads import LoadPrior, broad_load_prior
from gridinv.trained.parameters import ModelParameters

# Up to this share of its rated voltage, a load draws about what the load priors expect.
_MOST_RATED_PU = 1.15
_HIGH_RESIDUAL = 2.5  # σ
# The iteration's tolerance in pu: this share of the best voltmeter's noise, within these bounds.
_SETTLED, _TOLERANCES = 0.01, (1e-6, 2e-5)
# A metered load's prior is moved to within so many of its standard deviations of the reading.
_NEAR = 2.0
MOST_CAUSES = 96
"""Each of a `Nuisance`'s causes is a dense border of a sparse system."""


def start(meters: Meters) -> ReadingSensitivity:
    """The derivatives where the iteration starts, which needs no power flow to converge."""
    usual = broad_load_prior(meters.network.grid)
    return ReadingSensitivity(meters, *WLS(meters, usual.mean, usual.spread).start)


def _pseudo_measurements(network: Network, usual: LoadPrior) -> tuple[Reals, sparse.csr_array]:
    """Each input's own spread, and a row for each of the load prior's codes that loads share.

    A load rated for a lower voltage than its bus has may draw what is filed, or what its response
    makes of that. Its spread covers both.
    """
    factor = sparse.csc_array(usual.factor)
    each = sparse.eye_array(len(network.served), len(usual.mean))
    each = each + sparse.eye_array(*each.shape, k=len(network.served))
    shared = ((each @ abs(factor)) > 0).sum(axis=0) > 1
    variance = factor[:, ~shared].power(2).sum(axis=1)
    grid, vm = network.grid, np.abs(network.probes(network.no_load))
    for k, load in enumerate(grid.loads):
        if load.response and vm[k] > _MOST_RATED_PU * load.response.rated_pu:
            gap = load.response.drawn(np.array([load.power]), vm[k : k + 1])[0] - load.power
            variance[[k, len(grid.loads) + k]] += gap.real**2, gap.imag**2
    return np.sqrt(variance), sparse.csr_array(factor[:, shared].T)


def with_room(params: ModelParameters, prior: LoadPrior) -> LoadPrior:
    """The prior that least squares takes: one in which each metered load is all but free."""
    factor = sparse.hstack([prior.factor, params.own_meters.room])
    return replace(prior, factor=sparse.csr_array(factor))


class ClassicalEngine:
    """Implements `Engine`, with each load's mean and spread as pseudo-measurements.

    What moves many loads together is estimated too. Taken as independent, thousands of loads would
    fix their sum so tightly that a meter of it would be rejected.
    """

    def __init__(self, params: ModelParameters) -> None:
        self._params = params
        usual = params.priors.loads[0]
        meters = Meters(params.network(0), params.sensors)
        meters.std_dev = noise = params.stats.noise
        errors = no_nuisance(params)
        if params.priors.uncertainty is not None:
            errors = nuisance(params, start(meters), usual, MOST_CAUSES)
        self._inputs, self._extra_variance = len(usual.mean), errors.extra_variance
        spread, common = _pseudo_measurements(meters.network, with_room(params, usual))
        reads = meters.direct[params.own_meters.sensors]
        variance = (reads @ usual.factor).power(2).sum(axis=1)
        self._own_reads, self._own_spread = (
            reads,
            np.sqrt(variance + noise[params.own_meters.sensors] ** 2),
        )
        self._moving = params.grid.layout.controls.start + params.moving
        free = [max(own.relaxed, own.spread) for own in params.settings]
        spread[self._moving] = ~params.held * free
        # The causes of both kinds are more inputs, with a unit spread.
        added = sparse.csr_array(errors.readings * noise)
        added.resize(causes := added.shape[0] + common.shape[0], len(noise))
        vm, va = np.hsplit(errors.voltages, 2)
        self._wls = WLS(
            meters.with_offsets(added, noise * np.sqrt(1 + errors.noise)),
            np.append(usual.mean, np.zeros(causes)),
            np.append(spread, np.ones(causes)),
            tolerance=np.clip(_SETTLED * noise[params.voltmeters].min(initial=1), *_TOLERANCES),
            offsets=np.hstack([vm, np.radians(va)]),
            common=common,
        )

    def solve(self, batch: Batch) -> Answer:
        readings = batch.values
        if batch.minute is not None:
            raise OptionError("The method wls gives positions no probability, so it cannot smooth.")
        mean = self._wls.mean
        if batch.shift is not None:
            mean = mean + np.pad(batch.shift, ((0, 0), (0, len(mean) - self._inputs)))
        fit, cost = self._fit(readings, mean)
        parts = [fit.vm_pu, fit.va_degree, fit.supplied.real, fit.supplied.imag]
        rows, sensors = np.nonzero(fit.rejected)
        params = self._params
        score = self._wls.evidence(fit, ~np.isnan(readings) & ~fit.rejected)
        score -= cost + fit.rejected @ rejection_cost(params.stats)
        return Answer(
            targets=np.hstack([*parts, fit.y[:, : self._inputs]]),
            spread=np.sqrt(
                np.hstack([fit.vm_std_pu, fit.va_std_degree]) ** 2 + self._extra_variance
            ),
            evidence=np.zeros((len(readings), 1)),
            score=np.where(fit.solved, score, IMPOSSIBLE),
            state=np.zeros(len(readings), dtype=int),
            load_prior=np.zeros(len(readings), dtype=int),
            settings=self._settings(fit.y),
            solved=fit.solved,
            fits=fit.fits,
            robust=fit.rejected.any(1) | ~fit.fits,
            rejected=(rows, sensors),
            x=fit.x,
            high_residual=np.asarray(
                (abs(fit.normalised[:, params.voltmeters]) > _HIGH_RESIDUAL).any(1)
            ),
        )

    def _fit(self, readings: Reals, mean: Reals) -> tuple[Fit, Reals]:
        """With each metered load's prior moved towards its reading, and the cost of that."""
        sensors, directions, _ = self._params.own_meters
        if not len(sensors):
            return self._wls.solve(readings, mean=mean, robust=True), np.zeros(len(readings))
        usual = (self._own_reads @ np.atleast_2d(mean)[:, : self._inputs].T).T
        z = np.nan_to_num((readings[:, sensors] - usual) / self._own_spread)
        z *= np.diff(self._own_reads.indptr) > 0
        far = (z - z.clip(-_NEAR, _NEAR)) * self._own_spread
        padding = (0, 0), (0, mean.shape[-1] - self._inputs)
        fit = self._wls.solve(readings, mean=mean + np.pad(far @ directions, padding), robust=True)
        wrong = fit.rejected[:, sensors]
        if len(rows := np.flatnonzero((far * wrong).any(1))):  # a wrong reading must move nothing
            moved = (mean + np.pad((far * ~wrong) @ directions, padding))[rows]
            kept = np.where(fit.rejected[rows], np.nan, readings[rows])
            fit.put(rows, replace(self._wls.solve(kept, mean=moved), rejected=fit.rejected[rows]))
        return fit, (2 * np.log(np.abs(z / _NEAR).clip(min=1)) * ~wrong).sum(1)

    def _settings(self, y: Reals) -> Reals:
        """`Answer.settings`, for the nearest whole position of each control."""
        moved = np.rint(y[:, self._moving] - self._params.priors.loads[0].mean[self._moving])
        each = (
            moved[:, [k]].clip(own.lowest, own.highest) == np.arange(own.lowest, own.highest + 1)
            for k, own in enumerate(self._params.settings)
        )
        return np.hstack([moved[:, :0], *each])
