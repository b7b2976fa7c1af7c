"""The selection of faults against a sum over every set, and the gaps against plain deletion."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logit

from gridinv.calibration.gaps import Gaps
from gridinv.calibration.selection import Faults, Regression, Selection


def faults_of(design, data, tolerance, spread, chance):
    each = sparse.eye_array(design.shape[1], format="csc")
    regression = Regression(design.T @ design, design.T @ data, tolerance * each)
    clash = np.zeros(each.shape, dtype=bool)
    return Faults(regression.curvature(each), regression.gradient, spread, logit(chance), clash)


@pytest.mark.parametrize("seed", range(6))
def test_each_sets_score_is_its_exact_log_posterior_and_the_best_is_found(seed):
    rng, spread = np.random.default_rng(seed), np.array([3, 3, 3, 3, 0, 0])
    design = rng.standard_normal((14, 6))
    truth = np.where(spread > 0, spread * rng.standard_normal(6), 1) * (rng.random(6) < 0.4)
    data = design @ truth + rng.standard_normal(14)
    faults, exact = faults_of(design, data, 0.1, spread, np.full(6, 0.05)), {}
    for on in map(np.array, product((0, 1), repeat=6)):
        covariance = design * (0.01 + on * spread**2) @ design.T + np.eye(14)
        density = stats.multivariate_normal.logpdf(data, design @ (on * (spread == 0)), covariance)
        exact[frozenset(np.flatnonzero(on).tolist())] = density + on.sum() * logit(0.05)
    for chosen, score in exact.items():
        selection = Selection(faults, chosen)
        assert selection.score == pytest.approx(score - exact[frozenset()])
        assert selection.gains == pytest.approx([exact[chosen ^ {k}] - score for k in range(6)])
    assert Selection(faults, ()).best([]).chosen == max(exact, key=exact.get)


def test_two_faults_that_fit_alike_share_the_probability():
    faults = faults_of(np.ones((9, 2)), np.full(9, 5.0), 0, np.full(2, 5.0), np.full(2, 0.01))
    best = Selection(faults, ()).best([])
    (fault,) = best.chosen
    weights = {other.chosen: weight for weight, other in best.alternatives(fault)}
    assert [weights[frozenset([k])] for k in (0, 1)] == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_gap_is_as_if_the_reading_were_deleted_or_its_load_were_unknown():
    rng = np.random.default_rng(0)
    root, load = rng.standard_normal((5, 5)), rng.standard_normal(5)
    covariance, residuals = root @ root.T + np.eye(5), rng.standard_normal((40, 5))
    missing, variance = rng.random((40, 6)) < 0.3, np.append(np.full(5, np.inf), 4.0)
    gaps = Gaps(np.linalg.inv(covariance), np.vstack([np.eye(5), load]), variance, missing)
    precisions = np.zeros((40, 5, 5))
    for precision, lost in zip(precisions, missing, strict=True):
        cells = np.ix_(~lost[:5], ~lost[:5])
        precision[cells] = np.linalg.inv((covariance + 4 * lost[5] * np.outer(load, load))[cells])
    assert gaps.mean == pytest.approx(precisions.mean(0))
    assert gaps.weigh(residuals)[0] == pytest.approx((precisions @ residuals[..., None])[..., 0])
