"""The power that a PVSystem feeds at each value of its load shape."""

from contextlib import suppress
from dataclasses import dataclass
from math import acos, copysign, tan

import numpy as np
import scipy  # which loads its parts when they are first used

from gridinv.adapters.opendss.circuit import Circuit, Element
from gridinv.physics.arrays import Phasors, Reals

_Curve = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Inverter:
    """Its settings, with powers per unit of its kVA, so that like ones are equal.

    Attributes:
        panel: The direct power where the shape is 1. An irradiance of 0 is taken as 1.
        cut_in, cut_out: It starts when that power reaches the first, and stops below the second.
        most: Its limit on active power.
        q, q_per_p: The reactive power that it is set to, as one of the two.
        q_range: Its limits on reactive power.
        q_when_off: It gives reactive power while it has stopped.
        keeps: What it keeps at its kVA: `p`, `q` or `pf`.
    """

    panel: float
    cut_in: float
    cut_out: float
    most: float
    efficiency: _Curve
    q: float
    q_per_p: float
    q_range: tuple[float, float]
    q_when_off: bool
    keeps: str

    @classmethod
    def of(cls, circuit: Circuit, plant: Element) -> "Inverter":
        kva, pmpp, sun, share, degrees, pf = circuit.numbers(
            plant, "kva", "pmpp", "irradiance", "%pmpp", "temperature", "pf"
        )
        efficiency, derating, follows, watts, factor = circuit.texts(
            plant, "effcurve", "p-tcurve", "varfollowinverter", "wattpriority", "pfpriority"
        )
        kvar, fed, drawn = circuit.numbers(plant, "kvar", "kvarmax", "kvarmaxabs")
        name, text = circuit.script.definitions.last(plant.key, "pf", "kvar")
        if by_kvar := name == "kvar":
            with suppress(ValueError):  # OpenDSS tells only what its limits leave of it
                kvar = float(text)
        cut_in, cut_out = circuit.numbers(plant, "%cutin", "%cutout")
        panel = pmpp * (sun or 1) * float(_value(_curve(circuit, derating), np.array(degrees)))
        return cls(
            panel / kva,
            cut_in / 100,
            cut_out / 100,
            pmpp * (share or 100) / 100 / kva,
            _curve(circuit, efficiency),
            kvar / kva if by_kvar else 0.0,
            0.0 if by_kvar else reactive_ratio(pf),
            (-drawn / kva, fed / kva),
            follows == "no",
            "pf" if factor == "yes" else "p" if watts == "yes" else "q",
        )

    def fed(self, shape: Reals) -> Phasors:
        """P + jQ at each step of a shape that repeats."""
        panel = self.panel * shape
        decided = np.flatnonzero((panel >= self.cut_in) | (panel < self.cut_out))
        last = np.searchsorted(decided, np.arange(len(panel)), side="right") - 1
        on = panel[decided[last] if len(decided) else slice(None)] >= self.cut_out
        p = on * np.minimum(panel * _value(self.efficiency, panel), self.most)
        q = np.clip(self.q + self.q_per_p * p, *self.q_range) * (on | self.q_when_off)
        if self.keeps == "pf":
            return (p + 1j * q) / np.maximum(np.hypot(p, q), 1)
        if self.keeps == "p":
            p = np.minimum(p, 1)
            return p + 1j * np.copysign(np.minimum(np.abs(q), np.sqrt(1 - p**2)), q)
        q = np.clip(q, -1, 1)
        return np.minimum(p, np.sqrt(1 - q**2)) + 1j * q


def reactive_ratio(power_factor: float) -> float:
    """Q over P. It has the sign of the power factor."""
    return copysign(tan(acos(min(abs(power_factor), 1))), power_factor)


def _curve(circuit: Circuit, name: str) -> _Curve:
    """An XYCurve's points. With no name it is 1 everywhere."""
    if not name:
        return (0.0,), (1.0,)
    curves = circuit.dss.XYCurves
    curves.Name(name)
    x, first = np.unique(curves.XArray(), return_index=True)
    return tuple(x.tolist()), tuple(np.array(curves.YArray())[first].tolist())


def _value(curve: _Curve, x: Reals) -> Reals:
    """On straight lines between the points, which go on beyond the ends."""
    if len(curve[0]) < 2:
        return np.full(x.shape, curve[1][0])
    return np.asarray(scipy.interpolate.make_interp_spline(*curve, k=1)(x))
