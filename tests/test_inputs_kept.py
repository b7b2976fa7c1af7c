"""No output takes the place of a file that an input reads, and files that belong together do."""

import os
from pathlib import Path

import pytest

import gridinv
from gridinv.atomic import all_or_none, protect, separate_run, whole
from gridinv.cli import main
from gridinv.errors import OutputError
from tests.opendss.helpers import BASES, SMALL

SENSORS = "name,measurement_type,element_type,element,phase,std_dev\nv,v,bus,Head,a,0.002\n"
SHAPE = "New LoadShape.S npts=2 mult=(file={})\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDINV_CACHE", str(tmp_path / "cache"))
    Path("sensors.csv").write_text(SENSORS)
    Path("readings.csv").write_text("time,v\n2025-05-05 12:00,1.0\n")
    Path("truth.csv").write_text("0.5\n1\n")
    Path("part.dss").write_text(SHAPE.format("truth.csv"))
    Path("feeder.dss").write_text(f"{SMALL}Redirect part.dss\n{BASES}")
    Path("link.csv").symlink_to("truth.csv")
    os.link("truth.csv", "twin.csv")
    with separate_run():
        yield
    assert Path("truth.csv").read_text() == Path("twin.csv").read_text() == "0.5\n1\n"


@pytest.mark.parametrize(
    "command",
    [
        "estimate --method wls --measurements readings.csv -o truth.csv",
        "estimate --method wls --measurements readings.csv --rejected link.csv",
        "place --add 1 -o twin.csv",
        "train --history readings.csv -o model.safetensors --corrections truth.csv",
        "validate --measurements readings.csv -o truth.csv",
    ],
)
def test_a_command_keeps_the_files_that_the_model_includes(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "--grid", "feeder.dss", "--sensors", "sensors.csv"])
    assert "would overwrite the input" in capsys.readouterr().err
    assert not Path("model.safetensors").exists()


def test_a_program_keeps_them_too():
    model = gridinv.train("feeder.dss", "sensors.csv", method="wls")
    for name in ("feeder.dss", "part.dss", "truth.csv", "link.csv", "sensors.csv"):
        with pytest.raises(OutputError, match="overwrite the input"):
            model.save(name)
    model.save("model.safetensors")
    gridinv.load_model("model.safetensors").save("model.safetensors")


def test_a_program_may_write_again_what_it_wrote_and_read():
    for text in "ab":
        with whole("own.csv") as draft:
            draft.write_text(text)
        protect("own.csv")
    protect("own.csv", included=True)
    with pytest.raises(OutputError, match="overwrite the input"), whole("own.csv"):
        pass
    assert Path("own.csv").read_text() == "b"


@pytest.mark.parametrize("victim", ["b/rejected.csv", "b/changes.csv.stale", "fleet.csv"])
@pytest.mark.parametrize("row", ["a,ieee8,out/{}", "a,shaped.dss,readings.csv"])
def test_a_fleet_keeps_what_any_of_its_feeders_reads(victim, row):
    Path("out/b").mkdir(parents=True)
    Path("out", victim).write_text("1\n2\n")
    Path("shaped.dss").write_text(SMALL + SHAPE.format(f"out/{victim}"))
    Path("list.csv").write_text(f"name,grid,measurements\nb,ieee8,\n{row.format(victim)}\n")
    with pytest.raises(OutputError, match="overwrite the input"):
        gridinv.run_fleet("list.csv", "out")
    assert Path("out", victim).read_text() == "1\n2\n"


@pytest.mark.parametrize("fault", [KeyboardInterrupt, PermissionError])
@pytest.mark.parametrize("step", range(5))
def test_files_that_belong_together_are_put_back_if_a_rename_fails(monkeypatch, fault, step):
    Path("a").write_text("old"), Path("c").write_text("old")
    before, replace, calls = sorted(Path().iterdir()), Path.replace, iter(range(99))

    def failing(source, target):
        now = next(calls) == step
        if not (now and fault is PermissionError):  # a signal comes after the rename
            replace(source, target)
        if now:
            raise fault

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises((KeyboardInterrupt, OutputError)), all_or_none(["a", "b", "c"]) as drafts:
        for draft in drafts:
            draft.write_text("new")
    assert sorted(Path().iterdir()) == before
    assert Path("a").read_text() == Path("c").read_text() == "old"
