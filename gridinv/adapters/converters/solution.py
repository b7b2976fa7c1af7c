"""A converted grid's power flow, and how far it is from the solution that its source gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy import sparse

from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Factors, Phasors, Reals, stack
from gridinv.physics.grid import Grid
from gridinv.physics.network import Network

_NOTED_PU = 1e-4
_MOST_STEPS, _CONVERGED_PU = 30, 1e-7


class Hold(NamedTuple):
    """The input at place `input` of y moves, within its limits, to keep `node` at `vm_pu`."""

    input: int
    node: int
    vm_pu: float
    lowest: float = -np.inf
    highest: float = np.inf


def solve(
    network: Network, y: Reals, holds: Sequence[Hold] = (), start: Phasors | None = None
) -> tuple[Phasors, Reals] | None:
    """The solution x and the inputs y, or None. Newton's method also solves a meshed grid.

    Args:
        start: The nodes' voltages to begin with, where they are not 0 or NaN.
    """
    x, y, holds = network.no_load.copy(), y.copy(), list(holds)
    nodes = np.flatnonzero(network.live)
    x[nodes] = np.exp(1j * np.angle(x[nodes]))
    if start is not None:
        x[: len(start)] = np.where(np.abs(start) > 0, start, x[: len(start)])
    while True:
        with np.errstate(all="ignore"):
            if not _newton(network, x, y, holds):
                return None
        beyond = [own for own in holds if not own.lowest <= y[own.input] <= own.highest]
        if not beyond:
            return x, y
        for own in beyond:
            y[own.input] = np.clip(y[own.input], own.lowest, own.highest)
            holds.remove(own)


def with_inputs(grid: Grid, y: Reals) -> Grid:
    """The grid with the loads' powers and the sources' voltages of y as its nominal ones."""
    at = grid.layout
    powers = zip(grid.loads, (y[at.p] + 1j * y[at.q]).tolist(), strict=True)
    voltages = zip(grid.sources, y[at.sources].tolist(), strict=True)
    return replace(
        grid,
        loads=tuple(replace(own, power=power) for own, power in powers),
        sources=tuple(replace(own, vm_pu=vm_pu) for own, vm_pu in voltages),
    )


def busbars(grid: Grid) -> nx.utils.UnionFind:
    """For each node, one that stands for all that closed switches join it to."""
    joined = nx.utils.UnionFind()
    for pole in (pole for own in grid.switches if own.closed for pole in own.poles):
        joined.union(*pole)
    return joined


def _teams(grid: Grid, holds: Sequence[Hold]) -> list[list[Hold]]:
    """The machines that hold one busbar share the work. None works against a source."""
    at, joined = grid.layout, busbars(grid)
    teams = {joined[own.node]: [own] for own in holds if own.input >= at.sources.start}
    fed = {joined[source.nodes[0]] for source in grid.sources}
    taken, duties = fed | teams.keys(), dict[int, int]()
    for own in (own for own in holds if own.input < at.sources.start):
        place, held = joined[grid.loads[own.input - at.q.start].port[0]], joined[own.node]
        if place not in fed and held not in taken and duties.setdefault(place, held) == held:
            teams.setdefault(held, []).append(own)
    return list(teams.values())


def _newton(network: Network, x: Phasors, y: Reals, holds: Sequence[Hold]) -> bool:
    """Move x and the holds' inputs to the solution, in place."""
    grid, at, size = network.grid, network.grid.layout, len(x)
    teams = _teams(grid, holds)
    held = np.array([team[0].node for team in teams], dtype=int)
    wanted = np.array([team[0].vm_pu for team in teams])
    moved = stack([[(own.input, 1) for own in team] for team in teams], at.size).T.real
    for _ in range(_MOST_STEPS):
        probes, drawn = network.probes(x), y.copy()
        for k, load in enumerate(grid.loads):
            if load.response:
                rated = np.array([complex(y[at.p][k], y[at.q][k])])
                (power,) = load.response.drawn(rated, np.abs(probes[[k]]))
                drawn[at.p][k], drawn[at.q][k] = power.real, power.imag
        error = network.matrix @ x - network.feed @ network.drives(probes, drawn)
        by_solution, by_input = network.tangent(x, drawn)
        along = np.exp(1j * np.angle(x[held]))
        rows = np.tile(np.arange(len(held)), 2)
        magnitudes = sparse.coo_array(
            (np.r_[along.real, along.imag], (rows, np.r_[held, held + size])), (len(held), 2 * size)
        )
        bordered = sparse.block_array([[by_solution, by_input @ moved], [magnitudes, None]])
        try:
            parts = Factors(bordered).solve(np.r_[-error.real, -error.imag, wanted - abs(x[held])])
        except RuntimeError:
            return False
        x += (step := parts[:size] + 1j * parts[size : 2 * size])
        y += moved @ parts[2 * size :]
        if not (largest := np.abs(step[: len(grid.nodes)]).max()) > _CONVERGED_PU:
            return bool(np.isfinite(largest))
    return False


@dataclass(frozen=True)
class Difference:
    """How far a grid's power flow is from its source's at each bus, in pu.

    It is infinite where only one of them has a supply, and None if there is no power flow.
    """

    grid: Grid
    by_node: Mapping[int, float] | None

    @classmethod
    def of(cls, network: Network, x: Phasors | None, theirs: Phasors) -> "Difference":
        """`theirs` is the voltage at each node: 0 with no supply, and NaN if it is not given.

        Tools differ on whether angles count the windings' turns of 30°, so those are left out.
        """
        if x is None:
            return cls(network.grid, None)
        nodes = np.flatnonzero(~np.isnan(theirs))
        ours, theirs = x[nodes], theirs[nodes]
        turns = np.round(np.angle(ours * theirs.conj()) / (np.pi / 6)) * np.pi / 6
        gaps = np.abs(ours - theirs * np.exp(1j * turns))
        gaps = np.where(network.live[nodes] == (theirs != 0), gaps, np.inf)
        return cls(network.grid, dict(zip(nodes.tolist(), gaps.tolist(), strict=True)))

    @property
    def largest(self) -> float:
        return np.inf if self.by_node is None else max(self.by_node.values(), default=0.0)

    def noted(self, source: str) -> Grid:
        """The grid, with a note if it is off by more than `source` is likely to be rounded."""
        if self.largest <= _NOTED_PU:
            return self.grid
        note = f"The power flow {self._finding(source)}."
        return replace(self.grid, notes=(*self.grid.notes, note))

    def judged(self, where: object, source: str, refused_pu: float, remedy: str) -> Grid:
        """As `noted`, but a grid that is further off than `refused_pu` is refused."""
        if self.largest > refused_pu:
            raise GridError(f"{where}: gridinv's power flow {self._finding(source)}. {remedy}")
        return self.noted(source)

    def _finding(self, source: str) -> str:
        if (gaps := self.by_node) is None:
            return f"has no solution, though {source} has one"
        worst = sorted((k for k in gaps if gaps[k] > _NOTED_PU), key=lambda k: -gaps[k])
        if np.isinf(self.largest):
            buses = listing(self.grid.nodes[k].bus for k in worst if np.isinf(gaps[k]))
            return f"and {source} differ on whether these buses have a supply: {buses}"
        buses = listing(self.grid.nodes[k].bus for k in worst)
        return f"differs from {source} by up to {self.largest:.2g} pu, at {buses}"
