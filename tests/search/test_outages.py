"""Outages, against the power flow of the toy grid with its switch open."""

from dataclasses import replace

import numpy as np
import pytest

from gridinv.io.sensors import sensor_table
from gridinv.physics.grid import Switch
from tests.estimator.trials import trial
from tests.search.days import DURING, day_with
from tests.toy import toy_grid, toy_sensors

BEHIND = ["v3", "v4", "p1", "q1"]


@pytest.fixture(params=["ciirl", "wls"])
def model(request, train_once):
    table = sensor_table(toy_sensors())
    return train_once(toy_grid(), table, exact_grid=True, method=request.param)


def with_sensors(train_once, names, grid=None):
    sensors = [own for own in toy_sensors() if own.name in names]
    return train_once(grid or toy_grid(), sensor_table(sensors), exact_grid=True, method="wls")


def dead_rows(result):
    assert result.vm_pu[[0, 1, 5, 6]].notna().all(axis=None)
    assert result.vm_pu[3].isna().equals(result.vm_pu[4].isna())
    return np.flatnonzero(result.vm_pu[4].isna()).tolist()


@pytest.mark.parametrize("lost", [[], ["v3", "v4"], BEHIND], ids=["heard", "flows", "silent"])
def test_an_outage_is_followed_from_the_trip_to_the_restoration(model, lost):
    own = day_with(model, closed=[False, False])
    readings = own.readings.copy()
    readings.loc[readings.index[DURING], lost] = np.nan
    result = model.estimate(readings)
    assert dead_rows(result) == [*range(96)][DURING]
    assert (result.status == "ok").mean() > 0.97 and not own.silently_wrong(result).any()
    (event,) = result.outages.itertuples()
    assert (event.start, event.end) == tuple(readings.index[[DURING.start, DURING.stop]])
    assert "2-3 open" in event.devices and {3, 4} <= set(event.buses)
    before = own.truth.scenario.y[DURING.start - 1, 1:3].sum()
    assert event.load_mw == pytest.approx(before, abs=0.03)


def test_a_lost_link_with_no_fall_of_the_load_is_no_outage(model):
    readings = day_with(model).readings.copy()
    readings.loc[readings.index[DURING], BEHIND] = np.nan
    result = model.estimate(readings)
    assert dead_rows(result) == [] and (result.status == "ok").mean() > 0.97


def test_one_snapshot_of_an_outage_is_enough_if_a_voltmeter_shows_it(model):
    row = day_with(model, closed=[False, False]).readings.iloc[DURING.start]
    one = model.estimate_one(row)
    assert (one.status, np.flatnonzero(np.isnan(one.vm_pu)).tolist()) == ("ok", [3, 4])


def test_a_flow_that_a_transfer_makes_zero_is_no_outage(model):
    result = model.estimate(trial(model, "transfer", 96, step=1).readings)
    assert dead_rows(result) == [] and (result.domain == "4-6 closed, 2-3 open").mean() > 0.9


def test_a_large_outage_with_no_sensor_behind_it_is_suspected(train_once):
    model = with_sensors(train_once, ["v0", "v6", "p0", "q0"])
    assert "No sensor lies behind 1 switch" in " ".join(model.notes)
    result = model.estimate(day_with(model, closed=[False, False]).readings)
    assert len(dead_rows(result)) >= 12 and {*dead_rows(result)} <= {*range(96)[DURING]}
    assert set(result.reason.iloc[DURING]) == {"part of the grid may be without supply"}
    assert result.outages["probability"].tolist() == [0.5]
    assert set(model.estimate(day_with(model).readings).status) == {"ok"}


def test_switches_in_series_are_named_together(train_once):
    grid = toy_grid()
    nodes = (*grid.nodes, replace(grid.nodes[3], hidden=True))
    switches = Switch("A", ((2, 8),), True), Switch("B", ((8, 3),), True)
    names = [own.name for own in toy_sensors()]
    model = with_sensors(train_once, names, replace(grid, nodes=nodes, switches=switches))
    result = model.estimate(day_with(model, closed=[True, False]).readings)
    assert set(result.outages["devices"][0].split(" or ")) == {"A open", "B open"}
    assert result.changes.empty
