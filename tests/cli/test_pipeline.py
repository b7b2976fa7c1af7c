import numpy as np
import pandas as pd
import pytest

from gridinv.errors import ReadingError
from gridinv.pipeline import estimate_file
from gridinv.summary import briefly


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("rows", [35, 70, 101])
def test_blocks_give_what_the_whole_table_gives(tmp_path, toy_model, toy_day, rows, smooth):
    readings = toy_day.readings.copy()
    readings.iloc[99:107, 4] = readings.iloc[99, 4]  # frozen across the end of a block
    readings.iloc[30] = np.nan
    readings.to_parquet(tmp_path / "in.parquet")
    whole = toy_model.estimate(readings, smooth=smooth)
    totals = estimate_file(
        toy_model, tmp_path / "in.parquet", tmp_path / "out.parquet", rows=rows, smooth=smooth
    )
    written = pd.read_parquet(tmp_path / "out.parquet")
    apart = 3e-4 if smooth else 1e-5  # smoothing learns from each block how often things move
    np.testing.assert_allclose(written.vm_pu, whole.vm_pu.to_numpy().ravel(), atol=apart)
    assert list(written.status[::7]) == list(whole.status)
    assert totals.statuses == whole.status.value_counts().to_dict()
    assert (totals.snapshots, totals.rejected["v5", "frozen"]) == (192, 7)
    low, high = (whole.vm_pu + sign * whole.vm_std_pu for sign in (2, -2))
    assert (totals.lowest.time, totals.lowest.node) == low.stack().idxmin()
    assert totals.highest.surely == pytest.approx(high.max(axis=None), abs=3 * apart)
    moves = [table[table.kind == "switch"].iloc[:, :5] for table in (totals.changes, whole.changes)]
    assert moves[0].to_numpy().tolist() == moves[1].to_numpy().tolist() != []


def test_a_meter_frozen_at_a_round_value_stays_frozen_in_later_blocks(tmp_path, toy_model, toy_day):
    readings = toy_day.readings.round(4)
    readings.iloc[20:, 4] = 1.0
    readings.to_parquet(tmp_path / "in.parquet")
    totals = estimate_file(toy_model, tmp_path / "in.parquet", None, rows=35)
    assert totals.rejected["v5", "frozen"] == 192 - 21


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("rows", [50, None])
@pytest.mark.parametrize("clock", ["plain", "going back", "with offsets", "seconds"])
def test_changes_follow_time_in_a_file_that_is_newest_first(
    tmp_path, toy_model, toy_day, clock, rows
):
    autumn = pd.date_range("2025-10-26", periods=192, freq="15min", tz="Europe/Berlin", name="time")
    time = {
        "plain": toy_day.readings.index,
        "going back": autumn.tz_localize(None),
        "with offsets": autumn,
        "seconds": pd.Index(900 * np.arange(192), name="time"),
    }[clock]
    toy_day.readings.set_axis(time)[::-1].to_csv(tmp_path / "in.csv")
    changes = estimate_file(toy_model, tmp_path / "in.csv", None, rows=rows).changes
    tie = changes[changes.name == "4-6"]
    assert (list(tie.time), list(tie.after)) == ([time[70]], ["closed"])


def test_a_faulty_column_is_noted_once(tmp_path, toy_model, toy_day):
    toy_day.readings.assign(p0=lambda r: 1000 * r.p0).drop(columns="v6").to_csv(tmp_path / "in.csv")
    notes = estimate_file(toy_model, tmp_path / "in.csv", None, rows=50).notes
    assert [sum(name in note for note in notes) for name in ("p0", "v6")] == [1, 1]
    assert not any("not throughout" in note for note in notes)


def test_a_fault_that_starts_late_is_told_with_its_times(tmp_path, toy_model, toy_day):
    readings, time = toy_day.readings.copy(), toy_day.readings.index
    readings.loc[time[100] :, "p0"] *= 1000
    readings.to_csv(tmp_path / "in.csv")
    (note,) = estimate_file(toy_model, tmp_path / "in.csv", None, rows=50).notes
    assert f"between {time[100]} and {time[-1]}" in note and "'p0'" in note
    readings.iloc[100:, :5] *= 1000
    readings.to_csv(tmp_path / "in.csv")
    totals = estimate_file(toy_model, tmp_path / "in.csv", None, rows=50)
    assert totals.statuses["suspect"] == len(time) - 100


def test_a_late_fault_leaves_no_file(tmp_path, toy_model, toy_day):
    text = toy_day.readings.to_csv() + "2025-05-07 00:00:00,1.0o2" + ",1" * 11
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(ReadingError, match="row 194"):
        estimate_file(toy_model, tmp_path / "in.csv", tmp_path / "out.csv", rows=50)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_state_is_told_by_its_simplest_explanations():
    assert (
        briefly("A open or A open, T closed or B open") == "A open or B open or 1 with more changes"
    )
    assert briefly("T closed, A open") == "T closed, A open"
