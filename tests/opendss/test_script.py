import subprocess
import sys
from pathlib import Path

import pytest

from gridinv.adapters.opendss import read_grid
from gridinv.errors import GridError
from tests.opendss.helpers import BASES, SMALL, write


def test_reading_leaves_the_folders_as_they_were(tmp_path, monkeypatch):
    reports = """New EnergyMeter.M Line.Main
New LoadShape.S npts=2 mult=[1 2] action=dblsave
Set DataPath=. DemandInterval=true TraceControl=yes
Solve
Show Voltages
sh currents
Export Voltages mine.csv
Plot Profile
Save Circuit dir=saved
Dump
"""
    write(tmp_path / "model", SMALL + BASES)
    path = write(tmp_path / "model", "Compile (feeder.dss)\n" + reports, "run.dss")
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert len(read_grid(path.relative_to(tmp_path)).shown) == 6
    assert sorted(tmp_path.rglob("*")) == before
    assert Path.cwd() == tmp_path


def test_a_script_written_on_windows_is_read(tmp_path):
    write(tmp_path / "My Parts", "New Line.Spur tail FarEnd ! to FAREND\r\n", "spur.dss")
    write(tmp_path / "My Parts", "tail, 3, 4\n", "xy.csv")
    main = '/* New Nonsense\n*/\nvar @part=spur\nCompile "MY PARTS\\Spur"\n'
    grid = read_grid(write(tmp_path, f"\ufeff{SMALL}{main}{BASES}BusCoords XY.CSV // drawn\n"))
    positions = {node.bus: node.position for node in grid.nodes}
    assert positions == {"Head": None, "Tail": (3, 4), "FarEnd": None}


def test_data_files_are_found_in_a_folder_with_brackets(tmp_path):
    folder = tmp_path / "feeder (1)"
    write(folder, "1,700\n2,1200\n", "kw.csv")
    shape = "New LoadShape.S npts=2 mult=(file=kw.csv, col=2) useactual=yes\nLoad.Town.Yearly=S\n"
    grid = read_grid(write(folder, SMALL + shape))
    assert sum(load.power.real for load in grid.loads) == pytest.approx(1.2)


def test_names_beyond_ascii_are_kept(tmp_path):
    grid = read_grid(write(tmp_path, SMALL.replace("Tail", "Übach") + BASES), name="Mine")
    assert (grid.name, list(grid.labels.unique("bus"))) == ("Mine", ["Head", "Übach"])


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("New Line.Bad bus1=Tail bus2=Far colour=red", "colour"),
        ("New Line.Bad bus1=Tail bus2=Far linecode=absent", "absent"),
        ("New Transformer.T windings=1", "windings"),
        ("Frobnicate", "Frobnicate"),
        ("Redirect absent.dss", "absent.dss"),
        ("Redirect part.dss", "calls itself"),
        ("New LoadShape.S npts=2 csvfile=absent.csv", "absent.csv"),
        ("DOScmd echo hello", "DOScmd"),
    ],
)
def test_an_error_names_its_file_and_line(tmp_path, line, culprit):
    write(tmp_path, f"! a comment\n\n{line}\n", "part.dss")
    with pytest.raises(GridError, match=rf"part\.dss, line 3: .*{culprit}"):
        read_grid(write(tmp_path, SMALL + "Redirect part.dss\n"))


def test_a_missing_file_and_one_with_no_circuit_are_refused(tmp_path):
    with pytest.raises(GridError, match="cannot be read"):
        read_grid(tmp_path / "absent.dss")
    with pytest.raises(GridError, match="makes no circuit"):
        read_grid(write(tmp_path, "! nothing\n"))


def test_the_callers_own_engine_is_left_alone(tmp_path):
    import opendssdirect as dss

    dss.Text.Command("New Circuit.theirs")
    allowed = dss.Basic.AllowEditor()
    read_grid(write(tmp_path, SMALL))
    assert (dss.Circuit.Name(), dss.Basic.AllowEditor()) == ("theirs", allowed)


def test_without_the_extra_the_package_imports_and_says_what_to_install():
    code = (
        "import sys; sys.modules['opendssdirect'] = None\n"
        "from gridinv.adapters.opendss import read_grid; read_grid('feeder.dss')"
    )
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert "GridError" in run.stderr.splitlines()[-1]
    assert "gridinv[opendss]" in run.stderr.splitlines()[-1]


THREADS = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from gridinv.adapters.opendss import read_grid

for name, thread in {name: ThreadPoolExecutor(1) for name in "ABC"}.items():
    os.environ.update({f"{name}_{k}": "1" for k in range(2000)})
    print(len(thread.submit(read_grid, sys.argv[1]).result().shown))
"""


def test_new_threads_read_models_after_the_environment_has_grown(tmp_path):
    command = [sys.executable, "-c", THREADS, write(tmp_path, SMALL + BASES)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["6"] * 3), done.stderr
