"""Corrections to a grid file, and the grid that they give."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import corrected


@dataclass(frozen=True)
class Reconnection:
    """A conductor of a load or a branch that is connected to another node than is filed.

    Attributes:
        place: In `Grid.loads` or in `Grid.branches`.
        filed, found: The two nodes.
    """

    what: Literal["load", "branch"]
    place: int
    filed: int
    found: int


@dataclass(frozen=True, eq=False)
class Edits:
    """What makes a grid file right.

    Attributes:
        errors: Of its impedances and ratios, laid out as in `physics.parameters`.
        steps: How far each tap stands from its filed position.
        asymmetries: Lines, each with what its unequal conductors add to its impedance after that.
        plants: Loads, each with the MW of the unlisted solar behind its meter.
        removed: The loads whose meters belong to another grid.
    """

    errors: Reals
    steps: Indices
    reconnections: tuple[Reconnection, ...] = ()
    asymmetries: tuple[tuple[int, Phasors], ...] = ()
    plants: tuple[tuple[int, float], ...] = ()
    removed: tuple[int, ...] = ()

    def moved(self) -> dict[tuple[str, int], dict[int, int]]:
        """For each load or branch that is reconnected, the node that each filed one stands for."""
        found: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
        for move in self.reconnections:
            if move.found != move.filed:
                found[move.what, move.place][move.filed] = move.found
        return found


def edited(grid: Grid, edits: Edits) -> Grid:
    """A load with unlisted solar stays one load, since its meter reads their sum, and has the
    solar's rating. A removed load stays too, with no meter: somebody may still be connected there.
    """
    grid = corrected(grid, edits.errors, dict(edits.asymmetries))
    loads, branches = list(grid.loads), list(grid.branches)
    for k, rating in edits.plants:
        loads[k] = replace(loads[k], rating=rating, technology="solar")
    for (what, k), nodes in edits.moved().items():
        if what == "load":
            first, second = (nodes.get(node, node) for node in loads[k].port)
            loads[k] = replace(loads[k], port=(first, second))
        else:
            own = tuple(nodes.get(node, node) for node in branches[k].nodes)
            branches[k] = replace(branches[k], nodes=own)
    taps = (
        replace(tap, position=tap.position + steps, ratio=tap.ratio + steps * tap.step)
        for tap, steps in zip(grid.taps, edits.steps.tolist(), strict=True)
    )
    return replace(grid, loads=tuple(loads), branches=tuple(branches), taps=tuple(taps))
