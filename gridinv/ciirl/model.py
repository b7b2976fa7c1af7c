"""CIIRL: causal inference that holds across domains.

    p(Y | X) = Σ p(Y | X, do(Zs)) · p(X | Zs) p(Zs) / p(X)

The sum runs over the values of Zs that the encoder q(Zs | X) proposes. The weights come from the
decoder, which is the same in every domain, so they stay right where the encoder has shifted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gridinv.ciirl.decoder import Decoder
from gridinv.ciirl.encoder import Encoder, Observed
from gridinv.ciirl.gaps import batches
from gridinv.ciirl.intervention import Choice, glance, intervene
from gridinv.ciirl.posterior import IMPOSSIBLE, Posterior
from gridinv.ciirl.proposal import RegimeProposal, StateProposal
from gridinv.ciirl.settings import Setting, Settings

# A state is tried if the encoder gives it this probability, and is among so many of the best.
_WORTH_TRYING = 0.01
_MOST_TRIED = 8
# With a guess in each gap the encoder is less sure than it seems, so a long shot is tried too.
_WORTH_TRYING_WITH_GAPS = 1e-4
# The tangent's log evidence may be this far from the decoder's.
_GLANCE_MARGIN = 60.0
_CLUSTERS_A_STATE, _MOST_CLUSTERS = 5, 128
# Samples that are weighed under every state to name the clusters.
_NAMING_A_CLUSTER = 120
# A batch holds about this many targets: on a CPU, few enough to stay in the cache.
_BATCH_VALUES = {"cpu": 2**19}
_BATCH_VALUES_ELSEWHERE = 2**27


@dataclass(frozen=True)
class Sample:
    """Readings made ready: `values` has a rough guess wherever `missing` is set."""

    values: Tensor
    missing: Tensor | None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor) -> "Sample":
        return Sample(self.values[rows], None if self.missing is None else self.missing[rows])


class CIIRL(nn.Module):
    """Infers targets from readings whose domain is not known.

    Choose the type and the device with `to` before the first call.

    Args:
        decoder: p(X | Zc, Zs), in the same type and on the same device.
        states, regimes: The prior probability of each. State 0 is the normal one.
        proposal: What `fit` learned before.

    Shapes:
        readings: (samples, readings), scaled to unit noise. NaN marks a gap.
    """

    state_prior: Tensor
    regime_prior: Tensor

    def __init__(
        self,
        decoder: Decoder,
        states: Sequence[float],
        regimes: Sequence[float],
        settings: Sequence[Setting] = (),
        proposal: StateProposal | None = None,
    ) -> None:
        super().__init__()
        self.decoder, self.settings, self.proposal = decoder, Settings(settings), proposal
        for name, weights in (("state_prior", states), ("regime_prior", regimes)):
            prior = torch.tensor(weights, dtype=torch.float64)
            self.register_buffer(name, prior / prior.sum(), persistent=False)
        self._log_prior = (self.state_prior[:, None] * self.regime_prior).log().tolist()
        self._encoders: dict[tuple[int, int], Encoder] = {}
        self._regimes: dict[int, RegimeProposal] = {}

    @torch.no_grad()
    def fit(self, readings: Tensor, progress: Callable[[float], None] | None = None) -> None:
        """Find the clusters Ux in shuffled readings, and learn p(Zs | U). There are no labels.

        The decoder says which states could explain each cluster's readings.
        """
        report = progress or (lambda _: None)
        states = len(self.state_prior)
        count = min(_CLUSTERS_A_STATE * states, _MOST_CLUSTERS)
        usual = self.regimes(0).typical
        proposal = StateProposal.fit(readings, usual, count, lambda done: report(0.6 * done))
        self.proposal = proposal.to(self.state_prior)
        some = self.prepare(readings[: _NAMING_A_CLUSTER * count].to(self.state_prior))
        tried = self.shortlist(some, most=2 * _MOST_TRIED)[0]
        evidence = self.do(some, tried, exact=True).states - self.state_prior.log()
        self.proposal.name(some.values, evidence.softmax(1))
        report(1)

    def forward(self, readings: Tensor, *, listen: bool = False) -> Posterior:
        sample = self.prepare(readings)
        return self.do(sample, self.propose(sample), listen=listen)

    @property
    def clusters(self) -> StateProposal:
        if self.proposal is None:
            raise RuntimeError("This CIIRL has no clusters yet: call fit first.")
        return self.proposal

    def prepare(self, readings: Tensor) -> Sample:
        missing = readings.isnan()
        if not missing.any():
            return Sample(readings, None)
        return Sample(readings.where(~missing, self.clusters.fill(readings, missing)), missing)

    @torch.no_grad()
    def propose(self, sample: Sample) -> Tensor:
        """The states that q(Zs | X) finds worth trying, as a mask (samples, states)."""
        if len(self.state_prior) == 1:
            return sample.values.new_ones(len(sample), 1, dtype=torch.bool)
        weight = self.clusters(sample.values, self.state_prior).nan_to_num(1)
        tried = weight > _WORTH_TRYING
        if sample.missing is not None:
            gaps = sample.missing.any(1)
            tried |= gaps[:, None] & (weight > _WORTH_TRYING_WITH_GAPS)
            tried[:, 0] |= gaps
        return tried & _among_best(weight, _MOST_TRIED) if tried.shape[1] > _MOST_TRIED else tried

    @torch.no_grad()
    def shortlist(self, sample: Sample, most: int = _MOST_TRIED) -> tuple[Tensor, Tensor]:
        """The states worth trying when the clusters may mislead, as they do with a bad reading.

        Returns:
            A mask (samples, states), and the reading that stands out most in the best state.
        """
        looks = [self.glance(sample, state) for state in range(len(self.state_prior))]
        evidence, relief, culprit = (torch.stack(part, dim=1) for part in zip(*looks, strict=True))
        score = (evidence + relief).nan_to_num(IMPOSSIBLE)
        best, state = score.max(1, keepdim=True)
        tried = (score >= best - _GLANCE_MARGIN) & _among_best(score, most)
        tried[:, 0] = True
        return tried, culprit.gather(1, state)[:, 0]

    @torch.no_grad()
    def glance(self, sample: Sample, state: int) -> tuple[Tensor, Tensor, Tensor]:
        """`intervention.glance` in one state and the widest regime, with the state's prior."""
        evidence, relief = sample.values.new_empty(2, len(sample))
        culprit = torch.empty_like(evidence, dtype=torch.long)
        everyone = torch.arange(len(sample), device=evidence.device)
        for rows, observed in self._batches(self.encoder(state, self.widest), sample, everyone):
            evidence[rows], relief[rows], culprit[rows] = glance(observed, sample.values[rows])
        return evidence + self.state_prior[state].log(), relief, culprit

    def do(
        self,
        sample: Sample,
        tried: Tensor,
        *,
        exact: bool = False,
        listen: bool = False,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Posterior:
        """Set Zs to each state in `tried`, and mix the answers by their evidence.

        Args:
            tried: A mask (samples, states), with at least one state for each sample.
            exact: Iterate further, and try the widest regime as well as the likeliest.
            listen: Fill in `Posterior.message`.
            given: The probabilities of the states and of the settings, to use as they are.
        """
        whole: Posterior | None = None
        seen = tried.new_zeros(len(sample))
        for choice, chosen in self._choices(sample, tried, exact and given is None):
            encoder = self.encoder(choice.state, choice.regime)
            for rows, observed in self._batches(encoder, sample, chosen):
                part = intervene(
                    self.decoder,
                    observed,
                    choice,
                    sample.values[rows],
                    exact=exact,
                    listen=listen,
                    given=None if given is None else given[1][rows],
                )
                if given is not None:
                    part.weigh(given[0][rows, choice.state].log(), choice.state)
                if whole is None and len(rows) == 1 == len(sample) and not part.mean.requires_grad:
                    whole = part
                else:
                    whole = part.empty(len(sample)) if whole is None else whole
                    whole.absorb(rows, part, seen[rows])
                seen[rows] = True
        if whole is None:
            raise ValueError("There is no sample to infer.")
        return whole

    def encoder(self, state: int, regime: int) -> Encoder:
        """q(Zc | X, Zs), which is built when it is first needed."""
        if (state, regime) not in self._encoders:
            tangent = self.decoder.tangent(state, regime)
            built = Encoder(tangent, self.settings, self.decoder.spreads, self.state_prior)
            self._encoders[state, regime] = built
        return self._encoders[state, regime]

    def regimes(self, state: int) -> RegimeProposal:
        if state not in self._regimes:
            spread = self.settings.relaxed_spread
            self._regimes[state] = RegimeProposal(self.decoder, state, spread, self.regime_prior)
        return self._regimes[state]

    @property
    def widest(self) -> int:
        """The regime that rules out least."""
        return self.regimes(0).widest

    def _choices(
        self, sample: Sample, tried: Tensor, widest_too: bool
    ) -> Iterator[tuple[Choice, Tensor]]:
        """Each state and regime to try, with the samples to try it on."""
        states = len(self.state_prior)
        for state in tried.any(0).nonzero()[:, 0].tolist():
            rows = tried[:, state].nonzero()[:, 0]
            score = self.regimes(state)(sample.values.detach()[rows])
            if widest_too and score.shape[1] > 1:
                score[:, self.widest] = -torch.inf
                log_prior = self._log_prior[state][self.widest]
                yield Choice(state, self.widest, log_prior, states), rows
            likeliest = score.argmax(1)
            for regime, count in enumerate(likeliest.bincount().tolist()):
                if count:
                    choice = Choice(state, regime, self._log_prior[state][regime], states)
                    yield choice, rows if count == len(rows) else rows[likeliest == regime]

    def _batches(
        self, encoder: Encoder, sample: Sample, rows: Tensor
    ) -> Iterator[tuple[Tensor, Observed]]:
        width = encoder.gain.shape[1]
        size = max(_BATCH_VALUES.get(rows.device.type, _BATCH_VALUES_ELSEWHERE) // width, 256)
        for part, missing in batches(rows, sample.missing, size, width):
            yield part, Observed(encoder, missing)


def _among_best(score: Tensor, count: int) -> Tensor:
    best = score.topk(min(count, score.shape[1]), dim=1).indices
    return torch.zeros_like(score, dtype=torch.bool).scatter_(1, best, True)
