"""Heavy tails for the causes that a reading gives directly.

Beyond `BURST` standard deviations such a cause is taken to be in a burst: its prior's mean moves to
the reading, at the cost of a Cauchy tail. A gross error has the same tail, so only the other
readings can tell the two apart. With the cause left free, they put it t of their own standard
deviations from the reading, and its prior's mean lies τ of those from it. Then

    log p(others | the reading is right) = −½ t²
    log p(others | it is wrong) = −½ ρ (τ − t)² + ½ log ρ

where ρ is the share of the others' variance in that of the others and the prior together.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

BURST = 4.0
# A test with less variance than this is rounding: no other reading bears on it.
_UNTESTED = 1e-12


@dataclass(frozen=True)
class Direct:
    """The readings that each give one cause.

    Attributes:
        readings: Their places.
        inputs: A row for each: the change in the decoder's inputs that it reads.
        burst, gross_error: The log odds against each.
    """

    readings: Tensor
    inputs: Tensor
    burst: float
    gross_error: float


class Tails:
    """In one state and regime. The arguments are in float64.

    Args:
        by_cause: A row for each direct reading: how all the readings move as it moves by one.
        causes: The same for what the decoder takes.
        spread: Each reading's, under the prior.
        heavy: How much more variance than its prior's any other cause may show.
    """

    def __init__(
        self,
        direct: Direct,
        by_cause: Tensor,
        causes: Tensor,
        precision: Tensor,
        spread: Tensor,
        heavy: float,
        like: Tensor,
    ) -> None:
        def keep(tensor: Tensor) -> Tensor:
            return tensor.to(like).contiguous()

        own, self._direct = direct.readings, direct
        select = torch.eye(len(precision), dtype=torch.float64)[:, own]
        weighted = by_cause @ precision
        along = weighted[torch.arange(len(own)), own] / (weighted * by_cause).sum(1)
        test, pulled = select - by_cause.T * along, precision[:, own] - weighted.T * along
        variance = (test * pulled).sum(0).clamp(min=_UNTESTED)
        from_noise = pulled.square().sum(0) / variance
        widened = 1 + heavy * (1 - from_noise) ** 2
        self._test = keep(test / (variance * widened).sqrt())
        self._reach = keep(spread[own] * (variance / widened).sqrt())
        self._share = 1 / (1 + self._reach.square())
        self.is_direct = keep(select.sum(1)) > 0
        self._scale, self._to_z = keep(select.sum(1) / spread), keep(select / spread[own])
        self._by_cause, self._causes = (keep(spread[own, None] * by) for by in (by_cause, causes))
        self._scatter = keep(select.T)

    def any_burst(self, r: Tensor) -> Tensor:
        return (r.masked_fill(r.isnan(), 0) * self._scale).square().amax(1) > BURST**2

    def distance(self, r: Tensor) -> Tensor:
        """z: of each direct reading from its prior's mean, in standard deviations. 0 in a gap."""
        return r.masked_fill(r.isnan(), 0) @ self._to_z

    def shifted(self, r: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The residuals from the shifted prior, what that adds to the causes, and what it costs."""
        burst = (z.detach().square() > BURST**2).to(r.dtype)
        shift, cost = z * burst, (self._cost(z.detach()) * burst).sum(1)
        return torch.addmm(r, shift, self._by_cause, alpha=-1), shift @ self._causes, cost

    def gross_error_odds(self, noise: Tensor, z: Tensor) -> Tensor:
        """The log odds of one in each direct reading, given E[noise], with a column a reading."""
        t, share = noise @ self._test, self._share
        by_others = 0.5 * (t.square() - share * (z * self._reach - t).square() + share.log())
        usual = (self._cost(z) - 0.5 * z.square()).clamp(min=0)
        return (by_others - usual + (self._direct.burst - self._direct.gross_error)) @ self._scatter

    def _cost(self, z: Tensor) -> Tensor:
        """The log of the Gaussian's peak over the tail's density."""
        tail = z.square().clamp(min=BURST**2) * (math.sqrt(2 / math.pi) / BURST)
        return self._direct.burst + tail.log()
