"""What the estimator takes from the snapshots' times, which may also be mere labels."""

import re
from datetime import datetime, timedelta
from numbers import Real

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Indices, Reals
from gridinv.readings.parsing.clock import dates_of, kind_of
from gridinv.readings.timing.reports import SECOND

CLOCKS_GO_BACK = np.timedelta64(1, "h")
"""How far local time may step back among snapshots that are in order."""


def time_order(time: pd.Index) -> Indices | slice:
    """What puts snapshots in the order of time.

    Where times repeat, as when clocks go back or two runs are joined, the rows stay as they were
    given, or are reversed if they are newest first.
    """
    backwards = np.arange(len(time))[::-1]
    if (dates := as_dates(time)) is None:
        counts_down = time.dtype.kind in "iufm" and time.is_monotonic_decreasing and time.is_unique
        return backwards if counts_down and len(time) > 1 else slice(None)
    if dates.is_monotonic_increasing:
        return slice(None)
    if dates.is_unique:
        return dates.argsort()
    return backwards if _advances(dates.values[::-1]) else slice(None)


def minutes(time: pd.Index) -> Indices:
    """Each snapshot's minute past the hour, or 0."""
    if (dates := as_dates(time)) is not None and not dates.hasnans:
        return dates.minute.to_numpy()
    return np.zeros(len(time), dtype=int)


def seconds(time: pd.Index) -> Reals | None:
    """Each snapshot's time in seconds, or None for numbers, labels, or times with a gap (NaT).

    Dates count from 1970: in UTC if they have a zone, and otherwise as the clock showed them.
    """
    if time.dtype.kind == "m":
        spans = pd.TimedeltaIndex(time)
        return None if spans.hasnans else spans.to_numpy() / np.timedelta64(1, "s")
    if (dates := as_dates(time)) is None or dates.hasnans:
        return None
    return (dates.values - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def seconds_of(time: object) -> float:
    """One time as `seconds` has it. A number is seconds."""
    found = time.to_timestamp() if isinstance(time, pd.Period) else time
    if isinstance(time, str):
        text = time.strip()
        try:
            found = float(text) if "-" not in text[1:] else datetime.fromisoformat(text)
        except ValueError:
            found = None if (dates := as_dates(pd.Index([text]))) is None else dates[0]
    elif isinstance(time, np.datetime64 | np.timedelta64):
        found = pd.Index([time])[0]
    if isinstance(found, pd.Timestamp):
        return found.value / SECOND
    if isinstance(found, datetime) and found is not pd.NaT:
        return found.timestamp() if found.tzinfo else (found - datetime(1970, 1, 1)).total_seconds()
    if isinstance(found, timedelta):
        return found.total_seconds()
    if isinstance(found, Real) and np.isfinite(float(found)):
        return float(found)
    raise ReadingError(
        f"{time!r} is not a time that can be read. Give a datetime, text such as "
        "2024-01-31 13:15, or a number of seconds."
    )


def unread_dates(time: pd.Index) -> bool:
    """Whether several times are text that looks like dates, and whose order is not known."""
    if len(time) < 2 or time.inferred_type != "string":
        return False
    return bool(re.search(r"\d[./:]\d", str(time[0]))) and as_dates(time) is None


def as_dates(time: pd.Index) -> pd.DatetimeIndex | None:
    """The times, if all are dates. Text is read as in a file; several offsets become UTC."""
    if isinstance(time, pd.PeriodIndex):
        return time.to_timestamp()
    if time.dtype.kind == "M":
        return time if isinstance(time, pd.DatetimeIndex) else pd.DatetimeIndex(time)
    if isinstance(time, pd.CategoricalIndex):
        return as_dates(pd.Index(time.to_numpy()))
    if time.inferred_type == "string":
        return _from_text(time)
    if time.inferred_type not in ("datetime", "date"):
        return None
    dates = pd.to_datetime(time, utc=True, errors="coerce")
    return None if dates.hasnans else dates


def _from_text(time: pd.Index) -> pd.DatetimeIndex | None:
    if time.empty or time.hasnans or kind_of(time[0].strip()) != "date":
        return None
    codes, distinct = pd.factorize(time)
    dates = dates_of([text.strip() for text in distinct.tolist()])
    return None if dates is None else dates[codes]


def _advances(dates: np.ndarray) -> bool:
    latest = np.fmax.accumulate(dates)
    return dates[0] < dates[-1] and not (dates < latest - CLOCKS_GO_BACK).any()
