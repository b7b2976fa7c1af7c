"""Exact readings from pandapower's power flow."""

import pandas as pd

SIDES = {"line": ("from", "to"), "trafo": ("hv", "lv"), "trafo3w": ("hv", "mv", "lv")}
UNITS = {"p": "mw", "q": "mvar", "i": "ka"}
COLUMNS = ["measurement_type", "element_type", "element", "value", "std_dev", "side"]


def voltages(net, buses=None, std_dev=0.002):
    buses = net.bus.index if buses is None else buses
    return [("v", "bus", bus, net.res_bus.vm_pu[bus], std_dev, None) for bus in buses]


def injections(net, buses=None, std_dev=0.005):
    """P and Q at buses, with the shunts left out."""
    columns = ["p_mw", "q_mvar"]
    shunts = net.res_shunt[columns].groupby(net.shunt.bus).sum()
    power = net.res_bus[columns].sub(shunts.reindex(net.bus.index, fill_value=0))
    return [
        (kind, "bus", bus, power.at[bus, column], std_dev, None)
        for bus in (net.bus.index if buses is None else buses)
        for kind, column in zip("pq", columns, strict=True)
    ]


def flows(net, kind, elements=None, kinds="pq", end=0, std_dev=0.005):
    side, result = SIDES[kind][end], net[f"res_{kind}"]
    return [
        (q, kind, element, result.at[element, f"{q}_{side}_{UNITS[q]}"], std_dev, side)
        for element in (net[kind].index if elements is None else elements)
        for q in kinds
    ]


def table(readings):
    frame = pd.DataFrame(readings, columns=COLUMNS)
    frame.insert(0, "name", frame.measurement_type + "_" + frame.element_type)
    frame["name"] += "_" + frame.element.astype(str)
    return frame


def hide_loads(net):
    """Scale the load table, so that it gives nothing away."""
    for kind in ("load", "sgen"):
        net[kind][["p_mw", "q_mvar"]] *= 0.6
