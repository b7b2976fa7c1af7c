import copy

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from pandapower.control import ConstControl, DiscreteTapControl, run_control
from pandapower.control.basic_controller import Controller
from pandapower.timeseries import DFData, OutputWriter, run_timeseries

import gridinv
from gridinv.adapters.pandapower.timeseries import (
    EstimateControl,
    MeasuredRun,
    SimulatedRun,
    TrackerControl,
)
from gridinv.adapters.pandapower.timeseries_sensors import NetSensors
from gridinv.errors import GridError, OptionError, ReadingError
from gridinv.physics.sensors import Sensor

SENSORS = pd.DataFrame(
    [
        ("v_top", "v", "bus", 50, "", 0.001, ""),
        ("v_bar", "v", "bus", 7, "", 0.001, ""),
        ("v_end", "v", "bus", 12, "", 0.02, "kV"),
        ("p_head", "p", "line", 0, "from", 10.0, "kW"),
        ("q_head", "q", "line", 0, "from", 0.01, ""),
        ("p_tail", "p", "line", 1, "from", 0.01, ""),
        ("q_tail", "q", "line", 1, "from", 0.01, ""),
    ],
    columns=["name", "measurement_type", "element_type", "element", "side", "std_dev", "unit"],
)
IN_PANDAPOWER_UNITS = [1, 1, 1 / 20, 1e-3, 1, 1, 1]


@pytest.fixture(scope="module")
def feeder():
    net = pp.create_empty_network()
    pp.create_buses(net, 4, [110, 20, 20, 20], index=[50, 7, 30, 12])
    pp.create_ext_grid(net, 50)
    pp.create_transformer(net, 50, 7, "25 MVA 110/20 kV")
    pp.create_lines(net, [7, 30], [30, 12], 5, "NA2XS2Y 1x95 RM/25 12/20 kV")
    pp.create_loads(net, [30, 12], [2, 2], [0.6, 0.6], index=[9, 4])
    pp.set_user_pf_options(net, numba=False)
    return net


@pytest.fixture
def net(feeder):
    return copy.deepcopy(feeder)


@pytest.fixture(scope="module")
def model(feeder):
    return gridinv.train(feeder, SENSORS, device="cpu", exact_grid=True)


def series(net, run, steps, **options):
    writer = OutputWriter(net, log_variables=[("res_bus", "vm_pu"), ("trafo", "tap_pos")])
    for column in ("vm_pu", "p_mw", "vm_std_pu", "status_code"):
        writer.log_variable("res_bus_est", column, index=net.bus.index)
    run_timeseries(net, range(steps), run=run, verbose=False, **options)
    return writer.output


def vary_loads(net, scaling):
    ConstControl(net, "load", "scaling", [9, 4], [0, 0], DFData(pd.DataFrame(scaling)))


def feed(net, readings):
    net.measurement = pd.DataFrame({"name": readings.columns, "value": np.nan})
    data = DFData(readings.reset_index(drop=True))
    ConstControl(net, "measurement", "value", net.measurement.index, list(readings), data)


class Spy(Controller):
    """Keeps every voltage that a controller could see."""

    def __init__(self, net, **options):
        super().__init__(net, **options)
        self.seen = []

    def time_step(self, net, time):
        if time:
            self.is_converged(net)

    def is_converged(self, net):
        self.seen.append((net.res_bus.vm_pu.copy(), net.res_bus_est.vm_pu.copy()))
        return True


def test_measured_run_agrees_with_the_batch_whatever_the_order_and_units(net, model):
    readings = gridinv.simulate(model.grid, SENSORS, snapshots=5).readings
    readings.iloc[2, 1] = np.nan
    feed(net, (readings * IN_PANDAPOWER_UNITS).iloc[:, ::-1])
    net.bus = net.bus.sort_index()
    logged, batch = (
        series(net, MeasuredRun(model), 5, check_controllers=False),
        model.estimate(readings),
    )
    assert np.allclose(logged["res_bus_est.vm_pu"], batch.vm_pu[net.bus.index], atol=1e-5)
    assert np.allclose(logged["res_bus_est.p_mw"], batch.p_mw[net.bus.index], atol=1e-3)
    assert (logged["res_bus_est.status_code"] == 3).all(axis=None)


def test_unnamed_measurements_are_matched_as_in_training(net):
    pp.runpp(net)
    for bus in net.bus.index:
        pp.create_measurement(net, "v", "bus", net.res_bus.vm_pu[bus], 1e-4, bus)
    MeasuredRun(gridinv.train(net, net.measurement, method="wls", exact_grid=True))(net)
    assert np.allclose(net.res_bus_est.vm_pu, net.res_bus.vm_pu, atol=2e-4)


@pytest.mark.parametrize(
    ("names", "values", "culprit"),
    [
        (["v_top", "v_typo"], [1, 1], "'v_typo'"),
        (["v_top", "v_top"], [1, 1], "2 rows named 'v_top'"),
        (["v_top"], ["high"], "'high'"),
        ([], [], "no readings"),
    ],
)
def test_bad_measurements_are_named_and_leave_no_old_estimate(net, model, names, values, culprit):
    SimulatedRun(model)(net)
    net.measurement = pd.DataFrame({"name": names, "value": values})
    with pytest.raises(ReadingError, match=culprit):
        MeasuredRun(model)(net)
    assert net.res_bus_est.vm_pu.isna().all()


def test_another_network_is_refused(net, model):
    net.line.index = [0, 5]
    with pytest.raises(GridError, match="res_line lacks the rows 1"):
        SimulatedRun(model)(net)
    pp.toolbox.drop_buses(net, [12])
    with pytest.raises(GridError, match="buses 12"):
        SimulatedRun(model)(net)


def test_simulated_run_follows_the_truth_and_its_seed(net, model):
    vary_loads(net, np.linspace(0.3, 1.1, 10))
    first, again, other = (series(net, SimulatedRun(model, seed=s), 10) for s in (1, 1, 2))
    plain = OutputWriter(net, log_variables=[("res_bus", "vm_pu"), ("trafo", "tap_pos")])
    run_timeseries(net, range(10), verbose=False)
    assert np.allclose(first["res_bus.vm_pu"], plain.output["res_bus.vm_pu"])
    error = first["res_bus_est.vm_pu"] - first["res_bus.vm_pu"]
    assert 0.3 < (error / first["res_bus_est.vm_std_pu"]).stack().std() < 2
    assert first["res_bus_est.vm_pu"].equals(again["res_bus_est.vm_pu"])
    assert not first["res_bus_est.vm_pu"].equals(other["res_bus_est.vm_pu"])


@pytest.mark.slow
def test_simulated_run_works_with_the_default_logs(net, model):
    vary_loads(net, [0.3, 1.0])
    OutputWriter(net)
    run_timeseries(net, range(2), run=SimulatedRun(model), verbose=False)
    estimated = net.res_bus_est.vm_pu
    pp.runpp(net)
    assert np.allclose(estimated, net.res_bus.vm_pu, atol=4e-3)


def test_sensors_read_the_callers_own_elements(net):
    pp.create_sgen(net, 12, 0.5, index=3)
    pp.create_ward(net, 30, 0.1, 0, 0.2, 0)
    pp.create_shunt(net, 12, -0.4)
    places = [("p", "load", 4), ("p", "sgen", 3), ("p", "ward", 0), ("q", "bus", 12)]
    sensors = [Sensor(str(k), *place, 0.01) for k, place in enumerate(places)]
    reader = NetSensors(gridinv.load_grid(net), net, sensors)
    pp.runpp(net)
    ward = 0.1 + 0.2 * net.res_bus.vm_pu[30] ** 2
    assert reader.read() == pytest.approx([2, 0.5, ward, 0.6])


def test_tap_control_from_estimates_removes_the_violations(net, model):
    vary_loads(net, np.linspace(0.3, 1.3, 6))
    before = series(net, SimulatedRun(model), 6)["res_bus.vm_pu"]
    DiscreteTapControl(net, 0, 1.005, 1.03)
    EstimateControl(net)
    spies = [Spy(net, level=level, order=-5) for level in (-3, 0, 4)]
    after = series(net, SimulatedRun(model), 6)
    assert (before < 0.97).any(axis=None)
    assert after["res_bus.vm_pu"].stack().between(0.97, 1.035).all()
    assert all(seen.equals(estimate) for spy in spies for seen, estimate in spy.seen)
    assert all(len(spy.seen) > 6 for spy in spies)
    assert (after["res_bus.vm_pu"][50] == 1).all()  # the log holds the truth
    assert (after["res_bus_est.vm_pu"][50] != 1).all()


def test_a_controller_gets_no_voltage_from_a_suspect_or_failed_estimate(net, model):
    nonsense = [1.0, 0.9, 1.08, 9.0, -4.0, -7.0, 5.0]
    feed(net, pd.DataFrame([[np.nan] * 7, nonsense], columns=SENSORS.name))
    DiscreteTapControl(net, 0, 1.2, 1.3)  # would act on any voltage
    EstimateControl(net)
    logged = series(net, run := MeasuredRun(model), 2)
    assert logged["res_bus_est.status_code"][7].tolist() == [0, 1]
    assert logged["res_bus_est.vm_pu"].isna().all(axis=None)
    assert (logged["trafo.tap_pos"] == 0).all(axis=None)
    assert run.snapshot.status == "suspect"
    assert np.isfinite(run.snapshot.vm_pu).all()


def test_a_diverged_step_is_logged_as_failed_and_the_next_recovers(net, model):
    vary_loads(net, [1, 500, 1])
    EstimateControl(net)
    logged = series(net, SimulatedRun(model), 3, continue_on_divergence=True)
    assert logged["res_bus_est.status_code"][7].tolist() == [3, 0, 3]
    assert net.res_bus.vm_pu[50] == 1


def test_the_controller_refuses_to_pass_the_truth_off_as_an_estimate(net):
    EstimateControl(net)
    with pytest.raises(OptionError, match="run=SimulatedRun"):
        run_control(net)


def test_a_tracker_holds_a_reading_that_stays_away(net, model):
    readings = gridinv.simulate(model.grid, SENSORS, snapshots=3).readings * IN_PANDAPOWER_UNITS
    readings = readings.reset_index(drop=True)
    readings.iloc[1:] = np.nan
    net.measurement = pd.DataFrame({"name": readings.columns, "value": np.nan})
    ConstControl(net, "measurement", "value", range(7), list(readings), DFData(readings))
    TrackerControl(net, model.tracker(), "5min")
    log = series(net, MeasuredRun(model), 3)
    assert (log["res_bus_est.status_code"] == 3).all(axis=None)
    assert np.ptp(log["res_bus_est.vm_pu"][12]) < 1e-3
    assert np.all(np.diff(log["res_bus_est.vm_std_pu"][12]) > 0)


def test_a_position_is_read_from_the_network(net, model):
    net.trafo.at[0, "tap_pos"] = -3
    pp.runpp(net)
    tap = Sensor("tap", "position", "tap", model.grid.taps[0].name, 0.05)
    assert NetSensors(model.grid, net, [tap]).read().tolist() == [-3]
