"""What a meter export says of its own meters, so that it needs no sensor table."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, log2
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv import limits
from gridinv.errors import ReadingError, SensorError, listing
from gridinv.physics.arrays import GROUND, Indices, Reals
from gridinv.physics.grid import Grid, Label
from gridinv.physics.sensors import Locator, Sensor
from gridinv.readings.channels import RENAME, UNKNOWN, UNUSED, Channels
from gridinv.readings.intake import Intake, Tables
from gridinv.readings.names import Names, UnknownNames, folded
from gridinv.readings.netting import shares
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.words import Meaning, meaning_of
from gridinv.readings.timing.reports import DAY, NO_REPORTS, SECOND, Reports, span_text, usual_span
from gridinv.readings.units import ENERGIES, unit_scale

_SAMPLE = 100  # of each channel's earliest readings
# One standard deviation is a third of the limit of the usual class: 1 for active power and current,
# 2 for reactive power, each of the meter's range. A voltmeter's gain has its own tolerance.
_ERRORS = {"p": 0.01 / 3, "q": 0.02 / 3, "i": 0.01 / 3, "v": 0.001}
_SMALLEST_RANGE = {"p": 0.01, "q": 0.01, "i": 0.04}  # a home's, in MW, Mvar and kA
_FEWEST_RISES = 12


@dataclass(frozen=True)
class Survey:
    """The sensors of an export, and what the user should know of how they were chosen."""

    sensors: tuple[Sensor, ...]
    notes: tuple[str, ...]


class _Channel(NamedTuple):
    """Its earliest readings, its last time, and its interval if that is known."""

    meaning: Meaning
    time: np.ndarray
    value: Reals
    last: float
    interval: int


class Meters(Channels):
    """Numbers the channels of whatever meters come, or only of those whose names are `known`.

    Attributes:
        found: The number of each channel, by its meter's name and what it measures.
        shortest: The shortest interval that the tables state for each.
    """

    surveying = True

    def __init__(self, known: Sequence[str] | None = None, what: str = "customer") -> None:
        super().__init__([Sensor("", "p", "", "", 1.0)], None)  # it stands in for them all
        self.names = Names([])
        self.found: dict[tuple[str, Meaning], int] = {}
        self.shortest: dict[int, int] = {}
        self._spellings: dict[str, str] = {}
        self._known = None if known is None else Names(known)
        remedy = "give a file of meters and their customers, or a sensor table, as --sensors"
        self.unknown = UnknownNames(self._known or self.names, what, remedy)

    def knows(self, name: str) -> bool:
        return self._known is not None and self._known.find(name) is not None

    def find(self, name: str, label: str, unit: str, names: Names) -> tuple[int, float]:
        if not label and not unit and self._known is None:
            first, _, rest = name.partition(" ")
            name, label = (names.meter, name) if meaning_of(first).exact else (first, rest)
        elif not label:
            name, label = self.split(name, names.meter)
        meaning = meaning_of(f"{label} ({unit})" if unit else label)._replace(exact=True)
        if not (name := self._spelt(name)):
            return UNKNOWN, 1
        if meaning.kind == "other" or (label and not meaning.is_channel and unit):
            return UNUSED, 1
        meaning = meaning._replace(unit=meaning.unit or {"v": "V", "i": "A"}.get(meaning.kind, ""))
        if not meaning.unit:
            raise ReadingError(
                f"Nothing gives the unit of {label or name!r}. Give a sensor table with --sensors, "
                f"or say what it is {RENAME.format(label or 'value')}."
            )
        limits.SENSORS.check(len(self.found) // 2, "The export")
        return self.found.setdefault((name, meaning), len(self.found)), 1

    def owners(self, channel: Indices) -> Indices:
        return np.zeros_like(channel)

    def name(self, channel: int) -> str:
        return ""

    def stated(self, channel: Indices, lengths: Indices) -> float:
        pairs = pd.DataFrame(channel).assign(length=lengths).drop_duplicates().to_numpy()
        for *own, length in pairs.tolist():
            self.shortest |= {k: min(length, self.shortest.get(k, length)) for k in own}
        return 1

    def _spelt(self, name: str) -> str:
        if self._known is None:
            return self._spellings.setdefault(folded(name), name)
        return "" if (k := self._known.find(name)) is None else self._known.all[k]


def survey(
    tables: Tables,
    grid: Grid | None,
    options: ReadOptions,
    meters: Mapping[str, str] | None = None,
    nominal_v: float | None = None,
) -> Survey:
    """Read an export once, and make a sensor of each quantity and phase of each meter.

    Args:
        meters: The customer of each meter, if that is not its name.
        nominal_v: The base of the voltages, if there is no grid. By default it is their median.
    """
    places = _customers(grid) if grid else {}
    names = Names(list(places))
    known = list(meters) if meters else list(places) if grid else None
    channels = Meters(known, "meter" if meters else "customer")
    intake = Intake(tables, channels, options)
    groups = defaultdict[tuple[str, str], list[_Channel]](list)
    sampled = _sampled(intake, channels)
    for (meter, meaning), channel in zip(channels.found, sampled, strict=True):
        if len(channel.value):
            groups[meter, meaning.kind].append(channel)
    volts = [
        own.value * (1000 if own.meaning.unit == "kV" else 1)
        for (_, kind), group in groups.items()
        for own in group
        if kind == "v"
    ]
    nominal_v = nominal_v or (round(float(np.median(np.concatenate(volts)))) if volts else 1)
    maker = _Maker(grid, nominal_v, options.interval, [c for own in groups.values() for c in own])
    metered = {folded(meters.get(meter, "") if meters else meter) for meter, _ in groups}
    sensors, problems, spans = [], [], defaultdict(list)
    for (meter, kind), own in sorted(
        groups.items(), key=lambda item: (item[0][0], "vpqi".index(item[0][1]))
    ):
        customer, place = meters[meter] if meters else meter, None
        if grid and (place := names.find(customer)) is None:
            problems.append(
                f"Meter {meter!r}: {customer!r} is no customer. {names.hint(customer, 'customers')}"
            )
            continue
        element = ("load", customer) if place is None else places[names.all[place]]
        try:
            sensors += maker.sensors(meter, kind, element, own, metered)
        except SensorError as error:
            problems.append(f"Meter {meter!r}: {error}")
        if kind == "p":
            spans[element].append((min(c.time[0] for c in own), max(c.last for c in own), meter))
    for own_spans in map(sorted, spans.values()):
        problems += [
            f"The meters {a[2]!r} and {b[2]!r} are at one customer at the same time, so neither "
            "may read all of its power. Give them one name, with a channel for each."
            for a, b in pairwise(own_spans)
            if b[0] < a[1]
        ]
    if problems or not sensors:
        raise SensorError(
            *dict.fromkeys(problems or [*maker.notes(), "No meter has a value that can be used."])
        )
    counts = Counter(span_text(round(s.interval * SECOND)) for s in sensors if s.interval)
    count, timing = len({meter for meter, _ in groups}), f" and an interval of {listing(counts)}"
    summary = (
        f"With no sensor table, {count:,} meters gave {len(sensors):,} sensors, with the usual "
        f"accuracy{timing * bool(counts)}. --save-sensors FILE writes them as a table."
    )
    return Survey(tuple(sensors), (summary, *maker.notes()))


def _customers(grid: Grid) -> dict[str, tuple[str, Label]]:
    """The kind and index of each load and plant, by its name if it has its own, and as `load.3`."""
    named = {(load.kind, load.index): load.name for load in grid.loads}
    uses = Counter(folded(name) for name in named.values())
    loads = Counter(folded(name) for (kind, _), name in named.items() if kind == "load")
    return {
        name: key
        for key, name in named.items()
        if name and (loads if key[0] == "load" else uses)[folded(name)] == 1
    } | {f"{kind}.{index}": (kind, index) for kind, index in named}


def _sampled(intake: Intake, channels: Meters) -> list[_Channel]:
    """A row with no good value still shows the interval."""
    stamps = kept = NO_REPORTS
    last = pd.Series(dtype=float)
    for rows in intake:
        reports = rows.reports(gaps=True)
        good = reports.take(np.isfinite(reports.value))
        stamps, kept = _earliest(stamps, reports), _earliest(kept, good)
        last = pd.concat([last, pd.Series(good.time, good.sensor, float)]).groupby(level=0).max()
    found = []
    for (_, meaning), k in channels.found.items():
        (time, _, value), own = (
            r.take(slice(*r.sensor.searchsorted([k, k + 1]))) for r in (kept, stamps)
        )
        step = channels.shortest.get(k) or usual_span(np.diff(own.time)) * intake.axis.dated
        found.append(_Channel(meaning, time, value, last.get(k, 0), step))
    return found


def _earliest(kept: Reports, new: Reports) -> Reports:
    """The earliest reports of each channel, by channel and time."""
    ends = np.flatnonzero(
        np.arange(len(kept.time)) - kept.sensor.searchsorted(kept.sensor) == _SAMPLE - 1
    )
    full = np.full(max(new.sensor.max(initial=0), kept.sensor.max(initial=0)) + 1, np.inf)
    full[kept.sensor[ends]] = kept.time[ends]
    kept = Reports.joined([kept, new.take(new.time < full[new.sensor])])
    kept = kept.take(np.lexsort((kept.time, kept.sensor)))
    return kept.take(np.arange(len(kept.time)) - kept.sensor.searchsorted(kept.sensor) < _SAMPLE)


class _Maker:
    """Makes the sensors of one quantity of one meter."""

    def __init__(
        self,
        grid: Grid | None,
        nominal_v: float,
        interval: int | None,
        channels: Sequence[_Channel],
    ) -> None:
        self._grid, self._nominal_v, self._interval = grid, nominal_v, interval
        self._locator = Locator(grid) if grid else None
        steps = Counter(own.interval for own in channels if own.interval)
        self._usual = steps.most_common(1)[0][0] if steps else 0
        self._moves = defaultdict[Meaning, np.ndarray](lambda: np.zeros(2))  # falls and rises
        for own in channels:
            change = np.diff(np.abs(own.value))
            self._moves[own.meaning] += (change < 0).sum(), (change > 0).sum()
        self._left_out: list[str] = []

    def notes(self) -> list[str]:
        note = "These readings do not fit their customers' phases in the grid, and are not used"
        return [f"{note}: {listing(dict.fromkeys(self._left_out))}."] if self._left_out else []

    def sensors(
        self,
        meter: str,
        kind: str,
        element: tuple[str, Label],
        channels: Sequence[_Channel],
        metered: set[str],
    ) -> list[Sensor]:
        """One for each phase that has readings, if the customer has several; otherwise one."""
        sensor = Sensor(f"{meter}.{kind}", kind, *element, 1.0)
        floor = 0.1 * max(own.value.max() for own in channels) * (kind == "v")  # an unused input's
        live = [own for own in channels if (np.abs(own.value) > floor).any()] or channels
        phases, wired = sorted({own.meaning.phase for own in live} - {""}), self._phases(element)
        power, plant = kind in "pq", bool(self._locator and self._locator.plant_at(sensor))
        if plant and self._has_own_meter(sensor, metered):
            plant = any((own.value * (own.meaning.sign or 1) < 0).any() for own in channels)
        several, balanced = len(wired) > 1, wired == [""]
        if element[0] == "load" and ((plant and kind != "v") or (phases and several)):
            sensor = replace(sensor, element_type="customer")
        # The grid may have the plant on other phases than it is, so then only the total is read.
        total = power and (plant or len(phases) == 1)
        if phases and (not wired or (several and not total)):
            by_phase = defaultdict[str, list[_Channel]](list)
            for own in channels if power and len(phases) > 1 else live:
                by_phase[own.meaning.phase].append(own)
            return [
                self._made(replace(sensor, name=f"{sensor.name}_{phase}", phase=phase), own)
                for phase, own in sorted(by_phase.items())
                if phase
            ]
        if power or (balanced and (kind == "v" or not phases)):
            return [self._made(sensor, channels if power else live)]
        if several or balanced or len(phases) > 1:
            self._left_out.append(sensor.name)
            return []
        return [self._made(replace(sensor, name="_".join([sensor.name, *phases])), live)]

    def _has_own_meter(self, sensor: Sensor, metered: set[str]) -> bool:
        """Such plant is another customer, unless the load's meter shows export."""
        assert self._locator is not None
        loads = self._locator.grid.loads
        return all(folded(loads[k].name) in metered for k in self._locator.plant_at(sensor))

    def _phases(self, element: tuple[str, Label]) -> list[str]:
        """That of each of a customer's ports: [""] on a balanced grid, and none with no grid."""
        if self._grid is None or self._locator is None:
            return []
        ports = [self._grid.loads[k].port for k in self._locator.find(*element)]
        return [self._grid.nodes[port[port[0] == GROUND]].phase for port in ports]

    def _made(self, sensor: Sensor, channels: Sequence[_Channel]) -> Sensor:
        kind, parts = sensor.measurement_type, [own.meaning.as_part() for own in channels]
        used = [
            own for own, share in zip(channels, shares(parts, sensor.name), strict=True) if share
        ]
        unit = used[0].meaning.unit
        steps = Counter(own.interval for own in used if own.interval)
        interval = self._interval or min(steps, default=self._usual)
        if unit in ENERGIES and not interval:
            raise SensorError(
                "its times do not show the interval of its energies. Give that with --interval "
                "(interval=), such as 30min."
            )
        cumulative = self._is_register(used) if unit in ENERGIES else None
        sensor = replace(
            sensor, unit=unit, interval=min(interval, 366 * DAY) / SECOND, cumulative=cumulative
        )
        values = np.concatenate(
            [np.abs(np.diff(own.value)) if cumulative else np.abs(own.value) for own in used]
        )
        level = float(np.quantile(values, 0.9)) if len(values) else 0.0
        scale = unit_scale(sensor, unit, self._locator, self._nominal_v)
        if (
            kind == "v"
            and self._phases((sensor.element_type, sensor.element)) == [""]
            and level * scale < 3**-0.25
        ):
            sensor = replace(sensor, phase="a")  # it is to neutral, and the grid's is line to line
            scale = unit_scale(sensor, unit, self._locator)
        if self._locator:
            self._locator.view(sensor)
        least = _SMALLEST_RANGE.get(kind, 1)
        size = least * 2 ** ceil(log2(max(level * scale / least, 1))) if kind != "v" else 1
        return replace(sensor, std_dev=_ERRORS[kind] * size, scale=scale)

    def _is_register(self, channels: Sequence[_Channel]) -> bool | None:
        """By the same columns of all meters: counts rise, and fall only at a reset."""
        falls, rises = sum(self._moves[own.meaning] for own in channels)  # type: ignore[misc]
        if any(own.meaning.cumulative for own in channels) or rises >= _FEWEST_RISES * (
            1 + 5 * falls
        ):
            return True
        return False if falls > 1 else None
