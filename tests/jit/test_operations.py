"""Each traced operation gives what torch gives."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import prelu
from torch.testing import assert_close

pytest.importorskip("llvmlite")

from gridinv.ciirl.triangles import inverse_root
from gridinv.errors import OptionError
from gridinv.jit import Family, Runner, cache, cpu, cuda, tracing
from gridinv.jit.weights import pack
from tests.jit.compiling import DEVICE, LAYOUT, compiled, flat, random

LANES, WIDTH = cpu.LANES, 16
M, ROW = random(WIDTH, 29, seed=7), random(WIDTH, seed=8)


def square(x):
    return x.view(len(x), 4, 4)


def wide(x, y):
    row = torch.cat([x, y, x[:, :5]], dim=1)
    return row[:, :, None] * row[:, None, :] / 9 + torch.eye(37)


def whole(x):
    return (x * x).round().clamp(max=15).long()


ELEMENTWISE = {
    "arithmetic": lambda x, y: (x + y) * (2 - x) / (y - 9) - 3 / (-y + 20) + ROW * x,
    "add with alpha": lambda x, y: torch.add(x, y, alpha=-0.5),
    "powers": lambda x, y: x**3 + y.square() ** 0.5,
    "sqrt and log": lambda x, y: torch.cat([x.sqrt(), y.log()], dim=1),
    "exp": lambda x, y: (8 * x).exp(),
    "atan": lambda x, y: (x / y).atan(),
    "sigmoid": lambda x, y: torch.sigmoid(64 * x),
    "round": lambda x, y: torch.cat([(4 * x).round(), ((4 * y).round() + 0.5).round()], dim=1),
    "addcmul": lambda x, y: torch.cat([torch.addcmul(x, y, ROW, value=v) for v in (1, -1, 3)], 1),
    "addcdiv": lambda x, y: torch.addcdiv(ROW, x, y, value=0.5),
    "lerp": lambda x, y: x.lerp(y, 0.3) + torch.lerp(x, y, ROW),
    "clamp": lambda x, y: x.clamp(min=-1) + y.clamp(max=0.5) + x.clamp(-ROW.abs(), ROW.abs()),
    "in place": lambda x, y: (x * 1).clamp_(min=-1).exp_(),
    "prelu": lambda x, y: flat(prelu(square(x), ROW[:4])),
    "comparisons": lambda x, y: ((x < y) & (x > -1)).double() + torch.eq(x.round(), 0).double(),
    "where": lambda x, y: x.where(y > 0, 7.0) + y.masked_fill(x < 0, 2),
    "nan_to_num": lambda x, y: x.nan_to_num(3),
    "maximum": lambda x, y: x.maximum(y),
    "minimum": lambda x, y: x.minimum(y),
    "logaddexp": lambda x, y: (16 * x).logaddexp(16 * y),
    "sum": lambda x, y: torch.cat([x[:, :13].sum(1, keepdim=True), square(y).sum(1)], dim=1),
    "sum of a product": lambda x, y: (square(x) * square(y)[:, :1]).sum(1),
    "long sum": lambda x, y: torch.cat([x, y, x * y, x, y[:, :7]], dim=1).sum(1, keepdim=True),
    "changed product": lambda x, y: (x * y).clamp_(min=0).sum(1, keepdim=True),
    "cumsum": lambda x, y: x[:, :13].cumsum(1),
    "isnan": lambda x, y: x.isnan().double(),
    "empty sum": lambda x, y: x[:, :0].sum(1, keepdim=True),
    "max": lambda x, y: torch.stack([part.double() for part in x.max(1)], dim=1),
    "first of equal maxima": lambda x, y: x.round().argmax(1)[:, None],
    "amax": lambda x, y: x[:, :11].amax(1, keepdim=True),
    "logsumexp": lambda x, y: square(64 * x).logsumexp(2),
    "softmax": lambda x, y: (8 * x).softmax(1),
    "norms": lambda x, y: (torch.linalg.vecdot(x, y) + torch.linalg.vector_norm(x, dim=1))[:, None],
    "constant matrix": lambda x, y: torch.addmm(M[0], x, M, alpha=-2) + torch.addmm(y @ M, x, M),
    "constant on the left": lambda x, y: flat(M[:5, :4] @ square(x)),
    "two symbols": lambda x, y: flat(torch.baddbmm(square(y), square(x), square(y).mT)),
    "long product": lambda x, y: flat(x[:, None, :] @ y[:, :, None]),
    "split and stack": lambda x, y: flat(torch.stack(x.split([8, 8], dim=1)[::-1], dim=2)),
    "transposes": lambda x, y: x.T[3:9].T.contiguous().detach().clone().to(torch.float32),
    "expand": lambda x, y: x[:, :1].expand_as(y) + ROW.expand_as(y) + x.new_full(x.shape, 2),
    "diagonal": lambda x, y: square(x).diagonal(dim1=1, dim2=2),
}
# These promise nothing about NaN.
STRUCTURED = {
    "diag_embed": lambda x, y: flat(torch.diag_embed(x[:, :3])),
    "embedding": lambda x, y: flat(torch.embedding(M, whole(x))),
    "take": lambda x, y: torch.take(M, 29 * whole(x) + whole(y)),
    "root": lambda x, y: flat(inverse_root(square(x) @ square(x).mT + torch.eye(4))),
    "root of more rows than workers": lambda x, y: flat(inverse_root(wide(x, y))),
}
FUNCTIONS = ELEMENTWISE | STRUCTURED


@pytest.mark.parametrize("rows", [1, 101])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation_equals_torch(name, rows):
    x, y = random(rows, WIDTH), random(rows, WIDTH, seed=1)
    expected = FUNCTIONS[name](x, y).float()
    assert_close(compiled(FUNCTIONS[name], x, y), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_nan_spreads_as_in_torch(name):
    x, y = random(101, WIDTH), random(101, WIDTH, seed=1)
    x[x > 1.7], y[y > 1.7] = torch.nan, torch.nan
    expected = FUNCTIONS[name](x, y).float()
    assert_close(compiled(FUNCTIONS[name], x, y), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_exp_log_and_atan_are_as_exact_as_float32_over_their_whole_range():
    x = torch.linspace(-87, 88.7, 20_001)[:, None]
    assert_close(compiled(lambda x: x.exp(), x), x.exp(), rtol=1e-6, atol=0)
    y = torch.cat(
        [x.exp(), 1 + x / 100, torch.tensor([[0], [1e-42], [-1], [torch.inf], [torch.nan]])]
    )
    assert_close(compiled(lambda x: x.log(), y), y.log(), rtol=5e-7, atol=0, equal_nan=True)
    x = torch.cat([x.exp(), -x.exp(), x / 25, torch.tensor([[0], [torch.inf]])])
    assert_close(compiled(lambda x: x.atan(), x), x.atan(), rtol=5e-7, atol=0)


def test_a_gather_reads_nothing_outside_its_table():
    places = torch.tensor([[-1e3, torch.nan, 1e9, torch.inf, M.numel()]])
    assert (compiled(lambda x: torch.take(M, x.long()), places) == M[0, 0]).all()


@pytest.mark.parametrize("runner", [Runner(), Runner(waits=False), Runner(compiled=False)])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 7, LANES, LANES + 1, 29 * LANES + 5])
def test_each_task_has_its_own_function_and_rows(runner, count, threads, monkeypatch):
    monkeypatch.setattr(cpu, "_WORK_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng, table, out = np.random.default_rng(count), random(999, 40), torch.zeros(999, 35)
    source, target = rng.integers(999, size=count), rng.permutation(999)[:count]
    which = rng.choice([-7, -1, 0, 0, 0, 1, 3, 4, 9], count)
    expected, done = out.clone(), (which >= 0) & (which < 4)
    sign = torch.from_numpy(which[done, None])
    expected[target[done], 2:31] = table[source[done], 5:21] @ M + sign
    which, source, target, table, out = (
        torch.as_tensor(part, device=DEVICE) for part in (which, source, target, table, out)
    )
    family = Family("tasks", lambda k: lambda x: x @ M.to(x.device) + k, 4)
    runner(family, which, [(table[:, 5:21], source)], (out[:, 2:31], target))
    assert_close(out.cpu(), expected)
    assert runner.notes == []


@pytest.mark.parametrize(
    ("batches", "compiled"),
    [
        ([1], [True]),
        ([1000], [False]),
        ([10_000, 100], [True, False]),
        ([1500] * 4, [False, False, True, True]),
        ([100] * 50, [False] * 50),
    ],
)
def test_only_a_stream_or_a_long_job_is_compiled(batches, compiled):
    runner, tables = Runner(), [torch.zeros(rows, 2) for rows in batches]
    assert [runner.for_batch(table).compiles(table) for table in tables] == compiled


def test_a_result_may_replace_its_input():
    x, own = random(70, WIDTH).to(DEVICE), M[:, :WIDTH].to(DEVICE)
    expected, runner = x @ own + x, Runner()
    runner(Family("own", lambda _: lambda x: x @ own + x), None, [(x, None)], (x, None))
    assert_close(x, expected)
    assert runner.notes == []


def test_a_function_that_is_too_long_runs_in_torch_or_is_refused(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_WORDS", 0)
    x, out, which = random(9, 60).to(DEVICE), torch.zeros(9, 1).to(DEVICE), torch.arange(9) % 2
    members = [lambda x: x[:, :1], lambda x: flat(x[:, :, None] * x[:, None]).sum(1, keepdim=True)]
    call = (Family("long", members.__getitem__, 2), which.to(DEVICE), [(x, None)], (out, None))
    Runner()(*call)
    assert_close(out[:, 0], x[:, 0].where(call[1] == 0, x.sum(1) ** 2), atol=1e-4, rtol=1e-5)
    with pytest.raises(OptionError, match="wait"):
        Runner(waits=False)(*call)


def feeder_like(size):
    """Entry (i, j) is the length of the path that i and j share, along one long line."""
    return torch.from_numpy(np.minimum.outer(*[np.linspace(0.1, 1, size)] * 2)).float()


@pytest.mark.parametrize(
    "matrix",
    [
        feeder_like(901),
        feeder_like(901) * torch.logspace(-6, 6, 901),
        random(450, 100),
        random(500, 200) * (random(500, 200, seed=1) > 2),
        random(600, 3) @ random(3, 130, seed=1),
        torch.cat([torch.zeros(420, 100), feeder_like(420)], dim=1),
        torch.zeros(5, 3),
    ],
    ids=["feeder", "scaled", "dense", "sparse", "low rank", "zero block", "zero"],
)
def test_a_large_product_is_as_exact_as_float32(matrix):
    x = random(37, len(matrix))
    error = compiled(lambda x: x @ matrix, x) - x.double() @ matrix.double()
    assert (error.abs() <= 2e-6 * (x.abs() @ matrix.abs())).all()


def test_a_feeders_matrix_is_split_into_far_fewer_weights():
    packed = pack(feeder_like(1800).numpy(), LAYOUT)
    assert packed.words.size + packed.inner.words.size < 1800**2 / 3


@pytest.mark.parametrize(
    ("runner", "table", "traced"),
    [
        (Runner(), random(5, 2), True),
        (Runner(compiled=False), random(5, 2), False),
        (Runner(), random(5, 2).double(), False),
        (Runner(), random(5, 2).requires_grad_(), False),
    ],
)
def test_the_runner_compiles_only_float32_without_gradients(runner, table, traced):
    seen, out = [], torch.zeros_like(table)
    family = Family("double", lambda _: lambda x: seen.append(x) or 2 * x)
    runner(family, None, [(table, None)], (out, None))
    assert_close(out, 2 * table)
    assert isinstance(seen[0], tracing.Symbol) == traced


def test_the_gpus_interpreter_is_written_without_one_and_calls_no_library():
    text = cuda.ptx()
    assert ".entry run" in text and "fma.rn.f32" in text and ".extern" not in text


@pytest.mark.skipif(not torch.cuda.is_available() or DEVICE == "cuda", reason="there is no GPU")
def test_all_of_this_on_the_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not narrow_interpreter", __file__]
    changed = os.environ | {"GRIDINV_TEST_DEVICE": "cuda"}
    done = subprocess.run(command, env=changed, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_narrow_interpreter_of_cpus_without_avx512():
    if LANES == 16:
        pytest.skip("the other tests have run on it")
    code = """
import sys, pytest
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "haswell"
from gridinv.jit.cpu import LANES, Processor
assert (LANES, Processor.layout.tile) == (16, 6)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "not gpu", sys.argv[1]]))
"""
    done = subprocess.run([sys.executable, "-c", code, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
