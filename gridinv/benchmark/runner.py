"""The parts of the benchmark, and how they are run."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch

from gridinv.benchmark import placement
from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.calibration import (
    customers,
    false_findings,
    lines,
    misfiled,
    phases,
    probabilities,
    recordings,
    tolerances,
)
from gridinv.benchmark.parts import (
    ablations,
    faults,
    feeders,
    first_calls,
    fleet,
    history,
    inverse,
    physics,
    posterior,
    process,
    scale,
    shifts,
    speed,
    studies,
    timeseries,
)
from gridinv.benchmark.recovery import forward
from gridinv.benchmark.recovery import suburbs as no_grid
from gridinv.benchmark.suburb import statuses
from gridinv.benchmark.suburb import studies as suburb_studies
from gridinv.benchmark.suburb import subjects as suburbs
from gridinv.benchmark.sweep import tables as sweep
from gridinv.benchmark.sweep import year
from gridinv.benchmark.tables import Skipped, Table, measured
from gridinv.benchmark.telemetry import exports, positions, profiles, streams
from gridinv.errors import GridinvError, OptionError, listing

_PACKAGES = "gridinv torch numpy scipy pandas pandapower numba power-grid-model OpenDSSDirect.py"


class Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class Part:
    """Tables for each of some subjects. A `slow` part runs only when it is asked for."""

    tables: Callable[[Any], Iterable[Table]]
    subjects: Callable[[Bench], Iterable[Named]] = Bench.chosen
    slow: bool = False


PARTS = {
    "physics": Part(physics.tables, lambda bench: bench.grids_and("ieee8", "ieee123-3ph")),
    "inverse": Part(inverse.tables, Bench.grids),
    "shifts": Part(shifts.tables),
    "ablations": Part(ablations.tables),
    "faults": Part(faults.tables),
    "speed": Part(speed.tables),
    "first-calls": Part(first_calls.tables, suburbs.subjects, slow=True),
    "networks": Part(inverse.comparison, lambda bench: bench.grids_and("ieee8"), slow=True),
    "feeders": Part(feeders.tables, feeders.subjects, slow=True),
    "dropin": Part(feeders.dropin, lambda bench: bench.grids()[:1], slow=True),
    "unbalanced": Part(feeders.unbalanced, lambda bench: [bench.open("ieee123-3ph")], slow=True),
    "scale": Part(scale.tables, scale.subjects, slow=True),
    "limit": Part(scale.at_the_limit, Bench.grids, slow=True),
    "busy": Part(scale.busy, Bench.grids, slow=True),
    "process": Part(process.tables, Bench.grids, slow=True),
    "large": Part(process.large, Bench.grids, slow=True),
    "history": Part(history.tables, slow=True),
    "timeseries": Part(timeseries.tables, slow=True),
    "telemetry": Part(streams.tables, Bench.grids, slow=True),
    "positions": Part(positions.tables, Bench.grids, slow=True),
    "profiles": Part(profiles.tables, Bench.grids, slow=True),
    "export": Part(exports.tables, suburbs.subjects, slow=True),
    "year": Part(streams.year, Bench.grids, slow=True),
    "placement": Part(placement.tables, Bench.grids, slow=True),
    "tolerances": Part(tolerances.tables, slow=True),
    "calibration": Part(lines.tables, slow=True),
    "false-findings": Part(false_findings.tables, false_findings.subjects, slow=True),
    "probabilities": Part(probabilities.tables, Bench.grids, slow=True),
    "posterior": Part(posterior.tables, slow=True),
    "statuses": Part(statuses.tables, suburbs.subjects, slow=True),
    "studies": Part(suburb_studies.tables, suburbs.subjects, slow=True),
    "risks": Part(studies.tables, Bench.grids, slow=True),
    "capacity": Part(studies.large, scale.subjects, slow=True),
    "no-grid": Part(no_grid.tables, suburbs.subjects, slow=True),
    "mixed-export": Part(no_grid.several, lambda bench: suburbs.subjects(bench)[:1], slow=True),
    "lone-meter": Part(no_grid.lone, suburbs.subjects, slow=True),
    "forward": Part(forward.tables, suburbs.subjects, slow=True),
    "fleet": Part(fleet.tables, fleet.subjects, slow=True),
    "fleet-growth": Part(fleet.growth, fleet.subjects, slow=True),
    "misfiled": Part(misfiled.tables, suburbs.subjects, slow=True),
    "customers": Part(customers.tables, Bench.grids, slow=True),
    "phases": Part(phases.tables, lambda bench: bench.grids_or("ieee123-3ph"), slow=True),
    "recordings": Part(recordings.tables, recordings.subjects, slow=True),
    "sweep": Part(sweep.tables, sweep.subjects, slow=True),
    "sweep-year": Part(year.tables, year.subjects, slow=True),
}


def choose_parts(only: Sequence[str]) -> list[str]:
    """The parts named, in the order that they run in. `all` is every one."""
    if unknown := [repr(name) for name in only if name not in (*PARTS, "all")]:
        raise OptionError(
            f"Part {listing(unknown)} is unknown. Use all, or some of {listing(PARTS, 30)}."
        )
    if not only:
        return [name for name, part in PARTS.items() if not part.slow]
    return [name for name in PARTS if name in only or "all" in only]


def run(
    bench: Bench,
    parts: Sequence[str],
    show: Callable[[Table], None],
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Run some parts, show each table as it comes, and return them all, ready for JSON."""
    start, records, bars = time.perf_counter(), [], []

    def add(part: str, table: Table) -> None:
        show(table)
        records.append({"part": part, **table.record()})
        bars.extend(table.bars)

    add("setting", _setting(bench.options))
    for name in parts:
        for table in _unless_skipped(name, _tables(name, bench, progress)):
            add(name, table)
    totals = {
        "bars met": sum(bar.met for bar in bars),
        "bars missed": sum(not bar.met for bar in bars),
        "minutes": (time.perf_counter() - start) / 60,
    }
    add("totals", Table("In all", [totals]))
    return {"tables": records}


def _tables(name: str, bench: Bench, progress: Callable[[str], None]) -> Iterator[Table]:
    part = PARTS[name]
    for subject in part.subjects(bench):
        progress(f"{name}: {subject.name}")
        yield from _unless_skipped(f"{name}: {subject.name}", part.tables(subject))


def _unless_skipped(title: str, tables: Iterable[Table]) -> Iterator[Table]:
    """The tables, and a line in place of the rest if they cannot be made."""
    try:
        yield from tables
    except (Skipped, ModuleNotFoundError) as reason:
        yield Table(title, note=f"Skipped: {reason}")
    except GridinvError as error:
        yield Table(title, note=f"Could not be run: {error}")


def _setting(options: Options) -> Table:
    device = options.device
    facts = {
        "processor": f"{_processor()}, {os.cpu_count()} cores",
        "threads": str(torch.get_num_threads()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "system": f"{platform.system()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES.split()),
        "seeds": f"{options.seed} for training, {options.test_seed} for the test data",
    }
    note = "All readings are simulated" + (
        ", but for the recordings." if options.recordings else "."
    )
    if options.quick:
        note += " This is a quick run: its samples are too small to judge a bar by."
    return Table("Setting", [measured(*fact) for fact in facts.items()], note)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
