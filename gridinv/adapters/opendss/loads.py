"""Loads, solar, generators and storage: their ports, power and voltage response."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element, Point, phasors
from gridinv.adapters.opendss.levels import PHASES
from gridinv.errors import listing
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
FIXED_Q = (6, 7)
_ADMITTANCE_MODE = 2
_USUAL_VMINPU = 0.95
DEAD_PU = 0.05
"""An element that sees less than this has no supply."""
# A rated voltage is odd beyond this factor from its bus's. 208 V on 240 V is within it.
_ODD_RATING = 1.25


@dataclass(frozen=True)
class Draw:
    """What an element draws at one of its ports.

    Attributes:
        rated_kv: The voltage across the port at which it draws `power`, in MW and Mvar.
        share: As `Load.usual_share`.
    """

    element: Element
    port: tuple[Point, Point]
    rated_kv: float
    power: complex
    response: VoltageResponse | None
    share: float = 1.0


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
    ends, kv = rated_ports(circuit, element)
    response: VoltageResponse | None
    vm = [abs(solved.get(a, 0) - solved.get(b, 0)) / base_kv for a, b in ends]
    if element.kind == "load":
        power, response = _load(circuit, element, kv / base_kv)
        shares = [_usual_share(power, response, own) for own in vm]
    else:
        response = _generator_response(circuit, element, kv / base_kv)
        power = _generator_power(circuit, element, response, np.array(vm), solved)
        shares = [1.0] * len(ends)
    pairs = zip(ends, shares, strict=True)
    return [Draw(element, port, kv, power / 1e3, response, share) for port, share in pairs]


def _usual_share(power: complex, response: VoltageResponse, vm: float) -> float:
    """Below `vminpu`, the share of its power that a load draws. An impedance has that limit too."""
    lowest = response.band[0] if response.band else _USUAL_VMINPU
    if not power or not DEAD_PU < vm < lowest * response.rated_pu:
        return 1.0
    return min(abs(response.drawn(np.array([power]), np.array([vm])).item() / power), 1.0)


def rated_ports(circuit: Circuit, element: Element) -> tuple[list[tuple[Point, Point]], float]:
    """An element's ports, and the kV that each is rated for."""
    connection, kv = circuit.texts(element, "conn", "kv")
    delta = connection == "delta"
    return ports(element, delta=delta), float(kv) / (1 if delta or element.phases == 1 else sqrt(3))


def odd_ratings(circuit: Circuit, draws: list[Draw], bases: dict[str, float]) -> list[str]:
    """A note on the elements whose kV is far from the voltage across them, if there are any."""
    rated = {draw.element: (draw.port, draw.rated_kv) for draw in draws}
    for bank in (e for e in circuit.elements if e.kind == "capacitor" and e.steps):
        in_wye = len(bank.terminals) > 1
        to_ground = not any(number for _, number in bank.points[bank.width :])
        if to_ground and circuit.is_given(bank, "kvar"):
            port = bank.points[0], bank.points[bank.width if in_wye else 1]
            rated[bank] = port, rated_ports(circuit, bank)[1]
    odd = []
    for element, (port, kv) in rated.items():
        between_lines = all(number in PHASES for _, number in port)
        seen = [bases[port[0][0]] * span for span in ((sqrt(3), 2) if between_lines else (1,))]
        if not any(kv / _ODD_RATING < own < kv * _ODD_RATING for own in seen):
            filed = circuit.number(element, "kv")
            odd.append(f"{element} ({filed:.4g} kV for {filed * seen[0] / kv:.4g})")
    note = (
        f"The rated voltage does not suit the bus at {listing(odd)}. OpenDSS may then give such an "
        "element a power far from its rated one, and so does gridinv. Correct its kV or its bus."
    )
    return [note] if odd else []


def rated_kw(circuit: Circuit, element: Element) -> float:
    """The most that a generator or a store can feed, whatever it is set to. 0 for a load."""
    if element.kind == "pvsystem":
        pmpp, percent, kva = circuit.numbers(element, "pmpp", "%pmpp", "kva")
        return min(pmpp * (percent or 100) / 100, kva)
    if element.kind == "storage":
        return min(circuit.numbers(element, "kwrated", "kva"))
    if element.kind == "generator":
        kw, kva = circuit.numbers(element, "kw", "kva")
        return max(abs(kw), kva * any(circuit.is_given(element, n) for n in ("kva", "mva")))
    return 0.0


def load_model(circuit: Circuit, load: Element) -> int:
    all_impedance = circuit.dss.Solution.LoadModel() == _ADMITTANCE_MODE
    return 2 if all_impedance else int(circuit.number(load, "model"))


def _load(circuit: Circuit, load: Element, rated_pu: float) -> tuple[complex, VoltageResponse]:
    model = load_model(circuit, load)
    *numbers, status = circuit.texts(load, "kw", "kvar", "vlowpu", "vminpu", "vmaxpu", "status")
    kw, kvar, low, lowest, highest = map(float, numbers)
    scale = circuit.dss.Solution.LoadMult() if status == "variable" else 1
    cutoff = 0.0
    if model == 4:
        p, q = (((1.0, power),) for power in circuit.numbers(load, "cvrwatts", "cvrvars"))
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
    ramp = model not in FIXED_Q
    response = VoltageResponse(*terms, rated_pu, band, edge, low, ramp, cutoff)
    return complex(kw * scale, kvar * (1 if model in FIXED_Q else scale)) / load.phases, response


def _generator_response(
    circuit: Circuit, element: Element, rated_pu: float
) -> VoltageResponse | None:
    """Other models, such as one that holds a voltage, keep the power that they settled on."""
    model = int(circuit.number(element, "model"))
    band = (circuit.number(element, "vminpu"), circuit.number(element, "vmaxpu"))
    return VoltageResponse(*_MODELS[model], rated_pu, band) if model in (1, 2) else None


def _generator_power(
    circuit: Circuit,
    element: Element,
    response: VoltageResponse | None,
    vm: np.ndarray,
    solved: dict[Point, complex],
) -> complex:
    """A port's kW and kvar at rated voltage, after every limit and control that OpenDSS applies."""
    if vm.max(initial=0) < DEAD_PU:
        kw = circuit.number(element, "pmpp" if element.kind == "pvsystem" else "kw")
        return -kw / element.phases
    kv = [solved.get(point, 0) for point in element.points]
    drawn = complex(np.vdot(phasors(circuit.select(element).Currents()), kv))
    return drawn / (
        response.drawn(np.ones(len(vm), complex), vm).real.sum() if response else len(vm)
    )
