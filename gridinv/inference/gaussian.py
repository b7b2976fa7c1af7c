"""Readings as a Gaussian, and conditioning on those that are there.

Let the residuals r have zero mean and the precision W, and let the entries M be missing. Filled
with their conditional mean, r_M = −(W_MM)⁻¹ W_MO r_O, they leave no weighted residual (W r)_M. Any
linear estimate for complete readings then equals that from the observed ones alone, and r @ G gains
the covariance G_Mᵀ (W_MM)⁻¹ G_M. `ciirl.gaps` is the same in a form that can be compiled.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Reals

# W is formed whole for up to this many readings. Beyond that, so many values of it are kept.
_DENSE_READINGS, _KEPT_VALUES = 700, 2**22
# The least share of a reading's variance that is taken to stay in its residual.
_CRITICAL = 1e-14


class Missing(NamedTuple):
    """Each snapshot's missing readings M, padded to one width.

    Attributes:
        which: (snapshots, width).
        root: R with RᵀR = (W_MM)⁻¹. It is zero for the padding.
        log_det: log det W_MM.
    """

    which: Indices
    root: Reals
    log_det: Reals


class Conditioned(NamedTuple):
    """A row a snapshot.

    Attributes:
        filled: r, with the conditional mean in each gap.
        weighted: W r.
        log_evidence: log p(r), but for ½ log 2π for each reading.
    """

    filled: Reals
    weighted: Reals
    log_evidence: Reals


class Gaussian:
    """Residuals over their noise, dense or sparse.

    Args:
        weigh: Rows r ↦ W r.
        log_det: log det W. Without it, evidence compares only within this Gaussian.
    """

    def __init__(self, weigh: Callable[[Reals], Reals], size: int, log_det: float = 0.0) -> None:
        self._weigh, self.size, self._log_det = weigh, size, log_det
        self.precision = weigh(np.eye(size)) if size <= _DENSE_READINGS else None
        self._rows: dict[int, Reals] = {}

    @classmethod
    def of(cls, covariance: Reals) -> Self:
        precision = np.linalg.inv(covariance)
        return cls(lambda r: r @ precision, len(precision), -np.linalg.slogdet(covariance)[1])

    def weigh(self, r: Reals) -> Reals:
        return self._weigh(r) if self.precision is None else r @ self.precision

    @property
    def diagonal(self) -> Reals:
        """W's, if it is formed whole."""
        assert self.precision is not None
        return self.precision.diagonal()

    def rows(self, which: Indices) -> Reals:
        """Some rows of W."""
        if self.precision is not None:
            return self.precision[which]
        if len(self._rows) * self.size > _KEPT_VALUES:
            self._rows.clear()
        if new := [k for k in which.tolist() if k not in self._rows]:
            units = 1.0 * (np.array(new)[:, None] == np.arange(self.size))
            self._rows.update(zip(new, self._weigh(units), strict=True))
        return np.array([self._rows[k] for k in which.tolist()]).reshape(-1, self.size)

    def missing(self, lost: Flags) -> Missing:
        """For a mask (snapshots, readings). Each pattern is worked out once."""
        if not lost.any():
            return Missing(np.zeros((len(lost), 0), int), np.zeros((len(lost), 0, 0)), np.zeros(1))
        packed = np.ascontiguousarray(np.packbits(lost, axis=1))
        _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
        lost = lost[first]
        which = np.argsort(~lost, axis=1, kind="stable")[:, : lost.sum(1).max()]
        real = np.take_along_axis(lost, which, 1)
        readings, place = np.unique(which, return_inverse=True)
        place = place.reshape(which.shape)
        block = self.rows(readings)[:, readings][place[:, :, None], place[:, None, :]]
        block = np.where(real[:, :, None] & real[:, None], block, np.eye(which.shape[1]))
        sizes, axes = np.linalg.eigh(block)
        sizes = sizes.clip(min=_CRITICAL)
        root = (axes / np.sqrt(sizes)[:, None]).swapaxes(1, 2) * real[:, None]
        return Missing(which[pattern], root[pattern], np.log(sizes).sum(1)[pattern])

    def condition(self, r: Reals) -> Conditioned:
        """For rows r with NaN where a reading is missing."""
        which, root, log_det = self.missing(np.isnan(r))
        filled = np.nan_to_num(r)
        weighted = self.weigh(filled)
        if which.size:
            left = np.take_along_axis(weighted, which, 1)[..., None]
            means = (root.swapaxes(1, 2) @ (root @ left))[..., 0]
            filled[np.arange(len(r))[:, None], which] -= means
            weighted = self.weigh(filled)
        evidence = 0.5 * (self._log_det - log_det - (filled * weighted).sum(1))
        return Conditioned(filled, weighted, evidence)


def gain_of_cause(along: Reals, precision: Reals, spread: float | Reals) -> Reals:
    """The log evidence gained by one more cause, with the direction d and this standard deviation.

    Args:
        along, precision: d · W r and d · W d.
    """
    variance = np.square(spread)
    return 0.5 * (variance * along**2 / (1 + variance * precision) - np.log1p(variance * precision))
