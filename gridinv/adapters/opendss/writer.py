"""A recovered grid as a whole OpenDSS model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import sqrt

from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Branch, Grid, Load, Source
from gridinv.physics.parameters import impedance

HEADER = "! A network that gridinv recovered from smart meters."
_ABOUT = """\
! Everything is referred to the customers' voltage, so each transformer has the ratio 1.
! Lines are equivalents: each has its whole impedance in ohms, with the neutral folded in.
! Loads named unmetered_* stand for homes that have no meter."""
# OpenDSS needs a rating for a transformer's impedance. One that is not known must never bind.
_UNRATED_KVA = 100_000.0
_IDEAL = "r1=1e-7 x1=1e-7 r0=1e-7 x0=1e-7"


def model_script(grid: Grid, remark: str = "") -> str:
    """The grid may hold only sources, lines, transformers of ratio 1 and loads to earth."""
    writer, customers = _Writer(grid), defaultdict(list)
    for load in grid.loads:
        customers[load.name].append(load)
    commands = [HEADER, _ABOUT, f"! {remark}", *writer.renamed(), "Clear"]
    commands += [writer.source(source, k == 0) for k, source in enumerate(grid.sources)]
    commands += map(writer.branch, grid.branches)
    commands += map(writer.load, customers.values())
    commands += [f"Set VoltageBases=[{writer.kv(3)}]", "CalcVoltageBases", "Solve", ""]
    return "\n".join(commands)


class _Writer:
    def __init__(self, grid: Grid) -> None:
        self._grid, self._kv = grid, grid.nodes[0].base_kv
        elements: Iterable[Branch | Load | Source] = (*grid.loads, *grid.branches, *grid.sources)
        names = dict.fromkeys([*(e.name for e in elements), *(str(n.bus) for n in grid.nodes)])
        self._names, taken = dict[str, str](), set[str]()
        for name in sorted(names, key=lambda name: _plain(name) != name):
            plain = _plain(name)
            while plain.lower() in taken:
                plain += "_"
            self._names[name] = plain
            taken.add(plain.lower())

    def renamed(self) -> Iterator[str]:
        for name in dict.fromkeys(load.name for load in self._grid.loads):
            if self._names[name] != name:
                yield f"! {self._names[name]} is the meter {name!a}."

    def kv(self, phases: int) -> str:
        return f"{self._kv * (1 if phases == 1 else sqrt(3)):.9g}"

    def _bus(self, nodes: Sequence[int]) -> str:
        own = [self._grid.nodes[node] for node in nodes]
        return ".".join(
            [self._names[str(own[0].bus)], *(str("abc".index(n.phase) + 1) for n in own)]
        )

    def source(self, source: Source, first: bool) -> str:
        phases = len(source.nodes)
        reverse = phases == 3 and source.va_degree[1] % 360 == 120
        return (
            f"New {'Circuit.recovered' if first else 'Vsource.' + self._names[source.name]} "
            f"phases={phases} bus1={self._bus(source.nodes)} basekv={self.kv(phases)} "
            f"pu={source.vm_pu:.7f} angle={source.va_degree[0]:z.6g} "
            f"{_IDEAL}{' sequence=neg' * reverse}"
        )

    def branch(self, branch: Branch) -> str:
        name, phases = self._names[branch.name], len(branch.nodes) // 2
        start, end = self._bus(branch.nodes[:phases]), self._bus(branch.nodes[phases:])
        pu = impedance(branch)
        if branch.kind == "line":
            ohms = pu * self._kv**2
            return (
                f"New Line.{name} phases={phases} bus1={start} bus2={end} length=1 units=none "
                f"rmatrix={lower_triangle(ohms.real)} xmatrix={lower_triangle(ohms.imag)} "
                f"cmatrix={lower_triangle(0 * ohms.real)}"
            )
        kva = 1e3 * phases * self._kv * branch.rated_ka[0] if branch.rated_ka else _UNRATED_KVA
        percent, kv = 100 * complex(pu[0, 0]) * kva / 1e3 / phases, self.kv(phases)
        return (
            f"New Transformer.{name} phases={phases} buses=[{start} {end}] conns=[wye wye] "
            f"kvs=[{kv} {kv}] kvas=[{kva:.7g} {kva:.7g}] %loadloss={percent.real:.7g} "
            f"xhl={percent.imag:.7g} ppm_antifloat=0"
            + ("  ! Its rated current, at this voltage." if branch.rated_ka else "  ! Not rated.")
        )

    def load(self, phases: Sequence[Load]) -> str:
        power = 1e3 * sum(load.power for load in phases)
        return (
            f"New Load.{self._names[phases[0].name]} phases={len(phases)} "
            f"bus1={self._bus([load.port[0] for load in phases])} kv={self.kv(len(phases))} "
            f"kw={power.real:.5g} kvar={power.imag:.5g} vminpu=0.5 vmaxpu=1.5"
        )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def lower_triangle(matrix: Reals) -> str:
    """A symmetric matrix, as OpenDSS takes it."""
    rows = (" ".join(f"{value:.7g}" for value in row[: k + 1]) for k, row in enumerate(matrix))
    return f"[{' | '.join(rows)}]"
