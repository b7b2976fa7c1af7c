"""What the estimator takes from the snapshots' times, which may also be mere labels."""

import numpy as np
import pandas as pd

from gridinv.physics.arrays import Indices


def time_order(time: pd.Index) -> Indices | slice:
    """What puts snapshots in the order of time. A repeated hour stays as it was given."""
    if isinstance(time, pd.DatetimeIndex) and not time.is_monotonic_increasing and time.is_unique:
        return time.argsort()
    return slice(None)


def minutes(time: pd.Index) -> Indices:
    """Each snapshot's minute past the hour, or 0."""
    if isinstance(time, pd.DatetimeIndex) and not time.hasnans:
        return time.minute.to_numpy()
    return np.zeros(len(time), dtype=int)
