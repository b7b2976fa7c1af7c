"""`gridinv envelopes`."""

from typing import Any

import click

from gridinv.cli import options, study, units
from gridinv.errors import OptionError


@click.command()
@click.option(
    "--at",
    "--customers",
    "at",
    metavar="NAMES|FILE",
    multiple=True,
    help="The customers, with commas between or one a line. By default, all.",
)
@study.direction
@click.option(
    "--share",
    type=click.Choice(["equal", "proportional", "total"], case_sensitive=False),
    default="equal",
    show_default=True,
    help="The same for each, in proportion to --most, or for the greatest total.",
)
@click.option(
    "--most",
    metavar="[NAMES=]POWER",
    multiple=True,
    help="The most that each may have, as in 10kW, or that some may: h1,h2=5kW. May be repeated.",
)
@units.risk
@options.output("FILE", "A row for each snapshot and customer, in MW, as .csv or .parquet.")
@study.plot("the envelopes over time")
@study.inputs
def envelopes(
    at: tuple[str, ...],
    direction: str,
    share: str,
    most: tuple[str, ...],
    risk: float,
    plot: str | None,
    **given: Any,
) -> None:
    """Find the net power that each of some customers may export or import in each snapshot.

    The envelopes hold whichever customers use theirs. With --profiles and no --measurements, they
    are for the times of the forecast.
    """
    caps = [
        (names, units.power(own, "--most")) for names, _, own in (t.rpartition("=") for t in most)
    ]
    if any(power.imag for _, power in caps):
        raise OptionError("--most takes an active power, as in 5kW.")
    if share == "proportional" and not most:
        raise OptionError("--share proportional needs --most, such as each inverter's size.")
    run = study.Study(given, *at, plot=plot)

    from gridinv.physics.customers import customers_of
    from gridinv.report import planning

    known = customers_of(run.result.grid)
    chosen = [place.name for place in known.find_all(run.names(at), buses=False)] or [*known.names]
    most_mw: dict[object, float] = {}
    for names, power in sorted(caps, key=lambda cap: bool(cap[0])):
        places = known.find_all(run.names([names]) or chosen, buses=False)
        most_mw |= {place.name: power.real for place in places}
    with options.progress("Sharing") as advance:
        table = run.result.envelopes(
            chosen,
            limits=run.request.limits,
            direction=direction,
            share=share,
            most_mw=most_mw or None,
            risk=risk,
            progress=advance,
        )
    long = table.rename_axis("time").stack().rename("p_mw").reset_index()
    run.write(long.assign(status=run.result.status.to_numpy().repeat(len(chosen))))
    run.draw(lambda ax: planning.envelopes(table, ax=ax), 4)
    rows = [(direction.capitalize(), planning.envelopes_finding(table).headline)]
    if run.request.output is None:
        rows.append(("Next", "-o envelopes.csv writes each customer's, for every snapshot"))
    run.finish(run.result, rows, table.attrs["notes"], envelopes=table)
