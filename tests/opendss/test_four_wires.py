"""Least squares on a network whose neutral is a node of its own."""

import numpy as np
import pytest

from gridinv.adapters.cases import load_grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls import WLS
from gridinv.priors.loads import broad_load_prior

pytest.importorskip("opendssdirect")

SCRIPT = """
New Circuit.street basekv=0.4 bus1=a mvasc3=10 mvasc1=10
New Linecode.four nphases=4 units=km rmatrix=[.3 | 0 .3 | 0 0 .3 | 0 0 0 .3]
~ xmatrix=[.1 | 0 .1 | 0 0 .1 | 0 0 0 .1] cmatrix=[0 | 0 0 | 0 0 0 | 0 0 0 0]
New Line.main phases=4 bus1=a.1.2.3.0 bus2=b.1.2.3.4 linecode=four length=0.2 units=km
New Load.home phases=1 bus1=b.1.4 kv=0.23 kw=5 pf=0.95
Set VoltageBases=[0.4]
CalcVoltageBases
"""


def test_the_iteration_starts_at_the_usual_loads_and_not_with_the_neutral_at_1_pu(tmp_path):
    (path := tmp_path / "street.dss").write_text(SCRIPT)
    grid = load_grid(path)
    usual = broad_load_prior(grid)
    x, y = WLS(Meters(Network(grid), []), usual.mean, usual.spread).start
    np.testing.assert_allclose(y, usual.mean, atol=1e-9)
    assert np.abs(x[: len(grid.nodes)]).min() < 0.01
