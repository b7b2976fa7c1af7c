"""Buses that are named 1 to 4, and so have each other's indices as names."""

import pandapower as pp
import pandas as pd
import pytest

import gridinv
from gridinv.errors import SensorError
from gridinv.io.sensors import read_sensors, sensor_table


@pytest.fixture(scope="module")
def net():
    net = pp.create_empty_network()
    pp.create_buses(net, 4, 11, name=["1", "2", "3", "4"])
    pp.create_ext_grid(net, 0)
    for bus in (1, 2, 3):
        pp.create_line(net, bus - 1, bus, 2.0, "94-AL1/15-ST1A 10.0")
        pp.create_load(net, bus, 0.3)
    pp.create_measurement(net, "v", "bus", 1.0, 0.01, 2)
    pp.create_measurement(net, "p", "line", 0.3, 0.01, 1, side=2)
    return net


@pytest.fixture(scope="module")
def grid(net):
    return gridinv.load_grid(net)


def table(elements, **more):
    fixed = {"measurement_type": "v", "element_type": "bus", "std_dev": 0.01}
    return pd.DataFrame(fixed | {"element": elements} | more)


@pytest.mark.parametrize(
    "sensors",
    [
        table([1, 3]),
        table(["1", "3"]),
        table([0, 2, 4]),
        table([1], element_type="line", side=2),
        table([0], element_by="name"),
    ],
)
def test_a_number_is_not_guessed(grid, sensors):
    with pytest.raises(SensorError, match="element_by"):
        read_sensors(sensors, grid)


@pytest.mark.parametrize(
    ("sensors", "indices"),
    [
        (table([1, 4], element_by="Name"), [0, 3]),
        (table([1, 3], element_by=["index", "name"]), [1, 2]),
        (table([0, 2]), [0, 2]),
    ],
)
def test_the_table_says_which_and_is_written_so(grid, sensors, indices):
    read = read_sensors(sensors, grid)
    assert [sensor.element for sensor in read] == indices
    assert read_sensors(sensor_table(read[1:]), grid) == read[1:]
    assert read_sensors(sensor_table(read[1:], grid), grid) == read[1:]


def test_pandapowers_own_table_holds_indices(net, grid, tmp_path):
    net.measurement.to_csv(tmp_path / "sensors.csv")
    for source in (net.measurement, tmp_path / "sensors.csv"):
        assert [(s.element, s.side) for s in read_sensors(source, grid)] == [(2, ""), (1, 2)]
