import numpy as np
import pandas as pd
import pytest

from gridinv.adapters.cases import open_case, sensor_file
from gridinv.physics.sensors import Sensor
from tests.opendss.helpers import nominal_state, shared, steady


def power_in(case, *place):
    """The kW and kvar at a place, and the kW of all the loads."""
    truth = case.solve([Sensor(q, q, *place[:2], 1, *place[2:]) for q in "pq"], steady(case.grid))
    return *(1e3 * truth.exact[0]), 1e3 * truth.scenario.y[0, case.grid.layout.p].sum()


def test_ieee123_matches_the_published_voltages():
    table = pd.read_csv(shared("ieee123/published_voltages.csv"), dtype={"bus": str})
    table = table[table.bus != "610"].set_index(["bus", "phase"])
    v = nominal_state(open_case("ieee123-3ph").grid)[table.index].to_numpy()
    assert np.abs(np.abs(v) - table.vm_pu).max() < 0.002
    assert np.abs(np.angle(v, deg=True) - table.va_degree).max() < 0.15


def test_ieee123_has_the_published_taps_input_and_losses():
    case = open_case("ieee123-3ph")
    taps = {"RG1": 7, "RG2": -1, "RG3a": 0, "RG3c": -1, "RG4a": 8, "RG4b": 1, "RG4c": 5}
    assert {tap.name: tap.position for tap in case.grid.taps} == taps
    assert [s.name for s in case.grid.switches if not s.closed] == ["151-300", "54-94"]
    kw, kvar, drawn = power_in(case, "trafo", "RG1", "hv")
    assert (kw, kvar, kw - drawn) == pytest.approx((3620.498, 1324.765, 95.611), rel=0.005)


def test_ieee8_has_the_published_losses():
    kw, _, drawn = power_in(open_case("ieee8-3ph"), "line", "1-2", "from")
    assert kw - drawn == pytest.approx(13.9925, abs=1e-4)


@pytest.mark.parametrize("name", ["ieee8-3ph", "ieee123-3ph"])
def test_the_ami_set_extends_scada_and_meters_every_load(name):
    case = open_case(name)
    scada, ami = (
        pd.read_csv(sensor_file(name, s), keep_default_na=False) for s in ("scada", "ami")
    )
    assert list(ami.name[: len(scada)]) == list(scada.name)
    truth = case.solve([Sensor(**row) for row in ami.to_dict("records")], steady(case.grid))
    metered = truth.exact[0, ami.name.str.startswith("ami_p")]
    np.testing.assert_allclose(metered, truth.scenario.y[0, case.grid.layout.p], atol=1e-9)
