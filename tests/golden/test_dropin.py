import copy
import inspect
import subprocess
import sys

import numpy as np
import pandapower as pp
import pandapower.estimation as theirs
import pandapower.networks as networks
import pandas as pd
import pytest

from gridinv.adapters import pandapower as ours
from gridinv.adapters.pandapower.convert import to_grid
from gridinv.errors import GridError, OptionError, ReadingError, SensorError, UnobservableError
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensors import Sensor
from gridinv.physics.wls import WLS
from tests.golden.make import everything, feeder, loads_only, solved
from tests.golden.readings import SIDES, flows, hide_loads, injections, table, voltages

pytestmark = pytest.mark.filterwarnings("ignore")


def measured(net, readings, seed=None):
    net.measurement = table(readings)
    if seed is not None:
        noise = np.random.default_rng(seed).normal(size=len(readings))
        net.measurement["value"] += net.measurement.std_dev * noise
    hide_loads(net)
    return net


def assert_same(net, other, kind, suffix="", atol=1e-5, skip=()):
    got, expected = net[f"res_{kind}_est"], other[f"res_{kind}{suffix}"]
    assert list(got.columns) == list(expected.columns)
    got, expected = (t.drop(columns=list(skip), errors="ignore") for t in (got, expected))
    pd.testing.assert_frame_equal(got, expected.loc[got.index, got.columns], atol=atol, rtol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        networks.case14,
        networks.case118,
        networks.mv_oberrhein,
        lambda: networks.create_cigre_network_mv("all"),
        networks.create_cigre_network_lv,
        networks.example_multivoltage,
    ],
    ids=["case14", "case118", "oberrhein", "cigre-mv", "cigre-lv", "multivoltage"],
)
@pytest.mark.slow
def test_exact_readings_give_every_table_of_the_power_flow(build):
    net = build()
    pp.runpp(net, numba=False)
    branches = [reading for kind in SIDES for reading in flows(net, kind)]
    assert ours.estimate(measured(net, voltages(net) + injections(net) + branches), tolerance=1e-8)
    np.testing.assert_allclose(net.res_bus_est.vm_pu, net.res_bus.vm_pu, 0, 1e-7)
    for kind in ("bus", "line", "trafo", "trafo3w", "impedance", "shunt"):
        if len(net[kind]):
            assert_same(net, net, kind, atol=1e-4, skip=("vm_internal_pu", "va_internal_degree"))


@pytest.mark.parametrize("zero_injection", ["aux_bus", "no_inj_bus", [1]])
def test_noisy_readings_give_what_pandapower_gives(zero_injection):
    net = solved(feeder())
    readings = voltages(net) + injections(net, [0, 2, 3, 5]) + flows(net, "line")
    readings += flows(net, "line", kinds="i", end=1, std_dev=1e-4)
    net = measured(net, readings, seed=0)
    other, before = copy.deepcopy(net), net.measurement.copy()
    exact = "wls" if zero_injection == "aux_bus" else "wls_with_zero_constraint"
    theirs.estimate(other, exact, "flat", 1e-9, 50, zero_injection)
    assert ours.estimate(net, exact, "flat", 1e-9, 50, zero_injection)
    assert_same(net, other, "bus", "_est", atol=1e-6)
    assert_same(net, other, "line", "_est")
    pd.testing.assert_frame_equal(net.measurement, before)


def test_pseudo_measurements_give_what_pandapower_gives():
    net = solved(feeder())
    real = voltages(net, [0, 3]) + flows(net, "line", [0])
    grid = to_grid(net)
    pseudo = [(*row[:3], 0.7 * row[3], 0.2, None) for row in injections(net, [2, 3, 4, 5])]
    net.measurement = table(real + pseudo)
    theirs.estimate(net, "wls_with_zero_constraint", tolerance=1e-9, zero_injection=[1])
    meters = Meters(Network(grid), [Sensor("", *row[:3], row[4], row[5] or "") for row in real])
    wls = WLS(meters, grid.nominal * 0.7 ** (np.arange(9) < 8), np.r_[np.full(8, 0.2), np.inf])
    fit = wls.solve(np.array([[row[3] for row in real]]))
    np.testing.assert_allclose(fit.vm_pu[0], net.res_bus_est.vm_pu, 0, 1e-7)
    np.testing.assert_allclose(fit.va_degree[0], net.res_bus_est.va_degree, 0, 1e-5)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_arguments_are_pandapowers(name):
    mine, known = (inspect.signature(getattr(module, name)) for module in (ours, theirs))
    assert list(mine.parameters) == list(known.parameters)


def test_it_can_start_from_earlier_results():
    net = measured(*everything(feeder()))
    net.load["p_mw"] *= 5
    assert not ours.estimate(net, init="flat", maximum_iterations=2)
    assert ours.estimate(net, init="results", maximum_iterations=2)


def test_very_tight_readings_on_buses_with_several_elements():
    net = solved(networks.create_cigre_network_mv("all"))
    assert ours.estimate(measured(net, voltages(net) + injections(net, std_dev=1e-8)))
    assert_same(net, net, "bus")


def test_idle_loads_draw_nothing_only_when_asked():
    net = feeder()
    pp.create_load(net, 1, 0.0)
    net = measured(*loads_only(net))
    with pytest.raises(UnobservableError):
        ours.estimate(net)
    assert ours.estimate(net, zero_injection="zero_pwr_bus")
    assert_same(net, net, "bus")


def test_with_no_load_table_a_reading_covers_the_buses_joined_to_it():
    net = feeder()
    pp.create_switch(net, 3, pp.create_bus(net, 20.0), "b")
    net = measured(*loads_only(net, range(1, 6)))
    net.load = net.load[:0]
    assert ours.estimate(net)
    assert_same(net, net, "bus")


def test_a_bare_bus_with_a_reading_injects_and_a_ward_is_half_a_shunt():
    net = feeder()
    pp.create_ward(net, 4, 0.2, 0.1, 0.3, 0.2)
    net, readings = loads_only(net, (2, 3, 5))
    readings += [("p", "bus", 4, 0.8, 0.005, None), ("q", "bus", 4, 0.2, 0.005, None)]
    net.load = net.load.drop(1)
    assert ours.estimate(measured(net, readings))
    assert_same(net, net, "bus")


def test_joined_buses_with_no_known_split_get_their_total():
    net = feeder()
    pp.create_switch(net, 3, pp.create_bus(net, 20.0), "b")
    pp.create_load(net, 6, 0.5, 0.2)
    assert ours.estimate(measured(net, voltages(solved(net)) + flows(net, "line")))
    np.testing.assert_allclose(net.res_bus_est.p_mw[[3, 6]], [1.7, 0], atol=1e-5)


def test_readings_that_cannot_be_used_are_listed():
    net, readings = everything(feeder())
    net = measured(net, readings)
    net.line.loc[4, "in_service"] = False
    unused = net.measurement.name[ours.estimate(net)["ignored"]]
    assert unused.tolist() == ["v_bus_5", "p_bus_5", "q_bus_5", "p_line_4", "q_line_4"]


def spoil(**cells):
    def change(net):
        net.measurement = net.measurement.astype(object)
        net.measurement.loc[0, list(cells)] = list(cells.values())

    return change


@pytest.mark.parametrize(
    ("change", "options", "error", "culprit"),
    [
        (spoil(std_dev=0), {}, SensorError, "std_dev"),
        (spoil(value="Bad"), {}, SensorError, "'Bad'"),
        (spoil(measurement_type="f"), {}, SensorError, "'f'"),
        (spoil(value=np.nan), {}, UnobservableError, "0, 1, 2"),
        (lambda net: net.measurement.drop(range(9), inplace=True), {}, UnobservableError, "buses"),
        (lambda net: net.measurement.pop("value"), {}, ReadingError, "value"),
        (lambda net: net.ext_grid.drop(0, inplace=True), {}, GridError, "source"),
        (spoil(), {"zero_injection": None}, UnobservableError, "1, 2, 3"),
        (spoil(), {"zero_injection": [77]}, OptionError, "77"),
        (spoil(), {"algorithm": "af-wls"}, OptionError, "'af-wls'"),
        (spoil(), {"algorithm": "lp", "estimator": "shgm"}, OptionError, "'shgm'"),
        (spoil(), {"tolerence": 1}, OptionError, "tolerence"),
        (spoil(), {"init": "warm", "tolerance": -1}, OptionError, "(?s)tolerance.*'warm'"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_results(change, options, error, culprit):
    net = measured(*loads_only(feeder()))
    net.res_bus_est = net.res_bus.copy()
    change(net)
    with pytest.raises(error, match=culprit) as caught:
        ours.estimate(net, **options)
    assert isinstance(caught.value, UserWarning)  # what pandapower raises
    assert net.res_bus_est.empty


def test_no_convergence_is_falsy_and_leaves_no_results():
    net = measured(*everything(feeder()))
    assert ours.estimate(net)["success"] is True
    outcome = ours.estimate(net, maximum_iterations=1)
    assert not outcome
    assert (outcome == False, outcome != True) == (True, True)  # noqa: E712
    assert outcome["success"] is False
    assert net.res_bus_est.empty
    assert net.res_line_est.empty
    with pytest.raises(ReadingError, match="converge"):
        ours.chi2_analysis(net, maximum_iterations=1)


@pytest.mark.parametrize("factor", [-1, 1.1, 1000])
def test_bad_data_is_removed_and_named(factor):
    net = measured(*everything(feeder()), seed=2)
    assert not ours.chi2_analysis(net)
    bad = net.measurement.name.isin(["v_bus_3", "p_line_1"])
    net.measurement.loc[bad, "value"] *= factor
    outcome = ours.remove_bad_data(net, "flat", 1e-6, 10, True, 4.0)
    assert outcome == True  # noqa: E712
    assert sorted(outcome["rejected"].name) == ["p_line_1", "v_bus_3"]
    assert net.measurement.index.tolist() == bad.index[~bad].tolist()
    np.testing.assert_allclose(net.res_bus_est.vm_pu, net.res_bus.vm_pu, 0, 2e-3)


def test_removing_a_reading_gives_the_estimate_without_it():
    net = measured(*everything(feeder()), seed=2)
    assert ours.estimate(net)
    before = net.res_bus_est
    pp.create_measurement(net, "v", "bus", 0.85, 0.002, 3)
    assert ours.remove_bad_data(net, rn_max_threshold=4)
    np.testing.assert_allclose(net.res_bus_est.va_degree, before.va_degree, 0, 1e-8)


@pytest.mark.parametrize(
    ("algorithm", "estimator", "within"),
    [("lp", "lav", 1e-6), ("irwls", "shgm", 1e-3), ("opt", "ql", 2e-3), ("opt", "qc", 1e-6)],
)
def test_a_robust_estimator_resists_gross_errors(algorithm, estimator, within):
    net = measured(*everything(feeder()))
    net.measurement.loc[net.measurement.name.isin(["v_bus_3", "p_bus_2"]), "value"] *= [1.2, 1e3]
    outcome = ours.estimate(net, algorithm, estimator=estimator, a=2)
    assert outcome
    assert not outcome["fits"]
    np.testing.assert_allclose(net.res_bus_est.vm_pu, net.res_bus.vm_pu, 0, within)
    np.testing.assert_allclose(net.res_bus_est.p_mw, net.res_bus.p_mw, 0, 30 * within)


@pytest.mark.parametrize("missing", [[1], [0, 1, 2]])
def test_flows_overrule_a_zero_injection_that_was_only_assumed(missing):
    net = solved(feeder())
    net = measured(net, voltages(net, [0]) + flows(net, "line"))
    buses, net.load = net.load.bus[missing].tolist(), net.load.drop(missing)
    outcome = ours.remove_bad_data(net)
    assert outcome["fits"]
    assert outcome["rejected"].empty
    assert sorted(outcome["overruled"]) == buses
    assert_same(net, net, "bus")
    assert not ours.estimate(net, zero_injection=buses)["fits"]


def test_one_bad_flow_between_empty_buses_is_not_taken_for_two_loads():
    net = feeder()
    net.load = net.load.drop(0)
    net = measured(net, voltages(solved(net), [0]) + flows(net, "line") + injections(net, [3]))
    net.measurement.loc[net.measurement.name == "p_line_1", "value"] += 0.5
    outcome = ours.remove_bad_data(net)
    assert (outcome["rejected"].name.tolist(), outcome["overruled"]) == (["p_line_1"], [])


def test_stored_options_are_honoured_or_noted(caplog):
    net = feeder()
    high, low = pp.create_buses(net, 2, [10.0, 0.4])
    sizes = 20, 10, 0.4, 4, 2.5, 1.5, 11, 9, 14, 0.3, 0.3, 0.35, 25, 0.9
    pp.create_transformer3w_from_parameters(net, 3, high, low, *sizes)
    pp.create_transformer_from_parameters(net, 5, low, 0.63, 20, 0.4, 1.2, 6, 1.2, 0.3, df=0.9)
    pp.create_loads(net, [high, low], [0.7, 0.3], [0.2, 0.1])
    pp.set_user_pf_options(net, trafo_loading="power", trafo3w_losses="star")
    net = measured(*everything(net))
    net.user_pf_options["distributed_slack"] = True
    assert "distributed_slack" in ours.estimate(net)["notes"][0]
    assert "distributed_slack" in caplog.text
    assert_same(net, net, "trafo")
    assert_same(net, net, "trafo3w", skip=("vm_internal_pu", "va_internal_degree"))


def test_a_failed_removal_keeps_the_measurements():
    net = measured(*everything(feeder()), seed=0)
    net.measurement["std_dev"] /= 1e3
    before = net.measurement.copy()
    assert not ours.remove_bad_data(net)
    pd.testing.assert_frame_equal(net.measurement, before)


def test_importing_it_loads_neither_torch_nor_pandapower():
    code = "import sys, gridinv.adapters.pandapower\n"
    code += "assert not {'torch', 'pandapower'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_index_that_does_not_exist_is_not_taken_for_a_name():
    net = networks.simple_four_bus_system()
    net.bus["name"] = ["101", "102", "103", "104"]
    pp.create_measurement(net, "v", "bus", 1.0, 0.01, 0)
    net.measurement["element"] = 103
    with pytest.raises(SensorError, match="no bus has the index 103"):
        ours.estimate(net)
