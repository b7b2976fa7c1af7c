"""Readings with the flaws of a real historian."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from gridinv import Result
from gridinv.errors import ReadingError
from tests.estimator.trials import apart, trial, with_gaps


@pytest.fixture
def model(ieee123_model):
    return ieee123_model


@pytest.fixture
def day(model):
    return trial(model, "none", 96, step=1).readings.copy()


def reasons(result, sensor):
    return result.rejected.query("sensor == @sensor")["reason"].value_counts().to_dict()


@pytest.mark.slow
def test_gaps_widen_the_error_bars_and_keep_them_honest(model):
    clean = trial(model, "none", 300)
    gapped = replace(clean, values=with_gaps(clean.readings, 0.2).to_numpy())
    whole, result = model.estimate(clean.readings), model.estimate(gapped.readings)
    assert gapped.score(result).vm_pu <= 1.3 * gapped.informed.vm_pu
    assert all(90 <= share <= 99 for share in gapped.covered(result)), gapped.covered(result)
    assert result.vm_std_pu.mean(axis=None) > 1.05 * whole.vm_std_pu.mean(axis=None)
    assert result.va_std_degree.mean(axis=None) > 1.05 * whole.va_std_degree.mean(axis=None)
    assert (result.status == "ok").mean() > 0.98


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_with_most_readings_missing_the_error_bars_still_cover_the_truth(model, share):
    own = trial(model, "none", 100)
    assert min(own.covered(model.estimate(with_gaps(own.readings, share)))) >= 88


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("nothing", [np.nan, np.inf])
def test_a_snapshot_with_no_readings_fails_alone(model, day, nothing, smooth):
    day.iloc[5] = nothing
    result = model.estimate(day, smooth=smooth)
    assert np.flatnonzero(result.status == "failed").tolist() == [5]
    for table in (result.vm_pu, result.va_std_degree, result.p_mw, result.branch_p_mw):
        assert table.iloc[5].isna().all() and table.iloc[[4, 6]].notna().all(axis=None)
    assert pd.isna(result.domain.iloc[5])


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("count", [1, 96])
def test_no_readings_at_all_fail(model, day, count, smooth):
    result = model.estimate(day.iloc[:count] * np.nan, smooth=smooth)
    assert set(result.status) == {"failed"}
    assert result.rejected.empty and result.changes.empty
    assert result.losses_mw.isna().all(axis=None)


def test_a_column_left_out_is_a_gap_and_is_noted(model, day):
    result = model.estimate(day.drop(columns="v_48"))
    assert result.vm_pu.equals(model.estimate(day.assign(v_48=np.nan)).vm_pu)
    assert "'v_48'" in " ".join(result.notes)


def test_a_gross_error_is_named_and_does_little_harm(model):
    own, rng = trial(model, "none", 400), np.random.default_rng(0)
    culprits = rng.choice(["v_18", "v_48", "v_51", "v_60", "v_66", "v_83", "v_95"], 400)
    error = (own.readings.columns.to_numpy() == culprits[:, None]) * rng.choice([-1, 1], (400, 1))
    result = model.estimate(own.readings + 20 * 0.002 * error)
    rejected = result.rejected.set_index(["time", "sensor"])
    named = rejected.reindex(list(zip(own.readings.index, culprits, strict=True)))
    assert named["reason"].notna().mean() >= 0.95
    assert (named["value"] - named["expected"]).abs().median() == pytest.approx(0.04, abs=0.002)
    assert (result.status == "corrected").mean() >= 0.95
    assert (result.solver == "robust wls").mean() >= 0.95
    assert own.score(result).vm_pu <= 1.3 * own.score(model.estimate(own.readings)).vm_pu


def test_a_bad_meter_is_told_from_a_moved_switch_when_both_happen(model):
    readings = trial(model, "transfer", 60).readings.copy()
    readings.iloc[::2, readings.columns.get_loc("v_48")] += 0.04
    result = model.estimate(readings)
    assert set(result.domain) == {"151-300 closed, 60-160 open"}
    assert reasons(result, "v_48") == {"disagrees with the other readings": 30}


def test_clean_readings_are_kept(model):
    result = model.estimate(trial(model, "none", 1000).readings)
    assert result.rejected["time"].nunique() <= 10 and result.notes == ()


@pytest.mark.parametrize("value", [-9999, 1e30, -1e300, 65535])
@pytest.mark.parametrize("sensor", ["v_48", "p_13-18"])
def test_a_sentinel_value_is_rejected(model, day, sensor, value):
    day.loc[day.index[9], sensor] = value
    result = model.estimate(day)
    assert result.status.iloc[9] != "ok" and sum(reasons(result, sensor).values()) == 1
    assert apart(result, model.estimate(day.mask(day == value))).max() < 0.01


def test_a_frozen_meter_is_rejected_from_its_first_repeat(model, day):
    day.loc[day.index[40:], "p_13-18"] = day["p_13-18"].iloc[40]
    result = model.estimate(day)
    assert reasons(result, "p_13-18") == {"frozen": 55}
    assert (result.status.iloc[41:] == "corrected").mean() > 0.95


@pytest.mark.parametrize(
    ("sensor", "factor", "words"),
    [
        ("p_13-18", 1000, "1,000 times too large"),
        ("q_149-1", 1000, "1,000 times too large"),
        ("v_48", 1000, "1,000 times too large"),
        ("p_149-1", 0.001, "1,000 times too small"),
        ("p_149-1", -1, "sign flipped"),
        ("p_152-52", -1, "sign flipped"),
        ("q_135-35", -1, "sign flipped"),
    ],
)
def test_a_column_in_the_wrong_unit_or_sign_is_named_as_such(model, day, sensor, factor, words):
    result = model.estimate(day.assign(**{sensor: day[sensor] * factor}))
    assert any(repr(sensor) in note and words in note for note in result.notes), result.notes
    assert sum(reasons(result, sensor).values()) == len(day)
    assert apart(result, model.estimate(day.drop(columns=sensor))).max() < 0.01


def test_a_flipped_sign_that_solar_could_explain_is_still_noted(model, day):
    day["p_76-86"] *= -1
    assert any("'p_76-86'" in note and "sign" in note for note in model.estimate(day).notes)


def test_real_reverse_flow_is_not_called_a_flipped_sign(model):
    readings = trial(model, "solar", 1000).readings
    result = model.estimate(readings[readings["p_149-1"] < 0])
    assert len(result) > 20 and (result.status == "ok").mean() > 0.95


@pytest.mark.parametrize(("factor", "words"), [(1000, "kW"), (-1, "sign")])
def test_a_whole_file_in_the_wrong_unit_or_sign_is_named_and_not_trusted(model, day, factor, words):
    day[day.filter(regex="^[pq]_").columns] *= factor
    result = model.estimate(day)
    assert words in " ".join(result.notes) and set(result.status) == {"suspect"}


@pytest.mark.parametrize(("sensor", "status"), [("v_149", "corrected"), ("v_11", "ok")])
def test_a_voltmeter_near_zero_is_rejected_only_if_one_behind_it_shows_supply(
    model, day, sensor, status
):
    day.loc[day.index[10:20], sensor] = np.linspace(0.002, 0.004, 10)
    result = model.estimate(day)
    assert set(result.status.iloc[10:20]) == {status}
    empty = result.vm_pu[int(sensor[2:])].isna().sum()
    assert (reasons(result, sensor), empty) in (({"reads no voltage": 10}, 0), ({}, 10))
    assert len(result.outages) == (status == "ok") == bool(empty)


@pytest.mark.parametrize("value", [0, 0.09])
def test_a_meter_fixed_at_nothing_among_live_ones_is_absent(model, day, value):
    day.loc[day.index[10:20], "v_11"] = value
    result = model.estimate(day)
    assert set(result.status.iloc[10:20]) == {"corrected"}
    assert reasons(result, "v_11") == {"meter absent": 10}


def test_voltmeters_fixed_at_zero_are_absent_if_their_loads_still_draw(model, day):
    day.loc[day.index[10:20], ["v_48", "v_51"]] = 0
    result = model.estimate(day)
    assert set(result.status.iloc[10:20]) == {"corrected"} and result.outages.empty


@pytest.mark.parametrize("value", [0, 1.01234])
def test_a_meter_that_is_absent_or_frozen_throughout_is_said_once(model, day, value):
    day["v_11"] = value
    day.loc[day.index[30], "v_48"] += 0.05
    result, tracker = model.estimate(day), model.tracker()
    assert np.flatnonzero(result.status != "ok").tolist() == [30]
    assert sum("'v_11'" in note for note in result.notes) == 1
    assert sum(reasons(result, "v_11").values()) >= 95
    live = [tracker.update(time, row).status for time, row in day.iloc[:32].iterrows()]
    assert live[20:] == result.status.iloc[20:32].tolist()


def test_many_sensors_away_for_long_give_the_answers_of_gaps(model, day):
    day.iloc[:60, 3:12] = np.nan
    by_gaps = model.estimate(day.iloc[20:60])  # too few snapshots for a model of their own
    off = apart(by_gaps, Result(*cut(model.estimate(day), slice(20, 60))))
    assert np.median(off) < 0.001 and off.max() < 0.5


def cut(result, rows):
    return result.estimate.take(rows), result.time[rows]


def test_rows_of_exact_zeros_are_no_estimate_and_no_outage(model, day):
    day.iloc[30:34] = 0
    result = model.estimate(day)
    assert set(result.status.iloc[30:34]) == {"failed"} and result.outages.empty


def test_readings_given_to_the_wrong_sensors_are_seldom_ok(model, day):
    swapped = day.rename(columns={"p_149-1": "p_76-86", "p_76-86": "p_149-1"})
    assert (model.estimate(swapped).status == "ok").mean() < 0.25


def test_no_rows_are_refused(model, day):
    with pytest.raises(ReadingError, match="no readings"):
        model.estimate(day.iloc[:0])
