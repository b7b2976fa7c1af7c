import logging
import os
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from click.testing import CliRunner

import gridinv
from gridinv.adapters.cases import list_cases, sensor_file
from gridinv.cli import commands
from gridinv.fleet import job, run_fleet
from gridinv.fleet.manifest import read_manifest
from gridinv.io.sensors import sensor_table
from tests.toy import toy_grid, toy_sensors

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
psutil = pytest.importorskip("psutil")


@pytest.fixture(scope="module")
def wls_model():
    return gridinv.train("ieee8", method="wls")


@pytest.fixture(scope="module")
def simulated():
    return gridinv.simulate(gridinv.load_grid("ieee8"), snapshots=12)


@pytest.fixture
def folder(tmp_path, simulated, wls_model):
    simulated.readings.to_csv(tmp_path / "readings.csv")
    shutil.copy(list_cases()["ieee8"].path, tmp_path / "grid.json")
    shutil.copy(sensor_file("ieee8"), tmp_path / "sensors.csv")
    wls_model.save(tmp_path / "wls.safetensors")
    return tmp_path


@pytest.fixture(scope="module")
def cluster():
    """One worker with a queue, so that a death takes a bystander with it."""
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def run(folder, cluster, manifest=None):
    if manifest:
        (folder / "manifest.csv").write_text(manifest)
    return run_fleet(folder / "manifest.csv", folder / "out", scheduler=cluster.scheduler_address)


def voltages(folder, name):
    table = pd.read_parquet(folder / "out" / name / "estimates.parquet")
    return table.pivot(index="time", columns="bus", values="vm_pu")


@pytest.mark.slow
def test_a_killed_worker_loses_nothing_and_a_killer_fails_alone(folder, cluster):
    class Deaths(distributed.WorkerPlugin):
        """The worker kills itself: once on starting `unlucky`, and always on starting `killer`."""

        def transition(self, key, start, finish, **_):
            name, marker = key[1], Path(folder, "died")
            if finish == "executing" and (
                name == "killer" or (name == "unlucky" and not marker.exists())
            ):
                (folder / f"{name}.death").touch()
                if name == "unlucky":
                    marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    (folder / "out" / "unlucky").mkdir(parents=True)
    (folder / "out" / "unlucky" / ".estimates.parquet.0123.part").write_text("half")
    rows = [f"{name},wls.safetensors,readings.csv\n" for name in ("killer", "bystander", "unlucky")]
    with distributed.Client(cluster, set_as_default=False) as client:
        client.register_plugin(Deaths(), name="deaths")
        table = run(folder, cluster, "".join(["name,model,measurements\n", *rows]))
        client.wait_for_workers(1)
        client.unregister_worker_plugin("deaths")
    assert len(list(folder.glob("*.death"))) == 2
    assert table.outcome.tolist() == ["error", "done", "done"]
    assert "worker died" in table.message["killer"]
    assert voltages(folder, "unlucky").equals(voltages(folder, "bystander"))
    assert not list(folder.glob("out/*/.*.part"))


@pytest.mark.slow
def test_a_second_run_redoes_only_what_changed(folder, cluster, simulated):
    def state():
        row = run(folder, cluster).loc["own"]
        return row.outcome, row.model, row.snapshots

    header = "name,case,sensors,measurements,method,dayfirst\n"
    (folder / "manifest.csv").write_text(f"{header}own,grid.json,sensors.csv,readings.csv,wls,\n")
    estimates = folder / "out" / "own" / "estimates.parquet"
    assert state() == ("done", "trained", 12)
    written = estimates.stat().st_mtime_ns
    (folder / "readings.csv").touch()
    assert state() == ("skipped", "reused", 12)
    assert estimates.stat().st_mtime_ns == written

    simulated.readings[:5].to_csv(folder / "readings.csv")
    assert state() == ("done", "reused", 5)
    estimates.write_bytes(b"damaged")
    assert state() == ("done", "reused", 5)
    assert len(voltages(folder, "own")) == 5
    (folder / "manifest.csv").write_text(
        f"{header}own,grid.json,sensors.csv,readings.csv,wls,yes\n"
    )
    assert state() == ("done", "reused", 5)

    sensors = folder / "sensors.csv"
    sensors.write_text(sensors.read_text().replace("0.002", "0.003"))
    assert state() == ("done", "trained", 5)
    grid = folder / "grid.json"
    net = pp.from_json(grid)
    net.line["length_km"] *= 1.1
    pp.to_json(net, grid)
    assert state() == ("done", "trained", 5)

    good = (folder / "readings.csv").read_text()
    (folder / "readings.csv").write_text("time,v_99\n2025-01-01,1\n")
    assert state()[0] == "error"
    assert not estimates.exists()
    assert estimates.with_suffix(".parquet.stale").exists()
    assert len(list(estimates.parent.glob("*.stale"))) == 3
    (folder / "readings.csv").write_text(good)
    assert state() == ("skipped", "reused", 5)
    assert len(voltages(folder, "own")) == 5 and not list(folder.rglob("*.stale"))


def test_rejected_readings_and_changes_are_written_and_named(folder, cluster, toy_model):
    toy_model.save(folder / "toy.safetensors")
    sensors = sensor_table(toy_sensors())
    readings = gridinv.simulate(toy_grid(), sensors, shift="transfer", start=48).readings
    readings.iloc[10:30, 4] = readings.iloc[10, 4]
    readings.to_csv(folder / "toy.csv")
    table = run(folder, cluster, "name,model,measurements\ntoy,toy.safetensors,toy.csv\n")
    assert "19 × 'v5' (frozen)" in table.message["toy"]
    rejected, changes = (pd.read_csv(folder / f"out/toy/{n}.csv") for n in ("rejected", "changes"))
    assert (rejected.reason == "frozen").sum() == 19
    assert changes.query("name == '4-6'").time.tolist() == [str(readings.index[48])]


def test_an_unfinished_run_leaves_no_table_that_looks_like_its_own(folder, cluster):
    def interrupt(_):
        raise KeyboardInterrupt

    run(folder, cluster, "name,model,measurements\nown,wls.safetensors,readings.csv\n")
    with pytest.raises(KeyboardInterrupt):
        run_fleet(
            folder / "manifest.csv",
            folder / "out",
            scheduler=cluster.scheduler_address,
            progress=interrupt,
        )
    assert [path.name for path in folder.glob("out/fleet*")] == ["fleet.csv.stale"]


def test_bad_feeders_do_not_stop_the_others(folder, cluster, simulated):
    bad = {
        "no-grid,absent.json,sensors.csv,readings.csv,,,": "absent.json",
        "no-readings,ieee8,,absent.csv,,,": "absent.csv",
        "method,ieee8,,readings.csv,magic,,": "'magic'",
        "smooth,ieee8,,readings.csv,,perhaps,": "'perhaps'",
        "smooth-wls,ieee8,,readings.csv,wls,yes,": "needs the method ciirl",
        "set,ieee8,scda,readings.csv,wls,,": "scada, ami",
        "model,,,readings.csv,,,sensors.csv": "not a gridinv model",
        "empty,,,readings.csv,,,": "neither a case nor a model",
    }
    good = ["learned,ieee8,scada,readings.csv,,yes,", "untested,IEEE8,AMI,,wls,,"]
    header = "name,case,sensors,measurements,method,smooth,model"
    table = run(folder, cluster, "\n".join([header, *bad, *good]))
    assert table.outcome.tolist() == ["error"] * len(bad) + ["done"] * 2
    for message, culprit in zip(table.message, bad.values(), strict=False):
        assert culprit in message
    assert np.allclose(voltages(folder, "learned"), simulated.vm_pu, atol=4e-3)
    assert gridinv.load_model(folder / "out" / "learned" / "model.safetensors").method == "ciirl"
    assert len(gridinv.load_model(folder / "out" / "untested" / "model.safetensors").sensors) > 8
    assert pd.read_csv(folder / "out" / "fleet.csv").outcome.tolist() == table.outcome.tolist()


def test_the_history_is_read_as_the_readings_are(folder, monkeypatch):
    model, given = gridinv.load_model(folder / "wls.safetensors"), {}
    monkeypatch.setattr(job, "train", lambda *_, **options: given.update(options) or model)
    monkeypatch.setattr(job.torch, "set_num_threads", lambda _: None)
    (folder / "past.csv").write_text("time,v_1,v_4\n01/02/2025 00:00,1.01,Bad\n")
    for dayfirst, month in [("yes", 2), ("no", 1)]:
        text = f"name,case,history,dayfirst,seed\na,ieee8,past.csv,{dayfirst},3.0\n"
        (folder / "manifest.csv").write_text(text)
        row = job.work(read_manifest(folder / "manifest.csv", folder)[0], dayfirst, 1)
        assert (given["history"].time[0].month, given["seed"]) == (month, 3)
        assert "'Bad'" in row["message"] and "only trained" in row["message"]


def test_the_command_prints_the_table_and_tells_by_its_status(folder, cluster):
    manifest, good = (
        folder / "manifest.csv",
        "name,model,measurements\na,wls.safetensors,readings.csv\n",
    )
    command = ["fleet", str(manifest), "-o", str(folder / "out")]
    for text, status, shown in [
        (good, 0, "done"),
        (f"{good}b,wls.safetensors,absent.csv\n", 1, "Error in b"),
        (f"{good}../b,wls.safetensors,readings.csv\n", 2, "row 3"),
    ]:
        manifest.write_text(text)
        result = CliRunner().invoke(commands, [*command, "--scheduler", cluster.scheduler_address])
        assert (result.exit_code, shown in result.output) == (status, True)


def test_a_scheduler_that_does_not_answer_is_named(folder, monkeypatch):
    monkeypatch.setattr("gridinv.fleet.cluster._CONNECT_S", 0.2)
    (folder / "manifest.csv").write_text("name,case\na,ieee8\n")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(gridinv.GridinvError, match="No Dask scheduler answers"):
            run_fleet(folder / "manifest.csv", folder / "out", scheduler=address)


@pytest.mark.slow
def test_its_own_cluster_listens_on_loopback_and_ends_with_the_run(folder):
    this, hosts, started = psutil.Process(), set(), set()
    before = set(this.children())

    def look(_):
        started.update(
            p for p in set(this.children()) - before if "spawn_main" in " ".join(p.cmdline())
        )
        sockets = [c for process in (this, *started) for c in process.net_connections()]
        hosts.update(c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN)

    rows = [f"{name},wls.safetensors,readings.csv\n" for name in "ab"]
    (folder / "manifest.csv").write_text("".join(["name,model,measurements\n", *rows]))
    table = run_fleet(folder / "manifest.csv", folder / "out", workers=2, progress=look)
    assert table.snapshots.tolist() == [12, 12]
    assert hosts == {"127.0.0.1"}
    assert len(started) == 2
    assert not any(process.is_running() for process in started)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"scheduler": "nonsense://"}, "tcp://HOST:PORT"),
        ({"scheduler": "tcp://127.0.0.1:port"}, "tcp://HOST:PORT"),
        ({"scheduler": "nonsense://", "workers": 2}, "not both"),
        ({"workers": 0}, "workers is 0"),
    ],
)
def test_bad_options_are_named(tmp_path, options, culprit):
    (tmp_path / "manifest.csv").write_text("name,case\na,ieee8\n")
    with pytest.raises(gridinv.GridinvError, match=culprit):
        run_fleet(tmp_path / "manifest.csv", tmp_path / "out", **options)


def test_folders_of_readings_are_compared_by_content(folder, simulated):
    (folder / "days").mkdir()
    (folder / "out").mkdir()
    for k in (0, 6):
        simulated.readings[k : k + 6].assign(weather=3.0).to_csv(folder / "days" / f"{k}.csv")

    def work(exact, skip, name, out="out"):
        header = "name,case,method,measurements,exact_grid,skip_unknown"
        (folder / "manifest.csv").write_text(f"{header}\na,ieee8,wls,days,{exact},{skip}\n")
        return job.work(read_manifest(folder / "manifest.csv", folder / out)[0], name, 1)

    with pytest.raises(gridinv.GridinvError, match="weather"):
        work("", "", "1")
    assert work("", "yes", "2")["snapshots"] == 12
    (folder / "days" / "notes.md").write_text("Nothing to read.")
    assert work("", "yes", "3")["outcome"] == "skipped"
    simulated.readings[6:9].to_csv(folder / "days" / "6.csv")
    row = work("", "yes", "4")
    assert (row["snapshots"], row["model"]) == (9, "reused")
    assert work("no", "yes", "5")["model"] == "trained"
    assert gridinv.load_model(folder / "out/a/model.safetensors").params.priors.uncertainty
    with pytest.raises(gridinv.GridinvError, match="exact_grid is 'maybe'"):
        work("maybe", "yes", "6")
    with pytest.raises(gridinv.GridinvError, match="among the measurements"):
        work("", "yes", "7", out="days")


def test_a_row_may_gather_telemetry_in_a_zone_with_tolerances_and_profiles(folder):
    def work(name, every="1h", sizes="length = 5%; ratio=0"):
        (folder / "manifest.csv").write_text(
            "name,grid,method,measurements,every,timezone,tolerances,profiles\n"
            f"a,ieee8,wls,readings.csv,{every},Asia/Tokyo,{sizes},p.csv\n"
        )
        return job.work(read_manifest(folder / "manifest.csv", folder)[0], name, 1)

    (folder / "p.csv").write_text("time,load.0\n2020-01-01 00:00,0.3\n2020-01-01 01:00,0.3\n")
    assert work("1")["snapshots"] == 4
    assert str(pd.read_parquet(folder / "a/estimates.parquet").time[0]).endswith("+09:00")
    assert gridinv.load_model(folder / "a/model.safetensors").params.priors.uncertainty
    assert work("2")["outcome"] == "skipped"
    (folder / "p.csv").write_text("time,load.99\n2025-05-05,0.3\n")
    for name, options in {
        "load.99": {},
        "soon": {"every": "soon"},
        "big": {"sizes": "big"},
    }.items():
        with pytest.raises(gridinv.GridinvError, match=name):
            work(name, **options)
