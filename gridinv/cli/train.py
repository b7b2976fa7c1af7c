"""`gridinv train`."""

from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import click

from gridinv.cli import options
from gridinv.cli.text import counted, describe, few, show
from gridinv.errors import OptionError, OutputError, listing

if TYPE_CHECKING:
    from gridinv.model.model import Model

_MOST_LINES = 12
_DATA_SUFFIXES = (".csv", ".json", ".dss", ".m", ".mat", ".xml", ".zip", ".xlsx", ".parquet")


@click.command()
@options.case()
@options.sensors
@options.readings("--history", "Recorded readings, to correct the grid and the meters from.")
@options.output("MODEL", "The model file, such as feeder.safetensors. Needed with --grid.")
@click.option("--corrections", metavar="FILE", help="Write what the history shows to be wrong.")
@click.option(
    "--save-grid",
    metavar="FILE",
    help="Write the corrected grid: a pandapower .json, or a .dss script of edits for OpenDSS. "
    "With no --grid, a whole OpenDSS model.",
)
@click.option("--earlier", metavar="MODEL", help="Say which findings are new since this model.")
@options.nominal
@options.transformers
@options.rating
@options.method
@options.exact_grid
@options.tolerances
@options.known
@options.states
@options.device
@options.seed
@options.reading
@options.save_sensors
def train(
    case: str | None,
    sensors: str | None,
    history: tuple[str, ...],
    output: str | None,
    corrections: str | None,
    save_grid: str | None,
    earlier: str | None,
    save_sensors: str | None,
    **settings: Any,
) -> None:
    """Train a model and save it, with its grid and sensors, in one file.

    With no --grid, the network is recovered from the smart meters in --history.
    """
    options.require_grid(case, history, settings["nominal_v"])
    if case and not output:
        raise OptionError("Give -o, with the name of the model file, such as feeder.safetensors.")
    options.check_method(settings["method"])
    how = {name: settings.pop(name) for name in options.READING.split()}
    if not history:
        options.refuse(f"{options.READING} corrections save_grid earlier", "without --history.")
    outputs = {"-o": output, "--corrections": corrections, "--save-grid": save_grid}
    outputs |= {"--save-sensors": save_sensors}
    options.check_outputs(outputs, case, sensors, earlier, settings["transformers"], *history)
    if output and Path(output).suffix.lower() in _DATA_SUFFIXES:
        raise OutputError(f"Cannot write a model as {output}: end its name in .safetensors.")

    from gridinv import api
    from gridinv.adapters.corrected import check_grid_target
    from gridinv.adapters.recovered import check_model_target
    from gridinv.cli.estimate.summary import correction_lines
    from gridinv.io.readings import read_readings
    from gridinv.io.results import check_target, write_table
    from gridinv.io.sensors import sensor_table
    from gridinv.model.model import load_model

    for table_file in filter(None, (corrections, save_sensors)):
        check_target(table_file)
    if save_grid and case:
        check_grid_target(case, Path(save_grid))
    elif save_grid:
        check_model_target(Path(save_grid))

    before = load_model(earlier, device="cpu") if earlier else None
    grid, notes, recorded = api.load_grid(case) if case else None, list[str](), ""
    if grid:
        meters = api.load_sensors(sensors, grid, history or None, notes, **how)
    else:
        given = settings["nominal_v"], settings["transformers"]
        meters, settings["transformers"] = api.load_meters(sensors, history, *given, notes, **how)
    if history:
        past = read_readings(history, meters, grid=grid, **how)
        settings["history"], notes = past.aligned, [*notes, *past.notes]
        recorded = f"{counted(len(past.frame), 'snapshot')} from {listing(history, 3)}"
    began = perf_counter()
    with options.progress("Training") as advance:
        model = api.train(grid, sensor_table(meters), progress=advance, **settings)
    seconds = perf_counter() - began
    if output:
        model.save(output)
    if save_sensors:
        write_table(sensor_table(meters, grid), save_sensors)
    if corrections:
        table = model.corrections.map(_rounded)
        write_table(table.astype({"filed": str, "learned": str}), corrections)
    if save_grid:
        api.save_grid(model, case, save_grid)
    show(
        [
            ("Grid", f"{describe(model.grid, len(meters))}; method {model.method}"),
            ("History", recorded),
            ("Domains", few(model.domains, _MOST_LINES)),
            ("Bound", _bound(model)),
            ("Corrections", correction_lines(model) or ("none" if history else "")),
            *(_changes(model, before) if before else ()),
            ("Notes", "\n".join([*notes, *model.notes])),
            ("Trained", f"in {seconds:.0f} s on {model.device}"),
            ("Written", ", ".join(filter(None, outputs.values())) or "nothing: -o keeps the model"),
        ]
    )


def _changes(model: "Model", earlier: "Model") -> list[tuple[str, str]]:
    table, rows = model.corrections_since(earlier), []
    for change, own in ((name, table[table.change == name]) for name in ("new", "gone")):
        lines = [f"{row.probability:4.0%}  {row.finding}" for row in own.itertuples()]
        rows.append((change.title(), few(lines, _MOST_LINES) or "none"))
    return rows


def _rounded(cell: Any) -> Any:
    return float(f"{cell:.5g}") if isinstance(cell, float) else cell


def _bound(model: "Model") -> str:
    from gridinv.decoder.inverse import Inverse
    from gridinv.physics.network import Network

    params = model.params
    bounds = [
        Inverse.restore(Network(params.grid, domain.closed), tensors).bound
        for domain, tensors in zip(params.priors.domains, params.learned.inverses, strict=False)
    ]
    return (
        f"DipDNN's bi-Lipschitz constant is at most {max(bounds):,.1f}, certified" if bounds else ""
    )
