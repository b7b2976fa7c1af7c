"""The grid to first order, in one switching state and one load prior.

Errors in the grid file move the readings and the voltages together. To a single snapshot they are
one more Gaussian cause, beside the loads. There are thousands of them, but the readings show only
a few combinations. Those are kept as rows of the tangent, and the rest widens the error bars.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.network import Network
from gridinv.physics.parameters import Parameters
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.priors.domains import unsolvable
from gridinv.priors.loads import LoadPrior, broad_load_prior
from gridinv.priors.tolerances import Uncertainty
from gridinv.trained.parameters import ModelParameters

# A load prior that a weak grid cannot carry is linearised nearer to the average load: at the first
# of these shares of the way that leaves every voltage this much of its no-load value.
_RETREAT = (1.0, 0.6, 0.3, 0.0)
_LOWEST_SOUND = 0.8
# A combination of errors counts if it moves the readings by this many σ.
_FAINTEST = 0.15
# Random draws: of an error together with a change of load, and of what the readings do not show.
_LOAD_DRAWS, _UNSEEN_DRAWS = 128, 96


def operating_point(network: Network, centre: Reals, mean: Reals) -> tuple[Phasors, Reals]:
    """A solution and its inputs: at `mean`, or as far that way from `centre` as can be."""
    shown = network.grid.shown
    for share in _RETREAT:
        y = centre + share * (mean - centre)
        x = power_flow(network, y[None], drawn=True).x[0]
        floor = (_LOWEST_SOUND if share else 0) * np.abs(network.no_load[shown])
        if (np.abs(x[shown]) >= floor).all():
            return x, y
    raise unsolvable(network.grid)


def average_inputs(params: ModelParameters, state: int) -> Reals:
    """Those of an average day."""
    if state < len(params.learned.inverses):
        return params.learned.inverses[state]["centre"].numpy()
    return broad_load_prior(params.grid).mean


class Nuisance(NamedTuple):
    """What the errors of the grid and the meters do, as a few standard normal causes.

    Attributes:
        readings: (causes, sensors), in units of the noise.
        voltages: (causes, 2 · nodes): the magnitudes, then the angles in degrees.
        noise, extra_variance: The variance that all the other errors add to each of those.
    """

    readings: Reals
    voltages: Reals
    noise: Reals
    extra_variance: Reals


def no_nuisance(params: ModelParameters) -> Nuisance:
    widths = len(params.sensors), 2 * len(params.grid.shown)
    return Nuisance(np.zeros((0, widths[0])), np.zeros((0, widths[1])), *map(np.zeros, widths))


def nuisance(
    params: ModelParameters, near: ReadingSensitivity, load_prior: LoadPrior, most: int
) -> Nuisance:
    """With at most so many causes."""
    if params.priors.uncertainty is None:
        return no_nuisance(params)
    parts = params.stamps, params.priors.uncertainty, load_prior, params.stats.noise
    return _Effects(near, *parts).reduced(most)


class _Effects:
    """The linear map from independent standard normal causes to the readings and the voltages.

    An error's effect grows with the load. So the first causes are the errors at the prior's mean
    load, and each of the others is a random error together with a random change from that load.
    """

    def __init__(
        self,
        near: ReadingSensitivity,
        parameters: Parameters,
        uncertainty: Uncertainty,
        load_prior: LoadPrior,
        noise: Reals,
    ) -> None:
        self._near, self._uncertainty = near, uncertainty
        self._noise, self._rng = noise, np.random.default_rng(0)
        size, self._own = parameters.places.size, uncertainty.factor.shape[1]
        self._causes = self._own + _LOAD_DRAWS
        there = ~np.isin(parameters.branch, near.network.cut)
        dy = load_prior.sample(_LOAD_DRAWS, self._rng) - load_prior.mean
        causes = self._draws(_LOAD_DRAWS, self._own)
        direct = near.read_directly(parameters)
        # What each cause adds to the equations, and to the readings by any other way.
        factor = uncertainty.factor
        currents = (
            sparse.diags_array(there * parameters.currents(near.x)) @ factor[parameters.owner]
        )
        gains = sparse.diags_array(near.meters.read(near.x, near.y)) @ factor[size:]
        self._own_mismatch = parameters.spread @ currents
        self._own_readings = sparse.csr_array((direct @ currents).real + gains)
        self._drawn_mismatch = np.empty((_LOAD_DRAWS, len(near.x)), dtype=complex)
        self._drawn_readings = np.empty((_LOAD_DRAWS, len(noise)))
        for own in near.blocks(np.arange(_LOAD_DRAWS)):
            dx, errors = near.solutions(dy[own]), uncertainty.errors(causes[own])
            drawn = (parameters.currents(dx) * (there * errors[:, parameters.owner])).T
            self._drawn_mismatch[own] = (parameters.spread @ drawn).T
            self._drawn_readings[own] = near.readings(dx, dy[own]) * errors[:, size:]
            self._drawn_readings[own] += (direct @ drawn).real.T

    def reduced(self, most: int) -> Nuisance:
        sums = None
        if most < len(self._noise):  # the readings' main directions, from a random sketch
            sketch = self._apply(self._draws(2 * most, self._causes))[0]
            sums = linalg.svd(sketch, full_matrices=False)[2][: most + most // 4]
        slopes = self._slopes(sums)
        slopes = slopes[:, slopes.any(0)]
        squares, axes = np.linalg.eigh(slopes.T @ slopes)
        kept = np.flatnonzero(squares > _FAINTEST**2)[::-1][:most]
        seen = (slopes @ axes[:, kept] / np.sqrt(squares[kept])).T
        unseen = self._draws(_UNSEEN_DRAWS, self._causes)
        unseen -= unseen @ seen.T @ seen
        noise, extra_variance = (np.square(part).sum(0) for part in self._apply(unseen))
        return Nuisance(*self._apply(seen), noise, extra_variance)

    def _draws(self, count: int, width: int) -> Reals:
        """Rows whose squares add up to a variance."""
        return self._rng.standard_normal((count, width)) / np.sqrt(count)

    def _apply(self, causes: Reals) -> tuple[Reals, Reals]:
        readings, voltages = zip(*map(self._effects, self._near.blocks(causes)), strict=True)
        return np.vstack(readings), np.vstack(voltages)

    def _effects(self, causes: Reals) -> tuple[Reals, Reals]:
        own, drawn = self._uncertainty.left(causes[:, : self._own]), causes[:, self._own :]
        mismatch = (drawn @ self._drawn_mismatch.view(float)).view(complex)
        dx = self._near.after(mismatch + own @ self._own_mismatch.T)
        dh = self._near.readings(dx) + own @ self._own_readings.T + drawn @ self._drawn_readings
        return dh / self._noise, self._near.voltages(dx)

    def _slopes(self, sums: Reals | None) -> Reals:
        """(causes, sums of the readings), by one adjoint solve for each sum."""
        near, weights = self._near, sparse.diags_array(1 / self._noise, format="csr")
        weights = weights if sums is None else sums / self._noise
        own, drawn = weights @ self._own_readings, weights @ self._drawn_readings.T
        own = own.toarray() if sums is None else own
        solved = np.flatnonzero(near.on_network) if sums is None else np.arange(len(sums))
        for rows in near.blocks(solved):
            by_mismatch = near.by_mismatch_of(weights[rows])
            own[rows] += (by_mismatch @ self._own_mismatch).real
            conjugate = np.conjugate(by_mismatch, order="C").view(float)
            drawn[rows] += conjugate @ self._drawn_mismatch.view(float).T
        return np.hstack([self._uncertainty.left(own), drawn]).T
