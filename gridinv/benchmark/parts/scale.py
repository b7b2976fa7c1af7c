"""Large feeders: how soon the first answers come, what they cost, and how good they are."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from gridinv import limits
from gridinv.adapters import opendss
from gridinv.adapters.cases import open_case
from gridinv.benchmark.bench import BATCHED, Bench, Feeder, Subject
from gridinv.benchmark.layouts import multiplied, scada_sensors, smart_meters
from gridinv.benchmark.parts.process import Cost, run_gridinv, write_sensors
from gridinv.benchmark.tables import Barred, Cell, Row, Skipped, Table, barred
from gridinv.benchmark.timing import peak_gigabytes, time_estimate
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.model import load_model
from gridinv.model.result import Result
from gridinv.simulation import make_scenario, noisy

# At 12¼ hours apart, these snapshots cover every time of day.
_SNAPSHOTS, _STEP, _REPEATS = 96, 49, 2
# A folder's models count from so many nodes on, and are large from so many.
_SIZEABLE, _LARGE = 3_000, 5_000
_OPENDSS_TOLERANCE_PU, _FLOWS = 1e-4, 20
_SPIN = "while True: pass"


def subjects(bench: Bench) -> Iterator[Subject]:
    """The chosen grids, and the sizeable models in the user's folder."""
    yield from bench.grids()
    for path in bench.options.opendss:
        case = open_case(path)
        if len(case.grid.shown) >= _SIZEABLE:
            label = f"{path.parent.name}/{path.stem}"
            yield Subject(Feeder(case, bench.options), scada_sensors(case.grid), label)


def tables(subject: Subject) -> Iterator[Table]:
    grid, trial = subject.grid, _trial(subject)
    if len(grid.shown) < _LARGE:
        rows = [_figures(subject, trial, bool(grid.case), seconds=15 if grid.case else 45)]
    else:
        rows = [_figures(subject, trial, exact, 150, 4, 1) for exact in (True, False)]
        named = {sensor.name: sensor for sensor in (*subject.sensors, *smart_meters(grid))}
        metered = Subject(subject.feeder, list(named.values()), subject.label)
        rows.append(_figures(metered, _trial(metered), True, gigabytes=8, flows=2))
    note = (
        "The first answers are a whole `gridinv estimate`, from the grid's file to Parquet, with "
        "an empty cache. × is the error over that of informed WLS. The "
        f"truth is from {subject.feeder.solver}, with an OpenDSS model's controls at work. "
        "A power flow is OpenDSS's, at its usual tolerance and from the solution before."
    )
    yield Table(f"First answers: {subject.name}", rows, note)


def _figures(
    subject: Subject,
    trial: Trial,
    exact: bool,
    seconds: float | None = None,
    gigabytes: float | None = None,
    flows: float | None = None,
) -> Row:
    path = subject.feeder.case.path
    with TemporaryDirectory() as name:
        cost = _first_answers(subject, trial, Path(name), exact)
        (saved,) = Path(name, "cache").glob("model-*")
        model = load_model(saved, device=str(subject.options.device))
    timed = time_estimate(model, trial.readings, _REPEATS)
    each = timed.median / len(trial.values)
    row: dict[str, Cell] = {
        "nodes": len(subject.grid.shown),
        "readings": len(subject.sensors),
        "grid taken as": "exact" if exact else "within tolerances",
        "states": len(model.domains),
        "first answers, s": barred(cost.seconds, most=seconds),
        "GB": barred(cost.gigabytes, most=gigabytes),
        **_quality(trial, timed.answer, judged=exact and None not in (seconds, flows)),
        "ms a snapshot": 1e3 * each,
    }
    if path and subject.feeder.solver == "OpenDSS":
        flow = opendss.flow_seconds(path, _OPENDSS_TOLERANCE_PU, _FLOWS)
        row["in power flows"] = barred(each / flow, most=flows)
    return row


def _trial(subject: Subject) -> Trial:
    case, options, sensors = subject.feeder.case, subject.options, subject.sensors
    scenario = make_scenario(
        case.grid, options.size(_SNAPSHOTS), seed=options.test_seed, step=_STEP
    )
    if case.path and subject.feeder.solver == "OpenDSS":
        truth = opendss.solve(case.path, case.grid, sensors, scenario, control=True)
    else:
        truth = case.solve(sensors, scenario)
    return Trial(case.grid, sensors, truth, noisy(truth, sensors, options.test_seed).to_numpy())


def _inputs(subject: Subject, folder: Path) -> list[str]:
    if not (grid := subject.grid.case or subject.feeder.case.path):
        raise Skipped("it starts from a grid's file. Give one with --grid.")
    return ["--grid", str(grid), "--sensors", write_sensors(subject, folder)]


def _first_answers(subject: Subject, trial: Trial, folder: Path, exact: bool) -> Cost:
    given = folder / "in.parquet"
    trial.readings.reset_index().to_parquet(given)
    command = ["estimate", *_inputs(subject, folder), *["--exact-grid"] * exact]
    command += ["--measurements", str(given), "-o", str(folder / "out.parquet")]
    return run_gridinv(folder, *command, "--device", str(subject.options.device))


def _quality(trial: Trial, result: Result, judged: bool) -> Row:
    ratio, covered = trial.score(result).over(trial.informed), trial.covered(result)
    bars = {
        "× magnitude": Barred(ratio.vm_pu, most=1.3),
        "× angle": Barred(ratio.va_degree, most=1.3),
        "±2σ, %": Barred(min(covered), least=90),
        "not ok, %": Barred(percent(result.status != "ok"), most=3),
    }
    return {name: bar if judged else bar.value for name, bar in bars.items()}


def at_the_limit(subject: Subject) -> Iterator[Table]:
    """As many copies of a feeder as the default method takes."""
    grid, options = subject.grid, subject.options
    most = limits.LEARNED_SIZE.most // (len(grid.shown) + len(grid.loads))
    copies = options.size(min(most, limits.NODES.most // len(grid.shown)))
    large = Subject.of(*multiplied(grid, subject.sensors, copies), subject.label, options)
    trial, start = large.bulk(options.size(_SNAPSHOTS)), time.perf_counter()
    result = large.trained(exact_grid=False).estimate(trial.readings)
    row: Row = {
        "nodes": len(large.grid.shown),
        "loads": len(large.grid.loads),
        "readings": len(large.sensors),
        "first answers, s": time.perf_counter() - start,
        "GB": Barred(peak_gigabytes(), most=8),
        "error, 1e-4 pu": 1e4 * trial.score(result).vm_pu,
        "not ok, %": percent(result.status != "ok"),
    }
    note = (
        f"The copies share one source bus, and their truth is from {BATCHED}. The memory is the "
        "peak of the whole benchmark so far."
    )
    yield Table(f"At the limit of size: {large.grid.name}", [row], note)


def busy(subject: Subject) -> Iterator[Table]:
    """Training beside a busy process for each core."""
    seconds: list[float] = []
    cores = os.cpu_count() or 1
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        command = ["train", *_inputs(subject, folder)]
        command += ["--device", "cpu", "-o", str(folder / "model.safetensors")]
        for _ in range(cores):
            other = stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN]))
            stack.callback(other.kill)
        for threads in (1, cores):
            own = folder / f"run {len(seconds)}"  # with a cache of its own
            seconds.append(run_gridinv(own, *command, threads=threads).seconds)
    row: Row = {
        "one thread, s": seconds[0],
        "a thread for each core, s": seconds[1],
        "ratio": Barred(seconds[1] / seconds[0], most=1.3),
    }
    yield Table(f"Training beside {cores} busy processes: {subject.name}", [row])
