"""A pandapower network and its measurements as a least squares problem with no prior."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from gridinv.adapters.pandapower.dropin_readings import read_measurements
from gridinv.errors import UnobservableError, listing
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import GROUND, Branch, Grid, Load
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.observability import loaded, observe
from gridinv.physics.sensors import Sensor
from gridinv.physics.wls import WLS, Fit

ZERO_INJECTION = ("auto", "aux_bus", "no_inj_bus", "zero_pwr_bus")
# Rounding leaves steps of about this size, in pu.
_FINEST_TOLERANCE = 1e-10


class Problem:
    """Every injection and each source's magnitude is free; taps and switches are as they stand.

    The load table says where power may be drawn, and gives the iteration a place to start.

    Attributes:
        groups: A number for each node that is the same across closed switches.
    """

    def __init__(self, net: Any, zero_injection: Any, tolerance: float, most_steps: int) -> None:
        grid = _grid(net)
        self.readings = read_measurements(net, grid)
        self.most_steps, self._tolerance = most_steps, max(tolerance / 10, _FINEST_TOLERANCE)
        self.groups = _groups(grid)
        self.grid = grid = self._with_injections(grid, zero_injection)
        self.meters = Meters(Network(grid), self.readings.sensors)
        self._spread = np.full(grid.layout.size, np.inf)
        self._spread[grid.layout.devices] = 0
        held = [self._is_held(load, zero_injection) for load in grid.loads]
        self._spread[np.flatnonzero(held + held)] = 0
        self.observability = observe(self.meters, spread=self._spread)
        if buses := self.observability.buses:
            raise UnobservableError(
                f"The measurements do not determine the voltage at "
                f"bus{'es' * (len(buses) > 1)} {listing(buses)}. Measure the power there or on the "
                "branches that lead there, and a voltage in each island; or name the buses that "
                "draw nothing in zero_injection.",
                buses=buses,
            )

    def _is_held(self, load: Load, zero_injection: Any) -> bool:
        """Whether the user has said that this element draws nothing."""
        node = load.port[0]
        if isinstance(zero_injection, list):
            return self.grid.nodes[node].bus in zero_injection
        return zero_injection == "zero_pwr_bus" and not load.power and node not in self._metered

    def _with_injections(self, grid: Grid, zero_injection: Any) -> Grid:
        """The grid with a load of unknown power at each bare bus that may inject."""
        sensors = self.readings.sensors
        views = Meters(Network(grid), sensors).nodes
        self._metered = {int(n) for n, s in zip(views, sensors, strict=True) if _reads_power(s)}
        taken = {load.port[0] for load in grid.loads} | {s.nodes[0] for s in grid.sources}
        added = sorted(self._metered - taken)
        has_loads = any(load.role == "demand" for load in grid.loads)
        known = zero_injection in ("no_inj_bus", "zero_pwr_bus") or (
            zero_injection == "auto" and has_loads
        )
        empty = zero_injection if isinstance(zero_injection, list) else []
        injecting = {self.groups[node] for node in (*taken, *added)}
        for node in () if known else grid.shown.tolist():
            if self.groups[node] not in injecting and grid.nodes[node].bus not in empty:
                injecting.add(self.groups[node])
                added.append(node)
        loads = [
            replace(load, power=0) if grid.nodes[load.port[0]].bus in empty else load
            for load in grid.loads
        ]
        loads += [Load("injection", node, "", (node, GROUND), 0) for node in added]
        return replace(grid, loads=tuple(loads))

    def names(self, sensors: Sequence[int]) -> list[str]:
        return [self.readings.sensors[k].name for k in sensors]

    def _solver(self, from_table: bool) -> WLS:
        mean = self.grid.nominal
        mean[: self.grid.layout.q.stop] *= from_table
        start = np.where(self._spread > 0, loaded(self.grid, mean), mean)
        return WLS(
            self.meters, start, self._spread, tolerance=self._tolerance, most_steps=self.most_steps
        )

    def _values(self, without: Sequence[int]) -> Reals:
        values = self.readings.values[None].copy()
        values[0, list(without)] = np.nan
        return values

    def solve(self, *, without: Sequence[int] = ()) -> Fit:
        """The estimate from the load table's state; and from no load, if that fits better."""
        fit = self._solver(from_table=True).solve(self._values(without))
        if fit.fits[0]:
            return fit
        other = self._solver(from_table=False).solve(self._values(without))
        return other if not fit.solved[0] or other.cost[0] < fit.cost[0] else fit

    def wild(self, *, without: Sequence[int]) -> Reals:
        """For a snapshot that does not converge: how far off each reading is, if wildly."""
        return self._solver(from_table=True).wild(self._values(without))[0]


def _reads_power(sensor: Sensor) -> bool:
    return sensor.element_type == "bus" and sensor.measurement_type in ("p", "q", "i")


def _grid(net: Any) -> Grid:
    """The grid, with shunts and the impedances of wards as branches: no bus reading counts them."""
    from gridinv.adapters.pandapower.convert import convert

    conversion = convert(net)
    grid = conversion.grid
    cells = conversion.devices[len(grid.taps) :]
    shunts = [
        ("shunt", index, bank.ports[0][0], bank.position * bank.admittance)
        for (_, index, _), bank in zip(cells, grid.capacitors, strict=True)
    ]
    loads: dict[tuple[str, int | str], Load] = {}
    for load in grid.loads:
        if loads.setdefault((load.kind, load.index), load) is not load:  # a ward's second half
            shunts.append(("ward impedance", int(load.index), load.port[0], load.power.conjugate()))
    branches = [
        Branch(kind, index, "", (node,), ("bus",), np.array([[admittance]]))
        for kind, index, node, admittance in shunts
    ]
    return replace(
        grid, branches=(*grid.branches, *branches), loads=tuple(loads.values()), capacitors=()
    )


def _groups(grid: Grid) -> list[int]:
    graph = nx.empty_graph(len(grid.nodes))
    graph.add_edges_from(pole for switch in grid.switches if switch.closed for pole in switch.poles)
    number = {node: k for k, nodes in enumerate(nx.connected_components(graph)) for node in nodes}
    return [number[node] for node in range(len(grid.nodes))]
