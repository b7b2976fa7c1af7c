"""The same answers on a GPU. These need neither pandapower nor the built-in cases."""

import pytest
import torch
from numpy.testing import assert_allclose

import gridinv
from gridinv.io.sensors import sensor_table
from tests.estimator.trials import apart, trial, with_gaps
from tests.toy import toy_grid, toy_sensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def on_gpu(toy_model, tmp_path):
    toy_model.save(tmp_path / "toy.safetensors")
    return gridinv.load_model(tmp_path / "toy.safetensors")


@pytest.fixture
def readings(toy_model):
    readings = with_gaps(trial(toy_model, "all").readings, 0.05)
    readings.iloc[::10, 3] += 0.05
    return readings


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield request.param
    matmul.fp32_precision = before


@pytest.mark.parametrize("smooth", [False, True])
def test_estimates_equal_the_cpus(toy_model, on_gpu, readings, smooth, precision):
    expected, found = (model.estimate(readings, smooth=smooth) for model in (toy_model, on_gpu))
    assert on_gpu.device.startswith("cuda")
    assert (apart(expected, found) < 0.05).mean() > 0.99
    assert (found.status == expected.status).mean() > 0.99
    assert torch.backends.cuda.matmul.fp32_precision == precision


def test_the_module_keeps_tensors_and_gradients_on_the_gpu(toy_model, on_gpu, readings):
    slopes = []
    for model in (toy_model, on_gpu):
        x = torch.tensor(readings.values[:20], device=model.device, requires_grad=True)
        out = model.module(torch.float64)(x)
        assert {part.device for part in out} == {x.device}
        slopes.append(torch.autograd.grad(out.vm_pu.sum(), x)[0].cpu())
    assert_allclose(*slopes, atol=1e-4)


def test_without_waiting_a_batch_never_synchronises_and_replays_as_a_graph(on_gpu, readings):
    x = torch.tensor(readings.values, dtype=torch.float32, device="cuda")
    module, batch, graph = on_gpu.module(wait=False), x.flip(0), torch.cuda.CUDAGraph()
    expected = on_gpu.module()(x)
    module(x[:1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        plain = module(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):  # which fails at any wait, the driver's own too
        replayed = module(batch)
    batch.copy_(x)
    graph.replay()
    assert (expected.status_code == 2).any()
    for found in (plain, replayed):
        assert (found.status_code == expected.status_code).float().mean() > 0.99
        assert ((found.vm_pu - expected.vm_pu).abs().amax(1) < 1e-5).float().mean() > 0.99


def test_a_batch_that_fills_the_gpu_gives_each_snapshot_the_same_bits(on_gpu, readings):
    x, module = torch.tensor(readings.values, dtype=torch.float32, device="cuda"), on_gpu.module()
    rows = torch.randint(len(x), (500_000,), generator=torch.Generator().manual_seed(0)).cuda()
    for few, many in zip(module(x), module(x[rows]), strict=True):
        torch.testing.assert_close(many, few[rows], rtol=0, atol=0, equal_nan=True)


def test_a_model_trained_on_the_gpu_is_as_good_and_opens_on_a_cpu(toy_model, tmp_path):
    history = trial(toy_model, "none", 960, step=1).readings
    model = gridinv.train(toy_grid(), sensor_table(toy_sensors()), history=history, device="cuda")
    model.save(tmp_path / "gpu.safetensors")
    own = trial(toy_model, "transfer")
    for trained in (model, gridinv.load_model(tmp_path / "gpu.safetensors", device="cpu")):
        assert own.score(trained.estimate(own.readings)).vm_pu < 1.25 * own.informed.vm_pu
