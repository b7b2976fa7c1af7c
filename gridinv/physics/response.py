"""How a load's power varies with its voltage.

Only the power flow uses this. An estimator solves for the power that was in fact drawn.
"""

from dataclasses import dataclass

import numpy as np

from gridinv.physics.arrays import Phasors, Reals

Terms = tuple[tuple[float, float], ...]
"""Pairs of (share, exponent). The exponent is 0 for constant power, 1 for constant current and 2
for constant impedance."""

# How sharply a load drops out at its cutoff, per unit of voltage. The figure is OpenDSS's.
_CUTOFF_SLOPE = 500


@dataclass(frozen=True)
class VoltageResponse:
    """P = P₀ Σ share · u^exponent, and likewise Q, where u = |v| / rated_pu.

    The other attributes give OpenDSS's behaviour at abnormal voltages, all in terms of u.

    Attributes:
        band: The formula holds between these limits. Beyond one, the load is the impedance that
            it was at that limit.
        edge: The terms of P and Q that give that impedance, if they are not `p` and `q`.
        low: Below this, the load is the impedance that it is at its rated voltage.
        ramp: From `low` up to the band, the current rises in a straight line instead.
        cutoff: Around this, the load drops out.
    """

    p: Terms
    q: Terms
    rated_pu: float = 1.0
    band: tuple[float, float] | None = None
    edge: tuple[Terms, Terms] | None = None
    low: float = 0.0
    ramp: bool = False
    cutoff: float = 0.0

    def drawn(self, power: Phasors, vm: Reals) -> Phasors:
        """The power drawn at the port voltage `vm` by loads that draw `power` when rated."""
        u = vm / self.rated_pu
        edge_p, edge_q = self.edge or (self.p, self.q)
        p, q = self._factor(self.p, edge_p, u), self._factor(self.q, edge_q, u)
        return np.asarray(power.real * p + 1j * power.imag * q, dtype=complex)

    def _factor(self, terms: Terms, edge: Terms, u: Reals) -> Reals:
        factor = _total(terms, u)
        if self.band is not None:
            outside = (u <= max(self.band[0], self.low)) | (u > self.band[1])
            if outside.any():
                factor[outside] = self._abnormal(edge, u[outside], *self.band)
        if self.cutoff:
            connected = (1 + np.tanh(_CUTOFF_SLOPE * (u - self.cutoff))) / 2
            factor *= np.where(u > self.low, connected, 1)
        return factor

    def _abnormal(self, edge: Terms, u: Reals, lowest: float, highest: float) -> Reals:
        limit = np.clip(u, lowest, highest)
        factor = _total(edge, limit) * (u / limit) ** 2
        if self.ramp and lowest > self.low:
            start = self.low * sum(share for share, _ in edge)
            along = (u - self.low) / (lowest - self.low)
            current = start + along * (_total(edge, limit) / limit - start)
            factor = np.where(u <= lowest, u * current, factor)
        return np.where(u <= self.low, u**2, factor)


def _total(terms: Terms, u: Reals) -> Reals:
    return sum((share * u**exponent for share, exponent in terms), np.zeros(np.shape(u)))
