"""What large grids and many sensors call for, brought about on small ones by lower thresholds."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import gridinv
from gridinv import limits
from gridinv.benchmark.layouts import load_meters, multiplied, scada_sensors
from gridinv.engines import variants
from gridinv.engines.hardware import thread_pools
from gridinv.errors import LimitError, OptionError
from gridinv.io.sensors import sensor_table
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls import WLS, tangent
from gridinv.priors import domains
from gridinv.priors.loads import broad_load_prior
from gridinv.report.latent import encode
from gridinv.training import samples, subset
from tests.estimator.trials import apart, fresh, trial, with_gaps
from tests.toy import toy_grid, toy_sensors

SENSORS = (*toy_sensors(), *load_meters(toy_grid()))


@pytest.fixture(scope="module")
def metered():
    """CIIRL reads 10 of its 27 sensors, and training holds a fifth of its snapshots at a time."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_MOST_READ", "_FEWEST_LEADING", "_MOST_LEADING"):
            patch.setattr(subset, name, 10)
        patch.setattr(samples, "_HELD_VALUES", 2e4)
        return gridinv.train(toy_grid(), sensor_table(SENSORS), exact_grid=True, device="cpu")


@pytest.mark.parametrize("shift", ["none", "transfer", "taps", "charging"])
def test_many_readings_are_all_used_and_changes_are_still_found(metered, shift):
    own = trial(metered, shift, 100)
    result = metered.estimate(own.readings)
    assert len(metered.params.learned.subset) == 10 and "10 of them" in " ".join(metered.notes)
    ratio = own.score(result).over(own.informed)
    assert ratio.va_degree < 1.2 and ratio.vm_pu < 1.7  # only the yardstick is told the tap
    assert min(own.covered(result)) > 88 and (result.status == "ok").mean() > 0.95
    assert (result.switches.to_numpy() == own.truth.scenario.closed).mean() > 0.95
    assert (result.taps.to_numpy() == own.truth.scenario.y[:, metered.grid.layout.taps]).all()


def test_a_gross_error_is_rejected_in_a_sensor_that_ciirl_does_not_read(metered):
    params, own = metered.params, trial(metered, "none", 100)
    k = next(k for k in np.flatnonzero(params.voltmeters) if k not in params.learned.subset)
    readings = own.readings.copy()
    readings.iloc[::10, k] += 0.05
    result = metered.estimate(readings)
    assert (result.status.iloc[::10] == "corrected").all()
    assert own.score(result).over(own.informed).vm_pu < 1.7


@pytest.mark.parametrize("absent", [slice(1, 9), slice(None)])
def test_the_leading_sensors_may_be_absent(metered, absent):
    own = trial(metered, "none", 100)
    readings = own.readings.copy()
    readings.iloc[:, list(metered.params.learned.subset[absent])] = np.nan
    result = metered.estimate(readings)
    assert own.score(result).vm_pu < 0.003 and min(own.covered(result)) > 85


def test_such_a_model_is_saved_copied_and_drawn_but_is_no_module(metered, tmp_path):
    readings = trial(metered, "transfer", 100).readings[:10]
    result = metered.estimate(readings)
    metered.save(tmp_path / "model.safetensors")
    for again in (
        gridinv.load_model(tmp_path / "model.safetensors", device="cpu"),
        copy.deepcopy(metered),
    ):
        assert apart(result, again.estimate(readings)).max() < 0.01
    assert np.isfinite(encode(result, np.arange(10), "Zc")[0]).all()
    with pytest.raises(OptionError, match="27 sensors"):
        metered.module()


def test_the_sparse_decoder_answers_as_the_dense_one(toy_model, monkeypatch):
    readings = trial(toy_model, "all", 60).readings
    dense = toy_model.estimate(readings)
    monkeypatch.setattr(variants, "_MOST_DENSE", 0)
    model = fresh(toy_model)
    assert apart(dense, model.estimate(readings)).max() < 0.1
    assert not model.estimator.engines.trained.decoder.dense


def test_gaps_among_many_readings_are_as_among_few(metered, monkeypatch):
    usual, meters = broad_load_prior(toy_grid()), Meters(Network(toy_grid()), SENSORS)
    values = with_gaps(trial(metered, "none", 100).readings[:12], 0.2).to_numpy()
    few = WLS(meters, usual.mean, usual.spread).solve(values)
    monkeypatch.setattr(tangent, "_EXACT_VALUES", 0)
    many = WLS(meters, usual.mean, usual.spread).solve(values)
    np.testing.assert_allclose(many.vm_pu, few.vm_pu, atol=1e-6)
    np.testing.assert_allclose(many.vm_std_pu, few.vm_std_pu, rtol=0.25)
    np.testing.assert_allclose(many.normalised, few.normalised, rtol=0.3, atol=1e-3)


def test_states_that_training_has_no_time_for_are_left_to_the_search(monkeypatch):
    grid, sensors = multiplied(toy_grid(), toy_sensors(), 3)
    monkeypatch.setattr(domains, "_TRIAL_VALUES", 0)
    monkeypatch.setattr(domains, "_FEWEST_TRIALS", 3)
    found, notes = domains.find_domains(grid, sensors, None, ())
    assert len(found) == 3 and found[0].rough and "one in 3" in notes[0]


def test_a_grid_past_a_limit_is_refused_before_any_training(toy_model, monkeypatch):
    given, history = (toy_grid(), sensor_table(toy_sensors())), trial(toy_model).readings
    monkeypatch.delattr(samples.Samples, "__init__")
    monkeypatch.setattr(limits, "CALIBRATED_SIZE", replace(limits.CALIBRATED_SIZE, most=200))
    with pytest.raises(LimitError, match="no history"):
        gridinv.train(*given, history=history)
    monkeypatch.setattr(limits, "LEARNED_SIZE", replace(limits.LEARNED_SIZE, most=11))
    with pytest.raises(LimitError, match="12 nodes and loads"):
        gridinv.train(*given)


def test_training_takes_one_thread_and_gives_the_others_back():
    class SeenError(Exception):
        pass

    def look(_):
        raise SeenError([threads() for threads, _ in thread_pools()])

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(SeenError) as seen:
            gridinv.train(toy_grid(), sensor_table(toy_sensors()), progress=look)
        assert set(seen.value.args[0]) == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_large_feeder_gets_a_voltmeter_at_each_regulator():
    grid = gridinv.load_grid("ieee123")
    metered = {sensor.element for sensor in scada_sensors(grid) if sensor.quantity.is_voltmeter}
    assert {grid.nodes[tap.poles[0][0]].bus for tap in grid.taps} <= metered
