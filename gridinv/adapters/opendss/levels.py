"""Each bus's voltage base, and a ground reference for the parts that have none."""

from collections import defaultdict, deque
from math import pi, sin, sqrt

import networkx as nx
import numpy as np

from gridinv.adapters.opendss.circuit import LOADS, Circuit, Element, Point, phasors
from gridinv.errors import listing

PHASES = {1: "a", 2: "b", 3: "c"}
# A base that is off the equipment's rating by more than this factor belongs to another level:
# OpenDSS takes the nearest in its list, however far off that is.
_PLAUSIBLE = 1.9
# Windings whose ratings are this close, as a regulator's are, are on one level.
_SAME_LEVEL = 0.02
# With less admittance to ground than this, rounding decides a part's voltage to ground.
_FLOATING_PU = 1e-5
_TIE_PU = 0.01


def phase_name(number: int) -> str:
    """Nodes 1 to 3 are the phases, and node 4 is by custom the neutral."""
    return PHASES.get(number, "n" if number == 4 else f"n{number}")


def source_kv(circuit: Circuit, source: Element) -> float:
    """A source's voltage to ground at 1 pu."""
    span = 1 if source.phases == 1 else 2 * sin(pi / source.phases)
    return circuit.number(source, "basekv") / span


def winding_kv(circuit: Circuit, transformer: Element) -> list[float]:
    """The line-to-neutral voltage that each winding is rated for."""
    rated = []
    for kv, terminal in zip(circuit.array(transformer, "kvs"), transformer.terminals, strict=True):
        between_lines = sum(transformer.points[k][1] in PHASES for k in terminal) > 1
        rated.append(float(kv) / (sqrt(3) if between_lines else 1))
    return rated


def voltage_bases(circuit: Circuit) -> dict[str, float]:
    """Line-to-neutral kV by bus: the script's, or else that of the winding that feeds the bus."""
    given = _given_bases(circuit)
    links: dict[str, list[tuple[str, float | None]]] = defaultdict(list)
    queue: deque[tuple[str, float]] = deque()
    for element in circuit.elements:
        if element.kind == "vsource":
            queue.append((element.buses[0], source_kv(circuit, element)))
        is_transformer = element.kind == "transformer"
        rated = winding_kv(circuit, element) if is_transformer else [1.0] * len(element.buses)
        ends = list(zip(element.buses, rated, strict=True))
        for bus, here in ends:
            links[bus] += [(b, None if abs(kv / here - 1) < _SAME_LEVEL else kv) for b, kv in ends]
    bases: dict[str, float] = {}
    while queue:
        bus, expected = queue.popleft()
        if bus not in bases:
            plausible = 1 / _PLAUSIBLE < given.get(bus, 0) / expected < _PLAUSIBLE
            bases[bus] = given[bus] if plausible else expected
            queue += [(other, kv or bases[bus]) for other, kv in links[bus]]
    if derived := [bus for bus in given if bus in bases and bases[bus] != given[bus]]:
        buses = listing(map(circuit.script.bus, derived))
        circuit.notes.append(
            f"The script sets no fitting voltage base at {buses}, so the rating of the source or "
            "transformer that feeds each is used."
        )
    unreached = next(iter(bases.values()), 1.0)  # such a bus is never live, so any base serves
    return {bus: bases.get(bus, unreached) for bus in links}


def _given_bases(circuit: Circuit) -> dict[str, float]:
    """OpenDSS's base, or 0, at each bus with a supply. At a dead bus its choice is arbitrary."""
    dss, given = circuit.dss, {}
    for k, bus in enumerate(dss.Circuit.AllBusNames()):
        dss.Circuit.SetActiveBusi(k)
        if np.abs(phasors(dss.Bus.Voltages())).max(initial=0) > 1:
            given[bus] = dss.Bus.kVBase()
    return given


def tie_floating_parts(circuit: Circuit, bases: dict[str, float]) -> None:
    """Hold the mean of the phases at zero, at the winding that feeds each ungrounded part.

    The tie is an admittance y·11ᵀ, which passes zero sequence only. The part has no other way to
    ground, so no current flows in it and no voltage between lines changes.
    """
    part = _galvanic_parts(circuit.elements)
    grounding: dict[int, complex] = defaultdict(complex)
    for element in circuit.elements:
        parts = np.array([part.get(point, -1) for point in element.points])
        for k in set(parts.tolist()) - {-1}:
            inside = parts == k
            if element.kind not in LOADS:
                kv = bases[element.points[inside.argmax()][0]]
                grounding[k] += element.siemens[inside][:, inside].sum() * kv**2
            elif -1 in parts:  # its current must find a way back, so a tie would not be idle
                grounding[k] = np.inf
    floating = {k for k, admittance in grounding.items() if abs(admittance) < _FLOATING_PU}
    for element in [e for e in circuit.elements if e.kind == "transformer"]:
        for bus, number in element.points:
            if (found := part.get((bus, number))) in floating:
                numbers = [n for n in PHASES if part.get((bus, n)) == found]
                floating.remove(found)
                if len(numbers) > 1:
                    _tie(circuit, bus, numbers, _TIE_PU / bases[bus] ** 2)


def _galvanic_parts(elements: list[Element]) -> dict[Point, int]:
    """A number for each node, the same for nodes on one side of the transformers."""
    graph = nx.Graph()
    for element in elements:
        whole = [range(len(element.points))]
        for group in element.terminals if element.kind == "transformer" else whole:
            if points := [element.points[k] for k in group if element.points[k][1]]:
                nx.add_path(graph, points)
    return {point: k for k, part in enumerate(nx.connected_components(graph)) for point in part}


def _tie(circuit: Circuit, bus: str, numbers: list[int], siemens: float) -> None:
    microfarad = 1e6 * siemens / (2 * pi * circuit.dss.Solution.Frequency())
    rows = " | ".join(f"{microfarad} " * (k + 1) for k in range(len(numbers)))
    name, nodes = f"capacitor.ground_reference_{bus}_{numbers[0]}", ".".join(map(str, numbers))
    circuit.dss.Text.Command(
        f'new "{name}" phases={len(numbers)} bus1="{bus}.{nodes}" cmatrix=[{rows}]'
    )
    circuit.rebuild()
    circuit.dss.YMatrix.SolutionInitialized(False)  # without the tie, the voltages may be NaN
    tie = circuit.describe(name)
    tie.siemens = phasors(circuit.select(tie).YPrim()).reshape(len(tie.points), -1)
    tie.steps = [1]
    circuit.elements.append(tie)
    circuit.notes.append(
        f"Bus {circuit.script.bus(bus)} has no path to ground. Voltages there are measured from "
        "the mean of its phases."
    )
