"""Which sensors CIIRL reads, where there are too many for it to read them all."""

from collections.abc import Sequence

import numpy as np

from gridinv import limits
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor, views_of

# It reads all up to this many, and up to this many sensors × (nodes + inputs).
_MOST_READ, _MOST_VALUES = 2_000, 5_000_000
# Beyond that it reads as many as make up half of those values, within these bounds.
_FEWEST_LEADING, _MOST_LEADING = 32, 160
# The turns that each kind gets: flows in branches, voltmeters, positions, and all the others.
_TURNS = 4, 4, 2, 1e-6


def check_size(grid: Grid, sensors: Sequence[Sensor], history: bool = False) -> None:
    """Raise LimitError unless the learned methods can take this."""
    limits.LEARNED_SIZE.check(len(grid.shown) + len(grid.loads), f"Grid {grid.name!r}")
    if history:
        checks = sum(bool(view.terms or view.phasor) for view in views_of(grid, tuple(sensors)))
        limits.CALIBRATED_SENSORS.check(checks, "The sensor table")
        limits.CALIBRATED_SIZE.check(checks * grid.size, f"Grid {grid.name!r}")


def sensor_subset(grid: Grid, sensors: Sequence[Sensor]) -> tuple[int, ...]:
    """None, if all can be read. Of each kind, those that see the most come first."""
    if len(sensors) <= max(min(_MOST_READ, _MOST_VALUES // grid.size), _FEWEST_LEADING):
        return ()
    count = int(np.clip(_MOST_VALUES // (2 * grid.size), _FEWEST_LEADING, _MOST_LEADING))
    views, noise = views_of(grid, tuple(sensors)), np.array([own.std_dev for own in sensors])
    kinds = [
        [view.branch >= 0 for view in views],
        [own.quantity.is_voltmeter for own in sensors],
        [own.quantity.is_position for own in sensors],
    ]
    kind = np.select(kinds, range(len(kinds)), len(kinds))
    # The meter of a larger flow has more noise, and a better voltmeter has less.
    order = np.lexsort(
        (np.random.default_rng(0).random(len(kind)), np.where(kind == 1, noise, -noise))
    )
    turn = np.empty(len(kind))
    for k, turns in enumerate(_TURNS):
        own = order[kind[order] == k]
        turn[own] = np.arange(1, len(own) + 1) / turns
    return tuple(sorted(np.argsort(turn, kind="stable")[:count].tolist()))


def subset_note(leading: int, sensors: int) -> str:
    return (
        f"With {sensors:,} sensors, {leading} of them tell the switching state, the load regime "
        "and the positions. Sparse least squares then fits each snapshot to all the readings."
    )
