from dataclasses import replace

import numpy as np
import pytest

from gridinv.errors import SensorError
from gridinv.physics.grid import GROUND, Grid, Load, Node, Source
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.response import VoltageResponse
from gridinv.physics.sensitivity import Sensitivity
from gridinv.physics.sensors import Sensor
from tests.toy import line, toy_grid, toy_sensors


def two_buses(response=None):
    load = Load("load", 0, "", (1, GROUND), 1.0, response=response)
    source = Source("ext_grid", 0, "", (0,), (0.0,), 1.0)
    return Grid("two", (Node(0, 11), Node(1, 11)), (line(0, 0, 1, 0.09),), (source,), (load,))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (None, 0.9),  # v (1 − v) = 0.09
        (VoltageResponse(((1, 1),), ((1, 1),)), 0.91),
        (VoltageResponse(((1, 2),), ((1, 2),)), 1 / 1.09),
    ],
)
def test_two_buses_by_hand(response, expected):
    grid = two_buses(response)
    assert power_flow(Network(grid), grid.nominal[None]).x[0, 1] == pytest.approx(expected)


def test_collapse_is_flagged_and_spares_the_rest():
    grid = two_buses()
    flow = power_flow(Network(grid), np.array([[1.0, 0, 1], [3.0, 0, 1]]))
    assert flow.solved.tolist() == [True, False]
    assert np.isnan(flow.x[1]).all()


@pytest.mark.parametrize("closed", [(True, False), (True, True), (False, True)])
def test_moved_devices_equal_a_grid_built_that_way(closed):
    grid = toy_grid()
    y = grid.nominal
    y[grid.layout.controls] = -5, 0
    rebuilt = replace(
        grid,
        taps=(replace(grid.taps[0], position=-5, ratio=1 - 5 * 0.00625),),
        capacitors=(replace(grid.capacitors[0], position=0),),
    )
    moved, built = (power_flow(Network(g, closed), y[None]).x for g in (grid, rebuilt))
    np.testing.assert_allclose(moved, built, atol=1e-8)


def test_a_dead_part_draws_nothing():
    grid = toy_grid()
    flow = power_flow(Network(grid, [False, False]), grid.nominal[None])
    assert np.abs(flow.x[0, [3, 4]]).max() == 0
    assert flow.y[0, grid.layout.p].tolist() == [0.3, 0, 0, 0.3, 0.4]


def test_derivatives_match_finite_differences():
    grid = toy_grid()
    network = Network(grid, [True, True])
    more = [
        Sensor("a", "va", "bus", 4, 1),
        Sensor("b", "i", "line", 1, 1, "to"),
        Sensor("c", "q", "bus", 0, 1),
        Sensor("d", "p", "load", "L4", 1),
        Sensor("e", "i", "load", 4, 1),
    ]
    meters = Meters(network, [*toy_sensors(), *more])
    y = grid.nominal
    y[grid.layout.controls] = 4, 0
    step = 1e-4 * np.eye(len(y))
    centre, up, down = (
        power_flow(network, v, tolerance=1e-13) for v in (y[None], y + step, y - step)
    )
    slope = Sensitivity(network, centre.x[0], y).solutions().T
    np.testing.assert_allclose(slope, (up.x - down.x).T / 2e-4, atol=1e-6)
    np.testing.assert_allclose(
        (meters.tangent(centre.x[0]) @ slope).real + meters.direct,
        (meters.read(up.x, up.y) - meters.read(down.x, down.y)).T / 2e-4,
        atol=1e-6,
    )


def test_all_misplaced_sensors_are_named_at_once():
    sensors = [
        Sensor("a", "v", "bus", 99, 1),
        Sensor("b", "temp", "bus", 1, 1),
        Sensor("c", "p", "line", "0-1", 1, "hv"),
        Sensor("d", "p", "bus", 1, 1, phase="a"),
        Sensor("e", "p", "trafo", 0, 1, "hv"),
    ]
    with pytest.raises(SensorError) as caught:
        Meters(Network(toy_grid()), sensors)
    culprits = ["99", "'temp'", "'hv'", "balanced", "'trafo'"]
    for sensor, culprit, problem in zip(sensors, culprits, caught.value.problems, strict=True):
        assert f"Sensor {sensor.name!r}" in problem
        assert culprit in problem
