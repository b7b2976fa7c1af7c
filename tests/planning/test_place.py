from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import sparse

import gridinv
from gridinv.api import load_sensors
from gridinv.benchmark.bench import Options, Subject
from gridinv.benchmark.calibration.draws import with_line_errors
from gridinv.benchmark.placement import against_chance, report_cost, with_errors
from gridinv.cli import commands
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.physics.grid import Node
from gridinv.physics.sensors import Sensor
from gridinv.placement.posterior import Covariance
from gridinv.placement.search import Outlook, plan
from gridinv.placement.sites import open_sites
from gridinv.priors.tolerances import EXACT, Tolerances
from tests.toy import line, toy_grid, toy_sensors

HEAD = toy_sensors()[:1] + toy_sensors()[6:8]  # the voltage, P and Q at the source


@pytest.mark.parametrize("seed", range(5))
def test_updates_match_the_posterior_by_inversion(seed):
    rng = np.random.default_rng(seed)
    f, h, g, shifts = (rng.normal(size=size) for size in ((6, 8), (9, 6), (4, 6), (9, 2)))

    def explained(rows):
        inverse = np.linalg.inv(h[rows] @ f @ f.T @ h[rows].T + np.eye(len(rows)))
        columns = np.hstack([h[rows] @ f @ f.T @ g.T, shifts[rows]])
        return np.diag(columns.T @ inverse @ columns)

    belief = Covariance(sparse.csr_array(f), h[:3], h[3:], np.array([[4, 5]]), g, shifts)
    for row, sign in ((0, 1), (1, 1), (2, 1), (1, -1)):
        belief.update(row, sign)
    rows = [0, 1, 2, 3, 5]
    assert belief.explained == pytest.approx(explained(rows))
    assert belief.gains()[0] == pytest.approx(explained([*rows, 7, 8]) - explained(rows))


@pytest.mark.parametrize("tolerances", [EXACT, Tolerances()])
def test_the_plan_is_the_best_of_all_choices(tolerances):
    sites = open_sites(toy_grid(), HEAD)
    outlook, errors = Outlook(toy_grid(), HEAD, sites, tolerances), []
    for choice in (c for n in (2, 3) for c in combinations(range(len(sites)), n)):
        if sum(len(sites[k]) for k in choice) == 3:
            for sign in (1, -1):
                for k in choice:
                    outlook.update(k, sign)
                errors += [outlook.error] * (sign > 0)
    assert plan(toy_grid(), HEAD, 3, tolerances)[-1].error == pytest.approx(min(errors), rel=1e-3)


def test_the_predicted_error_is_that_of_the_trained_estimator(ieee8_model):
    days = gridinv.simulate(ieee8_model.grid, snapshots=2000)
    error = ((ieee8_model.estimate(days.readings).vm_pu - days.vm_pu) ** 2).mean(axis=None) ** 0.5
    assert gridinv.place("ieee8", add=1).ranking.vm_error_pu[0] == pytest.approx(error, rel=0.15)


@pytest.mark.slow
def test_the_predicted_error_with_tolerances_is_that_on_wrong_grids():
    grid, sizes = gridinv.load_grid("ieee8"), {"voltmeter": 0, "meter": 0}
    model, squares = gridinv.train(grid, method="dipdnn", tolerances=sizes), []
    for seed in range(40):
        days = gridinv.simulate(with_line_errors(grid, seed), snapshots=96, seed=seed)
        result = model.estimate(days.readings)
        misses = result.vm_pu - days.vm_pu, result.va_degree - days.va_degree
        squares.append([(miss**2).mean(axis=None) for miss in misses])
    vm, va = np.sqrt(np.mean(squares, axis=0))
    predicted = gridinv.place(grid, add=1, tolerances=sizes).ranking.loc[0]
    assert predicted.vm_error_pu == pytest.approx(vm, rel=0.25)
    assert va < predicted.va_error_degree < 3 * va  # it counts heavy solar and charging too


def test_a_transformer_of_unknown_ratio_gets_a_voltmeter():
    toy, spur = toy_grid(), line(5, 1, 8, z=0.001 + 0.004j)
    grid = replace(
        toy,
        nodes=(*toy.nodes, Node(8, 0.4)),
        branches=(*toy.branches, replace(spur, kind="trafo", sides=("hv", "lv"), conductors=False)),
    )
    sensors = sensor_table(toy_sensors())
    exact, usual = (gridinv.place(grid, sensors, add=1, exact_grid=e) for e in (True, None))
    assert usual.ranking.sensors[1] == "v_8"
    assert usual.ranking.vm_error_pu[0] == pytest.approx(0.025 / 8**0.5, rel=0.1)
    assert usual.ranking.vm_error_pu[1] < 0.3 * usual.ranking.vm_error_pu[0]
    assert exact.ranking.sensors[1] != "v_8"


def test_the_command_takes_tolerances():
    def run(*flags):
        return CliRunner().invoke(commands, ["place", "--case", "ieee8", "--add", "1", *flags])

    kinds = [], ["--exact-grid"], ["--inexact-grid"], ["--tolerance", "length=40%"]
    errors = [float(run(*flags).stdout.splitlines()[1].split()[-1]) for flags in kinds]
    assert errors[0] == errors[1] < errors[2] < errors[3]
    assert run("--exact-grid", "--tolerance", "length=5%").exit_code == 2


def test_the_first_voltmeter_goes_behind_the_unseen_tap():
    placed = gridinv.place(toy_grid(), sensor_table(HEAD), add=5, exact_grid=True)
    assert placed.ranking.sensors[1] in ("v_2", "v_3", "v_4")
    assert "tap RG" in ", ".join(placed.ranking.reveals)
    assert "switch 2-3" in ", ".join(placed.ranking.reveals)
    assert "tap RG" not in placed.unseen
    assert placed.ranking.vm_error_pu.is_monotonic_decreasing


@pytest.mark.parametrize("add", [1, 2, 7, 13, 14])
def test_exactly_that_many_rows_are_added(add):
    table = gridinv.place(toy_grid(), sensor_table(HEAD), add=add).sensors
    sensors = load_sensors(table, toy_grid())
    assert sensors[:3] == HEAD
    assert len({replace(sensor, name="") for sensor in sensors}) == 3 + add


@pytest.mark.parametrize("add", [0, 1.5, 15])
def test_an_impossible_number_is_refused(add):
    with pytest.raises(OptionError, match=str(add)):
        gridinv.place(toy_grid(), sensor_table(HEAD), add=add)


def test_noise_comes_from_like_sensors_and_names_are_new():
    def noise(sensors):
        return {s.name: s.std_dev for site in open_sites(toy_grid(), sensors) for s in site}

    alike = noise([*toy_sensors()[:-1], Sensor("v_2", "p", "load", 1, 0.5)])
    assert alike.pop("v_2_2") == 0.001
    assert alike == {f"{q}_{line}": 0.005 for q in "pq" for line in ("1-5", "3-4", "5-6")}
    # Line 1-5 carries about 0.7 of the 1.96 MVA at the head.
    assert noise(HEAD)["p_1-5"] == pytest.approx(0.005 * 0.7 / 1.96, rel=0.05)


def test_a_grid_may_start_with_no_sensors():
    assert len(gridinv.place(toy_grid(), add=4).sensors) == 4


@pytest.mark.parametrize("case", ["ieee8", "ieee8-3ph"])
def test_the_command_writes_old_and_new_sensors(case, tmp_path):
    if case.endswith("3ph"):
        pytest.importorskip("opendssdirect")
    path, grid = tmp_path / "planned.csv", gridinv.load_grid(case)
    run = CliRunner().invoke(commands, ["place", "--case", case, "--add", "9", "-o", str(path)])
    assert run.exit_code == 0, run.output
    assert load_sensors(path, grid)[:-9] == load_sensors(None, grid)
    assert all(name in run.output for name in pd.read_csv(path).name[-9:])
    again = ["place", "--case", case, "--sensors", str(path), "--add", "1", "-o", str(path)]
    assert CliRunner().invoke(commands, again).exit_code == 2


@pytest.mark.slow
def test_the_benchmark_sets_the_plan_against_chance(toy_model):
    subject = Subject.of(toy_grid(), HEAD, "head", Options(quick=True))
    rows = against_chance(subject, "wls").rows
    error = {row["sensors"]: row["1e-4 pu"] for row in rows if row["loads"] == "together"}
    assert error["placed"] < 0.7 * error["present"]
    error = {row["sensors"]: row["1e-4 pu"] for row in with_errors(subject, "wls").rows}
    assert error["placed"] < 0.7 * error["present"]
    saved = Subject(subject.feeder, toy_sensors(), "all", toy_model)
    assert 0.05 < report_cost(saved).bars[1].value < 5
