from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from gridinv.errors import SensorError
from gridinv.io.sensors import read_sensors, sensor_table, write_sensors
from gridinv.physics.grid import GROUND, Branch, Grid, Load, Node, Source
from gridinv.physics.sensors import Sensor
from tests.toy import toy_grid, toy_sensors

HEADER = "name,measurement_type,element_type,element,side,std_dev,phase,unit\n"


def three_phase_grid():
    nodes = tuple(Node(bus, 2.4, phase) for bus in ("src", "12") for phase in "abc")
    admittance = np.kron([[1, -1], [-1, 1]], np.eye(3)) / (0.01 + 0.02j)
    line = Branch(
        "line",
        "l1",
        "l1",
        tuple(range(6)),
        ("from",) * 3 + ("to",) * 3,
        admittance,
        conductors=True,
    )
    source = Source("ext_grid", "s", "s", (0, 1, 2), (0.0, -120.0, 120.0), 1.0)
    return Grid("abc", nodes, (line,), (source,), (Load("load", "h", "h", (3, GROUND), 0.1),))


@pytest.fixture
def read(tmp_path):
    def read(text, grid=None):
        (tmp_path / "sensors.csv").write_text(text, encoding="utf-8")
        return read_sensors(tmp_path / "sensors.csv", grid or toy_grid())

    return read


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_written_sensors_read_back_equal(tmp_path, read, suffix):
    rng = np.random.default_rng(0)
    rows = "".join(f"s{k},v,bus,1,,{rng.uniform(1, 99)},,V\n" for k in range(50))
    named = [replace(toy_sensors()[0], name=name) for name in ("=1+1", "@x", 'a,"b"', "NA", "007")]
    sensors = (*toy_sensors(), *read(HEADER + rows + "x,p,load,L3,,5,,kW\n"), *named)
    write_sensors(sensors, tmp_path / f"s.{suffix}")
    assert read_sensors(tmp_path / f"s.{suffix}", toy_grid()) == sensors


def test_excel(tmp_path):
    sensor_table(toy_sensors()).to_excel(tmp_path / "s.xlsx", startrow=2)
    assert read_sensors(tmp_path / "s.xlsx", toy_grid()) == toy_sensors()


def test_a_table_like_pandapowers():
    table = pd.DataFrame(
        [
            [None, "v", "bus", 3.0, 1.0, 0.01, None],
            [None, "v", "bus", 3.0, 1.0, 0.01, None],
            [None, "P", "Line", 0.0, 1.0, 0.02, 0.0],
        ],
        columns=["name", "measurement_type", "element_type", "element", "value", "std_dev", "side"],
    )
    before = table.copy()
    assert read_sensors(table, toy_grid()) == (
        Sensor("v_bus_3", "v", "bus", 3, 0.01),
        Sensor("v_bus_3_2", "v", "bus", 3, 0.01),
        Sensor("p_line_0_0", "p", "line", 0, 0.02, 0),
    )
    pd.testing.assert_frame_equal(table, before)


def test_a_spreadsheets_csv(read):
    text = "\ufeffMeters\n\nName;Measurement Type;Element Type;Element;Std Dev;;\n"
    text += "a;V;BUS;3,0;0,002;;\n;;\n"
    assert read(text) == (Sensor("a", "v", "bus", 3, 0.002),)


@pytest.mark.parametrize(
    ("row", "phase", "scale"),
    [
        ("v,bus,12,,2,A,V", "a", 1 / 2400),
        ("v,bus,12,,2,1.2,kv", "ab", 1 / (2.4 * 3**0.5)),
        ("v,bus,12,,2,L3,120 V", "c", 1 / 120),
        ("va,bus,12,,2,bn,rad", "b", 180 / np.pi),
        ("p,line,L1,from,2,,W", "", 1e-6),
        ("q,line,l1,to,2,2.0,kVAr", "b", 1e-3),
        ("i,line,l1,to,2,c,A", "c", 1e-3),
    ],
)
def test_phases_and_units(read, row, phase, scale):
    (sensor,) = read(f"{HEADER}x,{row}\n", three_phase_grid())
    assert (sensor.phase, sensor.scale, sensor.std_dev) == pytest.approx((phase, scale, 2 * scale))


def test_all_faults_are_reported_by_row(read):
    rows = {
        "a,v,bus,99,,0.1,,": "99",
        "a,v,bus,1,,0.1,,": "row 2 has this name",
        "b,v,bus,1,,0,,": "std_dev is '0'",
        "c,v,bus,1,,0.0o1,,": "'0.0o1'",
        "d,temp,bus,1,,0.1,,": "'temp'",
        "e,p,line,0,up,0.1,,": "'up'",
        "f,p,line,0,to,0.1,,kV": "'kV'",
        "g,p,bus,1,,0.1,a,": "balanced",
        "h,v,bus,1,,,,": "std_dev is ''",
    }
    with pytest.raises(SensorError) as caught:
        read(HEADER + "\n".join(rows))
    for row, (problem, part) in enumerate(
        zip(caught.value.problems, rows.values(), strict=True), 2
    ):
        assert f"sensors.csv, row {row}" in problem
        assert part in problem


@pytest.mark.parametrize(
    ("text", "part"), [("name,element\na,1\n", "std_dev"), (HEADER, "no sensors")]
)
def test_an_incomplete_table(read, text, part):
    with pytest.raises(SensorError, match=part):
        read(text)


def test_a_number_is_not_an_index_in_one_row_and_a_name_in_the_next(read):
    def named(first):
        grid = toy_grid()
        nodes = [replace(n, name=str(n.bus + first)) for n in grid.nodes]
        return replace(grid, nodes=tuple(nodes))

    last = toy_grid().labels.max()
    assert read(f"{HEADER}v,v,bus,{last + 100},,0.01,,", named(100))[0].element == last + 100
    with pytest.raises(SensorError, match=f"though bus {last} has that name"):
        read(f"{HEADER}v,v,bus,{last + 1},,0.01,,", named(1))
