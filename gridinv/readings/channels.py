"""Finding the sensor of each channel in a table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gridinv.errors import ReadingError, SensorError
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Locator, Sensor
from gridinv.readings.names import Names, UnknownNames, folded
from gridinv.readings.parsing.layout import name_and_unit
from gridinv.readings.parsing.words import ROLES, Meaning, bare, meaning_of, split_parts
from gridinv.readings.positions import Positions
from gridinv.readings.timing.reports import SECOND
from gridinv.readings.units import ENERGIES, unit_scale

NAMELESS, UNKNOWN, UNUSED = -3, -2, -1
"""In place of a channel's number: it has no name; or no sensor's; or a meter's, but no sensor."""
RENAME = 'with --column "{0}=import kWh" or "{0}=ignore" (columns=)'


class Channels:
    """Numbers the channels. The first are the sensors themselves, and the rest parts of them.

    Attributes:
        owner: The sensor of each channel.
        parts: The number of each part, by its sensor and what it measures.
        surveying: Whether the sensors are yet to be found.
        lengths_stated: Whether a table or an option has said how long intervals are.
    """

    surveying = lengths_stated = False

    def __init__(self, sensors: Sequence[Sensor], grid: Grid | None) -> None:
        self.sensors, self._grid = sensors, grid
        self.names = Names([sensor.name for sensor in sensors])
        self.unknown, self.positions = UnknownNames(self.names), Positions(sensors, grid)
        self.owner = list(range(len(sensors)))
        self.parts: dict[tuple[int, Meaning], int] = {}
        self.intervals = np.array([round(sensor.interval * SECOND) for sensor in sensors])

    def knows(self, name: str) -> bool:
        """Whether a cell names a sensor or a meter."""
        return self.names.find(name) is not None or folded(name) in self._meters

    def find(self, name: str, label: str, unit: str, names: Names) -> tuple[int, float]:
        """A channel's number, and the factor from its unit to its sensor's.

        Args:
            name: A sensor's or a meter's, or a wide table's header.
            label: What a long table says of the channel besides.
            names: As its file has them.
        """
        (name, named), (stem, labelled) = (name_and_unit(own, names) for own in (name, label))
        unit, whole = unit or labelled or named, ".".join(filter(None, (name, stem)))
        plain = names.find(name)
        if plain is not None and label == self.sensors[plain].measurement_type:
            whole = name  # as in a table like net.measurement
        if (sensor := names.find(whole)) is not None:
            return sensor, self.gain(sensor, unit)
        rest, parts = split_parts(whole)
        if not label and ROLES.get(bare(name)) == "value":
            name = names.meter
        elif not label:
            name, label = self.split(name, names.meter)
        if (sensor := names.find(rest)) is not None:
            label = label or parts
        meaning = meaning_of(f"{label} ({unit})" if unit else label)
        if sensor is None or not self._suits(sensor, meaning):
            sensor = self._of_meter(name, meaning)
        if sensor is None:
            return UNUSED if label and self.knows(name) and stem else UNKNOWN, 1
        own, gain = self.sensors[sensor], self.gain(sensor, unit or meaning.unit)
        phase = meaning.phase * (not own.name.endswith(f"_{meaning.phase}"))
        if not (label and (own.quantity.is_power or (phase and not own.quantity.is_position))):
            return sensor, gain
        unit = meaning.unit or own.unit
        key = sensor, meaning._replace(kind=own.measurement_type, phase=phase, unit=unit).as_part()
        if key not in self.parts:
            self.parts[key] = len(self.owner)
            self.owner.append(sensor)
        return self.parts[key], gain

    def owners(self, channel: Indices) -> Indices:
        return np.array(self.owner)[channel.clip(0)] if self.parts else channel.clip(0)

    def name(self, channel: int) -> str:
        return self.names.all[self.owner[channel]]

    def split(self, header: str, meter: str) -> tuple[str, str]:
        """The meter and the channel in `h17 import`, or in `Import` in the file of `meter`."""
        for cut in reversed(list(re.finditer(r"[\s._:/-]+|(?<=\w)(?=[A-Z][a-z])", header))):
            name, label = header[: cut.start()], header[cut.end() :]
            if self.knows(name) and (own := meaning_of(label)).is_channel and own.exact:
                return name, label
        own = meaning_of(header)
        return (meter, header) if own.is_channel and (own.exact or own.unit) else (header, "")

    def gain(self, sensor: int, unit: str) -> float:
        own = self.sensors[sensor]
        if not unit or own.quantity.is_position:
            return 1
        try:
            return 1 if unit == own.unit else unit_scale(own, unit, self._locator) / own.scale
        except SensorError as error:
            raise ReadingError(f"Sensor {own.name!r}: {error}") from None

    def lengths(self, channel: Indices) -> Indices:
        """The interval of each row. A voltmeter's row among half hours is of a half hour too."""
        own = np.where(channel < 0, 0, self.intervals[self.owners(channel)]).max(1)
        return np.where(own, own, self._usual_interval)

    def stated(self, channel: Indices, lengths: Indices) -> Reals | float:
        """The factor that turns energies over the `lengths` of their rows into their sensors'."""
        self.lengths_stated = True
        energies = np.array([s.unit in ENERGIES and not s.cumulative for s in self.sensors])
        sensor = self.owners(channel)
        return np.where(energies[sensor], self.intervals[sensor] / lengths[:, None], 1)

    @cached_property
    def _usual_interval(self) -> int:
        return int(np.median(own)) if len(own := self.intervals[self.intervals > 0]) else 0

    @cached_property
    def _locator(self) -> Locator | None:
        return Locator(self._grid) if self._grid else None

    @cached_property
    def _meters(self) -> dict[str, list[int]]:
        """The sensors of each meter, by the start of their names or by its customer's."""
        meters, customers = defaultdict(list), defaultdict(list)
        loads = {(own.kind, own.index): own.name for own in self._grid.loads} if self._grid else {}
        for k, sensor in enumerate(self.sensors):
            meters[folded(sensor.name.rpartition(".")[0] or sensor.name)].append(k)
            if sensor.element_type in ("load", "customer"):
                name = loads.get(("load", sensor.element)) or sensor.element
                customers[folded(name)].append(k)
        return {name: own for name, own in (meters | customers).items() if name}

    def _suits(self, sensor: int, meaning: Meaning) -> bool:
        own = self.sensors[sensor]
        return meaning.kind == own.measurement_type or (
            not meaning.kind and (own.quantity.is_power or not meaning.is_channel)
        )

    def _of_meter(self, meter: str, meaning: Meaning) -> int | None:
        """The sensor on the channel's phase, or else the meter's only one of its kind."""
        if (sensor := self.names.find(meter)) is not None and self._suits(sensor, meaning):
            return sensor
        kind = meaning.kind or "p" * meaning.is_channel
        if (sensor := self.names.find(f"{meter}.{kind}_{meaning.phase}")) is not None:
            return sensor
        own = {k: self.sensors[k] for k in self._meters.get(folded(meter), ())}
        own = {k: s for k, s in own.items() if s.measurement_type == kind}
        phased = [k for k, s in own.items() if s.phase == meaning.phase and "." not in s.name]
        found = phased or [k for k, s in own.items() if not re.search(r"_[abc]{1,2}$", s.name)]
        return found[0] if len(found) == 1 else None
