"""The voltage limits of nodes and customers, and how likely an estimate is to lie beyond them."""

import numpy as np
from scipy.special import ndtr

from gridinv.physics.arrays import GROUND, Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.studies.limits import Bounds, Limits, voltage_bounds

# Keeps the probability defined at a node whose voltage is known exactly.
_SMALLEST_STD_PU = 1e-12


def phase_nodes(grid: Grid) -> Indices:
    """The columns of a result that are not neutrals, whose voltage is rightly near zero."""
    return np.flatnonzero([not grid.nodes[k].phase.startswith("n") for k in grid.shown])


def node_bounds(grid: Grid, limits: Limits) -> Bounds:
    """Of each node shown. NaN for a neutral."""
    columns, both = phase_nodes(grid), np.full((2, len(grid.shown)), np.nan)
    own = voltage_bounds(grid, limits, [(k, GROUND) for k in grid.shown[columns].tolist()])
    both[:, columns] = own.low, own.high
    return Bounds(both[0], both[1], own.origin)


def load_bounds(grid: Grid, limits: Limits) -> Bounds:
    """Of each of `Grid.loads`."""
    return voltage_bounds(grid, limits, [load.port for load in grid.loads])


def beyond(vm: Reals, std: Reals, low: Reals, high: Reals) -> Reals:
    """P(v < low or v > high) for v ~ N(vm, std²). It is 0 where there is no estimate."""
    std = np.maximum(std, _SMALLEST_STD_PU)
    return np.nan_to_num(ndtr((low - vm) / std) + ndtr((vm - high) / std))
