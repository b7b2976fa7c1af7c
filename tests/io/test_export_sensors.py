"""The sensors that an export gets in a grid, against pandapower's and OpenDSS's own solutions."""

import io
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gridinv
from gridinv.errors import GridinvError
from tests.cli.conftest import run  # noqa: F401

STARTS = pd.date_range("2024-07-01 10:00", periods=4, freq="30min")
SOLAR_KW = [0, 3, 9, 5]


@cache
def street():
    """Two homes at one bus, of which the second has solar, and a shop."""
    net = pp.create_empty_network()
    head, homes, shop = (pp.create_bus(net, 0.4) for _ in range(3))
    pp.create_ext_grid(net, head)
    for first, second in ((head, homes), (homes, shop)):
        pp.create_line_from_parameters(net, first, second, 0.3, 0.6, 0.08, 0, 0.2)
    for name, bus in (("h1", homes), ("h2", homes), ("shop", shop)):
        pp.create_load(net, bus, 0.004, 0.001, name=name)
    pp.create_sgen(net, homes, 0.008, name="h2 roof")
    return net


@cache
def grid():
    return gridinv.load_grid(street())


@pytest.fixture(scope="module")
def day():
    """The export, with volts to neutral, and the true voltages."""
    net, rows, truth = deepcopy(street()), [], []
    for k, start in enumerate(STARTS):
        net.load.p_mw, net.sgen.p_mw = (
            np.array([2, 4, 6 + k]) / 1000 * (1 + k / 7),
            SOLAR_KW[k] / 1000,
        )
        net.ext_grid.vm_pu = 1.01 + k / 300
        pp.runpp(net, numba=False)
        truth.append(net.res_bus.vm_pu.to_numpy())
        for load in net.load.itertuples():
            kwh = (1000 * load.p_mw - SOLAR_KW[k] * (load.name == "h2")) / 2
            volts = 400 / 3**0.5 * truth[-1][load.bus]
            rows.append((load.name, start, max(kwh, 0), max(-kwh, 0), 0.5, volts))
    header = "Meter,Interval start,Import (kWh),Export (kWh),Import (kvarh),Average voltage (V)"
    return pd.DataFrame(rows, columns=header.split(",")), np.array(truth)


def test_a_meter_reads_its_customers_net_and_the_voltage_to_neutral(day):
    export, truth = day
    table = gridinv.find_sensors(export, grid())
    assert table.query("element_type == 'customer'").name.tolist() == ["h2.p", "h2.q"]
    result = gridinv.train(grid(), table, method="wls", exact_grid=True).estimate(export)
    assert list(result.vm_pu.index) == list(STARTS + pd.Timedelta("30min"))
    assert (result.status == "ok").all() and "'Export (kWh)' as export P" in "".join(result.notes)
    assert_allclose(result.vm_pu, truth, atol=1e-4)
    assert_allclose(1000 * result.p_mw[1], 6 * (1 + np.arange(4) / 7) - SOLAR_KW, atol=0.05)


def test_one_command_for_a_file_a_list_of_meters_the_saved_table_and_standard_input(run, day):  # noqa: F811
    export, truth = day
    pp.to_json(street(), "grid.json")
    export.to_csv("export.csv", index=False)
    numbers = {"h1": "007", "h2": "008", "shop": "009"}
    export.replace(numbers).to_csv("numbered.csv", index=False)
    Path("meters.csv").write_text("Customer;NMI\n" + "\n".join(map(";".join, numbers.items())))
    command, text = "estimate --grid grid.json --method wls --measurements", export.to_csv()
    first = run(f"{command} export.csv --save-sensors sensors.csv")
    assert "3 meters gave 9 sensors" in " ".join(first.stderr.split())
    others = [
        run(f"{command} {rest}")
        for rest in ("numbered.csv --sensors meters.csv", "export.csv --sensors sensors.csv")
    ]
    others += [run(f"{command} - {rest}", stdin=text) for rest in ("", "--sensors sensors.csv")]
    expected = pd.read_csv(io.StringIO(first.stdout))
    assert_allclose(expected.vm_pu, truth.ravel(), atol=5e-4)
    for done in others:
        found = pd.read_csv(io.StringIO(done.stdout))
        assert found.time.equals(expected.time)
        assert_allclose(found.vm_pu, expected.vm_pu, atol=2e-5)
    assert "'007' is not a customer's name" in run(f"{command} numbered.csv", status=2).stderr


def test_two_meters_of_one_customer_must_follow_one_another(day):
    export, meters = day[0].query("Meter == 'shop'"), {"old": "shop", "new": "shop"}
    replaced = export.assign(Meter=["old", "old", "new", "new"])
    assert len(gridinv.find_sensors(replaced, grid(), meters)) == 6
    with pytest.raises(GridinvError, match="at one customer at the same time"):
        gridinv.find_sensors(export.assign(Meter=["old", "new"] * 2), grid(), meters)


def test_train_and_validate_take_an_export_and_its_zone(day):
    export = pd.concat([day[0]] * 24, ignore_index=True)
    starts = pd.date_range("2024-10-26", periods=96, freq="30min", tz="Europe/Berlin")
    export["Interval start"] = starts.repeat(3).strftime("%d/%m/%Y %H:%M")
    export["Average voltage (V)"] += np.random.default_rng(0).normal(0, 0.1, len(export))
    model = gridinv.train(grid(), gridinv.find_sensors(export, grid()), method="wls")
    table = gridinv.validate(model, export, timezone="Europe/Berlin", every="30min")
    assert table.snapshots.tolist() == [96, 96] and table.error_pu.max() < 0.002
    with pytest.raises(GridinvError, match="The history has 48 snapshots"):
        gridinv.train(grid(), history=export, timezone="Europe/Berlin", every="1h")


def test_a_three_phase_meter_is_read_by_phase_and_a_single_phase_one_on_its_own(tmp_path):
    dss = pytest.importorskip("opendssdirect").NewContext()
    (path := tmp_path / "street.dss").write_text("""
        New Circuit.street basekv=0.416 bus1=head mvasc3=1000 mvasc1=1000
        New Line.main phases=4 bus1=head.1.2.3.0 bus2=end.1.2.3.4 length=0.3 units=km
        ~ rmatrix=[0.4|0 0.4|0 0 0.4|0 0 0 0.4] xmatrix=[0.1|0 0.1|0 0 0.1|0 0 0 0.1]
        ~ cmatrix=[0|0 0|0 0 0|0 0 0 0]
        New Load.mill bus1=end.1.2.3.4 kv=0.416 kw=18 kvar=3 vminpu=0.5
        New Load.home phases=1 bus1=end.2.4 kv=0.24 kw=9 kvar=1 vminpu=0.5
        Set voltagebases=[0.416]
        CalcVoltageBases
    """)
    dss.Text.Commands([f'Redirect "{path}"', "Solve"])
    dss.Circuit.SetActiveBus("end")
    nodes = np.array(dss.Bus.Voltages()).view(complex)
    volts = np.abs(nodes[:3] - nodes[3])
    header = [
        f"{what} L{k} ({unit})"
        for what, unit in (("Voltage", "V"), ("Import", "kW"), ("Reactive", "kvar"))
        for k in (1, 2, 3)
    ]
    rows = {"mill": [*volts, 6, 6, 6, 1, 1, 1], "home": [volts[1], 0, 0, 9, 0, 0, 1, 0, 0]}
    export = (
        pd.DataFrame.from_dict(rows, "index", columns=header)
        .rename_axis("Meter")
        .assign(Time=STARTS[0])
    )
    table = gridinv.find_sensors(export, path)
    assert table.name.tolist()[:6] == [
        "home.v_a",
        "home.p",
        "home.q",
        "mill.v_a",
        "mill.v_b",
        "mill.v_c",
    ]
    result = gridinv.train(path, table, method="wls", exact_grid=True).estimate(export)
    assert result.status.tolist() == ["ok"]
    assert_allclose(result.vm_v["end"].iloc[0, :3], np.abs(nodes[:3]), atol=0.03)
