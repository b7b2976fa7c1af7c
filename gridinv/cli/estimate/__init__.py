"""`gridinv estimate`: its options, and which of them go together."""

from pathlib import Path
from typing import Any

import click

from gridinv.cli import options
from gridinv.cli.estimate.request import Request
from gridinv.errors import OptionError, OutputError


@click.command()
@options.case()
@options.sensors
@click.option("--model", metavar="FILE", help="A model from `gridinv train`, in place of --grid.")
@options.readings(
    "--measurements", "Readings in CSV, Excel or Parquet. With -, standard input is answered."
)
@options.readings("--history", "Earlier readings, to correct the grid and the meters from.")
@options.output("FILE", "The estimates, as .csv or .parquet. - is standard output.")
@options.method
@click.option("--smooth", is_flag=True, help="Let neighbouring snapshots inform the positions.")
@options.exact_grid
@options.tolerances
@options.known
@options.states
@options.device
@options.seed
@options.reading
@options.save_sensors
@click.option(
    "--profiles", metavar="FILE", help="Forecasts or billing data, a column for each load."
)
@click.option(
    "--memory",
    metavar="FILE",
    help="With --measurements -, keep what the readings have shown here, and go on from it.",
)
@click.option("--rejected", metavar="FILE", help="Write each reading that was not used.")
@click.option("--changes", metavar="FILE", help="Write each move of a switch, tap or capacitor.")
@click.option("--branches", metavar="FILE", help="Write the flows, currents, loadings and losses.")
@click.option("--equipment", metavar="FILE", help="Write the positions, with their probabilities.")
@click.option(
    "--line-to-line", is_flag=True, help="Add the voltages between phases to the estimates."
)
@click.option("--volts", is_flag=True, help="Write the estimates in volts, in place of pu.")
@click.option("--report", metavar="FILE", help="Write the findings and plots as one .html page.")
@click.option(
    "--limits",
    nargs=2,
    type=float,
    metavar="LOW HIGH",
    help="The report's voltage limits in pu, in place of the grid's.",
)
@options.shift
@options.snapshots
def estimate(**given: Any) -> None:
    """Estimate the voltage at every bus, and say what changed.

    The first run for a grid and its sensors trains a model, which later runs reuse. Without
    --measurements, a day of readings is simulated and the estimates are compared with its truth.
    """
    request = Request(**given)
    _check_inputs(request)
    _check_outputs(request)

    from gridinv.cli.estimate.run import run  # loads torch, so it comes after the checks

    run(request)


def _check_inputs(request: Request) -> None:
    if request.model is not None:
        settled = "case sensors method known states history exact_grid tolerances"
        settled += " seed" if request.measurements else ""
        options.refuse(settled, "with --model, which holds its own grid, sensors and settings.")
    elif request.case is None:
        raise OptionError("Give --grid or --model. Try: gridinv estimate --grid ieee123")
    options.check_method(request.method)
    if not request.measurements:
        options.refuse(f"{options.READING} history", "without --measurements.")
    else:
        options.refuse("shift snapshots", "with --measurements: nothing is simulated.")
    if request.streams and len(request.measurements) > 1:
        raise OptionError("--measurements - cannot be used with other readings.")
    if request.streams:
        options.refuse(
            "smooth rejected changes branches equipment line_to_line volts report",
            "with --measurements -, which answers one row at a time. Give a file.",
        )
    else:
        options.refuse("memory", "without --measurements -.")
    if not request.measurements and request.output is None:
        options.refuse("line_to_line volts", "without -o, as no estimates are written.")
    if request.report is None:
        options.refuse("limits", "without --report.")
    if request.limits and not 0 < request.limits[0] < 1.5 > request.limits[1] > request.limits[0]:
        raise OptionError("--limits takes the low and then the high limit, in pu: 0.95 1.05.")


def _check_outputs(request: Request) -> None:
    tables = {"-o": request.file, "--rejected": request.rejected, "--changes": request.changes}
    tables |= {"--branches": request.branches, "--equipment": request.equipment}
    tables |= {"--save-sensors": request.save_sensors}
    readings = ("/dev/stdin",) if request.streams else request.measurements
    inputs = (
        request.case,
        request.sensors,
        request.model,
        request.profiles,
        *readings,
        *request.history,
    )
    options.check_outputs(
        tables | {"--report": request.report, "--memory": request.memory}, *inputs
    )
    if request.report is not None and Path(request.report).suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"Cannot write {request.report}: end its name in .html.")
    if request.streams and not (request.file or ".csv").lower().endswith(".csv"):
        raise OutputError(f"Cannot write {request.file} row by row: end its name in .csv.")

    from gridinv.io.results import check_target  # loads pandas
    from gridinv.readings.options import ReadOptions

    for table in filter(None, tables.values()):
        check_target(table)
    ReadOptions.of(**request.reading)  # a mistyped one need not wait for the training
