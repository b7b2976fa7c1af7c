"""The planning commands, against the same studies in Python."""

import pandas as pd
import pytest
from click.testing import CliRunner

import gridinv
from gridinv.benchmark.suburb import simulate, street
from gridinv.cli import commands

LIMITS = "216V", "253V"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("opendssdirect")
    suburb, folder = simulate(street(6), days=0, further_days=1), tmp_path_factory.mktemp("study")
    suburb.write(folder)
    suburb.further.iloc[20:26].to_csv(folder / "noon.csv")
    suburb.sun.rename("shape").to_csv(folder / "sun.csv")
    (folder / "homes.txt").write_text("Customer\nh1\nH2\n")
    gridinv.train(folder / "right.dss", suburb.sensors, method="wls").save(folder / "m.safetensors")
    return folder


@pytest.fixture(scope="module")
def result(folder):
    readings = pd.read_csv(folder / "noon.csv", index_col=0, parse_dates=True)
    return gridinv.load_model(folder / "m.safetensors").estimate(readings)


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line, status=0):
        words = [*line.split(), "--model", "m.safetensors", "--measurements", "noon.csv"]
        done = CliRunner().invoke(commands, words, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return " ".join(done.output.split())

    return run


def test_capacity(run, result):
    said = run("capacity --at homes.txt --at n2 --shape sun.csv --limits 216V 253V -o c.csv")
    sun = pd.read_csv("sun.csv", index_col=0, parse_dates=True)["shape"]
    same = result.hosting_capacity(["h1", "H2", "n2"], limits=LIMITS, shape=sun)
    table = pd.read_csv("c.csv", index_col=0)
    assert table.safe_p_mw.to_dict() == pytest.approx(same.safe_p_mw.to_dict())
    assert f"{same.safe_p_mw.idxmin()}: {1e3 * same.safe_p_mw.min():.1f} kW safe" in said


def test_envelopes(run, result, folder):
    run("envelopes --at h1,h2 --most 50kW --most h2=3000W --limits 216V 253V -o e.csv --plot e.svg")
    same = result.envelopes(["h1", "h2"], limits=LIMITS, most_mw={"h1": 0.05, "h2": 0.003})
    assert pd.read_csv("e.csv").p_mw.to_numpy() == pytest.approx(same.to_numpy().ravel())
    assert "<svg" in (folder / "e.svg").read_text()


def test_what_if(run, result):
    said = run(
        "what-if --add h5,h6=-40kW --add h6=2kvar --limits 216V 245V --customers w.csv --volts"
    )
    same = result.what_if({"h5": -0.04, "h6": -0.04}, {"h6": 0.002})
    table = pd.read_csv("w.csv").query("customer == 'h6'")
    assert table.vm_v.to_numpy() == pytest.approx(415 / 3**0.5 * same.load_vm_pu.h6, abs=1e-3)
    assert "Before No violation" in said and "customers were beyond a limit" in said


def test_estimate_writes_customers_and_a_snapshot(run, result, folder):
    run("estimate --grid right.dss -o o.csv --customers k.csv --save-snapshot 20250505T1200 s.dss")
    assert pd.read_csv("k.csv").p_mw.to_numpy() == pytest.approx(
        result.load_p_mw.values.ravel(), abs=1e-7
    )
    result.save_snapshot("2025-05-05 12:00", "right.dss", "t.dss")
    assert (folder / "s.dss").read_text() == (folder / "t.dss").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("capacity --limits 216 253", "with their unit"),
        ("capacity --at h77", "no customer or bus 'h77'"),
        ("capacity --risk 5", "0.05 for 5%"),
        ("capacity --shape sun.csv -o sun.csv", "sun.csv"),
        ("envelopes --most 5", "with its unit"),
        ("envelopes --plot e.doc", ".png"),
        ("what-if", "Say what changes"),
        ("what-if --add 7kW", "h17=7kW"),
        ("estimate -o o.csv --save-snapshot 12:00 s.dss", "--grid"),
        ("estimate -o o.csv --grid right.dss --save-snapshot 2026-01-01 s.dss", "no snapshot at"),
    ],
)
def test_bad_input_is_named(run, line, words):
    assert words in run(line, status=2)
