"""How much each load, and each meter's noise, really varies: variance components.

The readings' covariance is taken to be Σ s² aaᵀ over the causes a, each with a scale s. A cause's
log variance is its class's plus its own, and both have a Gaussian prior. So a load that no meter
tells apart follows the loads that can be told apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.priors.loads import SHARED_CODES

# The prior spread of a log variance: of a class, and of one cause about its class.
_CLASS, _OWN = 2.5, 1.5
# The same for the noise, which keeps to what is stated wherever a load could explain it too.
_NOISE_CLASS, _NOISE_OWN = 0.15, 0.4
# Snapshots follow each other closely, so they count as no more independent ones than this.
_MOST_SAMPLES = 200
_LONGEST_STEP = 2.0
# No meter is taken to be better than this share of the noise that it states.
_QUIETEST = 0.1

Kinship = tuple[Hashable, Hashable]
"""A cause's class and its owner. Causes of one owner have the same scale."""


def by_element(
    grid: Grid, factor: sparse.csr_array
) -> tuple[sparse.csr_array, Flags, list[Kinship]]:
    """The same covariance, with each load's total as one cause and its unbalance as others.

    Args:
        factor: A standard regime's. Then come any other columns, and last the sources' unbalance.

    Returns:
        The new factor, a mask of the causes that are a load's unbalance, and each one's kinship.
    """
    elements, count = defaultdict(list), len(grid.loads)
    for k, load in enumerate(grid.loads):
        elements[load.kind, load.index].append(k)
    turn, owners = sparse.lil_array((count, count)), dict[int, tuple[bool, Hashable]]()
    for name, own in elements.items():
        turn[np.ix_(own, own)] = linalg.helmert(len(own), full=True).T
        owners |= {k: (k == own[0], name) for k in own}
    rest, unbalance = factor.shape[1] - SHARED_CODES - 3 * count, 4 * len(grid.sources)
    kinship: list[Kinship] = [(("shared", k),) * 2 for k in range(SHARED_CODES)]
    kinship += [
        ((j, load.role, owners[k][0]), (j, *owners[k]))
        for j in range(3)
        for k, load in enumerate(grid.loads)
    ]
    kinship += [(("other", k),) * 2 for k in range(rest - unbalance)]
    kinship += [(("unbalance", k // 2),) * 2 for k in range(unbalance)]
    blocks = [sparse.eye_array(SHARED_CODES), turn, turn, turn, sparse.eye_array(rest)]
    uneven = np.pad(np.tile([not owners[k][0] for k in range(count)], 3), (SHARED_CODES, rest))
    return sparse.csr_array(factor @ sparse.block_diag(blocks)), uneven, kinship


class Spreads:
    """The scales of some causes and then of each sensor's noise.

    Args:
        kinship: Of each of those.
    """

    def __init__(self, kinship: Sequence[Kinship], sensors: int) -> None:
        classes, owners = (pd.factorize(pd.Series(own))[0] for own in zip(*kinship, strict=True))
        self._owners, self._causes = owners, len(classes) - sensors
        first = np.unique(owners, return_index=True)[1]
        self._classes, noise = classes[first], first >= self._causes
        self._class_spread = np.where(np.bincount(self._classes, noise) > 0, _NOISE_CLASS, _CLASS)
        self._own_spread = np.where(noise, _NOISE_OWN, _OWN)
        self._shared, self._own = np.zeros(len(self._class_spread)), np.zeros(len(first))

    @property
    def causes(self) -> Reals:
        return self._scales[: self._causes]

    @property
    def noise(self) -> Reals:
        return self._scales[self._causes :].clip(min=_QUIETEST)

    @property
    def _scales(self) -> Reals:
        return np.exp(0.5 * (self._shared[self._classes] + self._own))[self._owners]

    def fit(
        self, root: Reals, scatter: Reals, samples: int, steps: int, noise_too: bool = True
    ) -> None:
        """Climb the posterior, given the causes' effects (causes, sensors) at a scale of 1.

        A cause's row of the Fisher matrix adds up to its `expected`, so steps of this size can all
        be taken at once.
        """
        half, classes = min(samples, _MOST_SAMPLES) / 2, self._classes
        for step in range(steps):
            scaled, noise = root * self.causes[:, None], self.noise
            weight = linalg.inv(scaled.T @ scaled + np.diag(noise**2))
            seen = np.vstack([scaled @ weight, noise[:, None] * weight])
            found = (seen @ scatter * seen).sum(1)
            expected = np.append((seen[: len(root)] * scaled).sum(1), noise**2 * weight.diagonal())
            found, expected = (np.bincount(self._owners, own + 1e-12) for own in (found, expected))
            if not noise_too:
                held = self._owners[self._causes :]
                found[held] = expected[held]
            if step % 2 == 0:
                found, expected = np.bincount(classes, found), np.bincount(classes, expected)
                self._shared += _step(
                    half * found, half * expected, self._shared, self._class_spread
                )
            else:
                self._own += _step(half * found, half * expected, self._own, self._own_spread)
                self._recentre()

    def _recentre(self) -> None:
        """Move to the class what its causes have in common, which leaves the scales as they are."""
        own, shared, classes = self._own_spread**-2, self._class_spread**-2, self._classes
        pull = np.bincount(classes, own * self._own) - shared * self._shared
        move = pull / (np.bincount(classes, own) + shared)
        self._shared += move
        self._own -= move[self._classes]


def _step(found: Reals, expected: Reals, value: Reals, spread: Reals) -> Reals:
    curvature = np.sqrt(found * expected).clip(min=expected / 2) + spread**-2
    step = (found - expected - value / spread**2) / np.maximum(curvature, (found + expected) / 2)
    return step.clip(-_LONGEST_STEP, _LONGEST_STEP)
