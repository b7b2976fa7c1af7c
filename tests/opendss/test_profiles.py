import numpy as np
import pytest

from gridinv.adapters.opendss import read_grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Sensor
from gridinv.simulation import make_scenario
from tests.opendss.helpers import BASES, SMALL, shared, write

SHAPES = """New LoadShape.Plain npts=4 interval=6 mult=[0.1 0.4 0.9 0.6]
New LoadShape.Both npts=4 interval=6 mult=[0.2 0.4 0.6 0.8] qmult=[1 2 3 4]
New LoadShape.Kilowatts npts=4 interval=6 mult=[20 40 60 80] useactual=yes
New LoadShape.Metered npts=4 interval=6 mult=[20 40 60 80] qmult=[9 3 2 1] useactual=yes
New LoadShape.Uneven npts=3 interval=0 hour=[5 13 24] mult=[0.1 0.7 0.3]
New LoadShape.Cycle npts=4 interval=6 mult=[-1 0.3 0.5 1]
New LoadShape.Edges npts=3 interval=0 hour=[5 13 24] mult=[0.1 0.7 0.3] interpolation=edge
New LoadShape.Gappy npts=4 interval=6 mult=[20 40 60 80] qmult=[9 0 -2 1] useactual=yes
New LoadShape.Mapped npts=4 interval=6 memorymapping=yes mult=(dblfile=shape.dbl)
New XYCurve.Losses npts=3 xarray=[0.1 0.4 0.8] yarray=[0.86 0.93 0.97]
New XYCurve.Heat npts=2 xarray=[25 75] yarray=[1 0.8]
New LoadShape.Sun npts=4 interval=6 mult=[0 1 0.2 0]
"""
ELEMENTS = {
    "Load.A": "kw=100 kvar=50 daily=Both",
    "Load.B": "kw=100 pf=0.8 yearly=Kilowatts",
    "Load.C": "daily=Kilowatts kw=100 kvar=20",
    "Load.D": "pf=0.8 yearly=Metered",
    "Load.E": "kw=100 daily=Uneven conn=delta",
    "Load.F": "kw=100 daily=Cycle yearly=Plain model=6",
    "Generator.G": "kw=100 kvar=10 yearly=Both",
    "PVSystem.H": "pmpp=100 kva=90 irradiance=0.8 yearly=Plain",
    "PVSystem.I": "pmpp=150 kva=90 yearly=Plain",
    "Storage.J": "kwrated=50 kwhrated=5000 %stored=50 yearly=Cycle dispmode=follow",
    "Load.K": "kw=100 yearly=Kilowatts",
    "Load.L": "kw=100 pf=1 yearly=Metered",
    "Load.M": "pf=-0.9 yearly=Kilowatts kw=0",
    "Load.N": "pf=0.9 yearly=Gappy",
    "Load.O": "kw=100 yearly=Mapped",
    "Load.P": "kw=100 pf=1 yearly=Edges",
    "Load.Q": "kw=0 kvar=30 yearly=Both",
    "Generator.R": "kw=100 kvar=40 model=4 yearly=Plain",
    "Generator.S": "kw=100 pf=0.9 yearly=Kilowatts",
    "Generator.T": "kw=100 pf=1 yearly=Metered",
    "PVSystem.U": "pmpp=100 kva=90 kvar=40 yearly=Plain",
    "PVSystem.V": "pmpp=100 kva=90 kvar=-40 yearly=Plain wattpriority=y varfollowinverter=y",
    "PVSystem.W": "pmpp=120 kva=90 pf=0.8 yearly=Plain pfpriority=yes",
    "PVSystem.X": "pmpp=120 kva=90 pf=-0.8 yearly=Plain kvarmaxabs=30",
    "PVSystem.Y": "pmpp=100 kva=110 effcurve=Losses p-tcurve=Heat temperature=50 yearly=Plain",
    "PVSystem.Z": "pmpp=100 kva=100 %cutin=50 %cutout=5 %pmpp=70 yearly=Plain",
}


def feeder(tmp_path, elements):
    np.array([0.3, 0.5, 1, 0.2]).tofile(tmp_path / "shape.dbl")
    lines = "".join(f"New {name} bus1=Tail kv=12.47 {own}\n" for name, own in elements.items())
    return write(tmp_path, SMALL + SHAPES + lines + BASES)


def test_profiles_give_the_powers_of_a_yearly_run_in_opendss(tmp_path):
    import opendssdirect

    grid = read_grid(path := feeder(tmp_path, ELEMENTS))
    y = make_scenario(grid, 5, seed=0, every="6h", profiles=True).y
    kva = 1e3 * (y[:, grid.layout.p] + 1j * y[:, grid.layout.q])
    opendssdirect.Basic.AllowChangeDir(False)
    dss = opendssdirect.NewContext()
    dss(f'redirect "{path}"\nset mode=yearly number=1 stepsize=6h tolerance=1e-8')
    wrong = {}
    for row in kva[1:]:
        dss("solve")
        for name in ELEMENTS:
            dss.Circuit.SetActiveElement(name)
            ours = row[[load.name == name[-1] for load in grid.loads]].sum()
            theirs = np.array(dss.CktElement.Powers()).view(complex).sum()
            wrong |= {name: (ours, theirs)} if abs(ours - theirs) > 0.05 else {}
    assert not wrong


def test_plant_that_is_off_keeps_its_rating_and_its_technology(tmp_path):
    elements = {
        "PVSystem.Roof": "pmpp=300 kva=240 irradiance=0 daily=Sun",
        "Storage.Store": "kwrated=90",
        "Generator.Diesel": "kw=0 kva=600",
        "Generator.Wind_2": "kw=150",
        "Generator.Field": "kw=30 daily=Sun",
        "Load.Held": "kw=30 daily=Plain status=fixed",
        "Load.Twin": "kw=10 daily=Sun",
    }
    grid = read_grid(feeder(tmp_path, elements))
    found = {d.name: (round(3e3 * d.rating), d.technology, bool(d.profile)) for d in grid.loads}
    assert found == {
        "Town": (0, "", False),
        "Roof": (240, "solar", True),
        "Store": (90, "", False),
        "Diesel": (600, "", False),
        "Wind_2": (150, "wind", False),
        "Field": (30, "solar", True),
        "Held": (0, "", False),
        "Twin": (0, "", True),
    }
    assert len(grid.profiles) == 2
    noon = make_scenario(grid, 2, seed=0, every="12h", profiles=True).y[1, grid.layout.p]
    assert noon[[load.name == "Roof" for load in grid.loads]].sum() == pytest.approx(-0.24)


def test_a_shape_with_no_values_is_noted(tmp_path):
    text = f"{SMALL}New LoadShape.Blank\nLoad.Town.Daily=Blank\n{BASES}"
    grid = read_grid(write(tmp_path, text))
    assert (grid.profiles, grid.notes) == ((), ("These load shapes have no usable values: Blank.",))


def test_what_varies_in_time_and_is_not_followed_is_named(tmp_path):
    elements = {"Load.A": "duty=Plain", "Load.B": "duty=Plain daily=Sun", "Storage.C": "daily=Sun"}
    path = feeder(tmp_path, elements)
    (note,) = read_grid(write(tmp_path, path.read_text() + "Vsource.Source.Daily=Plain\n")).notes
    assert note.endswith(": daily of Vsource.Source, duty of Load.A, the shape of Storage.C.")


def test_a_day_on_a_four_wire_network_gives_each_homes_volts_to_its_neutral():
    import opendssdirect

    grid = read_grid(path := shared("csiro-n/Master.dss"))
    y = make_scenario(grid, 9, seed=0, every="3h", profiles=True).y[1:]
    y[:, grid.layout.sources] = 1
    flow = power_flow(network := Network(grid), y)
    sensors = [Sensor(load.name, "v", "load", load.name, 1e-3) for load in grid.loads]
    volts = Meters(network, sensors).read(flow.x, flow.y) * 415 / 3**0.5
    opendssdirect.Basic.AllowChangeDir(False)
    dss = opendssdirect.NewContext()
    dss(f'set defaultbasefrequency=50\nredirect "{path}"')
    dss("set mode=daily number=1 stepsize=3h tolerance=1e-9")
    for row in volts:
        dss("solve")
        ends = np.array([dss.CktElement.Voltages() for _ in dss.Loads]).view(complex)
        assert row == pytest.approx(np.abs(ends[:, 0] - ends[:, 1]), abs=1e-3)
    assert np.abs(ends[:, 1]).max() > 0.5
