"""A corrected network, solved by pandapower itself, has the voltages of gridinv's edited grid."""

import copy
from dataclasses import replace

import numpy as np
import pandapower as pp
import pytest
from pandapower.control import ConstControl
from pandapower.toolbox import nets_equal

import gridinv
from gridinv.adapters.corrected import write_corrected
from gridinv.errors import GridError, OptionError, OutputError
from gridinv.physics.edits import Reconnection, edited
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from tests.cases import nets
from tests.edits import random_edits


def everything():
    """Less the elements that hold a voltage, whose power gridinv takes from the filed grid."""
    net = nets.everything()
    net.gen, net.xward = net.gen[net.gen.slack], net.xward.iloc[:0]
    return net


def saved(case, path, seed=0):
    filed = gridinv.load_grid(case)
    edits = random_edits(filed, seed)
    write_corrected(case, edits, edited(filed, edits), path)
    return edited(filed, edits), pp.from_json(str(path))


@pytest.mark.parametrize("magnetised", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        everything,
        lambda: nets.substation(**nets.TAP, tap_side="lv", tap_step_percent=1.5),
        lambda: nets.tabled([0.96, 0.98, 1.0, 1.02, 1.04]),
    ],
    ids=["everything", "lv tap", "tabled"],
)
def test_pandapower_solves_the_file_as_gridinv_does_the_edits(tmp_path, make, magnetised):
    net = make()
    for table in (net.trafo, net.trafo3w) * (not magnetised):
        table[["pfe_kw", "i0_percent"]] = 0.0
    before = copy.deepcopy(net)
    grid, corrected = saved(net, tmp_path / "net.json")
    ours = power_flow(Network(grid), grid.nominal[None]).x[0, grid.shown]
    assert np.abs(ours - nets.voltages(net)[0]).max() > 5e-3
    # gridinv scales the magnetising branch with the leakage, and the file keeps it as filed.
    assert np.abs(ours - nets.voltages(corrected)[0]).max() < (1e-4 if magnetised else 1e-7)
    assert nets_equal(net, before)


def test_all_else_in_a_file_is_kept(tmp_path):
    net = nets.substation()
    net.line["owner"], net["survey"] = "West", {"year": 2019}
    ConstControl(net, "load", "p_mw", 0)
    pp.to_json(net, str(tmp_path / "filed.json"))
    _, corrected = saved(tmp_path / "filed.json", tmp_path / "net.json")
    assert isinstance(corrected.controller.object[0], ConstControl)
    assert corrected.survey == net.survey and corrected.load.equals(net.load)
    for table, columns in {
        "line": {"r_ohm_per_km", "x_ohm_per_km"},
        "trafo": {"vk_percent", "vkr_percent", "vn_lv_kv"},
    }.items():
        assert set(net[table].compare(corrected[table]).columns.get_level_values(0)) == columns


def test_what_cannot_be_saved_is_refused(tmp_path, ieee8_model):
    with pytest.raises(OptionError, match="Train it with a history"):
        gridinv.save_grid(ieee8_model, "ieee8", tmp_path / "net.json")
    with pytest.raises(OutputError, match=r"end it in \.json"):
        saved(nets.substation(), tmp_path / "net.dss")
    with pytest.raises(GridError, match="no file to correct"):
        saved(ieee8_model.grid, tmp_path / "net.json")
    assert not list(tmp_path.iterdir())


def test_a_moved_customer_unlisted_solar_and_a_foreign_customer_are_saved(tmp_path):
    net = nets.substation()
    for name in ("moved", "foreign"):
        pp.create_load(net, net.load.bus[0], 0.1, name=name)
    filed = gridinv.load_grid(net)
    moved, foreign = ([own.name for own in filed.loads].index(k) for k in ("moved", "foreign"))
    node = next(k for k in filed.shown.tolist()[::-1] if k != filed.loads[moved].port[0])
    move = Reconnection("load", moved, filed.loads[moved].port[0], node)
    edits = replace(
        random_edits(filed), reconnections=(move,), plants=((moved, 0.05),), removed=(foreign,)
    )
    write_corrected(net, edits, edited(filed, edits), tmp_path / "net.json")
    corrected = pp.from_json(str(tmp_path / "net.json"))
    loads, solar = corrected.load.set_index("name"), corrected.sgen.iloc[-1]
    assert loads.bus["moved"] == solar.bus == filed.nodes[node].bus and solar.p_mw == 0.05
    assert not loads.in_service["foreign"]
