"""Loads that come in bursts, metered by the half-hour, and the head of the feeder by the minute."""

import numpy as np
import pandas as pd
import pytest

from gridinv.engines.answer import Batch
from gridinv.engines.noise import in_steps, noise_groups
from gridinv.io.sensors import sensor_table
from gridinv.physics.sensors import Sensor
from gridinv.simulation import Scenario, noisy, solve_batched
from tests.toy import toy_grid

HEAD = (
    Sensor("v0", "v", "bus", 0, 0.0002),
    *(Sensor(f"{q}0", q, "line", 0, 0.002, "from") for q in "pq"),
)
HOUSES = tuple(Sensor(f"L{k}", "p", "load", k, 0.001, interval=1800.0) for k in (1, 3, 4, 5, 6))


@pytest.fixture(scope="module")
def day():
    """Each load has a level for each half-hour, and five times that in one minute of fifty."""
    grid, rng = toy_grid(), np.random.default_rng(3)
    level = rng.lognormal(-1.5, 0.6, (24, len(grid.loads))).repeat(30, 0)
    level *= np.where(rng.random(level.shape) < 0.02, 5, 1)
    y = np.tile(grid.nominal, (len(level), 1))
    y[:, : grid.layout.q.stop] *= np.tile(level, 2)
    time = pd.date_range("2025-01-06 00:01", periods=len(y), freq="1min")
    scenario = Scenario(time, y, np.tile(grid.closed, (len(y), 1)))
    truth = solve_batched(grid, HEAD + HOUSES, scenario)
    readings, slow = noisy(truth, HEAD + HOUSES, 0), [own.name for own in HOUSES]
    readings[slow] = readings[slow].resample("30min", closed="right", label="right").mean()
    return readings, truth.vm_pu, slow


@pytest.mark.parametrize("method", ["dipdnn", "wls"])
def test_means_sharpen_the_minutes_and_no_burst_gets_a_meter_rejected(train_once, day, method):
    readings, vm, slow = day
    model = train_once(toy_grid(), sensor_table(HEAD + HOUSES), exact_grid=True, method=method)
    result, alone = (
        model.estimate(own, every="1min") for own in (readings, readings.drop(columns=slow))
    )
    error = np.abs(result.vm_pu.to_numpy() - vm)
    assert (result.status != "ok").mean() < 0.01
    assert (error < 2 * result.vm_std_pu.to_numpy()).mean() > 0.9
    assert error.mean() < 0.8 * np.abs(alone.vm_pu.to_numpy() - vm).mean()


def test_a_gross_error_is_no_burst(train_once, day):
    model = train_once(toy_grid(), sensor_table(HEAD + HOUSES), exact_grid=True, method="dipdnn")
    readings = day[0].copy()
    readings.iloc[400, 0] += 0.2
    assert model.estimate(readings, every="1min").status.iloc[400] != "ok"


@pytest.mark.parametrize("seed", range(5))
def test_any_rows_of_a_batch_keep_the_noise_that_they_had_in_it(seed):
    rng = np.random.default_rng(seed)
    noise = rng.lognormal(size=12)
    doubt = noise * rng.lognormal(size=(200, 12)) * rng.lognormal(size=(200, 1))
    batch = in_steps(Batch(np.where(rng.random(doubt.shape) < 0.1, np.nan, 1), doubt), noise)
    whole, some = np.zeros(doubt.shape), rng.choice(200, 7, replace=False)
    for rows, steps in noise_groups(batch, noise):
        whole[rows] = steps
    assert len(np.unique(whole, axis=0)) > 1
    for rows, steps in noise_groups(batch.take(some), noise):
        assert (whole[some[rows]] == steps).all()
