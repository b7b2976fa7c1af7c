from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gridinv.benchmark.bench import Options, Subject
from gridinv.benchmark.layouts import load_meters, multiplied, sparse_sensors
from gridinv.benchmark.parts.shifts import purity
from gridinv.benchmark.tables import Barred, Table
from gridinv.benchmark.variants import Pipeline
from gridinv.model.model import Model
from gridinv.simulation import Scenario, solve_batched
from tests.toy import toy_grid, toy_sensors


@pytest.fixture(scope="module")
def toy():
    return Subject.of(toy_grid(), toy_sensors(), "toy", Options(quick=True))


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (Barred(1.1, most=1.1), "1.1 (≤ 1.1, met)"),
        (Barred(999, least=1000), "**999 (≥ 1,000, missed)**"),
        (Barred(99.5, 90, 99), "**99.5 (90 to 99, missed)**"),
        (Barred(np.nan, most=1), "**nan (≤ 1, missed)**"),
    ],
)
def test_a_figure_stands_beside_its_bar(cell, text):
    assert str(cell) == text


def test_a_table_keeps_names_as_text_and_gives_strict_json():
    table = Table("T", [{"name": "a|<b>", "x": Barred(np.nan, most=1)}, {"y": 0}])
    assert table.markdown().splitlines()[2:] == [
        "| name | x | y |",
        "| --- | --: | --: |",
        r"| a\|&lt;b> | **nan (≤ 1, missed)** |  |",
        "|  |  | 0 |",
    ]
    assert table.record()["rows"][0]["x"] == {"value": None, "least": None, "most": 1, "met": False}


def test_errors_are_root_mean_square_and_angles_wrap(toy):
    truth = toy.trial().truth
    vm = truth.vm_pu + np.eye(7)[0] * 0.007
    assert toy.trial().errors(vm, truth.va_degree + 359) == pytest.approx((0.007 / 7**0.5, 1))


def test_a_dead_bus_given_a_voltage_is_silently_wrong_only_while_ok(toy):
    lost, live = toy.trial("lost-lateral"), toy.trial().truth.vm_pu
    status = pd.Series(["ok"] * (len(live) - 1) + ["suspect"])
    given = np.where(np.isnan(lost.truth.vm_pu), live, lost.truth.vm_pu)
    std = pd.DataFrame(np.zeros_like(given))
    result = SimpleNamespace(vm_pu=pd.DataFrame(given), vm_std_pu=std, status=status)
    wrong = lost.silently_wrong(result)
    assert wrong.tolist() == (status == "ok").tolist()
    exact = SimpleNamespace(vm_pu=pd.DataFrame(lost.truth.vm_pu), vm_std_pu=std, status=status)
    assert not lost.silently_wrong(exact).any()


@pytest.mark.parametrize("change", ["transfer", "random-taps"])
def test_only_informed_wls_is_told_of_a_change(toy, change):
    trial = toy.trial(change)
    assert trial.informed.vm_pu < 1e-3 < trial.uninformed.vm_pu / 3


def test_purity_by_hand():
    assert purity(np.array([0, 0, 0, 1, 1]), np.array([7, 7, 8, 8, 8])) == 80


def test_without_physics_the_voltages_are_the_learned_inverses(toy, toy_model):
    """Shifting the inverse's voltages moves that variant alone."""
    params, trial = toy_model.params, toy.trial()
    shift = np.zeros(len(params.learned.inverses[0]["offset"]))
    shift[-14:-7] = 0.05
    inverses = tuple(
        t | {"offset": t["offset"] + t["offset"].new(shift)} for t in params.learned.inverses
    )
    sound = Pipeline(toy_model)
    spoiled = Pipeline(Model(params.with_learned(inverses=inverses), toy_model._device))
    np.testing.assert_allclose(spoiled.whole(trial), sound.whole(trial), atol=1e-6)
    moved = spoiled.without_physics(trial) - sound.without_physics(trial)
    np.testing.assert_allclose(moved[:, :7], 0.05, atol=1e-3)


def test_the_linear_variant_is_affine(toy, toy_model):
    inverse = Pipeline(toy_model).linear(np.random.default_rng(0)).inverses[0]
    a, b = inverse.centre.new(toy.trial("random-taps").truth.scenario.y[:2])
    np.testing.assert_allclose(inverse(3 * a - 2 * b), 3 * inverse(a) - 2 * inverse(b), atol=1e-12)


def nominal(grid, sensors):
    time = pd.DatetimeIndex(["2025"])
    return solve_batched(grid, sensors, Scenario(time, grid.nominal[None], grid.closed[None]))


def test_each_copy_of_a_feeder_reads_as_the_original():
    grid, sensors = toy_grid(), [*toy_sensors(), *load_meters(toy_grid())]
    large, copied = multiplied(grid, sensors, 3)
    assert (len(large.shown), len(copied)) == (1 + 3 * 6, 1 + 3 * (len(sensors) - 1))
    one = dict(zip((s.name for s in sensors), nominal(grid, sensors).exact[0], strict=True))
    expected = [one[sensor.name.partition("#")[0]] for sensor in copied]
    np.testing.assert_allclose(nominal(large, copied).exact[0], expected, atol=1e-8)


def test_sparse_sensors_are_at_the_source_the_ends_and_the_head():
    sensors = sparse_sensors(toy_grid())
    assert {s.element for s in sensors if s.measurement_type == "v"} == {0, 4, 6}
    assert {s.element for s in sensors if s.measurement_type == "p"} > {0}
