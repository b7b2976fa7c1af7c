"""One feeder's work, as a worker does it."""

import re
from pathlib import Path
from typing import Any

import torch

from gridinv.adapters.cases import list_cases, load_grid, sensor_file
from gridinv.api import load_sensors, train
from gridinv.errors import OptionError, listing
from gridinv.fleet.ledger import MODEL, RESULTS, Ledger, checksum, readings_checksum, set_aside
from gridinv.fleet.manifest import Feeder
from gridinv.io.readings import read_readings
from gridinv.io.results import write_table
from gridinv.io.sensors import sensor_table
from gridinv.model.model import load_model
from gridinv.pipeline import estimate_file
from gridinv.priors.tolerances import sizes_of
from gridinv.readings.options import ReadOptions
from gridinv.summary import RejectedLog, RunSummary
from gridinv.trained.codec import digest, encode

_FLAGS = {"": None, "true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TRAINING = ("case", "sensors", "method", "history", "exact_grid", "tolerances", "seed")


def work(feeder: Feeder, run: str, threads: int) -> dict[str, Any]:
    """Bring the feeder's folder up to date, and return its row of the summary."""
    torch.set_num_threads(threads)
    options, readings = _options(feeder), feeder.path("measurements")
    for column in ("measurements", "history"):
        if (folder := feeder.path(column)) and folder.resolve() in feeder.folder.resolve().parents:
            raise OptionError(
                f"The results would go among the {column} in {folder}. Choose another folder."
            )
    inputs = {"measurements": readings_checksum(readings), **options}  # faults precede training
    profiles = feeder.path("profiles")
    inputs["profiles"] = checksum(profiles)
    ledger = Ledger(feeder.folder, run)
    if (model := feeder.path("model")) is None:
        facts, fresh = _train(feeder, ledger, options)
        model, source, notes = (
            feeder.folder / MODEL,
            "trained" if fresh else "reused",
            facts["notes"],
        )
    else:
        unused = [column for column in _TRAINING if feeder.cells[column]]
        source, fresh = "given", False
        notes = [f"The model is given, so these are unused: {listing(unused)}."] if unused else []

    def estimate(estimates: Path, changes: Path, rejected: Path) -> dict[str, Any]:
        assert readings is not None
        log = RejectedLog()
        totals = estimate_file(
            load_model(model), readings, estimates, each=log, profiles=profiles, **options
        )
        write_table(totals.changes, changes)
        write_table(log.table, rejected)
        return {"snapshots": totals.snapshots, **totals.statuses, "notes": _notes(totals)}

    if readings is not None:
        facts, estimated = ledger.ensure(RESULTS, inputs | {"model": checksum(model)}, estimate)
    elif source == "given":
        raise OptionError("There is a model and there are no measurements. Name a readings file.")
    else:
        set_aside(feeder.folder)
        facts, estimated = {"notes": ["There are no measurements, so it is only trained."]}, False
    message = " ".join(dict.fromkeys([*notes, *facts["notes"]]))
    outcome = "done" if fresh or estimated else "skipped"
    return facts | {"outcome": outcome, "model": source, "message": message}


def _notes(totals: RunSummary) -> list[str]:
    worst = [f"{n:,} × {sensor!r} ({why})" for (sensor, why), n in totals.rejected.most_common()]
    return [*totals.notes, *([f"Readings were rejected: {listing(worst, 3)}."] if worst else [])]


def _train(feeder: Feeder, ledger: Ledger, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The grid and sensors are compared as they are read, as a `.dss` script calls other files."""
    cells, cases = feeder.cells, list_cases()
    if not cells["case"]:
        raise OptionError("There is neither a case nor a model. Give one of them.")
    case, table = cells["case"].lower(), feeder.path("sensors")
    grid = load_grid(case if case in cases else feeder.path("case"))
    if grid.case and table and not table.suffix and not table.is_file():
        table = sensor_file(grid.case, cells["sensors"].lower())
    reading = {name: value for name, value in given.items() if name != "smooth"}
    exports = [path for column in ("history", "measurements") if (path := feeder.path(column))]
    sensors = load_sensors(table, grid, exports or None, **reading)
    options: dict[str, Any] = {
        "method": cells["method"].lower() or "ciirl",
        "seed": int(cells["seed"].removesuffix(".0") or 0),
        "exact_grid": _FLAGS[cells["exact_grid"].lower()],
        "tolerances": sizes_of(re.findall(r"[^\s,;=]+(?:\s*=\s*[^\s,;]*)?", cells["tolerances"])),
    }
    history = feeder.path("history")
    inputs = {"feeder": digest(encode((grid, sensors))), "history": readings_checksum(history)}
    inputs |= options
    if history:
        inputs |= reading

    def make(path: Path) -> dict[str, Any]:
        past = read_readings(history, sensors, grid=grid, **reading) if history else None
        model = train(
            grid, sensor_table(sensors), history=past.aligned if past else None, **options
        )
        model.save(path)
        notes = [f"In the history: {note}" for note in past.notes] if past else []
        return {"notes": [*notes, *model.notes]}

    return ledger.ensure([MODEL], inputs, make)


def _options(feeder: Feeder) -> dict[str, Any]:
    """Check the cells that are not paths, and return the options of `estimate_file`."""
    cells = {column: text.lower() for column, text in feeder.cells.items()}
    problems = [
        f"{column} is {cells[column]!r}. Give yes or no, or leave it empty."
        for column in ("smooth", "dayfirst", "exact_grid", "skip_unknown")
        if cells[column] not in _FLAGS
    ]
    if cells["decimal"] not in ("", ".", ","):
        problems.append(f"decimal is {cells['decimal']!r}. Give a point or a comma.")
    if cells["seed"] and not cells["seed"].removesuffix(".0").isdecimal():
        problems.append(f"seed is {cells['seed']!r}. Give a whole number of at least 0.")
    if _FLAGS.get(cells["smooth"]) and cells["method"] in ("dipdnn", "wls") and not cells["model"]:
        problems.append(f"smooth needs the method ciirl, not {cells['method']}. Leave it empty.")
    if problems:
        raise OptionError(*problems)
    timing: dict[str, Any] = {name: feeder.cells[name] or None for name in ("every", "timezone")}
    timing |= {"stamps": cells["stamps"]} if cells["stamps"] else {}
    ReadOptions.of(**timing)  # a mistyped one need not wait for the training
    return timing | {
        "smooth": bool(_FLAGS[cells["smooth"]]),
        "dayfirst": _FLAGS[cells["dayfirst"]],
        "decimal": cells["decimal"] or None,
        "skip_unknown": bool(_FLAGS[cells["skip_unknown"]]),
    }
