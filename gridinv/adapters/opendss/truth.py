"""True solutions from OpenDSS's own solution of each snapshot."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from gridinv.adapters.opendss.circuit import CONTROLS, LOADS, open_circuit, phasors
from gridinv.adapters.opendss.engine import CONTROL_OFF, CONTROL_STATIC
from gridinv.adapters.opendss.loads import Draw, load_model
from gridinv.adapters.opendss.reader import Reader
from gridinv.adapters.opendss.readings import Gauges
from gridinv.adapters.opendss.syntax import quoted
from gridinv.errors import GridError
from gridinv.physics.arrays import Flags, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Locator, Sensor
from gridinv.physics.topology import live_nodes
from gridinv.simulation.positions import analogue, with_positions
from gridinv.simulation.scenario import Scenario, Truth

# The properties that decide how a load follows its voltage, beside its model.
_RESPONSE = ("vminpu", "vmaxpu", "vlowpu", "cvrwatts", "cvrvars", "zipv")
# A generator that holds its power does so at any voltage that a feeder can have.
_HOLDS_POWER = "model=1 vlowpu=0.1 vminpu=0.2 vmaxpu=5"


def solve(
    path: str | Path,
    grid: Grid,
    sensors: Sequence[Sensor],
    scenario: Scenario,
    *,
    control: bool = False,
) -> Truth:
    """Solve each snapshot in OpenDSS, on the script that `grid` was read from.

    Args:
        control: OpenDSS's own controls move the taps and the capacitors. They start at the first
            snapshot's positions, and each later snapshot starts where the one before ended.
    """
    Locator(grid).views(sensors)  # refuses the sensors that do not fit
    meters = analogue(sensors)
    with open_circuit(path) as circuit:
        reader = Reader(circuit)
        if _outline(reader.grid) != _outline(grid):
            raise GridError(f"{path} no longer describes grid {grid.name!r}. Read it again.")
        bench = _Bench(reader, control)
        gauges = Gauges(reader, meters, bench.points)
        y = np.array(scenario.y, dtype=float)
        solution = np.empty((len(y), len(grid.shown)), dtype=complex)
        exact = np.empty((len(y), len(meters)))
        for k, closed in enumerate(scenario.closed):
            if not bench.run(y[k], closed, scenario.time[k]):
                raise GridError(
                    f"{path}: OpenDSS finds no solution at {scenario.time[k]}. "
                    "The feeder cannot carry that load; lower it."
                )
            kilovolts, amperes = bench.kilovolts(), bench.load_amperes()
            bench.record(y[k], kilovolts, amperes)
            solution[k], exact[k] = bench.solution(kilovolts), gauges.read(kilovolts, amperes)
    truth = Truth(replace(scenario, y=y), np.abs(solution), np.angle(solution, deg=True), exact)
    return with_positions(truth, grid, sensors)


def flow_seconds(path: str | Path, tolerance: float, flows: int) -> float:
    """The median time of OpenDSS's power flow, as the load goes from half to nine tenths."""
    with open_circuit(path) as circuit:
        solution, seconds = circuit.dss.Solution, []
        solution.ControlMode(CONTROL_OFF)
        solution.Convergence(tolerance)
        for level in np.random.default_rng(0).uniform(0.5, 0.9, flows):
            solution.LoadMult(level)
            start = perf_counter()
            solution.Solve()
            seconds.append(perf_counter() - start)
    return float(np.median(seconds))


def _outline(grid: Grid) -> tuple[object, ...]:
    return grid.layout, list(grid.labels), [switch.name for switch in grid.switches]


class _Bench:
    """The circuit with a single-phase load at each port, so that each can be set on its own.

    Attributes:
        points: The place of each point of the circuit in `kilovolts`. Ground is last.
    """

    def __init__(self, reader: Reader, control: bool) -> None:
        self._reader, self._circuit, self._control = reader, reader.circuit, control
        circuit, self._dss, self._grid = reader.circuit, reader.circuit.dss, reader.grid
        self._first_load = self._dss.Loads.Count() + 1
        others = (kind for kind in CONTROLS if kind != "capcontrol")
        replaced = circuit.names((*others, *LOADS, "energymeter", "monitor", "sensor"))
        for k, draw in enumerate(reader.draws):
            self._add_load(k, draw)
        for name in replaced:
            circuit.select(name).Enabled(False)
        circuit.rebuild()
        self._pu = [circuit.number(source, "pu") for source in reader.feeds]
        self.points = dict.fromkeys(reader.at, -1) | {p: k for k, p in enumerate(circuit.points())}
        ends = [[self.points[point] for point in draw.port] for draw in reader.draws]
        self._ends = np.array(ends, dtype=int).reshape(-1, 2).T
        place = {node: self.points[point] for point, node in reader.at.items()}
        self._shown = np.array([place[node] for node in self._grid.shown])
        self._base_kv = np.array([self._grid.nodes[node].base_kv for node in self._grid.shown])
        self._y, self._closed = self._grid.nominal, self._grid.closed
        self._live, self._started = live_nodes(self._grid, self._closed), False

    def _add_load(self, number: int, draw: Draw) -> None:
        circuit, element = self._circuit, draw.element
        if element.kind == "load":
            model = f"model={load_model(circuit, element)} " + " ".join(
                f"{name}={circuit.text(element, name)}" for name in _RESPONSE
            )
        elif draw.response:
            same = (f"{n}={circuit.text(element, n)}" for n in ("model", "vminpu", "vmaxpu"))
            model = f"vlowpu=0 {' '.join(same)}"
        else:
            model = _HOLDS_POWER
        (bus, first), (_, second) = draw.port
        ends = quoted(f"{bus}.{first}.{second}")
        self._dss.Text.Command(
            f"new load.gridinv_port_{number} phases=1 bus1={ends} status=fixed "
            f"conn={'delta' if second else 'wye'} kv={draw.rated_kv} {model} "
            f"kw={1e3 * draw.power.real} kvar={1e3 * draw.power.imag}"
        )

    def run(self, y: Reals, closed: Flags, time: pd.Timestamp) -> bool:
        """Set the inputs and solve. Says whether that worked."""
        at, loads = self._grid.layout, self._dss.Loads
        for k, (p, q) in enumerate(zip(y[at.p].tolist(), y[at.q].tolist(), strict=True)):
            loads.Idx(self._first_load + k)
            loads.kW(1e3 * p)
            loads.kvar(1e3 * q)
        if self._control and self._started:
            y[at.controls] = self._y[at.controls]
        self._set_controls(y)
        self._set_switches(closed)
        self._circuit.rebuild()
        if self._control:
            self._dss.Solution.ControlMode(CONTROL_STATIC)
            self._dss.Solution.DblHour(time.hour + time.minute / 60)
            self._circuit.gangs.settle()
            self._dss.Solution.ControlMode(CONTROL_OFF)
            y[at.controls] = self._positions()
        self._y, self._started = y.copy(), True
        return self._circuit.solve()

    def _set_controls(self, y: Reals) -> None:
        reader, grid, at = self._reader, self._grid, self._grid.layout
        moved, edit = y != self._y, self._circuit.edit
        for k in np.flatnonzero(moved[at.sources]):
            edit(reader.feeds[k], f"pu={self._pu[k] * y[at.sources][k] / grid.sources[k].vm_pu}")
        for k in np.flatnonzero(moved[at.taps]):
            for winding in reader.windings[k]:
                ratio = winding.ratio + winding.step * (y[at.taps][k] - grid.taps[k].position)
                edit(winding.transformer, f"wdg={winding.number} tap={ratio}")
        if moved[at.capacitors].any():
            for (element, steps), position in zip(reader.banks, y[at.capacitors], strict=True):
                for count, step in enumerate(steps):
                    element.steps[step] = int(count < round(position))
                edit(element, f"states={element.steps}")
                if element.is_cut_off:
                    self._circuit.switch(element, element.opened, closed=True)

    def _set_switches(self, closed: Flags) -> None:
        """A conductor may pass through several switches, so those that are open come last."""
        if (closed == self._closed).all():
            return
        for k in (*np.flatnonzero(closed & ~self._closed), *np.flatnonzero(~closed)):
            contacts = self._reader.contacts[k]
            self._circuit.switch(contacts.element, contacts.conductors, closed=bool(closed[k]))
        self._closed, self._live = closed, live_nodes(self._grid, closed)

    def _positions(self) -> list[int]:
        positions = []
        for (winding, *_), tap in zip(self._reader.windings, self._grid.taps, strict=True):
            ratio = float(self._circuit.array(winding.transformer, "taps")[winding.number - 1])
            positions.append(tap.position + round((ratio - winding.ratio) / winding.step))
        for element, steps in self._reader.banks:
            states = self._circuit.array(element, "states")
            cut_off = self._circuit.describe(element.key).is_cut_off
            positions.append(0 if cut_off else sum(int(states[step]) for step in steps))
        return positions

    def kilovolts(self) -> Phasors:
        return np.append(self._circuit.kilovolts(), 0)

    def load_amperes(self) -> Phasors:
        """The current into each load at the first end of its port."""
        currents = []
        for k in range(len(self._grid.loads)):
            self._dss.Loads.Idx(self._first_load + k)
            currents += self._dss.CktElement.Currents()[:2]
        return phasors(currents)

    def record(self, y: Reals, kilovolts: Phasors, amperes: Phasors) -> None:
        """Put the power in fact drawn into y."""
        drawn = (kilovolts[self._ends[0]] - kilovolts[self._ends[1]]) * amperes.conj() / 1e3
        y[self._grid.layout.p], y[self._grid.layout.q] = drawn.real, drawn.imag

    def solution(self, kilovolts: Phasors) -> Phasors:
        """The voltage of each node shown, in pu, or NaN where it is dead."""
        return np.where(
            self._live[self._grid.shown], kilovolts[self._shown] / self._base_kv, np.nan
        )
