"""The most power at one place in one snapshot, found with the full power flow."""

from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.studies.baseline import Baseline, blocks
from gridinv.studies.limits import reach

NO_SOLUTION = -1
TOLERANCE = 1e-3
# A secant errs by a tenth of its own step or less, so a step of this share is the last.
_LAST_STEP = 5e-3
_SECANTS, _MOST_STEPS = 5, 40


class Found(NamedTuple):
    """The outcome of some searches.

    Attributes:
        binding, value: The constraint that binds, or `NO_SOLUTION`, and its value there.
        moved: A tap or a capacitor moved on the way.
    """

    mw: Reals
    binding: Indices
    value: Phasors
    moved: Flags


def search(
    baseline: Baseline,
    rows: Indices,
    places: Indices,
    setting: Phasors,
    start: Reals,
    *,
    respond: bool,
    ceiling: bool = False,
) -> Found:
    """For each pair of a row and a place, the MW at which the first limit is reached.

    Each step goes to where the secant from no power meets a limit. Where those steps do not settle,
    as when a regulator moves, it bisects.

    Args:
        setting: The power to set for each MW.
        ceiling: A pair that is within its limits at `start` goes no higher.
    """
    found = Found(
        start.astype(float),
        np.full(len(rows), NO_SOLUTION),
        np.zeros(len(rows), complex),
        np.zeros(len(rows), bool),
    )
    good, bad = np.zeros(len(rows)), np.full(len(rows), np.inf)
    size = 16 * (baseline.flows.size + len(baseline.constraints))
    for pairs in blocks(np.arange(len(rows)), size):
        for step in range(_MOST_STEPS):
            mw = found.mw[pairs]
            power = (mw * setting[pairs])[:, None] * baseline.shares[places[pairs]].toarray()
            secant, own = _secant(baseline, rows[pairs], places[pairs], power, respond)
            secant, within = mw * secant, secant >= 1
            good[pairs[within]], bad[pairs[~within]] = mw[within], mw[~within]
            low, high = good[pairs], bad[pairs]
            nearest = ~within | np.isinf(high)
            found.binding[pairs[nearest]] = own.binding[nearest]
            found.value[pairs[nearest]] = own.value[nearest]
            found.moved[pairs] |= own.moved
            left = np.abs(secant - mw)
            settled = left <= np.where(own.moved, TOLERANCE, _LAST_STEP) * mw
            usable = (low < secant) & (secant < high) & ((step < _SECANTS) | np.isinf(high))
            halved = np.where(np.isinf(high), 2 * mw, (low + high) / 2)
            closed = (low >= (1 - TOLERANCE) * high) | (within & ceiling & (step == 0))
            following = np.where(usable, secant, halved)
            found.mw[pairs] = np.where(closed, low, np.where(settled, secant - left / 5, following))
            if not len(pairs := pairs[~closed & ~settled]):
                break
        found.mw[pairs] = good[pairs]
    return found


def _secant(
    baseline: Baseline, rows: Indices, places: Indices, power: Phasors, respond: bool
) -> tuple[Reals, Found]:
    """The multiple of this power at which a straight line from none would meet a limit."""
    flows, constraints, at = baseline.flows, baseline.constraints, baseline.flows.grid.layout
    cases = flows.add(baseline.cases.take(rows), power)
    solved = flows.solve(cases, respond=respond)
    before, after = baseline.unbroken[rows], constraints.values(solved.v, solved.x)
    multiple = reach(before, after - before, constraints.low, constraints.high)
    multiple[(constraints.only_for >= 0) & (constraints.only_for != places[:, None])] = np.inf
    binding, pairs = multiple.argmin(1), np.arange(len(rows))
    least = np.where(solved.solved, multiple[pairs, binding], 0)
    moved = (solved.y[:, at.controls] != cases.y[:, at.controls]).any(1)
    return least, Found(
        least, np.where(solved.solved, binding, NO_SOLUTION), after[pairs, binding], moved
    )
