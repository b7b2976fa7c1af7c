"""Wall times, with a warm-up, repeats and their spread."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.physics.arrays import Reals

T = TypeVar("T")

REPEATS = 5
RSS_UNIT_GB = 1e-9 if sys.platform == "darwin" else 1.024e-6


@dataclass(frozen=True)
class Timed(Generic[T]):
    """The seconds that each repeat took, and what the last one gave."""

    seconds: Reals
    answer: T

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def spread_percent(self) -> float:
        """From the fastest repeat to the slowest, over the median."""
        return float(100 * np.ptp(self.seconds) / self.median)


def timed(job: Callable[[], T], repeats: int = REPEATS) -> Timed[T]:
    """Run `job` once to warm it up, and then time it."""
    answer, seconds = job(), np.empty(repeats)
    for k in range(repeats):
        del answer  # or its memory would still be held while the next is made
        start = time.perf_counter()
        answer = job()
        seconds[k] = time.perf_counter() - start
    return Timed(seconds, answer)


def time_estimate(model: Model, readings: pd.DataFrame, repeats: int = REPEATS) -> Timed[Result]:
    """From readings in memory to voltages, error bars and status in memory."""

    def job() -> Result:
        result = model.estimate(readings)
        for name in ("vm_pu", "va_degree", "vm_std_pu", "va_std_degree", "status"):
            getattr(result, name)  # the tables are made on demand
        return result

    return timed(job, repeats)


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT_GB
