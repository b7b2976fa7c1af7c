"""What each sensor should read, given the estimate.

The power flow of the estimated loads gives most of it. What the readings that were used differ
from that shows the grid's errors in this snapshot, and those move the other readings too.
"""

from operator import attrgetter

import numpy as np
import torch

from gridinv.decoder.residual import Residual
from gridinv.inference.estimate import Estimate
from gridinv.inference.posterior import Component, Moments
from gridinv.physics.arrays import Indices, Reals

_BLOCK_VALUES = 2**21


def by_power_flow(estimate: Estimate, rows: Indices) -> Reals:
    """As `expected_readings`, with none of the grid's errors."""
    return _by_power_flow(estimate.posterior.leader.take(rows, rows))


def expected_readings(estimate: Estimate, rows: Indices) -> Reals:
    """(rows, sensors), as `Estimate.readings` are."""
    return _expected(estimate.posterior.leader.take(rows, rows))


def expected_spread(estimate: Estimate) -> Reals:
    """One standard deviation of a reading about its expected value, with the meter's noise."""
    posterior = estimate.posterior

    def moments(own: Component) -> Moments:
        std = _spread(own)
        return {"readings": (_expected(own) if posterior.components else std, std)}

    return posterior.moments(moments)["readings"][1]


def _by_power_flow(own: Component) -> Reals:
    params, stats = own.params, own.params.stats
    trained = [domain.topology for domain in params.priors.domains]
    values = np.full(own.batch.values.shape, np.nan)
    for block, x in own.solutions(own.solved):
        topology, y = own.topologies[own.answer.state[block[0]]], own.y[block].astype(float)
        values[block] = read = own.meters(block[0]).read(x, y) + stats.bias
        state, like = trained.index(topology) if topology in trained else -1, torch.from_numpy(y)
        if residual := Residual.of(
            params.learned.residual, state, like, 2 * len(params.grid.shown)
        ):
            scaled = residual.add(like, torch.from_numpy(read / stats.noise))[0]
            values[block] = scaled.numpy() * stats.noise
    return values


def _expected(own: Component) -> Reals:
    values = _by_power_flow(own)
    if own.params.priors.uncertainty is not None or any(v.lines or v.sag for v in own.variants):
        for places, model in own.groups():
            for block in model.near.blocks(places):
                causes = own.grid_causes(model, block, values[block] - own.params.stats.bias)
                values[block] += model.follow(causes).dh
    return values


def _spread(own: Component) -> Reals:
    variance = np.full(own.batch.values.shape, np.nan)
    for places, model in own.groups():
        errors, lost = model.errors("readings", attrgetter("dh")), model.used & ~own.used[places]
        variance[places] = own.params.stats.noise**2 + (errors.draws**2).sum(0)
        variance[places] += own.setting_variance[places] @ errors.by_setting**2
        size = lost.size * (1 + lost.sum(1).max())
        for block in np.array_split(places, min(size // _BLOCK_VALUES + 1, len(places))):
            variance[block] += (errors.without(~own.used[block]) ** 2).sum(1)
    return np.sqrt(variance)
