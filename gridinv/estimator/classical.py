"""The method `wls`: weighted least squares on the grid as it normally is."""

import numpy as np

from gridinv.errors import OptionError
from gridinv.estimator.answer import Answer
from gridinv.estimator.knowledge import Knowledge
from gridinv.estimator.regimes import broad_regime
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls import WLS


class ClassicalEngine:
    """Implements `Engine`, with each load's mean and spread as pseudo-measurements."""

    def __init__(self, knowledge: Knowledge) -> None:
        usual = broad_regime(knowledge.grid)
        meters = Meters(Network(knowledge.grid), knowledge.sensors)
        self._wls = WLS(meters, usual.mean, usual.spread)

    def solve(self, readings: Reals, phase: Indices | None = None) -> Answer:
        if phase is not None:
            raise OptionError("The method wls infers no switch or tap, so it cannot smooth them.")
        fit = self._wls.solve(readings, robust=True)
        parts = [fit.vm_pu, fit.va_degree, fit.supplied.real, fit.supplied.imag, fit.y]
        rows, sensors = np.nonzero(fit.rejected)
        return Answer(
            targets=np.hstack(parts),
            spread=np.hstack([fit.vm_std_pu, fit.va_std_degree]),
            evidence=np.zeros((len(readings), 1)),
            state=np.zeros(len(readings), dtype=int),
            settings=np.zeros((len(readings), 0)),
            solved=fit.solved,
            fits=fit.fits,
            robust=fit.rejected.any(1) | ~fit.fits,
            struck=(rows, sensors),
            x=fit.x,
        )

    def flipped(self, readings: Reals) -> tuple[list[int], bool]:
        """None are looked for: the robust solver rejects them, and the reason names the sign."""
        return [], False
