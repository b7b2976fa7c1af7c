"""Loads with tails, lines against meters, and the same verdict by every way in."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import gridinv
from gridinv.benchmark.suburb import simulate, street
from gridinv.benchmark.trial import Trial
from gridinv.inference.chain import PRIOR_SHARE, probabilities
from gridinv.io.sensors import sensor_table
from gridinv.simulation import make_scenario, noisy, solve_batched
from tests.calibration.histories import swapped
from tests.estimator.trials import trial
from tests.search.days import DURING, day_with
from tests.toy import line, toy_grid, toy_sensors


@pytest.mark.parametrize("seed", range(3))
def test_the_chain_equals_a_sum_over_every_path(seed):
    rng = np.random.default_rng(seed)
    evidence, prior = 3 * rng.standard_normal((4, 3)), np.tile([0.0, -2, -5], (4, 1))
    evidence[2, 1], change = -np.inf, rng.uniform(1, 3) * (1 - np.eye(3))
    expected, rows = np.zeros((4, 3)), np.arange(4)
    for path in map(np.array, product(range(3), repeat=4)):
        own = prior[rows, path]
        begun = np.diff(own, prepend=0).clip(max=0).sum()
        log = evidence[rows, path].sum() + PRIOR_SHARE * own.sum() + (1 - PRIOR_SHARE) * begun
        expected[rows, path] += np.exp(log - change[path[:-1], path[1:]].sum())
    found = probabilities(evidence, prior, change)
    assert_allclose(found, expected / expected.sum(1, keepdims=True), atol=1e-9)


@pytest.fixture(scope="module")
def suburb():
    return simulate(street(20), days=1, further_days=1, chargers=3, missing=0)


@pytest.fixture(scope="module", params=["ciirl", "wls"])
def homes(request, suburb, tmp_path_factory):
    right, _ = suburb.write_grids(tmp_path_factory.mktemp("suburb"))
    return gridinv.train(right, suburb.sensors, method=request.param)


def test_new_chargers_are_believed(suburb, homes):
    result, true = homes.estimate(suburb.further), suburb.kw.loc[suburb.further.index]
    assert (true[list(suburb.chargers)].max() > 7).any()
    assert (result.status == "ok").mean() > 0.95
    assert np.quantile(abs(1e3 * result.load_p_mw.to_numpy() - true), 0.999) < 0.1


def test_power_that_the_voltages_contradict_is_rejected(suburb, homes):
    farthest = f"p_{(suburb.volts.std()).idxmax()}"
    readings = suburb.history.copy()
    readings.loc[readings.index[20:36], farthest] += 20
    rejected = homes.estimate(readings).rejected
    assert set(rejected.sensor) == {farthest} and len(rejected) >= 15


def test_the_error_bars_cover_a_wrong_line_as_well_as_a_wrong_voltmeter(train_once):
    sensors = [own for own in toy_sensors() if own.name != "v5"]
    model = train_once(toy_grid(), sensor_table(sensors), method="wls")
    grid = toy_grid()
    longer = replace(grid, branches=(*grid.branches[:4], line(4, 5, 6, 0.08 + 0.16j)))
    scenario = make_scenario(longer, 96, seed=3)
    scenario.y[:, grid.layout.q] *= 3
    truth = solve_batched(longer, sensors, scenario)
    day = Trial(grid, sensors, truth, noisy(truth, sensors, 3).to_numpy())
    result = model.estimate(day.readings)
    assert "along 5-6 may be far from the filed one" in " ".join(result.notes)
    assert day.silently_wrong(result).mean() < 0.05


@pytest.mark.parametrize("fault", ["swapped", "flipped"])
def test_the_tracker_comes_to_the_verdict_of_the_batch(train_once, fault):
    model = train_once(toy_grid(), sensor_table(toy_sensors()), exact_grid=True, method="wls")
    day = trial(model, "none", 12, step=1).readings
    readings = swapped(day, ("p0", "p3")) if fault == "swapped" else day.assign(p0=-day.p0)
    tracker, batch = model.tracker(), model.estimate(readings)
    last = [tracker.update(time, row) for time, row in readings.iterrows()][-1]
    assert last.status == batch.status.iloc[-1] != "ok"
    assert {*last.rejected} == {*batch.rejected.query("time == time.max()").sensor}
    assert_allclose(last.vm_pu, batch.vm_pu.iloc[-1], atol=1e-4)


def test_the_module_has_gradients_in_an_outage(toy_model):
    values = torch.tensor(day_with(toy_model, closed=[False, False]).values[DURING][:1])
    module, k = toy_model.module(torch.float64), toy_model.sensors.index("v6")
    found = module(values.requires_grad_()).vm_pu[0]
    found[6].backward()
    moved = module(values.detach() + 1e-4 * torch.eye(values.shape[1])[k]).vm_pu[0]
    assert found[3:5].isnan().all() and values.grad[0, k] > 0.1
    assert values.grad[0, k].item() == pytest.approx((moved - found)[6].item() / 1e-4, rel=0.05)


def test_a_meter_that_is_absent_from_the_start_is_said_once(toy_model):
    readings = trial(toy_model, "none", 48, step=1).readings.copy()
    readings.iloc[:30, readings.columns.get_loc("v5")] = 0
    readings.iloc[10, 0] += 0.05
    result = toy_model.estimate(readings)
    assert np.flatnonzero(result.status != "ok").tolist() == [10]
    assert sum("'v5'" in note for note in result.notes) == 1 and len(result.rejected) == 31


def test_a_sag_of_one_phase_gets_no_meter_rejected(suburb, homes):
    grid, readings = homes.grid, suburb.history.copy()
    sagging = [f"v_{own.name}" for own in grid.loads if grid.nodes[own.port[0]].phase == "a"]
    readings.loc[readings.index[20:23], sagging] *= 0.94
    result = homes.estimate(readings)
    assert len(sagging) > 3 and result.rejected.empty and set(result.status) == {"ok"}
    found = result.expected[sagging].iloc[20:23]
    assert_allclose(found, readings[sagging].iloc[20:23], rtol=0.01)
