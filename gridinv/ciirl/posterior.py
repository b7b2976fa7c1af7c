"""p(Y | X): the answers under each do(Zs), mixed by their evidence."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

IMPOSSIBLE = -1e30
"""The log evidence of what cannot be. It is finite, so that differences stay numbers."""
DIVERGED = -1e20
"""A sample with less evidence than this has no answer."""


@dataclass
class Posterior:
    """A row a sample. With one value of Zs tried, it is p(Y | X, do(Zs)).

    Attributes:
        mean, variance: Of the targets.
        settings: The probability of each value of each setting, laid out as in `Settings`.
        evidence: log Σ p(X, Zs) over the values of Zs that were tried, up to a constant.
        states: The same for each state, (samples, states).
        best: The largest term of that sum. The attributes below belong to it.
        state, regime: Its Zs.
        message: If asked for, the likelihood of each value of each setting.
        fits: The readings pass the χ² tests.
        settled: The last correction was small, so more passes would not change the answer.
        pardon: The largest evidence that any term would have with one reading struck out,
        culprit: and which reading that is.
    """

    mean: Tensor
    variance: Tensor
    settings: Tensor
    evidence: Tensor
    states: Tensor
    best: Tensor
    state: Tensor
    regime: Tensor
    message: Tensor
    fits: Tensor
    settled: Tensor
    pardon: Tensor
    culprit: Tensor

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, rows: Tensor) -> "Posterior":
        return Posterior(*(tensor[rows] for tensor in vars(self).values()))

    def __setitem__(self, rows: Tensor, part: "Posterior") -> None:
        for name, tensor in vars(self).items():
            tensor.index_copy_(0, rows, getattr(part, name))

    def empty(self, count: int) -> "Posterior":
        """Room for `count` samples like these."""
        return Posterior(*(_empty(count, getattr(self, field.name)) for field in fields(self)))

    def absorb(self, rows: Tensor, part: "Posterior", seen: Tensor) -> None:
        """Take in the answer for `rows` under one more Zs. Those `seen` have an answer already."""
        if not seen.any():
            self[rows] = part
            return
        self[rows[~seen]] = part[~seen]
        self[rows[seen]] = self[rows[seen]].mix(part[seen])

    def weigh(self, evidence: Tensor, state: int) -> None:
        """Replace the evidence of the answer under one state."""
        self.evidence = self.best = self.states[:, state] = evidence

    def mix(self, other: "Posterior") -> "Posterior":
        """The mixture of two posteriors of the same samples under different Zs."""
        share = torch.sigmoid(other.evidence - self.evidence)[:, None]
        apart = (other.mean - self.mean)[:, : self.variance.shape[1]]
        better, excused = other.best > self.best, other.pardon > self.pardon
        return Posterior(
            mean=self.mean.lerp(other.mean, share),
            variance=self.variance.lerp(other.variance, share) + share * (1 - share) * apart**2,
            settings=self.settings.lerp(other.settings, share),
            evidence=self.evidence.logaddexp(other.evidence),
            states=self.states.logaddexp(other.states),
            best=self.best.maximum(other.best),
            state=other.state.where(better, self.state),
            regime=other.regime.where(better, self.regime),
            message=other.message.where(better[:, None], self.message),
            fits=other.fits.where(better, self.fits),
            settled=other.settled.where(better, self.settled),
            pardon=self.pardon.maximum(other.pardon),
            culprit=other.culprit.where(excused, self.culprit),
        )


def _empty(count: int, like: Tensor) -> Tensor:
    shape = (count, *like.shape[1:])
    if like.is_cpu:  # numpy asks for huge pages, which makes the first write several times faster
        return torch.from_numpy(np.empty(shape, like.detach().numpy().dtype))
    return like.new_empty(shape)
