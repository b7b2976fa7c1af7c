"""How far a quantity may be from its last reading, or from its mean over an interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Reals
from gridinv.physics.sensors import Sensor

# A load that follows the day crosses its spread in about a quarter of it.
_CYCLE_S = 6 * 3600.0
# The means are over about this many of a sensor's latest readings.
_REMEMBERED = 100
# With no model to say how far a sensor's readings range, its error is taken to be 1% of that.
_RANGE = 100.0
# A change counts as at most this many times the usual one, so that one wild reading does no harm.
_WILDEST = 5.0
# std_dev often stands for a meter's bias, so noise never explains more of the changes than this.
_MOST_NOISE = 0.9
# Added noise below this share of std_dev adds 2% to it, and is not worth its cost.
_NEGLIGIBLE = 0.2
# A held value that may be off by this many spreads says nothing.
_USELESS = 2.0
# The share of the variation within an interval that does not grow with the interval's mean.
_STEADY_SHARE = 0.25


class Past(NamedTuple):
    """What a sensor has shown. Each is (..., sensors), in the sensor's own unit and in seconds.

    Attributes:
        value, stamp: Its latest reading, or NaN.
        readings: How many it has given after its first.
        change, lag: The mean square of the change from one to the next, and the mean time between.
        square: The mean square of the readings.
    """

    value: Reals
    stamp: Reals
    readings: Reals
    change: Reals
    lag: Reals
    square: Reals


def own_spread(sensors: Sequence[Sensor], spread: Reals | None) -> Reals:
    """`SensorStatistics.spread`, or a stand-in for it, in the sensors' own units."""
    std_dev = np.array([sensor.std_dev for sensor in sensors])
    known = np.full(len(sensors), np.nan) if spread is None else spread
    spread = np.where(np.isfinite(known), np.maximum(known, std_dev), _RANGE * std_dev)
    return spread / [sensor.scale for sensor in sensors]


class Drift:
    """Learns each sensor's own changes, beginning from its spread under the load prior.

    After a time a, a quantity has moved as a random walk with the changes that it has shown, less
    their noise, and along the day's cycle:

        variance = (change − 2 std_dev²) · a / lag + (spread · a / 6 h)²

    Attributes:
        table: The arrays of `past`, as (6, sensors).
    """

    def __init__(self, sensors: Sequence[Sensor], spread: Reals | None) -> None:
        self._noise = np.array([(sensor.std_dev / sensor.scale) ** 2 for sensor in sensors])
        self._prior = own_spread(sensors, spread) ** 2
        self._widest = _USELESS**2 * self._prior
        self.table = np.zeros((len(Past._fields), len(sensors)))
        self.table[:2], self.past.change[:], self.past.lag[:] = np.nan, self._prior, _CYCLE_S
        self._seen = np.zeros((3, len(sensors)))

    @property
    def past(self) -> Past:
        return Past(*self.table)

    def step(self, values: Reals, stamps: Reals | float) -> None:
        """Take a reading, or NaN, from each sensor. One that is older than its last is ignored."""
        past, seen = self.past, self._seen
        np.subtract(values, past.value, out=seen[0])
        np.subtract(stamps, past.stamp, out=seen[1])
        np.square(values, out=seen[2])
        new = np.isfinite(seen[2]) & ~(seen[1] < 0)
        later = new & (seen[1] > 0)
        most = np.maximum(self._widest, _WILDEST**2 * past.change)
        np.minimum(np.square(seen[0]), most, out=seen[0])
        np.minimum(seen[1], _CYCLE_S + _WILDEST * past.lag, out=seen[1])
        np.add(past.readings, later, out=past.readings)
        # With these weights the prior's share falls as 1 / n³: it is far wider than most changes.
        means = self.table[3:]
        seen -= means
        seen *= np.maximum(3 / (past.readings + 3), 1 / _REMEMBERED)
        np.add(means, seen, out=means, where=later)
        np.square(values, out=past.square, where=new & (past.readings == 0))
        np.copyto(past.value, values, where=new)
        np.copyto(past.stamp, stamps, where=new)

    def run(self, values: Reals, stamps: Reals) -> Past:
        """`step` through rows, and give the past after each."""
        tables = np.empty((len(values), *self.table.shape))
        some = np.asarray(np.isfinite(values).any(1))
        for k in range(len(values)):
            if some[k]:
                self.step(values[k], stamps[k])
            tables[k] = self.table
        return Past(*tables.swapaxes(0, 1))

    def after(self, past: Past, age: Reals) -> Reals:
        """The variance that `age` seconds add. NaN where the value no longer says anything."""
        walk = np.maximum(past.change - 2 * self._noise, (1 - _MOST_NOISE) * past.change)
        variance = walk * age / past.lag + self._prior * np.square(age / _CYCLE_S)
        useless = variance > np.maximum(self._widest, _USELESS**2 * past.change)
        return np.where(useless, np.nan, variance)

    def within(self, past: Past, mean: Reals) -> Reals:
        """The variance of an instant about the mean over its interval.

        It is that of the change from one mean to the next, and grows with the mean, since a house
        that uses much energy in an interval uses it in bursts.
        """
        level = (np.square(mean) + self._noise) / (past.square + self._noise)
        return past.change * (_STEADY_SHARE + (1 - _STEADY_SHARE) * level)

    def added_std(self, variance: Reals) -> Reals | None:
        """The standard deviations that matter, with 0 for the others. None if none does."""
        matters = variance > _NEGLIGIBLE**2 * self._noise
        return np.sqrt(np.where(matters, variance, 0)) if matters.any() else None
