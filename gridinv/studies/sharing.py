"""Sharing the room under some linear limits: rise[t] = gain[t] · (slopes @ envelope[t]) ≤ room[t].

`slopes` is (limits, customers) and never negative. The others have a row a snapshot.
"""

from collections.abc import Callable

import numpy as np

from gridinv.physics.arrays import Reals

Share = Callable[[Reals, Reals, Reals], Reals]
"""From the slopes, the room over the gain, and the most that each may have, to the envelopes."""


def _fill(slopes: Reals, room: Reals, most: Reals, weights: Reals) -> Reals:
    """Each gets weight × one level, or its most. What some cannot use raises the others' level."""
    full = weights == 0
    while True:
        left, rising = room - (most * full) @ slopes.T, (weights * ~full) @ slopes.T
        levels = np.divide(left, rising, out=np.full(room.shape, np.inf), where=rising > 0)
        level = levels.min(1, keepdims=True, initial=np.finfo(np.float32).max).clip(min=0)
        envelopes = np.where(full, most, np.minimum(level * weights, most))
        if (full == (full := envelopes >= most)).all():
            return envelopes


def equal(slopes: Reals, room: Reals, most: Reals) -> Reals:
    return _fill(slopes, room, most, 1.0 * (most > 0))


def proportional(slopes: Reals, room: Reals, most: Reals) -> Reals:
    return _fill(slopes, room, most, most)


def total(slopes: Reals, room: Reals, most: Reals) -> Reals:
    """A linear programme for each snapshot, in units of each customer's own largest envelope."""
    from scipy.optimize import linprog

    envelopes = np.zeros(most.shape)
    for k in np.flatnonzero((room > 0).all(1)):
        used = slopes / room[k, :, None]
        alone = np.minimum(most[k], 1 / used.max(0, initial=np.finfo(np.float32).tiny))
        if alone.any():
            used = (used * alone)[used @ alone > 1]
            best = linprog(-alone / alone.max(), used, np.ones(len(used)), bounds=(0, 1))
            envelopes[k] = alone * best.x.clip(0, 1) if best.success else 0
    return envelopes


SHARES: dict[str, Share] = {"equal": equal, "proportional": proportional, "total": total}
