"""Whether readings disagree with a grid that no history has corrected."""

import numpy as np

from gridinv.errors import listing
from gridinv.inference.estimate import Estimate, meters_of
from gridinv.inference.screening import Reason, some_rows
from gridinv.inference.statuses import FAILED
from gridinv.results.expected import by_power_flow

CALIBRATE = (
    "If the grid file or the meters may be wrong, let a day or more of readings correct them: "
    "gridinv train --history FILE --corrections FILE."
)
_FEWEST_JUDGED = 24
# They disagree if this share of the snapshots fail their tests, or pass only with a rejection,
_OFTEN = 0.5
# or if the tolerances mostly have to make up this many σ of some reading.
_STRAINED = 3.0


def misfit_notes(estimate: Estimate) -> list[str]:
    """A note with the remedy, or none."""
    params, solved = estimate.params, np.flatnonzero(estimate.status != FAILED)
    if params.calibration.edits or len(solved) < _FEWEST_JUDGED:
        return []
    rows, _, reasons = estimate.rejected
    failing = np.union1d(rows[reasons == Reason.OUTLIER], solved[~estimate.answer.fits[solved]])
    if len(failing) >= _OFTEN * len(solved):
        return [f"The readings disagree with the grid in most snapshots. {CALIBRATE}"]
    if params.priors.uncertainty is None:
        return []
    some = np.unique(some_rows(solved))
    off = meters_of(params, 0).unwrap(estimate.readings[some]) - by_power_flow(estimate, some)
    usual = np.abs(np.median(np.nan_to_num(off * estimate.used(some)), axis=0)) / params.stats.noise
    worst = [repr(params.sensors[k].name) for k in np.argsort(-usual) if usual[k] > _STRAINED]
    if not worst:
        return []
    return [
        f"The readings of {listing(worst, 3)} disagree with the grid as it is filed. Its "
        f"tolerances make up for that, at a cost in accuracy. {CALIBRATE}"
    ]
