"""Fit a DipDNN to pairs (x, y), in both directions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gridinv.dipdnn.network import DipDNN

# A step trains one direction. The inverse, which is the one in use, gets all but one in this many.
_FORWARD_EVERY = 4
_WARM_UP = 0.05
SLOW = 0.3
BETAS = (0.9, 0.99)


def distance(found: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """The mean over rows of ‖weights · (found − wanted)‖."""
    return ((found - wanted) * weights).norm(dim=-1).mean(-1)


def schedule(done: float) -> float:
    return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def fit(
    network: DipDNN,
    x: Tensor,
    y: Tensor,
    *,
    steps: int = 1000,
    batch: int = 256,
    rate: float = 0.02,
    regularisation: float = 0.01,
    weights: Tensor | None = None,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> None:
    x, y = (
        v.detach().to(network.linear).reshape(network.networks, -1, network.width) for v in (x, y)
    )
    weights = torch.ones_like(x[:, :1]) if weights is None else weights.to(x)[..., None, :]
    start = distance(x, y, weights).clamp_min(torch.finfo(x.dtype).eps)
    gap = min(float((start / distance(x, x.mean(1, True), weights)).nan_to_num(1).median()), 1)
    groups = [
        {"params": [network.turns, network.knots], "lr": rate},
        {"params": [network.linear, network.offset, network.bends], "lr": rate * gap * SLOW},
    ]
    optimiser = torch.optim.Adam(groups, betas=BETAS, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda k: schedule((k + 0.5) / steps))
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        rows = torch.randint(x.shape[1], (batch,), generator=generator).to(x.device)
        maps = network.maps()
        if step % _FORWARD_EVERY:
            error = distance(network.inverse_chain(maps)(y[:, rows]), x[:, rows], weights)
        else:
            error = distance(network.forward_chain(maps)(x[:, rows]), y[:, rows], weights)
        optimiser.zero_grad()
        (error / start + regularisation * network.penalty(maps)).sum().backward()
        optimiser.step()
        rates.step()
        if progress:
            progress((step + 1) / steps)
