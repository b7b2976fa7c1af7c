import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gridinv import limits
from gridinv.errors import LimitError, ReadingError
from gridinv.io.parsing import tables
from gridinv.io.readings import iter_readings, read_readings
from gridinv.io.results import write_table
from gridinv.physics.sensors import Sensor
from gridinv.readings.timing import ordering
from tests.io.streams import Trickle, streamed
from tests.toy import toy_grid

NAN = np.nan
SENSORS = (Sensor("v1", "v", "bus", 1, 0.002), Sensor("p0", "p", "line", 0, 0.01, "from"))
VALUES = [[1.02, 1234.5], [0.998, -2.0]]
TIMES = ["2024-03-13 00:00:00", "2024-03-13 13:15:00"]
A, B = TIMES


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "meters.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_readings(path, SENSORS, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"time,v1,p0\n{A},1.02,1234.5\n{B},0.998,-2",
        f"\ufeff P0 , Time ,V1\r\n1234.5, {A}, 1.02\r\n-2, {B}, 0.998\r\n",
        f"Export;of today\n\ntime;v1;p0;;\n{A};1,02;1.234,5;;\n\n;;;;\n{B};0,998;−2;;\nThe end\n",
        f"time\tv1\tp0\n{A}\t1.02\t1,234.5\n{B}\t9.98e-1\t(2)\n",
        f'"time", "v1", "p0"\n"{A}", "1.02", "1,234.5"\n"{B}", "0.998", "-2"\n',
        f",v1,p0\n{A},1.02,1234.5\n{B},0.998,-2\n",
        f",time,v1,p0\n0,{A},1.02,1234.5\n1,{B},0.998,-2\n",
        f"time,v1,p0\n{A},1.02,1234.5\ntime,v1,p0\n{B},0.998,-2\n",
        "Date,Time,v1,p0\n13/03/2024,00:00,1.02,1234.5\n13/03/2024,13:15,0.998,-2\n",
        f"time (local),v1 [kV],p0 (kW)\n{A},11.22,1234500\n{B},10.978,-2000\n",
        f"time,v1,p0\n,V120,kW\n{A},122.4,1234500\n{B},119.76,-2000\n",
        f"time,v1,p0\n,,\n,V120,kW\n{A},122.4,1234500\ntime,v1,p0\n,v120,kw\n{B},119.76,-2000\n",
        f"time,name,value\n{B},p0,-2\n{A},v1,1.02\n{B},v1,0.998\n{A},p0,1234.5\n",
        f"Tag,Timestamp,Value,Unit,Quality\nv1,{A},11220,V,Good\nv1,{B},0.998,,192\n"
        f"p0,{A},1234.5,MW,\np0,{B},-2000,kw,OK\n",
    ],
)
def test_ordinary_ways_to_save_give_the_same_readings(read, text):
    frame = read(text, grid=toy_grid()).frame
    assert_allclose(frame, VALUES, rtol=1e-14)
    assert list(frame.index) == [pd.Timestamp(time) for time in TIMES]
    assert (frame.index.name, list(frame)) == ("time", ["v1", "p0"])


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_excel_and_parquet(tmp_path, suffix, long):
    expected = pd.DataFrame(VALUES, pd.DatetimeIndex(TIMES, name="time"), ["v1", "p0"])
    frame = expected.melt(var_name="name", ignore_index=False) if long else expected
    path = tmp_path / f"meters.{suffix}"
    if suffix == "parquet":
        frame.to_parquet(path)
    else:
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["feeder 7"]}).to_excel(book, sheet_name="Cover")
            frame.to_excel(book, sheet_name="Data", startrow=3, startcol=2)
    pd.testing.assert_frame_equal(
        read_readings(path, SENSORS).frame, expected, check_index_type=False
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-13T13:15", B),
        ("2024/3/13 13:15", B),
        ("13.03.2024 13:15", B),
        ("01.02.24 13:15", "2024-02-01 13:15:00"),
        ("3/13/2024 1:15:00 PM", B),
        ("3/13/24 12:00 AM", A),
        ("13-Mar-24 13:15:00.5", f"{B}.500000"),
        ("Wed, March 13th, 2024 1:15 pm", B),
        ("2024-03-12 24:00", A),
        ("2024-03-13T13:15:00Z", f"{B}+00:00"),
        ("13/03/2024 13:15 -0500", f"{B}-05:00"),
        ("2024-03-13 13:15 Europe/Berlin", f"{B}+01:00"),
        ("17", "17"),
        ("peak", "peak"),
    ],
)
def test_spellings_of_time(read, text, expected):
    assert str(read(f"time;v1\n{text};1.0\n").frame.index[0]) == expected


def test_the_order_of_day_and_month_comes_from_the_whole_file(read, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 1)
    early = "time,v1\n" + "01/02/2024,1.0\n" * 300
    assert read(early + "13/02/2024,1.0\n").frame.index[0].month == 2
    assert read(early + "01/13/2024,1.0\n").frame.index[0].month == 1
    assert read(early, dayfirst=True).frame.index[0].month == 2


def test_a_short_row_far_down_loses_and_repeats_nothing(read, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 1)
    readings = read("time,v1,p0\n" + "".join(f"{k},1.0,{k}\n" for k in range(500)) + "500,1.0")
    assert_array_equal(readings.frame["p0"], [*range(500), NAN])
    assert "row 502" in readings.notes[1]


def test_offsets_stay_as_written(read):
    times = ["2024-10-27 02:30:00+02:00", "2024-10-27 02:30:00+01:00"]
    for text in ("time,v1\n{},1.0\n{},1.1\n", "time,name,value\n{},v1,1.0\n{},v1,1.1\n"):
        assert [str(time) for time in read(text.format(*times)).frame.index] == times


def test_what_is_missing_is_told(read):
    readings = read(
        f"time,v1\n{A},Bad\n{B},\n{B},I/O Timeout\n{A},Bad\n{A},#DIV/0!\n{A},inf\n{A},0\n"
    )
    assert_array_equal(readings.frame["v1"], [NAN] * 6 + [0])
    notes = " ".join(readings.notes)
    for part in ("2 × 'Bad'", "1 × 'I/O Timeout'", "missing: 1.", "twice", "no readings: p0"):
        assert part in notes


def test_bad_quality_is_missing_and_a_second_reading_is_told(read):
    readings = read(
        f"time,name,value,quality\n{A},v1,0,Bad\n{A},p0,1.0,good\n"
        f"{B},v1,1.0,good\n{B},p0,2,good\n{B},p0,4,good\n"
    )
    assert_array_equal(readings.frame, [[NAN, 1], [1, 3]])
    assert "1 × 'Bad'" in readings.notes[0]
    assert "1 × 'p0'" in readings.notes[1]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"Title\ntime,v1,p0\n\n{A},1.0o2,1\n{B},1.0,l.5\n", ["row 4", "'1.0o2'", "row 5", "'p0'"]),
        (f"time,v11,p0\n{A},1,1\n", ["'v11'", "nearest is 'v1'"]),
        (f"time,name,value\n{A},p00,1\n", ["'p00'", "nearest is 'p0'"]),
        (f"time,v1,V1\n{A},1,1\n", ["2 columns", "'v1'"]),
        ("time,v1\n01/02/2024,1\n", ["row 2", "'01/02/2024'", "--dayfirst"]),
        ("time,v1\n13/02/2024,1\n02/13/2024,1\n", ["row 3", "'02/13/2024'"]),
        (f"time,v1\n{A},1\n2024-02-30,1\n,1\n{B}Z,1\n", ["row 3", "row 4", "row 5"]),
        (f"time;v1\n{A};1,002\n", ["row 2", "1.002 or 1002"]),
        (f"time;v1\n{A};0.99\n{A};0.98\n{B};0,97\n", ["row 4", "decimal mark"]),
        (f"time,v1,p0\n{A},1,02,3\n", ["row 2", "more cells"]),
        (f"time,name,value\n{A},,1\n", ["row 2", "no name"]),
        (f"time,name,value,unit\n{A},v1,1,kW\n", ["'v1'", "'kW'"]),
        (f"time,name,value,quality\n{A},v1,1,0\n", ["'0'", "good and bad"]),
        (f"{A},1,2\n", ["header must be"]),
        ("time,v1\n", ["no readings"]),
        (f'time,name,value,quality\n{A},v1,1,"good\n{B},v1,1,good\n', ["row 2", "quote"]),
        (f'time,name,value\n{A},"v1,1\n{B},v1,1\n', ["row 2", "quote"]),
        ("", ["empty"]),
        ("time,v1\n1,1\n".encode("utf-16")[:-1], ["UTF-8"]),
    ],
)
def test_faults_are_located(read, text, parts):
    with pytest.raises(ReadingError) as caught:
        read(text)
    assert str(caught.value).splitlines()[0].count("meters.csv") == 1
    for part in parts:
        assert part in str(caught.value)


@pytest.mark.parametrize("name", ["cut.xlsx", "cut.parquet", "absent.csv"])
def test_a_damaged_or_absent_file_is_named(tmp_path, name):
    if name.startswith("cut"):
        (tmp_path / name).write_bytes(b"PK\x03\x04PAR1")
    with pytest.raises(ReadingError, match=name):
        read_readings(tmp_path / name, SENSORS)


def test_a_workbook_that_unzips_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXCEL_UNZIPPED_BYTES", limits.Limit(1000, "bytes", ""))
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    with pytest.raises(LimitError, match="2,000"):
        read_readings(tmp_path / "big.xlsx", SENSORS)


def autumn(seed):
    """Local quarter-hours across the night when clocks go back, with a gap in the repeated hour."""
    zoned = pd.date_range("2024-10-26", periods=400, freq="15min", tz="Europe/Berlin", name="time")
    values = np.random.default_rng(seed).normal(size=(400, 2))
    values[105, 0] = NAN
    return pd.DataFrame(values, zoned.tz_localize(None), ["v1", "p0"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("shape", ["wide", "by time", "by sensor"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_add_up_to_the_file_with_its_repeated_hour(
    tmp_path, monkeypatch, suffix, shape, seed
):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(tables, "_BLOCK_CELLS", 3 * (70 + seed))
    for name, size in {"_RUN": 150, "_PAGE": 10, "_PAGES_AT_ONCE": 3}.items():
        monkeypatch.setattr(ordering, name, size)
    frame = expected = autumn(seed)
    if shape != "wide":
        frame = expected.melt(var_name="name", ignore_index=False)
        order = np.arange(800).reshape(2, -1).T.ravel() if shape == "by time" else np.arange(800)
        frame = frame.iloc[order].dropna()
    write_table(frame, tmp_path / f"r.{suffix}")
    blocks = list(iter_readings(tmp_path / f"r.{suffix}", SENSORS, rows=90))
    assert [len(block.frame) for block in blocks] == [90, 90, 90, 90, 40]
    assert sorted(block.done for block in blocks) == [block.done for block in blocks]
    joined = pd.concat(block.frame for block in blocks)
    pd.testing.assert_frame_equal(joined, expected, check_exact=True, check_freq=False)


def test_follow_answers_each_line_before_reading_the_next():
    lines = f"Live feed\nTime;p0;v1\n{A};1,5;Bad\n\nt2;2,5;1,0o2\nt3;1\nt4;3;0,99\n"
    stream = Trickle(lines.encode())
    notes = []
    rows = iter(streamed(stream, SENSORS, notes=notes))
    time, values = next(rows)
    assert stream.getvalue()[stream.tell() :].startswith(b"\nt2")
    assert str(time) == A
    assert_array_equal(
        [values, *(v for _, v in rows)], [[NAN, 1.5], [NAN, 2.5], [NAN, NAN], [0.99, 3]]
    )
    assert all(
        part in "".join(notes) for part in ["'Bad'", "row 5, column 'v1'", "row 6: it has 2"]
    )


@pytest.mark.parametrize("second", ["time,p0,v1", "Time,v1,p0 [kW]", "time,v1,q0", "v1,time,p0"])
def test_joined_files_must_have_the_same_columns(read, second):
    text = "time,v1,p0\n1,1.02,1234.5\n{}\n2,0.998,-2\n".format
    same = text("\ufeffTime, V1,p0")
    assert_array_equal(read(same).frame, VALUES)
    assert_array_equal([values for _, values in streamed(same, SENSORS)], VALUES)
    for reader in (read, lambda text: list(streamed(text, SENSORS))):
        with pytest.raises(ReadingError, match="row 3: a second header"):
            reader(text(second))


@pytest.mark.parametrize("first", [",,kW", ",,"])
def test_a_later_row_of_other_units_is_refused(read, first):
    text = f"time,v1,p0\n{first}\n{A},1.02,1234\ntime,v1,p0\n,,W\n{B},0.998,-2000\n"
    for reader in (read, lambda text: list(streamed(text, SENSORS))):
        with pytest.raises(ReadingError, match="row 5: column 'p0' changes its unit to W"):
            reader(text)


def test_a_mistyped_unit_is_named_and_does_not_hide_its_row(read):
    text = f"time,v1,p0\n,p.unit,kW\n{A},1.02,1234\n"
    for reader in (read, lambda text: list(streamed(text, SENSORS))):
        with pytest.raises(ReadingError, match=r"'v1': unit 'p\.unit'"):
            reader(text)


@pytest.mark.parametrize(
    "title", ["Feeder 33, exported May 5, 2025", "Interval,15,900", "Date,2025-05-05,Time,12:00"]
)
def test_follow_skips_a_title_with_commas_and_outvotes_a_stray_decimal_point(title):
    lines = [title, "time;v1;p0", "0;Bad;-9999.0"]
    stream = "\n".join([*lines, "1;1,02;2,5", "2;0,99;1,234"])
    found = [values for _, values in streamed(stream, SENSORS)]
    assert_array_equal(found, [[NAN, -9999], [1.02, 2.5], [0.99, 1.234]])


@pytest.mark.parametrize("gap", ["", "inf", "NaN", "1e999"])
def test_follow_tells_once_of_a_gap(gap):
    notes = []
    stream = f"time,v1,p0\n1,1,2\n2,{gap},2\n3,{gap},2\n"
    found = [values for _, values in streamed(stream, SENSORS, notes=notes)]
    assert_array_equal(found, [[1, 2], [NAN, 2], [NAN, 2]])
    assert len(notes) == 1 and "missing" in notes[0]


def test_follow_refuses_a_foreign_header_at_its_first_numbers():
    stream = Trickle(b"when,a,b\n1,1.0,2.5\nnot read\n")
    with pytest.raises(ReadingError, match="header must be"):
        next(iter(streamed(stream, SENSORS)))
    assert stream.read() == b"not read\n"


def test_follow_tells_once_of_a_column_with_no_name():
    notes = []
    list(streamed("time,v1,,p0,\n1,1,7,2,\n2,1,7,2,\n", SENSORS, notes=notes))
    assert notes == ["Standard input: These columns were not used: number 3."]


def test_follow_takes_units_from_the_header():
    stream = "time,v1 [V120],p0\n,,kW\n1,126,500\n"
    ((_, values),) = streamed(stream, SENSORS)
    assert_allclose(values, [1.05, 0.5])


@pytest.mark.parametrize(
    "index", [pd.DatetimeIndex(TIMES, tz="CET"), pd.RangeIndex(5, 7, name="time")]
)
def test_parquet_times_in_pandas_index(tmp_path, index):
    pd.DataFrame(VALUES, index, ["v1", "p0"]).to_parquet(tmp_path / "r.parquet")
    assert list(read_readings(tmp_path / "r.parquet", SENSORS).frame.index) == list(index)


def test_follow_refuses_an_unknown_column():
    with pytest.raises(ReadingError, match="nearest is 'v1'"):
        next(iter(streamed("time,v11,p0\n", SENSORS)))


@pytest.mark.parametrize("seconds", [0, 1])
def test_readings_stamped_seconds_apart_get_a_note(tmp_path, seconds):
    sensors = [Sensor(f"v{k}", "v", "bus", k, 0.002) for k in range(3)]
    rows = [f"2024-03-13 00:{m}:0{k * seconds},v{k},1.0" for m in (15, 30) for k in range(3)]
    (tmp_path / "long.csv").write_text("\n".join(["time,name,value", *rows]))
    notes = read_readings(tmp_path / "long.csv", sensors).notes
    assert [note[:16] for note in notes] == ["6 of 6 snapshots"] * seconds


def test_a_file_of_another_kind_gets_a_short_answer(read):
    with pytest.raises(ReadingError, match="The header must be") as caught:
        read("a,b,c,d\n1,2,3,4\n")
    assert len(caught.value.problems) == 2
