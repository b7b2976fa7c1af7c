"""Sensors, and what each of them sees of a grid's solution."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from math import sqrt

import numpy as np

from gridinv.errors import SensorError, listing
from gridinv.physics.arrays import across
from gridinv.physics.grid import GROUND, Branch, Grid, Label, Load, Source
from gridinv.physics.network import Network, Variables
from gridinv.physics.quantities import QUANTITIES, Quantity

Linear = tuple[tuple[int, complex], ...]
"""A phasor as a linear function of the solution x."""


@dataclass(frozen=True)
class Sensor:
    """One meter, in pandapower's terms, units and signs.

    Attributes:
        element: The element's index or name.
        side: For a branch: `from`, `to`, `hv`, `mv`, `lv`, or the bus on that side.
        phase: One phase; two for line to line; or "" for the total of all.
        std_dev: In pandapower's unit, whatever `unit` is.
        unit, scale: The unit that the user's files give this reading in, and the factor that
            turns it into pandapower's. For an energy, that is the mean power's.
        interval: The seconds up to its time that a reading is the mean over, or 0 for an instant.
        cumulative: Whether the energies are a register's. With None, the readings must show it.
    """

    name: str
    measurement_type: str
    element_type: str
    element: Label
    std_dev: float
    side: Label = ""
    phase: str = ""
    unit: str = ""
    scale: float = 1.0
    interval: float = 0.0
    cumulative: bool | None = None

    @property
    def quantity(self) -> Quantity:
        return QUANTITIES[self.measurement_type]


@dataclass
class View:
    """What a sensor sees.

    Attributes:
        node: A node where it sits.
        phasor: For a voltage or a current: the phasor whose magnitude or angle it reads.
        terms: For a power: pairs (v, i) whose v · conj(i) add up to the power,
        loads: together with these (load, sign), whose power is an input.
        branch: The place in `Grid.branches` of the branch that it is on, or −1.
        switch, control: For a position: the place in `Grid.switches` or `Grid.controls`, or −1.
    """

    node: int
    phasor: Linear = ()
    terms: list[tuple[Linear, Linear]] = field(default_factory=list)
    loads: list[tuple[int, int]] = field(default_factory=list)
    branch: int = -1
    switch: int = -1
    control: int = -1


class Locator:
    """Finds where sensors sit in a grid."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self._at = grid, Variables(grid)
        self._by_index: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._elements: tuple[Branch | Load | Source, ...] = (
            *grid.loads,
            *grid.sources,
            *grid.branches,
        )
        entries = [("bus", grid.nodes[k].bus, grid.nodes[k].name, int(k)) for k in grid.shown]
        entries += [(e.kind, e.index, e.name, k) for k, e in enumerate(self._elements)]
        for kind, index, name, k in entries:
            self._by_index[kind, _key(index)].append(k)
            self._by_name[kind, _key(name)].add(_key(index))
        self._loads_at: dict[int, list[int]] = defaultdict(list)
        for k, load in enumerate(grid.loads):
            for node in load.port:
                self._loads_at[node].append(k)
        # A source behind an impedance is read at its bus, where the current is the same.
        shown = {(grid.nodes[k].bus, grid.nodes[k].phase): int(k) for k in grid.shown}
        self._outlet = {
            node: shown.get((grid.nodes[node].bus, grid.nodes[node].phase), node)
            for source in grid.sources
            for node in source.nodes
        }
        self._source_current = {
            node: current
            for source, currents in zip(grid.sources, self._at.sources, strict=True)
            for node, current in zip(source.nodes, currents, strict=True)
        }
        self._behind_tap = {
            inner: (outer, current)
            for tap, currents in zip(grid.taps, self._at.taps, strict=True)
            for (outer, inner, _), current in zip(tap.poles, currents, strict=True)
        }

    def views(self, sensors: Sequence[Sensor]) -> list[View]:
        """The view of each sensor. Raises one error for all that do not fit the grid."""
        views, problems = [], []
        for sensor in sensors:
            try:
                views.append(self.view(sensor))
            except SensorError as error:
                problems.append(f"Sensor {sensor.name!r}: {error}")
        if problems:
            raise SensorError(*problems)
        return views

    def view(self, sensor: Sensor) -> View:
        """The view of one sensor. An error says what is wrong, but not with which sensor."""
        if sensor.measurement_type not in QUANTITIES:
            raise SensorError(
                f"measurement_type {sensor.measurement_type!r} is unknown. "
                f"Use one of {listing(QUANTITIES)}."
            )
        if sensor.quantity.is_position:
            return self._position(sensor)
        found = self.find(sensor.element_type, sensor.element)
        if sensor.element_type == "customer":
            return self._at_customer(sensor, found)
        element = None if sensor.element_type == "bus" else self._elements[found[0]]
        if element is None:
            return self._at_bus(sensor, found)
        if isinstance(element, Load):
            return self._at_loads(sensor, found)
        if isinstance(element, Source):
            currents = {self._outlet[n]: [(self._source_current[n], 1 + 0j)] for n in element.nodes}
            return self._at_terminals(sensor, currents)
        view = self._at_terminals(sensor, self.terminals(element, self._side(element, sensor)))
        view.branch = found[0] - len(self.grid.loads) - len(self.grid.sources)
        return view

    def _position(self, sensor: Sensor) -> View:
        kind, key = sensor.element_type, _key(sensor.element)
        if kind not in self._equipment:
            raise SensorError(
                f"a position cannot be that of a {kind}. Use one of {listing(self._equipment)}."
            )
        if key not in (own := self._equipment[kind]):
            near = get_close_matches(key, own, n=1)
            known = f"Did you mean {near[0]!r}?" if near else f"It has: {listing(own) or 'none'}."
            raise SensorError(f"grid {self.grid.name!r} has no {kind} {sensor.element!r}. {known}")
        return own[key]

    @cached_property
    def _equipment(self) -> dict[str, dict[str, View]]:
        grid, first = self.grid, len(self.grid.taps)
        return {
            "switch": {
                _key(s.name): View(s.poles[0][0], switch=k) for k, s in enumerate(grid.switches)
            },
            "tap": {_key(t.name): View(t.poles[0][0], control=k) for k, t in enumerate(grid.taps)},
            "capacitor": {
                _key(bank.name): View(bank.ports[0][0], control=first + k)
                for k, bank in enumerate(grid.capacitors)
            },
        }

    def terminals(self, branch: Branch, side: str) -> dict[int, list[tuple[int, complex]]]:
        """The current into one side of a branch, by node, taken outside any tap changer."""
        currents: dict[int, list[tuple[int, complex]]] = {}
        for node, its_side, row in zip(branch.nodes, branch.sides, branch.admittance, strict=True):
            if its_side != side:
                continue
            if node in self._behind_tap:
                outer, current = self._behind_tap[node]
                currents[outer] = [(current, -1)]
            else:
                currents.setdefault(node, []).extend(zip(branch.nodes, row.tolist(), strict=True))
        return currents

    def plant_at(self, sensor: Sensor) -> list[int]:
        """The places in `Grid.loads` of the plant behind the meter of a load's customer."""
        if sensor.element_type not in ("load", "customer"):
            return []
        return self._plant[self.grid.loads[self.find("load", sensor.element)[0]].index]

    @cached_property
    def _plant(self) -> dict[Label, list[int]]:
        """By the index of a load. Of several at its bus, plant goes to one whose name is in its
        own, or else to the first on its phase: the voltages are the same either way."""
        grid, found = self.grid, defaultdict[Label, list[int]](list)
        loads = defaultdict[Label, list[Load]](list)
        for load in grid.loads:
            loads[grid.nodes[max(load.port)].bus] += [load] * (load.kind == "load")
        for k, plant in enumerate(grid.loads):
            there = loads[grid.nodes[max(plant.port)].bus]
            if there and plant.kind in ("sgen", "gen", "pvsystem", "generator", "storage"):
                name, node = _key(plant.name), plant.port[0]
                ranks = [
                    (len(own.name) * (_key(own.name) in name), node in own.port) for own in there
                ]
                found[there[ranks.index(max(ranks))].index].append(k)
        return found

    def find(self, kind: str, element: Label) -> list[int]:
        """The nodes of a bus, or the places of an element among loads, sources and branches."""
        kind, key = "load" if kind == "customer" else kind, _key(element)
        if (kind, key) in self._by_index:
            return self._by_index[kind, key]
        indices = sorted(self._by_name.get((kind, key), ())) if key else []
        if len(indices) == 1 and key.isdecimal() and kind in self._renumbered:
            raise SensorError(
                f"no {kind} in service has the index {element}, though {kind} {indices[0]} has "
                f"that name. In this grid some {kind} names are the indices of others. Add a "
                "column element_by that says name or index."
            )
        if len(indices) == 1:
            return self._by_index[kind, indices[0]]
        if indices:
            raise SensorError(
                f"{len(indices)} elements of type {kind} are named {element!r} "
                f"({listing(indices)}). Give the index."
            )
        known = [label for k, label in (*self._by_index, *self._by_name) if k == kind and label]
        if not known:
            kinds = sorted({k for k, _ in self._by_index})
            raise SensorError(
                f"the grid has no element of type {kind!r} that is in service and can carry a "
                f"sensor, so none is {element!r}. Use one of {listing(kinds, most=20)}, or remove "
                "the sensor."
            )
        near = get_close_matches(key, known, n=1)
        raise SensorError(
            f"{kind} {element!r} is not in grid {self.grid.name!r}, or is out of service. "
            + (f"Did you mean {near[0]!r}?" if near else "Give its index or its name.")
        )

    @cached_property
    def _renumbered(self) -> set[str]:
        """The kinds in which one element's name is another's index, as when names count from 1."""
        return {
            kind
            for (kind, name), indices in self._by_name.items()
            if (kind, name) in self._by_index and name not in indices
        }

    def _side(self, branch: Branch, sensor: Sensor) -> str:
        buses = {
            side: self.grid.nodes[node]
            for node, side in zip(branch.nodes, branch.sides, strict=True)
            if side
        }
        key = _key(sensor.side)
        if key in buses or (not key and len(buses) == 1):
            return key or next(iter(buses))
        for side, node in buses.items():
            if key == _key(node.bus):
                return side
        named = [side for side, node in buses.items() if key == _key(node.name)]
        if len(named) == 1 and key and not key.isdecimal():
            return named[0]
        choices = listing(f"{side} (bus {node.bus})" for side, node in buses.items())
        raise SensorError(
            f"side {sensor.side!r} is not a side of {branch.kind} {sensor.element!r}. "
            f"Use one of {choices}."
        )

    def _phases(self, sensor: Sensor, nodes: list[int]) -> list[int]:
        """The nodes among `nodes` that the sensor's phase picks."""
        by_phase = {self.grid.nodes[node].phase: node for node in nodes}
        total = sensor.quantity.is_power
        if not sensor.phase and (total or len(nodes) == 1):
            return nodes
        where = f"{sensor.element_type} {sensor.element!r}"
        if "" in by_phase and sensor.quantity.is_voltmeter and sensor.phase in ("a", "b", "c"):
            return nodes  # in a balanced grid, each phase has the same voltage to neutral
        if "" in by_phase:
            raise SensorError(f"{where} has no phases, as the grid is balanced. Leave phase empty.")
        wanted = [sensor.phase] if sensor.phase in by_phase else list(sensor.phase)
        most = len(nodes) if total else 1 if sensor.quantity.signal == "current" else 2
        if not 0 < len(set(wanted)) == len(wanted) <= most or not set(wanted) <= set(by_phase):
            raise SensorError(
                f"phase {sensor.phase!r} does not suit a reading of {sensor.measurement_type} "
                f"at {where}. Its phases are {listing(by_phase)}."
            )
        return [by_phase[phase] for phase in wanted]

    def _at_terminals(self, sensor: Sensor, currents: dict[int, list[tuple[int, complex]]]) -> View:
        nodes = self._phases(sensor, list(currents))
        if sensor.quantity.is_power:
            terms: list[tuple[Linear, Linear]] = [
                (((node, 1),), tuple(currents[node])) for node in nodes if currents[node]
            ]
            return View(nodes[0], terms=terms)
        if sensor.quantity.signal == "current":
            base = self.grid.nodes[nodes[0]].base_ka
            return View(nodes[0], tuple((k, base * weight) for k, weight in currents[nodes[0]]))
        if len(nodes) == 1:
            return View(nodes[0], ((nodes[0], 1),))
        return View(nodes[0], tuple(across((nodes[0], nodes[1]), 1 / self.span(*nodes))))

    def span(self, first: int, second: int) -> float:
        """The nominal line-to-line voltage over `base_kv`: 2 across a centre tap, else √3."""
        if any(self.grid.nodes[node].phase.startswith("n") for node in (first, second)):
            return 1.0  # to a neutral
        opposed = abs(np.angle(self._no_load[first] * np.conj(self._no_load[second]), deg=True))
        return 2.0 if opposed > 150 else sqrt(3)

    @cached_property
    def _no_load(self) -> np.ndarray:
        return Network(self.grid).no_load

    def _at_bus(self, sensor: Sensor, nodes: list[int]) -> View:
        """A bus reading counts loads and sources, positive for consumption, and no shunts."""
        loads = [(k, 1) for k in sorted({k for node in nodes for k in self._loads_at[node]})]
        fed: dict[int, list[tuple[int, complex]]] = {
            node: [(self._source_current[n], -1) for n, at in self._outlet.items() if at == node]
            for node in nodes
        }
        return self._with_loads(sensor, fed, loads)

    def _at_customer(self, sensor: Sensor, loads: list[int]) -> View:
        """As at a load, less the plant behind its meter. A phase is read to its own neutral."""
        grid, plant = self.grid, self.plant_at(sensor)

        def on_phase(k: int) -> bool:
            ends = [grid.nodes[node].phase for node in grid.loads[k].port if node != GROUND]
            return ends in ([sensor.phase], [sensor.phase, "n"])

        if sensor.phase and (own := list(filter(on_phase, loads))):
            loads, plant, sensor = own, list(filter(on_phase, plant)), replace(sensor, phase="")
        if sensor.quantity.is_power:
            ends = [node for k in loads + plant for node in grid.loads[k].port if node != GROUND]
            return self._with_loads(sensor, {n: [] for n in ends}, [(k, 1) for k in loads + plant])
        return self._at_loads(sensor, loads, plant)

    def _at_loads(self, sensor: Sensor, loads: list[int], plant: Sequence[int] = ()) -> View:
        ends = [node for k in loads for node in self.grid.loads[k].port if node != GROUND]
        if len(loads) == 1 and not sensor.phase and len(ends) == 2:  # a line-to-line load
            pair = "".join(self.grid.nodes[node].phase for node in ends)
            phase = {"voltage": pair, "current": pair[0]}.get(sensor.quantity.signal, "")
            sensor = Sensor(**{**vars(sensor), "phase": phase})
        signed = [(k, self.grid.loads[k].sign) for k in loads] + [(k, 1) for k in plant]
        return self._with_loads(sensor, {node: [] for node in ends}, signed)

    def _with_loads(
        self,
        sensor: Sensor,
        currents: dict[int, list[tuple[int, complex]]],
        loads: list[tuple[int, int]],
    ) -> View:
        """Add loads to the currents at some nodes; or directly, if their whole power is read."""
        read = {GROUND, *self._phases(sensor, list(currents))}
        whole = []
        for k, sign in loads:
            port = self.grid.loads[k].port
            if sensor.quantity.is_power and read.issuperset(port):
                whole.append((k, sign))
                continue
            for node, weight in across(port, sign):
                if node in currents:
                    currents[node].append((self._at.loads[k], weight))
        view = self._at_terminals(sensor, currents)
        view.loads = whole
        return view


@lru_cache(maxsize=4)  # each switching state asks again
def views_of(grid: Grid, sensors: tuple[Sensor, ...]) -> list[View]:
    return Locator(grid).views(sensors)


def _key(label: Label) -> str:
    return str(label).strip().casefold()
