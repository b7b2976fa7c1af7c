"""A grid's customers, and the other places where power can be connected."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Indices, Reals, across, stack
from gridinv.physics.grid import GROUND, UNMETERED, Grid, Port
from gridinv.physics.sensors import Locator


@dataclass(frozen=True)
class Place:
    """A customer, a bus, or one phase of a bus. Its power is shared equally among its ports.

    Attributes:
        loads: A customer's places in `Grid.loads`, one for each port.
    """

    name: Hashable
    ports: tuple[Port, ...]
    loads: tuple[int, ...] = ()

    def __str__(self) -> str:
        if isinstance(self.name, tuple):
            return "bus {} phase {}".format(*self.name)
        return str(self.name) if self.loads else f"bus {self.name}"


class Customers:
    """Each load and each plant. One with no name of its own goes by its kind and index."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self._locator = grid, Locator(grid)
        elements: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
        for k, load in enumerate(grid.loads):
            if load.kind != UNMETERED:
                elements[load.kind, load.index].append(k)
        used = Counter(_key(grid.loads[own[0]].name) for own in elements.values())
        self.places: list[Place] = []
        self._known: dict[str, list[Place]] = defaultdict(list)
        for (kind, index), own in elements.items():
            name = grid.loads[own[0]].name
            label = name if name and used[_key(name)] == 1 else f"{kind}.{index}"
            self.places.append(Place(label, tuple(grid.loads[k].port for k in own), tuple(own)))
            for spelling in {_key(name), _key(f"{kind}.{index}")} - {""}:
                self._known[spelling].append(self.places[-1])
        self.names = pd.Index([place.name for place in self.places], name="customer", dtype=object)
        self._add_buses()

    def _add_buses(self) -> None:
        """Power at a bus returns through its neutral, if it has one."""
        nodes, phases = self.grid.nodes, defaultdict(list)
        neutral = {node.bus: k for k, node in enumerate(nodes) if node.phase.startswith("n")}
        for k in self.grid.shown.tolist():
            if not nodes[k].phase.startswith("n"):
                phases[nodes[k].bus].append(k)
        self._buses: dict[str, list[Place]] = defaultdict(list)
        for bus, own in phases.items():
            ports = [(k, neutral.get(bus, GROUND)) for k in own]
            for spelling in {_key(bus), _key(nodes[own[0]].name)} - {""}:
                self._buses[spelling].append(Place(bus, tuple(ports)))
                for port in ports:
                    if phase := nodes[port[0]].phase:
                        self._buses[f"{spelling}.{phase}"].append(Place((bus, phase), (port,)))

    def _named(self, name: Hashable, buses: bool) -> list[Place]:
        key = _key(".".join(map(str, name)) if isinstance(name, tuple) else name)
        found = [] if buses and not isinstance(name, str) else self._known.get(key, [])
        if found or not buses:
            return found
        found = self._buses.get(key, [])
        if not found and key.startswith("bus."):
            found = self._buses.get(key := key.removeprefix("bus."), [])
            return [place for place in found if _key(place.name) == key] or found
        return [place for place in found if place.name == name] or found

    def has(self, name: Hashable) -> bool:
        return bool(self._named(name, True))

    def find(self, name: Hashable, *, buses: bool = True) -> Place:
        """A customer by its name or as `load.3`; or a bus as `17`, `bus.17`, `17.a` or (17, "a").

        An integer is a bus's index. Other names are a customer's before they are a bus's.
        """
        found = self._named(name, buses)
        if len(found) == 1:
            return found[0]
        if found:
            raise OptionError(
                f"{name!r} could mean {listing(found)}. Give its kind and its index, as in bus.17 "
                "or load.3."
            )
        known = [*map(str, self.names), *(self._buses if buses else ())]
        near = get_close_matches(_key(name), spelled := {_key(own): own for own in known}, n=1)
        raise OptionError(
            f"Grid {self.grid.name!r} has no customer{' or bus' * buses} {name!r}. "
            + (f"Did you mean {spelled[near[0]]!r}?" if near else f"It has {listing(known)}.")
        )

    def find_all(self, names: Iterable[Hashable], *, buses: bool = True) -> list[Place]:
        """Raises one error for all the names that are unknown, or that repeat."""
        places: list[Place] = []
        problems: list[str] = []
        for name in names:
            try:
                places.append(self.find(name, buses=buses))
            except OptionError as error:
                problems += error.problems
        problems += [f"{p} is named twice." for p, count in Counter(places).items() if count > 1]
        if problems:
            raise OptionError(*problems)
        return places

    def greatest(self, values: Reals) -> Indices:
        """Of (snapshots, loads): the load of each customer that has the greatest value."""
        first = np.array([place.loads[0] for place in self.places], int)
        loads = np.tile(first, (len(values), 1))
        for k, own in enumerate(place.loads for place in self.places):
            if len(own) > 1:
                loads[:, k] = np.take(own, values[:, own].argmax(1))
        return loads

    def spans(self, ports: Sequence[Port]) -> Reals:
        """The nominal voltage across each port, over its nodes' `base_kv`."""
        return np.array([1.0 if b == GROUND else self._locator.span(a, b) for a, b in ports])

    def nominal_v(self, ports: Sequence[Port]) -> Reals:
        return 1e3 * self.spans(ports) * [self.grid.nodes[node].base_kv for node, _ in ports]

    def voltages(self, ports: Sequence[Port]) -> sparse.csr_array:
        """(ports, nodes): the voltage across each, in pu of its nominal."""
        rows = [across(port, 1 / span) for port, span in zip(ports, self.spans(ports), strict=True)]
        return stack(rows, len(self.grid.nodes))


customers_of = lru_cache(maxsize=2)(Customers)


def _key(name: object) -> str:
    return str(name).strip().casefold()
