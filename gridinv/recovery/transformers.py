"""Which phases belong to one transformer.

The meters of one phase of one transformer are easily found, since they share its impedance. Two
phases share only the neutral, which on a short street is little.
"""

from itertools import combinations

import numpy as np

from gridinv.physics.arrays import Flags, Indices
from gridinv.recovery.impedances import JOINT_COST
from gridinv.recovery.likelihood import Likelihood
from gridinv.recovery.records import Records
from gridinv.recovery.tree import SOURCE, Tree, coupling, real_form

# A coupling of so many standard deviations is worth a trial.
_WORTH_TRYING = 2.0
_FIRST_CABLE_OHMS = 0.003
# −2 log of the prior odds on a three-phase transformer with hardly any mains.
_UNCOUPLED = 60.0


def regrouped(tree: Tree, likelihood: Likelihood, records: Records) -> tuple[Indices, list[Flags]]:
    """Group the transformers' phases afresh, the most clearly coupled pair first.

    Returns:
        Each meter's phase, and the meters of each transformer that is new.
    """
    transformer, phase = tree.transformers[: tree.meters], tree.phase.copy()
    label = 3 * transformer + phase
    groups = [np.flatnonzero(label == k) for k in np.unique(label) if (label == k).sum() > 1]
    recorded = np.unique(np.append("", records.transformer), return_inverse=True)[1][1:]
    depth = tree.paths @ tree.ohms.sum(axis=1).real
    reach = depth[tree.parent[: tree.meters]] - depth[transformer] + _FIRST_CABLE_OHMS
    descent, a, scores = likelihood.descent(tree.matrix), real_form(tree.matrix), {}
    for i, j in combinations(range(len(groups)), 2):
        own = np.append(groups[i], groups[j])
        across, cells = label[own, None] != label[own], np.ix_(own, own)
        neutral = -np.minimum.outer(reach[own], reach[own]) * across
        bend = likelihood.weight[cells] @ neutral @ likelihood.scatter[cells]
        fitted = a[cells] * across * (transformer[own[0]] == transformer[own[-1]])
        pull = np.vdot(neutral, descent[cells]) + np.vdot(bend, fitted)
        scores[i, j] = pull / np.sqrt(max(np.vdot(neutral, bend), 1e-30))
        names = [np.median(recorded[groups[k]]) for k in (i, j)]
        scores[i, j] += 2 * _WORTH_TRYING * (names[0] == names[1] > 0)
    bank = {k: [k] for k in range(len(groups))}
    for i, j in sorted(scores, key=lambda pair: -scores[pair]):
        if scores[i, j] > _WORTH_TRYING and j not in bank[i] and len(bank[i] + bank[j]) <= 3:
            bank |= dict.fromkeys(bank[i] + bank[j], bank[i] + bank[j])
    joined = []
    for members in sorted({tuple(own) for own in bank.values()}):
        if len({transformer[groups[k][0]] for k in members}) > 1:
            joined.append(np.isin(label, [label[groups[k][0]] for k in members]))
            for number, k in enumerate(members):
                phase[groups[k]] = number
    return phase, joined


def parted(tree: Tree, likelihood: Likelihood, records: Records) -> Tree:
    """Make single-phase transformers of those whose phases show no sign of belonging together.

    Three of like size on different phases fit as well as one with no neutral impedance. The signs
    are a coupling through the neutral, many lines that are alike on all phases, and the records.
    """
    own, several = tree.transformers, tree.phases.sum(axis=1) - 1
    descent, apart = likelihood.descent(tree.matrix), np.zeros(len(own), dtype=bool)
    for line in np.flatnonzero((own == np.arange(len(own))) & (several > 0)):
        fed = tree.feeds[:, line]
        upstream = tree.shared[:, tree.parent[line], fed.argmax()] * (tree.parent[line] != SOURCE)
        below = tree.shared[:, : tree.meters] - upstream[:, None, None]
        across = np.outer(fed, fed) & (tree.phase[:, None] != tree.phase)
        change = -real_form(across * coupling(below, tree.phase, tree.phase))
        cost = np.vdot(change, likelihood.curvature(change) - 2 * descent)
        cost += JOINT_COST * several[own == line].sum()
        if cost < _UNCOUPLED and (records.transformer != "").any():
            cost += (records.held(tree.by_phase(own == line)) - records.held(tree)).sum()
        if cost < _UNCOUPLED:
            apart |= own == line
    return tree.by_phase(apart)
