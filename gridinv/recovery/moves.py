"""Moving each meter to its likeliest place: any point of any line, on any phase.

A move changes the meter's row and column of Z, and keeps its own impedance Z_ii. The change in
cost is exact, with all else held, and is found for all meters and places in a few matrix products.
"""

from dataclasses import dataclass

import numpy as np

from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.recovery.impedances import JOINT_COST
from gridinv.recovery.likelihood import Likelihood
from gridinv.recovery.tree import Tree, coupling, real_form


@dataclass(frozen=True)
class Prices:
    """For each phase, line and meter: the best point of that line, (3, lines, meters).

    Attributes:
        cost: The change in −2 log posterior if the meter moves there.
        along: The point, from 0 at the line's start to 1 at its end.
    """

    cost: Reals
    along: Reals


def price_places(tree: Tree, likelihood: Likelihood) -> Prices:
    ends = np.concatenate([tree.shared, np.zeros((2, 1, tree.meters))], axis=1)
    points = np.concatenate([ends, (tree.shared + ends[:, tree.parent]) / 2], axis=1)
    costs = np.array([_costs(tree, likelihood, points, phase) for phase in range(3)])
    at_nodes, middle = np.split(costs, [len(tree.parent) + 1], axis=1)
    start, end = at_nodes[:, tree.parent], at_nodes[:, :-1]
    bend = (2 * (start + end - 2 * middle)).clip(min=1e-12)  # the cost is a parabola
    inside = ((start - end + bend) / (2 * bend)).clip(0.05, 0.95)
    between = start + (end - start - bend) * inside + bend * inside**2 + JOINT_COST
    end[:, : tree.meters] = np.inf
    options = np.array([start, end, between])
    return Prices(options.min(axis=0), np.choose(options.argmin(axis=0), [0, 1, inside]))


def _costs(tree: Tree, likelihood: Likelihood, shared: Phasors, phase: int) -> Reals:
    """(points, meters). With the row ρ and the column β, A changes by eᵢ ρᵀ + β eᵢᵀ."""
    count, k = tree.meters, np.arange(tree.meters)
    w, s, descent = likelihood.weight, likelihood.scatter, likelihood.descent(tree.matrix)
    there = np.full(shared.shape[1], phase)
    a, row = real_form(tree.matrix), real_form(coupling(shared, there, tree.phase))
    column = real_form(coupling(shared.swapaxes(1, 2), tree.phase, there).T)
    columns = list(zip(np.hsplit(column, 2), np.hsplit(a, 2), np.hsplit(descent, 2), strict=True))
    own = s.reshape(2, count, 2, count)[:, k, :, k].transpose(1, 2, 0)

    def at_meter(new: Reals, old: Reals) -> Reals:
        """(2, points, meters). The two entries of new − old that belong to the meter that moves."""
        old = old.reshape(count, 2, count)[k, :, k].T
        return new.reshape(-1, 2, count).swapaxes(0, 1) - old[:, None]

    kept = -at_meter(row, a) - at_meter(column, a)  # added to ρ, so that Z_ii stays
    row_s, a_s = row @ s, a @ s
    spread = at_meter(row_s, a_s)
    moved = spread + np.einsum("abm,bpm->apm", own, kept)
    square = (row_s * row).sum(axis=1)[:, None] - 2 * row_s @ a.T + (a_s * a).sum(axis=1)
    cost = w.diagonal() * (square + (kept * (spread + moved)).sum(axis=0))
    linear = row @ descent.T - (a * descent).sum(axis=1)
    linear -= (kept * at_meter(0 * row[:1], descent)).sum(axis=0)
    for i, (new, old, pull) in enumerate(columns):
        new_w, old_w = new @ w, w @ old
        linear += new @ pull - (old * pull).sum(axis=0)
        cost += 2 * (new_w - old_w.diagonal()) * moved[i]
        for j, (other_new, other_old, _) in enumerate(columns):
            product = (new_w * other_new).sum(axis=1)[:, None] + (old_w * other_old).sum(axis=0)
            cost += own[i, j] * (product - new_w @ other_old - other_new @ old_w)
    return cost - 2 * linear


def move_meters(tree: Tree, places: Prices, meters: Indices) -> Tree:
    """Move these meters to their best places. Only the first may change any one line."""
    parent, ohms, phase = list(tree.parent), list(tree.ohms), tree.phase.copy()
    depth, changed = np.vstack([tree.paths @ tree.ohms, [0, 0]]), set()
    for meter in meters:
        costs = places.cost[..., meter]
        new_phase, line = np.unravel_index(costs.argmin(), costs.shape)
        along = places.along[new_phase, line, meter]
        joint, inside = (line if along == 1 else tree.parent[line]), 0 < along < 1
        if meter in changed or (inside and line in changed):
            continue
        if inside and line != meter:
            joint = len(parent)
            parent.append(parent[line])
            ohms.append(along * ohms[line])
            parent[line], ohms[line] = joint, (1 - along) * ohms[line]
            changed.add(line)
        at = depth[tree.parent[line]] + along * tree.ohms[line] * (line != meter)
        parent[meter], phase[meter], ohms[meter] = joint, new_phase, depth[meter] - at
        changed.add(meter)
    return Tree(np.array(parent), phase, np.array(ohms)).tidied()
