import numpy as np
import pytest

from gridinv.adapters.opendss import read_grid
from gridinv.errors import GridError
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from tests.opendss.helpers import BASES, FEEDERS, SMALL, gaps, nominal_state, shared, write


@pytest.mark.parametrize(
    "name", ["13Bus/IEEE13Nodeckt.dss", "123Bus/IEEE123Master.dss", "8500-Node/Master-unbal.dss"]
)
@pytest.mark.slow
def test_power_flow_matches_opendss_on_the_ieee_feeders(name):
    path = shared(f"opendss/{name}")
    assert gaps(read_grid(path), path).abs().max(skipna=False) < 1e-6


def test_power_flow_matches_opendss_on_a_rural_feeder():
    path = FEEDERS / "long_rural.dss"
    assert gaps(read_grid(path), path).abs().max(skipna=False) < 1e-6


def test_an_ungrounded_delta_keeps_its_line_voltages_and_is_centred():
    path = FEEDERS / "all_delta.dss"
    grid = read_grid(path)
    gap = gaps(grid, path)
    assert gap.drop("Shop", level="bus").abs().max(skipna=False) < 1e-6
    assert np.abs(np.diff(gap["Shop"])).max() < 1e-6
    assert abs(nominal_state(grid)["Shop"].sum()) < 1e-8
    assert "Bus Shop has no path to ground" in grid.notes[0]
    assert [tap.name for tap in grid.taps] == ["RegAB", "RegCB"]


def test_a_delta_with_nothing_at_all_to_ground_is_solved(tmp_path):
    low = "New Transformer.T buses=[Tail Low] conns=[wye delta] kvs=[12.47 0.48] ppm=0\n"
    load = "New Load.Shop bus1=Low conn=delta kv=0.48 kw=10\n"
    grid = read_grid(write(tmp_path, SMALL + low + load))
    assert nominal_state(grid)["Low"].abs().to_numpy() == pytest.approx(1, abs=0.01)


def test_a_yearly_script_gives_rated_loads_and_hides_the_neutral(tmp_path):
    path = FEEDERS / "low_voltage.dss"
    grid = read_grid(path)
    assert [load.power.real for load in grid.loads] == pytest.approx([0.006, 0.009, 0.003])
    assert set(grid.labels.unique("phase")) == set("abc")
    text = path.read_text().replace("Shapes\\Home.TXT", f'"{FEEDERS}/shapes/home.txt"')
    assert gaps(grid, write(tmp_path, text)).abs().max(skipna=False) < 1e-6


def test_elements_keep_their_names_kinds_and_ratings():
    grid = read_grid(FEEDERS / "long_rural.dss")
    branch = {branch.name: branch for branch in grid.branches}
    assert grid.name == "Rural"
    assert {"HV", "MillR", "Home"} <= set(grid.labels.unique("bus"))
    assert {s.name: s.closed for s in grid.switches} == {"Cut": True, "Tie": False}
    assert {t.name: len(t.poles) for t in grid.taps} == {
        "RegA": 1,
        "RegB": 1,
        "RegC": 1,
        "Ganged": 3,
    }
    assert {bank.name: (bank.position, bank.highest) for bank in grid.capacitors} == {
        "Steps": (2, 3),
        "Uneven.1": (0, 1),
        "Uneven.2": (1, 1),
        "Floating": (1, 1),
        "Switched": (0, 1),
    }
    assert (branch["Step"].kind, branch["Step"].sides[::3]) == ("trafo3w", ("hv", "mv", "lv"))
    assert (branch["Pole"].kind, branch["Pole"].sides) == ("trafo", ("hv", "lv", "lv"))
    assert branch["Pole"].rated_ka == pytest.approx([0.05 / 14.376, 0.05 / 0.24, 0.05 / 0.24])
    assert branch["Sub"].rated_ka[0] == pytest.approx(5 / 69 / 3**0.5)
    assert branch["Head-Mill"].rated_ka == (0.2,) * 6
    assert branch["Head-Mill"].length_km == pytest.approx(22.5308, abs=1e-4)
    power = {(load.kind, load.name): load.power for load in grid.loads}
    assert power["sgen", "Roof"].real == pytest.approx(-0.048)
    assert power["gen", "Digester"].real == pytest.approx(-0.03)
    assert power["storage", "Battery"].real == pytest.approx(0.04 / 3)


@pytest.mark.parametrize("model", range(1, 9))
@pytest.mark.parametrize("pu", [0.4, 0.62, 0.8, 1.02, 1.15])
def test_each_load_model_matches_opendss_at_any_voltage(tmp_path, model, pu):
    edits = f"Vsource.Source.pu={pu}\nEdit Load.Town model={model} cvrwatts=0.6 cvrvars=2.5"
    zipv = f" zipv=[0.2 0.3 0.5 0.7 -0.1 0.4 0.7]\nSet LoadMult={0.8 if pu > 0.5 else 1}\n"
    path = write(tmp_path, SMALL + BASES + edits + zipv)
    assert gaps(read_grid(path), path).abs().max(skipna=False) < 1e-7


@pytest.mark.parametrize(
    "extra",
    [
        "New Generator.G bus1=Tail kv=12.47 kw=500 model=3 vpu=0.997 maxkvar=900 minkvar=-900",
        "New PVSystem.P bus1=Tail kv=10 conn=delta pmpp=400 kva=450 pf=-0.95",
        "New Capacitor.Series bus1=Tail bus2=Far kv=2 kvar=900\nNew Load.Far bus1=Far kw=300",
        "New Capacitor.Filter bus1=Tail kv=12.47 kvar=600 r=1 xl=9",
        "New Capacitor.Across phases=1 bus1=Tail.1.2 conn=delta kv=12.47 kvar=300",
        "New Reactor.Shunt bus1=Tail kv=12.47 kvar=300",
        "New Vsource.Other bus1=Tail basekv=12.47 pu=1.01 angle=-1",
        "Vsource.Source.Sequence=negative",
        "Set LoadModel=admittance",
        "New Line.Twin bus1=Head bus2=Tail length=3\nOpen Line.Twin 2 1",
        "New Transformer.Spare buses=[Head Tail] xhl=3\nOpen Transformer.Spare 1",
    ],
)
def test_less_common_elements_match_opendss(tmp_path, extra):
    path = write(tmp_path, f"{SMALL}{extra}\n{BASES}")
    assert gaps(read_grid(path), path).abs().max(skipna=False) < 1e-6


@pytest.mark.parametrize("bases", ["", BASES])
def test_missing_voltage_bases_come_from_the_ratings(tmp_path, bases):
    low = "New Transformer.T buses=[Tail Low] kvs=[12.47 0.4]\nNew Line.L bus1=Low bus2=Lower\n"
    grid = read_grid(write(tmp_path, SMALL + low + bases))
    kv = {node.bus: node.base_kv * 3**0.5 for node in grid.nodes}
    assert kv == pytest.approx({"Head": 12.47, "Tail": 12.47, "Low": 0.4, "Lower": 0.4})
    assert "Low, Lower" in grid.notes[0]


def test_a_dead_section_has_the_base_that_it_needs_once_closed(tmp_path):
    spur = "New Line.S bus1=Tail bus2=Spur switch=y\nOpen Line.S 2\nNew Load.L bus1=Spur kw=90\n"
    bases = "Set VoltageBases=[115 12.47]\nCalcV\n"
    grid = read_grid(write(tmp_path, SMALL + spur + bases))
    assert not Network(grid).served[-1]
    flow = power_flow(Network(grid, [True]), grid.nominal[None])
    assert np.abs(flow.x[0, grid.shown]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("extra", "culprits"),
    [
        ("New Isource.Inj bus1=Tail amps=5\nNew Fault.F1 bus1=Tail", ["Isource.Inj", "Fault.F1"]),
        ("New Load.Loose phases=1 bus1=Tail.1.4 kv=7.2 kw=5", ["Load.Loose", "node 4"]),
        ("Vsource.Source.Bus2=Tail", ["Vsource.source", "Bus2"]),
        ("Edit Load.Town kw=1e6 vminpu=0.001 vlowpu=0.0001", ["no solution"]),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, extra, culprits):
    with pytest.raises(GridError) as caught:
        read_grid(write(tmp_path, f"{SMALL}{BASES}{extra}\n"))
    assert all(culprit.lower() in str(caught.value).lower() for culprit in culprits)
