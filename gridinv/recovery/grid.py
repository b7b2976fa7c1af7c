"""A recovered tree as an ordinary `Grid`, and names for its buses and elements."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import GROUND, Phasors
from gridinv.physics.grid import UNMETERED, Branch, Grid, Load, Node, Source
from gridinv.recovery.heads import measured_by
from gridinv.recovery.hidden import Hidden
from gridinv.recovery.meters import BASE_OHMS, BASE_V, Meter
from gridinv.recovery.records import Records
from gridinv.recovery.series import KVAR_A_KW
from gridinv.recovery.tree import SOURCE, TRANSFORMER, Tree

NAME = "recovered network"
LETTERS = "abc"
_SERIES = np.array([[1, -1], [-1, 1]])
# A transformer has this share of the lesser of its line's Z1 and Z0, at least and at most.
_OF_THE_FIRST_LINE = 0.5, 0.98
_NO_OHMS = 1e-4 + 1e-4j


class Part(NamedTuple):
    """A branch, as a part of one of the tree's lines.

    Attributes:
        ohms: Its own impedance, of one phase.
        weights: What an ohm more of the line's z_p, and of its z_n, adds to that.
    """

    line: int
    ohms: complex
    weights: tuple[float, float]


class Builder:
    """Names the buses, and makes the elements.

    A transformer has the ratio 1, and all that is upstream is referred to its secondary. The tree's
    line for it includes the cable up to the first joint, so that becomes two branches.

    Attributes:
        transformers, lines: The name of each, by the tree's line.
        parts: For each branch, once `grid` has been called.
    """

    def __init__(
        self, tree: Tree, meters: Sequence[Meter], records: Records, nominal_v: float
    ) -> None:
        self._tree, self._meters, self._kv = tree, meters, nominal_v / 1e3
        self._letters = records.letters(tree)
        self._taken = {meter.customer.casefold() for meter in meters}
        self._channels = Counter(meter.customer for meter in meters)
        self._nodes: dict[tuple[str, str], int] = {}
        self._order = np.lexsort((tree.feeds.argmax(axis=0), tree.paths.sum(axis=1))).tolist()
        lines = [line for line in self._order if tree.kinds[line] == TRANSFORMER]
        named = records.names(tree)
        self._taken |= {name.casefold() for name in named.values()}
        self.transformers = {
            line: named.get(line) or self._free(f"t{k}") for k, line in enumerate(lines, start=1)
        }
        joints = [line for line in self._order if line >= tree.meters]
        self._buses = {line: self._free(f"j{k}") for k, line in enumerate(joints, start=1)}
        self._buses |= {k: meter.customer for k, meter in enumerate(meters)}
        roots = [line for line in self._order if tree.parent[line] == SOURCE]
        numbers = [""] if len(roots) == 1 else range(1, len(roots) + 1)
        self._sources = {
            line: self._free(f"source{k}") for k, line in zip(numbers, roots, strict=True)
        }
        self._branches: list[Branch] = []
        self.parts: list[Part] = []
        self.lines: dict[int, str] = {}

    def _free(self, name: str) -> str:
        while name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        return name

    def letter(self, line: int, phase: int) -> str:
        return LETTERS[self._letters[line, phase]]

    def _label(self, line: int, phase: int) -> str:
        """A customer with several phases keeps its meter's own letters."""
        if line < self._tree.meters and self._channels[self._meters[line].customer] > 1:
            return self._meters[line].phase
        return self.letter(line, phase)

    def _node(self, bus: str, letter: str) -> int:
        return self._nodes.setdefault((bus, letter), len(self._nodes))

    def _phases(self, line: int) -> list[int]:
        """In the order of their letters. A source or a transformer has one phase or three."""
        own, tree = self._tree.phases[line], self._tree
        above = tree.paths[:, line] & (tree.kinds == TRANSFORMER)
        whole = own.sum() > 1 and (above.any() or tree.parent[line] == SOURCE)
        return sorted(np.flatnonzero(own | whole).tolist(), key=lambda k: self._letters[line, k])

    def grid(self, hidden: Hidden, usual: Phasors, kva: Mapping[int, float]) -> Grid:
        """`usual` is each meter's nominal power, and `kva` has the ratings that are known.

        A head meter's is what it reads beyond the meters that it supplies. That is a load too.
        """
        tree, sources = self._tree, []
        for root, bus in self._sources.items():
            phases = self._phases(root)
            nodes = tuple(self._node(bus, self.letter(root, k)) for k in phases)
            angles = tuple(-120.0 * ((k - phases[0]) % 3) for k in phases)
            volts = hidden.sources[tree.feeds[:, root].argmax()]
            sources.append(Source("ext_grid", bus, bus, nodes, angles, float(volts / BASE_V)))
        for line in self._order:
            # A nameplate's current is for the no-load voltage, which is often above the nominal.
            no_load = max(hidden.sources[tree.feeds[:, line].argmax()] / BASE_V, 1)
            self._add(line, kva.get(line, 0) / no_load)
        high = (hidden.amps.clip(min=0) + hidden.spread) * (1 + 1j * KVAR_A_KW) * BASE_V / 1e6
        usual, unmetered = usual.copy(), dict[tuple[int, int], complex]()
        for k, meter in enumerate(self._meters):
            if meter.is_head and meter.active:
                line, phases = measured_by(tree, self._meters, k)
                unmetered |= {(line, phase): usual[k] / len(phases) for phase in phases}
        for node, phase, power in zip(hidden.node, hidden.phase, high, strict=True):
            if node < tree.meters:
                usual[node] = power
            else:
                unmetered[node, phase] = power
        loads = []
        for (joint, phase), power in unmetered.items():
            bus, letter = self._buses[joint], self.letter(joint, phase)
            label, port = self._free(f"unmetered_{bus}{letter}"), (self._node(bus, letter), GROUND)
            loads.append(Load(UNMETERED, label, label, port, complex(power)))
        homes = [
            Load("load", m.customer, m.customer, (self._end(k), GROUND), complex(usual[k]))
            for k, m in enumerate(self._meters)
            if not m.is_head
        ]
        places = (Node(bus, self._kv, letter) for bus, letter in self._nodes)
        return Grid(NAME, tuple(places), tuple(self._branches), tuple(sources), (*homes, *loads))

    def _end(self, meter: int) -> int:
        return self._node(self._buses[meter], self._label(meter, self._tree.phase[meter]))

    def _add(self, line: int, kva: float) -> None:
        tree, phases = self._tree, self._phases(line)
        above = self._sources.get(line) or self._buses[tree.parent[line]]
        start = [self._node(above, self.letter(line, k)) for k in phases]
        (z_p, z_n), bus = tree.ohms[line], self._buses[line]
        fitted = 1.0
        if line < tree.meters and self._meters[line].is_head:  # it draws no current of its own
            z_p, z_n, fitted = _NO_OHMS, 0j, 0.0
        if len(phases) == 1:
            z_p, z_n = z_p + z_n, 0j
        if line in self.transformers:
            name = self.transformers[line]
            busbar = self._free(f"{name}_lv")
            inner = [self._node(busbar, self.letter(line, k)) for k in phases]
            own = complex(*map(_transformers_part, (z_p.real, z_p.imag), (z_n.real, z_n.imag)))
            rated = (kva / 1e3 / len(phases) / self._kv,) * 2 * len(phases) if kva else ()
            self._branch("trafo", name, start, inner, own * np.eye(len(phases)), rated)
            self.parts.append(Part(line, own, (fitted, fitted * (len(phases) == 1))))
            start, z_p, fitted = inner, z_p - own, 0.0
        end = [self._node(bus, self._label(line, k)) for k in phases]
        several = line < tree.meters and self._channels[bus] > 1
        name = self._free(f"to_{bus}" + (f"_{self._meters[line].phase}" if several else ""))
        self._branch("line", name, start, end, z_p * np.eye(len(phases)) + z_n)
        self.parts.append(Part(line, z_p + z_n, (fitted, fitted)))
        self.lines[line] = name

    def _branch(
        self,
        kind: str,
        name: str,
        start: list[int],
        end: list[int],
        ohms: Phasors,
        rated: tuple[float, ...] = (),
    ) -> None:
        first, second = ("from", "to") if kind == "line" else ("hv", "lv")
        sides = (first,) * len(start) + (second,) * len(end)
        admittance = np.kron(_SERIES, linalg.inv(ohms / BASE_OHMS))
        self._branches.append(
            Branch(kind, name, name, (*start, *end), sides, admittance, rated, kind == "line")
        )


def _transformers_part(phase: float, neutral: float) -> float:
    """Of a resistance or a reactance. The cable is taken to have as much in a phase as in z_n."""
    least, most = (share * min(phase, phase + 3 * neutral) for share in _OF_THE_FIRST_LINE)
    return float(np.clip(phase - neutral, least, most))
