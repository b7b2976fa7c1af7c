"""Which outages the signs point to, and how strongly."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gridinv.inference.screening import FEWEST_JUDGED
from gridinv.inference.search.signs import ALL_SILENT, SILENT, Sensing, Signs, silence
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors.loads import load_sizes
from gridinv.trained.parameters import ModelParameters

# −log of the chance, in a snapshot, that a given switch has tripped, or that a branch is out,
TRIP, BREAK = 9.0, 11.0
# and that a house draws nothing. A larger load is idle more seldom.
_IDLE, _HOUSE_MW, _LARGER = 2.5, 0.01, 1.2
# An outage lasts and a flow's zero crossing does not, so the snapshots on either side count too.
_NEIGHBOUR = 0.7
# The load that an outage cuts is known to this share. A step counts for at most so many nats.
_LOAD_CUT, _MOST_BY_STEP = 0.25, 12.0
# Where plant can cancel the demand, an outage needs so many nats more, and is doubted only so far.
_CANCELLING, _DOUBTFUL_WITH_PLANT = 2.5, -0.5
# They count double in a run of this many snapshots, and more in a shorter one.
_BRIEF = 3
DOUBTFUL = -3.5
"""With log odds between this and 0, an outage is neither taken nor ruled out."""


class Candidate(NamedTuple):
    """An outage, with the log odds that the signs give it in each snapshot.

    Attributes:
        lost: The nodes that it cuts off.
        prior: Its log prior probability, with what the signs add that no engine sees.
        silent: The snapshots in which its sensors are silent.
        unlit: The part of the odds that comes from meters that are dead or silent,
        lent: and the part of the prior that the flows of the snapshots on either side lend it.
    """

    state: Topology
    lost: Flags
    odds: Reals
    prior: Reals
    silent: Flags
    unlit: Reals
    lent: Reals


class Timeline(NamedTuple):
    """Where some snapshots stand among those of a batch that is in time order.

    Attributes:
        rows: Their places, rising.
        p: Each load's estimated power in all of the batch, with the supply taken to be on.
        values: All its readings.
        carried: Room for what is worked out of each of `Sensing.trunks`.
    """

    rows: Indices
    p: Reals
    values: Reals
    carried: dict[int, tuple[Reals, float]]


class _Effect(NamedTuple):
    """Of an outage.

    Attributes:
        zeroed: The sensors that then read zero: they are on a dead node, or feed only dead loads.
        idle: −log of the chance that those flows would be zero anyway.
        carriers: Those of `Sensing.trunks` that the dead loads are behind, the nearest first.
        cancels: It cuts off plant as well as demand, so that its flow often passes through zero.
    """

    lost: Flags
    zeroed: Flags
    idle: float
    carriers: Indices
    cancels: bool


class Outages:
    """The outages that one model's readings could show."""

    def __init__(self, params: ModelParameters) -> None:
        self._params, self._grid, self.sensing = params, params.grid, Sensing(params)
        self._effect = lru_cache(maxsize=2048)(self._effect_of)

    @cached_property
    def _idle(self) -> Reals:
        """−log of the chance that each load draws nothing. Plant may be off at any time."""
        loads, sizes = self._grid.loads, load_sizes(self._grid)
        customer = np.unique([f"{own.kind} {own.index}" for own in loads], return_inverse=True)[1]
        size, ports = np.bincount(customer, sizes), np.bincount(customer)
        nats = (_IDLE + _LARGER * np.log1p(size / _HOUSE_MW)) / ports
        return nats[customer] * [load.role == "demand" and load.power != 0 for load in loads]

    def _effect_of(self, start: Topology, state: Topology) -> _Effect:
        at = self.sensing
        feeding, behind = at.feeding(start), at.reach(start).behind
        lost = feeding.lost(state)
        dead = lost[at.ports]
        cut, fed = behind @ dead, behind @ (feeding.live[at.ports] & ~dead)
        zeroed = (lost[at.nodes] & ~self._params.positions) | ((cut > 0) & (fed == 0))
        shown = dead & (behind.T @ (zeroed & at.flows) > 0)
        first = np.array([own[0] for own in at.trunks], dtype=int)
        carriers = np.flatnonzero((cut[first] > 0) & (cut[first] >= cut.max()))
        carriers = carriers[fed[first[carriers]].argsort()]
        cancels = bool((self._idle[shown] == 0).any() and zeroed[at.flows].any())
        return _Effect(lost, zeroed, float(self._idle @ shown), carriers, cancels)

    @cached_property
    def blind(self) -> list[tuple[int, Flags]]:
        """The switches whose opening makes no sensor read zero, with the loads that it cuts off."""
        at, reported = self.sensing, {view.switch for view in self._params.views}
        closed = (
            {*np.flatnonzero(at.normal.closed).tolist()} - {*self._params.priors.pinned} - reported
        )
        effects = ((k, self._effect(at.normal, at.normal.opening(k))) for k in sorted(closed))
        idle = at.reach(at.normal).idle
        found = ((k, own.lost[at.ports]) for k, own in effects if not (own.zeroed & ~idle).any())
        return [(k, dead) for k, dead in found if dead.any()]

    @cached_property
    def above_blind(self) -> list[Indices]:
        """Those of `Sensing.trunks` that such a switch lies behind."""
        at = self.sensing
        unwatched = np.any([dead for _, dead in self.blind] or [at.ports < 0], axis=0)
        above = at.reach(at.normal).behind @ unwatched > 0
        return [own for own in at.trunks if above[own[0]]]

    @cached_property
    def apart(self) -> Flags:
        """Whether each two of those have no load in common."""
        behind = self.sensing.reach(self.sensing.normal).behind
        behind = behind[[own[0] for own in self.above_blind]]
        return (behind @ behind.T).toarray() == 0

    def candidates(self, signs: Signs, start: Topology, line: Timeline | None) -> list[Candidate]:
        """The switches whose opening the signs make worth a look, or failing those the branches."""
        at = self.sensing
        lit, behind = ~at.dark(start), at.reach(start).behind
        flows, dead = ((signs.quiet + signs.exact) * lit).clip(min=0), signs.dead * lit
        silent = signs.silent * lit
        upper = flows.sum(1) + dead.sum(1) + silent.sum(1)
        upper += (line is not None) * _MOST_BY_STEP * (upper > 1)
        telling = (flows + dead + silent)[upper > TRIP + DOUBTFUL].any(0)
        if not telling.any():
            return []
        feeding, views = at.feeding(start), self._params.views
        on = {views[k].branch for k in np.flatnonzero(telling)} - {-1}
        ends = np.array([node for k in on for node in self._grid.branches[k].nodes], dtype=int)
        below = at.ports[behind.T @ (at.flows & telling) > 0]
        switches = feeding.upstream(np.concatenate([at.nodes[telling], ends, below]))[2]
        states = [start.opening(k) for k in switches if k not in self._params.priors.pinned]
        found = self._weigh(signs, start, states, TRIP, line)
        left = ~np.any([own.odds > 0 for own in found] or [upper < 0], axis=0)
        carries_much = behind @ self._idle > BREAK + DOUBTFUL
        strong = (dead[left] > 0).any(0) | ((flows[left] > 0).any(0) & carries_much)
        strong |= (silent[left & (silent.sum(1) >= ALL_SILENT)] > 0).any(0)
        if strong.any():
            branches = {*feeding.upstream(at.nodes[strong])[1]}
            branches |= {views[k].branch for k in np.flatnonzero(strong)} - {-1}
            states = [start.cutting(k) for k in sorted(branches)]
            for own in self._weigh(signs, start, states, BREAK, line):
                found.append(own._replace(odds=np.where(left, own.odds, -np.inf)))
        return found

    def _weigh(
        self,
        signs: Signs,
        start: Topology,
        states: list[Topology],
        cost: float,
        line: Timeline | None,
    ) -> list[Candidate]:
        found = []
        for state in states:
            effect = self._effect(start, state)
            quiet, exact, dead, _, alive, flowing = (own[:, effect.zeroed] for own in signs)
            if alive.any(1).all():
                continue
            quiet, exact, dead = quiet.sum(1), exact.sum(1), dead.sum(1)
            unheard = silence(signs, effect.zeroed)
            unlit = dead + unheard
            possible = (dead > 0) | ((quiet + exact + unheard > 0) & ~flowing.any(1))
            possible &= ~alive.any(1)
            if not possible.any():
                continue
            lent: Reals = np.zeros(len(quiet))
            step: Reals = np.zeros(len(quiet))
            if line is not None:
                lent, step = self._by_time(effect, start, line, possible, quiet + exact, unlit)
            step, lent = np.where(dead > 0, step.clip(min=0), step), lent * (dead == 0)
            cancels = effect.cancels & (unheard < 2 * SILENT)  # plant does not silence two sites
            step = np.where(cancels, np.minimum(step, step / 2), step)  # clouds make steps too
            odds = (quiet + exact + lent).clip(max=effect.idle) + unlit + step - cost
            if effect.cancels:
                rows = np.flatnonzero(possible) if line is None else line.rows[possible]
                run = np.cumsum(np.diff(rows, prepend=-2) > (line is not None))
                brief = 1 + _BRIEF / np.bincount(run)[run]
                odds[possible] -= _CANCELLING * brief * cancels[possible]
                possible &= ~cancels | (odds > _DOUBTFUL_WITH_PLANT)
            if (odds[possible] > DOUBTFUL).any():
                prior = (exact + lent).clip(max=effect.idle) + step - cost
                lent = lent.clip(max=effect.idle)
                odds = np.where(possible, odds, -np.inf)
                found.append(Candidate(state, effect.lost, odds, prior, unheard > 0, unlit, lent))
        return found

    def _by_time(
        self,
        effect: _Effect,
        start: Topology,
        line: Timeline,
        possible: Flags,
        nats: Reals,
        unlit: Reals,
    ) -> tuple[Reals, Reals]:
        """What the neighbours lend each snapshot, and what the steps say at the ends of its run.

        A run that a meter saw begin or end is judged by that: the load steps when the supply goes.
        Where its meters stay dead or silent, the run has not ended.
        """
        own, at = np.flatnonzero(possible), self.sensing
        behind, dead, flows = at.reach(start).behind, effect.lost[at.ports], line.carried
        lent, step = np.zeros((2, len(possible)))
        dark = np.zeros(len(line.p))
        dark[line.rows] = unlit
        for run in np.split(own, np.flatnonzero(np.diff(line.rows[own]) > 1) + 1):
            first, last, found = *line.rows[run[[0, -1]]], []
            for outside, inside in ((first - 1, first), (last + 1, last)):
                if not 0 <= outside < len(line.p) >= FEWEST_JUDGED:
                    continue
                if 0 < dark[inside] <= dark[outside]:
                    continue
                for k in effect.carriers:
                    if k not in flows:
                        flows[k] = _carried(line, at.trunks[k], behind[at.trunks[k][:1]].indices)
                    total, usual = flows[k]
                    fall, cut = total[outside] - total[inside], line.p[outside, dead].sum()
                    if np.isnan(fall + cut + usual):
                        continue
                    width = np.hypot(usual, _LOAD_CUT * cut)
                    found.append(_student(fall - cut, width) - _student(fall, usual))
                    break
            if found:
                step[run] = np.clip(sum(found), -_MOST_BY_STEP, _MOST_BY_STEP)
            if not found or step[run[0]] > 0:
                given = _NEIGHBOUR * nats[run].clip(min=0)
                lent[run] = (np.append(0, given[:-1]) + np.append(given[1:], 0)).clip(max=2 * given)
        return lent, step


def _carried(line: Timeline, sensors: Indices, loads: Indices) -> tuple[Reals, float]:
    """The power into some loads by the sum of some readings, and its usual step."""
    read, drawn = line.values[:, sensors].sum(1), line.p[:, loads].sum(1)
    both = ~np.isnan(read + drawn)
    total = read * (drawn[both] @ read[both]) / (read[both] @ read[both] + 1e-30)
    steps = np.abs(np.diff(total[~np.isnan(total)]))
    return total, np.quantile(steps, 0.8) / 1.3 + 1e-12 if len(steps) else np.nan


def _student(value: float, scale: float) -> float:
    """The log density of Student's t with five degrees of freedom, up to a constant."""
    return float(-3 * np.log1p((value / scale) ** 2 / 5) - np.log(scale))
