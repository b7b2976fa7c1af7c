"""A grid's buses as a tree from its sources, and its lines as sections of one cable."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import GROUND, Flags, Indices
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import is_line, is_transformer
from gridinv.physics.sensors import View

# Windings whose voltages are this close belong to a regulator.
_SAME_LEVEL = 1.25


class Tree:
    """A spanning tree in the normal switching state. Buses are numbered in depth-first order.

    Attributes:
        bus: Of each node.
        parent, end: Of each bus. The buses behind k, and k itself, are range(k, end[k]).
        feed: The branch that feeds each bus, or −1 for a switch or a source.
        alone: Whether nothing but that can ever feed what is behind the bus.
        transformer: The one that each bus is on, or −1.
    """

    def __init__(self, grid: Grid) -> None:
        labels = {bus: k for k, bus in enumerate(dict.fromkeys(node.bus for node in grid.nodes))}
        of_node = np.array([labels[node.bus] for node in grid.nodes])
        top, edges = len(labels), list[tuple[int, int, int, bool]]()
        for k, branch in enumerate(grid.branches):
            first, *others = dict.fromkeys(of_node[list(branch.nodes)].tolist())
            edges += [(first, other, k, True) for other in others]
        for switch in grid.switches:
            pairs = {tuple(of_node[list(pole)].tolist()) for pole in switch.poles}
            edges += [(a, b, -1, switch.closed) for a, b in pairs if a != b]
        edges += [(top, of_node[source.nodes[0]], -1, True) for source in grid.sources]
        touching = defaultdict(list)
        for j, (first, second, _, closed) in enumerate(edges):
            touching[first].append((second, j) if closed else None)
            touching[second].append((first, j) if closed else None)
        number, reached = dict[int, int](), list[tuple[int, int]]()
        waiting = [(bus, 0, -1) for bus in range(top)] + [(top, 0, -1)]
        while waiting:
            bus, above, edge = waiting.pop()
            if bus not in number:
                number[bus] = len(number)
                reached.append((above, edge))
                waiting += [(own[0], number[bus], own[1]) for own in touching[bus] if own]
        self.bus: Indices = np.array([number[k] for k in of_node.tolist()])
        self.parent: Indices = np.array([above for above, _ in reached])
        self.feed: Indices = np.array([edges[j][2] if j >= 0 else -1 for _, j in reached])
        self.end: Indices = np.arange(len(reached)) + 1
        for k in range(len(reached) - 1, 0, -1):
            self.end[self.parent[k]] = max(self.end[self.parent[k]], self.end[k])
        self.alone: Flags = np.ones(len(reached), dtype=bool)
        for j in set(range(len(edges))) - {j for _, j in reached}:
            ends = number[edges[j][0]], number[edges[j][1]]
            for k, other in (ends, ends[::-1]):
                while not k <= other < self.end[k]:
                    self.alone[k], k = False, self.parent[k]
        self.transformer: Indices = np.full(len(reached), -1)
        for k, feed in enumerate(self.feed.tolist()):
            steps_down = feed >= 0 and _steps_down(grid, feed)
            self.transformer[k] = feed if steps_down else self.transformer[self.parent[k]]

    def behind(self, bus: int, buses: Indices) -> Flags:
        return (buses >= bus) & (buses < self.end[bus])


def _steps_down(grid: Grid, place: int) -> bool:
    levels = [grid.nodes[node].base_kv for node in grid.branches[place].nodes]
    return is_transformer(grid.branches[place]) and max(levels) > _SAME_LEVEL * min(levels)


class Section(NamedTuple):
    """Lines of one type in series, with nothing between them. No reading can tell them apart.

    Attributes:
        lines: From the source outwards.
        above: The section that feeds it, if that is of the same type; or −1.
    """

    lines: list[int]
    above: int


def sections(grid: Grid, tree: Tree, views: Sequence[View], types: dict[int, str]) -> list[Section]:
    """All the lines. `types` has each one's type of conductor."""
    nodes = [own.node for own in views] + [n for load in grid.loads for n in load.port]
    nodes += [n for own in grid.capacitors for port in own.ports for n in port]
    nodes += [n for switch in grid.switches for pole in switch.poles for n in pole]
    nodes += [n for tap in grid.taps for pole in tap.poles for n in pole]
    nodes += [n for source in grid.sources for n in source.nodes]
    taken = set(tree.bus[[node for node in nodes if node != GROUND]].tolist())
    degree = Counter(k for own in grid.branches for k in set(tree.bus[list(own.nodes)].tolist()))
    found, of_line = list[Section](), dict[int, int]()

    def phases(k: int) -> list[str]:
        return [grid.nodes[node].phase for node in grid.branches[k].nodes]

    for bus, k in enumerate(tree.feed.tolist()):
        if k in types:
            joint = int(tree.parent[bus])
            before = int(tree.feed[joint])
            above = of_line[before] if types.get(before) == types[k] else -1
            if (
                above >= 0
                and degree[joint] == 2
                and joint not in taken
                and phases(k) == phases(before)
            ):
                found[above].lines.append(k)
                of_line[k] = above
            else:
                of_line[k] = len(found)
                found.append(Section([k], above))
    loose = (k for k, own in enumerate(grid.branches) if is_line(own) and k not in of_line)
    return found + [Section([k], -1) for k in loose]
