"""What is wrong with readings that can be read: units, signs, frozen meters and gaps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gridinv.engines.answer import Batch
from gridinv.errors import listing
from gridinv.inference.estimate import Estimate
from gridinv.inference.screening import (
    FEWEST_JUDGED,
    Reason,
    Screen,
    Screened,
    idle_note,
    some_rows,
)
from gridinv.inference.verdicts import REJECTED
from gridinv.model.model import Model
from gridinv.physics.arrays import Flags, Reals
from gridinv.readings.times import time_order
from gridinv.readings.units import unit_faults, unproven
from gridinv.results.misfit import CALIBRATE

# What each fault is called, and its weight. One that looks like a reading misleads most.
_SCREENED = {
    Reason.FROZEN: ("is frozen", 4),
    Reason.RANGE: ("is out of any possible range", 3),
    Reason.DEAD: ("reads no voltage", 2),
    Reason.ABSENT: ("reads nothing, as if not installed,", 1),
}
_MISLEADS = 5  # the weight of a fault whose readings may be used
_MOST_NAMES = 60
_SOLVED = 12  # snapshots, from all times of day, that the physics is tried on
_NEARLY_ALL = 0.85  # a sensor that is rejected in this share of the snapshots is at fault
_GAP = 1.5  # times the usual interval


class _Trouble(NamedTuple):
    """What is wrong with one sensor, as words that follow its name, and how much that matters."""

    sensor: int
    words: str
    harm: float
    remedy: str


def examine(
    model: Model, time: pd.Index, values: Reals, missing: Flags
) -> tuple[list[str], list[str]]:
    """The faults and the warnings, the worst first. `model` has the method wls."""
    params, order = model.params, time_order(time)
    time, values = time[order], values[order].copy()
    if np.isnan(values).all():
        return ["None of the sensors has a reading."], []
    worst, least = list[str](), [*_missing(missing, model.sensors), *_gaps(time)]
    wrong: dict[int, str] = {}
    for k, sensor in enumerate(params.sensors):
        own = (
            some_rows(values[:, [k]]),
            [sensor],
            params.stats.typical[[k]],
            params.stats.spread[[k]],
        )
        if fault := unit_faults(*own, params.grid):
            wrong[k] = fault[0]
    for k in unproven(wrong, values, params.sensors):
        del wrong[k]
        least.insert(0, idle_note(model.sensors[k]))
    faults = list(wrong.values())
    values[:, list(wrong)] = np.nan
    screened = Screen(params)(values)
    troubles = list(_screened(screened, time))
    heard = np.flatnonzero(~np.isnan(screened.kept).all(axis=1))
    some = screened.kept[np.unique(some_rows(heard)[:_SOLVED])]
    if len(some):
        kept = Screened(some)
        estimate = model.estimator.solve(Batch(some), kept)
        faults += [note for note in kept.notes if REJECTED in note]
        least[:0] = [note for note in kept.notes if REJECTED not in note]
        worst, disagreeing = _misfits(estimate)
        troubles += disagreeing
    return faults, [*worst, *_by_meter(troubles, model.sensors), *least]


def _screened(screened: Screened, time: pd.Index) -> Iterator[_Trouble]:
    found: dict[tuple[int, Reason], list[int]] = defaultdict(list)
    for rows, sensors, reason in screened.rejected:
        for k, own in pd.Series(rows).groupby(sensors) if reason in _SCREENED else ():
            found[k, reason] += own.tolist()
    for (k, reason), own_rows in found.items():
        (words, weight), first, last = _SCREENED[reason], time[min(own_rows)], time[max(own_rows)]
        words += f" in {len(own_rows):,} of {len(time):,} snapshots"
        if len(own_rows) < len(time) - 1:
            words += f", at {first}" if first == last else f", between {first} and {last}"
        yield _Trouble(k, words, weight * len(own_rows) / len(time), "")


def _by_meter(troubles: Sequence[_Trouble], names: Sequence[str]) -> list[str]:
    """A line for each meter, the worst first. A meter's channels are named `meter.channel`."""
    meters: dict[str, dict[str, list[_Trouble]]] = defaultdict(lambda: defaultdict(list))
    for one in sorted(troubles, key=lambda one: (-one.harm, one.sensor)):
        meter, _, channel = names[one.sensor].rpartition(".")
        is_channel = meter and channel.isidentifier()
        meters[meter if is_channel else names[one.sensor]][one.words].append(one)
    lines, told = [], {""}
    for alike in meters.values():
        clauses, remedies = [], []
        for words, own in alike.items():
            who = listing((repr(names[one.sensor]) for one in own), _MOST_NAMES)
            clauses.append(f"{'Each of' if len(own) > 1 else 'Sensor'} {who} {words}.")
            remedies += [own[0].remedy] * (own[0].remedy not in told)
            told.add(own[0].remedy)
        lines.append(" ".join(clauses + remedies))
    return lines


def _missing(missing: Flags, names: Sequence[str]) -> Iterator[str]:
    lacking = pd.Series(missing.sum(axis=0), names)
    if len(silent := lacking.index[lacking == len(missing)]):
        yield f"These sensors have no readings: {listing(silent, _MOST_NAMES)}."
    some = lacking[(lacking > 0) & (lacking < len(missing))].sort_values(ascending=False)
    if len(some):
        counts = listing(f"{name} ({count:,})" for name, count in some.items())
        yield f"Of {len(missing):,} readings each, some are missing: {counts}."


def _gaps(time: pd.Index) -> Iterator[str]:
    if not isinstance(time, pd.DatetimeIndex) or len(time := time.unique().sort_values()) < 3:
        return
    steps = pd.Series(time[1:] - time[:-1])
    if count := int((steps > _GAP * steps.quantile(0.75, interpolation="lower")).sum()):
        k = int(steps.argmax())
        which = "a gap" if count == 1 else f"{count:,} gaps, the longest"
        yield f"The times have {which} from {time[k]} to {time[k + 1]}."


def _misfits(estimate: Estimate) -> tuple[list[str], list[_Trouble]]:
    """What no hypothesis explains, throughout: of the whole, and of each sensor."""
    fits, (rows, sensors, reasons) = estimate.answer.fits, estimate.rejected
    if len(fits) < FEWEST_JUDGED:
        return [], []
    if fits.mean() < 0.5:
        return [
            f"No known switching state explains {(~fits).sum()} of the {len(fits)} snapshots "
            f"tried. Check the grid, and each sensor's place and std_dev. {CALIBRATE}"
        ], []
    tried = (np.isfinite(estimate.readings) & fits[:, None]).sum(axis=0)
    struck = np.bincount(sensors[(reasons == Reason.OUTLIER) & fits[rows]], minlength=len(tried))
    always = (struck >= _NEARLY_ALL * tried) & (2 * tried >= FEWEST_JUDGED)
    remedy = f"Check its element, side, ratio and std_dev. {CALIBRATE * bool(always.sum() > 1)}"
    words = "disagrees with the others in {} of the {} snapshots tried"
    return [], [
        _Trouble(k, words.format(struck[k], tried[k]), _MISLEADS, remedy.strip())
        for k in np.flatnonzero(always).tolist()
    ]
