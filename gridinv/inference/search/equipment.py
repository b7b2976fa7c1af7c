"""Trying other positions of the equipment: a stale status, a further move, controls let go."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit

from gridinv.errors import GridError
from gridinv.inference.screening import some_rows
from gridinv.inference.search.attempts import WORTH_IT, Attempts
from gridinv.inference.search.moves import MOVE, Moves
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.topology import Topology
from gridinv.trained.parameters import ModelParameters

# So many states are estimated for a snapshot, from one state.
_MOST_TRIED = 3
# A move is estimated if the linearised grid puts it no further than this behind the best,
_LINEAR_MARGIN = 12.0
# and where the answer fits, only if it gains this much more than it costs.
_PROMISING = 1.0
# So many states are tried in a round for snapshots that do not plainly call for them.
_MOST_ON_TRIAL = 6
_TRIED_FOR_STALE = 8
# States within so many nats of the answer are covered by its error bars, and named with it.
_RIVAL, _NAMED, _MOST_RIVALS = 5.0, 1.5, 16
# They are solved at these quantiles of the load.
_LEVELS = np.array([0.2, 0.6, 0.95])
# The log odds that controls have moved, with controllers and without.
_CONTROLLED, _BY_HAND = 5.0, -3.0


def try_stale(at: Attempts, rows: Indices, start: Topology, switches: Sequence[int]) -> None:
    """Where the readings disagree with the state reported, one status point may be stale."""
    few = np.unique(some_rows(rows)[:_TRIED_FOR_STALE])
    for k in switches if len(rows) else ():
        closed = start.closed
        closed[k] = ~closed[k]
        other = Topology.of(closed, start.cut)
        at.attempt(few, other, np.zeros(len(few)))
        if (at.best.answer.state[few] == at.best.number(other)).any():
            at.attempt(rows, other, np.zeros(len(rows)))


def odds_of_moving(params: ModelParameters) -> float:
    """The log odds that some of the controls are away from their filed positions."""
    return _CONTROLLED if params.grid.controllers else _BY_HAND


def try_free_controls(at: Attempts) -> None:
    """For a method that holds the taps and capacitors, unless the readings show them to move."""
    odds = odds_of_moving(at.params)
    hinted = at.faulty | bool(odds >= 0) | np.asarray(at.best.answer.strained)
    wanted = np.where(at.freed, at.best.answer.state > 0, hinted)
    for own, state in at.by_state(np.flatnonzero(wanted)):
        own, free = own[at.fresh(("controls", state), own)], not at.freed[own[0]]
        if len(own) and (found := at.estimate(own, state, free=free)):
            answer, prior = found[0], at.best.prior[own] + (odds if free else -odds)
            gain = at.best.gain(own, answer, found[1] + prior)
            at.best.offer(own, state, answer, found[1] + prior, prior, gain)
            at.freed[own[gain > 0]] = free


def try_moves(at: Attempts, moves: Callable[[Topology], Moves], odd: Flags, calm: Flags) -> None:
    """Try one more loop or transfer.

    Args:
        odd: The snapshots whose answer leaves something unexplained.
        calm: Those that only the linearised grid need look at.
    """
    wanted: dict[Topology, list[tuple[Indices, Reals, Reals]]] = defaultdict(list)
    trained = at.best.states[: len(at.params.priors.domains)]
    for rows, start in at.by_state(np.flatnonzero(odd | calm)):
        rows = rows[at.fresh(("moves", start), rows)]
        if not len(rows) or start.cut:
            continue
        try:
            near = moves(start)
        except GridError:
            continue
        gains = near.gains(at.batch.values[rows])
        costs = [_cost(trained[0], start, state) for state in near.states]
        at.rivals.append((rows, start, near.states, gains - costs))
        gains[:, [state in trained or state == start for state in near.states]] = -np.inf
        floor = np.sort(gains, axis=1)[:, -min(_MOST_TRIED, gains.shape[1])]
        floor = np.maximum(floor, gains.max(1).clip(min=MOVE) - _LINEAR_MARGIN)
        close = (gains >= floor[:, None]) & (odd[rows, None] | (gains - costs > _PROMISING))
        for k in np.flatnonzero(close.any(0)):
            own = close[:, k]
            part = rows[own], at.best.prior[rows[own]] - costs[k], gains[own, k] - costs[k]
            wanted[near.states[k]].append(part)
    tasks = {}
    for state, parts in wanted.items():
        columns = [np.concatenate(part) for part in zip(*parts, strict=True)]
        tasks[state] = [column[np.argsort(columns[0])] for column in columns]
    if tasks:
        _where_it_pays(at, tasks)


def cover_rivals(at: Attempts) -> None:
    """Widen the error bars to the open points that the readings cannot tell from the one found.

    A bus between two of them has the voltage of one feeder or of the other.
    """
    best, grid = at.best, at.params.grid
    for rows, start, states, odds in at.rivals:
        still = (best.answer.state[rows] == best.number(start)) & best.answer.solved[rows]
        rows, odds = rows[still], odds[still]
        close = [k for k in np.flatnonzero((odds > -_RIVAL).any(0)) if states[k] != start]
        if not close or at.sensing.feeding(at.sensing.normal).lost(start)[grid.shown].any():
            continue
        close = sorted(close, key=lambda k: -odds[:, k].mean())[:_MOST_RIVALS]
        y = best.answer.targets[rows, -grid.layout.size :].astype(float)
        load = np.abs(y[:, grid.layout.p]).sum(1)
        some = np.argsort(load)[(_LEVELS * len(rows)).astype(int)]
        like = np.abs(load[:, None] - load[some]).argmin(1)
        own, more = _voltages(grid, start, y[some]), np.zeros(best.answer.spread[rows].shape)
        for k in close:
            other = _voltages(grid, states[k], y[some])
            turned = np.angle(other * own.conj(), deg=True)
            apart = np.nan_to_num(np.hstack([abs(other) - abs(own), turned]))
            more = np.maximum(more, 0.25 * expit(odds[:, [k]] + _RIVAL - 1) * apart[like] ** 2)
        best.answer.spread[rows] = np.sqrt(best.answer.spread[rows] ** 2 + more)
        alike = tuple(states[k] for k in close if np.median(odds[:, k]) > -_NAMED)
        alike = tuple(own for own in alike if own != at.sensing.normal)
        for row in rows.tolist() if alike and start != at.sensing.normal else ():
            best.add_rivals(row, alike)


def _voltages(grid: Grid, state: Topology, y: Reals) -> Phasors:
    """Of the nodes shown. They are NaN where there is none."""
    try:
        x = power_flow(Network(grid, state.closed), y, drawn=True, tolerance=1e-6).x[:, grid.shown]
    except GridError:
        x = np.zeros((len(y), len(grid.shown)), dtype=complex)
    return np.where(x == 0, np.nan, x)


def _cost(normal: Topology, start: Topology, state: Topology) -> float:
    """A move that only shifts a loop's open point costs no more than the loop did."""
    ties = [(own.closed & ~normal.closed).sum() for own in (start, state)]
    return MOVE * (ties[1] > ties[0] or start == normal)


def _where_it_pays(at: Attempts, tasks: dict[Topology, list[np.ndarray]]) -> None:
    """A few of the snapshots first. Each task is rows, their log prior and their linear gain."""
    every, state = (
        np.unique(np.concatenate([own[0] for own in tasks.values()])),
        at.best.answer.state,
    )
    few = np.unique(some_rows(every))
    before = state[few]
    ranked = sorted(
        tasks, key=lambda other: -np.logaddexp(0, tasks[other][2]).clip(max=_LINEAR_MARGIN).sum()
    )
    for other in ranked[:_MOST_ON_TRIAL]:
        rows, prior, _ = tasks[other]
        at.attempt(rows[own := np.isin(rows, few)], other, prior[own])
    pays = (before != state[few]).mean() >= WORTH_IT
    for k, other in enumerate(ranked):
        rows, prior, gain = tasks[other]
        own = (pays and k < 2 * _MOST_ON_TRIAL) | ((gain > _LINEAR_MARGIN) & at.faulty[rows])
        at.attempt(rows[own], other, prior[own])
