"""Missing readings, at the cost of a small solve and no new model.

Let a Gaussian r have the precision W, and let the entries M be missing. Filled with their
conditional mean, r_M = −(W_MM)⁻¹ W_MO r_O, they exert no pull: every linear estimate made for
complete readings then equals the one made from the observed readings alone. An estimate r @ G
gains the covariance G_Mᵀ (W_MM)⁻¹ G_M.
"""

import torch
from torch import Tensor


class Gaps:
    """The gaps of a batch of samples.

    Args:
        precision: W, in float64.
        places: (samples, gaps): the number of each missing reading, and −1 where a sample has
            fewer. One row serves all the samples.

    Attributes:
        count: How many readings each sample lacks.
        log_det: log det W_MM, by which the observed covariance's log determinant differs.
    """

    def __init__(self, precision: Tensor, places: Tensor) -> None:
        numbers = torch.arange(len(precision), device=precision.device)
        real, self._index = (places > -1).double(), places.clamp(min=0).long()
        self._select = torch.eq(places[:, :, None], numbers).double()
        self._rows = torch.embedding(precision, self._index) * real[:, :, None]
        block = self._rows @ self._select.mT + torch.diag_embed(1 - real)
        lower = torch.linalg.cholesky_ex(block).L
        self._root = torch.linalg.solve_triangular(lower, torch.diag_embed(real), upper=False)
        self._missing = self._select.sum(1) > 0
        self.count = real.sum(1).to(places.dtype)
        self.log_det = 2 * lower.diagonal(dim1=1, dim2=2).log().sum(1)

    def fill(self, r: Tensor) -> Tensor:
        """r with each missing entry replaced by its conditional mean."""
        r = r.masked_fill(self._missing, 0)
        pull = times(r.double(), self._rows.mT)
        mean = times(times(pull, self._root.mT), self._root)
        return r - times(mean, self._select).to(r.dtype)

    def factor(self, gain: Tensor) -> Tensor:
        """F (samples, gaps, outputs) such that FᵀF is the covariance that r @ gain gains."""
        return self._root.to(gain.dtype) @ torch.embedding(gain, self._index)


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its own matrix, or times the one matrix that all share."""
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None, :] @ matrices)[:, 0]
