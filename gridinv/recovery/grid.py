"""A recovered tree as an ordinary `Grid`, with its sensors and its uncertainty."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from gridinv.physics.arrays import GROUND, Phasors
from gridinv.physics.grid import UNMETERED, Branch, Grid, Load, Node, Source
from gridinv.physics.parameters import Places
from gridinv.physics.sensors import Sensor
from gridinv.priors.tolerances import Uncertainty
from gridinv.recovery.impedances import Fit
from gridinv.recovery.likelihood import KVAR_A_KW
from gridinv.recovery.meters import BASE_OHMS, BASE_V, Meter
from gridinv.recovery.records import Records
from gridinv.recovery.tree import SOURCE, TRANSFORMER
from gridinv.recovery.unmetered import Unmetered

LETTERS = "abc"
_SERIES = np.array([[1, -1], [-1, 1]])
# A transformer has this share of the lesser of its line's Z1 and Z0, at least and at most.
_OF_THE_FIRST_LINE = 0.5, 0.98
# What the fit cannot show, as shares of R and X. A real line's phases differ from one another,
_OWN_ERRORS = 0.06, 0.12
# a conductor's resistance moves by 4% with 10 °C,
_WARMING = 0.03
# and a meter with no kvar has this much doubt in its kvar a kW.
_POWER_FACTOR = 0.15
# A wider error of a logarithm would draw impedances that no line has.
_WIDEST = 0.7
_FAINT = 1e-4


class Builder:
    """Names the buses, and makes the elements.

    A transformer has the ratio 1, and all that is upstream is referred to its secondary. The tree's
    line for it includes the cable up to the first joint, so that becomes two branches.

    Attributes:
        transformers: The name of each, by its line.
    """

    def __init__(
        self, fit: Fit, meters: Sequence[Meter], records: Records, nominal_v: float
    ) -> None:
        self._fit, self._tree, self._meters, self._kv = fit, fit.tree, meters, nominal_v / 1e3
        tree, self._letters = fit.tree, records.letters(fit.tree)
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
        self._rows: list[tuple[int, float]] = []  # each branch's line, and the weight of its z_n
        self._ohms: list[complex] = []
        self._line: dict[int, str] = {}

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

    def grid(
        self, unmetered: Unmetered, usual: Phasors, kva: Mapping[int, float], name: str
    ) -> Grid:
        """`usual` is each meter's nominal power, and `kva` has the ratings that are known."""
        tree, sources = self._tree, []
        for root, bus in self._sources.items():
            phases = self._phases(root)
            nodes = tuple(self._node(bus, self.letter(root, k)) for k in phases)
            angles = tuple(-120.0 * ((k - phases[0]) % 3) for k in phases)
            volts = unmetered.sources[tree.feeds[:, root].argmax()]
            sources.append(Source("ext_grid", bus, bus, nodes, angles, float(volts / BASE_V)))
        for line in self._order:
            self._add(line, kva.get(line, 0))
        hidden = (
            (unmetered.amps.clip(min=0) + unmetered.spread) * (1 + 1j * KVAR_A_KW) * BASE_V / 1e6
        )
        usual, loads = usual.copy(), []
        for node, phase, power in zip(unmetered.node, unmetered.phase, hidden, strict=True):
            if node < tree.meters:
                usual[node] = power
            else:
                bus, letter = self._buses[node], self.letter(node, phase)
                label = self._free(f"unmetered_{bus}{letter}")
                loads.append(
                    Load(UNMETERED, label, label, (self._node(bus, letter), GROUND), complex(power))
                )
        homes = [
            Load("load", m.customer, m.customer, (self._end(k), GROUND), complex(usual[k]))
            for k, m in enumerate(self._meters)
            if not m.is_head
        ]
        places = (Node(bus, self._kv, letter) for bus, letter in self._nodes)
        return Grid(name, tuple(places), tuple(self._branches), tuple(sources), (*homes, *loads))

    def _end(self, meter: int) -> int:
        return self._node(self._buses[meter], self._label(meter, self._tree.phase[meter]))

    def _add(self, line: int, kva: float) -> None:
        tree, phases = self._tree, self._phases(line)
        above = self._sources.get(line) or self._buses[tree.parent[line]]
        start = [self._node(above, self.letter(line, k)) for k in phases]
        (z_p, z_n), bus = tree.ohms[line], self._buses[line]
        if line < tree.meters and self._meters[line].is_head:
            z_p, z_n = 1e-5 + 1e-5j, 0j  # no current of its own flows there
        if len(phases) == 1:
            z_p, z_n = z_p + z_n, 0j
        if line in self.transformers:
            name = self.transformers[line]
            busbar = self._free(f"{name}_lv")
            inner = [self._node(busbar, self.letter(line, k)) for k in phases]
            own = complex(*map(_transformers_part, (z_p.real, z_p.imag), (z_n.real, z_n.imag)))
            rated = (kva / 1e3 / len(phases) / self._kv,) * 2 * len(phases) if kva else ()
            self._branch("trafo", name, start, inner, own * np.eye(len(phases)), rated)
            self._rows.append((line, float(len(phases) == 1)))
            start, z_p = inner, z_p - own
        end = [self._node(bus, self._label(line, k)) for k in phases]
        several = line < tree.meters and self._channels[bus] > 1
        self._line[line] = f"to_{bus}" + (f"_{self._meters[line].phase}" if several else "")
        self._branch("line", self._line[line], start, end, z_p * np.eye(len(phases)) + z_n)
        fitted = line not in self.transformers and not (
            line < tree.meters and self._meters[line].is_head
        )
        self._rows.append((line, 1.0 if fitted else np.nan))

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
        self._ohms.append(complex(ohms[0, 0]))

    def sensors(self, sensors: Sequence[Sensor]) -> tuple[Sensor, ...]:
        """The same sensors, where they sit in the grid."""
        placed, tree = list(sensors), self._tree
        for k, meter in enumerate(self._meters):
            several = self._channels[meter.customer] > 1
            own = [
                j
                for j, s in enumerate(sensors)
                if str(s.element) == meter.customer
                and (
                    s.phase == meter.phase
                    or not several
                    or j in meter.volts + meter.active + meter.reactive
                )
            ]
            for j in own:
                total = sensors[j].quantity.is_power and sensors[j].phase != meter.phase
                phase = meter.phase if several and not total else ""
                placed[j] = replace(sensors[j], element=meter.customer, phase=phase, side="")
                if meter.is_head and sensors[j].quantity.is_voltmeter:
                    placed[j] = replace(placed[j], element_type="bus")
                elif meter.is_head:
                    line = self._measured(meter, k)
                    phase = (
                        self.letter(line, tree.phase[k])
                        if phase or len(set(tree.phase[list(meter.supplies)])) == 1
                        else ""
                    )
                    side = "from" if meter.sign > 0 else "to"
                    placed[j] = replace(
                        placed[j],
                        element_type="line",
                        element=self._line[line],
                        side=side,
                        phase=phase,
                    )
        return tuple(placed)

    def _measured(self, meter: Meter, place: int) -> int:
        """The line that feeds the meters whose sum a head meter reads, and the fewest others."""
        tree = self._tree
        supplied = np.zeros(tree.meters)
        for own in self._meters:
            supplied[list(own.supplies)] += own.customer == meter.customer
        if not supplied.any():
            return int(tree.transformers[place])
        counted = np.isin(tree.phase, tree.phase[supplied > 0]) & [
            not m.is_head for m in self._meters
        ]
        fits = (counted * np.where(supplied > 0, 3, -1)) @ tree.feeds
        return max(self._order, key=lambda line: fits[line])

    def uncertainty(self, grid: Grid, lacks_kvar: float) -> Uncertainty:
        """Of the logarithms of each branch's R and X. `lacks_kvar` is that share of the meters."""
        line, neutral = map(np.array, zip(*self._rows, strict=True))
        ohms, count = np.array(self._ohms), len(line)
        fitted = np.flatnonzero(np.isfinite(neutral))
        slopes = np.zeros((2, count, len(self._tree.parent), 4))
        for part, size in enumerate((ohms.real, ohms.imag)):
            slopes[part, fitted, line[fitted], part] = 1 / size[fitted]
            slopes[part, fitted, line[fitted], part + 2] = neutral[fitted] / size[fitted]
        errors = self._fit.covariance_of(np.concatenate(slopes))
        errors += np.diag(np.repeat(_OWN_ERRORS, count) ** 2)
        for shared in (
            np.full(count, _WARMING),
            lacks_kvar * _POWER_FACTOR * ohms.imag / ohms.real,
        ):
            errors[:count, :count] += np.outer(shared, shared)
        narrowed = np.minimum(_WIDEST / np.sqrt(errors.diagonal()), 1)
        factor = linalg.cholesky(errors, lower=True) * narrowed[:, None]
        factor = sparse.csr_array(np.where(np.abs(factor) > _FAINT, factor, 0))
        factor.resize(Places.of(grid).size, 2 * count)
        return Uncertainty(factor, np.zeros((2 * count, 0)))


def _transformers_part(phase: float, neutral: float) -> float:
    """Of a resistance or a reactance. The cable is taken to have as much in a phase as in z_n."""
    least, most = (share * min(phase, phase + 3 * neutral) for share in _OF_THE_FIRST_LINE)
    return float(np.clip(phase - neutral, least, most))
