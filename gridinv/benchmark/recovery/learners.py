"""Learners of the voltages from the powers. Each has a few settings, which days left out choose."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gridinv.dipdnn import DipDNN, fit
from gridinv.physics.arrays import Reals

Predictor = Callable[[Reals], Reals]
"""From inputs to volts, a row a snapshot."""
Learner = Callable[[Reals, Reals], Predictor]
_BATCH = 128


def ridge(penalty: float, x: Reals, v: Reals) -> Predictor:
    centred = x - x.mean(axis=0)
    gram = centred.T @ centred + penalty * len(x) * np.eye(x.shape[1])
    weights = np.linalg.solve(gram, centred.T @ v)
    return lambda new: v.mean(axis=0) + (new - x.mean(axis=0)) @ weights


class _Scale:
    """To zero mean and unit spread. All columns keep their relative sizes."""

    def __init__(self, values: Reals) -> None:
        self._mean, self._spread = values.mean(axis=0), np.sqrt(values.var(axis=0).mean())

    def __call__(self, values: Reals) -> Tensor:
        return torch.from_numpy((values - self._mean) / self._spread).float()

    def undo(self, values: Tensor) -> Reals:
        return self._mean + self._spread * values.detach().double().numpy()


def plain(rate: float, decay: float, steps: int, x: Reals, v: Reals) -> Predictor:
    """One hidden layer of leaky ReLUs, twice as wide as the input."""
    of_x, of_v, width = _Scale(x), _Scale(v), 2 * x.shape[1]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = nn.Linear(x.shape[1], width), nn.LeakyReLU(0.5), nn.Linear(width, v.shape[1])
        network, batches = nn.Sequential(*layers), torch.randint(len(x), (steps, _BATCH))
    optimiser, inputs, wanted = (
        torch.optim.AdamW(network.parameters(), weight_decay=decay),
        of_x(x),
        of_v(v),
    )
    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimiser.zero_grad()
        (network(inputs[rows]) - wanted[rows]).square().mean().backward()
        optimiser.step()
    return lambda new: of_v.undo(network(of_x(new)))


def dipdnn(rate: float, penalty: float, steps: int, x: Reals, v: Reals) -> Predictor:
    """f takes the voltages to the inputs, as physics does, and its inverse gives the voltages.

    The map must be square. Inputs beyond the voltages' number, the kvar, are on both sides.
    """
    homes, of_x = v.shape[1], _Scale(x)
    alone = x.shape[1] > homes
    of_v, sign = (_Scale(v), -1) if alone else (of_x, 1)  # it starts as the identity
    inputs, network = of_x(x), DipDNN(x.shape[1], depth=1)
    states = torch.cat([sign * of_v(v), inputs[:, homes:]], dim=1)
    weights = 1.0 * (torch.arange(x.shape[1]) < homes)
    settings = {"steps": steps, "batch": _BATCH, "rate": rate, "regularisation": penalty}
    fit(network, states, inputs, weights=weights, **settings)  # type: ignore[arg-type]
    inverse = network.prepared_inverse()
    return lambda new: of_v.undo(sign * inverse(of_x(new))[:, :homes])


def settings(steps: int) -> dict[str, list[Learner]]:
    return {
        "ridge": [partial(ridge, penalty) for penalty in np.logspace(-5, 0, 11)],
        "plain": [
            partial(plain, rate, decay, steps) for rate in (1e-3, 5e-3) for decay in (0.1, 2)
        ],
        "DipDNN": [
            partial(dipdnn, rate, penalty, steps)
            for rate in (1e-3, 1e-2)
            for penalty in (1e-4, 0.1)
        ],
    }
