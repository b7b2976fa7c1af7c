"""Trying other priors on the loads: what profiles expect, bursts, and loads far from the file's."""

import numpy as np
from scipy.special import expit, logit

from gridinv.engines.answer import Answer
from gridinv.inference.screening import FEWEST_JUDGED, some_rows
from gridinv.inference.search.attempts import WORTH_IT, Attempts
from gridinv.physics.arrays import Indices, Reals, set_cells
from gridinv.physics.topology import Topology
from gridinv.priors.forecasts import Forecast
from gridinv.priors.loads import LoadPrior

# −log of the chance that the file's loads are far from the true ones, and of a wild reading.
_MISFILED, _OUT_OF_RANGE = 8.0, 14.0
# Before any reading, a profile is taken to have held in so many snapshots, and failed in so many.
_HELD, _FAILED = 3.0, 1.0
# A profile that holds in less than this share of a few snapshots is not tried in the others.
_LEAST_TRUST = 0.2
_ROUNDS = 30
# One snapshot in so many fails its tests by chance.
_BY_CHANCE = 500
# In a burst, a value is off by this many times its usual doubt.
_BURST = 4.0


def try_misfiled(at: Attempts, load_priors: tuple[LoadPrior, ...], counts_as: int) -> None:
    """The file's loads give way to flows that agree with each other.

    Flows beyond all range, or with some still rejected, are trusted only if most snapshots have
    them, so that the file is at fault. `counts_as` is the model's regime to record for the answer.
    """
    best, wild = at.best, at.aside.wild
    beyond = np.zeros_like(at.dead) if wild is None else ~np.isnan(wild)
    rows, sensors = set_cells(best.rejected | beyond)
    flows = np.bincount(rows[at.sensing.quiet_below[sensors] > 0], minlength=len(beyond))
    rows = np.flatnonzero((flows > 1) | (at.read & ~best.answer.fits))
    if len(rows) < len(at.rows) // _BY_CHANCE and not beyond.any():
        return

    priors = (
        [(own,) for own in load_priors] if at.engines.is_classical(load_priors) else [load_priors]
    )

    def attempt(own: Indices, state: Topology, prior: Reals, cost: float) -> None:
        batch = at.batch.take(own)
        values = batch.values if wild is None else np.fmax(batch.values, wild[own])
        batch = batch._replace(values=values, minute=None)
        for found in filter(None, (at.estimate(own, state, some, batch) for some in priors)):
            answer, score = found[0], found[1] + _OUT_OF_RANGE * beyond[own].sum(1) + prior - cost
            answer.load_prior[:] = counts_as
            gain = np.where(answer.fits, best.gain(own, answer, score), -np.inf)
            best.offer(own, state, answer, score, prior, gain)
            at.misfiled[own] |= gain > 0

    for part in (np.unique(some_rows(rows)), rows):
        for own, state in at.by_state(part[at.fresh("misfiled", part)]):
            attempt(own, state, best.prior[own], _MISFILED)
        if not len(part) or at.misfiled[part].mean() < WORTH_IT:
            break
    if at.misfiled.mean() > 0.5:  # so the moves that the filed loads called for may be wrong too
        rest = np.flatnonzero(at.read & (~at.misfiled | (best.answer.state > 0)))
        if len(rest):
            attempt(rest, at.sensing.normal, np.zeros(len(rest)), 0)
    usual = len(at.rows) >= FEWEST_JUDGED and at.misfiled.mean() > 0.5
    if not usual and any(load.power for load in at.params.grid.loads):
        best.answer.fits[at.misfiled & (beyond | best.rejected).any(1)] = False


def try_bursts(at: Attempts) -> None:
    """A load strays from its mean in bursts, so doubts are widened before a meter is blamed."""
    if (doubt := at.batch.added_std) is None:
        return
    best = at.best
    for own, state in at.by_state(np.flatnonzero(at.faulty & doubt.any(1))):
        batch = at.batch.take(own)._replace(added_std=_BURST * doubt[own], minute=None)
        if found := at.estimate(own, state, batch=batch):
            answer, sound = found[0], found[0].fits.copy()
            sound[answer.rejected[0]] = False
            gain = np.where(sound, np.inf, -np.inf)
            best.offer(own, state, answer, best.score[own], best.prior[own], gain, True)


def try_forecast(at: Attempts, forecast: Forecast) -> float:
    """Use it where the readings bear it out. Returns the share of snapshots in which it holds."""
    rows = np.flatnonzero((forecast.group >= 0) & at.best.answer.solved & at.read & ~at.misfiled)
    if not len(rows):
        return np.nan
    few = np.unique(some_rows(rows))
    tried = _with_forecast(at, few, forecast)
    if len(few) < len(rows) and _trust([own[-1] for own in tried]) >= _LEAST_TRUST:
        smoothed = at.batch.minute is not None
        rest = _with_forecast(at, rows if smoothed else np.setdiff1d(rows, few), forecast)
        tried = rest if smoothed else tried + rest
    trust = _trust([own[-1] for own in tried])
    for own, state, answer, score, gain in tried if trust >= _LEAST_TRUST else ():
        answer.load_prior[:] = at.best.answer.load_prior[own]
        at.best.offer(own, state, answer, score, at.best.prior[own], gain + logit(trust), True)
    return trust


def _with_forecast(
    at: Attempts, rows: Indices, forecast: Forecast
) -> list[tuple[Indices, Topology, Answer, Reals, Reals]]:
    """Answers with their scores and gains. A profile never gets a reading rejected."""
    tried, best = [], at.best
    for alike, state in at.by_state(rows):
        for k in np.unique(forecast.group[alike]):
            own = alike[forecast.group[alike] == k]
            batch = at.batch.take(own)._replace(shift=forecast.shift(own))
            if found := at.estimate(own, state, forecast.load_priors[k], batch):
                answer, score = found[0], found[1] + best.prior[own]
                sound = answer.fits.copy()
                sound[answer.rejected[0][~best.rejected[own][answer.rejected]]] = False
                gain = best.gain(own, answer, score)
                tried.append((own, state, answer, score, np.where(sound, gain, -np.inf)))
    return tried


def _trust(gains: list[Reals]) -> float:
    """The likeliest share of snapshots in which a hypothesis with these log Bayes factors holds."""
    gain, trust = np.concatenate([np.zeros(0), *gains]), _HELD / (_HELD + _FAILED)
    for _ in range(_ROUNDS):
        trust = (expit(gain + logit(trust)).sum() + _HELD) / (len(gain) + _HELD + _FAILED)
    return trust
