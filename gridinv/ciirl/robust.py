"""A second, slower look at the samples that fail their tests.

Every state is reconsidered, since a bad reading misleads the clusters. A reading is struck out
only if some state without it has more evidence than any state with it, which is what tells a bad
sensor from a change of domain. This is least squares made robust by the largest normalised
residual, one reading at a time, over a whole batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.posterior import DIVERGED, Posterior

# Given leave to strike out enough readings, any domain fits. So at most this many go,
_MOST_STRUCK = 2
# and one more for each so many readings.
_READINGS_A_STRIKE = 40


@dataclass(frozen=True)
class Review:
    """The samples that had a second look, and the readings struck out, (rows, readings)."""

    rows: Tensor
    struck: Tensor


def most_struck(readings: int) -> int:
    """How many of a sample's readings may be struck out."""
    return _MOST_STRUCK + readings // _READINGS_A_STRIKE


def review(model: CIIRL, readings: Tensor, posterior: Posterior) -> Review:
    """Look again at the doubtful samples, and put the new answers into `posterior`."""
    sound = posterior.fits & posterior.settled & (posterior.pardon < posterior.evidence)
    if len(model.regime_prior) > 1:  # the widest regime can swallow a gross error
        sound &= posterior.regime != model.widest
    rows = (~sound).nonzero()[:, 0]
    struck = sound.new_zeros(len(rows), readings.shape[1])
    active = torch.arange(len(rows), device=rows.device)
    most = most_struck(readings.shape[1])
    for strikes in range(most + 1):
        if not len(active):
            break
        sample = model.prepare(readings[rows[active]].masked_fill(struck[active], torch.nan))
        tried, obvious = model.shortlist(sample)
        tried |= model.propose(sample)
        answer = model.do(sample, tried, exact=True, listen=bool(posterior.message.shape[1]))
        diverged = answer.evidence < DIVERGED
        strike = (answer.pardon > answer.evidence) | diverged
        answer.fits &= answer.settled & ~strike
        posterior[rows[active]] = answer
        if sample.missing is not None:
            strike &= (~sample.missing).sum(1) > 1
        culprit = obvious.where(diverged, answer.culprit)[strike]
        active = active[strike]
        if strikes < most:
            struck[active, culprit] = True
    return Review(rows, struck)
