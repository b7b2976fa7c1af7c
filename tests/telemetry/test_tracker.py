"""The tracker, standard input and `every`, against the estimates of aligned tables."""

import io
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gridinv
from gridinv.errors import ModelError, ReadingError
from gridinv.io.sensors import sensor_table
from gridinv.readings.times import seconds_of
from tests.cli.conftest import run  # noqa: F401
from tests.toy import toy_grid, toy_sensors

METERS = sensor_table(toy_sensors())
EXTRA = pd.DataFrame(
    {
        "name": ["tap", "e4"],
        "measurement_type": ["position", "p"],
        "element_type": ["tap", "load"],
        "element": ["RG", 4],
        "std_dev": [None, 1.0],
        "unit": ["", "kWh"],
        "interval": ["", "15min"],
        "cumulative": ["", "yes"],
    }
)


@pytest.fixture(scope="module")
def day():
    power = EXTRA[1:].assign(cumulative="")
    return gridinv.simulate(toy_grid(), pd.concat([METERS, power]), snapshots=40).readings


@pytest.fixture(scope="module")
def model():
    return gridinv.train(toy_grid(), pd.concat([METERS, EXTRA]), method="wls", exact_grid=True)


@pytest.fixture
def feed(day):
    """With a register, a tap that is reported once, and a meter that freezes."""
    frame = day.assign(e4=(day.e4.cumsum() + 99_800) % 100_000, tap=np.nan)
    frame.iloc[0, -1], frame.iloc[20:, 4] = 2, frame.iloc[20, 4]
    return frame


def answers(tracker, frame):
    return [tracker.update(time, row.dropna()) for time, row in frame.iterrows()]


def test_rows_give_what_the_table_gives_and_name_the_frozen_meter(model, feed):
    table, found = model.estimate(feed), answers(model.tracker(), feed)
    assert set(table.rejected.query("reason == 'frozen'").sensor) == {"v5"}
    assert [one.frozen for one in found[:21]] == [()] * 21
    assert [one.frozen for one in found[26:]] == [("v5",)] * 14
    rows = [*range(21), *range(26, 40)]
    assert_allclose([found[k].vm_pu for k in rows], table.vm_pu.iloc[rows], atol=1e-5)


@pytest.mark.slow
def test_readings_that_come_singly_add_up_to_their_row(model, feed):
    tracker, rows = model.tracker(), answers(model.tracker(), feed[18:28])
    for (time, row), whole in zip(feed[18:28].iterrows(), rows, strict=True):
        for k, (name, value) in enumerate(row.dropna().items()):
            one = tracker.update(time + pd.Timedelta(milliseconds=k), {name: value})
        assert_allclose(one.vm_pu, whole.vm_pu, atol=1e-4)
        assert one.frozen == whole.frozen
    assert one.frozen == ("v5",)


def test_a_held_value_fades_and_is_not_used_before_its_time(model, day):
    tracker, row = model.tracker(), day.iloc[0].drop("e4")
    found = [tracker.update(0, row), *(tracker.update(s, {}) for s in (600, 3600, 10**6, -3600))]
    assert [one.status for one in found] == ["ok"] * 3 + ["failed"] * 2
    assert np.all(np.diff([one.vm_std_pu[-1] for one in found[:3]]) > 0)


def test_a_clock_that_goes_back_keeps_the_memory(model, day):
    tracker, row = model.tracker(), day.iloc[0].drop("e4")
    tracker.update("2025-10-26 02:45", {**row, "tap": 2})
    tracker.update("2025-10-26 02:00", row + 1e-5)
    assert tracker.update("2025-10-26 02:01", {}).status == "ok"


def test_a_restart_loses_nothing_and_the_memory_does_not_grow(model, feed, tmp_path):
    feed.iloc[15:25, 0] = np.nan
    tracker, path = model.tracker(), tmp_path / "memory.safetensors"
    tracker.save(path)
    size = path.stat().st_size
    answers(tracker, feed[:22])
    tracker.save(path)
    assert path.stat().st_size == size
    others = [answers(other, feed[22:]) for other in (model.tracker(path), deepcopy(tracker))]
    for one, *same in zip(answers(tracker, feed[22:]), *others, strict=True):
        for other in same:
            assert_allclose([one.vm_pu, one.vm_std_pu], [other.vm_pu, other.vm_std_pu], rtol=1e-6)
            assert one.rejected == other.rejected


def test_bad_input_is_named(model, tmp_path):
    path = tmp_path / "memory"
    gridinv.train(toy_grid(), METERS, method="wls").tracker().save(path)
    with pytest.raises(ModelError, match="differ in tap, e4"):
        model.tracker(path)
    for spoil in (model.save, lambda path: path.write_text("{}")):
        spoil(path)
        with pytest.raises(ModelError, match="tracker's memory"):
            model.tracker(path)
    for time, readings, words in [
        (0, {"v11": 1}, "nearest is 'v1'"),
        (0, {"v1": "1.0o2"}, "not a number"),
        ("noon", {}, "not a time"),
        (pd.NaT, {}, "not a time"),
    ]:
        with pytest.raises(ReadingError, match=words):
            model.tracker().update(time, readings)


def test_a_time_may_be_spelled_in_many_ways():
    time = pd.Timestamp("2025-03-13 12:00")
    same = [time, time.to_pydatetime(), time.to_datetime64(), "13.03.2025 12:00", 1741867200]
    assert {seconds_of(one) for one in (*same, "2025-03-13T13:00+01:00")} == {1741867200}


@pytest.mark.parametrize("options", ["", "--every 15min"])
def test_long_lines_on_standard_input_go_on_after_a_restart(run, model, feed, options):  # noqa: F811
    model.save("m.safetensors")
    lines = feed.melt(var_name="name", ignore_index=False).dropna().sort_index(kind="stable")
    if options:
        lines.index += pd.to_timedelta(np.arange(len(lines)) % 7, "s")
    cut, command = 1 + 13 * 22, f"estimate --model m.safetensors {options} --measurements"
    done = [
        run(f"{command} - --memory memory", stdin=part.to_csv() + "2025-01-01,v99,1\n")
        for part in (lines[:cut], lines[cut:])
    ]
    found = pd.concat(pd.read_csv(io.StringIO(one.stdout), parse_dates=["time"]) for one in done)
    assert list(found.time.unique()) == list(feed.index)
    expected = [one.vm_pu for one in answers(model.tracker(), feed)]
    assert_allclose(found.vm_pu, np.ravel(expected), atol=2e-5)
    assert "v5 (frozen)" in done[1].stderr and "passed over: v99" in done[1].stderr

    Path("long.csv").write_text(lines.to_csv())
    from_file = pd.read_csv(io.StringIO(run(f"{command} long.csv").stdout))
    assert_allclose(from_file.vm_pu, model.estimate(feed).vm_pu.to_numpy().ravel(), atol=2e-5)


def test_check_and_validate_take_every(run, model, feed):  # noqa: F811
    lines = feed.melt(var_name="name", ignore_index=False).dropna()
    lines.index += pd.to_timedelta(np.arange(len(lines)) % 7, "s")
    lines.to_csv("long.csv")
    case = toy_grid(), sensor_table(model.params.sensors), "long.csv"
    assert gridinv.check(*case, method="wls", every="15min").snapshots == 40
    assert "--every 15min" in "".join(gridinv.check(*case, method="wls").notes)
    model.save("m.safetensors")
    done = run("validate --model m.safetensors --measurements long.csv --every 15min")
    assert "40 snapshots" in done.stdout


def test_a_stalled_link_gives_no_estimate_until_it_moves(model, day):
    frame = day.drop(columns="e4")[:24].copy()
    frame.iloc[10:20] = frame.iloc[10].to_numpy()
    found = [one.status for one in answers(model.tracker(), frame)]
    assert found[15:] == model.estimate(frame).status.tolist()[15:] == ["failed"] * 5 + ["ok"] * 4
