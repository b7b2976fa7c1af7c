"""A Gaussian over readings of which each snapshot lacks some.

A complete snapshot has the precision W. A gap adds an unknown multiple of a column a to it: a
missing voltmeter may have read anything, and the load behind a missing meter may be anywhere in its
usual range. With A the columns of a snapshot's gaps and V their variances, its precision is

    Wₜ = W − W A (AᵀW A + V⁻¹)⁻¹ AᵀW

Calibration needs only Wₜ rₜ for each snapshot, and the mean of Wₜ.
"""

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import Flags, Indices, Reals

_BLOCK_VALUES = 2**21


def inverse(matrix: Reals) -> Reals:
    """Of a positive definite matrix."""
    if not matrix.size:
        return matrix
    lower = np.tril(linalg.lapack.dpotri(linalg.cholesky(matrix, lower=True), lower=True)[0])
    return lower + np.tril(lower, -1).T


def affordable(missing: Flags, work: float) -> Indices:
    """The snapshots whose gaps take at most this many operations: all, or an even sample."""
    rows = np.arange(len(missing))
    while (np.unique(missing[rows], axis=0).sum(1).astype(float) ** 3).sum() > work:
        rows = rows[np.linspace(0, len(rows) - 1, 2 * len(rows) // 3).astype(int)]
    return rows


class Gaps:
    """The snapshots' precisions.

    Args:
        precision: W.
        columns: (sensors, residuals). What one unit of each sensor's reading adds to the residuals.
        variance: Of each sensor's reading where it is missing. It may be infinite.
        missing: (snapshots, sensors).

    Attributes:
        mean: That of the snapshots' precisions.
    """

    def __init__(self, precision: Reals, columns: Reals, variance: Reals, missing: Flags) -> None:
        self._precision, self._sensors = precision, len(variance)
        self._ever = np.flatnonzero(missing.any(0))
        self._weighted = columns[self._ever] @ precision
        gram = self._weighted @ columns[self._ever].T + np.diag(1 / variance[self._ever])
        lost = missing[:, self._ever]
        keys = [own.tobytes() for own in np.packbits(lost, axis=1)]
        _, first, self._pattern = np.unique(keys, return_index=True, return_inverse=True)
        patterns, counts = lost[first], np.bincount(self._pattern)
        sizes, total = patterns.sum(1), np.zeros(gram.size)
        self._blocks: list[tuple[Indices, Indices, Reals]] = []
        for size in np.unique(sizes[sizes > 0]):
            own = np.flatnonzero(sizes == size)
            places = np.nonzero(patterns[own])[1].reshape(-1, size)
            cells = places[:, :, None] * len(gram) + places[:, None]
            inverses = np.linalg.inv(gram.take(cells))
            np.add.at(total, cells.ravel(), (inverses * counts[own, None, None]).ravel())
            self._blocks.append((own, places, inverses))
        lost_share = total.reshape(gram.shape) / len(missing)
        self.mean = precision - self._weighted.T @ lost_share @ self._weighted

    def weigh(self, residuals: Reals, rows: Indices | slice = slice(None)) -> tuple[Reals, Reals]:
        """Wₜ rₜ, and how far above its likeliest value each missing reading was filled in.

        Args:
            residuals: With anything in the gaps. They are those of the snapshots `rows`.
        """
        pattern, seen = self._pattern[rows], residuals @ self._weighted.T
        found = np.zeros_like(seen)
        for own, places, inverses in self._blocks:
            inside = np.flatnonzero(np.isin(pattern, own))
            step = max(_BLOCK_VALUES // inverses[0].size, 1)
            for start in range(0, len(inside), step):
                part = inside[start : start + step, None]
                k = np.searchsorted(own, pattern[part[:, 0]])
                found[part, places[k]] = (inverses[k] @ seen[part, places[k], None])[..., 0]
        excess = np.zeros((len(residuals), self._sensors))
        excess[:, self._ever] = found
        return residuals @ self._precision - found @ self._weighted, excess
