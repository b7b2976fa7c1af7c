"""Values that were not taken at their snapshot's time: held ones, and means over an interval.

Their sensors' noise is widened in steps, so that a few engines serve all the snapshots.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from gridinv.engines.answer import Batch
from gridinv.physics.arrays import Indices, Reals
from gridinv.priors.loads import LoadPrior
from gridinv.trained.parameters import ModelParameters

NOISE_STEP = 2.0
_GROUPS = 3
# The prior of a load with a meter of its own gains this many times that meter's added spread.
_LOOSER = 4.0
# A load's Q follows its P if the file gives it at most this much Q for each P.
_MOST_REACTIVE = 2.0


def noise_groups(batch: Batch, noise: Reals) -> Iterator[tuple[Indices, Indices]]:
    """A few groups of rows that are alike in their added spread, and the steps that cover each."""
    assert batch.added_std is not None
    wider, present = 1 + (batch.added_std / noise) ** 2, ~np.isnan(batch.values)
    steps = 0.5 * np.log(wider) / np.log(NOISE_STEP)
    group = (steps * np.sqrt(np.arange(len(noise)) + np.pi)).sum(1)  # a number for each pattern
    if len(np.unique(group)) > _GROUPS:
        level = (steps * present).mean(1)
        group = np.rint((level - level.min()) / max(np.ptp(level) / (_GROUPS - 1), 0.5))
    for k in np.unique(group):
        own = np.flatnonzero(group == k)
        mean = np.average(wider[own], axis=0, weights=present[own] + 1e-9)
        yield own, np.ceil(0.5 * np.log(mean) / np.log(NOISE_STEP) - 0.3).astype(int)


def in_steps(batch: Batch, noise: Reals) -> Batch:
    """With its groups' spread, so that any of its rows keep their noise, and scores compare."""
    if batch.added_std is None:
        return batch
    added = np.empty(batch.added_std.shape)
    for rows, steps in noise_groups(batch, noise):
        added[rows] = _added_std(noise, steps)
    return batch._replace(added_std=added)


def steps_of(added_std: Reals, noise: Reals) -> Indices:
    """The steps of what `in_steps` gives."""
    return np.rint(0.5 * np.log1p((added_std / noise) ** 2) / np.log(NOISE_STEP)).astype(np.int8)


def loosened(params: ModelParameters, steps: Indices) -> tuple[LoadPrior, ...]:
    """The load priors, with room for each load to be wherever its own meter allows.

    A mean is no noisy copy of the instant: it is the instant that scatters about the mean. So the
    value and its spread must take the place of the load's prior, and not be drawn towards it.
    """
    loads, added = params.grid.loads, _added_std(params.stats.noise, steps.clip(min=0))
    room = np.zeros((2, len(loads)))
    for j in np.flatnonzero(added):
        quantity, view = params.sensors[j].quantity, params.views[j]
        if view.branch < 0 and view.loads and quantity.is_power:
            part = int(quantity.part == "imaginary")
            room[part, [k for k, _ in view.loads]] = _LOOSER * added[j] / np.sqrt(len(view.loads))
    if not room.any():
        return params.priors.loads
    power = np.array([load.power for load in loads])
    follows = np.abs(power.imag) < _MOST_REACTIVE * np.abs(power.real)
    ratio = np.divide(power.imag, power.real, out=np.zeros(len(loads)), where=follows)
    p, along, q = map(sparse.diags_array, (room[0], room[0] * ratio, room[1]))
    codes = sparse.block_array([[p, None], [along, q]], format="csr")[:, room.ravel() > 0]
    codes.resize(params.grid.layout.size, codes.shape[1])
    return tuple(
        replace(own, factor=sparse.csr_array(sparse.hstack([own.factor, codes])))
        for own in params.priors.loads
    )


def _added_std(noise: Reals, steps: Indices) -> Reals:
    return noise * np.sqrt(NOISE_STEP ** (2.0 * steps) - 1)
