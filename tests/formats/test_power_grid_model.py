"""power-grid-model's datasets, against its own power flow and its own estimator."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gridinv
from gridinv.cli import commands
from gridinv.errors import GridError, ReadingError
from gridinv.io.measured import moved_equipment
from gridinv.io.readings import read_readings
from gridinv.io.sensors import sensor_table
from gridinv.physics.network import Network
from gridinv.physics.operation.controllers import Controllers
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Locator

pgm = pytest.importorskip("power_grid_model")
utils = pytest.importorskip("power_grid_model.utils")

VOLTS = {1: 110e3, 2: 20e3, 3: 20e3, 4: 20e3, 5: 400.0, 6: 10e3, 7: 20e3, 8: 20e3}


def ends(own, first, second, closed=1):
    return {"id": own, "from_node": first, "to_node": second, "from_status": 1, "to_status": closed}


def appliance(own, node, p, kind=0):
    return {
        "id": own,
        "node": node,
        "status": 1,
        "type": kind,
        "p_specified": p,
        "q_specified": p / 4,
    }


def feeder():
    cable = {"r1": 0.9, "x1": 0.5, "c1": 8e-7, "tan1": 0.01, "i_n": 300}
    two = {"u1": 20.5e3, "u2": 410, "sn": 6e5, "uk": 0.05, "pk": 6e3, "i0": 0.01, "p0": 900}
    two |= {"winding_from": 2, "winding_to": 1, "clock": 5, "tap_side": 0, "tap_size": 500}
    two |= {"tap_pos": 1, "tap_min": 2, "tap_max": -2, "tap_nom": 0}
    three = {"id": 10, "node_1": 1, "node_2": 2, "node_3": 6, "u1": 110e3, "u2": 21e3, "u3": 10e3}
    three |= {"status_1": 1, "status_2": 1, "status_3": 1, "sn_1": 4e7, "sn_2": 3e7, "sn_3": 1e7}
    three |= {"uk_12": 0.11, "uk_13": 0.07, "uk_23": 0.04, "pk_12": 1e5, "pk_13": 3e4, "pk_23": 2e4}
    three |= {"i0": 0.002, "p0": 2e4, "winding_1": 1, "winding_2": 1, "winding_3": 2}
    three |= {"clock_12": 0, "clock_13": 5, "tap_side": 1, "tap_size": 250}
    three |= {"tap_pos": -2, "tap_min": -9, "tap_max": 9, "tap_nom": 0}
    return {
        "node": [{"id": own, "u_rated": volts} for own, volts in VOLTS.items()],
        "source": [{"id": 9, "node": 1, "status": 1, "u_ref": 1.02, "sk": 2e9}],
        "three_winding_transformer": [three],
        "line": [ends(11, 2, 3) | cable, ends(12, 3, 4) | cable, ends(13, 2, 4, 0) | cable],
        "transformer": [ends(14, 4, 5) | two],
        "link": [ends(15, 3, 7)],
        "generic_branch": [ends(16, 7, 8) | {"r1": 1, "x1": 2, "g1": 0, "b1": 1e-4, "k": 1.03}],
        "shunt": [{"id": 17, "node": 3, "status": 1, "g1": 0, "b1": 1e-3}],
        "sym_load": [appliance(20, 3, 2e6), appliance(21, 5, 3e5, 1), appliance(22, 6, 1e6, 2)],
        "sym_gen": [appliance(23, 8, 5e5)],
    }


def save(path, data, kind="input"):
    head = {"version": "1.0", "type": kind, "is_batch": isinstance(data, list), "attributes": {}}
    path.write_text(json.dumps(head | {"data": data}))
    return path


def their_model(path):
    return pgm.PowerGridModel(utils.json_deserialize_from_file(path))


def metered(tmp_path):
    """The feeder with exact sensors of each kind, and the voltages that they measure."""
    data = feeder()
    flow = their_model(save(tmp_path / "plain.json", data)).calculate_power_flow()
    rows = {int(row["id"]): row for table in flow.values() for row in table}

    def power(own, at, terminal, end=""):
        place = {"id": own, "measured_object": at, "measured_terminal_type": terminal}
        values = {f"{part}_measured": rows[at][part + end] for part in "pq"}
        return place | values | {"power_sigma": 1e3}

    data["sym_voltage_sensor"] = [
        {"id": 30 + at, "measured_object": at, "u_measured": rows[at]["u"], "u_sigma": volts / 1e3}
        for at, volts in VOLTS.items()
    ]
    data["sym_power_sensor"] = [
        *(power(41, 9, 2), power(42, 11, 1, "_to"), power(43, 14, 0, "_from")),
        *(power(44, 10, 8, "_3"), power(45, 20, 4), power(46, 23, 5), power(47, 5, 9)),
    ]
    return data, flow["node"]["u_pu"]


def test_every_kind_of_component_solves_as_in_power_grid_model(tmp_path):
    path = save(tmp_path / "grid.json", feeder())
    theirs, grid = their_model(path).calculate_power_flow()["node"], gridinv.load_grid(path)
    ours = power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown]
    assert list(grid.labels) == list(VOLTS)
    np.testing.assert_allclose(ours, theirs["u_pu"] * np.exp(1j * theirs["u_angle"]), atol=1e-6)
    assert [switch.name for switch in grid.switches if not switch.closed] == ["line 13 at 4"]


@pytest.mark.parametrize("specified", ["given", "zero", "absent"])
def test_the_file_is_the_grid_the_sensors_and_the_readings(tmp_path, monkeypatch, specified):
    data, _ = metered(tmp_path)
    for row in data["sym_load"] + data["sym_gen"] if specified != "given" else ():
        row.update(dict.fromkeys(("p_specified", "q_specified"), {"zero": 0}.get(specified)))
    path = save(tmp_path / "grid.json", data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDINV_CACHE", "cache")
    given = "--case grid.json --measurements grid.json"
    for line in (f"check {given}", f"estimate {given} --method wls --exact-grid -o out.csv"):
        done = CliRunner().invoke(commands, line.split(), catch_exceptions=False)
        assert done.exit_code == 0, done.output
    ours, theirs = pd.read_csv("out.csv"), their_model(path).calculate_state_estimation()["node"]
    assert set(ours.status) == {"ok"}
    np.testing.assert_allclose(ours.vm_pu, theirs["u_pu"], atol=2e-5)


def test_what_an_update_leaves_out_stays_as_in_the_input(tmp_path):
    data, _ = metered(tmp_path)
    phased = {"p_measured": [1e3, 2e3, 3e3], "q_measured": [0, 0, 0], "power_sigma": 10}
    data["asym_power_sensor"] = [
        {"id": 50, "measured_object": 21, "measured_terminal_type": 4} | phased
    ]
    grid = gridinv.load_grid(save(tmp_path / "grid.json", data))
    volts = [row["u_measured"] for row in data["sym_voltage_sensor"]]
    batch = [
        {"sym_voltage_sensor": [{"id": 32, "u_measured": 20.4e3}, {"id": 33, "u_sigma": "inf"}]},
        {
            "sym_power_sensor": [{"id": 47, "p_measured": -2e5}],
            "line": [{"id": 13, "to_status": 0}],
        },
        {"sym_voltage_sensor": [{"u_measured": own} for own in [None, 19e3, *6 * [None]]]},
        {"asym_power_sensor": [{"id": 50, "p_measured": [None, 5e3, None]}]},
    ]
    read = read_readings(save(tmp_path / "day.json", batch, "update"), grid.sensors, grid=grid)
    drawn = -data["sym_power_sensor"][-1]["p_measured"]
    expected = [
        [20.4e3, np.nan, drawn, 6e3],
        [volts[1], volts[2], 2e5, 6e3],
        [19e3, volts[2], drawn, 6e3],
        [volts[1], volts[2], drawn, 9e3],
    ]
    np.testing.assert_allclose(read.frame[["v_32", "v_33", "p_47", "p_50"]], expected)


def test_updates_that_move_equipment_are_estimated_as_in_power_grid_model(tmp_path):
    data, _ = metered(tmp_path)
    data["sym_voltage_sensor"] = data["sym_voltage_sensor"][:1]
    sensors = [
        {"id": 60 + k, "measured_object": 20 + k, "measured_terminal_type": 4 + (k == 3)}
        for k in range(4)
    ]
    values = {"p_measured": 3e5, "q_measured": 1e5, "power_sigma": 100}
    data["sym_power_sensor"] = [own | values for own in sensors]
    batch = [
        {"transformer": [{"id": 14, "tap_pos": -1}], "shunt": [{"id": 17, "status": 0}]},
        {"line": [{"id": 13, "to_status": 1}, {"id": 12, "from_status": 0, "to_status": 0}]},
    ]
    path, day = save(tmp_path / "grid.json", data), save(tmp_path / "day.json", batch, "update")
    updates = utils.json_deserialize_from_file(day)
    theirs = their_model(path).calculate_state_estimation(update_data=updates)["node"]["u_pu"]
    grid = gridinv.load_grid(path)
    sensors = [*grid.sensors, *moved_equipment(day, grid)]
    model = gridinv.train(grid, sensor_table(sensors), method="wls", exact_grid=True)
    ours = model.estimate(read_readings(day, sensors, grid=grid).frame)
    np.testing.assert_allclose(ours.vm_pu, theirs, atol=1e-4)


def test_a_currents_angle_is_a_reading_and_a_regulator_moves_its_tap_as_in_power_grid_model(
    tmp_path,
):
    data = feeder()
    settings = {
        "u_set": 412,
        "u_band": 12,
        "line_drop_compensation_r": 0.02,
        "line_drop_compensation_x": 0.01,
    }
    data["transformer_tap_regulator"] = [
        {"id": 51, "regulated_object": 14, "status": 1, "control_side": 1} | settings
    ]
    model = their_model(save(tmp_path / "grid.json", data))
    flow, moved = (
        model.calculate_power_flow(tap_changing_strategy=k) for k in ("disabled", "any_valid_tap")
    )
    line, node = flow["line"][0], flow["node"][1]
    angle = node["u_angle"] - np.arctan2(line["q_from"], line["p_from"])
    sensor = {"id": 52, "measured_object": 11, "measured_terminal_type": 0, "i_sigma": 1}
    sensor |= {"i_measured": line["i_from"], "i_angle_measured": angle, "i_angle_sigma": 1e-9}
    data["sym_current_sensor"] = [sensor | {"angle_measurement_type": 1}]
    network = Network(grid := gridinv.load_grid(save(tmp_path / "grid.json", data)))
    ours = power_flow(network, grid.nominal[None])
    current = sum(ours.x[0, k] * w for k, w in Locator(grid).view(grid.sensors[1]).phasor)
    assert (grid.sensors[1].name, np.angle(current)) == ("ia_52", pytest.approx(angle, abs=1e-4))
    position = Controllers(network).react(ours.x, ours.y).positions[0, grid.controllers[0].controls]
    assert position == moved["transformer_tap_regulator"]["tap_pos"] != 1


@pytest.mark.parametrize(
    ("scenario", "culprit"),
    [
        ({"line": [{"id": 13, "to_status": 1}]}, "moves 'line 13 at 4', and no sensor"),
        ({"sym_load": [{"id": 20, "status": 0}]}, "changes status of sym_load 20"),
        ({"generic_branch": [{"id": 16, "to_status": 0}]}, "to_status of generic_branch 16"),
        ({"sym_voltage_sensor": [{"id": 32, "u_sigma": 1}]}, "u_sigma of sym_voltage_sensor 32"),
        ({"sym_voltage_sensor": [{"id": 99, "u_measured": 1}]}, "no sym_voltage_sensor 99"),
    ],
)
def test_an_update_that_cannot_be_followed_is_refused_by_name(tmp_path, scenario, culprit):
    grid = gridinv.load_grid(save(tmp_path / "grid.json", metered(tmp_path)[0]))
    with pytest.raises(ReadingError, match=culprit):
        read_readings(save(tmp_path / "day.json", [scenario], "update"), grid.sensors, grid=grid)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"source": []}, "no source"),
        ({"link": [ends(15, 3, 99)]}, "99"),
        ({"link": [ends(11, 3, 7)]}, "11"),
    ],
)
def test_a_broken_dataset_is_refused(tmp_path, change, culprit):
    with pytest.raises(GridError, match=rf"grid\.json.*{culprit}"):
        gridinv.load_grid(save(tmp_path / "grid.json", feeder() | change))


@pytest.mark.parametrize(
    "batch",
    [
        [{"sym_voltage_sensor": [{"id": 32, "u_measured": "high"}]}],
        [{"sym_voltage_sensor": [{"u_measured": 2e4}]}],
        [{"sym_voltage_sensor": [[32, 2e4]]}],
        [[]],
    ],
)
def test_broken_updates_are_refused(tmp_path, batch):
    grid = gridinv.load_grid(save(tmp_path / "grid.json", metered(tmp_path)[0]))
    with pytest.raises(ReadingError, match=r"day\.json, scenario 1"):
        read_readings(save(tmp_path / "day.json", batch, "update"), grid.sensors, grid=grid)
