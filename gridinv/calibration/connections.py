"""Customers, transformers and laterals that may be connected elsewhere than is filed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gridinv.calibration.tree import Tree
from gridinv.physics.arrays import GROUND, Flags, Indices
from gridinv.physics.edits import Reconnection
from gridinv.physics.grid import Branch, Grid, Load
from gridinv.physics.parameters import is_transformer
from gridinv.physics.sensors import Sensor, View
from gridinv.physics.topology import element_name
from gridinv.priors import rates

Nodes = tuple[int, ...]
"""Where some conductors join a bus: at its phases, and then at its neutral."""

_SAME_VOLTAGE = 1.2  # as a ratio


@dataclass(frozen=True, eq=False)
class Link:
    """What joins something to the rest of the grid: a branch, a customer's loads, or a voltmeter.

    Attributes:
        branch, bus: The branch and the bus that it feeds, or −1.
        loads: Those that are connected at `nodes` themselves.
        what, name: As a clerk knows it.
        phases: Its other places at the same bus.
        alike: For one customer: the key of the places on other transformers that could take it.
        sensors: Those at `nodes` that move with it.
    """

    nodes: Nodes
    branch: int
    bus: int
    loads: tuple[int, ...]
    what: str
    name: str
    phases: tuple[Nodes, ...]
    alike: tuple[int, ...] | None
    sensors: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """A link is at `nodes` from the row `start` of the history to before `end`, and else as filed.

    Attributes:
        odds: Its prior log odds.
        lasts: It is still so at the end of the history.
    """

    link: Link
    nodes: Nodes
    start: int
    end: int
    odds: float
    lasts: bool

    @property
    def present(self) -> Nodes:
        return self.nodes if self.lasts else self.link.nodes


class Connections:
    """All the links of a grid.

    Attributes:
        places: By `Link.alike`: where customers are connected, and the transformers' terminals.
    """

    def __init__(
        self, grid: Grid, sensors: Sequence[Sensor], views: Sequence[View], tree: Tree, exact: bool
    ) -> None:
        self.grid, self.tree, self._sensors, self._views = grid, tree, sensors, views
        self._at: dict[int, list[int]] = defaultdict(list)
        for k, node in enumerate(grid.nodes):
            self._at[tree.bus[k]] += [k] if self._is_neutral(k) or not node.hidden else []
        self._sensor_bus = tree.bus[np.array([view.node for view in views], dtype=int)]
        self._sensors_at: dict[int, list[int]] = defaultdict(list)
        for k, bus in enumerate(self._sensor_bus.tolist()):
            self._sensors_at[bus].append(k)
        self._levels = sorted({round(node.base_kv, 6) for node in grid.nodes})
        self._customers = _customers(grid)
        self._load_bus = tree.bus[
            np.array([grid.loads[own[0]].port[0] for own in self._customers], dtype=int)
        ]
        self.links = [] if exact else [*self._branch_links()]
        self.links += [] if exact else [*self._load_links()]
        self.links += self._voltmeter_links()
        self.places: dict[tuple[int, ...], list[Nodes]] = defaultdict(list)
        customers = [link for link in self.links if link.alike]
        buses = {tree.bus[link.nodes[0]] for link in customers}
        buses |= set(np.flatnonzero((tree.transformer == tree.feed) & (tree.feed >= 0)).tolist())
        for key in {link.alike for link in customers if link.alike}:
            for bus in sorted(buses):
                own = self._sockets(bus, key[1], bool(key[2]))
                self.places[key] += [nodes for nodes in own if self._key(nodes) == key]
        several = {
            key for key, own in self.places.items() if len({*map(self.transformer, own)}) > 1
        }
        self.links = [link for link in self.links if link.phases or link.alike in several]

    def transformer(self, nodes: Nodes) -> int:
        return int(self.tree.transformer[self.tree.bus[nodes[0]]])

    def odds(self, link: Link, nodes: Nodes) -> float:
        """The prior log odds that a link is there."""
        if nodes in link.phases:
            return float(np.log(rates.WRONG_PHASE.chance / len(link.phases)))
        return float(np.log(rates.WRONG_TRANSFORMER.chance / len(self.places[link.alike or ()])))

    def moving(self, moves: Iterable[Move]) -> "Indices":
        """The bus that each sensor is behind, after some customers have moved."""
        buses = self._sensor_bus.copy()
        for move in moves:
            if move.present not in (move.link.nodes, *move.link.phases):
                buses[self.sensors(move.link, self._sensor_bus)] = self.tree.bus[move.present[0]]
        return buses

    def sensors(self, link: Link, buses: Indices) -> Flags:
        """All that move with a link, given `moving`."""
        own = np.zeros(len(buses), dtype=bool)
        if link.bus >= 0:
            own = self.tree.behind(link.bus, self._sensor_bus if link.alike else buses)
        own[list(link.sensors)] = True
        return own

    def reconnected(
        self, moves: Iterable[Move]
    ) -> tuple[tuple[Reconnection, ...], tuple[Sensor, ...]]:
        """The edits to the grid, and the sensors, in the present state."""
        grid, edits, sensors = self.grid, [], list(self._sensors)
        for move in (own for own in moves if own.lasts):
            link, pairs = move.link, list(zip(move.link.nodes, move.nodes, strict=True))
            edits += [Reconnection("load", k, *own) for k in link.loads for own in pairs]
            edits += [
                Reconnection("branch", link.branch, *own) for own in pairs if link.branch >= 0
            ]
            names = str.maketrans(
                {
                    grid.nodes[a].phase: grid.nodes[b].phase
                    for a, b in pairs
                    if len(grid.nodes[a].phase) == 1
                }
            )
            for k in link.sensors:
                sensors[k] = replace(sensors[k], phase=sensors[k].phase.translate(names))
                if link.branch >= 0 and sensors[k].element_type != "bus":
                    branch = grid.branches[link.branch]
                    sensors[k] = replace(
                        sensors[k], side=branch.sides[branch.nodes.index(pairs[0][0])]
                    )
                elif sensors[k].element_type == "bus" and move.nodes not in link.phases:
                    load = grid.loads[link.loads[0]]
                    sensors[k] = replace(sensors[k], element_type=load.kind, element=load.index)
        return tuple(own for own in edits if own.filed != own.found), tuple(sensors)

    def _is_neutral(self, node: int) -> bool:
        return self.grid.nodes[node].phase.startswith("n")

    def _sockets(self, bus: int, width: int, neutral: bool) -> list[Nodes]:
        """Each way to take so many of a bus's phases, in their order of rotation."""
        phases = [k for k in self._at[bus] if not self._is_neutral(k)]
        phases.sort(key=lambda k: self.grid.nodes[k].phase)
        back = [k for k in self._at[bus] if self._is_neutral(k)][:neutral]
        if width > len(phases) or len(back) < neutral:
            return []
        starts = range(len(phases) if width < len(phases) else 1)
        return [(*(2 * phases)[k : k + width], *back) for k in starts]

    def _key(self, nodes: Nodes) -> tuple[int, ...]:
        kv, neutrals = self.grid.nodes[nodes[0]].base_kv, sum(map(self._is_neutral, nodes))
        level = int(np.searchsorted(self._levels, kv / _SAME_VOLTAGE))
        return level, len(nodes) - neutrals, neutrals

    def _link(
        self, nodes: Iterable[int], widest: int, customer: bool
    ) -> tuple[Nodes, tuple[Nodes, ...], tuple[int, ...] | None]:
        """Its nodes in order, its other phases if it has at most `widest`, and its key."""
        own = tuple(sorted(set(nodes) - {GROUND}, key=lambda k: (self._is_neutral(k), k)))
        key = self._key(own)
        sockets = self._sockets(self.tree.bus[own[0]], key[1], bool(key[2]))
        if (same := next((one for one in sockets if set(one) == set(own)), None)) is None:
            return own, (), None
        others = tuple(one for one in sockets if one != same and key[1] <= widest)
        return same, others, key if customer and self.transformer(same) >= 0 else None

    def _branch_links(self) -> Iterator[Link]:
        grid, tree = self.grid, self.tree
        loads = np.cumsum(np.bincount(self._load_bus + 1, minlength=len(tree.end) + 1))
        transformers = np.append(0, np.cumsum((tree.transformer == tree.feed) & (tree.feed >= 0)))
        served, stepped = (own[tree.end] - own[:-1] for own in (loads, transformers))
        single = (served == 1) & (stepped == 0) & (tree.feed >= 0) & tree.alone
        self._serviced = single[self._load_bus]
        fed = Counter(tree.feed.tolist())
        for bus in np.flatnonzero(tree.alone & (tree.feed >= 0) & (served > 0)).tolist():
            place, joint = int(tree.feed[bus]), tree.parent[bus]
            branch: Branch | Load = grid.branches[place]
            near = [k for k in grid.branches[place].nodes if tree.bus[k] == joint]
            if fed[place] > 1 or not set(near) <= set(self._at[joint]):
                continue
            widest = 1 + is_transformer(grid.branches[place])
            nodes, phases, alike = self._link(near, widest, single[bus] and not single[joint])
            own = self._own(joint, nodes, [branch])
            what = "Lateral"
            if stepped[bus] == 1:
                below = tree.transformer[bus : tree.end[bus]]
                below = below[below != tree.transformer[joint]][0]
                if (
                    tree.transformer[self._load_bus[tree.behind(bus, self._load_bus)]] == below
                ).all():
                    what, branch = "Transformer", grid.branches[below]
            elif single[bus]:
                first = self._customers[int(tree.behind(bus, self._load_bus).argmax())][0]
                what, branch = "Customer", grid.loads[first]
            yield Link(nodes, place, bus, (), what, element_name(branch), phases, alike, own)

    def _load_links(self) -> Iterator[Link]:
        grid, sharing = self.grid, Counter(self._load_bus.tolist())
        for own, bus, serviced in zip(self._customers, self._load_bus, self._serviced, strict=True):
            loads = [grid.loads[k] for k in own]
            if len({load.port for load in loads}) == 1:
                nodes, phases, alike = self._link(loads[0].port, 2, not serviced)
                sensors = self._own(bus, nodes, loads)
                # A bus's meter is the customer's own if nothing else is there.
                at_bus = [
                    k for k in self._sensors_at[bus] if self._sensors[k].element_type == "bus"
                ]
                phased = [self._views[k].node for k in at_bus if self._sensors[k].phase]
                if sharing[bus] == 1 and set(phased) <= set(nodes):
                    sensors += tuple(at_bus)
                name = element_name(loads[0])
                yield Link(nodes, -1, -1, own, "Customer", name, phases, alike, sensors)

    def _own(self, bus: int, nodes: Nodes, elements: Sequence[Branch | Load]) -> tuple[int, ...]:
        """The sensors at a bus that name one of these elements."""
        labels = {
            (kind, str(label).casefold())
            for own in elements
            for kind in (own.kind, "customer")
            for label in (own.index, own.name)
        }
        return tuple(
            k
            for k in self._sensors_at[bus]
            if (self._sensors[k].element_type, str(self._sensors[k].element).strip().casefold())
            in labels
        )

    def _voltmeter_links(self) -> Iterator[Link]:
        """The only voltmeter at a bus may read another phase than is filed."""
        taken = {k for link in self.links if link.phases for k in link.sensors}
        for at_bus in self._sensors_at.values():
            own = [k for k in at_bus if self._sensors[k].quantity.is_voltmeter]
            if (
                len(own) == 1
                and own[0] not in taken
                and self._sensors[own[0]].element_type == "bus"
            ):
                nodes, phases, _ = self._link((k for k, _ in self._views[own[0]].phasor), 2, False)
                name = self._sensors[own[0]].name
                yield Link(nodes, -1, -1, (), "Sensor", name, phases, None, (own[0],))


def _customers(grid: Grid) -> list[tuple[int, ...]]:
    """The loads of each element. Plant goes with the one demand that shares its connection."""
    elements, at_port = defaultdict(list), defaultdict(list)
    for k, load in enumerate(grid.loads):
        elements[load.kind, load.index].append(k)
    for own in elements.values():
        at_port[tuple(grid.loads[k].port for k in own)].append(own)
    found: list[tuple[int, ...]] = []
    for alike in at_port.values():
        alike.sort(key=lambda own: grid.loads[own[0]].role != "demand")
        demands = sum(grid.loads[own[0]].role == "demand" for own in alike)
        found += [tuple(k for own in alike for k in own)] if demands == 1 else map(tuple, alike)
    return found
