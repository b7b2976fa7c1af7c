"""`Edits` in the terms of a grid file: factors on what each line and transformer has filed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gridinv.physics.arrays import Phasors
from gridinv.physics.edits import Edits
from gridinv.physics.grid import Branch, Grid
from gridinv.physics.parameters import WINDINGS, Places, impedance, is_line, is_transformer


@dataclass(frozen=True)
class Change:
    """True over filed, for the branch at `place`. `voltages` has each side whose ratio moves.

    `added` is what unequal conductors add to a line's impedance, in pu.
    """

    place: int
    branch: Branch
    resistance: float
    reactance: float
    voltages: dict[str, float]
    added: Phasors | None = None

    @property
    def in_impedance(self) -> bool:
        return (self.resistance, self.reactance) != (1, 1) or self.added is not None

    @property
    def leakage(self) -> complex:
        """The factor on the impedance between any two windings of a transformer."""
        z = impedance(self.branch).item()
        return complex(z.real * self.resistance, z.imag * self.reactance) / z


def changes(grid: Grid, edits: Edits) -> Iterator[Change]:
    """One for each line and transformer that the edits touch."""
    factors = np.exp(edits.errors[: Places.of(grid).ratio.stop]).reshape(4, -1).T.tolist()
    added = dict(edits.asymmetries)
    for k, (branch, (r, x, *ratios)) in enumerate(zip(grid.branches, factors, strict=True)):
        sides = zip(WINDINGS, ratios, strict=True)
        voltages = {side: n for side, n in sides if side in branch.sides and n != 1}
        change = Change(k, branch, r, x, voltages, added.get(k))
        if (is_line(branch) or is_transformer(branch)) and (change.in_impedance or change.voltages):
            yield change
