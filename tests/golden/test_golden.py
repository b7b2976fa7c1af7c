"""Runs every folder here through the drop-in. `make.py` describes a folder."""

import tomllib
from pathlib import Path

import numpy as np
import pandapower as pp
import pandas as pd
import pytest

from gridinv import errors
from gridinv.adapters.pandapower import chi2_analysis, estimate, remove_bad_data

FOLDERS = sorted(file.parent for file in Path(__file__).parent.glob("*/case.toml"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_golden(folder):
    case = tomllib.loads((folder / "case.toml").read_text(encoding="utf-8"))
    net = pp.from_json(folder / "grid.json")
    net.measurement = pd.read_csv(folder / "measurements.csv")
    if "error" in case:
        with pytest.raises(getattr(errors, case["error"])) as caught:
            estimate(net)
        assert list(getattr(caught.value, "buses", [])) == case.get("buses", [])
        for name in case.get("names", []) + case.get("buses", []):
            assert str(name) in str(caught.value)
        return
    if "rejected" in case:
        assert chi2_analysis(net)
        assert remove_bad_data(net)["rejected"].name.tolist() == case["rejected"]
    assert estimate(net)["fits"]
    expected = pd.read_csv(folder / "expected.csv", index_col="bus")
    for column in expected:
        np.testing.assert_allclose(net.res_bus_est[column], expected[column], 0, case[column])
