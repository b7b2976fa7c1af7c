"""Affine maps and leaky ReLUs in turn: what a DipDNN and its inverse come down to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import prelu

from gridinv.errors import OptionError


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps h ← g(W h + b), or h ← W g(h) + b if `bend_first`. Each is two torch calls.

    g is a leaky ReLU with a slope for each coordinate. Samples run along the last axis inside the
    chain, where the kernels vectorise best.

    Attributes:
        steps: W (networks, width, width), b (networks, width, 1) and slopes (networks · width,).
    """

    steps: tuple[tuple[Tensor, Tensor, Tensor], ...]
    bend_first: bool

    @classmethod
    def of(cls, weights: Tensor, biases: Tensor, slopes: Tensor, *, bend_first: bool) -> "Chain":
        """Chain weights (steps, networks, width, width) and the rest (steps, networks, width)."""
        steps = zip(weights, biases[..., None], slopes.flatten(1), strict=True)
        return cls(tuple(steps), bend_first)

    def __call__(self, values: Tensor) -> Tensor:
        """Map (*, width), or (networks, *, width) if there are several networks."""
        networks, width, _ = self.steps[0][0].shape
        h = as_rows(values, networks, width).mT.contiguous()
        for weight, bias, slopes in self.steps:
            if self.bend_first:
                h = torch.baddbmm(bias, weight, _bend(h, slopes))
            else:
                h = _bend(torch.baddbmm(bias, weight, h), slopes)
        return h.mT.reshape(values.shape)

    def frozen(self, dtype: torch.dtype, device: torch.device | str) -> "Chain":
        """A copy with constant weights. It stays differentiable in its input."""
        steps = (
            [part.detach().to(device, dtype, copy=True).contiguous() for part in step]
            for step in self.steps
        )
        return Chain(tuple((w, b, s) for w, b, s in steps), self.bend_first)


def as_rows(values: Tensor, networks: int, width: int) -> Tensor:
    """Reshape (*, width), or (networks, *, width), to (networks, rows, width)."""
    shape = tuple(values.shape)
    if shape[-1:] != (width,) or (networks > 1 and shape[:-1][:1] != (networks,)):
        expected = f"({networks}, ..., {width})" if networks > 1 else f"(..., {width})"
        raise OptionError(f"The network takes the shape {expected}, not {shape}.")
    return values.reshape(networks, values.numel() // (networks * width), width)


def _bend(h: Tensor, slopes: Tensor) -> Tensor:
    if len(h) == 1:
        return prelu(h, slopes)
    return prelu(h.view(1, len(slopes), h.shape[-1]), slopes).view(h.shape)
