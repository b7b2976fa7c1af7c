"""Reading files, folders and DataFrames of readings, whole or in blocks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from gridinv import limits
from gridinv.errors import OptionError, ReadingError, listing
from gridinv.io.folders import Source, find_files, reading_files
from gridinv.io.measured import measured_values
from gridinv.io.nem12 import Nem12, is_nem12
from gridinv.io.parsing.tables import open_table
from gridinv.io.parsing.text import uncompressed
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.readings.channels import Channels
from gridinv.readings.intake import Intake, Tables, of_frame
from gridinv.readings.names import Names
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import FrameTable, Table
from gridinv.readings.parsing.layout import Layout, known_cells
from gridinv.readings.parsing.words import SENSOR_HEADERS, bare
from gridinv.readings.profiles import Profiles, profiles_of
from gridinv.readings.record import Readings
from gridinv.readings.snapshots import Snapshots
from gridinv.readings.survey import Survey, survey

__all__ = ["Loaded", "Source", "iter_readings", "read_readings", "reading_files", "survey_export"]


@dataclass(frozen=True)
class Loaded:
    """Snapshots from one file or several.

    Attributes:
        own: In the sensors' own units.
        notes: What the user should know of the file so far. The last block's notes are complete.
        done: About what share of the file has been read.
    """

    own: Readings
    sensors: Sequence[Sensor]
    notes: tuple[str, ...]
    done: float

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each snapshot, indexed by `time`, and a column for each sensor."""
        names = [sensor.name for sensor in self.sensors]
        return pd.DataFrame(self.own.values, self.own.time, names, copy=False)

    @property
    def aligned(self) -> Readings:
        """As the estimator takes them. Aligning `frame` once more would lose their doubts."""
        return self.own.scaled(self.sensors)


def read_readings(
    source: Source | pd.DataFrame, sensors: Sequence[Sensor], **options: Any
) -> Loaded:
    """All that `iter_readings` yields, as one block."""
    (readings,) = iter_readings(source, sensors, rows=limits.VALUES.most, **options)
    return readings


def iter_readings(
    source: Source | pd.DataFrame,
    sensors: Sequence[Sensor],
    *,
    rows: int = 8192,
    grid: Grid | None = None,
    spread: Reals | None = None,
    **options: Any,
) -> Iterator[Loaded]:
    """The snapshots of a file, a folder, a list of those or a DataFrame, at constant memory.

    Args:
        rows: The snapshots in a block.
        grid: Needed only where the file gives a voltage in V or kV and the sensor does not.
        spread: As `Snapshots` takes it.
        options: Those of `ReadOptions.of`.
    """
    if rows < 1:
        raise OptionError(f"A block cannot have {rows} rows. Give 1 or more.")
    how = ReadOptions.of(**options)
    tables, passed_over = tables_of(source, how, sensors, grid)
    snapshots = Snapshots(Intake(tables, Channels(sensors, grid), how), spread)
    for own, done in snapshots.blocks(rows):
        notes = [*snapshots.notes(), *passed_over]
        if silent := snapshots.silent:
            notes.append(f"These sensors have no readings: {listing(silent)}.")
        yield Loaded(own, sensors, tuple(notes), done)


def survey_export(
    source: Source | pd.DataFrame,
    grid: Grid | None = None,
    meters: Mapping[str, str] | None = None,
    nominal_v: float | None = None,
    **options: Any,
) -> Survey:
    """The sensors of a meter export. The arguments are those of `survey` and `ReadOptions.of`."""
    how = ReadOptions.of(**options)
    return survey(tables_of(source, how)[0], grid, how, meters, nominal_v)


def is_export(
    source: Source | pd.DataFrame, sensors: Sequence[Sensor], grid: Grid, **options: Any
) -> bool:
    """Whether the first table has a column of meters, and so is not made for these sensors."""
    how, names = ReadOptions.of(**options), Names([sensor.name for sensor in sensors])
    table = next(iter(tables_of(source, how, sensors, grid)[0].values()))(names)
    layout = Layout([how.meant(cell) for cell in table.header] if table else [""], names)
    heads = {bare(layout.header[k]) for k in layout.roles["name"]}
    return layout.long and bool(heads) and not heads & SENSOR_HEADERS


def read_profiles(path: str | Path, grid: Grid, **options: Any) -> Profiles:
    """Forecasts or billing data, from a file that is laid out like one of readings."""
    return profiles_of(tables_of(path, ReadOptions())[0], grid, **options)


def tables_of(
    source: Source | pd.DataFrame,
    options: ReadOptions,
    sensors: Sequence[Sensor] = (),
    grid: Grid | None = None,
) -> tuple[Tables, list[str]]:
    """What opens each table of the source, and a note on what else its folders hold."""
    if isinstance(source, pd.DataFrame):
        return of_frame(source), []
    files, others = find_files(source)

    def opened(path: Path, names: Names) -> Table | None:
        if files[1:] and path.is_file() and not path.stat().st_size:
            return None
        if path.suffix.lower() == ".json":
            frame, notes = measured_values(path, sensors, grid)
            table: Table = FrameTable(frame)
            table.source, table.index, table.notes = str(path), None, {n: n for n in notes}
            return table
        within = names.within(uncompressed(path).stem)

        def score(cells: Sequence[str]) -> int:
            return known_cells([options.meant(cell) for cell in cells], within)

        found = open_table(path, score, ReadingError, may_be_empty=len(files) > 1)
        return Nem12(path) if is_nem12(found.top) else found if any(found.header) else None

    note = f"These are hidden or not files of readings, and were passed over: {listing(others, 4)}."
    return {str(path): partial(opened, path) for path in files}, [note] * bool(others)
