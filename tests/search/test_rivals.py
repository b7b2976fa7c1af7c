"""Where the readings leave several answers open, the true one is named or covered."""

from dataclasses import replace

import numpy as np
import pandapower.networks
import pytest

import gridinv
from gridinv.io.sensors import sensor_table
from gridinv.physics.grid import GROUND, Grid, Load, Node, Source, Switch
from gridinv.physics.sensors import Sensor
from gridinv.simulation import make_scenario
from tests.estimator.trials import trial
from tests.search.days import solved
from tests.toy import line

DURING = slice(30, 54)


def forked(train_once):
    """Two arms from bus 0. The first is 0=1-2=3-4, with a small load at 2. The second is 0-5=6."""
    power = {2: 0.03 + 0.01j, 4: 0.8 + 0.2j, 5: 0.5 + 0.1j, 6: 0.5 + 0.1j}
    grid = Grid(
        "fork",
        tuple(Node(k, 11.0) for k in range(8)),
        branches=(line(0, 1, 2), line(1, 3, 4), line(2, 0, 5), line(3, 7, 6)),
        sources=(Source("ext_grid", 0, "", (0,), (0.0,), 1.02),),
        loads=tuple(Load("load", k, f"L{k}", (k, GROUND), s) for k, s in power.items()),
        switches=tuple(Switch(f"{a}-{b}", ((a, b),), True) for a, b in ((0, 1), (2, 3), (5, 7))),
    )
    sensors = [Sensor(f"v{k}", "v", "bus", k, 0.002) for k in (0, 4)]
    sensors += [Sensor(f"{q}{k}", q, "line", k, 0.01, "from") for k in (0, 2) for q in "pq"]
    return train_once(grid, sensor_table(sensors), exact_grid=True, method="wls")


@pytest.mark.parametrize("silent", [False, True])
def test_a_flow_that_an_outage_makes_small_does_not_rule_it_out(train_once, silent):
    model = forked(train_once)
    scenario = make_scenario(model.grid, 96, seed=5)
    closed = scenario.closed.copy()
    closed[DURING, 1] = False
    readings = solved(model, replace(scenario, closed=closed)).readings.copy()
    if silent:
        readings.loc[readings.index[DURING], "v4"] = np.nan
    assert all("2-3 open" in own for own in model.estimate(readings).domain[DURING])


def test_a_fall_on_two_feeders_at_once_is_no_outage(train_once):
    model = forked(train_once)
    scenario, at = make_scenario(model.grid, 96, seed=5), model.grid.layout
    grid, sensors = model.grid, [own for own in model.params.sensors if own.name != "v4"]
    blind = train_once(grid, sensor_table(sensors), exact_grid=True, method="wls")
    suspect = []
    for falling in ([3], [0, 1, 2, 3]):
        y = np.tile(grid.nominal, (96, 1)) + 0.1 * (scenario.y - grid.nominal)
        for part in (at.p, at.q):
            y[DURING, part][:, falling] *= 0 if len(falling) == 1 else 0.5
        result = blind.estimate(solved(blind, replace(scenario, y=y)).readings)
        suspect.append((result.status[DURING] == "suspect").mean())
    assert suspect[0] > 0.9 and suspect[1] == 0


def test_the_error_bars_cover_the_next_open_point_though_an_open_line_is_dead(train_once):
    grid = gridinv.load_grid(pandapower.networks.case33bw())
    sensors = [Sensor(f"v{k}", "v", "bus", k, 0.003) for k in (0, 10, 17, 29)]
    sensors += [Sensor(f"{q}0", q, "line", 0, 0.02, "from") for q in "pq"]
    model = train_once(grid, sensor_table(sensors), exact_grid=True, method="wls")
    scenario = make_scenario(grid, 24, seed=5, step=49)
    moved = [own.name in ("line 17-32", "line 8-9") for own in grid.switches]
    own = solved(model, replace(scenario, closed=scenario.closed ^ moved))
    result = model.estimate(own.readings)
    found = (result.domain != "normal").to_numpy()
    assert found.mean() > 0.5 and not own.silently_wrong(result)[found].any()


def test_a_regulator_that_no_voltmeter_shows_widens_the_source(ieee123_model):
    own = solved(ieee123_model, make_scenario(ieee123_model.grid, 40, seed=5, controls=True))
    result = ieee123_model.estimate(own.readings.assign(v_150=np.nan))
    assert not own.silently_wrong(result).any()


@pytest.mark.slow
def test_moved_taps_among_capacitors_that_look_alike_need_no_second_pass(train_once):
    model = train_once("ieee123", "ami")
    result = model.estimate(trial(model, "hourly-taps").readings)
    assert (result.solver == "robust wls").mean() < 0.05


def test_a_voltmeter_in_the_wrong_unit_still_shows_that_an_idle_feeder_has_supply(train_once):
    model = forked(train_once)
    scenario, at = make_scenario(model.grid, 96, seed=5), model.grid.layout
    y = scenario.y.copy()
    y[DURING, at.p][:, :2] = y[DURING, at.q][:, :2] = 0
    readings = solved(model, replace(scenario, y=y)).readings
    assert model.estimate(readings.drop(columns="v4")).vm_pu[4][DURING].isna().all()
    assert model.estimate(readings.assign(v4=1000 * readings.v4)).vm_pu.notna().all(axis=None)
