"""A snapshot as a script that sets every load, plant, source and position, and then solves."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gridinv.adapters.opendss.circuit import CONTROLS, Element, open_circuit
from gridinv.adapters.opendss.edits import edit_script
from gridinv.adapters.opendss.reader import Reader
from gridinv.adapters.opendss.syntax import quoted
from gridinv.adapters.snapshot import SolvedCase
from gridinv.errors import GridError
from gridinv.physics.edits import Edits
from gridinv.physics.grid import GROUND, Port
from gridinv.physics.parameters import Places

_SETTINGS = (
    "Set Mode=Snapshot ControlMode=Off LoadModel=PowerFlow LoadMult=1 GenMult=1 Year=0",
    "Set MaxIterations=100 Tolerance=0.000001",
)
_CONSTANT_POWER = "model=1 status=fixed vminpu=0.5 vmaxpu=2"


def snapshot_script(path: Path, edits: Edits, case: SolvedCase) -> str:
    with open_circuit(path) as circuit:
        writer = _Writer(Reader(circuit), case)
        parts = {
            "The controls stay where they were estimated to be": [*_SETTINGS, *writer.positions()],
            "Sources": list(writer.sources()),
            "Loads and plant, at constant power. One with several phases is split": [
                *writer.loads(),
                "Solve",
            ],
        }
    return edit_script(path, edits) + "".join(
        f"\n! {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in parts.items()
    )


class _Writer:
    def __init__(self, reader: Reader, case: SolvedCase) -> None:
        self._reader, self._circuit, self._case = reader, reader.circuit, case
        self._points = {node: point for point, node in reader.at.items()}
        self._twins = set(map(str.lower, reader.circuit.script.twins))

    def _name(self, element: Element) -> str:
        if element.key in self._twins:
            raise GridError(
                f"{self._circuit.path}: {element} shares its name with another, so no command can "
                "reach it. Give it a name of its own."
            )
        return quoted(str(element))

    def _terminal(self, port: Port) -> str:
        bus, first = self._points[port[0]]
        second = 0 if port[1] == GROUND else self._points[port[1]][1]
        return quoted(f"{self._circuit.script.bus(bus)}.{first}.{second}")

    def positions(self) -> Iterator[str]:
        reader, filed, y = self._reader, self._reader.grid, self._case.y
        for gang, tap, position in zip(
            reader.windings, filed.taps, y[filed.layout.taps], strict=True
        ):
            for winding in gang:
                ratio = winding.ratio + winding.step * (position - tap.position)
                yield f"Edit {self._name(winding.transformer)} wdg={winding.number} tap={ratio:.9g}"
        states = {element: list(element.steps) for element, _ in reader.banks}
        for (element, steps), position in zip(
            reader.banks, y[filed.layout.capacitors], strict=True
        ):
            for count, step in enumerate(steps):
                states[element][step] = int(count < round(position))
        for element, own in states.items():
            yield f"Edit {self._name(element)} states={own}"
            yield from (
                f"Close {self._name(element)} {k + 1}" for k in range(len(element.terminals))
            )
        closed = self._case.topology.closed
        for k in np.argsort(~closed, kind="stable"):  # a conductor may pass through several
            element = reader.contacts[k].element
            yield f"Enable {self._name(element)}"
            for terminal, place in (
                divmod(own, element.width) for own in reader.contacts[k].conductors
            ):
                verb = "Close" if closed[k] else "Open"
                yield f"{verb} {self._name(element)} {terminal + 1} {place + 1}"
        for branch in self._case.topology.cut:
            element = reader.series[branch]
            yield from (
                f"Open {self._name(element)} {k + 1}" for k in range(len(element.terminals))
            )

    def sources(self) -> Iterator[str]:
        """A source's unbalance is a current that is fed beside it (Norton's theorem)."""
        filed, case = self._reader.grid, self._case
        sequences = np.ascontiguousarray(case.errors[Places.of(filed).unbalance]).view(complex)
        for k, (element, source) in enumerate(zip(self._reader.feeds, filed.sources, strict=True)):
            vm_pu = case.y[filed.layout.sources][k]
            pu = self._circuit.number(element, "pu") * vm_pu / source.vm_pu
            yield f"Edit {self._name(element)} pu={pu:.9g}"
            if len(source.nodes) == 3 and sequences[2 * k : 2 * k + 2].any():
                turns = np.exp(1j * np.radians(source.va_degree))
                volts = 1e3 * vm_pu * filed.nodes[source.nodes[0]].base_kv * turns[0]
                volts = volts * (sequences[2 * k] * turns[0] / turns + sequences[2 * k + 1])
                for point, amps in zip(
                    element.points, element.siemens[:3, :3] @ volts, strict=False
                ):
                    yield (
                        f"New {quoted(f'Isource.{element.label}_unbalance_{point[1]}')} phases=1 "
                        f"bus1={self._terminal((self._reader.at[point], GROUND))} "
                        f"amps={abs(amps):.9g} angle={np.angle(amps, deg=True):.9g}"
                    )

    def loads(self) -> Iterator[str]:
        draws, case = self._reader.draws, self._case
        ports, numbers = Counter(draw.element for draw in draws), Counter[Element]()
        kinds = tuple(
            kind for kind in CONTROLS if kind in ("invcontrol", "expcontrol", "storagecontroller")
        )
        yield from (f"Disable {quoted(name)}" for name in self._circuit.enabled(kinds))
        for draw, load, power in zip(draws, case.grid.loads, case.power, strict=True):
            element = draw.element
            if element.kind == "load" and ports[element] == 1:
                yield f"Edit {self._name(element)} {_CONSTANT_POWER} {_power(power)}"
                continue
            if not numbers[element]:
                yield f"Disable {self._name(element)}"
            numbers[element] += 1
            name = f"{element.label}_{element.kind}{numbers[element]}"
            yield self._new(name, load.port, draw.rated_kv, power, fed=load.sign < 0)
        for k, (port, power) in enumerate(case.extra, start=1):
            yield self._new(
                f"what_if_{k}", port, case.grid.nodes[port[0]].base_kv, power, fed=False
            )

    def _new(self, name: str, port: Port, kv: float, power: complex, *, fed: bool) -> str:
        element, power = (f"Generator.{name}", -power) if fed else (f"Load.{name}", power)
        place = f"phases=1 bus1={self._terminal(port)} kv={kv:.6g}"
        return f"New {quoted(element)} {place} {_CONSTANT_POWER} {_power(power)}"


def _power(mva: complex) -> str:
    return f"kw={1e3 * mva.real:.9g} kvar={1e3 * mva.imag:.9g}"
