"""Proposes the switches and branches whose loss would explain the outage indicators."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gridinv.errors import listing
from gridinv.inference.chain import PRIOR_SHARE
from gridinv.inference.hypotheses import Candidate, Hypothesis
from gridinv.inference.indicators import Indicators, SensorMap
from gridinv.inference.proposers.steps import FlowSteps
from gridinv.inference.scorer import RIVAL, Scorer
from gridinv.inference.screening import FEWEST_JUDGED
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.priors.loads import load_sizes
from gridinv.trained.parameters import ModelParameters

DOUBTFUL = 3.5
"""With log odds nearer to even than this, an outage is neither shown nor ruled out."""
_HOUSE_MW = 0.01
# Of the outages that the same snapshot points to, so many are scored.
_MOST_SCORED = 5


class Nested(NamedTuple):
    """Outages in the order of their size, and for every snapshot those that it points to."""

    topologies: list[Topology]
    near: Flags


class _Zone(NamedTuple):
    """What one outage cuts off.

    Attributes:
        size: How many nodes,
        dead: and which loads.
        zeroed: The sensors that then read zero: they are on a dead node, or feed only dead loads.
        idle: The cost of those loads' drawing nothing with the supply on.
        upstream: The `SensorMap.feeder_meters` above all of them, the nearest first.
    """

    size: int
    dead: Flags
    zeroed: Flags
    idle: float
    upstream: Indices


class _Weighed(NamedTuple):
    """An outage, with the most log odds that it could have in each snapshot."""

    candidate: Candidate
    size: int
    odds: Reals
    unlit: Reals


class OutageProposer:
    def __init__(self, sensors: SensorMap) -> None:
        self._at, self._params = sensors, sensors.params
        self._zone = lru_cache(maxsize=2048)(self._zone_of)

    @cached_property
    def _idle(self) -> Reals:
        """The cost of each load's drawing nothing. Plant may be off at any time."""
        grid = self._params.grid
        customer = np.unique(
            [f"{own.kind} {own.index}" for own in grid.loads], return_inverse=True
        )[1]
        size, ports = np.bincount(customer, load_sizes(grid)), np.bincount(customer)
        nats = (rates.IDLE_HOUSE.cost + np.log1p(size / _HOUSE_MW)) / ports
        return nats[customer] * [load.role == "demand" and load.power != 0 for load in grid.loads]

    def _zone_of(self, start: Topology, topology: Topology) -> _Zone:
        at = self._at
        feeding, below = at.feeding(start), at.downstream(start)
        lost = feeding.lost(topology)
        dead = lost[at.ports]
        cut, fed = below @ dead, below @ (feeding.live[at.ports] & ~dead)
        zeroed = (lost[at.nodes] & ~self._params.positions) | ((cut > 0) & (fed == 0))
        shown = dead & (below.T @ (zeroed & at.flows) > 0)
        first = np.array([own[0] for own in at.feeder_meters], dtype=int)
        upstream = np.flatnonzero((cut[first] > 0) & (cut[first] >= cut.max()))
        upstream = upstream[fed[first[upstream]].argsort()]
        return _Zone(int(lost.sum()), dead, zeroed, float(self._idle @ shown), upstream)

    @cached_property
    def blind(self) -> list[int]:
        """The switches whose opening cuts off some load, and makes no sensor read zero."""
        at, params = self._at, self._params
        closed = {*np.flatnonzero(at.normal.closed).tolist()} - {*params.priors.pinned}
        closed -= {view.switch for view in params.views}
        if not closed:
            return []
        telling = ~at.flows | (at.downstream(at.normal) @ self._idle > 0)
        zones = ((k, self._zone(at.normal, at.normal.opening(k))) for k in sorted(closed))
        return [k for k, zone in zones if zone.dead.any() and not (zone.zeroed & telling).any()]

    def __call__(self, scorer: Scorer, nested: list[Nested]) -> Iterator[Candidate]:
        """`nested` gets the outages that were passed over too, so that they can be named."""
        timed = scorer.observed.in_order and len(scorer.rows) >= FEWEST_JUDGED
        steps = FlowSteps(scorer) if timed else None
        leaders = list(scorer.leaders("outages", scorer.observed.suspected))
        # A transfer makes a flow zero too, so the outage may be all that has happened.
        plain: dict[Hypothesis, list[Indices]] = defaultdict(list)
        for parent, _, rows in (own for own in leaders if own[0].topology is None):
            plain[replace(parent, switchings=())].append(rows)
        leaders = [own for own in leaders if own[1] != self._at.normal or own[0].topology]
        leaders += [
            (key, self._at.normal, np.sort(np.concatenate(own))) for key, own in plain.items()
        ]
        groups = [self._metered(scorer, steps, *own) for own in leaders]
        if steps and self.blind and self._at.feeder_meters:
            groups += [
                self._unmetered(scorer, steps, *own) for own in scorer.leaders("falls", scorer.rows)
            ]
        for found in filter(None, groups):
            found.sort(key=lambda own: own.size)
            odds = np.array([own.odds for own in found])
            # A smaller outage can make a flow small too, so once meters are out the scores decide.
            unlit = np.array([own.unlit for own in found]) * (odds > -DOUBTFUL)
            near = (unlit > 0) & (unlit > unlit.max(0) - 1)
            near |= (odds > -DOUBTFUL) & (odds > odds.max(0) - RIVAL)
            nested.append(Nested([own.candidate.hypothesis.topology for own in found], near))  # type: ignore[misc]
            for own, wanted in zip(found, _evenly(near, _MOST_SCORED), strict=True):
                if wanted.any():
                    yield own.candidate._replace(rows=np.flatnonzero(wanted))

    def _metered(
        self,
        scorer: Scorer,
        steps: FlowSteps | None,
        parent: Hypothesis,
        start: Topology,
        rows: Indices,
    ) -> list[_Weighed]:
        """The switches upstream of the indicators or, where none will do, the branches."""
        at, seen, views = self._at, scorer.observed.indicators(rows), self._params.views
        live, idle = ~at.de_energised(start), at.downstream(start) @ self._idle
        dead, quiet, silent = (own.any(0) & live for own in (seen.dead, seen.quiet, seen.silent))
        telling = np.flatnonzero(dead | silent | (quiet & (idle > 0)))
        on = {views[k].branch for k in telling} - {-1}
        ends = np.array(
            [node for k in on for node in self._params.grid.branches[k].nodes], dtype=int
        )
        below = at.ports[at.downstream(start)[telling[at.flows[telling]]].indices]
        switches = at.feeding(start).upstream(np.concatenate([at.nodes[telling], ends, below]))[2]

        def weighed(
            topologies: list[Topology], rate: rates.Rate, rows: Indices, seen: Indicators
        ) -> list[_Weighed]:
            each = (
                self._weigh(scorer, steps, parent, start, parent.switched(own, rate), rows, seen)
                for own in topologies
            )
            return [own for own in each if own]

        pinned = {*self._params.priors.pinned}
        if parent.topology is None:  # a tie that opens again is an outage of the normal topology
            pinned |= {*np.flatnonzero(~at.normal.closed).tolist()}
        found = weighed(
            [start.opening(k) for k in switches if k not in pinned], rates.SWITCH_TRIP, rows, seen
        )
        left = ~np.any([own.odds[rows] > 0 for own in found] or [rows < 0], axis=0)
        rows, seen = rows[left], Indicators(*(own[left] for own in seen))
        many = seen.silent @ at.share * rates.SILENT_SITE.cost >= rates.LOST_LINK.cost
        plain = seen.dead.any(0) | seen.silent[many].any(0)
        plain |= seen.quiet.any(0) & (idle > rates.BRANCH_OUT.cost - DOUBTFUL)
        if (strong := np.flatnonzero(plain & live)).size:
            branches = {*at.feeding(start).upstream(at.nodes[strong])[1]}
            branches |= {views[k].branch for k in strong} - {-1}
            found += weighed(
                [start.cutting(k) for k in sorted(branches)], rates.BRANCH_OUT, rows, seen
            )
        return found

    def _weigh(
        self,
        scorer: Scorer,
        steps: FlowSteps | None,
        parent: Hypothesis,
        start: Topology,
        outage: Hypothesis,
        rows: Indices,
        seen: Indicators,
    ) -> _Weighed | None:
        assert outage.topology
        zone, stats = self._zone(start, outage.topology), self._params.stats
        dead, quiet, flowing, _, alive = (own[:, zone.zeroed] for own in seen)
        if alive.any(1).all():
            return None
        unlit = dead.sum(1) + scorer.observed.silence(seen.silent, zone.zeroed)
        possible = ~alive.any(1) & (dead.any(1) | ((quiet.any(1) | (unlit > 0)) & ~flowing.any(1)))
        if not possible.any():
            return None
        indicated, odds = np.full((2, len(scorer.rows)), -np.inf)
        indicated[rows[possible]], lit = 0, np.zeros(len(odds))
        lit[rows] = unlit
        if steps:
            self._add_steps(steps, start, zone, indicated, lit)
        zeros = quiet @ np.log1p(stats.spread.clip(max=1e3) / stats.noise)[zone.zeroed]
        by_flows = np.minimum(zeros / (PRIOR_SHARE if steps else 1), zone.idle)
        odds[rows] = by_flows + unlit + indicated[rows] - outage.switchings[-1].cost
        if not (odds > -DOUBTFUL).any():
            return None
        # Where meters are silent, the readings that are left may still show the outage plainly.
        ceiling = np.where(lit > 0, np.inf, zone.idle)
        return _Weighed(Candidate(outage, rows, parent, indicated, ceiling), zone.size, odds, lit)

    def _add_steps(
        self, steps: FlowSteps, start: Topology, zone: _Zone, indicated: Reals, unlit: Reals
    ) -> None:
        """Add to each run of possible snapshots what the steps at its ends say.

        Where its meters stay dead or silent, the run has not ended.
        """
        possible = indicated == 0
        edges = np.flatnonzero(np.diff(possible, prepend=False, append=False))
        off, on = edges - np.arange(len(edges)) % 2, edges - 1 + np.arange(len(edges)) % 2
        ends = np.flatnonzero((on >= 0) & (on < len(possible)))
        ends = ends[(unlit[off[ends]] == 0) | (unlit[on[ends]] < unlit[off[ends]])]
        said = np.full(len(edges), np.nan)
        for k in zone.upstream:
            if not len(ends := ends[np.isnan(said[ends])]):
                break
            meter = self._at.feeder_meters[k]
            below = self._at.downstream(start)[meter[:1]].indices
            said[ends] = steps.log_odds(meter, below, zone.dead, on[ends], off[ends])
        by_run = np.nan_to_num(said).reshape(-1, 2).sum(1)
        indicated[possible] = by_run.repeat(edges[1::2] - edges[::2])

    def _unmetered(
        self, scorer: Scorer, steps: FlowSteps, parent: Hypothesis, start: Topology, rows: Indices
    ) -> list[_Weighed]:
        """From a sudden fall of one feeder's flow to its next sudden rise.

        A large customer that stops looks the same, so such an outage is never more than suspected.
        """
        at, found, rate = self._at, [], rates.SWITCH_TRIP
        if start != at.normal or not (sudden := steps.sudden(at.feeder_meters)).any():
            return []
        below = at.downstream(start)[[own[0] for own in at.feeder_meters]]
        apart, inside = (below @ below.T).toarray() == 0, np.isin(scorer.rows, rows)
        for k in self.blind:
            zone = self._zone(start, start.opening(k))
            if not len(zone.upstream):
                continue
            j = zone.upstream[0]
            own, indicated = sudden[:, j], np.full(len(inside), -np.inf)
            falls = np.flatnonzero((own < 0) & ~(sudden[:, apart[j]] < 0).any(1))
            rises, sizes = np.flatnonzero(own > 0), np.abs(own[own != 0])
            for fall in falls[np.argsort(own[falls])[:_MOST_SCORED]].tolist():
                rise = rises[rises > fall][:1]
                on, off = np.append(fall, rise + 1), np.append(fall + 1, rise)
                said = steps.log_odds(at.feeder_meters[j], below[[j]].indices, zone.dead, on, off)
                # Of all the snapshots that it could have begun in, this one was picked. And if
                # there are other steps as large, they are the loads' habit.
                habit = max((sizes > -own[fall] / 2).sum() - len(on), 0)
                odds = np.nansum(said) - np.log(rate.lasts) * (1 + habit)
                indicated[fall + 1 : rise[0] + 1 if len(rise) else None] = min(odds, rate.cost + 1)
            indicated[~inside] = -np.inf
            if (indicated > rate.cost - DOUBTFUL).any():
                outage = parent.switched(start.opening(k), rate)
                candidate = Candidate(outage, rows, parent, indicated, rate.cost + 1 - indicated)
                found.append(_Weighed(candidate, zone.size, indicated - rate.cost, 0.0 * inside))
        return found


def _evenly(marked: Flags, most: int) -> Flags:
    """At most so many of the marks in each column, evenly from the first to the last."""
    rank, total = marked.cumsum(0) - 1, marked.sum(0)
    step = np.maximum((total - 1) / (most - 1), 1)
    return marked & (np.rint(np.rint(rank / step) * step) == rank)


def blind_spots(params: ModelParameters) -> tuple[str, ...]:
    """A note on the switches whose opening no sensor would show for certain."""
    names = [params.grid.switches[k].name for k in OutageProposer(SensorMap(params)).blind]
    note = (
        f"No sensor lies behind {len(names)} switch{'es' * (len(names) > 1)}: "
        f"{listing(map(repr, names), 3)}. If one opens, "
        "that shows only as a fall of the load, and may be missed."
    )
    return (note,) if names else ()
