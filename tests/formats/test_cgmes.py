"""Small CGMES models, against solutions worked out here in kV, ohms and MVA."""

import numpy as np
import pandas as pd
import pytest

import gridinv
from gridinv.errors import GridError, LimitError
from gridinv.physics.network import Network
from gridinv.physics.operation.controllers import Controllers
from gridinv.physics.powerflow import power_flow
from tests.formats.cim import Writer, zipped

pytest.importorskip("lxml")

KV = {"Grid": 110, "Bar": 20, "Pole": 20, "Farm": 20}
LINE_OHM, TRAFO_OHM, LOAD_MVA = 2 + 1.5j, 1 + 40j, 3 + 1j
STEPS = {"lowStep": -9, "highStep": 9, "neutralStep": 0}


def voltages(ratio=1.0, drawn=lambda kv: LOAD_MVA, trafo=TRAFO_OHM, line=LINE_OHM):
    """`ratio` is at the transformer's high side, and the fuse joins Bar to Pole."""
    inner = 112 * 20 / 110 / ratio
    behind, farm = trafo * (20 / 110) ** 2, inner
    for _ in range(50):
        current = np.conj(drawn(abs(farm)) / farm)
        farm = inner - (behind + line) * current
    bar = inner - behind * current
    return pd.Series([112, bar, bar, farm], list(KV))


def feeder(version=2, kv=KV):
    model = Writer(kv, version)
    state = {"p": 0, "q": 0, "referencePriority": 1}
    model.wire("ExternalNetworkInjection", "infeed", ["Grid"], state)
    model.hold("infeed", 112)
    model.wire("PowerTransformer", "trafo", ["Grid", "Bar"])
    for k, (rated, z) in enumerate([(110, TRAFO_OHM), (20, 0j)], 1):
        end = {"PowerTransformer": "#trafo", "Terminal": f"#trafo{k}", "endNumber": k}
        model.add("EQ", "PowerTransformerEnd", f"end{k}", ratedU=rated, r=z.real, x=z.imag, **end)
    model.wire("Fuse", "fuse", ["Bar", "Pole"], {"open": "false"})
    model.wire("ACLineSegment", "spur", ["Pole", "Farm"], r=LINE_OHM.real, x=LINE_OHM.imag, bch=0)
    model.wire("EnergyConsumer", "barn", ["Farm"], {"p": LOAD_MVA.real, "q": LOAD_MVA.imag})
    model.wire("PetersenCoil", "coil", ["Bar"])
    return model


@pytest.fixture
def load(tmp_path):
    def read(model, *files):
        return gridinv.load_grid(zipped(tmp_path / "feeder.zip", model.documents(*files)))

    return read


def solved_kv(grid):
    x = power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown]
    return pd.Series(x * [grid.nodes[k].base_kv for k in grid.shown], grid.labels)


def assert_solves(grid, expected):
    np.testing.assert_allclose(solved_kv(grid)[expected.index], expected, atol=1e-5)


def tap(model, kind, step, end=1, **values):
    model.add("EQ", kind, "tap", TransformerEnd=f"#end{end}", **STEPS, **values)
    model.add("SSH", kind, "tap", step=step)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("files", ["EQ SSH TP SV", "EQ_SSH_TP_SV", "SV_TP_SSH EQ", "EQ SSH_TP"])
def test_either_version_is_read_with_its_profiles_in_any_files(load, version, files):
    model = feeder(version)
    model.solution(voltages())
    grid = load(model, files.split())
    assert_solves(grid, voltages())
    assert len(grid.notes) == ("SV" not in files)
    assert [switch.name for switch in grid.switches] == ["fuse"]


@pytest.mark.parametrize(
    ("kind", "values", "ratio", "x", "moves"),
    [
        ("RatioTapChanger", {"stepVoltageIncrement": 2}, 1.08, 40, True),
        (
            "PhaseTapChangerSymmetrical",
            {"voltageStepIncrement": 2},
            (2 + 0.08j) / (2 - 0.08j),
            40,
            False,
        ),
        ("PhaseTapChangerLinear", {"stepPhaseShiftIncrement": 2.5}, 1j ** (1 / 9), 40, False),
        (
            "PhaseTapChangerAsymmetrical",
            {"voltageStepIncrement": 2, "windingConnectionAngle": 90, "xMin": 40, "xMax": 48.1},
            1 + 0.08j,
            41.6,
            True,
        ),
    ],
)
def test_each_kind_of_tap_changer(load, kind, values, ratio, x, moves):
    tap(model := feeder(), kind, 4, **values)
    grid = load(model)
    assert_solves(grid, voltages(ratio, trafo=complex(1, x)))
    assert bool(grid.taps) == moves


def test_a_table_gives_the_ratio_and_the_impedance_at_the_step_of_sv(load):
    model = feeder()
    tap(model, "RatioTapChanger", 0, stepVoltageIncrement=9, RatioTapChangerTable="#table")
    model.add("EQ", "RatioTapChangerTable", "table")
    for step in range(-9, 10):
        point = {"RatioTapChangerTable": "#table", "step": step, "ratio": 1 + step / 100, "x": step}
        model.add("EQ", "RatioTapChangerTablePoint", f"at{step}", **point)
    model.add("SV", "SvTapStep", "solved", TapChanger="#tap", position=5)
    assert_solves(load(model), voltages(1.05, trafo=1 + 42j))


@pytest.mark.parametrize(("end", "sign"), [(1, -1), (2, 1)])
def test_a_tap_changers_control_brings_its_voltage_into_the_band(load, end, sign):
    model = feeder()
    tap(model, "RatioTapChanger", 0, end, stepVoltageIncrement=1)
    model.hold("tap", 21, "trafo2", "TapChangerControl", targetDeadband=0.3)
    network = Network(grid := load(model))
    y = grid.nominal[None]
    flow = power_flow(network, y)
    y[:, grid.layout.controls] = Controllers(network).react(flow.x, flow.y).positions
    assert y[0, -1] * sign > 0
    assert abs(power_flow(network, y).x[0, 1]) * 20 == pytest.approx(21, abs=0.15)


@pytest.mark.parametrize(
    ("kind", "state", "values", "drawn"),
    [
        ("AsynchronousMachine", {"p": 2, "q": 1}, {"ratedS": 3}, lambda kv: 2 + 1j),
        ("AsynchronousMachine", {"p": -2, "q": 1}, {}, lambda kv: -2 + 1j),
        ("SynchronousMachine", {"p": -1, "q": -0.5}, {}, lambda kv: -1 - 0.5j),
        ("PowerElectronicsConnection", {"p": -1, "q": 0.2}, {}, lambda kv: -1 + 0.2j),
        ("EnergySource", {"activePower": -1, "reactivePower": 0}, {}, lambda kv: -1),
        ("EquivalentInjection", {"p": 1, "q": 0.3}, {}, lambda kv: 1 + 0.3j),
        ("ExternalNetworkInjection", {"p": -1, "q": 0, "referencePriority": 0}, {}, lambda kv: -1),
        ("StaticVarCompensator", {"q": -1}, {}, lambda kv: -1j),
        ("StationSupply", {"p": 0.1, "q": 0}, {}, lambda kv: 0.1),
        ("ConformLoad", {"p": 1, "q": 0, "inService": "false"}, {}, lambda kv: 0),
        (
            "ConformLoad",
            {"p": 2, "q": 1},
            {"LoadResponse": "#zip"},
            lambda kv: 1 + 1j + kv**2 / 400,
        ),
        ("EquivalentShunt", None, {"g": 1e-3, "b": 2e-3}, lambda kv: (1e-3 - 2e-3j) * kv**2),
        (
            "LinearShuntCompensator",
            {"sections": 2},
            {"bPerSection": 1e-3},
            lambda kv: -2e-3j * kv**2,
        ),
        ("NonlinearShuntCompensator", {"sections": 2}, {}, lambda kv: -3e-3j * kv**2),
    ],
)
def test_each_kind_of_load_plant_and_shunt(load, kind, state, values, drawn):
    model = feeder(3)
    model.wire(kind, "extra", ["Farm"], state, **values)
    model.add("EQ", "LoadResponseCharacteristic", "zip", pConstantPower=5, pConstantImpedance=5)
    for k in (1, 2, 3) if "Nonlinear" in kind else ():
        point = {"NonlinearShuntCompensator": "#extra", "sectionNumber": k, "b": k * 1e-3}
        model.add("EQ", "NonlinearShuntCompensatorPoint", f"point{k}", **point)
    assert_solves(load(model), voltages(drawn=lambda kv: LOAD_MVA + drawn(kv)))


@pytest.mark.parametrize(("most", "terminal"), [(9, None), (9, "fuse1"), (0.5, None)])
def test_a_machine_holds_its_voltage_within_its_limits(load, most, terminal):
    model = feeder()
    model.wire("SynchronousMachine", "chp", ["Farm"], {"p": -1, "q": 0}, minQ=-most, maxQ=most)
    expected = voltages(drawn=lambda kv: LOAD_MVA - 1 - min(most, 2) * 1j)
    wanted = voltages(drawn=lambda kv: LOAD_MVA - 1 - 2j)["Bar" if terminal else "Farm"]
    model.hold("chp", abs(wanted), terminal)
    assert_solves(load(model), expected)


@pytest.mark.parametrize("with_sv", [False, True])
@pytest.mark.parametrize(("priority", "sources"), [(0, 1), (1, 2), (2, 1)])
def test_a_second_infeed_feeds_in_what_ssh_says(load, priority, sources, with_sv):
    model, expected = feeder(), voltages(drawn=lambda kv: LOAD_MVA - 2 - 1.5j)
    state = {"p": -2, "q": 0, "referencePriority": priority}
    model.wire("ExternalNetworkInjection", "other", ["Farm"], state)
    model.hold("other", abs(expected["Farm"]))
    model.solution(expected if with_sv else {})
    assert_solves(grid := load(model), expected)
    assert len(grid.sources) == sources


@pytest.mark.parametrize("priority", [0, 1, 2])
@pytest.mark.parametrize("bus", ["Grid", "Isle"])
def test_an_infeed_on_the_same_bus_or_on_another_island(load, bus, priority):
    model = feeder(kv=KV | {"Isle": 20})
    model.wire("Breaker", "tie", ["Farm", "Isle"], {"open": "true"})
    state = {"p": 0, "q": 0, "referencePriority": priority}
    model.wire("ExternalNetworkInjection", "other", [bus], state)
    model.hold("other", kv := {"Grid": 112, "Isle": 20.2}[bus])
    assert_solves(load(model), pd.Series(voltages().to_dict() | {bus: kv}))


def test_a_line_that_is_not_connected_is_a_tie_and_a_rating_is_only_what_is_given(load):
    model = feeder(3, KV | {"End": 20})
    model.wire("SeriesCompensator", "stub", ["Farm", "End"], r=0, x=1)
    model.add("SSH", "Terminal", "stub2", connected="false")
    model.solution(voltages().to_dict() | {"End": voltages()["Farm"]})
    model.wire("ACLineSegment", "tie", ["Pole", "Farm"], r=1, x=1, bch=0)
    model.add("SSH", "Terminal", "tie2", connected="false")
    model.add("EQ", "OperationalLimitSet", "limits", Terminal="#spur1")
    for kind, amperes in (("patl", 200), ("tatl", 260), ("patlt", 180)):
        model.add("EQ", "OperationalLimitType", kind, kind=f"@LimitKind.{kind}")
        limit = {"OperationalLimitSet": "#limits", "OperationalLimitType": f"#{kind}"}
        model.add("EQ", "CurrentLimit", f"{kind}-limit", normalValue=amperes, **limit)
    assert_solves(grid := load(model), voltages())
    closed = {"fuse": True, "spur": True, "stub": False, "tie": False}
    assert {switch.name: switch.closed for switch in grid.switches} == closed
    rated = {branch.name: max(branch.rated_ka) for branch in grid.branches}
    assert rated == {"trafo": 0, "spur": 0.2, "stub": 0, "tie": 0}


def test_sv_settles_what_tools_differ_on(load):
    model = feeder()
    tap(model, "RatioTapChanger", 0, stepVoltageIncrement=1, neutralU=115.5)
    model.parts["EQ"]["spur"] = "SeriesCompensator", {"name": "spur", "r": 0, "x": -3}
    with pytest.raises(GridError, match="neutralU"):
        load(model)
    for ratio, line in ((1, -3j), (1.05, -3j), (1.05, 0)):
        model.solution(expected := voltages(ratio, line=line))
        assert_solves(load(model), expected)


def test_sv_may_move_a_switch_and_add_an_injection(load):
    model = feeder(3)
    model.add("SSH", "Fuse", "fuse", open="true")
    model.add("EQ", "", "spur", gch="NaN")
    model.add("SV", "SvSwitch", "mended", Switch="#fuse", open="false")
    model.add("SV", "SvInjection", "rest", TopologicalNode="#Farm", pInjection=1, qInjection=1)
    model.solution(voltages(drawn=lambda kv: LOAD_MVA - 1 - 1j))
    assert load(model).notes == ()


def test_what_is_only_approximated_is_noted(load):
    model = feeder()
    tap(model, "PhaseTapChangerSymmetrical", 0, voltageStepIncrement=2, name="shifter")
    model.hold("tap", 21, "trafo2", "TapChangerControl")
    model.add("EQ", "", "barn1", phases="@PhaseCode.AN")
    notes = " ".join(load(model).notes)
    assert "not followed: shifter" in notes and "taken as balanced: barn" in notes


def test_a_solution_that_differs_is_noted_or_refused_with_the_bus(load):
    model = feeder()
    model.solution(voltages() * [1, 1, 1, 0.999])
    assert "0.001 pu, at Farm" in " ".join(load(model).notes)
    model.solution(voltages() * [1, 1, 1, 0.98])
    with pytest.raises(GridError, match=r"SV profile by up to 0\.02 pu, at Farm"):
        load(model)
    model.solution(voltages())
    model.add("SSH", "Fuse", "fuse", open="true")
    with pytest.raises(GridError, match="have a supply: Pole, Farm"):
        load(model)


def test_sensors_go_by_name_or_by_id(tmp_path):
    rows = [("a", "v", "bus", "Farm", "", 1e-9), ("b", "v", "bus", "_Farm", "", 1e-9)]
    rows += [("c", "p", "line", "spur", "Farm", 1e-9), ("d", "p", "load", "_barn", "", 1e-9)]
    columns = ["name", "measurement_type", "element_type", "element", "side", "std_dev"]
    for name, text in feeder().documents().items():
        (tmp_path / name).write_text(text)
    day = gridinv.simulate(tmp_path, pd.DataFrame(rows, columns=columns), snapshots=1)
    a, b, c, d = day.readings.iloc[0]
    assert (a, b, c) == pytest.approx((*2 * [day.vm_pu["Farm"].iloc[0]], -d), abs=1e-6)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda m: m.wire("VsConverter", "link", ["Farm"]), r"VsConverter is not read \(link\)"),
        (lambda m: m.wire("EnergyConsumer", "shed", ["Farm"]), "'shed' has no p"),
        (lambda m: m.add("EQ", "", "spur", x="1,5"), "'spur' has '1,5' as its x"),
        (lambda m: m.add("EQ", "", "spur1", phases="@PhaseCode.A"), "three phases.*'spur'"),
        (lambda m: m.add("EQ", "", "end1", r=0, x=0), "'_end1' has no impedance"),
        (lambda m: tap(m, "RatioTapChanger", 12), "outside its range"),
        (lambda m: tap(m, "PhaseTapChangerTabular", 1), "has no table"),
        (lambda m: m.add("SSH", "", "infeed1", connected="false"), "has no source"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(load, change, culprit):
    change(model := feeder())
    with pytest.raises(GridError, match=culprit):
        load(model)


@pytest.mark.parametrize(
    ("name", "change", "culprit"),
    [
        ("SSH", lambda text: "<notes/>", r"no steady state hypothesis \(SSH\)"),
        ("SSH", lambda text: text[:-40], "feeder_SSH.xml is not XML"),
        ("SSH", lambda text: f'<!DOCTYPE r [<!ENTITY a "b">]>{text}', "DOCTYPE"),
        ("later", lambda text: text.replace(">3.0<", ">2.5<"), "'barn' has two values of p"),
    ],
)
def test_a_broken_model_is_refused(tmp_path, name, change, culprit):
    files = feeder().documents()
    files[f"feeder_{name}.xml"] = change(files["feeder_SSH.xml"])
    with pytest.raises(GridError, match=culprit):
        gridinv.load_grid(zipped(tmp_path / "feeder.zip", files))


def test_zips_within_zips_end_somewhere(tmp_path):
    path = zipped(tmp_path / "feeder.zip", feeder().documents())
    for _ in range(3):
        zipped(path, {"inner.zip": path.read_bytes()})
    with pytest.raises(LimitError, match="levels of zips"):
        gridinv.load_grid(path)
