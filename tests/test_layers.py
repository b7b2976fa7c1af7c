"""The import rule: a folder imports only from the rows below its own."""

import ast
from pathlib import Path

import pytest

from gridinv import jit

PACKAGE = Path(__file__).parents[1] / "gridinv"
ROWS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["benchmark", "plot"],
    ["fleet"],
    ["report"],
    ["checks", "placement", "validation"],
    ["pipeline"],
    ["api", "summary"],
    ["adapters/mosaik", "adapters/pandapower/timeseries"],
    ["model"],
    ["studies"],
    ["adapters"],
    ["io"],
    ["training"],
    ["calibration", "recovery"],
    ["results"],
    ["inference"],
    ["engines"],
    ["decoder"],
    ["trained"],
    ["priors"],
    ["readings"],
    ["dipdnn", "ciirl", "simulation"],
    ["physics", "jit"],
    ["atomic", "limits", "bad_data"],
    ["errors"],
]
ROW = {name: k for k, row in enumerate(ROWS) for name in row}
# The benchmark races other estimators, so it has to call them.
HOMES = {
    **dict.fromkeys(("pandapower", "opendssdirect", "dss"), ("adapters", "benchmark")),
    **dict.fromkeys(("mosaik", "mosaik_api_v3"), ("adapters",)),
    "llvmlite": ("jit",),
    "click": ("cli",),
    "pickle": (),
}


def imported(source):
    """The dotted name of all that a module imports, wherever it does so."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return [
        (path.relative_to(PACKAGE).with_suffix(""), name)
        for path in sorted(PACKAGE.rglob("*.py"))
        for name in imported(path.read_text(encoding="utf-8"))
    ]


def place(parts):
    """The name that a module has in ROWS: its own, or else its folder's."""
    names = ("/".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next((name for name in names if name in ROW), "__init__")


def test_every_folder_has_a_row():
    folders = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in PACKAGE.rglob("*.py")}
    assert folders == {name.split("/")[0] for name in ROW}


def test_a_folder_imports_only_from_the_rows_below(imports):
    inside = [(module, place(name[1:])) for module, name in imports if name[0] == "gridinv"]
    upwards = {
        f"{module} imports {target}"
        for module, target in inside
        if target != place(module.parts) and ROW[target] <= ROW[place(module.parts)]
    }
    assert inside and upwards == set()


def test_each_outside_tool_stays_in_its_folder(imports):
    strays = {
        f"{module} imports {name[0]}"
        for module, name in imports
        if name[0] in HOMES and module.parts[0] not in HOMES[name[0]]
    }
    assert strays == set()


def test_the_networks_know_nothing_of_grids(imports):
    networks = [name for module, name in imports if module.parts[0] in ("ciirl", "dipdnn", "jit")]
    assert networks and [name for name in networks if name[:2] == ["gridinv", "physics"]] == []


def test_the_compiler_is_imported_only_by_its_public_names(imports):
    past_the_door = {
        f"{module} imports {'.'.join(name)}"
        for module, name in imports
        if module.parts[0] != "jit"
        and name[:2] == ["gridinv", "jit"]
        and not set(name[2:]) <= set(jit.__all__)
    }
    assert past_the_door == set()
