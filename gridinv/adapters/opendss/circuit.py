"""A circuit in the engine: its elements as plain data, and the few ways that we change it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gridinv.adapters.opendss.engine import (
    CONTROL_OFF,
    CONTROL_STATIC,
    SNAPSHOT,
    engine,
    option,
    settle,
)
from gridinv.adapters.opendss.gangs import Gangs
from gridinv.adapters.opendss.script import Script
from gridinv.adapters.opendss.syntax import quoted
from gridinv.errors import GridError, listing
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
_WHOLE_MATRIX, _CURRENT_INJECTION, _DEFAULT_HZ = 2, 0, 60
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
        steps, sizes: Whether each step of a capacitor is normally in, and its microfarads.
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
    sizes: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}.{self.label}"

    @property
    def key(self) -> str:
        """How OpenDSS refers to it."""
        return f"{self.kind}.{self.name}"

    @property
    def steps_measured(self) -> list[int]:
        """The normal steps, or the largest one if they add up to nothing."""
        if np.dot(self.steps, self.sizes):
            return self.steps
        return [int(k == np.argmax(self.sizes)) for k in range(len(self.steps))]

    @property
    def is_cut_off(self) -> bool:
        """Whether all the phases of some terminal are open."""
        return any(set(terminal[: self.phases]) <= set(self.opened) for terminal in self.terminals)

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
        positive_sequence: Its one phase stands for three.
    """

    def __init__(self, dss: Any, path: Path) -> None:
        self.dss, self.path = dss, path
        self.notes: list[str] = []
        self._run_script()
        self.positive_sequence = option(dss, "cktmodel") != "multiphase"
        self._refuse_unsupported()
        self._drop_open_loads()
        self._drop_idle_regulators()
        self.gangs = Gangs(self)
        self._settle()
        self.in_service = set(self.points())
        self._open_disabled_lines()
        self.rebuild()
        self.elements = [self.describe(name) for name in self.enabled(_SUPPORTED)]
        self._read_admittances()
        self._anchor_star_points()

    def names(self, kinds: tuple[str, ...]) -> list[str]:
        """`class.name` for every element of these classes, enabled or not."""
        return [name for kind, name in self._names if kind in kinds]

    def enabled(self, kinds: tuple[str, ...]) -> list[str]:
        return [name for name in self.names(kinds) if self.select(name).Enabled()]

    def label(self, name: str) -> str:
        """`Class.name`, as the user spells it."""
        return f"{name.partition('.')[0]}.{self.script.element(name)}"

    def select(self, element: Element | str) -> Any:
        """Make an element the engine's active one."""
        self.dss.Circuit.SetActiveElement(element if isinstance(element, str) else element.key)
        return self.dss.CktElement

    def texts(self, element: Element | str, *names: str) -> list[str]:
        """Some properties, in lower case."""
        self.select(element)
        return [self.dss.Properties.Value(name).lower() for name in names]

    def text(self, element: Element | str, name: str) -> str:
        return self.texts(element, name)[0]

    def numbers(self, element: Element | str, *names: str) -> list[float]:
        return [float(text) for text in self.texts(element, *names)]

    def number(self, element: Element | str, name: str) -> float:
        return float(self.text(element, name))

    def is_given(self, element: Element, name: str) -> bool:
        """Whether the script sets this property, and no later one takes its place."""
        self.select(element)
        return f'"{name}":' in self.dss.Element.ToJSON().lower()

    def array(self, element: Element, name: str) -> list[str]:
        return self.text(element, name).strip("[]() ").replace(",", " ").split()

    def edit(self, element: Element, properties: str) -> None:
        self.dss.Text.Command(f"edit {quoted(element.key)} {properties}")

    def switch(self, element: Element, conductors: Iterable[int], *, closed: bool) -> None:
        active = self.select(element)
        for conductor in conductors:
            terminal, place = divmod(conductor, element.width)
            (active.Close if closed else active.Open)(terminal + 1, place + 1)

    def describe(self, name: str) -> Element:
        active = self.select(name)
        width, order = active.NumConductors(), active.NodeOrder()
        buses = [bus.partition(".")[0] for bus in active.BusNames()]
        points = [(buses[k // width], int(node)) for k, node in enumerate(order)]
        cut = [k for k in range(len(buses)) if active.IsOpen(k + 1, 0)]
        opened = [k * width + j for k in cut for j in range(width) if active.IsOpen(k + 1, j + 1)]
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

    def _run_script(self) -> None:
        """A source gives no voltage unless the solution has its frequency.

        So a script that sets a base frequency late, or for its source alone, is run again with
        that as the default.
        """
        dss, default = self.dss, _DEFAULT_HZ
        self._read_script()
        source, base = self.number("vsource.source", "frequency"), float(option(dss, "basefreq"))
        late = source != base
        if late:
            dss.Text.Command("clear")
            dss.Text.Command(f"set defaultbasefrequency={base if source == default else source}")
            self._read_script()
        hertz = sorted({self.number(name, "frequency") for name in self.enabled(("vsource",))})
        if len(hertz) > 1:
            raise GridError(
                f"{self.path}: its sources run at {listing(f'{f:g}' for f in hertz)} Hz. Give them "
                "one frequency, with Set DefaultBaseFrequency before New Circuit."
            )
        if hertz and (late or hertz[0] != dss.Solution.Frequency()):
            dss.Solution.Frequency(hertz[0])
            self.notes.append(
                f"The script mixes frequencies, and is read at {hertz[0]:g} Hz. To choose, put Set "
                "DefaultBaseFrequency before New Circuit, and set no other."
            )
        self.notes += self.script.notes

    def _read_script(self) -> None:
        self.script = Script(self.dss, self.path)
        if not self.dss.Basic.NumCircuits():
            raise GridError(f"{self.path} makes no circuit. Give the file that says `New Circuit`.")
        names = self.dss.Circuit.AllElementNames()
        self._names = [(name.partition(".")[0].lower(), name) for name in names]

    def _refuse_unsupported(self) -> None:
        known = (*_SUPPORTED, *_IGNORED)
        others = tuple(k.lower() for k in self.dss.Basic.Classes() if k.lower() not in known)
        problems = [
            f"{self.path}: {self.label(name)} is of a class that is not supported. Disable it, or "
            "put a Load, Generator or Transformer there."
            for name in self.enabled(others)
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
        if self.positive_sequence:
            self.notes.append(
                "The model is of the positive sequence. Its powers are read as those of one phase, "
                "which are a third of those in OpenDSS's reports."
            )
        solution.Algorithm(_CURRENT_INJECTION)  # Newton's has the same solution, but fails `solve`
        solution.ControlMode(control)
        if hunting := self.gangs.settle():
            names = [n for n in self.names(_IGNORED) if n.partition(".")[2] in hunting]
            controls = [self.label(n) for n in names if "control" in n.partition(".")[0].lower()]
            self.notes.append(
                f"These controls hunt, and are left at their last step: {listing(controls)}. "
                "Widen their bands."
            )
        solution.ControlMode(CONTROL_OFF)

    def _drop_open_loads(self) -> None:
        """Take off what is open of a load or a generator. OpenDSS solves that only by chance."""
        for name in self.enabled(LOADS):
            if not self.select(name).IsOpen(1, 0):
                continue
            element = self.describe(name)
            if element.is_cut_off or element.phases == 1:
                self.select(element).Enabled(False)
            elif self.text(element, "conn") == "wye" and not element.points[-1][1]:
                bus = element.buses[0]
                self.switch(element, element.opened, closed=True)
                for k in element.opened:
                    element.points[k] = bus, 0
                nodes = ".".join([bus, *(str(n) for _, n in element.points)])
                self.edit(element, f"bus1={quoted(nodes)}")
            else:
                raise GridError(
                    f"{self.path}: {element} has an open conductor, and no grounded neutral. Close "
                    "it, or give the load between each pair of conductors by itself."
                )
            self.dss.YMatrix.SolutionInitialized(False)  # the script's own solution may be NaN

    def _drop_idle_regulators(self) -> None:
        """A disabled transformer's RegControl keeps its bus, and so makes the matrix singular."""
        for name in self.enabled(("regcontrol",)):
            if not self.select(f"transformer.{self.text(name, 'transformer')}").Enabled():
                self.select(name).Enabled(False)
                self.dss.Text.Command("reprocessbuses")
                self.dss.YMatrix.SolutionInitialized(False)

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
            star = quoted(f"{bus}.{number}")
            self.dss.Text.Command(
                f"new reactor.gridinv_star_{k} phases=1 bus1={star} r={_ANCHOR_OHM} x=0"
            )

    def _read_admittances(self) -> None:
        linear = [element for element in self.elements if element.kind not in LOADS]
        for element in linear:
            if element.kind == "capacitor":
                element.steps = [int(state) for state in self.array(element, "states")]
                element.sizes = [float(size) for size in self.array(element, "cuf")]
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
