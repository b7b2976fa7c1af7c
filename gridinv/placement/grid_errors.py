"""What the errors of the grid file do to the readings and the targets of a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridinv.decoder.linear import no_nuisance, nuisance, operating_point
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.physics.sensors import Sensor
from gridinv.priors.loads import LoadPrior, broad_load_prior
from gridinv.priors.tolerances import Tolerances, Uncertainty
from gridinv.trained.parameters import ModelParameters, Priors, SensorStatistics

# The combinations of errors that the readings show best. The others only add to the noise.
_MOST_CAUSES = 256


class Effects(NamedTuple):
    """The errors as standard normal causes, in one load load prior.

    Attributes:
        readings: (sensors, causes), in units of the noise.
        targets: (2 · nodes, causes): the magnitudes, then the angles in radians, scaled so that
            their squares add up to the mean square.
        noise, extra_variance: The variance that the errors too faint to keep add to each of those.
    """

    readings: Reals
    targets: Reals
    noise: Reals
    extra_variance: Reals


class GridErrors:
    """The same model of them as the estimator's, for the sensors present and those on offer."""

    def __init__(
        self, grid: Grid, sensors: Sequence[Sensor], noise: Reals, tolerances: Tolerances
    ) -> None:
        errors = Uncertainty.of(grid, len(sensors), tolerances, True)
        self._params = ModelParameters(
            grid, tuple(sensors), "ciirl", Priors((), (), errors), SensorStatistics.of(noise)
        )
        self._meters = Meters(Network(grid), sensors) if errors else None

    def effects(self, load_prior: LoadPrior, nodes: Indices) -> Effects:
        """An error's effect grows with the load, so they are taken at the load prior's own."""
        params, meters, shown = self._params, self._meters, self._params.grid.shown
        found = no_nuisance(params)
        if meters is not None:
            point = operating_point(
                meters.network, broad_load_prior(params.grid).mean, load_prior.mean
            )
            found = nuisance(params, ReadingSensitivity(meters, *point), load_prior, _MOST_CAUSES)
        own = np.flatnonzero(np.tile(np.isin(shown, nodes), 2))
        scale = np.repeat([1, np.radians(1)], len(nodes)) / np.sqrt(len(nodes))
        targets = found.voltages[:, own] * scale
        return Effects(
            found.readings.T, targets.T, found.noise, found.extra_variance[own] * scale**2
        )
