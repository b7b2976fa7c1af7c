"""A snapshot in a copy of the user's own pandapower network."""

from functools import partial
from typing import Any

import pandapower as pp

from gridinv.adapters.pandapower.convert import Conversion
from gridinv.adapters.pandapower.edits import edited_json
from gridinv.adapters.snapshot import SolvedCase
from gridinv.physics.edits import Edits

_SETTABLE = ("load", "sgen", "storage")


def snapshot_json(source: Any, edits: Edits, case: SolvedCase) -> str:
    return edited_json(source, edits, partial(_set, case))


def _set(case: SolvedCase, net: Any, conversion: Conversion) -> None:
    grid, at = case.grid, case.grid.layout
    cells = (*conversion.switches, *conversion.controls)
    positions = [*case.topology.closed.tolist(), *case.y[at.controls].round().tolist()]
    for (kind, index, column), value in zip(cells, positions, strict=True):
        net[kind].at[index, column] = value
    for branch in (grid.branches[k] for k in case.topology.cut):
        net[branch.kind].at[branch.index, "in_service"] = False
    for source, vm_pu in zip(grid.sources, case.y[at.sources], strict=True):
        for table in (net.ext_grid, net.gen):
            table.loc[table.bus == grid.nodes[source.nodes[0]].bus, "vm_pu"] = vm_pu
    _set_loads(case, net)


def _set_loads(case: SolvedCase, net: Any) -> None:
    """Each draws a constant power. One that cannot be set so is replaced by a load."""
    net.load[[column for column in net.load if column.startswith("const_")]] = 0.0
    added = [(f"what-if {k}", port, power) for k, (port, power) in enumerate(case.extra, start=1)]
    for load, power in zip(case.grid.loads, case.power.tolist(), strict=True):
        own = load.sign * power
        if load.kind in _SETTABLE:
            net[load.kind].loc[load.index, ["p_mw", "q_mvar", "scaling"]] = own.real, own.imag, 1.0
        elif load.kind == "gen":
            held = abs(case.v[load.port[0]]) or net.gen.vm_pu[load.index]
            net.gen.loc[load.index, ["p_mw", "vm_pu", "scaling"]] = own.real, held, 1.0
        else:
            if load.kind in net:
                net[load.kind].at[load.index, "in_service"] = False
            added.append((load.name or f"{load.kind} {load.index}", load.port, power))
    for name, (node, _), power in added:
        pp.create_load(net, case.grid.nodes[node].bus, power.real, power.imag, name=name)
