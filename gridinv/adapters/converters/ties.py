"""Which lines may switch in a file that lists open branches, and no switches on their loops."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import networkx as nx

Ends = Sequence[Hashable]
_Key = TypeVar("_Key")


def lines_on_loops(
    ties: Iterable[Ends],
    lines: Mapping[_Key, Ends],
    switches: Iterable[Ends],
    rest: Iterable[Ends],
) -> set[_Key]:
    """The lines that could open in place of a tie, where no switch on its loop can.

    Each part is given by its nodes, and all but the ties are closed. Among `rest` are the
    transformers, and the sources' nodes as one part.
    """
    graph = nx.Graph()
    for key, ends in (*((None, ends) for ends in rest), *lines.items()):
        graph.add_edges_from(pairwise(ends), line=key)
    graph.add_edges_from(switches, switch=True)
    found = set()
    for first, second, *_ in ties:
        with suppress(nx.NetworkXNoPath, nx.NodeNotFound):
            loop = [graph.edges[edge] for edge in pairwise(nx.shortest_path(graph, first, second))]
            if not any(edge.get("switch") for edge in loop):
                found |= {edge["line"] for edge in loop}
    return {key for key in found if key is not None}
