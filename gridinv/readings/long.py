"""Turning long readings, one a row, into snapshots."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, SensorError, listing
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Locator, Sensor
from gridinv.readings.names import Names, bare
from gridinv.readings.positions import Positions
from gridinv.readings.times import as_dates
from gridinv.readings.units import unit_scale
from gridinv.readings.unknown import UnknownNames

_GOOD = ("good", "ok", "valid", "normal", "true", "yes", "actual", "measured", "g", "a", "y")
_OPC_GOOD = range(192, 220)  # OPC DA's quality codes; lower ones are uncertain or bad


def is_good(flag: object) -> bool:
    """Whether a quality flag vouches for its reading. No flag at all does."""
    text = "" if pd.isna(flag) else str(flag).strip()
    word = bare(text.removesuffix(".0"))
    if word in ("0", "1"):
        raise ReadingError(
            f"The quality flag {text!r} means good in some systems and bad in others. "
            "Write the flags as good and bad, or remove the column."
        )
    if word.isdecimal():
        return int(word) in _OPC_GOOD
    return not text or word in _GOOD or word.startswith("good")


class Pivot:
    """Gathers long readings into snapshots, and counts what it leaves out or merges.

    Attributes:
        unknown: The names that are no sensor's.
        flagged: How many readings each bad quality flag has removed.
        merged: How many second readings of each sensor at one time were averaged in.
    """

    def __init__(
        self, sensors: Sequence[Sensor], grid: Grid | None, skip_unknown: bool = False
    ) -> None:
        self.sensors, self.grid = sensors, grid
        self._locator = cache(lambda: Locator(grid) if grid else None)
        self.names = Names([sensor.name for sensor in sensors])
        self.unknown = UnknownNames(self.names, skip_unknown)
        self.positions = Positions(sensors, grid)
        self.flagged: Counter[str] = Counter()
        self.merged: Counter[str] = Counter()

    def refuse(self, problems: Sequence[str]) -> None:
        """Raise faults that concern only some sensors, if there are any."""
        if problems:
            raise ReadingError(*problems)

    def sensors_of(self, cells: pd.Series, names: Names) -> Indices:
        """The sensor that each cell names. It is -1 for any other name, which `unknown` gets."""
        codes, unique = pd.factorize(cells, use_na_sentinel=False)
        found = np.array([-1 if (k := names.find(n)) is None else k for n in unique], dtype=np.intp)
        self.unknown.add(names.in_full(list(unique[found < 0])), "name")
        return found[codes]

    def bad(self, quality: pd.Series) -> Flags:
        codes, flags = pd.factorize(quality, use_na_sentinel=False)
        bad = np.array([not is_good(flag) for flag in flags], dtype=bool)
        for flag, count in zip(flags[bad], np.bincount(codes)[bad], strict=True):
            self.flagged[str(flag)] += int(count)
        return bad[codes]

    def gains(self, sensor: Indices, units: pd.Series) -> Reals:
        """The factor from each reading's unit, if it has one, to its sensor's."""
        unit, texts = pd.factorize(units, use_na_sentinel=False)
        codes, pairs = pd.factorize(sensor * len(texts) + unit)
        gains, problems = np.ones(len(pairs)), []
        for k, pair in enumerate(pairs):
            meter, text = self.sensors[pair // len(texts)], texts[pair % len(texts)]
            if pd.isna(text) or not str(text).strip() or meter.quantity.is_position:
                continue
            try:
                gains[k] = self.gain(pair // len(texts), str(text))
            except SensorError as error:
                gains[k] = np.nan
                problems.append(f"Sensor {meter.name!r}: {error}")
        self.refuse(problems)
        return gains[codes]

    def gain(self, sensor: int, text: str) -> float:
        meter = self.sensors[sensor]
        return unit_scale(meter, text, self._locator()) / meter.scale

    def snapshots(
        self, times: pd.Index, sensor: Indices, value: Reals
    ) -> tuple[pd.Index, Reals, Indices]:
        """The times in order, the readings as (snapshots, columns), and each column's sensor.

        A time at which most sensors are read twice, as when clocks go back, is two snapshots.
        """
        sensor, present = pd.factorize(sensor)
        width = len(present)
        time, unique = _distinct(times)
        limits.VALUES.check(len(unique) * width, "The table of readings")
        row: Indices = time
        stamps: Indices = np.arange(len(unique))
        if len(time) and np.bincount(time * width + sensor).max() > 1:
            row, stamps = snapshot_rows(time, _passes(time, sensor))
            limits.VALUES.check(len(stamps) * width, "The table of readings")
        known = np.isfinite(value)
        cell, size = (row * width + sensor)[known], len(stamps) * width
        counts = np.bincount(cell, minlength=size)
        for k in np.flatnonzero(counts > 1).tolist():
            self.merged[self.sensors[present[k % width]].name] += int(counts[k]) - 1
        with np.errstate(invalid="ignore"):
            means = np.bincount(cell, value[known], minlength=size) / counts
        if (moving := self.positions.mask[present]).any():  # a position is the last, not the mean
            own = moving[sensor[known]]
            means[cell[own]] = value[known][own]
        return unique[stamps].rename("time"), means.reshape(len(stamps), width), present


def tally(counts: Counter[str]) -> str:
    return listing(f"{count:,} × {word!r}" for word, count in counts.most_common())


def merged_notes(merged: Counter[str]) -> list[str]:
    note = f"A second reading at one time was averaged with the first: {tally(merged)}."
    return [note] if merged else []


def _distinct(times: pd.Index) -> tuple[Indices, pd.Index]:
    """The number of each time, and the distinct ones: in order, unless they are mere labels."""
    if pd.api.types.infer_dtype(times) not in ("string", "mixed", "mixed-integer"):
        return pd.factorize(times, sort=True, use_na_sentinel=False)
    if (dates := as_dates(times)) is None:
        return pd.factorize(times, use_na_sentinel=False)
    _, first, codes = np.unique(dates.values, return_index=True, return_inverse=True)
    return codes, times[first]


def spread(values: Reals, sensors: Indices, width: int) -> Reals:
    """The columns of `values`, which are those `sensors`, among NaN for all the others."""
    limits.VALUES.check(len(values) * width, "The table of readings")
    table = np.full((width, len(values)), np.nan).T
    table[:, sensors] = values
    return table


def _passes(time: Indices, sensor: Indices) -> Indices:
    """For each reading, how often the clock had shown its time before."""
    rows = pd.DataFrame({"time": time, "sensor": sensor})
    nth = rows.groupby(["time", "sensor"]).cumcount().to_numpy()
    firsts, seconds = (np.bincount(time[nth == k], minlength=time.max() + 1) for k in (0, 1))
    most = np.pad(2 * seconds > firsts, 1)
    repeated = (most[1:-1] | ((seconds > 0) & (most[:-2] | most[2:])))[time]
    # The order of the rows, by time or by sensor, tells the passes apart even where one has gaps.
    runs = pd.Series(np.cumsum(np.diff(time, prepend=-1) != 0))
    by_time = runs.groupby(time).rank(method="dense").to_numpy(dtype=np.intp) - 1
    latest = rows.groupby("sensor")["time"].cummax().groupby(sensor).shift()
    by_sensor = (time <= latest).to_numpy(dtype=np.intp)
    for guess in (by_time, by_sensor):
        clash = rows.assign(guess=guess)[repeated].duplicated().any()
        if not clash and guess[repeated].max(initial=0) <= nth.max():
            return guess * repeated
    return nth * repeated


def snapshot_rows(time: Indices, passes: Indices) -> tuple[Indices, Indices]:
    """The snapshot of each reading and the time of each snapshot, a pass after the one before."""
    depth = passes.max() + 1
    keys, row = np.unique(time * depth + passes, return_inverse=True)
    stamps, nth = np.divmod(keys, depth)
    repeated = np.bincount(stamps) > 1
    stretch = np.cumsum(~(repeated & np.roll(repeated, 1)))[stamps]
    order = np.lexsort((stamps, nth, stretch))
    return np.argsort(order)[row], stamps[order]
