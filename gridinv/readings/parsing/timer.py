"""The time of each row of a table: the end of its interval, on the axis of all tables."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Flags, Indices
from gridinv.readings.channels import Channels
from gridinv.readings.notes import Notes
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import INDEX, Block, Table, Texts, combined
from gridinv.readings.parsing.clock import (
    ABBREVIATIONS,
    Clock,
    Stamps,
    UnclearTimeError,
    kind_of,
    zone_named,
)
from gridinv.readings.parsing.layout import Layout, Times
from gridinv.readings.timing.reports import DAY, HOUR, MINUTE, SECOND, Rows
from gridinv.readings.timing.zones import LOCAL, NEVER, ZONED, Axis, Localiser

_MIDNIGHT = re.compile(r"[ T]00:00(:00(\.0*)?)?$")
_COMPACT = re.compile(r"((?:19|20)\d\d)([01]\d)([0-3]\d)(\d{4}|\d{6})?(?:\.0)?")
_RANGE = re.compile(r"(.*\d:\d\d)(?: - | ?– ?| to )(.*\d:\d\d)|(\d\d?:\d\d)-(\d\d?:\d\d)")
_ZONE = re.compile(r"(?i:utc|gmt)(?!/)(?: ?[-+] ?[\d:]+)?|[A-Za-z]+/[-+\w/]+|\b[A-Z]{3,4}\b")
_EITHER_SEASON = ("CET", "MEZ", "EET", "WET")  # these name a zone as well as its winter time
_PERIODS = {"settlement": HOUR // 2, "hour": HOUR}  # by a word in the header that numbers them


class Shared(NamedTuple):
    """What all the tables of a source are read with."""

    channels: Channels
    options: ReadOptions
    axis: Axis
    notes: Notes


class Timer:
    """Reads one group of a table's time columns.

    Args:
        order: As `Clock` takes it.
    """

    def __init__(
        self,
        table: Table,
        layout: Layout,
        times: Times,
        shared: Shared,
        order: Callable[[], str | None],
    ) -> None:
        self._table, self._layout, self.times = table, layout, times
        self._channels, self._options, self._axis, self._notes = shared
        self._clock, self._localiser = Clock(order, shared.options.zone), cache(Localiser)
        self._header = " ".join(layout.header[k] for k in times.columns)
        self._zone = _zone_in(self._header, shared.options.zone)
        self._starts = (shared.options.stamps or times.edge) == "start" and bool(times.columns)
        self._starts |= bool(layout.slots or layout.roles["period"] or times.until)
        self._count, self._asked = 0, False
        self._latest = pd.Series([0], [-1])  # the last time of each channel

    @property
    def _keeps_labels(self) -> bool:
        """Whether a DataFrame's times stay its own objects, as nothing changes what they mean."""
        options, zones = self._options, self._layout.roles["zone"]
        changed = (
            self._starts
            or self._channels.surveying
            or self._zone
            or zones
            or options.order
            or options.every
        )
        return self._table.index is not None and not changed

    def __call__(self, block: Block, rows: Rows, filled: Flags, problems: list[str]) -> Rows:
        """Give a block's rows their times, which each that is `filled` must have."""
        table, columns, long = self._table, self.times.columns, self._layout.long
        given = block.given(columns[0]) if len(columns) == 1 else None
        counted = given is not None and given.dtype.kind in "iu" and given.is_unique
        if not columns or (columns == [INDEX] and long and counted):
            self._axis.take("numbers", table.source)
            rows = rows.take(np.asarray((~np.isnan(rows.values)).any(1)) | table.live)
            self._count += len(rows.time)  # a long table is one snapshot, as net.measurement is
            return rows._replace(
                time=np.arange(self._count - len(rows.time), self._count) * (not long)
            )
        typed = given is not None and (
            given.dtype.kind in "Mm" or isinstance(given, pd.PeriodIndex)
        )
        typed |= given is not None and given.dtype.kind in "iuf" and not self._starts
        texts = (
            None
            if typed and not (self._layout.roles["zone"] or self.times.until)
            else self.spelt(block)
        )
        if given is None and texts and self._keeps_labels:
            given = pd.Index(np.array(texts.distinct, dtype=object)[texts.codes])
        if given is not None and self._keeps_labels and self._layout.by_row and not columns[1:]:
            timed = filled | given.notna() | (columns == [INDEX])
            return rows._replace(labels=given.rename("time")).take(timed)
        stamps = self._stamps(block, texts, problems) if texts else self._typed(given)
        for k in np.flatnonzero(~stamps.good).tolist():
            text = texts.distinct[texts.codes[k]] if texts else ""
            fault = f"{text!r} is not a time like the others" if text else "the time is empty"
            if filled[k] and not self._asked:
                problems.append(f"row {block.rows[k]}: {fault}. Correct it, or remove the row.")
            elif text and not table.live:
                self._notes.skipped.append(f"{table.source} row {block.rows[k]}".strip())
        found = rows.take(stamps.good & (rows.channel >= 0).any(1))
        place = found.time
        if len(place):
            found, place = self._ended(block, stamps, found, problems)
        moved = (
            len(columns) > 1
            and self._axis.kind == LOCAL
            and (found.time != stamps.shown[place]).any()
        )
        if given is not None and self._keeps_labels and not moved:
            written = pd.Series(given[place].array, found.time)
            self._axis.written = written[~written.index.duplicated()]
        if table.live and texts and (self._clock.kind == "label" or not stamps.good.all()):
            labels = np.array(texts.distinct, dtype=object)[texts.codes]
            if self._clock.kind == "label":
                return found._replace(labels=pd.Index(labels[place]))
            if self._layout.by_row:  # a line is answered all the same, under its own text
                time = np.zeros(len(labels), found.time.dtype)
                time[place], labels[place] = found.time, None
                return rows._replace(time=time, labels=pd.Index(labels))
        return found

    def spelt(self, block: Block, end: bool = False) -> Texts:
        """The cells of a date, a time of day and a zone as one text, of a start or an `end`."""
        columns = self.times.until if end and self.times.until else self.times.columns
        zones, count = self._layout.roles["zone"][:1], len(columns)
        cells = [block.texts(k) for k in (*columns, *zones)]
        first = next(filter(None, cells[count - 1].distinct), "")
        if not (cells[1:] or _RANGE.fullmatch(first) or (self._starts and first[:8].isdigit())):
            return cells[0]
        (codes, rows), texts = combined(cells), []
        for row in rows:
            date, clock, zone = row[0] * (count > 1), row[count - 1], row[-1] * len(zones)
            if match := _RANGE.fullmatch(clock):
                self._starts, edges = True, list(filter(None, match.groups()))
                self.times = self.times._replace(until=self.times.columns)
                date, clock = date or edges[0].rpartition(" ")[0], edges[end]
            date, clock = _undigited(date), _undigited(clock)
            date = "" if kind_of(clock) == "date" else _MIDNIGHT.sub("", date)
            texts.append(f"{date} {clock} {_offset(zone)}".strip() * bool(clock))
        return Texts(codes, texts)

    def _typed(self, given: pd.Index) -> Stamps:
        given = given.to_timestamp() if isinstance(given, pd.PeriodIndex) else given
        self._clock.kind = "date" if given.dtype.kind == "M" else "number"
        if given.dtype.kind not in "Mm":
            return Stamps(given.to_numpy(), given.notna())
        times = (pd.DatetimeIndex if given.dtype.kind == "M" else pd.TimedeltaIndex)(given)
        return Stamps(times.as_unit("ns").asi8, given.notna(), instants=getattr(times, "tz", None))

    def _stamps(self, block: Block, texts: Texts, problems: list[str]) -> Stamps:
        try:
            stamps, self._asked = self._clock.read(texts.distinct), False
        except UnclearTimeError as error:
            if self._keeps_labels:
                self._clock.kind = "label"
                return self._stamps(block, texts, problems)
            text, why = error.args
            row = block.rows[texts.where([own == text for own in texts.distinct]).argmax()]
            if not self._table.live:
                raise ReadingError(f"row {row}: {why}") from None
            problems += [f"row {row}: {why}"] * (not self._asked)
            self._asked = True
            return Stamps(texts.codes, np.zeros(len(texts.codes), dtype=bool))
        zones = None if stamps.zones is None else stamps.zones[texts.codes]
        return Stamps(stamps.shown[texts.codes], stamps.good[texts.codes], zones)

    def _ended(
        self, block: Block, stamps: Stamps, rows: Rows, problems: list[str]
    ) -> tuple[Rows, Indices]:
        """`rows` come with their places in the block as their times, and those go back with them.

        Each interval of a day gets its own row.
        """
        axis, kind, slots, place = self._axis, self._clock.kind, self._layout.slots, rows.time
        time = stamps.shown[place]
        if kind != "date":
            if self._starts:
                raise ReadingError(
                    f"The starts of intervals under {self._header!r} are not dates. Write them as "
                    "2024-01-31 13:15."
                )
            axis.take(f"{kind}s", self._table.source)
            counted = kind == "label" and not self._table.live
            return rows._replace(time=axis.count(time) if counted else time), place
        zoned = stamps.zones is not None or stamps.instants or self._zone
        axis.take(ZONED if zoned else LOCAL, self._table.source)
        rows = rows._replace(
            channel=np.broadcast_to(rows.channel, (len(place), rows.channel.shape[1]))
        )
        length: Indices = np.zeros(len(place), dtype=np.int64)
        elapsed = length
        if self._starts or self._options.interval:
            rows, stated = self._lengths(block, stamps, rows)
            length = stated * self._starts
        if len(self.times.columns) > 1 and not self._starts:
            time = self._days_ends(time, rows.channel.max(1))
        if self._starts or self._notes.columns:
            edge = "start" if length.any() else "end"
            self._notes.columns[self._header] = (
                f"the {edge} of each interval"
                if length.any() or not self._starts
                else "instants, as no sensor has an interval"
            )
        if slots:  # numbered ones count from midnight, if the day has as many as its hours hold
            last_hour = np.isnan(rows.values[:, -max(HOUR // slots.length, 1) :]).all(1)
            counts = slots.numbered & (last_hour | (slots.starts[-1] >= DAY))
            row, slot = np.nonzero(~np.isnan(rows.values))
            rows = Rows(place[row], rows.channel[row], rows.values[row, slot, None], rows.done)
            place, length, elapsed = rows.time, length[row], slots.starts[slot] * counts[row]
            time = time[row] + slots.starts[slot] - elapsed
        for column in self._layout.roles["period"][:1]:
            codes, texts = block.texts(column)
            numbers = pd.to_numeric(pd.Series(texts), errors="coerce").fillna(0).to_numpy(int)
            elapsed = (numbers[codes[place]] - 1) * length
            if not length.all() or elapsed.min() < 0 or elapsed.max() >= DAY + HOUR:
                raise ReadingError(
                    f"The column {self._layout.header[column]!r} must count the intervals of each "
                    "day from 1. Give their length with --interval (interval=), such as 30min."
                )
        if not zoned and elapsed.max(initial=0) >= DAY:
            raise ReadingError(
                f"row {block.rows[place[elapsed.argmax()]]}: this day is longer than 24 hours, as "
                "when clocks go back. Name the zone with --timezone (timezone=)."
            )
        time = self._in_utc(time, stamps, rows) if zoned else time
        for k in np.flatnonzero(time == NEVER):
            if np.isfinite(rows.values[k][rows.values[k] != 0]).any():
                problems.append(
                    f"row {block.rows[place[k]]}: the clocks of {self._zone or 'its zone'} never "
                    "showed its time, as they went forward. Give the zone that the times are in, "
                    "such as UTC or Etc/GMT-1."
                )
                break
        return rows._replace(time=time + elapsed + length).take(time != NEVER), place[time != NEVER]

    def _lengths(self, block: Block, stamps: Stamps, rows: Rows) -> tuple[Rows, Indices]:
        """Each row's interval: as the table states it, or an option, or else the sensors."""
        layout, place, option = self._layout, rows.time, self._options.interval
        length = np.full(len(place), option) if option else self._channels.lengths(rows.channel)
        said = " ".join(layout.header[k] for k in layout.roles["period"]).lower()
        usual = [span for word, span in _PERIODS.items() if word in said and not option]
        if layout.slots or usual:
            length = np.full(len(place), layout.slots.length if layout.slots else usual[0])
        elif (
            self.times.until
            and (ends := self._stamps(block, self.spelt(block, True), [])).good[place].all()
        ):
            length = _between(ends.shown[place] - stamps.shown[place], int(length[0]))
        elif not option:
            return rows, length
        return rows._replace(
            values=rows.values * self._channels.stated(rows.channel, length)
        ), length

    def _days_ends(self, shown: Indices, keys: Indices) -> Indices:
        """A 00:00 that follows its channel's last hour under the same date is that day's end."""
        both = pd.concat([self._latest, pd.Series(shown, keys)])
        before = both.groupby(level=0).shift(fill_value=0).to_numpy()[len(self._latest) :]
        self._latest = both[~both.index.duplicated("last")]
        return shown + DAY * (
            (shown % DAY == 0) & (abs(before - shown - DAY + HOUR // 2) <= HOUR // 2)
        )

    def _in_utc(self, shown: Indices, stamps: Stamps, rows: Rows) -> Indices:
        if stamps.instants:
            self._axis.saw(stamps.instants, shown)
            return shown
        zones = np.full(1, self._zone) if stamps.zones is None else stamps.zones[rows.time]
        (codes, distinct), times = pd.factorize(zones), shown.copy()
        slow, keys = bool(self._channels.intervals.any()), rows.channel.max(1)
        for k, zone in enumerate(distinct):
            own = codes == k if len(distinct) > 1 else slice(None)
            times[own] = found = self._localiser(zone)(
                shown[own], keys[own], not self._starts, slow
            )
            self._axis.saw(zone, found[found != NEVER])
        return times


def _between(stated: Indices, usual: int) -> Indices:
    """From ends less starts, where an end may be 23:59, or on the next day, or on another clock."""
    stated = np.where(stated < -HOUR, stated % DAY, stated)
    stated += SECOND * (stated % MINUTE == MINUTE - SECOND)
    stated += MINUTE * (stated % (5 * MINUTE) == 4 * MINUTE)
    usual = usual or int(np.median(stated))
    return np.where(stated <= 0, stated + HOUR, np.where(stated - usual == HOUR, usual, stated))


def _undigited(text: str) -> str:
    match = _COMPACT.fullmatch(text)
    return f"{match[1]}-{match[2]}-{match[3]} {match[4] or ''}".strip() if match else text


def _offset(zone: str) -> str:
    """A bare number in a column of zones is hours or, past 14, minutes."""
    if not re.fullmatch(r"[-+]?(\d{1,3})(\.\d+)?", zone):
        return zone
    minutes = round(abs(ahead := float(zone)) * (60 if abs(ahead) <= 14 else 1))
    return f"{'-' if ahead < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}"


def _zone_in(header: str, given: tzinfo | None) -> tzinfo | None:
    """The zone that a header names, or else the user's. `CET/CEST` is the user's, if it fits."""

    def winter(*zones: tzinfo) -> timedelta:
        dates = (datetime(2025, month, 1, tzinfo=zone) for zone in zones for month in (1, 7))
        return min(date.utcoffset() or timedelta() for date in dates)

    for text in _ZONE.findall(header):
        names = text.split("/")
        if text in _EITHER_SEASON or (names[1:] and set(names) <= ABBREVIATIONS.keys()):
            if given and winter(given) != winter(*(ABBREVIATIONS[name] for name in names)):
                raise ReadingError(
                    f"The times under {header!r} are not in the zone of --timezone, and may or may "
                    "not follow summer time. Name their zone, as in --column "
                    f'"{header}=time Europe/Paris" or "{header}=time UTC+1".'
                )
        elif zone := ABBREVIATIONS.get(text) or zone_named(text):
            return zone
    return given
