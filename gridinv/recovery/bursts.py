"""The part of a history that the primary's voltage has no share in.

The primary sags in the evening, rises with the sun and drifts with the weather, and so does the
local load. A regression of volts on amperes takes that for the transformer's drop. Homes' own
bursts are free of it. So three things are projected out of every series, volts and amperes alike,
which leaves the linear relation between them as it is:

    the mean at each time of day, and how strong that pattern is on each day;
    a slow trend, piecewise linear;
    the sun, for which the exporting homes' current in the hours of export stands.
"""

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import Indices, Phasors, Reals

_DAY_S = 86_400
_SLOTS = 48
# The daily pattern changes with the season, so it is fitted to each four weeks of half-hours.
_BLOCK_ROWS = 1344
_ROWS_A_KNOT = 8
# A home has solar if it exports in this share of the snapshots, and a time of day is sunlit if
# some home does so then.
_EXPORTING = 0.02
_FILL_STEPS = 8


class Trends:
    """The projection, for rows in order of time.

    Args:
        seconds: Each row's time, or None if the rows have none.
        amps: (rows, meters). The currents, with NaN in the gaps.

    Attributes:
        freedom: The share of the rows' degrees of freedom that the bursts keep.
        sun: The part of the sun that is in neither other trend, of unit length, or else zero.
    """

    def __init__(self, seconds: Reals | None, amps: Phasors) -> None:
        rows = np.arange(len(amps))
        self._blocks = np.array_split(rows, -(-len(rows) // _BLOCK_ROWS))
        slots = 0 * rows if seconds is None else (seconds % _DAY_S * _SLOTS // _DAY_S).astype(int)
        days = np.zeros(len(rows)) if seconds is None else seconds // _DAY_S
        total = np.nansum(amps.real.clip(min=0), axis=1)
        self._bases = [_basis(slots[own], days[own], total[own]) for own in self._blocks]
        sun, self.sun = _sun(slots, amps), np.zeros(len(rows))
        sun -= self(sun[:, None])[:, 0]
        self.sun = sun / (np.linalg.norm(sun) or 1)
        self.freedom = 1 - sum(basis.shape[1] for basis in self._bases) / len(rows)

    def __call__(self, series: Reals) -> Reals:
        """The trend of each column. There may be no gaps."""
        pairs = zip(self._blocks, self._bases, strict=True)
        trends = np.concatenate([basis @ (basis.T @ series[rows]) for rows, basis in pairs])
        return trends + np.outer(self.sun, self.sun @ series)

    def filled(self, series: Reals, start: Reals | None = None, bursts: Reals | float = 0) -> Reals:
        """The series with its own trend in the gaps, plus `bursts`."""
        gaps = np.isnan(series)
        if start is None:
            start = np.nansum(series, axis=0) / (~gaps).sum(axis=0).clip(min=1)
        filled, columns = np.where(gaps, start, series), gaps.any(axis=0)
        added = np.broadcast_to(bursts, series.shape)[:, columns]
        part, gaps = filled[:, columns], gaps[:, columns]
        for _ in range(_FILL_STEPS):
            part = np.where(gaps, self(part) + added, part)
        filled[:, columns] = part
        return filled


def _basis(slots: Indices, days: Reals, total: Reals) -> Reals:
    """Orthonormal columns that span the slow trend and the daily pattern of the `total` demand."""
    count = len(slots)
    knots = np.linspace(0, count - 1, count // _ROWS_A_KNOT + 2)
    slow = (1 - np.abs(np.arange(count)[:, None] - knots) / knots[1]).clip(min=0)
    pattern = (np.bincount(slots, total) / np.bincount(slots).clip(min=1))[slots]
    each, rows = np.unique(days, return_counts=True)
    strength = (days[:, None] == each[rows > 2 * _ROWS_A_KNOT]) * pattern[:, None]
    design = np.column_stack(
        [slow, slots[:, None] == np.unique(slots), strength / (pattern.max() or 1)]
    )
    sizes, axes = linalg.eigh(design.T @ design)
    kept = sizes > 1e-9 * sizes[-1]
    return design @ (axes[:, kept] / np.sqrt(sizes[kept]))


def _sun(slots: Indices, amps: Phasors) -> Reals:
    """The mean current of the homes that export, less the demand that their kvar betrays."""
    exports = amps.real < -_EXPORTING * np.nan_to_num(np.abs(amps.real)).max(axis=0)
    solar = exports.mean(axis=0) > _EXPORTING
    exporting = np.bincount(slots, exports[:, solar].any(axis=1))
    sunlit = (exporting > _EXPORTING * np.bincount(slots))[slots]
    steps = np.nan_to_num(np.diff(amps[~sunlit][:, solar], axis=0))
    ratio = (steps.real * steps.imag).sum(axis=0) / (steps.imag**2).sum(axis=0).clip(min=1e-12)
    fed = amps[:, solar].real - ratio * amps[:, solar].imag
    return sunlit * np.nansum(fed, axis=1) / (~np.isnan(fed)).sum(axis=1).clip(min=1)
