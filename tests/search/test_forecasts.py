"""Profiles as priors, against the simulated truth."""

import numpy as np
import pandas as pd
import pytest
import torch

from gridinv import Model
from gridinv.io.sensors import sensor_table
from tests.calibration.histories import recorded
from tests.search.days import day_with
from tests.toy import toy_grid, toy_sensors


@pytest.mark.parametrize("method", ["ciirl", "wls"])
def test_a_good_forecast_helps_and_a_wrong_one_does_little_harm(train_once, method):
    table = sensor_table(toy_sensors())
    model = train_once(toy_grid(), table, exact_grid=True, method=method)
    own = day_with(model)
    readings = own.readings[["v0", "p0", "q0"]]
    names = [load.name for load in model.grid.loads]
    true = pd.DataFrame(own.truth.scenario.y[:, model.grid.layout.p], readings.index, names)
    forecast = true * np.random.default_rng(0).lognormal(0, 0.1, true.shape)
    none, good, wrong = (
        model.estimate(readings, profiles=given) for given in (None, forecast, 2 * forecast)
    )
    assert own.score(good).va_degree < 0.6 * own.score(none).va_degree
    assert own.score(wrong).va_degree < 1.2 * own.score(none).va_degree
    assert min(*own.covered(good), *own.covered(wrong)) > 88
    assert good.rejected.empty and wrong.rejected.empty


def test_a_history_teaches_what_a_silent_meter_would_read_at_that_hour(train_once):
    grid, sensors = toy_grid(), toy_sensors()
    readings = recorded(grid, sensors, 2016).readings
    model = train_once(grid, sensor_table(sensors), exact_grid=True, history=readings.iloc[:1344])
    plain = Model(model.params.with_priors(pattern=None), torch.device("cpu"))
    later = readings.iloc[1344:]
    taught, untaught = (
        (own.estimate(later[["v0"]]).expected["p0"] - later["p0"]).std() for own in (model, plain)
    )
    assert taught < 0.7 * untaught
