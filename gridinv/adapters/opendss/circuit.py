"""A circuit in the engine: its elements as plain data, and the few ways that we change it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gridinv.adapters.opendss.script import (
    CONTROL_OFF,
    CONTROL_STATIC,
    SNAPSHOT,
    Script,
    engine,
    settle,
)
from gridinv.errors import GridError
from gridinv.physics.arrays import Phasors

SERIES = ("line", "transformer", "reactor")
LOADS = ("load", "pvsystem", "generator", "storage")
# These carry no current. What they did to the circuit is kept.
CONTROLS = (
    *("capcontrol", "swtcontrol", "invcontrol", "expcontrol", "upfccontrol", "espvlcontrol"),
    *("gendispatcher", "storagecontroller", "relay", "recloser", "fuse"),
)
_IGNORED = (*CONTROLS, "regcontrol", "monitor", "energymeter", "sensor")
_SUPPORTED = ("vsource", *SERIES, "capacitor", *LOADS)
# Near-ideal elements leave rounding noise, and a load at the limit of its band can flip to and fro.
_TOLERANCES_PU = (1e-9, 1e-7, 1e-5, 2e-4)
_WHOLE_MATRIX = 2
# On a singular matrix OpenDSS keeps its last voltages and calls that converged.
_REGULAR = 1
_ANCHOR_OHM = 1e10  # too high to move a voltage

Point = tuple[str, int]
"""A bus, as OpenDSS spells it, and a node number there. Node 0 is ground."""


@dataclass(eq=False)
class Element:
    """One element of the circuit.

    Attributes:
        kind, name: OpenDSS's class and name, in lower case. `label` is the user's spelling.
        points: Where each conductor is connected, a terminal after another, `width` to each.
        opened: The conductors that are normally open.
        siemens: The primitive admittance, with every conductor closed and `steps_measured` in.
        steps: Whether each step of a capacitor is normally in.
    """

    kind: str
    name: str
    label: str
    phases: int
    width: int
    points: list[Point]
    opened: list[int]
    siemens: Phasors = field(default_factory=lambda: np.zeros((0, 0), dtype=complex))
    steps: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}.{self.label}"

    @property
    def steps_measured(self) -> list[int]:
        """The normal steps, or the first one if none is in."""
        return self.steps if any(self.steps) else [1, *self.steps[1:]]

    @property
    def terminals(self) -> list[range]:
        """The conductors of each terminal."""
        return [range(k, k + self.width) for k in range(0, len(self.points), self.width)]

    @property
    def buses(self) -> list[str]:
        """The bus of each terminal."""
        return [bus for bus, _ in self.points[:: self.width]]


class Circuit:
    """The circuit that a script builds, with its controls settled and then switched off.

    Attributes:
        in_service: The points that an enabled element reaches.
    """

    def __init__(self, dss: Any, path: Path) -> None:
        self.dss, self.path = dss, path
        self.script = Script(dss, path)
        if not dss.Basic.NumCircuits():
            raise GridError(f"{path} makes no circuit. Give the file that says `New Circuit`.")
        self.notes: list[str] = []
        self._refuse_unsupported()
        self._settle()
        self.in_service = set(self.points())
        self._open_disabled_lines()
        self.rebuild()
        self.elements = [self.describe(name) for name in self._enabled(_SUPPORTED)]
        self._read_admittances()
        self._anchor_star_points()

    def names(self, kinds: tuple[str, ...]) -> list[str]:
        """`class.name` for every element of these classes, enabled or not."""
        names = self.dss.Circuit.AllElementNames()
        return [name for name in names if name.partition(".")[0].lower() in kinds]

    def select(self, element: Element | str) -> Any:
        """Make an element the engine's active one."""
        name = element if isinstance(element, str) else f"{element.kind}.{element.name}"
        self.dss.Circuit.SetActiveElement(name)
        return self.dss.CktElement

    def text(self, element: Element | str, name: str) -> str:
        """A property, in lower case."""
        self.select(element)
        return self.dss.Properties.Value(name).lower()

    def number(self, element: Element | str, name: str) -> float:
        return float(self.text(element, name))

    def array(self, element: Element, name: str) -> list[str]:
        return self.text(element, name).strip("[]() ").replace(",", " ").split()

    def edit(self, element: Element, properties: str) -> None:
        self.dss.Text.Command(f'edit "{element.kind}.{element.name}" {properties}')

    def switch(self, element: Element, conductors: list[int], *, closed: bool) -> None:
        active = self.select(element)
        for conductor in conductors:
            terminal, place = divmod(conductor, element.width)
            (active.Close if closed else active.Open)(terminal + 1, place + 1)

    def describe(self, name: str) -> Element:
        active = self.select(name)
        width, order = active.NumConductors(), active.NodeOrder()
        buses = [bus.partition(".")[0] for bus in active.BusNames()]
        points = [(buses[k // width], int(node)) for k, node in enumerate(order)]
        opened = [k for k in range(len(order)) if active.IsOpen(k // width + 1, k % width + 1)]
        kind, _, own = name.partition(".")
        label = self.script.element(name)
        return Element(kind.lower(), own, label, active.NumPhases(), width, points, opened)

    def rebuild(self) -> None:
        self.dss.Solution.BuildYMatrix(_WHOLE_MATRIX, True)

    def solve(self) -> bool:
        """Solve as closely as rounding allows, and say whether that worked."""
        for tolerance in _TOLERANCES_PU:
            self.dss.Solution.Convergence(tolerance)
            settle(self.dss)
            if self.dss.Solution.Converged():
                return self.dss.YMatrix.SolveSystem() == _REGULAR
        return False

    def points(self) -> list[Point]:
        """Every node of the circuit, in the order of `kilovolts`."""
        names = (name.rpartition(".") for name in self.dss.Circuit.AllNodeNames())
        return [(bus, int(node)) for bus, _, node in names]

    def kilovolts(self) -> Phasors:
        return phasors(self.dss.Circuit.AllBusVolts()) / 1e3

    def _enabled(self, kinds: tuple[str, ...]) -> list[str]:
        return [name for name in self.names(kinds) if self.select(name).Enabled()]

    def _refuse_unsupported(self) -> None:
        known = (*_SUPPORTED, *_IGNORED)
        others = tuple(k.lower() for k in self.dss.Basic.Classes() if k.lower() not in known)
        problems = [
            f"{self.path}: {name.partition('.')[0]}.{self.script.element(name)} is of a class "
            "that is not supported. Disable it, or put a Load, Generator or Transformer there."
            for name in self._enabled(others)
        ]
        if problems:
            raise GridError(*problems)

    def _settle(self) -> None:
        solution = self.dss.Solution
        control = CONTROL_OFF if solution.ControlMode() == CONTROL_OFF else CONTROL_STATIC
        if solution.Mode() != SNAPSHOT:
            self.notes.append("The script's solution mode is ignored: loads are at their rated kW.")
            solution.Mode(SNAPSHOT)
        if solution.Year():
            self.notes.append("Load growth is ignored: loads are as in year 0.")
            solution.Year(0)
        solution.ControlMode(control)
        settle(self.dss)
        solution.ControlMode(CONTROL_OFF)

    def _open_disabled_lines(self) -> None:
        """A disabled line between buses of the circuit is a tie that is open at both ends."""
        buses = set(self.dss.Circuit.AllBusNames())
        for name in self.names(("line",)):
            active = self.select(name)
            if not active.Enabled() and {b.partition(".")[0] for b in active.BusNames()} <= buses:
                active.Enabled(True)
                active.Open(1, 0)
                active.Open(2, 0)

    def _anchor_star_points(self) -> None:
        """The floating star point of a bank that is off would make OpenDSS's matrix singular."""
        banks = [element for element in self.elements if element.kind == "capacitor"]
        stars = {point for bank in banks for point in bank.points[bank.width :] if point[1] > 3}
        for k, (bus, number) in enumerate(sorted(stars)):
            self.dss.Text.Command(
                f'new reactor.gridinv_star_{k} phases=1 bus1="{bus}.{number}" r={_ANCHOR_OHM} x=0'
            )

    def _read_admittances(self) -> None:
        linear = [element for element in self.elements if element.kind not in LOADS]
        for element in linear:
            if element.kind == "capacitor":
                element.steps = [int(state) for state in self.array(element, "states")]
                self.edit(element, f"states={element.steps_measured}")
            self.switch(element, element.opened, closed=True)
        self.rebuild()
        for element in linear:
            size = len(element.points)
            element.siemens = phasors(self.select(element).YPrim()).reshape(size, size).T
            if element.steps:
                self.edit(element, f"states={element.steps}")
            self.switch(element, element.opened, closed=False)


def phasors(pairs: Any) -> Phasors:
    """The engine's list of real and imaginary parts, as complex numbers."""
    return np.asarray(pairs, dtype=float).view(complex)


@contextmanager
def open_circuit(path: str | Path) -> Iterator[Circuit]:
    """Run a script on an engine of its own."""
    with engine(Path(path)) as dss:
        yield Circuit(dss, Path(path))
