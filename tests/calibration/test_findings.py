"""Faults are planted in simulated histories, and must be found: those and no others."""

from dataclasses import replace

import numpy as np
import pandapower as pp
import pandas as pd
import pytest

import gridinv
from gridinv.api import load_sensors
from gridinv.physics.edits import Edits, Reconnection, edited
from gridinv.physics.parameters import Places
from gridinv.physics.sensors import Sensor
from tests.calibration.histories import findings, recorded, swapped, with_line_errors
from tests.estimator.test_pandapower_truth import make_net


def named(table):
    own = table[~table["kind"].isin(["resistance", "reactance"])]
    return {(row.kind, row.elements): row.learned for row in own.itertuples()}


@pytest.fixture(scope="module")
def feeder():
    grid = gridinv.load_grid("ieee123")
    sensors = load_sensors("scada", grid)
    return grid, sensors, recorded(with_line_errors(grid, 3), sensors, 672).readings


P, Q = "p_13-18", "q_13-18"
FAULTS = {
    "none": (lambda r: r, {}),
    "sign": (lambda r: r.assign(**{"p_76-86": -r["p_76-86"]}), {("sign", "p_76-86"): -1}),
    "gain": (
        lambda r: r.assign(v_48=1.012 * r.v_48),
        {("gain", "v_48"): pytest.approx(1.012, abs=2e-3)},
    ),
    "current transformer": (
        lambda r: r.assign(**{P: 2 * r[P], Q: 2 * r[Q]}),
        {("gain", f"{P}; {Q}"): pytest.approx(2, rel=0.06)},
    ),
    "p and q": (lambda r: swapped(r, (P, Q)), {("swap", f"{P}; {Q}"): Q}),
    "voltmeters": (
        lambda r: swapped(r, ("v_11", "v_83")),
        {("swap", "v_11; v_83"): "v_83"},
    ),
    "summer time": (
        lambda r: r.assign(**{P: r[P].shift(4), Q: r[Q].shift(4)}),
        {("clock", f"{P}; {Q}"): 3600},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_meters_fault_is_found_beside_wrong_lines(feeder, fault):
    (grid, sensors, readings), (plant, expected) = feeder, FAULTS[fault]
    assert named(findings(grid, sensors, plant(readings))) == expected


@pytest.mark.parametrize("shift", ["none", "solar", "charging", "random-taps"])
def test_an_exact_grid_with_sound_meters_needs_no_correction(feeder, shift):
    grid, sensors, _ = feeder
    assert findings(grid, sensors, recorded(grid, sensors, seed=1, shift=shift).readings).empty


SENSORS = [
    *(Sensor(f"v{bus}", "v", "bus", bus, 0.001) for bus in (10, 3, 7, 20)),
    *(Sensor(f"{q}{k}", q, "line", k, 0.01, "from") for k in (0, 1) for q in "pq"),
    *(Sensor(f"{q}_head", q, "trafo", 0, 0.02, "hv") for q in "pq"),
]


def test_a_ratio_is_found_as_pandapower_has_it():
    net, true = make_net(), make_net()
    for own in (net, true):
        own.trafo[["tap_min", "tap_max"]] = 0
    true.trafo["vn_lv_kv"] *= 1.037
    table = findings(
        gridinv.load_grid(net), SENSORS, recorded(gridinv.load_grid(true), SENSORS).readings
    )
    assert table["kind"].tolist() == ["ratio"]
    assert table["filed"].item() == pytest.approx(110 / 20, rel=0.003)
    assert table["learned"].item() == pytest.approx(110 / 20 / 1.037, rel=0.003)


def test_a_tap_that_stands_elsewhere_is_found():
    true = make_net()
    true.trafo["tap_pos"] = -3
    readings = recorded(gridinv.load_grid(true), SENSORS).readings
    (words,) = findings(gridinv.load_grid(make_net()), SENSORS, readings)["finding"]
    assert "stands on tap -3, not 0" in words


@pytest.mark.parametrize("times", [2.5, 5])
def test_a_line_that_is_far_longer_than_filed_is_found(times):
    true = make_net()
    true.line.loc[1, "length_km"] *= times
    pp.runpp(true, numba=False)
    table = findings(
        gridinv.load_grid(make_net()), SENSORS, recorded(gridinv.load_grid(true), SENSORS).readings
    )
    (row,) = table.query("kind == 'resistance' and element == 'line 1'").itertuples()
    ohms = true.line.length_km[1] * true.line.r_ohm_per_km[1]
    assert (
        row.filed == pytest.approx(ohms / times)
        and abs(row.learned - ohms) < 3 * row.std_dev < ohms / 2
    )


@pytest.fixture(scope="module")
def unbalanced():
    grid = gridinv.load_grid("ieee123-3ph")
    return grid, load_sensors("scada", grid)


def test_channels_in_another_order_are_found(unbalanced):
    grid, sensors = unbalanced
    readings = recorded(with_line_errors(grid, 1), sensors).readings
    flows = [(f"{q}_13-18_a", f"{q}_13-18_c") for q in "pq"]
    found = named(findings(grid, sensors, swapped(readings, ("v_83_a", "v_83_b"), *flows)))
    flows = "p_13-18_a; q_13-18_a; p_13-18_c; q_13-18_c"
    assert found == {("channel", "v_83_a; v_83_b"): "b", ("channel", flows): "c"}


def test_a_customer_and_a_spur_on_another_phase_are_found(unbalanced):
    grid, sensors = unbalanced
    node = {(own.bus, own.phase): k for k, own in enumerate(grid.nodes) if not own.hidden}
    load = next(k for k, own in enumerate(grid.loads) if own.port[0] == node["52", "a"])
    spur = next(
        k for k, own in enumerate(grid.branches) if own.nodes == (node["18", "a"], node["19", "a"])
    )
    moves = (
        Reconnection("load", load, node["52", "a"], node["52", "b"]),
        Reconnection("branch", spur, node["18", "a"], node["18", "c"]),
    )
    true = edited(grid, Edits(np.zeros(Places.of(grid).size), np.zeros(len(grid.taps), int), moves))
    behind = [own for own in grid.loads if grid.nodes[own.port[0]].bus in ("19", "20")]
    smart = [
        Sensor(f"{kind}_{own.name}", kind, "load", own.index, noise)
        for own in (grid.loads[load], *behind)
        for kind, noise in (("v", 0.002), ("p", 0.0004), ("q", 0.0002))
    ]
    sensors = [*sensors, *(replace(own, name=f"ami_{own.name}") for own in smart)]
    expected = {("phase", grid.loads[load].name): "b", ("phase", grid.branches[spur].name): "c"}
    assert named(findings(grid, sensors, recorded(true, sensors).readings)) == expected


def test_an_impedance_that_no_type_explains_points_to_the_route():
    true = make_net()
    true.line.loc[1, "length_km"] *= 3
    readings = recorded(gridinv.load_grid(true), SENSORS).readings
    found = findings(gridinv.load_grid(make_net()), SENSORS, readings)
    far = found["learned"] > found["filed"] * 2.5
    assert far.any() and found["finding"].str.contains("an open point").equals(far)


LANE = """\
New Circuit.lane basekv=0.4 bus1=board
New Line.lane bus1=board bus2=pillar r1=0.25 x1=0.08 r0=1 x0=0.3 length=0.25 units=km
New Load.a phases=1 bus1=pillar.1 kv=0.23 kw=20 kvar=6
New Load.b phases=1 bus1=pillar.2 kv=0.23 kw=15 kvar=6
New Load.c phases=1 bus1=pillar.3 kv=0.23 kw=18 kvar=5
Set voltagebases=[0.4]
CalcVoltageBases
"""


@pytest.mark.parametrize("kind", ["swap", "clock"])
def test_of_two_meters_of_one_flow_the_sound_one_is_not_blamed(tmp_path, kind):
    pytest.importorskip("opendssdirect")
    (tmp_path / "lane.dss").write_text(LANE)
    rows = [
        (f"{bus}.{q}{phase}", q, *place, phase, 0.1, unit)
        for bus, side in (("board", "from"), ("pillar", "to"))
        for q, unit in (("v", "V"), ("p", "kW"), ("q", "kvar"))
        for place in [("bus", bus, "") if q == "v" else ("line", "lane", side)]
        for phase in "abc"
    ]
    header = "name measurement_type element_type element side phase std_dev unit"
    grid = gridinv.load_grid(tmp_path / "lane.dss")
    sensors = load_sensors(pd.DataFrame(rows, columns=header.split()), grid)
    readings = recorded(grid, sensors).readings
    if kind == "swap":
        readings = swapped(readings, ("pillar.pb", "pillar.qb"))
    else:
        readings = readings.assign(**readings.filter(like="pillar").shift(4))
    (row,) = findings(grid, sensors, readings).itertuples()
    assert row.kind == kind and "board" not in row.elements
