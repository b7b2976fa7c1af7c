"""Random corrections to a grid."""

import numpy as np

from gridinv.calibration.conductors import unequal_parts
from gridinv.calibration.connections import Connections, Move
from gridinv.calibration.tree import Tree
from gridinv.physics.edits import Edits
from gridinv.physics.parameters import Places, impedance, is_line


def random_edits(grid, seed=0):
    """Every impedance, ratio and tap moves, and all that could be on another phase is."""
    random, places = np.random.default_rng(seed), Places.of(grid)
    errors = random.normal(0, 0.2, places.size)
    errors[places.ratio] *= 0.05
    steps = [random.choice([-1, 1]) if t.lowest < t.position < t.highest else 0 for t in grid.taps]
    links = Connections(grid, (), (), Tree(grid), exact=False)
    moves = [
        Move(link, link.phases[random.integers(len(link.phases))], 0, 1, 0, True)
        for link in links.links
        if link.phases
    ]
    asymmetries = []
    for k, line in enumerate(grid.branches):
        phases = [grid.nodes[node].phase for node in line.nodes[: len(line.nodes) // 2]]
        if is_line(line) and (parts := unequal_parts(impedance(line), phases).values()):
            asymmetries.append(
                (k, sum(random.normal(0, 0.05) * s * np.outer(v, v) for s, v in parts))
            )
    steps = np.array(steps, dtype=int)
    return Edits(errors, steps, links.reconnected(moves)[0], tuple(asymmetries))
