from dataclasses import replace

import numpy as np
import pandapower.networks as examples
import pytest

from gridinv.adapters.cases import open_case
from gridinv.errors import GridError, SensorError
from gridinv.physics.sensors import QUANTITIES, Sensor
from gridinv.simulation import make_scenario, solve_batched
from tests.cases.nets import everything, substation

pytestmark = pytest.mark.filterwarnings("ignore:::pandapower")


def every_reading(grid):
    places = [("bus", grid.nodes[k].bus, "") for k in grid.shown]
    places += [(element.kind, element.index, "") for element in (*grid.loads, *grid.sources)]
    places += [(b.kind, b.index, side) for b in grid.branches for side in b.sides]
    return [
        Sensor(f"{quantity} {kind} {index} {side}", quantity, kind, index, 1, side)
        for kind, index, side in places
        for quantity, own in QUANTITIES.items()
        if not own.is_position
    ]


def assert_agree(case, sensors, scenario):
    """pandapower's truth against gridinv's flow and meters, given the power in fact drawn."""
    truth = case.solve(sensors, scenario)
    plain = replace(case.grid, loads=tuple(replace(a, response=None) for a in case.grid.loads))
    own = solve_batched(plain, sensors, truth.scenario)
    np.testing.assert_allclose(truth.vm_pu, own.vm_pu, rtol=0, atol=1e-8)
    np.testing.assert_allclose(truth.va_degree, own.va_degree, rtol=0, atol=1e-6)
    error = truth.exact - own.exact
    for k, sensor in enumerate(sensors):
        if sensor.quantity.is_angle:  # it counts by its phasor's size, which comes just before
            error[:, k] = ((error[:, k] + 180) % 360 - 180) * truth.exact[:, k - 1].clip(max=1)
    assert [sensors[k].name for k in np.flatnonzero(~(np.abs(error) < 1e-5).all(axis=0))] == []
    return truth


@pytest.mark.slow
def test_every_reading_agrees_while_each_switch_and_device_moves():
    case = open_case(everything())
    grid, count = case.grid, len(case.grid.switches)
    scenario = make_scenario(grid, count + len(grid.controls) + 3, seed=1, step=13)
    scenario.closed[2 : 2 + count] ^= np.eye(count, dtype=bool)
    scenario.y[3 + count :, grid.layout.controls] += np.eye(len(grid.controls))
    truth = assert_agree(case, every_reading(grid), scenario)
    dead = np.isnan(truth.vm_pu[0])
    assert grid.labels[dead].tolist() == [60, 61, 99]

    given = [k for k, load in enumerate(grid.loads) if load.kind not in ("gen", "xward")]
    y = truth.scenario.y.copy()
    for columns in (given, np.add(given, len(grid.loads))):
        y[:, columns] = scenario.y[:, columns]
    with_responses = solve_batched(grid, [], replace(scenario, y=y))
    np.testing.assert_allclose(truth.scenario.y, with_responses.scenario.y, atol=1e-7)


def test_sensors_by_name_and_by_bus():
    case = open_case(everything())
    by_index = [("line", 40, "to"), ("load", 11, ""), ("bus", 31, "")]
    by_name = [("line", "main", 31), ("load", " Mill", ""), ("bus", "Bus 31", "")]
    sensors = [Sensor("", "p", kind, e, 1, side) for kind, e, side in by_index + by_name]
    scenario = make_scenario(case.grid, 1, seed=0)
    exact = case.solve(sensors, scenario).exact[0]
    assert exact[:3].tolist() == exact[3:].tolist()
    with pytest.raises(SensorError, match="Mull"):
        case.solve([Sensor("p", "p", "load", "Mull", 1)], scenario)


@pytest.mark.parametrize("shift", ["all", "random-taps"])
def test_ieee123_on_random_loads(shift):
    case = open_case("ieee123")
    scenario = make_scenario(case.grid, 8, seed=2, shift=shift, named=case.shifts, step=9, start=3)
    truth = assert_agree(case, every_reading(case.grid), scenario)
    np.testing.assert_allclose(truth.scenario.y, scenario.y)


def test_a_transfer_between_lines_that_have_no_switch():
    case = open_case(examples.case33bw())
    scenario = make_scenario(case.grid, 4, seed=3, shift="transfer", start=2)
    assert_agree(case, every_reading(case.grid), scenario)


def test_a_generator_holds_its_voltage():
    net = examples.case14()
    case = open_case(net)
    scenario = make_scenario(case.grid, 3, seed=4, step=30)
    truth = case.solve([], scenario)
    drift = truth.vm_pu[:, :1] - net.ext_grid.vm_pu[0]
    np.testing.assert_allclose(truth.vm_pu[:, net.gen.bus], net.gen.vm_pu.to_numpy() + drift)


def test_a_spurious_solution_is_no_truth():
    grid = open_case(examples.case118()).grid
    with pytest.raises(GridError, match="does not converge"):
        solve_batched(grid, [], make_scenario(grid, 24, seed=0, step=4))


def test_a_snapshot_past_collapse_is_named():
    case = open_case(substation())
    scenario = make_scenario(case.grid, 3, seed=0)
    scenario.y[1, 0] = 5000
    for solve in (case.solve, open_case(case.grid).solve):
        with pytest.raises(GridError, match="converge at 2025-05-05 00:15"):
            solve([], scenario)
