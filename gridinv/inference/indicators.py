"""Outage indicators: voltmeters that read nothing, flows of zero, and meters that fall silent.

Engines take the zero flows as readings. What the others say for a topology goes into its prior:
each counts for as many nats as it would be unlikely with the supply on.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.inference.screening import DEAD_PU, FEWEST_JUDGED, Reason, Screened
from gridinv.physics.arrays import Flags, Indices, Reals, set_cells
from gridinv.physics.operation.feeding import Feeding
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.trained.parameters import ModelParameters

# A flow within this many σ of zero may be none.
_QUIET = 4.0
# Gaps of a snapshot or two are not looked into if this share of the snapshots has one.
_COMMON_GAPS = 0.15


class SensorMap:
    """Where one model's sensors lie, and which loads are downstream of each."""

    def __init__(self, params: ModelParameters) -> None:
        self.params, self._grid = params, params.grid
        self.flows = np.array([sensor.quantity.is_flow for sensor in params.sensors])
        self.active = self.flows & [own.quantity.part != "imaginary" for own in params.sensors]
        self.angles = np.array([sensor.quantity.is_angle for sensor in params.sensors])
        self.quiet_below = _QUIET * params.stats.noise * self.flows
        # A reactive power passes through zero every day, so it counts only if nothing else can.
        self.telling_below = self.quiet_below * (self.active | ~self.active.any())
        self.feeding = lru_cache(maxsize=16)(lambda topology: Feeding(self._grid, topology))
        self.downstream = lru_cache(maxsize=16)(self._downstream)
        self.normal = params.priors.domains[0].topology

    @cached_property
    def nodes(self) -> Indices:
        return np.array([view.node for view in self.params.views])

    @cached_property
    def ports(self) -> Indices:
        return np.array([load.port[0] for load in self._grid.loads], dtype=int)

    @cached_property
    def feeder_meters(self) -> list[Indices]:
        """The phases of each meter of an active power or a current that is no single load's."""
        meters: dict[tuple, list[int]] = {}
        for k, (own, view) in enumerate(zip(self.params.sensors, self.params.views, strict=True)):
            if self.active[k] and not view.loads:
                place = own.measurement_type, own.element_type, own.element, own.side
                meters.setdefault(place, []).append(k)
        return [np.array(own) for own in meters.values()]

    @cached_property
    def share(self) -> Reals:
        """Each sensor's of its bus, among the voltmeters or among the others."""
        site = 2 * self.params.sites + self.params.voltmeters
        return ~self.params.positions / np.bincount(site)[site]

    @cached_property
    def witness(self) -> Indices:
        """For each sensor that is on no branch: a voltmeter at its bus, or −1."""
        sites, voltmeters = self.params.sites, np.flatnonzero(self.params.voltmeters)
        at_site = np.full(sites.max() + 1, -1)
        at_site[sites[voltmeters]] = voltmeters
        return np.where([view.branch < 0 for view in self.params.views], at_site[sites], -1)

    def de_energised(self, topology: Topology) -> Flags:
        """The sensors that have no supply."""
        return ~self.feeding(topology).live[self.nodes] & ~self.params.positions

    def _downstream(self, topology: Topology) -> sparse.csr_array:
        """(sensors, loads): those whose power passes each meter."""
        views, feeding, grid = self.params.views, self.feeding(topology), self._grid
        branches = {view.branch for view in views} - {-1}
        below = {k: np.flatnonzero(feeding.lost(topology.cutting(k))[self.ports]) for k in branches}
        fed = {grid.nodes[k].bus for source in grid.sources for k in source.nodes}
        rows = []
        for view, is_flow in zip(views, self.flows, strict=True):
            at_source = is_flow and not view.loads and grid.nodes[view.node].bus in fed
            own = np.arange(len(self.ports)) if at_source else [k for k, _ in view.loads]
            rows.append(below.get(view.branch, own))
        ends = np.cumsum([0, *map(len, rows)])
        parts = np.ones(ends[-1]), np.concatenate(rows).astype(int), ends
        return sparse.csr_array(parts, (len(rows), len(self.ports)))


class Indicators(NamedTuple):
    """Masks (snapshots, sensors).

    Attributes:
        dead: The nats of a voltmeter that reads no voltage.
        quiet, flowing: A flow is about zero; an active power or a current plainly is not.
        silent, alive: A meter that is expected gives no reading; a voltmeter shows a supply.
    """

    dead: Reals
    quiet: Flags
    flowing: Flags
    silent: Flags
    alive: Flags


class Observed:
    """What the screen kept from the engines in one batch, and what that says of the supply.

    Args:
        values: The readings before the screen.

    Attributes:
        wild: The flows beyond the range of the filed loads, with NaN elsewhere, if there are any.
        suspected: The snapshots with an indicator that no voltmeter beside it refutes.
    """

    def __init__(self, sensors: SensorMap, values: Reals, screened: Screened) -> None:
        self.sensors, self.params, self.in_order = sensors, sensors.params, screened.in_order
        self._values, self._kept = values, screened.kept
        self._dead, self._absent = screened.mask(Reason.DEAD), screened.mask(Reason.ABSENT)
        self.wild: Reals | None = None
        if (wild := screened.mask(Reason.RANGE)) is not None:
            self.wild = np.where(wild & ~self.params.voltmeters, values, np.nan)
        self._silent = None
        if np.isnan(values.sum()):
            self._silent = np.isnan(values)
            self._silent &= ~self._silent.all(1, keepdims=True)  # such a snapshot has no estimate
            if self.in_order and len(values) >= FEWEST_JUDGED:
                self._silent &= ~_usual_gaps(self._silent)
        if self._absent is not None:
            self._absent &= ~screened.never_heard & ~np.isnan(self._kept).all(1, keepdims=True)
        self.suspected = self._suspected()
        self.any = len(self.suspected) > 0

    @property
    def with_dead_voltmeters(self) -> Indices:
        return np.flatnonzero([] if self._dead is None else self._dead.any(1))

    def _suspected(self) -> Indices:
        at, kept = self.sensors, self._kept
        signs = (kept < at.telling_below) & (kept > -at.telling_below)
        rows, sensors = set_cells(signs if self._silent is None else signs | self._silent)
        if len(rows):
            witness, weight = at.witness[sensors], np.where(at.active, 1.0, at.share)[sensors]
            refuted = (witness >= 0) & (kept[rows, witness] >= DEAD_PU)
            rows = np.flatnonzero(np.bincount(rows, weight * ~refuted) > 0.99)
        for mask in (self._dead, self._absent):
            rows = rows if mask is None else np.union1d(rows, np.flatnonzero(mask.any(1)))
        return rows

    def indicators(self, rows: Indices) -> Indicators:
        at, voltmeters, kept = self.sensors, self.params.voltmeters, self._kept[rows]
        dead, quiet = np.zeros(kept.shape), np.abs(kept) < at.quiet_below
        for mask, rate in ((self._dead, rates.DEAD_VOLTMETER), (self._absent, rates.ABSENT_METER)):
            if mask is not None:
                dead += (mask[rows] & voltmeters) * rate.cost * at.share
        silent = np.zeros_like(quiet) if self._silent is None else self._silent[rows]
        alive = voltmeters & (self._values[rows] >= DEAD_PU)  # even if its column is at fault
        return Indicators(dead, quiet, at.active & ~quiet & ~np.isnan(kept), silent, alive)

    def silence(self, silent: Flags, zone: Flags) -> Reals:
        """The nats of the silent sites in a zone. The others show how common silence is now."""
        share = self.sensors.share
        sites = silent[:, zone] @ share[zone]
        rows = np.flatnonzero(sites)
        outside = silent[rows] @ (share * ~zone)
        chance = (outside + 1) / (share[~zone].sum() + 1 / rates.SILENT_SITE.chance)
        sites[rows] *= -np.log(np.maximum(chance, rates.SILENT_SITE.chance))
        return np.minimum(sites, rates.LOST_LINK.cost)

    def explained(self, rows: Indices, topology: Topology) -> Reals:
        """The nats of the dead and silent meters that a topology accounts for."""
        zone = self.sensors.de_energised(topology) & ~self.sensors.de_energised(self.sensors.normal)
        if not zone.any():
            return np.zeros(len(rows))
        own = self.indicators(rows)
        return own.dead[:, zone].sum(1) + self.silence(own.silent, zone)

    def without_supply(self, values: Reals, rows: Indices, topology: Topology) -> Reals:
        """The readings with the zeros of de-energised meters put back. Those have no angle."""
        if not (zone := self.sensors.de_energised(topology)).any():
            return values
        values = np.where(self.sensors.angles & zone, np.nan, values)
        for mask in (self._dead, self._absent):
            values = values if mask is None else np.where(mask[rows] & zone, 0, values)
        return values

    def unexplained(self, rows: Indices, topology: Topology) -> Flags:
        """The snapshots with a dead voltmeter on a live bus, and no live one downstream of it."""
        if self._dead is None:
            return np.zeros(len(rows), dtype=bool)
        at, alive = self.sensors, self.indicators(rows).alive
        dead = self._dead[rows] & ~at.de_energised(topology)
        unexplained = np.asarray(dead.any(1))
        for pattern in np.unique(alive[unexplained], axis=0):
            own = np.flatnonzero(unexplained & (alive == pattern).all(1))
            fed = np.isin(at.nodes, list(at.feeding(topology).upstream(at.nodes[pattern])[0]))
            unexplained[own] = (dead[own] & ~fed).any(1)
        return unexplained


def _usual_gaps(gaps: Flags) -> Flags:
    """Those of a sensor that is never heard, and short ones where such gaps are common."""
    three = gaps[2:] & gaps[1:-1] & gaps[:-2]
    short = gaps.copy()
    for k in range(3):
        short[k : len(three) + k] &= ~three
    common = np.count_nonzero(short.any(1)) > _COMMON_GAPS * len(gaps)
    return (short & common) | gaps.all(0)
