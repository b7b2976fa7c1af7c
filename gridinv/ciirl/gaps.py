"""Missing readings, at the cost of a small solve and no new model.

Let a Gaussian r have the precision W, and let the entries M be missing. Filled with their
conditional mean, r_M = −(W_MM)⁻¹ W_MO r_O, they exert no pull: every linear estimate made for
complete readings then equals the one made from the observed readings alone. An estimate r @ G
gains the covariance G_Mᵀ (W_MM)⁻¹ G_M.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gridinv.ciirl.triangles import inverse_root, times

# The precision that an unused slot is given, so that it adds next to no variance.
_UNUSED = 1e12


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
        numbers = torch.arange(len(precision), dtype=readings.dtype, device=precision.device)
        self._missing = (readings[:1] if pattern.shared else readings).isnan()
        missing, slots = self._missing.to(readings.dtype), numbers[: pattern.most]
        rank = missing.cumsum(1)
        self._select = torch.eq((rank * missing)[:, None, :], slots[:, None] + 1).to(readings.dtype)
        self._index = index = (self._select @ numbers[:, None])[:, :, 0].long()
        real = (rank[:, -1:] > slots).double()
        self._rows = torch.embedding(precision, index)
        block = torch.take(precision, (index * len(precision))[:, :, None] + index[:, None, :])
        unused = torch.diag_embed(_UNUSED * (1 - real))
        self._root = inverse_root(block * real[:, :, None] * real[:, None, :] + unused)
        self.count = rank[:, -1]
        self.log_det = -2 * (self._root.diagonal(dim1=1, dim2=2).log() * real).sum(1)

    def fill(self, r: Tensor) -> Tensor:
        """r with each missing entry replaced by its conditional mean."""
        return self.relieved(*self.pull_on(r))

    def pull_on(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """r with 0 in its gaps, and u = R (W r)_M in float64, where RᵀR = (W_MM)⁻¹."""
        r = r.masked_fill(self._missing, 0)
        return r, times(times(r.double(), self._rows.mT), self._root.mT)

    def relieved(self, r: Tensor, u: Tensor) -> Tensor:
        """r with its gaps moved by what takes away the pull u."""
        return r - times(times(u, self._root).to(r.dtype), self._select)

    def relief(self, u: Tensor) -> Tensor:
        """What that move takes off W r."""
        return times(times(u, self._root), self._rows)

    def factor(self, gain: Tensor) -> Tensor:
        """F (samples, gaps, outputs) such that FᵀF is the covariance that r @ gain gains."""
        return self._root.to(gain.dtype) @ torch.embedding(gain, self._index)
