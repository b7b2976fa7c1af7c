"""A fit as findings that a records department can act on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import softmax

from gridinv.calibration.fit import Choice, Fit
from gridinv.calibration.miswiring import Miswiring
from gridinv.errors import listing
from gridinv.physics.grid import Branch, Grid
from gridinv.physics.network import Network
from gridinv.physics.parameters import WINDINGS, Places, impedance, is_line
from gridinv.physics.topology import element_name
from gridinv.priors.tolerances import Tolerated
from gridinv.readings.units import unit_of
from gridinv.trained.corrections import Correction

# An error matters from this share on. A gain's is the limit of a meter of class 0.5, or 2.
_MATTERS = {"ratio": 0.006, "resistance": 0.1, "reactance": 0.1, "length": 0.1}
_VOLTMETER_MATTERS, _METER_MATTERS = 0.005, 0.02
# A finding is listed from this probability on. An impedance's tolerance alone gives it a third.
_LISTED, _IMPEDANCE_LISTED = 0.35, 0.6
SURE = 0.95
_BEYOND_TYPES = 2.5  # times its filed impedance, either way
_UNSEEN = 0.8  # of its tolerance: the history has shown next to nothing of it

Ranked = tuple[float, Correction]
"""A finding, after how many standard errors it puts the readings off by."""


def corrections(fit: Fit) -> tuple[Correction, ...]:
    """The sure ones first, and among those the ones that disturb the readings most."""
    found = [*_continuous(fit), *_taps(fit), *_miswirings(fit), *_phases(fit)]
    found.sort(key=lambda own: (own[1].probability < SURE, -own[0] * own[1].probability))
    return tuple(correction for _, correction in found)


def doubts(fit: Fit, found: Sequence[Correction]) -> Iterator[str]:
    """Notes on what the history leaves open, and on what has no row among the corrections."""
    at, params, mixture = fit.unknowns, fit.params, fit.evidence.mixture
    open_ = [
        f"the {own.kind} of {own.element!r} ({own.probability:.0%})"
        for own in found
        if own.probability < SURE and own.kind not in ("resistance", "reactance")
    ]
    for k, steps, fault in zip(
        params.moving, fit.current[at.steps], mixture.fault[at.steps], strict=True
    ):
        control = params.grid.controls[k]
        where = f"{control.name!r} at {control.position + round(steps / max(fault, 0.1)):g}"
        if fault >= SURE and round(steps):
            yield f"The history has {where} throughout, and not at {control.position:g}."
        elif fault > 1 - SURE and round(steps):
            open_.append(f"{where} ({fault:.0%})")
    if open_:
        yield (
            f"The history cannot decide on {listing(open_)}. Check these by other means. The error "
            "bars allow for a ratio or a gain that is in doubt."
        )
    for sensor, offset in zip(params.sensors, fit.bias, strict=True):
        if offset:
            way = "high" if offset > 0 else "low"
            size = f"{abs(offset) / sensor.scale:.2g} {unit_of(sensor)}"
            yield f"Sensor {sensor.name!r} reads {size} too {way}. The model takes that off."
    spread = dict(zip(at.tolerated, mixture.gaussian.std_dev, strict=False))
    unseen = [
        repr(error.element)
        for error in at.everything
        if error.kind == "ratio"
        and error.spread > _MATTERS["ratio"]
        and spread.get(error, np.inf) > _UNSEEN * error.spread
    ]
    if unseen:
        yield f"No voltmeter shows the ratio of {listing(unseen)}, so its error bars are wide."


def _continuous(fit: Fit) -> Iterator[Ranked]:
    at, mixture, sensors = fit.unknowns, fit.evidence.mixture, fit.filed.sensors
    matters = np.full(at.size, np.inf)
    matters[at.errors] = [_MATTERS[error.kind] for error in at.tolerated]
    voltmeter = [sensor.quantity.is_voltmeter for sensor in sensors]
    matters[at.gains] = np.where(voltmeter, _VOLTMETER_MATTERS, _METER_MATTERS)
    probability, spread = mixture.beyond(matters), mixture.gaussian.std_dev
    sizes = np.abs(fit.current) * np.sqrt(fit.evidence.information.diagonal())
    for k in np.flatnonzero(probability >= _LISTED).tolist():
        value, own = float(fit.current[k]), (float(spread[k]), float(probability[k]))
        if k >= at.gains.start:
            name, gain = sensors[k - at.gains.start].name, float(np.exp(value))
            words = f"Sensor {name!r} reads {_more(value)} than it should. Have it calibrated, "
            words += "and check the ratio of its instrument transformer."
            yield sizes[k], Correction("gain", name, 1.0, gain, gain * own[0], own[1], words)
        elif at.tolerated[k].kind == "ratio":
            yield sizes[k], _ratio(fit.filed.grid, at.tolerated[k], value, *own)
        elif probability[k] >= _IMPEDANCE_LISTED:
            yield from ((sizes[k], one) for one in _impedances(fit, k, own[1]))


def _more(logarithm: float) -> str:
    if abs(logarithm) > np.log(2):
        return f"{np.exp(abs(logarithm)):.1f} times {'more' if logarithm > 0 else 'less'}"
    share = abs(np.expm1(logarithm))
    return f"{share:.{int(share < 0.1)}%} {'more' if logarithm > 0 else 'less'}"


def _ratio(grid: Grid, error: Tolerated, value: float, spread: float, chance: float) -> Correction:
    branch, volts = grid.branches[error.branches[0]], np.abs(Network(grid).no_load)
    side = WINDINGS[(error.places[0] - Places.of(grid).ratio.start) // len(grid.branches)]
    outer = {inner: node for tap in grid.taps for node, inner, _ in tap.poles}
    ends = (branch.nodes[branch.sides.index(own)] for own in ("hv", side))
    high, low = (volts[k] * grid.nodes[k].base_kv for k in (outer.get(k, k) for k in ends))
    filed, learned = float(high / low), float(high / low * np.exp(-value))
    words = (
        f"Transformer {error.element!r} gives {_more(value)} voltage on its {side} side than its "
        "filed ratio would. Check its tap position and its rated voltages."
    )
    return Correction("ratio", error.element, filed, learned, learned * spread, chance, words)


def _impedances(fit: Fit, k: int, chance: float) -> Iterator[Correction]:
    """A conductor's in ohms per km, if its lines have a length. The others' in ohms."""
    grid, at, error = fit.filed.grid, fit.unknowns, fit.unknowns.tolerated[k]
    branch = grid.branches[error.branches[0]]
    z = impedance(branch)
    mutual = (z.sum() - z.trace()) / max(z.size - len(z), 1)
    ohms = (z.trace() / len(z) - mutual) * min(grid.nodes[n].base_kv for n in branch.nodes) ** 2
    what, remedy, unit = "Transformer", "Check its nameplate.", "Ω"
    if error.kind == "length":
        what, remedy = "Line", "Check its length and its conductor."
    elif is_line(branch):
        what, remedy = "Conductor", "Check its type, and the lengths of its lines."
        ohms, unit = (ohms / branch.length_km, "Ω/km") if branch.length_km else (ohms, unit)
    for kind, filed, part in (("resistance", ohms.real, 0), ("reactance", ohms.imag, 1)):
        if error.kind in (kind, "length"):
            place = error.branches[0] + part * len(grid.branches)
            own = at.incidence[[place]].indices if error.kind == "length" else [k]
            value, covariance = fit.current[own].sum(), fit.evidence.mixture.gaussian.covariance
            learned = float(filed * np.exp(value))
            spread = learned * float(np.sqrt(covariance[np.ix_(own, own)].sum()))
            words = f"{what} {error.element!r} has {_more(value)} {kind} than is filed: "
            words += f"{learned:.3g} {unit}, not {filed:.3g}. "
            words += remedy if abs(value) < np.log(_BEYOND_TYPES) else _far_off(branch, value)
            name = "resistance" if part == 0 else "reactance"
            yield Correction(name, error.element, float(filed), learned, spread, chance, words)  # type: ignore[arg-type]


def _far_off(branch: Branch, value: float) -> str:
    if is_line(branch):
        cause = "an open point" if value > 0 else "a parallel cable"
        cause += f" or a {'longer' if value > 0 else 'shorter'} route"
    else:
        cause = "a wrong rating, or " + ("a cable" if value > 0 else "a parallel transformer")
    return f"No wrong type explains that much. Look for {cause} that is not in the file."


def _taps(fit: Fit) -> Iterator[Ranked]:
    taps = zip(fit.filed.grid.taps, fit.params.grid.taps, fit.stood_probability, strict=True)
    for filed, found, chance in taps:
        if found.position != filed.position:
            words = (
                f"Transformer {filed.name!r} stands on tap {found.position}, not {filed.position}."
            )
            ratios = float(abs(filed.ratio)), float(abs(found.ratio))
            yield np.inf, Correction("ratio", filed.name, *ratios, np.nan, float(chance), words)


def _weighed(default: object, now: object, others: Sequence[tuple[object, Choice]]) -> tuple:
    """The likeliest value but the default, the probability of any such, and its evidence in σ."""
    gains = np.array([0, *(choice.gain for _, choice in others)])
    values = [now, *(value for value, _ in others)]
    weights, usual = softmax(gains), np.array([value == default for value in values])
    best = now if now != default else values[int(np.where(usual, -1, weights).argmax())]
    against = -gains[usual].max() if usual.any() else -gains.min()
    return best, float(weights[~usual].sum()), np.sqrt(2 * max(against, 0))


def _value(fault: Miswiring | None, k: int) -> float | None:
    """What a fault makes of sensor k: a sign, a delay or a column."""
    if fault is None or k not in fault.sensors:
        return None
    if fault.found_in:
        return None if (column := fault.found_in[fault.sensors.index(k)]) == k else column
    return fault.delay or -1


def _miswirings(fit: Fit) -> Iterator[Ranked]:
    now = {(fault.kind, k): _value(fault, k) for fault in fit.faults for k in fault.sensors}
    others: dict[tuple, list] = defaultdict(list)
    for choice in fit.choices:
        faults = filter(None, (choice.added, *choice.dropped))
        for kind, k in {(fault.kind, k) for fault in faults for k in fault.sensors}:
            others[kind, k].append((_value(choice.added, k), choice))
    for (kind, k), own in sorted(others.items()):
        value, chance, size = _weighed(None, now.get((kind, k)), own)
        if value is not None and (chance >= _LISTED or now.get((kind, k)) is not None):
            filed, learned, words = _miswired(fit, kind, k, value)
            words += "" if now.get((kind, k)) is not None else " The model has not acted on this."
            name = fit.filed.sensors[k].name
            yield size, Correction(kind, name, filed, learned, np.nan, chance, words)


def _miswired(fit: Fit, kind: str, k: int, value: float) -> tuple[float | str, float | str, str]:
    sensors, name = fit.filed.sensors, repr(fit.filed.sensors[k].name)
    if kind == "sign":
        return 1.0, -1.0, f"Sensor {name} has its sign reversed. Check its current transformers."
    if kind == "clock":
        way = "ahead" if value > 0 else "behind"
        return (
            0.0,
            float(value),
            f"The clock of sensor {name} is {abs(value):,.0f} s {way}. Set it.",
        )
    if kind == "swap":
        other = sensors[int(value)].name
        return sensors[k].name, other, f"The columns of {name} and {other!r} are swapped."
    fault = max(
        (
            c
            for c in fit.choices
            if _value(c.added, k) == value and c.added and c.added.kind == kind
        ),
        key=lambda choice: choice.gain,
        default=None,
    )
    own = next((f for f in fit.faults if f.kind == kind and _value(f, k) == value), None)
    own = own or (fault.added if fault else None)
    assert own is not None
    phase = sensors[own.sensors[own.found_in.index(k)]].phase
    return sensors[k].phase, phase, _channel(sensors[k].name, sensors[k].phase, phase)


def _channel(name: str, filed: str, found: str) -> str:
    return f"Sensor {name!r} reads phase {found}, not {filed}. Check the order of its channels."


def _phases(fit: Fit) -> Iterator[Ranked]:
    grid, others = fit.filed.grid, defaultdict(list)
    for choice in fit.choices:
        if choice.move:
            others[choice.move[0]].append((choice.move[1], choice))
    for attachment, own in others.items():
        node, chance, size = _weighed(
            attachment.node, fit.moves.get(attachment, attachment.node), own
        )
        if chance < _LISTED and attachment not in fit.moves:
            continue
        filed, found = grid.nodes[attachment.node].phase, grid.nodes[node].phase
        left = "" if attachment in fit.moves else " The model has not acted on this."
        if attachment.link is None:
            name = fit.filed.sensors[attachment.sensors[0]].name
            words = _channel(name, filed, found) + left
            yield size, Correction("channel", name, filed, found, np.nan, chance, words)
        for name in dict.fromkeys(element_name(grid.loads[k]) for k in attachment.loads):
            bus = grid.nodes[node].bus
            words = f"Load {name!r} is fed from phase {found} of bus {bus}, not {filed}."
            yield size, Correction("phase", name, filed, found, np.nan, chance, words + left)
