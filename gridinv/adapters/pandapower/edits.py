"""Corrections, made in a copy of the user's own pandapower network."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandapower as pp
import pandas as pd

from gridinv.adapters.changes import Change, changes
from gridinv.adapters.pandapower.convert import Conversion, convert
from gridinv.adapters.pandapower.files import read_net, unread_entries
from gridinv.physics.edits import Edits
from gridinv.physics.grid import Branch, Grid
from gridinv.physics.topology import element_name

_TABLE = "trafo_characteristic_table"
_PAIRS = [(zero, side) for zero in ("", "0") for side in ("", "_hv", "_mv", "_lv")]


def edited_json(
    source: Any, edits: Edits, then: Callable[[Any, Conversion], None] | None = None
) -> str:
    """The text of a network, or of a network's file, with the edits in it and what `then` does."""
    net = read_net(source) if isinstance(source, Path) else copy.deepcopy(source)
    conversion = convert(net, priors=False)
    grid = conversion.grid
    for change in changes(grid, edits):
        (_edit_line if change.branch.kind == "line" else _edit_transformer)(net, change)
    moves = zip(conversion.controls, grid.taps, edits.steps.tolist(), strict=False)
    for (kind, index, column), tap, steps in moves:
        if steps:
            net[kind].loc[index, column] = tap.position + steps
    _edit_customers(net, grid, edits)
    if then:
        then(net, conversion)
    document = json.loads(pp.to_json(net))
    if isinstance(source, Path):  # controllers are handed on, and never run
        unread = unread_entries(source).items()
        document["_object"] |= {k: v for k, v in unread if k not in ("line", "trafo", "trafo3w")}
    return json.dumps(document, indent=2)


def _edit_customers(net: Any, grid: Grid, edits: Edits) -> None:
    """The grid is balanced, so whatever moves goes to another bus."""
    for (what, k), nodes in edits.moved().items():
        ((filed, found),) = nodes.items()
        element, column = grid.loads[k] if what == "load" else grid.branches[k], "bus"
        if isinstance(element, Branch):
            column = f"{element.sides[element.nodes.index(filed)]}_bus"
        net[element.kind].loc[element.index, column] = grid.nodes[found].bus
    for load in (grid.loads[k] for k in edits.removed):
        net[load.kind].loc[load.index, "in_service"] = False
    for k, size in edits.plants:
        load = grid.loads[k]
        bus, name = net[load.kind].bus[load.index], f"unlisted at {element_name(load)}"
        pp.create_sgen(net, bus, size, sn_mva=size, name=name, type="PV")


def _scale(table: pd.DataFrame, rows: Any, column: str, factor: float) -> None:
    if column in table:
        table[column] = table[column].astype(float)
        table.loc[rows, column] *= factor


def _edit_line(net: Any, change: Change) -> None:
    for zero in ("", "0"):
        _scale(net.line, change.branch.index, f"r{zero}_ohm_per_km", change.resistance)
        _scale(net.line, change.branch.index, f"x{zero}_ohm_per_km", change.reactance)


def _edit_transformer(net: Any, change: Change) -> None:
    table, index = net[change.branch.kind], change.branch.index
    for side, factor in change.voltages.items():
        _scale(table, index, f"vn_{side}_kv", factor)
    if not change.in_impedance:
        return
    _scale_leakage(table, [index], change.leakage)
    if "tap_dependency_table" in table and table.tap_dependency_table.isin([True])[index]:
        # Other transformers may share its table, so it gets one of its own.
        steps, number = net[_TABLE], int(net[_TABLE].id_characteristic.max()) + 1
        own = steps[steps.id_characteristic == table.id_characteristic_table[index]]
        own = own.assign(id_characteristic=number)
        _scale_leakage(own, own.index, change.leakage)
        net[_TABLE] = pd.concat([steps, own], ignore_index=True)
        table.loc[index, "id_characteristic_table"] = number


def _scale_leakage(table: pd.DataFrame, rows: Any, factor: complex) -> None:
    """Multiply each impedance vkr + j √(vk² − vkr²) by a factor."""
    for zero, side in _PAIRS:
        columns = [f"vk{zero}{side}_percent", f"vkr{zero}{side}_percent"]
        if set(columns) <= set(table):
            table[columns] = table[columns].astype(float)
            vk, vkr = table.loc[rows, columns].to_numpy().T
            z = (vkr + 1j * np.sign(vk) * np.sqrt(vk**2 - vkr**2)) * factor
            new = np.column_stack([np.sign(vk) * np.abs(z), z.real.clip(min=vkr.clip(max=0))])
            table.loc[rows, columns] = np.where(np.isnan(new), np.column_stack([vk, vkr]), new)
