"""From the user's DataFrame, dict or array to the numbers that the estimator takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.readings.channels import Channels
from gridinv.readings.intake import Intake, of_frame
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.numbers import is_word
from gridinv.readings.record import Readings
from gridinv.readings.snapshots import Snapshots
from gridinv.readings.times import unread_dates
from gridinv.readings.timing.fill import Scatter, needs_filling


def align(
    frame: pd.DataFrame | Readings,
    sensors: Sequence[Sensor],
    grid: Grid | None = None,
    spread: Reals | None = None,
    **options: Any,
) -> Readings:
    """A table's readings as snapshots, in new arrays and pandapower's units, with their notes.

    `frame` is laid out as a file may be, or has its times in the index. `Readings` are taken to be
    aligned already. `options` are those of `ReadOptions.of`.
    """
    if isinstance(frame, Readings):
        return frame
    how = ReadOptions.of(**options)
    if not any(options.values()) and (readings := _whole(frame, sensors)):
        notes = (
            Scatter(sensors).add(readings).notes() if np.isnan(readings.values[:2]).any() else []
        )
    else:
        snapshots = Snapshots(Intake(of_frame(frame), Channels(sensors, grid), how), spread)
        ((readings, _),) = snapshots.blocks()
        notes = snapshots.notes()
    lacking = np.flatnonzero(np.isnan(readings.values[0]))
    if len(silent := lacking[np.isnan(readings.values[:, lacking]).all(0)]):
        notes.append(f"There are no readings of {listing(repr(sensors[k].name) for k in silent)}.")
    if unread_dates(readings.time):
        notes.append(
            "The times are text, so the rows were taken to be oldest first. "
            "If they are not, give the times as dates, such as 2025-05-05 12:00."
        )
    return replace(readings, notes=tuple(notes)).scaled(sensors)


def _whole(frame: pd.DataFrame, sensors: Sequence[Sensor]) -> Readings | None:
    """A table that is snapshots already: a column for each sensor in order, under plain times."""
    names = [sensor.name for sensor in sensors]
    if not isinstance(frame, pd.DataFrame) or frame.columns.tolist() != names or frame.empty:
        return None
    values, index = frame.to_numpy(), frame.index
    plain = index.name in (None, "time") and index.dtype.kind in "iuM" and index.is_unique
    if (
        plain
        and values.dtype.kind == "f"
        and not np.isinf(values).any()
        and not needs_filling(sensors)
    ):
        return Readings(index.rename("time"), values.astype(float, copy=False))
    return None


class OneRow:
    """Reads one snapshot at a time, in the sensors' own units."""

    def __init__(self, sensors: Sequence[Sensor], grid: Grid | None) -> None:
        self._sensors, self._grid, self._channels = sensors, grid, Channels(sensors, grid)
        self._order = tuple(self._channels.names.all)
        self._place = {name: k for k, name in enumerate(self._order)}
        self._all, self._positions = np.arange(len(sensors)), self._channels.positions
        self._switches = bool(self._positions.mask.any())

    def __call__(self, readings: Any, watch: bool = False) -> tuple[Reals, Flags | None]:
        """A new array, NaN where missing, and which sensors were given if not all were.

        What has labels is matched by name, and anything else is in the sensors' order. With
        `watch`, a switch that reports 2 is a double point from then on.
        """
        if len(fields := getattr(readings, "_fields", ())) == len(self._order):
            # pandas numbers the fields whose names Python would not allow.
            pairs = zip(fields, self._order, readings, strict=True)
            readings = {name if field[0] == "_" else field: value for field, name, value in pairs}
        elif isinstance(readings, pd.Series):
            labels = readings.index
            if labels.dtype.kind not in "iu" or set(map(str, labels)) <= self._place.keys():
                twice = labels.has_duplicates
                readings = (
                    readings.to_frame().T
                    if twice
                    else dict(zip(labels.tolist(), readings.tolist(), strict=True))
                )
        found = self._named(readings) if isinstance(readings, Mapping) else None
        if found is None and isinstance(readings, Mapping | pd.DataFrame):
            return self._table(
                pd.DataFrame([readings]) if isinstance(readings, Mapping) else readings
            )
        values, given = found or (self._listed(readings), None)
        values[np.isinf(values)] = np.nan
        if self._switches:
            self._positions.see(self._all, values) if watch else None
            values = self._positions.decoded(self._all, values)
        return values, given

    def _named(self, readings: Mapping[Any, Any]) -> tuple[Reals, Flags | None] | None:
        """None unless each name is a sensor's own."""
        try:
            found = np.fromiter(readings.values(), float, len(readings))
            if tuple(readings) == self._order:
                return found, None
            places = [self._place[name] for name in readings]
        except (KeyError, TypeError, ValueError):
            if None in (named := [self._channels.names.find(name) for name in readings]):
                return None
            places = [place for place in named if place is not None]
            found = np.array([*map(self._number, places, readings.values())], dtype=float)
        values, given = np.full(len(self._order), np.nan), np.zeros(len(self._order), dtype=bool)
        values[places], given[places] = found, True
        return values, given

    def _number(self, sensor: int, value: Any) -> float:
        with suppress(TypeError, ValueError):
            return np.nan if value is None or value is pd.NA else float(value)
        if isinstance(value, str) and is_word(value):
            return self._positions.number(sensor, value)
        raise ReadingError(
            f"The reading {value!r} of {self._order[sensor]!r} is not a number. Correct it, or "
            "give None."
        )

    def _table(self, frame: pd.DataFrame) -> tuple[Reals, Flags | None]:
        channels = Channels(self._sensors, self._grid)
        snapshots = Snapshots(Intake(of_frame(frame), channels, ReadOptions()))
        values = self._listed(np.concatenate([piece.values for piece in snapshots.as_stamped()]))
        return values, np.isfinite(values)

    def _listed(self, values: Any) -> Reals:
        wanted = f"A snapshot is {len(self._order)} numbers, in the order of the sensors"
        try:
            row = np.array(values, dtype=float)
        except (TypeError, ValueError) as error:
            raise ReadingError(f"{wanted}: {error}") from error
        if row.size != len(self._order) or row.squeeze().ndim > 1:
            raise ReadingError(f"{wanted}. This has the shape {row.shape}.")
        row[np.ma.getmask(values)] = np.nan
        return row.ravel()
