"""The kinds of sensor, a row each. All that gridinv does with one follows from its row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import degrees
from typing import Literal

import numpy as np

Signal = Literal["voltage", "current", "power", "position"]
Part = Literal["magnitude", "angle", "real", "imaginary"]
PARTS: dict[Part, Callable[[np.ndarray], np.ndarray]] = {
    "magnitude": np.abs,
    "angle": partial(np.angle, deg=True),
    "real": np.real,
    "imaginary": np.imag,
}


@dataclass(frozen=True)
class Quantity:
    """One part of one complex signal.

    Attributes:
        units: What one of each unit is in pandapower's, which comes first. `kV` and `V` are given
            in kV, since they depend on the bus.
    """

    signal: Signal
    part: Part
    units: dict[str, float]

    @property
    def is_voltmeter(self) -> bool:
        return self.signal == "voltage" and self.part == "magnitude"

    @property
    def is_ammeter(self) -> bool:
        return self.signal == "current" and self.part == "magnitude"

    @property
    def is_power(self) -> bool:
        return self.signal == "power"

    @property
    def is_position(self) -> bool:
        return self.signal == "position"

    @property
    def is_angle(self) -> bool:
        return self.part == "angle"

    @property
    def is_flow(self) -> bool:
        """Whether it grows with the load."""
        return self.is_power or self.is_ammeter


POSITION_STD = 0.05
"""A reported position is exact, or else bad data. This spread keeps the equations regular."""

_ANGLES = {"degree": 1.0, "rad": degrees(1)}
QUANTITIES = {
    "v": Quantity(
        "voltage", "magnitude", {"pu": 1.0, "kV": 1.0, "V": 1e-3, "%": 0.01, "V120": 1 / 120}
    ),
    "va": Quantity("voltage", "angle", _ANGLES),
    "p": Quantity("power", "real", {"MW": 1.0, "kW": 1e-3, "W": 1e-6}),
    "q": Quantity("power", "imaginary", {"Mvar": 1.0, "kvar": 1e-3, "var": 1e-6}),
    "i": Quantity("current", "magnitude", {"kA": 1.0, "A": 1e-3}),
    "position": Quantity("position", "real", {"step": 1.0, "SPI": 1.0, "DPI": 1.0}),
    "ia": Quantity("current", "angle", _ANGLES),
}
"""By `measurement_type`."""
