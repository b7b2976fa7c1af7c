"""A CGMES 2.4.15 or 3.0 model as a `Grid`, checked against the solution that it carries."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gridinv.adapters.converters.cgmes.buses import Buses
from gridinv.adapters.converters.cgmes.files import Documents
from gridinv.adapters.converters.cgmes.model import Model
from gridinv.adapters.converters.cgmes.supply import Supply
from gridinv.adapters.converters.cgmes.wiring import LINES, SWITCHES, Dialect, Wiring, lacks_a_phase
from gridinv.adapters.converters.solution import Difference
from gridinv.adapters.unlisted import with_unlisted_demand
from gridinv.errors import GridError, listing
from gridinv.physics.grid import Grid

# A dialect is taken only where SV is further off than its own rounding, and it comes nearer.
_ROUNDING_PU, _NEARER = 1e-6, 0.9
# Tools differ by a few thousandths in where they put the shunts of lines and transformers.
_REFUSED_PU = 0.01


def read(files: Sequence[Path], name: str) -> Grid:
    documents = Documents(files)
    model = Model(documents)
    buses = Buses(model, [own for own in model.equipment if own.kind in (*SWITCHES, *LINES)])

    def attempt(dialects: list[Dialect]) -> tuple[Wiring, Supply, Difference]:
        wiring = Wiring(model, buses, dialects)
        supply = Supply(wiring.grid(name), wiring.injections, buses)
        return wiring, supply, supply.compared()

    dialects: list[Dialect] = []
    wiring, supply, difference = attempt(dialects)
    branches = [own for own in model.equipment if own.kind in (*LINES, "PowerTransformer")]
    if unbalanced := [own for own in branches if any(own.connected) and lacks_a_phase(own)]:
        raise GridError(
            f"{model.where}: these are not on all three phases, and a CGMES model is read as "
            f"balanced: {listing(unbalanced)}. Export the grid for OpenDSS."
        )
    if not supply.has_solution and (unclear := wiring.open_to.get(Dialect.NEUTRAL)):
        raise GridError(
            f"{model.where}: tools differ on a tap changer whose neutralU is not its winding's "
            f"ratedU, as in {listing(unclear)}. Make them agree, or add the SV profile."
        )
    for dialect in (own for own in Dialect if own in wiring.open_to):
        if difference.largest > _ROUNDING_PU:
            *_, other = attempt([*dialects, dialect])
            if other.largest < _NEARER * difference.largest:
                dialects, difference = [*dialects, dialect], other
    remedy = "If SV is of another state of the grid, export it again, or leave that file out."
    grid = difference.judged(model.where, "the SV profile", _REFUSED_PU, remedy)
    if documents.others:
        note = f"These are not CGMES, and are unread: {listing(documents.others)}."
        grid = replace(grid, notes=(*grid.notes, note))
    return with_unlisted_demand(grid)
