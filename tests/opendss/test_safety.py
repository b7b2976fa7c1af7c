"""A grid file is data: it writes no file, loads no library, and shows no other file's words."""

import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from gridinv.adapters.opendss import allowed, read_grid
from gridinv.adapters.opendss.engine import engine, properties_of
from gridinv.adapters.opendss.syntax import parameters, quoted
from gridinv.errors import GridError
from tests.opendss.helpers import BASES, SMALL, gaps, write

PLANT = "New Generator.G bus1=Tail kv=12.47 kw=10\n"


@pytest.mark.parametrize(
    "lines",
    [
        "~ UserModel=mine.so",
        "more userm='mine.so'",
        "~ D=1 mine.so",
        "Generator.G.ShaftModel=mine.so",
        "G.us=mine.so",
        "kw=5 usermodel=mine.so",
        "var @a=batche @b=generator\n@a @b..* usermodel=mine.so",
        "Select Line.Main\nSet object=Generator.G\nM usermodel=mine.so",
        "New Storage.S bus1=Tail dynad=mine.so",
    ],
)
def test_a_library_is_refused_however_it_is_spelled(tmp_path, lines):
    with pytest.raises(GridError, match="is not allowed"):
        read_grid(write(tmp_path, f"{SMALL}{PLANT}{lines}\n"))


@pytest.mark.parametrize(
    "private", ["SECRET word", "SECRET=word", "new SECRET word", "set SECRET=1"]
)
@pytest.mark.parametrize(
    "line",
    [
        "Redirect private.txt",
        "Compile link.dss",
        "BusCoords private.txt\nFail",
        "New LoadShape.S npts=2 mult=(file=private.txt)",
        "New XYCurve.C npts=2 csv=private.txt",
        "New InvControl.C derlist=(file=private.txt)\nSolve",
    ],
)
def test_no_message_quotes_a_file_that_is_no_script(tmp_path, line, private):
    (tmp_path / "link.dss").symlink_to(write(tmp_path, f"{private}\n" * 3, "private.txt"))
    try:
        message = str(read_grid(write(tmp_path, f"{SMALL}{line}\n")).notes)
    except GridError as error:
        message = str(error)
    assert "secret" not in message.lower()


@pytest.mark.parametrize(
    "lines",
    [
        "var @kw=450 @Bus=Far @half=(1 2 /)\nNew Line.L Tail @bus.1.2.3 length=@half\n"
        "New Load.L 3 @bus 12.47 (@kw 2 *), pf = 0.9",
        "New object=Line.L bus1='Tail' bus2=[Far End]\nm len=3 // km\nNew Load.L bus1={Far End}",
        "Select Line.Main\nlength=5\nLoad.Town.kvar=700 kw=20",
        "New Load.Other like=Town\nBatchEdit Load.^oth kw=2000",
        "New Line.L Tail Far\nNew Load.L bus1=Far kw=900\nNew EnergyMeter.M Line.Main\nCalcV\n"
        "Solve\nNew LineCode.C r1=2\nReconductor Main L linecode=C editstring='len=3'",
        "New PVSystem.P bus1=Tail kv=12.47 usermodel=none debugtrace=no",
    ],
)
def test_a_script_means_what_it_does_to_opendss(tmp_path, lines):
    path = write(tmp_path, f"{SMALL}{lines}\n{BASES}")
    assert gaps(read_grid(path), path).abs().max() < 2e-5


def test_a_list_may_come_from_a_file(tmp_path):
    write(tmp_path, "12.47\n0.48\n", "bases.txt")
    grid = read_grid(write(tmp_path, f"{SMALL}Set VoltageBases=(file=bases.txt)\nCalcV\n"))
    assert not grid.notes


def test_lines_are_split_as_by_the_parser_of_opendss():
    words = ["a", "b.1", "x/y", "[1 2]", "'p q'", '"r=s"', "(1 2 +)", "{!}"]
    rng = Random(0)
    with engine(Path("none")) as dss:
        for _ in range(300):
            line = "".join(
                rng.choice(["", "kw=", "kw = "]) + rng.choice(words) + rng.choice([" ", ",", ", "])
                for _ in range(4)
            ) + rng.choice(["", "! c=d", "// c", "[open ended"])
            dss.Parser.CmdString(line)
            pairs = iter(lambda: (dss.Parser.NextParam(), dss.Parser.StrValue()), ("", ""))
            assert parameters(line) == list(pairs), line
    assert all(parameters(quoted(word)) == [("", word)] for word in words)


def test_all_that_opendss_knows_has_been_judged():
    """A newer OpenDSS may add names. They are refused until someone has looked at them."""
    with engine(Path("none")) as dss:
        executive, classes = dss.Executive, dss.Basic.Classes()
        options = {executive.Option(k + 1).lower() for k in range(executive.NumOptions())}
    left = {
        name for name in options - allowed.OPTIONS if not allowed.SKIPPED_OPTIONS.fullmatch(name)
    }
    assert left == {"datapath"}
    names = {name for kind in classes for name in properties_of(kind.lower())}
    names -= allowed.PROPERTIES | allowed.SKIPPED_PROPERTIES | allowed.DATA_FILES
    assert names == {"usermodel", "shaftmodel", "dynadll"}


def test_random_scripts_write_no_file_and_load_no_library(tmp_path):
    command = [sys.executable, "-m", "tests.opendss.fuzz", tmp_path, "--scripts", "200"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
