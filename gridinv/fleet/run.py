"""From a manifest to a folder for each feeder, and a table of how each went."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.atomic import protect, refuse_input, separate_run
from gridinv.errors import GridinvError, OptionError, OutputError
from gridinv.fleet.ledger import LEDGER, MODEL, RESULTS, aside, is_result, set_aside
from gridinv.fleet.manifest import SUMMARY, Feeder, read_manifest
from gridinv.io.folders import reading_files
from gridinv.io.results import check_target, write_table
from gridinv.simulation.streams import whole_number

_INPUTS = ("case", "sensors", "model", "measurements", "history", "profiles")
_COUNTS = ("snapshots", "ok", "corrected", "suspect", "failed")
_COLUMNS = ("outcome", "model", *_COUNTS, "seconds", "message")


def run_fleet(
    manifest: str | Path,
    output: str | Path,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> pd.DataFrame:
    """Train and estimate each feeder of a manifest, skipping what is already done.

    Workers are new processes, so a script must call this under `if __name__ == "__main__":`.

    Args:
        output: The folder that gets a folder for each feeder, and `fleet.csv`.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
        workers: Without a scheduler: how many processes to start. By default, one for each core.
        progress: Is called with the share of the feeders finished.

    Returns:
        The table in `fleet.csv`, by name. A feeder's `outcome` is `done`, `skipped` or `error`.
    """
    from gridinv.fleet.cluster import connect, distribute  # Dask is an extra

    if workers is not None:
        workers = whole_number("workers", workers, 1)
        if scheduler is not None:
            raise OptionError("A scheduler brings its own workers. Give it or workers, not both.")
    feeders = read_manifest(Path(manifest), Path(output))
    _refuse_overwriting(Path(manifest), feeders, Path(output) / SUMMARY)
    summary = _prepare(Path(output))
    rows = {}
    with connect(scheduler, workers, len(feeders)) as (client, threads):
        set_aside(summary.parent, [SUMMARY])
        for feeder, row in distribute(client, feeders, threads):
            rows[feeder.name] = row
            if row["outcome"] == "error":
                try:
                    set_aside(feeder.folder)
                except OSError as error:
                    row["message"] += f" Any estimates in its folder are old ({error.strerror})."
            if progress:
                progress(len(rows) / len(feeders))
    names = pd.Index([feeder.name for feeder in feeders], name="name")
    table = pd.DataFrame([rows[name] for name in names], names, _COLUMNS)
    table = table.astype(dict.fromkeys(_COUNTS, "Int64"))
    write_table(table, summary)
    aside(summary).unlink(missing_ok=True)
    return table


def _refuse_overwriting(manifest: Path, feeders: list[Feeder], summary: Path) -> None:
    """One feeder's results may be another's input, which no single worker would notice."""
    outputs = {summary: "The summary"}
    for feeder in feeders:
        names = [LEDGER, *RESULTS, *([] if feeder.cells["model"] else [MODEL])]
        outputs |= {feeder.folder / name: f"Feeder {feeder.name!r}" for name in names}
    outputs |= {aside(path): owner for path, owner in outputs.items()}
    outputs = {path: owner for path, owner in outputs.items() if os.path.isfile(path)}  # noqa: PTH113
    # Only a script that is run shows what it includes. That is slow, and is done only if some
    # file in the way is not a result of an earlier run.
    foreign = not all(
        _is_summary(path) if path.parent == summary.parent else is_result(path) for path in outputs
    )
    with separate_run():
        protect(manifest)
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
    with path.open("rb") as file:
        return file.readline(200).strip() == ",".join(["name", *_COLUMNS]).encode()


def _prepare(output: Path) -> Path:
    """Make the output folder, and return the path of the summary."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot make the folder {output}: {error.strerror}. Choose another place."
        ) from error
    summary = output / SUMMARY
    check_target(summary)
    return summary
