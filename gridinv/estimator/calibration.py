"""Each sensor's real noise and bias, where a history of readings determines them.

Both work on linearised readings z = (y − y₀) @ slope + bias + noise, in units of the noise that
the sensors state, with the devices' estimated positions already taken off.
"""

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import Reals

# A sensor's noise shows only if these shares of its residual are noise, and its own noise,
_NOISE_SHARE, _OWN_SHARE = 0.6, 0.35
# and it is changed only by more than this factor, and by more than chance would.
_NOISE_STEP, _NOISE_SIGNIFICANCE = 1.4, 4.0
_NOISE_ROUNDS = 8
# Filled gaps make residuals look small, so a noise is lowered only below this share of them.
_FEW_GAPS = 0.03
# Residuals are taken as if the loads had this much more variance, so that they hold less of it.
_LOAD_DOUBT = 16.0
_MAD_TO_STD = 1.4826
# The standard error of a spread that is taken from the median, times √samples.
_MAD_ERROR = 1.17
# No average is trusted to less than this many σ: the grid's own data are not exact either.
FLOOR = 0.12
# What it takes, in nats, to believe in a bias; and in a tap that is never at its normal position.
_BIAS_COST, _TAP_COST = 10.0, 4.0
_MOST_BIASED = 1 / 3


def robust_spread(values: Reals) -> Reals:
    """The standard deviation of each column, unmoved by gross errors."""
    return _MAD_TO_STD * np.nanmedian(np.abs(values - np.nanmedian(values, axis=0)), axis=0)


def real_noise(z: Reals, given: Reals, loads: Reals) -> Reals:
    """Each sensor's noise over the noise it states.

    Args:
        z: With each gap filled by its expected value.
        given: 1 where a reading was given, else NaN.
        loads: The covariance that the loads cause in z.
    """
    noise, shows = np.ones(z.shape[1]), None
    for _ in range(_NOISE_ROUNDS):
        weight = linalg.inv(_LOAD_DOUBT * loads + np.diag(noise**2))
        from_noise, from_loads = weight**2 @ noise**2, (weight @ loads * weight).sum(1)
        own, total = (weight.diagonal() * noise) ** 2, from_noise + from_loads
        if shows is None:
            shows = (from_noise > _NOISE_SHARE * total) & (own > _OWN_SHARE * total)
        surplus = robust_spread(z @ weight * given) ** 2 - total
        noise = np.where(shows, noise * np.sqrt((1 + surplus / from_noise).clip(0.5, 4)), 1)
    chance = _NOISE_SIGNIFICANCE * _MAD_ERROR / np.sqrt(np.nansum(given, axis=0).clip(1))
    step = np.log(_NOISE_STEP) * np.where(noise < 1, 2, 1)  # trusting a sensor more takes more
    noise = noise.clip(min=0 if np.isnan(given).mean() < _FEW_GAPS else 1)
    return np.where(np.abs(np.log(noise)) > np.maximum(step, chance), noise, 1)


def real_bias(mean: Reals, covariance: Reals, by_device: Reals, usual: Reals) -> Reals:
    """The fewest biases that explain the average of z.

    A bias behind a regulator looks like a tap that has moved, unless it is no whole number of
    steps. So the taps may shift too, and a tap that is then at its normal position is preferred.

    Args:
        covariance: Of that average if no sensor were biased.
        by_device: The slope of z with each device's position.
        usual: The whole number of steps from normal at which each device was mostly estimated.
    """
    precision = linalg.inv(covariance)
    unit = np.eye(len(usual))
    biased: list[int] = []
    shift = np.zeros(len(usual))

    def fit(chosen: list[int], moved: Reals) -> tuple[float, Reals, int]:
        """The cost, the biases, and the sensor that stands out most among the others."""
        r = mean - moved @ by_device
        gain = linalg.solve(precision[np.ix_(chosen, chosen)], precision[chosen], assume_a="pos")
        bias = np.zeros_like(r)
        bias[chosen] = gain @ r
        pull = precision @ (r - bias)
        left = precision.diagonal() - (precision[chosen] * gain).sum(0)
        priors = _BIAS_COST * len(chosen) + _TAP_COST * np.count_nonzero(usual + moved)
        standing = np.where(left > 1e-9 * precision.diagonal(), pull**2 / left.clip(1e-300), 0)
        return 0.5 * pull @ (r - bias) + priors, bias, int(standing.argmax())

    while True:
        moves = [shift, *(shift + unit), *(shift - unit), *(shift - unit * (usual + shift))]
        options = [(biased, moved) for moved in moves]
        if len(biased) < _MOST_BIASED * len(mean):
            options += [(sorted({*biased, fit(biased, moved)[2]}), moved) for moved in moves]
        options += [([k for k in biased if k != gone], shift) for gone in biased]
        best = int(np.argmin([round(fit(*option)[0], 6) for option in options]))
        if best == 0:
            return fit(biased, shift)[1]
        biased, shift = options[best]
