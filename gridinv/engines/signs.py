"""Finding columns of power readings whose sign is flipped.

Reverse flow is real, so a negative reading proves nothing. A column is flipped if nearly every
snapshot is better explained with its sign restored, whichever switching state is allowed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridinv.ciirl.batching.sample import Sample
from gridinv.ciirl.model import CIIRL

# The share of the snapshots that must agree.
_NEARLY_ALL = 0.85
# A typical snapshot gains this much log evidence when no pattern of loads can explain the sign.
_CERTAIN = 8.0
# A reading has a sign only if it is this many σ from zero.
_SIGNIFICANT = 2.0
# A flow has a usual direction only if its mean is this many standard deviations from zero.
_ONE_WAY = 1.5
_MOST_TRIED_SINGLY = 48


def flipped_signs(ciirl: CIIRL, readings: Tensor, kinds: Sequence[str]) -> tuple[list[int], bool]:
    """The columns that seem flipped in a few dozen scaled readings, and whether that is certain.

    Args:
        kinds: The `measurement_type` of each column.
    """
    active, reactive = (readings.new_tensor([k == kind for k in kinds]) > 0 for kind in "pq")
    left = (_against(ciirl, readings, 0) > 0.5) & (active | reactive)
    if not left.any():
        return [], False
    found, certain = _better_restored(ciirl, readings, left)
    if not certain:
        # Generation that nobody listed can explain any reverse flow, but seldom at every hour.
        state = int(_evidence(ciirl, readings).argmax(0).bincount().argmax())
        found |= left & active & (_against(ciirl, readings, state) == 1)
        normal = ciirl.regimes(0)
        found &= normal.usual.abs() > _ONE_WAY * normal.usual_spread
    return found.nonzero()[:, 0].tolist(), certain


def _against(ciirl: CIIRL, readings: Tensor, state: int) -> Tensor:
    """The share of each column's readings that go against the usual flow in a state."""
    against = readings * ciirl.regimes(state).usual.sign() < -_SIGNIFICANT
    return against.sum(0) / (~readings.isnan()).sum(0)


def _evidence(ciirl: CIIRL, readings: Tensor) -> Tensor:
    """The log evidence (states, snapshots)."""
    return ciirl.linear_evidence(Sample.of(ciirl.runner.for_batch(readings), readings))[:, :, 0].T


def _better_restored(ciirl: CIIRL, readings: Tensor, left: Tensor) -> tuple[Tensor, bool]:
    """The columns among `left` to negate, one at a time or all at once, and if that is certain."""
    found, certain = torch.zeros_like(left), True
    while left.any():
        columns = left.nonzero()[:_MOST_TRIED_SINGLY, 0]
        singly = torch.nn.functional.one_hot(columns, len(left)).bool()
        trials = torch.cat([torch.zeros_like(left)[None], singly, left[None]]) | found
        restored = readings.where(~trials[:, None], -readings).flatten(0, 1)
        evidence = _evidence(ciirl, restored).amax(0).view(len(trials), -1)
        gain = evidence[1:] - evidence[0]
        gain = gain.where(gain.abs() > 1e-3, torch.nan)  # the column is missing in that snapshot
        agreed = (gain > 0).sum(1) >= _NEARLY_ALL * (~gain.isnan()).sum(1)
        typical = gain.nanmedian(1).values.nan_to_num(0) * agreed
        best = int(typical.argmax())
        if typical[best] <= 0 or (found.any() and typical[best] < _CERTAIN):
            break
        found, certain = trials[best + 1], certain and bool(typical[best] >= _CERTAIN)
        left = left & ~found
    return found, certain and bool(found.any())
