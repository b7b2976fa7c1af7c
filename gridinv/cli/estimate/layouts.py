"""The columns of the files that have rows for every snapshot."""

import numpy as np
import pandas as pd

from gridinv.inference.statuses import FAILED
from gridinv.io.results import Long, by_node
from gridinv.model.result import Result
from gridinv.physics.customers import customers_of
from gridinv.physics.grid import GROUND
from gridinv.results.voltages import base_volts

_VOLTS = {"vm_pu": "vm_v", "vm_std_pu": "vm_std_v"}
_OF_TERMINALS = ("p_mw", "q_mvar", "i_ka", "p_std_mw", "q_std_mvar", "i_std_ka")
_OF_BRANCHES = {
    "loading_percent": 4,
    "losses_mw": 10,
    "loading_std_percent": 4,
    "losses_std_mw": 10,
}


def by_voltage(result: Result, *, line_to_line: bool, volts: bool) -> Long:
    """The estimates. A pair of phases has a row after its bus's own, with no power."""
    table, base = by_node(result), base_volts(result.grid)
    if line_to_line and "phase" in table.labels:
        pairs = result.line_to_line
        labels = result.grid.labels.append(pairs.labels)
        order = np.argsort(pd.factorize(labels.get_level_values(0))[0], kind="stable")
        own = {"vm_pu": pairs.vm, "va_degree": pairs.va}
        own |= {"vm_std_pu": pairs.vm_std, "va_std_degree": pairs.va_std}
        empty, base = np.full_like(pairs.vm, np.nan), np.append(base, pairs.base_v)[order]
        table = table._replace(
            labels={name: labels.get_level_values(name)[order] for name in table.labels},
            values={
                name: (np.hstack([values, own.get(name, empty)])[:, order], decimals)
                for name, (values, decimals) in table.values.items()
            },
        )
    if not volts:
        return table
    values = {
        _VOLTS.get(name, name): (v * base.astype(v.dtype), n - 3) if name in _VOLTS else (v, n)
        for name, (v, n) in table.values.items()
    }
    return table._replace(values=values)


def by_customer(result: Result, *, volts: bool) -> Long:
    """A row for each phase that a customer is on."""
    grid, at, known = result.grid, result.grid.layout, customers_of(result.grid)
    loads = [k for place in known.places for k in place.loads]
    ports = [grid.loads[k].port for k in loads]
    phases = ([grid.nodes[node].phase for node in port if node != GROUND] for port in ports)
    labels = {
        "customer": known.names.repeat([len(place.loads) for place in known.places]),
        "phase": pd.Index(["".join(p for p in own if not p.startswith("n")) for own in phases]),
    }
    names, decimals = (_VOLTS.values(), 4) if volts else (_VOLTS, 7)
    base = known.nominal_v(ports) if volts else 1
    values = {
        n: (own[:, loads] * base, decimals)
        for n, own in zip(names, result.connections, strict=True)
    }
    values |= {
        n: (result.inputs[:, own][:, loads], 8) for n, own in (("p_mw", at.p), ("q_mvar", at.q))
    }
    if grid.labels.nlevels == 1:
        del labels["phase"]
    return Long(result.time, labels, values, {"status": result.status})


def by_terminal(result: Result) -> Long:
    """A branch's loading and losses are on its first row alone, so that sums count them once."""
    branches = result.flows.table("losses_mw")[1]  # first, as its pass gives every table
    terminals = result.flows.table("branch_p_mw")[1]
    values = {name: (result.flows.table(f"branch_{name}")[0], 8) for name in _OF_TERMINALS}
    first = result.flows.first_terminals
    for name, decimals in _OF_BRANCHES.items():
        values[name] = np.full((len(result), len(terminals)), np.nan), decimals
        values[name][0][:, first] = result.flows.table(name)[0]
    named = {(branch.kind, branch.index): branch.name for branch in result.grid.branches}
    names = pd.Index([named[branch] for branch in branches], dtype=object)
    levels = [(str(level), terminals.get_level_values(level)) for level in terminals.names]
    levels.insert(2, ("name", names.repeat(np.diff(first, append=len(terminals)))))
    values = dict(sorted(values.items(), key=lambda column: "_std_" in column[0]))
    return Long(result.time, dict(levels), values, {"status": result.status})


def by_equipment(result: Result) -> Long:
    """Positions are spelled as in the table of changes. A failed snapshot has none."""
    kinds, words = result.equipment, []
    for one in kinds:
        distinct, which = np.unique(one.position, return_inverse=True)
        spelled = np.where(distinct, "closed", "open") if one.kind == "switch" else distinct
        words.append(spelled.astype(str).astype(object)[which.reshape(one.position.shape)])
    position = np.hstack(words)
    position[result.estimate.status == FAILED] = None
    labels = {
        "kind": pd.Index([one.kind for one in kinds for _ in one.names], dtype=object),
        "name": pd.Index([name for one in kinds for name in one.names], dtype=object),
    }
    probability = np.hstack([one.probability for one in kinds]).astype(float)
    values = {"position": (position, 0), "probability": (probability, 6)}
    return Long(result.time, labels, values, {"status": result.status})
