"""A program that is wrong or cannot be made gives way to torch, and a sound one does not."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

pytest.importorskip("llvmlite")

from gridinv.errors import OptionError
from gridinv.jit import Family, Runner, cache, cpu, tracing
from tests.estimator.trials import fresh, trial, with_gaps
from tests.jit.compiling import random

M = random(8, 8, seed=3)


def run(runner, function, x):
    out = torch.zeros_like(x)
    own = runner.for_batch(x) if len(x) == 1 else runner
    own(Family(function, lambda _: function), None, [(x, None)], (out, None))
    return out


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cos(), "cos cannot be traced"),
        (lambda x: x if isinstance(x, Tensor) else 1.1 * x, "other results than torch"),
        (lambda x: x if isinstance(x, Tensor) else x + (x * 0) / 0, "other results than torch"),
        (lambda x: x if isinstance(x, Tensor) else x[:, :3], "3 columns"),
    ],
)
def test_torch_takes_over_with_one_note(function, words, rows):
    runner, x = Runner(), random(rows, 8)
    for _ in range(2):
        assert torch.equal(run(runner, function, x), function(x))
    assert len(runner.notes) == 1 and words in runner.notes[0]


def test_a_wrong_operation_is_caught_beside_nan(monkeypatch):
    monkeypatch.setitem(tracing._COMPUTED, "where", lambda mask, x, y: mask * 1)
    runner, x = Runner(), random(50, 8)
    x[:, 2] = x[0] = torch.nan
    found = run(runner, lambda x: torch.where(x > 0, x, 10 * x), x)
    assert_close(found, torch.where(x > 0, x, 10 * x), equal_nan=True)
    assert runner.notes


def test_a_function_that_mixes_samples_is_left_to_torch():
    runner, x = Runner(), random(50, 8)
    assert_close(run(runner, lambda x: x.cumsum(0), x), x.cumsum(0))
    assert runner.notes


def test_only_the_faulty_member_of_a_family_falls_back():
    runner, x, which, seen = Runner(), random(50, 8), torch.arange(50) % 2, []
    members = [lambda x: seen.append(len(x)) or 2 * x, lambda x: x.cos()]
    expected = torch.where(which[:, None] == 0, 2 * x, x.cos())
    runner(Family("both", members.__getitem__, 2), which, [(x, None)], (x, None))
    assert_close(x, expected)
    assert max(seen) < 25


@pytest.mark.parametrize(("module", "name"), [(cache, "processor"), (cpu, "_interpreter")])
def test_torch_takes_over_when_llvm_fails(module, name, monkeypatch):
    def broken(*_):
        raise OSError("No memory may be executed\nand more lines")

    monkeypatch.setattr(module, name, broken)
    runner, x = Runner(), random(50, 8)
    assert_close(run(runner, lambda x: x @ M, x), x @ M)
    assert len(runner.notes) == 1 and runner.notes[0].endswith("No memory may be executed.")


def test_a_runner_that_cannot_fall_back_says_why():
    with pytest.raises(OptionError, match="cos"):
        run(Runner(waits=False), lambda x: x.cos(), random(50, 8))


def test_a_fault_of_the_function_itself_is_raised():
    with pytest.raises(RuntimeError, match="shapes"):
        run(Runner(), lambda x: x @ M[:5], random(50, 8))


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1).sum(1, True).expand_as(x) >= 1,
        lambda x: (x * x).sqrt().log().exp() == x.abs(),
        lambda x: ((x * 1e3) @ M - (x * 1e3) @ M.clone().mul_(1 + 1e-7)) * 1e3,
        lambda x: (x.exp().log() - x).argmax(1, keepdim=True).expand_as(x),
        lambda x: x.sqrt() @ torch.eye(8),
    ],
    ids=["threshold", "equality", "cancellation", "argmax", "NaN beside zeros"],
)
def test_rounding_and_ties_are_no_reason_to_fall_back(function, rows):
    for seed in range(20):
        runner = Runner()
        run(runner, function, random(rows, 8, seed=seed))
        assert runner.notes == [], f"seed {seed}"


@pytest.mark.parametrize(("name", "gaps"), [("toy", 0), ("ieee8", 0.2), ("ieee123", 0.02)])
@pytest.mark.slow
def test_no_part_of_an_estimate_falls_back(name, gaps, request, monkeypatch):
    trained = request.getfixturevalue(f"{name}_model")
    monkeypatch.setattr("gridinv.jit.runner._SHORT_BATCH", 0)
    model, readings = fresh(trained), with_gaps(trial(trained, "all", 30).readings, gaps)
    readings.iloc[::5, 3] += 0.05
    model.estimate(readings, smooth=True)
    assert model.estimator.engines.trained.ciirl.runner.notes == []
