"""Every way to the same estimate gives the same answer."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from gridinv.errors import ReadingError
from gridinv.io.sensors import sensor_table
from gridinv.jit import Runner
from tests.estimator.trials import apart, fresh, mixed, trial

# In error bars. Float32 sums in another order move an estimate by less than this.
ROUNDING = 0.05


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_the_compiled_estimator_equals_torch(ieee123_model, gaps, monkeypatch):
    monkeypatch.setattr("gridinv.jit.runner._SHORT_BATCH", 0)
    pytest.importorskip("llvmlite")
    readings, plain = mixed(ieee123_model, gaps, 200), fresh(ieee123_model)
    plain.estimator.engines.trained.ciirl.runner = Runner(compiled=False)
    found, expected = ieee123_model.estimate(readings), plain.estimate(readings)
    assert (apart(expected, found) < ROUNDING).mean() > 0.995
    assert (found.status == expected.status).mean() > 0.995
    assert np.isclose(found.vm_std_pu, expected.vm_std_pu, rtol=0.02).mean() > 0.995


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.slow
def test_the_same_call_gives_the_same_bits_and_leaves_the_readings_alone(toy_model, smooth):
    readings = mixed(toy_model, 0.1)
    before, model = readings.copy(), fresh(toy_model)
    first = model.estimate(readings, smooth=smooth)
    model.estimate(readings.iloc[:30])
    for other in (model, toy_model):
        again = other.estimate(readings, smooth=smooth)
        for name in ("vm_pu", "va_degree", "vm_std_pu", "status", "tap_probability", "rejected"):
            assert getattr(again, name).equals(getattr(first, name)), name
    assert readings.equals(before)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_snapshots_answer_does_not_depend_on_its_neighbours(ieee123_model, gaps):
    readings = mixed(ieee123_model, gaps)
    whole = ieee123_model.estimate(readings)
    for rows in (np.arange(300)[::-1], np.arange(0, 300, 7), np.arange(5)):
        part = ieee123_model.estimate(readings.iloc[rows])
        assert (part.status == whole.status.iloc[rows]).all()
        off = (part.vm_pu - whole.vm_pu.iloc[rows]).abs() / part.vm_std_pu
        assert off.max(axis=None) < ROUNDING


@pytest.mark.parametrize("method", ["ciirl", "wls"])
def test_one_snapshot_a_call_equals_the_batch(toy_model, train_once, method):
    model = train_once(toy_model.grid, sensor_table(toy_model.params.sensors), method=method)
    readings = mixed(toy_model, 0.1).iloc[: {"ciirl": 12, "wls": 40}[method]].copy()
    readings.iloc[7] = np.nan
    whole = model.estimate(readings)
    same = []
    for time, row in readings.iterrows():
        one = model.estimate_one(row[list(model.sensors)].tolist())
        assert one.status == whole.status[time]
        assert one.domain == ("" if one.status == "failed" else whole.domain[time])
        assert set(one.rejected) == set(whole.rejected.query("time == @time")["sensor"])
        assert not (abs(one.vm_pu - whole.vm_pu.loc[time]) > 2 * whole.vm_std_pu.loc[time]).any()
        names = "vm_pu", "vm_std_pu", "va_degree", "va_std_degree", "p_mw", "q_mvar"
        same.append(all(_is_close(name, one, whole, time) for name in names))
    # A batch also weighs what a snapshot's neighbours suggest, and wls has more rivals.
    assert np.mean(same) >= {"ciirl": 1, "wls": 0.5}[method]


def _is_close(name, one, whole, time):
    tolerances = 0.05 * ("std" in name), 2e-5 if "pu" in name else 1e-3
    return np.allclose(getattr(one, name), getattr(whole, name).loc[time], *tolerances, True)


@pytest.mark.parametrize("values", [[1.0], "text", None, np.ones((2, 12)), np.ones((6, 2))])
def test_one_snapshot_of_the_wrong_shape_is_refused(toy_model, values):
    with pytest.raises(ReadingError, match="12 numbers"):
        toy_model.estimate_one(values)


def test_one_snapshot_heeds_labels_and_masks(toy_model):
    table = trial(toy_model, "none", 30).readings
    row, values = table.iloc[0], table.to_numpy()[0]
    expected = toy_model.estimate_one(values).vm_pu
    for given in (row[::-1], table.iloc[:1, ::-1], table.reset_index().iloc[0], pd.Series(values)):
        assert_allclose(toy_model.estimate_one(given).vm_pu, expected, atol=1e-7)
    for given in (row[::-1].to_dict(), next(table.iloc[:, ::-1].itertuples(index=False))):
        assert_allclose(toy_model.estimate_one(given).vm_pu, expected, atol=1e-7)
    gap = np.arange(12) == 4
    expected = toy_model.estimate_one(np.where(gap, np.nan, values)).vm_pu
    for given in (row[~gap], np.ma.array(values + 0.002 * gap, mask=gap)):
        assert_allclose(toy_model.estimate_one(given).vm_pu, expected, atol=1e-7)
    with pytest.raises(ReadingError, match="nowhere"):
        toy_model.estimate_one(row.rename({row.index[0]: "nowhere"}))


def test_editing_one_table_changes_no_other_table(ieee123_model):
    readings = trial(ieee123_model, "none", 30).readings.rename_axis("time")
    result, expected = ieee123_model.estimate(readings), ieee123_model.estimate(readings)
    result.vm_pu.iloc[:] *= 4.16
    taps = result.taps
    taps.iloc[:] = 9
    status = result.status
    status.iloc[0] = "failed"
    assert result.domain.equals(expected.domain)
    result.vm_pu.index.name, result.vm_pu.columns.name = "t", "node"
    assert result.q_mvar.equals(expected.q_mvar) and result.changes.equals(expected.changes)
    assert readings.index.name == result.q_mvar.index.name == "time"
    assert ieee123_model.grid.labels.name == "bus"
    one = ieee123_model.estimate_one(readings.iloc[0])
    one.vm_pu *= 4.16
    assert_allclose(one.q_mvar, expected.q_mvar.iloc[0], atol=1e-3)


def test_error_bars_keep_their_precision_with_a_tap_far_from_normal(ieee123_model):
    readings = trial(ieee123_model, "none", 96).readings.copy()
    readings["v_11"] -= 15 * 0.00625  # the one voltmeter behind RG2
    x = torch.tensor(readings.values)
    found, expected = (ieee123_model.module(kind)(x) for kind in (torch.float32, torch.float64))
    accepted = expected.status_code >= 2
    assert accepted.sum() > 48
    assert_allclose(found.vm_std_pu[accepted], expected.vm_std_pu[accepted], rtol=0.02)


def test_changing_a_results_table_changes_no_other_result(toy_model):
    readings = trial(toy_model, "none", 30).readings
    first, second = toy_model.estimate(readings), toy_model.estimate(readings)
    expected = second.vm_pu.copy()
    first.vm_pu.iloc[:] = 0
    assert second.vm_pu.equals(expected) and toy_model.estimate(readings).vm_pu.equals(expected)
