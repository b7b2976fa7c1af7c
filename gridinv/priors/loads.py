"""Load regimes: Gaussian priors on the loads and sources, from light load to strong solar.

In a load prior the continuous inputs are mean + factor @ z, with z standard normal. The figures are
shares of each load's nominal power, so they suit any grid. They are wide on purpose: the
readings pick the load prior, and a feeder's own history can add sharper ones.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.grid import Grid

SOURCE_SPREAD_PU = 0.015
_TECHNOLOGIES = ("", "solar", "wind")
SHARED_CODES = 3 + len(_TECHNOLOGIES)
"""A standard load prior's first codes move all the loads. Three for each load follow."""
# A load listed with no power may still draw some: this share of the median load.
_SMALLEST_LOAD = 0.2


@dataclass(frozen=True, eq=False)
class LoadPrior:
    """A prior on the inputs y. It holds every control in its normal position.

    Attributes:
        mean: (inputs,).
        factor: (inputs, codes).
        weight: How often the load prior is expected, relative to the others.
    """

    name: str
    mean: Reals
    factor: sparse.csr_array
    weight: float

    def sample(self, count: int, rng: np.random.Generator) -> Reals:
        return self.mean + (self.factor @ rng.standard_normal((self.factor.shape[1], count))).T

    @property
    def spread(self) -> Reals:
        """The standard deviation of each input."""
        return np.sqrt(self.factor.power(2).sum(axis=1))


@dataclass(frozen=True)
class _Shape:
    """Each triple is a mean, the spread that all loads share, and each load's own spread.

    Attributes:
        level: Demand at its nominal power factor.
        active: Active power on top of that, from chargers or, if negative, unlisted solar.
        reactive: Each load's own spread in reactive power.
        output: Of the listed plant, as a share of its rating. Each technology moves by itself.
    """

    name: str
    weight: float
    level: tuple[float, float, float]
    active: tuple[float, float, float]
    reactive: float
    output: tuple[float, float, float] = (0.35, 0.35, 0.15)


_SHAPES = (
    _Shape("light load", 0.20, (0.22, 0.15, 0.11), (0, 0.02, 0.02), 0.03),
    _Shape("medium load", 0.25, (0.50, 0.20, 0.17), (0, 0.04, 0.04), 0.06),
    _Shape("heavy load", 0.20, (0.95, 0.25, 0.28), (0, 0.06, 0.06), 0.09),
    _Shape("uneven load", 0.10, (0.55, 0.35, 0.50), (0, 0.15, 0.15), 0.20),
    _Shape("solar", 0.08, (0.50, 0.30, 0.20), (-0.3, 0.30, 0.55), 0.07),
    _Shape("strong solar", 0.06, (0.50, 0.30, 0.25), (-0.9, 0.50, 1.30), 0.09),
    _Shape("charging", 0.06, (0.60, 0.35, 0.25), (0.4, 0.30, 0.85), 0.09),
    _Shape("solar and charging", 0.03, (0.60, 0.35, 0.25), (0.1, 0.60, 1.50), 0.09),
    _Shape("unusual load", 0.005, (0.60, 0.60, 1.00), (0, 0.60, 1.80), 0.70),
)
# These count only where the listed plant can supply this share of the demand.
_MUCH_PLANT = 0.2
_WITH_PLANT = (
    _Shape("export", 0.10, (0.30, 0.20, 0.12), (0, 0.03, 0.03), 0.05, (0.75, 0.25, 0.20)),
    _Shape("idle plant", 0.10, (0.45, 0.25, 0.17), (0, 0.04, 0.04), 0.06, (0.03, 0.05, 0.04)),
)
# Where the file's loads are far from the true ones, they may be this many times as large.
_MISFILED_SIZES = (4.0, 25.0)
MISFILED = "misfiled load"


def standard_load_priors(grid: Grid) -> tuple[LoadPrior, ...]:
    """The load priors that every model knows."""
    size, roles = load_sizes(grid), np.array([load.role for load in grid.loads], dtype=str)
    much = size[roles == "generation"].sum() > _MUCH_PLANT * size[roles == "demand"].sum()
    return tuple(_load_prior(grid, shape) for shape in _SHAPES + _WITH_PLANT * bool(much))


def misfiled_load_priors(grid: Grid) -> tuple[LoadPrior, ...]:
    """For loads that the file says next to nothing about, the widest first."""
    shapes = (
        _Shape(MISFILED, 1, (0.6, size / 2, size), (0, size / 4, size), size / 2)
        for size in reversed(_MISFILED_SIZES)
    )
    return tuple(_load_prior(grid, shape) for shape in shapes)


def new_load_prior(grid: Grid) -> LoadPrior:
    """With chargers and solar that the file does not list."""
    return _load_prior(grid, next(own for own in _SHAPES if own.name == "solar and charging"))


def broad_load_prior(grid: Grid) -> LoadPrior:
    """One load prior for every ordinary day: the pseudo-measurements of `--method wls`."""
    return _load_prior(grid, _Shape("any load", 1, (0.6, 0.35, 0.3), (0, 0.1, 0.2), 0.12))


def load_sizes(grid: Grid) -> Reals:
    """The apparent power that each load's spread is measured in."""
    sizes = np.array([max(abs(load.power) * load.usual_share, load.rating) for load in grid.loads])
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.where(sizes > 0, sizes, _SMALLEST_LOAD * typical)


def full_power(grid: Grid) -> Phasors:
    """Each load's nominal power. That of a generator is its rating, if it is filed below that."""
    return np.array(
        [
            complex(-own.rating, own.power.imag)
            if own.role == "generation" and own.rating > abs(own.power.real)
            else own.power * own.usual_share
            for own in grid.loads
        ],
        dtype=complex,
    )


def _load_prior(grid: Grid, shape: _Shape) -> LoadPrior:
    at, size = grid.layout, load_sizes(grid)
    power = full_power(grid)
    roles = np.array([load.role for load in grid.loads], dtype=str)
    demand, generation, free = (roles == role for role in ("demand", "generation", "free"))
    unlisted = np.where(demand, np.where(power.real > 0, power.real, size), 0)
    own_level = demand * shape.level[2] + generation * max(
        shape.output[2], shape.level[2] * (shape not in _WITH_PLANT)
    )
    technology = np.array([load.technology for load in grid.loads], dtype=str)

    level = (
        demand * shape.level[0]
        + generation * shape.output[0]
        + free * np.array([not own.rating for own in grid.loads], dtype=bool)
    )
    centre = level * power + shape.active[0] * unlisted
    shared = [
        shape.level[1] * demand * power,
        shape.active[1] * unlisted,
        *(shape.output[1] * generation * (technology == own) * power for own in _TECHNOLOGIES),
        1j * shape.reactive * size * ~free,
    ]
    own = [
        own_level * power,
        np.where(free | (power == 0), size * max(shape.level[2], 1), shape.active[2] * unlisted),
        1j * size * np.where(free, 1, shape.reactive),
    ]
    loads = sparse.hstack([sparse.csr_array(np.transpose(shared)), *map(sparse.diags_array, own)])
    factor = sparse.block_diag(
        [
            sparse.vstack([loads.real, loads.imag]),
            SOURCE_SPREAD_PU * sparse.eye_array(len(grid.sources)),
            sparse.csr_array((len(grid.controls), 0)),
        ]
    )
    mean = grid.nominal
    mean[at.p], mean[at.q] = centre.real, centre.imag
    return LoadPrior(shape.name, mean, sparse.csr_array(factor), shape.weight)
