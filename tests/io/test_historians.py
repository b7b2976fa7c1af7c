"""Times and statuses as historians export them, from a file, a DataFrame and a stream."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gridinv.errors import GridinvError
from gridinv.io.readings import read_readings
from gridinv.io.sensors import read_sensors
from gridinv.readings.align import OneRow
from gridinv.readings.times import seconds
from tests.io.streams import streamed
from tests.toy import toy_grid

NAN = np.nan
HEADER = "name,measurement_type,element_type,element,std_dev,unit,interval"
HEAD, SHOP, TIE = "head,v,bus,1,0.002,,", "shop,p,load,1,0.1,kW,", "tie,position,switch,4-6,,{},"


def sensors_of(*rows):
    return read_sensors(pd.read_csv(io.StringIO("\n".join([HEADER, *rows]))), toy_grid())


@pytest.fixture(params=["file", "frame", "stream"])
def read(request, tmp_path):
    def read(text, sensors=None, **options):
        sensors = sensors or sensors_of(HEAD, SHOP)
        if request.param == "stream":
            rows = list(streamed(io.BytesIO(text.encode()), sensors, **options))
            return pd.DataFrame([values for _, values in rows], [time for time, _ in rows])
        (path := tmp_path / "r.csv").write_text(text)
        source = path if request.param == "file" else pd.read_csv(path)
        return read_readings(source, sensors, **options).frame

    return read


def utc(frame):
    return [f"{time:%d %H:%M}" for time in pd.to_datetime(seconds(frame.index), unit="s")]


@pytest.mark.parametrize(
    ("header", "time", "zone"),
    [
        ("Time (UTC)", "2024-07-01 10:00", "Europe/Berlin"),
        ("timestamp_utc", "2024-07-01 10:00", "Europe/Berlin"),
        ("Time [GMT-5]", "2024-07-01 05:00", "Europe/Berlin"),
        ("Time (AEST)", "2024-07-01 20:00", None),
        ("Time (Europe/London)", "2024-07-01 11:00", "UTC"),
        ("Time (CET/CEST)", "2024-07-01 12:00", "Europe/Berlin"),
        ("Time (local),Time (UTC)", "2024-07-01 12:00,2024-07-01 10:00", None),
        ("Time,UTC offset", "2024-07-01 12:00,2", None),
        ("Time,TZ", "2024-07-01 12:00,Europe/Berlin", "UTC"),
        ("Time", "1 Jul 2024 3:00 AM PDT", None),
        ("Time", "2024-07-01 15:30 IST", "Asia/Kolkata"),
        ("Time", "2024-07-01 18:00 CST", "Asia/Shanghai"),
    ],
)
def test_the_files_own_zone_wins(read, header, time, zone):
    assert utc(read(f"{header},head\n{time},1.0\n", timezone=zone)) == ["01 10:00"]


@pytest.mark.parametrize(
    ("dates", "first"),
    [
        (["24-07-01", "24-07-02"], "2024-07-01"),
        (["24/07/31", "24/08/01", "24/08/02"], "2024-07-31"),
        (["24-07-01", "25-07-01"], "2001-07-24"),
        (["13/03/24", "13/03/24"], "2024-03-13"),
        (["03/12/24", "03/13/24"], "2024-03-12"),
    ],
)
def test_the_days_show_where_a_year_of_two_digits_is(read, dates, first):
    found = read("time,head\n" + "".join(f"{date} 1{k}:00,1.0\n" for k, date in enumerate(dates)))
    assert seconds(found.index)[0] == pd.Timestamp(f"{first} 10:00").timestamp()


@pytest.mark.parametrize(
    "header", [",head,,shop", "Time,head,Time,shop", "head time,head,shop time,shop"]
)
def test_each_tag_has_its_own_time_column(read, header):
    day = "2024-07-01"
    rows = f"{day} 10:00,1.01,{day} 10:15,4\n{day} 10:15,1.02,{day} 10:45,6\n{day} 10:30,1.03,,\n"
    found = read(f"{header}\n{rows}")
    assert utc(found) == ["01 10:00", "01 10:15", "01 10:30", "01 10:45"]
    assert_allclose(found, [[1.01, NAN], [1.02, 4], [1.03, NAN], [NAN, 6]])


@pytest.mark.parametrize(
    "text",
    [
        "time,name,direction,value\n1,shop,Import,8\n1,shop,Export,0\n2,shop,Import,0\n2,shop,Export,3",
        "time,name,Kind,value\n1,shop,Delivered,8\n2,shop,Received,3",
        "time,name,value\n1,shop_import,8\n1,shop_export,0\n2,shop_import,1\n2,shop_export,4",
        "time,shop peak import,shop off-peak import,shop export [W]\n1,5,3,0\n2,0,0,3000",
        "time,name,value\n1,Import shop,8\n1,Export shop,0\n2,Import shop,1\n2,Export shop,4",
        "time,name,measurement_type,value\n1,shop,p,8\n2,shop,p,-3",
    ],
)
def test_a_sensors_directions_are_netted_and_its_tariffs_added(read, text):
    assert_allclose(read(text).iloc[:, 1], [8, -3])


@pytest.mark.parametrize("names", [("shop import", "shop export"), ("shop_T1", "shop_T2")])
def test_two_sensors_for_the_parts_of_one_meter_are_refused(names):
    with pytest.raises(GridinvError, match="one row in their place, named 'shop'"):
        sensors_of(*(SHOP.replace("shop", name) for name in names))
    assert len(sensors_of(SHOP.replace("shop", "main"), SHOP.replace("shop", "check"))) == 2


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("Validation status", "Valid Invalid Estimated"),
        ("IsValid", "1 0 0"),
        ("Substituted", "False True True"),
        ("Origin", "Actual Estimated Substituted"),
    ],
)
def test_validity_flags(read, header, flags):
    rows = (f"{k},shop,{8 + k},{flag}\n{k},head,1.0,\n" for k, flag in enumerate(flags.split()))
    assert_allclose(read(f"time,name,value,{header}\n{''.join(rows)}").iloc[:, 1], [8, NAN, NAN])


@pytest.mark.parametrize(
    ("unit", "reports"), [("", "1 2 2 1"), ("DPI", "1 2 on off"), ("", "0 1 1 0")]
)
def test_a_double_point_is_1_for_open_and_2_for_closed(read, unit, reports):
    text = "time,head,tie\n" + "".join(f"{k},1.0,{own}\n" for k, own in enumerate(reports.split()))
    assert read(text, sensors_of(HEAD, TIE.format(unit))).iloc[:, 1].tolist() == [0, 1, 1, 0]


def test_a_day_that_ends_in_00_00_under_its_own_date(read):
    rows = "".join(f"2024-07-01,{time},1.0\n" for time in ("23:00", "23:30", "00:00"))
    found = read(f"Date,Time,head\n{rows}2024-07-02,00:30,1.0\n")
    assert utc(found) == ["01 23:00", "01 23:30", "02 00:00", "02 00:30"]


def test_a_double_point_that_shows_itself_late_is_an_error_and_not_a_move():
    row = OneRow(sensors_of(HEAD, TIE.format("")), None)
    assert row({"tie": 1}, watch=True)[0][1] == 1
    with pytest.raises(GridinvError, match="DPI if 1 is open"):
        row({"tie": 2}, watch=True)
    declared = OneRow(sensors_of(HEAD, TIE.format("double point")), None)
    assert_allclose([declared([1.0, k])[0][1] for k in range(4)], [NAN, 0, 1, NAN])


@pytest.mark.parametrize(("every", "zone"), [("1D", "Europe/Berlin"), ("6h", None)])
@pytest.mark.parametrize("first", ["2024-03-29", "2024-10-25"])
def test_long_spans_keep_to_the_local_clock(read, every, first, zone):
    times = pd.date_range(f"{first} 00:30", periods=90, freq="h", tz="Europe/Berlin", name="time")
    shop = pd.Series(np.random.default_rng(0).uniform(4, 9, 90), times, name="shop")
    means = shop.groupby(times.tz_localize(None).ceil(every)).mean().tz_localize("Europe/Berlin")
    found = read(shop.to_csv(), every=every, timezone=zone)
    assert seconds(found.index).tolist() == seconds(means.index).tolist()
    assert_allclose(found.iloc[:, 1], means)
