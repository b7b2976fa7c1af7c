import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import gridinv
from gridinv.benchmark.bench import Bench, Options, Subject
from gridinv.benchmark.calibration import draws, heating, phases, tolerances
from gridinv.benchmark.calibration.protocol import read_protocol
from gridinv.benchmark.layouts import head_meters, smart_meters
from gridinv.benchmark.tables import Skipped
from gridinv.cli import commands
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.physics.parameters import impedance
from gridinv.simulation import make_scenario, solve_batched
from tests.toy import toy_grid, toy_sensors

PROTOCOL = """
grid = "grid.json"
sensors = "sensors.csv"
history = ["past.csv"]
test = ["future.csv"]
groups = [["far"]]
"""


def test_line_errors_have_their_stated_sizes():
    filed = impedance(toy_grid().branches[0]).item()
    true = [impedance(draws.with_line_errors(toy_grid(), k).branches[0]).item() for k in range(400)]
    assert np.log(np.real(true) / filed.real).std() == pytest.approx(np.hypot(0.2, 0.15), rel=0.1)
    assert np.log(np.imag(true) / filed.imag).std() == pytest.approx(np.hypot(0.1, 0.15), rel=0.1)


def test_tolerances_cover_what_an_exact_model_misses():
    subject = Subject.of(toy_grid(), toy_sensors(), "", Options(quick=True))
    subject.method = "wls"
    tolerant, exact = tolerances.accuracy(subject).rows
    assert tolerant["angles in ±2σ, %"].value > exact["angles in ±2σ, %"] + 10


def test_hot_lines_drop_more_voltage_and_cold_ones_do_not():
    grid, sensors = toy_grid(), toy_sensors()
    scenario = make_scenario(grid, 96, seed=0)
    cold, load = solve_batched(grid, sensors, scenario), heating.total_load(grid, scenario)
    drop = (
        cold.vm_pu[:, -1] - heating.solve_heated(grid, sensors, scenario, load.max()).vm_pu[:, -1]
    )
    assert drop[load.argmax()] > 10 * drop[load.argmin()] >= 0
    assert heating.solve_heated(grid, sensors, scenario, np.inf).vm_pu == pytest.approx(cold.vm_pu)


def test_misfiled_loads_move_within_their_bus_and_have_meters():
    pytest.importorskip("opendssdirect")
    grid = gridinv.load_grid("ieee123-3ph")
    moves, metered = phases.misfiled(grid, 0), {s.element for s in smart_meters(grid)}
    assert len(moves) == 9
    for move in moves:
        filed, found = grid.nodes[move.filed], grid.nodes[move.found]
        assert (filed.bus, filed.phase != found.phase) == (found.bus, True)
        assert grid.loads[move.place].index in metered
    assert sorted(s.measurement_type + s.phase for s in head_meters(grid)) == [
        quantity + phase for quantity in "pqv" for phase in "abc"
    ]
    with pytest.raises(Skipped, match="single-phase"):
        phases.misfiled(toy_grid(), 0)


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        (None, "Give --protocol"),
        ("grid = ", "not valid TOML"),
        (PROTOCOL + "grups = 1", "'grups' is unknown"),
        (PROTOCOL.replace('[["far"]]', '["far"]'), "groups as a list of lists"),
        (PROTOCOL.replace('["past.csv"]', "[]"), "history as a list"),
        (PROTOCOL + "wrong_ratios = 'ten'", "whole number"),
        (PROTOCOL, "grid.json"),
    ],
)
def test_a_bad_protocol_is_refused(tmp_path, text, culprit):
    if text:
        (tmp_path / "protocol.toml").write_text(text)
    with pytest.raises(OptionError, match=culprit):
        read_protocol(tmp_path)


def test_the_recordings_are_skipped_without_a_folder():
    done = CliRunner().invoke(commands, ["benchmark", "recordings", "--case", "ieee8"])
    assert done.exit_code == 0
    assert "Skipped: it needs a folder of real recordings" in done.stdout


@pytest.mark.slow
def test_recordings_with_a_reversed_meter(tmp_path):
    subject = Bench(Options(), "ieee8", "ami").chosen()[0]
    sensors, kinds = list(subject.sensors), [s.measurement_type for s in subject.sensors]
    far, flow = len(kinds) - 1 - kinds[::-1].index("v"), kinds.index("p")
    sensors[far], sensors[flow] = (
        replace(sensors[k], name=name) for k, name in ((far, "far.v"), (flow, "head.p"))
    )
    (tmp_path / "grid.json").write_bytes(subject.feeder.case.path.read_bytes())
    sensor_table(sensors).to_csv(tmp_path / "sensors.csv", index=False)
    for name, days in zip(("past", "future"), draws.past_and_future(subject, 288, 0), strict=True):
        readings = draws.trial_of(subject.grid, sensors, days, len(name)).readings
        readings.assign(**{"head.p": -readings["head.p"]}).to_csv(tmp_path / f"{name}.csv")
    (tmp_path / "protocol.toml").write_text(PROTOCOL + "reversed = ['head']\nwrong_ratios = 1")
    record = tmp_path / "record.json"
    arguments = ["benchmark", "recordings", "--recordings", str(tmp_path), "--json", str(record)]
    done = CliRunner().invoke(commands, [*arguments, "--device", "cpu"])
    assert done.exit_code == 0, done.output
    _, _, accuracy, findings, never, ablation, _ = json.loads(record.read_text())["tables"]
    noise = pytest.approx(1e4 * sensors[far].std_dev, rel=0.3)
    assert accuracy["rows"][0]["ridge, 1e-4 pu"] == noise
    assert ablation["rows"][0]["error, 1e-4 pu"] == noise
    assert ablation["rows"][0]["mean voltage, 1e-4 pu"] == noise
    assert [row["measured"]["met"] for row in findings["rows"][:3]] == [False, True, True]
    assert never["rows"][0]["in ±2σ, %"]["met"]
    assert [row["correction"] for row in ablation["rows"][:3]] == ["none", "linear", "DipDNN"]
