"""The estimator as a torch module, and among a caller's own settings of torch."""

import copy
from contextlib import ExitStack
from itertools import combinations, product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd import forward_ad

import gridinv
from gridinv.errors import OptionError, ReadingError
from gridinv.inference.screening import possible_range
from gridinv.io.sensors import sensor_table
from tests.estimator.trials import fresh, mixed, trial
from tests.toy import toy_grid, toy_sensors

SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "another default device": lambda: torch.device("meta"),
    "inference mode": torch.inference_mode,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_module_equals_estimate(toy_model, dtype):
    readings = mixed(toy_model, 0.1).copy()
    readings.iloc[7], readings.iloc[8, 3], readings.iloc[9, 8] = np.nan, 9.9e37, -9999
    readings.iloc[11, 5:] = 1e300
    expected, found = (
        toy_model.estimate(readings),
        toy_model.module(dtype)(torch.tensor(readings.values)),
    )
    assert found.vm_pu.dtype == dtype
    assert found.status_code.tolist() == expected.status_code.tolist()
    listed = zip(expected.rejected["time"], expected.rejected["sensor"], strict=True)
    assert [(k, toy_model.sensors[j]) for k, j in found.rejected.nonzero().tolist()] == [*listed]
    assert_allclose(found.vm_pu, expected.vm_pu, atol=2e-5)
    # Only the batch weighs a snapshot's rivals together with its neighbours'.
    close = np.isclose(found.va_std_degree, expected.va_std_degree, 0.05, 1e-3, equal_nan=True)
    assert close.mean() > 0.99


@pytest.mark.slow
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
    assert set(expected.status_code.tolist()) >= {0, 2, 3}
    # Only the module that waits can search further, which changes a few snapshots.
    same = (found.status_code == expected.status_code) & torch.isclose(
        found.vm_std_pu, expected.vm_std_pu, rtol=0.01, equal_nan=True
    ).all(1)
    assert same.float().mean() > 0.9
    assert_allclose(found.vm_pu[same], expected.vm_pu[same], atol=2e-5)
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
        assert out.status_code.tolist() == [3 - (value == 99)] * 6
        slopes += torch.autograd.grad(out.vm_pu.sum(), own)
    assert_allclose(*slopes, equal_nan=False)


@pytest.mark.slow
def test_gross_errors_within_range_leave_every_gradient_finite(ieee123_model):
    """These pass the check of range, so they reach CIIRL and make some of its passes diverge."""
    low, high = possible_range(ieee123_model.params)
    edges = torch.tensor(np.stack([low + 0.01, high - 0.01]))
    cases = list(product(combinations(range(14, 30), 2), product((0, 1), repeat=2)))[::7]
    x = torch.tensor(trial(ieee123_model, "none", 30).readings.values[0]).repeat(len(cases) + 2, 1)
    for row, (flows, sides) in zip(x, cases, strict=False):
        row[[*flows]] = edges[sides, flows]
    x[-2:] = edges
    out = ieee123_model.module()(x.requires_grad_())
    assert (out.status_code == 2).sum() > 55 and (out.status_code[-2:] < 2).all()
    (slope,) = torch.autograd.grad(out.vm_pu[out.status_code >= 2].sum(), x)
    assert slope.isfinite().all()


def test_a_failed_snapshot_does_not_spoil_the_gradients_of_the_others(toy_model):
    x = torch.tensor(trial(toy_model, "none", 30).readings.values[:3])
    x[1] = torch.nan
    toy_model.module()(x.requires_grad_()).vm_pu[[0, 2]].sum().backward()
    assert x.grad.isfinite().all() and x.grad[[0, 2]].abs().sum(1).min() > 0


def test_the_module_refuses_what_it_cannot_do(toy_model, train_once):
    with pytest.raises(ReadingError, match=r"\(snapshots, 12\)"):
        toy_model.module()(torch.ones(12))
    with pytest.raises(ReadingError, match="ndarray"):
        toy_model.module()(np.ones((1, 12)))
    with pytest.raises(OptionError, match="float32"):
        toy_model.module(torch.float64, wait=False)
    with pytest.raises(OptionError, match="wls"):
        train_once("ieee8", method="wls").module()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_snapshots_that_are_masked_out_leave_a_shared_parameters_gradient_alone(
    ieee123_model, dtype
):
    x = torch.tensor(trial(ieee123_model, "none", 30).readings.values[:9], dtype=dtype)
    x[6, 14:] *= 1000
    x[7] = 0
    x[8, 14:] *= -30
    module, slopes = ieee123_model.module(dtype), []
    for rows in (9, 6):
        gain = torch.ones(30, dtype=dtype, requires_grad=True)
        out = module(x[:rows] * gain)
        assert (out.status_code[6:] < 2).all()
        slopes += torch.autograd.grad(out.vm_pu[:6].mean(), gain)
    assert_allclose(*slopes, atol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_the_callers_settings_change_no_estimate(toy_model):
    readings = mixed(toy_model, 0.1).iloc[:40]
    x, answers = torch.tensor(readings.values), []
    for settings in ((), SETTINGS.values()):
        with ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            model = fresh(toy_model)
            one = model.estimate_one(readings.iloc[0]).vm_pu
            answers.append([model.estimate(readings).vm_pu, model.module()(x).vm_pu, one])
    for expected, found in zip(*answers, strict=True):
        assert_allclose(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_callers_settings_change_no_training(train_once):
    given = toy_grid(), sensor_table(toy_sensors())
    expected = train_once(*given, method="dipdnn")
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        found = gridinv.train(*given, method="dipdnn", device="cpu")
    readings = trial(expected, "none", 30).readings
    assert_allclose(found.estimate(readings).vm_pu, expected.estimate(readings).vm_pu, atol=1e-5)


def test_a_network_that_holds_the_module_can_be_copied(toy_model):
    x = torch.tensor(trial(toy_model, "none", 30).readings.values)
    network = torch.nn.Sequential(toy_model.module())
    assert torch.equal(network(x).vm_pu, copy.deepcopy(network)(x).vm_pu)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_other_ways_to_differentiate_agree_or_are_refused(toy_model):
    x = torch.tensor(trial(toy_model, "none", 30).readings.values[:1])

    def forward(function):
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(x, torch.ones_like(x)))
            return forward_ad.unpack_dual(dual).tangent

    def last(dtype):
        module = toy_model.module(dtype)
        return lambda readings: module(readings).vm_pu[0, -1]

    expected = torch.autograd.functional.jacobian(last(torch.float64), x).sum()
    assert_allclose(forward(last(torch.float64)), expected)
    assert torch.autograd.gradcheck(last(torch.float64), x.clone().requires_grad_(), atol=1e-3)
    with pytest.raises(OptionError, match="float64"):
        forward(last(torch.float32))
    with pytest.raises(OptionError, match="autograd"):
        torch.func.jacrev(last(torch.float64))(x)
    with pytest.raises(OptionError, match="autograd"):
        torch.jit.trace(last(torch.float32), x)
