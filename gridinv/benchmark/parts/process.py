"""Whole processes, from the start of Python to its exit: their time and their peak memory."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.layouts import load_meters
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, barred
from gridinv.benchmark.timing import RSS_UNIT_GB
from gridinv.errors import GridinvError

_YEAR, _DAY, _LONGER = 35_040, 96, 10
_REPEATS = 2
_GRIDINV = "from gridinv.cli import main; main()"
# A child starts with its parent's peak memory on its record, so a small process starts each one.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call([sys.executable, "-c", *sys.argv[1:]], stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_maxrss, used.ru_utime + used.ru_stime)
sys.exit(status)
"""
# What no estimator in torch can avoid. Loading the estimates to be written is not its work.
_FILES_ALONE = """
import sys, time
start = time.perf_counter()
import torch, pandas, pyarrow.parquet
pandas.read_parquet(sys.argv[1])
spent = time.perf_counter() - start
estimates = pyarrow.parquet.read_table(sys.argv[2])
start = time.perf_counter()
labels = [field.name for field in estimates.schema if not pyarrow.types.is_floating(field.type)]
pyarrow.parquet.write_table(estimates, sys.argv[2], use_dictionary=labels)
open(sys.argv[3], "w").write(str(spent + time.perf_counter() - start))
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    cpu_seconds: float = 0.0

    def row(self, what: str, seconds: float | None = None, gigabytes: float | None = None) -> Row:
        """With the bars given."""
        return {
            "process": what,
            "s": barred(self.seconds, most=seconds),
            "GB": barred(self.gigabytes, most=gigabytes),
        }


def tables(subject: Subject) -> Iterator[Table]:
    with TemporaryDirectory() as name:
        rows = [*_first_runs(subject, Path(name)), *_file_to_file(subject, Path(name))]
    note = f"Each but the first run and the longest is the faster of {_REPEATS}."
    yield Table(f"Whole processes: {subject.name}", rows, note)


def _first_runs(subject: Subject, folder: Path) -> Iterator[Row]:
    case, path = subject.grid.case, subject.feeder.case.path
    if case:
        arguments = ["--case", case]
    elif path:
        arguments = ["--case", str(path), "--sensors", write_sensors(subject, folder)]
    else:
        return
    command = ["estimate", *arguments, "--device", str(subject.options.device)]
    bars = (300, 4) if subject.unbalanced else (120, 2)
    yield run_gridinv(folder, *command).row("first `estimate --case`, which trains", *bars)
    yield min(run_gridinv(folder, *command) for _ in range(_REPEATS)).row("a later one", 5)


def _file_to_file(subject: Subject, folder: Path) -> Iterator[Row]:
    model, given, output, spent = (
        str(folder / name) for name in ("model.safetensors", "in.parquet", "out.parquet", "spent")
    )
    subject.model().save(model)
    readings = subject.bulk(subject.options.size(_YEAR)).readings
    command = ["estimate", "--model", model, "--measurements", given, "-o", output]
    command += ["--device", str(subject.options.device)]
    readings.reset_index().to_parquet(given)
    year = min(run_gridinv(folder, *command) for _ in range(_REPEATS))
    yield year.row(f"{len(readings):,} snapshots, Parquet to Parquet")

    def files_alone() -> float:
        _run(folder, _FILES_ALONE, given, output, spent)
        return float(Path(spent).read_text())

    floor = min(files_alone() for _ in range(_REPEATS))
    yield {"process": "importing torch, and reading and writing those files", "s": floor}
    yield {"process": "the estimate over that", "s": Barred(year.seconds / floor, most=2)}

    longer = pd.concat([readings] * _LONGER)
    longer.index = pd.date_range(readings.index[0], periods=len(longer), freq="15min", name="time")
    longer.reset_index().to_parquet(given)
    decade = run_gridinv(folder, *command)
    yield decade.row(f"{len(longer):,} snapshots: the same readings {_LONGER} times over")
    ratio = Cost(decade.seconds / year.seconds, decade.gigabytes / year.gigabytes)
    yield ratio.row("the longer over the shorter", 11, 1.3)


def large(subject: Subject) -> Iterator[Table]:
    """The method wls with a meter at every load: the way to estimate a very large feeder."""
    path = subject.feeder.case.path
    if subject.grid.case or not path:
        raise Skipped("it is for a large feeder's file. Give one with --grid.")
    extra = load_meters(subject.grid)
    named = {sensor.name for sensor in extra}
    sensors = [*(s for s in subject.sensors if s.name not in named), *extra]
    subject = Subject.of(subject.grid, sensors, "a meter at every load", subject.options)
    trial = subject.bulk(subject.options.size(_DAY))
    with TemporaryDirectory() as name:
        folder = Path(name)
        given, output = str(folder / "in.parquet"), str(folder / "out.parquet")
        trial.readings.reset_index().to_parquet(given)
        command = ["--case", str(path), "--sensors", write_sensors(subject, folder)]
        command += ["--method", "wls", "--measurements", given, "-o", output]
        cost = run_gridinv(folder, "estimate", *command)
        found = pd.read_parquet(output, columns=["vm_pu", "va_degree", "status"])
    count = len(trial.values)
    errors = trial.errors(*(found[c].to_numpy().reshape(count, -1) for c in ("vm_pu", "va_degree")))
    row = {
        "nodes": len(subject.grid.shown),
        "readings": len(sensors),
        "snapshots": count,
        "s a snapshot": Barred(cost.seconds / count, most=1),
        "GB": Barred(cost.gigabytes, most=4),
        **errors.cells("error, "),
        "ok, %": 100 * (found["status"] == "ok").mean(),
    }
    note = f"The whole process, reading the grid included. The truth is from {BATCHED}."
    yield Table(f"The method wls, file to file: {subject.name}", [row], note)


def write_sensors(subject: Subject, folder: Path) -> str:
    from gridinv.io.sensors import sensor_table  # pyarrow, which the other parts do without

    sensor_table(subject.sensors).to_csv(folder / "sensors.csv", index=False)
    return str(folder / "sensors.csv")


def run_gridinv(folder: Path, *arguments: str, threads: int | None = None) -> Cost:
    return _run(folder, _GRIDINV, *arguments, threads=threads)


def _run(folder: Path, code: str, *arguments: str, threads: int | None = None) -> Cost:
    """Run Python, with a model cache of its own in `folder`."""
    if os.name != "posix":
        raise Skipped("this system does not report a process's peak memory.")
    pools = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, code, *arguments],
        env={**os.environ, "GRIDINV_CACHE": str(folder / "cache"), **(pools if threads else {})},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise GridinvError(f"A timed process failed: {done.stderr[-300:]}")
    seconds, peak, cpu_seconds = map(float, done.stdout.split())
    return Cost(seconds, peak * RSS_UNIT_GB, cpu_seconds)
