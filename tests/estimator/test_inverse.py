import copy
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from gridinv.adapters.cases import load_grid
from gridinv.decoder.inverse import Inverse, train_inverses
from gridinv.decoder.modes import Modes, solutions
from gridinv.errors import GridError
from gridinv.physics.grid import GROUND, Grid, Load, Node, Source
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.priors.loads import standard_load_priors
from gridinv.simulation import make_scenario
from tests.toy import line, toy_grid

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def wide_flow(network, count, seed):
    """Snapshots from every load prior, with the taps and capacitors moved."""
    rng, at = np.random.default_rng(seed), network.grid.layout
    y = np.vstack(
        [r.sample(int(count * r.weight), rng) for r in standard_load_priors(network.grid)]
    )
    y[:, at.taps] += rng.integers(-6, 7, y[:, at.taps].shape)
    y[:, at.capacitors] = rng.integers(0, 2, y[:, at.capacitors].shape)
    return power_flow(network, y, drawn=True)


def train(networks, *, count=1500, device="cpu", **options):
    training = [wide_flow(network, count + 100 * k, 0) for k, network in enumerate(networks)]
    validation = [wide_flow(network, 400, 1) for network in networks]
    return train_inverses(networks, training, validation, seed=0, device=device, **options)


def rms(values):
    return float(np.sqrt(np.mean(np.abs(np.asarray(values)) ** 2)))


def voltages(grid, s):
    real, imaginary = np.split(s[:, -2 * len(grid.shown) :].numpy(), 2, axis=1)
    return real + 1j * imaginary


def errors(network, inverse, seed=2):
    """The errors of the whole state, learned and linear, on new snapshots."""
    flow = wide_flow(network, 400, seed)
    y, s = torch.tensor(flow.y[flow.solved]), solutions(network, flow.x[flow.solved])
    linear = inverse.base - inverse.offset + (y - inverse.centre) @ inverse.linear.matrix
    return rms(inverse(y) - s), rms(linear - s)


@pytest.fixture(scope="module", params=["cpu", GPU])
def switched(request):
    """The toy grid as usual, fed the other way round, and with a dead arm."""
    networks = [Network(toy_grid(), closed) for closed in ([1, 0], [0, 1], [0, 0])]
    return list(zip(networks, train(networks, device=request.param, steps=400), strict=True))


def test_each_switching_state_halves_the_linear_error(switched):
    for network, inverse in switched:
        learned, linear = errors(network, inverse)
        assert learned < linear / 2
        assert inverse.network.depth == 3
        assert 1 < inverse.bound < 100


def test_the_error_kept_is_that_on_validation(switched):
    network, inverse = switched[1]
    flow = wide_flow(network, 400, 1)
    found = voltages(network.grid, inverse(torch.tensor(flow.y[flow.solved])))
    assert inverse.error == pytest.approx(rms(found - flow.x[flow.solved][:, network.grid.shown]))


def test_dead_nodes_stay_dead(switched):
    network, inverse = switched[2]
    found = voltages(network.grid, inverse(torch.tensor(wide_flow(network, 100, 3).y)))
    assert np.abs(found[:, [3, 4]]).max() < 1e-7


def test_the_top_modes_are_the_networks_output(switched):
    network, inverse = switched[0]
    y = torch.tensor(wide_flow(network, 100, 3).y)
    modes = Modes(network, wide_flow(network, 1500, 0), np.random.default_rng(0))
    top = (inverse(y) - modes.linear.solution)[:, modes.voltages] @ modes.basis / modes.unit
    c, moving = (y - inverse.centre) @ inverse.into, modes.basis.any(dim=0)
    assert moving.sum() == 11  # the source's angle is fixed, and a switch joins two buses
    torch.testing.assert_close(top[:, moving], inverse.network.inverse(c)[:, moving])


def test_a_restored_inverse_is_the_same(switched):
    for network, inverse in switched:
        tensors = safetensors.torch.load(safetensors.torch.save(inverse.tensors()))
        restored = Inverse.restore(Network(network.grid, network.closed), tensors)
        y = torch.tensor(wide_flow(network, 100, 3).y)
        # Equal matrices that lie differently in memory are multiplied in another order.
        torch.testing.assert_close(restored(y), inverse(y), rtol=0, atol=1e-13)
        assert (restored.error, restored.linear_error) == (inverse.error, inverse.linear_error)


@pytest.mark.slow
def test_ieee123_beats_the_best_linear_inverse_on_ordinary_days():
    """The inverse is trained on the wide load priors, and the linear one on ordinary days alone."""
    grid = load_grid("ieee123")
    network = Network(grid)
    (inverse,) = train([network], count=4000)
    past, test = (
        power_flow(network, np.vstack([make_scenario(grid, 500, seed=k, step=71).y for k in seeds]))
        for seeds in (range(6), (6, 7))
    )
    given, new = (np.column_stack([flow.y, np.ones(len(flow.y))]) for flow in (past, test))
    linear = new @ np.linalg.lstsq(given, np.abs(past.x[:, grid.shown]), rcond=None)[0]
    true = np.abs(test.x[:, grid.shown])
    error = rms(np.abs(voltages(grid, inverse(torch.tensor(test.y)))) - true)
    assert error < min(1e-4, rms(linear - true) / 2)
    assert 6 <= inverse.network.depth <= 10

    x = (torch.tensor(wide_flow(network, 1000, 2).y) - inverse.centre) @ inverse.into
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        cast = copy.deepcopy(inverse.network).to(dtype)
        assert (cast.prepared_inverse(dtype)(cast(x.to(dtype))) - x).abs().max() < tolerance


def load(node, power=0.3 + 0.1j, other=GROUND):
    return Load("load", node, "", (node, other), power)


def two_buses(*loads):
    source = Source("ext_grid", 0, "", (0,), (-150.0,), 1.0)
    return Grid("pair", (Node(0, 11.0), Node(1, 11.0)), (line(0, 0, 1),), (source,), loads)


def three_phases():
    return Grid(
        "phases",
        tuple(Node(bus, 6.35, phase) for bus in (0, 1) for phase in "abc"),
        tuple(line(k, k, k + 3) for k in range(3)),
        (Source("vsource", 0, "", (0, 1, 2), (30.0, -90.0, 150.0), 1.0),),
        (load(3), load(4, 0.6j), load(4, 0.8, other=5)),
    )


@pytest.mark.parametrize(
    ("grid", "gain"),
    [
        (two_buses(load(1)), 0.7),
        (two_buses(load(1), load(1, 0.5), load(0)), 0.7),
        (three_phases(), 0.7),
        (two_buses(load(0)), 1),
        (two_buses(), 1),
    ],
    ids=["one load", "loads share a bus", "three phases", "load at the source", "no load"],
)
def test_awkward_grids(grid, gain):
    network = Network(grid)
    (inverse,) = train([network], steps=200)
    learned, linear = errors(network, inverse)
    assert learned <= gain * linear + 1e-12
    assert inverse.error <= inverse.linear_error


def test_a_network_that_does_harm_is_dropped():
    network = Network(toy_grid())
    flow = wide_flow(network, 300, 0)
    centre = power_flow(network, flow.y[flow.solved].mean(axis=0, keepdims=True))
    (inverse,) = train_inverses([network], [flow], [centre], seed=0, device="cpu", steps=20)
    assert inverse.error == inverse.linear_error
    torch.testing.assert_close(inverse(inverse.centre), solutions(network, centre.x)[0])


def test_unsolved_snapshots_are_left_out():
    network = Network(toy_grid())
    y = wide_flow(network, 300, 0).y
    y[::3, network.grid.layout.p] = 50
    flow = power_flow(network, y)
    assert not flow.solved[::3].any()
    (inverse,) = train_inverses([network], [flow], [flow], seed=0, device="cpu", steps=50)
    assert inverse.error < inverse.linear_error
    nothing = replace(flow, solved=np.zeros_like(flow.solved))
    with pytest.raises(GridError, match="'toy' does not converge"):
        train_inverses([network], [nothing], [flow], seed=0, device="cpu")
