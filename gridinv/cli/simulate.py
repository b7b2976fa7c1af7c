"""`gridinv simulate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gridinv.atomic import all_or_none
from gridinv.cli import options
from gridinv.cli.text import counted, describe, show
from gridinv.errors import OutputError

if TYPE_CHECKING:
    import pandas as pd

    from gridinv.api import Simulation
    from gridinv.physics.grid import Grid

_FILES = ("sensors.csv", "readings.csv", "truth.csv", "equipment.csv")


@click.command()
@options.case(required=True)
@options.sensors
@options.shift
@click.option(
    "--start",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="The first snapshot that the shift applies to, counted from 0.",
)
@click.option(
    "--end",
    type=click.IntRange(min=1),
    metavar="N",
    help="The first snapshot after the shift. By default an outage lasts two hours, and any other "
    "shift stays.",
)
@options.snapshots
@click.option(
    "--every",
    metavar="TIME",
    default="15min",
    show_default=True,
    help="The time between snapshots.",
)
@click.option(
    "--controls", is_flag=True, help="Let regulators and capacitors move under their controls."
)
@click.option("--profiles", is_flag=True, help="Let loads follow the model's own profiles.")
@click.option(
    "--telemetry",
    is_flag=True,
    help="Write the readings as time, name and value, with stamps seconds apart and positions only "
    "when they change.",
)
@options.seed
@options.output("DIR", "The folder for the files. It is made if it is missing.", required=True)
def simulate(
    case: str, sensors: str | None, shift: str, snapshots: int, output: str, **more: Any
) -> None:
    """Simulate noisy readings, with the truth from pandapower or OpenDSS.

    Writes sensors.csv, readings.csv, truth.csv (the voltages) and equipment.csv (the position of
    each switch, tap and capacitor): all four, or none.
    """
    with _folder(Path(output)) as folder:
        for name in _FILES:
            options.check_outputs({"-o": folder / name}, case, sensors)

        from gridinv import api
        from gridinv.cli.feeder import Feeder, solver_of
        from gridinv.io.results import write_table
        from gridinv.io.sensors import sensor_table

        feeder = Feeder.open(case, sensors)
        day = api.simulate(case, sensors, shift=shift, snapshots=snapshots, **more)
        readings = day.readings.rename_axis(columns=None)
        sensors = sensor_table(feeder.sensors, feeder.grid)
        tables = sensors, readings, _truth(day, feeder.grid), _equipment(day)
        with all_or_none([folder / name for name in _FILES]) as drafts:
            for draft, table in zip(drafts, tables, strict=True):
                with draft.open("w", encoding="utf-8", newline="") as file:
                    write_table(table, file)
    what = f"{counted(snapshots, 'snapshot')}, shift {shift}, with the truth from {solver_of(case)}"
    show(
        [
            ("Grid", describe(feeder.grid, len(feeder.sensors))),
            ("Simulated", what),
            ("Written", ", ".join(str(folder / name) for name in _FILES)),
        ]
    )


@contextmanager
def _folder(path: Path) -> Iterator[Path]:
    """Make a folder and its parents, and remove those made if the block fails."""
    try:
        made = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot make the folder {path}: {error.strerror}. Choose another."
        ) from error
    try:
        yield path
    except BaseException:
        for folder in made:
            if not any(folder.iterdir()):
                folder.rmdir()
        raise


def _truth(day: "Simulation", grid: "Grid") -> "pd.DataFrame":
    """A row for each snapshot and node, as in a file of estimates."""
    import numpy as np

    from gridinv.physics.topology import topology_name

    table = day.vm_pu.index.to_frame(index=False).merge(grid.labels.to_frame(index=False), "cross")
    domains = np.array(
        [topology_name(grid, closed) for closed in day.switches.to_numpy(bool)], object
    )
    return table.assign(
        vm_pu=day.vm_pu.to_numpy().ravel(),
        va_degree=day.va_degree.to_numpy().ravel(),
        domain=domains.repeat(len(grid.labels)),
    )


def _equipment(day: "Simulation") -> "pd.DataFrame":
    """A row for each snapshot and control, with positions spelled as in the table of changes."""
    import pandas as pd

    switches = day.switches.map(lambda closed: "closed" if closed else "open")
    kinds = {"switch": switches, "tap": day.taps, "capacitor": day.capacitors}
    wide = pd.concat(kinds, axis=1, names=["kind", "name"])
    table = wide.index.to_frame(index=False).merge(wide.columns.to_frame(index=False), "cross")
    return table.assign(position=wide.to_numpy(dtype=object).ravel())
