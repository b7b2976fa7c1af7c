import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gridinv.errors import ReadingError
from gridinv.physics.sensors import Sensor
from gridinv.readings.align import align

NAN = np.nan
SENSORS = (
    Sensor("v1", "v", "bus", 1, 0.002),
    Sensor("p0", "p", "line", 0, 0.01, "from", unit="kW", scale=1e-3),
    Sensor("q0", "q", "line", 0, 0.01, "from"),
)
WIDE = pd.DataFrame({"p0": [500, 250], "time": [10, 20], "v1": [1.0, np.inf]})


@pytest.mark.parametrize(
    "frame",
    [
        WIDE,
        WIDE.set_index("time").rename_axis(None),
        WIDE.assign(v1=["1.0", "I/O Timeout"]),
        WIDE.assign(v1=pd.array([1.0, None], dtype="Float64")),
        WIDE.melt("time", var_name="name")[::-1],
        pd.DataFrame(
            {
                "time": [10, 10, 20, 20],
                "name": ["v1", "p0"] * 2,
                "value": [1, 0.5, 0, 250],
                "unit": [None, "MW", "pu", "kW"],
                "quality": ["good", None, "bad", "good"],
            }
        ),
    ],
)
def test_frames_become_pandapowers_units(frame):
    before = frame.copy()
    aligned = align(frame, SENSORS)
    times, values = aligned.time, aligned.values
    assert (times.name, list(times)) == ("time", [10, 20])
    assert_array_equal(values, [[1, 0.5, NAN], [NAN, 0.25, NAN]])
    assert "There are no readings of 'q0'." in aligned.notes
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("frame", "part"),
    [
        (WIDE.rename(columns={"v1": "v_1"}), "nearest is 'v1'"),
        (WIDE[["v1", "v1"]], "2 columns"),
        (WIDE.assign(v1=["1.0o2", "1"]), "'1.0o2'"),
        (WIDE[["time"]], "header must be"),
        (WIDE.to_numpy(), "DataFrame"),
    ],
)
def test_faults_are_named(frame, part):
    with pytest.raises(ReadingError, match=part):
        align(frame, SENSORS)
