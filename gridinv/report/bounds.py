"""The voltage limits of each node, and how likely an estimate is to lie beyond them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from gridinv.errors import OptionError
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid

Limits = tuple[float, float] | None

_USUAL_PU = (0.95, 1.05)
# A limit above this was given in volts or per cent.
_HIGHEST_PU = 2.0
# Keeps the probability defined at a node whose voltage is known exactly.
_SMALLEST_STD_PU = 1e-12


@dataclass(frozen=True)
class Bounds:
    """The limits of each node shown, NaN for a neutral, and in words where they come from."""

    low: Reals
    high: Reals
    origin: str


def phase_nodes(grid: Grid) -> Indices:
    """The columns of a result that are not neutrals, whose voltage is rightly near zero."""
    return np.flatnonzero([not grid.nodes[k].phase.startswith("n") for k in grid.shown])


def check_limits(limits: Limits) -> None:
    """Raise OptionError unless `limits` is None, or a lower and an upper limit in per unit."""
    try:
        low, high = _USUAL_PU if limits is None else limits
        usable = 0 <= low < high <= _HIGHEST_PU
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise OptionError(
            f"The limits {limits!r} cannot be used. Give the lowest and the highest voltage "
            "allowed, in per unit, such as 0.95 and 1.05."
        )


def voltage_bounds(grid: Grid, limits: Limits) -> Bounds:
    """The limits given; else those of the grid's nodes; else the usual ones."""
    check_limits(limits)
    nodes = [grid.nodes[k] for k in grid.shown[phase_nodes(grid)]]
    own = np.array([(node.vm_min_pu, node.vm_max_pu) for node in nodes], dtype=float)
    usual = "{:g} to {:g} pu".format(*(_USUAL_PU if limits is None else limits))
    if limits is not None:
        own[:], origin = limits, f"{usual}, as given"
    elif np.isnan(own).all():
        origin = f"{usual} by default, as the grid states none"
    else:
        origin = "the grid's own" + (f", and {usual} where it has none" * int(np.isnan(own).any()))
    both = np.full((len(grid.shown), 2), np.nan)
    both[phase_nodes(grid)] = np.where(np.isnan(own), _USUAL_PU, own)
    return Bounds(both[:, 0], both[:, 1], origin)


def beyond(vm: Reals, std: Reals, bounds: Bounds) -> Reals:
    """P(v < low or v > high) for v ~ N(vm, std²). It is 0 where there is no estimate."""
    std = np.maximum(std, _SMALLEST_STD_PU)
    return np.nan_to_num(ndtr((bounds.low - vm) / std) + ndtr((vm - bounds.high) / std))
