"""The numbers that a history is to settle, and what is believed of them before it.

A *part* is one thing that can be off: a section's resistance, a winding's ratio, a meter's gain.
An *unknown* is one reason for that, and adds to one part or to many: a conductor's type bears on
all its sections. Impedances, ratios and gains are logarithms of true over filed. An offset is in
standard deviations of its meter, and a control's position in steps.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.calibration.conductors import REACTANCE, RESISTANCE, Shape, unequal_parts
from gridinv.calibration.effects import Effect
from gridinv.calibration.segment import Segment
from gridinv.calibration.tree import Tree, sections
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.parameters import WINDINGS, Places, derivatives, impedance, is_line
from gridinv.physics.topology import element_name
from gridinv.priors import rates
from gridinv.priors.tolerances import ON_TAP, Tolerances, grid_errors
from gridinv.trained.parameters import ModelParameters

# The standard deviation of a fault's size: in a type's or a transformer's impedance, where
# geometry bounds the reactance, and in a stretch's,
_TYPE, _STRETCH = {"resistance": 0.5, "reactance": 0.25}, 0.7
# in a ratio that should be on its tap, a voltmeter's and another meter's gain, and an offset.
_RATIO, _VOLTMETER, _METER, _OFFSET = 0.02, 0.02, 0.5, 8.0
# One phase's resistance has this share of the tolerance of its type.
_ONE_PHASE = 0.15
_LONGEST_STRETCH = 40  # sections
# A part is fitted by itself if its usual error has this χ². Only so many are, the most telling.
_TELLING, _MOST_PARTS = 0.1, 2800


class Part(NamedTuple):
    """`place` is in the sections, the branches, the sensors or the moving controls."""

    of: str
    place: int
    shape: Shape


class Unknown(NamedTuple):
    """It is within its tolerance, or with some chance at fault besides.

    Attributes:
        of: `type`, `section`, `stretch`, `transformer`, `sensor`, `meter` or `control`.
        shape: That of its first part. A `length` bears on resistance and reactance alike.
        tolerance, fault: Standard deviations.
    """

    of: str
    shape: Shape
    element: str
    parts: tuple[int, ...]
    tolerance: float
    fault: float
    chance: float


LENGTH, GAIN, OFFSET, STEPS = (Shape(kind) for kind in ("length", "gain", "offset", "steps"))


class Basis(NamedTuple):
    """The parts that one round fits. Those that tell little alone are pooled by their type.

    Attributes:
        groups: The parts of each.
        incidence: (groups, unknowns).
        sizes: The usual size of each one's error.
    """

    groups: list[list[int]]
    incidence: sparse.csc_array
    sizes: Reals


class Unknowns:
    """All of them.

    Attributes:
        parts: A section's are together: its R, its X, and then its `unequal` ones.
        incidence: (parts, unknowns).
        values: As they are now believed to be.
        tolerance, fault, chance: Of each.
        ohms: Each section's filed impedance, in pu.
    """

    def __init__(self, filed: ModelParameters, tolerances: Tolerances, tree: Tree) -> None:
        self._filed, self._tolerances = filed, tolerances
        self.parts: list[Part] = []
        self._numbers: dict[Part, int] = {}
        self._type_of: dict[int, int] = {}
        self.all = [*self._of_lines(tree), *self._of_transformers(), *self._of_meters()]
        rows = [part for own in self.all for part in own.parts]
        columns = [k for k, own in enumerate(self.all) for _ in own.parts]
        shape = len(self.parts), len(self.all)
        self.incidence = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
        self.tolerance, self.fault, self.chance = np.array([own[-3:] for own in self.all]).T
        self.values = np.zeros(len(self.all))
        self.gains, self.offsets, self.steps = (
            np.flatnonzero([own.shape == shape and own.of != "meter" for own in self.all])
            for shape in (GAIN, OFFSET, STEPS)
        )
        self.logarithms = np.setdiff1d(np.arange(len(self.all)), [*self.offsets, *self.steps])

    def _part(self, of: str, place: int, shape: Shape) -> int:
        part = Part(of, place, shape)
        if part not in self._numbers:
            self._numbers[part] = len(self.parts)
            self.parts.append(part)
        return self._numbers[part]

    def _of_lines(self, tree: Tree) -> list[Unknown]:
        grid, sizes = self._filed.grid, self._tolerances
        groups = (own for own in grid_errors(grid, Tolerances(), True) if own.kind == "resistance")
        types = {
            k: own.element for own in groups for k in own.branches if is_line(grid.branches[k])
        }
        lines_too = sizes.resistance or sizes.reactance or sizes.length
        self.sections = sections(grid, tree, self._filed.views, types) if lines_too else []
        self._impedances = {
            k: impedance(grid.branches[k]) for own in self.sections for k in own.lines
        }
        self.ohms: list[Phasors] = [
            np.sum([self._impedances[k] for k in own.lines], axis=0) for own in self.sections
        ]
        self.unequal = [
            unequal_parts(z, self._phases(own.lines[0]))
            for own, z in zip(self.sections, self.ohms, strict=True)
        ]
        self._shapes: dict[int, Phasors] = {}  # each line's share of those, as matrices
        for own, z, unequal in zip(self.sections, self.ohms, self.unequal, strict=True):
            shapes = np.reshape(
                [size * np.outer(v, v) for size, v in unequal.values()], (-1, *z.shape)
            )
            for k in own.lines:
                self._shapes[k] = shapes * abs(self._impedances[k].trace() / (z.trace() or 1))
        by_type, found = defaultdict(list), list[Unknown]()
        for k, section in enumerate(self.sections):
            for shape in (RESISTANCE, REACTANCE, *self.unequal[k]):
                by_type[types[section.lines[0]], shape].append(self._part("section", k, shape))
        for (name, shape), parts in by_type.items():
            size = getattr(sizes, shape.kind)
            size *= _ONE_PHASE if shape.kind == "resistance" and len(shape.conductors) == 1 else 1
            self._type_of |= dict.fromkeys(parts, len(found))
            chance = (rates.WRONG_CONDUCTOR if shape.conductors else rates.WRONG_TYPE).chance
            found.append(
                Unknown(
                    "type", shape, name, tuple(parts), size, _TYPE[shape.kind] * (size > 0), chance
                )
            )
        for k, section in enumerate(self.sections):
            each = np.abs([self._impedances[line].trace() for line in section.lines]) + 1e-300
            length = sizes.length * float(np.linalg.norm(each / each.sum()))
            found += self._of_stretches(k, length)
            for shape in self.unequal[k] if sizes.resistance else ():
                if shape.kind == "resistance":
                    part = self._part("section", k, shape)
                    found.append(
                        Unknown(
                            "section",
                            shape,
                            "",
                            (part,),
                            0,
                            _TYPE[shape.kind],
                            rates.BAD_JOINT.chance,
                        )
                    )
        return found

    def _of_stretches(self, last: int, length: float) -> Iterator[Unknown]:
        """Those that end with a section. Of all wrong stretches, 1 / n(n + 1) have n sections."""
        run, sizes = [last], self._tolerances
        while run[-1] >= 0 and len(run) <= _LONGEST_STRETCH:
            of, chance = (
                "stretch" if run[1:] else "section",
                rates.WRONG_STRETCH.chance / len(run) / (len(run) + 1),
            )
            for shape in (LENGTH, RESISTANCE, REACTANCE):
                shapes = (RESISTANCE, REACTANCE) if shape == LENGTH else (shape,)
                parts = tuple(self._part("section", k, own) for own in shapes for k in run[::-1])
                tolerance = length * (shape == LENGTH and of == "section")
                if getattr(sizes, shape.kind):
                    yield Unknown(of, shape, "", parts, tolerance, _STRETCH, chance)
            run.append(self.sections[run[-1]].above)

    def _phases(self, line: int) -> list[str]:
        grid, nodes = self._filed.grid, self._filed.grid.branches[line].nodes
        return [grid.nodes[node].phase for node in nodes[: len(nodes) // 2]]

    def _of_transformers(self) -> Iterator[Unknown]:
        grid, sizes = self._filed.grid, self._tolerances
        for error in grid_errors(grid, sizes, self._filed.method == "ciirl"):
            place, shape = error.branches[0], Shape(error.kind)
            if is_line(grid.branches[place]):
                continue
            prior = error.spread, _TYPE.get(error.kind, 0), rates.WRONG_TYPE.chance
            if error.kind == "ratio":
                side = (error.places[0] - Places.of(grid).ratio.start) // len(grid.branches)
                shape, prior = (
                    Shape("ratio", WINDINGS[side]),
                    (error.spread, _RATIO, rates.WRONG_RATIO.chance),
                )
                if error.spread == sizes.ratio:
                    chance = rates.OFF_LOAD_TAP.chance
                    prior = ON_TAP * error.spread, error.spread / np.sqrt(chance), chance
            parts = (self._part("transformer", place, shape),)
            yield Unknown("transformer", shape, element_name(grid.branches[place]), parts, *prior)

    def _of_meters(self) -> Iterator[Unknown]:
        params, gains = self._filed, self._tolerances.gains(self._filed.sensors)
        for k, sensor in enumerate(params.sensors):
            kind = sensor.quantity
            gain = _VOLTMETER if kind.is_voltmeter else _METER * kind.is_flow
            offset = _OFFSET * (not kind.is_voltmeter and not kind.is_position)
            for shape, tolerance, fault, rate in (
                (GAIN, gains[k], gain, rates.WRONG_GAIN),
                (OFFSET, 0.0, offset, rates.WRONG_OFFSET),
            ):
                parts = (self._part("sensor", k, shape),)
                yield Unknown("sensor", shape, sensor.name, parts, tolerance, fault, rate.chance)
        meters = defaultdict(list)  # the channels that may share an instrument transformer
        for k, sensor in enumerate(params.sensors):
            if (kind := sensor.quantity).is_voltmeter or kind.is_flow:
                where = sensor.element_type, str(sensor.element), str(sensor.side)
                meters[_VOLTMETER if kind.is_voltmeter else _METER, where].append(k)
        for (gain, _), own in meters.items():
            if len(own) > 1:
                channels = tuple(self._part("sensor", k, GAIN) for k in own)
                yield Unknown("meter", GAIN, "", channels, 0, gain, rates.WRONG_GAIN.chance)
        for j, (k, setting) in enumerate(zip(params.moving, params.settings, strict=True)):
            parts, name = (self._part("control", j, STEPS),), params.grid.controls[k].name
            yield Unknown(
                "control", STEPS, name, parts, 0, setting.spread, rates.STANDS_ELSEWHERE.chance
            )

    @property
    def sensor_gains(self) -> Reals:
        """Each sensor's logarithm, with that of its meter."""
        return (self.incidence @ self.values)[[self.all[k].parts[0] for k in self.gains]]

    def set_controls(self, latent: Flags, still: Flags) -> None:
        """One that moves may have any mean. One that stands still likely does so where filed."""
        spread = latent * [own.spread for own in self._filed.settings]
        self.tolerance[self.steps], self.fault[self.steps] = spread * ~still, spread * still

    def effects(self, segment: Segment) -> dict[int, Effect]:
        """Of each part of the grid and the controls, as it now is. The columns are whitened."""
        grid, found, values = segment.near.network.grid, {}, self.incidence @ self.values
        for k, section in enumerate(self.sections):
            branch, width = grid.branches[section.lines[0]], len(self.ohms[k])
            series, ends = (
                -branch.admittance[:width, width:],
                segment.at_terminals(section.lines[0]),
            )
            columns, voltages = (
                series.T @ (ends[width:] - ends[:width]),
                segment.x[:, branch.nodes].T,
            )
            current = series @ (voltages[:width] - voltages[width:])
            first, unequal = self._part("section", k, RESISTANCE), list(self.unequal[k].values())
            scale, factors, amounts = self._factors(k, values)
            z = self.ohms[k].real * scale[0] + 1j * self.ohms[k].imag * scale[1]
            z = z + np.tensordot(
                factors * amounts, sum(self._shapes[own] for own in section.lines), 1
            )
            found[first] = Effect.real_part(columns, z.real @ current)
            found[first + 1] = Effect.real_part(columns, 1j * z.imag @ current)
            for j, (size, pattern) in enumerate(unequal):
                size *= factors[j] * (1 + amounts[j])
                found[first + 2 + j] = Effect.real_part(
                    pattern[None] @ columns, size * pattern[None] @ current
                )
        shapes = RESISTANCE, REACTANCE, *(Shape("ratio", side) for side in WINDINGS)
        for k in dict.fromkeys(own.place for own in self.parts if own.of == "transformer"):
            ends, voltages = segment.at_terminals(k), segment.x[:, grid.branches[k].nodes].T
            for j, matrix in derivatives(grid.branches[k]):
                if (part := Part("transformer", k, shapes[j])) in self._numbers:
                    found[self._numbers[part]] = Effect.real_part(ends, matrix @ voltages)
        slopes = segment.whiten(segment.slope[grid.layout.controls][self._filed.moving])
        for j, slope in enumerate(slopes):
            found[self._part("control", j, STEPS)] = Effect(
                slope[None], np.ones((1, len(segment.x)))
            )
        return found

    def effect(self, group: Sequence[int], segment: Segment, of_grid: dict[int, Effect]) -> Effect:
        """Of one group of a `Basis`, given `effects`."""
        of, k, shape = self.parts[group[0]]
        if of != "sensor":
            return Effect.total([of_grid[part] for part in group])
        series = segment.fitted[[k]]
        return Effect(segment.white_columns[[k]], series if shape == GAIN else np.ones_like(series))

    def basis(self, segment: Segment, of_grid: dict[int, Effect], sensors: Flags) -> Basis:
        """With the gains and the offsets of some sensors."""
        sizes = np.sqrt(self.incidence @ (self.tolerance**2 + self.chance * self.fault**2))
        of_one = np.array([own.of != "type" for own in self.all])
        own = np.flatnonzero(self.incidence @ (of_one * (self.tolerance + self.fault)))
        own = own[np.isin(own, list(of_grid))]
        telling = (
            np.array([of_grid[k].size(len(segment.rows)) for k in own.tolist()]) * sizes[own] ** 2
        )
        order = np.argsort(-telling)[:_MOST_PARTS]
        alone = own[order[telling[order] > _TELLING]].tolist()
        sensors = sensors.copy()
        for unknown in self.all:  # a meter's channels are fitted together
            if unknown.of == "meter":
                sensors[self.places(unknown)] = sensors[self.places(unknown)].any()
        fitted = np.append(self.gains[sensors], self.offsets[sensors])
        alone += [self.all[k].parts[0] for k in fitted if self.fault[k]]
        pools, taken = defaultdict(list), set(alone)
        for part, kind in self._type_of.items():
            if part not in taken and self.tolerance[kind]:
                pools[kind].append(part)
        pooled = sparse.eye_array(len(self.all), format="csr")[list(pools)]
        groups = [*([k] for k in alone), *pools.values()]
        largest = (
            (self.incidence * np.maximum(self.tolerance, self.fault / 3)).max(axis=1).toarray()
        )
        incidence = sparse.vstack([self.incidence[alone], pooled], format="csc")
        return Basis(groups, incidence, largest[[own[0] for own in groups]])

    def _factors(self, section: int, values: Reals) -> tuple[Reals, Reals, Reals]:
        """Those on a section's R and X; that of the two for each unequal part; and its excess."""
        first, shapes = self._part("section", section, RESISTANCE), self.unequal[section]
        scale = np.exp(values[first : first + 2])
        factors = scale[np.array([shape.kind == "reactance" for shape in shapes], dtype=int)]
        return scale, factors, np.expm1(values[first + 2 : first + 2 + len(shapes)])

    def asymmetries(self) -> tuple[tuple[int, Phasors], ...]:
        """For `Edits`."""
        values, found = self.incidence @ self.values, []
        for k, section in enumerate(self.sections):
            _, factors, amounts = self._factors(k, values)
            for line in section.lines if amounts.any() else ():
                found.append((line, np.tensordot(factors * amounts, self._shapes[line], 1)))
        return tuple(found)

    def to_errors(self) -> sparse.csr_array:
        """From the unknowns to `physics.parameters`' vector, followed by the sensors' gains."""
        grid, cells = self._filed.grid, []
        at, count = Places.of(grid), len(grid.branches)
        starts = {RESISTANCE: 0, REACTANCE: count, GAIN: at.size}
        starts |= {
            Shape("ratio", side): at.ratio.start + k * count for k, side in enumerate(WINDINGS)
        }
        for k, (of, place, shape) in enumerate(self.parts):
            if shape in starts:
                places = self.sections[place].lines if of == "section" else [place]
                cells += [(starts[shape] + own, k) for own in places]
        size = at.size + len(self._filed.sensors), len(self.parts)
        ones = sparse.csr_array((np.ones(len(cells)), np.transpose(cells)), size)
        return sparse.csr_array(ones @ self.incidence)

    def type_of(self, part: int) -> int:
        """The unknown that a section's part shares with all of its type."""
        return self._type_of[part]

    def places(self, unknown: Unknown) -> Indices:
        """Those of its parts, each once."""
        return np.array(list(dict.fromkeys(self.parts[k].place for k in unknown.parts)))
