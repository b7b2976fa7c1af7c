"""Plant that the grid file does not list, from the net power at customers' meters.

Two things give it away. Demand alone never feeds power in. And solar follows the clouds, which the
customers that do feed in show for everybody: a customer whose power falls on sunny days, against
the same hour of dull ones, has solar even if it never exports.

Demand has a floor and a long tail of bursts, so the plant's size is the slope of a low quantile of
the net power against the sunshine.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from scipy.special import expit

from gridinv.physics.arrays import Indices, Reals
from gridinv.priors import rates
from gridinv.trained.parameters import ModelParameters

_DAY_S, _ROWS_A_DAY = 86_400, 48  # the second, where the rows have no times
# Power is fed in if two readings in a row are so many σ below zero.
_CLEARLY = 4.0
# The share of days on which a sound meter with no plant seems to, and of plant that never does.
_FALSE_EXPORT, _NEVER_EXPORTS = 0.002, 0.2
# Demand follows the sunshine too, by about this share of its mean.
_WEATHER = 0.25
_DARK = 0.1  # of the peak, all day
_QUANTILE, _PEAK = 0.2, 0.995
# The independent readings of a customer's demand in a day.
_SAMPLES_A_DAY = 4


class Plant(NamedTuple):
    """Behind one meter of power.

    Attributes:
        size, std_dev: Its greatest output, in MW.
        output: In each row of the history, as a share of that, had it always been there. None
            unless it is solar.
        since: The first row in which it is.
    """

    sensor: int
    probability: float
    size: float
    std_dev: float
    output: Reals | None
    since: int


def unlisted_plant(
    params: ModelParameters, values: Reals, seconds: Reals | None, sensors: Indices, listed: float
) -> list[Plant]:
    """What has a probability of `listed` or more, behind some of the `sensors`."""
    own = [k for k in sensors.tolist() if _reads_only_demand(params, k)]
    own = [k for k in own if np.isfinite(values[:, k]).sum() > _ROWS_A_DAY]
    if not own:
        return []
    power, rows = values[:, own], np.arange(len(values))
    at = rows * _DAY_S / _ROWS_A_DAY if seconds is None else seconds - seconds[0]
    day, hour = pd.factorize(at // _DAY_S)[0], at % _DAY_S / 3600
    below = power < -_CLEARLY * params.stats.noise[own]
    exports = below & np.roll(below, 1, axis=0)
    days = (pd.DataFrame(np.isfinite(power)).groupby(day).any()).sum().to_numpy()
    exporting = pd.DataFrame(exports).groupby(day).any().sum().to_numpy()
    evidence = np.where(
        exporting > 0,
        -np.log(days) - scipy.stats.binom.logpmf(exporting, days, _FALSE_EXPORT),
        np.log(_NEVER_EXPORTS),
    )
    by_day = np.abs(np.exp(2j * np.pi * hour / 24) @ exports) > 0.5 * exports.sum(0)
    by_day &= seconds is not None
    sun = _sunshine(power[:, by_day], day, hour) if by_day.any() else None
    if sun is not None:
        evidence += np.where(exporting > 0, 0, _follows_clouds(power, sun, day, hour))
    chance, found = expit(evidence - rates.UNLISTED_PLANT.cost), []
    for k in np.flatnonzero(chance >= listed).tolist():
        output = sun if by_day[k] or not exporting[k] else None
        found.append(Plant(own[k], float(chance[k]), *_sized(power[:, k], output, day)))
    return found


def _reads_only_demand(params: ModelParameters, sensor: int) -> bool:
    loads, view = params.grid.loads, params.views[sensor]
    own = [loads[k] for k, _ in view.loads]
    demand = all(one.role == "demand" and one.sign > 0 and one.power.real >= 0 for one in own)
    beside = (one for one in loads if one.role != "demand" and one.port[0] == own[0].port[0])
    real = params.sensors[sensor].quantity.part == "real"
    return real and bool(own) and demand and not any(beside)


def _sunshine(power: Reals, day: Indices, hour: Reals) -> Reals:
    """The output of solar panels, as a share of its peak, from customers that feed in by day.

    A day on which they show none may be dark, or from before they had panels. The fewer they are,
    the more of the usual sunshine it is given.
    """
    floor = pd.DataFrame(power).where(power > 0).quantile(_QUANTILE).fillna(0).to_numpy()
    fed = pd.DataFrame(floor - power).clip(lower=0)
    shares = fed / fed.quantile(_PEAK)
    sun = shares.quantile(1 - _QUANTILE, axis=1).fillna(0)
    sun = (sun / max(sun.quantile(_PEAK), 1e-12)).clip(upper=1)
    shown = sun.groupby(day).transform("max") > _DARK
    usual = sun.where(shown).groupby(hour.round()).transform("mean").fillna(0)
    return np.asarray(sun.where(shown, usual / (1 + np.sqrt(power.shape[1]) / 2)))


def _follows_clouds(power: Reals, sun: Reals, day: Indices, hour: Reals) -> Reals:
    """The log Bayes factor for solar, from each day's departure from the usual at each hour."""
    slot = hour.round().astype(int)
    unusual = pd.DataFrame(np.column_stack([sun, power]))
    unusual = (unusual - unusual.groupby(slot).transform("mean")).to_numpy()
    cloud = unusual[:, :1] * np.isfinite(power)
    change, squares = np.nan_to_num(unusual[:, 1:]), (cloud**2).sum(0) + 1e-12
    size = -(cloud * change).sum(0) / squares
    daily = pd.DataFrame(cloud * (change + size * cloud)).groupby(day).sum().to_numpy()
    usual = np.abs(np.nanmean(power, axis=0)) + 1e-12
    spread = np.sqrt((daily**2).sum(0) / squares**2 + (_WEATHER * usual) ** 2)
    sizes = usual * np.linspace(0.5, 4, 8)[:, None]  # of plant that a customer's demand can hide
    freedom = max(len(daily) - 1, 1) / 2
    density = scipy.stats.t.pdf((size - sizes) / spread, freedom).mean(0)
    return np.log(density / scipy.stats.t.pdf(size / spread, freedom) + 1e-300)


def _loss(residuals: Reals) -> Reals:
    """That of a quantile regression."""
    return residuals * (_QUANTILE - (residuals < 0))


def _sized(power: Reals, sun: Reals | None, day: Indices) -> tuple[float, float, Reals | None, int]:
    """The last four fields of `Plant`."""
    if sun is None:
        return -float(np.nanquantile(power, 1 - _PEAK)), np.nan, None, 0
    rows: Indices = np.flatnonzero(np.isfinite(power))
    p, s = power[rows], sun[rows]
    floor = np.quantile(p[s <= np.quantile(s, 0.4)], _QUANTILE)
    sizes, start = (floor - p.min()) * np.linspace(0.02, 1.5, 75), 0
    losses = _loss(p - floor + sizes[:, None] * s) - _loss(p - floor)
    tails = losses[:, ::-1].cumsum(1)[:, ::-1]  # if the plant is there from each row on
    best, later = np.unravel_index(tails.argmin(), tails.shape)
    scale = (_loss(p - floor).sum() + tails[best, later]) / len(p) + 1e-300
    nats = _SAMPLES_A_DAY * len(np.unique(day[rows])) / len(p) / scale
    if (tails[:, 0].min() - tails[best, later]) * nats > rates.DATED_CHANGE.cost:
        start = int(later)
    weights = np.exp(-(tails[:, start] - tails[:, start].min()) * nats)
    size = np.average(sizes, weights=weights)
    spread = np.sqrt(np.average((sizes - size) ** 2, weights=weights))
    return float(size), float(spread), sun, int(rows[start]) if start else 0
