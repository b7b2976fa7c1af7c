from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import skew

from gridinv.errors import LimitError, OptionError
from gridinv.physics.grid import GROUND, Load, Switch
from gridinv.physics.topology import topology_name
from gridinv.simulation import (
    make_scenario,
    noisy,
    possible_shifts,
    solve_batched,
    solve_outside,
)
from tests.toy import toy_grid, toy_sensors

GRID = toy_grid()
AT = GRID.layout


def with_loads(count, **kind):
    loads = (Load("load", k, "", (1 + k % 5, GROUND), 0.02 + 0.01j, **kind) for k in range(count))
    return replace(GRID, loads=tuple(loads))


@pytest.mark.parametrize("shift", possible_shifts(GRID))
def test_a_longer_run_starts_the_same_and_a_shift_waits_for_its_start(shift):
    short, long = (make_scenario(GRID, n, seed=5, shift=shift, start=20) for n in (70, 200))
    plain = make_scenario(GRID, 200, seed=5)
    np.testing.assert_allclose(short.y, long.y[:70])
    same = (long.y == plain.y).all(axis=1) & (long.closed == plain.closed).all(axis=1)
    assert same[:20].all()
    assert same[20:].all() == (shift == "none")
    assert not np.allclose(plain.y, make_scenario(GRID, 200, seed=6).y)


def test_loads_look_like_loads():
    grid = with_loads(60)
    scenario = make_scenario(grid, 5000, seed=0, step=7)
    share = scenario.y[:, grid.layout.p] / 0.02
    assert 0 < share.min() < 0.05
    assert 0.01 < (share > 1).mean() < 0.1
    assert skew(share.ravel()) > 0.4
    assert 0.2 < np.median(np.corrcoef(share.T)) < 0.8
    total, hour = share.mean(axis=1), scenario.time.hour
    assert total[hour == 18].mean() > 2 * total[hour == 3].mean()
    assert total[scenario.time.month == 1].mean() > 1.1 * total[scenario.time.month == 9].mean()
    angle = np.arctan2(scenario.y[:, grid.layout.q], scenario.y[:, grid.layout.p])
    assert 0.02 < angle.std() < 0.1
    assert 0.009 < np.abs(scenario.y[:, grid.layout.sources] - 1.02).max() <= 0.01


def test_generators_follow_the_sun():
    grid = with_loads(3, role="generation")
    scenario = make_scenario(grid, 2000, seed=0)
    share = scenario.y[:, grid.layout.p] / 0.02
    assert not share[scenario.time.hour < 4].any()
    assert 0.9 < share.max() <= 1


@pytest.mark.parametrize(("shift", "lowest", "highest"), [("solar", -3, 0), ("charging", 0, 2)])
def test_solar_and_chargers_come_to_two_buses_in_five(shift, lowest, highest):
    grid = with_loads(10)
    extra = make_scenario(grid, 2000, seed=1, shift=shift).y - make_scenario(grid, 2000, seed=1).y
    assert len({grid.loads[k].port for k in np.flatnonzero(extra.any(axis=0))}) == 2
    np.testing.assert_allclose(
        [extra.min() / 0.02, extra.max() / 0.02], [lowest, highest], atol=0.1
    )


def test_equipment_is_chosen_or_pinned():
    everything = make_scenario(GRID, 1, seed=0, shift="all")
    assert topology_name(GRID, everything.closed[0]) == "4-6 closed, 2-3 open"
    assert everything.y[0, AT.controls].tolist() == [0, 0]
    pinned = make_scenario(GRID, 1, seed=0, shift="taps", named={"taps": {"move": {"RG": 5}}})
    assert pinned.y[0, AT.controls].tolist() == [7, 1]


def test_taps_stay_near_normal_and_in_range():
    grid = replace(GRID, taps=(replace(GRID.taps[0], highest=4),))
    random, hourly = (
        make_scenario(grid, 2000, seed=0, shift=shift).y[:, AT.taps.start]
        for shift in ("random-taps", "hourly-taps")
    )
    assert set(random) == set(hourly) == set(range(-2, 5))
    assert np.abs(np.diff(hourly)).tolist() == ([0, 0, 0, 1] * 500)[:-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": "wind"}, "'wind' is unknown"),
        ({"shift": "two-transfers"}, "needs two ties"),
        ({"shift": "loop", "named": {"loop": {"close": ["2-3"]}}}, "cannot close 2-3"),
        ({"seed": -1}, "seed"),
        ({"snapshots": 0}, "snapshots"),
        ({"step": 0.5}, "step"),
        ({"start": 10}, "start"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        make_scenario(GRID, **{"snapshots": 10, "seed": 0, **options})


def test_too_many_snapshots():
    with pytest.raises(LimitError):
        make_scenario(GRID, 10**10, seed=0)


def test_a_grid_with_no_equipment_has_only_shifts_of_load():
    bare = replace(GRID, switches=(), capacitors=())
    bare = replace(bare, taps=(), loads=bare.loads[:1])
    assert possible_shifts(bare) == ["none", "solar", "charging", "all"]
    truth = solve_batched(bare, [], make_scenario(bare, 2, seed=0, shift="all"))
    assert np.isnan(truth.vm_pu[0]).tolist() == [False, False, True, True, True, False, False]


def test_noise_has_each_sensors_size():
    sensors = toy_sensors()
    truth = solve_batched(GRID, sensors, make_scenario(GRID, 3000, seed=0))
    readings = noisy(truth, sensors, 0)
    assert (readings.index.name, readings.index.freqstr) == ("time", "15min")
    assert list(readings) == [sensor.name for sensor in sensors]
    spread = (readings - truth.exact).std()
    np.testing.assert_allclose(spread, [sensor.std_dev for sensor in sensors], rtol=0.05)
    assert readings.equals(noisy(truth, sensors, 0))
    assert not readings.equals(noisy(truth, sensors, 1))


def test_a_lost_lateral_is_dead():
    truth = solve_outside(GRID, toy_sensors(), make_scenario(GRID, 3, seed=0), "lost-lateral")
    assert GRID.labels[np.isnan(truth.vm_pu[0])].tolist() == [6]
    assert truth.scenario.closed.shape == (3, 2)


def test_a_tripled_impedance_triples_the_drop():
    scenario = make_scenario(GRID, 1, seed=0)
    truths = solve_batched(GRID, [], scenario), solve_outside(GRID, [], scenario, "impedance")
    normal, weak = (t.vm_pu[0] * np.exp(1j * np.radians(t.va_degree[0])) for t in truths)
    assert abs((weak[0] - weak[1]) / (normal[0] - normal[1])) == pytest.approx(3, rel=0.03)


def test_two_transfers_need_two_ties():
    with pytest.raises(OptionError, match="two-transfers"):
        solve_outside(GRID, [], make_scenario(GRID, 1, seed=0), "two-transfers")
    end = replace(GRID.nodes[6], bus=8)
    more = Switch("6-8", ((6, 8),), True), Switch("5-8", ((5, 8),), False)
    grid = replace(GRID, nodes=(*GRID.nodes, end), switches=(*GRID.switches, *more))
    truth = solve_outside(grid, [], make_scenario(grid, 1, seed=0), "two-transfers")
    assert (truth.scenario.closed[0] != grid.closed).all()


def test_turbines_turn_at_night_and_panels_do_not():
    nights = {}
    for technology in ("wind", "solar"):
        grid = with_loads(3, role="generation", technology=technology)
        scenario = make_scenario(grid, 2000, seed=0, step=7)
        nights[technology] = scenario.y[scenario.time.hour < 3, grid.layout.p] / 0.02
    assert not nights["solar"].any()
    assert 0.2 < nights["wind"].mean() < 0.5 and nights["wind"].max() <= 1
