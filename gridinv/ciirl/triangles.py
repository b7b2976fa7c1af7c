"""Positive definite matrices by their triangular roots: one for each sample, or one for all."""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda matrices: (matrices,))  # so that it is traced as one operation
def inverse_root(matrices: Tensor) -> Tensor:
    """The lower triangular R with RᵀR = matrix⁻¹."""
    lower = torch.linalg.cholesky_ex(matrices).L
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def log_det(roots: Tensor) -> Tensor:
    """The log determinant of each matrix, from its `inverse_root`."""
    return -2 * roots.diagonal(dim1=1, dim2=2).log().sum(1)


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row times its own matrix, or times the one matrix that all share."""
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None, :] @ matrices)[:, 0]


def solve(rows: Tensor, roots: Tensor) -> Tensor:
    """Each row times the inverse of its matrix, from that matrix's `inverse_root`."""
    return times(times(rows, roots.mT), roots)
