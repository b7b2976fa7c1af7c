"""Estimating with some voltmeters blanked, and scoring what they should have read."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gridinv.api import ReadingSource
from gridinv.engines.answer import Batch
from gridinv.errors import ReadingError, SensorError, listing
from gridinv.inference.screening import Screened
from gridinv.inference.statuses import SUSPECT, Cause
from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.physics.arrays import Indices, Reals
from gridinv.pipeline import block_rows
from gridinv.validation.recording import Recording
from gridinv.validation.regression import Regression
from gridinv.validation.voltmeters import Voltmeters, require_voltmeter

_MOST_PASSES = 24
# The snapshots of a pass: about this many readings, within these bounds.
_READINGS, _FEWEST_ROWS, _MOST_ROWS = 250_000, 500, 2000
_HISTORY_ROWS = 3  # times as many
_SQUARED = ("error_pu", "std_pu", "regression_pu")
_MEANS = ("error_pu", "bias_pu", "std_pu", "coverage", "untrusted", "regression_pu")


def validate(
    model: Model,
    readings: ReadingSource,
    *,
    history: ReadingSource | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Blank each voltmeter in turn, and compare the estimate with what the meter recorded.

    Args:
        readings: A table, or files and folders, from other days than the model's history.
        history: What the regression learns from: best the model's own history. Without it, each
            half of the readings is predicted from the other.
        progress: Is called with the share done, from 0 to 1.
        options: How both are read, as in `Model.estimate`.

    Returns:
        A row for each bus with a voltmeter. `attrs["notes"]` says what was sampled or left out.
    """
    require_voltmeter(model.params.sensors)
    meters, notes = Voltmeters(model.params), list[str]()
    now, past = _recordings(model, readings, history, notes, **options)
    rows = int(np.clip(_READINGS // len(model.sensors), _FEWEST_ROWS, _MOST_ROWS))
    if len(now) > rows:
        notes.append(f"{rows:,} of the {len(now):,} snapshots were used, spread through them all.")
    if past and len(past) > _HISTORY_ROWS * rows:
        notes.append(f"The regression learned from {_HISTORY_ROWS * rows:,} of the history's rows.")
    now, past = now.sample(rows), past and past.sample(_HISTORY_ROWS * rows)
    buses = [bus for bus, own in meters.channels.items() if np.isfinite(now.sound[:, own]).any()]
    if not buses:
        raise ReadingError("No voltmeter has a sound reading. Give readings that have voltages.")
    if silent := [bus for bus in meters.channels if bus not in buses]:
        notes.append(f"The voltmeters at these buses have no sound reading: {listing(silent)}.")
    together = meters.apart(buses, _MOST_PASSES)
    if len(together) < len(buses):
        notes.append(
            f"Up to {max(map(len, together))} voltmeters that lie far apart were blanked together."
        )
    groups = [np.concatenate([meters.channels[bus] for bus in own]) for own in together]
    channels = _compare(model, meters, now, past, groups, progress)
    names = np.array(model.sensors)[model.params.recorded_as[0]]
    table = pd.DataFrame(
        [
            {"sensors": " ".join(sorted(names[own])), **pooled(channels.reindex(own))}
            for own in meters.channels.values()
        ],
        pd.Index(list(meters.channels), name="bus"),
    )
    table.attrs["notes"] = tuple(dict.fromkeys(notes))
    return table


def blanked(
    model: Model,
    readings: ReadingSource,
    groups: Sequence[Sequence[str]],
    history: ReadingSource | None = None,
    **options: Any,
) -> pd.DataFrame:
    """As `validate`, on every snapshot, for these groups of voltage sensors. A row a sensor."""
    params, notes = model.params, list[str]()
    meters, names = Voltmeters(params), np.array(model.sensors)[params.recorded_as[0]]
    place = {str(names[k]): k for k in np.flatnonzero(meters.voltage)}
    if wrong := [repr(name) for group in groups for name in group if name not in place]:
        raise SensorError(f"{listing(wrong)} cannot be blanked. Use some of {listing(place)}.")
    if not groups or not all(map(len, groups)):
        raise SensorError("There is nothing to blank. Give groups of one or more sensors' names.")
    now, past = _recordings(model, readings, history, notes, **options)
    columns = [np.array([place[name] for name in group], dtype=int) for group in groups]
    table = _compare(model, meters, now, past, columns, None)
    table.index = pd.Index(names[table.index], name="sensor")
    table.attrs["notes"] = tuple(dict.fromkeys(notes))
    return table


def pooled(table: pd.DataFrame) -> dict[str, float]:
    """The columns over all the readings of these rows. `snapshots` is the largest."""
    totals: dict[str, float] = {
        "snapshots": int(table.snapshots.fillna(0).max()),
        "readings": int(table.readings.sum()),
    }
    for name in _MEANS:
        power, weight = 1 + (name in _SQUARED), table.readings.where(table[name].notna()).sum()
        total = (table[name] ** power * table.readings).sum()
        totals[name] = (total / weight) ** (1 / power) if weight else np.nan
    return totals


def _recordings(
    model: Model,
    readings: ReadingSource,
    history: ReadingSource | None,
    notes: list[str],
    **options: Any,
) -> tuple[Recording, Recording | None]:
    now = Recording.read(model, readings, notes, **options)
    if history is None:
        notes.append("With no history, the regression learned each half from the other half.")
        return now, None
    past = Recording.read(model, history, [], **options)
    if shared := now.shared_with(past):
        notes.append(
            f"{shared:,} of the {len(now):,} snapshots are in the history too, so the errors look "
            "smaller than they are. Validate on other days."
        )
        warnings.warn(notes[-1], stacklevel=3)
    return now, past


def _compare(
    model: Model,
    meters: Voltmeters,
    now: Recording,
    past: Recording | None,
    groups: Sequence[Indices],
    progress: Callable[[float], None] | None,
) -> pd.DataFrame:
    """A row for each sensor of each group, by its place."""
    regression, tables = Regression(meters.voltage, meters.head), []
    for done, group in enumerate(groups, start=1):
        left = now.sound.copy()
        left[:, group] = np.nan
        expected, std, untrusted = _estimate(model, left, now.doubtful, group)
        if past:
            fitted = regression.predict(past.sound, left, group)
        else:
            halves = zip(np.array_split(now.sound, 2)[::-1], np.array_split(left, 2), strict=True)
            fitted = np.vstack([regression.predict(a, b, group) for a, b in halves if len(b)])
        recorded = now.sound[:, group]
        error = expected - recorded
        cells = {
            "error_pu": error**2,
            "bias_pu": error,
            "std_pu": std**2,
            "coverage": np.abs(error) <= 2 * std,
            "regression_pu": (fitted - recorded) ** 2,
        }
        scored = np.isfinite(error)
        means = {name: _mean(values, scored) for name, values in cells.items()}
        means["untrusted"] = _mean(untrusted, np.isfinite(recorded))
        columns = {name: means[name] ** (0.5 if name in _SQUARED else 1) for name in _MEANS}
        counts = dict.fromkeys(("snapshots", "readings"), scored.sum(0))
        tables.append(pd.DataFrame(counts | columns, group))
        if progress:
            progress(done / len(groups))
    return pd.concat(tables)


def _mean(values: np.ndarray, counted: np.ndarray) -> Reals:
    return pd.DataFrame(np.where(counted, values, np.nan)).mean().to_numpy()


def _estimate(model: Model, values: Reals, doubtful: np.ndarray, group: Indices) -> list[Reals]:
    """What a group should read, its standard deviation, and whether `suspect` or `failed`."""
    params, parts = model.params, []
    column, unit = (part[group] for part in params.recorded_as)
    for rows in np.array_split(np.arange(len(values)), -(-len(values) // block_rows(model))):
        screened = Screened(values[rows], in_order=False)
        screened.distrust(doubtful[rows], Cause.COLUMNS)
        outcome = model.estimator.solve(Batch(values[rows]), screened)
        result = Result(outcome, pd.Index(rows))
        expected, std = (t.to_numpy()[:, column] for t in (result.expected, result.expected_std))
        parts.append((expected * unit, std * np.abs(unit), outcome.status[:, None] >= SUSPECT))
    return [np.vstack(part) for part in zip(*parts, strict=True)]
