"""`gridinv validate`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gridinv.atomic import whole
from gridinv.cli import options
from gridinv.cli.text import counted, describe, few, say, show
from gridinv.errors import OptionError, OutputError, listing

if TYPE_CHECKING:
    import pandas as pd

_MOST_LINES = 20
_PICTURES = (".png", ".svg", ".pdf")
_HEADINGS = {
    "snapshots": ("snapshots", "{:,}"),
    "error_pu": ("error, pu", "{:.5f}"),
    "bias_pu": ("bias, pu", "{:+.5f}"),
    "std_pu": ("stated σ, pu", "{:.5f}"),
    "coverage": ("within 2σ", "{:.1%}"),
    "regression_pu": ("regression, pu", "{:.5f}"),
}


@click.command()
@options.case()
@options.sensors
@click.option("--model", metavar="FILE", help="A model from `gridinv train`, in place of --grid.")
@options.readings("--measurements", "The readings to test on, from other days than the history.")
@options.readings("--history", "Earlier readings, for the model and the regression to learn from.")
@options.output("FILE", "A row for each voltmeter, as .csv or .parquet.")
@click.option("--plot", metavar="FILE", help="Draw the errors, as .png, .svg or .pdf.")
@options.nominal
@options.method
@options.exact_grid
@options.tolerances
@options.known
@options.states
@options.device
@options.seed
@options.reading
def validate(
    case: str | None,
    sensors: str | None,
    model: str | None,
    measurements: tuple[str, ...],
    history: tuple[str, ...],
    output: str | None,
    plot: str | None,
    nominal_v: float | None,
    device: str,
    **settings: Any,
) -> None:
    """Blank each voltmeter in turn, and compare the estimate with what it recorded.

    A ridge regression on the other readings is the yardstick. With --model, only the regression
    learns from --history, so give the history that the model was trained with.
    """
    if model is not None:
        settled = "case sensors method known states exact_grid tolerances seed nominal_v"
        options.refuse(settled, "with --model, which holds its own grid, sensors and settings.")
    elif case is None and not (history and nominal_v):
        raise OptionError("Give --grid or --model. With neither, give --history and --nominal.")
    elif case:
        options.refuse("nominal_v", "with --grid, whose file says that.")
    if not measurements or "-" in measurements:
        raise OptionError("Give --measurements, with a file or a folder of recorded readings.")
    options.check_method(settings["method"])
    outputs = {"-o": output, "--plot": plot}
    options.check_outputs(outputs, case, sensors, model, *measurements, *history)
    if plot is not None and Path(plot).suffix.lower() not in _PICTURES:
        raise OutputError(f"Cannot write {plot}: end its name in one of {listing(_PICTURES)}.")

    from gridinv import api, validation  # loads torch, so it comes after the checks
    from gridinv.cli.feeder import Feeder
    from gridinv.io.readings import read_readings
    from gridinv.io.results import check_target, write_table
    from gridinv.model.model import load_model

    if output is not None:
        check_target(output)
    how = {name: settings.pop(name) for name in options.READING.split()}
    trained = None if model is None else load_model(model, device=device)
    if not (trained or case):
        with options.progress("Training") as advance:
            settings |= {"device": device, "nominal_v": nominal_v, "progress": advance}
            trained = api.train(None, sensors, history=history, **settings, **how)
    if trained:
        feeder = Feeder(trained.grid, trained.grid, trained.params.sensors)
    else:
        feeder = Feeder.open(str(case), sensors, (*history, *measurements), **how)
    validation.require_voltmeter(feeder.sensors)
    now = read_readings(measurements, feeder.sensors, grid=feeder.grid, **how)
    past = (
        read_readings(history, feeder.sensors, grid=feeder.grid, **how).aligned if history else None
    )
    if past is not None and settings["method"] != "wls":
        settings["history"] = past
    trained = trained or feeder.model(device, lambda: None, **settings)
    with options.progress("Validating") as advance, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are in the history too")  # it is among the notes
        table = validation.validate(trained, now.aligned, history=past, progress=advance)
    if output is not None:
        write_table(table, output)
    if plot is not None:
        _draw(table, plot)
    say(_table(table))
    show(
        [
            ("Grid", f"{describe(trained.grid, len(trained.sensors))}; method {trained.method}"),
            ("Readings", f"{counted(len(now.frame), 'snapshot')} from {listing(measurements, 3)}"),
            *_totals(table),
            ("Notes", "\n".join([*table.attrs["notes"], *feeder.notes, *now.notes])),
            ("Written", ", ".join(filter(None, outputs.values()))),
        ]
    )


def _table(table: "pd.DataFrame") -> str:
    """The worst voltmeters first."""
    scored = table.dropna(subset="error_pu").sort_values("error_pu", ascending=False)
    columns = [["bus", *map(str, scored.index)]] + [
        [heading, *(form.format(value) if value == value else "-" for value in scored[name])]
        for name, (heading, form) in _HEADINGS.items()
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = (
        "  ".join([bus.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for bus, *cells in zip(*columns, strict=True)
    )
    return few(lines, _MOST_LINES + 1, "; -o FILE writes them all") + "\n"


def _totals(table: "pd.DataFrame") -> list[tuple[str, str]]:
    from gridinv.validation import pooled

    total, both = pooled(table), table.dropna(subset="regression_pu")
    if not total["readings"]:
        return [("Error", "unknown: no snapshot could be estimated with a voltmeter blanked")]
    meters = counted(int((table.readings > 0).sum()), "voltmeter")
    yardstick = "none: it has too few snapshots of these voltmeters to learn from"
    if len(both):
        shared = pooled(both)
        ratio = shared["error_pu"] / max(shared["regression_pu"], 1e-12)
        where = f" at the {len(both):,} that it could learn" * (
            len(both) < int(table.error_pu.count())
        )
        yardstick = f"{shared['regression_pu']:.5f} pu{where}; gridinv errs {ratio:.2f} × as much"
    return [
        ("Error", f"{total['error_pu']:.5f} pu at {meters}, the meters' own noise included"),
        ("Regression", yardstick),
        ("Coverage", f"{total['coverage']:.1%} within ±2σ, where 95% is ideal"),
        ("Status", f"{total['untrusted']:.1%} suspect or failed"),
    ]


def _draw(table: "pd.DataFrame", path: str) -> None:
    from matplotlib.figure import Figure

    from gridinv.report.validation import validation

    figure = Figure((10, 5), layout="constrained")
    validation(table, ax=figure.subplots())
    with whole(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(draft, format=Path(path).suffix[1:].lower(), dpi=150)
