import re
import runpy
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import gridinv
from tests.toy import toy_grid, toy_sensors

matplotlib.use("agg")
SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        names = runpy.run_path(str(SCRIPTS / f"study_{name}.py"), run_name="__main__")
        pyplot.close("all")
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return names, capsys.readouterr().out

    return run


def test_rising_solar(study, ieee8_model, tmp_path):
    ieee8_model.save(model := tmp_path / "model.safetensors")
    names, text = study("solar", "--case", "ieee8", "--model", model, "--days", 12, "--limit", 1)
    assert len(re.findall(r"^2025-", text, re.MULTILINE)) == 12
    assert names["installed"][0] == 0 < names["installed"][-1]
    assert all(float(row["error, pu"]) < 0.002 for row in names["rows"])


def test_an_unreported_transfer(study, toy_model, tmp_path, monkeypatch):
    from gridinv.io.sensors import write_sensors

    toy_model.save(model := tmp_path / "model.safetensors")
    write_sensors(toy_sensors(), sensors := tmp_path / "sensors.csv")
    monkeypatch.setattr(gridinv, "load_grid", lambda _: toy_grid(), raising=False)  # it has no file
    _, text = study("transfer", "--model", model, "--sensors", sensors, "--snapshots", 16)
    assert "2025-05-05 02:00:00  2-3 open" in text
    assert "2025-05-05 02:00:00  4-6 closed" in text
    learned, classical = map(float, re.findall(r"(\S+) pu ", text))
    assert learned < classical


def test_planning_meters(study):
    _, text = study("meters", "--case", "ieee8", "--add", 3, "--method", "wls", "--snapshots", 200)
    present, planned = map(float, re.findall(r"shift none +(\S+) pu", text))
    assert planned < present
