"""What no meter reads: the sources, the unmetered homes, and the voltmeters' own errors.

What the metered loads leave of the voltages has the covariance

    Σ = D + Σₖ γₖ uₖ uₖᵀ,

where u is a source's pattern, or the drop that an ampere at one joint and phase causes. Loads are
added one at a time while the marginal likelihood grows (Tipping and Faul's sparse Bayesian
learning). Each stands for all the unmetered homes near it.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import Indices, Reals
from gridinv.recovery.series import KVAR_A_KW, MeterSeries
from gridinv.recovery.tree import TURNS, Tree, coupling

# A load must raise the log likelihood by this much a snapshot. Chance gives about 0.01.
_LEAST_GAIN = 0.04
_STEPS = 4
_SOURCE_V, _UNBALANCE_V, _OFFSET_V = 20.0, 0.8, 0.35
_FAINT = 1e-3


@dataclass(frozen=True)
class Hidden:
    """In volts and amperes.

    Attributes:
        node, phase: Of each load. The node is a joint, or a meter that reads only its voltage.
        amps, spread: The mean and the standard deviation of its active current.
        sources, unbalance: Of each meter's source: the mean, and the negative sequence.
        noise, offset: Of each voltmeter. The noise is 0 if it cannot be told from the source's.
        offset_errors: (meters, causes). A factor of the offsets' covariance.
    """

    node: Indices
    phase: Indices
    amps: Reals
    spread: Reals
    sources: Reals
    unbalance: Reals
    noise: Reals
    offset: Reals
    offset_errors: Reals


def find_hidden(tree: Tree, series: MeterSeries, unread: Indices) -> Hidden:
    """`unread` are the customers that have no power meter. Each is a load in any case."""
    seen, roots = series.has_volts.any(axis=0), tree.roots[: tree.meters]
    joints, phases = np.nonzero(tree.phases[tree.meters :])
    node, phase = np.r_[unread, joints + tree.meters], np.r_[tree.phase[unread], phases]
    z = coupling(tree.shared[:, node].swapaxes(1, 2), tree.phase, phase)
    source = (roots[:, None] == np.unique(roots)).astype(float)
    several = source[:, tree.phases[np.unique(roots)].sum(axis=1) > 1]
    turned = several * TURNS[tree.phase, None]
    unbalance = np.hstack([turned.real, turned.imag])
    patterns = np.hstack([source, unbalance, -(z * (1 - 1j * KVAR_A_KW)).real])[seen]
    first = source.shape[1] + unbalance.shape[1]

    bursts, left = series.hidden_bursts()[:, seen], series.unexplained(tree)[:, seen]
    variance: Reals = np.zeros(patterns.shape[1])
    variance[: first + len(unread)] = 1
    noise = series.noise[seen] ** 2
    variance = _grown(bursts.T @ bursts / series.freedom, patterns, variance, noise, first)
    variance, noise, _ = _refitted(np.atleast_2d(np.cov(left.T)), patterns, variance, noise)
    kept = np.union1d(np.arange(len(unread)), np.flatnonzero(variance[first:])).astype(int)
    spread, sources = np.sqrt(variance[first + kept]), source.shape[1]

    # The means: a home's is about as large as its spread, and what is left is the meters' offsets.
    scale = np.r_[np.repeat([_SOURCE_V, _UNBALANCE_V], [sources, first - sources]), spread]
    usual = np.r_[np.repeat([left.mean(), 0], [sources, first - sources]), spread]
    own = patterns[:, np.r_[np.arange(first), first + kept]] * scale
    weight = linalg.inv(own @ own.T + _OFFSET_V**2 * np.eye(len(own)))
    weighted = weight @ (left.mean(axis=0) - own @ (usual / scale))
    means = usual + scale * (weighted @ own)
    sizes, axes = linalg.eigh(np.eye(len(own)) - _OFFSET_V**2 * weight)
    offset_errors = _OFFSET_V * (axes * np.sqrt(sizes.clip(min=0)))[:, sizes > _FAINT]
    squares = (variance[:first] + means[:first] ** 2)[sources:].reshape(2, -1).mean(axis=0)
    alone = source @ source[seen].sum(axis=0) < 2
    each = np.eye(tree.meters)[:, seen]
    return Hidden(
        node[kept],
        phase[kept],
        means[first:],
        spread,
        source @ means[:sources],
        several @ np.sqrt(squares),
        each @ np.sqrt(noise / series.has_volts[:, seen].mean(axis=0)) * ~alone,
        each @ (_OFFSET_V**2 * weighted),
        each @ offset_errors,
    )


def _refitted(
    scatter: Reals, patterns: Reals, variance: Reals, noise: Reals
) -> tuple[Reals, Reals, Reals]:
    """A few fixed-point steps on the variances γ that are not zero, and on D. Also Σ⁻¹."""
    variance, active = variance.copy(), np.flatnonzero(variance)
    own = patterns[:, active]
    for _ in range(_STEPS):
        weight = linalg.inv((own * variance[active]) @ own.T + np.diag(noise))
        variance[active] *= _excess(scatter, own, weight)[0].clip(0.1, 10)
        noise = noise * np.sqrt(_excess(scatter, np.eye(len(own)), weight)[0]).clip(0.3, 3)
    return variance, noise, linalg.inv((own * variance[active]) @ own.T + np.diag(noise))


def _excess(scatter: Reals, patterns: Reals, weight: Reals) -> tuple[Reals, Reals]:
    """The variance of each uᵀ Σ⁻¹ e over that expected, and that expected."""
    weighted = weight @ patterns
    expected = (patterns * weighted).sum(axis=0).clip(min=1e-30)
    return (weighted * (scatter @ weighted)).sum(axis=0) / expected, expected


def _grown(scatter: Reals, patterns: Reals, variance: Reals, noise: Reals, first: int) -> Reals:
    """The variances γ. Those before `first` are refitted, but never added."""
    for _ in range(len(noise) // 2 + 1):
        variance, noise, weight = _refitted(scatter, patterns, variance, noise)
        ratio, expected = _excess(scatter, patterns, weight)
        ratio = np.where((variance == 0) & (np.arange(len(ratio)) >= first), ratio.clip(min=1), 1)
        gain = (ratio - 1 - np.log(ratio)) / 2
        if gain[best := gain.argmax()] < _LEAST_GAIN:
            break
        variance[best] = (ratio[best] - 1) / expected[best]
    return variance
