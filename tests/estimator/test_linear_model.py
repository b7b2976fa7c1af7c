"""The posterior's two solvers, and its two kinds of draws, against each other."""

import numpy as np
import pytest

import gridinv
from gridinv.inference import linear_model
from gridinv.inference.linear_model import LinearModel
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors


def test_dense_and_random_errors_are_those_of_the_sparse_solver(monkeypatch):
    params = gridinv.train(toy_grid(), sensor_table(toy_sensors()), method="wls").params
    causes = params.priors.uncertainty.factor.shape[1]
    settled = 0.9 * np.linalg.qr(np.random.default_rng(0).normal(size=(causes, 3)))[0]
    uncertainty = type(params.priors.uncertainty)(params.priors.uncertainty.factor, settled)
    params, used = params.with_priors(uncertainty=uncertainty), np.arange(len(params.sensors)) != 2

    def errors():
        model = LinearModel(params, params.normal_meters, params.priors.loads[0], used)
        return model.errors(
            "all", lambda effect: np.hstack([effect.dx[:, :7].real, effect.dy[:, :5]])
        )

    dense = errors()
    exact = np.linalg.norm(dense.draws, axis=0)
    assert sum(dense.random(4000, 0)).std(0) == pytest.approx(exact, rel=0.1)
    monkeypatch.setattr(linear_model, "_DENSE_RANGE", 0)
    assert errors().draws == pytest.approx(dense.draws, abs=1e-9)
