"""The elements that sit at one bus: sources, loads and generators."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from math import acos, tan
from typing import Any, Literal

import networkx as nx
import pandapower as pp

from gridinv.adapters.pandapower.tables import name_of, rows
from gridinv.errors import GridError
from gridinv.physics.grid import GROUND, Load, Source
from gridinv.physics.response import VoltageResponse

FIXED_POWER: dict[str, tuple[int, Literal["demand", "generation", "free"]]] = {
    "load": (1, "demand"),
    "motor": (1, "demand"),
    "asymmetric_load": (1, "demand"),
    "sgen": (-1, "generation"),
    "asymmetric_sgen": (-1, "generation"),
    "storage": (1, "free"),
    "ward": (1, "free"),
}
"""The sign and the role of each kind of element whose power is given."""
HOLD_VOLTAGE = {"gen": -1, "xward": 1}
"""The sign of each kind of element whose power follows from the voltage that it holds."""

_IMPEDANCE = VoltageResponse(((1, 2),), ((1, 2),))


def run_flow(net: Any) -> bool:
    """Solve from a cold start, and say whether that converged."""
    for start in ("auto", "flat"):
        try:
            pp.runpp(net, init=start, max_iteration=30, numba=False, lightsim2grid=False)
        except (pp.LoadflowNotConverged, FloatingPointError):  # a DC start divides by each x
            continue
        return True
    return False


def sources(net: Any, node: dict[int, int], name: str, notes: list[str]) -> list[Source]:
    """One source for each bus that has an external grid or a slack generator."""
    found: dict[int, Source] = {}
    holders: dict[int, Source] = {}  # the first source of each group of joined buses
    joined = _joined(net)
    for kind, table in (("ext_grid", net.ext_grid), ("gen", net.gen[net.gen.slack.astype(bool)])):
        for index, row in rows(table):
            bus, holder = row["bus"], holders.get(min(joined[row["bus"]]))
            angle = (
                (row["va_degree"],)
                if kind == "ext_grid"
                else holder.va_degree
                if holder
                else (0.0,)
            )
            source = Source(kind, index, name_of(row), (node[bus],), angle, row["vm_pu"])
            holder = holders.setdefault(min(joined[bus]), source)
            if (holder.vm_pu, holder.va_degree) != (source.vm_pu, angle):
                raise GridError(
                    f"Grid {name!r}: {holder.kind} {holder.index} and {kind} {index} hold bus "
                    f"{bus} at different voltages. Make them agree, or take one out of service."
                )
            if (first := found.setdefault(bus, source)) is not source:
                notes.append(
                    f"{first.kind} {first.index} also stands for {kind} {index} at its bus."
                )
    return list(found.values())


def _joined(net: Any) -> dict[int, set[int]]:
    """For each bus, the buses that closed switches without impedance make one with it."""
    joining = net.switch[(net.switch.et == "b") & net.switch.closed & ~(net.switch.z_ohm > 0)]
    graph = nx.empty_graph(net.bus.index.tolist())
    graph.add_edges_from(zip(joining.bus, joining.element, strict=True))
    return {bus: group for group in nx.connected_components(graph) for bus in group}


def loads(net: Any, node: dict[int, int], notes: list[str]) -> list[Load]:
    """Everything that draws or feeds power. A ward is two loads, and an extended ward one."""
    responses, found = _responses(net), []
    for kind, (sign, role) in FIXED_POWER.items():
        for index, row in rows(net[kind]):
            port, power = (node[row["bus"]], GROUND), sign * _power(kind, row)
            response = responses.get(row["bus"])
            found.append(Load(kind, index, name_of(row), port, power, sign, role, response))
            if kind == "ward" and (shunt := complex(row["pz_mw"], row["qz_mvar"])):
                found.append(replace(found[-1], power=shunt, response=_IMPEDANCE))
    return [*found, *_voltage_holders(net, node, notes)]


def _power(kind: str, row: dict[str, Any]) -> complex:
    """The element's own P + jQ, with the sign that pandapower gives it."""
    if kind.endswith("ward"):
        return complex(row["ps_mw"], row["qs_mvar"])
    if kind == "motor":
        drawn = row["pn_mech_mw"] * row["loading_percent"] / row["efficiency_percent"]
        power = drawn * complex(1, tan(acos(row["cos_phi"])))
    elif kind.startswith("asymmetric"):
        power = sum(complex(row[f"p_{phase}_mw"], row[f"q_{phase}_mvar"]) for phase in "abc")
    else:
        power = complex(row["p_mw"], 0 if kind == "gen" else row["q_mvar"])
    return power * row["scaling"]


def _voltage_holders(net: Any, node: dict[int, int], notes: list[str]) -> Iterator[Load]:
    """Generators and extended wards, at the power that they take in pandapower's solution."""
    tables = {"gen": net.gen[~net.gen.slack.astype(bool)], "xward": net.xward}
    if not any(len(table) for table in tables.values()):
        return
    result = copy.deepcopy(net)
    if not (solved := run_flow(result)):
        notes.append(
            "pandapower's power flow does not converge on this network, so the nominal power of "
            "each gen and xward is only its set point."
        )
    for kind, sign in HOLD_VOLTAGE.items():
        for index, row in rows(tables[kind]):
            power = _power(kind, row)
            if solved:
                flow = result[f"res_{kind}"].loc[index, ["p_mw", "q_mvar"]].fillna(0)
                power = complex(*flow) or power
            port = (node[row["bus"]], GROUND)
            yield Load(kind, index, name_of(row), port, sign * power, sign, "free")


def _responses(net: Any) -> dict[int, VoltageResponse | None]:
    """The voltage response at each bus that has one.

    `runpp` averages the shares of the loads at a bus, and applies them to all the power drawn
    there, a generator's too. Of buses joined by closed switches, the last decides for all.
    """
    columns = [f"const_{share}_{part}_percent" for part in "pq" for share in "iz"]
    wanted = net.user_pf_options.get("voltage_depend_loads", True)
    if not wanted or not net.load[columns].any(axis=None):
        return {}
    shares = net.load.groupby("bus")[columns].mean() / 100
    joined, responses = _joined(net), {}
    for bus in set(net.load.bus):
        current_p, impedance_p, current_q, impedance_q = shares.loc[bus].tolist()
        response = VoltageResponse(_shares(current_p, impedance_p), _shares(current_q, impedance_q))
        for other in joined[bus]:
            responses[other] = response if shares.loc[bus].any() else None
    return responses


def _shares(current: float, impedance: float) -> tuple[tuple[float, float], ...]:
    return (1 - current - impedance, 0), (current, 1), (impedance, 2)
