"""What-if and saved snapshots, against pandapower and OpenDSS."""

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.benchmark.suburb.solver import Solver, new_engine
from gridinv.errors import GridError, OptionError, OutputError


def in_opendss(grid, *scripts, commands=""):
    dss = new_engine()
    for script in scripts:
        dss.Text.Commands(script.read_text())
    dss.Text.Commands(commands)
    at = dict(zip(dss.Circuit.AllNodeNames(), dss.Circuit.AllBusMagPu(), strict=True))
    return np.array([at[f"{bus.lower()}.{'abc'.index(phase) + 1}"] for bus, phase in grid.labels])


def test_customers_have_their_own_voltage_and_power(town):
    result, time = town.tolerant, town.readings.index
    errors = (result.load_vm_pu - town.suburb.vm_pu.loc[time]) / result.load_vm_std_pu
    assert list(result.load_vm_pu) == town.suburb.homes and errors.abs().max(axis=None) < 3
    assert (1e3 * result.load_p_mw - town.suburb.kw.loc[time]).abs().median(axis=None) < 0.02


def test_extra_power_gives_the_voltages_of_opendss(town):
    suburb, time = town.suburb, town.readings.index
    extra = pd.DataFrame({"h3": 7.0, "h12": -5 * suburb.sun})
    kw = suburb.kw.add(extra, fill_value=0)[suburb.homes]
    inputs = (own.loc[time].to_numpy() for own in (kw, suburb.kvar, suburb.source_pu))
    true = Solver(suburb.street).run(*inputs) / suburb.street.base_v
    after = town.exact.what_if(extra.set_axis(extra.index.astype(str)) / 1e3)
    assert np.abs(true - town.exact.load_vm_pu.to_numpy()).max() > 0.015
    assert after.load_vm_pu.to_numpy() == pytest.approx(true, abs=8e-4)
    assert (after.load_p_mw - town.exact.load_p_mw).h3.to_numpy() == pytest.approx(0.007)


def test_error_bars_grow_by_the_grids_errors_and_not_without_a_change(town):
    before = town.tolerant
    same, after = before.what_if(), before.what_if({"h12": 0.01})
    assert same.vm_pu.to_numpy() == pytest.approx(before.vm_pu.to_numpy(), abs=1e-5)
    assert same.vm_std_pu.to_numpy() == pytest.approx(before.vm_std_pu.to_numpy(), rel=0.01)
    share = after.load_vm_std_pu.h12 / (before.load_vm_pu - after.load_vm_pu).h12
    assert share.between(0.1, 0.25).all()  # resistances are known to 20%, and lengths to 15%
    assert (town.exact.what_if({"h12": 0.01}).load_vm_std_pu.h12 < 1e-3).all()


def test_switches_taps_capacitors_and_buses_match_pandapower(ring):
    import pandapower as pp

    def edit(net):
        net.switch.loc[0, "closed"], net.trafo.loc[0, "tap_pos"] = True, -2
        net.shunt.loc[0, "step"] = 1
        pp.create_load(net, 4, -2, 0.3)

    moves = {"switches": {"tie": True}, "taps": {"T": -2}, "capacitors": {"bank": 1}}
    after = ring.result.what_if({4: -2}, {"D": 0.3}, **moves)
    true = ring.second(edit)
    assert after.vm_pu.iloc[1].to_numpy() == pytest.approx(true.res_bus.vm_pu, abs=1e-5)
    assert after.p_mw.iloc[1].to_numpy() == pytest.approx(true.res_bus.p_mw, abs=1e-3)
    lines = after.loading_percent["line"].iloc[1], after.losses_mw["line"].iloc[1]
    assert lines[0].to_numpy() == pytest.approx(true.res_line.loading_percent, abs=0.05)
    assert lines[1].to_numpy() == pytest.approx(true.res_line.pl_mw, abs=1e-5)
    assert (after.domain == "tie closed").all() and (after.taps["T"] == -2).all()
    back = after.what_if({"bus 4": 2}, {"bus 4": -0.3}, {"tie": "open"}, {"T": 0}, {"bank": 0})
    assert back.vm_pu.to_numpy() == pytest.approx(ring.result.vm_pu.to_numpy(), abs=1e-5)


def test_regulators_and_loads_respond_as_in_opendss(tmp_path):
    pytest.importorskip("opendssdirect")
    (path := tmp_path / "feeder.dss").write_text("""
        New Circuit.c basekv=12.47 bus1=s
        New Line.a bus1=s bus2=m length=4 units=km
        New Transformer.reg buses=[m r] kvs=[12.47 12.47] kvas=[9000 9000] xhl=0.01 %loadloss=0.001
        New RegControl.reg transformer=reg winding=2 vreg=122 band=2 ptratio=60
        New Line.b bus1=r bus2=e length=3 units=km
        New Load.mill bus1=e kv=12.47 kw=2000 kvar=700 model=2
        New PVSystem.sun bus1=e.2 phases=1 kv=7.2 kva=200 pmpp=200
        Set VoltageBases=[12.47]
        CalcVoltageBases
    """)
    grid = gridinv.load_grid(path)
    rows = [(f"v{bus}{p}", "v", "bus", bus, p, 1e-4) for bus in "sre" for p in "abc"]
    columns = ["name", "measurement_type", "element_type", "element", "phase", "std_dev"]
    vm = in_opendss(grid, path, commands="solve")
    readings = pd.DataFrame(
        {f"v{bus}{p}": [v] for (bus, p), v in zip(grid.labels, vm, strict=True)}
    )
    model = gridinv.train(grid, pd.DataFrame(rows, columns=columns), method="wls", exact_grid=True)
    result = model.estimate(readings, skip_unknown=True)
    extra = "New Load.x bus1=e kv=12.47 kw=3000 kvar=3000 vminpu=0.5\nsolve"
    after = result.what_if({"e": 3}, {"e": 3})
    assert (after.taps - result.taps).reg[0] > 1
    true = in_opendss(grid, path, commands=f"solve\n{extra}")
    assert after.vm_pu.to_numpy()[0] == pytest.approx(true, abs=5e-4)
    after.save_snapshot(0, path, tmp_path / "after.dss")
    assert in_opendss(grid, path, tmp_path / "after.dss") == pytest.approx(
        after.vm_pu.values[0], abs=1e-4
    )


def test_a_saved_snapshot_has_the_grids_errors_that_the_readings_show(town, tmp_path):
    misfiled = town.path.with_name("misfiled.dss")
    misfiled.write_text(town.path.read_text().replace("kvs=[11 0.415]", "kvs=[11 0.425]"))
    result = gridinv.train(misfiled, town.suburb.sensors, method="wls").estimate(town.readings)
    result.save_snapshot(town.readings.index[4], misfiled, tmp_path / "evening.dss")
    solved = in_opendss(result.grid, misfiled, tmp_path / "evening.dss")
    assert solved == pytest.approx(result.vm_pu.iloc[4].to_numpy(), abs=3e-4)
    with pytest.raises(GridError, match="not the grid"):
        result.save_snapshot(0, town.path, tmp_path / "other.dss")
    with pytest.raises(OptionError, match="no snapshot at"):
        result.save_snapshot("2025-05-05", misfiled, tmp_path / "day.dss")
    with pytest.raises(OutputError):
        result.save_snapshot(0, misfiled, misfiled)


def test_no_solution_and_no_supply_are_told(ring):
    after = ring.result.what_if({"farm": pd.Series([0, 700, 0], ring.readings.index)})
    assert list(after.status) == ["ok", "failed", "ok"] and "cannot carry" in after.notes[1]
    assert after.hosting_capacity(["mill"]).iloc[0].tolist()[:3] == [0, 0, "no solution"]
    after = ring.result.what_if(switches={"spur": False})
    assert after.load_vm_pu.quarry.isna().all() and "The change cuts off quarry." in after.notes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"p_mw": {"Farn": 1}}, "no customer or bus 'Farn'. Did you mean 'farm'"),
        ({"p_mw": {"farm": 1, "load.1": 1}}, "farm is named twice"),
        ({"p_mw": 0.007}, "Give a dict"),
        ({"p_mw": {"farm": pd.Series([1.0], pd.to_datetime(["2025-05-05"]))}}, "no value at 2025"),
        ({"p_mw": {"farm": [1, 2]}}, "3 numbers"),
        ({"p_mw": {"farm": np.nan}}, "no value"),
        ({"switches": {"tye": True}}, "Did you mean 'tie'"),
        ({"taps": {"T": 10}}, "from -9 to 9"),
    ],
)
def test_a_wrong_request_is_named(ring, arguments, words):
    with pytest.raises(OptionError, match=words):
        ring.result.what_if(**arguments)
