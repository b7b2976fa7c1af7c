"""A validation, against estimates with a column taken out by hand."""

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.errors import OptionError, ReadingError, SensorError
from gridinv.io.sensors import sensor_table
from gridinv.validation import blanked, blanking, pooled
from gridinv.validation.voltmeters import Voltmeters
from tests.toy import toy_grid, toy_sensors


def recorded(snapshots, seed):
    sensors = sensor_table(toy_sensors())
    return gridinv.simulate(toy_grid(), sensors, snapshots=snapshots, seed=seed).readings


@pytest.fixture(scope="module")
def days():
    return recorded(192, 1), recorded(480, 2)


def row_of(table, sensor):
    return table[table.sensors == sensor].iloc[0]


def test_a_row_is_what_an_estimate_without_that_meter_gives(toy_model, days):
    readings, history = days
    table = gridinv.validate(toy_model, readings, history=history)
    result = toy_model.estimate(readings.drop(columns="v5"))
    error, std = result.expected["v5"] - readings["v5"], result.expected_std["v5"]
    row = row_of(table, "v5")
    assert row.snapshots == 192 and table.attrs["notes"] == ()
    assert row.error_pu == pytest.approx(np.sqrt((error**2).mean()), rel=1e-3)
    assert row.bias_pu == pytest.approx(error.mean(), abs=1e-6)
    assert row.coverage == pytest.approx((error.abs() <= 2 * std).mean())
    total = pooled(table)
    assert total["coverage"] > 0.9 and total["regression_pu"] > 0.001  # the meters' noise


def test_frozen_absent_and_wild_readings_are_left_out_and_outliers_are_not(toy_model, days):
    readings = days[0].copy()
    place = readings.columns.get_loc("v5")
    readings.iloc[10:40, place] = readings.iloc[9, place]
    readings.iloc[50:55, place], readings.iloc[60, place] = np.nan, 7.0
    readings.iloc[70, place] += 0.1
    row = blanked(toy_model, readings, [["v5"]], days[1]).loc["v5"]
    assert row.snapshots == 192 - 36
    assert [row.error_pu, row.regression_pu] == pytest.approx([0.1 / 156**0.5] * 2, rel=0.1)


def test_neither_method_sees_the_blanked_meter(toy_model, days):
    readings, history = days
    moved = readings.assign(v5=readings["v5"] + 0.02)
    before, after = (blanked(toy_model, r, [["v5", "v4"]], history) for r in (readings, moved))
    assert (after.bias_pu - before.bias_pu).tolist() == pytest.approx([-0.02, 0], abs=1e-9)
    assert after.regression_pu.tolist() == pytest.approx([0.02, before.regression_pu["v4"]], 0.05)


def test_what_was_sampled_grouped_or_missing_is_said(toy_model, days, monkeypatch):
    monkeypatch.setattr(blanking, "_MOST_ROWS", 100)
    monkeypatch.setattr(blanking, "_MOST_PASSES", 2)
    table = gridinv.validate(toy_model, days[0].assign(v5=np.nan))
    notes = " ".join(table.attrs["notes"])
    for words in ("100 of the 192", "blanked together", "no sound reading", "the other half"):
        assert words in notes
    assert set(table.snapshots) == {0, 100} and np.isnan(row_of(table, "v5").error_pu)
    assert table.regression_pu.count() == len(table) - 1


def test_readings_that_are_in_the_history_get_a_warning(toy_model, days):
    with pytest.warns(UserWarning, match="30 of the 30 snapshots are in the history too"):
        gridinv.validate(toy_model, days[1][:30], history=days[1])


def test_one_snapshot_is_enough_for_all_but_the_regression(toy_model, days):
    table = gridinv.validate(toy_model, days[0][:1])
    assert table.error_pu.notna().all() and table.regression_pu.isna().all()


def test_bad_input_is_named(toy_model, days):
    with pytest.raises(SensorError, match="'v9' cannot be blanked"):
        blanked(toy_model, days[0], [["v9"]])
    with pytest.raises(ReadingError, match="No voltmeter has a sound reading"):
        gridinv.validate(toy_model, days[0].drop(columns=days[0].filter(regex="^v")))
    with pytest.raises(OptionError, match="not a validation"):
        gridinv.plot.validation(pd.DataFrame())


def test_neighbours_are_not_blanked_together():
    net = gridinv.load_grid("ieee123")
    meters = Voltmeters(gridinv.train(net, "ami", method="wls").params)
    groups = meters.apart(list(meters.channels), 8)
    assert sorted(bus for group in groups for bus in group) == sorted(meters.channels)
    ends = [{net.nodes[k].bus for k in branch.nodes} for branch in net.branches]
    assert not any(len(pair & set(group)) > 1 for pair in ends for group in groups)
