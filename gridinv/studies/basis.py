"""What every study starts from: an estimate's snapshots, their statuses and their posterior."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.inference.estimate import Estimate
from gridinv.inference.statuses import FAILED, SUSPECT
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.network import Variables
from gridinv.physics.parameters import Places
from gridinv.physics.topology import Topology


class States(NamedTuple):
    """A row a snapshot, and for draws a further axis after it.

    Attributes:
        y: The inputs of the grid, with the power in fact drawn.
        topology: Places in `Basis.topologies`.
        v: The node voltages, or those that were asked for.
    """

    y: Reals
    topology: Indices
    v: Phasors


class Basis(Protocol):
    """An estimate, or a what-if on one. `rows` are snapshots that are `solved`, in any order.

    Attributes:
        collapsed: The snapshots in which a what-if has no solution.
        topologies: The switching states met so far. Draws can add to them.
    """

    grid: Grid
    time: pd.Index
    solved: Flags
    trusted: Flags
    collapsed: Flags
    topologies: list[Topology]

    def mean(self, rows: Indices) -> States: ...

    def mean_errors(self, rows: Indices) -> Reals:
        """The grid's errors that these snapshots show together, as in `physics.parameters`."""

    def sample(self, rows: Indices, draws: int, of: sparse.csr_array) -> States:
        """With the voltages `of @ v`. Draw j goes with row j of `grid_errors` in every snapshot."""

    def grid_errors(self, draws: int) -> Reals:
        """Draws of how far each impedance and ratio is from its mean, as a share of it."""


def numbered(topologies: list[Topology], found: tuple[Topology, ...]) -> Indices:
    """The place of each in the list, to which the new ones are added."""
    topologies += [own for own in dict.fromkeys(found) if own not in topologies]
    return np.array([topologies.index(own) for own in found])


class Estimated:
    """The `Basis` of an estimate."""

    def __init__(self, estimate: Estimate, time: pd.Index) -> None:
        self.grid, self.time = estimate.params.grid, time
        self.solved, self.trusted = estimate.status < FAILED, estimate.status < SUSPECT
        self.collapsed = np.zeros(len(time), bool)
        self.topologies: list[Topology] = []
        self._estimate, self._size = estimate, Variables(self.grid).size
        self._draw_errors: dict[int, Callable[[], Reals]] = {}
        self._known = np.zeros(len(time), bool)
        nodes = len(time), len(self.grid.nodes)
        self._v, self._gap = np.zeros(nodes, complex), np.zeros(nodes, np.complex64)
        self._errors = np.zeros((len(time), Places.of(self.grid).size), np.float32)
        self._y, self._topology = estimate.y, np.zeros(len(time), int)

    def mean(self, rows: Indices) -> States:
        """The nodes that a result shows have its own voltages, to the last digit."""
        estimate, shown = self._estimate, self.grid.shown
        if len(new := np.unique(rows[~self._known[rows]])):
            nodes = sparse.eye_array(len(self.grid.nodes), self._size, format="csr")
            mean = estimate.posterior.mean(new, nodes)
            stated = estimate.vm[new] * np.exp(1j * np.radians(estimate.va[new].astype(float)))
            v = mean.x.copy()
            v[:, shown] = np.where(np.isnan(stated), v[:, shown], stated)
            self._v[new], self._gap[new], self._errors[new] = v, v - mean.x, mean.errors
            self._topology[new] = numbered(self.topologies, mean.topologies)[mean.topology]
            self._known[new] = True
        return States(self._y[rows].astype(float), self._topology[rows], self._v[rows])

    def mean_errors(self, rows: Indices) -> Reals:
        self.mean(rows)
        return self._errors[rows].mean(0, dtype=float)

    def sample(self, rows: Indices, draws: int, of: sparse.csr_array) -> States:
        self.mean(rows)
        distinct, back = np.unique(rows, return_inverse=True)
        wide = sparse.csr_array((of.data, of.indices, of.indptr), (of.shape[0], self._size))
        drawn = self._estimate.posterior.sample(distinct, draws, of=wide)
        self._draw_errors[draws] = drawn.errors
        v = drawn.x + (of @ self._gap[distinct].T).T[:, None]
        found = States(drawn.y, numbered(self.topologies, drawn.topologies)[drawn.topology], v)
        return found if np.array_equal(rows, distinct) else States(*(own[back] for own in found))  # type: ignore[arg-type]

    def grid_errors(self, draws: int) -> Reals:
        if draws not in self._draw_errors:
            nodes = sparse.eye_array(1, len(self.grid.nodes), format="csr")
            self.sample(np.flatnonzero(self.solved)[:1], draws, nodes)
        return np.expm1(self._draw_errors[draws]())
