"""The bad-data pass: a slower estimate of the samples that fail their tests.

Every state is reconsidered, since a bad reading misleads the clusters. A reading is rejected
only if some state without it has more evidence than any state with it, which is what tells a bad
sensor from a change of domain. This is least squares made robust by the largest normalised
residual, one reading at a time, over a whole batch.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from gridinv.bad_data import reject_bad_data
from gridinv.ciirl.batching.sample import MOST_GAPS_UNSEEN
from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.posterior import DIVERGED, Posterior


@dataclass(frozen=True)
class BadData:
    """What a bad-data pass found.

    Attributes:
        rows: The samples that it took. All of them, if the host may not wait for the GPU.
        rejected: The readings rejected, (rows, readings).
    """

    rows: Tensor
    rejected: Tensor


def bad_data_pass(
    model: CIIRL,
    readings: Tensor,
    posterior: Posterior,
    exact: bool = False,
    offset: Tensor | None = None,
) -> BadData | None:
    """Estimate the doubtful samples again, and update `posterior`.

    With `exact`, a single pass is never enough.
    """
    runner, count = model.runner, readings.shape[1]
    if runner.waits and posterior.sound.all():
        return None
    active = posterior.sound == 0
    rows = runner.narrow(active)
    answer, batch = posterior, readings
    if runner.waits:
        answer = Posterior(posterior.table[rows], posterior.columns)
        readings, active = readings[rows], active[rows]
        offset = None if offset is None else offset[rows]
    to_smooth, rounds = bool(posterior.message.shape[1]), itertools.count()
    most_gaps = count - 1 if runner.waits else min(count - 1, MOST_GAPS_UNSEEN)

    def any_of(mask: Tensor) -> bool:
        return runner.may_exceed(mask, 0)

    def estimate(active: Tensor, rejected: Tensor) -> tuple[Tensor, Tensor]:
        sample = model.prepare(readings.masked_fill(rejected, torch.nan), active, batch, offset)
        proposed = model.propose(sample)
        if next(rounds) and not exact:  # without its bad reading, a sample is mostly plain again
            model.do(sample, model.sift(sample, proposed), to_smooth=to_smooth, into=answer)
            active = active & (answer.sound == 0)
            if not any_of(active):
                return active, answer.outlier
            sample = sample.only(active)
        tried, obvious = model.shortlist(sample)
        model.do(sample, tried | proposed, exact=True, to_smooth=to_smooth, into=answer)
        diverged = answer.evidence < DIVERGED
        outlying = active & ((answer.without_outlier > answer.evidence) | diverged)
        answer.fits.masked_fill_(outlying | (active & (answer.settled == 0)), 0)
        room = (0 if sample.gaps is None else sample.gaps) < most_gaps
        return outlying & room, obvious.where(diverged, answer.outlier)

    columns = torch.arange(count, device=readings.device)
    rejected = reject_bad_data(estimate, active, columns, any_of=any_of)
    if runner.waits:
        posterior.table[rows] = answer.table
    return BadData(rows, rejected)
