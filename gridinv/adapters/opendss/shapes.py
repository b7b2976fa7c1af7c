"""The load shapes that a script defines, and the profiles that they give its elements."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element
from gridinv.adapters.opendss.definitions import Definitions
from gridinv.adapters.opendss.engine import engine
from gridinv.adapters.opendss.inverters import Inverter, reactive_ratio
from gridinv.adapters.opendss.loads import FIXED_Q, load_model
from gridinv.adapters.opendss.script import Script
from gridinv.adapters.opendss.syntax import quoted
from gridinv.errors import listing
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.grid import Profile

# A shape with uneven hours is put on even steps that meet them all, if so many do.
_MOST_STEPS = 35_040
_NOTHING = 1e-4  # of a power: what a solution's rounding leaves
_GENERATORS_FIXED_Q = (3, 4, 5)  # the first holds a voltage, and keeps the Q that it settled on
_UNFOLLOWED = {
    "vsource": ("yearly", "daily", "duty"),
    "load": ("duty", "cvrcurve"),
    "generator": ("duty", "dispvalue"),
    "pvsystem": ("duty", "tyearly", "tdaily", "%pminnovars", "%pminkvarmax"),
    "storage": ("duty",),
}


def daily_shapes(path: Path, periods: int) -> Reals:
    """(shapes, periods): the mean multiplier of each one-day shape in each period of the day.

    Shapes that are coarser than the periods, or are in kW, are left out.
    """
    found = []
    with engine(path) as dss:
        Script(dss, path)
        for name in dss.LoadShape.AllNames():
            dss.LoadShape.Name(name)
            values = np.array(dss.LoadShape.PMult())
            a_day = np.isclose(len(values) * dss.LoadShape.HrInterval(), 24)
            if a_day and len(values) % periods == 0 and not dss.LoadShape.UseActual():
                found.append(values.reshape(periods, -1).mean(1))
    return np.reshape(found, (-1, periods))


@dataclass(frozen=True)
class _Use:
    """How an element turns a shape into multiples of its `Load.base`.

    Attributes:
        p, q: The factors on the shape's two multipliers, or on the inverter's P and Q.
        q_per_p: The factor on the first multiplier, which gives Q wherever the second is 0.
        q_fixed: The element's model holds Q.
    """

    shape: str
    p: float = 1.0
    q: float = 1.0
    q_per_p: float = 0.0
    q_fixed: bool = False
    inverter: Inverter | None = None

    def multiples(self, shape: "_Shape") -> tuple[Reals, Reals]:
        if self.inverter:
            fed = self.inverter.fed(shape.p)
            return self.p * fed.real, self.q * fed.imag
        q = np.where(self.q * shape.q, self.q * shape.q, self.q_per_p * shape.p)
        return self.p * shape.p, np.ones_like(q) if self.q_fixed else q


class Profiles:
    """The profile of each element: its yearly shape, or else its daily one."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit
        self._made: dict[_Use, Profile] = {}
        self._shapes: dict[str, _Shape | None] = {}
        self._count: Counter[str] = Counter()

    @property
    def used(self) -> tuple[Profile, ...]:
        return tuple(self._made.values())

    @property
    def notes(self) -> list[str]:
        definitions = self._circuit.script.definitions
        findings = {
            "These load shapes have no usable values": [
                self._label(name) for name, shape in self._shapes.items() if shape is None
            ],
            "These settings act only in OpenDSS's runs through time, and are not followed": [
                f"{name} of {element}"
                for element in self._circuit.elements
                for name in self._unfollowed(element, definitions)
            ],
        }
        return [f"{what}: {listing(names)}." for what, names in findings.items() if names]

    @staticmethod
    def _unfollowed(element: Element, definitions: Definitions) -> list[str]:
        if element.kind not in _UNFOLLOWED:
            return []
        given = {name: value for name, value in definitions.of(element.key) if value != "none"}
        names = [name for name in _UNFOLLOWED[element.kind] if name in given]
        has_shape = "yearly" in given or "daily" in given
        if element.kind == "storage" and has_shape and given.get("dispmode", "d")[0] != "f":
            names.append("the shape")
        return [name for name in names if name != "duty" or not has_shape]

    def find(self, element: Element, kva: complex) -> tuple[Profile | None, complex]:
        """Its profile, and the kW and kvar that this multiplies.

        Those are `kva`, the `Load.base` of all its ports together. But where the element has no P
        or no Q in the normal state, and its shape gives it some, they are the shape's peak.
        """
        name = next(filter(None, self._circuit.texts(element, "yearly", "daily")), "")
        if name and name not in self._shapes:
            self._shapes[name] = _read(self._circuit.dss, name)
        shape = self._shapes.get(name)
        use, kva = self._use(element, name, shape, kva) if shape else (None, kva)
        if not (shape and use and kva):
            return None, kva
        if use not in self._made:
            self._count[name] += 1
            label = self._label(name) + (f" ({element})" if self._count[name] > 1 else "")
            self._made[use] = Profile(label, shape.step_s, *use.multiples(shape))
        return self._made[use], kva

    def _label(self, name: str) -> str:
        return self._circuit.script.element(f"loadshape.{name}")

    def _use(
        self, element: Element, name: str, shape: "_Shape", kva: complex
    ) -> tuple[_Use | None, complex]:
        circuit = self._circuit
        if element.kind == "storage":
            follows = circuit.text(element, "dispmode") == "follow" and kva.real
            factor = _over(-circuit.number(element, "kwrated"), kva.real)
            return _Use(name, factor, 0.0, factor) if follows else None, kva
        if element.kind == "pvsystem":
            inverter, size = Inverter.of(circuit, element), -circuit.number(element, "kva")
            kva = _filled(kva, size * inverter.fed(np.ones(1)))
            return _Use(name, _over(size, kva.real), _over(size, kva.imag), inverter=inverter), kva
        if circuit.text(element, "status") == "fixed":
            return None, kva
        if element.kind == "load":
            sign, fixed = 1, load_model(circuit, element) in FIXED_Q
        else:
            sign, fixed = -1, int(circuit.number(element, "model")) in _GENERATORS_FIXED_Q
        if not shape.actual:
            return _Use(name, q_fixed=fixed), kva
        ratio = self._reactive_ratio(element)
        kvar = np.where(shape.has_q * shape.q, shape.q, ratio * shape.p)
        kva = _filled(kva, sign * (shape.p + 1j * kvar * (not fixed)))
        factors = _over(sign, kva.real), _over(sign * shape.has_q, kva.imag)
        return _Use(name, *factors, _over(sign * ratio, kva.imag), fixed), kva

    def _reactive_ratio(self, element: Element) -> float:
        """Q over P under a shape in kW. Only a load whose power factor is given has any."""
        name, _ = self._circuit.script.definitions.last(element.key, "pf", "kvar")
        by_factor = element.kind == "load" and name == "pf"
        return reactive_ratio(self._circuit.number(element, "pf")) if by_factor else 0.0


def _over(factor: float, base: float) -> float:
    """Rounded, so that like elements share one profile."""
    return float(f"{factor / base:.6g}") if base else 0.0


def _filled(kva: complex, powers: Phasors) -> complex:
    """With the peak of `powers` in place of a P or a Q that is nothing beside it."""
    parts = []
    for own, values in ((kva.real, powers.real), (kva.imag, powers.imag)):
        peak = values[np.abs(values).argmax()]
        parts.append(own if abs(own) > _NOTHING * abs(peak) else peak)
    return complex(*parts)


class _Shape(NamedTuple):
    """Multipliers at even steps from midnight. If `actual`, they are kW and kvar."""

    step_s: float
    p: Reals
    q: Reals
    has_q: bool
    actual: bool


def _read(dss: Any, name: str) -> _Shape | None:
    """OpenDSS puts the first value at the end of the first step, and so the last at midnight."""
    shapes = dss.LoadShape
    shapes.Name(name)
    p, q, step = np.array(shapes.PMult()), np.array(shapes.QMult()), shapes.HrInterval()
    has_q = len(q) == len(p) and bool(q.any() or len(q) > 1)
    hours = step * np.arange(1, len(p) + 1) if step else np.array(shapes.TimeArray())
    if not len(p) == len(hours) == shapes.Npts() or not hours[-1] > 0:
        return None
    period, common_s = hours[-1], max(np.gcd.reduce(np.rint(3600 * hours).astype(int)), 1)
    count = len(p) if step else int(np.clip(round(3600 * period / common_s), 1, _MOST_STEPS))
    even = period / count * np.r_[count, 1:count]
    dss.Text.Command(f"? {quoted(f'loadshape.{name}.interpolation')}")
    if not step and dss.Text.Result().lower() == "edge":  # each value holds until the next
        even = np.r_[0, hours][np.searchsorted(hours, even + 1e-9)]
    p, q = (np.interp(even, np.r_[0, hours], np.r_[own[-1], own]) for own in (p, q if has_q else p))
    if not np.isfinite([p, q]).all():
        return None
    return _Shape(round(3600 * float(period), 3) / count, p, q, has_q, bool(shapes.UseActual()))
