"""The fast formulas against brute force, on random trees."""

import numpy as np
import pytest

from gridinv.recovery.impedances import JOINT_COST, fit_impedances
from gridinv.recovery.likelihood import Likelihood, SunResponse
from gridinv.recovery.moves import move_meters, price_places
from gridinv.recovery.tree import SOURCE, TURNS, Tree, real_form

METERS, JOINTS = 12, 5


def random_tree(rng):
    joints = [METERS + rng.integers(k) if k else SOURCE for k in range(JOINTS)]
    parent = np.array([*(METERS + np.arange(METERS) % JOINTS), *joints])
    ohms = rng.uniform(0.01, 0.03, (len(parent), 1)) * [0.55 + 0.25j, 0.45 + 0.12j]
    return Tree(parent, rng.integers(3, size=METERS), ohms)


def likelihood_of(tree, rng, precision):
    """Of readings with no noise."""
    c, root = rng.normal(size=(200, 2 * METERS)), rng.normal(size=(METERS, 2 * METERS))
    weight, scatter = precision * root @ root.T, c.T @ c
    nothing = SunResponse(np.zeros(METERS), np.zeros(METERS, complex), weight)
    pull = weight @ real_form(tree.matrix) @ scatter
    return Likelihood(weight, scatter, np.zeros((METERS, 2, 2)), pull, nothing)


def cost(likelihood, tree):
    a = real_form(tree.matrix)
    return np.vdot(a, likelihood.weight @ a @ likelihood.scatter - 2 * likelihood.pull)


@pytest.mark.parametrize("seed", range(3))
def test_the_matrix_adds_up_the_drops_of_the_conductors(seed):
    rng = np.random.default_rng(seed)
    tree, amps = random_tree(rng), rng.normal(size=(METERS, 2)) @ [1, 1j]
    flows = np.zeros((len(tree.parent), 3), complex)
    paths = [[k] for k in range(METERS)]
    for k, path in enumerate(paths):
        while tree.parent[path[-1]] != SOURCE:
            path.append(tree.parent[path[-1]])
        flows[path, tree.phase[k]] += amps[k] * TURNS[tree.phase[k]]
    drops = tree.ohms[:, :1] * flows + tree.ohms[:, 1:] * flows.sum(axis=1, keepdims=True)
    wanted = [
        drops[path, own].sum() / TURNS[own] for path, own in zip(paths, tree.phase, strict=True)
    ]
    assert tree.matrix @ amps == pytest.approx(wanted)


@pytest.mark.parametrize("seed", range(3))
def test_exact_readings_give_the_impedances(seed):
    rng = np.random.default_rng(seed)
    tree = random_tree(rng)
    start = Tree(tree.parent, tree.phase, tree.ohms * rng.uniform(0.5, 2, tree.ohms.shape))
    fit = fit_impedances(start, likelihood_of(tree, rng, 1e6))
    assert fit.tree.matrix == pytest.approx(tree.matrix, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_moves_price_is_its_change_in_cost(seed):
    rng = np.random.default_rng(seed)
    likelihood, tree = likelihood_of(random_tree(rng), rng, 100), random_tree(rng)
    places = price_places(tree, likelihood)
    for meter in range(METERS):
        best = places.cost[..., meter].argmin()
        inside = 0 < places.along[..., meter].flat[best] < 1
        moved = move_meters(tree, places, np.array([meter]))
        change = cost(likelihood, moved) - cost(likelihood, tree)
        if best % len(tree.parent) != meter:
            assert places.cost[..., meter].flat[best] == pytest.approx(
                change + JOINT_COST * inside, abs=1e-6
            )
