"""Which meters had more or worse readings rejected than chance explains.

The bad-data test rejects a sound reading now and then, so a long record always has a few.
"""

import numpy as np

from gridinv.bad_data import FALSE_OUTLIER
from gridinv.inference.estimate import Estimate, meters_of
from gridinv.inference.screening import Reason
from gridinv.physics.arrays import Flags, Indices
from gridinv.results.expected import expected_readings, expected_spread

# The chance that a record of sound meters has one named.
_FALSE_SUSPECT = 0.01
# No sound reading lies this many standard deviations from what the others expect of it.
_GROSS = 8.0
# A meter that is faulty for a while shows in a stretch of one of these many snapshots.
_STRETCHES = (6, 96, 2880)


class Suspects:
    """Gathers outcomes in the order of time. It does not grow with the snapshots."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, estimate: Estimate, order: Indices | slice) -> None:
        """`order` puts its rows in the order of time."""
        params, count = estimate.params, len(estimate.status)
        if not self._names:
            self._names = [params.sensors[k].name for k in params.recorded_as[0]]
            self._plain = np.zeros(len(self._names), dtype=bool)
            self._read, self._outliers = np.zeros((2, len(self._names)), dtype=int)
            self._most = np.zeros((len(_STRETCHES), len(self._names)), dtype=int)
        rows, sensors, reasons = estimate.rejected
        outlier = reasons == Reason.OUTLIER
        self._plain[sensors[~outlier]] = True
        self._read += (~np.isnan(estimate.readings)).sum(0)
        doubtful = outlier & ~self._plain[sensors]
        rows, sensors = rows[doubtful], sensors[doubtful]
        if not len(rows):
            return
        self._outliers += np.bincount(sensors, minlength=len(self._names))
        self._plain[_grossly_off(estimate, rows, sensors)] = True
        place = np.sort(
            sensors * (count + max(_STRETCHES)) + np.argsort(np.arange(count)[order])[rows]
        )
        for most, length in zip(self._most, _STRETCHES, strict=True):
            within = np.searchsorted(place, place + length) - np.arange(len(place))
            np.maximum.at(most, np.sort(sensors), within)

    @property
    def names(self) -> list[str]:
        """Those with a plain fault, a gross error, or too many outliers in all or in a stretch."""
        if not self._names:
            return []
        suspect = self._plain | self._too_often() if self._outliers.any() else self._plain
        return [self._names[k] for k in np.flatnonzero(suspect)]

    def _too_often(self) -> Flags:
        """Binomial tails, as if all of a snapshot's false alarms fell on the one meter."""
        from scipy.special import bdtrc  # slow to load, and seldom needed

        lengths = np.minimum(np.array(_STRETCHES)[:, None], self._read)
        stretches = bdtrc(self._most - 1, lengths, FALSE_OUTLIER) * self._read / lengths.clip(1)
        chance = np.fmin(bdtrc(self._outliers - 1, self._read, FALSE_OUTLIER), stretches.min(0))
        tests = len(self._names) * (len(_STRETCHES) + 1)
        return (self._outliers > 0) & (chance * tests < _FALSE_SUSPECT)


def _grossly_off(estimate: Estimate, rows: Indices, sensors: Indices) -> Indices:
    """The sensors whose worst rejected reading is."""
    params, (some, place) = estimate.params, np.unique(rows, return_inverse=True)
    read = meters_of(params, 0).unwrap(estimate.readings[some])
    off = np.nan_to_num(np.abs(read - expected_readings(estimate, some))[place, sensors])
    order = np.argsort(-off)
    worst = order[np.unique(sensors[order], return_index=True)[1]]
    worst = worst[off[worst] > _GROSS * params.stats.noise[sensors[worst]]]
    if len(worst):
        some, place = np.unique(rows[worst], return_inverse=True)
        spread = expected_spread(estimate.take(some))[place, sensors[worst]]
        worst = worst[off[worst] > _GROSS * spread]
    return sensors[worst]
