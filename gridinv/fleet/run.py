"""From a region's export or a manifest to a folder for each feeder, and a table of them all."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.atomic import check_writable, protect, refuse_input, separate_run
from gridinv.errors import GridinvError, OptionError, OutputError, listing
from gridinv.fleet import ranking
from gridinv.fleet.ledger import LEDGER, MODEL, aside, is_result, set_aside
from gridinv.fleet.manifest import PAGE, SUMMARY, Feeder, Settings, read_manifest
from gridinv.fleet.region import Region
from gridinv.io.folders import Source, paths_of, reading_files
from gridinv.io.results import write_table
from gridinv.readings.options import ReadOptions
from gridinv.simulation.streams import whole_number
from gridinv.studies.limits import Limits, read_limits
from gridinv.studies.options import draws_for, sign_of

_INPUTS = ("case", "sensors", "model", "measurements", "history", "profiles", "transformers")
_SPLITTING = 0.05  # of the time of a region's run


def run_fleet(
    manifest: str | Path | None,
    output: str | Path,
    *,
    export: Source | None = None,
    meters: str | Path | None = None,
    grids: str | Path | None = None,
    nominal_v: float | None = None,
    studies: bool | None = None,
    limits: Limits = None,
    direction: str = "export",
    risk: float = 0.05,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Train, estimate and study each network of a region or a manifest, skipping what is done.

    Workers are new processes, so a script must call this under `if __name__ == "__main__":`.

    Args:
        manifest: A table with a row for each feeder. With `export` it may be None.
        output: The folder that gets a folder for each feeder, `fleet.csv` and `fleet.html`.
        export: The meter export of a whole region: a file, a folder or a list of them.
        meters: A table of each meter's transformer, which divides the export into networks.
        grids: A folder of grid files, each named after its transformer.
        nominal_v: The meters' nominal voltage, for the networks with no grid file.
        studies: Add findings, capacities and envelopes, and rank the networks. The default is to
            do so with `export`.
        limits, direction, risk: As in `Result.hosting_capacity`.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
        workers: Without a scheduler: how many processes to start. By default, one for each core.
        progress: Is called with the share done, from 0 to 1.
        options: How readings are read, as in `Model.estimate`.

    Returns:
        The table in `fleet.csv`, by name, with notes on the region in `attrs["notes"]`. A feeder's
        `outcome` is `done`, `skipped` or `error`.
    """
    from gridinv.fleet.cluster import connect, distribute  # Dask is an extra

    if workers is not None:
        workers = whole_number("workers", workers, 1)
        if scheduler is not None:
            raise OptionError("A scheduler brings its own workers. Give it or workers, not both.")
    studies = export is not None if studies is None else studies
    reading = {name: value for name, value in options.items() if value is not None}
    settings = _checked(Settings(reading, nominal_v, studies, limits, direction, risk))
    output, advance = Path(output), progress or (lambda _: None)
    feeders, region = _feeders(manifest, export, meters, grids, output, settings)
    summaries = [SUMMARY, PAGE] if studies else [SUMMARY]
    inputs = [*([Path(manifest)] if manifest else []), *(region.inputs if region else [])]
    _refuse_overwriting(inputs, feeders, [output / name for name in summaries])
    _prepare(output, summaries)
    rows, start = dict[str, Any](), _SPLITTING if region else 0
    with connect(scheduler, workers, len(feeders)) as (client, threads):
        if region:
            region.split(lambda done: advance(start * done))
        set_aside(output, [SUMMARY, PAGE] if _is_summary(output / SUMMARY) else summaries)
        for feeder, row in distribute(client, feeders, threads):
            rows[feeder.name] = row
            if row["outcome"] == "error":
                try:
                    set_aside(feeder.folder, feeder.results)
                except OSError as error:
                    row["message"] += f" Any estimates in its folder are old ({error.strerror})."
            advance(start + (1 - start) * len(rows) / len(feeders))
    table = ranking.summary({feeder.name: rows[feeder.name] for feeder in feeders}, studies)
    table.attrs["notes"] = notes = tuple(region.notes if region else ())
    if studies:
        named = {"Export": export and listing(paths_of(export), 3), "Meters": meters}
        sources = {what: str(own or "") for what, own in (named | {"Manifest": manifest}).items()}
        origins = Counter(row["limits"] for row in rows.values() if "limits" in row)
        ranking.write_page(output / PAGE, table, feeders, origins, settings, sources, notes)
    write_table(table, output / SUMMARY)
    for name in summaries:
        aside(output / name).unlink(missing_ok=True)
    return table


def _checked(settings: Settings) -> Settings:
    """A mistyped option stops the run before it starts, and not each feeder in turn."""
    ReadOptions.of(**settings.reading)
    sign_of(settings.direction)
    draws_for(settings.risk)
    if settings.limits is not None:
        read_limits(settings.limits)
    usual = replace(Settings(), reading=settings.reading, nominal_v=settings.nominal_v)
    if not settings.studies and settings != usual:
        raise OptionError(
            "The limits, the direction and the risk are for the studies. Ask for those with "
            "--studies (studies=True)."
        )
    return settings


def _feeders(
    manifest: str | Path | None,
    export: Source | None,
    meters: str | Path | None,
    grids: str | Path | None,
    output: Path,
    settings: Settings,
) -> tuple[list[Feeder], Region | None]:
    if export is None and manifest is not None and meters is None and grids is None:
        rows = read_manifest(Path(manifest), output)
        return [replace(row, settings=settings) for row in rows], None
    if export is None or meters is None:
        raise OptionError(
            "Give a region's export with the table of each meter's transformer (--export and "
            "--meters), or only a manifest with a row for each feeder."
        )
    rows = [] if manifest is None else read_manifest(Path(manifest), output, of_region=True)
    folder = None if grids is None else Path(grids)
    region = Region(export, Path(meters), folder, rows, output, settings)
    return region.feeders, region


def _refuse_overwriting(inputs: list[Path], feeders: list[Feeder], summaries: list[Path]) -> None:
    """One feeder's results may be another's input, which no single worker would notice."""
    outputs = dict.fromkeys(summaries, "The summary")
    for feeder in feeders:
        names = [LEDGER, *feeder.results, *([] if feeder.cells["model"] else [MODEL])]
        outputs |= {feeder.folder / name: f"Feeder {feeder.name!r}" for name in names}
    outputs |= {aside(path): owner for path, owner in outputs.items()}
    outputs = {path: owner for path, owner in outputs.items() if os.path.isfile(path)}  # noqa: PTH113
    # Only a script that is run shows what it includes. That is slow, and is done only if some
    # file in the way is not a result of an earlier run.
    foreign = not all(
        _is_summary(path) if path.parent == summaries[0].parent else is_result(path)
        for path in outputs
    )
    with separate_run():
        for file in inputs:
            protect(file)
        for feeder, column in product(feeders, _INPUTS) if outputs else ():
            if path := feeder.path(column):
                with suppress(GridinvError, OSError):  # its worker says what is wrong
                    for file in reading_files(path):
                        protect(file)
                if column == "case" and foreign:
                    with suppress(GridinvError):
                        load_grid(path)
        for path, owner in outputs.items():
            refuse_input(path, owner)


def _is_summary(path: Path) -> bool:
    """Whether a file is the table or the page of an earlier run."""
    tables = (",".join(["name", *own]) for own in (ranking.COLUMNS, ranking.RANKED_COLUMNS))
    with suppress(OSError), path.open("rb") as file:
        return file.read(1000).lstrip().startswith((b"<!doctype html>", *map(str.encode, tables)))
    return False


def _prepare(output: Path, names: Sequence[str]) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot make the folder {output}: {error.strerror}. Choose another place."
        ) from error
    for name in names:
        check_writable(output / name)
