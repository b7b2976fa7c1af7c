"""The power flow of estimated snapshots, again and with changes.

The power flow of an estimate's loads is not quite the estimate, whose voltages also follow from
what the readings show of the grid's errors. So only the change is taken from the power flow:

    v = v_estimate + (v_flow(y + change) − v_flow(y))
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import Grid, Load, Port
from gridinv.physics.network import Network, Variables
from gridinv.physics.operation.controllers import Controllers
from gridinv.physics.powerflow import power_flow
from gridinv.physics.topology import Topology
from gridinv.studies.inverters import Inverter

_TOLERANCE_PU = 1e-5
# Past this many steps a power flow is so near to collapse that it counts as having no solution.
_MOST_STEPS = 60
_MOST_MOVES = 60  # of the controls in one snapshot
_INSIDE = 1e-3  # of its band: where a controller is put that the estimate has just outside it


class Cases(NamedTuple):
    """Snapshots, or draws of them, a row each.

    Attributes:
        y: The inputs of `Flows.grid`, with the power that each load draws at its rated voltage.
        topology: Each one's place in `Flows.topologies`.
        offset: The estimate's node voltages, less the power flow's.
        shift: What to take off the quantity that each controller watches. NaN holds it still.
    """

    y: Reals
    topology: Indices
    offset: Phasors
    shift: Reals

    def take(self, rows: Indices | Flags | slice) -> "Cases":
        return Cases(*(part[rows] for part in self))  # type: ignore[arg-type]


class Solved(NamedTuple):
    """Solved cases, a row each. `v` and `x` are NaN where there is no solution.

    Attributes:
        v: The node voltages, anchored to the estimate.
        x: The power flow's own solution.
        y: The inputs, with the power in fact drawn and the positions that the controls settled on.
    """

    v: Phasors
    x: Phasors
    y: Reals
    solved: Flags


class Flows:
    """A grid with a new connection at each of `ports`.

    Attributes:
        grid: With a load for each new connection, after its own.
        topologies: The switching states that cases refer to. The list may grow.
    """

    def __init__(
        self,
        grid: Grid,
        topologies: list[Topology],
        ports: Sequence[Port] = (),
        inverter: Inverter | None = None,
    ) -> None:
        spans, respond = customers_of(grid).spans(ports), (inverter or Inverter()).response
        new = [
            Load("new", k, "", port, 0j, role="free", response=respond(span))
            for k, (port, span) in enumerate(zip(ports, spans.tolist(), strict=True))
        ]
        self.grid, self.loads = replace(grid, loads=(*grid.loads, *new)), len(grid.loads)
        self.topologies, self.size = topologies, Variables(self.grid).size
        self._networks: dict[int, tuple[Network, Controllers]] = {}
        at, count = self.grid.layout, len(self.grid.loads)
        self.new_p, self.new_q = slice(self.loads, count), slice(count + self.loads, at.q.stop)
        self.own = np.delete(np.arange(at.size), np.r_[self.new_p, self.new_q])
        self._delays = np.zeros(len(grid.controls))
        for controller in grid.controllers:
            self._delays[list(controller.controls)] = controller.delay_s
        self._responses = defaultdict(list)
        for k, load in enumerate(grid.loads):
            if load.response:
                self._responses[load.response].append(k)

    def network(self, topology: int) -> Network:
        if topology not in self._networks:
            state = self.topologies[topology]
            network = Network(self.grid, state.closed, state.cut)
            self._networks[topology] = network, Controllers(network)
        return self._networks[topology][0]

    def anchor(self, y: Reals, topology: Indices, v: Phasors) -> tuple[Cases, Solved]:
        """From an estimate's inputs and node voltages: the cases, and their solution unchanged."""
        grid, at = self.grid, self.grid.layout
        inputs = np.zeros((len(y), at.size))
        inputs[:, self.own] = y
        shift = np.zeros((len(y), len(grid.controllers)))
        cases = Cases(inputs, topology, np.zeros(v.shape, complex), shift)
        solved = self._flow(cases, drawn=True)
        for number in np.unique(topology).tolist():
            rows, network = np.flatnonzero(topology == number), self.network(number)
            cases.offset[rows] = np.nan_to_num(v[rows] - solved.v[rows]) * network.live
            vm = np.abs(network.probes(solved.x[rows]))
            for response, loads in self._responses.items():
                factor = response.drawn(np.full((len(rows), len(loads)), 1 + 1j), vm[:, loads])
                for part, own in ((at.p, factor.real), (at.q, factor.imag)):
                    inputs[:, part][np.ix_(rows, np.array(loads))] /= np.where(own > 0, own, 1)
            if grid.controllers:
                shift[rows] = self._shift(
                    number, solved.x[rows], solved.y[rows], cases.offset[rows]
                )
        return cases, solved._replace(v=solved.v + cases.offset)

    def _shift(self, topology: int, x: Phasors, y: Reals, offset: Phasors) -> Reals:
        """What puts each controller at rest in the estimate, as it must have been.

        One that the estimate has over half its band outside that band is not in control.
        """
        grid, controllers = self.grid, self._networks[topology][1]
        shift = np.zeros((len(x), len(grid.controllers)))
        for k, own in enumerate(grid.controllers):
            if own.watches == "voltage":
                nodes = [node for node, _ in own.ports]
                shift[:, k] = (abs(x[:, nodes]) - abs(x[:, nodes] + offset[:, nodes])).mean(1)
        reaction = controllers.react(x, y, shift=shift)
        moves = reaction.positions != np.rint(y[:, grid.layout.controls])
        restless = np.stack([moves[:, own.controls].any(1) for own in grid.controllers], 1)
        band = np.array([own.high - own.low for own in grid.controllers])
        excess = reaction.excess * restless
        shift += excess + np.sign(excess) * _INSIDE * np.nan_to_num(band, posinf=0)
        return np.where(np.abs(excess) > band / 2, np.nan, shift)

    def add(self, cases: Cases, power: Phasors) -> Cases:
        """The cases with this power at the new connections, (cases, ports)."""
        y = cases.y.copy()
        y[:, self.new_p], y[:, self.new_q] = power.real, power.imag
        return cases._replace(y=y)

    def solve(self, cases: Cases, *, respond: bool = True) -> Solved:
        """With `respond`, the controls with the shortest delay step until none would move.

        Controls that hunt are left where they first come back to.
        """
        solved, at = self._flow(cases), self.grid.layout.controls
        rows = np.flatnonzero(solved.solved & np.isfinite(cases.shift).any(1) & respond)
        visited = [cases.y[:, at]]
        while len(rows) and len(visited) <= _MOST_MOVES:
            steps = self._steps(cases.take(rows), solved.x[rows], solved.y[rows])
            rows, steps = rows[steps.any(1)], steps[steps.any(1)]
            if not len(rows):
                break
            moved = cases.take(rows)
            moved.y[:, at] = positions = solved.y[rows, at] + steps
            for whole, part in zip(solved, self._flow(moved), strict=True):
                whole[rows] = part
            back = np.any([(before[rows] == positions).all(1) for before in visited], axis=0)
            rows = rows[~back & solved.solved[rows]]
            visited.append(solved.y[:, at].copy())
        return solved

    def _steps(self, cases: Cases, x: Phasors, y: Reals) -> Reals:
        now = np.rint(y[:, self.grid.layout.controls])
        wanted = now.copy()
        for number in np.unique(cases.topology).tolist():
            rows = cases.topology == number
            react = self._networks[number][1].react
            wanted[rows] = react(x[rows], y[rows], shift=cases.shift[rows]).positions
        delays = np.where(wanted != now, self._delays, np.inf)
        return np.sign(wanted - now) * (delays == delays.min(1, keepdims=True))

    def _flow(self, cases: Cases, *, drawn: bool = False) -> Solved:
        count, nodes = len(cases.y), len(self.grid.nodes)
        x, y = np.empty((count, self.size), complex), np.empty(cases.y.shape)
        v, solved = np.empty((count, nodes), complex), np.empty(count, bool)
        for number in np.unique(cases.topology).tolist():
            rows, network = np.flatnonzero(cases.topology == number), self.network(number)
            flow = power_flow(
                network, cases.y[rows], drawn=drawn, tolerance=_TOLERANCE_PU, most_steps=_MOST_STEPS
            )
            x[rows], y[rows], solved[rows] = flow.x, flow.y, flow.solved
            v[rows] = flow.x[:, :nodes] + cases.offset[rows] * network.live
        return Solved(v, x, y, solved)
