"""Loads, solar, generators and storage: their ports, power and voltage response."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element, Point, phasors
from gridinv.physics.response import Terms, VoltageResponse

_POWER: Terms = ((1.0, 0.0),)
_CURRENT: Terms = ((1.0, 1.0),)
_IMPEDANCE: Terms = ((1.0, 2.0),)
# P and Q for OpenDSS's load models. Models 4 and 8 give their own terms.
_MODELS = {
    1: (_POWER, _POWER),
    2: (_IMPEDANCE, _IMPEDANCE),
    3: (_POWER, _IMPEDANCE),
    5: (_CURRENT, _CURRENT),
    6: (_POWER, _POWER),
    7: (_POWER, _IMPEDANCE),
}
_FIXED_Q = (6, 7)
_ADMITTANCE_MODE = 2
# An inverter that sees less than this has no supply.
_DEAD_PU = 0.05


@dataclass(frozen=True)
class Draw:
    """What an element draws at one of its ports.

    Attributes:
        rated_kv: The voltage across the port at which it draws `power`, in MW and Mvar.
    """

    element: Element
    port: tuple[Point, Point]
    rated_kv: float
    power: complex
    response: VoltageResponse | None


def ports(element: Element, *, delta: bool) -> list[tuple[Point, Point]]:
    """The two ends of each phase. In wye, the last conductor is the neutral."""
    points = element.points
    pairs = [
        (points[k], points[(k + 1) % element.width if delta else -1]) for k in range(element.phases)
    ]
    return [(a, b) if 0 < a[1] <= 3 or not b[1] else (b, a) for a, b in pairs if a != b]


def draws(
    circuit: Circuit, element: Element, base_kv: float, solved: dict[Point, complex]
) -> list[Draw]:
    """Split an element into its ports. `solved` holds OpenDSS's voltages, in kV."""
    delta = circuit.text(element, "conn") == "delta"
    kv = circuit.number(element, "kv") / (1 if delta or element.phases == 1 else sqrt(3))
    ends = ports(element, delta=delta)
    response: VoltageResponse | None
    if element.kind == "load":
        power, response = _load(circuit, element, kv / base_kv)
    else:
        response = _generator_response(circuit, element, kv / base_kv)
        vm = np.array([abs(solved.get(a, 0) - solved.get(b, 0)) for a, b in ends]) / base_kv
        power = _generator_power(circuit, element, response, vm)
    return [Draw(element, port, kv, power / element.phases / 1e3, response) for port in ends]


def load_model(circuit: Circuit, load: Element) -> int:
    all_impedance = circuit.dss.Solution.LoadModel() == _ADMITTANCE_MODE
    return 2 if all_impedance else int(circuit.number(load, "model"))


def _load(circuit: Circuit, load: Element, rated_pu: float) -> tuple[complex, VoltageResponse]:
    model = load_model(circuit, load)
    kw, kvar, low, lowest, highest = (
        circuit.number(load, name) for name in ("kw", "kvar", "vlowpu", "vminpu", "vmaxpu")
    )
    scale = circuit.dss.Solution.LoadMult() if circuit.text(load, "status") == "variable" else 1
    cutoff = 0.0
    if model == 4:
        p, q = (((1.0, circuit.number(load, name)),) for name in ("cvrwatts", "cvrvars"))
        terms: tuple[Terms, Terms] = (p, q)
    elif model == 8:
        *shares, cutoff = (float(word) for word in circuit.array(load, "zipv"))
        exponents = (2.0, 1.0, 0.0)
        terms = (
            tuple(zip(shares[:3], exponents, strict=True)),
            tuple(zip(shares[3:], exponents, strict=True)),
        )
    else:
        terms = _MODELS[model]
    edge = {3: _MODELS[1], 4: _MODELS[1], 6: _MODELS[7]}.get(model)
    band = None if model == 2 else (lowest, highest)
    ramp = model not in _FIXED_Q
    response = VoltageResponse(*terms, rated_pu, band, edge, low, ramp, cutoff)
    return complex(kw * scale, kvar * (1 if model in _FIXED_Q else scale)), response


def _generator_response(
    circuit: Circuit, element: Element, rated_pu: float
) -> VoltageResponse | None:
    """Other models, such as one that holds a voltage, keep the power that they settled on."""
    model = int(circuit.number(element, "model"))
    band = (circuit.number(element, "vminpu"), circuit.number(element, "vmaxpu"))
    return VoltageResponse(*_MODELS[model], rated_pu, band) if model in (1, 2) else None


def _generator_power(
    circuit: Circuit, element: Element, response: VoltageResponse | None, vm: np.ndarray
) -> complex:
    """The kW and kvar at rated voltage, after every limit and control that OpenDSS applies."""
    if vm.max(initial=0) < _DEAD_PU:
        return -circuit.number(element, "pmpp" if element.kind == "pvsystem" else "kw")
    drawn = complex(phasors(circuit.select(element).Powers()).sum())
    return drawn / response.drawn(np.ones(len(vm), complex), vm).real.mean() if response else drawn
