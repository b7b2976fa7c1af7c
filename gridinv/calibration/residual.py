"""DipDNN on the recordings: learning what the calibrated physics still misses.

The model estimates the history, and each snapshot leaves a residual e. With c the modes that the
physics predicts, the modes as they are read c + e @ axes. A DipDNN learns the map between the two,
as it does on simulated snapshots. A linear regression of e on c is its rival. Either is kept only
if it predicts blanked voltmeters better on days that it was not fitted to.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from gridinv.calibration.fit import Fit
from gridinv.calibration.history import History
from gridinv.decoder.linear import nuisance
from gridinv.decoder.residual import REACH, residual_tensors
from gridinv.dipdnn import DipDNN, fit
from gridinv.engines.answer import Batch
from gridinv.engines.learned import LearnedEngine
from gridinv.inference.estimate import Estimate, meters_of
from gridinv.inference.screening import Screened
from gridinv.inference.statuses import SUSPECT
from gridinv.inference.step import Estimator
from gridinv.physics.arrays import Flags, Reals
from gridinv.priors.tolerances import Tolerances, Uncertainty
from gridinv.results.expected import expected_readings
from gridinv.trained.parameters import ModelParameters

_MODES, _DEPTH, _STEPS = 16, 4, 400
# A mode must be this many times its noise, or the residuals would follow that noise and not it.
_CLEAR = 4.0
_RIDGES = (0.02, 0.2, 2.0, 20.0)  # as a share of the snapshots
# The residuals are given this spread beside the modes, so that the map is near the identity.
_DISPLACEMENT = 0.3
_GAIN = 0.02  # the share of the error on the days left out that a correction must remove
# So many snapshots are blanked, in so many ways. A voltmeter that is further off is at fault.
_TESTED, _FOLDS, _FAR_PU = 150, 6, 0.02
_DAY_S, _LEFT_OUT, _FEWEST = 86_400, 3, 64


class Candidate(NamedTuple):
    """A correction fitted to all the history, and its error on days left out, over that of none."""

    tensors: dict[str, Tensor]
    error: float


def leaves_a_misfit(fit: Fit) -> bool:
    """Whether enough of the voltmeters' noise is persistent for a correction to gain anything."""
    main = fit.segments[0]
    own = (fit.params.voltmeters & ~fit.foreign)[main.inputs.checks]
    return bool(main.persistent[own].sum() > 2 * _GAIN * (main.spreads.noise[own] ** 2).sum())


def with_residual(
    params: ModelParameters, history: History, seed: int, device: torch.device
) -> ModelParameters:
    """`history` has the meters' faults undone."""
    found = candidates(params, history, seed, device)
    if not found:
        return params
    best = min(found, key=lambda name: found[name].error)
    kept = found[best].error <= 1 - _GAIN
    errors = " and ".join(
        f"{own.error:.2f} times as large with {name}" for name, own in found.items()
    )
    note = (
        f"The error at blanked voltmeters, in a part of the history that was left out, is {errors} "
        f"of what the physics misses. The model uses {best if kept else 'neither'}."
    )
    return replace(
        params.with_learned(residual=found[best].tensors if kept else {}),
        notes=(*params.notes, note),
    )


def candidates(
    params: ModelParameters, history: History, seed: int, device: torch.device
) -> dict[str, Candidate]:
    """By name. There are none if the history is too short, or has no voltmeter."""
    rows = history.some_rows()
    estimator, values = Estimator(params, device), history.values[rows]
    engine, estimate = estimator.engines.trained, estimator.solve(Batch(values), Screened(values))
    assert isinstance(engine, LearnedEngine)
    sound = (estimate.status < SUSPECT) & (estimate.answer.state < len(params.priors.domains))
    state = int(np.bincount(estimate.answer.state[sound], minlength=1).argmax())
    own = np.flatnonzero(sound & (estimate.answer.state == state))
    e = (
        meters_of(params, 0).unwrap(values[own]) - expected_readings(estimate, own)
    ) / params.stats.noise
    used = estimate.used(own) & ~np.isnan(e)
    voltmeters = np.array([sensor.quantity.is_voltmeter for sensor in params.sensors])
    out = _left_out(len(own), None if history.seconds is None else history.seconds[rows[own]])
    if min(out.sum(), (~out).sum()) < _FEWEST or not used[out][:, voltmeters].any():
        return {}

    decoder, y = engine.decoder.state(state), estimate.y[own].astype(float)
    into = _modes(y, decoder.average_readings[1])
    start, e = -y.mean(0) @ into, np.where(used, e, 0)
    c, lift = (y @ into + start).clip(-REACH, REACH), _lift(params, engine, state, voltmeters)
    in_pu, found = params.stats.noise * voltmeters * used[out], {}
    test = values[own[out]][:: 1 + out.sum() // _TESTED]
    uncorrected = _blanked_error(params, test)

    def tensors(network: DipDNN, rows: Flags, ridge: float) -> dict[str, Tensor]:
        by_feature = _regress(_features(network, c[rows]), e[rows], used[rows], ridge)
        maps = (into, start, by_feature, by_feature @ lift)
        return residual_tensors(state, network, *map(torch.from_numpy, maps))

    for name, deep in (("a linear correction", False), ("DipDNN's", True)):
        network = _network(c[~out], e[~out], used[~out], deep, seed)
        features, errors = _features(network, c), {}
        for ridge in _RIDGES:
            left = e[out] - features[out] @ _regress(features[~out], e[~out], used[~out], ridge)
            errors[ridge] = np.linalg.norm(left * in_pu)
        ridge = min(errors, key=errors.__getitem__)
        error = _blanked_error(params.with_learned(residual=tensors(network, ~out, ridge)), test)
        whole = tensors(_network(c, e, used, deep, seed), out | ~out, ridge)
        found[name] = Candidate(whole, error / uncorrected)
    return found


def _blanked_error(params: ModelParameters, values: Reals) -> float:
    """Of the voltmeters, with a few of their buses blanked at a time."""
    buses = [str(params.grid.nodes[view.node].bus) for view in params.views]
    site = np.unique(np.where(params.voltmeters, buses, ""), return_inverse=True)[1]
    folds = min(max(site.max(), 2), _FOLDS)
    blank = params.voltmeters & (site % folds == np.arange(folds).repeat(len(values))[:, None])
    values = np.tile(values, (folds, 1))
    kept = np.where(blank, np.nan, values)
    answer = LearnedEngine(params, torch.float32, torch.device("cpu"), dense=False).solve(
        Batch(kept)
    )
    estimate = Estimate.of_answer(params, kept, answer)
    rows = np.flatnonzero(answer.solved)
    off = np.abs(values[rows] - expected_readings(estimate, rows))[blank[rows]]
    return float(np.sqrt(np.nanmean(off.clip(max=_FAR_PU) ** 2)))


def _left_out(count: int, seconds: Reals | None) -> Flags:
    """Every third day, or the last day of two. Of a single day, the last third."""
    days = np.zeros(count) if seconds is None else seconds // _DAY_S
    day = np.unique(days, return_inverse=True)[1]
    if not day.any():
        return np.arange(count) >= count - count // _LEFT_OUT
    return day % _LEFT_OUT == min(day.max(), _LEFT_OUT - 1)


def _modes(y: Reals, slope: Reals) -> Reals:
    """From the inputs to the main directions in which the readings move, each of unit spread."""
    readings = (y - y.mean(0)) @ slope
    scale = 1 / np.sqrt(readings.var(0) + 1)
    _, sizes, axes = linalg.svd(readings * scale / np.sqrt(len(y)), full_matrices=False)
    clear = sizes / np.linalg.norm(axes * scale, axis=1)
    kept = np.flatnonzero((clear > _CLEAR) | (clear >= np.sort(clear)[-2:][0]))[:_MODES]
    return slope * scale @ axes[kept].T / sizes[kept].clip(min=1e-3 * sizes[0] + 1e-12)


def _lift(params: ModelParameters, engine: LearnedEngine, state: int, voltmeters: Flags) -> Reals:
    """From what the voltmeters read to the voltages, as errors of the grid would spread it."""
    decoder, usual = (
        engine.decoder.state(state),
        max(params.priors.loads, key=lambda own: own.weight),
    )
    errors = Uncertainty.of(params.grid, len(voltmeters), Tolerances(unbalance=0), False)
    near = decoder.near(decoder.centre)
    effect = nuisance(params.with_priors(uncertainty=errors), near, usual, len(voltmeters))
    seen = effect.readings * voltmeters
    return linalg.solve(seen.T @ seen + np.eye(len(voltmeters)), seen.T @ effect.voltages)


def _features(network: DipDNN, c: Reals) -> Reals:
    bend = network.inverse(torch.from_numpy(c)).numpy() - c
    return np.column_stack([np.ones(len(c)), c, bend])


def _regress(features: Reals, e: Reals, used: Flags, ridge: float) -> Reals:
    """Ridge regression, for each sensor on the rows that it has."""
    weights = np.zeros((features.shape[1], e.shape[1]))
    penalty = ridge * len(e) * np.diag(np.square(features).mean(0) + 1e-12)
    penalty[0, 0] = _RIDGES[0] * len(e)
    for k in np.flatnonzero(used.any(0)):
        own = features[used[:, k]]
        weights[:, k] = np.linalg.solve(own.T @ own + penalty, own.T @ e[used[:, k], k])
    return weights


def _network(c: Reals, e: Reals, used: Flags, deep: bool, seed: int) -> DipDNN:
    """It is the identity unless `deep`."""
    network = DipDNN(c.shape[1], _DEPTH, seed=seed)
    if deep:  # it follows the directions in which e bends most with the modes
        curved = np.column_stack([np.ones(len(c)), c, c**2, np.abs(c)])
        axes = linalg.svd(curved @ _regress(curved, e, used, _RIDGES[0]), full_matrices=False)[2][
            : c.shape[1]
        ]
        moved = e @ axes.T
        pairs = c + _DISPLACEMENT * moved / (moved.std(0) + 1e-12), c
        fit(network.float(), *map(torch.from_numpy, pairs), steps=_STEPS, seed=seed)
    return network.double().requires_grad_(False)
