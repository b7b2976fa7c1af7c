"""The methods `ciirl` and `dipdnn`: CIIRL around the grid's decoder.

They differ only in what the model knows: `dipdnn` has one switching state, and no moving device.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.posterior import DIVERGED, Posterior
from gridinv.ciirl.proposal import StateProposal
from gridinv.ciirl.robust import Review, review
from gridinv.ciirl.smoothing import neighbours, smooth
from gridinv.estimator.alarms import IdleLines
from gridinv.estimator.answer import Answer
from gridinv.estimator.decoder import GridDecoder
from gridinv.estimator.devices import full_precision
from gridinv.estimator.knowledge import Knowledge
from gridinv.estimator.signs import flipped_signs
from gridinv.physics.arrays import Indices, Reals

# After smoothing, a state with less probability than this is not worth a pass.
_NEGLIGIBLE = 1e-3


def assemble(knowledge: Knowledge, dtype: torch.dtype, device: torch.device) -> CIIRL:
    """CIIRL around the grid's decoder."""
    return CIIRL(
        GridDecoder(knowledge, torch.empty(0, dtype=dtype, device=device)),
        [domain.probability for domain in knowledge.domains],
        [regime.weight for regime in knowledge.regimes],
        knowledge.settings,
        StateProposal(knowledge.proposal) if knowledge.proposal else None,
    ).to(device, dtype)


@dataclass(frozen=True)
class Inference:
    """The posterior, the standard deviations of the voltages, and what had a second look."""

    posterior: Posterior
    spread: Tensor
    review: Review


class LearnedEngine:
    """Implements `Engine`."""

    def __init__(self, knowledge: Knowledge, dtype: torch.dtype, device: torch.device) -> None:
        self.knowledge = knowledge
        self.ciirl = assemble(knowledge, dtype, device)
        assert isinstance(self.ciirl.decoder, GridDecoder)
        self.decoder = self.ciirl.decoder
        self._like = self.decoder.like
        self._idle = IdleLines(self.decoder)
        self._blur = None
        if any(domain.blur.any() for domain in knowledge.domains):
            self._blur = self.tensor(np.stack([domain.blur for domain in knowledge.domains]))

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._like)

    def scaled(self, readings: Reals) -> Tensor:
        """Readings as CIIRL takes them."""
        unbiased = self.decoder.meters.unwrap(readings) - self.knowledge.bias
        return self.tensor(unbiased / self.knowledge.noise)

    def infer(self, scaled: Tensor, phase: Indices | None = None) -> Inference:
        """All of the pipeline that runs on tensors. `phase` is as for `Engine.solve`."""
        ciirl, smoothed = self.ciirl, phase is not None
        with full_precision(scaled.device):
            sample = ciirl.prepare(scaled)
            tried = ciirl.propose(sample)
            posterior = ciirl.do(sample, neighbours(tried) if smoothed else tried, listen=smoothed)
            second = review(ciirl, scaled, posterior)
            if phase is not None:
                self._smooth(scaled, posterior, second, phase)
            variance = posterior.variance
            if self._blur is not None:
                variance = variance.addmm_(posterior.states.softmax(1), self._blur)
        return Inference(posterior, variance.sqrt_(), second)

    def _smooth(self, scaled: Tensor, posterior: Posterior, second: Review, phase: Indices) -> None:
        """Estimate again under the smoothed Zs, wherever the readings still fit it."""
        states, settings = smooth(self.ciirl, posterior, phase)
        kept = scaled.clone()
        kept[second.rows] = kept[second.rows].masked_fill(second.struck, torch.nan)
        tried = states >= states.amax(1, keepdim=True) * _NEGLIGIBLE
        sample = self.ciirl.prepare(kept)
        again = self.ciirl.do(sample, tried, exact=True, listen=True, given=(states, settings))
        rows = (again.fits & again.settled & posterior.fits).nonzero()[:, 0]
        posterior[rows] = again[rows]

    def solve(self, readings: Reals, phase: Indices | None = None) -> Answer:
        with torch.inference_mode():
            inference = self.infer(self.scaled(readings), phase)
        posterior, second = inference.posterior, inference.review
        targets, spread, state = (
            part.cpu().numpy() for part in (posterior.mean, inference.spread, posterior.state)
        )
        for k in np.flatnonzero(np.bincount(state)):
            dead = self.decoder.state(k).dead
            if len(dead):
                cells = np.ix_(state == k, dead)
                targets[cells] = spread[cells] = np.nan
        fits = posterior.fits.cpu().numpy()
        fits[self._idle(readings, state)] = False
        reviewed = second.rows.cpu().numpy()
        robust = np.zeros(len(readings), dtype=bool)
        robust[reviewed] = True
        rows, sensors = np.nonzero(second.struck.cpu().numpy())
        return Answer(
            targets=targets,
            spread=spread,
            evidence=posterior.states.cpu().numpy(),
            state=state,
            settings=posterior.settings.cpu().numpy(),
            solved=posterior.evidence.cpu().numpy() >= DIVERGED,
            fits=fits,
            robust=robust,
            struck=(reviewed[rows], sensors),
        )

    def flipped(self, readings: Reals) -> tuple[list[int], bool]:
        signed = [sensor.measurement_type in ("p", "q") for sensor in self.knowledge.sensors]
        with torch.inference_mode(), full_precision(self._like.device):
            return flipped_signs(self.ciirl, self.scaled(readings), signed)
