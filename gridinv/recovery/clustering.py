"""Phases and trees by clustering, from the resistance that each pair of meters shares.

Two meters on one phase lower each other's voltage, by the resistance of the path that they share.
On two phases they share only the neutral, and raise it. Meters of two transformers share nothing.
"""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.recovery.likelihood import Likelihood
from gridinv.recovery.tree import SOURCE, Tree, coupling, real_form

# z_p and z_n of a usual line, for each ohm of its loop resistance.
_USUAL = np.array([0.6 + 0.3j, 0.4 + 0.1j])
_ORDERS = np.array(list(permutations(range(3))))
_WIDE_OHMS, _NEAR_OHMS = 0.1, 0.02
_MOST_STEPS = 60
_CLEARLY = 4.0  # standard deviations


def _pairwise(
    likelihood: Likelihood, start: Phasors, pattern: Phasors, spread: float
) -> tuple[Reals, Reals]:
    """The likeliest symmetric M in Z = start + M ∘ pattern, and the precision of each entry.

    M has no structure, only a prior of this spread. The precisions neglect the hidden factors.
    """
    count, k = len(start), real_form(pattern).reshape(len(start), 2, -1)
    own = np.arange(count)
    blocks = likelihood.scatter.reshape(2, count, 2, -1)[:, own, :, own]
    precision = likelihood.weight.diagonal()[:, None] * np.einsum("iaj,jab,ibj->ij", k, blocks, k)
    precision = precision + precision.T
    scale = 1 / np.sqrt(precision + spread**-2)

    def gathered(a: Reals) -> Reals:
        m = (a.reshape(k.shape) * k).sum(axis=1)
        return m + m.T

    def curvature(x: Reals) -> Reals:
        m = scale * x.reshape(count, count)
        a = (m[:, None] * k).reshape(count, -1)
        return (scale * (gathered(likelihood.curvature(a)) + m / spread**2)).ravel()

    operator = LinearOperator((count**2,) * 2, curvature, dtype=float)
    pull = scale * gathered(likelihood.descent(start))
    x, _ = cg(operator, pull.ravel(), rtol=1e-5, atol=0.05 * count, maxiter=_MOST_STEPS)
    return scale * x.reshape(count, count), precision + spread**-2


def reversed_meters(likelihood: Likelihood) -> Flags:
    """The meters whose own voltage clearly rises with their power, so that its sign is wrong."""
    pattern = np.full(likelihood.weight.shape, _USUAL.sum())
    shared, precision = _pairwise(likelihood, 0 * pattern, pattern, _WIDE_OHMS)
    return shared.diagonal() * np.sqrt(precision.diagonal() / 2) < -_CLEARLY


def find_phases(likelihood: Likelihood, near: Tree | None = None) -> list[Indices]:
    """One or two likely sets of phases.

    What all pairs share is poorly known, and if it is positive all meters seem to be on one phase.
    So the search is made both with it and without.
    """
    count = len(likelihood.weight)
    pattern = np.full((count, count), _USUAL.sum())
    start, spread = (0 * pattern, _WIDE_OHMS) if near is None else (near.matrix, _NEAR_OHMS)
    shared, precision = _pairwise(likelihood, start, pattern, spread)
    shared += (start + start.T).real / 2
    found = [_group(shared - common, precision) for common in (0, np.median(shared))]
    alike = np.array_equal(*(phase[:, None] == phase for phase in found))
    return found[:1] if alike else found


def _group(shared: Reals, precision: Reals) -> Indices:
    """Join groups of meters, the closest pair first, with their phases in the order that fits."""
    count = len(shared)
    # The sums of precision and of precision × resistance, between two groups' phases.
    sums = np.zeros((count, count, 2, 3, 3))
    sums[:, :, 0, 0, 0], sums[:, :, 1, 0, 0] = precision, precision * shared
    group, phase = np.arange(count), np.zeros(count, dtype=int)
    scores = np.array([_shared(row)[0] for row in sums])
    np.fill_diagonal(scores, -np.inf)
    for _ in range(count - 1):
        a, b = np.unravel_index(scores.argmax(), scores.shape)
        order = _ORDERS[_shared(sums[a, b])[1]]
        phase[group == b] = np.argsort(order)[phase[group == b]]
        group[group == b] = a
        sums[a] += sums[b][:, :, order]
        sums[:, a] = sums[a].swapaxes(-1, -2)
        others = (group == np.arange(count)) & (group != a)
        scores[b] = scores[:, b] = -np.inf
        scores[a] = scores[:, a] = np.where(others, _shared(sums[a])[0], -np.inf)
    return phase


def _shared(sums: Reals) -> tuple[Reals, Indices]:
    """The resistance that two groups surely share, and the order of phases that gives the most.

    It is a regression on 1 for pairs on one phase and −½ for the others. Between groups that have
    all three phases, an error common to all pairs then cancels.
    """
    same = sums[..., np.arange(3), _ORDERS].sum(axis=-1)
    order = same[..., 1, :].argmax(axis=-1)
    same = np.take_along_axis(same, order[..., None, None], axis=-1)[..., 0]
    others = sums.sum(axis=(-1, -2)) - same
    precision = same[..., 0] + others[..., 0] / 4
    return (same[..., 1] - others[..., 1] / 2) / precision - 2 / np.sqrt(precision), order


def grow_tree(
    likelihood: Likelihood, phase: Indices, near: Tree | None, joined: Sequence[Flags] = ()
) -> Tree:
    """Join the two groups of meters that share the most resistance, until one is left.

    The resistances are those of the tree `near`, if there is one, corrected pair by pair.

    Args:
        joined: Sets of meters that are to have one transformer. Two phases share none of its
            impedance, so their pairs are raised to the mean of the pairs on one phase.
    """
    count = len(phase)
    pattern = coupling(_USUAL[:, None, None], phase, phase)
    start, spread = (0 * pattern, _WIDE_OHMS) if near is None else (near.matrix, _NEAR_OHMS)
    depth, weight = _pairwise(likelihood, start, pattern, spread)
    depth += 0 if near is None else near.shared[:, :count].sum(axis=0).real
    for own in joined:
        pairs = np.outer(own, own) & ~np.eye(count, dtype=bool)
        same, across = pairs & (phase[:, None] == phase), pairs & (phase[:, None] != phase)
        depth[across] += depth[same].mean() - depth[across].mean()
    parent = np.full(2 * count - 1, SOURCE)
    height, node = np.append(depth.diagonal(), np.zeros(count)), np.arange(count)
    np.fill_diagonal(depth, -np.inf)
    for joint in range(count, 2 * count - 1):
        a, b = np.unravel_index((depth - 1 / np.sqrt(weight)).argmax(), depth.shape)
        parent[node[[a, b]]], node[a], height[joint] = joint, joint, depth[a, b]
        total = weight[a] + weight[b]
        depth[a] = depth[:, a] = (weight[a] * depth[a] + weight[b] * depth[b]) / total
        weight[a] = weight[:, a] = total
        depth[b] = depth[:, b] = -np.inf
    return Tree(parent, phase, np.outer(height[:-1] - height[parent], _USUAL))
