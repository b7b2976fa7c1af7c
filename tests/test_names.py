"""Names and codes that are the same in every interface."""

import pytest
import torch

import gridinv
from gridinv.fleet.manifest import read_manifest
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors


@pytest.mark.parametrize("name", ["grid", "case"])
def test_a_manifest_names_its_grid_by_either_word(name, tmp_path):
    (tmp_path / "fleet.csv").write_text(f"name,{name}\nnorth,ieee8\n")
    assert read_manifest(tmp_path / "fleet.csv", tmp_path)[0].cells["case"] == "ieee8"


def test_a_status_has_one_code_everywhere(toy_model):
    readings = gridinv.simulate(toy_grid(), sensor_table(toy_sensors()), snapshots=3).readings
    readings.iloc[1, 4] += 0.05
    readings.iloc[2] = float("nan")
    expected = [3, 2, 0]
    assert list(toy_model.estimate(readings).status_code) == expected
    assert [toy_model.estimate_one(row).status_code for row in readings.values] == expected
    voltages = toy_model.module()(torch.tensor(readings.to_numpy()))
    assert voltages.status_code.tolist() == expected
