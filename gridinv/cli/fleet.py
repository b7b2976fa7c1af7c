"""`gridinv fleet`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gridinv.cli import options, units
from gridinv.cli.text import say, show

if TYPE_CHECKING:
    import pandas as pd

_SOME_FAILED = 1
_SHOWN = 20  # of a ranking's networks, and of its errors


@click.command()
@click.argument("manifest", required=False)
@options.output("DIR", "Gets a folder for each network, fleet.csv and fleet.html.", required=True)
@options.readings("--export", "The meter export of a whole region.")
@click.option(
    "--meters",
    metavar="FILE",
    help="A table with the columns meter and transformer, and customer if a meter's name is not "
    "that of its load in the grid.",
)
@click.option("--grids", metavar="FOLDER", help="Grid files, each named after its transformer.")
@options.nominal
@click.option(
    "--studies/--no-studies",
    default=None,
    help="Add findings, capacities and envelopes, and rank the networks. That is the default "
    "with --export.",
)
@units.limits
@click.option(
    "--direction",
    type=click.Choice(["export", "import"], case_sensitive=False),
    default="export",
    show_default=True,
    help="Of the capacities and the envelopes.",
)
@units.risk
@click.option(
    "--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers see the files."
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many processes to start on this machine. The default is one for each core.",
)
@options.reading
def fleet(manifest: str | None, output: str, export: tuple[str, ...], **given: Any) -> None:
    """Train, estimate and rank many networks.

    \b
    gridinv fleet --export region.csv --meters meters.csv --grids grids \\
        --nominal 230V --limits 216V 253V -o results

    In place of a region's export, MANIFEST is a table with a row for each feeder. Its columns are
    name, grid, sensors and measurements, and optionally model, method, history and others. Paths
    are relative to it. A second run skips the networks whose inputs have not changed.

    The exit status is 0 if every network is done, 1 if some had an error, and 2 if none could
    start.
    """
    from gridinv.fleet import run_fleet
    from gridinv.fleet.manifest import PAGE, SUMMARY

    with options.progress("Networks") as advance:
        table = run_fleet(manifest, output, export=export or None, progress=advance, **given)
    failed, where = table["outcome"] == "error", f"The table is in {Path(output) / SUMMARY}"
    if "limits_rank" in table:
        _show_ranking(table, given["direction"])
        told = table[failed].iloc[:_SHOWN]
        where += f", and the page is {Path(output) / PAGE}"
    else:
        shown = table.drop(columns="message").astype("string").fillna("")
        say(shown.reset_index().to_string(index=False))
        told = table[table["message"] != ""]
    for note in table.attrs["notes"]:
        say(f"Note: {note}", err=True)
    for name, row in told.iterrows():
        kind = "Error" if row["outcome"] == "error" else "Note"
        say(f"{kind} in {name}: {row['message']}", err=True)
    say(f"{(~failed).sum():,} of {len(table):,} feeders are up to date. {where}.", err=True)
    if failed.any():
        raise SystemExit(_SOME_FAILED)


def _show_ranking(table: "pd.DataFrame", direction: str) -> None:
    from gridinv.fleet.ranking import headlines, kilowatts

    first = table[table["customers"].notna()].iloc[:_SHOWN]
    if len(first):
        columns = {
            "grid": first["grid"],
            "customers": first["customers"],
            "over limits": first["over_limit"],
            "median capacity, kW": first["capacity_median_mw"].map(kilowatts),
            "errors in records": first["record_errors"],
        }
        shown = first[[]].assign(**columns).astype("string").fillna("")
        say(shown.reset_index().to_string(index=False) + "\n")
        show(list(headlines(table, direction).items()))
