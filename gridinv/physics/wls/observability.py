"""What a set of readings determines, and which of them nothing else checks.

The test is numerical, so it serves any kind of reading and any number of phases. Random changes
of the inputs are projected onto those that no reading notices; whatever still moves is not
determined. The projection is y ← P Λ y, repeated, where P is the covariance of the estimate under
a very wide prior Λ⁻¹: it keeps what the readings do not see, and shrinks all else.
"""

from dataclasses import dataclass

import numpy as np

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid, Label
from gridinv.physics.meters import Meters
from gridinv.physics.wls.conditions import Conditions
from gridinv.physics.wls.fit import UNDETERMINED
from gridinv.physics.wls.iterate import starting_point
from gridinv.physics.wls.tangent import Tangent

_DRAWS = 4
_PROJECTIONS = 5
# Each draw changes each load by about 1 MW, and each source by about this much.
_SOURCE_PU = 1e-3
# A voltage is determined if it then moves by less than a closed switch could account for,
_STILL_PU = 1e-9
# or by less than this share of what it moved before the projection, which is rounding.
_ROUNDING = 1e-7
# A reading whose residual keeps less of its variance than this hides an error of 1,000 σ.
_CRITICAL_SHARE = 1e-5
# Stands in for the impedance that feeds a load of unknown size, and gives it 0.1% of drop.
_IDLE_OHM = 1e3


@dataclass(frozen=True)
class Observability:
    """What the readings leave open.

    Attributes:
        undetermined: Over `Grid.shown`: the live nodes whose voltage they do not fix.
        buses: The buses of those nodes.
        unseen: (inputs, a few): changes of the inputs that no reading notices, of about unit
            size. An input, or a sum of inputs, is determined if it is zero in all of them.
        critical: Over the sensors: the readings that no other checks, so that an error in one
            goes straight into the estimate.
    """

    undetermined: Flags
    buses: tuple[Label, ...]
    unseen: Reals
    critical: Flags


def loaded(grid: Grid, mean: Reals) -> Reals:
    """`mean` with a little power in each idle load, so that currents have a direction."""
    at, y = grid.layout, np.array(mean, dtype=float)
    idle = (y[at.p] == 0) & (y[at.q] == 0)
    base_kv = np.array([grid.nodes[load.port[0]].base_kv for load in grid.loads])
    little = idle * base_kv**2 / _IDLE_OHM / max(idle.sum(), 1)
    y[at.p] += little
    y[at.q] += little * np.linspace(0.2, 0.5, len(idle))  # no two in phase
    return y


def observe(
    meters: Meters, *, spread: Reals | None = None, used: Flags | None = None
) -> Observability:
    """Find what the readings determine, near the grid's nominal solution.

    Args:
        spread: As for `WLS`. By default the loads and sources are free and the controls known.
        used: The readings that there are. By default, all.
    """
    grid = meters.network.grid
    if spread is None:
        spread = np.full(grid.layout.size, np.inf)
        spread[grid.layout.controls] = 0
    used = np.ones(len(meters), dtype=bool) if used is None else used
    at = Conditions(meters, spread)
    tangent = Tangent(at, starting_point(at, loaded(grid, grid.nominal)), used)

    unseen: Reals = np.random.default_rng(0).standard_normal((len(spread), _DRAWS))
    unseen *= at.free[:, None]
    unseen[grid.layout.sources] *= _SOURCE_PU
    blind = Tangent(at, tangent.w, np.zeros_like(used))
    before = _project(blind, unseen)[1]
    for _ in range(_PROJECTIONS):
        unseen, moved = _project(tangent, unseen)

    vm, va, share = np.split(tangent.noise.variance, [len(grid.shown), 2 * len(grid.shown)])
    loose = (moved > _STILL_PU + _ROUNDING * before) | (np.maximum(vm, va) > UNDETERMINED**2)
    undetermined = loose & meters.network.live[grid.shown]
    buses = dict.fromkeys(grid.nodes[node].bus for node in grid.shown[undetermined])
    return Observability(undetermined, tuple(buses), unseen, used & (share < _CRITICAL_SHARE))


def _project(tangent: Tangent, change: Reals) -> tuple[Reals, Reals]:
    """What is left of a change in the inputs, and how far that moves each voltage shown."""
    at = tangent.conditions
    lack = np.zeros((at.size, change.shape[1]))
    lack[at.y] = -change / tangent.spread[:, None] ** 2
    step = tangent.step(lack)
    moved = np.abs(at.solution(step)[at.network.grid.shown]).max(axis=1)
    return step[at.y] * at.free[:, None], moved
