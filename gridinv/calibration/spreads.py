"""How much each latent load, and each meter's noise, really varies: variance components.

The covariance of the residuals is taken to be a fixed part plus Σ s² aaᵀ over the causes a, each
with a scale s. A cause's log variance is its class's plus its own, and both have a Gaussian prior.
So a load that no meter tells apart follows the loads that can be told apart.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from gridinv.calibration.gaps import inverse
from gridinv.calibration.inputs import Kinship
from gridinv.physics.arrays import Reals

# The prior standard deviation of a log variance: of a class, and of one cause about its class.
_CLASS, _OWN = 2.5, 1.5
# The same for the noise, which keeps to what is stated wherever a load could explain it too.
_NOISE_CLASS, _NOISE_OWN = 0.15, 0.4
# Snapshots follow each other closely, so they count as no more independent ones than this.
_MOST_SAMPLES = 400
_LONGEST_STEP = 2.5
# No meter is taken to be better than this share of the noise that it states.
_QUIETEST = 0.1


class Spreads:
    """The scales of some causes and then of each check's noise.

    Args:
        kinship: Of each of those.
        earlier: What to start from.
    """

    def __init__(self, kinship: Sequence[Kinship], checks: int, earlier: "Spreads | None") -> None:
        (classes, class_keys), (owners, own_keys) = (
            pd.factorize(pd.Series(own)) for own in zip(*kinship, strict=True)
        )
        self._owners, self._causes = owners, len(classes) - checks
        first = np.unique(owners, return_index=True)[1]
        self._classes, noise = classes[first], first >= self._causes
        self._class_spread = np.where(np.bincount(self._classes, noise) > 0, _NOISE_CLASS, _CLASS)
        self._own_spread = np.where(noise, _NOISE_OWN, _OWN)
        self._keys = [("class", key) for key in class_keys], [("own", key) for key in own_keys]
        start = earlier._logarithms() if earlier else {}
        self._shared, self._own = (np.array([start.get(k, 0.0) for k in own]) for own in self._keys)

    def _logarithms(self) -> dict[Hashable, float]:
        keys = self._keys[0] + self._keys[1]
        return dict(zip(keys, [*self._shared, *self._own], strict=True))

    @property
    def causes(self) -> Reals:
        return self._scales[: self._causes]

    @property
    def noise(self) -> Reals:
        return self._scales[self._causes :].clip(min=_QUIETEST)

    @property
    def _scales(self) -> Reals:
        return np.exp(0.5 * (self._shared[self._classes] + self._own))[self._owners]

    def covariance(self, root: Reals, fixed: Reals) -> Reals:
        """`root` is the causes' effects at a scale of 1, (causes, checks)."""
        scaled = root * self.causes[:, None]
        return scaled.T @ scaled + fixed + np.diag(self.noise**2)

    def fit(self, root: Reals, fixed: Reals, scatter: Reals, samples: int, steps: int) -> None:
        """Climb the posterior.

        A cause's row of the Fisher matrix adds up to its `expected`, so steps of this size can all
        be taken at once.
        """
        half, classes = min(samples, _MOST_SAMPLES) / 2, self._classes
        for step in range(steps):
            scaled, noise = root * self.causes[:, None], self.noise
            weight = inverse(self.covariance(root, fixed))
            seen = np.vstack([scaled @ weight, noise[:, None] * weight])
            found = (seen @ scatter * seen).sum(1).clip(min=0)
            expected = np.append((seen[: len(root)] * scaled).sum(1), noise**2 * weight.diagonal())
            found, expected = (
                half * np.bincount(self._owners, own + 1e-12) for own in (found, expected)
            )
            if step % 3 == 0:
                each = np.eye(len(self._shared))[classes]
                self._shared += _step(
                    found @ each, expected @ each, self._shared, self._class_spread
                )
            else:
                self._own += _step(found, expected, self._own, self._own_spread)
                self._recentre()

    def _recentre(self) -> None:
        """Move to the class what its causes have in common, which leaves the scales as they are."""
        own, shared, classes = self._own_spread**-2, self._class_spread**-2, self._classes
        pull = np.bincount(classes, own * self._own) - shared * self._shared
        move = pull / (np.bincount(classes, own) + shared)
        self._shared += move
        self._own -= move[self._classes]


def _step(found: Reals, expected: Reals, value: Reals, spread: Reals) -> Reals:
    """Newton's, with the logarithmic mean of the two curvatures, which is exact for one cause."""
    ratio = np.log(found / expected)
    curvature = expected * np.where(np.abs(ratio) > 1e-6, np.expm1(ratio) / (ratio + 1e-300), 1)
    step = (found - expected - value / spread**2) / (curvature + spread**-2)
    return step.clip(-_LONGEST_STEP, _LONGEST_STEP)
