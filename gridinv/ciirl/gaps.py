"""Missing readings, at the cost of a small solve and no new model.

Let a Gaussian r have the precision W, and let the entries M be missing. Filled with their
conditional mean, r_M = −(W_MM)⁻¹ W_MO r_O, they exert no pull: every linear estimate made for
complete readings then equals the one made from the observed readings alone. An estimate r @ G
gains the covariance G_Mᵀ (W_MM)⁻¹ G_M.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

# A pattern of gaps that this many samples share is solved once for all of them.
_COMMON = 48
# A batch of samples with gaps holds at most about this many values in one tensor.
_BATCH_VALUES = 2**22


class Gaps:
    """The gaps of a batch of samples.

    Args:
        precision: W, in float64.
        missing: (samples, readings), or one row that all the samples share.

    Attributes:
        log_det: log det W_MM, by which the observed covariance's log determinant differs.
    """

    def __init__(self, precision: Tensor, missing: Tensor) -> None:
        self._precision, self.missing = precision, missing
        real, self._index = missing.to(precision.dtype).topk(int(missing.sum(1).max()), dim=1)
        self._real = real  # 0 pads the samples that have fewer gaps
        block = precision[self._index[:, :, None], self._index[:, None, :]]
        block = block * (real[:, :, None] * real[:, None, :]) + torch.diag_embed(1 - real)
        lower = torch.linalg.cholesky_ex(block).L
        self._root = torch.linalg.solve_triangular(lower, torch.diag_embed(real), upper=False)
        self.log_det = 2 * lower.diagonal(dim1=1, dim2=2).log().sum(1)

    def fill(self, r: Tensor) -> Tensor:
        """r with each missing entry replaced by its conditional mean."""
        r = r.masked_fill(self.missing, 0)
        index = self._index.expand(len(r), -1)
        pull = (r.double() @ self._precision).gather(1, index)
        mean = times(times(pull, self._root.mT), self._root)
        return r.scatter_add(1, index, -mean.to(r.dtype))

    def factor(self, gain: Tensor) -> Tensor:
        """F (samples, gaps, outputs) such that FᵀF is the covariance that r @ gain gains."""
        return self._root.to(gain.dtype) @ gain[self._index]


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its own matrix, or times the one matrix that all share."""
    if len(matrices) == 1:
        return rows @ matrices[0]
    return (rows[:, :, None] * matrices).sum(1)


def batches(
    rows: Tensor, missing: Tensor | None, size: int, width: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Split `rows` into batches with like gaps, and give each one's mask for `Gaps`, if any.

    Args:
        missing: The mask of all samples, which `rows` index.
        size: The most rows in a batch.
        width: How many values the caller holds for each gap.
    """
    if missing is None:
        yield from ((part, None) for part in rows.split(size))
        return
    masks = missing[rows]
    # Two different patterns are as good as certain to have different sums of these.
    tags = torch.rand(masks.shape[1], generator=torch.Generator().manual_seed(0), dtype=float)
    tags = (tags * 2**48).long().to(masks.device)
    _, pattern, shared = (masks * tags).sum(1).unique(return_inverse=True, return_counts=True)
    common = (shared >= _COMMON) | (len(shared) == 1)
    for k in common.nonzero()[:, 0].tolist():
        alike = rows[pattern == k]
        mask = missing[alike[:1]]
        yield from ((part, mask if mask.any() else None) for part in alike.split(size))
    counts, order = masks[~common[pattern]].sum(1).sort(descending=True, stable=True)
    rest = rows[~common[pattern]][order]
    while len(rest):
        most = int(counts[0])
        # Padding the smaller patterns to the largest should at most double the work, or so.
        alike_count = int((counts >= most // 2).sum()) if most > 3 else len(rest)
        take = min(size, alike_count, max(_BATCH_VALUES // (max(most, 1) * max(width, most)), 1))
        yield rest[:take], missing[rest[:take]] if most else None
        rest, counts = rest[take:], counts[take:]
