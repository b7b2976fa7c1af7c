"""Readings in folders and in many files."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gridinv.checks.inputs import salvage_readings
from gridinv.errors import ReadingError
from gridinv.io.readings import iter_readings, read_readings, reading_files
from gridinv.physics.sensors import Sensor
from gridinv.readings.align import align
from gridinv.readings.timing import ordering
from tests.io.streams import streamed
from tests.toy import toy_grid

NAN = np.nan
NAMES = ["a.v", "a.p", "b.v", "b.p"]
SENSORS = [Sensor(name, "v", "bus", 1, 0.002) for name in NAMES]
A, B, C = (f"2024-03-13 00:{minute}:00" for minute in (15, 30, 45))


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path

    return folder


def recorded(times):
    values = np.random.default_rng(0).normal(size=(len(times), 4))
    return pd.DataFrame(values, times.rename("time"), NAMES)


def of_meter(frame, meter):
    return frame.filter(like=f"{meter}.").rename(columns=lambda name: name[2:])


def as_long(frame):
    return frame.stack().rename_axis(["time", "name"]).rename("value")


def days(frame, overlap=0):
    return [frame[max(0, k - overlap) : k + 96] for k in range(0, len(frame), 96)]


LAYOUTS = {
    "meters": lambda f: {m: of_meter(f, m) for m in "ab"},
    "sensors": lambda f: {name: f[name].rename("value") for name in NAMES},
    "days": lambda f: {f"{9 - k}": day for k, day in enumerate(days(f))},
    "overlapping days": lambda f: {f"{k}": day for k, day in enumerate(days(f, 30))},
    "meters and days": lambda f: {
        f"{k}/{m}": of_meter(day, m) for k, day in enumerate(days(f)) for m in "ab"
    },
    "wide and long": lambda f: {"a": of_meter(f, "a"), "b": as_long(of_meter(f, "b"))},
}
AUTUMN = pd.date_range("2024-10-26", periods=300, freq="15min", tz="Europe/Berlin")
TIMES = {
    "offsets": AUTUMN,
    "a repeated hour": AUTUMN.tz_localize(None),
    "numbers": pd.Index(1_700_000_000 + 900 * np.arange(300)),
}


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("step", [7, 53])
def test_files_join_to_the_table_that_they_were_cut_from(folder, monkeypatch, layout, times, step):
    for name, size in {"_RUN": 3 * step, "_PAGE": step, "_PAGES_AT_ONCE": 2}.items():
        monkeypatch.setattr(ordering, name, size)
    expected = recorded(TIMES[times])
    path = folder({f"{k}.csv": part.to_csv() for k, part in LAYOUTS[layout](expected).items()})
    blocks = list(iter_readings(path, SENSORS, rows=128))
    assert [len(block.frame) for block in blocks] == [128, 128, 44]
    assert 0 < blocks[0].done < blocks[1].done < blocks[2].done == 1
    frame = pd.concat(block.frame for block in blocks)
    assert_array_equal(frame, expected)
    assert list(map(str, frame.index)) == list(map(str, expected.index))
    assert len(blocks[-1].notes) == (times == "a repeated hour")


def test_a_gap_in_the_repeated_hour_and_rows_in_any_order(folder):
    expected = recorded(AUTUMN.tz_localize(None))
    a, b = of_meter(expected, "a"), of_meter(expected, "b")
    files = {"a.csv": a.iloc[np.r_[:105, 106:300]], "b.csv": b[:150], "late/b.csv": b[:149:-1]}
    expected.iloc[105, :2] = NAN
    path = folder({name: part.to_csv() for name, part in files.items()})
    assert_array_equal(read_readings(path, SENSORS).frame, expected)


def test_gaps_and_other_files_are_told_once(folder):
    path = folder(
        {
            "1/a.csv": f"IsoDatetime,v,p,pf\n{A},1,Bad,x1.5\n",
            "1/b.csv": "IsoDatetime,v,p,pf\n",
            "1/c.csv": f"IsoDatetime,v,p\n{A},1,1\n",
            "2/a.csv": f"IsoDatetime,v,p,pf\n{B},2,Bad,1\n",
            "2/b.csv": f"time,name,value\n{B},v,3\n{B},p,4\n{C},door,1.open\n",
            "2/blank.csv": "\ufeff\r\n",
            "2/blank.parquet": "",
            ".old/a.csv": f"time,v\n{C},9\n",
            "b.xls": "",
            "README.txt": "Two meters.",
        }
    )
    readings = read_readings(path, SENSORS, skip_unknown=True)
    assert_array_equal(readings.frame, [[1, NAN, NAN, NAN], [2, NAN, 3, 4]])
    words, empty, unknown, others, silent = readings.notes
    assert silent.endswith("no readings: a.p.")
    assert "2 × 'Bad'" in words and "b.csv" in empty and "blank.csv" in empty
    assert all(name in others for name in (".old", "b.xls", "README.txt"))
    assert "a.pf, b.pf, c.v, c.p, b.door" in unknown and "c.csv" in unknown

    files = reading_files([path / "2", path / "1" / "a.csv", str(path)])
    assert files == sorted(path.glob("[12]/*")) == reading_files(path)

    faults = []
    found = salvage_readings(path, SENSORS, [], toy_grid(), faults, skip_unknown=True)
    assert (faults, list(found.notes)) == ([], [words, empty, others, unknown])
    found = salvage_readings(path, SENSORS, [], toy_grid(), faults)
    assert_array_equal(found.values, readings.frame)
    assert len(faults) == 1 and "--skip-unknown" in faults[0]


def test_a_sensor_of_the_columns_own_name_comes_first(folder):
    sensors = [*SENSORS, Sensor("v", "v", "bus", 1, 0.002)]
    frame = read_readings(folder({"a.csv": f"time,v,p\n{A},1,2\n"}) / "a.csv", sensors).frame
    assert frame.dropna(axis=1).iloc[0].to_dict() == {"a.p": 2, "v": 1}


def test_hundreds_of_unknown_columns_get_one_short_error(folder):
    path = folder({f"m{k}.csv": f"time,v,i,pf\n{A},1,1,1\n" for k in range(100)})
    with pytest.raises(ReadingError, match=r"m0\.csv.*'m0\.v'.*291 more.*--skip-unknown") as caught:
        read_readings(path, SENSORS)
    assert len(str(caught.value)) < len(str(path)) + 350


@pytest.mark.parametrize("long", [False, True])
def test_frames_and_streams_skip_unknown_names_too(long):
    frame = pd.DataFrame({"time": [1, 2], "a.v": [1.0, 2.0], "door": ["1.open", "shut"]})
    given, notes = frame.melt("time", var_name="name") if long else frame, []
    with pytest.raises(ReadingError, match=r"'door'.*skip_unknown=True"):
        align(given, SENSORS[:1])
    found = align(given, SENSORS[:1], skip_unknown=True)
    assert_array_equal(found.values.T, [[1, 2]])
    stream = frame.to_csv(index=False)
    rows = iter(streamed(stream, SENSORS[:1], skip_unknown=True, notes=notes))
    assert [values[0] for _, values in rows] == [1, 2]
    note = "These are not sensors, and were passed over: door."
    assert [*found.notes, *notes] == [note, f"Standard input: {note}"]


def test_a_reading_that_two_files_give_differently_is_averaged_and_told(folder):
    path = folder({"1/a.csv": f"time,v\n{A},1\n{B},2\n", "2/a.csv": f"time,v\n{B},4\n{C},5\n"})
    readings = read_readings(path, SENSORS[:1])
    assert readings.frame["a.v"].tolist() == [1, 3, 5]
    assert "1 × 'a.v'" in readings.notes[0]
    assert f"{B}, 'a.v' is 2 in {path / '1/a.csv'} and 4 in" in readings.notes[1]


def test_the_order_of_day_and_month_comes_from_any_file(folder):
    path = folder({"1/a.csv": "time,v\n01/02/2024,1\n", "2/a.csv": "time,v\n13/02/2024,2\n"})
    assert read_readings(path, SENSORS).frame.index.day.tolist() == [1, 13]
    with pytest.raises(ReadingError, match="--dayfirst"):
        read_readings(folder({"b.csv": "time,v\n02/13/2024,2\n"}), SENSORS)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"time,v\n{A}Z,1\n", ["with a zone", "a.csv"]),
        ("time,v\n17,1\n", ["numbers", "a.csv"]),
        ("time,v\nnoon,1\n", ["are labels", "a.csv"]),
        ("v,p\n1,1\n", ["no time column"]),
        (f"time,v\n{A},1.0o2\n", ["row 2", "'1.0o2'"]),
        (f"time,a.v\n{A},7\n{B},8\n", ["most of its readings", "'a.v' is 1 in", "a.csv"]),
        (f"time,name,value\n{A},vv,1\n", ["'b.vv'", "nearest is 'b.v'"]),
    ],
)
def test_a_file_that_cannot_be_joined_is_named(folder, text, parts):
    with pytest.raises(ReadingError) as caught:
        read_readings(folder({"a.csv": f"time,v\n{A},1\n{B},2\n", "b.csv": text}), SENSORS)
    assert all(part in str(caught.value) for part in ["b.csv", *parts])


@pytest.mark.parametrize(
    ("files", "part"),
    [
        ({}, "holds nothing"),
        ({"a.xls": ""}, r"holds a\.xls"),
        ({"a.csv": "time,v\n", "b.csv": ""}, "no readings"),
        ({"c.csv": f"time,v\n{A},1\n", "d.csv": f"time,v\n{A},1\n"}, r"'c\.v' is not a sensor"),
    ],
)
def test_a_folder_without_readings_is_refused(folder, files, part):
    with pytest.raises(ReadingError, match=part):
        read_readings(folder(files), SENSORS, skip_unknown=True)


def test_memory_does_not_grow_with_the_days(tmp_path, monkeypatch):
    for name, size in {"_RUN": 50_000, "_PAGES_AT_ONCE": 4}.items():
        monkeypatch.setattr(ordering, name, size)
    sensors = [Sensor(f"s{k}", "v", "bus", 1, 0.002) for k in range(100)]
    times = pd.date_range("2024-01-01", periods=16 * 500, freq="min", name="time")
    for k in range(16):
        day = pd.DataFrame(1.0, times[500 * k : 500 * (k + 1)], [s.name for s in sensors])
        day.to_parquet(tmp_path / f"{k:02}.parquet")

    def peak(files):
        tracemalloc.start()
        assert sum(1 for _ in iter_readings(files, sensors, rows=500)) == len(files)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    files = reading_files(tmp_path)
    assert peak(files) < 1.5 * peak(files[:4])
