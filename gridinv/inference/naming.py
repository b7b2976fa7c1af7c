"""The topologies that the search found, as domains: each with those that explain as much."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gridinv.inference.averaging import Average
from gridinv.inference.posterior import Posterior
from gridinv.inference.proposers.outages import Nested
from gridinv.inference.proposers.switching import Neighbours
from gridinv.inference.scorer import RIVAL, Scorer
from gridinv.physics.topology import Topology
from gridinv.priors.domains import Domain, lone_domain

# An open point within so many nats of the leader is named with it.
_AS_LIKELY = 1.5

Alike = dict[int, tuple[Topology, ...]]
"""By snapshot."""


def alike_outages(scorer: Scorer, average: Average, nested: Sequence[Nested]) -> Alike:
    """An outage that was not scored takes the better odds of those next to it in size."""
    alike: Alike = {}
    state, odds = average.answer.state, average.behind.copy()
    odds[scorer.rows, scorer.leader] = 0
    for topologies, near in nested:
        known = np.full(near.shape, np.nan)
        for entry, own in zip(scorer.entries, odds.T, strict=True):
            if entry.hypothesis.topology in topologies:
                k = topologies.index(entry.hypothesis.topology)
                known[k] = np.fmax(known[k], np.where(np.isnan(entry.evidence), np.nan, own))
        leading = np.array([own in topologies for own in scorer.topologies])[state]
        leading &= ~np.isnan(known).all(0)  # a trained topology may lead
        for row in np.flatnonzero(leading).tolist():
            own = np.flatnonzero(near[:, row] | ~np.isnan(known[:, row]))
            scored, places = np.flatnonzero(~np.isnan(known[own, row])), np.arange(len(own))
            after = np.searchsorted(scored, places).clip(max=len(scored) - 1)
            before = (np.searchsorted(scored, places, "right") - 1).clip(0)
            guess = np.maximum(known[own[scored[after]], row], known[own[scored[before]], row])
            close = [topologies[k] for k in own[guess > -RIVAL - 1]]
            alike[row] = tuple(t for t in close if t != scorer.topologies[state[row]])
    return alike


def alike_open_points(scorer: Scorer, average: Average, seen: Sequence[Neighbours]) -> Alike:
    alike: Alike = {}
    for start, rows, topologies, odds in seen:
        state = scorer.topologies.index(start)
        if state >= scorer.trained and (still := average.answer.state[rows] == state).any():
            close = np.flatnonzero(np.median(odds[still], axis=0) > -_AS_LIKELY)
            others = (topologies[k] for k in close)
            own = tuple(t for t in others if t not in (start, scorer.topologies[0]))
            alike |= dict.fromkeys(rows[still].tolist(), own)
    return alike


def with_domains(
    scorer: Scorer, posterior: Posterior, alike: Alike
) -> tuple[Posterior, list[Domain]]:
    """The leader's `state` then counts along the trained domains and those returned.

    A bus is left empty if any of a domain's topologies would cut it off.
    """
    leader, trained, grid = posterior.leader, scorer.trained, scorer.params.grid
    answer, domains = leader.answer, list[Domain]()
    numbers: dict[frozenset[Topology], int] = {}
    state = answer.state.copy()
    for row in np.flatnonzero(state >= trained).tolist():
        own, others = scorer.topologies[state[row]], alike.get(row, ())
        if (key := frozenset([own, *others])) not in numbers:
            numbers[key] = trained + len(domains)
            share = np.mean([one.closed for one in key], axis=0)
            domains.append(replace(lone_domain(grid, own), rivals=others, share_closed=share))
        state[row] = numbers[key]
    evidence = answer.evidence[:, :trained]
    if domains:
        evidence = np.pad(evidence, ((0, 0), (0, len(domains))), constant_values=-np.inf)
    for key, k in numbers.items():
        members = [j for j, own in enumerate(scorer.topologies) if own in key and j >= trained]
        rows = (state == k) | ((state < trained) & (len(key) == 1))
        evidence[rows, k] = np.logaddexp.reduce(answer.evidence[rows][:, members], axis=1)
        dead = np.flatnonzero(np.tile(~domains[k - trained].live(grid)[grid.shown], 2))
        cells = np.ix_(state == k, dead)
        answer.targets[cells] = answer.spread[cells] = np.nan
    answer.evidence, answer.state = evidence, state
    topologies = (*scorer.topologies[:trained], *(own.topology for own in domains))
    return replace(posterior, leader=replace(leader, topologies=topologies)), domains
