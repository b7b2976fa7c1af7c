"""A JSON dataset of power-grid-model as a `Grid`.

No converter goes this way: power-grid-model-io turns other models into its input, and only its
results into pandapower's. So its own deserializer reads the file, and its own core checks it.
"""

from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import degrees, hypot, isnan, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from power_grid_model import PowerGridModel
from power_grid_model.errors import PowerGridError
from power_grid_model.utils import json_deserialize

from gridinv import limits
from gridinv.adapters.converters import pgm_branches as branches
from gridinv.adapters.converters.pgm_branches import BASE_VA, BRANCHES, Row, given
from gridinv.adapters.converters.pgm_sensors import with_sensors
from gridinv.adapters.converters.solution import Difference, solve
from gridinv.adapters.converters.ties import lines_on_loops
from gridinv.errors import GridError, listing
from gridinv.io.measured import balanced, filed_values
from gridinv.physics.arrays import Reals
from gridinv.physics.grid import (
    GROUND,
    Branch,
    Capacitor,
    Controller,
    Grid,
    Load,
    Node,
    Source,
    Switch,
    Tap,
    add_hidden_node,
)
from gridinv.physics.network import Network
from gridinv.physics.response import VoltageResponse

_APPLIANCES = ("sym_load", "asym_load", "sym_gen", "asym_gen")
_READ = {"node", "link", "source", "shunt", "transformer_tap_regulator", *BRANCHES, *_APPLIANCES}
_IDLE = {"fault"}  # only a short-circuit calculation has it
# The two power flows solve the same equations, but for the small impedance of its links.
_REFUSED_PU = 2e-3
_RESPONSES = {
    1: VoltageResponse(((1, 2),), ((1, 2),)),  # constant impedance
    2: VoltageResponse(((1, 1),), ((1, 1),)),  # constant current
}
_SOURCE_VA, _SOURCE_R_OVER_X = 1e10, 0.1  # its defaults


def read(files: Sequence[Path], name: str) -> Grid:
    (path,) = files
    arrays = json_deserialize(path.read_bytes().removeprefix(BOM_UTF8))
    nodes = arrays.get("node")
    if not isinstance(nodes, np.ndarray) or nodes.ndim > 1 or "u_rated" not in nodes.dtype.names:
        raise GridError(
            f"{path} is a dataset of power-grid-model, but no input dataset with nodes. Give "
            "that as the case. Updates with measured values can be the readings."
        )
    limits.NODES.check(len(nodes), path)
    PowerGridModel(arrays)  # refuses IDs that clash or lead nowhere, and the like
    data: dict[str, list[Row]] = defaultdict(list)
    for component, array in arrays.items():
        rows = [dict(zip(array.dtype.names, row, strict=True)) for row in array.tolist()]
        data[getattr(component, "value", component)] = rows
    if rest := [c for c in data if data[c] and c not in _READ | _IDLE and not c.endswith("sensor")]:
        raise GridError(f"{path} has components that are not read: {listing(rest)}. Remove them.")
    with np.errstate(all="ignore"):
        grid = _checked(_Builder(data, path).build(name), arrays, path)
        return replace(with_sensors(grid, data), dataset=filed_values(data))


def _checked(grid: Grid, arrays: dict[Any, np.ndarray], path: Path) -> Grid:
    """Compare with power-grid-model's own power flow. What has no specified power draws none."""
    arrays = {kind: array.copy() for kind, array in arrays.items()}
    y, at, idle = grid.nominal, grid.layout, [load.role == "free" for load in grid.loads]
    y[at.p][idle] = y[at.q][idle] = 0
    for array in arrays.values():
        for key, value in (("u_ref", 1), ("q_specified", 0)):
            if key in array.dtype.names:  # type: ignore[operator]
                array[key] = np.nan_to_num(array[key], nan=value)
        if "p_specified" in array.dtype.names:  # type: ignore[operator]
            off = np.isin(array["id"], [o.index for o in grid.loads if o.role == "free"])
            array["p_specified"][off] = array["q_specified"][off] = array["type"][off] = 0
    try:
        flow = PowerGridModel(arrays).calculate_power_flow(output_component_types=["node"])["node"]
    except PowerGridError:
        note = "power-grid-model finds no power flow, so the grid is not checked against one."
        return replace(grid, notes=(*grid.notes, note))
    theirs = np.full(len(grid.nodes), np.nan, dtype=complex)
    theirs[: len(flow)] = flow["u_pu"] * np.exp(1j * flow["u_angle"])
    found = solve(network := Network(grid), y, start=theirs)
    remedy = "Look for a component there whose attributes power-grid-model's validation refuses."
    difference = Difference.of(network, found and found[0], theirs)
    return difference.judged(path, "power-grid-model's", _REFUSED_PU, remedy)


def _ends(row: Row) -> list[tuple[int, bool]]:
    """The node of each terminal of a branch, and whether it is connected."""
    if "node_1" in row:
        return [(row[f"node_{k}"], bool(row[f"status_{k}"])) for k in "123"]
    return [(row[f"{end}_node"], bool(row[f"{end}_status"])) for end in ("from", "to")]


class _Builder:
    def __init__(self, data: dict[str, list[Row]], path: Path) -> None:
        self.data, self.path = data, path
        self.nodes = [Node(row["id"], row["u_rated"] / 1e3) for row in data["node"]]
        self.node = {node.bus: k for k, node in enumerate(self.nodes)}
        self.branches: list[Branch] = []
        self.switches: list[Switch] = []
        self.taps: list[Tap] = []

    def build(self, name: str) -> Grid:
        if unrated := [node.bus for node in self.nodes if not node.base_kv > 0]:
            raise GridError(f"{self.path}: node {listing(unrated)} needs a u_rated above zero.")
        sources = [self._source(row) for row in self.data["source"] if row["status"]]
        if not sources:
            raise GridError(f"{self.path} has no source with status 1. Add one.")
        for row in self.data["link"]:
            (first, one), (second, other) = _ends(row)
            pole = self.node[first], self.node[second]
            self.switches.append(Switch(f"link {row['id']}", (pole,), one and other))
        looped = self._on_loops()
        for component in BRANCHES:
            for row in self.data[component]:
                self._branch(component, row, row["id"] in looped)
        capacitors, (loads, unspecified) = tuple(self._shunts()), self._loads()
        if unsound := [b.index for b in self.branches if not np.isfinite(b.admittance).all()]:
            raise GridError(
                f"{self.path}: the components {listing(unsound)} have no finite admittance. Give "
                "each its required attributes, and an impedance above zero."
            )
        parts = tuple(self.nodes), tuple(self.branches), tuple(sources), tuple(loads)
        controls = tuple(self.switches), tuple(self.taps), capacitors
        notes, regulators = tuple(self._notes(unspecified)), tuple(self._regulators())
        return Grid(name, *parts, *controls, notes=notes, controllers=regulators)

    def _regulators(self) -> Iterator[Controller]:
        """Each holds |u + z i| in its band, where i is the current out of the controlled side."""
        taps = {int(tap.name.split()[1]): k for k, tap in enumerate(self.taps)}
        places = {own.index: k for k, own in enumerate(self.branches)}
        for row in self.data["transformer_tap_regulator"]:
            if not row["status"] or (k := taps.get(row["regulated_object"])) is None:
                continue
            tap, place = self.taps[k], places[row["regulated_object"]]
            branch, (outer, inner, _) = self.branches[place], tap.poles[0]
            node, side = branch.nodes[row["control_side"]], branch.sides[row["control_side"]]
            node, step = (outer, tap.step.real) if node == inner else (node, -tap.step.real)
            volts = 1e3 * self.nodes[node].base_kv
            z = complex(*(given(row[f"line_drop_compensation_{part}"], 0) for part in "rx"))
            vm_pu, half = row["u_set"] / volts, row["u_band"] / volts / 2
            if np.isfinite(vm_pu + half):
                yield Controller(
                    tap.name,
                    (k,),
                    "voltage",
                    vm_pu - half,
                    vm_pu + half,
                    ((node, GROUND),),
                    branch=place,
                    side=side,
                    drop=z * BASE_VA / volts**2,
                    per_step=step * vm_pu,
                )

    def _source(self, row: Row) -> Source:
        outer, ratio = self.node[row["node"]], given(row["rx_ratio"], _SOURCE_R_OVER_X)
        series = given(row["sk"], _SOURCE_VA) / BASE_VA * hypot(ratio, 1) / complex(ratio, 1)
        ends, matrix = (add_hidden_node(self.nodes, outer), outer), branches.pi_section(series)
        self.branches.append(
            Branch("source_impedance", row["id"], "", ends, ("from", "to"), matrix, (), True)
        )
        angle = degrees(given(row["u_ref_angle"], 0))
        return Source("ext_grid", row["id"], "", ends[:1], (angle,), given(row["u_ref"], 1))

    def _on_loops(self) -> set[int]:
        """The lines that could open in place of an open branch, where no link on its loop can."""
        ties, lines, links = [], {}, list[Sequence[int]]()
        rest: list[Sequence[int]] = [[row["node"] for row in self.data["source"] if row["status"]]]
        for component in (*BRANCHES, "link"):
            for row in self.data[component]:
                nodes, closed = zip(*_ends(row), strict=True)
                if not all(closed):
                    ties.append(nodes)
                elif component.endswith("line"):
                    lines[row["id"]] = nodes
                else:
                    (links if component == "link" else rest).append(nodes)
        return lines_on_loops(ties, lines, links, rest)

    def _branch(self, component: str, row: Row, switched: bool) -> None:
        (kind, admittance), ends = BRANCHES[component], _ends(row)
        nodes = [self.node[bus] for bus, _ in ends]
        volts = np.array([1e3 * self.nodes[node].base_kv for node in nodes])
        name, sides = f"{component} {row['id']}", ["from", "to"]
        for k, (bus, closed) in enumerate(ends):
            if not closed or switched or (kind == "line" and not all(on for _, on in ends)):
                pole = nodes[k], add_hidden_node(self.nodes, nodes[k])
                self.switches.append(Switch(f"{name} at {bus}", (pole,), closed))
                nodes[k] = pole[1]
        if "tap_pos" in row:
            levels = ("hv", "lv") if len(nodes) == 2 else ("hv", "mv", "lv")
            sides = [levels[rank] for rank in np.argsort(np.argsort(-volts, kind="stable"))]
            position, _, lowest, highest = branches.tap_range(row)
            if lowest < highest and branches.tap_volts(row):
                k = row["tap_side"]
                step = branches.tap_volts(row) / float(branches.winding_volts(row)[k])
                outer, nodes[k] = nodes[k], add_hidden_node(self.nodes, nodes[k])
                poles = ((outer, nodes[k], GROUND),)
                self.taps.append(Tap(name, poles, 1.0, step, position, lowest, highest))
        rated = tuple(np.nan_to_num(_rated_amperes(row, volts) / 1e3).tolist())
        wiring = tuple(nodes), tuple(sides), admittance(row, volts), rated
        self.branches.append(Branch(kind, row["id"], "", *wiring, conductors=kind == "line"))

    def _shunts(self) -> Iterator[Capacitor]:
        """A shunt may switch, unless it carries a sensor."""
        metered = {row["measured_object"] for row in self._power_sensors()}
        for row in self.data["shunt"]:
            node = self.node[row["node"]]
            y = complex(row["g1"], row["b1"]) * self.nodes[node].base_kv ** 2
            if row["id"] not in metered and np.isfinite(y):
                yield Capacitor(
                    f"shunt {row['id']}", ((node, GROUND),), y, int(bool(row["status"]))
                )
            elif row["status"]:
                shunt = Branch("shunt", row["id"], "", (node,), ("bus",), np.array([[y]]))
                self.branches.append(shunt)

    def _power_sensors(self) -> list[Row]:
        return self.data["sym_power_sensor"] + self.data["asym_power_sensor"]

    def _loads(self) -> tuple[list[Load], list[int]]:
        """The loads and generators, and the IDs of those that the file gives no power.

        A dataset for estimation needs none, and may hold zeros. The measured values then give
        their size.
        """
        measured = {}
        for row in self._power_sensors():
            values = balanced(row)
            if np.isfinite(power := complex(values["p"], values["q"])):
                measured[row["measured_object"]] = power
        rows = [(c, row) for c in _APPLIANCES for row in self.data[c] if row["status"]]
        share = max(map(abs, measured.values()), default=0) / max(len(rows), 1)
        loads, unspecified = [], []
        for component, row in rows:
            sign, port = 1 if component.endswith("load") else -1, (self.node[row["node"]], GROUND)
            p, q = (float(np.sum(row[f"{part}_specified"])) for part in "pq")
            load = Load("load", row["id"], "", port, 0j, sign, response=_RESPONSES.get(row["type"]))
            if sign < 0:
                load = replace(load, kind="sgen", role="generation")
            power = complex(p, given(q, 0))
            if isnan(p) or (share and not power):
                unspecified.append(row["id"])
                power, load = measured.get(row["id"], complex(share)), replace(load, role="free")
            loads.append(replace(load, power=sign * power / BASE_VA))
        return loads, unspecified

    def _notes(self, unspecified: list[int]) -> Iterator[str]:
        data = {component: rows for component, rows in self.data.items() if rows}
        if unspecified:
            yield (
                f"The loads and generators {listing(unspecified)} have no specified power, so the "
                "measured values set their size."
            )
        if phased := [component for component in data if component.startswith("asym")]:
            yield f"The grid is taken as balanced, so the phases of {listing(phased)} are merged."
        if "asym_line" in data or any(row["c1"] for row in data.get("line", ())):
            yield f"The file holds no frequency, so the lines' charging is at {branches.HERTZ} Hz."
        varying = [
            row["id"]
            for component in ("transformer", "three_winding_transformer")
            for row in data.get(component, ())
            for key in row
            if key.startswith(("uk", "pk")) and key.endswith(("_min", "_max"))
            if given(row[key], row[key[:-4]]) != row[key[:-4]]
        ]
        if varying:
            yield (
                f"The transformers {listing(dict.fromkeys(varying))} keep the uk and pk of their "
                "filed tap position."
            )


def _rated_amperes(row: Row, volts: Reals) -> Reals:
    if "i_n" in row:
        return np.full(2, row["i_n"])
    ratings = [row.get(f"sn_{k + 1}", row.get("sn")) for k in range(len(volts))]
    return np.array(ratings) / volts / sqrt(3)
