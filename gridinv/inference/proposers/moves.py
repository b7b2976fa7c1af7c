"""Which further loop or transfer would explain some readings, by the linearised grid."""

import numpy as np

from gridinv.decoder.linear import nuisance, operating_point
from gridinv.engines.answer import rejection_cost
from gridinv.inference.gaussian import Gaussian
from gridinv.physics.arrays import Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.operation.rerouting import Rerouting
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.physics.topology import Topology
from gridinv.priors.loads import broad_load_prior
from gridinv.trained.parameters import ModelParameters

# The moves are ranked by this many readings at most: flows in branches first.
_MOST_READINGS = 96
# The noise is widened this much to cover the curvature, and the loads' spread for any day.
_CURVED, _WIDER = 2.0, 1.5


class Moves:
    """The topologies one move from `start`, which is the first of `topologies`."""

    def __init__(self, params: ModelParameters, start: Topology) -> None:
        from gridinv.physics.operation.switching import plausible_states  # networkx loads slowly

        grid, closed, pinned = params.grid, start.closed, list(params.priors.pinned)
        options = np.array(plausible_states(grid, closed)).reshape(-1, len(closed))
        options = options[(options == closed)[:, pinned].all(1)]
        self.topologies = [Topology.of(own, start.cut) for own in options]
        if len(options) == 1:
            return
        views, noise, usual = params.views, params.stats.noise, broad_load_prior(grid)
        order = np.random.default_rng(0).permutation(len(views))
        rank = [(views[k].branch < 0, not params.voltmeters[k]) for k in order]
        self._kept = kept = order[sorted(range(len(order)), key=rank.__getitem__)[:_MOST_READINGS]]
        meters = Meters(Network(grid, closed, start.cut), params.sensors)
        near = ReadingSensitivity(meters, *operating_point(meters.network, usual.mean, usual.mean))
        rerouting = Rerouting(near, np.flatnonzero((options != closed).any(0)))
        slope = np.hstack([near.by_input_of(kept) / noise[kept], rerouting.by_input])
        spreads = np.array([setting.spread for setting in params.settings])
        by_setting = slope[grid.layout.controls][params.moving] * spreads[:, None]
        root = np.vstack([_WIDER * (usual.factor.T @ slope), by_setting])
        joint, errors = root.T @ root, nuisance(params, near, usual, len(kept)).readings[:, kept]
        read = meters.read(near.x, near.y)
        ammeters = np.array([sensor.quantity.is_ammeter for sensor in params.sensors])
        idle = (ammeters & (read < noise))[kept]  # these have no derivative
        floor = errors.T @ errors + np.diag(np.where(idle, 1e6, _CURVED**2))
        switch, size = np.array([view.switch for view in views]), len(kept)
        means, covariances = [], []
        for own in options:
            entries, gain = rerouting.gain(own)
            mean = read + rerouting.value[entries] @ gain + np.append(1.0 * own - closed, 0)[switch]
            sign = np.where(ammeters & (mean < 0), -1, 1)
            mapped = np.vstack([np.eye(size), gain[:, kept] / noise[kept]]) * sign[kept]
            both = np.concatenate([np.arange(size), size + entries])
            means.append((sign * mean + params.stats.bias)[kept] / noise[kept])
            covariances.append(mapped.T @ joint[np.ix_(both, both)] @ mapped + floor)
        self._noise, self._meters, self._means = noise, meters, np.array(means)
        self._gaussians = [Gaussian.of(own) for own in covariances]
        self._rejection = rejection_cost(params.stats)[kept]

    def gains(self, values: Reals) -> Reals:
        """The log evidence (snapshots, topologies) over that of the start, with one gross error."""
        score = np.zeros((len(values), len(self.topologies)))
        if len(self.topologies) == 1:
            return score
        scaled = (self._meters.unwrap(values) / self._noise)[:, self._kept]
        for k, (mean, gaussian) in enumerate(zip(self._means, self._gaussians, strict=True)):
            _, weighted, evidence = gaussian.condition(scaled - mean)
            relief = 0.5 * weighted**2 / gaussian.diagonal.clip(min=1e-12) - self._rejection
            score[:, k] = evidence + relief.max(1).clip(min=0)
        return score - score[:, :1]
