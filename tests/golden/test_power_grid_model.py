"""power-grid-model's state estimation cases, put into pandapower's terms."""

import json
from math import pi, sqrt
from pathlib import Path

import numpy as np
import pandapower as pp
import pandas as pd
import pytest

from gridinv.adapters.pandapower import estimate
from tests.golden.readings import table

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "power-grid-model"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the cases are not here")

KINDS = {"sym_load": "load", "asym_load": "load", "sym_gen": "sgen", "asym_gen": "sgen"}
KINDS |= {"source": "ext_grid", "shunt": "shunt", "line": "line", "transformer": "trafo"}
KINDS |= {"three_winding_transformer": "trafo3w", "node": "bus"}
ENDS = {0: "from_node", 1: "to_node", 6: "node_1", 7: "node_2", 8: "node_3"}


def read(case, name):
    return json.loads((FOLDER / case / f"{name}.json").read_text())["data"]


def add_line(net, e):
    nf, us = e["c1"] * 1e9, 2 * pi * 50 * e["c1"] * e["tan1"] * 1e6
    ends = e["from_node"], e["to_node"]
    pp.create_line_from_parameters(
        net, *ends, 1, e["r1"], e["x1"], nf, 1, g_us_per_km=us, index=e["id"]
    )
    for end in ("from", "to"):
        if not e[f"{end}_status"]:
            pp.create_switch(net, e[f"{end}_node"], e["id"], "l", closed=False)


def add_transformer(net, e):
    assert e["tap_pos"] == e["tap_nom"]
    rating = e["sn"] / 1e6, e["u1"] / 1e3, e["u2"] / 1e3
    losses = 100 * e["pk"] / e["sn"], 100 * e["uk"], e["p0"] / 1e3, 100 * e["i0"]
    pp.create_transformer_from_parameters(
        net, e["from_node"], e["to_node"], *rating, *losses, 30 * e["clock"], index=e["id"]
    )


def add_three_windings(net, e):
    """A star of three transformers, with the magnetising branch in the first."""
    assert e["tap_pos"] == e["tap_nom"]
    sn, star = [e[f"sn_{k}"] for k in (1, 2, 3)], pp.create_bus(net, e["u1"] / 1e3, index=1000)
    base = {"12": min(sn[0], sn[1]), "13": min(sn[0], sn[2]), "23": min(sn[1], sn[2])}
    uk = {pair: e[f"uk_{pair}"] / s for pair, s in base.items()}
    ur = {pair: e[f"pk_{pair}"] / s**2 for pair, s in base.items()}
    for k in (1, 2, 3):
        vk, vr = (
            sum(v if str(k) in p else -v for p, v in u.items()) * 50 * sn[k - 1] for u in (uk, ur)
        )
        ends = (e["node_1"], star) if k == 1 else (star, e[f"node_{k}"])
        rating = sn[k - 1] / 1e6, e["u1"] / 1e3, e[f"u{k}"] / 1e3
        iron = (e["p0"] / 1e3, 100 * e["i0"], 0) if k == 1 else (0, 0, 30 * e[f"clock_1{k}"])
        pp.create_transformer_from_parameters(net, *ends, *rating, vr, vk, *iron, index=1000 + k)


def to_net(data):
    net = pp.create_empty_network(add_stdtypes=False)
    pp.set_user_pf_options(net, trafo_model="pi")
    for node in data["node"]:
        pp.create_bus(net, node["u_rated"] / 1e3, index=node["id"])
    adders = {"line": add_line, "transformer": add_transformer}
    adders["three_winding_transformer"] = add_three_windings
    for kind, e in ((kind, e) for kind, elements in data.items() for e in elements):
        if kind in adders:
            adders[kind](net, e)
        elif kind == "link":
            pp.create_switch(net, e["from_node"], e["to_node"], "b")
        elif kind == "source":
            pp.create_ext_grid(net, e["node"], index=e["id"])
        elif kind == "shunt":
            kv = net.bus.vn_kv[e["node"]]
            pp.create_shunt(net, e["node"], -e["b1"] * kv**2, e["g1"] * kv**2, index=e["id"])
        elif KINDS.get(kind) in ("load", "sgen"):
            getattr(pp, f"create_{KINDS[kind]}")(net, e["node"], 0, index=e["id"])
    net.measurement = table(list(readings(data, net)))
    return net


def readings(data, net):
    """Angles count from the source's, which pandapower's terms hold at 0°."""
    by_id = {e["id"]: (KINDS.get(kind), e) for kind, elements in data.items() for e in elements}
    for s in data["sym_voltage_sensor"]:
        volts = 1e3 * net.bus.vn_kv[s["measured_object"]]
        yield "v", "bus", s["measured_object"], s["u_measured"] / volts, s["u_sigma"] / volts, None
    for s in data["sym_power_sensor"]:
        kind, element = by_id[s["measured_object"]]
        index, end = element["id"], ENDS.get(s["measured_terminal_type"])
        if kind == "trafo3w":
            kind, index = "trafo", 1000 + int(end[-1])
        for q in "pq":
            value = s[f"{q}_measured"] / 1e6 * (-1 if kind == "bus" else 1)
            sigma = s.get(f"{q}_sigma") or s["power_sigma"] / sqrt(2)
            yield q, kind, index, value, sigma / 1e6, element.get(end)


def snapshots(case):
    if case != "distribution-case":
        yield read(case, "input"), read(case, "sym_output")
        return
    for update, answer in zip(
        read(case, "update_batch"), read(case, "sym_output_batch"), strict=True
    ):
        data, changes = read(case, "input"), {e["id"]: e for part in update.values() for e in part}
        yield {k: [e | changes.get(e["id"], {}) for e in part] for k, part in data.items()}, answer


@pytest.mark.parametrize(
    "case",
    [
        "1os2msr",
        "1os2msr-no-angle",
        "distribution-case",
        "three_winding_transformer",
        "transmission-case",
    ],
)
def test_their_answers(case):
    for data, answer in snapshots(case):
        net = to_net(data)
        assert estimate(net)
        theirs = pd.DataFrame(answer["node"]).set_index("id")
        ours = net.res_bus_est.loc[theirs.index]
        np.testing.assert_allclose(ours.vm_pu, theirs.u / 1e3 / net.bus.vn_kv[ours.index], 0, 1e-6)
        if "u_angle" in theirs:
            va = np.degrees(theirs.u_angle - theirs.u_angle[data["source"][0]["node"]])
            np.testing.assert_allclose((ours.va_degree - va + 180) % 360, 180, 0, 1e-4)


@pytest.mark.parametrize("short", ["line", "link"])
def test_the_cases_that_they_cannot_solve(short):
    """There are just enough readings, so the answer is the power flow that they describe."""
    data = read(f"ill-conditioned-by-{short}-meshed", "input")
    net = to_net(data)
    assert estimate(net)
    net.load["p_mw"] = -data["sym_power_sensor"][0]["p_measured"] / 1e6
    pp.runpp(net, numba=False, tolerance_mva=1e-6)
    np.testing.assert_allclose(net.res_bus_est.vm_pu, net.res_bus.vm_pu, 0, 1e-6)
    np.testing.assert_allclose(net.res_bus_est.va_degree, net.res_bus.va_degree, 0, 1e-4)
