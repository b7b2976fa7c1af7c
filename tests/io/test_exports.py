"""Meter exports with no sensor table, in every layout, from files, DataFrames and streams."""

import io
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gridinv.errors import GridinvError
from gridinv.io.readings import read_readings, survey_export
from gridinv.readings.times import seconds
from tests.io.streams import streamed

HALF = pd.Timedelta("30min")
ZONES = ["Europe/Berlin", "Europe/London", "America/Los_Angeles", "Australia/Sydney"]
CHANNELS = ["Import (kWh)", "Export (kWh)", "Import (kvarh)", "Average voltage (V)"]
NAMES = [f"{meter}.{kind}" for meter in ("h1", "h2") for kind in "vpq"]


def recorded(rng, zone, change):
    """Two local days of half hours around a clock change, a row for each meter and interval."""
    days = pd.date_range("2024-01-01", "2024-12-31", tz=zone)
    day = days[np.flatnonzero(np.diff(days.asi8) != 86_400 * 10**9)[change]].date()
    first, last = (pd.Timestamp(day + pd.Timedelta(days=k)) for k in (0, 2))
    starts = pd.date_range(first, last, freq=HALF, tz=zone, inclusive="left")
    rows = pd.DataFrame(product(starts, ["h1", "h2"]), columns=["start", "Meter"])
    net = rng.normal(0.3, 0.6, len(rows)).round(3)
    values = [net.clip(0), (-net).clip(0) + 0.0, rng.uniform(0.1, 0.3, len(rows)).round(3)]
    values.append(rng.normal(236, 2, len(rows)).round(2))
    expected = np.stack([values[3], net, values[2]], 1).reshape(len(starts), -1)
    return rows.assign(**dict(zip(CHANNELS, values, strict=True))), starts + HALF, expected


def local(times, form="%Y-%m-%d %H:%M"):
    return times.dt.strftime(form)


def shown(times):
    return times.dt.tz_localize(None)


# Each gives the time columns for the intervals' starts, and the options that they need besides.
STAMPS = {
    "start": lambda t: ({"Interval start": local(t)}, {}),
    "end": lambda t: ({"Period ending": local(t + HALF, "%d.%m.%Y %H:%M")}, {}),
    "end on the start's clock": lambda t: ({"Timestamp": local(shown(t) + HALF)}, {}),
    "start by option": lambda t: ({"Timestamp": local(t)}, {"stamps": "start"}),
    "from and to": lambda t: ({"From": local(t), "To": local(t + HALF)}, {}),
    "date, start and last minute": lambda t: (
        {
            "Date": local(t, "%m/%d/%Y"),
            "Start time": local(t, "%H:%M"),
            "End time": local(shown(t) + HALF * 29 / 30, "%H:%M"),
        },
        {"dayfirst": False},
    ),
    "range": lambda t: ({"Time": local(t) + " - " + local(t + HALF, "%H:%M")}, {}),
    "two-digit year": lambda t: ({"Start": local(t, "%y-%m-%d %H:%M")}, {"yearfirst": True}),
    "compact": lambda t: ({"Start": local(t, "%Y%m%d%H%M")}, {}),
    "zone in the header": lambda t: ({"Start (UTC)": local(t.dt.tz_convert("UTC"))}, {}),
    "offset": lambda t: ({"End": local(t + HALF, "%Y-%m-%dT%H:%M%z")}, {}),
    "abbreviation": lambda t: ({"Start": local(t, "%Y-%m-%d %H:%M %Z")}, {}),
    "zone after the time": lambda t: ({"End": local(t + HALF) + f" {t.dt.tz}"}, {}),
    "zone in a column": lambda t: ({"Start": local(t), "Time zone": local(t, "%Z")}, {}),
    "settlement period": lambda t: (
        {"Date": local(t, "%Y-%m-%d"), "Settlement period": (t - t.dt.normalize()) // HALF + 1},
        {},
    ),
}


def by_channel(table, names=CHANNELS):
    keys = [column for column in table if column not in CHANNELS]
    rows = table.rename(columns=dict(zip(CHANNELS, names, strict=True)))
    rows = rows.melt(keys, var_name="Channel", value_name="Value", ignore_index=False)
    return rows.sort_index(kind="stable")


def with_units(table):
    rows = by_channel(table, ["Delivered", "Received", "R+", "U"])
    return rows.assign(UOM=np.tile(["kWh", "KWH", "kVArh", "V"], len(table)))


def by_tariff(table):
    """A tariff's column is empty outside its hours."""
    peak, taken = table.index // 2 % 3 == 0, table[CHANNELS[0]]
    tariffs = {"Peak import (kWh)": taken.where(peak), "Off-peak import (kWh)": taken.mask(peak)}
    return table.drop(columns=CHANNELS[0]).assign(**tariffs)


def wide(table):
    keys = [column for column in table if column not in (*CHANNELS, "Meter")]
    meters = [own[CHANNELS].add_prefix(f"{meter} ") for meter, own in table.groupby("Meter")]
    return pd.concat([own.reset_index(drop=True) for own in (table[keys][::2], *meters)], axis=1)


LAYOUTS = {
    "a column a channel": lambda table: table,
    "a row a channel": by_channel,
    "a column of units": with_units,
    "OBIS": lambda table: by_channel(table, ["1-0:1.29.0", "1-0:2.29.0", "3.29.0", "12.24.0"]),
    "tariffs": by_tariff,
    "wide": wide,
}


def agree(tmp_path, table, ends, expected, live=True, **options):
    text, path = table.to_csv(index=False), tmp_path / "export.csv"
    path.write_text(text)
    frame = pd.read_csv(path, dtype=dict.fromkeys(["Channel"], str))
    sensors = survey_export(frame if live else path, nominal_v=230, **options).sensors
    assert [(s.name, s.interval) for s in sensors] == [(name, 1800) for name in NAMES]
    found = [read_readings(source, sensors, **options).own for source in (path, frame)[: 1 + live]]
    assert all(own.added_std is None for own in found)
    found = [(own.time, own.values) for own in found]
    if live:  # the night of the change arrives line by line, and the rest in blocks
        stream = Bursts(text.encode())
        times, values = zip(*streamed(stream, sensors, **options), strict=True)
        found.append((pd.Index(times), values))
    for times, values in found:
        assert seconds(times).tolist() == seconds(ends).tolist()
        assert_allclose(values, expected, atol=1e-12)


class Bursts(io.BytesIO):
    def read1(self, size=-1):
        share = self.tell() / len(self.getbuffer())
        return self.readline() if share < 0.08 else self.read(len(self.getbuffer()) // 3)


@pytest.mark.parametrize("seed", range(2 * len(STAMPS)))
def test_every_layout_stamp_and_zone_gives_the_same_snapshots(tmp_path, seed):
    rng = np.random.default_rng(seed)
    zone, stamps = rng.choice(ZONES), list(STAMPS.values())[seed // 2]
    rows, ends, expected = recorded(rng, str(zone), seed % 2)
    times, options = stamps(rows.start)
    table = rows.drop(columns="start").assign(**times)
    options |= {"timezone": str(zone), "every": [None, "30min"][rng.integers(2)]}
    agree(tmp_path, list(LAYOUTS.values())[seed * 7 // 6 % 6](table), ends, expected, **options)
    order = [table.sort_values("Meter", kind="stable"), table[::-1]][rng.integers(2)]
    agree(tmp_path, order, ends, expected, live=False, **options)


@pytest.mark.parametrize("change", [0, 1])
@pytest.mark.parametrize("headers", ["numbers", "starts", "ends"])
def test_a_row_a_day(tmp_path, headers, change):
    rows, ends, expected = recorded(np.random.default_rng(0), "Europe/Berlin", change)
    rows = by_channel(rows).reset_index(drop=True).assign(Date=lambda own: own.start.dt.date)
    slot = (rows.start - rows.start.dt.normalize()) // HALF + 1
    if headers != "numbers":  # the repeated hour has its columns twice, in their place
        minute = rows.start.dt.hour * 60 + rows.start.dt.minute
        again = pd.concat([shown(rows.start), rows.Meter, rows.Channel], axis=1).duplicated()
        slot = minute.mask(again, 150 + minute / 1000)
        names = {s: m + 30 * (headers == "ends") for s, m in zip(slot, minute, strict=True)}
    table = rows.assign(slot=slot).pivot(
        index=["Date", "Meter", "Channel"], columns="slot", values="Value"
    )
    if headers != "numbers":
        table.columns = [f"{names[s] // 60:02}:{names[s] % 60:02}" for s in table.columns]
    agree(tmp_path, table.reset_index(), ends, expected, timezone="Europe/Berlin")


@pytest.fixture
def read(tmp_path):
    def read(*lines, **options):
        (path := tmp_path / "export.csv").write_text("\n".join(lines))
        sensors = survey_export(path, nominal_v=230, **options).sensors
        return read_readings(path, sensors, **options)

    return read


def rows_of(*cells):
    return [f"h1,2024-07-01 {10 + k}:00,{own}" for k, own in enumerate(cells)]


NAN = np.nan


@pytest.mark.parametrize(
    ("channels", "cells", "expected"),
    [
        ("Import (kWh),Export (kWh)", ["8,0", "0,-3", "1,"], [8, -3, NAN]),
        ("Import (kWh),Export (kWh)", ["8,", ",3", "1,Bad"], [8, -3, NAN]),
        ("Import (k Wh),Export (Wh)", ["8,0", "1,3000", ",0"], [8, -2, NAN]),
        ("kWh Del,kWh Rec,Net kWh,Max demand (kW),Cost", ["8,0,8,9,1", "0,3,-3,9,1"], [8, -3]),
        ("1.29.0,1.29.1,1.29.2,2.29.0", ["8,8,0,0", "2,0,2,3"], [8, -1]),
        ("Import T1 (kWh),Import T2 (kWh)", ["8,0", "0,2", "0,"], [8, 2, NAN]),
        ("Consumption (kWh),Controlled load (kWh),Generation (kWh)", ["8,2,1", "1,0,3"], [9, -2]),
        ("Energy (kWh),Demand (kW)", ["8,7", "2,7"], [8, 2]),
        ("A+ (kWh),A- (kWh),Estimated", ["8,0,0", "0,3,1", "0,2,N"], [8, NAN, -2]),
        ("Import kWh,Import status,Export kWh", ["8,A,0", "1,E,3"], [8, NAN]),
        ("Usage (kWh),Read type,Notes", ["8,Actual,", "1,Estimated,x"], [8, NAN]),
        ("Value (kWh),Valid", ["8,1", "1,0"], [8, NAN]),
        ("ACTIVEIMPORTKWH,ACTIVEEXPORTKWH,MAXDEMAND (kW)", ["8,0,9", "0,3,9"], [8, -3]),
        ("Received from the grid (kWh),Delivered to grid (kWh)", ["8,0", "0,3"], [8, -3]),
        ("kWh bought,kWh sold,Multiplier", ["8,0,1", "0,3,1.0"], [8, -3]),
    ],
)
def test_the_channels_of_a_meter_make_one_power(read, channels, cells, expected):
    assert_allclose(read(f"Meter,Time,{channels}", *rows_of(*cells)).frame["h1.p"], expected)


@pytest.mark.parametrize(
    "header", ["STARTTIME", "startdatetime", "INTERVALSTART", "Half hour commencing", "validfrom"]
)
def test_a_start_is_known_however_its_header_is_spelt(read, header):
    found = read(f"Meter,{header},kWh,AVGVOLTAGE", *rows_of("8,230", "2,231")).frame
    assert found["h1.v"].to_dict() == {
        pd.Timestamp("2024-07-01 11:00"): 230,
        pd.Timestamp("2024-07-01 12:00"): 231,
    }


@pytest.mark.parametrize(
    ("channels", "cells"),
    [
        ("Transformer,kWh,V", ["T1,8,230", "T1,-3,231"]),
        ("Kind,Import (kWh),Export (kWh),V", ["Solar,8,0,230", "Solar,0,3,231"]),
    ],
)
def test_a_column_that_describes_the_meter_is_no_channel(read, channels, cells):
    found = read(f"Meter,Time,{channels}", *rows_of(*cells)).frame
    assert found.to_dict("list") == {"h1.v": [230, 231], "h1.p": [8, -3]}


def test_a_saved_index_and_a_row_of_units(read):
    rows = (f"{k},{row}" for k, row in enumerate(rows_of("8,230", "-3,231")))
    found = read(",Meter,Time,Net,Voltage", ",,,kWh,V", *rows).frame
    assert found.to_dict("list") == {"h1.v": [230, 231], "h1.p": [8, -3]}


def test_registers_are_netted_though_their_net_passes_zero(read):
    steps = np.random.default_rng(0).normal(0, 0.7, 13).round(2)
    counts = zip(5 + steps.clip(0).cumsum(), 4.5 - steps.clip(max=0).cumsum(), strict=True)
    found = read("Meter,Time,1.8.0,2.8.0", *rows_of(*(f"{a:.2f},{b:.2f}" for a, b in counts)))
    assert_allclose(found.frame["h1.p"], [NAN, *steps[1:]], atol=1e-5)


@pytest.mark.parametrize(
    ("lines", "words", "remedy"),
    [
        (["Meter,Time,Usage", *rows_of(8, 2)], "unit of 'Usage'", {"columns": {"usage": "kWh"}}),
        (["Meter,Time,kWh", *rows_of(8)], "--interval", {"interval": "1h"}),
        (
            ["Meter,Time,Levering (kWh),Teruglevering (kWh)", *rows_of("8,0", "0,3")],
            "the same thing",
            {"columns": {"Teruglevering (kWh)": "export kWh"}},
        ),
        (
            ["Meter,Time,Import (kWh),Peak import (kWh)", *rows_of("8,8", "2,0")],
            "may include the other",
            {"columns": {"Peak import (kWh)": "ignore"}},
        ),
        (
            ["Meter,Time,Kind,kWh", *rows_of("X,8", "X,0"), *rows_of("Y,0", "Y,3")],
            "'Kind' may tell apart",
            {"columns": {"Kind": "channel", "X": "import", "Y": "export"}},
        ),
        (
            ["Meter,Time,Channel,kWh", *rows_of("1,8", "1,0"), *rows_of("2,0", "2,3")],
            "which is import and which export",
            {"columns": {"1": "import kWh", "2": "export kWh"}},
        ),
        (
            ["Meter,Time,kWh,CT ratio", *rows_of("8,40", "2,40")],
            "may or may not include it",
            {"columns": {"CT ratio": "ignore"}},
        ),
        (
            ["Meter,Time,kWh,Status", *rows_of("8,0", "2,0")],
            "good in some systems",
            {"columns": {"Status": "invalid"}},
        ),
        (
            ["Meter,Time,kWh", "h1,24-07-01 10:00,8", "h1,24-07-01 11:00,2"],
            "--yearfirst",
            {"yearfirst": True},
        ),
        (
            ["Meter,Time (CET),kWh", *rows_of(8, 2)],
            "summer time",
            {"columns": {"Time (CET)": "time UTC+1"}},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(read, lines, words, remedy):
    with pytest.raises(GridinvError, match=words):
        read(*lines, timezone="UTC")
    assert read(*lines, timezone="UTC", **remedy).frame["h1.p"].iloc[0] == 8


@pytest.mark.parametrize(("step", "hours"), [("15min", 0.25), ("1h", 1)])
def test_an_export_of_other_intervals_than_the_sensors_is_not_misread(step, hours):
    def export(step):
        times = pd.date_range("2024-07-01", periods=8, freq=step)
        return pd.DataFrame({"Meter": "h1", "Time": times, "Import (kWh)": [1, 2] * 4})

    sensors = survey_export(export("30min")).sensors
    with pytest.raises(GridinvError, match=f"energies {step} apart, and an interval of 30min"):
        read_readings(export(step), sensors)
    found = read_readings(export(step), sensors, interval=step).aligned
    assert_allclose(1000 * found.values[:, 0], np.tile([1, 2], 4) / hours)


def test_nem12(read):
    def day(date, value, flag="A"):
        return f"300,{date},{','.join([str(value)] * 48)},{flag},,,20240703120000,"

    lines = ["100,NEM12,202407031200,MDP,RETAIL", "200,h1,E1E2B1,1,E1,N1,99,kWh,30,"]
    lines += [day(20240701, 0.5), day(20240702, 0.7, "V"), "400,1,46,A,,", "400,47,48,S14,32,"]
    for suffix, unit, value in (("E2", "WH", 250), ("B1", "KWH", 1)):
        lines += [
            f"200,h1,E1E2B1,2,{suffix},N2,99,{unit},30,",
            day(20240701, value),
            day(20240702, value),
        ]
    found = read(*lines, "900", timezone="UTC").frame["h1.p"]
    assert str(found.index[0]) == "2024-06-30 14:30:00+00:00"
    assert_allclose(found, [-0.25] * 48 + [-0.05] * 46 + [NAN] * 2)
    with pytest.raises(GridinvError, match="row 3: this day does not have 48 values"):
        read(*lines[:2], lines[2].replace("0.5,", "", 9), *lines[3:])
