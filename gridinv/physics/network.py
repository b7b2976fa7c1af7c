"""The equations of a grid in one switching state.

The solution x holds the node voltages and then the currents of the switches, tap changers, sources
and loads. The sparse admittance matrix is bordered with a row for each of those currents
(modified nodal analysis), so that ideal elements need no huge admittance:

    matrix @ x = feed @ drives(probe @ x, y)

The matrix is fixed, and factorised once. All that depends on the inputs y is in the drives:

    a load draws the current conj(s / v), where the probe v is the voltage across its port;
    a control away from its normal position adds gain · (position − normal) · probe;
    a source imposes its magnitude.

Arrays have a row a snapshot.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from gridinv.errors import GridError
from gridinv.physics.arrays import Factors, Flags, Phasors, Reals, Row, across, as_real, stack
from gridinv.physics.grid import GROUND, Grid
from gridinv.physics.topology import live_nodes

# Decides how the current divides round a ring of closed switches. Too small to move a voltage.
_CONTACT_PU = 1e-13
# Ties dead nodes to ground, so that the matrix stays regular.
_LEAK_PU = 1e-4
# A neutral that no source reaches may still carry current to earth. Its leak is this share of its
# own admittance, just above rounding.
_NEUTRAL_LEAK = 1e-12


class Variables:
    """Where the current of each switch pole, tap pole, source node and load lies in x.

    Currents flow through a switch from its first node to its second, out of a tap changer at
    its outer node, out of a source, and into a load.
    """

    def __init__(self, grid: Grid) -> None:
        self.size = len(grid.nodes)
        self.switches = [self._take(len(switch.poles)) for switch in grid.switches]
        self.taps = [self._take(len(tap.poles)) for tap in grid.taps]
        self.sources = [self._take(len(source.nodes)) for source in grid.sources]
        self.loads = self._take(len(grid.loads))

    def _take(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)


@lru_cache(maxsize=4)  # each switching state asks again
def admittance_matrix(grid: Grid) -> sparse.csr_array:
    """The nodal admittance of the branches, and of the capacitors in their normal positions."""
    rows: list[list[tuple[int, complex]]] = [[] for _ in grid.nodes]
    for branch in grid.branches:
        for node, row in zip(branch.nodes, branch.admittance.tolist(), strict=True):
            rows[node] += zip(branch.nodes, row, strict=True)
    for bank in grid.capacitors:
        for port in bank.ports:
            for node, sign in across(port):
                if node != GROUND:
                    rows[node] += across(port, sign * bank.position * bank.admittance)
    return stack(rows, len(grid.nodes))


def _without(grid: Grid, cut: Sequence[int]) -> Grid:
    branches = (
        replace(branch, admittance=0 * branch.admittance) if k in cut else branch
        for k, branch in enumerate(grid.branches)
    )
    return replace(grid, branches=tuple(branches))


class Network:
    """The equations of `grid` with the switches `closed` (by default, as they normally are).

    Attributes:
        cut: The branches that are out. `grid` has them with no admittance.
        live, served: Whether each node, and each load, has a supply.
        probe: (probes, x). The loads' probes come first, then the controls'.
        feed: (x, drives). A drive for each probe, in the same order, then one for each source.
        gain, control: For each of the controls' probes, its gain and the control it belongs to.
    """

    def __init__(self, grid: Grid, closed: Flags | None = None, cut: Sequence[int] = ()) -> None:
        self.grid, self.cut = _without(grid, cut) if cut else grid, cut
        self.closed = grid.closed if closed is None else np.asarray(closed, dtype=bool)
        self.variables = Variables(grid)
        self.live = live_nodes(grid, self.closed, cut)
        self.served = np.array([self.live[load.port[0]] for load in grid.loads], dtype=bool)
        self.normal = grid.nominal[grid.layout.controls]
        self.matrix = self._matrix()
        self._connect_drives()

    def _matrix(self) -> sparse.csc_array:
        grid, at = self.grid, self.variables
        equations: list[Row] = []  # the equation that goes with each current
        draws: list[Row] = []  # how much of that current leaves each node
        for switch, closed, currents in zip(grid.switches, self.closed, at.switches, strict=True):
            for pole, current in zip(switch.poles, currents, strict=True):
                contact = [*across(pole), (current, -_CONTACT_PU)]
                equations.append(contact if closed else [(current, 1)])
                draws.append(across(pole))
        for tap in grid.taps:
            for outer, inner, common in tap.poles:
                ratio = complex(tap.ratio)
                equations.append(across((outer, common)) + across((inner, common), -ratio))
                draws.append(across((common, outer)) + across((inner, common), ratio.conjugate()))
        for node in (node for source in grid.sources for node in source.nodes):
            equations.append([(node, 1)])
            draws.append([(node, -1)])
        for load, current in zip(grid.loads, at.loads, strict=True):
            equations.append([(current, 1)])
            draws.append(across(load.port))
        nodal = admittance_matrix(grid)
        neutral = np.array([node.phase.startswith("n") for node in grid.nodes])
        leak = np.where(neutral, _NEUTRAL_LEAK * (1 + np.abs(nodal.diagonal())), _LEAK_PU)
        nodal = nodal + sparse.diags_array(leak * ~self.live)
        upper = sparse.hstack([nodal, stack(draws, len(grid.nodes)).T])
        return sparse.csc_array(sparse.vstack([upper, stack(equations, at.size)]))

    def _connect_drives(self) -> None:
        grid, at = self.grid, self.variables
        moving: list[tuple[Row, Row, complex, int]] = []  # probe, feed, gain, control
        for k, (tap, currents) in enumerate(zip(grid.taps, at.taps, strict=True)):
            step = complex(tap.step)
            for (_, inner, common), current in zip(tap.poles, currents, strict=True):
                moving.append((across((inner, common)), [(current, 1)], step, k))
                moving.append(([(current, 1)], across((inner, common)), -step.conjugate(), k))
        for k, bank in enumerate(grid.capacitors, start=len(grid.taps)):
            moving += [(across(port), across(port), -bank.admittance, k) for port in bank.ports]
        probes: list[Row] = [across(load.port) for load in grid.loads]
        feeds: list[Row] = [[(k, served)] for k, served in zip(at.loads, self.served, strict=True)]
        imposed: list[Row] = [
            list(zip(currents, np.exp(1j * np.radians(source.va_degree)), strict=True))
            for source, currents in zip(grid.sources, at.sources, strict=True)
        ]
        self.probe = stack(probes + [entry[0] for entry in moving], at.size)
        self.feed = stack(feeds + [entry[1] for entry in moving] + imposed, at.size).T.tocsr()
        self.gain = np.array([entry[2] for entry in moving], dtype=complex)
        self.control = np.array([entry[3] for entry in moving], dtype=int)

    @cached_property
    def factors(self) -> Factors:
        try:
            return Factors(self.matrix)
        except RuntimeError as error:
            raise GridError(
                f"Grid {self.grid.name!r} has no unique solution. Look for two sources on one "
                "bus, or a part with no path to ground."
            ) from error

    def respond(self, drives: Phasors) -> Phasors:
        """The solution x that these drives cause."""
        return self.factors.solve(self.feed @ drives.T).T

    @cached_property
    def no_load(self) -> Phasors:
        """The solution with nothing drawn and every control in its normal position."""
        drives = np.zeros((1, self.feed.shape[1]), dtype=complex)
        drives[0, self.probe.shape[0] :] = self.grid.nominal[self.grid.layout.sources]
        return self.respond(drives)[0]

    @property
    def source_variables(self) -> tuple[list[int], list[int]]:
        """Where the voltage and the current of each source node lie in x."""
        nodes = [node for source in self.grid.sources for node in source.nodes]
        return nodes, [current for currents in self.variables.sources for current in currents]

    def probes(self, x: Phasors) -> Phasors:
        """The probes of the solutions x. A load with no supply reads 1, so that it can divide."""
        values = (self.probe @ x.T).T
        values[..., np.flatnonzero(~self.served)] = 1
        return values

    def drives(self, probes: Phasors, y: Reals) -> Phasors:
        """The drives for the inputs y, whose P and Q are the power in fact drawn."""
        at, loads = self.grid.layout, len(self.grid.loads)
        drawn = np.conj((y[..., at.p] + 1j * y[..., at.q]) / probes[..., :loads])
        moved = (y[..., at.controls] - self.normal)[..., self.control]
        added = self.gain * moved * probes[..., loads:]
        return np.concatenate([drawn, added, y[..., at.sources]], axis=-1)

    def tangent(self, x: Phasors, y: Reals) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The derivatives of F = matrix @ x − feed @ drives at one snapshot.

        Returns:
            ∂F/∂x and ∂F/∂y as real matrices, with F and x laid out as [Re; Im].
        """
        at, loads, count = self.grid.layout, len(self.grid.loads), self.probe.shape[0]
        probes = self.probes(x)
        v = probes[:loads]
        linear, conjugate = np.zeros((2, count), dtype=complex)
        linear[loads:] = self.gain * (y[at.controls] - self.normal)[self.control]
        conjugate[:loads] = -np.conj((y[at.p] + 1j * y[at.q]) / v**2)
        feed = self.feed[:, :count]
        by_solution = as_real(
            self.matrix - feed @ sparse.diags_array(linear) @ self.probe,
            -feed @ sparse.diags_array(conjugate) @ self.probe,
        )
        inputs, drives = np.arange(at.size), np.arange(self.feed.shape[1])
        rows = np.concatenate([drives[:loads], drives])
        columns = np.concatenate([inputs[: 2 * loads], inputs[at.controls][self.control]])
        columns = np.concatenate([columns, inputs[at.sources]])
        slopes = [1 / v.conj(), -1j / v.conj(), self.gain * probes[loads:]]
        values = np.concatenate([*slopes, np.ones(len(self.grid.sources))])
        by_input = -self.feed @ sparse.csr_array((values, (rows, columns)), (len(drives), len(y)))
        return by_solution, sparse.csr_array(sparse.vstack([by_input.real, by_input.imag]))
