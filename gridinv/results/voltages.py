"""Line-to-line voltages, whose error bars need the errors of two nodes at once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.errors import OptionError
from gridinv.inference.estimate import Estimate
from gridinv.inference.linear_model import Errors, LinearModel
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.derived.unbalance import unbalance_percent
from gridinv.physics.grid import Grid, Label
from gridinv.physics.sensors import Locator

_PAIRS = ("ab", "bc", "ca")
_BLOCK_VALUES = 2**20
_SMALL = 1e-3  # of a draw, so that what it does is linear


class LineToLine(NamedTuple):
    """A column for each (bus, pair of phases). `base_v` is the nominal voltage between them."""

    labels: pd.MultiIndex
    base_v: Reals
    vm: Reals
    va: Reals
    vm_std: Reals
    va_std: Reals


def base_volts(grid: Grid) -> Reals:
    """What 1 pu is at each node shown."""
    return 1e3 * np.array([grid.nodes[k].base_kv for k in grid.shown])


def _node_errors(model: LinearModel) -> tuple[Phasors, Errors]:
    """The voltages of the nodes shown where the grid is linearised, and their errors."""
    shown = model.params.grid.shown
    return model.near.x[shown], model.errors("nodes", lambda effect: effect.dx[:, shown])


@lru_cache(maxsize=1)
def _pairs(grid: Grid) -> tuple[pd.MultiIndex, np.ndarray, Reals]:
    """The labels, the two columns of each, and its nominal voltage over theirs."""
    column, locator = {label: k for k, label in enumerate(grid.labels)}, Locator(grid)
    labels = [
        (bus, pair)
        for bus in grid.labels.unique(0)
        for pair in _PAIRS
        if all((bus, phase) in column for phase in pair)
    ]
    ends = np.array([[column[bus, p] for p in pair] for bus, pair in labels], int).reshape(-1, 2)
    spans = np.array([locator.span(*nodes) for nodes in grid.shown[ends].tolist()])
    return pd.MultiIndex.from_tuples(labels, names=grid.labels.names), ends.T, spans


def line_to_line(estimate: Estimate) -> LineToLine:
    """The voltage between each two phases of a bus.

    The phases' errors partly cancel, by as much as the posterior says. What a snapshot's own error
    bars have beyond the posterior's, as from a doubtful switch, is taken to be common to both.
    """
    leader, grid = estimate.posterior.leader, estimate.params.grid
    if not isinstance(grid.labels, pd.MultiIndex):
        raise OptionError(
            f"Grid {grid.name!r} is balanced, so its voltages are line to line as they are."
        )
    labels, (a, b), spans = _pairs(grid)
    v = estimate.vm * np.exp(1j * np.radians(estimate.va))
    across = v[:, a] - v[:, b]
    stated = np.stack([(estimate.vm_std / estimate.vm) ** 2, np.radians(estimate.va_std) ** 2])
    variance = np.full((2, *across.shape), np.nan)
    used, settings = leader.used, leader.setting_variance
    for group, model in leader.groups():
        x, errors = _node_errors(model)
        centre = np.append(x, x[a] - x[b])

        def squares(draws: Phasors, centre: Phasors = centre) -> Reals:
            """Of the relative errors in magnitude and of those in angle: nodes, then pairs."""
            both = np.concatenate([draws, draws[..., a] - draws[..., b]], -1)
            both = np.divide(both, centre, out=np.zeros_like(both), where=centre != 0)
            return np.stack([both.real**2, both.imag**2])

        shared, by_setting = squares(errors.draws).sum(1), squares(errors.by_setting)
        size = len(group) * len(centre) * (1 + (model.used & ~used[group]).sum(1).max())
        for block in np.array_split(group, min(size // _BLOCK_VALUES + 1, len(group))):
            own = shared[:, None] + settings[block] @ by_setting
            own += squares(errors.without(~used[block])).sum(2)
            beyond = (stated[:, block] - own[..., : len(x)]).clip(min=0)
            variance[:, block] = own[..., len(x) :] + (beyond[..., a] + beyond[..., b]) / 2
    vm, (relative, turn) = np.abs(across) / spans, np.sqrt(variance)
    values = vm, np.angle(across, deg=True), vm * relative, np.degrees(turn)
    return LineToLine(
        labels, base_volts(grid)[a] * spans, *(each.astype(estimate.vm.dtype) for each in values)
    )


def unbalance_std_percent(estimate: Estimate, bus: Label) -> float:
    """One standard deviation of a three-phase bus's unbalance, in the first snapshot."""
    grid, leader = estimate.params.grid, estimate.posterior.leader
    ((first, model),) = leader.groups(np.zeros(1, dtype=int))
    x, errors = _node_errors(model)
    own = grid.labels.get_indexer([(bus, phase) for phase in "abc"])
    moved = np.sqrt(leader.setting_variance[0])[:, None] * errors.by_setting[:, own]
    v = estimate.vm[0, own] * np.exp(1j * np.radians(estimate.va[0, own].astype(float)))
    steps = np.vstack([np.zeros(3), errors.draws[:, own], moved])
    steps = np.vstack([steps, errors.without(~leader.used[first])[0][:, own]])
    near = v * (1 + _SMALL * steps / x[own])
    found = unbalance_percent(grid.labels[own], np.abs(near), np.angle(near, deg=True))[1]
    return float(np.linalg.norm(found - found[0]) / _SMALL)
