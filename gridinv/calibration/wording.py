"""Errors and faults in the words of a records department."""

import numpy as np

from gridinv.calibration.changes import Fault
from gridinv.calibration.conductors import RETURN, Shape
from gridinv.calibration.connections import Move
from gridinv.calibration.fit import Fit
from gridinv.calibration.selection import Selection
from gridinv.calibration.unknowns import Unknown
from gridinv.errors import listing
from gridinv.physics.topology import element_name

# An alternative is named from this probability on, if it has at most so many faults.
_NAMED, _MOST_NAMED = 0.05, 3


def quoted(names: list[str] | tuple[str, ...], most: int = 4) -> str:
    return listing(map(repr, names), most)


def sensors(names: list[str] | tuple[str, ...]) -> str:
    return f"sensor{'s' * (len(names) > 1)} {quoted(names)}"


def sentence(words: str) -> str:
    return words[0].upper() + words[1:]


def more(logarithm: float) -> str:
    """Such as `12% more`, or `2.5 times less`."""
    way = "more" if logarithm > 0 else "less"
    if abs(logarithm) > np.log(2):
        return f"{np.exp(abs(logarithm)):.1f} times {way}"
    share = abs(np.expm1(logarithm))
    return f"{share:.{int(share < 0.1)}%} {way}"


def quantity(shape: Shape) -> str:
    """Such as `resistance in phase b`."""
    kind, conductors = shape
    if kind == "ratio":
        return kind
    if conductors == RETURN or conductors in ("n", "n2"):
        return f"{kind} in its neutral" + " or earth" * (conductors == RETURN)
    if len(conductors) > 1:
        return f"{kind} between conductors {' and '.join(conductors)}"
    return f"{kind} in phase {conductors}" if conductors else kind


def lines(fit: Fit, unknown: Unknown) -> list[int]:
    """Those of a section or a stretch, from the source outwards."""
    return [k for own in fit.unknowns.places(unknown) for k in fit.unknowns.sections[own].lines]


def cable(fit: Fit, own: list[int]) -> str:
    """One line, or several in series."""
    grid, tree = fit.filed.grid, fit.connections.tree
    first, last = (grid.branches[k] for k in (own[0], own[-1]))
    if len(own) == 1:
        return f"line {element_name(first)!r}"
    start, end = min(first.nodes, key=tree.bus.item), max(last.nodes, key=tree.bus.item)
    return (
        f"the cable from bus {grid.nodes[start].bus} to bus {grid.nodes[end].bus} "
        f"({len(own)} lines, {element_name(first)!r} to {element_name(last)!r})"
    )


def subject(fit: Fit, unknown: Unknown) -> str:
    """What an unknown is of."""
    if unknown.of in ("section", "stretch"):
        return cable(fit, lines(fit, unknown))
    if unknown.of in ("sensor", "meter"):
        return sensors([fit.filed.sensors[k].name for k in fit.unknowns.places(unknown)])
    what = {"type": "conductor ", "transformer": "transformer "}.get(unknown.of, "")
    return f"{what}{unknown.element!r}"


def place(fit: Fit, move: Move) -> str:
    """Such as `phase b`, or `transformer 't2'`."""
    grid = fit.filed.grid
    if move.nodes in move.link.phases:
        return f"phase {phases(fit, move.nodes)}"
    return f"transformer {element_name(grid.branches[fit.connections.transformer(move.nodes)])!r}"


def phases(fit: Fit, nodes: tuple[int, ...]) -> str:
    own = (fit.filed.grid.nodes[node].phase for node in nodes)
    return "".join(phase for phase in own if not phase.startswith("n"))


def fault(fit: Fit, own: Fault) -> str:
    if isinstance(own, Move):
        return f"{own.link.name!r} on {place(fit, own)}"
    names = [fit.filed.sensors[k].name for k in own.sensors]
    what = {
        "sign": "a reversed sign",
        "channel": "another order of channels",
        "swap": "swapped columns",
        "clock": "a wrong clock",
        "foreign": "a meter of another grid",
    }
    return f"{what[own.kind]} at {quoted(names, 3)}"


def alternatives(fit: Fit, sets: list[tuple[float, Selection]]) -> str:
    """A sentence on the other faults that fit, or nothing."""
    posterior, named = fit.posterior, dict[str, float]()
    for weight, other in sets:
        unknowns = set(posterior.at_fault(other)) - set(posterior.at_fault(posterior.best))
        errors = (fit.unknowns.all[k] for k in sorted(unknowns))
        words = [
            f"a wrong {quantity(own.shape).replace('steps', 'position')} of {subject(fit, own)}"
            for own in errors
        ]
        words += [fault(fit, own.added) for own in posterior.taken(other) if own.added]
        if 0 < len(words) <= _MOST_NAMED:
            text = " with ".join(words)
            named[text] = named.get(text, 0) + weight
    likely = sorted((own for own in named.items() if own[1] >= _NAMED), key=lambda own: -own[1])
    others = ", or ".join(f"{words} ({weight:.0%})" for words, weight in likely[:2])
    return f" The readings also fit {others}." if likely else ""
