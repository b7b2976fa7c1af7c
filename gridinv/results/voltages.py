"""What needs the errors of several nodes at once: line-to-line voltages, and joint samples."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.errors import OptionError
from gridinv.inference.estimate import Estimate
from gridinv.inference.statuses import FAILED
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.derived.unbalance import unbalance_percent
from gridinv.physics.grid import Grid, Label
from gridinv.physics.network import Variables
from gridinv.physics.sensors import Locator
from gridinv.results.expected import setting_variance
from gridinv.results.posterior import Posteriors, alike
from gridinv.trained.parameters import ModelParameters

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


@lru_cache(maxsize=1)  # each block of a long file asks again
def _posteriors(params: ModelParameters) -> Posteriors:
    each = sparse.eye_array(Variables(params.grid).size, format="csr")
    return Posteriors(params, lambda _: (each[params.grid.shown], None))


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
    params, grid = estimate.params, estimate.params.grid
    if not isinstance(grid.labels, pd.MultiIndex):
        raise OptionError(
            f"Grid {grid.name!r} is balanced, so its voltages are line to line as they are."
        )
    labels, (a, b), spans = _pairs(grid)
    v = estimate.vm * np.exp(1j * np.radians(estimate.va))
    across, rows = v[:, a] - v[:, b], np.arange(len(v))
    stated = np.stack([(estimate.vm_std / estimate.vm) ** 2, np.radians(estimate.va_std) ** 2])
    variance = np.full((2, *across.shape), np.nan)
    used, settings = estimate.used(rows), setting_variance(estimate)
    for group, state, load_prior, read in alike(estimate, rows[estimate.status != FAILED]):
        posterior = _posteriors(params)(state, load_prior, read)
        x = posterior.x[grid.shown]
        centre = np.append(x, x[a] - x[b])

        def squares(draws: Phasors, centre: Phasors = centre) -> Reals:
            """Of the relative errors in magnitude and of those in angle: nodes, then pairs."""
            both = np.concatenate([draws, draws[..., a] - draws[..., b]], -1)
            both = np.divide(both, centre, out=np.zeros_like(both), where=centre != 0)
            return np.stack([both.real**2, both.imag**2])

        shared, by_setting = squares(posterior.draws).sum(1), squares(posterior.by_setting)
        size = len(group) * len(centre) * (1 + (read & ~used[group]).sum(1).max())
        for block in np.array_split(group, min(size // _BLOCK_VALUES + 1, len(group))):
            own = shared[:, None] + settings[block] @ by_setting
            own += squares(posterior.without(~used[block])).sum(2)
            beyond = (stated[:, block] - own[..., : len(x)]).clip(min=0)
            variance[:, block] = own[..., len(x) :] + (beyond[..., a] + beyond[..., b]) / 2
    vm, (relative, turn) = np.abs(across) / spans, np.sqrt(variance)
    values = vm, np.angle(across, deg=True), vm * relative, np.degrees(turn)
    return LineToLine(
        labels, base_volts(grid)[a] * spans, *(each.astype(estimate.vm.dtype) for each in values)
    )


def unbalance_std_percent(estimate: Estimate, bus: Label) -> float:
    """One standard deviation of a three-phase bus's unbalance, in the first snapshot."""
    params, grid = estimate.params, estimate.params.grid
    ((_, state, load_prior, read),) = alike(estimate, np.zeros(1, dtype=int))
    posterior = _posteriors(params)(
        state, load_prior, read & estimate.used(np.zeros(1, dtype=int))[0]
    )
    own = grid.labels.get_indexer([(bus, phase) for phase in "abc"])
    moved = np.sqrt(setting_variance(estimate)[0])[:, None] * posterior.by_setting[:, own]
    v = estimate.vm[0, own] * np.exp(1j * np.radians(estimate.va[0, own].astype(float)))
    steps = np.vstack([np.zeros(3), posterior.draws[:, own], moved])
    near = v * (1 + _SMALL * steps / posterior.x[grid.shown[own]])
    found = unbalance_percent(grid.labels[own], np.abs(near), np.angle(near, deg=True))[1]
    return float(np.linalg.norm(found - found[0]) / _SMALL)


def standard_errors(estimate: Estimate, count: int) -> Reals:
    """Samples (count, nodes) of the magnitudes' errors over their standard deviations.

    They are correlated as in the commonest state and regime. A node that is dead there is
    independent of the others. Some snapshot must have an estimate.
    """
    params, rng = estimate.params, np.random.default_rng(0)
    groups = alike(estimate, np.flatnonzero(estimate.status != FAILED))
    group, state, load_prior, read = max(groups, key=lambda found: len(found[0]))
    posterior = _posteriors(params)(state, load_prior, read)
    moved = np.sqrt(setting_variance(estimate)[group].mean(0))[:, None] * posterior.by_setting
    turn = np.exp(-1j * np.angle(posterior.x[params.grid.shown]))
    root = (np.vstack([posterior.draws, moved]) * turn).real
    samples = rng.standard_normal((count // 2, len(root))) @ root
    still = ~samples.any(0)
    samples[:, still] = rng.standard_normal((len(samples), still.sum()))
    return np.vstack([samples, -samples]) / np.sqrt((samples**2).mean(0))
