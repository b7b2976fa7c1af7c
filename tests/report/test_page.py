import os
import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import replace
from html import unescape
from statistics import NormalDist
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy.special import ndtr

import gridinv
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.model.result import Result
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.priors.loads import broad_load_prior
from gridinv.report import branches, findings, page, write_report
from gridinv.report.bounds import node_bounds
from gridinv.report.durations import Clock
from gridinv.report.settling import settling_meters
from gridinv.report.violations import Violations
from gridinv.results.outages import COLUMNS as OUTAGES
from tests.estimator.test_flows import SENSORS, star
from tests.toy import toy_grid, toy_sensors

ODD = r"<b>&$\no{$ 変" + "\x07"


def words(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def pictures(html):
    found = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    return [ElementTree.fromstring(b64decode(each)) for each in found]


@pytest.fixture(scope="module")
def odd_page(tmp_path_factory):
    """A report in which everything has a name that is markup and bad mathtext."""
    grid = toy_grid()
    grid = replace(
        grid,
        name=ODD,
        nodes=tuple(replace(n, bus=f"{n.bus}{ODD}") for n in grid.nodes),
        **{
            kind: tuple(replace(e, name=e.name + ODD) for e in getattr(grid, kind))
            for kind in ("branches", "switches", "taps", "capacitors")
        },
    )
    sensors = sensor_table(toy_sensors())
    sensors["element"] = [f"{e}{ODD * (t == 'bus')}" for t, e in sensors.iloc[:, 2:4].values]
    sensors["name"] += ODD
    readings = gridinv.simulate(grid, sensors, snapshots=8).readings
    readings.iloc[3, 2] += 0.1
    path = tmp_path_factory.mktemp("page") / "odd.html"
    write_report(gridinv.train(grid, sensors, method="wls").estimate(readings), path, (0.9, 1.0))
    return path


def test_findings_come_first(result, tmp_path):
    write_report(result, tmp_path / "study.html", inputs={"Readings": "may.csv"})
    html = (tmp_path / "study.html").read_text(encoding="utf-8")
    text = words(html[: html.index("<img")])
    assert "0.95 to 1.05 pu by default" in text
    assert "2025-05-05 12:00 2-3 open, 4-6 closed over 99%" in text
    assert re.search(r"v5 4 4.35% disagrees with the other readings \+0.0(4[89]|5)", text)
    assert "2025-05-05 05:00 2025-05-05 05:45 4 failed" in text
    assert "Period 2025-05-05 00:00 to 2025-05-05 23:45 Grid toy: 7 buses" in text
    assert "may.csv: 1,104 readings in 96 snapshots" in text
    assert not re.search(r"\b(Result|Model)\.|\w_(pu|mw)\b", words(html))
    assert [len(pictures(part)) for part in html.split('id="appendix"')] == [6, 1]
    assert not re.search(r'<script|<link|(src|href)="(?!data:|#)', html)


def test_what_is_known_to_be_beyond_a_limit_is_kept_apart_from_what_is_not_known(result):
    row, column = np.unravel_index(np.nanargmax(result.load_vm_pu), result.load_vm_pu.shape)
    vm, std = (float(own.iloc[row, column]) for own in (result.load_vm_pu, result.load_vm_std_pu))
    for sigmas, verdict in (
        (-3, "beyond a limit, for"),
        (-1, "No customer is known"),
        (99, "No vio"),
    ):
        found = Violations(result, (0.5, vm + sigmas * std))
        assert found.chance[row, column] == pytest.approx(NormalDist().cdf(-sigmas), abs=1e-4)
        first, *rest = found.findings(Clock(result.time))
        assert verdict in first.headline and first.alarm == (sigmas == -3)
        assert (column in found.unknown) == (sigmas == -1) and not any(own.alarm for own in rest)


def test_one_voltmeter_settles_the_customers_that_move_together(result):
    errors = np.random.default_rng(0).normal(size=(2, 500))[[0, 0, 0, 1, 1]]
    std = np.array([0.03, 0.04, 0.03, 0.04, 1e-4])
    chosen = settling_meters(result, errors / errors.std(1, keepdims=True), std, 0 * std)
    assert chosen[:3].tolist() == [1, 1, 1] and chosen[3] == 3


def test_a_what_if_and_its_studies_make_a_page(result, tmp_path):
    few = Result(result.estimate.take(slice(46, 50)), result.time[46:50])
    after = few.what_if({3: -0.3}, switches={"4-6": True})
    studies = {
        "capacity": after.hosting_capacity(limits=(0.9, 1.1)),
        "envelopes": after.envelopes(after.load_p_mw),
    }
    write_report(after, tmp_path / "study.html", **studies)
    text = words((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert "What-if on toy" in text and not re.search(r"\b(nan|inf|NaT)\b", text)
    assert f"with a median of {1e3 * studies['capacity'].safe_p_mw.median():,.0f} kW" in text


def test_the_time_beyond_a_limit_counts_what_is_only_possible():
    """Of two spurs with no meters, either may sag, though neither is ever likely to."""
    grid = replace(star(), loads=star().loads[:2])
    sensors = sensor_table(SENSORS[:1])
    flow = power_flow(Network(grid), broad_load_prior(grid).sample(2000, np.random.default_rng(0)))
    vm = abs(flow.x[:, :6]) - abs(flow.x[:, :1]) + 1
    model = gridinv.train(grid, sensors.assign(std_dev=1e-5), method="wls", exact_grid=True)
    time = pd.date_range("2025-01-01", periods=200, freq="h")
    result = model.estimate(pd.DataFrame({"v": 1 + 1e-6 * np.sin(np.arange(200))}, time))
    limit = np.quantile(vm[:, 2], 0.25)
    found, true = Violations(result, (limit, 1.1)), (vm < limit).any(1).mean()
    assert found.chance.max() < 0.28 < true
    assert found.anywhere.mean() == pytest.approx(true, abs=0.05)
    known, unknown = found.findings(Clock(time))
    assert not known.alarm and "hours" not in known.headline + unknown.headline
    settling = {row[0]: row[-1] for row in unknown.tables[0].rows}
    assert settling == {name: f"a voltmeter at {name}" for name in result.load_vm_pu}


@pytest.mark.parametrize("lasting", [0, 0.9, 1])
@pytest.mark.parametrize("level", [0, -2.5])
def test_an_interval_holds_however_long_the_errors_last(lasting, level):
    rng, margin = np.random.default_rng(0), level + (level + 2.6) * np.sin(np.arange(500) / 9)
    time = Clock(pd.date_range("2025-01-01", periods=500, freq="30min")).expected(ndtr(margin))
    errors = lasting * rng.normal(size=(1000, 1))
    errors = errors + np.sqrt(1 - lasting**2) * rng.normal(size=(1000, 500))
    hours = (margin + errors > 0).sum(1) / 2
    assert time.expected == pytest.approx(hours.mean(), rel=0.05, abs=1)
    assert ((hours >= time.low) & (hours <= time.high)).mean() > (0.93 if level == 0 else 0.9)


@pytest.mark.parametrize(
    ("rows", "error", "suspect"),
    [([], 0, False), ([7, 900], 0.006, False), ([7], 0.05, True), (range(300, 306), 0.007, True)],
    ids=["sound", "chance", "gross", "a stretch"],
)
def test_a_meter_is_suspect_only_beyond_chance(rows, error, suspect):
    sensors = sensor_table(toy_sensors())
    readings = gridinv.simulate(toy_grid(), sensors, snapshots=1500).readings
    readings.iloc[rows, 4] += error
    result = gridinv.train(toy_grid(), sensors, method="wls", exact_grid=True).estimate(readings)
    found = findings.meters(result)
    assert len(result.rejected) >= len(rows) and found.alarm == suspect
    assert [row[0] for row in found.tables[0].rows] == ["v5"] * suspect


def test_limits_are_given_or_the_grids_or_the_usual():
    grid = toy_grid()
    grid = replace(grid, nodes=(replace(grid.nodes[0], vm_max_pu=1.01), *grid.nodes[1:]))
    own, given = node_bounds(grid, None), node_bounds(grid, (0.9, 1.1))
    assert own.high.tolist() == [1.01] + 6 * [1.05]
    assert own.origin == "the grid's own, and 0.95 to 1.05 pu where it has none"
    assert (given.high == 1.1).all()
    assert given.origin == "0.9 to 1.1 pu, as given"


def test_losses_match_the_true_currents_and_skip_gaps(toy_model, days):
    rows = np.r_[0:8, 40:48]
    v = (days.vm_pu * np.exp(1j * np.radians(days.va_degree))).iloc[rows]
    v[7] = v[2] / 1.0125  # behind the tap
    ends = [branch.nodes for branch in toy_grid().branches]
    true_mwh = sum((abs((v[a] - v[b]) / (0.01 + 0.02j)) ** 2 * 0.01).sum() for a, b in ends) / 4
    result = toy_model.estimate(days.readings.iloc[rows])
    headline = branches.losses(result, Clock(result.time)).headline
    low, high = re.search(r"interval (\S+) to (\S+)\)", headline).groups()
    assert float(low) < true_mwh < float(high)
    assert float(headline.split()[0]) == pytest.approx(true_mwh, rel=0.05)
    assert "MWh in 4 hours" in headline


def test_names_stay_text(odd_page):
    html = odd_page.read_text(encoding="utf-8")
    assert "<b>" not in html
    assert f"v3{ODD}" in words(html)
    texts = [text for svg in pictures(html) for text in svg.itertext()]
    assert f"4-6{ODD[:-1]} " in texts


@pytest.mark.parametrize(
    "change",
    [
        lambda readings: readings.iloc[:1],
        lambda readings: readings.iloc[:3] * np.array([[np.nan], [np.nan], [1]]),
        lambda readings: readings.iloc[:2] * np.nan,
        lambda readings: readings.iloc[:3].reset_index(drop=True),
        lambda readings: readings.iloc[:3].set_axis(["x", "y", "z"]),
        lambda readings: readings.iloc[[2, 0, 1]].tz_localize("Europe/Berlin"),
        lambda readings: pd.concat([readings.iloc[:2]] * 2),
    ],
    ids=["one", "gaps", "failed", "numbered", "worded", "unordered", "repeated"],
)
def test_any_snapshots_make_a_page(toy_model, days, tmp_path, change):
    readings = change(days.readings)
    write_report(toy_model.estimate(readings), tmp_path / "study.html")
    text = words((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert f"{len(readings)} snapshot" in text
    assert not re.search(r"\b(nan|inf|NaT)\b", text)


def test_a_violation_names_its_customer_and_phase(by_phase, tmp_path):
    write_report(by_phase, tmp_path / "study.html", limits=(1.02, 1.1))
    name, phase = by_phase.load_vm_pu.min().idxmin(), by_phase.vm_pu.min().idxmin()[1]
    text = words((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert f"The worst is {name} (phase {phase}) at {by_phase.vm_pu.values.min():.4f}" in text


def test_a_failure_leaves_the_old_page(result, tmp_path, monkeypatch):
    (path := tmp_path / "study.html").write_text("old")
    with pytest.raises(OptionError, match="per unit"):
        write_report(result, path, limits=(1.05, 0.95))
    monkeypatch.setattr(page, "_figure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_report(result, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_the_text_and_the_plots(odd_page, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1000,5000"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    own = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), *own, odd_page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    assert f"State estimate of {ODD}" in words(dom)
    assert "<b>" not in dom
    pixels = np.round(255 * imread(tmp_path / "page.png")[..., :3])
    for color in ((0x00, 0x72, 0xB2), (0xFD, 0xE7, 0x25), (0x0D, 0x08, 0x87)):  # only in plots
        assert (np.abs(pixels - color).max(2) < 4).sum() > 20


def test_a_doubtful_outage_of_plant_is_not_told_as_a_fact_of_negative_load():
    row = pd.Timestamp("2025-05-05 10:00"), pd.NaT, "A open", 0.5, (3, 4), -0.25
    told = findings.outages(SimpleNamespace(outages=pd.DataFrame([row], columns=OUTAGES))).headline
    assert " 0.25 MW of generation" in told and "(probability 50%)" in told
