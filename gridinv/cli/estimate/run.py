"""Carrying out `gridinv estimate`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

from gridinv import limits
from gridinv.atomic import whole
from gridinv.cli import options
from gridinv.cli.estimate.layouts import by_customer, by_equipment, by_terminal, by_voltage
from gridinv.cli.estimate.live import answer_rows
from gridinv.cli.estimate.request import STREAM, Request
from gridinv.cli.estimate.summary import Errors, last_voltages, summary
from gridinv.cli.text import say, show
from gridinv.errors import LimitError, OptionError
from gridinv.io.readings import Loaded, iter_readings, read_readings
from gridinv.io.results import Layout, Target, estimates_writer, write_table
from gridinv.io.sensors import read_meters, sensor_table
from gridinv.model.model import Model, load_model
from gridinv.model.result import Result
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.pipeline import block_rows, estimate_blocks
from gridinv.readings.record import Readings
from gridinv.studies.options import row_at
from gridinv.summary import RejectedLog, RunSummary

if TYPE_CHECKING:
    from gridinv.cli.feeder import Day, Feeder


def run(request: Request) -> None:
    if request.streams and _needs_all_input(request):
        with TemporaryDirectory() as folder:
            with (path := Path(folder, "standard input.csv")).open("wb") as file:
                copyfileobj(sys.stdin.buffer, file)
            run(replace(request, measurements=(str(path),)))
        return
    model, day, notes = _open(request)
    if request.save_sensors:
        write_table(sensor_table(model.params.sensors, model.grid), request.save_sensors)
    if not request.streams:
        _estimate(request, model, day, notes)
    elif request.file is None:
        answer_rows(model, sys.stdout, request)
    else:
        say(
            f"{request.file} appears when the input ends, and not after an interrupt. To keep "
            "each row as it comes, leave out -o and redirect standard output.",
            err=True,
        )
        with whole(request.file) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            answer_rows(model, file, request)


def _needs_all_input(request: Request) -> bool:
    """Whether standard input is an export that must first show its meters."""
    if request.model or request.history:
        return False

    from gridinv.adapters.cases import list_cases, load_grid

    if request.sensors:
        needs = read_meters(request.sensors) is not None
    else:
        needs = request.case not in list_cases() and not load_grid(request.case).sensors
    if needs and request.memory:
        raise OptionError("--memory needs the sensors beforehand. Give --model or a sensor table.")
    return needs


def _open(request: Request) -> tuple[Model, "Day | None", Sequence[str]]:
    """The model, the simulated day if no readings are given, and the notes on the sensors."""
    model = None if request.model is None else load_model(request.model, device=request.device)
    if model and model.method != "ciirl" and request.smooth:
        raise OptionError(f"--smooth needs the method ciirl, and the model's is {model.method}.")
    if model and (request.measurements or request.looks_ahead):
        return model, None, ()

    from gridinv.cli.feeder import Feeder  # loads the training and the simulation

    if model:
        feeder = Feeder(model.grid, model.grid, model.params.sensors)
    else:
        files = [name for name in (*request.history, *request.measurements) if name != STREAM]
        feeder = Feeder.open(str(request.case), request.sensors, files, **request.reading)
    day = None
    if not request.measurements and not request.looks_ahead:
        day = feeder.day(shift=request.shift, snapshots=request.snapshots, seed=request.seed)
    if model:
        return model, day, ()
    names = ("method", "seed", "states", "known", "exact_grid", "tolerances")
    settings = {name: getattr(request, name) for name in names}
    if day and request.exact_grid is None and not request.tolerances:
        settings["exact_grid"] = True
    if request.history:
        past = read_readings(request.history, feeder.sensors, grid=feeder.grid, **request.reading)
        settings["history"] = past.aligned
    peek = partial(_peek, request, feeder.grid, feeder.sensors)
    notes = list(feeder.notes)
    if request.calibrate and request.measurements and not request.history:
        model = _calibrated(request, feeder, settings, notes)
    return model or feeder.model(request.device, peek, **settings), day, notes


def _calibrated(
    request: Request, feeder: "Feeder", settings: dict[str, Any], notes: list[str]
) -> Model | None:
    """A model whose history is the measurements, unless the grid is exact or they cannot serve."""
    from gridinv.calibration.history import FEWEST_SNAPSHOTS
    from gridinv.priors.tolerances import EXACT, choose_tolerances

    if choose_tolerances(feeder.grid, request.exact_grid, request.tolerances) == EXACT:
        return None
    past = read_readings(request.measurements, feeder.sensors, grid=feeder.grid, **request.reading)
    why = f"that takes {FEWEST_SNAPSHOTS} snapshots"
    if len(past.own) >= FEWEST_SNAPSHOTS:
        try:
            check = partial(request.forecast, feeder.grid)
            return feeder.model(request.device, check, history=past.aligned, **settings)
        except LimitError:
            why = "it is too large for that"
    notes.append(f"The grid file was not corrected from the readings, since {why}.")
    return None


def _peek(request: Request, grid: Grid, sensors: Sequence[Sensor]) -> None:
    """Read the file's start, so that a wrong name or header does not wait for the training."""
    request.forecast(grid)
    if request.measurements and not request.streams:
        next(iter_readings(request.measurements, sensors, rows=1, grid=grid, **request.reading))


def _read(request: Request, model: Model, rows: int) -> Iterator[Loaded]:
    params = model.params
    return iter_readings(
        request.measurements,
        params.sensors,
        rows=rows,
        grid=params.grid,
        spread=params.stats.spread,
        **request.reading,
    )


def _split(readings: pd.DataFrame, sensors: Sequence[Sensor], rows: int) -> Iterator[Loaded]:
    whole = Readings(readings.index, readings.to_numpy())
    for start in range(0, len(whole), rows):
        yield Loaded(
            whole.take(slice(start, start + rows)), sensors, (), (start + rows) / len(whole)
        )


def _tables(request: Request) -> dict[str, Layout]:
    """The files, besides -o, that have rows for every snapshot."""
    layouts: list[tuple[str | None, Layout]] = [
        (request.customers, partial(by_customer, volts=request.volts)),
        (request.branches, by_terminal),
        (request.equipment, by_equipment),
    ]
    return {path: layout for path, layout in layouts if path}


def _row(result: Result, time: str) -> int:
    """Snapshots with no dates go by their numbers."""
    numbered = pd.api.types.is_numeric_dtype(result.time)
    return row_at(
        result.time, pd.to_numeric(time, errors="coerce") if numbered else time, exact=True
    )


def whole_result(request: Request) -> tuple[Result, str, list[str]]:
    """All the snapshots at once, where their readings came from, and the notes on them."""
    model, day, notes = _open(request)
    profiles, blocks = request.forecast(model.grid), list[Result]()
    if request.looks_ahead:
        result = model.estimate(None, profiles=profiles)
        return result, f"ahead of time, from {request.profiles}", list(notes)
    rows = limits.VALUES.most
    totals = estimate_blocks(
        model,
        _split(day.readings, model.params.sensors, rows) if day else _read(request, model, rows),
        None,
        request.source or "The simulated readings",
        smooth=request.smooth,
        profiles=profiles,
        each=blocks.append,
    )
    return blocks[0], _source(request, day), [*notes, *totals.notes]


def write_result(request: Request, result: Result) -> list[str]:
    """Write the tables and the snapshot of a whole result, and name the files."""
    if request.save_snapshot:
        time, path = request.save_snapshot
        result.save_snapshot(result.time[_row(result, time)], request.case, path)
    tables: dict[Target, Layout] = dict(_tables(request).items())
    if request.output:
        layout = partial(by_voltage, line_to_line=request.line_to_line, volts=request.volts)
        tables[request.file or sys.stdout] = layout
    with ExitStack() as files:
        for target, own in tables.items():
            files.enter_context(estimates_writer(target, own))(result)
    return _written(request)


def _written(request: Request) -> list[str]:
    files = request.file, request.rejected, request.changes, *_tables(request)
    return [*filter(None, files), *(request.save_snapshot or ())[1:]]


def _source(request: Request, day: "Day | None") -> str:
    if day is None:
        return f"from {request.source}"
    shift = "" if request.shift == "none" else f" under the shift {request.shift}"
    return f"simulated{shift}, with the truth from {day.solver}"


class _Extras:
    """Gathers from each block what the other output files need."""

    def __init__(self, request: Request, errors: Errors | None, files: ExitStack) -> None:
        self._request, self._errors = request, errors
        self._writers = [
            files.enter_context(estimates_writer(path, layout))
            for path, layout in _tables(request).items()
        ]
        self._snapshot: tuple[Result, int] | None = None
        self._rejected = RejectedLog()
        self._whole: Result | None = None

    def __call__(self, result: Result) -> None:
        for write in self._writers:
            write(result)
        if self._errors:
            self._errors(result)
        if self._request.rejected:
            self._rejected(result)
        if self._request.report:
            self._whole = result
        if self._request.save_snapshot and self._snapshot is None:
            with suppress(OptionError):
                self._snapshot = result, _row(result, self._request.save_snapshot[0])

    def write(self, totals: RunSummary, notes: Sequence[str], source: str) -> None:
        """Write the files. The report opens with `notes`, and names `source` for the readings."""
        request = self._request
        if request.rejected:
            write_table(self._rejected.table, request.rejected)
        if request.changes:
            write_table(totals.changes, request.changes)
        if request.report and self._whole:
            from gridinv.report import write_report  # loads matplotlib

            inputs = request.sources(source)
            write_report(self._whole, request.report, request.limits, inputs=inputs, notes=notes)
        if request.save_snapshot:
            time, path = request.save_snapshot
            if self._snapshot is None:
                raise OptionError(
                    f"There is no snapshot at {time!r}, so {path} was not written. Give a time as "
                    "the estimates have it, such as 2025-05-05 18:30."
                )
            result, row = self._snapshot
            result.save_snapshot(result.time[row], request.case, path)


def _estimate(request: Request, model: Model, day: "Day | None", notes: Sequence[str]) -> None:
    piped = request.output == STREAM or (request.output is None and day is None)
    target: Target | None = sys.stdout if piped else request.file
    rows = limits.VALUES.most if request.report else block_rows(model)
    sensors = model.params.sensors
    errors = Errors(day) if day else None
    with ExitStack() as stack, options.progress("Estimating") as advance:
        extras = _Extras(request, errors, stack)
        totals = estimate_blocks(
            model,
            _split(day.readings, sensors, rows) if day else _read(request, model, rows),
            target,
            request.source or "The simulated readings",
            smooth=request.smooth,
            profiles=request.forecast(model.grid),
            progress=None if piped and sys.stdout.isatty() else advance,
            each=extras,
            layout=partial(by_voltage, line_to_line=request.line_to_line, volts=request.volts),
        )
    totals.notes, source = [*notes, *totals.notes], _source(request, day)
    origin = [f"The readings are {source}. None was measured."] if day else []
    extras.write(totals, [*origin, *totals.notes], request.source or "simulated")

    lines = summary(model, totals, source, str(errors or ""), told=request.model is not None)
    files = *_written(request), request.report, request.save_sensors
    lines.append(("Written", ", ".join(filter(None, files))))
    if target is None and errors and errors.last:
        if table := last_voltages(errors.last):
            say(table)
        lines.append(("Next", "-o estimates.csv writes every snapshot, with angles and error bars"))
    show(lines, err=piped)
