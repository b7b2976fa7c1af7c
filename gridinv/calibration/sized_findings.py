"""Findings that have a size: impedances, ratios and gains.

Each is a sum of unknowns, and its probability is that the sum is off by enough to matter. A line
is judged by what it has beyond its type, and beyond any stretch of cable that is reported.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gridinv.calibration import wording
from gridinv.calibration.conductors import REACTANCE, RESISTANCE, Shape
from gridinv.calibration.fit import Fit
from gridinv.calibration.unknowns import GAIN, LENGTH, Unknown
from gridinv.physics.grid import Branch
from gridinv.physics.parameters import impedance
from gridinv.physics.topology import element_name
from gridinv.trained.corrections import Correction, Kind

# An error matters from this share on: of a ratio; of an impedance, and of one line's or one
# conductor's beyond that of its type; of a voltmeter's gain (class 0.5), and another meter's.
RATIO_MATTERS, _IMPEDANCE, _BEYOND_TYPE, _VOLTMETER, _METER = 0.006, 0.1, 0.2, 0.005, 0.02
# An error within its tolerance is listed from this probability on.
_LISTED = 0.6
_NO_TYPE = 2.5  # times its filed impedance, either way


class _Claim(NamedTuple):
    """That some parts are off together, and by more than `shared` unknowns explain."""

    unknown: int
    parts: tuple[int, ...]
    shared: tuple[int, ...]
    matters: float
    in_all: float


def sized_findings(fit: Fit) -> Iterator[tuple[float, Correction]]:
    """Each after how many σ it puts the readings off by."""
    at, posterior = fit.unknowns, fit.posterior
    faulty = posterior.at_fault(posterior.best)
    claims = list(_claims(fit, faulty))
    total, own = _sums(fit, claims)
    value, spread, chance = posterior.beyond(total, np.log1p([one.in_all for one in claims]))
    extra, _, beyond = posterior.beyond(own, matters := np.log1p([one.matters for one in claims]))
    chance = np.where(value * extra > 0, np.minimum(chance, beyond), 0)
    causes = own[:, faulty].toarray() > 0.5
    applied = causes.any(1) & (np.abs(extra) > matters) & (chance > 0.05)
    listed = np.flatnonzero(applied | (chance >= _LISTED)).tolist()
    longer = {
        tuple(at.places(at.all[claims[k].unknown]))
        for k in listed
        if _is(fit, claims[k], RESISTANCE)
    }
    for k in listed:
        unknown = at.all[claims[k].unknown]
        shape = at.parts[claims[k].parts[0]].shape if claims[k].parts else unknown.shape
        if _is(fit, claims[k], REACTANCE) and tuple(at.places(unknown)) in longer:
            continue
        numbers = float(value[k]), float(spread[k]), float(chance[k])
        make = {"gain": _gain, "ratio": _ratio}.get(shape.kind, _impedance)
        found = make(fit, unknown, shape, *numbers)
        sets = [posterior.alternatives[faulty[j]] for j in np.flatnonzero(causes[k])]
        others = wording.alternatives(fit, sets[0]) if sets else ""
        size = posterior.disturbance(claims[k].unknown) * abs(float(extra[k]))
        yield size, found.saying(others)


def _is(fit: Fit, claim: _Claim, shape: Shape) -> bool:
    """Whether it is of this part of some lines."""
    at = fit.unknowns
    return (
        at.all[claim.unknown].of in ("section", "stretch")
        and at.parts[claim.parts[0]].shape == shape
    )


def _claims(fit: Fit, faulty: list[int]) -> Iterator[_Claim]:
    at, voltmeters = fit.unknowns, fit.filed.voltmeters
    wide = [k for k in faulty if at.all[k].of in ("stretch", "meter")]
    covering = at.incidence[:, wide].tolil().rows
    for k, unknown in enumerate(at.all):
        shape, parts = unknown.shape, unknown.parts
        if not unknown.fault or (unknown.of in ("stretch", "meter") and k not in wide):
            continue
        if shape == LENGTH:
            if unknown.of == "section" and at.all[k + 1].shape == RESISTANCE:
                continue
            parts = parts[: len(parts) // 2]
        shared = () if k in wide else tuple(wide[j] for j in covering[parts[0]])
        if unknown.of in ("section", "stretch"):
            kind = at.type_of(parts[0])
            several = len(at.all[kind].parts) > 1
            matters = _BEYOND_TYPE if several or shape.conductors else _IMPEDANCE
            yield _Claim(k, parts, shared + (kind,) * several, matters, _IMPEDANCE)
        elif unknown.of == "type" and (
            len(parts) > 1 or (shape.conductors and shape.kind == "reactance")
        ):
            yield _Claim(k, (), (), *[_BEYOND_TYPE if shape.conductors else _IMPEDANCE] * 2)
        elif unknown.of == "transformer":
            yield _Claim(
                k, parts, (), *[RATIO_MATTERS if shape.kind == "ratio" else _IMPEDANCE] * 2
            )
        elif shape == GAIN:
            matters = _VOLTMETER if voltmeters[at.parts[parts[0]].place] else _METER
            yield _Claim(k, parts, shared, matters, matters)


def _sums(fit: Fit, claims: list[_Claim]) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Over the unknowns: each claim's whole error, and that beyond what it shares."""
    at = fit.unknowns
    parts, alone, shared = (
        sparse.lil_array((len(claims), n)) for n in (len(at.parts), len(at.all), len(at.all))
    )
    for row, claim in enumerate(claims):
        sizes = np.ones(len(claim.parts))
        if at.all[claim.unknown].of == "stretch":
            sizes = np.abs([at.ohms[at.parts[k].place].trace() for k in claim.parts])
        for part, size in zip(claim.parts, sizes, strict=True):
            parts[row, part] = size / sizes.sum()
        alone[row, claim.unknown] = not claim.parts
        for unknown in claim.shared:
            shared[row, unknown] = 1
    total = sparse.csr_array(parts.tocsr() @ at.incidence + alone.tocsr())
    return total, sparse.csr_array(total - shared.tocsr())


def _gain(
    fit: Fit, unknown: Unknown, _: Shape, value: float, spread: float, chance: float
) -> Correction:
    names = tuple(fit.filed.sensors[k].name for k in fit.unknowns.places(unknown))
    verb, it = ("reads", "it") if len(names) == 1 else ("read", "they")
    words = (
        f"{wording.sentence(wording.sensors(names))} {verb} {wording.more(value)} than {it} "
        "should. Check the ratio of the instrument transformer, and have the meter calibrated."
    )
    gain = float(np.exp(value))
    return Correction("gain", names[0], 1.0, gain, gain * spread, chance, words, elements=names)


def _ratio(
    fit: Fit, unknown: Unknown, shape: Shape, value: float, spread: float, chance: float
) -> Correction:
    grid, side = fit.filed.grid, shape.conductors
    branch = grid.branches[fit.unknowns.places(unknown)[0]]
    volts = np.abs(fit.filed.normal_meters.network.no_load)
    outer = {inner: node for tap in grid.taps for node, inner, _ in tap.poles}
    ends = (branch.nodes[branch.sides.index(own)] for own in ("hv", side))
    high, low = (volts[k] * grid.nodes[k].base_kv for k in (outer.get(k, k) for k in ends))
    filed, learned = float(high / low), float(high / low * np.exp(-value))
    words = (
        f"Transformer {unknown.element!r} gives {wording.more(value)} voltage on its {side} side "
        "than its filed ratio would. Check its tap position and its rated voltages."
    )
    return Correction("ratio", unknown.element, filed, learned, learned * spread, chance, words)


def _impedance(
    fit: Fit, unknown: Unknown, shape: Shape, value: float, spread: float, chance: float
) -> Correction:
    """A conductor's in ohms per km, if its lines have a length. The others' in ohms."""
    grid, at, unit = fit.filed.grid, fit.unknowns, "Ω"
    if unknown.of == "transformer":
        branches = [grid.branches[at.places(unknown)[0]]]
        filed, remedy = _part(impedance(branches[0]), shape), "Check its nameplate."
    else:
        own = at.places(unknown)[: 1 if unknown.of == "type" else None]
        branches = [grid.branches[k] for section in own for k in at.sections[section].lines]
        filed = sum(
            abs(at.unequal[k][shape][0]) if shape.conductors else _part(at.ohms[k], shape)
            for k in own
        )
        remedy = "Check its length and its conductor's size."
    filed *= min(grid.nodes[node].base_kv for node in branches[0].nodes) ** 2
    names = tuple(map(element_name, branches))
    if unknown.of == "type":
        remedy, names = (
            "Check the type's data sheet, and the lengths of its lines.",
            (unknown.element,),
        )
        if km := sum(branch.length_km for branch in branches):
            filed, unit = filed / km, "Ω/km"
    if shape.conductors:
        remedy = (
            "Check that conductor's size and its joints."
            if shape.kind == "resistance"
            else "Check how its conductors are laid."
        )
    elif abs(value) > np.log(_NO_TYPE):
        remedy = _far_off(branches[0], value)
    learned = filed * float(np.exp(value))
    words = (
        f"{wording.sentence(wording.subject(fit, unknown))} has {wording.more(value)} "
        f"{wording.quantity(shape)} than is filed: {learned:.3g} {unit}, not {filed:.3g}. {remedy}"
    )
    kind: Kind = "resistance" if shape.kind == "resistance" else "reactance"
    return Correction(
        kind,
        names[len(names) // 2],
        filed,
        learned,
        learned * spread,
        chance,
        words,
        elements=names,
    )


def _part(z: np.ndarray, shape: Shape) -> float:
    """Of the impedance that balanced currents meet."""
    mutual = (z.sum() - z.trace()) / max(z.size - len(z), 1)
    own = z.trace() / len(z) - mutual
    return float(own.real if shape == RESISTANCE else own.imag)


def _far_off(branch: Branch, value: float) -> str:
    if branch.kind != "line":
        cause = "a wrong rating, or " + ("a cable" if value > 0 else "a parallel transformer")
    elif value > 0:
        cause = "a bad joint, or an open point or a longer route"
    else:
        cause = "a parallel cable or a shorter route"
    return f"A wrong type seldom explains that much. Look for {cause} that is not in the file."
