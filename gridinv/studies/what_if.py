"""What if: each snapshot again, with extra power and other positions.

The mean and each draw of the posterior are edited, and solved with the full power flow. The grid's
errors in a draw act on the change in the currents, to first order.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.physics.customers import Place, customers_of
from gridinv.physics.grid import Capacitor, Grid, Load, Switch, Tap
from gridinv.physics.network import Network
from gridinv.physics.parameters import Parameters, corrected
from gridinv.physics.topology import Topology
from gridinv.studies.baseline import blocks
from gridinv.studies.basis import Basis, States, numbered
from gridinv.studies.flow import Flows, Solved
from gridinv.studies.options import by_name, over_time

ADDED = "what-if"
"""The kind of the load that stands for extra power at a bus."""
_DRAWS = 64  # which give a standard deviation to 9%
_WORDS = {"closed": True, "open": False}


class WhatIf:
    """The `Basis` of an edited estimate.

    Attributes:
        grid: With a load for the extra power at each bus.
        before, after: The mean of each snapshot. `after` has the inputs of `flows.grid`.
        fixed: The controls whose positions were given.
        progress: Takes the share done of each pass over the draws.
    """

    progress: Callable[[float], None] | None = None

    def __init__(
        self,
        basis: Basis,
        p_mw: Any = None,
        q_mvar: Any = None,
        switches: Any = None,
        taps: Any = None,
        capacitors: Any = None,
    ) -> None:
        self.basis, self.time, grid = basis, basis.time, basis.grid
        power = _extra_power(basis, by_name(p_mw, "p_mw"), by_name(q_mvar, "q_mvar"))
        self.switches = self._positions(grid.switches, by_name(switches, "switches"), "switch")
        self.fixed = self._positions(grid.taps, by_name(taps, "taps"), "tap")
        banks = self._positions(grid.capacitors, by_name(capacitors, "capacitors"), "capacitor")
        self.fixed |= {len(grid.taps) + k: own for k, own in banks.items()}
        ports = [port for place in power for port in place.ports]
        shares = [own / len(place.ports) for place, own in power.items() for _ in place.ports]
        self._power = np.array(shares).reshape(len(ports), len(self.time)).T
        self.grid, self._joined = _joined(grid, list(power))

        rows = np.flatnonzero(basis.solved)
        if not len(rows):
            raise OptionError("Every snapshot has failed, so there is no estimate to change.")
        self.topologies = basis.topologies
        self.flows = Flows(corrected(grid, basis.mean_errors(rows)), self.topologies, ports)
        self._row = np.cumsum(basis.solved) - 1
        self._from = basis.mean(rows).topology
        self.before, self.after, self._topology = self._solve(rows, basis.mean(rows))
        self.solved = basis.solved.copy()
        self.solved[rows] = self.after.solved
        self.trusted = basis.trusted & self.solved
        self.collapsed = basis.collapsed | (basis.solved & ~self.solved)

    def _positions(
        self,
        equipment: Sequence[Switch | Tap | Capacitor],
        given: Mapping[Hashable, Any],
        kind: str,
    ) -> dict[int, Reals]:
        number, found = {own.name.casefold(): k for k, own in enumerate(equipment)}, {}
        for name, value in given.items():
            if (key := str(name).strip().casefold()) not in number:
                near = [equipment[number[own]].name for own in get_close_matches(key, number, n=1)]
                known = listing(own.name for own in equipment) or "none"
                raise OptionError(
                    f"Grid {self.basis.grid.name!r} has no {kind} {name!r}. "
                    + (f"Did you mean {near[0]!r}?" if near else f"It has: {known}.")
                )
            own = equipment[number[key]]
            value = _WORDS.get(value.lower(), value) if isinstance(value, str) else value
            values = found[number[key]] = over_time(value, self.time, f"The position of {own.name}")
            low, high = (0, 1) if isinstance(own, Switch) else (own.lowest, own.highest)
            if (wrong := values != values.round().clip(low, high)).any():
                allowed = (
                    "closed (True) or open (False)"
                    if kind == "switch"
                    else f"a whole number from {low} to {high}"
                )
                raise OptionError(
                    f"The {kind} {own.name} has no position {values[wrong][0]:g}. Give {allowed}."
                )
        return found

    def _solve(self, rows: Indices, states: States) -> tuple[Solved, Solved, Indices]:
        """The solutions before and after, and the topology after. `rows` has one for each state."""
        flows, grid = self.flows, self.flows.grid
        cases, before = flows.anchor(*states)
        cases = flows.add(cases, self._power[rows])
        for control, positions in self.fixed.items():
            cases.y[:, grid.layout.controls.start + control] = positions[rows]
            cases.shift[:, [control in own.controls for own in grid.controllers]] = np.nan
        if self.switches:
            keys = np.column_stack([cases.topology, *(own[rows] for own in self.switches.values())])
            kinds, which = np.unique(keys.astype(int), axis=0, return_inverse=True)
            found = numbered(
                self.topologies, tuple(self._switched(*kind) for kind in kinds.tolist())
            )
            cases = cases._replace(topology=found[which.ravel()])
        return before, flows.solve(cases), cases.topology

    def _switched(self, topology: int, *positions: int) -> Topology:
        closed = self.topologies[topology].closed
        closed[list(self.switches)] = positions
        return Topology.of(closed, self.topologies[topology].cut)

    @property
    def held(self) -> list[str]:
        """The controllers that were not in control in some snapshot."""
        shift = self.flows.anchor(*self.basis.mean(np.flatnonzero(self.basis.solved)))[0].shift
        idle = zip(self.grid.controllers, np.isnan(shift).sum(0), strict=True)
        return [own.name for own, is_idle in idle if is_idle and own.controls[0] not in self.fixed]

    def mean(self, rows: Indices) -> States:
        own = self._row[rows]
        return States(self.after.y[own] @ self._joined, self._topology[own], self.after.v[own])

    def mean_errors(self, rows: Indices) -> Reals:
        return self.basis.mean_errors(rows)

    def grid_errors(self, draws: int) -> Reals:
        return self.basis.grid_errors(draws)

    @cached_property
    def _stamps(self) -> Parameters:
        return Parameters(self.flows.grid)

    def _by_errors(self, network: Network, x: Phasors, errors: Reals) -> Phasors:
        """What the grid's errors add to the node voltages of one solution: (draws, nodes)."""
        stamps = self._stamps
        currents = stamps.currents(x) * ~np.isin(stamps.branch, network.cut)
        shape = len(x), errors.shape[1]
        mismatch = sparse.coo_array((currents, (stamps.equation, stamps.owner)), shape).tocsr()
        return -network.factors.solve(mismatch @ errors.T)[: len(self.grid.nodes)].T

    def draws(self, rows: Indices, draws: int) -> tuple[Solved, Solved, Indices]:
        """Before, after, and the topology after: with a row for each draw of each snapshot."""
        nodes = sparse.eye_array(len(self.grid.nodes), format="csr")
        drawn = self.basis.sample(rows, draws, nodes)
        flat = States(*(own.reshape(-1, *own.shape[2:]) for own in drawn))  # type: ignore[arg-type]
        before, after, topology = self._solve(rows.repeat(draws), flat)
        errors = self.grid_errors(draws)
        for k, row in enumerate(self._row[rows].tolist() if errors.any() else ()):
            old, new = (self.flows.network(int(own[row])) for own in (self._from, self._topology))
            x = self.before.x[row], self.after.x[row]
            if old is new:
                added = self._by_errors(new, x[1] - x[0], errors)
            else:
                added = self._by_errors(new, x[1], errors) - self._by_errors(old, x[0], errors)
            after.v[k * draws : (k + 1) * draws] += added * new.live
        return before, after, topology

    def sample(self, rows: Indices, draws: int, of: sparse.csr_array) -> States:
        """A draw that has no solution has twice the nominal voltages, so that it breaks a limit."""
        _, after, topology = self.draws(rows, draws)
        own = self._row[rows].repeat(draws)
        v = np.where(after.solved[:, None], after.v, 2 * self.after.v[own])
        y = np.where(after.solved[:, None], after.y, self.after.y[own])
        found = y @ self._joined, topology, (of @ v.T).T
        return States(*(own.reshape(len(rows), draws, *own.shape[1:]) for own in found))  # type: ignore[arg-type]

    def in_blocks(self) -> Iterator[tuple[Indices, Solved, Solved, Solved]]:
        """Some rows, their mean after, and their draws before and after: (rows, draws, ...)."""
        rows, done = np.flatnonzero(self.solved), 0
        for own in blocks(rows, 4 * _DRAWS * self.flows.size):
            before, after = (
                Solved(*(part.reshape(len(own), _DRAWS, *part.shape[1:]) for part in solved))  # type: ignore[arg-type]
                for solved in self.draws(own, _DRAWS)[:2]
            )
            yield own, Solved(*(part[self._row[own]] for part in self.after)), before, after
            if self.progress:
                self.progress((done := done + len(own)) / len(rows))


def _extra_power(
    basis: Basis, p_mw: Mapping[Hashable, Any], q_mvar: Mapping[Hashable, Any]
) -> dict[Place, Phasors]:
    power: dict[Place, Phasors] = {}
    for unit, given in ((1 + 0j, p_mw), (1j, q_mvar)):
        places = customers_of(basis.grid).find_all(given)
        for place, values in zip(places, given.values(), strict=True):
            own = over_time(values, basis.time, f"The power at {place}")
            power[place] = power.get(place, 0) + unit * own
    return power


def _joined(grid: Grid, places: list[Place]) -> tuple[Grid, sparse.csr_array]:
    """The grid with a load at each bus among the places, and its inputs from those of `Flows`.

    Extra power at a customer is a part of that customer's own.
    """
    loads, target = list(grid.loads), list(range(len(grid.loads)))
    for place in places:
        target += place.loads or range(len(loads), len(loads) + len(place.ports))
        if not place.loads:
            index = f"{len(loads) - len(grid.loads)}"
            loads += [Load(ADDED, index, str(place), port, 0j, role="free") for port in place.ports]
    wider = replace(grid, loads=tuple(loads)) if len(loads) > len(grid.loads) else grid
    at = wider.layout
    columns = np.concatenate([target, np.add(target, at.q.start), np.arange(at.q.stop, at.size)])
    return wider, sparse.eye_array(at.size, format="csr")[columns.astype(int)]
