"""Tables as spreadsheets and historians save them, in files, streams and DataFrames."""

import bz2
import datetime as dt
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from gridinv.checks.inputs import salvage_readings
from gridinv.errors import ReadingError
from gridinv.io.parsing import tables
from gridinv.io.readings import iter_readings, read_readings
from gridinv.io.sensors import read_sensors
from gridinv.physics.sensors import Sensor
from gridinv.readings.align import align
from gridinv.readings.times import seconds
from tests.io.streams import streamed
from tests.toy import toy_grid

NAN = np.nan
SENSORS = (Sensor("Süd", "v", "bus", 1, 0.002), Sensor("p0", "p", "line", 0, 0.01, "from"))
A, B = "2024-03-13 00:00:00", "2024-03-13 13:15:00"
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}


def from_file(tmp_path, text):
    (tmp_path / "r.csv").write_text(text, encoding="utf-8")
    frame = read_readings(tmp_path / "r.csv", SENSORS).frame
    return frame.index, frame.to_numpy()


def from_stream(tmp_path, text):
    times, values = zip(*streamed(io.BytesIO(text.encode()), SENSORS), strict=True)
    return pd.Index(times), values


def from_frame(tmp_path, text):
    aligned = align(pd.read_csv(io.StringIO(text)), SENSORS)
    return aligned.time, aligned.values


def from_checked_frame(tmp_path, text):
    frame, faults = pd.read_csv(io.StringIO(text)), []
    found = salvage_readings(frame, SENSORS, [], toy_grid(), faults)
    assert faults == []
    return found.time, found.values


def since_1970(*times):
    return [dt.datetime.fromisoformat(time + "Z").timestamp() for time in times]


@pytest.mark.parametrize("read", [from_file, from_stream, from_frame, from_checked_frame])
@pytest.mark.parametrize(
    "text",
    [
        f'time,Süd,"p0\n[kW]"\n{A},1.02,\n{B},,500\n',
        f'"time\n(local)","Süd\n[%]","p0\n\n[MW]"\n{A},102,\n{B},,0.5\n',
        f"IsoDatetime,Süd,p0,\n{A},1.02,,\n{B},,0.5,\n",
        f",Süd,p0\n{A},1.02,\n{B},,0.5\n",
        f",read_time,Süd,p0\n0,{A},1.02,\n1,{B},,0.5\n",
        "Date,Time,Süd,p0\n12/03/2024,24:00,1.02,\n13/03/2024,13:15,,0.5\n",
        "time,Süd,p0\n13-Mar-24 12:00 AM,1.02,\n13-Mar-24 1:15 PM,,0.5\n",
        f"time,Süd,Süd_quality,p0 [kW],p0 (Status)\n{A},1.02,Good,7,Bad\n{B},9,24,500,192\n",
        f"time,QC p0,QC süd,Süd,p0\n{A},bad,,1.02,7\n{B},ok,stale,9,0.5\n",
        f"time,Süd,Quality,p0,Quality\n{A},1.02,Good,7,Bad\n{B},9,Bad,0.5,Good\n",
        f"time,Quality,Süd,Quality,p0\n{A},Good,1.02,Bad,7\n{B},Bad,9,Good,0.5\n",
    ],
)
def test_every_reader_gives_the_same_snapshots(tmp_path, read, text):
    times, values = read(tmp_path, text)
    assert_allclose(values, [[1.02, NAN], [NAN, 0.5]])
    assert seconds(times).tolist() == since_1970(A, B)


@pytest.mark.parametrize("read", [from_file, from_stream])
def test_a_header_of_many_lines_under_a_title_with_a_stray_quote(tmp_path, read):
    header = 'time,"Süd' + "\n" * 2 * tables.TITLE_ROWS + '[%]",p0\n'
    _, values = read(tmp_path, f'"Feeder 7\n{header}{A},102,3\n')
    assert_allclose(values, [[1.02, 3]])


def test_a_dated_frame_does_not_take_its_times_from_a_column_that_mentions_time():
    frame = pd.DataFrame({"run_time": [5], "p0": [1.0]}, pd.DatetimeIndex([A]))
    assert align(frame, SENSORS, skip_unknown=True).time[0] == pd.Timestamp(A)


@pytest.mark.parametrize("end", ["", "Ende\r\n"])  # a short row takes the slower parser
@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_encodings_and_compression(tmp_path, monkeypatch, encoding, packer, end):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 1)
    rows = "".join(f"{k}\t1,02\t1\xa0{k:03},5\r\n" for k in range(300))
    path = tmp_path / f"r.txt{packer}"
    path.write_bytes(PACKERS[packer](f"Größen\r\ntime\tSüd\tp0\r\n{rows}{end}".encode(encoding)))
    blocks = list(iter_readings(tmp_path, SENSORS, rows=100))
    assert_array_equal(pd.concat(b.frame for b in blocks), [[1.02, 1000.5 + k] for k in range(300)])
    assert 0 < blocks[0].done <= blocks[1].done <= blocks[2].done == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_sensor_table_as_excel_saves_it(tmp_path, encoding):
    text = "name;measurement_type;element_type;element;std_dev\nSüd;v;bus;1;0,002\n"
    (tmp_path / "s.csv").write_text(text, encoding=encoding)
    assert read_sensors(tmp_path / "s.csv", toy_grid()) == SENSORS[:1]


def test_an_archive_that_was_cut_off_is_refused(tmp_path):
    text = "time,p0\n" + "".join(f"{k},{k}\n" for k in range(200_000))
    (tmp_path / "r.csv.gz").write_bytes(gzip.compress(text.encode(), 1)[:-100])
    with pytest.raises(ReadingError, match=r"r\.csv\.gz cannot be read"):
        read_readings(tmp_path / "r.csv.gz", SENSORS)


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
@pytest.mark.parametrize("shown", ["h:mm", "[h]:mm"])
def test_excels_24_00_is_the_end_of_the_day(tmp_path, epoch, shown):
    book = openpyxl.Workbook()
    book.epoch, sheet = epoch, book.active
    sheet.append(["Date", "Time", "p0"])
    for day, share in ((12, 1), (13, 13.25 / 24)):
        sheet.append([dt.date(2024, 3, day), share, 1.0])
        sheet.cell(sheet.max_row, 2).number_format = shown
    book.save(path := tmp_path / "r.xlsx")
    assert list(map(str, read_readings(path, SENSORS).frame.index)) == [A, B]
    assert seconds(align(pd.read_excel(path), SENSORS).time).tolist() == since_1970(A, B)


@pytest.mark.parametrize("place", ["unnamed index", "index", "column"])
def test_a_parquet_period_is_its_start(tmp_path, place):
    name = None if place == "unnamed index" else "time"
    frame = pd.DataFrame({"p0": 1.0}, pd.PeriodIndex([A, B], freq="15min", name=name))
    (frame.reset_index() if place == "column" else frame).to_parquet(tmp_path / "r.parquet")
    assert list(map(str, read_readings(tmp_path / "r.parquet", SENSORS).frame.index)) == [A, B]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.DatetimeIndex([A, B]).as_unit("s"), since_1970(A, B)),
        (pd.DatetimeIndex([B], tz="Europe/Berlin"), since_1970("2024-03-13 12:15")),
        (pd.PeriodIndex([A, B], freq="15min"), since_1970(A, B)),
        (pd.to_timedelta([0, 1.5], unit="min"), [0, 90]),
        (pd.DatetimeIndex([A, None]), None),
        (pd.Index(["01/02/2024"]), None),
        (pd.Index(["peak"]), None),
        (pd.RangeIndex(3), None),
    ],
)
def test_seconds(index, expected):
    found = seconds(index)
    assert (found if found is None else found.tolist()) == expected
