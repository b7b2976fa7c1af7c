"""A converted grid's power flow, and how far it is from the solution that its source gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Factors, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.network import Network

_NOTED_PU = 1e-4
_MOST_STEPS, _CONVERGED_PU = 30, 1e-7
# Machines that hold one bus have the same effect on it to within this, and share the work.
_SAME_EFFECT = 1e-8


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


def _newton(network: Network, x: Phasors, y: Reals, holds: Sequence[Hold]) -> bool:
    """Move x and the holds' inputs to the solution, in place."""
    grid, at, size = network.grid, network.grid.layout, len(x)
    inputs, held = [own.input for own in holds], [own.node for own in holds]
    for _ in range(_MOST_STEPS):
        probes, drawn = network.probes(x), y.copy()
        for k, load in enumerate(grid.loads):
            if load.response:
                rated = np.array([complex(y[at.p][k], y[at.q][k])])
                (power,) = load.response.drawn(rated, np.abs(probes[[k]]))
                drawn[at.p][k], drawn[at.q][k] = power.real, power.imag
        error = network.matrix @ x - network.feed @ network.drives(probes, drawn)
        by_solution, by_input = network.tangent(x, drawn)
        right = np.column_stack([np.r_[error.real, error.imag], by_input[:, inputs].toarray()])
        try:
            parts = -Factors(by_solution).solve(right)
            moves = parts[:size] + 1j * parts[size:]
            along = (moves[held] * np.exp(-1j * np.angle(x[held]))[:, None]).real
            short = np.array([own.vm_pu for own in holds]) - np.abs(x[held]) - along[:, 0]
            change = np.linalg.lstsq(along[:, 1:], short, _SAME_EFFECT)[0]
        except (RuntimeError, np.linalg.LinAlgError):
            return False
        step = moves @ np.r_[1, change]
        x += step
        y[inputs] += change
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
