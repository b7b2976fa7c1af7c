"""Reading on past the faults that stop an estimate, so that those behind them are found too."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from gridinv import api
from gridinv.errors import LimitError, ReadingError, SensorError
from gridinv.io.readings import tables_of
from gridinv.io.sensors import read_meters, read_sensors, sensor_rows
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.readings.channels import Channels
from gridinv.readings.intake import Intake
from gridinv.readings.options import ReadOptions
from gridinv.readings.record import Readings
from gridinv.readings.snapshots import Snapshots


def salvage_sensors(
    source: api.SensorSource,
    grid: Grid,
    faults: list[str],
    readings: api.ReadingSource | None = None,
    notes: list[str] | None = None,
    **options: Any,
) -> tuple[tuple[Sensor, ...], list[str]]:
    """The sound sensors, and the names of the others. Their faults are added to `faults`."""
    try:
        return api.load_sensors(source, grid, readings, notes, **options), []
    except (SensorError, ReadingError, LimitError) as error:
        faults += error.problems
        told = "\n".join(error.problems)
    try:
        table = isinstance(source, str | Path | pd.DataFrame) and read_meters(source) is None
        rows = list(sensor_rows(source, "")) if table else []
        sound = [row for number, row in rows if f", row {number}, sensor " not in told]
        sensors = read_sensors(pd.DataFrame(sound), grid) if sound else ()
    except (SensorError, LimitError):  # the table as a whole is at fault, and that is told
        return (), []
    return sensors, sorted({row["name"] for _, row in rows} - {s.name for s in sensors})


def salvage_readings(
    source: api.ReadingSource,
    sensors: Sequence[Sensor],
    unusable: Collection[str],
    grid: Grid,
    faults: list[str],
    **options: Any,
) -> Readings | None:
    """The readings of `sensors`, if any can be had. Their faults are added to `faults`."""
    if isinstance(source, Readings):
        return source
    how, channels, own = ReadOptions.of(**options), Channels(sensors, grid), None
    try:
        tables, notes = tables_of(source, how, sensors, grid)
        snapshots = Snapshots(
            Intake(tables, channels, replace(how, skip_unknown=True), faults.extend)
        )
        ((own, _),) = snapshots.blocks()
    except (ReadingError, LimitError) as error:
        faults += error.problems
    for name in unusable:
        channels.unknown.found.pop(name, None)
    faults += [] if how.skip_unknown else channels.unknown.problems()
    if own is None:
        return None
    notes = [*snapshots.notes(), *notes, *(channels.unknown.notes() if how.skip_unknown else ())]
    return replace(own, notes=tuple(notes)).scaled(sensors)
