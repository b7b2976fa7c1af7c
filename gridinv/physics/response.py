"""How a load's power varies with its voltage.

Only the power flow uses this. An estimator solves for the power that was in fact drawn.
"""

from dataclasses import dataclass

from gridinv.physics.arrays import Phasors, Reals


@dataclass(frozen=True)
class VoltageResponse:
    """P = P₀ Σ share · u^exponent, and likewise Q, where u = |v| / rated_pu.

    Attributes:
        p, q: Pairs of (share, exponent). The exponent is 0 for constant power, 1 for constant
            current and 2 for constant impedance.
    """

    p: tuple[tuple[float, float], ...]
    q: tuple[tuple[float, float], ...]
    rated_pu: float = 1.0

    def drawn(self, power: Phasors, vm: Reals) -> Phasors:
        """The power drawn at the port voltage `vm` by loads that draw `power` when rated."""
        u = vm / self.rated_pu
        p, q = (sum(share * u**exponent for share, exponent in part) for part in (self.p, self.q))
        return power.real * p + 1j * power.imag * q
