"""How wrong a grid file and its meters are taken to be, before any history."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import WINDINGS, Places, impedance, is_line, is_transformer
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import element_name

# A transformer on its filed tap is off by this share of the ratio's tolerance. IEC 60076-1 allows
# it 0.5%.
ON_TAP = 0.1
# Windings whose voltages are this close belong to a regulator, which has no off-load tap.
_SAME_LEVEL = 1.25
_SAG = 0.04  # the unbalance of a source while one phase sags
WRONG_LINE_SPREAD = 3.0
"""Of the impedance of a line that is far from the file's, as a multiple of the filed one."""


@dataclass(frozen=True)
class Tolerances:
    """One standard deviation of each error, as a share of the filed value.

    Attributes:
        resistance, reactance: Of each type of conductor, and of each transformer.
        length: Of each line.
        ratio: Of a transformer whose tap is not inferred, and may be another than is filed.
        voltmeter, meter: The gain of a voltmeter, and of a meter of power or current.
        unbalance: A three-phase source's negative and zero sequence, over its positive.
    """

    resistance: float = 0.2
    reactance: float = 0.1
    length: float = 0.15
    ratio: float = 0.025
    voltmeter: float = 0.0017
    meter: float = 0.005
    unbalance: float = 0.005

    def gains(self, sensors: Sequence[Sensor]) -> Reals:
        """That of each sensor's gain."""
        kinds = [sensor.quantity for sensor in sensors]
        return np.array(
            [self.voltmeter if k.is_voltmeter else self.meter * k.is_flow for k in kinds]
        )


EXACT = Tolerances(*[0.0] * len(fields(Tolerances)))


def sizes_of(texts: Iterable[str]) -> dict[str, float] | None:
    """An entry for each `length=5%` or `length=0.05`. No text at all is None."""
    sizes = {}
    for text in texts:
        name, _, size = (part.strip() for part in text.lower().partition("="))
        try:
            sizes[name] = float(size.removesuffix("%")) / (100 if size.endswith("%") else 1)
        except ValueError:
            raise OptionError(
                f"The tolerance {text!r} has no size. Write it as in length=5% or length=0.05."
            ) from None
    return sizes or None


def choose_tolerances(
    grid: Grid, exact_grid: bool | None, sizes: Mapping[str, float] | None
) -> Tolerances:
    """What the user's options come to. A built-in case is exact unless they say otherwise."""
    if exact_grid and sizes:
        raise OptionError("An exact grid has no tolerances. Give one or the other.")
    if exact_grid or (exact_grid is None and grid.case and not sizes):
        return EXACT
    names = [field.name for field in fields(Tolerances)]
    for name, size in (sizes or {}).items():
        if name not in names:
            raise OptionError(f"Tolerance {name!r} is unknown. Use one of {listing(names, 9)}.")
        if not isinstance(size, Real) or not 0 <= float(size) < 1:
            raise OptionError(
                f"The tolerance {name} cannot be {size!r}. Give a share from 0 to below 1, "
                "such as 0.2 for 20%."
            )
    return Tolerances(**{name: float(size) for name, size in (sizes or {}).items()})


class Tolerated(NamedTuple):
    """One thing that a grid file can have wrong, independent of the others.

    Attributes:
        element: The user's name for the conductor, line or transformer.
        branches: Those that it bears on,
        places: and the entries of `physics.parameters`' vector that it adds to.
    """

    kind: Literal["resistance", "reactance", "length", "ratio"]
    element: str
    branches: tuple[int, ...]
    places: tuple[int, ...]
    spread: float


def grid_errors(grid: Grid, tolerances: Tolerances, infers_taps: bool) -> list[Tolerated]:
    """All that have a tolerance."""
    at, errors = Places.of(grid), []
    tapped = {pole[1] for tap in grid.taps if tap.highest > tap.lowest for pole in tap.poles}
    for name, own in _alike(grid):
        errors += [
            Tolerated("resistance", name, own, own, tolerances.resistance),
            Tolerated(
                "reactance",
                name,
                own,
                tuple(at.reactance.start + k for k in own),
                tolerances.reactance,
            ),
        ]
    for k, branch in enumerate(grid.branches):
        name = element_name(branch)
        if is_line(branch):
            both = k, at.reactance.start + k
            errors.append(Tolerated("length", name, (k,), both, tolerances.length))
        elif is_transformer(branch):
            levels = [grid.nodes[node].base_kv for node in branch.nodes]
            inferred = infers_taps and tapped.intersection(branch.nodes)
            on_tap = inferred or max(levels) < _SAME_LEVEL * min(levels)
            spread = tolerances.ratio * (ON_TAP if on_tap else 1)
            windings = range(at.ratio.start + k, at.ratio.stop, len(grid.branches))
            errors += [
                Tolerated("ratio", name, (k,), (place,), spread)
                for place, side in zip(windings, WINDINGS, strict=True)
                if side in branch.sides
            ]
    return [error for error in errors if error.spread]


def _alike(grid: Grid) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each type of conductor, and each transformer. Lines with no type go by their X/R."""
    groups: dict[object, list[int]] = defaultdict(list)
    for k, branch in enumerate(grid.branches):
        if is_line(branch):
            groups[branch.line_code or f"{np.angle(np.trace(impedance(branch))):.4f}",].append(k)
        elif is_transformer(branch):
            groups[k].append(k)
    for own in groups.values():
        first = grid.branches[own[0]]
        name = element_name(first) if len(own) == 1 else f"lines like {element_name(first)}"
        yield first.line_code or name, tuple(own)


def incidence(errors: Sequence[Tolerated], size: int) -> sparse.csr_array:
    """(size, errors): 1 where an error adds to an entry of the vector."""
    rows = [place for error in errors for place in error.places]
    columns = [k for k, error in enumerate(errors) for _ in error.places]
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, len(errors)))


def unbalance_spread(grid: Grid, tolerances: Tolerances) -> Reals:
    """That of the real and the imaginary part of each source's two sequences."""
    three_phase = [len(source.nodes) == 3 for source in grid.sources]
    return np.repeat(three_phase, 4) * tolerances.unbalance / np.sqrt(2)


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """What is not known of the grid and the meters: a Gaussian of zero mean.

    With ξ standard normal, the errors are factor @ (ξ − settled @ settledᵀ @ ξ).

    Attributes:
        factor: (errors, causes). The errors are `physics.parameters`' vector and then the
            logarithm of each sensor's gain.
        settled: (causes, directions). What a history has shown.
    """

    factor: sparse.csr_array
    settled: Reals

    @classmethod
    def of(
        cls, grid: Grid, sensors: int, tolerances: Tolerances, infers_taps: bool
    ) -> "Uncertainty | None":
        """Before any history. The gains, being independent, are left to the noise."""
        at, errors = Places.of(grid), grid_errors(grid, tolerances, infers_taps)
        each = sparse.eye_array(at.size + sensors, format="csc")
        factor = sparse.hstack(
            [
                incidence(errors, at.size + sensors) * np.array([e.spread for e in errors]),
                each[:, at.unbalance] * unbalance_spread(grid, tolerances),
            ]
        )
        factor = sparse.csr_array(factor)
        return cls(factor, np.zeros((factor.shape[1], 0))) if factor.count_nonzero() else None

    def left(self, rows: Reals) -> Reals:
        """Rows over the causes, less what is settled."""
        return rows - rows @ self.settled @ self.settled.T

    def errors(self, causes: Reals) -> Reals:
        return self.left(causes) @ self.factor.T


def with_wrong_line(
    uncertainty: Uncertainty | None, grid: Grid, sensors: int, lines: Sequence[int]
) -> Uncertainty:
    """With room for one of these branches to be far from its filed impedance."""
    at, spread = Places.of(grid), WRONG_LINE_SPREAD / np.sqrt(len(lines))
    errors = [Tolerated("length", "", (k,), (k, at.reactance.start + k), spread) for k in lines]
    return _with_causes(uncertainty, spread * incidence(errors, at.size + sensors))


def with_sag(uncertainty: Uncertainty | None, grid: Grid, sensors: int) -> Uncertainty:
    """With room for a three-phase source to be far out of balance."""
    at = Places.of(grid)
    each = sparse.eye_array(at.size + sensors, format="csc")[:, at.unbalance]
    return _with_causes(uncertainty, each * unbalance_spread(grid, Tolerances(unbalance=_SAG)))


def _with_causes(uncertainty: Uncertainty | None, factor: sparse.sparray) -> Uncertainty:
    if uncertainty is None:
        return Uncertainty(sparse.csr_array(factor), np.zeros((factor.shape[1], 0)))
    settled = np.pad(uncertainty.settled, ((0, factor.shape[1]), (0, 0)))
    return Uncertainty(sparse.csr_array(sparse.hstack([uncertainty.factor, factor])), settled)
