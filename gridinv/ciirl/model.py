"""CIIRL: causal inference that holds across domains.

    p(Y | X) = Σ p(Y | X, do(Zs)) · p(X | Zs) p(Zs) / p(X)

The sum runs over the values of Zs that the encoder q(Zs | X) proposes. The weights come from the
decoder, which is the same in every domain, so they stay right where the encoder has shifted.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gridinv.ciirl.decoder import Decoder
from gridinv.ciirl.encoder import HEAVY_TAILS, Encoder, Marginal
from gridinv.ciirl.intervention import Choice, glance, intervene
from gridinv.ciirl.posterior import IMPOSSIBLE, Posterior, columns, mix, table_width
from gridinv.ciirl.proposal import FEATURES, RegimeProposal, StateProposal
from gridinv.ciirl.sample import Sample
from gridinv.ciirl.settings import Setting, Settings
from gridinv.lanes.runner import Runner, new_table

# A state is tried if the encoder gives it this probability, and is among so many of the best.
_WORTH_TRYING = 0.01
_MOST_TRIED = 8
# With a guess in each gap the encoder is less sure than it seems, so a long shot is tried too.
_WORTH_TRYING_WITH_GAPS = 1e-3
# The tangent's log evidence may be this far from the decoder's.
_GLANCE_MARGIN = 60.0
# Features that were projected hold more of the decoder's curvature, and need more clusters.
_CLUSTERS_A_STATE, _CLUSTERS_IF_PROJECTED, _MOST_CLUSTERS = 5, 7, 128
# Samples that are weighed under every state to name the clusters.
_NAMING_A_CLUSTER = 120
_MIXED_AT_ONCE = 8192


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
        some = self.prepare(readings[: _NAMING_A_CLUSTER * count].to(self.state_prior))
        self.runner = Runner(compiled=False)  # each function runs once, so compiling would not pay
        tried = self.shortlist(some, most=2 * _MOST_TRIED)[0]
        evidence = self.do(some, tried, exact=True, regime=self.widest).states
        self.proposal.name(some.values, (evidence - self.state_prior.log()).softmax(1))
        self.runner = Runner()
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
        sample = Sample.of(readings.contiguous())
        if not sample.places.shape[1]:
            return sample
        with torch.no_grad():
            filled = self._each(sample, "fill", self.clusters.fill, readings.shape[1], True)
        return replace(sample, values=readings.where(~readings.isnan(), filled).contiguous())

    def propose(self, sample: Sample) -> np.ndarray:
        """The states that q(Zs | X) finds worth trying, as a mask (samples, states)."""
        states, everyone = len(self._log_prior), np.arange(len(sample))
        if states == 1:
            return np.ones((len(sample), 1), dtype=bool)
        table, guess = new_table(len(sample), states, sample.values), sample.values.detach()
        self.runner("states", self._weigh_states, [(guess, everyone)], (table, everyone))
        weight = table.numpy(force=True)
        tried = weight > min(_WORTH_TRYING, 0.5 / states)
        if sample.places.shape[1]:
            gaps = sample.gaps > 0
            tried |= gaps[:, None] & (weight > _WORTH_TRYING_WITH_GAPS)
            tried[:, 0] |= gaps
        return _at_most(tried, weight, _MOST_TRIED)

    def _weigh_states(self, values: Tensor) -> Tensor:
        return self.clusters(values, self.state_prior).nan_to_num(1)

    def shortlist(self, sample: Sample, most: int = _MOST_TRIED) -> tuple[np.ndarray, Tensor]:
        """The states worth trying when the clusters may mislead, as they do with a bad reading.

        Returns:
            A mask (samples, states), and the reading that stands out most in the best state.
        """
        looks = [self.glance(sample, state) for state in range(len(self._log_prior))]
        evidence, relief, culprit = torch.stack(looks, dim=1).unbind(2)
        score = (evidence + relief).nan_to_num(IMPOSSIBLE)
        best, state = score.max(1, keepdim=True)
        near = (score >= best - _GLANCE_MARGIN).cpu().numpy()
        tried = _at_most(near, score.cpu().numpy(), most)
        tried[:, 0] = True
        return tried, culprit.gather(1, state)[:, 0]

    @torch.no_grad()
    def glance(self, sample: Sample, state: int) -> Tensor:
        """`intervention.glance` in one state and the widest regime."""
        if state not in self._marginals:
            sketch = self.decoder.sketch(state, self.widest)
            self._marginals[state] = Marginal(*sketch, self.settings, self.state_prior)
        function = partial(glance, self._marginals[state], self._log_prior[state][self.widest])
        return self._each(sample, ("glance", state), function, 3, False)

    def do(
        self,
        sample: Sample,
        tried: np.ndarray,
        *,
        exact: bool = False,
        regime: int | None = None,
        listen: bool = False,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Posterior:
        """Set Zs to each state in `tried`, and mix the answers by their evidence.

        Args:
            tried: A mask (samples, states), with at least one state for each sample.
            exact: Iterate further, and try the widest regime as well as the likeliest.
            regime: The only one to try.
            listen: Fill in `Posterior.message`.
            given: The probabilities of the states and of the settings, to use as they are.
        """
        tried = np.asarray(tried)
        if not len(sample) or not tried.any(1).all():
            raise ValueError("There must be samples, and a state to try for each.")
        values = self.settings.width
        where = columns(*self.decoder.widths, values, tried.shape[1], values * listen)
        width = table_width(where)
        table = new_table(len(sample), width, sample.values)
        seen = np.zeros(len(sample), dtype=bool)
        for choice, rows in self._choices(sample, tried, regime, exact and given is None):
            encoder = self.encoder(choice.state, choice.regime)
            function = partial(intervene, self.decoder, encoder, choice, exact, listen)
            key = (choice.state, choice.regime, exact, listen, given is None)
            run = partial(
                sample.run, self.runner, key, function, others=given or (), routine=not exact
            )
            again = seen[rows]
            seen[rows] = True
            if len(first := rows[~again]):
                run(first, (table, first))
            for start in range(0, len(rows) - len(first), _MIXED_AT_ONCE):
                own = rows[again][start : start + _MIXED_AT_ONCE]
                part = (new_table(len(own), width, table), np.arange(len(own)))
                run(own, part)
                self.runner(
                    ("mix", listen), partial(mix, where), [(table, own), part], (table, own)
                )
        return Posterior(table, where)

    def encoder(self, state: int, regime: int) -> Encoder:
        """q(Zc | X, Zs), which is built when it is first needed."""
        if (state, regime) not in self._encoders:
            tangent = self.decoder.tangent(state, regime)
            # The widest regime stands for the others' heavy tails, and has none of its own.
            tails = 1 if self._choice(state, regime).widest else HEAVY_TAILS
            built = Encoder(tangent, self.settings, self.decoder.widths[1], self.state_prior, tails)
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

    def _choice(self, state: int, regime: int) -> Choice:
        widest = regime == self.widest and len(self._log_prior[0]) > 1
        return Choice(state, regime, self._log_prior[state][regime], len(self._log_prior), widest)

    def _choices(
        self, sample: Sample, tried: np.ndarray, only: int | None, widest_too: bool
    ) -> Iterator[tuple[Choice, np.ndarray]]:
        """Each state and regime to try, with the samples to try it on."""
        widest_too &= len(self._log_prior[0]) > 1
        for state in np.flatnonzero(tried.any(0)).tolist():
            rows = np.flatnonzero(tried[:, state])
            if only is not None:
                yield self._choice(state, only), rows
                continue
            if widest_too:
                yield self._choice(state, self.widest), rows
            table = new_table(len(rows), 1, sample.values)
            choose = partial(self.regimes(state), but=self.widest if widest_too else None)
            inputs = [(sample.values.detach(), rows)]
            self.runner(
                ("regimes", state, widest_too), choose, inputs, (table, np.arange(len(rows)))
            )
            likeliest = table.numpy(force=True)[:, 0].astype(int)
            for regime in np.flatnonzero(np.bincount(likeliest)).tolist():
                yield self._choice(state, regime), rows[likeliest == regime]

    def _each(
        self,
        sample: Sample,
        key: Hashable,
        function: Callable[..., Tensor],
        width: int,
        routine: bool,
    ) -> Tensor:
        table, everyone = new_table(len(sample), width, sample.values), np.arange(len(sample))
        sample.run(self.runner, key, function, everyone, (table, everyone), routine=routine)
        return table


def _at_most(tried: np.ndarray, score: np.ndarray, most: int) -> np.ndarray:
    """`tried`, cut to the best few in each row."""
    if tried.shape[1] > most and len(crowded := np.flatnonzero(tried.sum(1) > most)):
        tried[crowded[:, None], np.argsort(-score[crowded], axis=1)[:, most:]] = False
    return tried
