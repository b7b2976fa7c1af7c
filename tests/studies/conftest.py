from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.benchmark.suburb import simulate, street


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """Twelve homes on a weak street, with the right file, and six snapshots of a further day."""
    pytest.importorskip("opendssdirect")
    net = street(12, single_phase_services=True)
    lines = tuple(replace(line, km=4 * line.km) for line in net.lines)
    suburb = simulate(replace(net, lines=lines), days=0, further_days=1, missing=0)
    readings = suburb.further.iloc[4::8] / np.append(suburb.gains, np.ones(24))
    path = suburb.write_grids(tmp_path_factory.mktemp("town"))[0]
    models = [
        gridinv.train(path, suburb.sensors, method="wls", exact_grid=e) for e in (True, False)
    ]
    exact, tolerant = (model.estimate(readings) for model in models)
    return SimpleNamespace(**locals())


@pytest.fixture(scope="session")
def ring(tmp_path_factory):
    """A balanced feeder with a tie, a capacitor and a tap changer, and its pandapower network."""
    pp = pytest.importorskip("pandapower")
    net = pp.create_empty_network()
    pp.create_bus(net, 110)
    pp.create_buses(net, 5, 20, name=list("ABCDE"))
    pp.create_ext_grid(net, 0, 1.01)
    pp.create_transformer(net, 0, 1, "25 MVA 110/20 kV", name="T")
    for ends in ((1, 2), (2, 3), (1, 4), (3, 4), (4, 5)):
        pp.create_line(net, *ends, 6, "NA2XS2Y 1x95 RM/25 12/20 kV")
    pp.create_switch(net, 4, 3, "l", closed=False, name="tie")
    pp.create_switch(net, 4, 4, "l", name="spur")
    pp.create_shunt(net, 3, -0.5, step=0, max_step=1, name="bank")
    pp.create_loads(net, [2, 3, 5], 1.2, 0.4, name=["mill", "farm", "quarry"])
    pp.create_sgen(net, 3, 0.5, name="wind")
    rows = [("v", "v", "bus", 1, 2e-4)]
    rows += [
        (f"{q}_{kind}{k}", q, kind, k, 0.005)
        for q in "pq"
        for kind, k in (("load", 0), ("load", 1), ("load", 2), ("sgen", 0))
    ]
    columns = ["name", "measurement_type", "element_type", "element", "std_dev"]
    sensors = pd.DataFrame(rows, columns=columns)
    grid = gridinv.load_grid(net)
    readings = gridinv.simulate(grid, sensors, snapshots=3, every="6h").readings
    model = gridinv.train(grid, sensors, method="wls", exact_grid=True)
    result = model.estimate(readings)
    result.save_snapshot(1, net, path := tmp_path_factory.mktemp("ring") / "saved.json")
    saved = pp.from_json(str(path))

    def second(edit):
        """The second snapshot as it was saved, then edited and solved in pandapower."""
        edit(solved := deepcopy(saved))
        pp.runpp(solved, numba=False)
        return solved

    return SimpleNamespace(model=model, readings=readings, result=result, second=second)
