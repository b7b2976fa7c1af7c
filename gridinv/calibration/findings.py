"""A fit as findings that a records department can act on: one for each cause."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from gridinv.calibration import wording
from gridinv.calibration.changes import Fault
from gridinv.calibration.connections import Move
from gridinv.calibration.fit import Fit
from gridinv.calibration.generation import Plant
from gridinv.calibration.miswiring import Miswiring
from gridinv.calibration.sized_findings import RATIO_MATTERS, sized_findings
from gridinv.errors import listing
from gridinv.physics.arrays import Indices
from gridinv.physics.topology import element_name
from gridinv.readings.units import unit_of
from gridinv.trained.corrections import Correction, Kind

LISTED, SURE = 0.35, 0.95
"""The probabilities from which a finding is listed, and is called sure."""
_UNSEEN = 0.8  # of its tolerance: the history has shown next to nothing of it

Dates = Callable[[int], str]
"""The time of a row of the history."""


def corrections(fit: Fit, plant: Sequence[Plant], date: Dates) -> tuple[Correction, ...]:
    """The sure ones first, and among those the ones that disturb the readings most."""
    found = [*sized_findings(fit), *_taps(fit), *_discrete(fit, date)]
    found += [(0.0, _plant(fit, own, date)) for own in sorted(plant, key=lambda own: -own.size)]
    found.sort(key=lambda own: (own[1].probability < SURE, -own[0] * own[1].probability))
    return tuple(replace(own, elements=own.elements or (own.element,)) for _, own in found)


def tap_steps(fit: Fit) -> Indices:
    """How far each tap surely stands from its filed position."""
    at, steps = fit.unknowns, np.zeros(len(fit.filed.grid.controls), dtype=int)
    sure = np.array(
        [fit.posterior.as_fault(k)[1] >= SURE and not fit.exact for k in at.steps.tolist()]
    )
    for k, own, setting in zip(
        fit.filed.moving, at.values[at.steps] * sure, fit.filed.settings, strict=True
    ):
        steps[k] = np.clip(round(own), setting.lowest, setting.highest)
    return steps[: len(fit.filed.grid.taps)]


def doubts(fit: Fit, found: Sequence[Correction], date: Dates) -> Iterator[str]:
    """Notes on what the history leaves open, and on what has no row among the corrections."""
    at, params, posterior = fit.unknowns, fit.filed, fit.posterior
    undecided = [
        f"the {own.kind} of {own.element!r} ({own.probability:.0%})"
        for own in found
        if own.probability < SURE and own.kind not in ("resistance", "reactance")
    ]
    for k, unknown in zip(params.moving, at.steps.tolist(), strict=True):
        control, (steps, chance) = params.grid.controls[k], posterior.as_fault(unknown)
        where = f"{control.name!r} at {control.position + round(steps):g}"
        if chance >= SURE and round(steps) and (k >= len(params.grid.taps) or fit.exact):
            yield f"The history has {where} throughout, and not at {control.position:g}."
        elif 1 - SURE < chance < SURE and round(steps):
            undecided.append(f"{where} ({chance:.0%})")
    if undecided:
        yield (
            f"The history cannot decide on {listing(undecided)}. Check these by other means. The "
            "error bars allow for a ratio or a gain that is in doubt."
        )
    for move in fit.moves:
        if not move.lasts:
            words = wording.fault(fit, move)
            yield f"The history has {words} until {date(move.end)}, and as filed since."
    for sensor, offset in zip(params.sensors, fit.bias, strict=True):
        if offset:
            way = "high" if offset > 0 else "low"
            size = f"{abs(offset) / sensor.scale:.2g} {unit_of(sensor)}"
            yield f"Sensor {sensor.name!r} reads {size} too {way}. The model takes that off."
    before = np.sqrt(at.tolerance**2 + at.chance * at.fault**2)
    after = np.sqrt(posterior.factor.power(2).sum(axis=1))
    wide = np.flatnonzero((before > RATIO_MATTERS) & (after > _UNSEEN * before))
    if unseen := [at.all[k].element for k in wide if at.all[k].shape.kind == "ratio"]:
        names = wording.quoted(unseen, 5)
        yield f"No voltmeter shows the ratio of {names}, so its error bars are wide."


def _taps(fit: Fit) -> Iterator[tuple[float, Correction]]:
    at, steps = fit.unknowns, tap_steps(fit)
    for k in np.flatnonzero(steps).tolist():
        tap, unknown = fit.filed.grid.taps[k], at.steps[fit.filed.moving.tolist().index(k)]
        words = (
            f"Transformer {tap.name!r} stands on tap {tap.position + steps[k]}, not {tap.position}."
        )
        ratios = float(abs(tap.ratio)), float(abs(tap.ratio + steps[k] * tap.step))
        chance = fit.posterior.as_fault(int(unknown))[1]
        yield np.inf, Correction("ratio", tap.name, *ratios, np.nan, chance, words)


def _discrete(fit: Fit, date: Dates) -> Iterator[tuple[float, Correction]]:
    posterior = fit.posterior
    for fault in fit.faults:
        if isinstance(fault, Move) and not fault.lasts:
            continue
        chance, others = 0.0, []
        for weight, selection in posterior.rivals(fault):
            taken = [own for own in posterior.taken(selection) if fault in own.dropped]
            if not taken or _same_claim(fit, fault, taken[0].added):
                chance += weight
            else:
                others.append((weight, selection))
        found = _finding(fit, fault, min(chance, 1.0), date)
        yield posterior.disturbance_of(fault), found.saying(wording.alternatives(fit, others))
    told = set[Hashable]()
    for chance, change in sorted(posterior.left_out(), key=lambda own: -own[0]):
        other = change.added
        lasts = not isinstance(other, Move) or other.lasts
        if other and chance >= LISTED and lasts and told.isdisjoint(change.touches):
            told |= change.touches
            found = _finding(fit, other, chance, date).saying(" The model has not acted on this.")
            yield posterior.disturbance_of(other), found


def _same_claim(fit: Fit, fault: Fault, other: Fault | None) -> bool:
    """Another date, or another bus of the same transformer, sends a crew to the same place."""
    if not (isinstance(fault, Move) and isinstance(other, Move)):
        return False
    return other.lasts and wording.place(fit, fault) == wording.place(fit, other)


def _finding(fit: Fit, fault: Fault, chance: float, date: Dates) -> Correction:
    if isinstance(fault, Miswiring):
        return (
            _foreign(fit, fault, chance)
            if fault.kind == "foreign"
            else _miswired(fit, fault, chance)
        )
    link, grid, since = fault.link, fit.filed.grid, date(fault.start) if fault.start else ""
    filed, found = wording.phases(fit, link.nodes), wording.phases(fit, fault.nodes)
    bus, when = grid.nodes[fault.nodes[0]].bus, f", since {since}" if since else ""
    if link.what == "Sensor":
        words = f"Sensor {link.name!r} reads phase {found}, not {filed}{when}. Check its leads."
        return Correction("channel", link.name, filed, found, np.nan, chance, words, since)
    if fault.nodes in link.phases:
        what = "The lateral that starts with line" if link.what == "Lateral" else link.what
        words = (
            f"{what} {link.name!r} is on phase {found}, not {filed}{when}. Check its connection "
            f"at bus {bus}."
        )
        return Correction("phase", link.name, filed, found, np.nan, chance, words, since)
    filed, found = (
        element_name(grid.branches[fit.connections.transformer(own)])
        for own in (link.nodes, fault.nodes)
    )
    words = (
        f"Customer {link.name!r} is on transformer {found!r}, not {filed!r}{when}. Check where its "
        f"service comes from: the readings fit bus {bus} best."
    )
    return Correction("transformer", link.name, filed, found, np.nan, chance, words, since)


def _foreign(fit: Fit, fault: Miswiring, chance: float) -> Correction:
    grid, names = fit.filed.grid, tuple(fit.filed.sensors[k].name for k in fault.sensors)
    load = grid.loads[next(j for k in fault.sensors for j, _ in fit.filed.views[k].loads)]
    transformer = fit.connections.transformer(load.port)
    filed = element_name(grid.branches[transformer]) if transformer >= 0 else ""
    words = (
        f"The meter of customer {element_name(load)!r} is on a transformer outside this grid. "
        "Check its address, and where its service comes from."
    )
    if fault in fit.faults:
        words += f" The model does not use {wording.quoted(names)}."
    own = element_name(load)
    return Correction("transformer", own, filed, "", np.nan, chance, words, elements=(own, *names))


def _miswired(fit: Fit, fault: Miswiring, chance: float) -> Correction:
    sensors = fit.filed.sensors
    pairs = [own for own in zip(fault.sensors, fault.found_in, strict=False) if own[0] != own[1]]
    names = tuple(sensors[k].name for k in ([own[1] for own in pairs] or fault.sensors))
    values: tuple[float | str, float | str]
    if fault.kind == "sign":
        values = 1.0, -1.0
        words = f"The sign of {wording.sensors(names)} is reversed. Check the current transformers."
    elif fault.kind == "clock":
        values, way = (0.0, fault.delay), "ahead" if fault.delay > 0 else "behind"
        words = f"The clock of {wording.sensors(names)} is {abs(fault.delay):,.0f} s {way}. Set it."
    elif fault.kind == "swap":
        half = len(names) // 2
        names = names[half:] + names[:half]
        values = names[0], names[half]
        one, other = wording.quoted(names[:half]), wording.quoted(names[half:])
        words = f"The readings of {one} are swapped with those of {other}. Check their labels."
    else:
        pairs.sort(key=lambda own: own[1])
        names = tuple(sensors[column].name for _, column in pairs)
        values = sensors[pairs[0][1]].phase, sensors[pairs[0][0]].phase
        reads = listing(
            (f"{sensors[column].name!r} reads phase {sensors[k].phase}" for k, column in pairs), 9
        )
        words = f"Sensor {reads}. Check the order of the meter's channels."
    kind, (filed, learned) = cast(Kind, fault.kind), values
    return Correction(kind, names[0], filed, learned, np.nan, chance, words, elements=names)


def _plant(fit: Fit, plant: Plant, date: Dates) -> Correction:
    name = element_name(fit.filed.grid.loads[fit.filed.views[plant.sensor].loads[0][0]])
    since, kw = date(plant.since) if plant.since else "", 1e3 * plant.size
    when = f", since {since}" if since else ""
    what = "plant that feeds in" if plant.output is None else "solar that gives"
    words = (
        f"Customer {name!r} has unlisted {what} up to {kw:,.1f} kW{when}. "
        "Look for its connection agreement."
    )
    return Correction(
        "generation", name, 0.0, kw, 1e3 * plant.std_dev, plant.probability, words, since
    )
