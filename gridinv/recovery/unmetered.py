"""Where power is drawn that no meter reads, and the voltage of each source.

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
from gridinv.recovery.likelihood import KVAR_A_KW, Recording
from gridinv.recovery.tree import TURNS, Tree, coupling

# A load must raise the log likelihood by this much a snapshot. Chance gives about 0.01.
_LEAST_GAIN = 0.04
_STEPS = 4
_SOURCE_V, _UNBALANCE_V, _GAIN_V = 20.0, 0.8, 0.35


@dataclass(frozen=True)
class Unmetered:
    """A load for each entry.

    Attributes:
        node: A joint; or a meter that reads only its voltage.
        amps, spread: The mean and the standard deviation of its active current.
        sources: The mean voltage behind each meter's first line.
    """

    node: Indices
    phase: Indices
    amps: Reals
    spread: Reals
    sources: Reals


def find_unmetered(tree: Tree, recording: Recording, unread: Indices) -> Unmetered:
    """`unread` are the customers that have no power meter. Each is a load in any case."""
    seen, roots = recording.has_volts.any(axis=0), tree.roots[: tree.meters]
    joints, phases = np.nonzero(tree.phases[tree.meters :])
    node, phase = np.r_[unread, joints + tree.meters], np.r_[tree.phase[unread], phases]
    z = coupling(tree.shared[:, node].swapaxes(1, 2), tree.phase, phase)
    source = (roots[:, None] == np.unique(roots)).astype(float)
    several = source[:, tree.phases[np.unique(roots)].sum(axis=1) > 1]
    turned = several * TURNS[tree.phase, None]
    unbalance = np.hstack([turned.real, turned.imag])
    patterns = np.hstack([source, unbalance, -(z * (1 - 1j * KVAR_A_KW)).real])[seen]
    first = source.shape[1] + unbalance.shape[1]

    bursts, left = recording.hidden_bursts()[:, seen], recording.unexplained(tree)[:, seen]
    variance: Reals = np.zeros(patterns.shape[1])
    variance[: first + len(unread)] = 1
    noise = recording.noise[seen] ** 2
    variance = _grown(bursts.T @ bursts / recording.freedom, patterns, variance, noise, first)
    variance = _refitted(np.atleast_2d(np.cov(left.T)), patterns, variance, noise)[0]
    kept = np.union1d(np.arange(len(unread)), np.flatnonzero(variance[first:])).astype(int)
    spread = np.sqrt(variance[first + kept])

    # The means: a home's is about as large as its spread, and what is left is the meters' gains.
    wide = np.repeat([_SOURCE_V, _UNBALANCE_V], [source.shape[1], unbalance.shape[1]])
    scale, usual = (
        np.r_[wide, spread],
        np.r_[np.full(source.shape[1], left.mean()), 0 * unbalance[0], spread],
    )
    own = patterns[:, np.r_[np.arange(first), first + kept]]
    covariance = (own * scale**2) @ own.T + _GAIN_V**2 * np.eye(len(own))
    means = usual + scale**2 * (own.T @ linalg.solve(covariance, left.mean(axis=0) - own @ usual))
    return Unmetered(
        node[kept], phase[kept], means[first:], spread, source @ means[: source.shape[1]]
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
