"""Feeders for the OpenDSS tests, and OpenDSS's answer with none of the adapter in between."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.simulation.scenario import Scenario

FEEDERS = Path(__file__).parent / "feeders"
SHARED = Path(__file__).parents[3] / "shared" / "data"
SMALL = """Clear
New Circuit.Small basekv=12.47 bus1=Head
New Line.Main bus1=Head bus2=Tail length=2
New Load.Town bus1=Tail kv=12.47 kw=900 kvar=300
"""
BASES = "Set VoltageBases=[12.47]\nCalcVoltageBases\n"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not at hand")
    return SHARED / name


def write(folder, text, name="feeder.dss"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def plain_opendss(path):
    """The volts at each (bus, phase), with the controls settled."""
    import opendssdirect

    opendssdirect.Basic.AllowChangeDir(False)
    dss = opendssdirect.NewContext()
    dss(f'redirect "{path}"\nset mode=snapshot maxiterations=200 maxcontroliter=200\nsolve')
    dss("set controlmode=off tolerance=1e-8\nsolve")
    assert dss.Solution.Converged()
    names = [name.split(".") for name in dss.Circuit.AllNodeNames()]
    volts = np.array(dss.Circuit.AllBusVolts()).view(complex)
    return {(b, " abcn"[int(n)]): v for (b, n), v in zip(names, volts, strict=True) if n in "123"}


def nominal_state(grid):
    """gridinv's voltage at each (bus, phase), in pu."""
    flow = power_flow(Network(grid), grid.nominal[None])
    assert flow.solved.all()
    return pd.Series(flow.x[0, grid.shown], grid.labels)


def gaps(grid, path):
    """gridinv's voltage less OpenDSS's at each (bus, phase), in pu."""
    volts, nodes = plain_opendss(path), [grid.nodes[k] for k in grid.shown]
    assert len(volts) == len(nodes)
    return nominal_state(grid) - [volts[n.bus.lower(), n.phase] / n.base_kv / 1e3 for n in nodes]


def steady(grid, count=1):
    time = pd.date_range("2024-01-01", periods=count, freq="h")
    return Scenario(time, np.tile(grid.nominal, (count, 1)), np.tile(grid.closed, (count, 1)))
