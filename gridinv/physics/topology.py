"""Which nodes are joined to which."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gridinv.physics.arrays import Flags, Indices
from gridinv.physics.grid import Branch, Grid, Load


class Topology(NamedTuple):
    """A switching state as a key: whether each switch is closed, and the branches that are out."""

    switches: bytes
    cut: tuple[int, ...] = ()

    @classmethod
    def of(cls, closed: Flags, cut: Sequence[int] = ()) -> "Topology":
        return cls(closed.tobytes(), tuple(sorted(cut)))

    @property
    def closed(self) -> Flags:
        return np.frombuffer(self.switches, dtype=bool).copy()

    def opening(self, switch: int) -> "Topology":
        closed = self.closed
        closed[switch] = False
        return Topology.of(closed, self.cut)

    def cutting(self, branch: int) -> "Topology":
        return Topology.of(self.closed, (*self.cut, branch))


@lru_cache(maxsize=4)
def _edges(grid: Grid) -> Indices:
    """Rows of two nodes that something joins, its branch or −1, and its switch or −1."""
    rows: list[tuple[int, int, int, int]] = []
    for k, branch in enumerate(grid.branches):
        nodes, half = branch.nodes, len(branch.nodes) // 2
        if branch.conductors:
            rows += [(*pair, k, -1) for pair in zip(nodes[:half], nodes[half:], strict=True)]
        else:
            rows += [(nodes[0], node, k, -1) for node in nodes[1:]]
    rows += [(outer, inner, -1, -1) for tap in grid.taps for outer, inner, _ in tap.poles]
    rows += [(*pole, -1, k) for k, switch in enumerate(grid.switches) for pole in switch.poles]
    return np.array(rows, dtype=int).reshape(-1, 4)


def fixed_edges(grid: Grid) -> list[tuple[int, int]]:
    """The pairs of nodes that are joined whatever the switches do."""
    return [(first, second) for first, second, _, switch in _edges(grid).tolist() if switch < 0]


def edges(grid: Grid, closed: Flags, cut: Sequence[int] = ()) -> Indices:
    """The rows of `_edges` that hold in one switching state, with the branches `cut` out."""
    rows = _edges(grid)
    return rows[np.append(closed, True)[rows[:, 3]] & ~np.isin(rows[:, 2], cut)]


def islands(grid: Grid, closed: Flags, cut: Sequence[int] = ()) -> Indices:
    """A number for each node, the same for nodes that are joined."""
    pairs = edges(grid, closed, cut)[:, :2]
    graph = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(len(grid.nodes),) * 2)
    return connected_components(graph, directed=False)[1]


def live_nodes(grid: Grid, closed: Flags, cut: Sequence[int] = ()) -> Flags:
    """Whether each node is joined to a source."""
    island = islands(grid, closed, cut)
    return np.isin(island, island[[node for source in grid.sources for node in source.nodes]])


def element_name(element: Branch | Load) -> str:
    return element.name or f"{element.kind} {element.index}"


def topology_name(grid: Grid, closed: Flags, cut: Sequence[int] = ()) -> str:
    """A switching state as an engineer would say it, such as `151-300 closed, 60-160 open`."""
    moves = [f"{grid.switches[k].name} closed" for k in np.flatnonzero(closed & ~grid.closed)]
    moves += [f"{grid.switches[k].name} open" for k in np.flatnonzero(~closed & grid.closed)]
    moves += [f"{element_name(grid.branches[k])} out" for k in cut]
    return ", ".join(moves) or "normal"
