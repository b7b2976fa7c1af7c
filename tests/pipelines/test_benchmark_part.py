from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.parts import timeseries


def test_the_part_gives_a_row_for_each_way_to_solve(ieee8_model, tmp_path, monkeypatch):
    monkeypatch.setattr(timeseries, "REPEATS", 1)
    ieee8_model.save(tmp_path / "model")
    (subject,) = Bench(Options(quick=True), models=[tmp_path / "model"]).chosen()
    (table,) = timeseries.tables(subject)
    assert len(table.rows) == 2
    for row in table.rows:
        assert abs(row["added, %"] - 100 * row["added, ms"] / row["power flow, ms"]) < 1e-9
