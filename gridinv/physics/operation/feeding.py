"""What feeds what, in one switching state."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from gridinv.physics.arrays import Flags, Indices
from gridinv.physics.grid import Grid
from gridinv.physics.topology import Topology, edges, live_nodes


class Feeding:
    """A shortest path from each node to a source.

    Attributes:
        live: Whether each node has one.
    """

    def __init__(self, grid: Grid, state: Topology) -> None:
        self._grid, self._state = grid, state
        self.live = live_nodes(grid, state.closed, state.cut)

    @cached_property
    def _tree(self) -> tuple[list[int], dict[tuple[int, int], tuple[int, int]]]:
        """Each node's next, and the branch and the switch between two nodes."""
        root, rows = len(self._grid.nodes), edges(self._grid, self._state.closed, self._state.cut)
        fed = [(root, node, -1, -1) for source in self._grid.sources for node in source.nodes]
        rows = np.vstack([rows, fed])
        graph = sparse.csr_array((np.ones(len(rows)), rows[:, :2].T), shape=(root + 1,) * 2)
        parent = breadth_first_order(graph, root, directed=False)[1]
        between = {(min(a, b), max(a, b)): (k, switch) for a, b, k, switch in rows.tolist()}
        return parent.tolist(), between

    def upstream(self, nodes: Indices) -> tuple[set[int], list[int], list[int]]:
        """The nodes, the branches and the switches on the paths of some nodes."""
        (parent, between), passed, elements = self._tree, set[int](), []
        for node in nodes.tolist():
            while node not in passed and parent[node] >= 0:
                passed.add(node)
                elements.append(between[min(node, parent[node]), max(node, parent[node])])
                node = parent[node]
        branches, switches = (sorted({own[k] for own in elements} - {-1}) for k in (0, 1))
        return passed, branches, switches

    def lost(self, state: Topology) -> Flags:
        """The nodes that lose their supply in another state."""
        return self.live & ~live_nodes(self._grid, state.closed, state.cut)
