"""Readings with their own times, intervals and words, against hand calculations and pandas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gridinv.errors import GridinvError, SensorError
from gridinv.io.parsing import tables
from gridinv.io.readings import iter_readings, read_readings
from gridinv.io.sensors import read_sensors, sensor_table
from gridinv.readings.align import align
from gridinv.readings.record import joined
from gridinv.readings.timing import fill, ordering, resample
from tests.toy import toy_grid

COLUMNS = ["name", "measurement_type", "element_type", "element", "std_dev", "unit", "interval"]
TABLE = pd.DataFrame(
    [
        ("v", "v", "bus", 1, 0.001, "", ""),
        ("p", "p", "load", 1, 1.0, "kW", ""),
        ("q", "q", "load", 1, 1.0, "kvar", ""),
        ("e", "p", "load", 3, 0.5, "kWh", "30min"),
        ("tie", "position", "switch", "4-6", None, "", ""),
        ("tap", "position", "tap", "RG", None, "", ""),
    ],
    columns=COLUMNS,
)
GRID = toy_grid()
SENSORS = read_sensors(TABLE, GRID)
START = pd.Timestamp("2025-03-03")
NAN = np.nan


def at(minutes):
    return START + pd.to_timedelta(minutes, unit="min")


def long(*rows):
    return pd.DataFrame([(at(m), *rest) for m, *rest in rows], columns=["time", "name", "value"])


def own(frame, every=None, sensors=SENSORS):
    """The values in the sensors' own units, their doubts, and the record."""
    found = align(frame, sensors, GRID, every=every)
    names, doubt = [s.name for s in sensors], found.added_std
    values = pd.DataFrame(found.values / [s.scale for s in sensors], found.time, names)
    return values, pd.DataFrame(0.0 if doubt is None else doubt, found.time, names), found


def scada(times, seed=0):
    walk = np.random.default_rng(seed).normal(size=(len(times), 3)).cumsum(0)
    return pd.DataFrame([1, 300, 100] + walk * [0.001, 5, 5], times.rename("time"), list("vpq"))


def melted(frame):
    return frame.melt(var_name="name", ignore_index=False).dropna().reset_index()


def test_an_energy_is_a_mean_power_and_its_sensor_reads_back():
    assert SENSORS[3].scale == pytest.approx(2e-3) and SENSORS[3].std_dev == pytest.approx(1e-3)
    assert read_sensors(sensor_table(SENSORS), GRID) == SENSORS
    assert read_sensors(TABLE[4:].drop(columns="std_dev"), GRID) == SENSORS[4:]
    frame = pd.DataFrame({"e [Wh]": [1500.0]}, [START])
    assert align(frame, SENSORS).values[0, 3] == pytest.approx(0.003)


@pytest.mark.parametrize(
    ("row", "cells", "words"),
    [
        (3, {"interval": ""}, "is an energy"),
        (3, {"interval": "30"}, "with its unit"),
        (3, {"unit": "kvarh"}, "does not suit"),
        (3, {"cumulative": "maybe"}, "yes or no"),
        (1, {"cumulative": "yes"}, "counts energy"),
        (4, {"interval": "1min"}, "has no interval"),
    ],
)
def test_a_wrong_interval_is_refused(row, cells, words):
    with pytest.raises(SensorError, match=words):
        read_sensors(TABLE[row : row + 1].assign(**cells), GRID)


@pytest.mark.parametrize("every", ["1min", "15min"])
def test_stamps_seconds_apart_are_one_snapshot(every):
    exact = scada(pd.date_range(START, periods=20, freq=every))
    frame = melted(exact)
    frame["time"] += pd.to_timedelta(np.random.default_rng(1).uniform(-9, 14, len(frame)), "s")
    values, _, found = own(frame.sample(frac=1, random_state=0), every)
    assert list(values.index) == list(exact.index) and found.added_std is found.held is None
    assert_allclose(values[list("vpq")], exact)
    assert f"--every {every}" in own(frame)[2].notes[0]


@pytest.mark.parametrize("step", ["10s", "1min"])
def test_a_snapshot_is_the_mean_over_the_interval_that_ends_then(step):
    frame = scada(pd.date_range(START, at(60), freq=step))
    values, _, found = own(frame, "15min")
    means = frame.resample("15min", closed="right", label="right").mean()
    assert_allclose(values[list("vpq")], means)
    assert found.added_std is None


def test_angles_are_averaged_across_their_cut():
    sensors = [replace(SENSORS[0], measurement_type="va")]
    values = own(long((1, "v", 179.0), (2, "v", -177.0)), "5min", sensors)[0]
    assert values.v.tolist() == [-179]


def test_a_held_value_is_as_doubtful_as_it_is_wrong():
    truth = scada(pd.date_range(START, periods=3000, freq="1min"))
    values, doubt, found = own(truth.assign(p=truth.p[::10]), "1min")
    assert_allclose(values.p, truth.p[::10].reindex(truth.index).ffill(), rtol=1e-12)
    assert_array_equal(found.held[:, 1], np.arange(3000) % 10 > 0)
    by_age = doubt.p[1000:].to_numpy().reshape(-1, 10).mean(0)
    assert_allclose(by_age, 5 * np.sqrt(np.arange(10)), rtol=0.2)


def test_a_silent_meter_ends_up_missing_and_a_position_never():
    frame = scada(pd.date_range(START, periods=96, freq="15min")).assign(tie=NAN)
    frame.iloc[20:, 1], frame.iloc[0, 3] = NAN, 1
    values, doubt, _ = own(frame, "15min")
    assert np.all(np.diff(doubt.p[19:30]) > 0) and np.isnan(values.p.iloc[-1])
    assert (values.tie == 1).all() and not doubt.tie.any()


@pytest.mark.parametrize("every", [None, "10min"])
def test_an_energy_informs_every_snapshot_inside_its_interval(every):
    frame = scada(at(np.arange(10, 91, 10))).assign(e=[NAN, NAN, 50, NAN, NAN, 150, NAN, NAN, 60])
    values, doubt, found = own(frame, every)
    assert_allclose(values.e, np.repeat([50, 150, 60], 3))
    assert (doubt.e > 0).all() and doubt.e.iloc[3] > doubt.e.iloc[6] and not doubt.p.any()
    assert found.held[:, 3].tolist() == [False, True, True] * 3


def test_energies_that_fill_a_snapshot_have_no_doubt():
    frame = long(*[(m + 0.05, "e", m) for m in (30, 60, 90, 120)])
    for every, expected in {"30min": [30, 60, 90, 120], "1h": [45, 105]}.items():
        values, _, found = own(frame, every)
        assert_allclose(values.e, expected)
        assert found.added_std is None


@pytest.mark.parametrize("every", [None, "30min"])
@pytest.mark.parametrize("cumulative", [True, None])
@pytest.mark.parametrize("end", [100_000, 65_536])
def test_a_register_is_differenced_through_a_roll_over_and_a_gap(every, cumulative, end):
    sensors = [SENSORS[0], replace(SENSORS[3], cumulative=cumulative)]
    counts = (end - 130 + np.cumsum([0, 40, 60, 50, 70, 30, 20, 10.0])) % end
    counts[4] = NAN
    frame = pd.DataFrame({"v": 1.0, "e": counts}, at(30 * np.arange(8)))
    values, doubt, found = own(frame, every, sensors)
    assert_allclose(values.e, [NAN, 40, 60, 50, 50, 50, 20, 10])
    assert (doubt.e > 0).tolist() == [k in (4, 5) for k in range(8)]
    assert any("registers: e" in note for note in found.notes) == (cumulative is None)


def test_a_reset_is_no_energy_and_a_morning_ramp_is_no_register():
    frame = pd.DataFrame({"e": [43_000, 43_050, 5, 45.0]}, at(30 * np.arange(4)))
    values, _, found = own(frame, None, [replace(SENSORS[3], cumulative=True)])
    assert_allclose(values.e, [NAN, 50, NAN, 40])
    assert "e (1)" in found.notes[0]
    ramp = pd.DataFrame({"e": np.linspace(20, 150, 14)}, at(30 * np.arange(14)))
    assert_allclose(own(ramp, None, SENSORS[3:4])[0], ramp)


@pytest.mark.parametrize("every", [None, "15min"])
@pytest.mark.parametrize("source", ["frame", "file"])
def test_positions_are_words_and_hold_from_their_change(tmp_path, every, source):
    rows = [(m, "v", 1.0 + m / 1e4) for m in (0, 15, 30, 45)]
    moves = [(0, "tie", " open"), (0, "tap", "-3"), (15.6, "tie", "Closed"), (44, "tie", "TRIPPED")]
    frame = long(*rows, *moves).sort_values("time")
    if source == "file":
        frame.to_csv(tmp_path / "r.csv", index=False)
        values = read_readings(tmp_path / "r.csv", SENSORS, every=every).frame
    else:
        values = own(frame, every)[0]
    assert values.tie.tolist() == [0, 0, 1, 0] and values.tap.tolist() == [-3] * 4


def test_words_in_a_wide_table_newest_first(tmp_path):
    frame = pd.DataFrame({"v": 1.0, "tie": [None, "ON", None, False], "p": "ON"}, at([3, 2, 1, 0]))
    frame.to_csv(tmp_path / "r.csv")
    blocks = [block.frame for block in iter_readings(tmp_path / "r.csv", SENSORS, rows=1)]
    for values in (own(frame)[0], pd.concat(blocks)):
        assert values.tie.tolist() == [1, 1, 0, 0] and values.p.isna().all()


def test_only_the_readings_after_a_move_make_the_mean():
    rows = [(m, "v", 1.0 if m < 10 else 1.02) for m in range(1, 16)]
    values = own(long(*rows, (1, "tap", 0), (9.5, "tap", 3)), "15min")[0]
    assert values[["v", "tap"]].to_numpy().tolist() == [[1.02, 3]]


def autumn(step):
    return pd.date_range("2025-10-25 22:00", "2025-10-26 06:00", freq=step, tz="Europe/Berlin")


@pytest.mark.parametrize("order", ["by time", "by sensor", "newest first"])
@pytest.mark.parametrize("timezone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("step", ["5min", "1h"])
def test_the_hour_that_clocks_repeat_is_not_averaged_with_itself(tmp_path, order, timezone, step):
    exact = scada(autumn(step))
    frame = melted(exact)
    if order != "by sensor":
        frame = frame.sort_values("time", ascending=order == "by time")
    frame.assign(time=frame.time.dt.tz_localize(None)).to_csv(tmp_path / "r.csv", index=False)
    found = read_readings(tmp_path / "r.csv", SENSORS[:3], every="1h", timezone=timezone).frame
    means = exact.resample("1h", closed="right", label="right").mean()
    assert list(found.index) == list(means.index if timezone else means.index.tz_localize(None))
    assert_allclose(found, means)


@pytest.mark.parametrize("every", [None, "30min"])
@pytest.mark.parametrize("local", [False, True])
def test_files_in_different_zones_meet(tmp_path, every, local):
    exact = scada(autumn("30min"))
    exact.tz_localize(None).to_csv(tmp_path / "a.csv") if local else exact.to_csv(
        tmp_path / "a.csv"
    )
    energies = pd.DataFrame({"e": 50 + 9 * np.sin(np.arange(len(exact)))}, exact.index)
    energies.tz_convert("UTC").to_csv(tmp_path / "b.csv")
    if local:
        with pytest.raises(GridinvError, match="--timezone"):
            read_readings(tmp_path, SENSORS[:4], every=every)
    zone = "Europe/Berlin" if local else None
    found = read_readings(tmp_path, SENSORS[:4], every=every, timezone=zone).frame
    assert list(found.index) == list(exact.index)
    assert_allclose(found, exact.join(energies))


def test_round_times_are_those_of_the_local_clock_and_a_wild_date_is_a_gap():
    times = pd.DatetimeIndex(["1999-01-01 10:20", "2025-01-01 10:20"], tz="Asia/Kolkata")
    values, _, found = own(scada(times), "1h")
    assert [str(time)[11:] for time in values.index] == ["11:00:00+05:30"] * 2
    assert "no snapshots, between 1999" in found.notes[0]


@pytest.mark.parametrize(
    ("index", "every", "words"),
    [
        ([0, 1], "1min", "needs dates"),
        (at([0, 1]), 15, "its unit"),
        (at([0, 1]), "-1h", "its unit"),
    ],
)
def test_every_needs_dates_and_a_span(index, every, words):
    with pytest.raises(GridinvError, match=words):
        own(pd.DataFrame({"v": [1.0, 1.1]}, index), every)


@pytest.mark.parametrize("every", [None, "5min", "20min", "1h"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_file_in_blocks_is_the_whole_table(tmp_path, monkeypatch, every, shuffled):
    rng = np.random.default_rng(2)
    wide = scada(pd.date_range(START, periods=1200, freq="5min"))
    wide["e"] = pd.Series(5e4 + rng.uniform(9, 90, 200).cumsum(), wide.index[::6]).round(2)
    wide["tap"] = pd.Series(rng.integers(-3, 3, 24), wide.index[::50])
    frame = melted(wide.drop(wide.index[500:540])).sample(frac=0.9, random_state=0)
    if every:
        frame["time"] += pd.to_timedelta(rng.integers(-5, 20, len(frame)), "s")
    frame = frame if shuffled else frame.sort_values("time")
    frame.to_parquet(tmp_path / "r.parquet", index=False)
    values, doubt, whole = own(frame, every)
    sizes = {
        tables: {"_BLOCK_CELLS": 900},
        ordering: {"_RUN": 700, "_PAGE": 50, "_PAGES_AT_ONCE": 8},
        resample: {"_STEP_REPORTS": 170, "_STEP_ROWS": (37, 37)},
        fill: {"_STEP_VALUES": 500},
    }
    for module, own_sizes in sizes.items():
        for name, size in own_sizes.items():
            monkeypatch.setattr(module, name, size)
    blocks = iter_readings(tmp_path / "r.parquet", SENSORS, rows=70, every=every)
    found = joined([block.own for block in blocks])
    assert list(found.time) == list(values.index)
    assert_allclose(found.values, values)
    assert_allclose(found.added_std, doubt, atol=1e-9)
    assert_array_equal(found.held, whole.held)
