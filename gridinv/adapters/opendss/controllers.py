"""The settings of each RegControl and CapControl, in the grid's own units."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Literal

from gridinv.adapters.opendss.circuit import Element, Point
from gridinv.errors import listing
from gridinv.physics.grid import Controller, Grid, Port

if TYPE_CHECKING:
    from gridinv.adapters.opendss.reader import Reader

_PHASE: dict[str, Literal["mean", "highest", "lowest"]] = {"max": "highest", "min": "lowest"}


def with_controllers(reader: "Reader", grid: Grid) -> Grid:
    """Add those that are enabled, whatever the script's `ControlMode`."""
    settings, circuit = _Settings(reader, grid), reader.circuit
    found, unread = [], []
    for name in circuit.enabled(("regcontrol", "capcontrol")):
        read = settings.regulator if name.lower().startswith("reg") else settings.capacitor
        own = list(read(name))
        found += own
        unread += [] if own else [circuit.label(name)]
    note = (
        "These controls act only on the normal state, as they cannot move, follow a signal, or "
        f"watch what is no branch: {listing(unread)}."
    )
    return replace(grid, controllers=tuple(found), notes=grid.notes + ((note,) if unread else ()))


class _Settings:
    def __init__(self, reader: "Reader", grid: Grid) -> None:
        self._reader, self._circuit, self._grid = reader, reader.circuit, grid
        self._elements = {element.key: element for element in reader.circuit.elements}
        self._branches = {element: k for k, element in reader.series.items()}
        self._taps = {
            (winding.transformer.name, winding.number): (k, winding)
            for k, (winding, *_) in enumerate(reader.windings)
        }

    def regulator(self, name: str) -> Iterator[Controller]:
        """Its controller, then one for its limit on the voltage at its own terminals."""
        circuit = self._circuit
        unit, phase, remote = circuit.texts(name, "transformer", "ptphase", "bus")
        watched, tapped, most = map(
            int, circuit.numbers(name, "winding", "tapwinding", "maxtapchange")
        )
        if (unit, tapped) not in self._taps or not most:
            return
        k, winding = self._taps[unit, tapped]
        element = winding.transformer
        delta = circuit.array(element, "conns")[watched - 1] == "delta"
        points = [element.points[conductor] for conductor in element.terminals[watched - 1]]
        local = self._ports(self._across(element, points, delta=delta), phase)
        volts, band, limit, delay = circuit.numbers(name, "vreg", "band", "vlimit", "delay")
        ratio, far_ratio, amperes = circuit.numbers(name, "ptratio", "remoteptratio", "ctprim")
        r, x, z = circuit.numbers(name, "r", "x", "ldc_z")
        ports, scale = local, self._per_volt(local, ratio)
        ohms = scale * 1e3 * self._grid.nodes[local[0][0]].base_ka / (amperes or inf)
        if remote:
            far = [*self._points(remote, element.phases), (points[0][0], 0)]
            if not set(far) <= set(self._reader.at):
                return
            ports = self._ports(self._across(element, far, delta=delta), phase)
            scale, ohms = self._per_volt(ports, far_ratio), 0
        sense = self._grid.taps[k].step.real * (1 if watched == tapped else -1)
        own = Controller(
            circuit.script.element(name),
            (k,),
            "voltage",
            scale * (volts - band / 2),
            scale * (volts + band / 2),
            ports,
            _PHASE.get(phase, "mean"),
            self._branches[element],
            self._reader.sides[element][1][element.terminals[watched - 1][0]],
            drop=0j if z else complex(r, x) * ohms,
            scalar_drop=z * ohms,
            per_step=sense * scale * volts,
            reversible=not remote and "yes" in circuit.texts(name, "reversible", "cogen"),
            delay_s=delay,
        )
        yield own
        if limit:
            high = self._per_volt(local, ratio) * limit
            own = replace(own, drop=0j, scalar_drop=0.0, per_step=sense * high)
            yield replace(own, low=0.0, high=high, ports=local)

    def capacitor(self, name: str) -> Iterator[Controller]:
        """Its controller, then one for its voltage override."""
        circuit, reader = self._circuit, self._reader
        bank, watched, kind = circuit.texts(name, "capacitor", "element", "type")
        pt_phase, ct_phase = circuit.texts(name, "ptphase", "ctphase")
        override, remote = circuit.texts(name, "voltoverride", "vbus")
        terminal, on, off = circuit.numbers(name, "terminal", "onsetting", "offsetting")
        pt_ratio, ct_ratio = circuit.numbers(name, "ptratio", "ctratio")
        lowest, highest, delay = circuit.numbers(name, "vmin", "vmax", "delay")
        banks = enumerate(reader.banks, start=len(self._grid.taps))
        controls = tuple(k for k, (own, _) in banks if own.name == bank)
        element = self._elements.get(watched or f"capacitor.{bank}")
        if not controls or element is None or kind == "follow":
            return
        conductors = element.terminals[int(terminal) - 1][: element.phases]
        points = [element.points[k] for k in conductors]
        # Only a single phase of a bank in delta is watched between lines.
        delta = len(self._elements[f"capacitor.{bank}"].terminals) == 1 and pt_phase.isdecimal()

        def by_voltage(points: list[Point], low: float, high: float) -> Controller:
            ends = [*points[1:], points[0]] if delta and points[1:] else _grounds(points)
            ports = self._ports(list(zip(points, ends, strict=True)), pt_phase)
            low, high = (self._per_volt(ports, pt_ratio) * volts for volts in (low, high))
            label, phase = circuit.script.element(name), _PHASE.get(pt_phase, "mean")
            return Controller(label, controls, "voltage", low, high, ports, phase, delay_s=delay)

        own = by_voltage(points, on, off)
        if kind == "time":
            own = replace(own, watches="hour", low=on, high=off)
        elif kind != "voltage":
            if element not in self._branches:
                return
            side = reader.sides[element][1][conductors[0]]
            own = replace(own, branch=self._branches[element], side=side)
            if kind == "current":
                ports = self._ports(list(zip(points, _grounds(points), strict=True)), ct_phase)
                own = replace(own, watches="current", ports=ports)
                own = replace(own, phase=_PHASE.get(ct_phase, "mean"))
                low, high = off * ct_ratio / 1e3, on * ct_ratio / 1e3
            elif kind == "kvar":
                own = replace(own, watches="reactive_power")
                low, high = (
                    kvar / (3e3 if circuit.positive_sequence else 1e3) for kvar in (off, on)
                )
            else:
                least = circuit.number(name, "pctminkvar") / 100
                own = replace(own, watches="power_factor", least_reactive=least)
                low, high = (factor + 2 * (factor < 0) for factor in (on, off))
            own = replace(own, low=low, high=high)
        yield own
        if override == "yes" and kind != "voltage":
            far = [point for point in self._points(remote, len(points)) if point in reader.at]
            yield by_voltage(far or points, lowest, highest)

    @staticmethod
    def _points(bus: str, count: int) -> list[Point]:
        """The first points of a bus that is written as `name` or `name.2.3`."""
        name, *numbers = bus.split(".")
        return [(name, int(number)) for number in [*numbers, *"123"][:count]]

    def _across(
        self, transformer: Element, points: list[Point], *, delta: bool
    ) -> list[tuple[Point, Point]]:
        """The two ends of each phase of a winding. The last point is its neutral."""
        count = transformer.phases
        if not delta or count == 1:
            return [(point, points[-1]) for point in points[:count]]
        turn = _delta_turn(self._reader, transformer)
        return [(points[k], points[(k + turn) % count]) for k in range(count)]

    def _ports(self, ends: list[tuple[Point, Point]], phase: str) -> tuple[Port, ...]:
        """That of a phase with a number, or else all."""
        if phase.isdecimal():
            ends = ends[int(phase) - 1 : int(phase)] or ends[:1]
        ordered = (pair if pair[0][1] else pair[::-1] for pair in ends)
        return tuple((self._reader.at[a], self._reader.at[b]) for a, b in ordered)

    def _per_volt(self, ports: tuple[Port, ...], ratio: float) -> float:
        """One volt on the secondary of a voltage transformer, in pu."""
        return ratio / (1e3 * self._grid.nodes[ports[0][0]].base_kv)


def _grounds(points: list[Point]) -> list[Point]:
    return [(bus, 0) for bus, _ in points]


def _delta_turn(reader: "Reader", transformer: Element) -> int:
    """1 if a delta's first phase lies from conductor 1 to 2, and −1 if from 1 to 3."""
    circuit = reader.circuit
    connections, kv = circuit.array(transformer, "conns"), circuit.array(transformer, "kvs")
    if connections[0] == connections[1]:
        return 1
    high_is_delta = connections[float(kv[0]) < float(kv[1])] == "delta"
    leads = circuit.text(transformer, "leadlag") in ("lead", "euro")
    return -1 if high_is_delta != leads else 1
