"""A pandapower network as a `Grid`."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import sqrt
from typing import Any, TypeVar

import networkx as nx
import numpy as np

from gridinv import limits
from gridinv.adapters.pandapower import injections
from gridinv.adapters.pandapower.admittance import Admittances, Changer, Element
from gridinv.adapters.pandapower.plant import Profiles, described
from gridinv.adapters.pandapower.tables import (
    SIDES,
    SWITCHED,
    bus_columns,
    checked_copy,
    guarded,
    name_of,
    number,
    rows,
)
from gridinv.adapters.unlisted import with_unlisted_demand
from gridinv.errors import GridError
from gridinv.physics.grid import GROUND, Branch, Capacitor, Grid, Node, Switch, Tap, add_hidden_node

Cell = tuple[str, int, str]
"""A table, an index and a column."""
_Named = TypeVar("_Named", Switch, Tap, Capacitor)

# The default of `runpp` for a switch that has an impedance.
_SWITCH_R_OVER_X = 2
_BY_CURRENT = (
    "A transformer's loading is by its current, though the stored trafo_loading is 'power'."
)


@dataclass(frozen=True)
class Conversion:
    """A grid, and the cells of `net` (a private copy) that set its switches and controls."""

    grid: Grid
    net: Any
    switches: tuple[Cell, ...]
    controls: tuple[Cell, ...]


def to_grid(net: Any, *, name: str = "") -> Grid:
    """The grid that `net` describes. `net` is left as it is."""
    return convert(net, name=name).grid


def convert(net: Any, *, name: str = "", priors: bool = True) -> Conversion:
    """Without `priors`, what only a prior on the loads would use is left out."""
    name = name or name_of(net) or "network"
    with guarded(name):
        limits.NODES.check(len(net.bus), f"Grid {name!r}")
        made = _Builder(*checked_copy(net, name)).build(name)
        if not priors:
            return made
        profiles = Profiles(net.get("profiles"))
        loads = tuple(described(made.net, made.grid.loads, profiles))
        notes = (*made.grid.notes, *profiles.notes)
        grid = replace(made.grid, loads=loads, profiles=profiles.used, notes=notes)
        return replace(made, grid=with_unlisted_demand(grid))


@dataclass
class _Parts(dict[Cell, Any]):
    """Switches or controls, by the cell that sets each, with a second name in case of a clash."""

    places: list[str] = field(default_factory=list)

    def add(self, cell: Cell, part: _Named, place: str) -> None:
        self[cell] = replace(part, name=part.name or place)
        self.places.append(place)


def _unique(*groups: _Parts) -> list[tuple[Any, ...]]:
    """The parts, with a shared name replaced by the place, and a shared place by the row."""
    cells = [cell for group in groups for cell in group]
    names = [part.name for group in groups for part in group.values()]
    places = [place for group in groups for place in group.places]
    for fallback in (places, [f"{kind} {index} {column}" for kind, index, column in cells]):
        count = Counter(name.casefold() for name in names)
        names = [a if count[a.casefold()] == 1 else b for a, b in zip(names, fallback, strict=True)]
    remaining = iter(names)
    return [tuple(replace(p, name=next(remaining)) for p in group.values()) for group in groups]


class _Builder:
    """Gathers the nodes and elements. A terminal is: bus, switches, tap changer, branch."""

    def __init__(self, net: Any, notes: list[str]) -> None:
        self.net, self.notes = net, notes
        self.nodes = [_node(index, row) for index, row in rows(net.bus)]
        self.node = {index: k for k, index in enumerate(net.bus.index.tolist())}
        self.dead = set(net.bus.index[~net.bus.in_service].tolist())
        self.branches: list[Branch] = []
        self.switches, self.taps, self.capacitors = _Parts(), _Parts(), _Parts()
        self.at_terminal: dict[tuple[str, int, int], list[tuple[int, dict]]] = defaultdict(list)

    def build(self, name: str) -> Conversion:
        net = self.net
        if _rates_by_power(net):
            self.notes.append(_BY_CURRENT)
        sources = injections.sources(net, self.node, name, self.notes)
        ties = net.line.index[~net.line.in_service]
        net.switch = net.switch[~((net.switch.et == "l") & net.switch.element.isin(ties))].copy()
        for index, row in rows(net.switch):
            if row["et"] == "b":
                self._bus_switch(index, row)
            else:
                self.at_terminal[SWITCHED[row["et"]], row["element"], row["bus"]] += [(index, row)]
        admittances = Admittances(net)
        switched = _switched_lines(net, [int(self.nodes[s.nodes[0]].bus) for s in sources])
        for kind in SIDES:
            for index, row in rows(net[kind]):
                self._branch((kind, index), row, admittances, kind == "line" and index in switched)
        for index, row in rows(net.shunt):
            self._shunt(index, row)
        loads = injections.loads(net, self.node, self.notes)
        switches, taps, capacitors = _unique(self.switches, self.taps, self.capacitors)
        parts = tuple(self.nodes), tuple(self.branches), tuple(sources), tuple(loads)
        grid = Grid(name, *parts, switches, taps, capacitors, notes=tuple(self.notes))
        return Conversion(grid, net, tuple(self.switches), (*self.taps, *self.capacitors))

    def _bus_switch(self, index: int, row: dict[str, Any]) -> None:
        first, second = self.node[row["bus"]], self.node[row["element"]]
        if (z_ohm := number(row, "z_ohm") or 0) > 0:
            z = complex(self.net.user_pf_options.get("switch_rx_ratio", _SWITCH_R_OVER_X), 1)
            matrix = (
                np.array([[1, -1], [-1, 1]]) * self.nodes[first].base_kv ** 2 * abs(z) / z / z_ohm
            )
            ends = (add_hidden_node(self.nodes, first), second)
            self.branches.append(
                Branch("switch", index, name_of(row), ends, SIDES["line"], matrix, conductors=True)
            )
            second = ends[0]
        switch = Switch(name_of(row), ((first, second),), row["closed"])
        self.switches.add(("switch", index, "closed"), switch, f"{row['bus']}-{row['element']}")

    def _branch(
        self, element: Element, row: dict[str, Any], admittances: Admittances, switched: bool
    ) -> None:
        kind, index = element
        matrix, buses = admittances.matrices[element], [row[c] for c in bus_columns(kind)]
        if not np.isfinite(matrix).all():
            raise GridError(f"{kind} {index} has no finite admittance. Check its tap data.")
        # A line to a bus that is out of service stays charged, and a winding there is dropped.
        kept = [k for k, bus in enumerate(buses) if kind == "line" or bus not in self.dead]
        matrix, sides = matrix[np.ix_(kept, kept)], tuple(SIDES[kind][k] for k in kept)
        ends = [self._terminal(element, buses[k]) for k in kept]
        if switched:
            poles = tuple((end, add_hidden_node(self.nodes, end)) for end in ends)
            switch = Switch(name_of(row), poles, row["in_service"])
            self.switches.add((kind, index, "in_service"), switch, f"line {buses[0]}-{buses[1]}")
            ends = [inner for _, inner in poles]
        tapped = set()
        for changer in admittances.changers[element]:
            if changer.step is None or changer.side in tapped:
                self.notes.append(
                    f"{kind} {index} is held at {changer.column} {changer.position:g}: that tap "
                    "changer is not a single ideal ratio, in equal steps, at a terminal."
                )
                continue
            tapped.add(changer.side)
            side = sides.index(changer.side)
            ends[side] = self._tap(element, name_of(row), changer, ends[side])
        wired = kind in ("line", "impedance")
        length = number(row, "length_km") or 0.0
        rated = _rated_ka(kind, sides, row)
        code = name_of({"name": row.get("std_type")}) if kind == "line" else ""
        self.branches.append(
            Branch(*element, name_of(row), tuple(ends), sides, matrix, rated, wired, length, code)
        )

    def _terminal(self, element: Element, bus: int) -> int:
        """The node behind the switches at one end of a branch."""
        node = self.node[bus]
        if bus in self.dead:
            return add_hidden_node(self.nodes, node)
        for index, row in self.at_terminal.pop((*element, bus), []):
            outer, node = node, add_hidden_node(self.nodes, node)
            switch = Switch(name_of(row), ((outer, node),), row["closed"])
            place = f"{element[0]} {element[1]} at {bus}"
            self.switches.add(("switch", index, "closed"), switch, place)
        return node

    def _tap(self, element: Element, name: str, changer: Changer, outer: int) -> int:
        inner, suffix = add_hidden_node(self.nodes, outer), " tap2" * (changer.column == "tap2_pos")
        travel = int(changer.position), changer.lowest, changer.highest
        tap = Tap(
            name and name + suffix, ((outer, inner, GROUND),), 1.0, changer.step or 0, *travel
        )
        self.taps.add((*element, changer.column), tap, f"{element[0]} {element[1]}{suffix}")
        return inner

    def _shunt(self, index: int, row: dict[str, Any]) -> None:
        node, step = self.node[row["bus"]], row["step"]
        base_kv = self.nodes[node].base_kv
        scale = (base_kv / (number(row, "vn_kv") or base_kv)) ** 2
        admittance = complex(row["p_mw"], -row["q_mvar"]) * scale
        if row.get("step_dependency_table") is True:
            table = self.net.shunt_characteristic_table.set_index(["id_characteristic", "step"])
            entry = table.loc[row["id_characteristic_table"], step]
            admittance = complex(entry.p_mw, -entry.q_mvar) * scale
        elif step.is_integer():
            highest = int(max(number(row, "max_step") or 1, step))
            travel = int(step), highest, int(min(step, 0))
            bank = Capacitor(name_of(row), ((node, GROUND),), admittance, *travel)
            self.capacitors.add(("shunt", index, "step"), bank, f"shunt {index}")
            return
        else:
            admittance *= step
        self.notes.append(f"shunt {index} is held at step {step:g}: it has no equal, whole steps.")
        matrix = np.array([[admittance]])
        self.branches.append(Branch("shunt", index, name_of(row), (node,), ("bus",), matrix))


def _rates_by_power(net: Any) -> bool:
    transformers = len(net.trafo) + len(net.trafo3w)
    return net.user_pf_options.get("trafo_loading") == "power" and transformers > 0


def _node(index: int, row: dict[str, Any]) -> Node:
    # pandapower fills in 0 and 2 pu where a bus has no limit.
    low, high = number(row, "min_vm_pu"), number(row, "max_vm_pu")
    return Node(
        index,
        row["vn_kv"],
        name=name_of(row),
        position=_position(row.get("geo")),
        vm_min_pu=low or None,
        vm_max_pu=high if high and high < 2 else None,
    )


def _position(geo: Any) -> tuple[float, float] | None:
    """The point of a GeoJSON text, if it is one."""
    try:
        x, y = (float(value) for value in json.loads(geo)["coordinates"][:2])
    except (TypeError, ValueError, KeyError):
        return None
    return (x, y) if np.isfinite([x, y]).all() else None


def _rated_ka(kind: str, sides: tuple[str, ...], row: dict[str, Any]) -> tuple[float, ...]:
    derating = (number(row, "df") or 1) * (number(row, "parallel") or 1)
    if kind == "line":
        return ((number(row, "max_i_ka") or 0) * derating,) * 2
    if kind == "impedance":
        return ()
    return tuple(
        row["sn_mva" if kind == "trafo" else f"sn_{side}_mva"]
        * derating
        / row[f"vn_{side}_kv"]
        / sqrt(3)
        for side in sides
    )


def _switched_lines(net: Any, fed: list[int]) -> set[int]:
    """The ties, and the lines on each tie's loop if that loop has no switch of its own."""
    ties = net.line[~net.line.in_service]
    chosen = set(ties.index.tolist())
    if not chosen:
        return chosen
    graph = _closed_graph(net)
    graph.add_edges_from(pairwise(fed), line=None, switch=False)
    for _, tie in rows(ties):
        try:
            path = nx.shortest_path(graph, tie["from_bus"], tie["to_bus"])
        except nx.NetworkXNoPath:
            continue
        loop = [graph.edges[edge] for edge in pairwise(path)]
        if not any(edge["switch"] for edge in loop):
            chosen |= {edge["line"] for edge in loop if edge["line"] is not None}
    return chosen


def _closed_graph(net: Any) -> nx.Graph:
    """The buses as normally joined. An edge tells its line, and whether it has a switch."""
    graph = nx.empty_graph(net.bus.index.tolist())
    closed: dict[Element, bool] = {}
    for _, row in rows(net.switch):
        element = SWITCHED[row["et"]], row["element"]
        closed[element] = closed.get(element, True) and row["closed"]
        if row["et"] == "b" and row["closed"]:
            graph.add_edge(row["bus"], row["element"], line=None, switch=True)
    for kind in SIDES:
        for index, row in rows(net[kind]):
            if row["in_service"] and closed.get((kind, index), True):
                edges = pairwise(row[column] for column in bus_columns(kind))
                line = index if kind == "line" else None
                graph.add_edges_from(edges, line=line, switch=(kind, index) in closed)
    graph.remove_nodes_from(net.bus.index[~net.bus.in_service])
    return graph
