"""The switches, lines, transformers and shunts of a CGMES model, as the parts of a `Grid`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import Enum
from math import sqrt

import numpy as np

from gridinv.adapters.converters.cgmes import transformers
from gridinv.adapters.converters.cgmes.buses import Buses, unique_names
from gridinv.adapters.converters.cgmes.injections import (
    KINDS,
    Injection,
    control_of,
    voltage_target,
)
from gridinv.adapters.converters.cgmes.model import Model, Object
from gridinv.adapters.converters.cgmes.ratings import rated_ka
from gridinv.adapters.converters.ties import lines_on_loops
from gridinv.errors import GridError, listing
from gridinv.physics.grid import (
    GROUND,
    Branch,
    Capacitor,
    Controller,
    Grid,
    Switch,
    Tap,
    add_hidden_node,
)

SWITCHES = (
    *("Switch", "Breaker", "Disconnector", "LoadBreakSwitch", "DisconnectingCircuitBreaker"),
    *("Fuse", "Recloser", "Sectionaliser", "Jumper", "ProtectedSwitch"),
)
LINES = ("ACLineSegment", "SeriesCompensator")
_SERIES = (*LINES, "EquivalentBranch")
_SHUNTS = ("LinearShuntCompensator", "NonlinearShuntCompensator", "EquivalentShunt")
# These name a node, or carry current only in a fault or an imbalance.
_IDLE = (
    *("BusbarSection", "Junction", "SurgeArrester", "Ground", "GroundDisconnector"),
    *("PetersenCoil", "GroundingImpedance"),
)
# A neutral voltage this near to the rated one is the same, rounded.
_SAME_KV = 1e-4


class Dialect(Enum):
    """Where exporters differ. Only a solution can show which one wrote the model."""

    BYPASS = "SV has no voltage across these series compensators, so they are bypassed"
    FIXED_X = "SV shows that these phase shifters keep their reactance, whatever xMin and xMax say"
    NEUTRAL = "SV shows that neutralU stands in place of ratedU in these transformers"
    SHUNT_SIGN = "SV shows that bPerSection has the wrong sign in these shunts"
    INDUCTIVE = "SV shows that the positive b of these transformers is inductive"


class Wiring:
    """All of a grid but its loads and sources.

    Attributes:
        open_to: For each dialect that would change the grid, the equipment that it would change.
    """

    def __init__(self, model: Model, buses: Buses, dialects: Collection[Dialect]) -> None:
        self._buses, self._dialects = buses, dialects
        self.nodes, self.injections = list(buses.nodes), list[Injection]()
        self.open_to: dict[Dialect, list[Object]] = {}
        self._branches: list[Branch] = []
        self._switches: list[tuple[Switch, str]] = []  # each with its ID, in case its name repeats
        self._taps: list[tuple[Tap, str, Object]] = []
        self._banks: list[tuple[Capacitor, str, Object]] = []
        self._sides: dict[Object, list[int]] = {}  # the buses of a tap changer, its own first
        self._notes: dict[str, list[Object]] = {}
        kinds = ("RatioTapChanger", "PhaseTapChanger", *_SHUNTS)
        self._regulating = [own for kind in kinds for own in model.all(kind) if control_of(own)]
        _refuse_unknown(model)
        switched = self._on_loops(model)
        for own in model.equipment:
            if own.kind in (*SWITCHES, *_SERIES) and len(own.terminals) != 2:
                raise own.fault(f"needs two terminals, and has {len(own.terminals)}. Correct it.")
            if own.kind in SWITCHES:
                self._switch(own, _is_closed(own))
            elif own.kind in _SERIES:
                self._series(own, own in switched)
            elif own.kind == "PowerTransformer" and any(own.connected):
                self._transformer(own)
            elif own.kind in _SHUNTS and own.terminals[0] in buses.at:
                self._shunt(own, buses.at[own.terminals[0]])
            elif own.kind in KINDS and own.connected[0] and own.terminals[0] in buses.at:
                self.injections.append(Injection(own, buses.at[own.terminals[0]]))
                if own.linked("EnergyConsumerPhase", "EnergyConsumer") or lacks_a_phase(own):
                    self._note("These are given by phase, and taken as balanced", own)

    def grid(self, name: str) -> Grid:
        entries: list[tuple[Switch | Tap | Capacitor, str]] = [*self._switches]
        entries += [own[:2] for own in self._taps] + [own[:2] for own in self._banks]
        names = iter(unique_names([own.name for own, _ in entries], [own for _, own in entries]))
        switches = tuple(replace(own, name=next(names)) for own, _ in self._switches)
        taps = tuple(replace(own, name=next(names)) for own, *_ in self._taps)
        banks = tuple(replace(own, name=next(names)) for own, *_ in self._banks)
        parts = tuple(self.nodes), tuple(self._branches), (), (), switches, taps, banks
        grid = Grid(name, *parts)
        controllers = dict(self._controllers(grid))
        for own in self._regulating:
            if own not in controllers:
                self._note("These have a control that is not followed", own)
        said = self._notes | {own.value: self.open_to[own] for own in self._dialects}
        notes = [f"{text}: {listing(own.name or own.id for own in said[text])}." for text in said]
        notes = [*self._buses.notes, *notes]
        return replace(grid, notes=tuple(notes), controllers=tuple(controllers.values()))

    def _note(self, text: str, own: Object) -> None:
        self._notes.setdefault(text, []).append(own)

    def _speaks(self, dialect: Dialect, own: Object) -> bool:
        self.open_to.setdefault(dialect, []).append(own)
        return dialect in self._dialects

    def _on_loops(self, model: Model) -> set[Object]:
        ties, lines, switches, rest, fed = [], {}, [], [], []
        for own in model.equipment:
            ends = [self._buses.at[t] for t in own.terminals if t in self._buses.at]
            closed = _is_closed(own) and len(ends) == len(own.terminals)
            if own.kind == "ACLineSegment" and len(ends) == 2:
                if closed:
                    lines[own] = ends
                else:
                    ties.append(ends)
            elif closed and own.kind in SWITCHES and len(ends) == 2:
                switches.append(ends)
            elif closed and own.kind in (*_SERIES, "PowerTransformer"):
                rest.append(ends)
            elif closed and own.kind == "ExternalNetworkInjection":
                fed += ends
        return lines_on_loops(ties, lines, switches, [*rest, fed])

    def _ends(self, own: Object, terminals: list[Object], switched: bool = False) -> list[int]:
        """The node at each terminal, behind an open switch if that is not connected."""
        at, ends, poles = self._buses.at, [], []
        connected = dict(zip(own.terminals, own.connected, strict=True))
        for terminal in terminals:
            node = at.get(terminal, next(at[t] for t in terminals if t in at))
            ends.append(
                node
                if terminal in at and connected[terminal] and not switched
                else add_hidden_node(self.nodes, node)
            )
            if terminal in at and ends[-1] != node:
                poles.append((node, ends[-1]))
        if poles:
            self._switches.append((Switch(own.name, tuple(poles), switched), own.id))
        return ends

    def _switch(self, own: Object, closed: bool) -> None:
        first, second = (self._buses.at.get(terminal) for terminal in own.terminals)
        if first is not None and second is not None and first != second:
            self._switches.append((Switch(own.name, ((first, second),), closed), own.id))

    def _series(self, own: Object, switched: bool) -> None:
        if not any(terminal in self._buses.at for terminal in own.terminals):
            return
        z = complex(own.number("r", 0 if own.text("x") else None), own.number("x"))
        if not z:
            self._switch(own, all(own.connected))
            return
        if own.kind == "SeriesCompensator":
            first, second = (self._buses.at.get(terminal, -1) for terminal in own.terminals)
            solved = self._buses.solved
            level = -1 != first != second != -1 and solved[first] == solved[second]
            if level and all(own.connected) and self._speaks(Dialect.BYPASS, own):
                bypass = Switch(f"{own.name} bypass", ((first, second),), True)
                self._switches.append((bypass, f"{own.id} bypass"))
        ends = self._ends(own, own.terminals, switched)
        kv = [self.nodes[end].base_kv for end in ends]
        back = complex(own.number("r21", z.real), own.number("x21", z.imag)) or z
        shunt = complex(own.number("gch", 0), own.number("bch", 0)) / 2
        matrix = np.array([[1 / z + shunt, -1 / z], [-1 / back, 1 / back + shunt]])
        # An equivalent between two voltage levels has its ohms at its own base voltage.
        base = own.link("BaseVoltage") if kv[0] != kv[1] else None
        matrix *= (base.number("nominalVoltage") if base else kv[0]) ** 2
        rated = [rated_ka(own, *end) for end in zip(own.terminals, kv, strict=True)]
        kind = "line" if own.kind == "ACLineSegment" else "impedance"
        wired = tuple(ends), ("from", "to"), matrix, tuple(rated), True, own.number("length", 0)
        self._branches.append(Branch(kind, own.id, own.name, *wired))

    def _transformer(self, own: Object) -> None:
        windings = transformers.windings_of(own)
        if not any(w.terminal in self._buses.at for w in windings):
            return
        ends = self._ends(own, [w.terminal for w in windings])
        outer, pairs = list(ends), zip(windings, ends, strict=True)
        kv = [self.nodes[end].base_kv if w.terminal in self._buses.at else w.kv for w, end in pairs]
        capacitive = any(w.end.number("b", 0) > 0 for w in windings)
        inductive = capacitive and self._speaks(Dialect.INDUCTIVE, own)
        shifting = any(changer.own.text("xMax") for w in windings for changer in w.changers)
        fixed_x = shifting and self._speaks(Dialect.FIXED_X, own)
        matrix = transformers.admittance(windings, kv, inductive, fixed_x)
        neutral = np.array([w.neutral for w in windings])
        if np.abs(neutral - 1).max() > _SAME_KV and self._speaks(Dialect.NEUTRAL, own):
            matrix = matrix / np.outer(neutral, neutral)
        names = iter(
            (own.name, own.id) if k == 0 else (f"{own.name} tap{k + 1}", "") for k in range(6)
        )
        for k, winding in enumerate(windings):
            for changer in winding.changers:
                if changer.position != changer.filed:
                    self._note("These stand where SV has them, and not SSH", own)
                if (step := changer.step) is None:
                    self._note("These taps are held, as their ratios are not in equal steps", own)
                elif step:
                    if changer.varies and not fixed_x:
                        self._note("These keep the impedance of their filed tap position", own)
                    name, label = next(names)
                    poles = ((ends[k], add_hidden_node(self.nodes, ends[k]), GROUND),)
                    travel = int(changer.position), changer.lowest, changer.highest
                    tap = Tap(name, poles, 1.0, step, *travel)
                    self._taps.append((tap, label or changer.own.id, changer.own))
                    self._sides[changer.own] = [*outer[k:], *outer[:k]]
                    ends[k] = poles[0][1]
        rated = tuple(
            rated_ka(own, w.terminal, w.kv) or max(w.end.number("ratedS", 0), 0) / sqrt(3) / w.kv
            for w in windings
        )
        kind, sides = ("trafo", ("hv", "lv")) if len(ends) == 2 else ("trafo3w", ("hv", "mv", "lv"))
        self._branches.append(Branch(kind, own.id, own.name, tuple(ends), sides, matrix, rated))

    def _shunt(self, own: Object, node: int) -> None:
        """A bank of equal sections may switch. Each point of a nonlinear one is one section."""
        filed = own.number("sections", own.number("normalSections", 1))
        state = own.solved("SvShuntCompensatorSections", "ShuntCompensator")
        sections = (state.number("sections") if state else filed) * own.connected[0]
        if sections != filed * own.connected[0]:
            self._note("These stand where SV has them, and not SSH", own)
        scale = self.nodes[node].base_kv ** 2
        if own.kind == "LinearShuntCompensator":
            y = complex(own.number("gPerSection", 0), own.number("bPerSection")) * scale
            flow = own.terminals[0].solved("SvPowerFlow", "Terminal")
            if flow and flow.number("q") * y.imag > 0 and self._speaks(Dialect.SHUNT_SIGN, own):
                y = y.conjugate()
            if float(sections).is_integer():
                highest = int(max(own.number("maximumSections", 1), sections))
                if own.in_service:
                    bank = Capacitor(own.name, ((node, GROUND),), y, int(sections), highest)
                    self._banks.append((bank, own.id, own))
                return
            y *= sections
        else:
            points = own.linked("NonlinearShuntCompensatorPoint", "NonlinearShuntCompensator")
            if own.kind != "EquivalentShunt" and sections > len(points):
                raise own.fault(
                    f"has {sections:g} sections in, and {len(points)} points. Add them."
                )
            y = scale * sum(
                complex(part.number("g", 0), part.number("b"))
                * float(np.clip(sections - part.number("sectionNumber", 1) + 1, 0, 1))
                for part in points or [own]
            )
        if own.connected[0]:
            if own.kind != "EquivalentShunt":
                self._note("These shunts are held, as they have no equal, whole sections", own)
            matrix = np.array([[y]], dtype=complex)
            self._branches.append(Branch("shunt", own.id, own.name, (node,), ("bus",), matrix))

    def _controllers(self, grid: Grid) -> Iterator[tuple[Object, Controller]]:
        """Of the taps and capacitors that are set to hold a voltage."""
        levels = np.array([node.base_kv for node in self.nodes])
        entries = [own for *_, own in (*self._taps, *self._banks)]
        for k, (control, own) in enumerate(zip(grid.controls, entries, strict=True)):
            target = voltage_target(own)
            if not target or target.terminal not in self._buses.at or not own.flag("ltcFlag", True):
                continue
            node = self._buses.at[target.terminal]
            vm_pu, band, per_step = target.kv / levels[node], target.band / levels[node], 0.0
            if isinstance(control, Tap):
                # A step up raises the tapped side if that is the one held, and lowers any other.
                tapped, *others = self._sides[own]
                held = node == tapped or levels[tapped] == levels[node] not in levels[others]
                per_step = float(control.step.real * vm_pu) * (1 if held else -1)
                band = max(band, abs(per_step))
            if per_step or (isinstance(control, Capacitor) and control.admittance.imag > 0 < band):
                limits = float(vm_pu - band / 2), float(vm_pu + band / 2)
                ports = ((node, GROUND),)
                made = Controller(control.name, (k,), "voltage", *limits, ports, per_step=per_step)
                yield own, made


def lacks_a_phase(own: Object) -> bool:
    wires = "".join(
        wire.choice("phase") for wire in own.linked("ACLineSegmentPhase", "ACLineSegment")
    )
    codes = [wires, *(terminal.choice("phases") for terminal in own.terminals)]
    return any(0 < len(set(code) & set("ABC")) < 3 for code in codes)


def _is_closed(own: Object) -> bool:
    state = own.solved("SvSwitch", "Switch") or own
    return all(own.connected) and not state.flag("open", own.flag("normalOpen", False))


def _refuse_unknown(model: Model) -> None:
    known = {*SWITCHES, *_SERIES, *_SHUNTS, *_IDLE, *KINDS, "PowerTransformer"}
    unknown: dict[str, list[str]] = {}
    for own in model.equipment:
        if own.kind not in known and any(own.connected):
            unknown.setdefault(own.kind, []).append(own.name or own.id)
    if unknown:
        raise GridError(
            *(
                f"{model.where}: the class {kind} is not read ({listing(names)}). Export each as "
                "an EquivalentInjection or an EquivalentBranch, or disconnect it."
                for kind, names in unknown.items()
            )
        )
