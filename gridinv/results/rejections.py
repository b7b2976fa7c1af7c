"""The table of rejected readings, with a reason in words for each."""

import numpy as np
import pandas as pd

from gridinv.inference.estimate import Estimate
from gridinv.inference.screening import Reason
from gridinv.results.expected import expected_readings

_WORDS = {
    Reason.OUTLIER: "disagrees with the other readings",
    Reason.RANGE: "out of range",
    Reason.FROZEN: "frozen",
    Reason.UNIT: "wrong unit",
    Reason.SIGN: "sign flipped",
    Reason.DEAD: "reads no voltage",
    Reason.ABSENT: "meter absent",
    Reason.CLOCK: "clock out of step",
    Reason.SWAP: "swapped with another",
}
_FACTORS = {1e3: "1,000 times too large", 1e-3: "1,000 times too small", -1: "sign flipped"}
# A reading that a factor explains is within this share of its expected value times that factor.
_NEAR = 0.25


def rejections(estimate: Estimate, time: pd.Index) -> pd.DataFrame:
    """Values are in the units that the readings came in."""
    sensors = estimate.params.sensors
    rows, columns, reasons = estimate.rejected
    some, place = np.unique(rows, return_inverse=True)
    value = estimate.readings[rows, columns]
    expected = expected_readings(estimate, some)[place, columns]
    words = np.array([_WORDS[reason] for reason in Reason], dtype=object)[reasons]
    for factor, text in _FACTORS.items():
        explained = np.abs(value / factor - expected) < _NEAR * np.abs(expected)
        whole = (reasons == Reason.UNIT) | (reasons == Reason.SIGN)  # one fault, so one reason
        votes = np.bincount(columns[whole], explained[whole] - 0.5, len(sensors))
        explained[whole] = votes[columns[whole]] >= 0
        words[explained & ~np.isin(reasons, (Reason.FROZEN, Reason.CLOCK, Reason.SWAP))] = text
    source, unit = estimate.params.recorded_as
    scale, columns = unit[columns], source[columns]
    table = {
        "time": time[rows],
        "sensor": np.array([sensor.name for sensor in sensors], dtype=object)[columns],
        "value": value / scale,
        "expected": expected / scale,
        "reason": words,
    }
    return pd.DataFrame(table).iloc[np.lexsort([columns, rows])].reset_index(drop=True)
