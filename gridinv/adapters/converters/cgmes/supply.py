"""Which infeeds and machines of a CGMES model are its sources, and what the others feed in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gridinv.adapters.converters.cgmes.buses import Buses
from gridinv.adapters.converters.cgmes.injections import Injection
from gridinv.adapters.converters.solution import Difference, Hold, busbars, solve, with_inputs
from gridinv.errors import GridError, listing
from gridinv.physics.arrays import Phasors
from gridinv.physics.grid import GROUND, Grid, Load, Source
from gridinv.physics.network import Network
from gridinv.physics.topology import islands


class Supply:
    """Each island has one reference, as `referencePriority` ranks them.

    Infeeds of the same rank are sources too. All else that holds a voltage is a load, at the
    power that does so.
    """

    def __init__(self, wired: Grid, injections: Sequence[Injection], buses: Buses) -> None:
        self._wired, self._injections, self._buses = wired, injections, buses
        self._solved = np.full(len(wired.nodes), np.nan, dtype=complex)
        self._solved[: len(buses.solved)] = buses.solved
        self.has_solution = bool((np.abs(buses.solved) > 0).any())
        self._references, self._equals = list[Injection](), list[Injection]()
        self._choose()

    def _choose(self) -> None:
        island, groups = islands(self._wired, self._wired.closed), defaultdict(list)
        for own in sorted(self._injections, key=_rank):
            groups[island[own.node]].append(own)
        joined = busbars(self._wired)
        for number, (first, *rest) in groups.items():
            volts = np.abs(self._solved[island == number])
            asked = first.is_infeed or first.priority < np.inf
            if self.has_solution:
                feeds = asked or first.target is not None or first.power.real < 0
                live = (feeds and (volts > 0).any()) or (asked and np.isnan(volts).all())
            else:  # a machine that is cut off from all else is no source
                holds = first.target is not None and bool(rest)
                stands_in = first.own.kind == "EquivalentInjection" and first.power.real < 0
                live = asked or holds or (stands_in and bool(rest))
            if not live:
                continue
            self._references.append(first)
            held = {joined[first.node]}
            for own in rest:
                equal = own.is_infeed and own.target and own.priority == first.priority
                named = own.priority < np.inf or own.own.kind == "EnergySource"
                if equal and named and joined[own.node] not in held:
                    self._equals.append(own)
                    held.add(joined[own.node])
        if not self._references:
            raise GridError(
                f"{self._buses.model.where} has no source. Connect an ExternalNetworkInjection."
            )

    def _source(self, own: Injection, v: complex) -> Source:
        kind = (
            "gen" if own.own.kind == "SynchronousMachine" and own.priority < np.inf else "ext_grid"
        )
        angle = (float(np.angle(v, deg=True)),)
        return Source(kind, own.own.id, own.own.name, (own.node,), angle, float(abs(v)))

    def _voltage(self, own: Injection) -> complex:
        """As in SV, or else as it is set."""
        if abs(self._solved[own.node]) > 0:
            return complex(self._solved[own.node])
        held = self._held(own)
        return (held[1] if held else 1.0) * np.exp(1j * np.radians(own.va_degree))

    def _held(self, own: Injection) -> tuple[int, float] | None:
        """The node whose voltage it holds, and that voltage."""
        if own.target is None or (node := self._buses.at.get(own.target.terminal)) is None:
            return None
        if abs(self._solved[own.node]) > 0:
            return own.node, abs(self._solved[own.node])
        return node, own.target.kv / self._wired.nodes[node].base_kv

    def _with(self, sources: dict[Injection, complex]) -> tuple[Network, list[Injection]]:
        loads = [own for own in self._injections if own not in sources]
        made = tuple(self._source(own, v) for own, v in sources.items())
        grid = replace(self._wired, sources=made, loads=tuple(own.load for own in loads))
        return Network(grid), loads

    def _solve(self, sources: dict[Injection, complex]) -> tuple[Grid, Phasors | None]:
        """The grid with the power that holds each voltage, and its solution."""
        network, loads = self._with(sources)
        grid, at = network.grid, network.grid.layout
        places = {own: at.q.start + k for k, own in enumerate(loads) if own.solved is None}
        if not self.has_solution:
            places |= {own: at.sources.start + k for k, own in enumerate(sources)}
        holds = [
            Hold(place, *held, *(own.reactive_limits if own not in sources else ()))
            for own, place in places.items()
            if (held := self._held(own)) and network.live[own.node] and network.live[held[0]]
        ]
        if self.has_solution:  # it has respected the limits already
            holds = [Hold(*own[:3]) for own in holds]
        found = solve(network, grid.nominal, holds, self._solved) if holds else None
        if found is None:
            note = "The power flow has no solution, so what holds a voltage keeps its power in SSH."
            return replace(grid, notes=grid.notes + (note,) * bool(holds)), None
        return with_inputs(grid, found[1]), found[0]

    def _turned(self, sources: dict[Injection, complex]) -> dict[Injection, complex]:
        """The infeeds beside a reference, at the angle that gives each its power in SSH.

        One with no power there is in step with the reference, but for the windings' turns.
        """
        unset = [own for own in self._equals if not own.own.text("voltageAngle")]
        angles = {}
        if idle := [own for own in unset if not own.power]:
            network, _ = self._with({own: v for own, v in sources.items() if own not in unset})
            turns = np.round(np.angle(network.no_load) / (np.pi / 6))
            angles = {own: turns[own.node] * np.pi / 6 for own in idle}
        turned = {own: abs(sources[own]) * np.exp(1j * angles[own]) for own in angles}
        if feeding := [own for own in unset if own.power]:
            _, x = self._solve({k: v for k, v in (sources | turned).items() if k not in feeding})
            turned |= {own: x[own.node] for own in feeding if x is not None}
        return turned

    def compared(self) -> Difference:
        """The grid, and how far its power flow is from SV when it draws the powers of SV."""
        sources = {own: self._voltage(own) for own in (*self._references, *self._equals)}
        if not self.has_solution:
            sources |= self._turned(sources)
        grid, _ = self._solve(sources)
        grid = replace(grid, notes=(*grid.notes, *self._notes()))
        if not self.has_solution:
            return Difference(grid, {})
        loads = [own for own in self._injections if own not in sources]
        drawing = (
            load if own.solved is None else replace(load, power=own.solved, response=None)
            for own, load in zip(loads, grid.loads, strict=True)
        )
        extra = (Load("", "", "", (k, GROUND), -s) for k, s in self._buses.unexplained().items())
        network = Network(replace(grid, loads=(*drawing, *extra)))
        at, y = network.grid.layout, network.grid.nominal
        holds = [
            Hold(at.q.start + k, *held)
            for k, own in enumerate(loads)
            if own.solved is None and (held := self._held(own)) and network.live[held[0]]
        ]
        found = solve(network, y, holds, self._solved)
        return replace(Difference.of(network, found and found[0], self._solved), grid=grid)

    def _notes(self) -> list[str]:
        notes = []
        unasked = [o for o in self._references if not o.is_infeed and o.priority == np.inf]
        if unasked:
            names = listing(own.own.name or own.own.id for own in unasked)
            notes.append(f"The model names no reference, so each of these is an ext_grid: {names}.")
        unset = [o for o in self._references if not (o.target or abs(self._solved[o.node]) > 0)]
        if unset:
            names = listing(own.own.name or own.own.id for own in unset)
            notes.append(f"These sources are given no voltage, and stand at 1 pu: {names}.")
        if not self.has_solution:
            notes.append("There is no SV profile, so the grid is not checked against a solution.")
        return notes


def _rank(own: Injection) -> tuple[float, int, float]:
    """The best reference first: by its priority, by its kind, and by how much it feeds in.

    An infeed that is given no power is there to balance the rest.
    """
    boundary = own.own.kind == "EquivalentInjection" and own.power.real < 0
    kind = [own.is_infeed, own.target is not None, boundary, True].index(True)
    return own.priority, kind, -np.inf if own.is_infeed and not own.power else own.power.real
