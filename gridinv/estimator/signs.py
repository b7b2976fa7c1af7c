"""Finding columns of power readings whose sign is flipped.

Reverse flow is real, so a negative reading proves nothing. A column is flipped if nearly every
snapshot is better explained with its sign restored, whichever switching state is allowed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.sample import Sample

# The share of the snapshots that must agree.
_NEARLY_ALL = 0.85
# A typical snapshot gains this much log evidence when no pattern of loads can explain the sign.
_CERTAIN = 8.0
# A reading has a sign only if it is this many σ from zero.
_SIGNIFICANT = 2.0
# A flow has a usual direction only if its mean is this many standard deviations from zero.
_ONE_WAY = 1.5
_MOST_TRIED_SINGLY = 48


def flipped_signs(ciirl: CIIRL, readings: Tensor, signed: Sequence[bool]) -> tuple[list[int], bool]:
    """The columns that seem flipped in a few dozen scaled readings, and whether that is certain."""
    usual = ciirl.regimes(0).usual
    against = (readings * usual.sign() < -_SIGNIFICANT).sum(0) / (~readings.isnan()).sum(0)
    left = (against > 0.5) & torch.tensor(signed, device=readings.device)
    found, certain = torch.zeros_like(left), True
    while left.any():
        columns = left.nonzero()[:_MOST_TRIED_SINGLY, 0]
        singly = torch.nn.functional.one_hot(columns, len(left)).bool()
        trials = torch.cat([torch.zeros_like(left)[None], singly, left[None]]) | found
        sample = Sample.of(readings.where(~trials[:, None], -readings).flatten(0, 1))
        looks = [ciirl.glance(sample, state)[:, 0] for state in range(len(ciirl.state_prior))]
        evidence = torch.stack(looks).amax(0).view(len(trials), -1)
        gain = evidence[1:] - evidence[0]
        gain = gain.where(gain.abs() > 1e-3, torch.nan)  # the column is missing in that snapshot
        agreed = (gain > 0).sum(1) >= _NEARLY_ALL * (~gain.isnan()).sum(1)
        typical = gain.nanmedian(1).values.nan_to_num(0) * agreed
        best = int(typical.argmax())
        if typical[best] <= 0 or (found.any() and typical[best] < _CERTAIN):
            break
        found, certain = trials[best + 1], certain and bool(typical[best] >= _CERTAIN)
        left &= ~found
    if not certain:
        found &= usual.abs() > _ONE_WAY * ciirl.regimes(0).usual_spread
    return found.nonzero()[:, 0].tolist(), certain
