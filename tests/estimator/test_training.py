"""The options of `train`: the user's own states, known switches, seeds and history."""

import numpy as np
import pandas as pd
import pytest
import torch

import gridinv
from gridinv.errors import OptionError, ReadingError
from gridinv.io.sensors import sensor_table
from gridinv.simulation import make_scenario, noisy, solve_batched
from gridinv.trained.codec import digest, encode
from tests.estimator.trials import trial
from tests.toy import toy_grid, toy_sensors

TOY = toy_grid(), sensor_table(toy_sensors())


def test_the_states_of_a_grid_are_found_by_themselves(toy_model):
    assert toy_model.domains[0] == "normal"
    assert set(toy_model.domains[1:]) == {"4-6 closed", "4-6 closed, 2-3 open"}


@pytest.fixture(scope="module")
def pinned(train_once):
    """Of the two states listed, the second moves a switch that is known."""
    return train_once(*TOY, states=[{"2-3": False}, {"4-6": True}], known=["4-6"])


def test_the_users_states_replace_those_found_and_a_known_switch_stays(pinned):
    assert pinned.domains == ("normal", "2-3 open")
    result = pinned.estimate(trial(pinned, "transfer", 30).readings)
    assert not result.switches["4-6"].any()


@pytest.mark.parametrize("smooth", [False, True])
def test_a_listed_state_may_leave_buses_dead(pinned, smooth):
    scenario = make_scenario(pinned.grid, 96, seed=5)
    scenario.closed[30:60, 0] = False
    truth = solve_batched(pinned.grid, toy_sensors(), scenario)
    result = pinned.estimate(noisy(truth, toy_sensors(), 5), smooth=smooth)
    assert np.flatnonzero(result.domain == "2-3 open").tolist() == list(range(30, 60))
    assert (result.status == "ok").mean() > 0.95
    assert result.vm_pu.iloc[30:60][[3, 4]].isna().all(axis=None)
    np.testing.assert_allclose(
        result.vm_pu.drop(columns=2), np.delete(truth.vm_pu, 2, 1), atol=3e-3
    )


def test_the_method_dipdnn_matches_informed_wls_and_is_trained_on_one_state(train_once):
    model = train_once(*TOY, method="dipdnn", exact_grid=True)
    own, moved = trial(model, "none", 1000), trial(model, "transfer", 100)
    result = model.estimate(own.readings)
    assert model.domains == ("normal",)
    assert max(own.score(result).over(own.informed)) <= 1.1
    assert all(92 <= share <= 98 for share in own.covered(result)), own.covered(result)
    assert not moved.silently_wrong(model.estimate(moved.readings)).any()


def test_a_seed_decides_the_model_and_the_callers_random_numbers_are_left_alone(train_once):
    shared, shares = train_once(*TOY, method="dipdnn", exact_grid=True), []
    torch.manual_seed(123)
    before = torch.get_rng_state()
    again = gridinv.train(
        *TOY, method="dipdnn", exact_grid=True, device="cpu", progress=shares.append
    )
    assert digest(encode(again.params)) == digest(encode(shared.params))
    assert torch.get_rng_state().equal(before)
    assert shares == sorted(shares) and shares[0] >= 0 and shares[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"method": "kalman"}, "'kalman'"),
        ({"device": "tpu"}, "'tpu'"),
        ({"device": "cuda:99"}, "'cuda:99'"),
        ({"seed": -1}, "seed"),
        ({"known": ["9-9"]}, "'9-9'"),
        ({"known": [4]}, "4"),
        ({"states": [{"9-9": True}]}, "'9-9'"),
        ({"states": {"2-3": False}}, "states"),
        ({"states": [{"2-3": "open"}]}, "'open'"),
        ({"states": [{"2-3": False}], "method": "dipdnn"}, "ciirl"),
        ({"history": pd.DataFrame(), "method": "wls"}, "ciirl"),
    ],
)
def test_a_bad_option_is_named(options, culprit):
    with pytest.raises(OptionError, match=culprit):
        gridinv.train(*TOY, **options)


def test_a_short_history_is_refused(toy_model):
    with pytest.raises(ReadingError, match="30 snapshots"):
        gridinv.train(*TOY, history=trial(toy_model, "none", 30).readings)
