"""What a suburb's homes draw and feed, and the primary's voltage, by the half-hour."""

import numpy as np
from scipy.signal import lfilter

from gridinv.physics.arrays import Reals

HALF_HOURS = 48
CHARGER_KW = 7.0
_WANDER_PU = 0.003
_HOUR = (np.arange(HALF_HOURS) + 0.5) / 2
# Appliances: their kW, the minutes for which they run, and how often a day.
_APPLIANCES = ((2.2, 4, 4.0), (2.4, 40, 0.8), (1.8, 70, 0.6), (7.5, 8, 0.5), (1.2, 150, 0.7))


def _bump(centre: float, hours: float, hour: Reals = _HOUR) -> Reals:
    return np.exp(-0.5 * (((hour - centre + 12) % 24 - 12) / hours) ** 2)


def _wander(shape: tuple[int, ...], memory: float, rng: np.random.Generator) -> Reals:
    """An autoregressive series along the first axis, of unit variance."""
    steps = rng.normal(size=shape)
    steps[1:] *= np.sqrt(1 - memory**2)
    return lfilter([1], [1, -memory], steps, axis=0)


def generated_days(count: int, rng: np.random.Generator) -> Reals:
    """Days of demand in kW: a standing load, lights, and appliances that run by the minute."""
    hour = np.arange(1440) / 60
    awake = 0.08 + 0.7 * _bump(7.5, 1.2, hour) + 0.4 * _bump(13, 3, hour) + _bump(19, 2, hour)
    busy = rng.lognormal(0, 0.4, count)
    kw = rng.uniform(0.08, 0.3, (count, 1)) + 0.35 * busy[:, None] * awake
    for power, minutes, a_day in _APPLIANCES:
        days = np.repeat(np.arange(count), rng.poisson(a_day * busy))
        starts = rng.choice(1440, len(days), p=awake / awake.sum())
        for day, start in zip(days, starts, strict=True):
            running = start + np.arange(round(minutes * rng.uniform(0.5, 1.5)))
            kw[day, running % 1440] += power * rng.uniform(0.8, 1.2)
    return kw.reshape(count, HALF_HOURS, -1).mean(axis=2)


def demand(pool: Reals, homes: int, days: int, rng: np.random.Generator) -> tuple[Reals, Reals]:
    """Each home's kW and kvar, (half-hours, homes).

    For each day a home takes another day of `pool`, of about its own energy, up to 90 minutes
    early or late, and scaled. The pool has no reactive power, so that is generated: the large
    appliances are heaters, which draw none.
    """
    pool = pool[np.argsort(pool.sum(axis=1))]
    rank = rng.uniform(size=homes) + rng.uniform(-0.25, 0.25, (days, homes))
    chosen = ((1 - abs(1 - abs(rank))) * (len(pool) - 1)).round().astype(int)
    late = rng.integers(-3, 4, (days, 1, homes))
    kw = pool[chosen[:, None], (np.arange(HALF_HOURS)[:, None] - late) % HALF_HOURS]
    weather = rng.lognormal(0, 0.1, (days, 1, 1))
    kw = (kw * weather * rng.lognormal(0, 0.15, (days, 1, homes))).reshape(-1, homes)
    share = rng.uniform(0.15, 0.45, homes) * rng.lognormal(0, 0.35, kw.shape)
    return kw, share * 1.5 * np.tanh(kw / 1.5)


def clear_sky(days: int) -> Reals:
    """The output of solar panels with no cloud, as a share of their rating."""
    return np.tile(np.sin(np.pi * (_HOUR - 6) / 12).clip(0) ** 1.3, days)


def sunshine(days: int, rng: np.random.Generator) -> Reals:
    """The same under clouds that all of the suburb shares."""
    cloud = np.repeat(rng.normal(-1.2, 1, days), HALF_HOURS)
    cloud += _wander(cloud.shape, 0.7, rng)
    return clear_sky(days) * (1 - 0.85 / (1 + np.exp(-2 * cloud)))


def solar(sun: Reals, rated_kw: Reals, rng: np.random.Generator) -> Reals:
    """The kW that each home feeds. Each roof faces its own way, and has its own shade."""
    hour = np.resize(_HOUR, len(sun))[:, None]
    facing = 1 + rng.uniform(-0.06, 0.06, len(rated_kw)) * (hour - 12)
    shade = rng.lognormal(-0.1, 0.06, facing.shape)
    return rated_kw * (sun[:, None] * facing * shade).clip(0, 1)


def charging(days: int, cars: int, rng: np.random.Generator) -> Reals:
    """The kW of chargers that start each evening and run for one to four hours."""
    start = 24 * np.arange(days)[:, None, None] + rng.uniform(17, 22, (days, 1, cars))
    end = start + rng.uniform(1, 4, start.shape)
    edges = np.arange(days * HALF_HOURS + 1)[:, None] / 2
    return 2 * CHARGER_KW * np.diff(edges.clip(start, end), axis=1).sum(axis=0)


def primary(sun: Reals, rng: np.random.Generator) -> Reals:
    """The source in pu. It rises with the sun and sags in the evening, as its other loads do."""
    evening = np.resize(_bump(19, 2), len(sun))
    return 1 + 0.006 * sun - 0.006 * evening + _WANDER_PU * _wander(sun.shape, 0.9, rng)
