"""Gathering reports into snapshots as they arrive, with no look ahead."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Flags, Reals
from gridinv.readings.intake import Intake
from gridinv.readings.netting import Netting
from gridinv.readings.timing.ordering import in_batches
from gridinv.readings.timing.reports import HOUR, SECOND, Reports, Rows, grace_of
from gridinv.readings.timing.zones import Schedule

_MOST_TOLD = 10_000  # notes that are remembered, so that each is told once


class Gathered(NamedTuple):
    """A snapshot's time as the user has it, and the arguments of `Memory.recall`."""

    time: object
    now: float | None
    values: Reals
    given: Flags | None = None
    stamps: Reals | None = None


class Gatherer:
    """Makes a snapshot of the lines of one time or, with `every`, of one interval.

    It is complete when every channel has been heard from at its time, when a line of another time
    comes, or at an empty line. Without `every`, a wide line is a snapshot by itself.
    """

    def __init__(self, intake: Intake, note: Callable[[str], object]) -> None:
        self._intake, self._note, self._channels = intake, note, intake.channels
        self._every, sensors = intake.options.every, intake.channels.sensors
        self._net = Netting(intake.channels, None)
        self._last_counts = np.array(
            [bool(s.cumulative) or s.quantity.is_position or s.quantity.is_angle for s in sensors]
        )
        self._heard: dict[int, int] = {}  # each channel's latest time
        self._waiting: set[int] = set()  # the channels that the open snapshot lacks
        self._lines: list[Reports] = []
        self._open: object = None
        self._closed: object = None
        self._told: set[str] = set()

    def __iter__(self) -> Iterator[Gathered]:
        for rows in self._in_order():
            self._tell_news()
            if not len(rows.time):
                yield from self._close()
            with self._telling():
                self._channels.positions.see(self._channels.owners(rows.channel), rows.values)
            for k, time in enumerate(rows.time.tolist()):
                label = None if rows.labels is None else rows.labels[k]
                channel = rows.channel[k % len(rows.channel)]
                line = Reports(np.zeros(len(channel), np.int64), channel, rows.values[k]).take(
                    channel >= 0
                )
                if label is None:
                    yield from self._add(
                        time if self._intake.axis.dated else round(time * SECOND), line
                    )
                elif self._every:
                    self._tell(f"The time {label!r} is not a date, so its line is not used.")
                else:
                    yield from self._add(str(label), line)
        yield from self._close()
        self._tell_news()

    def _in_order(self) -> Iterable[Rows]:
        """A table with a row a day, or a time column for each tag, must first be read whole."""
        rows = iter(self._intake)
        if (first := next(rows, None)) is None:
            return ()
        if not self._intake.reader.layout.slots and len(self._intake.reader.layout.times) == 1:
            return chain([first], rows)
        batches = in_batches(
            (own for own in chain([first], rows) if len(own.time)), self._intake.axis, True
        )
        ordered = (self._intake.once_each(*own[:2], self._intake.axis.index) for own in batches)
        return (Rows(time, channel[:, None], value[:, None]) for time, channel, value in ordered)

    def _add(self, time: int | str, line: Reports) -> Iterator[Gathered]:
        due, alone = time, self._intake.reader.layout.by_row and not self._every
        if isinstance(time, int):
            line.time[:] = time
            due = self._due(time, line) if self._every else time
            if isinstance(self._open, int) and time < self._open - 2 * max(HOUR, self._every or 0):
                self._tell(
                    "Its times go back, and each line is answered as it comes. Give readings that "
                    "are not in time order as a file."
                )
        if due != self._open:
            yield from self._close()
            parts = set(self._channels.parts.values())
            whole = set(range(len(self._last_counts))) - {self._channels.owner[k] for k in parts}
            self._open, self._waiting = due, parts | whole
            # The first snapshot cannot show whether more channels of its meters will follow.
            self._waiting |= {-1} if parts and self._closed is None else set()
        self._lines.append(line)
        if isinstance(time, int):
            self._heard.update(dict.fromkeys(line.sensor.tolist(), time))
        if not isinstance(due, int) or not isinstance(time, int) or time >= due:
            self._waiting.difference_update(line.sensor.tolist())
        if alone or not self._waiting:
            yield from self._close()

    def _due(self, time: int, line: Reports) -> int:
        """The snapshot that a line belongs to: as in `Resampler`, it may be the one just past."""
        assert self._every is not None
        schedule = Schedule(self._intake.axis, self._every)
        before, due = schedule.at(schedule.due(np.array([time])) + np.array([-1, 0])).tolist()
        if time - before >= grace_of(self._every) or before == self._closed:
            return due
        nearer = (
            self._heard.get(k, 0) >= 2 * before - time
            for k in line.sensor.tolist()
            if k in self._heard
        )
        return due if any(nearer) else before

    def _close(self) -> Iterator[Gathered]:
        if not self._lines:
            return
        intake, due, count = self._intake, self._open, len(self._last_counts)
        reports, self._lines, self._open, self._closed = Reports.joined(self._lines), [], None, due
        if self._channels.parts:
            reports = self._net(intake.once_each(reports, np.zeros_like(reports.sensor), pd.Index))
        time, sensor, value = reports
        with self._telling():
            value = self._channels.positions.decoded(sensor, value)
        good = np.isfinite(value)
        seconds, sensor, value = time[good] / SECOND, sensor[good], value[good]
        values, stamps, counts = *np.full((2, count), np.nan), np.bincount(sensor, minlength=count)
        values[sensor], stamps[sensor] = value, seconds
        for last, each in ((values, value), (stamps, seconds)) if counts.max() > 1 else ():
            last += (
                np.bincount(sensor, each - last[sensor], count)
                / counts.clip(1)
                * ~self._last_counts
            )
        given = None if intake.reader.layout.by_row and not self._every else counts > 0
        if not isinstance(due, int):
            yield Gathered(due, None, values, given)
            return
        now = due / SECOND
        label = intake.axis.index(np.array([due]))[0] if intake.axis.dated else f"{now:.15g}"
        slow = (self._channels.intervals > 0) & (counts > 0)
        yield Gathered(label, now, values, given, np.where(slow, stamps, now))

    @contextmanager
    def _telling(self) -> Iterator[None]:
        """A stream goes on after a fault."""
        try:
            yield
        except ReadingError as error:
            self._tell(str(error))

    def _tell_news(self) -> None:
        for sentence in self._intake.sentences() + self._net.notes():
            self._tell(sentence)

    def _tell(self, sentence: str) -> None:
        """Once, whatever its counts."""
        gist = re.sub(r"[\d,]+ ×|: [\d,]+\.$|and \d+ more", "", sentence)
        if (gist := " ".join(sorted(re.findall(r"\w+", gist)))) not in self._told:
            self._told = {*self._told, gist} if len(self._told) < _MOST_TOLD else {gist}
            self._note(f"{next(iter(self._intake.tables))}: {sentence}")
