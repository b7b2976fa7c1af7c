"""The signs of an outage in single readings, before any estimate.

An outage makes the voltmeters behind it read nothing, the flows into it zero, and its meters fall
silent. Each of those counts for as many nats as it would be unlikely with the supply on.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.inference.supply import DEAD_PU
from gridinv.physics.arrays import Flags, Indices, Reals, set_cells
from gridinv.physics.operation.feeding import Feeding
from gridinv.physics.topology import Topology
from gridinv.priors.loads import load_sizes
from gridinv.trained.parameters import ModelParameters

# −log of the chance that a working voltmeter reads nothing on a live bus,
_DEAD_METER = 16.0
# that a site's meter is silent, and that any number of them are,
SILENT, ALL_SILENT = 3.0, 7.0
# and that a flow reads exactly zero.
_EXACTLY = 2.5
# Silence in a zone says nothing if this share of the sensors outside it are silent too.
_SILENT_ELSEWHERE = 0.1
# Short gaps are common if this share of the snapshots has one.
_COMMON_GAPS = 0.15
# A flow within this many σ of zero may be none.
_QUIET = 4.0
# The share of the time that is night, and a demand's mean and spread then, in its usual spreads.
_NIGHT, _NIGHT_MEAN, _NIGHT_SPREAD = 0.3, 0.2, 0.16


class Signs(NamedTuple):
    """What each reading says for an outage that would make it zero, (snapshots, sensors).

    Attributes:
        quiet: The nats of a flow that is about zero, by its usual spread alone,
        exact: and what it adds by being exactly zero.
        dead, silent: Those of a voltmeter that reads nothing, and of a reading that is missing.
        alive: A voltmeter shows a supply,
        flowing: or an active power or a current is plainly not zero.
    """

    quiet: Reals
    exact: Reals
    dead: Reals
    silent: Reals
    alive: Flags
    flowing: Flags


class Reach(NamedTuple):
    """What the sensors see in one state.

    Attributes:
        behind: (sensors, loads): those whose power passes each meter.
        idle: The meters that no demand passes, so that a zero is no surprise.
        height: The log density of a zero under the noise, over that with the supply on.
    """

    behind: sparse.csr_array
    idle: Flags
    height: Reals


class Sensing:
    """One model's sensors, as witnesses of the supply."""

    def __init__(self, params: ModelParameters) -> None:
        self._params, self._grid = params, params.grid
        self.flows = np.array([sensor.quantity.is_flow for sensor in params.sensors])
        self._active = self.flows & [own.quantity.part != "imaginary" for own in params.sensors]
        self.quiet_below = _QUIET * params.stats.noise * self.flows
        self.feeding = lru_cache(maxsize=16)(lambda state: Feeding(self._grid, state))
        self.reach = lru_cache(maxsize=16)(self._reach)
        self.normal = params.priors.domains[0].topology

    @cached_property
    def nodes(self) -> Indices:
        return np.array([view.node for view in self._params.views])

    @cached_property
    def ports(self) -> Indices:
        return np.array([load.port[0] for load in self._grid.loads], dtype=int)

    @cached_property
    def trunks(self) -> list[Indices]:
        """The phases of each meter of an active power or a current that is no single load's."""
        meters: dict[tuple, list[int]] = {}
        for k, (own, view) in enumerate(zip(self._params.sensors, self._params.views, strict=True)):
            if self._active[k] and not view.loads:
                place = own.measurement_type, own.element_type, own.element, own.side
                meters.setdefault(place, []).append(k)
        return [np.array(own) for own in meters.values()]

    @cached_property
    def sites(self) -> Indices:
        """A number for each sensor's bus."""
        return np.unique([str(self._grid.nodes[k].bus) for k in self.nodes], return_inverse=True)[1]

    @cached_property
    def share(self) -> Reals:
        """Each sensor's of its bus, among the voltmeters or among the others."""
        site = 2 * self.sites + self._params.voltmeters
        return ~self._params.positions / np.bincount(site)[site]

    def _reach(self, state: Topology) -> Reach:
        params, feeding, loads = self._params, self.feeding(state), self._grid.loads
        branches = {view.branch for view in params.views} - {-1}
        lost = {k: feeding.lost(state.cutting(k)) for k in branches}
        rows = [
            np.flatnonzero(lost[own.branch][self.ports]) if own.branch >= 0 else self._at(k)
            for k, own in enumerate(params.views)
        ]
        counts = np.array([len(own) for own in rows])
        places = np.repeat(np.arange(len(rows)), counts), np.concatenate(rows)
        behind = sparse.csr_array(
            (np.ones(counts.sum()), np.array(places, dtype=int)), (len(rows), len(loads))
        )
        size = load_sizes(self._grid)
        demand = behind @ (size * [own.role == "demand" and own.power != 0 for own in loads])
        radial = np.array([view.branch < 0 or lost[view.branch].any() for view in params.views])
        share = np.where(radial, demand / (behind @ size + 1e-12), 1)
        spread = params.stats.spread.clip(max=1e3 * params.stats.noise) / params.stats.noise
        usual = _density(params.stats.typical / params.stats.noise, spread)
        night = _density(_NIGHT_MEAN * share * spread, _NIGHT_SPREAD * share * spread)
        return Reach(behind, self.flows & (share == 0), -np.log(usual + _NIGHT * (night - usual)))

    def _at(self, sensor: int) -> list[int]:
        """The loads of a sensor that is on no branch. All count as behind one at a source."""
        view = self._params.views[sensor]
        if self.flows[sensor] and not view.loads and self._at_source[view.node]:
            return list(range(len(self.ports)))
        return [k for k, _ in view.loads]

    @cached_property
    def _at_source(self) -> Flags:
        buses = {self._grid.nodes[k].bus for source in self._grid.sources for k in source.nodes}
        return np.array([node.bus in buses for node in self._grid.nodes])

    def suspected(self, values: Reals, dead: Flags | None, absent: Flags) -> Indices:
        """The snapshots that have any sign, with no live voltmeter beside it to refute it."""
        signs = (values < self._telling_below) & (values > -self._telling_below)
        if np.isnan(values.sum()):
            signs |= np.isnan(values) & ~absent
        rows, sensors = set_cells(signs)
        if len(rows):
            witness = self._witness[sensors]
            refuted = (witness >= 0) & (values[rows, witness] >= DEAD_PU)
            rows = np.flatnonzero(np.bincount(rows, self._weight[sensors] * ~refuted) > 0.99)
        return rows if dead is None else np.union1d(rows, np.flatnonzero(dead.any(1)))

    @cached_property
    def _telling_below(self) -> Reals:
        """A reactive power passes through zero every day, so it counts only by itself."""
        return self.quiet_below * (self._active | ~self._active.any())

    @cached_property
    def _weight(self) -> Reals:
        return np.where(self._active, 1.0, self.share)

    @cached_property
    def _witness(self) -> Indices:
        """For each sensor that is on no branch: a voltmeter at its bus, or −1."""
        voltmeters, witness = np.flatnonzero(self._params.voltmeters), np.full(len(self.sites), -1)
        at_site = dict(zip(self.sites[voltmeters].tolist(), voltmeters.tolist(), strict=True))
        for k, view in enumerate(self._params.views):
            if view.branch < 0:
                witness[k] = at_site.get(int(self.sites[k]), -1)
        return witness

    def signs(self, values: Reals, dead: Flags, absent: Flags, state: Topology) -> Signs:
        """`absent` marks the readings whose lack says nothing of the supply."""
        reach, small = self.reach(state), np.abs(values) < self.quiet_below
        quiet = small & ~reach.idle
        return Signs(
            quiet
            * (reach.height - 0.5 * np.where(quiet, values / self._params.stats.noise, 0) ** 2),
            (quiet & (values == 0)) * _EXACTLY * self.share,
            dead * _DEAD_METER * self.share,
            (np.isnan(values) & ~dead & ~absent) * SILENT * self.share,
            self._params.voltmeters & (values >= DEAD_PU),
            self._active & ~small & ~np.isnan(values),
        )

    def credit(self, signs: Signs, state: Topology) -> Reals:
        """The log probability in a state of the signs that no engine sees, up to a constant."""
        dark = self.dark(state)
        return silence(signs, dark & ~self.dark(self.normal)) - signs.dead[:, ~dark].sum(1)

    def dark(self, state: Topology) -> Flags:
        """The sensors that have no supply in a state."""
        return ~self.feeding(state).live[self.nodes] & ~self._params.positions

    def unexplained(self, signs: Signs, state: Topology) -> Flags:
        """The snapshots with a dead voltmeter on a live bus, and no live one behind it.

        And those in which next to nothing is heard but dead voltmeters, as when a logger restarts.
        """
        dead = (signs.dead > 0) & ~self.dark(state)
        doubt = dead.sum(1) > 0
        for pattern in np.unique(signs.alive[doubt], axis=0):
            own = np.flatnonzero(doubt & (signs.alive == pattern).all(1))
            fed = np.isin(self.nodes, list(self.feeding(state).upstream(self.nodes[pattern])[0]))
            doubt[own] = (dead[own] & ~fed).any(1)
        unheard = (signs.silent > 0).mean(1) > 0.5
        return doubt | (unheard & ~(signs.alive | signs.flowing).any(1))


def uninformative(values: Reals) -> Flags:
    """The gaps, in readings that are in time order, that say nothing of the supply.

    They are those of a sensor that is never heard, and short ones where such gaps are common.
    """
    gaps = np.isnan(values)
    three = gaps[2:] & gaps[1:-1] & gaps[:-2]
    short = gaps.copy()
    for k in range(3):
        short[k : len(three) + k] &= ~three
    common = np.count_nonzero(short.any(1)) > _COMMON_GAPS * len(gaps)
    return (short & common) | gaps.all(0)


def silence(signs: Signs, zone: Flags) -> Reals:
    """The nats that the silent ones among some sensors give to an outage there."""
    elsewhere = np.count_nonzero(signs.silent[:, ~zone], axis=1) > _SILENT_ELSEWHERE * (~zone).sum()
    return signs.silent[:, zone].sum(1).clip(max=ALL_SILENT) * ~elsewhere


def _density(mean: Reals, spread: Reals) -> Reals:
    """Of a zero, over that under unit noise alone. The tails are heavier than a Gaussian's."""
    spread = np.hypot(spread, 1)
    return np.exp(-0.5 * (mean / spread).clip(-2, 2) ** 2) / spread
