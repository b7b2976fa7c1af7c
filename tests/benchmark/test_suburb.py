"""The simulated suburb, against gridinv's own power flow and the files that it writes."""

import numpy as np
import pytest

import gridinv
from gridinv.benchmark.suburb import Solver, read_street, simulate, street
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow


@pytest.fixture(scope="module")
def suburb():
    return simulate(street(20, single_phase_services=True), days=3, chargers=2, missing=0.1)


def test_the_right_file_gives_the_true_voltages_and_the_misfiled_has_the_planted_phases(
    suburb, tmp_path
):
    right, misfiled = map(gridinv.load_grid, suburb.write_grids(tmp_path))
    y = np.column_stack([suburb.kw / 1e3, suburb.kvar / 1e3, suburb.source_pu])
    x = power_flow(Network(right), y).x
    assert np.abs(x[:, [load.port[0] for load in right.loads]]) == pytest.approx(
        suburb.vm_pu.to_numpy(), abs=1e-6
    )
    filed, true = (
        {load.name: grid.nodes[load.port[0]].phase for load in grid.loads}
        for grid in (misfiled, right)
    )
    moved = {(home, filed[home], true[home]) for home in true if filed[home] != true[home]}
    planted = suburb.errors.query("kind == 'phase'")[["element", "filed", "true"]]
    assert len(moved) == 2 and moved == set(planted.itertuples(index=False, name=None))


def test_the_export_nets_to_the_readings(suburb):
    export = suburb.export().query("Meter == 'h3'")
    read = suburb.readings["p_h3"].dropna()
    net_kw = 2 * (export["Import (kWh)"] - export["Export (kWh)"])
    assert net_kw.to_numpy() == pytest.approx(read.to_numpy(), abs=0.0011)
    assert list(export["Interval start"] + np.timedelta64(30, "m")) == list(read.index)


def test_chargers_change_only_their_homes_on_the_further_days(suburb):
    extra = suburb.kw - simulate(suburb.street, days=3).kw
    assert set(extra.columns[extra.any()]) == set(suburb.chargers)
    assert not extra.loc[suburb.history.index].any(axis=None)
    assert extra.max(axis=None) == pytest.approx(7)


def test_a_model_is_read_back_with_its_voltages_and_its_load_shapes(suburb, tmp_path):
    shape = f"New Loadshape.day npts=96 minterval=15 mult={list(range(96))}\n"
    (tmp_path / "model.dss").write_text(suburb.street.script() + shape)
    read = read_street(tmp_path / "model.dss")
    assert read.days.tolist() == [[2 * k + 0.5 for k in range(48)]]
    inputs = (table.to_numpy()[:5] for table in (suburb.kw, suburb.kvar, suburb.source_pu))
    volts = Solver(read).run(*inputs)
    assert volts == pytest.approx(suburb.volts.to_numpy()[:5], abs=0.001)
