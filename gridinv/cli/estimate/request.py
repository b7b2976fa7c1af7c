"""The options of one run of `gridinv estimate`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gridinv.cli.options import READING
from gridinv.errors import listing

if TYPE_CHECKING:
    from gridinv.physics.grid import Grid
    from gridinv.readings.profiles import Profiles

STREAM = "-"


@dataclass(frozen=True)
class Request:
    """The options of one run."""

    case: str | None
    sensors: str | None
    model: str | None
    measurements: tuple[str, ...]
    history: tuple[str, ...]
    exact_grid: bool | None
    tolerances: dict[str, float] | None
    skip_unknown: bool
    output: str | None
    method: str
    smooth: bool
    known: tuple[str, ...]
    states: list[dict[str, bool]] | None
    device: str
    seed: int
    dayfirst: bool | None
    decimal: str | None
    every: str | None
    timezone: str | None
    stamps: str | None
    interval: str | None
    columns: dict[str, str] | None
    yearfirst: bool
    save_sensors: str | None
    memory: str | None
    profiles: str | None
    rejected: str | None
    changes: str | None
    branches: str | None
    equipment: str | None
    line_to_line: bool
    volts: bool
    report: str | None
    limits: tuple[str, str] | None
    shift: str
    snapshots: int
    customers: str | None
    save_snapshot: tuple[str, str] | None
    calibrate: bool = False  # the measurements are the history, if there is no other
    looks_ahead: bool = False  # the snapshots are those of the profiles

    @property
    def streams(self) -> bool:
        return STREAM in self.measurements

    @property
    def reading(self) -> dict[str, Any]:
        """The options of `iter_readings`."""
        return {name: getattr(self, name) for name in READING.split()}

    def forecast(self, grid: "Grid") -> "Profiles | None":
        from gridinv.io.readings import read_profiles  # pandas and pyarrow load slowly

        return read_profiles(self.profiles, grid, **self.reading) if self.profiles else None

    @property
    def source(self) -> str:
        """Where the readings are, in words."""
        return listing(self.measurements, 3)

    def sources(self, readings: str) -> dict[str, str]:
        """Where the inputs came from, for the head of a report."""
        files = {"Grid": self.case, "Sensors": self.sensors, "Readings": readings}
        files |= {"History": listing(self.history, 3), "Trained model": self.model}
        files |= {"Profiles": self.profiles}
        return {what: name for what, name in files.items() if name}

    @property
    def file(self) -> str | None:
        """Where the estimates go, unless that is standard output or nowhere."""
        return None if self.output == STREAM else self.output
