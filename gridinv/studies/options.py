"""Checking what a study is asked: powers over time, directions and risks."""

from collections.abc import Hashable, Iterable, Mapping
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Reals
from gridinv.readings.times import as_dates

_DIRECTIONS = {"export": -1.0, "import": 1.0}
_LEAST_RISK, _MOST_RISK = 0.001, 0.5
# A safe figure is the k-th lowest of n draws, which is too high with probability k / (n + 1).
_FEWEST_DRAWS, _FEWEST_BELOW = 100, 2


def sign_of(direction: str) -> float:
    """1 for power that is drawn, and −1 for power that is fed."""
    if not isinstance(direction, str) or direction not in _DIRECTIONS:
        raise OptionError(f"direction {direction!r} is unknown. Use export or import.")
    return _DIRECTIONS[direction]


def draws_for(risk: float) -> tuple[int, int]:
    """How many draws a risk takes, and the place among them, from 0, of the safe one."""
    if not isinstance(risk, Real) or not _LEAST_RISK <= risk <= _MOST_RISK:
        raise OptionError(
            f"The risk cannot be {risk!r}. Give a probability from {_LEAST_RISK} to {_MOST_RISK}, "
            "such as 0.05 for 5%."
        )
    below = max(ceil(_FEWEST_DRAWS * risk - 1e-9), _FEWEST_BELOW)
    return ceil(below / risk - 1e-9) - 1, below - 1


def names_in(names: Any) -> list[Hashable]:
    """One name, or several."""
    found = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not found:
        raise OptionError("The list of customers is empty. Name at least one.")
    return found


def by_name(values: Any, what: str) -> Mapping[Hashable, Any]:
    """A dict, a Series by name, or a DataFrame with a column for each name."""
    if values is not None and not isinstance(values, Mapping | pd.Series | pd.DataFrame):
        raise OptionError(f"{what} is a {type(values).__name__}. Give a dict, by name.")
    return {} if values is None else dict(values.items())


def over_time(values: Any, time: pd.Index, what: str, most: float = np.inf) -> Reals:
    """A value for each snapshot: from one number, a Series by time, or a list in their order.

    Values above `most` are cut to it.
    """
    if isinstance(values, pd.Series) and not values.index.equals(time):
        values = _at_times(values, time, what)
    try:
        found = np.array(np.broadcast_to(np.asarray(values, dtype=float), len(time)))
    except (TypeError, ValueError):
        raise OptionError(
            f"{what} must be a number, a Series over time, or {len(time):,} numbers: one for "
            "each snapshot."
        ) from None
    if (absent := ~np.isfinite(found := found.clip(max=most))).any():
        raise OptionError(f"{what} has no value at {listing(time[absent], 3)}. Give one, or 0.")
    return found


def _at_times(values: pd.Series, time: pd.Index, what: str) -> pd.Series:
    if time.dtype.kind == "M" and values.index.inferred_type == "string":
        dates = as_dates(values.index)
        values = values if dates is None else values.set_axis(dates)
    if not values.index.is_unique:
        twice = values.index[values.index.duplicated()]
        raise OptionError(f"{what} has two values at {listing(twice, 3)}. Give one.")
    rows = values.index.get_indexer(time)
    if (rows < 0).any():
        own = f"run from {values.index[0]} to {values.index[-1]}" if len(values) else "are none"
        raise OptionError(
            f"{what} has no value at {listing(time[rows < 0], 3)}. Its times {own}. Give it a "
            "value at each snapshot's time, in the same time zone."
        )
    return values.iloc[rows]


def row_at(time: pd.Index, label: Hashable, *, exact: bool = False) -> int:
    """The row of a time. Among dates an integer counts rows.

    A day's date stands for its first snapshot or, with `exact`, for its midnight.
    """
    try:
        key = label
        if exact and isinstance(label, str) and isinstance(time, pd.DatetimeIndex):
            stamp = pd.Timestamp(label)
            key = stamp if stamp.tz else stamp.tz_localize(time.tz)
        if isinstance(label, int | np.integer) and not pd.api.types.is_numeric_dtype(time):
            return range(len(time))[label]
        return int(np.ravel(np.arange(len(time))[time.get_loc(key)])[0])
    except (LookupError, TypeError, ValueError, pd.errors.InvalidIndexError) as error:
        raise OptionError(
            f"The result has no snapshot at {label!r}. Give a time from {time[0]} to {time[-1]}."
        ) from error
