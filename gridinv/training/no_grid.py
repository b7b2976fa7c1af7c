"""Training with no grid file: the grid is recovered from the history first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from gridinv.calibration.history import History
from gridinv.engines.hardware import one_thread
from gridinv.physics.sensors import Sensor
from gridinv.recovery import Ratings, recover
from gridinv.trained.parameters import Method, ModelParameters
from gridinv.training.learning import Progress, learn

_RECOVERED = 0.35  # of the time


@one_thread()
def learn_without_grid(
    sensors: Sequence[Sensor],
    history: History,
    nominal_v: float,
    *,
    transformers: Mapping[str, str] | None,
    ratings: Ratings,
    method: Method,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> ModelParameters:
    found = recover(
        sensors,
        history.values,
        history.seconds,
        nominal_v,
        transformers=transformers,
        ratings=ratings,
        progress=lambda done: progress(_RECOVERED * done),
    )
    params = learn(
        found.grid,
        found.sensors,
        method=method,
        seed=seed,
        device=device,
        history=replace(history, values=found.values),
        recovered=(found.uncertainty, found.stats),
        progress=lambda done: progress(_RECOVERED + (1 - _RECOVERED) * done),
    )
    return replace(params, calibration=found.calibration, notes=(*found.notes, *params.notes))
