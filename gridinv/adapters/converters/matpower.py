"""A MATPOWER case as a `Grid`, by the branch model and the power flow of MATPOWER's manual."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import sqrt
from pathlib import Path

import numpy as np

from gridinv.adapters.converters.matpower_tables import Case, Row, read_case
from gridinv.adapters.converters.solution import Difference, Hold, solve, with_inputs
from gridinv.adapters.converters.ties import lines_on_loops
from gridinv.adapters.technology import technology
from gridinv.adapters.unlisted import with_unlisted_demand
from gridinv.errors import GridError, listing
from gridinv.physics.grid import GROUND, Branch, Capacitor, Grid, Load, Node, Source, Switch
from gridinv.physics.network import Network

_PV, _REFERENCE, _ISOLATED = 2, 3, 4
# Cases write a limit of this or more, in MW, where there is none.
_NO_LIMIT = 9999


def read(files: Sequence[Path], name: str) -> Grid:
    (path,) = files
    return with_unlisted_demand(_Builder(read_case(path), path).build(name))


class _Builder:
    def __init__(self, case: Case, path: Path) -> None:
        self.case, self.path, self.notes = case, path, list(case.notes)
        self.node = {row["BUS_I"]: k for k, row in enumerate(case.bus)}
        self.nodes = [_node(*own) for own in zip(case.bus, case.bus_names, strict=True)]
        self.types = [row["BUS_TYPE"] for row in case.bus]
        self.running: dict[int, list[int]] = {}  # the generators in service at each node
        for k, row in enumerate(case.gen):
            if row["GEN_STATUS"] > 0 and self.types[self.node[row["GEN_BUS"]]] != _ISOLATED:
                self.running.setdefault(self.node[row["GEN_BUS"]], []).append(k)
        if unrated := sum(not row["BASE_KV"] > 0 for row in case.bus):
            self.notes.append(
                f"{unrated:,} buses have no baseKV, and are taken as 1 kV. Give their readings "
                "in pu, MW and Mvar, and none in volts or amperes."
            )

    def build(self, name: str) -> Grid:
        sources = tuple(self._sources())
        branches, switches = self._branches([source.nodes[0] for source in sources])
        loads = (*self._demand(), *self._generators({source.index for source in sources}))
        banks = tuple(
            Capacitor(f"shunt {self.nodes[k].bus}", ((k, GROUND),), y, 1)
            for k, row in enumerate(self.case.bus)
            if (y := complex(row["GS"], row["BS"])) and self.types[k] != _ISOLATED
        )
        parts = tuple(self.nodes), tuple(branches), sources, loads, tuple(switches), (), banks
        return self._solved(Grid(name, *parts, notes=tuple(self.notes)))

    def _target(self, node: int) -> float:
        """Of several generators at a bus, the last decides."""
        k = self.running[node][-1]
        if not (vm_pu := self.case.gen[k]["VG"]) > 0:
            raise GridError(f"{self.path}, gen row {k + 1}: VG must be above zero.")
        return vm_pu

    def _sources(self) -> Iterator[Source]:
        nodes = [k for k in sorted(self.running) if self.types[k] == _REFERENCE]
        if not nodes:
            if not (nodes := [k for k in sorted(self.running) if self.types[k] == _PV][:1]):
                raise GridError(
                    f"{self.path} has no generator in service at a bus of type 3 or 2. Add one."
                )
            self.types[nodes[0]] = _REFERENCE
            self.notes.append(
                f"No reference bus has a generator, so bus {self.nodes[nodes[0]].bus} is the "
                "source."
            )
        for k in nodes:
            angle = (self.case.bus[k]["VA"],)
            yield Source("ext_grid", self.running[k][0] + 1, "", (k,), angle, self._target(k))

    def _demand(self) -> Iterator[Load]:
        for k, row in enumerate(self.case.bus):
            if (power := complex(row["PD"], row["QD"])) and self.types[k] != _ISOLATED:
                load = Load("load", self.nodes[k].bus, "", (k, GROUND), power)
                feeds = power.real < 0
                yield replace(load, role="generation", rating=-power.real) if feeds else load

    def _generators(self, sources: set[int | str]) -> Iterator[Load]:
        for node, rows in self.running.items():
            for k in (k for k in rows if k + 1 not in sources):
                row, holds = self.case.gen[k], self.types[node] == _PV and k == rows[0]
                sizes = [abs(row[limit]) for limit in ("PMAX", "PMIN")]
                yield Load(
                    "gen" if holds else "sgen",
                    k + 1,
                    "",
                    (node, GROUND),
                    -complex(row["PG"], row["QG"]),
                    sign=-1,
                    role="free" if holds or row["PG"] < 0 or row["PMIN"] < 0 else "generation",
                    rating=max([abs(row["PG"]), *(size for size in sizes if size < _NO_LIMIT)]),
                    technology=technology([self.case.fuels[k]], None),
                )

    def _branches(self, fed: list[int]) -> tuple[list[Branch], list[Switch]]:
        """A line that is out of service is an open tie, and the lines on its loop can switch."""
        made, closed = [], {}
        for k, row in enumerate(self.case.branch, 1):
            ends = self.node[row["F_BUS"]], self.node[row["T_BUS"]]
            on, sound = row["BR_STATUS"] > 0, row["BR_R"] or row["BR_X"]
            if _ISOLATED in (self.types[end] for end in ends) or not (on or sound):
                continue
            if not sound:
                raise GridError(f"{self.path}, branch row {k}: BR_R and BR_X must not both be 0.")
            branch = self._branch(k, row, ends)
            if on or branch.kind == "line":
                made.append(branch)
                closed[branch.index] = on
        ties = {own.index: own.nodes for own in made if not closed[own.index]}
        lines = {own.index: own.nodes for own in made if own.kind == "line" and closed[own.index]}
        rest = [fed, *(own.nodes for own in made if own.kind != "line")]
        switched = lines_on_loops(ties.values(), lines, [], rest) | ties.keys()
        count = Counter(own.nodes for own in made if own.index in switched)
        switches = []
        for k, own in enumerate(made):
            if own.index in switched:
                inner = len(self.nodes), len(self.nodes) + 1
                self.nodes += [replace(self.nodes[end], hidden=True) for end in own.nodes]
                buses = "-".join(str(self.nodes[end].bus) for end in own.nodes)
                name = f"line {buses if count[own.nodes] == 1 else f'{own.index} in_service'}"
                poles = tuple(zip(own.nodes, inner, strict=True))
                switches.append(Switch(name, poles, closed[own.index]))
                made[k] = replace(own, nodes=inner)
        return made, switches

    def _branch(self, index: int, row: Row, ends: tuple[int, int]) -> Branch:
        """A pi section behind an ideal ratio at its first bus. A RATE_A of 0 means no rating."""
        ratio = (row["TAP"] or 1) * np.exp(1j * np.radians(row["SHIFT"]))
        y, half = 1 / complex(row["BR_R"], row["BR_X"]), 0.5j * row["BR_B"]
        matrix = np.array([[y + half, -y], [-y, y + half]]) * self.case.base_mva
        matrix /= np.outer([ratio.conjugate(), 1], [ratio, 1])
        first, second = (self.nodes[end].base_kv for end in ends)
        mva = row["RATE_A"] if 0 < row["RATE_A"] < np.inf else 0.0
        rated = mva / first / sqrt(3), mva / second / sqrt(3)
        if ratio != 1:
            sides = ("hv", "lv") if first >= second else ("lv", "hv")
            return Branch("trafo", index, "", ends, sides, matrix, rated)
        kind = "line" if first == second else "impedance"
        return Branch(kind, index, "", ends, ("from", "to"), matrix, rated, conductors=True)

    def _solved(self, grid: Grid) -> Grid:
        """With the reactive power that holds each PV bus, and checked if the case is solved."""
        network, at = Network(grid), grid.layout
        if dead := [n.bus for k, n in enumerate(grid.nodes) if not (n.hidden or network.live[k])]:
            note = f"These buses have no path to a reference bus, and no supply: {listing(dead)}."
            grid = replace(grid, notes=(*grid.notes, note))
        holds = [
            Hold(at.q.start + k, load.port[0], self._target(load.port[0]))
            for k, load in enumerate(grid.loads)
            if load.kind == "gen" and network.served[k]
        ]
        if not (holds or self.case.is_solved):
            return grid
        filed = np.full(len(grid.nodes), np.nan, dtype=complex)
        for k, row in enumerate(self.case.bus):
            if network.live[k] and row["VM"] > 0:
                filed[k] = row["VM"] * np.exp(1j * np.radians(row["VA"]))
        found = solve(network, grid.nominal, holds, filed) or solve(network, grid.nominal, holds)
        if found is None:
            note = "The power flow has no solution, so each generator keeps the QG of the file."
            return replace(grid, notes=(*grid.notes, note))
        grid = with_inputs(grid, found[1])
        if not self.case.is_solved:
            return grid
        # The tables have one meaning, so a difference is an edit since the case was solved.
        difference = replace(Difference.of(network, found[0], filed), grid=grid)
        return difference.noted("the solution in the file")


def _node(row: Row, name: str) -> Node:
    low, high = row["VMIN"], row["VMAX"]
    return Node(
        int(row["BUS_I"]),
        row["BASE_KV"] if row["BASE_KV"] > 0 else 1.0,
        name=name,
        vm_min_pu=low if low > 0 else None,
        vm_max_pu=high if 0 < high < 2 else None,
    )
