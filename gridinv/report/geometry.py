"""Where the buses lie on a map, and how far each node is from its source."""

from dataclasses import dataclass
from itertools import combinations

import networkx as nx
import numpy as np

from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.grid import GROUND, Branch, Grid
from gridinv.physics.topology import fixed_edges

_SUPPLY = -1
# A switch at the end of a branch is drawn this far along it.
_ALONG = 0.25


@dataclass(frozen=True)
class Map:
    """A grid's buses on a plane.

    Attributes:
        bus: The number of each node's bus, hidden nodes included.
        xy: (buses, 2).
        edges, ties: The pairs of buses that branches join, and that each switch does.
        switch_xy: Where each switch is drawn.
        to_scale: The positions are the grid's own coordinates.
    """

    bus: Indices
    xy: Reals
    edges: Indices
    ties: Indices
    switch_xy: Reals
    to_scale: bool


def grid_map(grid: Grid) -> Map:
    """The grid's coordinates if most buses have them, or else a tree that grows from the source."""
    number = {label: k for k, label in enumerate(dict.fromkeys(n.bus for n in grid.nodes))}
    bus = np.array([number[node.bus] for node in grid.nodes])
    edges = np.unique(np.sort(bus[np.array([*fixed_edges(grid)], int).reshape(-1, 2)]), axis=0)
    edges = edges[edges[:, 0] != edges[:, 1]]
    poles = np.array([switch.poles[0] for switch in grid.switches], int).reshape(-1, 2)
    graph = nx.empty_graph(len(number))
    graph.add_edges_from([*edges.tolist(), *bus[poles[grid.closed]].tolist()])
    given = {int(k): n.position for k, n in zip(bus, grid.nodes, strict=True) if n.position}
    to_scale = 2 * len(set(given.values())) > len(number)
    if to_scale:
        xy = _coordinates(graph, given)
    else:
        xy = _tree(graph, [int(bus[source.nodes[0]]) for source in grid.sources])
    return Map(bus, xy, edges, bus[poles], _switch_places(grid, poles, bus, xy), to_scale)


def _coordinates(graph: nx.Graph, given: dict[int, tuple[float, float]]) -> Reals:
    """A bus with no coordinates takes those of the nearest that has some."""
    xy = np.tile(np.mean(list(given.values()), axis=0), (len(graph), 1))
    for k, cell in nx.voronoi_cells(graph, set(given)).items():
        if k in given:
            xy[list(cell)] = given[k]
    return xy


def _tree(graph: nx.Graph, sources: list[int]) -> Reals:
    """Across, the steps from the source. Down, a row for each end, with forks between theirs."""
    parts = [part for part in nx.connected_components(graph) if part.isdisjoint(sources)]
    graph.add_edges_from((_SUPPLY, k) for k in [*sources, *map(min, parts)])
    tree = nx.bfs_tree(graph, _SUPPLY)
    depth = nx.single_source_shortest_path_length(tree, _SUPPLY)
    xy, ends = np.zeros((len(graph), 2)), 0
    for k in nx.dfs_postorder_nodes(tree, _SUPPLY):
        children = list(tree[k])
        ends += not children
        xy[k] = depth[k], xy[children, 1].mean() if children else -ends
    return xy[:-1]


def _switch_places(grid: Grid, poles: Indices, bus: Indices, xy: Reals) -> Reals:
    towards: dict[int, int] = {}
    for first, second in fixed_edges(grid):
        if bus[first] != bus[second]:
            towards |= {first: second, second: first}
    places = xy[bus[poles]].mean(1)
    for k, pole in enumerate(poles):
        inside = [node for node in pole if grid.nodes[node].hidden and node in towards]
        if inside and bus[pole[0]] == bus[pole[1]]:
            places[k] += _ALONG * (xy[bus[towards[inside[0]]]] - places[k])
    return places


@dataclass(frozen=True)
class Routes:
    """The shortest way from a source to each node shown.

    Attributes:
        distance: In km, or in branches if the grid has no lengths. NaN for a dead node.
        links: The pairs of columns of a result that follow one another on the way.
    """

    distance: Reals
    links: Indices
    in_km: bool


def routes(grid: Grid, closed: Flags) -> Routes:
    """Distances in the switching state `closed`."""
    in_km = any(branch.length_km > 0 for branch in grid.branches)
    graph = nx.Graph()
    graph.add_edges_from(fixed_edges(grid), weight=0.0)
    for branch in grid.branches:
        length = branch.length_km if in_km else 1.0
        pairs = [pair for pair in _across(grid, branch) if graph.has_edge(*pair)]
        graph.add_edges_from(pairs, weight=length)
    graph.add_edges_from(
        (pole for k in np.flatnonzero(closed) for pole in grid.switches[k].poles), weight=0.0
    )
    graph.add_edges_from(((_SUPPLY, n) for s in grid.sources for n in s.nodes), weight=0.0)
    before, reach = nx.dijkstra_predecessor_and_distance(graph, _SUPPLY)
    column = {(grid.nodes[k].bus, grid.nodes[k].phase): j for j, k in enumerate(grid.shown)}
    links = []
    for j, k in enumerate(grid.shown.tolist()):
        node = grid.nodes[k]
        while k != _SUPPLY and k in reach and grid.nodes[k].bus == node.bus:
            k = before[k][0]
        if k != _SUPPLY and k in reach:
            parent = grid.nodes[k]
            other = column.get((parent.bus, parent.phase), j)
            links.append((column.get((parent.bus, node.phase), other), j))
    distance = np.array([reach.get(k, np.nan) for k in grid.shown.tolist()])
    return Routes(distance, np.array(links, dtype=int).reshape(-1, 2), in_km)


def _across(grid: Grid, branch: Branch) -> list[tuple[int, int]]:
    """The pairs of a branch's nodes that lie at different buses."""
    pairs = combinations([node for node in branch.nodes if node != GROUND], 2)
    return [(a, b) for a, b in pairs if grid.nodes[a].bus != grid.nodes[b].bus]
