"""Reading times as people and historians write them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from gridinv.physics.arrays import Flags

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PART = rf"[0-9]{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = re.compile(
    rf"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?P<a>{_PART})(?:st|nd|rd|th)?(?P<mark>[-/.\s])\s*(?P<b>{_PART})(?:st|nd|rd|th)?
    [-/.,\s]+(?P<c>[0-9]{{1,4}})
    (?:[T_,:\s]+(?P<hour>[0-9]{{1,2}})
       (?:[:.]?(?P<minute>[0-9]{{2}})(?:[:.]?(?P<second>[0-9]{{2}}(?:[.,][0-9]+)?))?)?
       \s*(?P<half>[ap]m\b)?)?
    \s*(?P<offset>(?:UTC|GMT)?[-+][0-9]{{1,2}}(?::?[0-9]{{2}})?|Z)?
    \s*[\[(]?(?P<zone>(?-i:[A-Z]{{3,4}})|utc|gmt|[a-z]+/[-+\w/]+)?[\])]?""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER = re.compile(r"-?[0-9]{1,18}([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_ISO_LINES = re.compile(r"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?\n)++", re.ASCII)
_OFFSET = re.compile(r"(?:UTC|GMT)? ?(?:([-+]) ?([0-9]{1,2})(?::?([0-9]{2}))?(?::00)?|Z|(?<=.))")
_YEARS = range(1700, 2250)  # what pandas can hold
_DAY_ONE = (datetime(1900, 1, 1), datetime(1904, 1, 2))  # 24:00, in Excel's two calendars
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
# The hours by which each name for winter time is ahead of UTC, and its name for summer time.
_SEASONS = {
    **{"GMT/BST": 0, "WET/WEST": 0, "CET/CEST": 1, "MEZ/MESZ": 1, "EET/EEST": 2},
    **{"EST/EDT": -5, "CST/CDT": -6, "MST/MDT": -7, "PST/PDT": -8, "AKST/AKDT": -9, "HST/HDT": -10},
    **{"AWST/AWDT": 8, "ACST/ACDT": 9.5, "AEST/AEDT": 10, "NZST/NZDT": 12},
}
ABBREVIATIONS = {
    name: timezone(timedelta(hours=hours + summer))
    for pair, hours in _SEASONS.items()
    for summer, name in enumerate(pair.split("/"))
}


class UnclearTimeError(Exception):
    """Its arguments are a text that may mean several times, and a sentence on how to settle it."""


class Stamps(NamedTuple):
    """Some times as a clock showed them: nanoseconds from 1970, or numbers, or labels.

    Attributes:
        good: Whether each could be read.
        zones: The zone that each names, or None if they name none.
        instants: Their zone, if they are in UTC already.
    """

    shown: np.ndarray
    good: Flags
    zones: np.ndarray | None = None
    instants: tzinfo | None = None


def zone_named(text: str) -> tzinfo | None:
    """The zone of `Europe/Berlin`, `UTC`, `+01:00` or `GMT-5`, or None."""
    if match := _OFFSET.fullmatch(text.strip().upper()):
        ahead = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
        return timezone(-ahead if match[1] == "-" else ahead) if not ahead.days else None
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(text.strip())
    return None


class Clock:
    """Reads the times of one table. They are dates, numbers or labels, as the first is.

    Args:
        order: Is asked for the order of the parts of 01/02/24, such as `dmy`, or None.
        zone: The user's, whose abbreviations come before the usual ones.

    Attributes:
        kind: `date`, `number`, `label`, or "" before the first time.
    """

    def __init__(self, order: Callable[[], str | None], zone: tzinfo | None = None) -> None:
        self._ask, self._zone, self.kind = cache(order), zone, ""
        self._order: str | None = None
        self._zoned: bool | None = None
        self._date = lru_cache(1 << 15)(self._parsed)  # a file in meter order repeats its times

    def read(self, texts: Sequence[str]) -> Stamps:
        """The texts come trimmed."""
        good = np.fromiter(map(bool, texts), bool, len(texts))
        filled = list(filter(None, texts))
        if filled and not self.kind:
            self.kind = kind_of(filled[0])
        if self.kind == "number":
            good = np.array([bool(_NUMBER.fullmatch(text)) for text in texts], dtype=bool)
            pairs = zip(texts, good, strict=True)
            return Stamps(
                pd.to_numeric([t.replace(",", ".") if g else "0" for t, g in pairs]), good
            )
        if self.kind != "date":
            return Stamps(np.array(texts, dtype=object), good)
        shown = np.zeros(len(texts), dtype=np.int64)
        if not self._zoned and _ISO_LINES.fullmatch("\n".join(filled) + "\n"):
            with suppress(ValueError):  # 24:00, or a date that does not exist
                dates = pd.to_datetime(filled, format="ISO8601", cache=False)
                shown[good], self._zoned = dates.as_unit("ns").asi8, False
                return Stamps(shown, good)
        self._ask.cache_clear()  # later lines of a stream may show the order
        found = [self._date(text) for text in texts]
        shown[:] = [date[0] if date else 0 for date in found]
        zones = np.array([date[1] if date else None for date in found]) if self._zoned else None
        return Stamps(shown, np.array([date is not None for date in found], dtype=bool), zones)

    def _parsed(self, text: str) -> tuple[int, tzinfo | None] | None:
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            try:
                if (match := _DATE.fullmatch(text)) is None:
                    return None
                date = _at(datetime(*self._day(match)), match)
                date = date.replace(tzinfo=self._zone_of(match, date.year))
            except (ValueError, OverflowError):
                return None
        if self._zoned is None:
            self._zoned = date.tzinfo is not None
        if self._zoned != (date.tzinfo is not None) or date.year not in _YEARS:
            return None
        return (date.replace(tzinfo=None) - _EPOCH) // _MICROSECOND * 1000, date.tzinfo

    def _zone_of(self, match: re.Match[str], year: int) -> tzinfo | None:
        if (name := match["offset"] or match["zone"]) is None:
            return None
        for month in (1, 7) if self._zone and name.isalpha() else ():
            if (date := datetime(year, month, 1, tzinfo=self._zone)).tzname() == name:
                return timezone(date.utcoffset() or timedelta())
        if (zone := ABBREVIATIONS.get(name) or zone_named(name)) is None:
            raise UnclearTimeError(
                match[0], f"the zone {name} is unknown. Name it in full with --timezone."
            )
        return zone

    def _day(self, match: re.Match[str]) -> tuple[int, int, int]:
        """The year, the month and the day."""
        parts = match["a"], match["b"], match["c"]
        numbers = (int(p) if p.isdigit() else _MONTHS.index(p[:3].lower()) + 1 for p in parts)
        order = "ymd" if len(parts[0]) == 4 else "dmy"
        if not parts[0].isdigit():
            order = "mdy"
        elif _needs_order(match):
            self._order = self._order or self._ask()
            if self._order is None and match["mark"] != ".":  # dots put the day first
                year = "" if len(parts[2]) == 4 else ", or --yearfirst if it begins with the year"
                raise UnclearTimeError(
                    match[0],
                    f"nothing shows the order of the parts of {match[0]!r}. Give --dayfirst or "
                    f"--monthfirst (dayfirst=True or False){year}, or write dates as 2024-01-31.",
                )
            order = self._order or order
        found = dict(zip(order, numbers, strict=True))
        century = 0 if found["y"] > 99 else 2000 if found["y"] < 70 else 1900
        return century + found["y"], found["m"], found["d"]


def order_shown(texts: Iterable[str]) -> str | None:
    """The order of the parts of dates such as 01/02/24, if these show it.

    A day may be above 12. And from one date to another of its month, only the day changes.
    """
    before: tuple[int, int, int] | None = None
    year_last = day_first = usual = False
    for match in filter(None, map(_DATE.fullmatch, texts)):
        if not _needs_order(match):
            continue
        a, b, c = date = int(match["a"]), int(match["b"]), int(match["c"])
        same = [own == other for own, other in zip(date, before or date, strict=True)]
        if b > 12:
            return "mdy"
        if len(match["c"]) < 4 and (a > 31 or same == [True, True, False]):
            return "ymd"
        year_last |= not 0 < c < 32 or match["mark"] == "." or same == [False, True, True]
        if (day_first := day_first or a > 12) and year_last:
            return "dmy"
        before, usual = date, match["mark"] == "/" and a <= c
    return "dmy" if day_first and usual else None


def cell_text(cell: object) -> str:
    """A spreadsheet's cell as text. It holds 24:00 as a span, or as its calendar's first day."""
    if isinstance(cell, datetime) and cell in _DAY_ONE:
        return "24:00:00"
    if isinstance(cell, timedelta) and cell == timedelta(days=1):
        return "24:00:00"
    if isinstance(cell, timedelta) and timedelta() <= cell < timedelta(days=1):
        return str((datetime(2000, 1, 1) + cell).time())
    return str(cell)


def kind_of(text: str) -> str:
    """Whether a time is a `number`, a `date` or a `label`."""
    if _NUMBER.fullmatch(text):
        return "number"
    with suppress(ValueError):
        return "date" if _DATE.fullmatch(text) or datetime.fromisoformat(text) else "label"
    return "label"


def dates_of(texts: Sequence[str]) -> pd.DatetimeIndex | None:
    """The texts as dates, if all can be read so. Several zones become UTC."""
    with suppress(UnclearTimeError):
        shown, good, zones, _ = Clock(lambda: order_shown(texts)).read(texts)
        if good.all() and zones is None:
            return pd.DatetimeIndex(shown.view("M8[ns]"))
        if good.all() and zones is not None:
            naive = pd.DatetimeIndex(shown.view("M8[ns]")).to_pydatetime()
            dates = [date.replace(tzinfo=zone) for date, zone in zip(naive, zones, strict=True)]
            return pd.to_datetime(dates, utc=True).tz_convert(
                UTC if len({*zones}) > 1 else zones[0]
            )
    return None


def _needs_order(match: re.Match[str]) -> bool:
    a, b, c = match["a"], match["b"], match["c"]
    return a.isdigit() and b.isdigit() and len(a) <= 2 and (int(a) != int(b) or len(c) < 4)


def _at(day: datetime, match: re.Match[str]) -> datetime:
    """The day at the time of day that `match` gives. 24:00 is the day's end."""
    hour, minute = int(match["hour"] or 0), int(match["minute"] or 0)
    second = float((match["second"] or "0").replace(",", "."))
    if (hour, minute, second) > (24, 0, 0) or minute > 59 or second >= 60:
        raise ValueError(match[0])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return day + timedelta(hours=hour, minutes=minute, seconds=second)
