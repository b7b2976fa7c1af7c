"""What sensors read, worked out from OpenDSS's voltages and currents and not from the Grid's."""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt

import numpy as np

from gridinv.adapters.opendss.circuit import Element, Point, phasors
from gridinv.adapters.opendss.levels import PHASES, phase_name
from gridinv.adapters.opendss.reader import Reader
from gridinv.physics.arrays import Phasors, Reals, stack
from gridinv.physics.quantities import PARTS
from gridinv.physics.sensors import Locator, Sensor

# Two voltages further apart than this are the halves of a centre-tapped winding.
_OPPOSED_DEGREE = 150

Site = dict[Point, list[tuple[int, complex]]]
"""The conductors where a sensor sits, each with the (current, sign) pairs that flow in it."""


class Gauges:
    """Sensors on a solved circuit.

    The currents are those of the loads, then of every conductor of each element that is metered.
    """

    def __init__(self, reader: Reader, sensors: Sequence[Sensor], points: dict[Point, int]) -> None:
        self._reader, self._size = reader, len(reader.draws)
        self._metered: dict[Element, int] = {}
        self._sites: dict[tuple[str, str], Site] = defaultdict(lambda: defaultdict(list))
        self._elements = {(kind, e.label.casefold()): e for e, (kind, _) in reader.sides.items()}
        self._locator = Locator(reader.grid)
        self._add_sites()
        voltages, currents, sums = [], [], []
        terms: list[tuple[int, list[tuple[int, complex]]]] = []
        for sensor in sensors:
            site = self._site(sensor)
            chosen = _chosen(sensor, site)
            voltages.append([(points[p], weight) for p, weight in self._voltage(chosen)])
            currents.append(site[chosen[0]])
            sums.append([(len(terms) + k, 1) for k in range(len(chosen))])
            terms += [(points[point], site[point]) for point in chosen]
        count = max(points.values()) + 1
        self._voltages, self._currents = stack(voltages, count), stack(currents, self._size)
        self._term_points = np.array([point for point, _ in terms], dtype=int)
        self._term_currents = stack([flowing for _, flowing in terms], self._size)
        self._sums = stack(sums, len(terms))
        self._signals = np.array([sensor.quantity.signal for sensor in sensors], dtype=str)
        self._parts = np.array([sensor.quantity.part for sensor in sensors], dtype=str)

    def read(self, kilovolts: Phasors, load_amperes: Phasors) -> Reals:
        """The readings of the snapshot last solved."""
        select = self._reader.circuit.select
        ka = np.concatenate([load_amperes, *(phasors(select(e).Currents()) for e in self._metered)])
        ka /= 1e3
        v, i = self._voltages @ kilovolts[:-1], self._currents @ ka
        s = self._sums @ (kilovolts[self._term_points] * np.conj(self._term_currents @ ka))
        signal = np.select([self._signals == "voltage", self._signals == "current"], [v, i], s)
        return np.select(
            [self._parts == part for part in PARTS], [f(signal) for f in PARTS.values()]
        )

    def _add_sites(self) -> None:
        """The sites at buses, loads and sources. A bus counts consumption, and no shunts."""
        reader = self._reader
        shown = set(reader.grid.shown.tolist())
        at_bus: Site = {point: [] for point, node in reader.at.items() if node in shown}
        for k, (load, draw) in enumerate(zip(reader.grid.loads, reader.draws, strict=True)):
            for point, sign in zip(draw.port, (1, -1), strict=True):
                at_bus.get(point, []).append((k, sign))
                if point[1]:
                    self._sites[load.kind, load.name.casefold()][point] += [(k, sign * load.sign)]
        for source in reader.feeds:
            for k, point in enumerate(source.points[: source.phases]):
                at_bus.get(point, []).append((self._current(source, k), 1))
                flowing = [(self._current(source, k), -1 + 0j)]
                self._sites["ext_grid", source.label.casefold()][point] = flowing
        for point, flowing in at_bus.items():
            self._sites["bus", reader.circuit.script.bus(point[0]).casefold()][point] = flowing

    def _current(self, element: Element, conductor: int) -> int:
        if element not in self._metered:
            self._metered[element] = self._size
            self._size += len(element.points)
        return self._metered[element] + conductor

    def _site(self, sensor: Sensor) -> Site:
        key = sensor.element_type, str(sensor.element).strip().casefold()
        if sensor.element_type == "customer":
            return self._customer(sensor)
        if key in self._sites:
            return self._sites[key]
        element, wanted = self._elements[key], str(sensor.side).strip().casefold()
        sides, buses = self._reader.sides[element][1], [bus.casefold() for bus, _ in element.points]
        side = wanted if wanted in sides else sides[buses.index(wanted) if wanted else 0]
        site: Site = defaultdict(list)
        for k, point in enumerate(element.points):
            if sides[k] == side and point[1]:
                site[point].append((self._current(element, k), 1))
        return site

    def _customer(self, sensor: Sensor) -> Site:
        """A load with the plant behind its meter. A phase is read to its own neutral."""
        places = self._locator.find("load", sensor.element)
        places = places + ([] if sensor.quantity.is_voltmeter else self._locator.plant_at(sensor))
        ports = {k: self._reader.draws[k].port for k in places}
        on_phase = {
            k: (a, b)
            for k, (a, b) in ports.items()
            if phase_name(a[1]) == sensor.phase and b[1] not in PHASES
        }
        site: Site = defaultdict(list)
        for k, port in (on_phase or ports).items():
            for point, sign in zip(port, (1, -1), strict=True):
                if point[1]:
                    site[point].append((k, sign))
        return site

    def _voltage(self, chosen: list[Point]) -> list[tuple[Point, float]]:
        """The voltage to ground, or between the first two points, in pu of its own base."""
        base = self._reader.bases[chosen[0][0]]
        if len(chosen) == 1:
            return [(chosen[0], 1 / base)]
        first, second = chosen[:2]
        if first[1] in PHASES and second[1] in PHASES:
            turn = np.angle(self._reader.solved[first] * np.conj(self._reader.solved[second]), True)
            base *= 2 if abs(turn) > _OPPOSED_DEGREE else sqrt(3)
        return [(first, 1 / base), (second, -1 / base)]


def _chosen(sensor: Sensor, site: Site) -> list[Point]:
    """The conductors that a sensor's phase picks: all of them, if it has none."""
    by_phase = {phase_name(number): (bus, number) for bus, number in site}
    if sensor.element_type == "customer" and set(by_phase) == {sensor.phase, "n"}:
        return list(site)
    wanted = [sensor.phase] if sensor.phase in by_phase else list(sensor.phase)
    return [by_phase[phase] for phase in wanted] or list(site)
