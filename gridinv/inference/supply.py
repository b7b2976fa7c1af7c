"""Voltmeters that read nothing: whether the meter is away, or the supply may be."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import edges
from gridinv.trained.parameters import ModelParameters

DEAD_PU = 0.5
# A meter that has read nothing in all of this many snapshots was never there.
_NEVER_THERE = 48


class Supply:
    """Masks are (snapshots, sensors)."""

    def __init__(self, params: ModelParameters) -> None:
        self._params, self._grid = params, params.grid
        self._voltmeters = params.voltmeters

    def __call__(self, readings: Reals, dead: Flags, in_order: bool) -> Flags:
        """The readings of meters that are absent.

        A working meter on a dead bus reads noise, and so do its neighbours. One that is not there
        reads a fixed value on all its channels, alone.

        Args:
            dead: The voltmeters that read next to nothing.
            in_order: Each row follows the last in time.
        """
        alive: np.ndarray = self._voltmeters & (readings >= DEAD_PU)
        fixed, same = readings == 0, (readings[1:] == readings[:-1]) & in_order
        fixed[1:] |= same
        fixed[:-1] |= same
        silent = dead & fixed & ~self._at_bus(alive | (dead & ~fixed)) & alive.any(1, keepdims=True)
        new = silent & (alive.any(0) | (len(readings) < _NEVER_THERE or not in_order))
        for pattern in np.unique(new[new.sum(1) > 1], axis=0):
            rows = np.flatnonzero((new == pattern).all(1))
            silent[rows] &= ~self._together(pattern, np.asarray(alive[rows].any(0)))
        return silent | (self._at_bus(silent) & (readings == 0) & ~self._params.positions)

    @cached_property
    def _nodes(self) -> Indices:
        return np.array([view.node for view in self._params.views])

    @cached_property
    def _bus(self) -> Indices:
        """A number for each node's bus."""
        return np.unique([str(node.bus) for node in self._grid.nodes], return_inverse=True)[1]

    def _at_bus(self, mask: Flags) -> Flags:
        """The sensors at the same bus as one in the mask."""
        at = sparse.eye_array(self._bus.max() + 1, format="csr")[self._bus[self._nodes]]
        return (mask @ at @ at.T) > 0

    @cached_property
    def _graph(self) -> tuple[sparse.csr_array, Indices]:
        """The buses as they are normally joined, and the next towards a source from each."""
        root = self._bus.max() + 1  # stands behind all sources
        fed = [(root, self._bus[source.nodes[0]]) for source in self._grid.sources]
        pairs = np.vstack([self._bus[edges(self._grid, self._grid.closed)[:, :2]], fed])
        graph = sparse.csr_array((np.ones(len(pairs)), pairs.T), shape=(root + 1,) * 2)
        return graph, breadth_first_order(graph, root, directed=False)[1]

    def _together(self, silent: Flags, alive: Flags) -> Flags:
        """The silent voltmeters that one outage would explain at more than one bus."""
        (graph, parent), site = self._graph, self._bus[self._nodes]
        dark, front = np.ones(graph.shape[0], dtype=bool), site[alive]
        while len(front):
            dark[front], front = False, np.unique(parent[front])
            front = front[(front >= 0) & dark[front.clip(0)]]
        kept = sparse.diags_array(dark.astype(float))
        region = connected_components(kept @ graph @ kept, directed=False)[1]
        sites = np.bincount(region[np.unique(site[silent])], minlength=len(region))
        return silent & (sites[region[site]] > 1)
