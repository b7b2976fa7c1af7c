"""Every way to the same estimate gives the same answer."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from gridinv.errors import OptionError, ReadingError
from gridinv.estimator.model import Model
from gridinv.estimator.outcome import STATUSES
from gridinv.io.sensors import sensor_table
from gridinv.lanes.runner import Runner
from tests.estimator.trials import apart, trial, with_gaps

# In error bars. Float32 sums in another order move an estimate by less than this.
ROUNDING = 0.05


def fresh(model):
    return Model(model._knowledge, torch.device("cpu"))


def mixed(model, gaps, each=100):
    """Three kinds of snapshot in turn, with gaps and a few gross errors."""
    parts = [trial(model, shift, each).readings for shift in ("none", "all", "random-taps")]
    readings = pd.concat(parts).sample(frac=1, random_state=0).reset_index(drop=True)
    readings.iloc[::10, 3] += 0.05
    return with_gaps(readings, gaps)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_the_compiled_estimator_equals_torch(ieee123_model, gaps, monkeypatch):
    monkeypatch.setattr("gridinv.lanes.runner._SHORT_BATCH", 0)
    pytest.importorskip("llvmlite")
    readings, plain = mixed(ieee123_model, gaps, 200), fresh(ieee123_model)
    plain._engine.ciirl.runner = Runner(compiled=False)
    found, expected = ieee123_model.estimate(readings), plain.estimate(readings)
    assert (apart(expected, found) < ROUNDING).mean() > 0.995
    assert (found.status == expected.status).mean() > 0.995
    assert np.isclose(found.vm_std_pu, expected.vm_std_pu, rtol=0.02).mean() > 0.995


@pytest.mark.parametrize("smooth", [False, True])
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
    model = train_once(toy_model.grid, sensor_table(toy_model._knowledge.sensors), method=method)
    readings = mixed(toy_model, 0.1).iloc[:40].copy()
    readings.iloc[7] = np.nan
    whole = model.estimate(readings)
    for time, row in readings.iterrows():
        one = model.estimate_one(row[list(model.sensors)].tolist())
        assert one.status == whole.status[time]
        assert one.domain == ("" if one.status == "failed" else whole.domain[time])
        assert set(one.rejected) == set(whole.rejected.query("time == @time")["sensor"])
        for name in ("vm_pu", "vm_std_pu", "va_degree", "va_std_degree", "p_mw", "q_mvar"):
            tolerance = 2e-5 if "pu" in name else 1e-3
            assert_allclose(getattr(one, name), getattr(whole, name).loc[time], atol=tolerance)


@pytest.mark.parametrize("values", [[1.0], "text", None, np.ones((2, 12)), {"v0": 1}])
def test_one_snapshot_of_the_wrong_shape_is_refused(toy_model, values):
    with pytest.raises(ReadingError, match="12 numbers"):
        toy_model.estimate_one(values)


def test_changing_a_results_table_changes_no_other_result(toy_model):
    readings = trial(toy_model, "none", 30).readings
    first, second = toy_model.estimate(readings), toy_model.estimate(readings)
    expected = second.vm_pu.copy()
    first.vm_pu.iloc[:] = 0
    assert second.vm_pu.equals(expected) and toy_model.estimate(readings).vm_pu.equals(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_module_equals_estimate(toy_model, dtype):
    readings = mixed(toy_model, 0.1).copy()
    readings.iloc[7] = np.nan
    expected, found = (
        toy_model.estimate(readings),
        toy_model.module(dtype)(torch.tensor(readings.values)),
    )
    assert found.vm_pu.dtype == dtype
    assert [STATUSES[k] for k in found.status] == expected.status.tolist()
    assert_allclose(found.vm_pu, expected.vm_pu, atol=2e-5)
    assert_allclose(found.va_std_degree, expected.va_std_degree, atol=1e-3)


def test_a_module_that_may_not_wait_gives_the_same_and_never_looks(toy_model, monkeypatch):
    pytest.importorskip("llvmlite")
    x = torch.tensor(mixed(toy_model, 0.1).values, dtype=torch.float32)
    x[7] = torch.nan
    expected, module = toy_model.module()(x), toy_model.module(wait=False)
    module(x[:1])
    with monkeypatch.context() as patch:
        for name in ("__bool__", "__float__", "item", "tolist", "nonzero", "unique"):
            patch.setattr(torch.Tensor, name, None)
        found = module(x)
    assert set(expected.status.tolist()) >= {0, 1, 3}
    assert torch.equal(found.status, expected.status)
    assert_allclose(found.vm_pu, expected.vm_pu, atol=2e-5)
    assert_allclose(found.vm_std_pu, expected.vm_std_pu, rtol=0.01)
    with pytest.raises(OptionError, match="wait"):
        module(x.requires_grad_())


@pytest.mark.parametrize("flaw", ["none", "gap", "gross error"])
@pytest.mark.parametrize("shift", ["none", "all"])
def test_the_modules_gradients_equal_finite_differences(toy_model, shift, flaw):
    module, noise = (
        toy_model.module(torch.float64),
        torch.tensor(toy_model.calibration["std_dev"].values),
    )
    x = torch.tensor(trial(toy_model, shift, 30).readings.values[11])
    x[4] += {"none": 0, "gap": torch.nan, "gross error": 0.05}[flaw]
    weights = torch.linspace(-1, 2, 14, dtype=torch.float64)

    def score(readings):
        out = module(readings)
        return torch.cat([100 * out.vm_pu, out.va_degree], dim=1) @ weights

    with torch.no_grad():
        steps = 1e-4 * torch.diag(noise)
        expected = (score(x + steps) - score(x - steps)) / 2e-4
    (slope,) = torch.autograd.grad(score(x.requires_grad_()[None]).sum(), x)
    assert_allclose(slope * noise, expected, atol=1e-3 * float(expected.abs().max()))
    assert (slope[4] == 0) == (flaw != "none")


def test_a_rejected_reading_leaves_the_gradients_that_a_gap_would(ieee123_model):
    with torch.inference_mode():
        module = ieee123_model.module()
    x, slopes = torch.tensor(trial(ieee123_model, "none", 30).readings.values[:6]), []
    for value in (99, torch.nan):
        own = x.clone()
        own[range(6), [4, 6, 8, 10, 16, 20]] = value
        out = module(own.requires_grad_())
        assert out.status.tolist() == [int(value == 99)] * 6
        slopes += torch.autograd.grad(out.vm_pu.sum(), own)
    assert_allclose(*slopes, equal_nan=False)


def test_a_failed_snapshot_does_not_spoil_the_gradients_of_the_others(toy_model):
    x = torch.tensor(trial(toy_model, "none", 30).readings.values[:3])
    x[1] = torch.nan
    toy_model.module()(x.requires_grad_()).vm_pu[[0, 2]].sum().backward()
    assert x.grad.isfinite().all() and x.grad[[0, 2]].abs().sum(1).min() > 0


def test_the_module_refuses_what_it_cannot_do(toy_model, train_once):
    with pytest.raises(ReadingError, match=r"\(snapshots, 12\)"):
        toy_model.module()(torch.ones(12))
    with pytest.raises(OptionError, match="float32"):
        toy_model.module(torch.float64, wait=False)
    with pytest.raises(OptionError, match="wls"):
        train_once("ieee8", method="wls").module()
