"""Training with no grid file: the grid is recovered from the history first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from gridinv.calibration.history import History
from gridinv.engines.hardware import one_thread
from gridinv.physics.sensors import Sensor
from gridinv.priors.tolerances import Tolerances, Uncertainty
from gridinv.recovery import Ratings, recover
from gridinv.trained.parameters import Method, ModelParameters
from gridinv.training.learning import Progress, learn

_RECOVERED = 0.3  # of the time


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
    tolerances: Tolerances,
    progress: Progress,
) -> ModelParameters:
    """The usual calibration then learns the meters and the loads, and leaves the impedances."""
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
        tolerances=replace(tolerances, resistance=0, reactance=0, length=0, ratio=0),
        history=history,
        progress=lambda done: progress(_RECOVERED + (1 - _RECOVERED) * done),
    )
    corrections = (*found.corrections, *params.calibration.corrections)
    calibration = replace(params.calibration, corrections=corrections)
    params = replace(params, calibration=calibration, notes=(*found.notes, *params.notes))
    return params.with_priors(uncertainty=_together(found.uncertainty, params))


def _together(impedances: Uncertainty, params: ModelParameters) -> Uncertainty:
    """With what the calibration left open of the meters' gains and the sources' unbalance."""
    factor, others = impedances.factor.copy(), params.priors.uncertainty
    factor.resize(params.stamps.places.size + len(params.sensors), factor.shape[1])
    factor = factor if others is None else sparse.hstack([factor, others.factor], format="csr")
    return Uncertainty(factor, np.zeros((factor.shape[1], 0)))
