"""Writing one estimated snapshot into the user's own model, for the tool that it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gridinv.adapters.cases import load_grid
from gridinv.adapters.converters import format_of
from gridinv.adapters.corrected import becomes, file_of
from gridinv.atomic import check_writable, protect, whole
from gridinv.errors import GridError, OutputError
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.edits import Edits
from gridinv.physics.grid import Grid, Port
from gridinv.physics.parameters import Places
from gridinv.physics.topology import Topology

_HEADER = "! A snapshot by gridinv."


@dataclass(frozen=True, eq=False)
class SolvedCase:
    """One snapshot.

    Attributes:
        grid, edits: The model's grid, and what a history did to the grid file to make it.
        errors: The grid's further errors, as in `physics.parameters`.
        y, v: The inputs, with the power in fact drawn, and the node voltages.
        extra: The power that a what-if added at some ports.
    """

    grid: Grid
    edits: Edits | None
    errors: Reals
    y: Reals
    topology: Topology
    v: Phasors
    extra: tuple[tuple[Port, complex], ...] = ()

    @property
    def power(self) -> Phasors:
        return self.y[self.grid.layout.p] + 1j * self.y[self.grid.layout.q]


def check_snapshot_target(case: Any, path: Path) -> None:
    """Raise an error if a snapshot of this case cannot be written to `path`."""
    source = file_of(case)
    if source and (foreign := format_of(source)):
        raise OutputError(
            f"Cannot write {path}: snapshots are saved for pandapower and OpenDSS, and not as "
            f"{foreign.title}. Write each customer's power with --customers instead."
        )
    if source:
        protect(source, included=True)
    check_writable(path)
    if path.suffix.lower() != (suffix := source.suffix.lower() if source else ".json"):
        raise OutputError(
            f"Cannot write {path}: it is for the grid's own tool, so end it in {suffix}."
        )
    if suffix == ".dss" and path.exists():
        with path.open("rb") as file:
            if file.read(len(_HEADER)) not in (b"", _HEADER.encode()):
                raise OutputError(
                    f"Cannot write {path}: the script that is there is no snapshot, and may be a "
                    "part of the model. Choose another name, or remove it."
                )


def write_snapshot(case: Any, solved: SolvedCase, title: str, path: Path) -> None:
    check_snapshot_target(case, path)
    filed, source = load_grid(case), file_of(case)
    none = Edits(np.zeros(Places.of(filed).size), np.zeros(len(filed.taps), int))
    fitting = (own for own in (solved.edits or none, none) if becomes(filed, own, solved.grid))
    if (edits := next(fitting, None)) is None:
        raise GridError(
            f"Grid {filed.name!r} is not the grid that the model was trained on. Give that file "
            "as it was then."
        )
    errors, count = edits.errors.copy(), Places.of(filed).ratio.stop
    errors[:count] += solved.errors[:count]
    resistance, reactance, *_ = np.exp(solved.errors[:count]).reshape(4, -1)
    unequal = [
        (k, z.real * resistance[k] + 1j * z.imag * reactance[k]) for k, z in edits.asymmetries
    ]
    # The snapshot sets the taps itself, and its loads are net of any unlisted solar.
    edits = Edits(errors, none.steps, edits.reconnections, tuple(unequal))
    if source and source.suffix.lower() == ".dss":
        from gridinv.adapters.opendss.snapshot import snapshot_script

        text = f"{_HEADER} Redirect this script after {source.name!r}.\n! Time: {title!r}\n"
        text += snapshot_script(source, edits, solved)
    else:
        from gridinv.adapters.pandapower.snapshot import snapshot_json

        text = snapshot_json(source or case, edits, solved)
    with whole(path) as draft:
        draft.write_text(text, encoding="utf-8")
