"""How well an impedance matrix explains a history.

With v the bursts of voltage and c those of current, as [Re; Im],

    v = −A c + e,    A = `real_form`(Z),    e ~ N(0, Σ).

e holds all that no meter measures: each source's wander and unbalance, the homes with no meter, and
the voltmeters' noise. Σ is a few hidden factors plus a diagonal, and is learned with A. Whatever
moves many voltages together is thus discounted, and differences between meters decide.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Phasors, Reals
from gridinv.recovery.tree import real_form


class SunResponse(NamedTuple):
    """Volts and amperes that follow v = −Re(Z c) + e, where e has the precision `weight`."""

    volts: Reals
    amps: Phasors
    weight: Reals


@dataclass(frozen=True, eq=False)
class Likelihood:
    """−2 log likelihood as a quadratic in A: ⟨A, W A S + own(A)⟩ − 2 ⟨B, A⟩.

    Attributes:
        weight: W, the mean over the snapshots of Σ⁻¹.
        scatter: S = Σₜ c cᵀ.
        own: (meters, 2, 2). A meter's volts and amperes go missing together, so its own impedance
            has this much more curvature than W and S say.
        pull: B.
        sun: A further term, which only the fit of the impedances uses.
    """

    weight: Reals
    scatter: Reals
    own: Reals
    pull: Reals
    sun: SunResponse

    def curvature(self, a: Reals) -> Reals:
        product, k = self.weight @ a @ self.scatter, np.arange(len(a))
        diagonal = a.reshape(len(a), 2, -1)[k, :, k]
        product.reshape(len(a), 2, -1)[k, :, k] += np.einsum("kij,kj->ki", self.own, diagonal)
        return product

    def descent(self, z: Phasors) -> Reals:
        """Minus half the cost's gradient in A."""
        return self.pull - self.curvature(real_form(z))

    @cached_property
    def complex_scatters(self) -> tuple[Phasors, Phasors]:
        """Σ c cᵀ and Σ c cᴴ of the complex currents."""
        (rr, ri), (ir, ii) = (np.hsplit(half, 2) for half in np.vsplit(self.scatter, 2))
        return rr - ii + 1j * (ri + ir), rr + ii + 1j * (ir - ri)
