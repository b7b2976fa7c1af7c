"""CIIRL: a causal representation of the readings, for predictions that hold across domains.

    p(Y | X) = Σ p(Y | X, do(Zs)) · p(X | Zs) p(Zs) / p(X)

The sum runs over the values of Zs that the encoder q(Zs | X) proposes. The weights come from the
decoder, which is the same in every domain, so they stay right where the encoder has shifted.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from gridinv.ciirl.batching import schedule
from gridinv.ciirl.batching.options import at_most, neighbours
from gridinv.ciirl.batching.sample import Sample
from gridinv.ciirl.decoder import Decoder
from gridinv.ciirl.encoder import HEAVY_TAILS, Encoder, Marginal
from gridinv.ciirl.gaps import Pattern
from gridinv.ciirl.intervention import Choice, intervene, intervene_shifted, linear_evidence
from gridinv.ciirl.posterior import IMPOSSIBLE, Posterior, columns
from gridinv.ciirl.proposal import FEATURES, RegimeProposal, StateProposal
from gridinv.ciirl.settings import Setting, Settings
from gridinv.jit import Family, Runner

# A state is tried if the encoder gives it this probability, and is among so many of the best.
_WORTH_TRYING = 0.01
_MOST_TRIED = 8
# With a guess in each gap the encoder is less sure than it seems, so a long shot is tried too.
_WORTH_TRYING_WITH_GAPS = 1e-3
# The tangent's log evidence may be this far from the decoder's.
_LINEAR_MARGIN = 60.0
# Features that were projected hold more of the decoder's curvature, and need more clusters.
_CLUSTERS_A_STATE, _CLUSTERS_IF_PROJECTED, _MOST_CLUSTERS = 5, 7, 128
# Samples that are weighed to name the clusters.
_NAMING_A_CLUSTER = 120
# They are weighed under this many states at most, in lots of about so many targets in all.
_MOST_NAMED, _NAMING_VALUES = 4, 2**23
# The encoders kept: those used last that make up this many readings × targets, or so many.
_ENCODED_VALUES, _FEWEST_KEPT = 60_000_000, 8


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
        self.runner = Runner()
        self._encoders: dict[tuple[int, int], Encoder] = {}
        self._marginals: dict[int, Marginal] = {}
        self._regimes: dict[int, RegimeProposal] = {}

    @torch.no_grad()
    def fit(
        self,
        readings: Tensor,
        progress: Callable[[float], None] | None = None,
        telling: Sequence[int] = (),
    ) -> None:
        """Find the clusters Ux in shuffled readings, and learn p(Zs | U). There are no labels.

        The decoder says which states could explain each cluster's readings. `telling` is as for
        `StateProposal.fit`.
        """
        report = progress or (lambda _: None)
        states = len(self.state_prior)
        each = _CLUSTERS_A_STATE if readings.shape[1] <= FEATURES else _CLUSTERS_IF_PROJECTED
        count = min(each * states, _MOST_CLUSTERS)
        usual = self.regimes(0).typical
        proposal = StateProposal.fit(
            readings, usual, count, lambda done: report(0.6 * done), telling
        )
        self.proposal = proposal.to(self.state_prior)
        if states > 1:
            some = self.prepare(readings[: _NAMING_A_CLUSTER * count].to(self.state_prior))
            likelihood = torch.cat([self._likelihood(own) for own in self._lots(some.values)])
            self.proposal.name(some.values, likelihood)
        report(1)

    def _lots(self, readings: Tensor) -> Sequence[Tensor]:
        return readings.split(max(_NAMING_VALUES // self.decoder.widths[0], _NAMING_A_CLUSTER))

    def _likelihood(self, readings: Tensor) -> Tensor:
        """Of each state. The decoder is asked only where the tangent leaves a doubt."""
        tried = self.shortlist(self.prepare(readings), _MOST_NAMED, normal=False)[0]
        likelihood, rows = tried.to(readings.dtype), (tried.sum(1) > 1).nonzero()[:, 0]
        if len(rows):
            found = self.do(self.prepare(readings[rows]), tried[rows], regime=self.widest)
            likelihood[rows] = (found.states - self.state_prior.log()).softmax(1)
        return likelihood

    def forward(
        self,
        readings: Tensor,
        *,
        exact: bool = False,
        to_smooth: bool = False,
        offset: Tensor | None = None,
    ) -> Posterior:
        """`exact` is as for `do` and `offset` as for `Shifted`. `to_smooth` needs time order."""
        sample = self.prepare(readings, offset=offset)
        tried = self.sift(sample, self.propose(sample))
        tried = neighbours(tried) if to_smooth else tried
        return self.do(sample, tried, exact=exact, to_smooth=to_smooth)

    @property
    def clusters(self) -> StateProposal:
        if self.proposal is None:
            raise RuntimeError("This CIIRL has no clusters yet: call fit first.")
        return self.proposal

    def prepare(
        self,
        readings: Tensor,
        wanted: Tensor | None = None,
        batch: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> Sample:
        """Find the gaps, and guess what they held.

        Args:
            wanted: A mask of the samples to work on. The others get no answer.
            batch: The readings that these were picked from, if they were.
        """
        runner = self.runner.for_batch(readings if batch is None else batch, batch is not None)
        sample = Sample.of(runner, readings.contiguous())
        sample = sample if offset is None else replace(sample, offset=offset)
        sample = sample if wanted is None else sample.only(wanted)
        return sample if sample.gaps is None else schedule.filled(sample, self._fill)

    def _fill(self, pattern: Pattern, readings: Tensor) -> Tensor:
        if self.proposal is None:
            return self.regimes(0).usual.where(readings.isnan(), readings)
        return self.proposal.fill(pattern, readings)

    def propose(self, sample: Sample) -> Tensor:
        """The states that q(Zs | X) finds worth trying, as a mask (samples, states)."""
        states = len(self._log_prior)
        if states == 1:
            return torch.ones_like(sample.values[:, :1], dtype=torch.bool)
        weight = schedule.of_each_sample(sample, "states", self._weigh_states, states)
        tried = weight > min(_WORTH_TRYING, 0.5 / states)
        if sample.gaps is not None:
            gaps = sample.gaps > 0
            tried |= gaps[:, None] & (weight > _WORTH_TRYING_WITH_GAPS)
        tried = at_most(sample.runner, tried, weight, _MOST_TRIED)
        tried[:, 0] = True  # readings unlike any in training may fall into any cluster
        return tried

    def _weigh_states(self, values: Tensor) -> Tensor:
        return self.clusters(values, self.state_prior).nan_to_num(1)

    def sift(self, sample: Sample, tried: Tensor) -> Tensor:
        """`tried` less the states that the tangent rules out, so that they need not be built."""
        if sample.kind is None and not sample.runner.may_exceed(tried, len(sample)):
            return tried
        several = tried.sum(1, keepdim=True) > 1
        rows = sample.runner.narrow(several[:, 0])
        own = tried[rows]
        looks = self.linear_evidence(sample, rows, own & several[rows])
        score = looks[:, :, :2].sum(2).nan_to_num(IMPOSSIBLE).where(own, -torch.inf)
        near = score >= score.amax(1, keepdim=True) - _LINEAR_MARGIN
        return tried.index_copy(0, rows, own & near)

    def shortlist(
        self, sample: Sample, most: int = _MOST_TRIED, normal: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The states worth trying when the clusters may mislead, as they do with a bad reading.

        With `normal`, that state is always among them.

        Returns:
            A mask (samples, states), and the reading that stands out most in the best state.
        """
        evidence, relief, outlier = self.linear_evidence(sample).unbind(2)
        score = (evidence + relief).nan_to_num(IMPOSSIBLE)
        best, state = score.max(1, keepdim=True)
        tried = at_most(sample.runner, score >= best - _LINEAR_MARGIN, score, most)
        tried[:, 0] |= normal
        return tried, outlier.gather(1, state)[:, 0]

    @torch.no_grad()
    def linear_evidence(
        self, sample: Sample, rows: Tensor | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """`intervention.linear_evidence` in the widest regime, (samples or rows, states, 3).

        It is zero outside the mask `wanted`.
        """
        family = Family("linear", self._linear, len(self._log_prior))
        return schedule.in_each_state(sample, family, 3, rows, wanted)

    def do(
        self,
        sample: Sample,
        tried: Tensor,
        *,
        exact: bool = False,
        regime: int | None = None,
        to_smooth: bool = False,
        given: tuple[Tensor, Tensor] | None = None,
        into: Posterior | None = None,
    ) -> Posterior:
        """Set Zs to each state in `tried`, and mix the answers by their evidence.

        Args:
            tried: A mask (samples, states), with at least one state for each sample wanted.
            exact: Iterate further, and try the widest regime as well as the likeliest.
            regime: The only one to try.
            to_smooth: Fill in `Posterior.message`.
            given: The probabilities of the states and of the settings, to use as they are.
            into: The answers so far, of which those wanted are replaced.
        """
        states, regimes, values = len(self._log_prior), len(self._log_prior[0]), self.settings.width
        also = self.widest if exact and given is None and regime is None and regimes > 1 else None

        offset = () if sample.offset is None else (sample.offset,)

        def term(state: int, regime: int) -> Callable[..., Tensor]:
            encoder, choice = self.encoder(state, regime), self._choice(state, regime)
            function = intervene_shifted if offset else intervene
            return partial(function, self.decoder, encoder, choice, exact, to_smooth)

        def likeliest(state: int) -> Callable[..., Tensor]:
            return partial(self.regimes(state), but=-1 if also is None else also)

        key = "do", exact, to_smooth, given is None, len(offset)
        where = columns(*self.decoder.widths, values, states, values * to_smooth)
        chosen = likeliest if regime is None else regime
        terms = schedule.Terms(
            key, states, regimes, where, term, chosen, also, (*offset, *(given or ()))
        )
        return schedule.mixture(sample, tried, terms, into)

    def encoder(self, state: int, regime: int) -> Encoder:
        """q(Zc | X, Zs), which is built when it is first needed."""
        built = self._encoders.pop((state, regime), None)
        if built is None:
            tangent = self.decoder.tangent(state, regime)
            # The widest regime stands for the others' heavy tails, and has none of its own.
            tails = 1 if self._choice(state, regime).widest else HEAVY_TAILS
            built = Encoder(tangent, self.settings, self.decoder.widths[1], self.state_prior, tails)
        kept = max(_ENCODED_VALUES // (len(built.centre) * self.decoder.widths[0]), _FEWEST_KEPT)
        self._encoders = dict([*self._encoders.items(), ((state, regime), built)][-kept:])
        return built

    def regimes(self, state: int) -> RegimeProposal:
        if state not in self._regimes:
            spread = self.settings.relaxed_spread
            self._regimes[state] = RegimeProposal(self.decoder, state, spread, self.regime_prior)
        return self._regimes[state]

    @property
    def widest(self) -> int:
        """The regime that rules out least."""
        return self.regimes(0).widest

    def _choice(self, state: int, regime: int) -> Choice:
        widest = regime == self.widest and len(self._log_prior[0]) > 1
        return Choice(state, regime, self._log_prior[state][regime], len(self._log_prior), widest)

    def _linear(self, state: int) -> Callable[..., Tensor]:
        if state not in self._marginals:
            sketch = self.decoder.sketch(state, self.widest)
            self._marginals[state] = Marginal(*sketch, self.settings, self.state_prior)
        return partial(linear_evidence, self._marginals[state], self._log_prior[state][self.widest])
