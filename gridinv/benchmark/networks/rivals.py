"""The networks that DipDNN is compared with.

Each has `depth` blocks with one hidden layer as wide as its input, and starts as the identity, as
DipDNN does. Each maps (*, width) to (*, width).
"""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor, nn
from torch.linalg import matrix_norm
from torch.nn.functional import leaky_relu, linear

from gridinv.dipdnn.training import BATCH, Map, Pairs, descend

# The most that an i-ResNet block may stretch. Below 1, the block is invertible.
_CONTRACTION = 0.9
# Fixed-point steps that invert a block: a few in training, and up to rounding afterwards.
_TRAINING_STEPS, _MOST_STEPS = 3, 400


class _Block(nn.Module):
    """x → W₂ g(W₁ x + b₁) + b₂, where W₂ and b₂ start at zero."""

    def __init__(self, inputs: int, hidden: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(hidden, inputs, generator=generator) / inputs**0.5)
        self.knots = nn.Parameter(torch.randn(hidden, generator=generator))
        self.second = nn.Parameter(torch.zeros(outputs, hidden))
        self.offset = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, shrink: Tensor | None = None) -> Tensor:
        second = self.second if shrink is None else shrink * self.second
        return linear(leaky_relu(linear(x, self.first, self.knots)), second, self.offset)


def _blocks(width: int, depth: int, generator: torch.Generator) -> nn.ModuleList:
    return nn.ModuleList(_Block(width, width, width, generator) for _ in range(depth))


def _residual(blocks: nn.ModuleList, x: Tensor) -> Tensor:
    for block in blocks:
        x = x + block(x)
    return x


class Rival(nn.Module, ABC):
    """A map f⁻¹, and f as `forward` if it is `two_way`. It is trained just as DipDNN is."""

    two_way = True

    @abstractmethod
    def __init__(self, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__()

    @abstractmethod
    def inverse(self, y: Tensor) -> Tensor: ...

    def bound(self) -> float | None:
        """A certified bi-Lipschitz bound, if the method has one."""
        return None

    def objective(self, pairs: Pairs, rows: Tensor, forward: bool) -> Tensor:
        forward = forward and self.two_way
        return pairs.error(self if forward else self.inverse, rows, forward)

    def fit(self, pairs: Pairs, *, steps: int, rate: float, seed: int) -> None:
        inner = {name for name, _ in self.named_parameters() if name.endswith(("first", "knots"))}
        groups = [
            {"params": [w for name, w in self.named_parameters() if name in inner], "lr": rate},
            {
                "params": [w for name, w in self.named_parameters() if name not in inner],
                "lr": rate * pairs.pace,
            },
        ]
        descend(groups, partial(self.objective, pairs), pairs, steps=steps, batch=BATCH, seed=seed)
        self.eval()


class Plain(Rival):
    """An ordinary network with skip connections, from y straight to x. It has no forward map."""

    two_way = False

    def __init__(self, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__(width, depth, generator)
        self.decoder = _blocks(width, depth, generator)

    def inverse(self, y: Tensor) -> Tensor:
        return _residual(self.decoder, y)


class Autoencoder(Plain):
    """A second such network for f, which only a reconstruction loss ties to the first."""

    two_way = True

    def __init__(self, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__(width, depth, generator)
        self.encoder = _blocks(width, depth, generator)

    def forward(self, x: Tensor) -> Tensor:
        return _residual(self.encoder, x)

    def objective(self, pairs: Pairs, rows: Tensor, forward: bool) -> Tensor:
        error = super().objective(pairs, rows, forward)
        if not forward:
            return error
        x = pairs.x[:, rows]
        return error + pairs.distance(self.inverse(self(x)), x) / pairs.start


class Nice(Rival):
    """Additive couplings between the even and the odd coordinates in turn, then a scaling."""

    def __init__(self, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__(width, depth, generator)
        halves = ((width + 1) // 2, width // 2)
        self.couplings = nn.ModuleList(
            _Block(halves[k % 2], width, halves[1 - k % 2], generator) for k in range(depth)
        )
        self.log_scale = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self._couple(x, range(len(self.couplings)), 1) * self.log_scale.exp()

    def inverse(self, y: Tensor) -> Tensor:
        return self._couple(y / self.log_scale.exp(), range(len(self.couplings))[::-1], -1)

    def _couple(self, values: Tensor, order: range, sign: int) -> Tensor:
        halves = [values[..., 0::2].contiguous(), values[..., 1::2].contiguous()]
        for k in order:
            halves[1 - k % 2] = halves[1 - k % 2].add(self.couplings[k](halves[k % 2]), alpha=sign)
        joined = torch.empty_like(values)
        joined[..., 0::2], joined[..., 1::2] = halves
        return joined


class IResNet(Rival):
    """Blocks x + g(x) in which g is a contraction, undone by the iteration x ← y − g(x)."""

    def __init__(self, width: int, depth: int, generator: torch.Generator) -> None:
        super().__init__(width, depth, generator)
        self.blocks = _blocks(width, depth, generator)

    def _stretch(self) -> Tensor:
        """‖W₁‖ ‖W₂‖ of each block, before it is held to a contraction."""
        weights: list[Tensor] = [w for w in self.parameters() if w.dim() == 2]
        return matrix_norm(torch.stack(weights), 2).view(-1, 2).prod(1)

    def _contractions(self) -> list[Map]:
        shrinks = _CONTRACTION / self._stretch().clamp_min(_CONTRACTION)
        return [partial(block, shrink=s) for block, s in zip(self.blocks, shrinks, strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        for g in self._contractions():
            x = x + g(x)
        return x

    def inverse(self, y: Tensor) -> Tensor:
        for g in reversed(self._contractions()):
            y = y - g(self._fixed_point(g, y))  # the gradient takes the last step alone
        return y

    @torch.no_grad()
    def _fixed_point(self, g: Map, y: Tensor) -> Tensor:
        x, rounding = y, torch.finfo(y.dtype).eps * y.abs().max()
        for _ in range(_TRAINING_STEPS if self.training else _MOST_STEPS):
            before, x = x, y - g(x)
            if not self.training and (x - before).abs().max() <= 2 * rounding:
                break
        return x

    def bound(self) -> float:
        stretch = self._stretch().detach().clamp_max(_CONTRACTION)
        return float(((1 + stretch) / (1 - stretch)).prod())
