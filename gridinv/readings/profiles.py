"""A user's table of forecasts or billing data by load, as the power expected at any time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Phasors, Reals, complex_of
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.readings.channels import UNKNOWN, Channels
from gridinv.readings.intake import Intake, Tables, located, of_frame
from gridinv.readings.names import Names, UnknownNames
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.layout import name_and_unit
from gridinv.readings.times import as_dates
from gridinv.readings.timing.reports import Reports
from gridinv.readings.units import ENERGIES, unit_named

_COARSE_S = 23 * 3600  # a day, even when the clocks go forward
_GAP = 1.5  # times the usual step
# Beyond this many times the filed sizes, either way, the unit is wrong.
_WRONG_UNIT = 100.0
_OPTIONS = ("dayfirst", "yearfirst", "decimal", "skip_unknown")


class _Series(NamedTuple):
    """One customer's P or Q, in MW or Mvar.

    Attributes:
        loads: Its places in `Grid.loads`.
        means: Each value is the mean over the interval that ends at its time.
    """

    loads: list[int]
    reactive: bool
    seconds: Reals
    values: Reals
    means: bool

    @property
    def step(self) -> float:
        return float(np.median(np.diff(self.seconds))) if len(self.seconds) > 1 else np.inf

    def at(self, seconds: Reals) -> Reals:
        """Values a day or more apart hold beyond the table, and others for one step."""
        step = self.step
        place = np.searchsorted(self.seconds, seconds).clip(max=len(self.values) - 1)
        found = self.values[place] if self.means else np.interp(seconds, self.seconds, self.values)
        inside = (seconds >= self.seconds[0] - step) & (seconds <= self.seconds[-1] + step)
        return np.where(inside | (step >= _COARSE_S), found, np.nan)


@dataclass(frozen=True, eq=False)
class Profiles:
    """What a table expects of a grid's loads. Make one with `profiles_of`.

    Attributes:
        coarse: Its values are a day or more apart, so they say nothing of the time of day.
        notes: What the user should know of how it was read.
    """

    grid: Grid
    series: Sequence[_Series]
    times: pd.DatetimeIndex
    coarse: bool
    notes: tuple[str, ...]

    def __call__(self, time: pd.DatetimeIndex) -> Phasors:
        """Each load's P + jQ, with NaN for what is not given.

        A table with no zone is read by the clock of `time`.
        """
        if self.times.tz is not None and time.tz is None and not self.coarse:
            raise ReadingError(
                "The profiles' times have a zone, and the readings' have none. Name the readings' "
                "zone with --timezone (timezone=)."
            )
        seconds = _seconds(time if self.times.tz else time.tz_localize(None))
        parts = np.full((2, len(time), len(self.grid.loads)), np.nan)
        for series in self.series:
            loads = [self.grid.loads[k] for k in series.loads]
            size = np.array([abs(load.base) for load in loads]) + 1e-12
            share = size / size.sum() * loads[0].sign
            parts[int(series.reactive)][:, series.loads] = series.at(seconds)[:, None] * share
        return complex_of(*parts)


class _Loads(Channels):
    """Lets the readers of readings take profiles: each name of a load stands in for a sensor.

    A load goes by its name or as `kind.index`, with `.q` for Q.
    """

    def __init__(self, grid: Grid) -> None:
        elements: dict[str, list[int]] = {}
        for k, load in enumerate(grid.loads):
            elements.setdefault(f"{load.kind}.{load.index}", []).append(k)
        if not elements:
            raise ReadingError(f"Grid {grid.name!r} has no loads. Leave out the profiles.")
        uses = Counter(grid.loads[own[0]].name for own in elements.values())
        named = {grid.loads[own[0]].name: key for key, own in elements.items()}
        spellings = {name: key for name, key in named.items() if name and uses[name] == 1}
        spellings |= {key: key for key in elements}
        columns = {
            name + suffix: Sensor(name + suffix, kind, "load", key, 1.0)
            for suffix, kind in ((".p", "p"), (".q", "q"), ("", "p"))
            for name, key in spellings.items()
        }
        super().__init__(sorted(columns.values(), key=_plain_first), grid)
        self.unknown = UnknownNames(self.names, "load", "call {} by kind and index as in 'load.3'")
        self._network, self._elements = grid, elements
        self._energy: dict[int, bool] = {}  # of the columns that have been given a unit

    def find(self, name: str, label: str, unit: str, names: Names) -> tuple[int, float]:
        name, named = name_and_unit(name, names)
        sensor, unit = names.find(name), unit or name_and_unit(label, names)[1] or named
        return (UNKNOWN, 1) if sensor is None else (sensor, self.gain(sensor, unit) if unit else 1)

    def gain(self, sensor: int, text: str) -> float:
        """To MW or MWh, and their reactive twins."""
        own, unit = self.sensors[sensor], unit_named(text) or ""
        factors = own.quantity.units
        if ENERGIES.get(unit, unit) not in factors:
            raise ReadingError(
                f"Profile {own.name!r}: unit {text!r} does not suit it. Use {listing(factors)}, "
                f"or an energy such as {next(iter(factors))}h. A reactive power's name ends in .q."
            )
        if self._energy.setdefault(sensor, unit in ENERGIES) != (unit in ENERGIES):
            raise ReadingError(f"Profile {own.name!r} has powers and energies. Keep to one.")
        return factors[ENERGIES.get(unit, unit)]

    def profiles(self, time: pd.Index, reports: Reports, notes: Sequence[str]) -> Profiles:
        if (dates := as_dates(time)) is None or dates.hasnans:
            raise ReadingError(
                "The profiles need a column `time` with a date in every row, such as "
                "2025-05-05 12:00. A single row holds at all times."
            )
        at, values = (
            _seconds(dates)[reports.time],
            np.where(np.isinf(reports.value), np.nan, reports.value),
        )
        series: dict[tuple[object, str], tuple[str, _Series]] = {}
        for k, own in pd.Series(at).groupby(reports.sensor).indices.items():
            sensor, cells = self.sensors[k], (at[own], values[own])
            if np.isfinite(cells[1]).any():
                key, new = (sensor.element, sensor.measurement_type), self._series(k, *cells)
                if (first := series.setdefault(key, (sensor.name, new))[0]) != sensor.name:
                    raise ReadingError(
                        f"Profiles {first!r} and {sensor.name!r} are of one load. Keep one of them."
                    )
        kept = [own for _, own in series.values()]
        self._check_size([own for own in kept if not own.reactive])
        coarse = all(own.step >= _COARSE_S for own in kept)
        times = dates.unique().sort_values()
        return Profiles(self._network, kept, times, coarse, tuple(notes))

    def _series(self, sensor: int, seconds: Reals, values: Reals) -> _Series:
        """Values at one time are averaged, as those of an hour that the clocks go through twice."""
        own, each = self.sensors[sensor], pd.Series(values).groupby(seconds).mean()
        seconds, values = each.index.to_numpy(), each.to_numpy()
        if energy := self._energy.get(sensor, False):
            if len(seconds) < 2:
                raise ReadingError(
                    f"Profile {own.name!r}: an energy is counted from the row before, and it has "
                    "one row. Add an empty value for when the count began, or give a mean power."
                )
            spans = np.diff(seconds, prepend=2 * seconds[0] - seconds[1])
            if (usual := np.median(spans[1:])) < _COARSE_S:  # a bill may cover any time
                spans = np.where(spans > _GAP * usual, usual, spans)
            values = values * 3600 / spans
        known, loads = np.isfinite(values), self._elements[str(own.element)]
        return _Series(loads, own.measurement_type == "q", seconds[known], values[known], energy)

    def _check_size(self, active: Sequence[_Series]) -> None:
        if not active:
            raise ReadingError("The profiles give no load's active power. Add that.")
        filed = sum(abs(self._network.loads[k].base) for own in active for k in own.loads)
        peak = sum(np.abs(own.values).max() for own in active)
        if filed and peak and not 1 / _WRONG_UNIT < peak / filed < _WRONG_UNIT:
            taken = "Check their unit" if self._energy else "They were taken as MW. Give their unit"
            raise ReadingError(
                f"The profiles reach {peak / filed:.3g} times the grid file's loads. {taken}, in "
                "each header, as in 'name [kW]', or in a column 'unit'."
            )


def profiles_of(table: pd.DataFrame | Tables, grid: Grid, **options: Any) -> Profiles:
    """From a table that is laid out like readings, with loads in place of sensors.

    Of the options of `ReadOptions.of`, those for dates, numbers and unknown names apply.
    """
    loads, tables = _Loads(grid), of_frame(table) if isinstance(table, pd.DataFrame) else table
    own = {name: options[name] for name in _OPTIONS if name in options}
    intake = Intake(tables, loads, ReadOptions.of(**own))
    times, parts, count = list[pd.Index](), list[Reports](), 0
    for rows in intake:
        times.append(intake.axis.index(rows.time) if rows.labels is None else rows.labels)
        parts.append(rows._replace(time=count + np.arange(len(rows.time))).reports(gaps=True))
        count += len(rows.time)
        limits.VALUES.check(3 * count * rows.values.shape[1], "The table of profiles")
    intake.notes.empty = 0  # an empty cell is no fault here
    notes = [f"In the profiles: {note}" for note in intake.sentences()]
    with located(next(iter(tables))):
        return loads.profiles(times[0].append(times[1:]), Reports.joined(parts), notes)


def _plain_first(sensor: Sensor) -> bool:
    return sensor.name.endswith((".p", ".q"))


def _seconds(time: pd.DatetimeIndex) -> Reals:
    """In UTC if they have a zone."""
    return (time.values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
