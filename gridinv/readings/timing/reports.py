"""Readings one by one, each with its own time, and the spans of time that they are gathered in."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.errors import OptionError
from gridinv.physics.arrays import Flags, Indices, Reals

SECOND = 10**9
"""Times and spans are whole nanoseconds, unless they are said to be seconds."""
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
BAD = np.inf
"""The value of a report that a word or a flag speaks against. One that is just empty is NaN."""
_USUAL_SPANS = SECOND * np.array([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 86_400])

Span = str | timedelta | np.timedelta64


class Reports(NamedTuple):
    """Times are on an `Axis`. Until they are netted, `sensor` holds the numbers of `Channels`."""

    time: Indices
    sensor: Indices
    value: Reals

    def take(self, which: Indices | Flags | slice) -> "Reports":
        return Reports(self.time[which], self.sensor[which], self.value[which])

    @classmethod
    def joined(cls, parts: Sequence["Reports"]) -> "Reports":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def by_sensor(self) -> Indices:
        """What puts each sensor's reports together, in the order that they have."""
        small = self.sensor.max(initial=0) < 2**16  # which sort several times as fast
        return np.argsort(self.sensor.astype(np.uint16) if small else self.sensor, kind="stable")


class Rows(NamedTuple):
    """The reports in some rows of a table, which share each row's time.

    Attributes:
        channel: That of each of `values`, or one row for all. It is negative for none.
        done: The share of the table that has been read.
        labels: What to call the rows, where that is not to follow from `time`.
        table: Its number among several.
    """

    time: np.ndarray
    channel: Indices
    values: Reals
    done: float = 1
    labels: pd.Index | None = None
    table: int = 0

    def take(self, kept: Flags) -> "Rows":
        if kept.all():
            return self
        channel = self.channel[kept] if len(self.channel) == len(kept) else self.channel
        labels = None if self.labels is None else self.labels[kept]
        return Rows(self.time[kept], channel, self.values[kept], self.done, labels)

    def reports(self, gaps: bool) -> Reports:
        """One by one. Those that are empty are left out, unless `gaps`."""
        channel = np.broadcast_to(self.channel, self.values.shape)
        found = Reports(self.time.repeat(channel.shape[1]), channel.ravel(), self.values.ravel())
        kept = (found.sensor >= 0) & (gaps | ~np.isnan(found.value))
        return found if kept.all() else found.take(kept)


NO_REPORTS = Reports(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.intp), np.zeros(0))


def cells(values: Reals, sensors: Indices) -> tuple[Indices, Indices, Reals]:
    """The row, the sensor and the value of each reading in a wide table, row by row."""
    rows, columns = np.nonzero(np.isfinite(values))
    return rows, sensors[columns], values[rows, columns]


def span_of(given: object, what: str) -> int:
    """A span such as `15min`. `what` names it in an error."""
    has_unit = isinstance(given, str) and re.search(r"[a-zA-Z:]", given)
    if isinstance(given, pd.offsets.Tick):
        given = timedelta(microseconds=given.nanos / 1000)
    if has_unit or isinstance(given, timedelta | np.timedelta64):
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            if SECOND // 1000 <= (span := pd.Timedelta(given).value) <= 366 * DAY:
                return int(span)
    raise OptionError(
        f"{what} is {given!r}. Give a span of time with its unit, such as 30s, 15min or 1h, "
        "from 1ms to a year."
    )


def span_text(span: int) -> str:
    """What `span_of` reads."""
    units = {"D": DAY, "h": HOUR, "min": 60 * SECOND, "s": SECOND, "ms": 10**6, "ns": 1}
    return next(f"{span // size}{unit}" for unit, size in units.items() if span % size == 0)


def usual_span(steps: Indices) -> int:
    """The commonest step, or 0. Steps within a tenth of a round span count as that span."""
    steps = steps[steps > 0]
    near = _USUAL_SPANS[np.abs(np.log(steps[:, None] / _USUAL_SPANS)).argmin(1)]
    spans, counts = np.unique(
        np.where(abs(steps - near) < near / 10, near, steps), return_counts=True
    )
    return int(spans[counts.argmax()]) if len(steps) else 0


def nearest_span(span: float) -> int:
    return int(_USUAL_SPANS[np.abs(np.log(_USUAL_SPANS[:-1] / span)).argmin()])


def grace_of(every: int) -> int:
    """A reading stamped less than this after a snapshot's time may still belong to it."""
    return min(60 * SECOND, every // 2)
