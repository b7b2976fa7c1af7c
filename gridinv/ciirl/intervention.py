"""p(Y | X, do(Zs)) and p(X | Zs), for one state and one regime.

The encoder is exact for the decoder's tangent. What the tangent leaves out is found by decoding
the estimate, and taken off the readings before they are encoded again:

    r ← r + X − decode(encode(r)) − E[noise]

At the fixed point the decoder's own readings, plus the expected noise, are X.
"""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from gridinv.bad_data import FALSE_MISFIT
from gridinv.ciirl.decoder import Decoder, Shifted
from gridinv.ciirl.encoder import HEAVY_TAILS, Encoder, Marginal, Observed
from gridinv.ciirl.gaps import Pattern
from gridinv.ciirl.posterior import DIVERGED, IMPOSSIBLE, covering, root, table_of
from gridinv.ciirl.settings import Curvature
from gridinv.ciirl.triangles import solve, times

_FALSE_ALARM_Z = -NormalDist().inv_cdf(FALSE_MISFIT)
# The last correction is linear, and errs by a fifth of itself at most. So one of this many
# standard deviations leaves the answer as good as it can be.
_SETTLED_STEP = 1.5
# After a step this large, the iteration is going nowhere and its evidence means nothing.
_WILD_STEP = 300.0
# Where a move and a bad reading explain a sample equally well, it is a move: by this many nats.
_UNMOVED_HANDICAP = 5.0
# The precision, by the square of a step, that rounding may lend to a setting that nothing shows.
_UNSEEN = 0.05
# Passes with the settings relaxed, and then with them whole, when the answer must be exact.
_EXACT_PASSES = (4, 1)


@dataclass(frozen=True)
class Choice:
    """A state and a regime, with their log prior probability.

    Attributes:
        states: How many states there are.
        widest: The regime is so wide that it could swallow a gross error.
    """

    state: int
    regime: int
    log_prior: float
    states: int
    widest: bool


def intervene(
    decoder: Decoder | Shifted,
    encoder: Encoder,
    choice: Choice,
    exact: bool,
    to_smooth: bool,
    pattern: Pattern,
    readings: Tensor,
    *given: Tensor,
) -> Tensor:
    """The table of the `Posterior` under one choice of Zs.

    Args:
        exact: Take several passes and not one.
        to_smooth: Fill in `Posterior.message`.
        readings: NaN in the gaps.
        given: The probabilities of the states and of the settings, if they are known already.
    """
    observed = Observed(encoder, readings, pattern)
    settings, curvature = encoder.settings, observed.curvature
    r, memory = readings - encoder.centre, None
    relaxed, whole = _EXACT_PASSES if exact else (1, 1)
    tails = encoder.tails if exact else None
    plain: Tensor | bool = not choice.widest
    if tails:
        r, burst_causes, burst_cost = tails.shifted(r, z := tails.distance(r))
    elif encoder.tails:
        plain = ~encoder.tails.any_burst(r) & plain
    for k in range(relaxed + whole):
        pull, rest_after = observed.pull(r)
        if k < relaxed:
            t = solve(pull, curvature.root)
        else:
            probability, log_sum = settings(pull, curvature, exact and not given)
            probability = given[1] if given else probability
            t, t_variance = settings.moments(probability)
        rest = rest_after(t)
        noise, causes = encoder.encode(rest, t)
        causes = causes + burst_causes if tails else causes
        if k < relaxed + whole - 1:
            decoded, memory = decoder.decode(choice.state, causes, memory, exact)
            r = r + (readings - encoder.complete(noise, decoded)[0] - noise)

    decoded, targets = encoder.complete(noise, *decoder.finish(choice.state, causes, memory))
    correction = observed.fill(readings - decoded - noise)
    more_noise, moved = encoder.correct(correction)
    noise, step = noise + more_noise, correction @ encoder.step
    misfit = torch.linalg.vecdot(noise, rest + correction)
    bent = times(t, curvature.matrix)
    at_mean = torch.linalg.vecdot(t, torch.add(pull, bent, alpha=-0.5))
    evidence = log_sum - at_mean - 0.5 * (misfit + observed.log_det) + choice.log_prior
    evidence = evidence - burst_cost if tails else evidence
    evidence = given[0][:, choice.state].log() if given else evidence
    stride = torch.linalg.vector_norm(step, dim=1)
    evidence = evidence.where(stride < _WILD_STEP, IMPOSSIBLE).nan_to_num(IMPOSSIBLE)

    square = noise.detach().square()
    variance, unexplained = observed.noise_variance(exact), square.sum(1)
    standing_out = square / variance
    if encoder.reports is not None:
        standing_out = standing_out + _overruled(encoder, curvature, readings, pull, t)
    excess = torch.add(encoder.doubt, standing_out, alpha=0.5)
    if tails:
        own = tails.gross_error_odds(noise.detach(), z.detach())
        excess = own.masked_fill(readings.isnan(), IMPOSSIBLE).where(tails.is_direct, excess)
    excess, outlier = excess.max(1)
    freedom = variance.sum(-1).clamp(min=1)
    lenient = unexplained.lerp(misfit.detach(), 1 / HEAVY_TAILS)
    fits = (lenient < _limit(observed.count)) & (unexplained < _limit(freedom)) & (excess < 0)
    if len(settings):
        # A setting may have moved only to meet a bad reading half way, and so hides which it is.
        unmoved = observed.unmoved(noise, t)
        odds = torch.addcdiv(encoder.meter_doubt, unmoved.detach().square(), variance, value=0.5)
        other, suspect = odds.max(1)
        other = other - log_sum
        t_variance = t_variance.maximum(settings.least_variance(curvature))
        t_variance = t_variance + covering(other)[:, None] * t.square()
        if exact:
            other = other - _UNMOVED_HANDICAP
            excess, outlier = excess.maximum(other), suspect.where(other > excess, outlier)
    settled = stride < _SETTLED_STEP
    others = torch.arange(choice.states, device=encoder.centre.device) != choice.state
    return table_of(
        mean=targets + moved,
        spread=root(observed.variance(encoder, t_variance)),
        settings=probability,
        evidence=evidence,
        states=evidence[:, None].masked_fill(others, IMPOSSIBLE),
        best=evidence,
        state=evidence.new_full(evidence.shape, choice.state),
        regime=evidence.new_full(evidence.shape, choice.regime),
        message=settings.message(pull - bent, t, t_variance, curvature) if to_smooth else t[:, :0],
        fits=fits,
        settled=settled,
        sound=fits & settled & settings.near(t) & plain,
        without_outlier=(evidence + excess).where(evidence > DIVERGED, IMPOSSIBLE),
        outlier=outlier,
    )


def intervene_shifted(
    decoder: Decoder,
    encoder: Encoder,
    choice: Choice,
    exact: bool,
    to_smooth: bool,
    pattern: Pattern,
    readings: Tensor,
    offset: Tensor,
    *given: Tensor,
) -> Tensor:
    """`intervene`, with each sample's prior shifted by its row of `offset`."""
    shifted = Shifted(decoder, offset, readings.shape[1])
    return intervene(shifted, encoder, choice, exact, to_smooth, pattern, readings, *given)


def _overruled(
    encoder: Encoder, curvature: Curvature, readings: Tensor, pull: Tensor, t: Tensor
) -> Tensor:
    """For each reading that reports a setting, its χ² against what the others say of that.

    Such a reading holds its setting fast, so it leaves no residual of its own.
    """
    assert encoder.reports is not None
    present = (~readings.isnan()).to(t.dtype)
    slope = solve(pull, curvature.root) / curvature.variance - curvature.precision[1] * t
    others = (curvature.precision[1] - present @ encoder.report_precision).clamp(min=_UNSEEN)
    return (slope.detach().square() / others) @ encoder.reports * present


def linear_evidence(
    marginal: Marginal, log_prior: float, pattern: Pattern, readings: Tensor
) -> Tensor:
    """log p(X, Zs) by the tangent alone, with the settings relaxed.

    Returns:
        Three columns: the log evidence, what rejecting one reading would add, and that reading.
    """
    observed = Observed(marginal, readings, pattern)
    pull, rest_after = observed.pull(readings - marginal.centre)
    rest = rest_after(t := solve(pull, observed.curvature.root))
    noise = rest @ marginal.weight
    misfit = (noise * rest).sum(1) + (t / marginal.settings.relaxed_spread).square().sum(1)
    relief, outlier = (marginal.doubt + 0.5 * noise.square() / observed.noise_variance(True)).max(1)
    evidence = log_prior - 0.5 * (misfit + observed.log_det)
    return torch.stack([evidence, relief.clamp(min=0), outlier.to(evidence.dtype)], dim=1)


def _limit(freedom: Tensor | int) -> Tensor | float:
    """The χ² that is seldom passed, by Wilson and Hilferty's cube-root approximation."""
    ninth = 2 / (9 * freedom)
    return freedom * (1 - ninth + _FALSE_ALARM_Z * ninth**0.5) ** 3
