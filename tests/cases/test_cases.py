import json
import subprocess
import sys

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from pandapower.control import ConstControl

from gridinv.adapters import cases
from gridinv.adapters.cases import list_cases, load_grid, open_case, sensor_file
from gridinv.errors import GridError, SensorError
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import topology_name
from gridinv.simulation import Scenario, make_scenario, solve_batched
from tests.cases.nets import everything, substation

pytestmark = pytest.mark.filterwarnings("ignore:::pandapower")


@pytest.fixture(scope="module")
def ieee123():
    return open_case("ieee123")


def at_nominal(grid, source):
    sensors = [Sensor(q, q, "bus", source, 1) for q in "pq"]
    scenario = Scenario(pd.DatetimeIndex(["2025"]), grid.nominal[None], grid.closed[None])
    truth = solve_batched(grid, sensors, scenario)
    state = pd.DataFrame({"vm": truth.vm_pu[0], "va": truth.va_degree[0]}, grid.labels)
    return state, -truth.exact[0]


def test_ieee123_check_values(ieee123):
    grid = ieee123.grid
    state, fed = at_nominal(grid, 150)
    assert (grid.case, len(state), len(grid.loads)) == ("ieee123", 128, 85)
    assert sum(load.power for load in grid.loads) == pytest.approx(3.49 + 1.92j)
    assert all(node.position for node in grid.nodes)
    np.testing.assert_allclose(fed, [3.580777, 1.303304], rtol=0, atol=1e-6)
    expected = [[1.019438, -1.458852], [1.039959, -3.396229], [1.023613, -3.222981]]
    np.testing.assert_allclose(state.loc[[13, 83, 114]], expected, rtol=0, atol=1e-6)


def test_ieee8_check_values():
    grid = load_grid("ieee8")
    state, fed = at_nominal(grid, 1)
    assert fed[0] - grid.nominal[grid.layout.p].sum() == pytest.approx(0.009874, abs=1e-6)
    assert state.vm[8] == pytest.approx(0.996316, abs=1e-6)


@pytest.mark.parametrize(
    ("shift", "state", "moved"),
    [
        ("transfer", "151-300 closed, 60-160 open", {}),
        ("transfer-2", "151-300 closed, 97-197 open", {}),
        ("loop", "151-300 closed", {}),
        ("capacitor", "normal", {"C83": -1}),
        ("taps", "normal", {"RG1": -2, "RG4": 3}),
        ("all", "151-300 closed, 97-197 open", {"C83": -1, "RG1": -2, "RG4": 3}),
        ("two-transfers", "151-300 closed, 54-94 closed, 60-160 open, 97-197 open", {}),
    ],
)
def test_the_shifts_of_ieee123(ieee123, shift, state, moved):
    grid = ieee123.grid
    scenario = make_scenario(grid, 1, seed=0, shift=shift, named=ieee123.shifts)
    steps = (scenario.y[0] - grid.nominal)[grid.layout.controls]
    assert topology_name(grid, scenario.closed[0]) == state
    assert {d.name: step for d, step in zip(grid.controls, steps, strict=True) if step} == moved


def test_sensor_sets():
    sizes = [len(pd.read_csv(sensor_file("ieee123", name))) for name in (None, "scada", "ami")]
    assert sizes == [30, 30, 285]
    with pytest.raises(SensorError, match="scada, ami"):
        sensor_file("ieee8", "pmu")
    with pytest.raises(SensorError, match="sensor file"):
        sensor_file("")


def test_listing_needs_no_pandapower():
    code = (
        "import sys; from gridinv.adapters.cases import list_cases; "
        "print('ieee8' in list_cases(), 'pandapower' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["True", "False"]


def test_a_new_case_takes_no_code(tmp_path, monkeypatch):
    folder = tmp_path / "mine"
    folder.mkdir()
    pp.to_json(substation(), str(folder / "grid.json"))
    facts = 'description = "Mine"\nsource = "Made up"\ngrid = "grid.json"\n'
    (folder / "case.toml").write_text(facts + 'sensors = "few"')
    monkeypatch.setattr(cases, "FOLDER", tmp_path)
    assert list_cases()["mine"].description == "Mine"
    assert load_grid("mine").case == "mine"
    (folder / "case.toml").write_text(facts)
    with pytest.raises(GridError, match=r"case\.toml"):
        list_cases()


def test_a_file_gives_the_same_grid_as_its_net(tmp_path):
    net, path = everything(), tmp_path / "My feeder.JSON"
    ConstControl(net, "load", "p_mw", 11)
    path.write_text(pp.to_json(net), encoding="utf-8-sig")
    read, direct = load_grid(path), load_grid(net)
    assert (read.name, read.case) == ("My feeder", "")
    assert (read.nodes, read.switches) == (direct.nodes, direct.switches)
    np.testing.assert_allclose(read.nominal, direct.nominal, atol=1e-9)
    assert load_grid(read) is read


@pytest.mark.parametrize(
    ("case", "message"),
    [("ieee132", "Did you mean 'ieee123'"), ("gone.json", "no such file"), (7, "int is not")],
)
def test_an_unknown_case(case, message):
    with pytest.raises(GridError, match=message):
        load_grid(case)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[1, 2]", b'{"a": 1}', b"[" * 10**5])
def test_a_file_that_is_no_network(tmp_path, content):
    path = tmp_path / "other.json"
    path.write_bytes(content)
    with pytest.raises(GridError, match=r"other\.json is not a pandapower network"):
        load_grid(path)


@pytest.mark.parametrize("place", ["top", "table", "escaped", "path"])
def test_a_foreign_module_is_refused_before_it_is_imported(tmp_path, monkeypatch, place):
    (tmp_path / "house_controller.py").write_text("class Control: ...")
    monkeypatch.syspath_prepend(tmp_path)
    foreign = {"_module": "house_controller", "_class": "Control", "_object": "{}"}
    table = json.dumps({"columns": ["object"], "index": [0], "data": [[foreign]]})
    (tmp_path / "table.json").write_text(table)
    saved = json.loads(pp.to_json(substation()))
    if place == "top":
        saved["_object"]["extra"] = foreign
    else:
        saved["_object"]["controller"]["_object"] = {
            "table": table,
            "escaped": table.replace("_module", "\\u005fmodule"),
            "path": str(tmp_path / "table.json"),
        }[place]
    (tmp_path / "net.json").write_text(json.dumps(saved))
    with pytest.raises(GridError, match="in place of" if place == "path" else "house_controller"):
        load_grid(tmp_path / "net.json")
    assert "house_controller" not in sys.modules
