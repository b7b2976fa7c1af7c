import pytest
from click.testing import CliRunner

import gridinv
from gridinv.cli import commands
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in an empty folder with an empty cache, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDINV_CACHE", str(tmp_path / "cache"))

    def invoke(line, *more, status=0, stdin=None):
        done = CliRunner().invoke(commands, [*line.split(), *more], stdin, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return invoke


@pytest.fixture
def toy_day():
    """Two simulated days of the toy grid, with a transfer from snapshot 70 on."""
    sensors = sensor_table(toy_sensors())
    return gridinv.simulate(toy_grid(), sensors, shift="transfer", snapshots=192, start=70)


@pytest.fixture
def toy_files(tmp_path, toy_model, toy_day):
    toy_model.save(tmp_path / "toy.safetensors")
    toy_day.readings.to_csv(tmp_path / "readings.csv")
