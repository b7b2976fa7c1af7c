"""The estimator as a torch module: tensors in, tensors out, with gradients."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from gridinv.bad_data import most_rejected
from gridinv.ciirl.posterior import DIVERGED, Posterior
from gridinv.engines.answer import Batch
from gridinv.engines.hardware import plain_torch
from gridinv.engines.learned import LearnedEngine
from gridinv.engines.variants import TRAINED, Variant, varied
from gridinv.errors import OptionError, ReadingError
from gridinv.inference.posterior import Component
from gridinv.inference.screening import DEAD_PU, possible_range
from gridinv.inference.statuses import FAILED, SUSPECT, Cause, judge, status_of, too_many
from gridinv.inference.step import Context, Estimator
from gridinv.jit import Family
from gridinv.physics.arrays import Indices

_BUILT = "_estimator", "_variants"
_HUGE = 1e20  # float32 can still divide this by any noise
_WIDENED = 1.002  # an error bar that the search has changed, and not only its rounding


class Voltages(NamedTuple):
    """A row a snapshot, and a column for each of `Grid.labels`.

    Attributes:
        status_code: 3 for ok, 2 for corrected, 1 for suspect and 0 for failed.
        rejected: Whether each reading was left out, (snapshots, sensors).
    """

    vm_pu: Tensor
    va_degree: Tensor
    vm_std_pu: Tensor
    va_std_degree: Tensor
    status_code: Tensor
    rejected: Tensor


class EstimatorModule(nn.Module):
    """Make one with `Model.module`, which fixes its type and its device.

    It takes (snapshots, sensors) readings in the sensors' order and units, with NaN for a missing
    one. Each snapshot is judged by itself, as by `Model.estimate_one`. Its gradient is that
    under the hypothesis that leads. With wait=False there is no search beyond the trained
    topologies, and a snapshot with a dead voltmeter is suspect.
    """

    def __init__(self, engine: LearnedEngine) -> None:
        super().__init__()
        self._engine, params = engine, engine.params
        meters = engine.decoder.meters
        centre, angular = np.zeros((2, len(params.sensors)))
        centre[meters.angles], angular[meters.angles] = meters.centre, 1
        source, scale = params.recorded_as
        self._source, self._untimely = None, None
        if params.calibration.wiring:
            self._source = engine.tensor(source).long()
            self._untimely = engine.tensor(params.calibration.wiring.out_of_step) > 0
        rows = np.stack([scale, centre, angular, params.stats.bias, params.stats.noise])
        self._scale, self._centre, self._angular, self._bias, self._noise = engine.tensor(rows)
        self._low, self._high = engine.tensor(np.clip(possible_range(params), -_HUGE, _HUGE))
        self._has_angles = bool(len(meters.angles))
        self._dead = engine.tensor(~np.tile([*params.live, np.zeros_like(params.live[0])], 2)) > 0
        self._any_dead = self._dead.any(1)
        kinds = np.stack([params.voltmeters, ~params.voltmeters & ~params.positions], axis=1)
        self._kinds = engine.tensor(kinds)
        self._quiet = engine.tensor(self._estimator.search.sensors.quiet_below / params.stats.noise)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _BUILT}

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._engine.params, self._scale.device)

    @cached_property
    def _variants(self) -> Callable[[Variant], LearnedEngine]:
        params, like = self._engine.params, self._scale

        @lru_cache(maxsize=8)
        def engine(variant: Variant) -> LearnedEngine:
            if variant == TRAINED:
                return self._engine
            return LearnedEngine(varied(params, variant), like.dtype, like.device)

        return engine

    def forward(self, readings: Tensor) -> Voltages:
        self._check(readings)
        # What the engine builds on first use must stay fit for a later call with gradients.
        gradients = torch.is_grad_enabled()
        with (
            plain_torch(self._scale.device),
            torch.inference_mode(False),
            torch.set_grad_enabled(gradients),
        ):
            scaled, wild, dead = self._scaled(readings)
            posterior, status, rejected = self._infer(scaled, wild, dead)
            state = posterior.state.long().masked_fill(status == FAILED, len(self._dead) - 1)
            which = state.where(self._any_dead[state], -1)
            family = Family("blank", self._blanking, len(self._dead))
            parts = posterior.mean[:, : self._dead.shape[1]], posterior.spread
            for part in parts:
                self._engine.ciirl.runner(family, which, [(part, None)], (part, None))
        (vm, va), (vm_std, va_std) = (part.chunk(2, dim=1) for part in parts)
        rejected = rejected if self._source is None else rejected[:, self._source.argsort()]
        found = Voltages(vm, va, vm_std, va_std, FAILED - status, rejected)
        if not self._engine.ciirl.runner.waits:
            return found
        odd = (status > 0) | (~(scaled.abs() >= self._quiet)).any(1)
        odd |= torch.from_numpy(self._estimator.search.calls).to(odd.device)[
            posterior.state.long(), posterior.regime.long()
        ]
        return self._searched(found, readings, state, odd.nonzero()[:, 0]) if odd.any() else found

    def _searched(self, found: Voltages, readings: Tensor, state: Tensor, rows: Tensor) -> Voltages:
        """With the estimator's own verdict on some rows, and its voltages where they differ."""
        params = self._engine.params
        values = readings[rows.to(readings.device)].double().numpy(force=True)
        values = np.where(np.isinf(values), np.nan, values) * [own.scale for own in params.sensors]
        estimate = self._estimator.step(Batch(values), Context(in_order=False))
        rejected = np.zeros(values.shape, dtype=bool)
        rejected[estimate.rejected[0], params.recorded_as[0][estimate.rejected[1]]] = True
        differs = estimate.answer.state != state[rows].numpy(force=True)
        differs |= (rejected != found.rejected[rows].numpy(force=True)).any(1)
        code = FAILED - estimate.status
        differs |= code != found.status_code[rows].numpy(force=True)
        widened = estimate.vm_std > _WIDENED * found.vm_std_pu[rows].numpy(force=True) + 1e-9
        widened |= estimate.va_std > _WIDENED * found.va_std_degree[rows].numpy(force=True) + 1e-9
        own = estimate.vm, estimate.va, estimate.vm_std, estimate.va_std, code, rejected
        wider = differs | widened.any(1)
        tensors = [torch.from_numpy(b).to(a) for a, b in zip(found, own, strict=True)]
        if readings.requires_grad and torch.is_grad_enabled():
            trusted = np.flatnonzero(differs & (estimate.status < SUSPECT))
            change = self._first_order(
                estimate.posterior.leader, trusted, readings[rows.to(readings.device)]
            )
            tensors[:2] = [a + b for a, b in zip(tensors, change.chunk(2, dim=1), strict=False)]
        masks = (
            torch.from_numpy(k).to(rows.device)
            for k in (differs, differs, wider, wider, differs, differs)
        )
        parts = zip(found, tensors, masks, strict=True)
        return Voltages(*(a.index_copy(0, rows[k], b[k]) for a, b, k in parts))

    def _first_order(self, leader: Component, rows: Indices, readings: Tensor) -> Tensor:
        """Zeros, which in some rows have the voltages' derivatives under the leading hypothesis."""
        width = self._dead.shape[1]
        change = self._scale.new_zeros(len(readings), width)
        readings = readings.to(self._scale).nan_to_num(0, 0, 0)
        readings = readings if self._source is None else readings[:, self._source]
        moved = (readings - readings.detach()) * self._scale
        for k in np.unique(leader.variant[rows]).tolist():
            own = rows[leader.variant[rows] == k]
            with plain_torch(self._scale.device):
                engine, places = (
                    self._variants(leader.variants[k]),
                    torch.from_numpy(own).to(change.device),
                )
                scaled = engine.scaled(np.where(leader.used[own], leader.batch.values[own], np.nan))
                scaled = scaled + moved[places] / self._noise
                voltages = engine.infer(scaled)[0].mean[:, :width]
            change = change.index_copy(0, places, voltages - voltages.detach())
        return change

    def _check(self, readings: Tensor) -> None:
        count = len(self._engine.params.sensors)
        wanted = f"Give a tensor (snapshots, {count}): a column for each sensor."
        if not isinstance(readings, Tensor):
            raise ReadingError(f"The readings are a {type(readings).__name__}. {wanted}")
        if torch.jit.is_tracing() or torch.func.debug_unwrap(readings) is not readings:
            raise OptionError(
                "The estimator's steps depend on the readings, so torch.jit and torch.func cannot "
                "follow it. Call it as it is, and differentiate with torch.autograd."
            )
        if readings.ndim != 2 or readings.shape[1] != count or not len(readings):
            raise ReadingError(f"The readings have the shape {tuple(readings.shape)}. {wanted}")
        gradients = readings.requires_grad and torch.is_grad_enabled()
        if gradients and not self._engine.ciirl.runner.waits:
            raise OptionError(
                "There are no gradients with wait=False. Leave it out, or detach the readings."
            )
        if self._scale.dtype == torch.float32 and unpack_dual(readings).tangent is not None:
            raise OptionError("Forward-mode gradients need module(torch.float64).")

    def _scaled(self, readings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The readings as CIIRL takes them, and masks of the wild ones and the dead."""
        readings = readings.to(self._scale.device)
        readings = readings if self._source is None else readings[:, self._source]
        values = readings.to(self._scale) * self._scale
        kept = (values >= self._low) & (values <= self._high)
        kept = kept if self._untimely is None else kept & ~self._untimely
        if self._has_angles:
            turns = ((values.detach() - self._centre) / 360).round()
            values = values - 360 * turns * self._angular
        wild = (readings.abs() < torch.inf) & ~kept
        scaled = (values - self._bias) / self._noise
        return (
            scaled.where(kept, torch.nan),
            wild,
            wild & (values < DEAD_PU) & (self._kinds[:, 0] > 0),
        )

    def _infer(
        self, scaled: Tensor, wild: Tensor, dead: Tensor
    ) -> tuple[Posterior, Tensor, Tensor]:
        """The answers, their statuses and the readings rejected."""
        posterior, second = self._engine.infer(scaled)
        outliers, missing = torch.zeros_like(wild), scaled.isnan()
        if second:
            outliers[second.rows] = second.rejected
        rejected = wild | outliers
        wild = wild if self._untimely is None else wild & ~self._untimely
        counts = (mask.to(self._kinds) @ self._kinds for mask in (outliers, ~missing))
        cause = judge(
            dead.any(1) * int(Cause.SUPPLY),
            rejected=rejected.any(1),
            excess=too_many(*counts).any(1) | (wild.sum(1) > most_rejected(wild.shape[1])),
            fits=posterior.fits > 0,
            solved=posterior.evidence > DIVERGED,
            empty=missing.all(1),
        )
        status = status_of(cause)
        if scaled.requires_grad:
            # A pass that diverged puts NaN into the gradients, even where it was given no weight.
            trusted = (status < SUSPECT)[:, None]
            if (rejected & trusted).any():
                posterior = self._engine.infer(scaled.masked_fill(rejected & trusted, torch.nan))[0]
            scaled.register_hook(partial(_finite_unless, trusted))
        return posterior, status, rejected

    def _blanking(self, state: int) -> Callable[[Tensor], Tensor]:
        """Puts NaN where a state has no supply. The one after the last stands for a failure."""
        return lambda values: values.masked_fill(self._dead[state], torch.nan)


def _finite_unless(trusted: Tensor, slope: Tensor | None) -> Tensor | None:
    return None if slope is None else slope.where(trusted | slope.isfinite(), 0)
