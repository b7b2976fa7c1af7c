"""Weighing hypotheses over time: a hidden Markov chain, forward and backward.

Loads and the grid's errors persist, so a misfit that they cause repeats itself, and weak evidence
must not add up without end. A change therefore pays its whole prior once, when it begins, and a
share of it again in every snapshot that it lasts. However long a run is, it counts as two
independent snapshots.
"""

import numpy as np

from gridinv.physics.arrays import Reals

PRIOR_SHARE = 0.5
_LEAST_LOG = -150.0  # products of a few such stay within float64
_BLOCK_VALUES = 2**18


def sustained(evidence: Reals, prior: Reals) -> Reals:
    """A hypothesis's log weight in a snapshot in which it merely goes on."""
    return evidence + PRIOR_SHARE * prior


def probabilities(evidence: Reals, prior: Reals, change: Reals) -> Reals:
    """Of each hypothesis in each snapshot, given all of them. In the last, that is the filter's.

    Args:
        evidence, prior: Logs, (snapshots, hypotheses). The evidence is −inf where one is ruled out,
            and finite for at least one in each snapshot.
        change: The cost of going from one hypothesis to another, besides any drop in the prior.
    """
    prior = np.where(np.isfinite(evidence), prior, 0)
    weight = sustained(evidence, prior)
    weight = np.exp((weight - weight.max(1, keepdims=True)).clip(min=_LEAST_LOG))
    weight *= np.isfinite(evidence)
    before = np.vstack([0 * prior[:1], prior[:-1]])
    step = max(_BLOCK_VALUES // change.size, 1)
    blocks = [range(start, min(start + step, len(prior))) for start in range(0, len(prior), step)]

    def transitions(rows: range) -> Reals:
        drop = (before[rows, :, None] - prior[rows, None, :]).clip(min=0)
        logs = -(1 - PRIOR_SHARE) * drop - change * (np.array(rows) > 0)[:, None, None]
        return np.exp(logs.clip(min=_LEAST_LOG)) * weight[rows, None, :]

    forward, belief = np.empty(weight.shape), np.ones(len(change))
    for rows in blocks:
        for row, matrix in zip(rows, transitions(rows), strict=True):
            belief = belief @ matrix
            forward[row] = belief = belief / belief.sum()
    future = np.ones(len(change))
    for rows in reversed(blocks):
        for row, matrix in zip(reversed(rows), transitions(rows)[::-1], strict=True):
            forward[row] *= future
            future = matrix @ future
            future = future / future.max()
    return forward / forward.sum(1, keepdims=True)
