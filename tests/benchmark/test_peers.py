"""A race is fair only if the peers solve the same problem, so each must reproduce gridinv's WLS."""

import numpy as np
import pytest

from gridinv.benchmark.bench import Bench, Options, Subject
from gridinv.benchmark.layouts import load_meters
from gridinv.benchmark.peers import pandapower_for, power_grid_model_for
from gridinv.benchmark.peers.problem import Problem
from gridinv.benchmark.tables import Skipped
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensors import Sensor
from gridinv.physics.wls import WLS
from gridinv.priors.loads import broad_load_prior
from tests.toy import toy_grid


def assert_solves_as_wls(subject, peer, *settings, atol=1e-7):
    values, usual = subject.bulk(3).values, broad_load_prior(subject.grid)
    spread = usual.spread
    spread[subject.grid.layout.sources] = np.inf
    meters = Meters(Network(subject.grid), subject.sensors)
    fit = WLS(meters, usual.mean, spread, tolerance=1e-10).solve(values)
    vm, va = peer.voltages(peer.prepare(values, *settings)())
    np.testing.assert_allclose(vm, fit.vm_pu, rtol=0, atol=atol)
    np.testing.assert_allclose(va, fit.va_degree, rtol=0, atol=100 * atol)


@pytest.mark.parametrize(("case", "sensors"), [("ieee123", "scada"), ("ieee8", "ami")])
def test_power_grid_model_solves_the_same_problem(case, sensors):
    pytest.importorskip("power_grid_model")
    peer, own = power_grid_model_for(Bench(Options(), case, sensors).chosen()[0])
    assert_solves_as_wls(own, peer, "newton_raphson", 1e-8, 1, atol=2e-6)


@pytest.mark.parametrize("case", ["ieee8", "ieee123"])
def test_pandapower_solves_the_same_problem(case):
    (subject,) = Bench(Options(), case, "ami").chosen()
    peer = pandapower_for(subject)
    assert_solves_as_wls(subject, peer, peer.exact, 1e-9)


def test_the_stand_in_for_an_unbalanced_feeder_is_as_large_and_solved_in_three_phases():
    pytest.importorskip("power_grid_model")
    pytest.importorskip("opendssdirect")
    (subject,) = Bench(Options(), "ieee8-3ph", "scada").chosen()
    peer, own = power_grid_model_for(subject)
    assert 3 * len(own.grid.shown) >= len(subject.grid.shown)
    assert sum(x.power for x in own.grid.loads) == sum(x.power for x in subject.grid.loads)
    trial = own.bulk(50)
    answer = peer.prepare(trial.values, "iterative_linear", 1e-6, 1)()
    assert answer["u_pu"].shape[-1] == 3
    assert trial.errors(*peer.voltages(answer)).vm_pu < 1.3 * trial.uninformed.vm_pu


def test_a_meter_is_merged_with_its_pseudo_measurement_by_inverse_variance():
    grid = toy_grid()
    mean, spread = broad_load_prior(grid).mean[0], broad_load_prior(grid).spread[0]
    problem = Problem(grid, [Sensor("p", "p", "load", 1, spread)])
    assert problem.loads(np.array([[1.0]]))[0, 0] == pytest.approx((1 + mean) / 2)
    assert problem.load_std[0] == pytest.approx(spread / 2**0.5)


def test_a_reading_that_a_peer_cannot_take_is_named_and_not_dropped():
    with pytest.raises(Skipped, match="'amps'"):
        Problem(toy_grid(), [Sensor("amps", "i", "line", 0, 0.01, "from")])


def test_a_bare_grid_has_no_pandapower_peer():
    with pytest.raises(Skipped, match="no pandapower network"):
        pandapower_for(Subject.of(toy_grid(), load_meters(toy_grid()), "", Options()))
