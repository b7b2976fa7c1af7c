import sys
from pathlib import Path

import pandas as pd
import pytest

from gridinv.errors import OptionError
from gridinv.fleet import run_fleet
from gridinv.fleet.manifest import read_manifest


@pytest.mark.parametrize(
    "name",
    ["../up", "/root", "a/b", "a\\b", "..", ".hidden", "end.", "", "NUL", "Fleet.csv", "x" * 300],
)
def test_unsafe_names_are_refused(tmp_path, name):
    (tmp_path / "m.csv").write_text(f"name,case\nfine,ieee8\n{name},ieee8\n")
    with pytest.raises(OptionError, match=r"m\.csv, row 3: the name"):
        read_manifest(tmp_path / "m.csv", tmp_path)


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        ("name,case\nNorth,ieee8\nnorth,ieee8\n", "row 3: row 2 is named"),
        ("name,case,measurement\na,ieee8,r.csv\n", "Did you mean 'measurements'"),
        ("name,case,Readings\na,ieee8,r.csv\n", "Did you mean 'measurements'"),
        ("name,case,sensor file\na,ieee8,s.csv\n", "Did you mean 'sensors'"),
        ("name,case,case\na,ieee8,ieee8\n", "case twice"),
        ("name,sensors\na,scada\n", "case or model"),
        ("name,case\n", "no feeders"),
    ],
)
def test_faults_are_named(tmp_path, text, culprit):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(OptionError, match=culprit):
        read_manifest(tmp_path / "m.csv", tmp_path)


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_excel"])
def test_any_table_is_read_with_paths_beside_it(tmp_path, writer):
    path = tmp_path / f"m.{writer[3:].replace('excel', 'xlsx')}"
    table = {"Name": ["007", "Süd 2"], "Case": ["a.json", "ieee8"], "owner": ["x", "y"]}
    getattr(pd.DataFrame(table), writer)(path, index=False)
    first, second = read_manifest(path, tmp_path / "out")
    assert (first.name, first.path("case"), first.path("model")) == (
        "007",
        tmp_path / "a.json",
        None,
    )
    assert second.folder == tmp_path / "out" / "Süd 2"


def test_paths_are_read_as_people_type_them(tmp_path):
    (tmp_path / "m.csv").write_text('name,case,model,history\na,g\\a.json,~/m,"""h 1.csv"""\n')
    (feeder,) = read_manifest(tmp_path / "m.csv", tmp_path)
    paths = [feeder.path(column) for column in ("case", "model", "history")]
    assert paths == [tmp_path / "g" / "a.json", Path.home() / "m", tmp_path / "h 1.csv"]


def test_a_second_sheet_of_feeders_is_not_passed_over(tmp_path):
    with pd.ExcelWriter(tmp_path / "m.xlsx") as book:
        for name in ("North", "South"):
            pd.DataFrame({"name": [name], "case": "ieee8"}).to_excel(book, sheet_name=name)
    with pytest.raises(OptionError, match="South"):
        read_manifest(tmp_path / "m.xlsx", tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "gridinv.fleet.cluster", raising=False)
    with pytest.raises(OptionError, match=r"gridinv\[dask\]"):
        run_fleet(tmp_path / "m.csv", tmp_path)
