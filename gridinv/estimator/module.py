"""The estimator as a torch module: tensors in, tensors out, with gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gridinv.ciirl.posterior import DIVERGED, Posterior
from gridinv.errors import OptionError, ReadingError
from gridinv.estimator.learned import LearnedEngine
from gridinv.estimator.outcome import CORRECTED, FAILED, SUSPECT
from gridinv.lanes.runner import Family


class Voltages(NamedTuple):
    """A row a snapshot, and a column for each of `Grid.labels`.

    Attributes:
        status: 0 for ok, 1 for corrected, 2 for suspect and 3 for failed.
    """

    vm_pu: Tensor
    va_degree: Tensor
    vm_std_pu: Tensor
    va_std_degree: Tensor
    status: Tensor


class EstimatorModule(nn.Module):
    """Make one with `Model.module`, which fixes its type and its device.

    It takes (snapshots, sensors) readings in the sensors' order and units, with NaN for a missing
    one. It makes the χ² tests and rejects gross errors, but none of the checks for frozen
    meters, wrong units and dead lines that `Model.estimate` makes.
    """

    def __init__(self, engine: LearnedEngine) -> None:
        super().__init__()
        self._engine, known = engine, engine.knowledge
        meters = engine.decoder.meters
        centre, angular = np.zeros((2, len(known.sensors)))
        centre[meters.angles], angular[meters.angles] = meters.centre, 1
        scale = np.array([sensor.scale for sensor in known.sensors])
        rows = np.stack([scale, centre, angular, known.bias, known.noise])
        self._scale, self._centre, self._angular, self._bias, self._noise = engine.tensor(rows)
        self._dead = engine.tensor(~np.tile([*known.live, np.zeros_like(known.live[0])], 2)) > 0
        self._any_dead = self._dead.any(1)

    def forward(self, readings: Tensor) -> Voltages:
        if readings.ndim != 2 or readings.shape[1] != len(self._scale) or not len(readings):
            raise ReadingError(
                f"The readings have the shape {tuple(readings.shape)}. "
                f"Give (snapshots, {len(self._scale)}): a column for each sensor."
            )
        if (
            readings.requires_grad
            and torch.is_grad_enabled()
            and not self._engine.ciirl.runner.waits
        ):
            raise OptionError(
                "There are no gradients with wait=False. Leave it out, or detach the readings."
            )
        values = readings.to(self._scale) * self._scale
        turns = ((values.detach() - self._centre) / 360).round().nan_to_num(0, 0, 0)
        scaled = (values - 360 * turns * self._angular - self._bias) / self._noise
        scaled = scaled.where(scaled.isfinite(), torch.nan)
        # What the engine builds on first use must stay fit for a later call with gradients.
        gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            posterior, status = self._infer(scaled)
            state = posterior.state.long().masked_fill(status == FAILED, len(self._dead) - 1)
            which = state.where(self._any_dead[state], -1)
            family = Family("blank", self._blanking, len(self._dead))
            parts = posterior.mean[:, : self._dead.shape[1]], posterior.spread
            for part in parts:
                self._engine.ciirl.runner(family, which, [(part, None)], (part, None))
        (vm, va), (vm_std, va_std) = (part.chunk(2, dim=1) for part in parts)
        return Voltages(vm, va, vm_std, va_std, status)

    def _infer(self, scaled: Tensor) -> tuple[Posterior, Tensor]:
        """The answers and their statuses."""
        posterior, second = self._engine.infer(scaled)
        status = torch.zeros(len(scaled), dtype=torch.long, device=scaled.device)
        if second:
            status[second.rows] = CORRECTED * second.struck.any(1)
        failed = (posterior.evidence < DIVERGED) | scaled.isnan().all(1)
        status = status.masked_fill(posterior.fits == 0, SUSPECT).masked_fill(failed, FAILED)
        if second and scaled.requires_grad and (status == CORRECTED).any():
            # A pass that a gross error made diverge would put NaN into the gradients.
            struck = torch.zeros_like(scaled, dtype=torch.bool)
            struck[second.rows] = second.struck & (status[second.rows, None] == CORRECTED)
            posterior = self._engine.infer(scaled.masked_fill(struck, torch.nan))[0]
        return posterior, status

    def _blanking(self, state: int) -> Callable[[Tensor], Tensor]:
        """Puts NaN where a state has no supply. The one after the last stands for a failure."""
        return lambda values: values.masked_fill(self._dead[state], torch.nan)
