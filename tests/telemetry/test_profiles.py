"""Forecasts and billing data: how they are read, and what they do for the estimates."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gridinv
from gridinv.errors import ReadingError
from gridinv.io.readings import read_profiles
from gridinv.io.sensors import sensor_table
from gridinv.physics.sensors import Sensor
from gridinv.readings.profiles import profiles_of
from tests.cli.conftest import run  # noqa: F401
from tests.toy import toy_grid, toy_sensors

GRID = toy_grid()
NOON = pd.date_range("2025-05-05 12:00", periods=3, freq="30min", name="time")
WIDE = (
    "time,L1 [kW],L1.q [kvar],load.4 [MW]\n2025-05-05 12:00,300,90,0.5\n2025-05-05 13:00,200,,0.7\n"
)
LONG = """\
time;name;value;unit
13.05.2025 12:00;l1;0,3;MW
05.05.2025 12:00;L1;300;kW
05.05.2025 12:00;L1.q;90;kvar
05.05.2025 12:00;L4.p;0,5;
05.05.2025 13:00;L1;200;kW
05.05.2025 13:00;L4.p;700.000;W
"""


def read(tmp_path, text, **options):
    (tmp_path / "p.csv").write_text(text)
    return read_profiles(tmp_path / "p.csv", GRID, **options)


@pytest.mark.parametrize("form", ["wide", "long", "units row", "xlsx", "parquet", "frame"])
def test_each_layout_gives_the_powers_between_its_rows(tmp_path, form):
    frame = pd.read_csv(io.StringIO(WIDE), parse_dates=["time"])
    if form == "frame":
        profiles = profiles_of(frame.set_index("time"), GRID)
    elif form in ("xlsx", "parquet"):
        write = frame.to_excel if form == "xlsx" else frame.to_parquet
        write(tmp_path / f"p.{form}", index=False)
        profiles = read_profiles(tmp_path / f"p.{form}", GRID)
    else:
        below = "Forecast\n\ntime,L1,L1.q,load.4\n,kW,kvar,MW\n" + WIDE.split("\n", 1)[1]
        profiles = read(tmp_path, {"wide": WIDE, "long": LONG, "units row": below}[form])
    power = profiles(NOON)
    assert_allclose(power.real[:, [0, 2]], [[0.3, 0.5], [0.25, 0.6], [0.2, 0.7]])
    assert_allclose(power.imag[:, 0], 0.09)
    assert np.isnan(power.real[:, [1, 3, 4]]).all() and np.isnan(power.imag[:, 1:]).all()
    assert np.isnan(profiles(NOON - pd.Timedelta(1, "D")).real).all() == (form != "long")


def test_an_energy_is_the_mean_since_the_row_before_and_a_missing_row_is_no_longer_interval():
    times = pd.to_datetime([f"2025-05-05 {t}" for t in ("11:30", "12:00", "12:30", "14:00")])
    profiles = profiles_of(pd.DataFrame({"L1 (kWh)": [100, 150, 200, 250]}, times), GRID)
    asked = pd.to_datetime([f"2025-05-05 {t}" for t in ("12:00", "12:10", "13:45")])
    assert_allclose(profiles(asked).real[:, 0], [0.3, 0.4, 0.5])


def test_a_bill_covers_all_the_time_since_the_last_and_holds_afterwards(tmp_path):
    days = {"01/01/2025": "", "01/02/2025": 31 * 24 * 300, "01/03/2025": 28 * 24 * 200}
    days["01/06/2025"] = 92 * 24 * 100
    text = "date,name,value [kWh]\n" + "".join(f"{day},L3,{e}\n" for day, e in days.items())
    with pytest.raises(ReadingError, match=r"p\.csv, row 3.*--dayfirst"):
        read(tmp_path, text)
    profiles = read(tmp_path, text, dayfirst=True)
    asked = pd.to_datetime(["2025-01-10", "2025-02-10", "2025-04-10", "2026-01-01"])
    assert profiles.coarse
    assert_allclose(profiles(asked).real[:, 1], [0.3, 0.2, 0.1, 0.1])


def test_plant_counts_generation_as_positive_and_its_phases_share_the_power():
    plant = replace(GRID.loads[0], kind="sgen", name="PV", sign=-1, role="generation")
    grid = replace(GRID, loads=(replace(plant, power=-0.1 + 0j), replace(plant, power=-0.3 + 0j)))
    profiles = profiles_of(pd.DataFrame({"PV": [0.2]}, NOON[:1]), grid)
    assert_allclose(profiles(NOON).real, [[-0.05, -0.15]] * 3)


def test_times_with_a_zone_are_instants_and_others_follow_the_readings_clock(tmp_path):
    hours = {"02:00+02:00": 0.1, "02:00+01:00": 0.2, "03:00+01:00": 0.3}
    text = "time,L1\n" + "".join(f"2025-10-26T{hour},{p}\n" for hour, p in hours.items())
    asked = pd.date_range("2025-10-26", periods=3, freq="h", tz="UTC").tz_convert("Europe/London")
    assert_allclose(read(tmp_path, text)(asked).real[:, 0], [0.1, 0.2, 0.3])
    with pytest.raises(ReadingError, match="--timezone"):
        read(tmp_path, text)(asked.tz_localize(None))
    assert_allclose(read(tmp_path, WIDE)(NOON.tz_localize("Asia/Tokyo")).real[1, 0], 0.25)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "time,L1,L44\n2025-05-05,0.3,0.4",
            r"'L44' is not a load's name. The nearest is 'L4'.*--skip-unk",
        ),
        ("time,name,value\n2025-05-05,L9,0.4", "'L9' is not a load's"),
        ("time,L1,L3\n2025-05-05,300,400", "times the grid file's loads. They were taken as MW"),
        ("time,L1 [kvar]\n2025-05-05,90", r"'L1': unit 'kvar'.*ends in \.q"),
        ("time,L1.q\n2025-05-05,0.1", "no load's active power"),
        ("time,L1,load.1\n2025-05-05,0.3,0.2", "are of one load"),
        ("time,L1,L1\n2025-05-05,0.3,0.2", "2 columns hold 'L1'"),
        ("time,L1 [kWh]\n2025-05-05,300", "it has one row"),
        ("time,name,value,unit\n2025-05-05,L1,9,kW\n2025-05-06,L1,9,kWh", "powers and energies"),
        ("L1,L3\n0.3,0.4", "need a column `time`"),
        ("time,L1\n2025-05-05,0.3\n2025-05-06,0.3o", "row 3, column 'L1'"),
        ("time,L1\n2025-05-05,0.3\n2025-05-36,0.3", "row 3: '2025-05-36'"),
        ("time,L1\n", "no readings"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, text, words):
    with pytest.raises(ReadingError, match=rf"p\.csv.*{words}"):
        read(tmp_path, text)


@pytest.fixture(scope="module")
def truth():
    """A simulated day, with each load's true power."""
    loads = [Sensor(own.name, "p", "load", own.index, 1e-6) for own in GRID.loads]
    return gridinv.simulate(GRID, sensor_table([*HEAD, *loads]), shift="charging", snapshots=48)


HEAD = [own for own in toy_sensors() if own.name in ("v0", "p0", "q0")]


@pytest.fixture(scope="module")
def model():
    return gridinv.train(GRID, sensor_table(HEAD), method="wls", exact_grid=True)


def split(truth):
    return truth.readings.iloc[:, : len(HEAD)], truth.readings.iloc[:, len(HEAD) :]


def test_a_right_profile_helps_and_a_useless_one_is_named(model, truth):
    readings, forecast = split(truth)

    def error(profiles, **options):
        result = model.estimate(readings, profiles=profiles, **options)
        off = result.p_mw[[1, 3, 4, 5]].to_numpy() - forecast.iloc[:, :4].to_numpy()
        return np.sqrt((off**2).mean()), " ".join(result.notes)

    plain, right = error(None)[0], error(forecast.assign(elsewhere=1.0), skip_unknown=True)
    assert right[0] < 0.5 * plain and "passed over: elsewhere" in right[1]
    late = error(forecast.shift(7, freq="D"))
    assert late[0] == pytest.approx(plain) and "do not cover these times" in late[1]
    wrong = error(30 * forecast)
    assert wrong[0] < 1.2 * plain and "do not fit" in wrong[1]


def test_a_file_standard_input_and_the_tracker_all_use_the_profiles(model, truth, run):  # noqa: F811
    readings, forecast = split(truth)
    readings, spelling = readings.iloc[36:40], "%d/%m/%Y %H:%M"
    times = readings.index.tz_localize("Europe/Berlin")
    forecast = forecast.tz_localize("Europe/Berlin").tz_convert("UTC")
    model.save("m.safetensors")
    forecast.to_csv("p.csv")
    readings.to_csv("r.csv", date_format=spelling)
    wanted = model.estimate(readings.set_axis(times), profiles=forecast).vm_pu.to_numpy()
    near = np.abs(wanted - model.estimate(readings).vm_pu.to_numpy()).max() / 5
    line = "estimate --model m.safetensors --profiles p.csv --dayfirst --timezone Europe/Berlin"
    stream = Path("r.csv").read_text() + "garbled,1.02,1.5,0.5\n"
    for done in run(f"{line} --measurements r.csv"), run(f"{line} --measurements -", stdin=stream):
        found = pd.read_csv(io.StringIO(done.stdout))["vm_pu"].to_numpy()
        assert_allclose(found[: wanted.size], wanted.ravel(), atol=near, rtol=0)
    assert len(found) == wanted.size + wanted.shape[1]
    tracker = model.tracker(profiles=forecast)
    live = [tracker.update(*row).vm_pu for row in zip(times, readings.to_numpy(), strict=True)]
    assert_allclose(live, wanted, atol=near, rtol=0)
