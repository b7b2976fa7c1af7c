"""The buses of a CGMES model: their labels, base voltages, limits, places and solved voltages."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median, multimode

import networkx as nx
import numpy as np

from gridinv import limits
from gridinv.adapters.converters.cgmes.model import Model, Object, key_of
from gridinv.errors import GridError, listing
from gridinv.physics.grid import Node


def unique_names(names: Sequence[str], ids: Sequence[str]) -> list[str]:
    """Each name, or the ID where the name is empty or not the only one."""
    count = Counter(name.casefold() for name in names)
    return [a if a and count[a.casefold()] == 1 else b for a, b in zip(names, ids, strict=True)]


class Buses:
    """A bus is a connectivity node or, for a terminal that has none, a topological node.

    Args:
        conductors: The equipment whose ends are at one voltage level.

    Attributes:
        at: The place in `nodes` of each terminal that has a node.
        solved: The voltage of each in SV, in pu, or NaN.
    """

    def __init__(self, model: Model, conductors: Sequence[Object]) -> None:
        self.model, self.notes = model, list[str]()
        terminals: dict[str, list[Object]] = defaultdict(list)
        for terminal in model.all("Terminal"):
            if reference := _node_of(terminal):
                terminals[key_of(reference)].append(terminal)
        limits.NODES.check(len(terminals), model.where)
        absent = {
            key: Object(model, _node_of(terminals[key][0]).rpartition("#")[2], "boundary node")
            for key in terminals
            if key not in model.objects
        }
        if absent:
            self.notes.append(
                f"The boundary set is missing, so its {len(absent)} nodes go by their IDs."
            )
        found = {key: own for key, own in (model.objects | absent).items() if key in terminals}
        self._buses = [(own, terminals[key]) for key, own in found.items()]
        self.at = {t: k for k, (_, its) in enumerate(self._buses) for t in its}
        kv = self._base_voltages(conductors)
        names, ids = zip(*((own.name, own.id) for own in found.values()), strict=True)
        self.nodes = [self._node(k, own, kv[k]) for k, own in enumerate(unique_names(names, ids))]
        self.solved = np.array([self._solved_kv(*bus) for bus in self._buses]) / kv

    def _node(self, k: int, label: str, kv: float) -> Node:
        bus, terminals = self._buses[k]
        containers = list(_containers(bus))
        low, high = (
            next(
                (
                    c.number(f"{end}VoltageLimit", 0) / kv
                    for c in containers
                    if c.text(f"{end}VoltageLimit")
                ),
                0,
            )
            for end in ("low", "high")
        )
        parts = [t.link("ConductingEquipment") for t in terminals]
        busbars = [own for own in parts if own and own.kind == "BusbarSection"]
        points = (
            (point.number("xPosition"), point.number("yPosition"))
            for own in (*busbars, bus, *containers)
            for place in own.linked("Location", "PowerSystemResources")
            for point in place.linked("PositionPoint", "Location")
        )
        name = bus.name if label == bus.id else bus.id
        return Node(label, kv, "", name, False, next(points, None), low or None, high or None)

    def _topological(self, bus: Object, terminals: list[Object]) -> Object:
        nodes = [own.text("TopologicalNode") for own in (bus, *terminals)]
        key = key_of(next(filter(None, nodes), bus.id))
        return self.model.objects.get(key) or Object(self.model, key, "boundary node")

    def unexplained(self) -> dict[int, complex]:
        """What SV feeds in at a bus beyond its equipment, such as a solver's slack, in MVA."""
        states = {
            self._topological(*bus).solved("SvInjection", "TopologicalNode"): k
            for k, bus in enumerate(self._buses)
        }
        return {
            k: complex(own.number("pInjection", 0), own.number("qInjection", 0))
            for own, k in states.items()
            if own
        }

    def _solved_kv(self, bus: Object, terminals: list[Object]) -> complex:
        if not any(terminal.flag("connected", True) for terminal in terminals):
            return np.nan  # some exporters give it the voltage of the open end of its line
        if state := self._topological(bus, terminals).solved("SvVoltage", "TopologicalNode"):
            return state.number("v", np.nan) * np.exp(1j * np.radians(state.number("angle", 0)))
        return np.nan

    def _base_voltages(self, conductors: Sequence[Object]) -> list[float]:
        """One for all the buses that lines and switches join: the one that most of them have."""
        known = {key_of(b.id): b.number("nominalVoltage", 0) for b in self.model.all("BaseVoltage")}
        known = dict(self._inferred(known)) | known
        filed = []
        for bus, terminals in self._buses:
            holders = [bus, *_containers(bus), bus.link("TopologicalNode")]
            for terminal in terminals:
                holders += terminal.linked("PowerTransformerEnd", "Terminal")
                holders.append(terminal.link("ConductingEquipment"))
            values = (known.get(key_of(own.text("BaseVoltage")), 0) for own in holders if own)
            filed.append(next((kv for kv in values if kv > 0), 0))
        graph = nx.empty_graph(len(filed))
        for own in conductors:
            nx.add_path(graph, [self.at[t] for t in own.terminals if t in self.at])
        kv = [0.0] * len(filed)
        for level in nx.connected_components(graph):
            common = max(multimode(filed[k] for k in level if filed[k]), default=0)
            for k in level:
                kv[k] = common
        names = [own.name or own.id for own, _ in self._buses]
        if unrated := [name for name, own in zip(names, kv, strict=True) if not own]:
            raise GridError(
                f"{self.model.where}: the nodes {listing(unrated)} have no base voltage. Add the "
                "boundary set (EQ_BD and TP_BD) to the model's files."
            )
        if moved := [name for k, name in enumerate(names) if filed[k] not in (0, kv[k])]:
            self.notes.append(
                f"These buses take the base voltage of their neighbours: {listing(moved)}."
            )
        return kv

    def _inferred(self, known: dict[str, float]) -> Iterator[tuple[str, float]]:
        """The base voltages of a missing boundary set, from what the model says of them."""
        found = {}
        levels = self.model.referring("VoltageLevel", "BaseVoltage")
        for key, ends in self.model.referring("PowerTransformerEnd", "BaseVoltage").items():
            if key and key not in known:
                rated = median(end.number("ratedU") for end in ends)
                names = (
                    re.fullmatch(r"(?i)(\d+\.?\d*) *(kV)?", v.name) for v in levels.get(key, ())
                )
                named = (float(name[1]) for name in names if name)
                found[key] = next((kv for kv in named if abs(kv - rated) <= rated / 10), rated)
        if found:
            self.notes.append(
                f"The base voltages {listing(map('{:g}'.format, found.values()))} kV are missing, "
                "and inferred from voltage levels' names and transformers' ratings. Per-unit "
                "values depend on them: add the boundary set (EQ_BD and TP_BD)."
            )
        yield from found.items()


def _node_of(terminal: Object) -> str:
    """The reference to a terminal's bus. A boundary point is a node of both kinds."""
    if reference := terminal.text("ConnectivityNode"):
        return reference
    node = terminal.link("TopologicalNode")
    within = node.linked("ConnectivityNode", "TopologicalNode") if node else []
    return within[0].id if within else terminal.text("TopologicalNode")


def _containers(bus: Object) -> Iterator[Object]:
    """A bus's bay, voltage level and substation, as far as it has them."""
    own = bus
    for attribute in ("ConnectivityNodeContainer", "VoltageLevel", "Substation"):
        if outer := own.link(attribute):
            yield (own := outer)
