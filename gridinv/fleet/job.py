"""One feeder's work, as a worker does it."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from gridinv import limits
from gridinv.adapters.cases import list_cases, load_grid, sensor_file
from gridinv.api import load_meters, load_sensors, train
from gridinv.calibration.history import FEWEST_SNAPSHOTS
from gridinv.errors import OptionError, ReadingError, SensorError, listing
from gridinv.fleet.ledger import (
    MODEL,
    STUDIES,
    Ledger,
    checksum,
    is_result,
    readings_checksum,
    set_aside,
)
from gridinv.fleet.manifest import Feeder, Settings
from gridinv.io.readings import read_readings
from gridinv.io.results import write_table
from gridinv.io.sensors import read_meters, sensor_table
from gridinv.model.model import load_model
from gridinv.model.result import Result
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.pipeline import estimate_file
from gridinv.priors.tolerances import sizes_of
from gridinv.readings.names import SKIP
from gridinv.readings.options import ReadOptions
from gridinv.studies.limits import read_limits
from gridinv.summary import RejectedLog, RunSummary
from gridinv.trained.codec import digest, encode

_FLAGS = {"": None, "true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TRAINING = ("case", "sensors", "method", "history", "exact_grid", "tolerances", "seed")


def work(feeder: Feeder, run: str, threads: int) -> dict[str, Any]:
    """Bring the feeder's folder up to date, and return its row of the summary."""
    torch.set_num_threads(threads)
    options, settings, readings = _options(feeder), _settings(feeder), feeder.path("measurements")
    for column in ("measurements", "history"):
        if (folder := feeder.path(column)) and folder.resolve() in feeder.folder.resolve().parents:
            raise OptionError(
                f"The results would go among the {column} in {folder}. Choose another folder."
            )
    if settings.of_region and readings and not any(readings.iterdir()):
        raise ReadingError("The export has no row of any of its meters.")
    inputs = {"measurements": readings_checksum(readings), **options}  # faults precede training
    profiles = feeder.path("profiles")
    inputs["profiles"] = checksum(profiles)
    ledger = Ledger(feeder.folder, run)
    if (model := feeder.path("model")) is None:
        facts, fresh = _train(feeder, ledger, options)
        model, notes = feeder.folder / MODEL, facts["notes"]
        source = "trained" if fresh else "reused"
    else:
        unused = [column for column in _TRAINING if feeder.cells[column]]
        source, fresh = "given", False
        notes = [f"The model is given, so these are unused: {listing(unused)}."] if unused else []

    def estimate(estimates: Path, changes: Path, rejected: Path, *studies: Path) -> dict[str, Any]:
        assert readings is not None
        log, whole = RejectedLog(), list[Result]()

        def each(result: Result) -> None:
            log(result)
            whole.extend([result] if studies else [])

        rows = limits.VALUES.most if studies else None  # a study takes all the snapshots at once
        totals = estimate_file(
            load_model(model),
            readings,
            estimates,
            each=each,
            profiles=profiles,
            rows=rows,
            **options,
        )
        write_table(totals.changes, changes)
        write_table(log.table, rejected)
        facts = {"snapshots": totals.snapshots, **totals.statuses, "notes": _notes(totals)}
        if studies:
            from gridinv.fleet.studies import study  # loads matplotlib

            facts |= study(whole[0], feeder.name, settings, totals.notes, *studies)
        return facts

    if settings.studies:
        inputs["studies"] = repr((settings.limits, settings.direction, settings.risk))
    else:  # those of an earlier run would not be of these estimates
        set_aside(feeder.folder, [name for name in STUDIES if is_result(feeder.folder / name)])
    if readings is not None:
        facts, estimated = ledger.ensure(
            feeder.results, inputs | {"model": checksum(model)}, estimate
        )
    elif source == "given":
        raise OptionError("There is a model and there are no measurements. Name a readings file.")
    else:
        set_aside(feeder.folder, feeder.results)
        facts, estimated = {"notes": ["There are no measurements, so it is only trained."]}, False
    message = " ".join(dict.fromkeys([*notes, *facts["notes"]]))
    outcome = "done" if fresh or estimated else "skipped"
    return facts | {"outcome": outcome, "model": source, "message": message}


def _notes(totals: RunSummary) -> list[str]:
    worst = [f"{n:,} × {sensor!r} ({why})" for (sensor, why), n in totals.rejected.most_common()]
    return [*totals.notes, *([f"Readings were rejected: {listing(worst, 3)}."] if worst else [])]


def _train(feeder: Feeder, ledger: Ledger, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The grid and sensors are compared as they are read, as a `.dss` script calls other files."""
    cells, table, readings = feeder.cells, feeder.path("sensors"), feeder.path("measurements")
    options: dict[str, Any] = {
        "method": cells["method"].lower() or "ciirl",
        "seed": int(cells["seed"].removesuffix(".0") or 0),
        "exact_grid": _FLAGS[cells["exact_grid"].lower()],
        "tolerances": sizes_of(re.findall(r"[^\s,;=]+(?:\s*=\s*[^\s,;]*)?", cells["tolerances"])),
    }
    own = feeder.settings.of_region and not cells["history"] and options["method"] != "wls"
    history = readings if own else feeder.path("history")
    reading = {name: value for name, value in given.items() if name != "smooth"}
    exports = list(dict.fromkeys(filter(None, (history, readings))))
    grid, transformers = _grid(feeder), None
    if grid is None:
        options["nominal_v"] = _amount(feeder, "nominal_v", "V") or feeder.settings.nominal_v
        options["transformer_kva"] = _amount(feeder, "transformer_kva", "kVA")
        transformers = feeder.path("transformers")
        if not (history and options["nominal_v"]):
            raise OptionError(
                "There is neither a case nor a model. Give one of them, or a history and "
                "nominal_v to recover the grid from."
            )
    elif grid.case and table and not table.suffix and not table.is_file():
        table = sensor_file(grid.case, cells["sensors"].lower())
    notes, records = list[str](), dict[str, str]()

    @cache
    def sensors() -> tuple[Sensor, ...]:
        if grid is not None:
            meters = _in_grid(table, grid, reading) if feeder.settings.of_region else table
            return load_sensors(meters, grid, exports or None, **reading)
        found, recorded = load_meters(
            table, history, options["nominal_v"], transformers, [], **reading
        )
        records.update(recorded)
        return found

    # What the history itself gives need not be read to be compared.
    known = checksum(table) if exports == [history] else sensors()
    inputs = {"feeder": digest(encode((grid, known))), "history": readings_checksum(history)}
    inputs |= options | (reading if history else {}) | {"transformers": checksum(transformers)}

    def make(path: Path) -> dict[str, Any]:
        past = read_readings(history, sensors(), grid=grid, **reading) if history else None
        if past and own and grid and len(past.own) < FEWEST_SNAPSHOTS:
            past = None
            notes.append(f"The records were not checked: that takes {FEWEST_SNAPSHOTS} snapshots.")
        model = train(
            grid,
            sensor_table(sensors()),
            history=past.aligned if past else None,
            transformers=None if grid else records,
            **options,
        )
        model.save(path)
        told = [f"In the history: {note}" for note in past.notes] if past and not own else []
        return {"notes": [*notes, *told, *model.notes]}

    return ledger.ensure([MODEL], inputs, make)


def _grid(feeder: Feeder) -> Grid | None:
    case = feeder.cells["case"].lower()
    return load_grid(case if case in list_cases() else feeder.path("case")) if case else None


def _in_grid(table: Path | None, grid: Grid, reading: dict[str, Any]) -> dict[str, str]:
    """A region's table may put meters on a transformer whose grid has no place for them."""
    meters, customers = read_meters(table) or {}, customers_of(grid)
    found = {meter: name for meter, name in meters.items() if customers.has(name)}
    if not found or (len(found) < len(meters) and not reading.get("skip_unknown")):
        others = listing((name for meter, name in meters.items() if meter not in found), 4)
        raise SensorError(
            f"Its grid has no customer {others}. It has {listing(customers.names, 3)}. Give each "
            "meter's load in the column customer of the table of meters"
            + (f", or pass over these meters {SKIP}." if found else ".")
        )
    return found


def _amount(feeder: Feeder, column: str, unit: str) -> float | None:
    if not (text := feeder.cells[column]):
        return None
    if not (found := re.fullmatch(rf"(\d+\.?\d*)\s*({unit})?", text, re.IGNORECASE)):
        raise OptionError(f"{column} is {text!r}. Give a number of {unit}.")
    return float(found[1])


def _settings(feeder: Feeder) -> Settings:
    """With the row's own limits."""
    if not (feeder.settings.studies and feeder.cells["limits"]):
        return feeder.settings
    both: Any = tuple(re.findall(r"[\d.]+\s*(?:k?v|pu|%)?", feeder.cells["limits"].lower()))
    read_limits(both)
    return replace(feeder.settings, limits=both)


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
    own: dict[str, Any] = {name: feeder.cells[name] or None for name in ("every", "timezone")}
    own |= {name: cells[name] or None for name in ("stamps", "decimal")}
    own |= {name: _FLAGS[cells[name]] for name in ("dayfirst", "skip_unknown")}
    reading = {**feeder.settings.reading, **{k: v for k, v in own.items() if v is not None}}
    ReadOptions.of(**reading)  # a mistyped one need not wait for the training
    return reading | {"smooth": bool(_FLAGS[cells["smooth"]])}
