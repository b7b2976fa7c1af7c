"""How long things lasted: runs of snapshots, and expected times with their intervals."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.model.result import Result
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.readings.times import time_order
from gridinv.report.drawing import BAND, GAP_STEPS, moment
from gridinv.report.wording import figure

TAIL = 0.025
"""The probability on either side of a 95% interval."""


class Duration(NamedTuple):
    """An expected time with its 95% interval, in `hours` or in `snapshots`."""

    expected: float
    low: float
    high: float
    unit: str

    def __str__(self) -> str:
        return f"{_of(self.mean, self.unit)} (95% interval {self.interval})"

    @property
    def mean(self) -> str:
        return figure(round(self.expected, 2))

    @property
    def interval(self) -> str:
        return f"{figure(round(self.low, 2))} to {figure(round(self.high, 2))}"


class Clock:
    """How long each snapshot stands for: until the next, or one usual step before a gap.

    Attributes:
        weight: In hours; or 1, where the snapshots have no dates.
    """

    def __init__(self, time: pd.Index) -> None:
        self.weight, self.unit = np.ones(len(time)), "snapshots"
        if isinstance(time, pd.DatetimeIndex) and not time.hasnans and time.nunique() > 1:
            order = np.arange(len(time))[time_order(time)]
            waits = np.diff((time[order] - time[0]) / pd.Timedelta(hours=1), append=np.inf)
            usual = np.median(np.abs(waits[:-1][waits[:-1] != 0]))
            hours = np.where((waits < 0) | (waits > GAP_STEPS * usual), usual, waits)
            self.weight, self.unit = hours[np.argsort(order)], "hours"

    def during(self, these: Flags | Indices) -> str:
        return _of(figure(self.weight[these].sum()), self.unit)

    def expected(self, chance: Reals) -> Duration:
        """The time for which something held, from its probability in each snapshot.

        Nobody knows how long an estimate's error lasts. One that lasts throughout makes all the
        snapshots above some probability true together, which is the widest that the total can
        spread. The interval holds that case, and that of independent errors.
        """
        mean = float(self.weight @ chance)
        half = BAND * float(np.sqrt(self.weight**2 @ (chance * (1 - chance))))
        surely, possibly, most = (float(self.weight @ (chance > p)) for p in (1 - TAIL, TAIL, 0))
        low, high = max(min(surely, mean - half), 0), max(possibly, mean + half)
        return Duration(mean, low, min(high, most), self.unit)


def _of(number: str, unit: str) -> str:
    return f"{number} {unit[:-1] if number == '1' else unit}"


def periods(result: Result, these: Flags) -> list[Indices]:
    """The rows of each unbroken run of `these` snapshots, in the order of time."""
    order = np.arange(len(result))[time_order(result.time)]
    steps = np.flatnonzero(these[order])
    runs = np.split(order[steps], np.flatnonzero(np.diff(steps) > 1) + 1)
    return list(runs) if len(steps) else []


def span(result: Result, rows: Indices) -> list[str]:
    """The first and the last time of a period, and its length."""
    return [moment(result.time[rows[0]]), moment(result.time[rows[-1]]), f"{len(rows):,}"]
