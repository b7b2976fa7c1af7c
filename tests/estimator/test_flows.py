"""Error bars of flows and of line-to-line voltages, against truths that are worked by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import gridinv
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.model.model import Model
from gridinv.physics.grid import GROUND, Grid, Load, Node, Source
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import Topology
from gridinv.priors.domains import lone_domain
from gridinv.priors.loads import broad_load_prior
from tests.toy import line, toy_grid, toy_sensors

Z = 0.004 + 0.006j
ENDS = [(0, 1), (1, 2), (1, 3), (1, 4), (1, 5)]
SENSORS = [
    Sensor("v", "v", "bus", 0, 0.001),
    *(Sensor(f"{kind}{k}", kind, "line", k, 0.005, "from") for k in (0, 1) for kind in "pq"),
]


def star():
    """Four spurs from one bus, each with a store that may charge or discharge."""
    lines = (replace(line(k, *ends, Z), rated_ka=(0.05, 0.05)) for k, ends in enumerate(ENDS))
    stores = (Load("storage", k, "", (k, GROUND), 0.3 + 0j, role="free") for k in range(2, 6))
    source = Source("ext_grid", 0, "", (0,), (0.0,), 1.0)
    return Grid("star", tuple(Node(k, 11.0) for k in range(6)), (*lines,), (source,), (*stores,))


def wls(sensors):
    return gridinv.train(star(), sensor_table(sensors), method="wls", exact_grid=True)


@pytest.fixture(scope="module")
def truth():
    grid, rng = star(), np.random.default_rng(0)
    v = power_flow(Network(grid), broad_load_prior(grid).sample(1500, rng)).x
    first, second = np.transpose(ENDS)
    current = (v[:, first] - v[:, second]) / Z
    power = v[:, first] * current.conj()
    exact = np.column_stack([abs(v[:, 0]), power[:, :2].copy().view(float)])
    readings = rng.normal(exact, [sensor.std_dev for sensor in SENSORS])
    return pd.DataFrame(readings, columns=[s.name for s in SENSORS]), power, abs(current)


def sent(table):
    return table.xs("from", axis=1, level="side").to_numpy()


def test_the_error_bars_are_about_as_large_as_the_errors(truth):
    readings, power, current = truth
    result, ka = wls(SENSORS).estimate(readings), current / (11 * 3**0.5)
    for found, std, true in (
        (sent(result.branch_p_mw), sent(result.branch_p_std_mw), power.real),
        (sent(result.branch_q_mvar), sent(result.branch_q_std_mvar), power.imag),
        (sent(result.branch_i_ka), sent(result.branch_i_std_ka), ka),
        (result.loading_percent.values, result.loading_std_percent.values, 100 * ka / 0.05),
        (result.losses_mw.values, result.losses_std_mw.values, Z.real * current**2),
    ):
        ok = (result.status == "ok").to_numpy()
        ratio = np.sqrt(((found - true)[ok] ** 2).mean(0) / (std[ok] ** 2).mean(0))
        assert ((ratio > 0.5) & (ratio < 1.1)).all(), ratio


def test_unmetered_branches_lose_more_than_their_mean_flow_would(truth):
    readings, _, current = truth
    result, true = wls(SENSORS).estimate(readings), Z.real * (current[:, 2:] ** 2).sum()
    at_the_mean = Z.real * (sent(result.branch_p_mw) ** 2 + sent(result.branch_q_mvar) ** 2)
    assert at_the_mean[:, 2:].sum() < 0.75 * true
    assert result.losses_mw.to_numpy()[:, 2:].sum() == pytest.approx(true, rel=0.05)


def test_a_missing_reading_counts_as_a_missing_sensor(truth):
    readings = truth[0].iloc[:5]
    gap = wls(SENSORS).estimate(readings.assign(p1=np.nan))
    lack = wls([s for s in SENSORS if s.name != "p1"]).estimate(readings.drop(columns="p1"))
    assert_allclose(gap.branch_p_std_mw, lack.branch_p_std_mw, rtol=0.1)
    assert_allclose(gap.losses_mw, lack.losses_mw, rtol=0.03)


def test_volts_on_a_balanced_grid_are_line_to_line(truth):
    result = wls(SENSORS).estimate(truth[0].iloc[:2])
    assert_allclose(result.vm_v, 11_000 * result.vm_pu)
    assert_allclose(result.vm_std_v, 11_000 * result.vm_std_pu)
    with pytest.raises(OptionError, match="balanced"):
        _ = result.vm_ll_pu


def test_line_to_line_voltages_match_opendss():
    pytest.importorskip("opendssdirect")
    day = gridinv.simulate("ieee8-3ph", snapshots=24)
    result = gridinv.train("ieee8-3ph", method="wls").estimate(day.readings)
    v = day.vm_pu * np.exp(1j * np.radians(day.va_degree))
    true = np.transpose([v[bus, a] - v[bus, b] for bus, (a, b) in result.vm_ll_pu.columns])
    for error, std in (
        (result.vm_ll_pu - abs(true) / 3**0.5, result.vm_ll_std_pu),
        (result.va_ll_degree - np.angle(true, deg=True), result.va_ll_std_degree + 1e-6),
    ):
        assert 0.25 < np.sqrt(((error / std) ** 2).mean(axis=None)) < 1.3
    assert_allclose(
        (result.vm_ll_v / result.vm_ll_pu).values, 3**0.5 * (result.vm_v / result.vm_pu).iloc[0, 0]
    )


@pytest.mark.parametrize("exact_grid", [True, False])
def test_a_branch_that_is_out_carries_nothing(exact_grid):
    sensors, network = toy_sensors(), Network(toy_grid(), cut=(4,))
    y = toy_grid().nominal[None]
    flow, meters = power_flow(network, y), Meters(network, sensors)
    readings = pd.DataFrame(meters.read(flow.x, flow.y), columns=[s.name for s in sensors])
    model = gridinv.train(toy_grid(), sensor_table(sensors), method="wls", exact_grid=exact_grid)
    domain = lone_domain(model.grid, Topology.of(model.grid.closed, (4,)))
    result = Model(model.params.with_priors(domains=(domain,)), torch.device("cpu")).estimate(
        readings
    )
    for table in (result.branch_p_mw, result.branch_i_std_ka, result.losses_mw):
        assert_allclose(table["line", 4], 0, atol=1e-9)
    current = (flow.x[0, 0] - flow.x[0, 1]) / (0.01 + 0.02j)
    assert_allclose(result.losses_mw["line", 0], 0.01 * abs(current) ** 2, rtol=0.02)
