"""Loads for a network that lists no demand, as pandapower's estimator needs none."""

from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from gridinv.physics.arrays import Reals
from gridinv.physics.grid import GROUND, Grid, Load

if TYPE_CHECKING:
    import networkx as nx

UNLISTED = "unlisted load"
"""The kind of a load that is in no table."""

# One standard deviation of the loads beyond a branch takes at most this share of its rating,
_LOADING = 0.5
# and that of all loads moves a voltage by this much through resistance, or through reactance.
_BY_R_PU, _BY_X_PU = 0.05, 0.15
# Makes the way through an open switch the last resort.
_OPEN = 1e9


def with_unlisted_demand(grid: Grid) -> Grid:
    """If no load draws anything: a free power at each idle load, or at each bus if it has none."""
    demand = [load for load in grid.loads if load.role == "demand"]
    if any(load.power for load in demand):
        return grid
    sources = {source.nodes[0] for source in grid.sources}
    bare = [] if demand else [k for k in grid.shown.tolist() if k not in sources]
    added = [Load(UNLISTED, grid.nodes[k].bus, "", (k, GROUND), 0j) for k in bare]
    sizes = _plausible(grid, [load.port[0] for load in (*demand, *added)])
    if not sizes.any():
        return grid
    loads = [
        replace(load, role="free", rating=float(sizes[load.port[0]]))
        if load.role == "demand"
        else load
        for load in (*grid.loads, *added)
    ]
    note = (
        f"The network lists no demand, so each {'load' if demand else 'bus'} may draw or feed "
        "whatever its lines and transformers could carry. List the loads for tighter estimates."
    )
    return replace(grid, loads=tuple(loads), notes=(*grid.notes, note))


def _plausible(grid: Grid, loaded: list[int]) -> Reals:
    """The size of a load at each node, in MW, given the nodes that have one.

    Each is fed along its path of least impedance. n independent loads of size s beyond a branch
    put √n s on it.
    """
    import networkx as nx  # it loads slowly, and most grids have their loads

    graph = _graph(grid, nx.Graph())
    feeders = {source.nodes[0] for source in grid.sources}
    graph.add_edges_from(((GROUND, node) for node in feeders), weight=0, drop=0, mva=np.inf)
    before, distance = nx.dijkstra_predecessor_and_distance(graph, GROUND)
    order = list(distance)[1:]  # each node comes after the one that feeds it
    count = np.bincount(np.array(loaded, dtype=int), minlength=len(grid.nodes) + 1)
    for node in reversed(order):
        count[before[node][0]] += count[node]
    drop, thermal = np.zeros(len(count)), np.full(len(count), np.inf)
    for node in order:
        feeder, share = before[node][0], max(count[node], 1) ** 0.5
        edge = graph.edges[feeder, node]
        drop[node] = drop[feeder] + edge["drop"] * share
        thermal[node] = min(thermal[feeder], _LOADING * edge["mva"] / share)
    sizes = np.minimum(thermal, 1 / np.where(drop > 0, drop, np.nan))[:-1]
    return np.nan_to_num(sizes, nan=np.nanmax(sizes, initial=0))  # no branch lies before these


def _graph(grid: Grid, graph: "nx.Graph") -> "nx.Graph":
    """An edge has its rating, and the share of the voltage's allowance that 1 MVA takes."""
    for branch in grid.branches:
        for i, k in combinations(range(len(branch.nodes)), 2):
            if not (y := -branch.admittance[i, k]):
                continue
            # A phase shift turns the admittances between two windings in opposite ways.
            z = 1 / np.sqrt(y * -branch.admittance[k, i])
            rated = [branch.rated_ka[j] if branch.rated_ka else 0.0 for j in (i, k)]
            bases = [grid.nodes[branch.nodes[j]].base_ka for j in (i, k)]
            mva = min((ka or np.inf) / base for ka, base in zip(rated, bases, strict=True))
            drop = np.hypot(z.real / _BY_R_PU, z.imag / _BY_X_PU)
            graph.add_edge(branch.nodes[i], branch.nodes[k], weight=drop, drop=drop, mva=mva)
    ideal = [(tap.poles[0][:2], 0.0) for tap in grid.taps]
    ideal += [(pole, _OPEN * (not s.closed)) for s in grid.switches for pole in s.poles]
    for ends, weight in sorted(ideal, key=lambda edge: -edge[1]):
        graph.add_edge(*ends, weight=weight, drop=0, mva=np.inf)
    return graph
