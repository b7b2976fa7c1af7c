"""Profiles as priors: what is expected of each load at each time, and how far that may be off.

A forecast moves the prior's mean in every snapshot. Its spread grows with the forecast, so the
times are put into a few groups that are alike, each with priors from a good forecast to a poor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals, complex_of
from gridinv.physics.grid import Grid, Profile
from gridinv.priors.loads import LoadPrior, broad_load_prior, full_power, load_sizes

Expected = Callable[[pd.DatetimeIndex], Phasors]
"""Each load's P + jQ at some times, (times, loads). It is NaN where nothing is known."""

_GROUPS, _ROUNDS, _SHAPES = 4, 12, 2
# Each load's own error and that which all share, as shares of the forecast. The first serves wls.
_GRADES = {"fair": (0.25, 0.4), "good": (0.08, 0.12), "poor": (0.6, 0.8)}
# A load errs by this share of its usual size even when next to nothing is expected of it,
_FLOOR = 0.15
# and its reactive power by this share of its error besides.
_REACTIVE = 0.3
# Reactive power that is not forecast follows the demand, between these shares of the filed one.
_DEMAND = 0.3, 1.0
# Solar plant with no profile: the share of its rating every two hours, under an average sky.
_SUN = np.array([0, 0, 0, 0.03, 0.2, 0.42, 0.52, 0.48, 0.3, 0.1, 0.01, 0])
_ANY_SUN = Profile("", 7200, _SUN, _SUN)
A_YEAR = pd.date_range("2025-01-01", periods=400, freq="1313min")


@dataclass(frozen=True)
class Forecast:
    """For a batch of snapshots.

    Attributes:
        name: What the user knows it as, or "" if the user need not hear of it.
        group: Each snapshot's, or −1 if there is no forecast for it.
        load_priors: Those of each group.
        shift: Gives what some snapshots of one group add to the means of its load priors.
    """

    name: str
    group: Indices
    load_priors: Sequence[tuple[LoadPrior, ...]]
    shift: Callable[[Indices], Reals]

    def after(self, count: int) -> "Forecast":
        """The same behind so many snapshots that have none."""
        group = np.append(np.full(count, -1), self.group)
        return Forecast(self.name, group, self.load_priors, lambda rows: self.shift(rows - count))


@dataclass(frozen=True, eq=False)
class Pattern:
    """How the loads moved with the time of day and week in a history.

    Attributes:
        table: What to add to the load prior's mean at each whole hour, (2, 24, inputs): on working
            days and at the weekend.
        load_prior: The prior about that.
    """

    table: Reals
    load_prior: LoadPrior

    def __call__(self, seconds: Reals, wanted: Flags) -> Forecast:
        weekend, hour = week_time(seconds)
        between, before = np.modf(hour)

        def shift(rows: Indices) -> Reals:
            early, late = (
                self.table[weekend[rows], (before[rows].astype(int) + k) % 24] for k in (0, 1)
            )
            return early + between[rows, None] * (late - early)

        return Forecast("", np.where(wanted, 0, -1), [(self.load_prior,)], shift)


def week_time(seconds: Reals) -> tuple[Indices, Reals]:
    """For seconds from 1970: 1 at the weekend and otherwise 0, and the hour of the day."""
    days, rest = np.divmod(seconds, 86_400)
    return ((days + 3) % 7 >= 5).astype(int), rest / 3600


class _Power(NamedTuple):
    """(times, loads), zero for a load that has no forecast."""

    power: Phasors
    known: Flags


class Forecaster:
    """Gives the `Forecast` of any times.

    Args:
        typical: Times that show the forecast's whole range.
    """

    def __init__(
        self, name: str, grid: Grid, expected: Expected, typical: pd.DatetimeIndex = A_YEAR
    ) -> None:
        self._name, self._grid, self._expected = name, grid, expected
        self._size, self._filed = load_sizes(grid), full_power(grid)
        given = expected(typical)
        self._loads, self._guessed = ~np.isnan(given.real).all(0), np.isnan(given.imag).all(0)
        self._usual = np.nansum(given.real, 0) / (~np.isnan(given.real)).sum(0).clip(min=1)
        power, known = self._completed(given)
        power = power[known] if known.any() else power
        group = _clusters(self._features(power))
        self._means = np.array([power[group == k].mean(0) for k in np.unique(group)])
        floor = _FLOOR * _rms(power)
        self._load_priors = [self._grades(power[group == k], floor) for k in np.unique(group)]

    def __call__(self, time: pd.DatetimeIndex) -> Forecast:
        power, known = self._completed(self._expected(time))
        group = _nearest(self._features(power), self._features(self._means))

        def shift(rows: Indices) -> Reals:
            off, at = power[rows] - self._means[group[rows]], self._grid.layout
            return np.pad(np.hstack([off.real, off.imag]), ((0, 0), (0, at.size - at.q.stop)))

        return Forecast(self._name, np.where(known, group, -1), self._load_priors, shift)

    def _completed(self, given: Phasors) -> _Power:
        """With its average in a load's gaps, and a guess where only P is given."""
        known = (~np.isnan(given.real)).sum(1) > self._loads.sum() / 2
        p, filed = np.where(np.isnan(given.real), self._usual, given.real), self._filed
        share = np.divide(p, filed.real, out=np.zeros_like(p), where=filed.real != 0)
        share = np.where(
            filed.real > 0, share.clip(np.minimum(_DEMAND[0], abs(share)), _DEMAND[1]), share
        )
        q = np.where(np.isnan(given.imag), share * filed.imag, given.imag)
        return _Power((p + 1j * q) * self._loads, known)

    def _features(self, power: Phasors) -> Reals:
        return power.real / np.sqrt(self._size)

    def _grades(self, power: Phasors, floor: Reals) -> tuple[LoadPrior, ...]:
        """The load priors of one group. The loads with no forecast keep the prior of any day."""
        grid, others, mean = self._grid, broad_load_prior(self._grid), power.mean(0)
        at, size = grid.layout, _rms(power)
        kept = np.ones(at.size)
        kept[: at.q.stop] = np.tile(~self._loads, 2)
        centre = others.mean * kept
        centre[: at.q.stop] += np.concatenate([mean.real, mean.imag])
        kinds = np.array([own.role + own.technology for own in grid.loads])
        left = np.linalg.svd(self._features(power - mean), full_matrices=False)[0]
        shared = [
            *(mean * (kinds == kind) for kind in np.unique(kinds[self._loads])),
            *(left[:, :_SHAPES].T @ (power - mean) / np.sqrt(len(power))),
            1j * _REACTIVE * size,
        ]
        guess = (
            1j
            * self._filed.imag
            * self._guessed
            * self._loads
            * np.sqrt((size / self._size).clip(max=1))
        )
        along = np.exp(1j * np.angle(mean)) * size
        load_priors = []
        for name, (own, common) in _GRADES.items():
            alone = (
                own * along,
                own * floor,
                1j * np.hypot(own * _REACTIVE * (size + floor), 0.15 * abs(guess)),
            )
            together = np.transpose([*(common * np.array(shared)), 0.25 * guess])
            loads = sparse.hstack([sparse.csr_array(together), *map(sparse.diags_array, alone)])
            rest = sparse.csr_array((at.size - at.q.stop, loads.shape[1]))
            parts = sparse.vstack([loads.real, loads.imag, rest]), others.factor * kept[:, None]
            factor = sparse.csc_array(sparse.hstack(parts))
            factor = sparse.csr_array(factor[:, abs(factor).sum(axis=0) > 0])
            load_priors.append(LoadPrior(f"{name} forecast", centre, factor, 1.0))
        return tuple(load_priors)


def own_profiles(grid: Grid) -> Expected | None:
    """What the grid's own profiles expect, and daylight of solar plant that has none."""
    profiles = [*grid.profiles, _ANY_SUN]
    names = {own.name: k for k, own in enumerate(profiles)}
    which = np.array(
        [
            names[own.profile] if own.profile or own.technology == "solar" else -1
            for own in grid.loads
        ]
    )
    if (which < 0).all():
        return None
    base = np.where(which == names[""], full_power(grid), [own.base for own in grid.loads])

    def expected(time: pd.DatetimeIndex) -> Phasors:
        multiples = np.full((2, len(time), len(profiles) + 1), np.nan)
        for k in np.unique(which[which >= 0]):
            multiples[:, :, k] = profiles[k].at(time)
        return complex_of(base.real * multiples[0][:, which], base.imag * multiples[1][:, which])

    return expected


def overruled(grid: Grid, given: Expected, coarse: bool) -> Expected:
    """The user's profiles, and the grid's own for the loads that those leave out.

    With `coarse`, the user's give only the level, and the grid's own their shape about it.
    """
    own = own_profiles(grid)
    if own is None:
        return given
    usual = own(A_YEAR).real.mean(0)

    def expected(time: pd.DatetimeIndex) -> Phasors:
        first, second = given(time), own(time)
        if coarse:
            shape = np.divide(second.real, usual, out=np.ones(second.shape), where=abs(usual) > 0)
            first = complex_of(first.real * shape, first.imag * shape)
        return np.where(np.isnan(first.real), second, first)

    return expected


def _rms(power: Phasors) -> Reals:
    return np.sqrt((np.abs(power) ** 2).mean(0))


def _nearest(points: Reals, centres: Reals) -> Indices:
    return ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)


def _clusters(points: Reals) -> Indices:
    """By k-means, from equal shares in the order of the total."""
    group = points.sum(1).argsort(kind="stable").argsort() * _GROUPS // len(points)
    for _ in range(_ROUNDS):
        group = _nearest(points, np.array([points[group == k].mean(0) for k in np.unique(group)]))
    return group
