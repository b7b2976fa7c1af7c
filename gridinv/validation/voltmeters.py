"""Where the voltmeters are, and which of them can be blanked together."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from gridinv.errors import SensorError
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.grid import Label
from gridinv.physics.sensors import Locator, Sensor
from gridinv.physics.topology import edges
from gridinv.trained.parameters import ModelParameters


def require_voltmeter(sensors: Sequence[Sensor]) -> None:
    if not any(sensor.quantity.is_voltmeter for sensor in sensors):
        raise SensorError("There is no voltmeter to blank. Add a sensor of measurement_type v.")


class Voltmeters:
    """A voltmeter is all the voltage magnitudes that are read at one bus.

    Attributes:
        voltage, head: Whether each sensor reads one, and whether at the bus nearest a source.
        channels: The sensors at each bus.
    """

    def __init__(self, params: ModelParameters) -> None:
        grid = params.grid
        self.voltage: Flags = np.array([s.quantity.is_voltmeter for s in params.sensors])
        locator, found = Locator(grid), defaultdict(list)
        for k in np.flatnonzero(self.voltage):
            found[grid.nodes[locator.view(params.sensors[k]).node].bus].append(k)
        self.channels: dict[Label, Indices] = {bus: np.array(own) for bus, own in found.items()}
        self._number = {bus: k for k, bus in enumerate(dict.fromkeys(n.bus for n in grid.nodes))}
        bus_of = np.array([self._number[node.bus] for node in grid.nodes])
        pairs = bus_of[edges(grid, grid.closed)[:, :2]].T.astype(np.int32)
        shape = (len(self._number),) * 2
        self._graph = sparse.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), shape)
        self.head: Flags = np.zeros_like(self.voltage)
        if found:
            hops = self._hops([grid.nodes[s.nodes[0]].bus for s in grid.sources], list(found))
            self.head[list(found.values())[int(hops.argmin())]] = True

    def apart(self, buses: list[Label], count: int) -> list[list[Label]]:
        """At most `count` groups of equal size. Each bus joins the one that is farthest from it."""
        if len(buses) <= count:
            return [[bus] for bus in buses]
        groups: list[list[Label]] = [[] for _ in range(count)]
        nearest = np.full((count, len(buses)), np.inf)
        for k, bus in enumerate(buses):
            room = np.array([len(group) * count < len(buses) for group in groups])
            j = int(np.where(room, nearest[:, k], -1).argmax())
            groups[j].append(bus)
            nearest[j] = np.minimum(nearest[j], self._hops([bus], buses))
        return [group for group in groups if group]

    def _hops(self, starts: list[Label], ends: list[Label]) -> Reals:
        """How many branches lie between each end and the nearest start."""
        first, last = ([self._number[bus] for bus in buses] for buses in (starts, ends))
        return dijkstra(self._graph, False, first, unweighted=True, min_only=True)[last]
