"""Loads change little from one snapshot to the next, so an outage shows as a step further up."""

from functools import cached_property

import numpy as np

from gridinv.inference.scorer import Scorer
from gridinv.physics.arrays import Flags, Indices, Reals

# The load that an outage cuts is known to this share.
_LOAD_CUT = 0.25
# The degrees of freedom of a step's Student's t.
_TAILS = 4
# A step of this many usual ones is worth looking into.
_SUDDEN = 5.0
_TYPICAL_STEPS = 500


class FlowSteps:
    """The steps of the feeder meters' readings, in a batch that is in time order."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._sensors = scorer, scorer.observed.sensors

    @cached_property
    def _power(self) -> Reals:
        """Each load's, as the leaders have it."""
        layout = self._scorer.params.grid.layout
        power = np.full((len(self._scorer.rows), layout.p.stop), np.nan)
        for _, rows, answer in self._scorer.answers(self._scorer.rows):
            power[rows] = answer.targets[:, -layout.size :][:, layout.p]
        return power

    def sudden(self, meters: list[Indices]) -> Reals:
        """(snapshots − 1, meters): each step of a flow's size over its usual one, if sudden."""
        starts = np.cumsum([0, *map(len, meters[:-1])])
        read = np.add.reduceat(self._scorer.batch.values[:, np.concatenate(meters)], starts, axis=1)
        steps = np.nan_to_num(np.diff(np.abs(read), axis=0), copy=False)
        usual = _usual(steps)
        return np.divide(
            steps, usual, out=np.zeros(steps.shape), where=abs(steps) > _SUDDEN * usual
        )

    def log_odds(
        self, meter: Indices, below: Indices, dead: Flags, on: Indices, off: Indices
    ) -> Reals:
        """That the `dead` loads have a supply in the rows `on`, and none in their neighbours `off`.

        Args:
            below: The loads that are downstream of the meter.
        """
        read, drawn = self._scorer.batch.values[:, meter].sum(1), self._power[:, below].sum(1)
        both = ~np.isnan(read + drawn)
        total = read * (drawn[both] @ read[both]) / (read[both] @ read[both] + 1e-30)  # as a power
        usual = _usual(np.diff(total[both])) if both.sum() > 1 else np.nan
        fall, cut = total[on] - total[off], self._power[on][:, dead].sum(1)
        return _student(fall - cut, np.hypot(usual, _LOAD_CUT * cut)) - _student(fall, usual)


def _usual(steps: Reals) -> Reals:
    """Their standard deviation, but for the largest. Held values would make a median too small."""
    some = np.abs(steps[:: 1 + len(steps) // _TYPICAL_STEPS])
    return np.quantile(some, 0.8, axis=0) / 1.3 + 1e-12


def _student(value: Reals, scale: Reals | float) -> Reals:
    """The log density, up to a constant."""
    return -(_TAILS + 1) / 2 * np.log1p((value / scale) ** 2 / _TAILS) - np.log(scale)
