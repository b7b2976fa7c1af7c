"""Readings as a utility has them: energies and SCADA in one long file, live, and by the year."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd

from gridinv.api import train
from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.layouts import head_meters, load_meters
from gridinv.benchmark.parts.process import Cost, run_gridinv
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, barred, measured
from gridinv.benchmark.timing import REPEATS
from gridinv.benchmark.trial import Trial, percent
from gridinv.io.sensors import sensor_table
from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.model.tracker import Tracker
from gridinv.physics.sensors import Sensor
from gridinv.pipeline import estimate_file
from gridinv.simulation import Scenario, noisy, solve_batched

_DAY, _INTERVAL, _JITTER_S = 1440, 30, 5  # minutes, minutes, and seconds
_OVER_ALIGNED, _MINUTE_PU, _COVERED, _NOT_OK = 1.1, 0.001, 90, 2
_UPDATES, _FROZEN, _OVER_ONE = 400, 100, 1.3
_YEAR, _SHORTER, _SENSORS, _GIGABYTES, _PROPORTION = 365, 5, 200, 1.5, 1.2


def intervals(subject: Subject) -> Iterator[Table]:
    """Each load's half-hourly kWh, and the substation's voltage, P and Q by the minute."""
    trial, slow = _minutes(subject)
    device, count = str(subject.options.device), len(trial.values)
    model = train(
        trial.grid,
        sensor_table(trial.sensors),
        exact_grid=True,
        method=subject.method,
        device=device,
    )
    minutes = trial.readings
    aligned = minutes.resample(f"{_INTERVAL}min", closed="right", label="right").mean()
    noise = (trial.values - trial.truth.exact)[::_INTERVAL]  # an energy has it once
    energies = (_half_hours(trial.truth.exact) + noise) / [s.scale for s in trial.sensors]
    aligned[slow] = energies[:, -len(slow) :]
    long = pd.concat([_long(minutes.drop(columns=slow), _JITTER_S), _long(aligned[slow], 0)])
    with TemporaryDirectory() as folder:
        long.sort_values("time").to_csv(path := Path(folder, "telemetry.csv"), index=False)
        found = {every: _estimated(model, path, every) for every in (_INTERVAL, 1)}

    def error(results: Sequence[Result], truth: np.ndarray) -> float:
        return float(np.sqrt(np.nanmean((np.vstack([r.vm_pu for r in results]) - truth) ** 2)))

    vm, means = trial.truth.vm_pu, _half_hours(trial.truth.vm_pu)
    beforehand, from_file = error([model.estimate(aligned)], means), error(found[_INTERVAL], means)
    miss = np.abs(np.vstack([r.vm_pu for r in found[1]]) - vm)
    covered = miss <= 2 * np.vstack([r.vm_std_pu for r in found[1]])
    status = pd.concat([result.status for result in found[1]])
    rows = [
        measured("by the half-hour, aligned beforehand, pu", beforehand),
        measured(
            "from the long file, over that", Barred(from_file / beforehand, most=_OVER_ALIGNED)
        ),
        measured(
            "by the minute, the substation alone, pu",
            error([model.estimate(minutes.drop(columns=slow))], vm),
        ),
        measured("from the long file, pu", Barred(error(found[1], vm), most=_MINUTE_PU)),
        measured("within ±2σ, %", Barred(percent(covered), least=_COVERED)),
        measured("not ok, %", Barred(percent(status != "ok"), most=_NOT_OK)),
    ]
    note = (
        f"{count:,} minutes of the script's own load shapes, which the model is not told. "
        f"{len(slow)} meters give kWh and no more; SCADA is stamped up to {_JITTER_S} s late. The "
        f"truth is from {BATCHED}, and by the half-hour it is the mean."
    )
    yield Table(f"Half-hourly energies and one-minute SCADA: {subject.grid.name}", rows, note)


def _minutes(subject: Subject) -> tuple[Trial, list[str]]:
    """A day by the minute, and the names of the sensors that have an interval."""
    path = subject.feeder.case.path
    shapes: np.ndarray = np.zeros((0, _DAY))
    if subject.feeder.solver == "OpenDSS" and path:
        from gridinv.adapters.opendss.shapes import daily_shapes

        shapes = daily_shapes(path, _DAY)
    if not len(shapes):
        raise Skipped(
            "it needs an OpenDSS script with load shapes by the minute, such as the European "
            "low-voltage feeder's. Give one with --grid."
        )
    loads = tuple(replace(load, profile="") for load in subject.grid.loads)
    grid = replace(subject.grid, loads=loads, profiles=())
    count = _INTERVAL * subject.options.size(_DAY // _INTERVAL)
    y, at = np.tile(grid.nominal, (count, 1)), grid.layout
    for part in (at.p, at.q):
        y[:, part] *= shapes[np.arange(len(loads)) % len(shapes), -count:].T
    meters = [
        replace(sensor, unit="kWh", scale=1e-3 * 60 / _INTERVAL, interval=60.0 * _INTERVAL)
        for sensor in load_meters(grid)
        if sensor.measurement_type == "p"
    ]
    sensors = (*head_meters(grid), *meters)
    time = pd.date_range(end="2025-01-07", periods=count, freq="1min")
    truth = solve_batched(grid, sensors, Scenario(time, y, np.tile(grid.closed, (count, 1))))
    values = noisy(truth, sensors, subject.options.test_seed).to_numpy()
    return Trial(grid, sensors, truth, values), [sensor.name for sensor in meters]


def _half_hours(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, _INTERVAL, values.shape[1]).mean(1)


def _long(wide: pd.DataFrame, late_s: int) -> pd.DataFrame:
    late = np.random.default_rng(0).integers(0, late_s + 1, wide.size).astype("m8[s]")
    name = pd.Categorical.from_codes(np.tile(np.arange(wide.shape[1]), len(wide)), wide.columns)
    time = np.repeat(wide.index.values, wide.shape[1]) + late
    return pd.DataFrame({"time": time, "name": name, "value": wide.to_numpy().ravel()})


def _estimated(model: Model, path: Path, minutes: int) -> list[Result]:
    results: list[Result] = []
    estimate_file(model, path, None, every=f"{minutes}min", each=results.append)
    return results


def tables(subject: Subject) -> Iterator[Table]:
    yield _tracker(subject)
    yield from intervals(subject)


def _tracker(subject: Subject) -> Table:
    model, readings = subject.model(), subject.bulk(_UPDATES).readings
    times, names = readings.index.tolist(), list(readings)
    forms = {"an array": list(readings.to_numpy()), "a dict": readings.to_dict("records")}
    rows: list[Row] = []
    for form, given in forms.items():
        seconds = np.zeros((1 + REPEATS, len(given), 2))
        for spent in seconds:
            tracker = model.tracker()
            for k, (time, values) in enumerate(zip(times, given, strict=True)):
                for which in (k % 2, 1 - k % 2):  # in turns, as the second finds the caches warm
                    start = perf_counter()
                    tracker.update(time, values) if which else model.estimate_one(values)
                    spent[k, which] = perf_counter() - start
        one, update = np.median(seconds[1:], axis=0).mean(0)
        rows.append(measured(f"`estimate_one` of {form}, µs", 1e6 * one))
        rows.append(measured("`update` over that", Barred(update / one, most=_OVER_ONE)))

    stuck = readings[: 2 * _FROZEN].copy()
    stuck.iloc[_FROZEN:, 1] = stuck.iloc[_FROZEN, 1]
    in_file = model.estimate(stuck).rejected.query("reason == 'frozen'")
    stuck.iloc[_FROZEN // 2 : 3 * _FROZEN // 2 : 2, 2] = np.nan  # so that some values are held

    def follow(tracker: Tracker, part: pd.DataFrame) -> list:
        return [tracker.update(time, row.dropna()) for time, row in part.iterrows()]

    tracker, cut = model.tracker(), _FROZEN + 2
    follow(tracker, stuck[:cut])
    with TemporaryDirectory() as folder:
        tracker.save(path := Path(folder, "memory"))
        again, kilobytes = follow(model.tracker(path), stuck[cut:]), path.stat().st_size / 1000
    later = follow(tracker, stuck[cut:])
    apart = max(np.nanmax(np.abs(a.vm_pu - b.vm_pu)) for a, b in zip(later, again, strict=True))
    named = [one.frozen == (names[1],) for one in later]
    same = set(in_file.sensor) == {name for one in later for name in one.frozen} == {names[1]}
    rows += [
        measured("the most that a restart changes, pu", Barred(float(apart), most=1e-6)),
        measured("its saved memory, kB", kilobytes),
        measured(
            "a frozen meter is named, and no other, as in a file", Barred(float(same), least=1)
        ),
        measured("repeats until then", 2 + named.index(True) if any(named) else None),
    ]
    note = f"Means over {_UPDATES} snapshots, each the median of {REPEATS} runs."
    return Table(f"The tracker: {subject.name}", rows, note)


def year(subject: Subject) -> Iterator[Table]:
    """A long CSV file of minutes, to Parquet."""
    sensors = _enough(subject)
    subject = Subject.of(subject.grid, sensors, f"{len(sensors)} sensors", subject.options)
    days = subject.options.size(_YEAR)
    day = subject.bulk(_DAY).readings.round(6)
    costs: list[Cost] = []
    with TemporaryDirectory() as name:
        model, given, output = (Path(name, file) for file in ("model", "in.csv", "out.parquet"))
        subject.model().save(model)
        lengths = (max(days // _SHORTER, 1), days)
        for length in lengths:
            _write_days(day, length, given)
            files = ["--model", str(model), "--measurements", str(given), "-o", str(output)]
            device = ["--device", str(subject.options.device)]
            costs.append(run_gridinv(Path(name), "estimate", *files, *device, "--every", "1min"))
    rows: list[Row] = [
        cost.row(f"{length} days, {length * day.size:,} rows", gigabytes=_GIGABYTES)
        for length, cost in zip(lengths, costs, strict=True)
    ]
    ratio = costs[1].seconds / costs[0].seconds * lengths[0] / lengths[1]
    rows.append(
        {
            "process": "a row's time in the longer over the shorter",
            "s": barred(ratio, most=_PROPORTION),
        }
    )
    note = f"The same readings each day, stamped up to {_JITTER_S} s late, with --every 1min."
    yield Table(f"Minutes in a long file, file to file: {subject.name}", rows, note)


def _enough(subject: Subject) -> list[Sensor]:
    """The subject's sensors, and meters at loads until there are enough."""
    named = {sensor.name: sensor for sensor in (*subject.sensors, *load_meters(subject.grid))}
    return list(named.values())[:_SENSORS]


def _write_days(day: pd.DataFrame, days: int, path: Path) -> None:
    day = day.set_axis(pd.date_range("2025-01-01 00:00", periods=len(day), freq="1min"))
    text = _long(day, _JITTER_S).to_csv(index=False, header=False).encode()
    with path.open("wb") as file:
        file.write(b"time,name,value\n")
        for date in pd.date_range(day.index[0], periods=days):
            file.write(text.replace(b"2025-01-01 ", f"{date:%Y-%m-%d} ".encode()))
