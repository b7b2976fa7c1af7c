"""From a history of smart meters to a grid, and what the user should know of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from gridinv import limits
from gridinv.errors import OptionError, ReadingError, listing
from gridinv.physics.arrays import Flags, Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.priors.tolerances import Uncertainty
from gridinv.readings.wiring import Wiring, usual_step
from gridinv.recovery.clustering import reversed_meters
from gridinv.recovery.findings import Account, caveats, reversals
from gridinv.recovery.grid import LETTERS, Builder
from gridinv.recovery.heads import seated, with_heads
from gridinv.recovery.hidden import find_hidden
from gridinv.recovery.impedances import TreeFit
from gridinv.recovery.meters import Meter, meters_of, named, volts_and_amps
from gridinv.recovery.records import Records
from gridinv.recovery.search import search
from gridinv.recovery.sensors import incidence, placed, statistics
from gridinv.recovery.series import MeterSeries
from gridinv.recovery.tree import Tree
from gridinv.recovery.uncertainty import uncertainty
from gridinv.trained.parameters import Calibration, SensorStatistics

Ratings = float | Mapping[str, float] | None
"""In kVA: of every transformer; or of each, by its name or by one of its customers'."""

# The daily pattern takes 48 snapshots, and the rest must outnumber the meters.
_FEWEST_ROWS, _ROWS_A_METER = 144, 1.5
# More readings than these add nothing but time, so the latest are used.
_MOST_VALUES, _MOST_ROWS = 600_000, 40_000
# The error of a customer's own resistance, as a share of it: what is refused, and what is aimed at.
_USELESS, _GOOD = 0.3, 0.15
_USUAL_OHMS = 0.1
_SEARCHED = 0.95  # of the time


@dataclass(frozen=True, eq=False)
class Recovered:
    """A network as its history shows it.

    Attributes:
        sensors: The user's, on the grid's elements.
        values: The history with reversed signs undone, and NaN for what was left out.
        calibration: Those signs; and the records and meters that the history contradicts.
    """

    grid: Grid
    sensors: tuple[Sensor, ...]
    uncertainty: Uncertainty
    stats: SensorStatistics
    values: Reals
    calibration: Calibration
    notes: tuple[str, ...]


def recover(
    sensors: Sequence[Sensor],
    values: Reals,
    seconds: Reals | None,
    nominal_v: float,
    *,
    transformers: Mapping[str, str] | None = None,
    ratings: Ratings = None,
    progress: Callable[[float], None] = lambda _: None,
) -> Recovered:
    """Find the transformers, the phases, the tree and the impedances.

    Args:
        values: The readings in time order, in pu of `nominal_v`, MW and Mvar.
        transformers: The one that is on record for each customer, if any is.
    """
    meters = meters_of(sensors, nominal_v)
    limits.RECOVERED_METERS.check(len(meters), "The history")
    volts, amps = volts_and_amps(meters, sensors, values, nominal_v)
    rows = np.flatnonzero(np.isfinite(volts).any(axis=1) & np.isfinite(amps.real).any(axis=1))
    step = 0.0 if seconds is None else usual_step(seconds)
    _require_rows(len(rows), len(meters), step)
    rows = rows[-min(_MOST_VALUES // len(meters), _MOST_ROWS) :]
    volts, amps, seconds = volts[rows], amps[rows], None if seconds is None else seconds[rows]

    meters = with_heads(meters, amps.real, seconds)
    is_head = np.array([meter.is_head for meter in meters])
    unread = np.isnan(amps.real).all(axis=0) & ~is_head
    _require_readings(meters, unread & np.isnan(volts).all(axis=0))
    read, amps = amps, np.where(is_head | unread, 0, amps)
    series = MeterSeries(volts, amps, seconds)
    if (flipped := reversed_meters(series.likelihood(None))).any():
        _require_signs(flipped, ~(is_head | unread))
        amps[:, flipped] *= -1
        series = MeterSeries(volts, amps, seconds)
    records = _records(meters, transformers or {})
    fit, places = search(series, records, lambda done: progress(_SEARCHED * done))
    fit = replace(fit, tree=seated(fit.tree, meters))
    tree, error = fit.tree, _own_errors(fit)
    _require_bursts(error[:, ~(is_head | unread)], len(rows), step)

    hidden = find_hidden(tree, series, np.flatnonzero(unread))
    builder = Builder(tree, meters, records, nominal_v)
    kva = _ratings(ratings, builder.transformers, tree, meters)
    grid = builder.grid(hidden, _nominal_powers(series, meters, read), kva)
    voltmeters = incidence(meters, len(sensors), "volts")
    powers = incidence(meters, len(sensors), "active", "reactive")
    wiring = replace(Wiring.straight(len(sensors)), gain=np.where(flipped @ powers, -1.0, 1.0))
    right = np.full(values.shape, np.nan)
    left_out = (~series.has_volts | series.outliers) @ voltmeters | np.isnan(read.real) @ powers
    right[rows] = np.where(left_out, np.nan, values[rows] * wiring.gain)
    found = Account(tree, meters, records, places, builder)
    corrections = (*reversals(meters, sensors, flipped), *found.corrections())
    notes = (
        found.summary(len(rows)),
        *found.doubts(error[0] / error[1], ~is_head),
        *caveats(meters, series, hidden, len(kva) < len(builder.transformers)),
    )
    progress(1)
    return Recovered(
        grid,
        placed(sensors, meters, tree, builder),
        uncertainty(grid, builder.parts, fit, hidden, voltmeters, series.lacks_kvar.mean()),
        statistics(sensors, meters, hidden, right),
        right,
        Calibration(wiring, None, corrections),
        notes,
    )


def _span(rows: float, step: float) -> str:
    days = f" ({np.ceil(rows * step / 86_400):,.0f} days)" if step else ""
    return f"{rows:,.0f} snapshots{days}"


def _require_rows(rows: int, meters: int, step: float) -> None:
    if rows < (needed := max(_FEWEST_ROWS, _ROWS_A_METER * meters)):
        raise ReadingError(
            f"The history has {rows:,} snapshots with volts and kW, too few to learn a network "
            f"from. Give at least {_span(needed, step)}; three weeks of half-hours are better."
        )


def _require_readings(meters: Sequence[Meter], silent: Flags) -> None:
    if silent.any():
        raise ReadingError(
            f"The history has neither volts nor kW of {named(meters, silent)}, so nothing shows "
            "where they are connected. Leave them out, or give a history in which they report."
        )


def _require_signs(flipped: Flags, metered: Flags) -> None:
    if flipped.sum() > metered.sum() / 2:
        raise ReadingError(
            "The voltages rise when the meters' power does, so the history seems to count export "
            "as positive. Give the power as positive when it is drawn."
        )


def _own_errors(fit: TreeFit) -> Reals:
    """(2, meters). The standard deviation of each meter's own resistance, and that resistance."""
    spread = np.sqrt(fit.covariance_of(fit.tree.feeds[..., None] * [1.0, 0, 1, 0]).diagonal())
    return np.array([spread, fit.tree.matrix.diagonal().real])


def _require_bursts(error: Reals, rows: int, step: float) -> None:
    spread, ohms = np.median(error, axis=1)
    if spread < _USELESS * ohms:
        return
    needed = rows * (spread / (_GOOD * min(ohms, _USUAL_OHMS))) ** 2
    if needed > 50 * rows:
        remedy = "Give a history in which the homes switch loads of a kW or more on and off."
    else:
        remedy = f"About {_span(float(f'{needed:.2g}'), step)} of such readings would be enough."
    raise ReadingError(
        "The loads in the history move too little, beside the noise in the voltages, to show the "
        f"network's impedances. {remedy}"
    )


def _records(meters: Sequence[Meter], transformers: Mapping[str, str]) -> Records:
    """Phase a for all is no record: single-phase meters often call their one channel L1."""
    letters = np.array([LETTERS.find(m.phase) if len(m.phase) == 1 else -1 for m in meters])
    names = np.array([str(transformers.get(meter.customer, "")) for meter in meters])
    return Records(letters if letters.max() > 0 else np.full(len(meters), -1), names)


def _ratings(
    given: Ratings, names: Mapping[int, str], tree: Tree, meters: Sequence[Meter]
) -> dict[int, float]:
    """By line."""
    if given is None:
        return {}
    lines = {m.customer.casefold(): int(k) for m, k in zip(meters, tree.transformers, strict=False)}
    lines |= {name.casefold(): line for line, name in names.items()}
    pairs = given if isinstance(given, Mapping) else dict.fromkeys(names.values(), given)
    for name, kva in pairs.items():
        if str(name).casefold() not in lines:
            raise OptionError(
                f"There is no transformer or customer {name!r} to give a rating to. The "
                f"transformers are {listing(names.values())}."
            )
        if not isinstance(kva, Real) or not 0 < float(kva) < np.inf:
            raise OptionError(f"A transformer cannot be rated {kva!r} kVA. Give a positive number.")
    return {lines[str(name).casefold()]: float(kva) for name, kva in pairs.items()}


def _nominal_powers(series: MeterSeries, meters: Sequence[Meter], read: Phasors) -> Phasors:
    """A high demand of each meter, in MW and Mvar. Of a head meter, what the others leave."""
    amps = series.amps
    for k, meter in enumerate(meters):
        if meter.is_head:
            supplied = amps[:, list(meter.supplies)].sum(axis=1) * meter.share[0]
            amps[:, k] = np.nan_to_num(meter.sign * read[:, k] - supplied) / meter.share[0]
    power = amps.conj() * series.volts / 1e6
    active = np.quantile(np.abs(power.real), 0.9, axis=0)
    drawn = power.real.clip(min=0).mean(axis=0).clip(min=1e-12)
    return active * (1 + 1j * (power.imag.mean(axis=0) / drawn).clip(-1, 1))
