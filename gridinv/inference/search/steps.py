"""Outages with no sensor behind them, which show only as a sudden fall of the load further up.

A large customer that stops looks the same, so such an outage is never more than suspected.
"""

import numpy as np

from gridinv.errors import listing
from gridinv.inference.search.attempts import Attempts
from gridinv.inference.search.outages import Outages
from gridinv.physics.arrays import Indices, Reals
from gridinv.priors.loads import load_sizes
from gridinv.trained.parameters import ModelParameters

_FEWEST_ROWS = 24
# A step counts if it is this many times a flow's median step, and this share of the flow.
_SUDDEN, _LARGE = 7.0, 0.12
# Given such a step, one of this many median steps will do as the other end.
_OTHER_END = 4.0
# Held values make the median too small, so it counts as at least this share of the mean.
_LEAST_MEDIAN = 0.7
# With more such steps than two and one in so many snapshots, they are the loads' habit.
_RARE = 3000
_TYPICAL_STEPS = 500
# The load that falls, that which comes back, and that behind a switch agree within this factor.
_ALIKE = 1.8
# A flow with less demand behind it than this share also steps with the sun and the wind.
_MOSTLY_DEMAND = 0.8
# The nats that such a fall counts for, against the other readings.
_BY_THE_FALL = 5.0

Fall = tuple[Indices, int, float]
"""The snapshots from a fall to the next rise, the sensor, and the share of its flow that fell."""


def falls(outages: Outages, values: Reals) -> list[Fall]:
    """In readings that are in time order."""
    if len(values) < _FEWEST_ROWS or not (trunks := outages.above_blind):
        return []
    starts = np.cumsum([0, *map(len, trunks[:-1])])
    size = np.abs(np.add.reduceat(values[:, np.concatenate(trunks)], starts, axis=1))
    steps = np.nan_to_num(np.diff(size, axis=0), copy=False)
    some = np.abs(steps[:: 1 + len(steps) // _TYPICAL_STEPS])
    found, usual = [], np.maximum(np.median(some, axis=0), _LEAST_MEDIAN * some.mean(0))
    sudden = np.abs(steps) > _SUDDEN * usual
    for j in np.flatnonzero(sudden.any(0)):
        own, higher = steps[:, j], np.fmax(size[:-1, j], size[1:, j])
        edges = np.flatnonzero(sudden[:, j] & (np.abs(own) > _LARGE * higher))
        for edge in edges if len(edges) <= 2 + len(values) // _RARE else ():
            large = np.fmax(_OTHER_END * usual, _LARGE * size[edge])
            together = np.sign(own[edge]) * steps[edge] > large
            if (together & outages.apart[j]).any():  # no one switch does that
                continue
            others = own[edge + 1 :] if own[edge] < 0 else -own[:edge][::-1]
            alike = np.flatnonzero(others > max(abs(own[edge]) / _ALIKE**2, _OTHER_END * usual[j]))
            alike = alike[others[alike] * _ALIKE >= others[alike].max(initial=0)]
            if own[edge] < 0:
                rows = np.arange(edge + 1, edge + 2 + alike[0] if len(alike) else len(values))
            elif len(alike):
                rows = np.arange(edge - alike[0], edge + 1)
            else:
                continue
            found.append((rows, int(trunks[j][0]), abs(own[edge]) / higher[edge]))
    return found


def try_unmetered(at: Attempts, found: list[Fall]) -> None:
    """Leave empty what the switches of about that load would cut off, and doubt the supply."""
    best, normal, size, faulty = at.best, at.sensing.normal, load_sizes(at.params.grid), at.faulty
    demand = size * [load.role == "demand" for load in at.params.grid.loads]
    for rows, sensor, share in found:
        behind = at.sensing.reach(normal).behind[[sensor]].toarray()[0]
        if best.answer.state[rows[0] - 1 : rows[-1] + 1].any() or faulty[rows].mean() > 0.5:
            continue
        if behind @ demand <= _MOSTLY_DEMAND * (behind @ size):
            continue
        cut = {k: dead @ (behind * demand) / (behind @ demand) for k, dead in at.outages.blind}
        off = {k: abs(np.log(own / share)) for k, own in cut.items() if own}
        states = [
            normal.opening(k) for k in sorted(off, key=off.__getitem__) if off[k] < np.log(_ALIKE)
        ]
        if states and (tried := at.estimate(rows, states[0])):
            answer = tried[0]
            taken = answer.fits & (best.gain(rows, *tried) > -_BY_THE_FALL)
            gain = np.where(taken, _BY_THE_FALL, -np.inf)
            best.offer(rows, states[0], answer, best.score[rows] + gain, best.prior[rows], gain)
            at.unsure[rows[taken]] = True
            for row in rows[taken].tolist():
                best.add_rivals(row, tuple(states[1:]))


def blind_spots(params: ModelParameters) -> tuple[str, ...]:
    """A note on the switches whose opening no sensor would show for certain."""
    names = [params.grid.switches[k].name for k, _ in Outages(params).blind]
    note = (
        f"No sensor lies behind {len(names)} switch{'es' * (len(names) > 1)}: "
        f"{listing(map(repr, names), 3)}. If one opens, "
        "that shows only as a fall of the load, and may be missed."
    )
    return (note,) if names else ()
