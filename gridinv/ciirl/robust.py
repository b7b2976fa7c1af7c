"""A second, slower look at the samples that fail their tests.

Every state is reconsidered, since a bad reading misleads the clusters. A reading is struck out
only if some state without it has more evidence than any state with it, which is what tells a bad
sensor from a change of domain. This is least squares made robust by the largest normalised
residual, one reading at a time, over a whole batch.
"""

from dataclasses import dataclass

import numpy as np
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

    rows: np.ndarray
    struck: np.ndarray


def most_struck(readings: int) -> int:
    """How many of a sample's readings may be struck out."""
    return _MOST_STRUCK + readings // _READINGS_A_STRIKE


def strike_out(readings: Tensor, struck: np.ndarray) -> Tensor:
    return readings.masked_fill(torch.from_numpy(struck).to(readings.device), torch.nan)


def review(model: CIIRL, readings: Tensor, posterior: Posterior) -> Review:
    """Look again at the doubtful samples, and put the new answers into `posterior`."""
    rows = np.flatnonzero(posterior.sound.numpy(force=True) == 0)
    struck = np.zeros((len(rows), readings.shape[1]), dtype=bool)
    if not len(rows):
        return Review(rows, struck)
    active = np.arange(len(rows))
    listen, most = bool(posterior.message.shape[1]), most_struck(readings.shape[1])
    for left in range(most, -1, -1):
        if left < most and len(active):  # without its bad reading, a sample is mostly plain again
            answer = model(strike_out(readings[rows[active]], struck[active]), listen=listen)
            posterior.table[rows[active]] = answer.table
            active = active[answer.sound.numpy(force=True) == 0]
        if not len(active):
            break
        sample = model.prepare(strike_out(readings[rows[active]], struck[active]))
        tried, obvious = model.shortlist(sample)
        answer = model.do(sample, tried | model.propose(sample), exact=True, listen=listen)
        diverged = answer.evidence < DIVERGED
        wanted = (answer.pardon > answer.evidence) | diverged
        answer.fits.copy_((answer.fits * answer.settled).detach() * ~wanted)
        posterior.table[rows[active]] = answer.table
        strike = wanted.cpu().numpy() & (sample.gaps < readings.shape[1] - 1) & (left > 0)
        culprit = obvious.where(diverged, answer.culprit).long().cpu().numpy()
        active = active[strike]
        struck[active, culprit[strike]] = True
    return Review(rows, struck)
