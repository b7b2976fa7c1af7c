import pytest
import torch

from gridinv.dipdnn import DipDNN, fit, losses
from gridinv.errors import OptionError

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
SIZES = [(1, 1), (2, 3), (7, 2), (16, 10)]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def shaken(width, depth, *, networks=1, size=0.1, seed=0):
    network = DipDNN(width, depth, networks=networks, seed=seed).double().requires_grad_(False)
    for k, weights in enumerate(network.parameters()):
        weights += size * noise(*weights.shape, seed=seed + k)
    return network


def twist(x):
    """A smooth invertible map that is far from linear, and from the identity."""
    first = 1.5 * x[..., 0] + 0.4 * x[..., 1] ** 2
    return torch.stack([first, x[..., 1] - torch.tanh(first)], dim=-1)


def test_a_new_network_is_the_identity():
    x = noise(20, 9)
    torch.testing.assert_close(DipDNN(9, 4).double()(x), x, atol=1e-12, rtol=0)


def test_forward_is_the_documented_formula():
    network, x = shaken(5, 2), noise(30, 5)
    eye = torch.eye(5, dtype=torch.float64)
    factors = [eye + part for w in network.turns[:, 0] for part in (w.tril(-1), w.triu(1))]
    w = network.linear[0, 0]
    whole = (eye + w.tril(-1)) @ w.diagonal().exp().diag() @ (eye + w.triu(1))
    entry = torch.linalg.solve(torch.linalg.multi_dot(factors[::-1]), whole)
    h = (x + network.offset[0]) @ entry.T
    for factor, knot, bend in zip(factors, [*network.knots, 0], network.bends, strict=True):
        z = h @ factor.T - knot
        h = torch.where(z < 0, z * bend.exp(), z / bend.exp()) + knot
    torch.testing.assert_close(network(x), h)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("width", "depth"), SIZES)
def test_round_trip(width, depth, dtype, tolerance, device):
    network = shaken(width, depth, size=0.03).to(device, dtype)
    x = noise(4, 50, width).to(device, dtype)
    y = network(x)
    assert (y - x).abs().max() > 0.01
    for inverse in (network.inverse, network.prepared_inverse(dtype, device)):
        torch.testing.assert_close(inverse(y), x, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(3,), (0, 3), (1, 3), (2, 4, 3)])
def test_any_leading_shape(shape):
    network = shaken(3, 2)
    assert network(noise(*shape)).shape == shape
    assert network.prepared_inverse(torch.float64)(noise(*shape)).shape == shape


def test_prepared_inverse_is_differentiable_and_keeps_its_weights():
    network, y = shaken(4, 3), noise(5, 4).requires_grad_()
    prepared, expected = network.prepared_inverse(torch.float64), network.inverse(y)
    network.knots += 1
    torch.testing.assert_close(prepared(y), expected)
    assert torch.autograd.gradcheck(prepared, y)


def test_networks_in_a_batch_are_independent():
    network, x = shaken(6, 3, networks=4), noise(4, 10, 6)
    alone = network.split()
    torch.testing.assert_close(
        network(x), torch.stack([f(v) for f, v in zip(alone, x, strict=True)])
    )
    torch.testing.assert_close(network.lipschitz()[1], torch.cat([f.lipschitz()[1] for f in alone]))


@pytest.mark.parametrize("size", [0.003, 0.05, 0.5])
@pytest.mark.parametrize(("width", "depth"), SIZES)
def test_no_jacobian_passes_the_certified_bound(width, depth, size):
    network = shaken(width, depth, size=size, seed=width)
    x = 3 * noise(300, width)
    slopes = torch.autograd.functional.jacobian(lambda v: network(v).sum(0), x).transpose(0, 1)
    singular = torch.linalg.svdvals(slopes)
    forward, inverse = network.lipschitz()
    assert singular.max() <= forward * (1 + 1e-9)
    assert 1 / singular.min() <= inverse * (1 + 1e-9)


def test_the_bound_of_a_nearly_linear_network_is_tight():
    network = shaken(16, 10, size=1e-5)
    network.linear[0, 0, 0, 0] += 1  # stretches one axis by e
    assert [float(bound) for bound in network.lipschitz()] == pytest.approx([torch.e, 1], rel=0.01)


def test_penalty_is_the_spread_of_the_singular_values():
    network = shaken(5, 2)
    maps = network.maps()
    singular, slopes = torch.linalg.svdvals(maps.direct), network.bends.exp()
    expected = sum(((s - 1 / s) ** 2).mean() for s in (singular, slopes))
    torch.testing.assert_close(network.penalty(maps)[0], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_fit_beats_the_best_linear_inverse_on_new_points(device):
    x, new = noise(2000, 2).float().to(device), noise(500, 2, seed=1).float().to(device)
    network = DipDNN(2, 6).to(device)
    fit(network, x, twist(x), steps=500)

    def padded(v):
        return torch.nn.functional.pad(twist(v), (0, 1), value=1)

    linear = (padded(new) @ torch.linalg.lstsq(padded(x), x).solution - new).norm(dim=1).mean()
    found = losses(network, new, twist(new))
    torch.testing.assert_close(found.forward[0], (network(new) - twist(new)).norm(dim=1).mean())
    assert found.inverse < linear / 3
    assert found.reconstruction < 1e-5


def test_regularisation_lowers_the_bound():
    x, bounds = noise(500, 2), []
    for regularisation in (0, 1):
        network = DipDNN(2, 3)
        fit(network, x, twist(x), steps=150, regularisation=regularisation)
        bounds.append(network.bound())
    assert bounds[1] < bounds[0] / 2


def test_fit_depends_on_its_seed_alone():
    x, before = noise(100, 2), torch.get_rng_state()

    def trained(seed):
        network = DipDNN(2, 2, seed=seed)
        fit(network, x, twist(x), steps=5, seed=seed)
        return network(x.float())

    assert torch.equal(trained(1), trained(1))
    assert not torch.equal(trained(1), trained(2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: DipDNN(3, 0), "at least 1"),
        (lambda: DipDNN(3, 1)(torch.zeros(3, 2)), r"\(\.\.\., 3\), not \(3, 2\)"),
        (lambda: DipDNN(2, 1, networks=2)(torch.zeros(4, 5, 2)), r"\(2, \.\.\., 2\)"),
        (lambda: fit(DipDNN(2, 1), noise(5, 2), noise(6, 2)), "same shape"),
        (lambda: fit(DipDNN(2, 1), noise(5, 2), noise(5, 2) / 0), "NaN or infinity"),
        (lambda: fit(DipDNN(2, 1), noise(5, 2), noise(5, 2), steps=0), "at least 1"),
    ],
)
def test_misuse_is_refused(call, words):
    with pytest.raises(OptionError, match=words):
        call()
