"""What a grid file can have wrong, as one vector, and what that does to the grid's equations.

The vector holds natural logarithms of true over filed: of each branch's series resistance, of its
series reactance, and of the no-load voltage of a transformer's `lv` and of its `mv` winding. Then
come four numbers for each source: its negative and its zero sequence voltage over the positive,
as real and imaginary parts. An entry that does not apply to its element has no effect.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.grid import Branch, Grid
from gridinv.physics.network import Variables

WINDINGS = ("lv", "mv")
_SINGULAR = 1e-9
_SERIES = np.array([[1, -1], [-1, 1]])


@dataclass(frozen=True)
class Places:
    """Where each part lies in the vector. `ratio` has all the `lv` windings, then all the `mv`."""

    resistance: slice
    reactance: slice
    ratio: slice
    unbalance: slice
    size: int

    @classmethod
    def of(cls, grid: Grid) -> "Places":
        n, size = len(grid.branches), 4 * (len(grid.branches) + len(grid.sources))
        return cls(slice(0, n), slice(n, 2 * n), slice(2 * n, 4 * n), slice(4 * n, size), size)


def is_line(branch: Branch) -> bool:
    return branch.kind == "line" and branch.conductors


def is_transformer(branch: Branch) -> bool:
    return branch.kind in ("trafo", "trafo3w") and "lv" in branch.sides


def impedance(branch: Branch) -> Phasors:
    """A line's series impedance, as a matrix; or a transformer's, seen from `lv`. In pu."""
    if is_line(branch):
        half = len(branch.nodes) // 2
        return _inverse(-branch.admittance[:half, half:])
    k = branch.sides.index("lv")
    return 1 / branch.admittance[k : k + 1, k : k + 1]


def _inverse(matrix: Phasors) -> Phasors:
    """The pseudo-inverse, since a conductor may be open. That is slow, and seldom needed."""
    regular = abs(np.linalg.det(matrix / (np.abs(matrix).max() or 1))) > _SINGULAR
    return np.linalg.inv(matrix) if regular else np.linalg.pinv(matrix)


def corrected(grid: Grid, errors: Reals, added: Mapping[int, Phasors] | None = None) -> Grid:
    """The grid with these errors of its branches, and then this added to some lines' impedance.

    The sources stay balanced.
    """
    by_branch, added = errors[: Places.of(grid).ratio.stop].reshape(4, -1).T, added or {}
    branches = (
        _corrected(branch, added.get(k, 0), *own) if own.any() or k in added else branch
        for k, (branch, own) in enumerate(zip(grid.branches, by_branch, strict=True))
    )
    return replace(grid, branches=tuple(branches))


def _corrected(
    branch: Branch, added: Phasors | float, resistance: float, reactance: float, *ratios: float
) -> Branch:
    if not (is_line(branch) or is_transformer(branch)):
        return branch
    z = impedance(branch)
    true = z.real * np.exp(resistance) + 1j * z.imag * np.exp(reactance)
    if is_line(branch):
        change = _inverse(true + added) + branch.admittance[: len(z), len(z) :]
        series = (_SERIES[:, None, :, None] * change[:, None]).reshape(branch.admittance.shape)
        return replace(branch, admittance=branch.admittance + series)
    of_side = dict(zip(WINDINGS, ratios, strict=True))
    turns = np.exp([-of_side.get(side, 0) for side in branch.sides])
    return replace(branch, admittance=branch.admittance * (z / true) * np.outer(turns, turns))


def derivatives(branch: Branch) -> Iterator[tuple[int, Phasors]]:
    """Of its admittance: by its resistance (0), its reactance (1), and each winding's ratio."""
    y = branch.admittance
    if is_line(branch):
        z = impedance(branch)
        series = y[: len(z), len(z) :]
        for k, part in enumerate((z.real, 1j * z.imag)):
            yield k, np.kron(_SERIES, -series @ part @ series)
    elif is_transformer(branch):
        z = impedance(branch)
        yield from enumerate((-y * z.real / z, -y * 1j * z.imag / z))
        for k, side in enumerate(WINDINGS, start=2):
            if (own := np.array(branch.sides) == side).any():
                yield k, -y * (own[:, None] * 1.0 + own)


class Parameters:
    """The derivative of the equations by each error, as a stamp: a few rows, linear in x.

    Attributes:
        owner, equation, branch: For each row of the stamps: its error, the equation that it adds
            to, and its branch or −1.
        spread: (equations, rows). Adds the rows to their equations.
        gather: (errors, rows). Adds up the rows of each error.
    """

    def __init__(self, grid: Grid) -> None:
        self.places, at = Places.of(grid), Variables(grid)
        stamps = [
            (part * len(grid.branches) + k, k, branch.nodes, branch.nodes, matrix)
            for k, branch in enumerate(grid.branches)
            for part, matrix in derivatives(branch)
        ]
        for k, (source, rows) in enumerate(zip(grid.sources, at.sources, strict=True)):
            if len(source.nodes) == 3:
                back = np.exp(-1j * np.radians(np.subtract(source.va_degree, source.va_degree[0])))
                first = self.places.unbalance.start + 4 * k
                stamps += [
                    (first + j, -1, tuple(rows), source.nodes[:1], -pattern[:, None])
                    for j, pattern in enumerate((back, 1j * back, back**0, 1j * back**0))
                ]
        rows_of = [(owner, branch, row) for owner, branch, rows, *_ in stamps for row in rows]
        self.owner, self.branch, self.equation = np.array(rows_of, dtype=int).reshape(-1, 3).T
        widths = [len(columns) for *_, rows, columns, _ in stamps for _ in rows]
        columns = [column for *_, rows, own, _ in stamps for column in own * len(rows)]
        values = np.concatenate([np.zeros(0, complex), *(stamp[-1].ravel() for stamp in stamps)])
        self._stamps = sparse.csr_array(
            (values, np.array(columns, dtype=int), np.cumsum([0, *widths])), (len(widths), at.size)
        )
        self.spread = sparse.eye_array(at.size, format="csc")[:, self.equation].tocsr()
        self.gather = sparse.eye_array(self.places.size, format="csc")[:, self.owner].tocsr()

    def currents(self, x: Phasors) -> Phasors:
        """What each row adds to its equation for one unit of its error, (solutions, rows)."""
        return (self._stamps @ x.T).T
