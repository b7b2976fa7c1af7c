"""What is wrong with readings that can be read: units, signs, frozen meters and gaps."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from gridinv.checks.sight import device_spread
from gridinv.errors import listing
from gridinv.estimator import screening
from gridinv.estimator.classical import ClassicalEngine
from gridinv.estimator.domains import Domain
from gridinv.estimator.knowledge import Knowledge
from gridinv.estimator.model import Model
from gridinv.estimator.regimes import standard_regimes
from gridinv.estimator.result import time_order
from gridinv.estimator.screening import Reason, Screen
from gridinv.estimator.units import unit_faults
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.wls import WLS

_SCREENED = {
    Reason.FROZEN: "is frozen",
    Reason.RANGE: "is out of any possible range",
    Reason.DEAD: "reads no voltage",
}
_SIGNS = "Power counts as positive into a branch at its side, and into a load or a bus."
_SOLVED = 12  # snapshots, from all times of day, that the physics is tried on
_MOST_DOMAINS, _MOST_FLIPS = 12, 64  # that are tried, so that the check stays quick
_SIGNIFICANT = 2.0  # σ from zero, before a reading has a sign
# A restored sign must lower the weighted sum of squares by this much in a typical snapshot,
_CERTAIN = 16.0
# and lower it in this share of them. A sensor that is rejected as often is at fault too.
_NEARLY_ALL = 0.85
_FEWEST_JUDGED = 8
_ONE_WAY = 0.5  # a flow has a usual direction if its mean is this many spreads from zero
_GAP = 1.5  # times the usual interval
_MOST_STEPS = 15  # readings that need more iterations fit no better for them


def examine(
    model: Model, domains: Sequence[Domain], time: pd.Index, values: Reals
) -> tuple[list[str], list[str]]:
    """The faults and the warnings. `model` has the method wls."""
    known, order = model._knowledge, time_order(time)
    time, values = time[order], values[order].copy()
    if np.isnan(values).all():
        return ["None of the sensors has a reading."], []
    warnings = [*_missing(values, model.sensors), *_gaps(time)]
    faults = []
    for k, sensor in enumerate(known.sensors):
        own = screening._some(values[:, [k]]), [sensor], known.typical[[k]], known.spread[[k]]
        if wrong := unit_faults(*own, known.grid):
            faults += wrong
            values[:, k] = np.nan
    screened = Screen(known)(values, _SignsAsGiven(known), slice(None))
    for rows, sensors, reason in screened.rejected:
        for k, own_rows in pd.Series(rows).groupby(sensors):
            if reason in _SCREENED:
                first, last = time[own_rows.min()], time[own_rows.max()]
                span = f"at {first}" if first == last else f"between {first} and {last}"
                warnings.append(
                    f"Sensor {model.sensors[k]!r} {_SCREENED[reason]} in {len(own_rows):,} of "
                    f"{len(time):,} snapshots, {span}. Those readings will be rejected."
                )
    some = screening._some(screened.kept[~np.isnan(screened.kept).all(axis=1)])[:_SOLVED]
    if len(some):
        physics = _Physics(known, domains)
        flipped, doubted = physics.restore_signs(some)
        faults += flipped
        warnings += doubted + physics.misfits(some)
    return faults, warnings


class _SignsAsGiven(ClassicalEngine):
    """Leaves the signs to `_Physics`, which allows for every switching state."""

    def flipped(self, readings: Reals) -> tuple[list[int], bool]:
        return [], False


def _missing(values: Reals, names: Sequence[str]) -> Iterator[str]:
    lacking = pd.Series(np.isnan(values).sum(axis=0), names)
    if len(silent := lacking.index[lacking == len(values)]):
        yield f"These sensors have no readings: {listing(silent)}."
    some = lacking[(lacking > 0) & (lacking < len(values))].sort_values(ascending=False)
    if len(some):
        counts = listing(f"{name} ({count:,})" for name, count in some.items())
        yield f"Of {len(values):,} readings each, some are missing: {counts}."


def _gaps(time: pd.Index) -> Iterator[str]:
    if not isinstance(time, pd.DatetimeIndex) or len(time := time.unique().sort_values()) < 3:
        return
    steps = pd.Series(time[1:] - time[:-1])
    if count := int((steps > _GAP * steps.quantile(0.75, interpolation="lower")).sum()):
        k = int(steps.argmax())
        which = "a gap" if count == 1 else f"{count:,} gaps, the longest"
        yield f"The times have {which} from {time[k]} to {time[k + 1]}."


class _Physics:
    """Weighted least squares in each domain, with room for any loads, taps and capacitors."""

    def __init__(self, knowledge: Knowledge, domains: Sequence[Domain]) -> None:
        self._knowledge, grid = knowledge, knowledge.grid
        widest = max(standard_regimes(grid), key=lambda regime: regime.spread.sum())
        spread = widest.spread + device_spread(knowledge)
        likeliest = sorted(domains, key=lambda domain: -domain.probability)[:_MOST_DOMAINS]
        self._solvers = [
            WLS(
                Meters(Network(grid, domain.closed), knowledge.sensors),
                widest.mean,
                spread,
                tolerance=1e-4,
                most_steps=_MOST_STEPS,
            )
            for domain in likeliest
        ]

    def restore_signs(self, values: Reals) -> tuple[list[str], list[str]]:
        """Negate, in place, each column that no reverse flow explains: faults, and then doubts."""
        known = self._knowledge
        against = values * np.sign(known.typical) < -_SIGNIFICANT * known.noise
        against &= [sensor.measurement_type in ("p", "q") for sensor in known.sensors]
        share = against.sum(axis=0) / np.isfinite(values).sum(axis=0).clip(1)
        left, flipped = share > 0.5, np.zeros(len(share), dtype=bool)
        while left.any() and (best := self._worth_flipping(values, left)).any():
            values[:, best] *= -1
            flipped, left = flipped | best, left & ~best
        names = np.array([repr(sensor.name) for sensor in known.sensors])
        active = [s.measurement_type == "p" for s in known.sensors]  # capacitors often reverse Q
        doubted = left & active & (share == 1) & (len(values) >= _FEWEST_JUDGED)
        doubted &= np.abs(known.typical) > _ONE_WAY * known.spread
        fault = f"The readings of {listing(names[flipped])} have their sign flipped. {_SIGNS}"
        doubt = (
            f"The readings of {listing(names[doubted])} are against the usual flow in every "
            f"snapshot tried. Check their sign. {_SIGNS}"
        )
        return [fault] * bool(flipped.any()), [doubt] * bool(doubted.any())

    def _worth_flipping(self, values: Reals, left: Flags) -> Flags:
        """The best of one column and all of them, or none. Very many are only tried together.

        The readings as given get every domain. A trial needs only one that explains it better.
        """
        trials = left[None]
        both = _costs(self._solvers, np.stack([values, np.where(left, -values, values)]))
        before, costs = both[:, 0].min(axis=0), both[:, 1:].min(axis=0)
        if 1 < left.sum() <= _MOST_FLIPS:
            singly = np.arange(len(left)) == np.flatnonzero(left)[:, None]
            likely = [self._solvers[k] for k in np.unique(np.append(both.argmin(axis=0)[:, 0], 0))]
            own = _costs(likely, np.where(singly[:, None], -values, values)).min(axis=0)
            trials, costs = np.vstack([singly, trials]), np.vstack([own, costs])
        gains = [_gain(before - c, values[:, t]) for c, t in zip(costs, trials, strict=True)]
        return trials[np.argmax(gains)] & (max(gains) >= _CERTAIN)

    def misfits(self, values: Reals) -> list[str]:
        """What still does not fit in any domain, throughout."""
        if len(values) < _FEWEST_JUDGED:
            return []
        struck, fits = np.zeros(values.shape, dtype=bool), np.zeros(len(values), dtype=bool)
        for solver in self._solvers:
            rows = np.flatnonzero(~fits | struck.any(axis=1))
            fit = solver.solve(values[rows], robust=True)
            better = fit.fits & (~fits[rows] | (fit.rejected.sum(1) < struck[rows].sum(1)))
            struck[rows[better]], fits[rows[better]] = fit.rejected[better], True
        if fits.mean() < 0.5:
            return [
                f"No known switching state explains {(~fits).sum()} of the {len(fits)} snapshots "
                "tried. Check the grid, and each sensor's place and std_dev."
            ]
        tried = (np.isfinite(values) & fits[:, None]).sum(axis=0)
        always = (struck.sum(axis=0) >= _NEARLY_ALL * tried) & (2 * tried >= _FEWEST_JUDGED)
        return [
            f"Sensor {self._knowledge.sensors[k].name!r} disagrees with the others in "
            f"{struck[:, k].sum()} of the {tried[k]} snapshots tried. Check its element, side, "
            "ratio and std_dev."
            for k in np.flatnonzero(always)
        ]


def _costs(solvers: Sequence[WLS], trials: Reals) -> Reals:
    """The least weighted sum of squares, as (solvers, trials, snapshots)."""
    costs = [solver.solve(trials.reshape(-1, trials.shape[2])).cost for solver in solvers]
    return np.nan_to_num(costs, nan=np.finfo(float).max).reshape(-1, *trials.shape[:2])


def _gain(gains: Reals, columns: Reals) -> float:
    """The typical gain in the snapshots that have these columns, if nearly all of them gain."""
    gains = gains[np.isfinite(columns).any(axis=1)]
    agreed = np.mean(gains > 0) >= _NEARLY_ALL
    return float(np.quantile(gains, 0.5, method="lower")) if agreed else 0.0
