"""Faults in how a meter is wired, timed or assigned, and the `Wiring` that undoes them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from typing import Literal

import numpy as np

from gridinv.calibration.tree import Tree
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor, View
from gridinv.priors import rates
from gridinv.readings.wiring import Wiring

_RATES = {
    "sign": rates.FLIPPED_SIGN,
    "channel": rates.WRONG_CHANNELS,
    "swap": rates.SWAPPED_PAIR,
    "clock": rates.WRONG_CLOCK,
    "foreign": rates.FOREIGN_METER,
}


@dataclass(frozen=True)
class Miswiring:
    """One fault. A `foreign` meter is that of a customer of another grid.

    Attributes:
        sensors: Those that it bears on.
        found_in: For a swap or a channel order: the column that holds each one's readings.
        delay: For a clock: by how many seconds its stamps are late.
        afar: For a swap: the two are at different buses, so there are far more such pairs.
    """

    kind: Literal["sign", "channel", "swap", "clock", "foreign"]
    sensors: tuple[int, ...]
    found_in: tuple[int, ...] = ()
    delay: float = 0.0
    afar: bool = False

    @property
    def odds(self) -> float:
        """Its prior log odds."""
        return -(rates.FAR_SWAP if self.afar else _RATES[self.kind]).cost

    def excludes(self, other: "Miswiring") -> bool:
        kinds = {self.kind, other.kind}
        return (len(kinds) == 1 or "foreign" in kinds) and bool({*self.sensors} & {*other.sensors})


def wiring_of(faults: Iterable[Miswiring], scale: Reals) -> Wiring:
    """A sign and a clock belong to a column, wherever its readings should go."""
    straight = Wiring.straight(len(scale))
    source, sign, delay = straight.source, straight.gain, straight.delay
    for fault in sorted(faults, key=lambda fault: fault.kind, reverse=True):  # swaps first
        own = list(fault.sensors)
        if fault.found_in:
            source[own] = source[list(fault.found_in)]
        elif fault.kind == "sign":
            sign[own] = -1
        elif fault.kind == "clock":
            delay[own] = fault.delay
    return Wiring(source, sign[source] * scale / scale[source], delay[source])


class Meterings:
    """The sensors of a grid, by bus and by the meters that they may belong to.

    Attributes:
        clocks: The sensors that may share one: at a bus, at an element, with like names, or of all
            the customers. Of only two clocks, the one nearer the source is taken to be right.
        customers: The sensors of each customer's meter that reads both voltage and power.
    """

    def __init__(
        self, grid: Grid, sensors: Sequence[Sensor], views: Sequence[View], tree: Tree
    ) -> None:
        self._sensors = sensors
        self._kinds = [
            (sensor.measurement_type, grid.nodes[view.node].phase)
            for sensor, view in zip(sensors, views, strict=True)
        ]
        at_bus, alike = defaultdict(list), defaultdict(list)
        for k, view in enumerate(views):
            if not sensors[k].quantity.is_position:
                bus = grid.nodes[view.node].bus
                at_bus[bus].append(k)
                for key in (_place(sensors[k]), _stem(sensors[k])):
                    alike[bus, key].append(k)
        self._sites: list[list[int]] = list(at_bus.values())
        self.customers: list[tuple[int, ...]] = []
        for site in self._sites:
            own = [k for k in site if views[k].loads or sensors[k].quantity.is_voltmeter]
            by_load = defaultdict(list)
            for k in own:
                by_load[str(sensors[k].element)].append(k)
            one = len({load for k in own for load in views[k].loads}) == 1
            for meter in [own] if one else by_load.values():
                if len({sensors[k].quantity.signal for k in meter}) > 1:
                    self.customers.append(tuple(meter))
        everyone = tuple(sorted(k for own in self.customers for k in own))
        clocks = {everyone, *map(tuple, (*self._sites, *alike.values()))}
        every = {k for site in self._sites for k in site}
        head = min(every, key=lambda k: tree.bus[views[k].node], default=-1)
        self.clocks = sorted(
            own
            for own in clocks - {()}
            if head not in own or tuple(sorted(every - {*own})) not in clocks | {()}
        )

    def faults(self, suspects: Flags) -> Iterator[Miswiring]:
        """The signs, channel orders and swaps within each site that has a suspect."""
        for site in self._sites:
            if suspects[site].any():
                yield from self._signs(site)
                yield from self._channels(site)
                pairs = (own for own in combinations(site, 2) if self.may_swap(*own))
                yield from (Miswiring("swap", own, own[::-1]) for own in pairs)

    def may_swap(self, first: int, second: int) -> bool:
        one, other = self._sensors[first], self._sensors[second]
        if one.measurement_type == other.measurement_type:
            return _place(one) != _place(other) and not one.quantity.is_position
        return one.quantity.is_power and other.quantity.is_power

    def far_swaps(self, first: int, second: int) -> Iterator[Miswiring]:
        """Of two sensors at different buses, and of their whole meters if those are alike.

        Two neighbours' meters on different phases are likelier each on the wrong phase.
        """
        pair = min(first, second), max(first, second)
        one, other = (next(own for own in self._sites if k in own) for k in pair)
        if one is not other:
            yield Miswiring("swap", pair, pair[::-1], afar=True)
            one, other = (
                [j for j in site if _place(self._sensors[j]) == _place(self._sensors[k])]
                for site, k in zip((one, other), pair, strict=True)
            )
            kinds = [[self._kinds[k] for k in own] for own in (one, other)]
            if len(one) > 1 and kinds[0] == kinds[1]:
                one, other = sorted((one, other))
                yield Miswiring("swap", (*one, *other), (*other, *one), afar=True)

    def _signs(self, meter: list[int]) -> Iterator[Miswiring]:
        """One reading, those of one current transformer, and all at one element."""
        groups = defaultdict(list)
        for k in meter:
            sensor = self._sensors[k]
            if sensor.quantity.is_power:
                for key in (k, (_place(sensor), sensor.phase), _place(sensor)):
                    groups[key].append(k)
        yield from (Miswiring("sign", own) for own in sorted(set(map(tuple, groups.values()))))

    def _channels(self, meter: list[int]) -> Iterator[Miswiring]:
        """The voltages in another order, or the flows, or both."""
        channels: dict[tuple, dict[str, int]] = defaultdict(dict)
        for k in meter:
            if (sensor := self._sensors[k]).phase:
                channels[_place(sensor), sensor.measurement_type][sensor.phase] = k
        groups = defaultdict(list)
        for (place, kind), own in channels.items():
            phases = tuple(sorted(own))
            if 1 < len(phases) <= 3:
                for key in ((phases, place, kind in ("v", "va")), phases):
                    groups[key].append(tuple(own[phase] for phase in phases))
        for sets in sorted(set(map(tuple, groups.values()))):
            for order in list(permutations(range(len(sets[0]))))[1:]:
                found_in = tuple(own[j] for own in sets for j in order)
                yield Miswiring("channel", tuple(np.concatenate(sets).tolist()), found_in)


def _place(sensor: Sensor) -> tuple[str, str, str]:
    return sensor.element_type, str(sensor.element), str(sensor.side)


def _stem(sensor: Sensor) -> str:
    """Its name without the words for its quantity and its phase: `ss03` of `ss03.v1`."""
    return re.sub(
        r"(?<![a-z0-9])([vupqi]a?[0-9abc]{0,2}|[abc]{1,2})(?![a-z0-9])", "", sensor.name.lower()
    )
