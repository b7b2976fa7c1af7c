"""Small pandapower networks for the tests."""

import copy
from functools import cache

import numpy as np
import pandapower as pp
import pandas as pd

TAP = {"tap_neutral": 0, "tap_min": -5, "tap_max": 5, "tap_pos": 2, "tap_changer_type": "Ratio"}


@cache
def _empty():
    return pp.create_empty_network()


def cable(net, first, second, length_km=1.5, **more):
    return pp.create_line_from_parameters(
        net, first, second, length_km, 0.2, 0.12, 250, 0.3, **more
    )


def substation(**tap):
    """110 kV at bus 0, a transformer to bus 1, and a cable to a load at bus 2."""
    net = copy.deepcopy(_empty())
    pp.create_buses(net, 3, [110, 20, 20])
    pp.create_ext_grid(net, 0, 1.02, 10)
    pp.create_transformer_from_parameters(net, 0, 1, 25, 112, 20.5, 0.4, 12, 20, 0.3, 150, **tap)
    cable(net, 1, 2)
    pp.create_load(net, 2, 4, 1.5)
    return net


def tabled(ratios):
    """`substation` with these ratios at the tap positions −2 to 2."""
    tap = {**TAP, "tap_min": -2, "tap_max": 2, "tap_pos": 1, "tap_changer_type": "Tabular"}
    net = substation(**tap, tap_side="hv", tap_dependency_table=True, id_characteristic_table=0)
    table = {"step": np.arange(-2, 3), "voltage_ratio": ratios, "angle_deg": 0.0}
    net["trafo_characteristic_table"] = pd.DataFrame(
        {"id_characteristic": 0, **table, "vk_percent": 11.0, "vkr_percent": 0.35}
    )
    return net


@cache
def _everything():
    net = copy.deepcopy(_empty())
    net.sn_mva = 37.0
    kv = {900: 110, 7: 20, 31: 20, 12: 20, 55: 20, 56: 20, 57: 20, 3: 20, 4: 10, 60: 20, 61: 20}
    for index, vn_kv in (kv | {70: 20, 71: 20, 80: 0.4, 99: 20}).items():
        pp.create_bus(net, vn_kv, index=index, name=f"Bus {index}", in_service=index != 99)
    pp.create_ext_grid(net, 900, 1.03, 5, index=4)
    pp.create_ext_grid(net, 900, 1.03, 5)
    pp.create_gen(net, 70, 0, 1.01, slack=True, index=8)  # an island of its own
    trafo = {**TAP, "tap_side": "hv", "tap_step_percent": 1.5, "parallel": 2, "df": 0.9, "index": 6}
    pp.create_transformer_from_parameters(
        net, 900, 7, 25, 112, 20.5, 0.4, 12, 20, 0.3, 150, **trafo
    )
    pp.create_transformer(net, 31, 80, "0.4 MVA 20/0.4 kV", index=2)
    spare = pp.create_transformer(net, 900, 12, "25 MVA 110/20 kV", tap_pos=1)
    pp.create_transformer3w(net, 900, 3, 4, "63/25/38 MVA 110/20/10 kV", tap_pos=-2, index=5)
    cable(net, 7, 31, parallel=2, g_us_per_km=3, df=0.8, index=40, name="Main")
    cable(net, 31, 12, 0.0005, index=17)
    cable(net, 7, 12, 25, index=18)
    cable(net, 12, 99, index=19)  # ends at a bus that is out of service
    cable(net, 12, 60, index=20)
    cable(net, 60, 61, index=21)
    cable(net, 70, 71, index=22)
    cable(net, 7, 57, in_service=False, index=23, name="Tie")
    pp.create_impedance(net, 56, 57, 0.01, 0.03, 10, 0.012, 0.028, gf_pu=0.001, bt_pu=0.002)
    pp.create_switch(net, 12, 55, "b", name="twin")
    pp.create_switch(net, 55, 56, "b", z_ohm=0.4, name="twin")
    pp.create_switch(net, 12, 18, "l", closed=False)
    pp.create_switch(net, 7, 40, "l", name="Breaker")
    pp.create_switch(net, 60, 20, "l", closed=False)  # leaves a dead spur
    pp.create_switch(net, 12, spare, "t", closed=False)
    pp.create_switch(net, 4, 5, "t3")
    pp.create_load(net, 31, 2, 0.7, scaling=0.8, index=11, name="Mill")
    pp.create_load(net, 3, 5, 2, const_z_p_percent=30, const_i_p_percent=20, const_z_q_percent=60)
    pp.create_load(net, 3, 1, 0.1)
    for bus in (55, 4, 61, 71, 99, 80, 900):
        pp.create_load(net, bus, 0.2, 0.05)
    pp.create_load(net, 57, 9, in_service=False)
    pp.create_sgen(net, 3, 1.5, -0.2, scaling=0.5)
    pp.create_sgen(net, 57, 0.6, 0.1)
    pp.create_gen(net, 4, 3, 1.05, scaling=0.9)
    pp.create_storage(net, 12, -0.3, 1, 0.05)
    pp.create_motor(net, 56, 0.3, 0.85, 94, 80)
    pp.create_ward(net, 57, 0.2, 0.1, 0.15, -0.3)
    pp.create_xward(net, 31, 0.2, 0.1, 0.1, 0.05, 2, 30, 1.0)
    pp.create_asymmetric_load(net, 80, 0.01, 0.02, 0.03, 0.004)
    pp.create_asymmetric_sgen(net, 80, 0.02, q_b_mvar=0.003)
    pp.create_shunt(net, 31, -0.3, 0.002, vn_kv=21, step=2, max_step=4, name="Bank")
    pp.create_shunt(net, 12, -5, in_service=False)
    return net


def everything():
    """One of every supported element, with scattered indices, two islands and dead parts."""
    return copy.deepcopy(_everything())


def voltages(net):
    """pandapower's own solution, with 0 at a dead bus."""
    net = copy.deepcopy(net)
    pp.runpp(net, numba=False, tolerance_mva=1e-9, max_iteration=30)
    result = net.res_bus.loc[net.bus.index]
    return np.nan_to_num(result.vm_pu * np.exp(1j * np.radians(result.va_degree))), net
