"""Missing readings, at the cost of a small solve and no new model.

Let a Gaussian r have the precision W, and let the entries M be missing. Filled with their
conditional mean, r_M = −(W_MM)⁻¹ W_MO r_O, they exert no pull: every linear estimate made for
complete readings then equals the one made from the observed readings alone. An estimate r @ G
gains the covariance G_Mᵀ (W_MM)⁻¹ G_M.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gridinv.ciirl.triangles import inverse_root, log_det, solve, times


class Pattern(NamedTuple):
    """The most readings that any sample of a batch lacks, and whether all lack the same ones."""

    most: int
    shared: bool = False


class Gaps:
    """The gaps of a batch of samples.

    Args:
        precision: W, in float64.
        readings: NaN in the gaps.

    Attributes:
        count: How many readings each sample lacks.
        log_det: log det W_MM, by which the observed covariance's log determinant differs.
    """

    def __init__(self, precision: Tensor, readings: Tensor, pattern: Pattern) -> None:
        numbers = torch.arange(len(precision), dtype=torch.float64, device=precision.device)
        self._missing = (readings[:1] if pattern.shared else readings).isnan()
        missing, slots = self._missing.double(), numbers[: pattern.most]
        rank = missing.cumsum(1)
        self._select = torch.eq((rank * missing)[:, None, :], slots[:, None] + 1).double()
        self._index = index = (self._select * numbers).sum(2).long()
        real = (rank[:, -1:] > slots).double()
        self._rows = torch.embedding(precision, index)
        block = torch.take(precision, (index * len(precision))[:, :, None] + index[:, None, :])
        root = inverse_root(
            block * real[:, :, None] * real[:, None, :] + torch.diag_embed(1 - real)
        )
        self._root = root * real[:, None, :]
        self.count, self.log_det = rank[:, -1].to(readings.dtype), log_det(root)

    def fill(self, r: Tensor) -> Tensor:
        """r with each missing entry replaced by its conditional mean."""
        r = r.masked_fill(self._missing, 0)
        mean = solve(times(r.double(), self._rows.mT), self._root)
        return r - times(mean, self._select).to(r.dtype)

    def factor(self, gain: Tensor) -> Tensor:
        """F (samples, gaps, outputs) such that FᵀF is the covariance that r @ gain gains."""
        return self._root.to(gain.dtype) @ torch.embedding(gain, self._index)
