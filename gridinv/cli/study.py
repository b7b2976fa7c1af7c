"""What the planning commands share: the inputs of `estimate`, lists of names, and the outputs."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gridinv.cli import options, units
from gridinv.cli.estimate import check_inputs, check_outputs
from gridinv.cli.estimate.request import Request
from gridinv.cli.text import Row, counted, describe, show
from gridinv.errors import OptionError, OutputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from gridinv.model.result import Result

_PICTURES = (".png", ".svg", ".pdf")
_PICTURE_INCHES = 10


def inputs(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that say what to estimate from."""
    own = [
        options.case(),
        options.sensors,
        click.option("--model", metavar="FILE", help="A model from `gridinv train`."),
        options.readings("--measurements", "The readings, or a meter export."),
        options.readings("--history", "Earlier readings, to correct the grid and the meters from."),
        click.option(
            "--calibrate/--no-calibrate",
            default=True,
            help="With no --history, correct the grid from the measurements. That is the default.",
        ),
        click.option("--profiles", metavar="FILE", help="Forecasts, a column for each load."),
        units.limits,
        click.option("--report", metavar="FILE", help="Write the findings as one .html page."),
        options.method,
        click.option("--smooth", is_flag=True, help="Let neighbouring snapshots inform positions."),
        options.exact_grid,
        options.tolerances,
        options.known,
        options.states,
        options.device,
        options.seed,
        options.reading,
        options.shift,
        options.snapshots,
    ]
    return units.together(own)(command)


direction = click.option(
    "--direction",
    type=click.Choice(["export", "import"], case_sensitive=False),
    default="export",
    show_default=True,
)
shape = click.option(
    "--shape",
    metavar="FILE",
    help="A table with the columns time and shape, which multiplies the power: the sun, say.",
)


def plot(what: str) -> options.Decorator:
    return click.option("--plot", metavar="FILE", help=f"Draw {what} to a .png, .svg or .pdf.")


class Study:
    """One run of a planning command. It checks the files and estimates.

    Attributes:
        written: The files so far.
    """

    def __init__(self, given: dict[str, Any], *files: str | None, plot: str | None = None) -> None:
        """`files` are the inputs that only this command reads."""
        given["looks_ahead"] = bool(given["profiles"] and not given["measurements"])
        absent: dict[str, Any] = dict.fromkeys(field.name for field in fields(Request))
        self.request = request = Request(**absent | given)
        if request.streams:
            raise OptionError("A study needs all its readings at once. Give a file, and not -.")
        if plot and Path(plot).suffix.lower() not in _PICTURES:
            raise OutputError(f"Cannot draw to {plot}. End its name in {', '.join(_PICTURES)}.")
        check_inputs(request)
        check_outputs(request, {"--plot": plot}, *filter(os.path.isfile, filter(None, files)))
        self._plot, self.written = plot, list[str | None]()

        from gridinv.cli.estimate.run import whole_result  # loads torch

        self.result, self._source, self._notes = whole_result(request)

    def shape(self, path: str | None) -> "pd.Series | None":
        from gridinv.io.readings import read_readings
        from gridinv.physics.sensors import Sensor

        if path is None:
            return None
        how = self.request.reading | {"every": None, "interval": None, "columns": None}
        return read_readings(path, [Sensor("shape", "p", "bus", 0, 1)], **how).frame["shape"]

    def names(self, texts: Iterable[str]) -> list[Hashable]:
        """Each text is a name, several with commas between, or a file with one in each line."""
        from gridinv.physics.customers import customers_of

        known, found = customers_of(self.result.grid), list[Hashable]()
        for text in texts:
            if known.has(text):
                found.append(text)
            elif os.path.isfile(text):  # noqa: PTH113 - Path.is_file fails on a long list
                found += _lines(Path(text), known.has)
            else:
                found += [name.strip() for name in text.split(",") if name.strip()]
        return found

    def write(self, table: "pd.DataFrame") -> None:
        from gridinv.io.results import write_table

        if self.request.output:
            write_table(table, self.request.file or sys.stdout)
            self.written.append(self.request.file)

    def draw(self, plot: Callable[["Axes"], object], height: float) -> None:
        if self._plot is None:
            return
        from matplotlib.figure import Figure

        from gridinv.atomic import whole

        figure = Figure((_PICTURE_INCHES, height), layout="constrained")
        plot(figure.subplots())
        with whole(self._plot) as draft:
            figure.savefig(draft, format=Path(self._plot).suffix[1:].lower(), dpi=130)
        self.written.append(self._plot)

    def finish(
        self, result: "Result", rows: Sequence[Row], notes: Iterable[str], **studies: Any
    ) -> None:
        """Write the report, and print the summary."""
        from gridinv.cli.estimate.summary import statuses
        from gridinv.report import write_report
        from gridinv.summary import reasons

        request, notes = self.request, list(dict.fromkeys([*notes, *self._notes, *result.notes]))
        if request.report:
            sources = request.sources(self._source)
            write_report(
                result, request.report, request.limits, inputs=sources, notes=self._notes, **studies
            )
        corrections = {own.finding for own in result.estimate.params.calibration.corrections}
        found = f"{counted(len(corrections), 'likely error')} in the grid file or the meters, "
        lines = [
            ("Grid", describe(result.measured.grid, len(result.estimate.params.sensors))),
            ("Readings", f"{counted(len(result), 'snapshot')}, {self._source}"),
            ("Status", statuses(result.status.value_counts(sort=False).to_dict(), reasons(result))),
            ("Corrected", f"{found}which --report lists" * bool(corrections)),
            *rows,
            ("Notes", "\n".join(notes)),
            ("Written", ", ".join(filter(None, [*self.written, request.report]))),
        ]
        show(lines, err=request.output == "-")


def _lines(path: Path, is_name: Callable[[str], bool]) -> list[str]:
    """A first line that is no name is a header."""
    from gridinv.io.parsing.text import encoding_of

    lines = path.read_text(encoding_of(path)).splitlines()
    names = [name for line in lines if (name := line.strip('\ufeff \t",;'))]
    return names[1:] if len(names) > 1 and not is_name(names[0]) else names
