"""MATPOWER's cases, against the branch model of its manual, worked out here."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import gridinv
from gridinv.errors import GridError
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow

pytest.importorskip("matpowercaseframes")

BASE_MVA = 10.0
BUS = np.array(
    [
        [7, 3, 0, 0, 0, 0, 1, 1, 0, 33, 1, 1.1, 0.9],
        [3, 1, 1.2, 0.4, 0, 0.3, 1, 1, 0, 11, 1, 1.1, 0.9],
        [20, 1, 0.8, 0.3, 0, 0, 1, 1, 0, 11, 1, 1.1, 0.9],
        [4, 1, -0.3, 0, 0, 0, 1, 1, 0, 11, 1, 1.1, 0.9],
    ]
)
GEN = np.array([[20, 5, 0, 9, -9, 1, 10, 0, 9, 0], [7, 0, 0, 9, -9, 1.03, 10, 1, 9, 0]])
BRANCH = np.array(
    [
        [3, 7, 0.005, 0.08, 0.01, 0, 0, 0, 1.02, 3, 1],  # a charged transformer, low side first
        [3, 20, 0.04, 0.03, 0.002, 0, 0, 0, 0, 0, 1],
        [3, 4, 0.05, 0.03, 0, 0, 0, 0, 0, 0, 0],
        [20, 4, 0.03, 0.02, 0, 0, 0, 0, 0, 0, 1],
    ]
)


def voltages(bus=BUS, branch=BRANCH):
    admittance = np.diag(bus[:, 4] + 1j * bus[:, 5]) / BASE_MVA
    for first, second, r, x, b, *_, ratio, shift, on in branch:
        y, t = 1 / complex(r, x), (ratio or 1) * np.exp(1j * np.radians(shift))
        at = [list(BUS[:, 0]).index(bus) for bus in (first, second)]
        own = [[(y + 0.5j * b) / abs(t) ** 2, -y / t.conj()], [-y / t, y + 0.5j * b]]
        admittance[np.ix_(at, at)] += on * np.array(own)
    v, drawn = np.full(4, 1.03 + 0j), (bus[1:, 2] + 1j * bus[1:, 3]) / BASE_MVA
    for _ in range(50):
        v[1:] = np.linalg.solve(
            admittance[1:, 1:], -(drawn / v[1:]).conj() - admittance[1:, 0] * v[0]
        )
    return pd.Series(v, BUS[:, 0].astype(int))


def script(path, bus=BUS, branch=BRANCH, last=""):
    text = f"function mpc = feeder\n% It's a test; [\nmpc.baseMVA = {BASE_MVA};\n"
    for name, table in (("bus", bus), ("gen", GEN), ("branch", branch)):
        rows = "".join("\t".join(map(str, row)) + "; % a row\n" for row in table)
        text += f"mpc.{name} = [\n{rows}];\n"
    path.write_text(f"{text}mpc.gencost = [2 0 0 2 20 0];\n{last}\n")
    return path


def in_kilowatts(path):
    bus = BUS.copy()
    bus[:, 2:4] *= 1e3
    last = "define_constants;\nk = 1e3;\nmpc.bus(:, [PD QD]) = mpc.bus(:, [PD, QD]) / k;"
    return script(path, bus, last=last)


def mat(path):
    path = path.with_suffix(".mat")
    case = {"baseMVA": BASE_MVA, "bus": BUS, "gen": GEN, "branch": BRANCH, "gencost": [2, 0]}
    savemat(path, {"mpc": case}, do_compression=True)
    return path


@pytest.mark.parametrize("write", [script, in_kilowatts, mat])
def test_a_case_solves_as_the_manual_has_it(tmp_path, write):
    grid = gridinv.load_grid(write(tmp_path / "feeder.m"))
    ours = power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown]
    np.testing.assert_allclose(ours, voltages()[grid.labels], atol=1e-8)
    assert "gencost" in " ".join(grid.notes)


def solved(grid):
    return pd.Series(power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown], grid.labels)


@pytest.mark.parametrize("ratio", [0, 1, 1.02])
@pytest.mark.parametrize("mva", [0, 8])
def test_a_rating_is_rate_a_or_none(tmp_path, ratio, mva):
    branch = BRANCH.copy()
    branch[:, 5], branch[0, 8:10] = mva, (ratio, 0)
    grid = gridinv.load_grid(script(tmp_path / "feeder.m", branch=branch))
    for own in grid.branches:
        ka = [mva / np.sqrt(3) / grid.nodes[node].base_kv for node in own.nodes]
        assert own.rated_ka == pytest.approx(ka)


def test_a_generator_holds_its_pv_bus(tmp_path):
    bus = BUS.copy()
    bus[2, 2:4] -= 5, 0.7
    expected = voltages(bus)
    last = f"mpc.bus(3, 2) = 2; mpc.gen(1, 8) = 1; mpc.gen(1, 6) = {abs(expected[20])};"
    grid = gridinv.load_grid(script(tmp_path / "feeder.m", last=last))
    np.testing.assert_allclose(solved(grid), expected, atol=1e-7)


def test_an_isolated_bus_takes_its_branches_with_it(tmp_path):
    bus, branch = BUS.copy(), BRANCH.copy()
    bus[3, 1], branch[3, 4] = 4, 0.1
    grid = gridinv.load_grid(script(tmp_path / "feeder.m", bus, branch))
    bus[3, 2] = 0
    np.testing.assert_allclose(solved(grid)[[3, 20]], voltages(bus)[[3, 20]], atol=1e-8)


@pytest.mark.parametrize("error", [0, 0.01])
def test_a_solved_case_is_compared_with_its_solution(tmp_path, error):
    bus, branch = BUS.copy(), np.hstack([BRANCH, np.ones((4, 6))])
    bus[:, 7:9] = np.column_stack([np.abs(voltages()), np.angle(voltages(), deg=True)])
    bus[2, 7] += error
    notes = " ".join(gridinv.load_grid(script(tmp_path / "feeder.m", bus, branch)).notes)
    assert ("the solution in the file by up to 0.01 pu, at 20" in notes) == bool(error)
    assert ("solution" in notes) == bool(error)


def test_a_branch_goes_by_its_row_and_a_load_by_its_bus(tmp_path):
    rows = [("flow", "p", "line", 4, "to", 1e-9), ("load", "p", "load", 20, "", 1e-9)]
    columns = ["name", "measurement_type", "element_type", "element", "side", "std_dev"]
    rows += [("in", "p", "bus", 20, "", 1e-9), ("end", "p", "bus", 4, "", 1e-9)]
    sensors = pd.DataFrame(rows, columns=columns)
    day = gridinv.simulate(script(tmp_path / "feeder.m"), sensors, snapshots=1).readings.iloc[0]
    assert (day["flow"], day["load"]) == pytest.approx((-day["end"], day["in"]), abs=1e-6)


@pytest.mark.parametrize(
    ("last", "culprit"),
    [
        ("mpc = scale_load(2, mpc);", "line 21: 'mpc = scale_load"),
        ("if 1\nmpc.baseMVA = 1;\nend", "line 21: 'if 1'"),
        ("mpc.branch(2, 1) = 99;", "branch row 2: an end is not in the bus table"),
        ("mpc.bus3p = [1 1];", "bus3p"),
        ("mpc.branch(2, 4) = NaN;", "branch row 2: BR_X is not a number"),
        ("mpc.bus(2, 1) = 7;", "bus row 1, 2: each bus needs"),
    ],
)
def test_what_cannot_be_worked_out_is_refused(tmp_path, last, culprit):
    with pytest.raises(GridError, match=culprit):
        gridinv.load_grid(script(tmp_path / "feeder.m", last=last))
