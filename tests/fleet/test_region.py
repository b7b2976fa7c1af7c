import re
from collections import Counter
from urllib.parse import unquote

import pandas as pd
import pytest
from click.testing import CliRunner

from gridinv.benchmark.suburb.region import write_region
from gridinv.cli import commands
from gridinv.fleet import ranking
from gridinv.fleet.manifest import Feeder, Settings

distributed = pytest.importorskip("distributed")


def test_one_export_becomes_the_ranked_page(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    truth = write_region(tmp_path, [9, 12, 3], days=3, seed=2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grids/T3.dss").write_text("New Nonsense")
    with (tmp_path / "meters.csv").open("a") as file:
        file.write("M9,<b>T4</b>,h1\n")
    # Between two homes' highest voltages, where those lie furthest apart.
    peaks = pd.Series(sorted(truth.highest_v["T1"]))
    gap = peaks.diff().idxmax()
    high = round((peaks[gap - 1] + peaks[gap]) / 2, 2)
    line = "--export export.csv --meters meters.csv --grids grids --nominal 240V"
    line += f" --limits 200V {high}V"

    def run():
        words = ["fleet", *line.split(), "-o", "out", "--scheduler", cluster.scheduler_address]
        done = CliRunner().invoke(commands, words)
        assert (done.exit_code, "Error in T3" in done.output) == (1, True), done.output
        return pd.read_csv("out/fleet.csv", index_col="name")

    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **local
    ) as cluster:
        table, again = run(), run()
    assert table.outcome.tolist() == ["done", "done", "error", "error"]
    assert again.outcome.tolist() == ["skipped", "skipped", "error", "error"]
    assert again.iloc[:, :16].equals(table.iloc[:, :16])
    assert "no row of any of its meters" in table.message["<b>T4</b>"]
    for name in ("T1", "T2"):
        row, over = table.loc[name], (truth.highest_v[name] > high).sum()
        assert (row.grid, row.customers) == (truth.grid[name], truth.customers[name])
        assert row.over_limit <= over <= row.over_limit + row.maybe_over
    assert table.over_limit["T1"] > 0 == table.capacity_least_mw["T1"]
    assert table.wrong_phase["T1"] == truth.wrong_phase["T1"] == 1
    page = (tmp_path / "out/fleet.html").read_text()
    assert "<b>T4" not in page and "&lt;b&gt;T4" in page
    links = set(re.findall(r'href="([^#"]+)"', page))
    assert len(links) == 2 and all((tmp_path / "out" / unquote(own)).is_file() for own in links)


def test_each_ranking_has_its_own_order(tmp_path):
    names = ["over_limit", "hours_over", "capacity_median_mw", "record_errors"]
    figures = {
        "roomy": (0, 0, float("inf"), 7),
        "long": (3, 20, 0, None),
        "tight": (0, 0, 0.00199, 7),
        "brief": (3, 1, 0, 2),
        "many": (9, 0.5, 0, 0),
    }
    common = dict.fromkeys(ranking.RANKED_COLUMNS[3:], 0)
    rows = {"broken": {"outcome": "error", "message": "No grid."}}
    rows |= {name: common | dict(zip(names, own, strict=True)) for name, own in figures.items()}
    table = ranking.summary(rows, True)
    assert table.index.tolist() == ["many", "long", "brief", "tight", "roomy", "broken"]
    assert table.iloc[:, :3].fillna(0).T.to_numpy().tolist() == [
        [1, 2, 3, 4, 4, 0],
        [1, 1, 1, 4, 5, 0],
        [4, 0, 3, 1, 1, 0],
    ]
    feeders = [Feeder(name, tmp_path, {}, tmp_path / name) for name in rows]
    for some, words in ((table, "15 of 0 customers"), (table[-1:], "No grid.")):
        ranking.write_page(tmp_path / "a.html", some, feeders, Counter(), Settings(), {}, [])
        assert words in (tmp_path / "a.html").read_text()
    assert ranking.kilowatts(0.00199) == "1.9"
