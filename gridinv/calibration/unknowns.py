"""The numbers that a history is to settle, and what is believed of them before it."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from gridinv.calibration.mixture import Mixture, Prior
from gridinv.physics.arrays import Flags
from gridinv.physics.parameters import Places
from gridinv.priors.tolerances import ON_TAP, Tolerances, grid_errors, incidence
from gridinv.trained.parameters import ModelParameters

# The size and the chance of a fault: of a conductor's or a line's impedance, as a logarithm,
_CONDUCTOR, _LINE = (0.5, 0.02), (1.0, 0.005)
# of a ratio that should be on its tap, and of a voltmeter's and another meter's gain,
_ON_TAP, _VOLTMETER, _METER = (0.02, 0.02), (0.02, 0.01), (0.3, 0.005)
# and of an offset in a meter of power, current or angle, in its standard deviations.
_OFFSET = (8.0, 0.002)
# The chance that a transformer is on another off-load tap,
_OFF_TAP = 0.5
# and that a tap or capacitor which stands still does so away from its filed position.
_STILL_OFF = 0.1
# The stated tolerance of the gains counts for this many meters.
_CLASS_WEIGHT = 1.0


class Unknowns:
    """One vector: the grid's errors, each sensor's gain, its offset, and each control's steps.

    Gains are logarithms, offsets are in standard deviations, and steps are from the filed position.

    Attributes:
        everything, tolerated: All the grid's errors, and those that are in the vector.
        incidence: Takes them to `physics.parameters`' vector.
        errors, gains, offsets, steps: Where each part lies.
    """

    def __init__(self, params: ModelParameters, tolerances: Tolerances) -> None:
        self._params, self._tolerances = params, tolerances
        self.everything = grid_errors(params.grid, tolerances, params.method == "ciirl")
        self.tolerated, self._gains = self.everything, tolerances.gains(params.sensors)
        self._lay_out()

    def _lay_out(self) -> None:
        params, sensors = self._params, len(self._params.sensors)
        self.incidence: sparse.csr_array = incidence(self.tolerated, Places.of(params.grid).size)
        ends = np.cumsum([0, len(self.tolerated), sensors, sensors, len(params.moving)]).tolist()
        self.errors, self.gains, self.offsets, self.steps = map(slice, ends, ends[1:])
        self.size = ends[-1]

    def keep(self, kept: Flags) -> None:
        """Leave the grid's other errors at their tolerance."""
        self.tolerated = [error for error, own in zip(self.tolerated, kept, strict=True) if own]
        self._lay_out()

    def refine(self, mixture: Mixture) -> None:
        """Learn how large the sound meters' gain errors are, by MacKay's update for each class."""
        stated, gaussian = self._tolerances.gains(self._params.sensors), mixture.gaussian
        for size in np.unique(stated[stated > 0]):
            own = (stated == size) & (gaussian.spread[self.gains] <= self._gains * (1 + 1e-9))
            shown = (1 - (gaussian.std_dev[self.gains][own] / self._gains[own]) ** 2).sum()
            squares = (gaussian.mean[self.gains][own] ** 2).sum() + _CLASS_WEIGHT * size**2
            self._gains[stated == size] = np.sqrt(squares / (shown + _CLASS_WEIGHT))

    def prior(self, still: Flags) -> Prior:
        """Given which of the moving controls stood still."""
        rows, sizes = [], self._tolerances
        for error in self.tolerated:
            if error.kind == "ratio" and error.spread == sizes.ratio:
                rows.append((ON_TAP * error.spread, error.spread / np.sqrt(_OFF_TAP), _OFF_TAP))
            else:
                fault = {"ratio": _ON_TAP, "length": _LINE}.get(error.kind, _CONDUCTOR)
                rows.append((error.spread, *fault))
        sensors = self._params.sensors
        kinds = [sensor.quantity for sensor in sensors]
        faults = [
            _VOLTMETER if k.is_voltmeter else (_METER[0] * k.is_flow, _METER[1]) for k in kinds
        ]
        rows += [(own, *fault) for own, fault in zip(self._gains, faults, strict=True)]
        rows += [(0.0, _OFFSET[0] * (not kind.is_voltmeter), _OFFSET[1]) for kind in kinds]
        spreads = still * [setting.spread for setting in self._params.settings]
        rows += [(0.0, spread, _STILL_OFF) for spread in spreads]
        prior = Prior(*np.array(rows).T)
        return replace(prior, slab=np.maximum(prior.slab, prior.spike))
