"""The reactive power that comes with new active power: a power factor, or a volt-var curve."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gridinv.errors import OptionError
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.response import VoltageResponse

IEEE_1547 = ((0.92, 0.44), (0.98, 0.0), (1.02, 0.0), (1.08, -0.44))
"""The default curve of IEEE 1547-2018, category B."""
_HIGHEST_PU = 2.0


@dataclass(frozen=True)
class VoltVar(VoltageResponse):
    """Constant active power. The reactive power fed is the curve's share of Im(power)."""

    curve: tuple[tuple[float, float], ...] = IEEE_1547

    def drawn(self, power: Phasors, vm: Reals) -> Phasors:
        volts, shares = np.transpose(self.curve)
        return power.real - 1j * power.imag * np.interp(vm / self.rated_pu, volts, shares)


@dataclass(frozen=True)
class Inverter:
    """How new plant or load sets its reactive power.

    Attributes:
        absorbs: The Mvar drawn with each MW, in either direction.
        curve: Pairs of a voltage in pu and the Mvar fed for each MW of rating, or none.
    """

    absorbs: float = 0.0
    curve: tuple[tuple[float, float], ...] = ()

    @classmethod
    def of(cls, power_factor: float, volt_var: Any) -> "Inverter":
        if not isinstance(power_factor, Real) or not 0 < abs(power_factor) <= 1:
            raise OptionError(
                f"The power factor cannot be {power_factor!r}. Give one such as 0.95 to absorb "
                "reactive power, or -0.95 to feed it."
            )
        if volt_var is None or volt_var is False:
            return cls(float(np.sqrt(1 - power_factor**2) / power_factor))
        if abs(power_factor) != 1:
            raise OptionError("Give a power factor or a volt-var curve, and not both.")
        try:
            curve = tuple(
                (float(v), float(q)) for v, q in (IEEE_1547 if volt_var is True else volt_var)
            )
            volts, shares = np.transpose(curve)
            usable = (np.diff([0, *volts, _HIGHEST_PU]) > 0).all() and (abs(shares) <= 1).all()
        except (TypeError, ValueError):
            usable = False
        if not usable:
            raise OptionError(
                f"The volt-var curve {volt_var!r} cannot be used. Give rising voltages in pu, each "
                f"with the share of the rating that is fed as reactive power: {IEEE_1547}."
            )
        return cls(curve=curve)

    def response(self, span: float) -> VoltageResponse | None:
        """That of a port whose nominal voltage is `span`."""
        return VoltVar((), (), span, curve=self.curve) if self.curve else None

    def setting(self, share: Reals) -> Phasors:
        """The power to set for 1 MW of rating, of which `share` is drawn."""
        return share + 1j * (1 if self.curve else self.absorbs * np.abs(share))

    def drawn(self, share: Reals, vm_pu: float) -> Phasors:
        """The power that then flows at this voltage."""
        response, power = self.response(1), self.setting(share)
        return response.drawn(power, np.full(len(share), vm_pu)) if response else power
