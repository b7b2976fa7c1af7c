"""What a history teaches of the meters and the loads, on a grid that is exact."""

from dataclasses import replace

import numpy as np
import pytest

from gridinv.io.sensors import sensor_table
from tests.estimator.trials import trial, with_gaps
from tests.toy import toy_grid, toy_sensors

TOY = toy_grid(), sensor_table(toy_sensors())


def through_faulty_meters(readings, seed):
    """v5 reads 0.01 pu too high, and v1 has three times its stated noise."""
    extra = 0.001 * 8**0.5 * np.random.default_rng(seed).standard_normal(len(readings))
    return readings.assign(v5=readings["v5"] + 0.01, v1=readings["v1"] + extra)


@pytest.fixture(scope="module")
def taught(toy_model, train_once):
    """Two weeks of history, with faulty meters, gaps and gross errors."""
    history = through_faulty_meters(trial(toy_model, "none", 1344, step=1).readings, 0)
    gross = np.random.default_rng(1).random(history.shape) < 0.003
    return train_once(*TOY, history=with_gaps(history + 0.1 * gross, 0.05), exact_grid=True)


@pytest.mark.slow
def test_history_names_the_biased_and_the_noisy_meter(taught):
    learned, notes = taught.calibration, " ".join(taught.notes)
    assert learned["bias"][learned["bias"] != 0].to_dict() == {"v5": pytest.approx(0.01, abs=5e-4)}
    assert learned["std_dev"]["v1"] == pytest.approx(0.003, rel=0.15)
    assert "more noise than is stated for 'v1'" in notes
    assert "'v5' reads 1.0% more" in taught.corrections["finding"][0]


def test_history_blames_no_sound_meters(taught):
    notes = " ".join(taught.notes)
    assert [name for name in taught.sensors if repr(name) in notes] == ["v1"]
    assert taught.corrections[["kind", "element"]].to_numpy().tolist() == [["gain", "v5"]]


@pytest.mark.parametrize("shift", ["none", "transfer", "solar", "taps"])
def test_history_mends_the_meters_and_keeps_what_it_never_showed(taught, toy_model, shift):
    own = trial(toy_model, shift, 500, step=3)
    readings = through_faulty_meters(own.readings, 2)
    result = taught.estimate(readings)
    real = tuple(replace(s, std_dev=0.003) if s.name == "v1" else s for s in own.sensors)
    mended = readings.assign(v5=own.readings["v5"]).to_numpy()
    informed = replace(own, sensors=real, values=mended).informed
    assert own.score(result).vm_pu <= (1.4 if shift == "taps" else 1.25) * informed.vm_pu
    assert (result.status == "ok").mean() > 0.97
    assert (toy_model.estimate(readings).status == "ok").mean() < 0.1


def test_a_bias_of_whole_tap_steps_is_not_called_sure_and_does_no_harm(toy_model, train_once):
    """Both voltmeters behind the regulator read two steps too high."""
    own = trial(toy_model, "none", 960, step=1)
    history = own.readings + 0.0125 * own.readings.columns.isin(["v3", "v4"])
    model = train_once(*TOY, history=history, exact_grid=True)
    assert (model.corrections["probability"] < 0.95).all()
    assert "'RG' at 4" in " ".join(model.notes)
    after, before = (own.score(each.estimate(history)).vm_pu for each in (model, toy_model))
    assert after <= 1.02 * before


def test_gaps_in_the_history_do_no_harm(toy_model, train_once):
    history = with_gaps(trial(toy_model, "none", 960, step=1).readings, 0.5)
    model = train_once(*TOY, history=history, exact_grid=True)
    assert (model.calibration["std_dev"] >= 0.8 * toy_model.calibration["std_dev"]).all()
    assert (model.estimate(trial(toy_model).readings).status == "ok").mean() > 0.97
