"""Finding meters that are stuck at one value, and links that have stalled."""

from math import erf, log, sqrt

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Reals

_FALSE_ALARMS = 1e-5  # the chance that a clean snapshot starts a run that is called frozen
_LEAST_CHANCE = 0.02  # of a repeat: any historian writes a value twice now and then
_COARSE = 0.68  # a chance of repeating above this means steps of over 2 std_dev
_LEVELS = 8  # distinct values, from which on their smallest gap is the resolution
_CALM = 40  # a quantity can stay in a deadband this many times as long as it mostly does at most
_LONGEST_UNPROVEN = 240  # repeats, for a meter that moves too seldom to show how it works
_RESENT = 3  # times that a whole row may be written again, or as many times its usual run
_SAMPLE = 2000  # values that the resolution is taken from


def frozen(values: Reals, std_dev: Reals, scale: Reals | None = None) -> Flags:
    """Flag the readings that repeat a value for too long to be chance, while other meters move.

    A steady quantity with noise σ, rounded to steps of r, repeats its value with a chance of at
    most p = erf(r / (2√2 σ)). σ is `std_dev`, or less if the column moves less. Where its other
    runs show a higher chance, as with a dead band or a slow meter, p is that. A run of k repeats
    is frozen if pᵏ is negligible. Its first value stays good. Holds in a deadband are far longer in
    calm hours, so a meter that has one is allowed more. A load that is off, and a quantity that
    only ever creeps from one step to the next, can hold for any time: they are never frozen.

    Args:
        values: (snapshots, sensors), in time order, NaN where missing.
        std_dev: (sensors,), in the units of `values`.
        scale: Each `Sensor.scale`, so that the decimals can be seen as they were written.
    """
    flags = np.zeros(values.shape, dtype=bool)
    same = values[1:] == values[:-1]
    twice = same[1:] & same[:-1]
    if not twice.any():
        return flags
    suspects = np.flatnonzero((twice & (values[2:] != 0)).any(axis=0))
    known = ~np.isnan(values)
    moved = (~same & known[1:] & known[:-1]).any(axis=1)
    moves = np.concatenate([[0], np.cumsum(moved)])
    risk = _FALSE_ALARMS / values.shape[1]
    for k in suspects:
        rows = np.flatnonzero(known[:, k])
        unit = 1.0 if scale is None else scale[k]
        for first, last in _runs(values[rows, k] / unit, moves[rows], std_dev[k] / unit, risk):
            flags[rows[first + 1 : last + 1], k] = True
    return flags


def stalled(values: Reals, std_dev: Reals, scale: Reals, timed: bool) -> Flags:
    """Flag the snapshots in which every meter repeats itself, for too long to be chance.

    The arguments are as for `frozen`. Rows that are all the same count only if they are `timed`.
    """
    flags = np.zeros(len(values), dtype=bool)
    same = values[1:, 0] == values[:-1, 0]
    repeated = same | np.isnan(values[1:, 0] + values[:-1, 0])
    rows = np.flatnonzero(repeated)
    before, now = values[rows], values[rows + 1]
    known = ~np.isnan(before + now)
    repeated[rows] = ((before == now) | ~known).all(1) & (known & (now != 0)).any(1)
    if not repeated.any():
        return flags
    firsts = np.flatnonzero(np.append(True, ~repeated))
    repeats = np.diff(firsts, append=len(values)) - 1
    others = np.delete(repeats, repeats.argmax())
    usual = np.quantile(others, 0.9) if len(others) else 0
    for k in np.flatnonzero(repeats > _RESENT * (1 + usual)) if timed or len(others) else ():
        columns = np.flatnonzero(np.nan_to_num(values[firsts[k]]))[:_LEVELS]
        levels = (values[firsts[:_SAMPLE], j] / scale[j] for j in columns)
        steps = np.array([_resolution(own[~np.isnan(own)]) for own in levels]) * scale[columns]
        chance = np.prod(
            [max(erf(own), _LEAST_CHANCE) for own in steps / (8**0.5 * std_dev[columns])]
        )
        if chance ** repeats[k] < _FALSE_ALARMS**2:
            flags[firsts[k] + 1 : firsts[k] + 1 + repeats[k]] = True
    return flags


def _runs(column: Reals, moves: Indices, std_dev: float, risk: float) -> list[tuple[int, int]]:
    """The ends of each frozen run. `moves` counts the snapshots so far in which any meter moved."""
    firsts = np.flatnonzero(np.concatenate([[True], column[1:] != column[:-1]]))
    lasts = np.append(firsts[1:], len(column)) - 1
    live = np.abs(column[firsts]) > std_dev
    firsts, lasts = firsts[live], lasts[live]
    if not len(firsts):
        return []
    repeats = np.minimum(moves[lasts] - moves[firsts], lasts - firsts)
    levels = column[firsts]
    step = _resolution(levels[:_SAMPLE])
    if len(levels) > 1 and step < std_dev and np.abs(np.diff(levels)).max() < 1.5 * step:
        return []
    if len(levels) > 2:  # std_dev often stands for a meter's bias, and its noise is far less
        moving = max(len(levels), (repeats + 1).sum() - repeats.max())
        std_dev = min(std_dev, sqrt(np.square(np.diff(levels)).sum() / (2 * moving)) or std_dev)
    by_noise = erf(step / (2 * sqrt(2) * std_dev))
    chance = max(_LEAST_CHANCE, by_noise, _chance_seen(repeats))
    if chance >= 1 or (len(firsts) == 1 and by_noise > _COARSE):  # a set point, or a coarse meter
        return []
    longest = log(risk) / log(chance)
    if len(firsts) < _LEVELS:
        longest = min(longest, _LONGEST_UNPROVEN)
    elif chance > max(2 * by_noise, 2 * _LEAST_CHANCE):
        longest = max(longest, _CALM * (1 + np.quantile(repeats, 0.9)))
    stuck = repeats > longest
    return list(zip(firsts[stuck].tolist(), lasts[stuck].tolist(), strict=True))


def _chance_seen(repeats: Indices) -> float:
    """The chance of a repeat, without the longest run, by the lower of two estimates.

    A few long freezes spoil the one from the mean, and a slow meter the one from the share of
    runs that repeat at all.
    """
    others = np.delete(repeats, repeats.argmax())
    if not len(others):
        return 0.0
    return float(min(np.mean(others > 0), others.mean() / (1 + others.mean())))


def _resolution(values: Reals) -> float:
    """The step that values are rounded to: their least gap or, of a few, their last decimal."""
    levels = np.unique(values)
    if len(levels) >= _LEVELS:
        return float(np.diff(levels).min())
    for decimals in range(-1, 7):
        if np.allclose(levels, levels.round(decimals), rtol=2e-7, atol=0):  # float32's precision
            return 10.0**-decimals
    return 0.0
