"""What CIIRL needs of the invariant decoder p(X | Zc, Zs).

Zc ~ N(0, I) is the invariant code. Zs has three parts:

    a state, one of several structures of the system;
    a regime, which says how Zc maps to the causes of the readings;
    settings, whole numbers that are 0 when all is normal.

Readings are scaled so that their noise is standard normal. Tensors have a row a sample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gridinv.ciirl.tails import Direct


@dataclass(frozen=True)
class Effect:
    """Derivatives of the three things that the latent variables decide.

    Attributes:
        readings: X without noise.
        causes: What `Decoder.decode` takes. They are exactly linear in Zc and the settings.
        targets: Y, what is to be estimated.
    """

    readings: Tensor
    causes: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Tangent:
    """The decoder to first order about Zc = 0 and normal settings, in float64.

    Attributes:
        readings, causes: Their values there.
        factor: The decoder's inputs move by Zc @ factor. It may be sparse.
        by_input: The readings' derivatives, a row for each of those inputs.
        cause_change, target_change: The change in the causes, and in the targets, for rows of
            changes in the inputs. On a large system their matrices would not fit in memory.
        by_setting: A row for each setting.
        extra_variance: The variance of the targets over whatever else the state stands for.
        additive: So many of the last elements of Zc are the last inputs, and only add their
            effect to the readings and the targets. The decoder knows nothing of them.
    """

    readings: Tensor
    causes: Tensor
    factor: Tensor
    by_input: Tensor
    cause_change: Callable[[Tensor], Tensor]
    target_change: Callable[[Tensor], Tensor]
    by_setting: Effect
    extra_variance: Tensor | float = 0.0
    additive: int = 0
    direct: Direct | None = None


class Decoder(Protocol):
    """One mechanism that turns causes into readings and targets, in every domain.

    A decoder may itself be an iteration. Its `memory` lets each call start from the last.
    `decode` and `finish` are traced, so they keep to what `jit.operations` knows.

    Attributes:
        widths: How many targets there are, and how many of the first of them need a variance.
    """

    widths: tuple[int, int]

    def tangent(self, state: int, regime: int) -> Tangent: ...

    def sketch(self, state: int, regime: int) -> tuple[Tensor, Tensor, Tensor]:
        """A rough `tangent` of the readings alone: their values, by code and by setting."""

    def decode(
        self, state: int, causes: Tensor, memory: Tensor | None, exact: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The readings and the memory. With `exact`, repeated calls converge fully."""

    def finish(self, state: int, causes: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The readings and the targets."""


class Shifted:
    """A decoder for samples whose priors are each shifted by a known amount, as by a forecast.

    Args:
        offset: For each sample, what the shift adds to the readings to first order, which has been
            taken off them, and then what it adds to the causes.
    """

    def __init__(self, decoder: Decoder, offset: Tensor, readings: int) -> None:
        self._decoder, self._readings, self._causes = (
            decoder,
            offset[:, :readings],
            offset[:, readings:],
        )

    def decode(
        self, state: int, causes: Tensor, memory: Tensor | None, exact: bool
    ) -> tuple[Tensor, Tensor | None]:
        readings, memory = self._decoder.decode(state, causes + self._causes, memory, exact)
        return readings - self._readings, memory

    def finish(self, state: int, causes: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        readings, targets = self._decoder.finish(state, causes + self._causes, memory)
        return readings - self._readings, targets
