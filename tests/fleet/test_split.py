from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gridinv.errors import GridinvError
from gridinv.fleet import split
from gridinv.fleet.manifest import Settings, read_manifest
from gridinv.fleet.region import Region
from gridinv.io.readings import read_readings, survey_export

METERS = {"007": "North", "m 2": "TX 12/3", "m3": "north", "=m4": "TX 12/3"}


@pytest.fixture
def export():
    rng, time = np.random.default_rng(0), pd.date_range("2025-05-05", periods=30, freq="30min")
    table = pd.MultiIndex.from_product([time, METERS], names=["Time", "Meter"]).to_frame(False)
    table["Net (kWh)"] = rng.normal(0, 1, len(table)).round(3)
    table["Voltage (V)"] = rng.normal(240, 1, len(table)).round(2)
    return table


@pytest.fixture(autouse=True)
def meters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(split, "_WAITING_BYTES", 1)
    monkeypatch.setattr(split, "_WAITING_BYTES_A_NETWORK", 1)
    rows = "".join(f"{name};{meter}\n" for meter, name in METERS.items())
    (tmp_path / "meters.csv").write_text(f"Meters by transformer\n\nTransformer ID;NMI\n{rows}")
    (tmp_path / "in").mkdir()


def region(tmp_path, source="in", grids=None, rows=(), nominal_v=240):
    settings = Settings(nominal_v=nominal_v)
    own = Region(source, tmp_path / "meters.csv", grids, rows, tmp_path / "out", settings)
    own.split(lambda _: None)
    return own


def powers(feeder):
    folder = feeder.path("measurements")
    return read_readings(folder, survey_export(folder).sensors).frame.filter(like=".p")


def by_day(export):
    for k, (_, part) in enumerate(export.groupby(export.index // 40)):
        part[part.columns[:: (-1) ** k]].to_csv(f"in/{k}.csv.gz", index=False)


def by_meter(export):
    for meter, part in export.groupby("Meter"):
        part.drop(columns="Meter").to_csv(f"in/{meter}.csv", index=False)


def joined(export):
    parts = (export[k : k + 40].to_csv(index=False) for k in range(0, len(export), 40))
    Path("in/a.csv").write_text("\n".join(parts))


def with_units(export):
    units = pd.DataFrame([["", "", "kWh", "V"]], columns=export.columns)
    header = ["Time", "Meter", "Active", "Voltage"]
    pd.concat([units, export]).to_csv("in/a.csv", index=False, header=header)


@pytest.mark.parametrize(
    "write",
    [
        lambda export: export.to_csv("in/a.csv", index=False),
        lambda export: export.to_csv(
            "in/a.csv", sep=";", decimal=",", encoding="utf-16", index=False
        ),
        lambda export: export.to_parquet("in/a.parquet"),
        lambda export: export.assign(Site="x", Remark='a "b",\nc').to_csv("in/a.csv", index=False),
        by_day,
        by_meter,
        joined,
        with_units,
    ],
)
def test_each_network_gets_its_own_meters_readings(tmp_path, export, write):
    write(export)
    found = region(tmp_path)
    assert [feeder.name for feeder in found.feeders] == ["North", "TX 12/3"]
    assert found.feeders[1].folder.parent == tmp_path / "out"
    assert not found.notes
    wide = export.pivot(index="Time", columns="Meter", values="Net (kWh)")
    for feeder, own in zip(found.feeders, (["007", "m3"], ["=m4", "m 2"]), strict=True):
        assert list(powers(feeder)) == [f"{meter}.p" for meter in own]
        assert np.array_equal(powers(feeder), wide[own])
    assert all('"=m4' not in p.read_text() for p in tmp_path.glob("out/*/*/export/*.csv"))


def test_the_export_is_read_once_and_again_only_if_something_changed(tmp_path, export, monkeypatch):
    passes, real = [], split.tables_of
    monkeypatch.setattr(split, "tables_of", lambda *given: passes.append(1) or real(*given))
    export.replace("m3", "m9").to_csv("in/a.csv", index=False)
    first = region(tmp_path)
    assert "m9" in first.notes[0]
    assert (tmp_path / "out/fleet.readings/unlisted.csv").read_text() == "meter,rows\nm9,30\n"
    assert (region(tmp_path).notes, len(passes)) == (first.notes, 1)
    (first.feeders[0].path("measurements") / "1.csv").write_text("cut short")
    assert (len(powers(region(tmp_path).feeders[0])), len(passes)) == (30, 2)
    with (tmp_path / "meters.csv").open("a") as file:
        file.write("North;m9\n")
    assert (list(powers(region(tmp_path).feeders[0])), len(passes)) == (["007.p", "m9.p"], 3)
    export[:40].to_csv("in/a.csv", index=False)
    assert len(powers(region(tmp_path).feeders[0])) == 10


def test_a_split_that_fails_leaves_the_earlier_one(tmp_path, export):
    export.to_csv("in/a.csv", index=False)
    north = region(tmp_path).feeders[0]
    swapped = export.iloc[:, [0, 1, 3, 2]].to_csv(index=False)
    (tmp_path / "in/a.csv").write_text(export.to_csv(index=False) + swapped)
    with pytest.raises(GridinvError, match="row 122: a second header"):
        region(tmp_path)
    assert len(powers(north)) == 30
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["fleet.readings"]


def test_grids_are_found_by_name_or_in_a_manifest(tmp_path, export):
    export.to_csv("in/a.csv", index=False)
    for name in ("NORTH/Master.dss", "NORTH/Lines.dss", "south.json", "notes.txt"):
        (tmp_path / "grids" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "grids" / name).touch()
    found = region(tmp_path, grids=tmp_path / "grids")
    assert [own.path("case") for own in found.feeders] == [
        tmp_path / "grids/NORTH/Master.dss",
        None,
    ]
    assert found.notes == ["These grids are named after no network: south.json."]
    with pytest.raises(GridinvError, match=r"no grid file: TX 12/3.*--nominal"):
        region(tmp_path, grids=tmp_path / "grids", nominal_v=None)
    (tmp_path / "m.csv").write_text("name,grid\ntx 12/3,grids/south.json\n")
    rows = read_manifest(tmp_path / "m.csv", tmp_path / "out", of_region=True)
    found = region(tmp_path, grids=tmp_path / "grids", rows=rows, nominal_v=None)
    assert found.feeders[1].path("case") == tmp_path / "grids/south.json"


@pytest.mark.parametrize(
    ("name", "text", "culprit"),
    [
        ("meters.csv", "meter,street\nm3,a\n", "columns meter and transformer"),
        ("meters.csv", "meter,transformer\nm3,a\nm3,b\n", "row 3: row 2 has the meter 'm3'"),
        ("meters.csv", "meter,transformer\n7,a\n", "The export has 007.*the table has 7"),
        ("in/a.csv", "Time,Box,kWh\n2025-01-01,m3,1\n", "a.csv: No column names the meter"),
        ("out/fleet.readings/mine.csv", "x", "not from a fleet"),
    ],
)
def test_faults_are_named(tmp_path, export, name, text, culprit):
    export.to_csv("in/a.csv", index=False)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(GridinvError, match=culprit):
        region(tmp_path)
    assert (tmp_path / name).read_text() == text


def test_an_export_among_the_split_files_is_kept(tmp_path, export):
    export.to_csv("in/a.csv", index=False)
    own = region(tmp_path).feeders[0].path("measurements")
    with pytest.raises(GridinvError, match="overwrite the input"):
        region(tmp_path, own)
    with pytest.raises(GridinvError, match="results would go among"):
        region(tmp_path, tmp_path)
