"""Which new voltmeters would settle whether some customers are within their limits."""

import numpy as np
from scipy.special import ndtr

from gridinv.model.result import Result
from gridinv.physics.arrays import Indices, Reals
from gridinv.priors.tolerances import Tolerances
from gridinv.report.drawing import BAND

_USUAL_NOISE_PU = 0.001
_MOST_CANDIDATES = 500


def settling_meters(result: Result, errors: Reals, std: Reals, excess: Reals) -> Indices:
    """For each customer, the one whose voltmeter would probably settle it, or −1 if none would.

    The voltmeter that settles the most is chosen first. It is as good as those that are there.

    Args:
        errors: (customers, samples). Joint samples of their errors, over `std`.
        excess: How far each estimate lies beyond its limit.
    """
    params = result.estimate.params
    stated = [sensor.std_dev for sensor in params.sensors if sensor.quantity.is_voltmeter]
    gain = Tolerances().voltmeter if params.priors.uncertainty else 0
    noise = np.hypot(np.median(stated) if stated else _USUAL_NOISE_PU, gain)
    own = std**2 / (std**2 + noise**2)
    candidates = np.argsort(-std, kind="stable")[:_MOST_CANDIDATES]
    explained = (errors[candidates] @ errors.T / errors.shape[1]) ** 2 * own[candidates, None]
    margin = np.abs(excess) / np.fmax(std, 1e-12)
    settles = _chance_settled(explained, margin)
    chosen = np.where(_chance_settled(own, margin) > 0.5, np.arange(len(std)), -1)
    open_ = np.ones(len(std), bool)
    while (worth := np.where(settles > 0.5, settles, 0) @ open_).max() > 1:
        these = open_ & (settles[worth.argmax()] > 0.5)
        chosen[these], open_[these] = candidates[worth.argmax()], False
    return chosen


def _chance_settled(explained: Reals, margin: Reals) -> Reals:
    """That the estimate ends up clear of the limit, once a reading explains this share of its
    variance. `margin` is its distance from the limit now, in standard deviations.
    """
    moves = np.sqrt(explained.clip(1e-12, 1))
    needed = BAND * np.sqrt(1 - moves**2)
    return ndtr((margin - needed) / moves) + ndtr((-margin - needed) / moves)
