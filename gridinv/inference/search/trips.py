"""Estimating the outages that the signs point to, and naming those that explain as much."""

import numpy as np

from gridinv.inference.search.attempts import Attempts
from gridinv.inference.search.outages import DOUBTFUL, Candidate, Timeline
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.topology import Topology

# So many outages are estimated for a snapshot, from one state.
_MOST_TRIED = 5
# Outages within so many nats of the likeliest are named with it.
_RIVAL = 6.0
# Outages put out much the same meters if those count within so many nats.
_AS_MANY = 1.0
# Where meters are silent, the readings that are left can prove an outage by this many nats more.
_PLAIN = 5.0


def try_outages(at: Attempts, rows: Indices, start: Topology, prior: Reals) -> None:
    """From a state with this log prior."""
    fresh = at.fresh(("trips", start), rows)
    rows, prior, best = rows[fresh], prior[fresh], at.best
    if not len(rows):
        return
    line = (
        Timeline(rows, at.p, at.batch.values, {})
        if at.aside.in_order and len(at.rows) > 1
        else None
    )
    found = at.outages.candidates(at.signs(rows, start), start, line)
    if not found:
        return
    found.sort(key=lambda own: own.lost.sum())
    odds = np.array([own.odds for own in found])
    # A smaller outage can make a flow small too, so once meters are out the estimates decide.
    unlit = np.array([own.unlit for own in found]) * (odds > DOUBTFUL)
    proven = (unlit > 0) & (unlit > unlit.max(0) - _AS_MANY)
    near = proven | ((odds > DOUBTFUL) & (odds > odds.max(0) - _RIVAL))
    score = np.full(odds.shape, np.nan)
    for k, wanted in enumerate(_spread_over(near, _MOST_TRIED)):
        if wanted.any():
            score[k, wanted] = _try(at, rows[wanted], found[k], wanted, prior[wanted])
    numbers = np.array([best.number(own.state) for own in found])
    score -= np.array([own.lent * (own.unlit > 0) for own in found])
    _name_rivals(at, rows, numbers, proven | (near & (odds > 0)), score)
    at.unsure[rows[np.isin(best.answer.state[rows], numbers)]] = False


def _try(at: Attempts, rows: Indices, own: Candidate, wanted: Flags, prior: Reals) -> Reals:
    found = at.estimate(rows, own.state)
    if not found:
        return np.full(len(rows), -np.inf)
    answer, score = found[0], found[1] + prior + own.prior[wanted]
    gain, odds = at.best.gain(rows, answer, score), own.odds[wanted]
    against = np.fmax(np.minimum(gain, odds), np.where(own.silent[wanted], gain - _PLAIN, -np.inf))
    gain = np.where(odds > 0, gain, against)
    at.unsure[rows] |= (gain > DOUBTFUL) & answer.fits
    at.best.offer(rows, own.state, answer, score, prior + own.prior[wanted], gain)
    return np.where(answer.solved, score, -np.inf)


def _name_rivals(at: Attempts, rows: Indices, numbers: Indices, near: Flags, score: Reals) -> None:
    """An outage that was not estimated takes the better score of those next to it in size."""
    state = at.best.answer.state
    for j in np.flatnonzero(np.isin(state[rows], numbers) & (near.sum(0) > 1)):
        own = np.flatnonzero(near[:, j])
        known = np.flatnonzero(~np.isnan(score[own, j]))
        if not len(known):
            continue
        after = np.searchsorted(known, np.arange(len(own))).clip(max=len(known) - 1)
        before = (np.searchsorted(known, np.arange(len(own)), "right") - 1).clip(0)
        guess = np.maximum(score[own[known[after]], j], score[own[known[before]], j])
        close = own[(guess > guess.max() - _RIVAL) & (numbers[own] != state[rows[j]])]
        at.best.add_rivals(int(rows[j]), tuple(at.best.states[k] for k in numbers[close]))


def _spread_over(marked: Flags, most: int) -> Flags:
    """At most so many of the marks in each column, evenly from the first to the last."""
    rank, total = marked.cumsum(0) - 1, marked.sum(0)
    step = np.maximum((total - 1) / (most - 1), 1)
    return marked & (np.rint(np.rint(rank / step) * step) == rank)
