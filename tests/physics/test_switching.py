import networkx as nx
import pytest

from gridinv.physics.operation.switching import biconnected, plausible_states
from gridinv.physics.topology import topology_name
from tests.toy import toy_grid


def test_one_tie_gives_a_loop_and_a_transfer():
    grid = toy_grid()
    names = [topology_name(grid, state) for state in plausible_states(grid)]
    assert names == ["normal", "4-6 closed", "4-6 closed, 2-3 open"]


@pytest.mark.parametrize("edges", [10, 25, 35, 60])
def test_rings_are_those_of_networkx(edges):
    for seed in range(20):
        graph = nx.gnm_random_graph(30, edges, seed)
        found = biconnected(nx.to_dict_of_lists(graph))
        assert sorted(map(sorted, found)) == sorted(map(sorted, nx.biconnected_components(graph)))
