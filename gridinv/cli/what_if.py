"""`gridinv what-if`."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import click

from gridinv.cli import options, study, units
from gridinv.cli.estimate import outputs
from gridinv.errors import OptionError


def _position(name: str, example: str) -> options.Decorator:
    def parse(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
        return dict(units.pairs(texts, name, example))

    text = f"Another position, as in {example}. May be repeated."
    return click.option(name, metavar="NAME=POSITION", multiple=True, callback=parse, help=text)


@click.command("what-if")
@click.option(
    "--add",
    metavar="NAMES=POWER",
    multiple=True,
    help="Extra power drawn at each of some customers or buses: h17=7kW, h1,h2=-5kW, h3=2kvar. "
    "The names may be in a file, one a line. May be repeated.",
)
@study.shape
@_position("--switch", "151-300=closed")
@_position("--tap", "RG1=3")
@_position("--capacitor", "C83=0")
@options.output("FILE", "The voltages after the change, as .csv or .parquet.")
@outputs
@study.plot("the customers' voltages over time")
@study.inputs
def what_if(
    add: tuple[str, ...],
    shape: str | None,
    switch: dict[str, str],
    tap: dict[str, str],
    capacitor: dict[str, str],
    plot: str | None,
    **given: Any,
) -> None:
    """Solve every snapshot again, with extra load or plant, or with other positions.

    Regulators and capacitors respond as their controllers would.
    """
    added = [(n, units.power(own, "--add")) for n, own in units.pairs(add, "--add", "h17=7kW")]
    if not (added or switch or tap or capacitor):
        raise OptionError("Say what changes: --add, --switch, --tap or --capacitor.")
    if not added:
        options.refuse("shape", "without --add.")
    run = study.Study(given, shape, *(names for names, _ in added), plot=plot)

    from gridinv.cli.estimate.run import write_result
    from gridinv.report import branches, series
    from gridinv.report.durations import Clock
    from gridinv.report.violations import Violations
    from gridinv.studies.options import over_time

    before, limits, curve = run.result, run.request.limits, run.shape(shape)
    factor = 1.0 if curve is None else over_time(curve, before.time, "The shape")
    power: dict[Hashable, complex] = defaultdict(complex)
    for names, own in added:
        for name in run.names([names]):
            power[name] += own
    after = before.what_if(
        {name: own.real * factor for name, own in power.items()},
        {name: own.imag * factor for name, own in power.items()},
        switch,
        tap,
        capacitor,
    )
    with options.progress("Solving") as advance:
        after.basis.progress = advance  # type: ignore[attr-defined]
        clock = Clock(after.time)
        found = [*Violations(after, limits).findings(clock), *branches.overloads(after, clock)]
    run.written += write_result(run.request, after)
    run.draw(lambda ax: series.customers(after, limits=limits, ax=ax), 4)
    rows = [("Before", Violations(before, limits).findings(clock)[0].headline)]
    rows += [("After", found[0].headline), *((own.title, own.headline) for own in found[1:])]
    run.finish(after, rows, [found[0].remark.partition(" Known")[0]])
