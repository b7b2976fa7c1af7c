"""Zs over time: a hidden Markov chain for the state, and one for each setting.

A change costs a fixed amount of evidence, a few nats. Noise seldom pays that twice to leave and
return, and a real change that the readings show pays it at once.
"""

import numpy as np
import torch
from torch import Tensor

from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.posterior import Posterior

# The chance of a change from one sample to the next. Each chain takes the likeliest of these.
_RATES = np.array([0.003, 0.03, 0.2, 0.9])
# Loads persist, so weak evidence for a state repeats itself and must not add up. Charging each
# sample this share of the log prior holds it back.
_PRIOR_SHARE = 0.5
# A move of a restless setting is this much less likely for each step further.
_NEXT_STEP = 0.3
_HANDICAP = 2.0  # nats
_FLOOR = 1e-30


def neighbours(tried: Tensor) -> Tensor:
    """Add to each sample's states the normal one, and those of the samples next to it."""
    wider = tried.clone()
    wider[1:] |= tried[:-1]
    wider[:-1] |= tried[1:]
    wider[:, 0] = True
    return wider


def smooth(model: CIIRL, posterior: Posterior) -> tuple[Tensor, Tensor]:
    """The probabilities of the states and settings, given all the samples in their order.

    The posterior must hold messages. A sample that does not fit tells its neighbours nothing.
    """
    fits = posterior.fits[:, None]
    states = (posterior.states - (1 - _PRIOR_SHARE) * model.state_prior.log()).softmax(1)
    chains = [(states.where(fits, 1), torch.ones(2 * states.shape[1:]), model.state_prior[None])]
    priors = model.settings.priors()
    for k, setting in enumerate(model.settings.settings):
        own = model.settings.owner == k
        source = posterior.message if setting.restless else posterior.settings
        values = model.settings.values[own].cpu()
        moves = _NEXT_STEP ** (values[:, None] - values).abs() + 1e-3
        chains.append((source[:, own].where(fits, 1), moves, priors[:, own]))
    smoothed = [
        torch.from_numpy(_chain(*(part.detach().cpu().double().numpy() for part in parts)))
        for parts in chains
    ]
    like = posterior.settings
    return smoothed[0].to(like), torch.cat([like[:, :0].cpu(), *smoothed[1:]], dim=1).to(like)


def _chain(likelihood: np.ndarray, moves: np.ndarray, usuals: np.ndarray) -> np.ndarray:
    """Forward-backward over (samples, values), for the likeliest of several chains.

    A move is proposed in proportion to `moves`, and accepted by Metropolis's rule, so that the
    chain spends its time as a row of `usuals` says. Later rows must earn their place.
    """
    count = likelihood.shape[1]
    if count == 1:
        return np.ones_like(likelihood)
    likelihood = likelihood / likelihood.max(1, keepdims=True).clip(_FLOOR) + _FLOOR
    moves = moves - np.diag(moves.diagonal())
    moves = moves / moves.sum(1).max() * np.minimum(usuals[:, None] / usuals[:, :, None], 1)
    steps = (_RATES[:, None, None] * moves[:, None]).reshape(-1, count, count)
    steps = steps + np.eye(count) * (1 - steps.sum(2, keepdims=True))

    forward = np.empty((len(likelihood), len(steps), 1, count))
    totals = np.empty((len(likelihood), len(steps), 1, 1))
    belief = usuals.repeat(len(_RATES), axis=0)[:, None]
    for k, seen in enumerate(likelihood):
        belief = belief * seen
        totals[k] = belief.sum(2, keepdims=True)
        forward[k] = belief / totals[k]
        belief = forward[k] @ steps
    handicap = _HANDICAP * (np.arange(len(steps)) // len(_RATES))
    best = int((np.log(totals).sum(0).ravel() - handicap).argmax())
    result, future = forward[:, best, 0].copy(), np.ones(count)
    for k in range(len(likelihood) - 1, 0, -1):
        future = steps[best] @ (likelihood[k] * future)
        future /= future.max()
        result[k - 1] *= future
    return result / result.sum(1, keepdims=True)
