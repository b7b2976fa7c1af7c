"""Snapshots at the readings' own times, with positions held and intervals spread over them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.sensors import Sensor
from gridinv.readings.record import Readings, joined
from gridinv.readings.times import as_dates, time_order
from gridinv.readings.timing.drift import Drift
from gridinv.readings.timing.intervals import Intervals
from gridinv.readings.timing.reports import (
    DAY,
    HOUR,
    NO_REPORTS,
    SECOND,
    Reports,
    cells,
    nearest_span,
    span_text,
)

_STEP_VALUES = 250_000


def needs_filling(sensors: Sequence[Sensor]) -> bool:
    return any(sensor.interval or sensor.quantity.is_position for sensor in sensors)


class Filler:
    """Fills pieces of a table, with the same answer wherever they are cut.

    Args:
        spread: `SensorStatistics.spread`, if there is a model.
        events: A row with nothing but positions is no snapshot, but a move between two.
    """

    def __init__(self, sensors: Sequence[Sensor], spread: Reals | None, events: bool) -> None:
        self._drift, self._intervals = Drift(sensors, spread), Intervals(sensors, spread)
        self._positions = np.array([sensor.quantity.is_position for sensor in sensors])
        self._registers = [sensor.name for sensor in sensors if sensor.cumulative]
        self._events, self._moves = events, 0
        self._rows = max(_STEP_VALUES // len(sensors), 16)
        self._begin()

    def _begin(self) -> None:
        self._last = np.full(self._positions.sum(), np.nan)
        self._drift.table[:2] = np.nan
        self._intervals.forget()
        self._waiting: list[Readings] = []
        self._times = NO_REPORTS.time  # of the waiting rows, with no hour twice
        self._previous: int | None = None  # of the row before them
        self._shown: int | None = None  # the last row's time, as it was written
        self._shift = 0

    def __call__(self, pieces: Iterable[Readings]) -> Iterator[Readings]:
        """If the first piece is not in time order, all are held in memory."""
        pieces = (piece for piece in pieces if len(piece))
        if (first := next(pieces, None)) is None:
            return
        if isinstance(time_order(first.time), slice):
            yield from self._in_order(chain([first], pieces))
            return
        parts, size = [], 0
        for piece in chain([first], pieces):
            parts.append(piece)
            limits.VALUES.check(size := size + piece.values.size, "The table, in its order,")
        whole, self._events = joined(parts), False
        order = np.arange(len(whole))[time_order(whole.time)]
        yield joined(list(self._in_order([whole.take(order)]))).take(np.argsort(order))

    def notes(self) -> list[str]:
        moves = f"Times with only positions are no snapshots, and those hold on: {self._moves:,}."
        return [*self._intervals.notes(), *[moves] * bool(self._moves)]

    def _in_order(self, pieces: Iterable[Readings]) -> Iterator[Readings]:
        for piece in pieces:
            if (shown := nanoseconds(piece.time)) is None:
                if self._registers:
                    raise ReadingError(
                        f"The times are not dates, and the registers {listing(self._registers)} "
                        "need the time between their readings. Write it as 2024-01-31 13:15."
                    )
                yield self._held(piece)[0]
                continue
            steps = np.diff(shown, prepend=shown[0] if self._shown is None else self._shown)
            restarts = np.flatnonzero(steps < -HOUR).tolist()
            cuts = sorted({*range(0, len(piece), self._rows), *restarts, len(piece)})
            for start, stop in pairwise(cuts):
                if steps[start] < -HOUR:  # another recording begins
                    yield from self._spread(final=True)
                    self._begin()
                    steps[start] = 0
                shifts = self._shift + HOUR * np.cumsum(steps[start:stop] < 0)
                self._shift = int(shifts[-1])
                yield from self._add(piece.take(slice(start, stop)), shown[start:stop] + shifts)
            self._shown = int(shown[-1])
        yield from self._spread(final=True)

    def _held(self, piece: Readings) -> tuple[Readings, Indices]:
        """The snapshots with each position as it was last reported, and which rows they are."""
        rows, own = np.arange(len(piece)), self._positions
        if not own.any():
            return piece, rows
        given, values = np.isfinite(piece.values), piece.values.copy()
        filled = pd.DataFrame(np.vstack([self._last, values[:, own]])).ffill().to_numpy()
        values[:, own], self._last = filled[1:], filled[-1]
        if self._events:
            rows = rows[given[:, ~own].any(1) | ~given.any(1)]
            self._moves += len(piece) - len(rows)
        return Readings(piece.time, values, held=np.isfinite(values) & ~given).take(rows), rows

    def _add(self, piece: Readings, times: Indices) -> Iterator[Readings]:
        piece, rows = self._held(piece)
        slow, times = np.flatnonzero(self._intervals.mask), times[rows]
        if not len(slow):
            yield piece
        elif len(piece):
            rows, sensor, value = cells(piece.values[:, slow], slow)
            self._intervals.add(Reports(times[rows], sensor, value), int(times[-1]))
            self._waiting.append(piece)
            self._times = np.concatenate([self._times, times])
            if self._times[-1] - self._times[0] > 2 * self._intervals.reach:
                yield from self._spread(final=False)

    def _spread(self, final: bool) -> Iterator[Readings]:
        """The waiting rows that no later reading can inform."""
        if not self._waiting:
            return
        if final:
            self._intervals.add(NO_REPORTS, None)
        whole, times, slow = joined(self._waiting), self._times, self._intervals.mask
        count = len(times) if final else np.searchsorted(times, times[-1] - self._intervals.reach)
        distinct, place = np.unique(times, return_inverse=True)
        far = self._intervals.reach + DAY
        before = distinct[0] - far if self._previous is None else self._previous
        steps = np.diff(distinct, prepend=before, append=distinct[-1] + far)
        lengths = np.minimum(steps[:-1], steps[1:])[place]
        start = 0
        while start < count:
            stop = np.searchsorted(times, times[min(start + self._rows, count) - 1], side="right")
            rows, start = slice(start, stop), int(stop)
            piece = whole.take(rows)
            cover = self._intervals.cover(times[rows], before, times[rows] - 1, lengths[rows])
            past = self._drift.run(
                np.where(cover.fresh, cover.mean, np.nan), times[rows, None] / SECOND + cover.end
            )
            # A reading stays in its own row, where two rows have one time.
            own = np.isfinite(piece.values) & np.isfinite(cover.mean) & ~self._intervals.cumulative
            values = np.where(slow & ~own, cover.mean, piece.values)
            held = np.isfinite(cover.mean) & ~cover.fresh
            held = held if piece.held is None else held | piece.held
            added_std = self._drift.added_std(cover.loose * self._drift.within(past, cover.mean))
            self._previous = before = int(times[stop - 1])
            yield Readings(piece.time, values, added_std, held)
        self._waiting = [whole.take(slice(count, None))] if count < len(times) else []
        self._times = times[count:]


def nanoseconds(time: pd.Index) -> Indices | None:
    """The times as `Reports` has them, or None unless all are dates or spans."""
    dates = time if isinstance(time, pd.TimedeltaIndex) else as_dates(time)
    return None if dates is None or dates.hasnans else dates.as_unit("ns").asi8


class Scatter:
    """Sees whether readings that belong together have times of their own, and so need `every`."""

    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._instants = np.array([not s.interval and not s.quantity.is_position for s in sensors])
        self._seen = np.zeros(len(sensors), dtype=bool)
        self._thin = self._count = 0
        self._steps: list[float] = []

    def add(self, readings: Readings) -> Self:
        given = np.isfinite(readings.values)
        self._count += len(given)
        if given.all():
            self._seen = self._instants.copy()
            return self
        given &= self._instants
        self._seen |= given.any(0)
        thin = int((2 * given.sum(1) < self._seen.sum()).sum())
        self._thin += thin
        if thin and not self._steps and (times := nanoseconds(readings.time)) is not None:
            own = (np.diff(np.sort(times[column])) for column in given.T)
            self._steps = [float(np.median(steps)) for steps in own if len(steps)]
        return self

    def notes(self) -> list[str]:
        if 2 * self._thin <= self._count:
            return []
        usual = max(np.median(self._steps or [15 * 60 * SECOND]), 1)
        every = span_text(nearest_span(usual))
        return [
            f"{self._thin:,} of {self._count:,} snapshots have under half of the sensors' "
            "readings, since each distinct time is a snapshot. If readings are stamped seconds "
            f'apart or come only when they change, give --every {every} (every="{every}").'
        ]
