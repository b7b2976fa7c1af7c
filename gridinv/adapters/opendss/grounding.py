"""A reference for the parts that have no path to ground, and for loads' floating star points.

Each gets a tie: an admittance y·wwᵀ with real weights w, through which no current flows while
wᵀv = 0. So it holds the ground, or the star point, at one place between the phases, and changes
no voltage between lines.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import hypot, pi

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gridinv.adapters.opendss.circuit import LOADS, Circuit, Element, Point, phasors
from gridinv.adapters.opendss.levels import PHASES
from gridinv.adapters.opendss.syntax import quoted
from gridinv.errors import listing
from gridinv.physics.arrays import Reals

# With less admittance to ground than this, rounding decides a part's voltage to ground.
_FLOATING_PU = 1e-5
_TIE_PU = 0.01
# A tie is this many times as stiff as the loads that return through it.
_STIFFNESS = 10


@dataclass(frozen=True)
class _Loose:
    """The phases of a bus, the node that floats between them, and the MVA of the loads on it."""

    bus: str
    phases: list[int]
    star: int
    mva: float


def tie_floating_parts(circuit: Circuit, bases: dict[str, float]) -> None:
    """Hold each at the mean of its phases or, if loads return to it, where OpenDSS has it."""
    loose = [*_ungrounded(circuit, bases), *_star_points(circuit)]
    solved = {}
    if any(own.mva for own in loose) and circuit.solve():
        solved = dict(zip(circuit.points(), circuit.kilovolts().tolist(), strict=True))
    for own in loose:
        weights: Reals = np.ones(len(own.phases))
        if own.mva and solved:
            v = [solved[own.bus, n] - solved.get((own.bus, own.star), 0) for n in own.phases]
            weights = _weights(np.array(v) / bases[own.bus])
        _tie(circuit, own, weights, max(_TIE_PU, _STIFFNESS * own.mva) / bases[own.bus] ** 2)
    if loose:
        circuit.rebuild()
        circuit.dss.YMatrix.SolutionInitialized(False)  # without the ties, voltages may be NaN
    for own in loose:
        tie = circuit.describe(f"capacitor.{_name(own)}")
        tie.siemens = phasors(circuit.select(tie).YPrim()).reshape(len(tie.points), -1)
        circuit.elements.append(tie)
    _note(circuit, loose)


def _weights(v: np.ndarray) -> Reals:
    """The w nearest to all ones, and of the same sum, with wᵀv = 0."""
    wanted = np.array([-v.real.sum(), -v.imag.sum(), 0])
    return 1 + np.linalg.lstsq([v.real, v.imag, np.ones(len(v))], wanted, rcond=1e-6)[0]


def _mva(circuit: Circuit, load: Element) -> float:
    if load.kind == "load":
        return hypot(*circuit.numbers(load, "kw", "kvar")) / 1e3
    return circuit.number(load, "kva") / 1e3


def _ungrounded(circuit: Circuit, bases: dict[str, float]) -> Iterator[_Loose]:
    """The parts whose way to ground is weaker than their own loads, each where it is fed."""
    part = _galvanic_parts(circuit.elements)
    grounding: dict[int, complex] = defaultdict(complex)
    returning: dict[int, list[Element]] = defaultdict(list)
    for element in circuit.elements:
        parts = [part.get(point, -1) for point in element.points]
        for k in set(parts) - {-1}:
            if element.kind not in LOADS:
                inside = np.equal(parts, k)
                kv = bases[element.points[parts.index(k)][0]]
                grounding[k] += complex(inside @ element.siemens @ inside) * kv**2
            elif -1 in parts:
                returning[k].append(element)
    for feed in (e for e in circuit.elements if e.kind in ("vsource", "transformer")):
        for bus, number in feed.points:
            if (k := part.get((bus, number), -1)) not in grounding:
                continue
            admittance = abs(grounding.pop(k))
            phases = [n for n in PHASES if part.get((bus, n)) == k]
            mva = sum(_mva(circuit, load) for load in returning[k]) if len(phases) > 1 else 0
            if len(phases) > 1 and admittance < max(_FLOATING_PU, mva):
                yield _Loose(bus, phases, 0, mva)


def _star_points(circuit: Circuit) -> Iterator[_Loose]:
    """The neutrals that only loads reach, from several phases."""
    wired = {point for e in circuit.elements if e.kind not in LOADS for point in e.points}
    loads: dict[Point, list[Element]] = defaultdict(list)
    for load in circuit.elements:
        if load.kind in LOADS and load.points[-1][1] > len(PHASES) and load.points[-1] not in wired:
            loads[load.points[-1]].append(load)
    for (bus, star), own in loads.items():
        phases = sorted({n for load in own for _, n in load.points if n in PHASES})
        if len(phases) > 1:
            yield _Loose(bus, phases, star, sum(_mva(circuit, load) for load in own))


def _galvanic_parts(elements: list[Element]) -> dict[Point, int]:
    """A number for each node, the same for nodes on one side of the transformers."""
    numbers, links = dict[Point, int](), list[tuple[int, int]]()
    for element in elements:
        whole = [range(len(element.points))]
        for group in element.terminals if element.kind == "transformer" else whole:
            points = [element.points[k] for k in group if element.points[k][1]]
            own = [numbers.setdefault(point, len(numbers)) for point in points]
            links += [(own[0], k) for k in own]
    ends = np.array(links, dtype=int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(ends)), (len(numbers),) * 2)
    return dict(zip(numbers, connected_components(graph, directed=False)[1].tolist(), strict=True))


def _name(loose: _Loose) -> str:
    return f"ground_reference_{loose.bus}_{loose.star or loose.phases[0]}"


def _tie(circuit: Circuit, loose: _Loose, weights: Reals, siemens: float) -> None:
    nodes = loose.phases
    if loose.star:
        nodes, weights = [*nodes, loose.star], np.append(weights, -weights.sum())
    microfarads = np.outer(weights, weights) * 1e6 * siemens
    microfarads /= 2 * pi * circuit.dss.Solution.Frequency()
    rows = " | ".join(" ".join(map(str, row[: k + 1])) for k, row in enumerate(microfarads))
    name, bus = quoted(f"capacitor.{_name(loose)}"), quoted(".".join(map(str, [loose.bus, *nodes])))
    circuit.dss.Text.Command(f"new {name} phases={len(nodes)} bus1={bus} cmatrix=[{rows}]")


def _note(circuit: Circuit, loose: list[_Loose]) -> None:
    findings = defaultdict(list)
    for own in loose:
        if own.star:
            text = "has loads on a floating star point. That is held where it is at rated load"
        elif own.mva:
            text = (
                "has loads to ground, but next to no path to ground. The ground is held where it "
                "is at rated load, so rely only on the voltages between lines there"
            )
        else:
            text = "has no path to ground. Voltages there are measured from the mean of its phases"
        findings[text].append(circuit.script.bus(own.bus))
    for text, (first, *others) in findings.items():
        likewise = f" So it is at {listing(others)}." if others else ""
        circuit.notes.append(f"Bus {first} {text}.{likewise}")
