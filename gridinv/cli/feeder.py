"""The grid, the model and the simulated day of a command, each from the cache if it is there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gridinv import api
from gridinv.adapters.cases import list_cases, load_grid
from gridinv.adapters.converters import PGM, files_of, format_of
from gridinv.cli import options
from gridinv.cli.cache import cached, file_digest
from gridinv.cli.text import say
from gridinv.engines.hardware import choose_device
from gridinv.io.sensors import sensor_table
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.trained.codec import digest, encode
from gridinv.trained.parameters import ModelParameters

_LEARNED = ("measurement_type", "element_type", "element", "side", "phase", "std_dev")


class Day(NamedTuple):
    """Simulated readings, the true voltages, and the solver that gave them."""

    readings: pd.DataFrame
    vm_pu: Reals
    va_degree: Reals
    solver: str


@dataclass(frozen=True)
class Feeder:
    """A grid with its sensors.

    Attributes:
        case: What `gridinv.simulate` takes.
        key: Changes whenever the case does. None where no file shows that: an OpenDSS script
            can read other files. None too for power-grid-model's file, so that new measured
            values in it keep the model.
        notes: How the sensors were chosen, if an export gave them.
    """

    case: str | Grid
    grid: Grid
    sensors: tuple[Sensor, ...]
    key: object = None
    notes: tuple[str, ...] = ()

    @classmethod
    def open(
        cls, case: str, sensors: str | None, readings: Sequence[str] = (), **how: Any
    ) -> "Feeder":
        grid, key = open_grid(case)
        notes: list[str] = []
        found = api.load_sensors(sensors, grid, readings or None, notes, **how)
        return cls(case, grid, found, key, tuple(notes))

    def model(self, device: str, before: Callable[[], object], **settings: Any) -> Model:
        """The model for these settings of `gridinv.train`. `before` runs ahead of training."""
        where, table = choose_device(device), sensor_table(self.sensors)
        if settings["method"] == "wls":
            return api.train(self.grid, table, **settings)

        def train() -> ModelParameters:
            before()
            say(f"Training for {self.grid.name}. Later runs will reuse the model.", err=True)
            with options.progress("Training") as advance:
                model = api.train(self.grid, table, device=device, progress=advance, **settings)
            return model.params

        plain = dict(settings)
        if "history" in plain:
            past = plain["history"].simultaneous(self.sensors)
            rows = pd.util.hash_pandas_object(pd.DataFrame(past.values, past.time))
            plain["history"] = digest(encode(rows.to_numpy().view(np.int64)))
        key = [self.key or digest(encode(self.grid)), sorted(plain.items())]
        if "history" in plain:
            return Model(cached("model", [*key, self._sensor_key], train), where, device == "auto")
        # Without one, nothing that is learned depends on a sensor's name, unit or timing.
        key.append(repr([[getattr(own, name) for name in _LEARNED] for own in self.sensors]))
        return Model(
            replace(cached("model", key, train), sensors=self.sensors), where, device == "auto"
        )

    def day(self, **settings: Any) -> Day:
        """What `gridinv.simulate` gives for these settings."""

        def simulate() -> Sequence[np.ndarray]:
            day = api.simulate(self.case, sensor_table(self.sensors), **settings)
            seconds = day.readings.index.as_unit("s").asi8
            return seconds, day.readings.to_numpy(), day.vm_pu.to_numpy(), day.va_degree.to_numpy()

        key = [self.key, self._sensor_key, sorted(settings.items())]
        seconds, values, *truth = cached("day", key, simulate) if self.key else simulate()
        time = pd.to_datetime(seconds, unit="s").rename("time")
        readings = pd.DataFrame(values, time, [sensor.name for sensor in self.sensors])
        double = [sensor.unit == "DPI" for sensor in self.sensors]  # as the reader decodes them
        return Day(readings - double, truth[0], truth[1], solver_of(self.case))

    @property
    def _sensor_key(self) -> str:
        return repr([astuple(sensor) for sensor in self.sensors])


def open_grid(case: str) -> tuple[Grid, object]:
    """The grid, and its `Feeder.key`. From the cache it needs no pandapower, which loads slowly."""
    key = _content(case)
    return cached("grid", key, lambda: load_grid(case)) if key else load_grid(case), key


def solver_of(case: str | Grid) -> str:
    """What gives the truth when this case is simulated."""
    if isinstance(case, Grid) or (case not in list_cases() and format_of(Path(case))):
        return "gridinv's own power flow"
    path = known.path if (known := list_cases().get(case)) else Path(case)
    return "OpenDSS" if path.suffix.lower() == ".dss" else "pandapower"


def _content(case: str) -> object:
    if known := list_cases().get(case):
        return ["built in", case, file_digest(known.path), repr(known.shifts)]
    path = Path(case)
    with suppress(OSError):  # `load_grid` says what is wrong
        foreign = format_of(path)
        if foreign is not PGM and (foreign or path.suffix.lower() == ".json"):
            named = path.stem if path.is_file() else str(path.resolve())
            return [named, *((file.suffix, file_digest(file)) for file in files_of(path))]
    return None
