"""A script of edits, run by OpenDSS itself, gives the voltages of gridinv's corrected grid."""

from dataclasses import replace

import numpy as np
import pytest

from gridinv import load_grid
from gridinv.adapters.cases import list_cases
from gridinv.adapters.corrected import write_corrected
from gridinv.errors import GridError, OutputError
from gridinv.physics.edits import edited
from tests.edits import random_edits
from tests.opendss.helpers import BASES, FEEDERS, SMALL, gaps, nominal_state, write

CASES = [*sorted(FEEDERS.glob("*.dss")), list_cases()["ieee123-3ph"].path]


def saved(folder, master, seed=0):
    filed = load_grid(master)
    edits = random_edits(filed, seed)
    write_corrected(master, edits, edited(filed, edits), folder / "edits.dss")
    return filed, edits


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("master", CASES, ids=lambda path: path.stem)
def test_opendss_solves_the_script_as_gridinv_does_the_edits(tmp_path, master, seed):
    # Plain OpenDSS does not find a file named as on Windows. And gridinv scales a magnetising
    # branch with the leakage, where the script keeps it as filed.
    text = master.read_text().replace(r"(file=Shapes\Home.TXT)", "(1 1 1 1)")
    master = write(tmp_path, text.replace("%imag=0.5", ""), master.name)
    filed, edits = saved(tmp_path, master, seed)
    settle = "set mode=snapshot maxiterations=200 maxcontroliter=200\nsolve\nset controlmode=off"
    both = write(tmp_path, f'redirect "{master}"\n{settle}\nredirect edits.dss\n', "both.dss")
    grid = edited(filed, edits)
    gap = gaps(grid, both)
    if master.stem == "all_delta":  # only the voltages between lines are defined
        gap -= gap.groupby("bus").transform("mean")
    assert np.abs(nominal_state(grid) - nominal_state(filed)).max() > 5e-3
    assert np.abs(gap).max() < 2e-6


def test_the_script_has_the_users_names_and_moves_loads_and_spurs(tmp_path):
    saved(tmp_path, FEEDERS / "overhead.dss")
    text = (tmp_path / "edits.dss").read_text()
    moved = [line.split(" bus")[0].lower() for line in text.splitlines() if "filed on" in line]
    assert sorted(moved) == [
        'edit "load.old mill"',
        "edit line.lane",
        "edit pvsystem.barn",
        "edit transformer.pole wdg=1",
    ]
    assert 'Edit Line.Lane bus1="Top#1.' in text


def test_only_an_earlier_script_of_edits_is_overwritten(tmp_path):
    master = write(tmp_path, SMALL + BASES)
    filed, edits = saved(tmp_path, master)
    saved(tmp_path, master, seed=1)
    part = write(tmp_path, "New Load.Other bus1=Tail\n", "loads.dss")
    for path, words in (
        (part, "did not write"),
        (master, "the input"),
        (tmp_path / "a.json", ".dss"),
    ):
        with pytest.raises(OutputError, match=words):
            write_corrected(master, edits, edited(filed, edits), path)
    assert part.read_text().startswith("New Load")


def test_a_grid_that_has_changed_since_the_training_is_refused(tmp_path):
    master = write(tmp_path, SMALL + BASES)
    filed, edits = saved(tmp_path, master)
    write(tmp_path, SMALL + BASES + "redirect edits.dss\n")
    with pytest.raises(GridError, match="not the grid that the model was trained on"):
        write_corrected(master, edits, edited(filed, edits), tmp_path / "twice.dss")
    assert not (tmp_path / "twice.dss").exists()


STREET = f"""{SMALL}New LineCode.Thin r1=0.6 x1=0.4 r0=1.2 x0=1 units=km
New LineCode.Thick r1=0.2 x1=0.3 r0=0.6 x0=1 units=km
New Line.Spur bus1=Tail bus2=Far linecode=Thin length=2
New Transformer.T buses=[Far Low] kvs=[12.47 0.48] kvas=[500 500]
New Load.Home phases=1 bus1=Low.1 kv=0.277 kw=40
Set VoltageBases=[12.47 0.48]
CalcVoltageBases
"""


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("linecode=Thin", "linecode=Thick", "Line.Spur"),
        ("r1=0.6", "r1=0.9", "Line.Spur"),
        ("CalcV", "BatchEdit Line.^s length=3\nCalcV", "Line.Spur"),
        ("kvas=[500 500]", "kvas=[500 500]\n~ taps=[1 1.05]", "Transformer.T"),
        ("Low.1", "Low.2", "Load.Home"),
        ("Thin length=2", "Thin length=2 normamps=100", "Line.Spur"),
        ("kw=40", "kw=30", None),
        ("Thin length=2", "THIN, Len = 2 faultrate=1 ! checked", None),
    ],
)
def test_a_later_edit_of_the_model_outranks_its_correction(tmp_path, old, new, stale):
    saved(tmp_path, write(tmp_path, STREET))
    lines = (tmp_path / "edits.dss").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(f"Edit {stale} ")]
    assert len(lines) - len(kept) == bool(stale)
    write(tmp_path, "\n".join(kept), "kept.dss")
    later = STREET.replace(old, new)
    grid = load_grid(write(tmp_path, later + "Redirect edits.dss\n" * 2))
    assert gaps(grid, write(tmp_path, later + "Redirect kept.dss\n")).abs().max() < 1e-6
    named = [note.rpartition(": ")[2] for note in grid.notes if "have changed" in note]
    assert named == [f"{stale}."] * bool(stale)


def test_opendss_itself_keeps_a_later_length_in_any_unit(tmp_path):
    filed, edits = saved(tmp_path, write(tmp_path, STREET))
    spur = [branch.name for branch in filed.branches].index("Spur")
    later = STREET.replace("Thin length=2", "Thin length=5000 units=m")
    scaled = tuple((k, added * (2.5 if k == spur else 1)) for k, added in edits.asymmetries)
    longer = edited(load_grid(write(tmp_path, later)), replace(edits, asymmetries=scaled))
    assert gaps(longer, write(tmp_path, later + "Redirect edits.dss\n")).abs().max() < 2e-6


def test_the_corrections_keep_the_ratings_and_hold_in_a_model_that_is_not_solved(tmp_path):
    text = SMALL + "~ kw=2000\nLine.Main.R1=0.3\nNew Line.Spur bus1=Tail bus2=Far normamps=90\n"
    filed, edits = saved(tmp_path, write(tmp_path, text))
    grid = load_grid(write(tmp_path, text + "Redirect edits.dss\n"))
    assert np.abs(nominal_state(grid) - nominal_state(edited(filed, edits))).max() < 1e-6
    assert [max(b.rated_ka) for b in grid.branches if b.kind == "line"] == [0, 0.09]


def test_a_second_run_keeps_the_corrections_of_the_first(tmp_path):
    master = write(tmp_path, STREET)
    saved(tmp_path, master, seed=1)
    first = (tmp_path / "edits.dss").read_text()
    for _ in range(2):
        saved(tmp_path, master)
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == [first]

    write(tmp_path, STREET + "Redirect edits.dss\n")
    with pytest.raises(OutputError, match="overwrite the input"):
        saved(tmp_path, master, seed=2)
    (tmp_path / "second").mkdir()
    once, edits = saved(tmp_path / "second", master, seed=2)
    write(tmp_path, STREET + "Redirect edits.dss\nRedirect second/edits.dss\n")
    twice = load_grid(master)
    assert not twice.notes
    assert np.abs(nominal_state(twice) - nominal_state(edited(once, edits))).max() < 2e-6
