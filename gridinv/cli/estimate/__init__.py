"""`gridinv estimate`: its options, and which of them go together."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from gridinv.cli import options, units
from gridinv.cli.estimate.request import Request
from gridinv.errors import OptionError, OutputError


def outputs(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that write a result's tables, besides -o."""
    files = {
        "--customers": "Write each customer's voltage and power, by phase.",
        "--branches": "Write the flows, currents, loadings and losses.",
        "--equipment": "Write the positions, with their probabilities.",
    }
    own = [
        *(click.option(name, metavar="FILE", help=text) for name, text in files.items()),
        click.option(
            "--save-snapshot",
            nargs=2,
            metavar="TIME FILE",
            help="Write your grid with the loads and positions of that time: a pandapower .json, "
            "or an OpenDSS script to redirect after your own.",
        ),
        click.option("--line-to-line", is_flag=True, help="Add the voltages between phases."),
        click.option("--volts", is_flag=True, help="Write the voltages in volts, in place of pu."),
    ]
    return units.together(own)(command)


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
@outputs
@click.option("--report", metavar="FILE", help="Write the findings and plots as one .html page.")
@units.limits
@options.shift
@options.snapshots
def estimate(**given: Any) -> None:
    """Estimate the voltage at every bus, and say what changed.

    The first run for a grid and its sensors trains a model, which later runs reuse. Without
    --measurements, a day of readings is simulated and the estimates are compared with its truth.
    """
    request = Request(**given)
    check_inputs(request)
    if request.report is None:
        options.refuse("limits", "without --report.")
    check_outputs(request, {})

    from gridinv.cli.estimate.run import run  # loads torch, so it comes after the checks

    run(request)


def check_inputs(request: Request) -> None:
    if request.model is not None:
        settled = "sensors method known states history calibrate exact_grid tolerances"
        settled += "" if request.save_snapshot else " case"
        settled += " seed" if request.measurements else ""
        options.refuse(settled, "with --model, which holds its own grid, sensors and settings.")
    elif request.case is None:
        raise OptionError("Give --grid or --model. Try: gridinv estimate --grid ieee123")
    options.check_method(request.method)
    if not request.measurements and not request.looks_ahead:
        options.refuse(f"{options.READING} history", "without --measurements.")
    else:
        options.refuse("shift snapshots", "with --measurements: nothing is simulated.")
    if request.streams and len(request.measurements) > 1:
        raise OptionError("--measurements - cannot be used with other readings.")
    if request.streams:
        options.refuse(
            "smooth rejected changes customers branches equipment save_snapshot line_to_line "
            "volts report",
            "with --measurements -, which answers one row at a time. Give a file.",
        )
    else:
        options.refuse("memory", "without --measurements -.")
    if not request.measurements and not (request.output or request.customers):
        options.refuse("line_to_line volts", "without -o, as no estimates are written.")


def check_outputs(request: Request, others: Mapping[str, str | None], *read: str | None) -> None:
    """With a command's own further outputs, by their options, and its further inputs."""
    tables = {"-o": request.file, "--rejected": request.rejected, "--changes": request.changes}
    tables |= {"--branches": request.branches, "--equipment": request.equipment}
    tables |= {"--save-sensors": request.save_sensors, "--customers": request.customers}
    snapshot = request.save_snapshot and request.save_snapshot[1]
    readings = ("/dev/stdin",) if request.streams else request.measurements
    inputs = (
        request.case,
        request.sensors,
        request.model,
        request.profiles,
        *readings,
        *request.history,
        *read,
    )
    files = {"--report": request.report, "--memory": request.memory, "--save-snapshot": snapshot}
    options.check_outputs({**tables, **files, **others}, *inputs)
    if request.report is not None and Path(request.report).suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"Cannot write {request.report}: end its name in .html.")
    if request.streams and not (request.file or ".csv").lower().endswith(".csv"):
        raise OutputError(f"Cannot write {request.file} row by row: end its name in .csv.")

    from gridinv.io.results import check_target  # loads pandas
    from gridinv.readings.options import ReadOptions

    for table in filter(None, tables.values()):
        check_target(table)
    if snapshot:
        from gridinv.adapters.snapshot import check_snapshot_target

        if request.case is None:
            raise OptionError("--save-snapshot needs the grid's file too. Give it with --grid.")
        check_snapshot_target(request.case, Path(snapshot))
    ReadOptions.of(**request.reading)  # a mistyped one need not wait for the training
