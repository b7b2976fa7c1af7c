"""A calibrated model with each correction of its physics forced on it: none, linear, DipDNN."""

from collections.abc import Iterator

import pandas as pd
import torch

from gridinv.benchmark.bench import Options
from gridinv.benchmark.tables import Row, Skipped
from gridinv.calibration.history import History
from gridinv.calibration.residual import candidates
from gridinv.engines.hardware import plain_torch
from gridinv.model.model import Model
from gridinv.readings.times import minutes, seconds
from gridinv.validation.recording import Recording

NOTE = (
    "The calibration is the same in each row. The error on days left out is that of blanked "
    "voltmeters within the history, by which training chooses."
)
_NAMES = {"a linear correction": "linear", "DipDNN's": "DipDNN"}


def variants(model: Model, history: pd.DataFrame, options: Options) -> Iterator[tuple[Row, Model]]:
    """The first cells of each one's row, and its model. `history` is in time order."""
    params, device, time = model.params.with_learned(residual={}), options.device, history.index
    plain = Model(params, device)
    past = History(Recording.read(plain, history, []).sound, seconds(time), minutes(time))
    with plain_torch(device), torch.inference_mode(False):
        found = candidates(params, past, options.seed, device)
    if not found:
        raise Skipped("the history is too short to learn what the physics misses.")
    yield {"correction": "none", "error on days left out, %": 100}, plain
    for name, own in found.items():
        cells: Row = {"correction": _NAMES[name], "error on days left out, %": 100 * own.error}
        yield cells, Model(params.with_learned(residual=own.tensors), device)
    yield {"correction": "as training chose"}, model
