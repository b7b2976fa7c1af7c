"""A model with tolerances, and one that a history has corrected, against the true voltages."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import gridinv
from gridinv.calibration.history import History
from gridinv.calibration.residual import candidates
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.pipeline import estimate_file
from gridinv.trained.parameters import Calibration
from tests.calibration.histories import recorded, swapped, with_line_errors
from tests.toy import toy_grid, toy_sensors

SENSORS = toy_sensors()
TOY = toy_grid(), sensor_table(SENSORS)
TRUE = with_line_errors(toy_grid(), 4)
TIED = np.array([False, True])


def through_the_meters(readings):
    """p3 is reversed, p0 and q0 are swapped, and the clock of v6 is an hour ahead."""
    return swapped(readings.assign(p3=-readings.p3, v6=readings.v6.shift(4)), ("p0", "q0"))


@pytest.mark.parametrize("method", ["ciirl", "wls"])
def test_tolerances_keep_the_error_bars_honest_on_wrong_lines(train_once, method):
    exact, tolerant = (train_once(*TOY, method=method, **own) for own in ({"exact_grid": True}, {}))
    trials = [recorded(with_line_errors(toy_grid(), seed), SENSORS, 96, seed) for seed in range(12)]

    def covered(model):
        return np.mean([own.covered(model.estimate(own.readings)) for own in trials], axis=0)

    assert min(covered(tolerant)) >= 92 and covered(exact)[1] < 70
    assert np.mean([tolerant.estimate(own.readings).status == "ok" for own in trials]) > 0.98


def test_the_users_tolerances_size_the_error_bars():
    readings, none = recorded(toy_grid(), SENSORS, 4).readings, {"resistance": 0, "reactance": 0}
    options = [{"exact_grid": True}, {"tolerances": none | {"length": 0.02}}, {}]
    models = (gridinv.train(*TOY, method="wls", **own) for own in options)
    exact, fine, usual = (own.estimate(readings).va_std_degree.mean(axis=None) for own in models)
    assert exact < fine < 0.6 * usual


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tolerances": {"lenght": 0.1}}, "'lenght' is unknown"),
        ({"tolerances": {"length": 15}}, "0.2 for 20%"),
        ({"tolerances": {"length": 0.1}, "exact_grid": True}, "one or the other"),
    ],
)
def test_bad_tolerances_are_refused(options, words):
    with pytest.raises(OptionError, match=words):
        gridinv.train(*TOY, **options)


def test_readings_that_disagree_with_the_file_name_the_remedy():
    model = gridinv.train(*TOY, method="wls")
    lines = tuple(replace(own, admittance=own.admittance / 2) for own in toy_grid().branches)
    wrong, right = (
        recorded(g, SENSORS, 96).readings for g in (replace(TRUE, branches=lines), TOY[0])
    )
    assert "--history" in " ".join(model.estimate(wrong).notes)
    assert model.estimate(right).notes == ()


@pytest.fixture(scope="module")
def corrected(train_once):
    return train_once(*TOY, history=through_the_meters(recorded(TRUE, SENSORS, 1344).readings))


@pytest.fixture(scope="module")
def day():
    return recorded(TRUE, SENSORS, 300, seed=1)


def test_the_faults_are_listed_with_the_sure_ones_first(corrected):
    table = corrected.corrections
    assert list(table)[:6] == ["kind", "element", "filed", "learned", "std_dev", "probability"]
    meters = table[table["element"].isin(corrected.sensors) & (table["probability"] > 0.95)]
    assert set(zip(meters["kind"], meters["element"], strict=True)) == {
        ("sign", "p3"),
        ("swap", "p0"),
        ("clock", "v6"),
    }
    assert (table["probability"] >= 0.95).is_monotonic_decreasing


@pytest.mark.parametrize("shift", ["none", "transfer"])
def test_the_corrected_model_is_right_even_in_a_state_that_the_history_never_showed(
    corrected, shift
):
    own = recorded(TRUE, SENSORS, 300, seed=2, shift=shift)
    result = corrected.estimate(through_the_meters(own.readings))
    assert own.score(result).vm_pu < 1.3 * own.informed.vm_pu
    assert min(own.covered(result)) > 88 and (result.status == "ok").mean() > 0.95


def test_expected_readings_are_in_the_users_columns_and_cover_a_lost_meter(corrected, day):
    readings = through_the_meters(day.readings)
    result = corrected.estimate(readings.assign(v4=np.nan, p3=np.nan))
    assert list(result.expected) == list(readings)
    off = ((result.expected - readings) / result.expected_std).drop(columns="v6")
    assert (off.abs() < 2).mean().min() > 0.9
    assert 0.4 < off["v4"].std() < 1.2 and 0.4 < off["p3"].std() < 1.2


def test_every_path_undoes_the_wiring(corrected, day, tmp_path):
    readings = through_the_meters(day.readings)
    corrected.save(tmp_path / "model.safetensors")
    model = gridinv.load_model(tmp_path / "model.safetensors", device="cpu")
    pd.testing.assert_frame_equal(model.corrections, corrected.corrections)
    whole, blocks = model.estimate(readings), []
    readings.to_csv(tmp_path / "in.csv")
    estimate_file(model, tmp_path / "in.csv", None, rows=100, each=lambda r: blocks.append(r.vm_pu))
    assert np.abs(pd.concat(blocks).to_numpy() - whole.vm_pu.to_numpy()).max() < 1e-5
    assert whole.rejected.query("sensor == 'v6'")["reason"].tolist() == 4 * ["clock out of step"]
    one = model.estimate_one(readings.iloc[50])
    tensors = model.module()(torch.tensor(readings.iloc[50:51].to_numpy()))
    assert one.rejected == ("v6",) and tensors.rejected[0].tolist() == [c == "v6" for c in readings]
    assert one.vm_pu == pytest.approx(day.truth.vm_pu[50], abs=0.003)
    assert tensors.vm_pu[0].numpy() == pytest.approx(one.vm_pu, abs=1e-5)


@pytest.mark.slow
def test_what_the_physics_misses_is_learned_and_dipdnn_gains_only_where_it_is_curved(
    corrected, day
):
    """v4 sags further than any impedance would make it, once its arm's load is high."""

    def sagging(readings):
        return readings.assign(v4=readings.v4 - 0.05 * (readings.p1 - 0.45) ** 2)

    def learned(readings):
        history = History(readings.to_numpy(), None, np.zeros(len(readings), dtype=int))
        return candidates(params, history, 0, torch.device("cpu"))

    params, past = (
        replace(corrected.params, calibration=Calibration()),
        recorded(TRUE, SENSORS, 1344).readings,
    )
    linear, deep = learned(past).values()
    assert deep.error > 0.97 * linear.error
    linear, deep = learned(sagging(past)).values()
    assert deep.error < 0.97 * linear.error < 0.97
    errors = []
    for residual in ({}, deep.tensors):
        model = gridinv.Model(params.with_learned(residual=residual), torch.device("cpu"))
        result = model.estimate(day.readings.assign(v4=np.nan))
        errors.append((result.expected["v4"] - sagging(day.readings)["v4"]).pow(2).mean() ** 0.5)
    assert errors[1] < 0.9 * errors[0]
