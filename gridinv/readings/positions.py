"""The words and the double-point values in which SCADA reports a switch or a capacitor."""

from collections.abc import Sequence

import numpy as np

from gridinv.errors import ReadingError, listing
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor

WORDS = {
    **dict.fromkeys(("open", "opened", "off", "out", "trip", "tripped", "false"), 0),
    **dict.fromkeys(("closed", "close", "on", "in", "true"), 1),
}
"""In lower case, with 1 for closed."""
_SETTLE = "Set the unit in the sensor table: DPI if 1 is open and 2 closed, or SPI if 1 is closed."


class Positions:
    """The sensors that report a position.

    In IEC 60870-5 and DNP3, a double point is 1 for off and 2 for on, and 0 and 3 say nothing.

    Attributes:
        mask: Whether each sensor does.
        closed: What each reads when a word says closed: 1, or all a capacitor's steps. It is NaN
            for a sensor that takes no words.
        double: Whether each is a double point, by its unit or by what it has reported.
    """

    def __init__(self, sensors: Sequence[Sensor], grid: Grid | None) -> None:
        self._names = np.array([sensor.name for sensor in sensors])
        self.mask = np.array([s.quantity.is_position for s in sensors], dtype=bool)
        self.closed = np.full(len(sensors), np.nan)
        steps = {bank.name.casefold(): bank.highest for bank in grid.capacitors} if grid else {}
        for k in np.flatnonzero(self.mask).tolist():
            if sensors[k].element_type == "switch":
                self.closed[k] = 1
            elif sensors[k].element_type == "capacitor":
                self.closed[k] = steps.get(str(sensors[k].element).casefold(), 1)
        self.double = np.array([sensor.unit == "DPI" for sensor in sensors])
        self._unsure = (self.closed == 1) & [
            sensor.unit not in ("DPI", "SPI") for sensor in sensors
        ]
        self._shown = np.zeros((len(sensors), 3), dtype=bool)  # a 0, a 1 and a 2
        self._taken = np.zeros(len(sensors), dtype=bool)  # as a single point, past recall

    def number(self, sensor: int, cell: object) -> float:
        """What the sensor would report for a word, or NaN if it is no such word for this sensor."""
        if np.isfinite(word := WORDS.get(str(cell).strip().lower(), np.nan) * self.closed[sensor]):
            self._unsure[sensor] = False
        return float(word + self.double[sensor])

    def see(self, sensor: Indices, values: Reals) -> None:
        """A switch that reports a 2 is a double point."""
        if not self._unsure.any():
            return
        own = self._unsure[sensor] & ((values == 0) | (values == 1) | (values == 2))
        self._shown[np.broadcast_to(sensor, own.shape)[own], values[own].astype(int)] = True
        self.double |= self._shown[:, 2]
        if (late := self._taken & self.double).any():
            self._taken &= ~late
            raise ReadingError(
                f"{listing(self._names[late])} reports 2, as a double point does, and its earlier "
                f"reports were read with 1 for closed. {_SETTLE}"
            )

    def decoded(self, sensor: Indices, values: Reals) -> Reals:
        """With 0 for open and 1 for closed."""
        self._taken = self._shown.any(1) & ~self.double
        if not self.double.any():
            return values
        if (ones := self._unsure & (self._shown == [False, True, False]).all(1)).any():
            self._unsure &= ~ones
            raise ReadingError(
                f"{listing(self._names[ones])} reports only 1, which is closed for a single point "
                f"and open for a double point such as {self._names[self.double][0]}. {_SETTLE}"
            )
        known = np.where((values == 1) | (values == 2), values - 1, np.nan)
        return np.where(self.double[sensor], known, values)

    def notes(self) -> list[str]:
        found = listing(self._names[self._shown[:, 2]])
        note = f"These report 2, and were read as double points, 1 open and 2 closed: {found}."
        return [note] if found else []
