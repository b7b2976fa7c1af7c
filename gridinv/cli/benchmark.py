"""`gridinv benchmark`."""

import json
import textwrap
from pathlib import Path

import click

from gridinv.atomic import whole
from gridinv.cli import options
from gridinv.cli.text import say
from gridinv.errors import OptionError

_PICTURES = (".png", ".svg", ".pdf")


class _Command(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from gridinv.benchmark.runner import PARTS

        kinds = {"By default": False, "Only when named": True}
        names = {
            k: [n for n, part in PARTS.items() if part.slow == slow] for k, slow in kinds.items()
        }
        with formatter.section("Parts"):
            for kind, parts in names.items():  # click would break a name at its hyphen
                text = f"{kind}: {', '.join(parts)}"
                lines = textwrap.wrap(text, 76, subsequent_indent="  ", break_on_hyphens=False)
                formatter.write("".join(f"  {line}\n" for line in lines))


@click.command(cls=_Command)
@options.case()
@options.sensors
@click.option(
    "--model",
    "models",
    metavar="FILE",
    multiple=True,
    help="A saved model, in place of --grid. May be repeated.",
)
@click.option(
    "--only", metavar="PART", multiple=True, help="Run just this part, or all. May be repeated."
)
@click.argument("more", metavar="[PART]...", nargs=-1)
@click.option("--json", "record_file", metavar="FILE", help="Also write every figure to this file.")
@click.option("--figure", metavar="FILE", help="Draw the ablations to a .png, .svg or .pdf.")
@click.option("--recordings", metavar="FOLDER", help="Real recordings, for the part recordings.")
@click.option(
    "--protocol", metavar="FILE", help="How to test them. By default, protocol.toml in that folder."
)
@click.option(
    "--feeder",
    "feeders",
    metavar="NAME",
    multiple=True,
    help="Sweep this feeder, in place of all the public ones. May be repeated.",
)
@click.option(
    "--opendss", metavar="FOLDER", help="OpenDSS models for the parts sweep, scale and capacity."
)
@click.option(
    "--suburb",
    "suburbs",
    metavar="FILE",
    multiple=True,
    help="A low-voltage OpenDSS model, for the parts that simulate a suburb. May be repeated.",
)
@click.option(
    "--networks",
    type=click.IntRange(min=2),
    metavar="N",
    help="The suburbs in the region of the parts fleet and fleet-growth, in place of 100.",
)
@click.option("--quick", is_flag=True, help="Use small samples, to check that it runs.")
@options.device
@options.seed
def benchmark(
    case: str | None,
    sensors: str | None,
    models: tuple[str, ...],
    only: tuple[str, ...],
    more: tuple[str, ...],
    record_file: str | None,
    figure: str | None,
    recordings: str | None,
    protocol: str | None,
    feeders: tuple[str, ...],
    opendss: str | None,
    suburbs: tuple[str, ...],
    networks: int | None,
    quick: bool,
    device: str,
    seed: int,
) -> None:
    """Measure accuracy and speed against other estimators, and print Markdown tables.

    With no case it runs on ieee123, with each of its sensor sets.
    """
    from gridinv.benchmark.bench import Bench, Options
    from gridinv.benchmark.calibration.protocol import read_protocol
    from gridinv.benchmark.runner import choose_parts, run
    from gridinv.benchmark.sweep.feeders import models_in
    from gridinv.engines.hardware import choose_device

    parts = choose_parts([*only, *more])
    if figure and Path(figure).suffix.lower() not in _PICTURES:
        raise OptionError(f"Cannot draw to {figure}. End its name in {', '.join(_PICTURES)}.")
    if figure and "ablations" not in parts:
        raise OptionError("--figure draws the part ablations. Add it to --only.")
    if "recordings" not in parts:
        options.refuse("recordings protocol", "without the part recordings. Add it to --only.")
    if not recordings:
        options.refuse("protocol", "without --recordings, the folder that its paths are in.")
    if "sweep" not in parts:
        options.refuse("feeders", "without the part sweep. Add it to --only.")
    if not {"sweep", "scale", "capacity"} & set(parts):
        options.refuse("opendss", "without the part sweep, scale or capacity. Add one to --only.")
    if case or models:
        options.refuse("feeders opendss", "with --grid or --model, which the sweep then runs on.")
    outputs = {"--json": record_file, "--figure": figure}
    options.check_outputs(outputs, case, sensors, protocol, *models, *suburbs)
    recorded = read_protocol(recordings, protocol) if recordings else None
    scripts = tuple(models_in(opendss)) if opendss else ()
    chosen = Options(
        quick, seed, choose_device(device), recorded, feeders, scripts, suburbs, networks
    )
    bench = Bench(chosen, case, sensors, models)
    record = run(
        bench,
        parts,
        show=lambda table: say(table.markdown()),
        progress=lambda stage: say(f"Running {stage}", err=True),
    )
    if record_file:
        with whole(record_file) as draft:
            draft.write_text(json.dumps(record, indent=1), encoding="utf-8")
    if figure:
        from gridinv.benchmark.figure import draw_ablations

        draw_ablations(record, figure)
