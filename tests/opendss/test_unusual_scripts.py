import numpy as np
import pytest

from gridinv.adapters.opendss import read_grid, solve
from gridinv.errors import GridError
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Sensor
from gridinv.priors.loads import full_power
from tests.opendss.helpers import BASES, SMALL, gaps, nominal_state, plain_opendss, steady, write
from tests.opendss.test_truth import disagreements

DELTA = "New Transformer.T buses=[Tail Low] conns=[wye delta] kvs=[12.47 0.48] kvas=[500 500]\n"
SPUR = "New Line.Spur bus1=Tail bus2=Far\nNew Load.Far bus1=Far kv=12.47 kw=300\n"


def worst(tmp_path, text, reference=None):
    """The grid, and its largest gap from OpenDSS's solution of the same or a plainer script."""
    grid = read_grid(write(tmp_path, text))
    return grid, gaps(grid, write(tmp_path, reference or text, "plain.dss")).abs().max(skipna=False)


@pytest.mark.parametrize(
    "extra",
    [
        "Set algorithm=newton",
        "New Capacitor.C bus1=Tail kv=12.47 kvar=0",
        "New Capacitor.C bus1=Tail kv=12.47 numsteps=2 kvar=[0 300]",
        "New Capacitor.C bus1=Tail kv=12.47 kvar=600\nOpen Capacitor.C 1 2",
        "New Capacitor.C bus1=Tail kv=12.47 kvar=600 conn=delta\nOpen Capacitor.C 1 1",
        "New Capacitor.C bus1=Tail cmatrix=[10 | 0 20 | 0 0 5]",
        "New Capacitor.C bus1=Tail cmatrix=[10 | -2 12 | -1 -3 8]",
        "Set AllowDuplicates=yes\nNew Load.Town bus1=Tail kv=12.47 kw=500",
        "Set AllowDuplicates=yes\nNew Line.Main bus1=Head bus2=Tail length=5",
        "New Load.Neutral phases=1 bus1=Far.1.4 kv=7.2 kw=200\n"
        "New Line.Four phases=4 bus1=Tail.1.2.3.4 bus2=Far.1.2.3.4\n"
        "New Reactor.Earth phases=1 bus1=Tail.4 bus2=Tail.0 r=20 x=5",
    ],
)
def test_an_unusual_script_matches_opendss(tmp_path, extra):
    assert worst(tmp_path, f"{SMALL}{extra}\n{BASES}")[1] < 1e-6


@pytest.mark.parametrize(
    ("extra", "plain"),
    [
        ("Open Load.Town 1 2\nSolve", "Edit Load.Town phases=2 bus1=Tail.1.3 kw=600 kvar=200"),
        ("New Transformer.R buses=[Tail Out]\nNew RegControl.R R 2\nDisable Transformer.R", ""),
    ],
)
def test_what_is_out_of_service_draws_nothing(tmp_path, extra, plain):
    assert worst(tmp_path, f"{SMALL}{extra}\n{BASES}", f"{SMALL}{plain}\n{BASES}")[1] < 1e-6


@pytest.mark.parametrize("late", ["Set DefaultBaseFrequency=50", "Set BaseFrequency=50"])
def test_a_frequency_that_is_set_late_holds_for_all(tmp_path, late):
    cable = "Line.Main.C1=900\n"
    early = SMALL.replace("Clear\n", "Clear\nSet DefaultBaseFrequency=50\n")
    grid, gap = worst(tmp_path, f"{SMALL}{cable}{late}\n{BASES}", early + cable + BASES)
    assert gap < 1e-7
    assert "50 Hz" in grid.notes[0]
    assert worst(tmp_path, SMALL + cable + BASES)[0].notes == ()


def test_a_control_that_hunts_is_named(tmp_path):
    bank = "New Capacitor.Bank bus1=Tail kv=12.47 kvar=3000\n"
    control = "New CapControl.Eager Line.Main 2 Bank type=voltage on=119.9 off=120\n"
    grid = read_grid(write(tmp_path, SMALL + bank + control + BASES))
    assert "hunt" in grid.notes[0]
    assert "Eager" in grid.notes[0]
    held = f"{SMALL}{bank}~ states=[{grid.capacitors[0].position}]\n{BASES}"
    assert gaps(grid, write(tmp_path, held)).abs().max() < 1e-6


@pytest.mark.parametrize(
    "plant",
    [
        "New Generator.G bus1=Tail kv=12.47 kw=600\nMakePosSeq",
        "New PVSystem.P bus1=Tail kv=12.47 pmpp=600 kva=700\nSet cktmodel=positive",
    ],
)
def test_a_positive_sequence_model_keeps_its_generation(tmp_path, plant):
    assert worst(tmp_path, f"{SMALL}{BASES}Solve\n{plant}\n")[1] < 1e-6


@pytest.mark.parametrize(
    "element",
    ["Load.L bus1=Low kv=0.48 kw=90", "PVSystem.P bus1=Low kv=0.48 pmpp=90 kva=100"],
)
def test_a_wye_element_on_a_delta_secondary_keeps_the_line_voltages(tmp_path, element):
    path = write(tmp_path, f"{SMALL}{DELTA}New {element}\nSet VoltageBases=[12.47 0.48]\nCalcV\n")
    grid = read_grid(path)
    plain = path.read_text().replace(element, f"{element} conn=delta")
    gap = gaps(grid, write(tmp_path, plain))
    assert np.abs(np.diff(gap["Low"])).max() < 1e-6
    assert "path to ground" in grid.notes[0]


def test_estimate_allocates_the_loads_and_writes_nothing(tmp_path, monkeypatch):
    meter = (
        "New Load.Rest bus1=Tail kv=12.47 xfkva=1000 pf=0.9\n"
        f"New EnergyMeter.M Line.Main peakcurrent=[150 150 150]\n{BASES}Solve\n"
    )
    monkeypatch.chdir(tmp_path)
    grid = read_grid(path := write(tmp_path, f"{SMALL}{meter}Estimate\n"))
    assert list(tmp_path.iterdir()) == [path]
    assert sum(load.power.real for load in grid.loads) > 2
    assert gaps(grid, write(tmp_path, f"{SMALL}{meter}AllocateLoads\n")).abs().max() < 1e-6


def test_a_rating_for_another_voltage_is_noted(tmp_path):
    grid, gap = worst(tmp_path, f"{SMALL}New Load.Lab bus1=Tail kv=0.4 kw=1\n{BASES}")
    assert gap < 1e-6
    assert "Load.Lab (0.4 kV for 12.47)" in grid.notes[0]


def test_a_long_chain_of_redirects_is_refused(tmp_path):
    for k in range(400):
        write(tmp_path, f"Redirect {k + 1}.dss\n", f"{k}.dss")
    with pytest.raises(GridError, match=r"99\.dss, line 1: .* more than 100 deep"):
        read_grid(tmp_path / "0.dss")


@pytest.mark.parametrize(
    ("device", "names"),
    [("Recloser", ["Guard"]), ("Relay", ["Guard"]), ("Fuse", ["Guard.a", "Guard.b", "Guard.c"])],
)
def test_protection_is_a_switch_that_opens_as_in_opendss(tmp_path, device, names):
    text = f"{SMALL}{SPUR}New {device}.Guard MonitoredObj=Line.Spur\n{BASES}"
    text += "Fuse.Guard.RatedCurrent=100\n" * (device == "Fuse")
    text += "Recloser.Guard.PhaseTrip=500\n~ GroundTrip=500\n" * (device == "Recloser")
    grid = read_grid(path := write(tmp_path, text))
    assert [(switch.name, switch.closed) for switch in grid.switches] == [(n, True) for n in names]
    assert len(grid.nodes) - len(grid.shown) == 6  # behind the source, and behind the contacts
    scenario = steady(grid, 3)
    scenario.closed[1, -1] = False
    assert disagreements(path, grid, [], scenario) == []
    dead = np.isnan(solve(path, grid, [], scenario).vm_pu).sum(axis=1)
    assert dead.tolist() == [0, 3 // len(names), 0]


def test_a_recloser_that_trips_on_the_rated_load_is_named(tmp_path):
    grid = read_grid(write(tmp_path, f"{SMALL}{SPUR}New Recloser.Weak Line.Spur\n{BASES}"))
    assert grid.closed.tolist() == [False]
    assert "open in the normal state: Recloser.Weak" in grid.notes[0]


def test_a_fuse_before_a_delta_load_opens_whole(tmp_path):
    fuse = "~ conn=delta\nNew Fuse.F MonitoredObj=Line.Spur RatedCurrent=100\n"
    grid = read_grid(write(tmp_path, SMALL + SPUR + fuse + BASES))
    assert [(switch.name, len(switch.poles)) for switch in grid.switches] == [("F", 3)]
    tail = abs(plain_opendss(write(tmp_path, SMALL + BASES))["tail", "a"]) / 12470 * 3**0.5
    opened = power_flow(Network(grid, [False]), grid.nominal[None]).x[0, grid.shown]
    assert abs(opened[3]) == pytest.approx(tail, abs=1e-6)
    assert abs(nominal_state(grid)["Tail", "a"]) < tail


@pytest.mark.parametrize("far", ["kv=21.6 kw=2400", "kv=12.47 kw=9000", "kv=21.6 kw=2400 model=2"])
def test_a_load_below_its_vminpu_is_expected_to_draw_what_it_does_in_opendss(tmp_path, far):
    text = (
        f"{SMALL}New Line.Spur bus1=Tail bus2=Far length=20\nNew Load.Far bus1=Far {far}\n{BASES}"
    )
    grid = read_grid(path := write(tmp_path, text))
    y = solve(path, grid, [], steady(grid)).scenario.y[0]
    drawn = y[grid.layout.p] + 1j * y[grid.layout.q]
    assert full_power(grid) == pytest.approx(drawn, rel=1e-5)
    assert abs(drawn[-1]) < 0.9 * abs(grid.loads[-1].power)


def test_loads_that_are_carried_only_as_impedances_are_named(tmp_path):
    with pytest.raises(GridError, match=r"cannot carry its rated load.*Load\.Town"):
        read_grid(write(tmp_path, f"{SMALL}~ kw=20000\nLine.Main.Length=300\n{BASES}"))


@pytest.mark.parametrize(
    ("lines", "amperes"),
    [
        ("New Line.L Tail Far", 0),
        ("New Line.L Tail Far normamps=400", 400),
        ("New Line.K Tail Near normamps=400\nNew Line.L like=K bus2=Far", 400),
        ("New LineCode.C r1=1\nNew Line.L Tail Far normamps=90 linecode=C", 0),
        ("New LineCode.C r1=1 norm=400\nNew Line.L Tail Far C", 400),
        ("New Line.L Tail Far\nBatchEdit Line.^l normamps=400", 400),
        ("New WireData.W rac=1 gmrac=1 radius=1\nGEOMETRY", 0),
        ("New WireData.W rac=1 gmrac=1 radius=1 normamps=400\nGEOMETRY", 400),
        ("New Reactor.L Tail Far x=1", 0),
        ("New Transformer.L buses=[Tail Far]", 0),
        ("New XfmrCode.C kvas=[2160 2160]\nNew Transformer.L xfmrcode=C buses=[Tail Far]", 100),
    ],
)
def test_only_a_rating_that_the_script_gives_is_one(tmp_path, lines, amperes):
    geometry = "New LineGeometry.G nconds=1 nphases=1 cond=1 wire=W h=30\nNew Line.L Tail Far geo=G"
    grid = read_grid(write(tmp_path, f"{SMALL}{lines.replace('GEOMETRY', geometry)}\n{BASES}"))
    (branch,) = (branch for branch in grid.branches if branch.name == "L")
    assert 1e3 * max(branch.rated_ka) == pytest.approx(amperes, abs=0.1)


def test_a_customers_meter_reads_its_load_less_its_plant_to_its_neutral(tmp_path):
    text = f"""{SMALL}New Line.Four phases=4 bus1=Tail.1.2.3.0 bus2=Far.1.2.3.4
New Load.Shop bus1=Far.1.2.3.4 kv=12.47 kw=300
New PVSystem.Roof phases=1 bus1=Far.2.4 kv=7.2 pmpp=250 kva=250
{BASES}"""
    grid = read_grid(path := write(tmp_path, text))
    kinds = [("p", ""), ("p", "a"), ("p", "b"), ("q", "b"), ("v", "b"), ("i", "b")]
    sensors = [Sensor(k + on, k, "customer", "Shop", 1e-3, phase=on) for k, on in kinds]
    assert disagreements(path, grid, sensors, steady(grid)) == []
    exact = solve(path, grid, sensors, steady(grid)).exact[0]
    assert exact[:3] == pytest.approx([0.05, 0.1, -0.15], abs=1e-5)
