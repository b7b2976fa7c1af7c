"""Each traced operation gives what torch gives."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import prelu
from torch.testing import assert_close

pytest.importorskip("llvmlite")

from gridinv.lanes import program, symbols
from gridinv.lanes.machine import LANES
from gridinv.lanes.program import Compiled
from gridinv.lanes.runner import Runner
from gridinv.lanes.weights import pack

WIDTH = 16


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


M, ROW = random(WIDTH, 29, seed=7), random(WIDTH, seed=8)


def compiled(function, *tables):
    run, rows = Compiled(function, [t.shape[1] for t in tables]), np.arange(len(tables[0]))
    out = torch.full((len(rows), run.width), 12345.0)
    run([(table, rows) for table in (*tables, out)])
    return out


def square(x):
    return x.view(len(x), 4, 4)


def flat(x):
    return x.reshape(len(x), -1)


def lower(x):
    return torch.linalg.cholesky_ex(square(x) @ square(x).mT + torch.eye(4)).L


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
    "empty sum": lambda x, y: x[:, :0].sum(1, keepdim=True),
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
    "max": lambda x, y: torch.stack([part.double() for part in x.max(1)], dim=1),
    "first of equal maxima": lambda x, y: x.round().argmax(1)[:, None],
    "diag_embed": lambda x, y: flat(torch.diag_embed(x[:, :3])),
    "embedding": lambda x, y: flat(torch.embedding(M, (x * x).round().clamp(max=15).long())),
    "cholesky": lambda x, y: flat(lower(x)),
    "solve": lambda x, y: flat(torch.linalg.solve_triangular(lower(x), square(y), upper=False)),
}
FUNCTIONS = ELEMENTWISE | STRUCTURED


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation_equals_torch(name):
    x, y = random(101, WIDTH), random(101, WIDTH, seed=1)
    expected = FUNCTIONS[name](x, y).float()
    assert_close(compiled(FUNCTIONS[name], x, y), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_nan_spreads_as_in_torch(name):
    x, y = random(101, WIDTH), random(101, WIDTH, seed=1)
    x[x > 1.7], y[y > 1.7] = torch.nan, torch.nan
    expected = FUNCTIONS[name](x, y).float()
    assert_close(compiled(FUNCTIONS[name], x, y), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_no_operation_is_left_out_above(monkeypatch):
    used, find = set(), symbols._operation
    monkeypatch.setattr(symbols, "_operation", lambda name: used.add(find(name)) or find(name))
    for function in FUNCTIONS.values():
        Compiled(function, [WIDTH, WIDTH])
    assert {name for name, own in symbols.OPERATIONS.items() if own not in used} <= {"numel"}


def test_exp_and_atan_are_as_exact_as_float32_over_their_whole_range():
    x = torch.linspace(-86, 87, 20_001)[:, None]
    assert_close(compiled(lambda x: x.exp(), x), x.exp(), rtol=1e-6, atol=0)
    x = torch.cat([x.exp(), -x.exp(), x / 25, torch.tensor([[0], [torch.inf]])])
    assert_close(compiled(lambda x: x.atan(), x), x.atan(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 7, LANES - 1, LANES, LANES + 1, 9 * LANES + 5])
def test_only_the_rows_named_are_read_and_written(count, threads, monkeypatch):
    monkeypatch.setattr(program, "_WORDS_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng, table, out = np.random.default_rng(count), random(400, 40), torch.zeros(400, 35)
    source, target = rng.integers(400, size=count), rng.permutation(400)[:count]
    expected = out.clone()
    expected[target, 2:31] = table[source, 5:21] @ M
    Compiled(lambda x: x @ M, [WIDTH])([(table[:, 5:21], source), (out[:, 2:31], target)])
    assert_close(out, expected)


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
    packed = pack(feeder_like(1800).numpy())
    assert sum(w.size for p in (packed, packed.inner) for _, w in p.tiles) < 1800**2 / 3


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x.cos(), NotImplementedError, "cos"),
        (lambda x: x if x.sum(1) > 0 else -x, TypeError, "branch"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, error, words):
    with pytest.raises(error, match=words):
        Compiled(function, [3])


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
    seen, out, rows = [], torch.zeros_like(table), np.arange(5)
    runner("double", lambda x: seen.append(x) or 2 * x, [(table, rows)], (out, rows))
    assert_close(out, 2 * table)
    assert isinstance(seen[0], symbols.Symbol) == traced


def test_the_narrow_machine_of_cpus_without_avx512():
    if LANES == 16:
        pytest.skip("the other tests have run on it")
    code = """
import sys, pytest
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "haswell"
from gridinv.lanes.machine import LANES, TILE
assert (LANES, TILE) == (16, 6)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]]))
"""
    done = subprocess.run([sys.executable, "-c", code, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
