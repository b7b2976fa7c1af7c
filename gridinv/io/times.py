"""Reading times as people and historians write them."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gridinv.physics.arrays import Flags

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PART = rf"[0-9]{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*"
_DATE = re.compile(
    rf"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?
    (?P<a>{_PART})(?:st|nd|rd|th)?(?P<mark>[-/.\s])\s*(?P<b>{_PART})(?:st|nd|rd|th)?
    [-/.,\s]+(?P<c>[0-9]{{1,4}})
    (?:[T_,\s]+(?P<hour>[0-9]{{1,2}})
       (?:[:.](?P<minute>[0-9]{{2}})(?:[:.](?P<second>[0-9]{{2}}(?:[.,][0-9]+)?))?)?
       \s*(?P<half>[ap]m)?\s*(?:(?P<utc>Z|UTC|GMT)?(?P<offset>[-+][0-9:]{{2,5}})?)
       \s*\[?(?P<zone>[a-z]+/[a-z_/]+)?\]?
    )?""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER = r"-?[0-9]{1,18}([.,][0-9]+)?([eE][-+]?[0-9]+)?"
_YEARS = range(1700, 2250)  # what pandas can hold


class AmbiguousDateError(Exception):
    """Nothing shows whether the day or the month comes first in this text."""


class Clock:
    """Reads the times of one file. They are dates, numbers or labels, as the first one is.

    Args:
        dayfirst: The order of 01/02/2024, or None to take it from the dates that show it.
        everything: Yields the whole time column, to look for such a date.

    Attributes:
        kind: `date`, `number`, `label`, or "" before the first time.
    """

    def __init__(self, dayfirst: bool | None, everything: Callable[[], Iterator[pa.Array]]) -> None:
        self._dayfirst, self._everything = dayfirst, everything
        self._zoned: bool | None = None
        self.kind = ""

    def read(self, cells: pa.Array) -> tuple[pd.Index, Flags]:
        """The times that can be read, and which of the cells they are."""
        if not pa.types.is_string(cells.type):
            self.kind = "date" if pa.types.is_temporal(cells.type) else "number"
            times = pd.Index(cells.to_pandas(date_as_object=False), name="time")
            return times.dropna(), times.notna()
        encoded = cells.fill_null("").dictionary_encode()
        times, good = self._distinct(encoded.dictionary)
        codes = encoded.indices.to_numpy()
        return times[(np.cumsum(good) - 1)[codes[good[codes]]]].rename("time"), good[codes]

    def _distinct(self, cells: pa.Array) -> tuple[pd.Index, Flags]:
        good = pc.not_equal(cells, "").to_numpy(zero_copy_only=False)
        if not self.kind and good.any():
            first = cells[int(good.argmax())].as_py()
            is_number = re.fullmatch(_NUMBER, first)
            self.kind = "number" if is_number else "date" if _is_date(first) else "label"
        if self.kind == "number":
            good = pc.match_substring_regex(cells, f"^{_NUMBER}$").to_numpy(zero_copy_only=False)
            texts = pc.replace_substring(cells.filter(good), ",", ".")
            return pd.Index(pd.to_numeric(texts.to_pandas())), good
        if self.kind != "date":
            return pd.Index(cells.filter(good).to_pylist(), dtype=object), good
        if not self._zoned:
            with suppress(pa.ArrowInvalid):
                times = pd.Index(cells.filter(good).cast(pa.timestamp("ns")).to_pandas())
                self._zoned = False
                return times, good
        dates = [self._date(text) for text in cells.to_pylist()]
        found = [date for date in dates if date is not None]
        # One zone gives a DatetimeIndex. Several offsets stay as they were written.
        mixed = len({date.tzinfo for date in found}) > 1
        times = (
            pd.Index(map(pd.Timestamp, found), dtype=object) if mixed else pd.DatetimeIndex(found)
        )
        return times, np.array([date is not None for date in dates], dtype=bool)

    def _date(self, text: str) -> datetime | None:
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            match = _DATE.fullmatch(text)
            try:
                if match is None:
                    return None
                date = _at(datetime(*self._day(match)), match)
            except (ValueError, KeyError, OverflowError, OSError):
                return None
        if self._zoned is None:
            self._zoned = date.tzinfo is not None
        return date if self._zoned == (date.tzinfo is not None) and date.year in _YEARS else None

    def _day(self, match: re.Match[str]) -> tuple[int, int, int]:
        """The year, the month and the day."""
        parts = match["a"], match["b"], match["c"]
        a, b, c = (int(p) if p.isdigit() else _MONTHS.index(p[:3].lower()) + 1 for p in parts)
        if parts[0].isdigit() and len(parts[0]) == 4:
            return a, b, c
        year = c if len(parts[2]) == 4 else c + (2000 if c < 70 else 1900)
        if not _needs_order(match):
            return (year, b, a) if parts[0].isdigit() else (year, a, b)
        if self._dayfirst is None:
            self._dayfirst = self._order(match)
        return (year, b, a) if self._dayfirst else (year, a, b)

    def _order(self, match: re.Match[str]) -> bool:
        for cells in self._everything():
            for text in cells.drop_null().unique().to_pylist():
                other = _DATE.fullmatch(text)
                if other and _needs_order(other) and max(int(other["a"]), int(other["b"])) > 12:
                    return int(other["a"]) > 12
        if match["mark"] == ".":  # nobody writes the month first with dots
            return True
        raise AmbiguousDateError(match[0])


def _is_date(text: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.fromisoformat(text))
    return bool(_DATE.fullmatch(text))


def _needs_order(match: re.Match[str]) -> bool:
    a, b = match["a"], match["b"]
    return a.isdigit() and b.isdigit() and len(a) <= 2 and int(a) != int(b)


def _at(day: datetime, match: re.Match[str]) -> datetime:
    """The day at the time of day and in the zone that `match` gives. 24:00 is the day's end."""
    hour, minute = int(match["hour"] or 0), int(match["minute"] or 0)
    second = float((match["second"] or "0").replace(",", "."))
    if (hour, minute, second) > (24, 0, 0) or minute > 59 or second >= 60:
        raise ValueError(match[0])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    date = day + timedelta(hours=hour, minutes=minute, seconds=second)
    if match["offset"] or match["utc"]:
        return datetime.fromisoformat(date.isoformat() + (match["offset"] or "Z"))
    return date.replace(tzinfo=ZoneInfo(match["zone"])) if match["zone"] else date
