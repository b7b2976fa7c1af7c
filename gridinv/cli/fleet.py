"""`gridinv fleet`."""

from pathlib import Path

import click

from gridinv.cli import options
from gridinv.cli.text import say

_SOME_FAILED = 1


@click.command()
@click.argument("manifest")
@options.output("DIR", "Gets a folder for each feeder, and the summary fleet.csv.", required=True)
@click.option(
    "--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers see the files."
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many processes to start on this machine. The default is one for each core.",
)
def fleet(manifest: str, output: str, scheduler: str | None, workers: int | None) -> None:
    """Train and estimate many feeders.

    MANIFEST is a table with a row for each feeder. Its columns are name, case, sensors and
    measurements, and optionally model, method, history, seed, smooth, dayfirst and decimal.
    Paths are relative to it. A second run skips the feeders whose inputs have not changed.

    The exit status is 0 if every feeder is done, 1 if some had an error, and 2 if none could start.
    """
    from gridinv.fleet import run_fleet
    from gridinv.fleet.manifest import SUMMARY

    with options.progress("Feeders") as advance:
        table = run_fleet(manifest, output, scheduler=scheduler, workers=workers, progress=advance)
    shown = table.drop(columns="message").astype("string").fillna("")
    click.echo(shown.reset_index().to_string(index=False))
    for name, row in table[table["message"] != ""].iterrows():
        kind = "Error" if row["outcome"] == "error" else "Note"
        say(f"{kind} in {name}: {row['message']}", err=True)
    errors = int((table["outcome"] == "error").sum())
    click.echo(
        f"{len(table) - errors} of {len(table)} feeders are up to date. "
        f"The table is in {Path(output) / SUMMARY}.",
        err=True,
    )
    if errors:
        raise SystemExit(_SOME_FAILED)
