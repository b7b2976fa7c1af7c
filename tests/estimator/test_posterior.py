"""The Gaussian against a direct solve, and samples against the stated error bars."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gridinv.inference.gaussian import Gaussian
from gridinv.io.sensors import sensor_table
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.results.flows import branches_of
from tests.estimator.trials import trial, with_gaps
from tests.toy import toy_grid, toy_sensors


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_conditioning_equals_leaving_the_missing_readings_out(seed, dense, monkeypatch):
    monkeypatch.setattr("gridinv.inference.gaussian._DENSE_READINGS", 100 * dense)
    rng = np.random.default_rng(seed)
    root = 3 * rng.standard_normal((4, 9))
    covariance, r = root.T @ root + np.eye(9), rng.standard_normal((12, 9))
    r[rng.random(r.shape) < 0.3] = np.nan
    found = Gaussian.of(covariance).condition(r)
    for row, filled, _, evidence in zip(r, *found, strict=True):
        seen = ~np.isnan(row)
        own = covariance[np.ix_(seen, seen)]
        assert_allclose(filled, covariance[:, seen] @ np.linalg.solve(own, row[seen]), atol=1e-9)
        density = stats.multivariate_normal(cov=own).logpdf(row[seen])
        assert evidence == pytest.approx(density + 0.5 * np.log(2 * np.pi) * seen.sum())


def spread_about(draws, centre):
    return np.sqrt(((draws - centre.to_numpy()[:, None]) ** 2).mean(1))


@pytest.mark.parametrize("exact_grid", [True, False])
@pytest.mark.parametrize("method", ["ciirl", "wls"])
def test_samples_spread_as_the_error_bars_say(train_once, method, exact_grid):
    options = {"method": method, "exact_grid": exact_grid}
    model = train_once(toy_grid(), sensor_table(toy_sensors()), **options)
    result = model.estimate(with_gaps(trial(model, "transfer", 40, step=1).readings, 0.15))
    vm = np.abs(result.posterior.sample(None, 2000).x[..., model.grid.shown])
    ratio = spread_about(vm, result.vm_pu) / result.vm_std_pu.to_numpy()
    assert np.median(ratio) == pytest.approx(1, abs=0.1)
    assert np.quantile(abs(ratio - 1), 0.8) < 0.2

    branches = branches_of(model.params)
    x = result.posterior.sample(None, 2000, 0, branches.phasors, branches.by_stamp).x
    p = (x[..., branches.voltage] * x[..., branches.current].conj()).real
    stated = result.branch_p_std_mw.to_numpy()
    ratio = spread_about(p, result.branch_p_mw)[stated > 1e-4] / stated[stated > 1e-4]
    assert np.quantile(abs(ratio - 1), 0.9) < 0.1


def test_a_sample_of_the_inputs_gives_that_samples_voltages(toy_model):
    result = toy_model.estimate(trial(toy_model, "none", 8).readings)
    draws = result.posterior.sample(np.array([5, 2]), 50, seed=1)
    normal = draws.topology == 0
    solved = power_flow(Network(toy_model.grid), draws.y[normal], drawn=True).x
    off = np.abs(solved - draws.x[normal])[:, toy_model.grid.shown]
    assert normal.mean() > 0.9 and np.median(off) < 0.1 * result.vm_std_pu.mean(axis=None)
    positions = draws.y[..., toy_model.grid.layout.controls]
    assert_allclose(positions, positions.round(), atol=1e-4)
