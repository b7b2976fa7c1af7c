"""Turn an OpenDSS circuit into a Grid."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from gridinv.adapters.opendss import levels, loads
from gridinv.adapters.opendss.banks import bank_ports
from gridinv.adapters.opendss.circuit import LOADS, SERIES, Circuit, Element, Point, open_circuit
from gridinv.adapters.opendss.controllers import with_controllers
from gridinv.adapters.opendss.grounding import tie_floating_parts
from gridinv.adapters.opendss.ratings import rated_amperes, winding_amperes
from gridinv.adapters.opendss.shapes import Profiles
from gridinv.adapters.opendss.switches import Contacts, find_contacts
from gridinv.adapters.technology import technology
from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Phasors
from gridinv.physics.grid import (
    GROUND,
    Branch,
    Capacitor,
    Grid,
    Load,
    Node,
    Source,
    Switch,
    Tap,
    add_hidden_node,
)
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow

# OpenDSS's units of length, in its own order: none, mi, kft, km, m, ft, in, cm, mm.
_KILOMETRES = (0.0, 1.609344, 0.3048, 1.0, 1e-3, 0.3048e-3, 0.0254e-3, 1e-5, 1e-6)
_LOAD_KINDS: dict[str, tuple[str, int, Literal["demand", "generation", "free"]]] = {
    "load": ("load", 1, "demand"),
    "pvsystem": ("sgen", -1, "generation"),
    "generator": ("gen", -1, "free"),
    "storage": ("storage", 1, "free"),
}
# Our power flow is checked against OpenDSS's. Past the first gap the user is told; past the
# second, which a voltage sensor would see, the model is refused.
_NOTED_PU, _REFUSED_PU = 1e-4, 2e-3
# With one phase at ground, the others are near √3.
_DISPLACED_PU = 1.5


def read_grid(path: str | Path, *, name: str | None = None) -> Grid:
    """Run an OpenDSS script, and return its circuit in the state that its controls settle on.

    Args:
        name: The grid's name. By default, the circuit's.
    """
    with open_circuit(path) as circuit:
        grid = Reader(circuit).grid
    return replace(grid, name=name) if name else grid


@dataclass(frozen=True)
class Winding:
    """A regulated winding, with its ratio in the normal position and the size of a step."""

    transformer: Element
    number: int
    ratio: float
    step: float


class Reader:
    """Builds `grid`, and remembers which part of the circuit each part of it stands for.

    Attributes:
        at, solved: The node at each point of the circuit, and OpenDSS's voltage there in kV.
        sides: For each element that is a branch, its kind and the side of each conductor.
        draws, feeds: One for each load and each source.
        windings: Those of each tap, which are several if they are ganged. The leader is first.
        series: The element of each branch, by its place.
        contacts: Those of each switch.
        banks: For each capacitor, its element and the steps that it stands for.
    """

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.bases = levels.voltage_bases(circuit)
        tie_floating_parts(circuit, self.bases)
        if not circuit.solve():
            raise GridError(
                f"{circuit.path}: OpenDSS finds no solution at the rated load. "
                "Make the model converge in OpenDSS first."
            )
        self.solved = dict(zip(circuit.points(), circuit.kilovolts().tolist(), strict=True))
        self._nodes: list[Node] = []
        self._branches: list[Branch] = []
        self._switches: list[Switch] = []
        self._taps: list[Tap] = []
        self._profiles = Profiles(circuit)
        self._problems: list[str] = []
        self._findings: dict[str, list[Element]] = defaultdict(list)
        self.at: dict[Point, int] = {}
        self.sides: dict[Element, tuple[str, list[str]]] = {}
        self.series: dict[int, Element] = {}
        self.draws: list[loads.Draw] = []
        self.windings: list[list[Winding]] = []
        self.contacts: list[Contacts] = []
        self.banks: list[tuple[Element, list[int]]] = []
        self.feeds = self._of("vsource")
        self.grid = self._checked(with_controllers(self, self._build()))

    def _of(self, *kinds: str) -> list[Element]:
        return [element for element in self.circuit.elements if element.kind in kinds]

    def _build(self) -> Grid:
        circuit = self.circuit
        self._add_nodes()
        self._wired = {point for e in self._of("vsource", *SERIES) for point in e.points}
        self._wired |= {point for e in self._of("capacitor") if not e.steps for point in e.points}
        self._contacts = find_contacts(circuit)
        regulated = [
            (circuit.text(name, "transformer"), int(circuit.number(name, "tapwinding")))
            for name in circuit.names(("regcontrol",))
        ]
        self._leaders = {winding: winding for winding in regulated} | {
            (name, leader[1]): leader
            for leader, followers in circuit.gangs.followers.items()
            for name in followers
        }
        self._tap_of: dict[tuple[str, int], int] = {}
        sources = [self._source(element) for element in self.feeds]
        for element in self._of(*SERIES):
            self._add_branch(element)
        capacitors = [bank for element in self._of("capacitor") for bank in self._banks(element)]
        drawn = [load for e in self._of(*LOADS) for load in self._loads(e)]
        circuit.notes += loads.odd_ratings(circuit, self.draws, self.bases) + self._profiles.notes
        circuit.notes += [f"{what}: {listing(names)}." for what, names in self._findings.items()]
        if not sources:
            self._problems.append("the circuit has no source. Enable its Vsource.")
        if self._problems:
            raise GridError(*(f"{circuit.path}: {p}" for p in dict.fromkeys(self._problems)))
        return Grid(
            name=circuit.script.element(f"circuit.{circuit.dss.Circuit.Name()}"),
            nodes=tuple(self._nodes),
            branches=tuple(self._branches),
            sources=tuple(sources),
            loads=tuple(drawn),
            switches=tuple(self._switches),
            taps=tuple(self._taps),
            capacitors=tuple(capacitors),
            notes=tuple(circuit.notes),
            profiles=self._profiles.used,
        )

    def _add_nodes(self) -> None:
        dss = self.circuit.dss
        for k, bus in enumerate(dss.Circuit.AllBusNames()):
            dss.Circuit.SetActiveBusi(k)
            position = (dss.Bus.X(), dss.Bus.Y()) if dss.Bus.Coorddefined() else None
            self.at[bus, 0] = GROUND
            for number in sorted(dss.Bus.Nodes()):
                phase = levels.phase_name(number)
                shown = number in levels.PHASES and (bus, number) in self.circuit.in_service
                label = self.circuit.script.bus(bus)
                self.at[bus, number] = len(self._nodes)
                self._nodes.append(Node(label, self.bases[bus], phase, "", not shown, position))

    def _per_unit(self, siemens: Phasors, nodes: list[int]) -> Phasors:
        kv = np.array([self._nodes[node].base_kv for node in nodes])
        return siemens * (kv[:, None] * kv)

    def _source(self, element: Element) -> Source:
        circuit, count = self.circuit, element.phases
        outer = [self.at[point] for point in element.points[:count]]
        if GROUND in outer or any(n for _, n in element.points[count:]) or element.opened:
            self._problems.append(
                f"{element} must lie between its phases and ground. Close it, and remove Bus2."
            )
        inner = [add_hidden_node(self._nodes, node) for node in outer]
        nodes, sides = inner + outer, ("from",) * count + ("to",) * count
        admittance = self._per_unit(element.siemens, nodes)
        label = element.label
        self._branches.append(
            Branch("source_impedance", label, label, tuple(nodes), sides, admittance, (), True)
        )
        turn = {"n": 360, "z": 0}.get(circuit.text(element, "sequence")[0], -360) / count
        angles = tuple(circuit.number(element, "angle") + turn * k for k in range(count))
        kv = circuit.number(element, "pu") * levels.source_kv(circuit, element)
        vm_pu = kv / self.bases[element.buses[0]]
        return Source("ext_grid", label, label, tuple(inner), angles, vm_pu)

    def _add_branch(self, element: Element) -> None:
        nodes = [self.at[point] for point in element.points]
        self._add_switches(element, nodes)
        if element.kind == "transformer":
            self._add_taps(element, nodes)
            kind, sides, amperes = self._transformer(element)
        else:
            in_series = len(set(element.buses)) > 1
            kind = element.kind if in_series or element.kind == "line" else "shunt"
            sides = ["from", "to" if in_series else "from"][: len(element.buses)]
            amperes = [rated_amperes(self.circuit, element) * in_series] * len(sides)
        self.sides[element] = kind, [side for side in sides for _ in range(element.width)]
        self.series[len(self._branches)] = element
        kept = [k for k, node in enumerate(nodes) if node != GROUND]
        ends = [nodes[k] for k in kept]
        first = [k for k in kept if k < element.width]
        paired = kept == first + [k + element.width for k in first]
        self._branches.append(
            Branch(
                kind,
                element.label,
                element.label,
                tuple(ends),
                tuple(sides[k // element.width] for k in kept),
                self._per_unit(element.siemens.take(kept, 0).take(kept, 1), ends),
                rated_ka=tuple(amperes[k // element.width] / 1e3 for k in kept),
                conductors=paired and element.kind != "transformer",
                length_km=self._length(element),
                line_code=self._line_code(element),
            )
        )

    def _length(self, element: Element) -> float:
        if element.kind != "line":
            return 0.0
        lines = self.circuit.dss.Lines
        lines.Name(element.name)
        return lines.Length() * _KILOMETRES[lines.Units()]

    def _line_code(self, element: Element) -> str:
        """Its LineCode or its geometry, as the user spells it."""
        for kind, name in (("linecode", "linecode"), ("linegeometry", "geometry")):
            if element.kind == "line" and (code := self.circuit.text(element, name)):
                return self.circuit.script.element(f"{kind}.{code}")
        return ""

    def _transformer(self, element: Element) -> tuple[str, list[str], list[float]]:
        """Its kind, and each winding's side and rated amperes. A centre tap is on one side."""
        buses = sorted(dict.fromkeys(element.buses), key=lambda bus: -self.bases[bus])
        names = ["hv", "lv"] if len(buses) < 3 else ["hv", "mv", *["lv"] * (len(buses) - 2)]
        sides = [names[buses.index(bus)] for bus in element.buses]
        amperes = np.divide(winding_amperes(self.circuit, element), [*map(sides.count, sides)])
        return "trafo" if len(buses) < 3 else "trafo3w", sides, amperes.tolist()

    def _add_switches(self, element: Element, nodes: list[int]) -> None:
        """Put contacts in front of the conductors that can open, and move `nodes` behind them."""
        for contacts in self._contacts.get(element, ()):
            poles = []
            for k in (k for k in contacts.conductors if nodes[k] != GROUND):
                poles.append((nodes[k], add_hidden_node(self._nodes, nodes[k])))
                nodes[k] = poles[-1][1]
            if poles:
                self._switches.append(Switch(contacts.name, tuple(poles), contacts.closed))
                self.contacts.append(contacts)

    def _add_taps(self, element: Element, nodes: list[int]) -> None:
        """Put a tap changer in front of each regulated winding, and move `nodes` behind it.

        The admittance is that at the normal tap, so the changer's own ratio is 1 there. A winding
        between lines sees only their difference, so both of its ends are scaled from ground.
        """
        numbers = sorted(number for name, number in self._leaders if name == element.name)
        for number in numbers:
            self.circuit.edit(element, f"wdg={number}")
            ratio, low, high, count = (
                self.circuit.number(element, n) for n in ("tap", "mintap", "maxtap", "numtaps")
            )
            if count < 1 or high <= low:
                continue
            terminal, poles = element.terminals[number - 1], []
            neutral = element.points[terminal[-1]][1] not in levels.PHASES
            common = nodes[terminal[-1]] if neutral else GROUND
            for k in (k for k in terminal if nodes[k] not in (GROUND, common)):
                poles.append((nodes[k], add_hidden_node(self._nodes, nodes[k]), common))
                nodes[k] = poles[-1][1]
            step, reach = (high - low) / count, int(count) // 2
            position = round((ratio - (high + low) / 2) / step)
            name = element.label + (f".{number}" if len(numbers) > 1 else "")
            limits = min(-reach, position), max(reach, position)
            tap = Tap(name, tuple(poles), 1.0, step / ratio, position, *limits)
            self._join(tap, Winding(element, number, ratio, step))

    def _join(self, tap: Tap, winding: Winding) -> None:
        """Add a tap, or its poles to that of its gang, which has its leader's name."""
        own = winding.transformer.name, winding.number
        k = self._tap_of.setdefault(self._leaders[own], len(self._taps))
        if k == len(self._taps):
            self._taps.append(tap)
            self.windings.append([winding])
            return
        leads, gang = self._leaders[own] == own, self._taps[k]
        self._taps[k] = replace(tap if leads else gang, poles=gang.poles + tap.poles)
        self.windings[k].insert(0 if leads else len(self.windings[k]), winding)

    def _banks(self, element: Element) -> list[Capacitor]:
        """A switched bank, or one for each step if they differ. Any other shape is a branch."""
        if not element.steps:  # a tie
            self._add_branch(element)
            return []
        if not any(element.sizes) or not element.siemens.any():
            self._findings["These capacitors have no size, and are left out"].append(element)
            return []
        ports, siemens = bank_ports(element, self._wired)
        if not ports:
            if len(set(element.buses)) == 1:
                self._findings["These capacitors' phases differ, so they are held"].append(element)
            if any(element.steps):
                self._add_branch(element)
            return []
        sizes = np.array(element.sizes)
        steps = np.flatnonzero(sizes).tolist()
        groups = [steps] if np.allclose(sizes, sizes[0]) else [[k] for k in steps]
        self.banks += [(element, group) for group in groups]
        admittance = siemens * self.bases[element.buses[0]] ** 2
        return [
            Capacitor(
                element.label + (f".{group[0] + 1}" if len(groups) > 1 else ""),
                tuple((self.at[a], self.at[b]) for a, b in ports),
                complex(admittance * sizes[group[0]] / (sizes @ element.steps_measured)),
                position=0 if element.is_cut_off else sum(element.steps[k] for k in group),
                highest=len(group),
            )
            for group in groups
        ]

    def _loads(self, element: Element) -> list[Load]:
        base_kv = self.bases[element.buses[0]]
        draws = loads.draws(self.circuit, element, base_kv, self.solved)
        if any(self._is_shorted(draw.port, base_kv) for draw in draws):
            self._findings["With no way back for their current, these are left out"].append(element)
            return []
        self.draws += draws
        for ends in (draw.port for draw in draws):
            loose = [number for bus, number in ends if number and (bus, number) not in self._wired]
            if len(loose) == 1 and ends[1][1]:
                self._problems.append(
                    f"{element} is connected to node {loose[0]} of its bus, which no line or "
                    "transformer reaches. Correct its Bus1, or ground its neutral with node 0."
                )
        kind, sign, role = _LOAD_KINDS[element.kind]
        label = element.label
        ports = [(self.at[draw.port[0]], self.at[draw.port[1]]) for draw in draws]
        rating = loads.rated_kw(self.circuit, element) / 1e3 / element.phases
        own = [
            Load(
                kind,
                label,
                label,
                port,
                draw.power,
                sign,
                role,
                draw.response,
                rating,
                usual_share=draw.share,
            )
            for port, draw in zip(ports, draws, strict=True)
        ]
        if not own:
            return []
        size = 1e3 * element.phases
        profile, kva = self._profiles.find(element, size * own[0].base)
        base = kva / size if kva != size * own[0].base else None
        name = profile.name if profile else ""
        plant = technology((name, label), profile) if kind == "gen" else ""
        plant = "solar" if kind == "sgen" else plant
        return [replace(load, technology=plant, profile=name, profile_base=base) for load in own]

    def _is_shorted(self, port: tuple[Point, Point], base: float) -> bool:
        """Whether a lone load to ground has pulled a floating part's phase down to nothing."""
        (bus, number), other = port
        rest = [abs(self.solved.get((bus, n), 0)) / base for n in levels.PHASES if n != number]
        own = abs(self.solved.get(port[0], 0)) / base
        return not other[1] and own < loads.DEAD_PU and max(rest) > _DISPLACED_PU

    def _sagging(self) -> list[Element]:
        """The loads that draw under half of their power, as their voltage is so low."""
        return list(dict.fromkeys(draw.element for draw in self.draws if draw.share < 0.5))

    def _checked(self, grid: Grid) -> Grid:
        """Make sure that the grid behaves as the circuit does."""
        network = Network(grid)
        ours = power_flow(network, grid.nominal[None]).x[0]
        gaps: dict[str, float] = {}
        for (bus, number), kv in self.solved.items():
            if network.live[node := self.at[bus, number]]:
                gap = np.nan_to_num(abs(ours[node] - kv / self.bases[bus]), nan=np.inf)
                gaps[bus] = max(gaps.get(bus, 0), gap)
        worst = sorted((bus for bus in gaps if gaps[bus] > _NOTED_PU), key=lambda b: -gaps[b])
        if not worst:
            return grid
        gap, where = gaps[worst[0]], listing(map(self.circuit.script.bus, worst))
        finding = f"differs from OpenDSS's by up to {gap:.1g} pu, at {where}"
        if gap <= _REFUSED_PU:
            return replace(grid, notes=(*grid.notes, f"The power flow {finding}."))
        if not np.isfinite(gap) and (sagging := self._sagging()):
            raise GridError(
                f"{self.circuit.path}: the feeder cannot carry its rated load. OpenDSS solves it "
                f"only by taking {listing(sagging)} as impedances, below their vminpu. Lower their "
                "kW, or Set LoadMult."
            )
        raise GridError(
            f"{self.circuit.path}: gridinv's power flow "
            f"{finding if np.isfinite(gap) else 'finds no solution'}. Look for an overload, or "
            "for a load or a winding between a phase that is open and one that is not."
        )
