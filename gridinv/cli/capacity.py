"""`gridinv capacity`."""

from typing import Any

import click

from gridinv.cli import options, study, units
from gridinv.cli.text import few, when
from gridinv.errors import OptionError

_SHOWN = 6


def _curve(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None or text.lower() == "ieee1547":
        return None if text is None else True
    try:
        return [(float(v), float(q)) for v, q in (pair.split(":") for pair in text.split(","))]
    except ValueError:
        raise OptionError(
            f"--volt-var cannot take {text!r}. Give ieee1547, or pairs as in 1.02:0,1.08:-0.44."
        ) from None


@click.command()
@click.option(
    "--at",
    metavar="NAMES|FILE",
    multiple=True,
    help="Customers or buses, with commas between or one a line. By default, every customer.",
)
@study.direction
@study.shape
@units.risk
@click.option(
    "--power-factor",
    type=float,
    default=1.0,
    metavar="PF",
    help="Below 1, the new plant or load absorbs reactive power. A negative one feeds it.",
)
@click.option(
    "--volt-var",
    metavar="CURVE",
    callback=_curve,
    help="ieee1547, or voltages in pu with the share of the rating that is fed as reactive "
    "power: 1.02:0,1.08:-0.44.",
)
@options.output("FILE", "A row for each place, in MW, as .csv or .parquet.")
@study.plot("the map")
@study.inputs
def capacity(
    at: tuple[str, ...],
    direction: str,
    shape: str | None,
    risk: float,
    power_factor: float,
    volt_var: Any,
    plot: str | None,
    **given: Any,
) -> None:
    """Find how much solar or load each customer can add, taken alone, and how much is safe.

    Every snapshot must stay within the voltage limits and the ratings.
    """
    from gridinv.studies.inverters import Inverter

    Inverter.of(power_factor, volt_var)  # a mistyped one need not wait for the training
    run = study.Study(given, shape, *at, plot=plot)

    from gridinv.report import planning

    with options.progress("Searching") as advance:
        table = run.result.hosting_capacity(
            run.names(at) if at else None,
            limits=run.request.limits,
            direction=direction,
            shape=run.shape(shape),
            risk=risk,
            power_factor=power_factor,
            volt_var=volt_var,
            progress=advance,
        )
    run.write(table)
    run.draw(lambda ax: planning.capacity(run.result, table, ax=ax), 6)
    least = (
        f"{own.Index}: {1e3 * own.safe_p_mw:,.1f} kW safe, {1e3 * own.p_mw:,.1f} at best estimate; "
        + "; ".join(filter(None, [f"{planning.what_binds(own)}, {when(own.time)}", own.remark]))
        for own in table.sort_values(["safe_p_mw", "p_mw"]).itertuples()
    )
    rows = [
        (direction.capitalize(), planning.capacity_finding(table).headline),
        ("Least", few(least, _SHOWN, "" if run.request.output else "; -o FILE writes them all")),
    ]
    run.finish(run.result, rows, table.attrs["notes"], capacity=table)
