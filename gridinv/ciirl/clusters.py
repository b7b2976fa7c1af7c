"""Ux: clusters of readings, found without labels by a full-covariance Gaussian mixture.

Domains differ less in their means than in which combinations of readings they hold fixed, so
k-means does not find them. The mixture is grown by splitting, which escapes most of the poor
optima that a random start falls into.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_STEPS_A_ROUND = 8
_LAST_STEPS = 15
_GROWTH = 1.5
# Each cluster counts this many imagined samples of its parent's shape, so that none collapses.
_PRIOR_SAMPLES = 0.02
_BLOCK_VALUES = 2**18


class Clusters(nn.Module):
    """A Gaussian mixture on `features` numbers.

    Attributes:
        whiten, shift: f @ whiten + shift is f whitened by each cluster in turn, side by side.
        constant: Each cluster's log weight less half the log determinant of its covariance.
    """

    whiten: Tensor
    shift: Tensor
    constant: Tensor

    def __init__(self, whiten: Tensor, shift: Tensor, constant: Tensor) -> None:
        super().__init__()
        self.register_buffer("whiten", whiten)
        self.register_buffer("shift", shift)
        self.register_buffer("constant", constant)

    def __len__(self) -> int:
        return len(self.constant)

    def forward(self, features: Tensor) -> Tensor:
        """log p(f, U) up to a constant, (samples, clusters)."""
        rows = max(_BLOCK_VALUES // len(self.shift), 64)
        if len(features) > rows:
            return torch.cat([self(block) for block in features.split(rows)])
        white = torch.addmm(self.shift, features, self.whiten)
        length = torch.linalg.vector_norm(white.view(len(white), len(self), -1), dim=2)
        return torch.addcmul(self.constant, length, length, value=-0.5)

    @classmethod
    def fit(
        cls, features: Tensor, count: int, progress: Callable[[float], None] | None = None
    ) -> "Clusters":
        """Up to `count` clusters of the rows of `features`, by expectation-maximisation."""
        centre = features.double().mean(0)
        sizes, axes = torch.linalg.eigh(torch.atleast_2d(torch.cov(features.double().T)))
        basis = axes * sizes.clamp(min=1e-9 * float(sizes.max()) + 1e-30).rsqrt()
        white = ((features - centre) @ basis).float()
        share = white.new_ones(len(white), 1)
        while True:
            full = share.shape[1] >= count
            for _ in range(_LAST_STEPS if full else _STEPS_A_ROUND):
                mixture = _maximise(white, share)
                share = _expect(mixture, white)
            if progress:
                progress(min(share.shape[1] / count, 1))
            wanted = min(int(share.shape[1] * _GROWTH) + 1, count) - share.shape[1]
            grown = _split(white, share, mixture, wanted)
            if grown.shape[1] == share.shape[1]:
                break
            share = grown
        whiten = basis @ mixture.whiten.double()
        return cls(whiten, mixture.shift - centre @ whiten, mixture.constant.double())


def _expect(mixture: Clusters, white: Tensor) -> Tensor:
    joint = mixture(white)
    return (joint - joint.amax(1, keepdim=True)).clamp(min=-40).softmax(1)


def _maximise(white: Tensor, share: Tensor) -> Clusters:
    """The mixture that best fits samples divided among its clusters by `share`."""
    width = white.shape[1]
    identity = torch.eye(width, dtype=torch.float64, device=white.device)
    means, covariances = [], []
    for weight in share.T.contiguous():
        rows = (weight > 1e-3).nonzero()[:, 0]
        own, weight = white[rows].double(), weight[rows, None].double()
        total = weight.sum() + 1e-9
        means.append((weight * own).sum(0) / total)
        own = own - means[-1]
        scatter = (weight * own).T @ own + _PRIOR_SAMPLES * 1e-3 * identity
        covariances.append(scatter / (total + _PRIOR_SAMPLES))
    lower = torch.linalg.cholesky(torch.stack(covariances))
    whiten = torch.linalg.solve_triangular(lower, identity, upper=False).mT
    shift = -(torch.stack(means)[:, None] @ whiten).flatten()
    constant = (share.mean(0) + 1e-12).log() - lower.diagonal(dim1=1, dim2=2).log().sum(1)
    return Clusters(whiten.transpose(0, 1).flatten(1).float(), shift.float(), constant.float())


def _split(white: Tensor, share: Tensor, mixture: Clusters, wanted: int) -> Tensor:
    """Halve up to `wanted` clusters: those that two Gaussians would fit much better than one."""
    width, owner = white.shape[1], share.argmax(1)
    offers = []
    for k in range(share.shape[1] if wanted > 0 else 0):
        rows = (owner == k).nonzero()[:, 0]
        if len(rows) < 8 * width:  # too few samples for two covariances
            continue
        columns = slice(k * width, (k + 1) * width)
        own = white[rows] @ mixture.whiten[:, columns] + mixture.shift[columns]
        gain, side = max((_halves(own, start) for start in _starts(own)), key=lambda o: o[0])
        offers.append((gain, k, rows[side]))
    columns_of = list(share.T)
    for _, k, rows in sorted(offers, key=lambda offer: -offer[0])[:wanted]:
        half = torch.zeros_like(columns_of[k])
        half[rows] = columns_of[k][rows]
        columns_of[k] = columns_of[k] - half
        columns_of.append(half)
    return torch.stack(columns_of, dim=1)


def _starts(own: Tensor) -> list[Tensor]:
    """First guesses at two halves of whitened samples, along the least Gaussian directions."""
    square = own.square().sum(1, keepdim=True)
    axes = torch.linalg.eigh((square * own).T @ own).eigenvectors
    flat, heavy = own @ axes[:, 0], (own @ axes[:, -1]).abs()
    return [flat > 0, heavy > heavy.quantile(0.7), own @ (square * own).sum(0) > 0]


def _halves(own: Tensor, side: Tensor) -> tuple[float, Tensor]:
    """Refine a guess at two halves. Returns the log likelihood gained, and one half."""
    share = torch.stack([side, ~side], dim=1).float()
    for _ in range(5):
        pair = _maximise(own, share)
        share = _expect(pair, own)
    side = share[:, 0] > 0.5
    if min(side.sum(), (~side).sum()) < 3 * own.shape[1]:
        return -torch.inf, own[:, 0] > 0
    return float((pair(own).logsumexp(1) + 0.5 * own.square().sum(1)).sum()), side
