"""From a manifest to a folder for each feeder, and a table of how each went."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from gridinv.errors import OptionError, OutputError
from gridinv.fleet.ledger import aside, set_aside
from gridinv.fleet.manifest import SUMMARY, read_manifest
from gridinv.io.results import check_target, write_table
from gridinv.simulation.streams import whole_number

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
    summary = _prepare(Path(manifest), Path(output))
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


def _prepare(manifest: Path, output: Path) -> Path:
    """Make the output folder, and return the path of the summary."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot make the folder {output}: {error.strerror}. Choose another place."
        ) from error
    summary = output / SUMMARY
    if summary.exists() and summary.samefile(manifest):
        raise OutputError(f"The summary would overwrite the manifest {manifest}. Rename it.")
    check_target(summary)
    return summary
