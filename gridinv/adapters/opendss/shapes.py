"""The load shapes that a script defines, and the profiles that they give its elements."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element
from gridinv.adapters.opendss.engine import engine
from gridinv.adapters.opendss.loads import FIXED_Q, load_model, rated_kw
from gridinv.adapters.opendss.script import Script
from gridinv.errors import listing
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Profile

# A shape with uneven hours is put on even steps that meet them all, if so many do.
_MOST_STEPS = 35_040
# An inverter whose limit is less than this multiple of its power is at that limit.
_AT_LIMIT = 1.001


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
        p, q: The factors on the shape's two multipliers.
        q_as_p: Q keeps its ratio to P, as the shape says nothing of it.
        q_fixed: The load model holds Q.
        least, most: An inverter cuts out below the first multiple, and stops at the second.
    """

    shape: str
    p: float = 1.0
    q: float = 1.0
    q_as_p: bool = False
    q_fixed: bool = False
    least: float = -np.inf
    most: float = np.inf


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
        empty = [self._label(name) for name, shape in self._shapes.items() if shape is None]
        return [f"These load shapes have no usable values: {listing(empty)}."] if empty else []

    def find(self, element: Element, kva: complex) -> Profile | None:
        """`kva` is the `Load.base` of all its ports together, in kW and kvar."""
        name = next(filter(None, self._circuit.texts(element, "yearly", "daily")), "")
        if name and name not in self._shapes:
            self._shapes[name] = _read(self._circuit.dss, name)
        shape = self._shapes.get(name)
        use = self._use(element, name, shape, kva) if shape and kva.real else None
        if not (shape and use):
            return None
        if use not in self._made:
            p = np.minimum(use.p * shape.p, use.most)
            p[p < use.least] = 0
            q = np.ones_like(p) if use.q_fixed else p if use.q_as_p else use.q * shape.q
            self._count[name] += 1
            label = self._label(name) + (f" ({element})" if self._count[name] > 1 else "")
            self._made[use] = Profile(label, shape.step_s, p, q)
        return self._made[use]

    def _label(self, name: str) -> str:
        return self._circuit.script.element(f"loadshape.{name}")

    def _use(self, element: Element, name: str, shape: "_Shape", kva: complex) -> _Use | None:
        circuit = self._circuit
        if element.kind == "storage":
            follows = circuit.text(element, "dispmode") == "follow"
            factor = _rounded(-circuit.number(element, "kwrated") / kva.real)
            return _Use(name, factor, q_as_p=True) if follows else None
        if element.kind == "pvsystem":
            return self._solar(element, name, -kva.real)
        if circuit.text(element, "status") == "fixed":
            return None
        fixed = element.kind == "load" and load_model(circuit, element) in FIXED_Q
        if not shape.actual:
            return _Use(name, q_fixed=fixed)
        kva *= 1 if element.kind == "load" else -1
        by_factor = not shape.has_q and not circuit.is_given(element, "kvar")
        q = _rounded(1 / kva.imag) if shape.has_q and kva.imag else 0.0
        return _Use(name, _rounded(1 / kva.real), q, by_factor, fixed)

    def _solar(self, element: Element, name: str, kw: float) -> _Use:
        """The shape multiplies the irradiance, which is taken as 1 if the file's is 0."""
        pmpp, sun, kva, cutout = self._circuit.numbers(
            element, "pmpp", "irradiance", "kva", "%cutout"
        )
        most = rated_kw(self._circuit, element) / kw
        # Below its limit the filed power has the efficiency in it, and is the better guide.
        factor = pmpp * (sun or 1) / kw if most < _AT_LIMIT else 1.0
        least = _rounded(cutout / 100 * kva / kw)
        return _Use(name, _rounded(factor), q_as_p=True, least=least, most=_rounded(most))


def _rounded(factor: float) -> float:
    """Like elements then share one profile."""
    return float(f"{factor:.5g}")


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
    p, q = (np.interp(even, np.r_[0, hours], np.r_[own[-1], own]) for own in (p, q if has_q else p))
    if not np.isfinite([p, q]).all():
        return None
    return _Shape(round(3600 * float(period), 3) / count, p, q, has_q, bool(shapes.UseActual()))
