"""Random streams for simulated data. None of them is a stream that training draws from."""

from dataclasses import dataclass
from numbers import Integral
from zlib import crc32

import numpy as np
import pandas as pd
from scipy.linalg import solve_banded

from gridinv.errors import OptionError
from gridinv.physics.arrays import Reals

# The first part of every spawn key here. Nothing else in the package may use it.
_SIMULATION = 0x51D


def whole_number(name: str, value: object, lowest: int) -> int:
    """`value`, if it is a whole number of at least `lowest`."""
    if not isinstance(value, Integral) or int(value) < lowest:
        raise OptionError(f"{name} is {value!r}. Give a whole number of at least {lowest}.")
    return int(value)


def stream(seed: int, purpose: str) -> np.random.Generator:
    """A generator for one purpose, so that drawing more for one leaves the others as they are."""
    key = (_SIMULATION, crc32(purpose.encode()))
    return np.random.default_rng(
        np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=key)
    )


@dataclass(frozen=True)
class Clock:
    """Snapshots at `time`, `hours` apart, and the chance that goes with them."""

    time: pd.DatetimeIndex
    hours: float
    seed: int

    @property
    def hour(self) -> Reals:
        """The time of day, as a column."""
        return np.asarray(self.time.hour + self.time.minute / 60)[:, None]

    @property
    def summer(self) -> Reals:
        """1 at the June solstice and −1 in December, as a column."""
        return np.cos(2 * np.pi * (np.asarray(self.time.dayofyear) - 172) / 365)[:, None]

    def wander(self, purpose: str, width: int, memory_hours: float) -> Reals:
        """Standard normal series (snapshots, width) whose correlation is exp(−lag / memory)."""
        keep = np.exp(-self.hours / memory_hours)
        shocks = stream(self.seed, purpose).standard_normal((len(self.time), width))
        shocks[1:] *= np.sqrt(1 - keep**2)
        bands = np.array([[1.0], [-keep]]).repeat(len(shocks), axis=1)
        return solve_banded((1, 0), bands, shocks)  # x[t] − keep · x[t − 1] = shock[t]
