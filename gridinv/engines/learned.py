"""The methods `ciirl` and `dipdnn`: CIIRL around the grid's decoder.

They differ only in what the model knows: `dipdnn` has one switching state, and no moving control.
"""

import numpy as np
import torch
from torch import Tensor

from gridinv.ciirl.bad_data import BadData, bad_data_pass
from gridinv.ciirl.model import CIIRL
from gridinv.ciirl.posterior import DIVERGED, Posterior
from gridinv.ciirl.proposal import StateProposal
from gridinv.ciirl.smoothing import smooth
from gridinv.decoder.grid import GridDecoder
from gridinv.engines.answer import Answer, Batch, rejection_cost
from gridinv.engines.hardware import plain_torch
from gridinv.jit import Runner
from gridinv.physics.arrays import Indices, Reals
from gridinv.trained.parameters import ModelParameters

# After smoothing, a state with less probability than this is not worth a pass.
_NEGLIGIBLE = 1e-3


def assemble(
    params: ModelParameters, dtype: torch.dtype, device: torch.device, dense: bool = True
) -> CIIRL:
    """CIIRL around the grid's decoder."""
    return CIIRL(
        GridDecoder(params, torch.empty(0, dtype=dtype, device=device), dense),
        [domain.probability for domain in params.priors.domains],
        [load_prior.weight for load_prior in params.priors.loads],
        params.settings,
        StateProposal(params.learned.proposal) if params.learned.proposal else None,
    ).to(device, dtype)


class LearnedEngine:
    """Implements `Engine`.

    Args:
        waits: As for `Runner`. Without it only `infer` serves.
        dense: As for `FlowStep`. Without it nothing is compiled, and the device must be the CPU.
    """

    def __init__(
        self,
        params: ModelParameters,
        dtype: torch.dtype,
        device: torch.device,
        waits: bool = True,
        dense: bool = True,
    ) -> None:
        self.params = params
        with plain_torch(device):
            self.ciirl = assemble(params, dtype, device, dense)
        self.ciirl.runner = Runner(compiled=dense, waits=waits)
        assert isinstance(self.ciirl.decoder, GridDecoder)
        self.decoder = self.ciirl.decoder
        self._like = self.decoder.like
        self._type = self._like.numpy(force=True).dtype
        self._rejection = rejection_cost(params.stats)
        self._dead = {
            k: np.flatnonzero(np.tile(~live, 2))
            for k, live in enumerate(params.live)
            if not live.all()
        }
        self._biased = bool(params.stats.bias.any())

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy builds its own factorisations and compiled code."""
        like, waits = self._like, self.ciirl.runner.waits
        return LearnedEngine, (self.params, like.dtype, like.device, waits, self.decoder.dense)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(self._type, order="C")).to(self._like.device)

    def scaled(self, readings: Reals) -> Tensor:
        """Readings as CIIRL takes them."""
        params, values = self.params, np.empty(readings.shape, dtype=self._type)
        readings = self.decoder.meters.unwrap(readings)
        np.multiply(
            readings - params.stats.bias if self._biased else readings,
            1 / params.stats.noise,
            out=values,
        )
        return torch.from_numpy(values).to(self._like.device)

    def infer(
        self, scaled: Tensor, to_smooth: bool = False, offset: Tensor | None = None
    ) -> tuple[Posterior, BadData | None]:
        """All of an estimate that runs on tensors. With no learned inverse it must iterate."""
        with plain_torch(scaled.device):
            exact = not self.params.learned.inverses or offset is not None
            posterior = self.ciirl(scaled, exact=exact, to_smooth=to_smooth, offset=offset)
            return posterior, bad_data_pass(self.ciirl, scaled, posterior, exact, offset)

    def _smooth(
        self,
        scaled: Tensor,
        posterior: Posterior,
        second: BadData | None,
        minute: Indices,
        offset: Tensor | None,
    ) -> None:
        """Estimate again under the smoothed Zs, wherever the readings still fit it."""
        states, settings = smooth(self.ciirl, posterior, minute)
        kept = scaled.clone()
        if second:
            kept[second.rows] = kept[second.rows].masked_fill(second.rejected, torch.nan)
        tried = states >= states.amax(1, keepdim=True) * _NEGLIGIBLE
        sample = self.ciirl.prepare(kept, offset=offset)
        again = self.ciirl.do(
            sample,
            tried,
            exact=True,
            to_smooth=True,
            given=(states.contiguous(), settings.contiguous()),
        )
        rows = (again.fits * again.settled * posterior.fits).nonzero()[:, 0]
        posterior.table[rows] = again.table[rows]

    def _offset(self, shift: Reals) -> Tensor:
        """For `Shifted`."""
        own = self.decoder.state(0)
        causes = own.inverse.change(torch.from_numpy(shift)).numpy()
        return self.tensor(np.hstack([shift @ own.average_readings[1], causes]))

    def solve(self, batch: Batch) -> Answer:
        with torch.inference_mode():
            scaled, offset = self.scaled(batch.values), None
            if batch.shift is not None:
                offset = self._offset(batch.shift)
                scaled = scaled - offset[:, : scaled.shape[1]]
            posterior, second = self.infer(scaled, batch.minute is not None, offset)
            score = posterior.evidence.numpy(force=True).astype(float)
            if batch.minute is not None:
                with plain_torch(scaled.device):
                    self._smooth(scaled, posterior, second, batch.minute, offset)
        part = posterior.arrays()
        targets, spread, state = part["mean"], part["spread"], part["state"].astype(int)
        for k, dead in self._dead.items():
            cells = np.ix_(state == k, dead)
            targets[cells] = spread[cells] = np.nan
        fits, robust = part["fits"] > 0, np.zeros(len(state), dtype=bool)
        rejected = state[:0], state[:0]
        if second:
            reviewed = second.rows.numpy(force=True)
            rows, sensors = np.nonzero(second.rejected.numpy(force=True))
            robust[reviewed], rejected = True, (reviewed[rows], sensors)
            np.subtract.at(score, reviewed[rows], self._rejection[sensors])
        return Answer(
            targets=targets,
            spread=spread,
            evidence=part["states"],
            score=score,
            state=state,
            load_prior=part["regime"].astype(int),
            settings=part["settings"],
            solved=part["evidence"] > DIVERGED,
            fits=fits,
            robust=robust,
            rejected=rejected,
        )
