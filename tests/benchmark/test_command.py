import json
import sys

import pytest
from click.testing import CliRunner

from gridinv.benchmark import runner
from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.parts import process
from gridinv.cli import commands


def invoke(*arguments):
    return CliRunner().invoke(commands, ["benchmark", "--device", "cpu", *map(str, arguments)])


def rows(record, title):
    (table,) = (t for t in record["tables"] if t["title"].startswith(title))
    return {next(iter(row.values())): row for row in table["rows"]}


@pytest.mark.slow
def test_the_default_parts_on_a_saved_model(toy_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gridinv.benchmark.peers.pgm", None)
    model, record, figure = (tmp_path / name for name in ("m.safetensors", "r.json", "f.png"))
    toy_model.save(model)
    done = invoke("--model", model, "--quick", "--json", record, "--figure", figure)
    assert done.exit_code == 0, done.output
    assert "power-grid-model is skipped: it is not installed" in done.stdout
    assert "Could not be run" not in done.stdout
    assert figure.read_bytes().startswith(b"\x89PNG")
    found = json.loads(record.read_text())
    assert {t["part"] for t in found["tables"]} > set(runner.choose_parts([]))
    errors = {k: row["transfer"] for k, row in rows(found, "Ablations, error in magnitude").items()}
    assert 3 * errors["whole pipeline"] < min(
        errors["uninformed WLS"], errors["Zc alone, no do(Zs)"]
    )
    ratio = rows(found, "Accuracy under")["transfer"]["× magnitude"]["value"]
    assert ratio == pytest.approx(errors["whole pipeline"] / errors["informed WLS"])
    operations = rows(found, "Floor")["matrix operations a snapshot"]["measured"]
    assert operations > 2 * len(toy_model.sensors) ** 2  # the encoder alone takes so many
    assert found["tables"][-1]["rows"][0]["bars missed"] == done.stdout.count(", missed)")


def test_the_physics_meets_its_bars_and_a_part_that_does_not_apply_says_why():
    done = invoke("--case", "ieee8", "--quick", "--only", "physics", "large")
    assert (done.stdout.count(", met)"), done.stdout.count(", missed)")) == (3, 0)
    assert "Skipped: it is for a large feeder's file" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        (["--only", "sped"], "'sped' is unknown"),
        (["--case", "ieee9"], "'ieee9' is unknown"),
        (["--case", "ieee8", "--model", "m"], "Leave out --grid"),
        (["--figure", "f.doc"], ".png"),
        (["--figure", "f.png", "--only", "speed"], "ablations"),
        (["--recordings", "folder"], "without the part recordings"),
        (["recordings", "--protocol", "p.toml"], "without --recordings"),
        (["--json", "no/such/folder/r.json"], "does not exist"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, culprit):
    done = invoke(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert culprit in done.stderr


def test_the_help_names_every_part():
    text = invoke("--help").stdout
    assert [name for name in runner.PARTS if name not in text] == []


def test_sensor_sets_share_one_truth_but_keep_their_own_readings():
    scada, ami = Bench(Options(quick=True), "ieee8").chosen()
    assert scada.trial().truth.vm_pu is ami.trial().truth.vm_pu
    for subject in (scada, ami):
        trial = subject.trial()
        sigmas = (trial.values - trial.truth.exact) / [s.std_dev for s in subject.sensors]
        assert sigmas.std() == pytest.approx(1, abs=0.2)


@pytest.mark.skipif(sys.platform == "win32", reason="no peak memory")
def test_a_process_is_charged_its_own_memory_and_not_the_benchmarks(tmp_path):
    idle, busy = (process._run(tmp_path, code) for code in ("", "b'x' * 200_000_000"))
    assert idle.gigabytes < 0.1
    assert busy.gigabytes - idle.gigabytes == pytest.approx(0.2, abs=0.02)
