"""A suburb's network as plain data: read from an OpenDSS model or generated, and written back."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element, open_circuit
from gridinv.adapters.opendss.writer import lower_triangle
from gridinv.benchmark.suburb.loads import HALF_HOURS, generated_days
from gridinv.errors import GridError
from gridinv.physics.arrays import Phasors, Reals

_KM = {"mi": 1.609344, "kft": 0.3048, "km": 1.0, "m": 1e-3, "ft": 3.048e-4, "none": 1.0}
_DEFAULT_AMPS = 400  # OpenDSS's rating where a model gives none
# Four-core aluminium cables: Z1 and Z0 in Ω/km, and the rating in A.
_CABLES = {
    "al240": (0.127 + 0.072j, 0.42 + 0.09j, 390.0),
    "al150": (0.208 + 0.073j, 0.69 + 0.09j, 300.0),
    "al95": (0.322 + 0.074j, 1.05 + 0.09j, 235.0),
    "al25": (1.20 + 0.085j, 3.4 + 0.1j, 100.0),
}
_TRANSFORMERS_KVA = (100, 160, 200, 315, 400, 500, 630, 800, 1000, 1600, 2500)
_KVA_A_HOME = 4.0


@dataclass(frozen=True)
class Terminal:
    """A bus, and OpenDSS's numbers of the nodes there: 1 to 3 are phases, and 0 is earth."""

    bus: str
    nodes: tuple[int, ...]

    def __str__(self) -> str:
        return ".".join([self.bus, *map(str, self.nodes)])

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(node for node in self.nodes if 1 <= node <= 3)


@dataclass(frozen=True, eq=False)
class Cable:
    """A type of line: its impedance matrix in Ω/km, and its rating in A, or 0 for none."""

    ohm_km: Phasors
    amps: float


@dataclass(frozen=True)
class Line:
    name: str
    ends: tuple[Terminal, Terminal]
    cable: str
    km: float


@dataclass(frozen=True, eq=False)
class Street:
    """A low-voltage network of single-phase homes, behind one transformer.

    Attributes:
        supply: OpenDSS's commands for the source, the transformer and the earthing.
        busbar: The transformer's low-voltage bus.
        bases_kv: Of the primary and the secondary, line to line.
        days: Days of household demand to draw from, in kW, (days, 48).
    """

    name: str
    supply: tuple[str, ...]
    busbar: str
    bases_kv: tuple[float, float]
    cables: Mapping[str, Cable]
    lines: tuple[Line, ...]
    homes: Mapping[str, Terminal]
    days: Reals

    @property
    def base_v(self) -> float:
        """The homes' voltage at 1 pu, from phase to neutral."""
        return 1e3 * self.bases_kv[1] / sqrt(3)

    def script(self) -> str:
        """The model as one OpenDSS script. Every home is filed with 1 kW and no solar."""
        cables = (
            f"New Linecode.{name} nphases={len(cable.ohm_km)} units=km "
            f"rmatrix={lower_triangle(cable.ohm_km.real)} "
            f"xmatrix={lower_triangle(cable.ohm_km.imag)} "
            f"cmatrix={lower_triangle(0 * cable.ohm_km.real)}"
            + (f" normamps={cable.amps:g}" if cable.amps else "")
            for name, cable in self.cables.items()
        )
        lines = (
            f"New Line.{line.name} phases={len(line.ends[0].nodes)} bus1={line.ends[0]} "
            f"bus2={line.ends[1]} linecode={line.cable} length={line.km:.6g} units=km"
            for line in self.lines
        )
        homes = (
            f"New Load.{name} phases=1 bus1={terminal} kv={self.base_v / 1e3:.4f} kw=1 pf=0.95 "
            "vminpu=0.5 vmaxpu=1.5"
            for name, terminal in self.homes.items()
        )
        start = "Clear", "Set DefaultBaseFrequency=50"
        end = "Set VoltageBases=[{:g} {:g}]".format(*self.bases_kv), "CalcVoltageBases", ""
        return "\n".join([*start, *self.supply, *cables, *lines, *homes, *end])


def street(homes: int = 60, seed: int = 0, *, single_phase_services: bool = False) -> Street:
    """A generated network: mains with side streets, and a service cable from a joint to each home.

    Args:
        single_phase_services: A service has only its home's phase. Otherwise it has all three.
    """
    rng = np.random.default_rng([seed, homes])
    kva = next((k for k in _TRANSFORMERS_KVA if k >= _KVA_A_HOME * homes), _KVA_A_HOME * homes)
    supply = (
        "New Circuit.street basekv=11 bus1=primary mvasc3=100 mvasc1=100",
        "New Transformer.t1 buses=[primary n0] conns=[delta wye] kvs=[11 0.415] "
        f"kvas=[{kva:g} {kva:g}] xhl=4 %loadloss=1.1",
    )
    cables = {
        name: Cable(z1 * np.eye(3) + (z0 - z1) / 3, amps)
        for name, (z1, z0, amps) in _CABLES.items()
    }
    cables["service"] = Cable(cables["al25"].ohm_km[:1, :1], cables["al25"].amps)
    lines: list[Line] = []
    placed: dict[str, Terminal] = {}

    def lay(name: str, start: str, end: str, cable: str, km: float, *nodes: int) -> None:
        ends = Terminal(start, nodes or (1, 2, 3)), Terminal(end, nodes or (1, 2, 3))
        lines.append(Line(name, ends, cable, km))

    phases = rng.permutation(np.arange(homes) % 3 + 1)
    joints = 0
    for members in np.array_split(np.arange(homes), -(-homes // 40)):
        main = side = "n0"
        left_on_side = 0
        while len(members):
            joints += 1
            joint, km = f"n{joints}", rng.uniform(0.015, 0.04)
            if left_on_side:
                lay(f"l{joints}", side, joint, "al95", km)
                side, left_on_side = joint, left_on_side - 1
            else:
                lay(f"l{joints}", main, joint, "al240" if len(members) > 12 else "al150", km)
                main = side = joint
                left_on_side = int(rng.integers(2, 5)) if rng.random() < 0.3 else 0
            here, members = np.split(members, [rng.integers(1, 4)])
            for k in here:
                phase, bus = int(phases[k]), f"b{k + 1}"
                cable, nodes = ("service", [phase]) if single_phase_services else ("al25", [])
                lay(f"s{k + 1}", joint, bus, cable, rng.uniform(0.008, 0.03), *nodes)
                placed[f"h{k + 1}"] = Terminal(bus, (phase,))
    used = {line.cable: cables[line.cable] for line in lines}
    days = generated_days(max(400, 4 * homes), rng)
    return Street(f"street of {homes}", supply, "n0", (11, 0.415), used, tuple(lines), placed, days)


def read_street(path: str | Path) -> Street:
    """The network of an OpenDSS model, with its load shapes as the days of demand.

    The source is put at 1 pu, and the lines' capacitance is left out.
    """
    with open_circuit(path) as circuit:
        kinds = ("vsource", "transformer", "reactor", "line", "load")
        of = {kind: [e for e in circuit.elements if e.kind == kind] for kind in kinds}
        if (
            sum(map(len, of.values())) < len(circuit.elements)
            or [len(transformer.terminals) for transformer in of["transformer"]] != [2]
            or any(home.phases != 1 for home in of["load"])
        ):
            raise GridError(f"{path} is no suburb: one transformer, lines and single-phase homes.")
        cables: dict[str, Cable] = {}
        lines = tuple(_line(circuit, line, cables) for line in of["line"])
        (source,), (transformer,) = of["vsource"], of["transformer"]
        windings = ("conns", "kvs", "kvas", "%rs", "xhl")
        supply = [
            f"New Circuit.street bus1={source.buses[0]} "
            + _copied(circuit, source, "basekv", "r1", "x1", "r0", "x0"),
            f"New Transformer.{transformer.label} "
            f"buses=[{' '.join(map(str, _terminals(transformer)))}] "
            + _copied(circuit, transformer, *windings),
        ]
        for earthing in of["reactor"]:
            start, end = _terminals(earthing)
            supply.append(
                f"New Reactor.{earthing.label} bus1={start} bus2={end} "
                + _copied(circuit, earthing, "phases", "r", "x")
            )
        high, low = map(float, circuit.array(transformer, "kvs"))
        homes = {home.label: _terminals(home)[0] for home in of["load"]}
        days = _recorded_days(circuit)
    name = Path(path).resolve().parent.name
    return Street(
        name, tuple(supply), transformer.buses[1], (high, low), cables, lines, homes, days
    )


def _copied(circuit: Circuit, element: Element, *names: str) -> str:
    return " ".join(f"{name}={circuit.text(element, name)}" for name in names)


def _terminals(element: Element) -> list[Terminal]:
    return [
        Terminal(bus, tuple(element.points[k][1] for k in conductors))
        for bus, conductors in zip(element.buses, element.terminals, strict=True)
    ]


def _line(circuit: Circuit, line: Element, cables: dict[str, Cable]) -> Line:
    """A line, whose type is added to `cables`."""
    code, geometry, units = circuit.texts(line, "linecode", "geometry", "units")
    km, amps = circuit.number(line, "length") * _KM[units], circuit.number(line, "normamps")
    ohms = np.linalg.inv(-line.siemens[: line.width, line.width :])
    name = (code or geometry or line.name).replace(".", "p")
    cables.setdefault(name, Cable(ohms / km, 0 if amps == _DEFAULT_AMPS else amps))
    start, end = _terminals(line)
    return Line(line.label, (start, end), name, km)


def _recorded_days(circuit: Circuit) -> Reals:
    """The half-hourly means of each whole day of each load shape, taken as kW."""
    shapes, days = circuit.dss.LoadShape, []
    for name in shapes.AllNames():
        shapes.Name(name)
        steps, values = round(1800 / shapes.SInterval()), np.array(shapes.PMult())
        if steps and (whole := len(values) // (steps * HALF_HOURS)):
            values = values[: whole * steps * HALF_HOURS]
            days += list(values.reshape(whole, HALF_HOURS, steps).mean(axis=2))
    if not days:
        raise GridError(f"{circuit.path} has no load shape with a day of half-hours or finer.")
    return np.array(days)
