"""Profiles sharpen the leaders' load priors, wherever the readings bear them out."""

import numpy as np

from gridinv.errors import GridError
from gridinv.inference.averaging import Average
from gridinv.inference.chain import probabilities
from gridinv.inference.scorer import Scorer, Solved, variant_of
from gridinv.inference.screening import some_rows
from gridinv.physics.arrays import Indices, Reals
from gridinv.priors.forecasts import Forecast
from gridinv.priors.rates import PROFILE_HOLDS

LEAST_TRUST = 0.2
"""A profile that holds in less than this share of a few snapshots is not tried in the others."""


def refine(scorer: Scorer, average: Average, forecast: Forecast) -> float:
    """Returns the share of the snapshots in which it holds."""
    evidence = average.evidence
    misfiled = np.array([bool(own.hypothesis.load_priors) for own in scorer.entries])
    heard = ~np.isnan(scorer.batch.values).all(1)
    rows = np.flatnonzero(
        (forecast.group >= 0) & np.isfinite(evidence) & heard & ~misfiled[scorer.leader]
    )
    if not len(rows):
        return np.nan
    few = np.unique(some_rows(rows))
    for part in [few, rows] if len(few) < len(rows) else [rows]:
        found, gain = (
            _with_forecast(scorer, average, part, forecast),
            np.full(len(evidence), -np.inf),
        )
        for own, solved in found:
            gain[own] = solved.evidence - evidence[own]
        holds = np.zeros(len(evidence), dtype=bool)
        holds[part] = _chance(gain[part], scorer.observed.in_order) > 0.5
        if (trust := float(holds[part].mean())) < LEAST_TRUST:
            return trust
    for own, (variant, batch, answer, score) in found:
        if len(kept := np.flatnonzero(holds[own])):
            average.put(
                own[kept], Solved(variant, batch.take(kept), answer.take(kept), score[kept])
            )
    return trust


def _with_forecast(
    scorer: Scorer, average: Average, rows: Indices, forecast: Forecast
) -> list[tuple[Indices, Solved]]:
    """A profile never gets a reading rejected."""
    keys = np.stack([scorer.leader, average.answer.state, forecast.group])[:, rows]
    kinds, which = np.unique(keys, axis=1, return_inverse=True)
    rejected, found = np.bincount(average.answer.rejected[0], minlength=len(scorer.rows)), []
    for k, (leader, state, group) in enumerate(kinds.T.tolist()):
        own, hypothesis = rows[which.ravel() == k], scorer.entries[leader].hypothesis.unused()
        batch, extra = scorer.readings(hypothesis, own)
        variant = variant_of(hypothesis)._replace(
            topology=scorer.topologies[state], load_priors=forecast.load_priors[group]
        )
        try:  # each update of a tracker has its forecast, so compiling pays
            answer = scorer.engines.solve(
                batch._replace(shift=forecast.shift(own)), variant, often=len(rows) == 1
            )
        except GridError:
            continue
        sound = answer.fits & (np.bincount(answer.rejected[0], minlength=len(own)) <= rejected[own])
        found.append(
            (own, Solved(variant, batch, answer, np.where(sound, answer.score + extra, -np.inf)))
        )
    return found


def _chance(gain: Reals, in_order: bool) -> Reals:
    if not in_order:
        return 1.0 * (gain > PROFILE_HOLDS.cost)
    prior = np.tile(np.log([1 - PROFILE_HOLDS.chance, PROFILE_HOLDS.chance]), (len(gain), 1))
    change = 0.5 * np.log(PROFILE_HOLDS.lasts) * (1 - np.eye(2))
    return probabilities(np.column_stack([0 * prior[:, 0], gain]), prior, change)[:, 1]
