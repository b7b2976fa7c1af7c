"""Faults of whole columns, and readings that no usual load explains."""

from dataclasses import replace

import numpy as np
import pytest

from gridinv.io.sensors import sensor_table
from gridinv.physics.sensors import Sensor
from tests.calibration.histories import swapped
from tests.estimator.trials import trial
from tests.search.days import DURING, day_with
from tests.toy import toy_grid, toy_sensors


@pytest.fixture
def day(ieee123_model):
    return trial(ieee123_model, "none", 96, step=1)


def test_swapped_voltmeters_are_named_and_move_no_tap(ieee123_model, day):
    result = ieee123_model.estimate(swapped(day.readings, ("v_11", "v_83")))
    assert "'v_11' and 'v_83' are swapped" in " ".join(result.notes)
    assert result.changes.empty and not day.silently_wrong(result).any()


def test_p_and_q_swapped_at_every_meter_are_named(ieee123_model, day):
    pairs = [(name, "q" + name[1:]) for name in day.readings if name.startswith("p_")]
    result = ieee123_model.estimate(swapped(day.readings, *pairs))
    assert "P and Q at every other meter" in " ".join(result.notes)
    assert not day.silently_wrong(result).any()


def test_noise_far_above_what_is_stated_is_named(ieee123_model, day):
    noise = 10 * (day.values - day.truth.exact) * day.readings.columns.str.startswith("v_")
    result = ieee123_model.estimate((day.readings + noise)[:16])
    assert "far noisier than their std_dev" in " ".join(result.notes)
    assert set(result.status) <= {"suspect", "failed"}


def test_a_stalled_link_gives_no_estimates(toy_model):
    readings = day_with(toy_model).readings.copy()
    readings.iloc[DURING] = readings.iloc[DURING.start - 1]
    result = toy_model.estimate(readings)
    assert np.flatnonzero(result.status == "failed").tolist() == [*range(96)][DURING]
    assert set(result.reason.iloc[DURING]) == {"the readings only repeat the last snapshot"}


def test_quarter_hours_of_energy_given_as_power_are_named(train_once):
    meters = [Sensor(f"P{k}", "p", "load", k, 0.002) for k in (1, 3, 4, 5, 6)]
    table = sensor_table([*toy_sensors(), *meters])
    model = train_once(toy_grid(), table, exact_grid=True, method="wls")
    readings = day_with(model).readings[::4].copy()
    readings[[own.name for own in meters]] /= 4
    result = model.estimate(readings)
    assert "energy of 15 minutes" in " ".join(result.notes)
    assert set(result.rejected["sensor"]) == {own.name for own in meters}


def test_flows_that_agree_overrule_loads_filed_far_too_small(toy_model, train_once):
    grid, own = toy_grid(), day_with(toy_model)
    small = replace(grid, loads=tuple(replace(load, power=load.power / 12) for load in grid.loads))
    model = train_once(small, sensor_table(toy_sensors()), exact_grid=True, method="wls")
    result = model.estimate(own.readings)
    assert (result.status == "ok").mean() > 0.97
    assert own.score(result).vm_pu < 2 * own.informed.vm_pu
