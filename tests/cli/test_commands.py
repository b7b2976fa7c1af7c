import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv import api
from gridinv.cli import cache
from gridinv.cli.estimate.summary import summary
from gridinv.physics.derived.unbalance import unbalance_percent
from gridinv.report import findings
from gridinv.results.voltages import unbalance_std_percent
from gridinv.simulation import SHIFTS
from gridinv.summary import RunSummary

TOY = "estimate --model toy.safetensors --measurements"


def table(text):
    return pd.read_csv(io.StringIO(text))


def process(line, **pipes):
    env = os.environ | {"PYTHONPATH": str(Path(gridinv.__file__).parents[1])}
    return subprocess.Popen([sys.executable, *line], env=env, text=True, **pipes)


def test_the_commands_load_no_slow_library_before_they_need_it():
    script = (
        "import sys, gridinv.cli.estimate.run, gridinv.cli.feeder, gridinv.checks\n"
        "slow = 'pandapower opendssdirect networkx matplotlib scipy.stats scipy.interpolate'\n"
        "print(*sorted({*slow.split()} & {*sys.modules}))"
    )
    assert process(["-c", script], stdout=subprocess.PIPE).communicate()[0] == "\n"


def test_help_and_cases_load_neither_torch_nor_pandapower():
    script = (
        "import sys; from gridinv.cli import commands\n"
        "for line in '--help', 'cases', 'estimate --help', 'train --help', 'check --help':\n"
        "    commands.main(line.split(), standalone_mode=False)\n"
        "sys.exit(bool({'torch', 'pandapower'} & set(sys.modules)))"
    )
    child = process(["-c", script], stdout=subprocess.PIPE)
    assert "ieee123-3ph" in child.communicate()[0]
    assert child.returncode == 0


def test_the_help_names_every_shift(run):
    words = set(re.findall(r"[\w-]+", re.sub(r"-\n +", "-", run("simulate --help").stdout)))
    assert set(SHIFTS) - {"none"} <= words


def test_simulate_and_estimate_agree_with_pandapowers_truth(run):
    run("simulate --case ieee8 --snapshots 12 -o a/b")
    run(
        "estimate --case ieee8 --method wls --sensors a/b/sensors.csv "
        "--measurements a/b/readings.csv -o out.csv"
    )
    both = pd.read_csv("out.csv").merge(pd.read_csv("a/b/truth.csv"), on=["time", "bus"])
    error = np.sqrt(np.mean((both.vm_pu_x - both.vm_pu_y) ** 2))
    assert len(both) == 12 * 8 and error < 0.002

    said = run("estimate --case ieee8 --method wls --snapshots 12").stdout
    assert "simulated, with the truth from pandapower" in said
    assert float(re.search(r"Error +([\d.]+) pu", said)[1]) == pytest.approx(error, abs=1e-5)
    lowest = both.loc[both.vm_pu_x.idxmin()]
    assert f"{lowest.vm_pu_x:.4f} pu at bus {lowest.bus}, {lowest.time[:16]}" in said
    assert f"{lowest.time[:16]}; standard deviation {lowest.vm_std_pu:.4f}" in said
    for last in both.tail(8).itertuples():
        assert f"{last.bus} {last.vm_pu_x:.4f}" in said


def test_simulate_writes_the_true_positions(run):
    run("simulate --case ieee123 --shift transfer --start 1 --snapshots 2 -o day")
    positions = pd.read_csv("day/equipment.csv").groupby("name")["position"].agg(list)
    assert positions["151-300"] == ["open", "closed"] and positions["RG1"] == ["7", "7"]
    assert list(pd.read_csv("day/truth.csv").domain.unique()) == [
        "normal",
        "151-300 closed, 60-160 open",
    ]


def test_three_phase_results_go_by_phase(run):
    pytest.importorskip("opendssdirect")
    said = run("estimate --case ieee8-3ph --method wls --snapshots 4").stdout
    assert re.search(r"Unbalance +at worst [\d.]+% at bus", said)
    assert "of phases a, b, c" in said and "truth from OpenDSS" in said


def test_a_renamed_sensor_keeps_the_cached_model_and_a_moved_one_does_not(run, monkeypatch):
    trainings, train = [], api.train
    monkeypatch.setattr(
        api, "train", lambda *a, **_: trainings.append(a) or train(*a, method="wls")
    )
    for name, bus, count in (("old", 1, 1), ("new", 1, 1), ("new", 2, 2)):
        header = "name,measurement_type,element_type,element,std_dev"
        Path("sensors.csv").write_text(f"{header}\n{name},v,bus,{bus},0.002\n")
        Path("readings.csv").write_text(f"{name}\n1.0\n")
        run("estimate --grid ieee8 --sensors sensors.csv --measurements readings.csv -o -")
        assert len(trainings) == count


@pytest.mark.slow
def test_the_cache_is_reused_keyed_mended_and_optional(run, monkeypatch):
    trainings, train = [], api.train

    def quickly(*arguments, **given):
        trainings.append(given)
        return train(*arguments, method="wls")

    monkeypatch.setattr(api, "train", quickly)
    line = "estimate --case ieee8 --snapshots 4 -o -"
    first = run(line).stdout
    with monkeypatch.context() as later:
        later.setattr(api, "simulate", None)
        later.setattr("gridinv.cli.feeder.load_grid", None)
        assert run(line).stdout == first and len(trainings) == 1

    for entry in Path("cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + b"destroyed")
    assert run(line).stdout == first and len(trainings) == 2

    for count, other in enumerate(["--seed 1", "--method dipdnn", "--sensors ami"], 3):
        run(f"{line} {other}")
        assert len(trainings) == count

    Path("file").touch()
    monkeypatch.setenv("GRIDINV_CACHE", "file/cache")
    done = run(line)
    assert done.stdout == first and "cannot be written" in done.stderr


def test_a_full_cache_drops_only_its_own_oldest_entries(run, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    cache.cached("day", 1, lambda: "old")
    os.utime(next(Path("cache").iterdir()), (0, 0))
    Path("cache/mine.safetensors").touch()
    cache.cached("day", 2, lambda: "new")
    assert cache.cached("day", 2, str) == "new" and cache.cached("day", 1, str) == ""
    assert Path("cache/mine.safetensors").exists()


def test_the_cache_drops_entries_that_have_long_gone_unused(run):
    cache.cached("day", 1, lambda: "old")
    os.utime(next(Path("cache").iterdir()), (0, 0))
    cache.cached("day", 2, lambda: "new")
    cache.cached("day", 3, lambda: "newer")
    assert [cache.cached("day", key, str) for key in (1, 2, 3)] == ["", "new", "newer"]


@pytest.mark.slow
def test_a_report_says_where_its_readings_came_from(run, toy_files):
    run("estimate --model toy.safetensors --snapshots 1 --report made.html")
    assert "The readings are simulated" in Path("made.html").read_text(encoding="utf-8")
    readings = pd.read_csv("readings.csv").head(1)
    readings.assign(**{readings.columns[1]: "No Data"}).to_csv("one.csv", index=False)
    run(f"{TOY} one.csv --report read.html")
    page = Path("read.html").read_text(encoding="utf-8")
    assert "No Data" in page and "simulated" not in page


@pytest.mark.slow
def test_a_changed_grid_file_is_read_again(run):
    import pandapower as pp

    from gridinv.adapters.cases import list_cases, sensor_file

    net, lowest = pp.from_json(list_cases()["ieee8"].path), []
    for factor in (1, 5):
        net.line["length_km"] *= factor
        pp.to_json(net, "mine.json")
        line = "estimate --case mine.json --method wls --snapshots 2 -o - --sensors"
        lowest.append(np.ptp(table(run(line, str(sensor_file("ieee8"))).stdout).vm_pu[:8]))
    assert lowest[1] / lowest[0] == pytest.approx(5, rel=0.1)


@pytest.mark.usefixtures("toy_files")
def test_tables_and_the_summary_do_not_mix(run, toy_day):
    readings = toy_day.readings.copy()
    readings.iloc[5, 1] += 0.05
    readings.to_csv("readings.csv")
    done = run(f"{TOY} readings.csv --rejected r.csv --changes c.parquet --report study.html")
    assert np.abs(table(done.stdout).vm_pu - toy_day.vm_pu.to_numpy().ravel()).max() < 0.005
    assert "2025-05-05 17:30  switch 2-3 opened, switch 4-6 closed" in done.stderr
    assert "v1: disagrees with the other readings (1 reading)" in done.stderr
    assert pd.read_csv("r.csv").iloc[0].tolist()[:2] == ["2025-05-05 01:15:00", "v1"]
    assert {"2-3", "4-6"} <= set(pd.read_parquet("c.parquet").name)
    assert "4-6" in Path("study.html").read_text(encoding="utf-8")

    written = run(f"{TOY} readings.csv -o out.csv")
    assert "Lowest" in written.stdout
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), table(done.stdout), atol=1e-5)


@pytest.mark.usefixtures("toy_files")
def test_standard_input_is_answered_row_by_row(run):
    expected = table(run(f"{TOY} readings.csv").stdout)
    header, *rows = Path("readings.csv").read_text().splitlines(keepends=True)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with process(["-m", "gridinv", *TOY.split(), "-"], **pipes) as child:
        child.stdin.write(header + rows[0])
        child.stdin.flush()
        answer = "".join(child.stdout.readline() for _ in range(8))  # with the input still open
        assert np.allclose(table(answer).vm_pu, expected.vm_pu[:7], atol=1e-5)
        child.stdout.close()
        child.stdin.write(rows[1])
        child.stdin.close()
        assert child.stderr.read() == ""  # a closed pipe is quiet


@pytest.mark.usefixtures("toy_files")
def test_a_stream_names_rejected_readings_and_survives_a_bad_row(run, toy_day):
    readings = toy_day.readings.head(2).copy()
    readings.iloc[0, 1] += 0.05
    done = run(f"{TOY} - -o out.csv", stdin=readings.to_csv() + "noon,1\n")
    assert list(pd.read_csv("out.csv").status.unique()) == ["corrected", "ok", "failed"]
    assert "rejected v1" in done.stderr and "row 4" in done.stderr
    assert "out.csv appears when the input ends" in done.stderr


@pytest.mark.usefixtures("toy_files")
def test_a_stream_survives_a_byte_that_is_not_utf8(run, toy_day):
    readings = toy_day.readings.head(3).astype(object)
    readings.iloc[1, 1] = "Störung"
    done = run(f"{TOY} -", stdin=readings.to_csv().encode("latin-1"))
    assert list(table(done.stdout).status) == ["ok"] * 21 and "rung'" in done.stderr
    assert "UTF-8" in run(f"{TOY} -", stdin=readings.to_csv().encode("utf-16"), status=2).stderr


@pytest.mark.skipif(os.name != "posix", reason="standard input has no path")
@pytest.mark.usefixtures("run", "toy_files")
def test_the_file_behind_standard_input_is_not_overwritten():
    before = Path("readings.csv").read_text()
    with Path("readings.csv").open() as file:
        line = ["-m", "gridinv", *TOY.split(), "-", "-o", "readings.csv"]
        child = process(line, stdin=file, stderr=subprocess.PIPE)
        assert "would overwrite the input" in child.communicate()[1]
    assert (child.returncode, Path("readings.csv").read_text()) == (2, before)


@pytest.mark.skipif(os.name != "posix", reason="there is no hang-up signal")
@pytest.mark.usefixtures("run", "toy_files")
@pytest.mark.slow
def test_a_closed_terminal_leaves_no_draft_and_a_saved_model_loads_no_training():
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    script = (
        "import signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "sys.modules['gridinv.api'] = None\n"
        "from gridinv.cli import main; main()"
    )
    with process(["-c", script, *TOY.split(), "-", "-o", "out.csv"], **pipes) as child:
        child.stdin.write("time,v1\n")
        child.stdin.flush()
        assert any("no column" in line for line in child.stderr)
        child.send_signal(signal.SIGHUP)
        assert child.wait() == 129
    assert not list(Path().glob("*out.csv*"))


@pytest.mark.usefixtures("toy_files")
def test_an_interrupt_leaves_the_old_file(run, monkeypatch):
    Path("out.csv").write_text("old")
    before = set(Path().iterdir())
    # The handler is called directly, since a job in the background ignores the signal itself.
    monkeypatch.setattr(
        "gridinv.pipeline.RunSummary.add",
        lambda *_: signal.default_int_handler(signal.SIGINT, None),
    )
    assert run(f"{TOY} readings.csv -o out.csv", status=130).stderr == "Interrupted.\n"
    assert Path("out.csv").read_text() == "old" and set(Path().iterdir()) == before


def test_train_passes_on_its_options_and_saves(run, monkeypatch, toy_model, ieee8_model):
    given = {}
    monkeypatch.setattr(api, "train", lambda *_, **settings: given.update(settings) or toy_model)
    Path("past.csv").write_text(f"time,{ieee8_model.sensors[0]}\n01/02/2025 00:00,1.01\n")
    line = "train --case ieee8 -o m.safetensors --history past.csv --dayfirst --known K --seed 3"
    said = run(line, "--state", "a, b closed, 60-160 OPEN", "--state", "c open").stdout
    assert given["states"] == [{"a, b": True, "60-160": False}, {"c": False}]
    assert (given["known"], given["seed"], given["history"].time[0].month) == (("K",), 3, 2)
    assert "4-6 closed, 2-3 open" in said and "certified" in said
    assert gridinv.load_model("m.safetensors").domains == toy_model.domains


@pytest.mark.usefixtures("toy_files")
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("estimate", "Give --grid or --model"),
        ("estimate --case ieee12", "Did you mean 'ieee123'"),
        ("estimate --case ieee8 --shift rain", "Shift 'rain' is unknown"),
        ("estimate --case ieee8 --measurements absent.csv", "absent.csv"),
        ("estimate --case ieee8 --measurements readings.csv", "'v0' is not a sensor's name"),
        ("estimate --case ieee8 -o absent/out.csv", "does not exist"),
        ("estimate --case ieee8 -o out.xlsx", ".csv or .parquet"),
        ("estimate --case ieee8 --device tpu", "Device 'tpu'"),
        ("estimate --case ieee8 --state 1-2", "open or closed"),
        ("estimate --case ieee8 --method wls --smooth", "--smooth cannot be used"),
        ("estimate --case ieee8 --limits 0.9 1.1", "without --report"),
        ("estimate --case ieee8 --report r.html --limits 1.1 0.9", "lowest and the highest"),
        ("estimate --model readings.csv", "not a gridinv model"),
        (f"{TOY} readings.csv --case ieee8 --method ciirl", "--case, --method cannot"),
        (f"{TOY} readings.csv --shift solar", "nothing is simulated"),
        (f"{TOY} readings.csv -o ./readings.csv", "overwrite the input"),
        (f"{TOY} readings.csv -o a.csv --rejected a.csv", "both a.csv"),
        (f"{TOY} - --smooth", "one row at a time"),
        ("train --case ieee8 --history readings.csv -o readings.csv", "overwrite the input"),
        ("train --case ieee8 -o grid.json", ".safetensors"),
        ("simulate --case ieee8 --shift taps -o new/day", "needs a tap changer"),
        ("simulate --case ieee8 -o readings.csv", "Cannot make the folder"),
        ("simulate --case ieee8 --sensors readings.csv -o .", "overwrite the input"),
    ],
)
def test_bad_input_is_refused_before_training_and_writes_nothing(run, monkeypatch, line, words):
    monkeypatch.setattr(api, "train", None)
    before = set(Path().iterdir())
    assert words in run(line, status=2).stderr
    assert set(Path().iterdir()) - {Path("cache")} == before


def test_the_error_bar_of_an_unbalance_is_the_size_of_its_errors():
    pytest.importorskip("opendssdirect")
    model = gridinv.train("ieee8-3ph", method="wls")
    day = gridinv.simulate(model.grid, snapshots=48)
    result = model.estimate(day.readings)
    true = unbalance_percent(model.grid.labels, day.vm_pu.to_numpy(), day.va_degree.to_numpy())[1]
    error = (result.unbalance_percent - true).iloc[:, -1]
    stated = unbalance_std_percent(result.estimate.take(np.array([40])), error.name)
    assert stated / 3 < (error**2).mean() ** 0.5 < 1.5 * stated


def test_a_master_script_goes_by_its_circuit(run):
    pytest.importorskip("opendssdirect")
    Path("Master.dss").write_text(
        "New Circuit.Hill basekv=11\nNew Line.a bus1=sourcebus bus2=b\nNew Load.c bus1=b kv=11\n"
        "Set VoltageBases=[11]\nCalcVoltageBases\n"
    )
    assert gridinv.load_grid("Master.dss").name == "Hill"


def test_taps_whose_moves_cannot_be_listed_are_named():
    model = gridinv.train("ieee123", method="wls")
    for shift, named in ("none", False), ("random-taps", True):
        result = model.estimate(gridinv.simulate(model.grid, shift=shift, snapshots=12).readings)
        totals = RunSummary(seconds=1.0)
        totals.add(result)
        assert ("moves of RG1" in dict(summary(model, totals, ""))["Changes"]) == named
        assert ("moves of RG1" in findings.switching(result).headline) == named
