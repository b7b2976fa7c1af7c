"""q(Zc | X, Zs): the exact posterior of the decoder's tangent, in one state and regime.

With the tangent X = X₀ + Zc A + t T + noise, and r = X − X₀ − t T,

    W = (I + AᵀA)⁻¹,   E[Zc] = r W Aᵀ,   E[noise] = r W,   −2 log p = r W rᵀ − log det W.

Whatever is linear in Zc is folded into one matrix on r, so Zc itself is seldom formed. Two things
make that less work on a large system. Where there are more readings than the decoder has inputs, it
goes by way of the inputs. And the few elements of Zc that move many readings are found first: given
those, each reading bears only on its own neighbourhood.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gridinv.bad_data import FALSE_OUTLIER
from gridinv.ciirl.decoder import Tangent
from gridinv.ciirl.gaps import Gaps, Pattern
from gridinv.ciirl.posterior import IMPOSSIBLE
from gridinv.ciirl.settings import Curvature, Settings
from gridinv.ciirl.tails import Direct, Tails
from gridinv.ciirl.triangles import times

# The size of a step is taken along the few directions that move the targets most.
_STEP_DIRECTIONS = 4
# They are found by so many rounds of subspace iteration on so many vectors.
_STEP_ROUNDS, _STEP_VECTORS = 2, 12
# Noise is near to Gaussian, but causes are not. The tests allow them this much more variance.
HEAVY_TAILS = 3.5
# No regime is quite the true one, so what the readings leave open errs by this much more variance.
MISFIT = 1.65
# Past this many elements of Zc, a variance is taken from so many draws. Its root is good to 5%.
_MOST_FOLLOWED, _DRAWS = 1200, 200
# With this many readings and inputs or more, so many elements of Zc are found first.
_LARGE, _FOUND_FIRST = 200, 8


class Marginal:
    """p(X | Zs) for the tangent (X₀, A, T), in the type and on the device of `like`.

    Args:
        tails: How much more variance than its prior's a cause may show, and not be a gross error.

    Attributes:
        centre, by_setting: X₀ and T.
        weight: W. `precision` is the same in float64.
        pull: r ↦ b, the slope of the settings' log likelihood. `exact_pull` is in float64.
        doubt: The log odds that each reading is a gross error, before its residual is seen.
            `meter_doubt` is the same without the `reports`.
        log_det: −log det W.
        reports: (settings, readings): 1 where a reading gives a setting and nothing else. None if
            no reading does.
    """

    def __init__(
        self,
        centre: Tensor,
        by_code: Tensor,
        by_setting: Tensor,
        settings: Settings,
        like: Tensor,
        tails: float = HEAVY_TAILS,
    ) -> None:
        lower = _root(by_code)
        self.settings, self._like = settings, like
        self.precision = precision = torch.cholesky_inverse(lower).to(like.device)
        self.exact_pull = precision @ by_setting.T.to(like.device)
        self.exact_curvature = (by_setting.to(like.device) @ self.exact_pull)[None]
        self.curvature = settings.curvature(self.exact_curvature)
        self.centre, self.by_setting = self._keep(centre), self._keep(by_setting)
        self.weight, self.pull = self._keep(precision), self._keep(self.exact_pull)
        self.noise_variance = self._keep(precision.diagonal())
        from_noise = precision.square().sum(1) / precision.diagonal()
        tolerance = 1 + 2 * tails * (1 - from_noise) ** 2  # the tail grows with the prior's share
        self.doubt = self._keep(-0.5 * _outlier_limit(len(centre)) * tolerance)
        self.log_det = float(2 * lower.diagonal().log().sum())
        reports = (by_setting != 0) & (by_code == 0).all(0)
        self.reports = self._keep(reports) if reports.any() else None
        self.report_precision = self._keep((by_setting.square() * reports).T)
        self.meter_doubt = self.doubt.masked_fill(reports.any(0).to(like.device), IMPOSSIBLE)

    def _keep(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._like).contiguous()


class Encoder(Marginal):
    """The same with the posterior of Zc, and of what follows from it.

    Attributes:
        code: r ↦ E[Zc].
        gain: r ↦ the change in the first `spreads` targets.
        step: r ↦ the size of that change in standard deviations, in a few parts.
        variance: That of those targets, given the settings.
        effect: Each setting's on those, once Zc has made up for it.
        widening: The settings' variances ↦ what they add to the variance.
        tails: Those of the causes that are read directly, if any are.
    """

    def __init__(
        self,
        tangent: Tangent,
        settings: Settings,
        spreads: int,
        like: Tensor,
        tails: float = HEAVY_TAILS,
    ) -> None:
        by, setting, keep, factor = tangent.by_input, tangent.by_setting, self._keep, tangent.factor
        by_code = factor @ by
        super().__init__(tangent.readings, by_code, setting.readings, settings, like, tails)
        to_noise = self.precision.cpu()
        self.tails: Tails | None = None
        if tangent.direct is not None:
            self._add_tails(tangent.direct, tangent, by_code, tails)
        code = to_code = to_noise @ by_code.T
        first = torch.arange(0)
        if min(by.shape) >= _LARGE:
            reach = (by_code.abs() / by_code.norm(dim=0).clamp(min=1)).sqrt().sum(1)
            first = reach.topk(min(_FOUND_FIRST, len(reach))).indices
            to_noise, to_code = _given(by_code, first)
        to_input, count = (factor.T @ to_code.T).T, len(code)
        by_way_of_inputs = count > len(by)
        moves = torch.eye(len(by), dtype=by.dtype) if by_way_of_inputs else to_input
        noise = -by if by_way_of_inputs else to_noise
        causes, targets = tangent.cause_change(moves), tangent.target_change(moves)
        if by_way_of_inputs:  # the estimate is linear in the inputs, and so is what it misses
            to_inputs = to_input[:count] + code[:, first] @ to_input[count:]
            gain = to_inputs @ targets[:, :spreads]
            missed = _prior_moves(factor) @ (moves - by @ to_inputs)
            unexplained = missed.to(like.dtype) @ targets[:, :spreads].to(like.dtype)
        else:
            gain = targets[:count, :spreads] + code[:, first] @ targets[count:, :spreads]
            moves = _prior_moves(factor)
            moved = tangent.target_change(moves)[:, :spreads]
            unexplained = torch.addmm(moved, moves @ by, gain, alpha=-1)
        variance = MISFIT * unexplained.square().sum(0) + gain.square().sum(0)
        effect = setting.targets[:, :spreads] - setting.readings @ gain
        step = gain * ((variance + 1e-3 * variance.median()) * spreads + 1e-30) ** -0.5
        no_noise = torch.zeros_like(setting.readings)
        encode = [[noise, causes], [no_noise, setting.causes]]

        self.code, self._first = keep(code), keep(code[:, first])
        self.step = keep(_main_directions(step))
        self.gain, self.variance = keep(gain), keep(variance + tangent.extra_variance)
        self.effect, self.widening = keep(effect), keep(effect.square())
        self._start = keep(torch.cat([torch.zeros(count), tangent.causes]))
        self._encode = keep(torch.cat([torch.cat(row, dim=1) for row in encode]))
        self._correct = keep(torch.cat([noise, targets], dim=1))
        self._to_input = keep(to_input) if by_way_of_inputs else None
        added = torch.arange(len(by) - tangent.additive, len(by))
        moves = (added[:, None] == torch.arange(len(by))).to(by.dtype)
        self._added = keep(by[added]), keep(tangent.target_change(moves))
        self._to_added = keep(by[added].T)

    def _add_tails(self, direct: Direct, tangent: Tangent, by_code: Tensor, tails: float) -> None:
        precision, own = self.precision.cpu(), direct.readings
        by_cause = direct.inputs @ tangent.by_input
        unit = by_cause[torch.arange(len(own)), own][:, None]
        causes, spread = tangent.cause_change(direct.inputs), (1 + by_code.square().sum(0)).sqrt()
        parts = by_cause / unit, causes / unit, precision, spread
        self.tails = Tails(direct, *parts, tails, self._like)
        self.meter_doubt = self.meter_doubt.masked_fill(self.tails.is_direct, IMPOSSIBLE)

    def complete(self, noise: Tensor, *decoded: Tensor) -> list[Tensor]:
        """The decoder's readings, and then its targets, with what `Tangent.additive` adds."""
        if not self._to_added.shape[1]:
            return list(decoded)
        code = noise @ self._to_added
        return [torch.addmm(part, code, by) for part, by in zip(decoded, self._added, strict=False)]

    def encode(self, r: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """E[noise] and the causes, given the settings t."""
        given = torch.cat([self._reduced(r), t], dim=1)
        return self._parts(r, torch.addmm(self._start, given, self._encode))

    def correct(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """How E[noise] and the targets change when the readings change by r."""
        return self._parts(r, self._reduced(r) @ self._correct)

    def _reduced(self, r: Tensor) -> Tensor:
        r = torch.cat([r, r @ self._first], dim=1) if self._first.shape[1] else r
        return r if self._to_input is None else r @ self._to_input

    def _parts(self, r: Tensor, both: Tensor) -> tuple[Tensor, Tensor]:
        noise, rest = both[:, : r.shape[1]], both[:, r.shape[1] :]
        return noise if self._to_input is None else noise + r, rest


class Observed:
    """A marginal as it applies to one batch, whose readings may have gaps.

    Attributes:
        count: How many readings each sample has.
    """

    def __init__(self, marginal: Marginal, readings: Tensor, pattern: Pattern) -> None:
        self._marginal = marginal
        self._gaps = Gaps(marginal.precision, readings, pattern) if pattern.most else None
        self.curvature: Curvature = marginal.curvature
        self.log_det: Tensor | float = marginal.log_det
        self.count: Tensor | int = len(marginal.centre)
        if self._gaps is not None:
            self._lost = self._gaps.factor(marginal.exact_pull)
            curvature = marginal.exact_curvature - self._lost.mT @ self._lost
            self.curvature = marginal.settings.curvature(curvature)
            self.log_det = (marginal.log_det + self._gaps.log_det).to(marginal.centre.dtype)
            self.count = len(marginal.centre) - self._gaps.count

    def fill(self, r: Tensor) -> Tensor:
        return r if self._gaps is None else self._gaps.fill(r)

    def pull(self, r: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The settings' pull, and the map from settings t to r − t T with its gaps filled."""
        marginal, gaps = self._marginal, self._gaps
        if gaps is None:
            return r @ marginal.pull, lambda t: torch.addmm(r, t, marginal.by_setting, alpha=-1)
        r, u = gaps.pull_on(r)

        def rest(t: Tensor) -> Tensor:
            moved = torch.addmm(r, t, marginal.by_setting, alpha=-1)
            return gaps.relieved(moved, u - times(t.double(), self._lost.mT))

        return r @ marginal.pull - times(u, self._lost).to(r.dtype), rest

    def unmoved(self, noise: Tensor, t: Tensor) -> Tensor:
        """What E[noise] would be with the settings at 0, and not at t."""
        noise = torch.addmm(noise, t, self._marginal.pull.T)
        if self._gaps is None:
            return noise
        return noise - self._gaps.relief(times(t.double(), self._lost.mT)).to(t.dtype)

    def variance(self, encoder: Encoder, setting_variance: Tensor) -> Tensor:
        """The variance of the targets."""
        variance = torch.addmm(encoder.variance, setting_variance, encoder.widening)
        if self._gaps is None:
            return variance
        lost = self._gaps.factor(encoder.gain)
        # A setting's effect is effect + shiftᵀ lost: with a reading gone, less of it is undone.
        shift = self._lost.to(lost.dtype)
        if len(lost) == 1 < len(variance):
            added = (encoder.effect + shift[0].T @ lost[0]).square() - encoder.widening
            return torch.addmm(variance + lost.square().sum(1), setting_variance, added)
        if shift.shape[2] < shift.shape[1]:  # the same by the way that is shorter for many gaps
            effect = torch.baddbmm(encoder.effect, shift.mT, lost)
            return (
                encoder.variance + lost.square().sum(1) + times(setting_variance, effect.square())
            )
        weighted = shift * setting_variance[:, None, :]
        partner = torch.baddbmm(lost + (2 * weighted) @ encoder.effect, weighted @ shift.mT, lost)
        return variance + (lost * partner).sum(1)

    def noise_variance(self, exact: bool) -> Tensor:
        """The variance of E[noise]. Unless `exact`, the bound that ignores the gaps."""
        variance, precision = self._marginal.noise_variance, self._marginal.precision
        if self._gaps is None or not exact:
            return variance
        kept = precision.diagonal() - self._gaps.factor(precision).square().sum(1)
        return torch.maximum(kept.to(variance.dtype), 1e-4 * variance)


def _prior_moves(factor: Tensor) -> Tensor:
    """Rows of changes in the inputs whose squares add up to the prior's covariance, or nearly."""
    if len(factor) <= _MOST_FOLLOWED:
        return factor.to_dense()
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(len(factor), _DRAWS, dtype=factor.dtype, generator=generator)
    return (factor.T @ draws).T / math.sqrt(_DRAWS)


def _main_directions(matrix: Tensor) -> Tensor:
    """The first few left singular vectors, each times its singular value."""
    basis = torch.eye(len(matrix), dtype=matrix.dtype)
    if len(matrix) > 2 * _STEP_ROUNDS * _STEP_VECTORS:
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(len(matrix), _STEP_VECTORS, dtype=matrix.dtype, generator=generator)
        for _ in range(_STEP_ROUNDS):
            basis = torch.linalg.qr(matrix @ (matrix.T @ basis)).Q
    small = basis.T @ matrix
    sizes, directions = torch.linalg.eigh(small @ small.T)
    return basis @ (directions * sizes.clamp(min=0).sqrt())[:, -_STEP_DIRECTIONS:]


def _root(by_code: Tensor) -> Tensor:
    """The Cholesky factor of the readings' covariance."""
    return torch.linalg.cholesky(by_code.T @ by_code + torch.eye(by_code.shape[1]))


def _given(by_code: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """The maps from [r, the `first` elements of E[Zc]] to E[noise], and to all of E[Zc]."""
    others = by_code.index_fill(0, first, 0)
    precision = torch.cholesky_inverse(_root(others))
    to_noise = torch.cat([precision, -by_code[first] @ precision])
    to_code = to_noise @ others.T
    to_code[len(precision) + torch.arange(len(first)), first] = 1
    return to_noise, to_code


def _outlier_limit(readings: int) -> float:
    """The square of the normalised residual that one of so many sound readings seldom passes."""
    tail = 2 * math.log(readings / FALSE_OUTLIER)
    return tail - math.log(math.pi / 2 * tail)
