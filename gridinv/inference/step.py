"""From aligned readings to an estimate. Every estimate, by any method, comes through `step`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gridinv.engines.answer import Batch
from gridinv.engines.noise import in_steps
from gridinv.engines.variants import Engines, Variant
from gridinv.inference.estimate import Estimate
from gridinv.inference.expectations import Expectations
from gridinv.inference.memory import Memory
from gridinv.inference.posterior import Posterior
from gridinv.inference.screening import Screen, Screened
from gridinv.inference.search import Inferred, Search
from gridinv.jit import streaming
from gridinv.physics.arrays import Flags, Reals
from gridinv.priors.forecasts import Forecast
from gridinv.trained.parameters import ModelParameters


class Context(NamedTuple):
    """What is known of a batch besides its values.

    Attributes:
        at: Each row's time in seconds.
        held: The values that only repeat a reading, as their meter gave no new one.
        stuck: The readings of frozen meters, if those have been found already.
        in_order: Each row follows the last in time. Otherwise they say nothing of each other.
    """

    at: Reals | None = None
    held: Flags | None = None
    stuck: Flags | None = None
    in_order: bool = True
    forecasts: Sequence[Forecast] = ()


_NOTHING = Context()


class Estimator:
    """What it builds for one batch, it keeps for the next."""

    def __init__(
        self, params: ModelParameters, device: torch.device, by_size: bool = False
    ) -> None:
        self.params, self.engines = params, Engines(params, device, by_size)
        self.search, self._screen = Search(self.engines), Screen(params)
        self.expectations = Expectations(params)

    def step(
        self,
        batch: Batch,
        context: Context = _NOTHING,
        memory: Memory | None = None,
    ) -> Estimate:
        """Estimate a batch or, with a memory, the one snapshot that follows those in it.

        That snapshot gets the verdict that it would have at the end of a batch of the memory's.
        While its own verdict stays the same, that batch is only worked out now and then.
        """
        wired, screened = self.screen(batch, context)
        if memory is None:
            return self.solve(wired, screened, context.forecasts)
        memory.impose(screened)
        alone = self.solve(wired, screened, context.forecasts)
        memory.add(batch, context.stuck, alone)
        if not memory.is_due:
            return alone
        past, stuck = memory.recall()
        wired, screened = self.screen(past, Context(stuck=stuck))
        forecasts = [own.after(len(stuck) - 1) for own in context.forecasts]
        with streaming():
            latest = self.solve(wired, screened, forecasts).take(slice(len(stuck) - 1, None))
        memory.learn(latest, screened, alone)
        return latest

    def screen(self, batch: Batch, context: Context = _NOTHING) -> tuple[Batch, Screened]:
        """The readings with `Wiring` undone, and what is left of them before any estimate."""
        wiring, untimely, (at, held, stuck, in_order, _) = (
            self.params.calibration.wiring,
            None,
            context,
        )
        if wiring:
            values, untimely = wiring(batch.values, at)
            added = None if batch.added_std is None else np.abs(wiring(batch.added_std, at)[0])
            batch = batch._replace(values=values, added_std=added)
            held = None if held is None else wiring(1.0 * held, at)[0] != 0
            stuck = None if stuck is None else stuck[:, wiring.source]
        return batch, self._screen(batch.values, untimely, held, at is not None, stuck, in_order)

    def solve(
        self, batch: Batch, screened: Screened, forecasts: Sequence[Forecast] = ()
    ) -> Estimate:
        """For what `screen` gives."""
        kept = in_steps(batch._replace(values=screened.kept), self.params.stats.noise)
        inferred = self.search(kept, batch.values, screened, forecasts)
        return Estimate.of(self.params, batch.values, screened, *inferred)

    def ahead(self, forecast: Forecast) -> Estimate:
        """What a forecast alone says. With no readings to vouch for it, it counts as poor."""
        values = np.full((len(forecast.group), len(self.params.sensors)), np.nan)
        parts, normal = [], self.params.priors.domains[0].topology
        for k in np.unique(forecast.group).tolist():
            rows = np.flatnonzero(forecast.group == k)
            variant = Variant(normal, forecast.load_priors[k][-1:], free=True)
            answer = self.engines.solve(Batch(values[rows], shift=forecast.shift(rows)), variant)
            parts.append((rows, variant, answer))
        inferred = Inferred(Posterior.of_parts(self.params, Batch(values), parts))
        return Estimate.of(self.params, values, Screened(values), *inferred, forecast=True)
