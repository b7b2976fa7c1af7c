"""The options that several commands share, and the progress bar. Nothing here loads torch."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from tqdm import tqdm

from gridinv.atomic import protect, reserve
from gridinv.errors import OptionError, listing

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_BAR_DELAY_S = 1.0  # work that ends sooner shows no bar
_LOG_INTERVAL_S = 10.0  # between redrawings, where standard error is a file


def case(**settings: Any) -> Decorator:
    """`--grid`, also named `--case`. The settings are click's, such as `required` or `default`."""
    text = (
        "A built-in name (see `gridinv cases`), a pandapower or power-grid-model .json, an "
        "OpenDSS .dss, a MATPOWER .m or .mat, or a CGMES .zip or folder."
    )
    return click.option("--grid", "--case", "case", metavar="GRID", help=text, **settings)


def output(metavar: str, text: str, **settings: Any) -> Decorator:
    return click.option("-o", "--output", metavar=metavar, help=text, **settings)


def _states(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Turn each `151-300 closed, 60-160 open` into a mapping. No text at all is None."""
    states = []
    for text in texts:
        state, name = {}, ""
        for part in text.split(","):
            start, _space, position = (name + part).strip().rpartition(" ")
            if start and position.lower() in ("open", "closed"):
                state[start.strip()], name = position.lower() == "closed", ""
            else:
                name += f"{part},"  # a switch's name may hold a comma
        if name:
            raise click.BadParameter(
                f"{name[:-1].strip()!r} is not a switch followed by open or closed. "
                'Write it as in "151-300 closed, 60-160 open".'
            )
        states.append(state)
    return states or None


sensors = click.option(
    "--sensors",
    metavar="SET|FILE",
    help="A built-in case's sensor set, a sensor table, or a file of each meter's customer. "
    "A meter export needs none.",
)
method = click.option(
    "--method",
    type=click.Choice(["ciirl", "dipdnn", "wls"], case_sensitive=False),
    default="ciirl",
    show_default=True,
    help="Only ciirl infers switches, taps and capacitors. wls needs no training.",
)
device = click.option(
    "--device", metavar="auto|cpu|cuda", default="auto", help="auto takes a GPU if there is one."
)
seed = click.option(
    "--seed",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="The same seed gives the same result.",
)
known = click.option(
    "--known",
    metavar="SWITCH",
    multiple=True,
    help="A switch that stays in its normal position. May be repeated.",
)
states = click.option(
    "--state",
    "states",
    metavar="TEXT",
    multiple=True,
    callback=_states,
    help='A switching state to know, as in "151-300 closed, 60-160 open", in place of those '
    "that gridinv finds. May be repeated.",
)
shift = click.option(
    "--shift",
    metavar="NAME",
    default="none",
    help="An unreported change to simulate: solar, charging, transfer, transfer-2, loop, "
    "capacitor, taps, all, random-taps, hourly-taps, two-transfers or outage.",
)
snapshots = click.option(
    "--snapshots",
    type=click.IntRange(min=1),
    metavar="N",
    default=96,
    help="How many snapshots to simulate. The default is a day of quarter-hours.",
)
dayfirst = click.option(
    "--dayfirst/--monthfirst",
    default=None,
    help="How to read 01/02/2025, if no date in the file shows it.",
)
decimal = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, if no number in the file shows it.",
)
every = click.option(
    "--every",
    metavar="SPAN",
    help="Make a snapshot at each round multiple of this, such as 15min, for the interval that "
    "ends then. Without it, each distinct time is a snapshot.",
)
timezone = click.option(
    "--timezone", metavar="ZONE", help="The zone of times that name none, such as Europe/London."
)
yearfirst = click.option(
    "--yearfirst", is_flag=True, help="Dates such as 24-07-01 begin with the year."
)
stamps = click.option(
    "--stamps",
    type=click.Choice(["start", "end"], case_sensitive=False),
    help="Which end of its interval a time is. By default its header says, or else it is the end.",
)
interval = click.option(
    "--interval", metavar="SPAN", help="That of an export's readings, if its times do not show it."
)


def _columns(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    if wrong := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f'{wrong[0]!r} has no "=". Write it as in "Usage=import kWh".')
    return dict(text.rsplit("=", 1) for text in texts) or None


columns = click.option(
    "--column",
    "columns",
    metavar="HEADER=MEANING",
    multiple=True,
    callback=_columns,
    help='Read a column or a channel as if it had another name, as in "Usage=import kWh", '
    '"Site=meter" or "Cost=ignore". May be repeated.',
)
save_sensors = click.option(
    "--save-sensors", metavar="FILE", help="Write the sensor table, such as that of a meter export."
)


def _amount(text: str, units: dict[str, float], example: str) -> float:
    found = re.fullmatch(r"\s*(\d+[.,]?\d*)\s*([a-z]*)\s*", text.lower())
    if not found or found[2] not in units:
        raise click.BadParameter(f"{text!r} cannot be read. Write it as in {example}.")
    return float(found[1].replace(",", ".")) * units[found[2]]


def _nominal(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    return None if text is None else _amount(text, {"": 1, "v": 1, "kv": 1e3}, "230V")


def _ratings(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    """One for all transformers, or a dict by name."""
    pairs = [text.rpartition("=") for text in texts]
    kva = {name: _amount(size, {"kva": 1, "mva": 1e3}, "315kVA") for name, _sign, size in pairs}
    if "" in kva and len(texts) > 1:
        raise click.BadParameter("Name each of several transformers, as in t1=315kVA.")
    return kva.get("", kva or None)


nominal = click.option(
    "--nominal",
    "nominal_v",
    metavar="VOLTS",
    callback=_nominal,
    help="With no --grid, recover one from the history. This is its meters' nominal voltage: 230V.",
)
transformers = click.option(
    "--transformers", metavar="FILE", help="With no --grid: each customer's recorded transformer."
)
rating = click.option(
    "--rating",
    "transformer_kva",
    metavar="[NAME=]KVA",
    multiple=True,
    callback=_ratings,
    help="With no --grid: the transformer's rating, such as 315kVA. For one of several, put its "
    "name or a customer's first, as in h17=315kVA. May be repeated.",
)
READING = "every timezone stamps interval columns skip_unknown dayfirst yearfirst decimal"
"""The options that say how readings are read."""


def reading(command: Callable[..., Any]) -> Callable[..., Any]:
    """All of `READING`."""
    for option in (
        decimal,
        yearfirst,
        dayfirst,
        skip_unknown,
        columns,
        interval,
        stamps,
        timezone,
        every,
    ):
        command = option(command)
    return command


def require_grid(case: str | None, history: tuple[str, ...], nominal_v: float | None) -> None:
    """A grid file, or what it takes to recover one."""
    if case:
        refuse("nominal_v transformers transformer_kva", "with --grid, whose file says that.")
    elif not (history and nominal_v):
        raise OptionError(
            "Give --grid. Or, to recover the network from its smart meters, give their export as "
            "--history, and their nominal voltage, as in --nominal 230V."
        )


def readings(name: str, text: str) -> Decorator:
    """An option that names readings. It gives a tuple of files and folders."""
    text += " Takes a folder too, and may be repeated."
    return click.option(name, metavar="FILE|FOLDER", multiple=True, help=text)


def _tolerances(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    if not texts:
        return None
    from gridinv.priors.tolerances import sizes_of  # loads scipy

    return sizes_of(texts)


exact_grid = click.option(
    "--exact-grid/--inexact-grid",
    default=None,
    help="Take the grid file and the meters' gains as exact, or allow for their usual errors. "
    "Only a built-in case and simulated readings are exact by default.",
)
tolerances = click.option(
    "--tolerance",
    "tolerances",
    metavar="NAME=SIZE",
    multiple=True,
    callback=_tolerances,
    help="One standard deviation of an error, as in length=5%. The names are resistance, "
    "reactance, length, ratio, voltmeter, meter and unbalance. May be repeated.",
)
skip_unknown = click.option(
    "--skip-unknown", is_flag=True, help="Pass over columns and files that are no sensor's."
)


def refuse(names: str, why: str) -> None:
    """Raise OptionError if the user gave any of these parameters, which spaces separate."""
    context = click.get_current_context()
    given = [
        "/".join(name for name in (*parameter.opts, *parameter.secondary_opts) if name[1] == "-")
        for parameter in context.command.params
        if parameter.name in names.split()
        and context.get_parameter_source(parameter.name) is not ParameterSource.DEFAULT
    ]
    if given:
        raise OptionError(f"{listing(given)} cannot be used {why}")


def check_method(method: str) -> None:
    if method != "ciirl":
        refuse("smooth known states", f"with --method {method}. Only ciirl infers positions.")


def check_outputs(outputs: Mapping[str, str | Path | None], *inputs: str | Path | None) -> None:
    """Refuse an output, given by its option, that is unwritable, an input or another output.

    A file that an input turns out to include is refused when it is read.
    """
    read = [Path(path) for path in inputs if path]
    for path in read:
        protect(path)
    for option, name in outputs.items():
        if name is None:
            continue
        reserve(name, option)
        path = Path(name).resolve()
        if folder := next((f for f in read if f.is_dir() and f.resolve() in path.parents), None):
            raise OptionError(
                f"{option} would put {name} among the readings in {folder}. Choose another folder."
            )


@contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done, from 0 to 1, and draws it on standard error."""
    live = sys.stderr.isatty()
    with tqdm(
        desc=title,
        total=100,
        file=sys.stderr,
        delay=_BAR_DELAY_S,
        mininterval=0.1 if live else _LOG_INTERVAL_S,
        miniters=0,
        smoothing=0,
        bar_format="{desc} {percentage:3.0f}% |{bar:30}| {elapsed}, {remaining} left",
    ) as bar:

        def advance(done: float) -> None:
            bar.update(min(100 * done, 100) - bar.n)

        yield advance
