"""q(Zc | X, Zs): the exact posterior of the decoder's tangent, in one state and regime.

With the tangent X = X₀ + Zc A + t T + noise, and r = X − X₀ − t T,

    W = (I + AᵀA)⁻¹,   E[Zc] = r W Aᵀ,   E[noise] = r W,   −2 log p = r W rᵀ − log det W.

Whatever is linear in Zc is folded into one matrix on r, so Zc itself is seldom formed.
"""

import math

import torch
from torch import Tensor

from gridinv.ciirl.decoder import Tangent
from gridinv.ciirl.gaps import Gaps
from gridinv.ciirl.settings import Curvature, Settings

# The size of a step is taken along the few directions that move the targets most.
_STEP_DIRECTIONS = 4
# Noise is near to Gaussian, but causes are not. The tests allow them this much more variance.
HEAVY_TAILS = 3.5
# No regime is quite the true one, so what the readings leave open errs by this much more variance.
_MISFIT = 1.3
# The chance that one of a sound sample's readings stands out.
_FALSE_OUTLIER = 3e-3


class Encoder:
    """The matrices of one state and regime, in the type and on the device of `like`.

    Attributes:
        centre: X₀.
        by_setting: T.
        pull: r ↦ b, the slope of the settings' log likelihood.
        code: r ↦ E[Zc].
        noise: r ↦ E[noise], then the step that r causes in the targets, in standard deviations.
        doubt: The log odds that each reading is a gross error, before its residual is seen.
        start, encode: [r, t] ↦ E[noise] and the causes.
        gain: r ↦ the change in the targets.
        variance: That of the targets, given the settings.
        widening: The settings' variances ↦ what they add to it.
        log_det: −log det W.
    """

    def __init__(self, tangent: Tangent, settings: Settings, spreads: int, like: Tensor) -> None:
        def keep(tensor: Tensor) -> Tensor:
            return tensor.to(like).contiguous()

        code, setting = tangent.by_code, tangent.by_setting
        count = code.readings.shape[1]
        lower = torch.linalg.cholesky(code.readings.T @ code.readings + torch.eye(count))
        precision = torch.cholesky_inverse(lower)
        to_code = precision @ code.readings.T
        gain = to_code @ code.targets
        unexplained = code.targets[:, :spreads] - code.readings @ gain[:, :spreads]
        variance = _MISFIT * unexplained.square().sum(0) + gain[:, :spreads].square().sum(0)
        effect = setting.targets[:, :spreads] - setting.readings @ gain[:, :spreads]
        step = gain[:, :spreads] * ((variance + 1e-3 * variance.median()) * spreads + 1e-30) ** -0.5
        sizes, directions = torch.linalg.eigh(step @ step.T)
        step = (directions * sizes.clamp(min=0).sqrt())[:, -_STEP_DIRECTIONS:]
        no_noise = torch.zeros_like(setting.readings)
        encode = [[precision, to_code @ code.causes], [no_noise, setting.causes]]

        self.settings, self.spreads = settings, spreads
        self.precision = precision.to(like.device)
        self.exact_pull = (precision @ setting.readings.T).to(like.device)
        self.exact_curvature = (setting.readings.to(like.device) @ self.exact_pull)[None]
        self.curvature = settings.curvature(self.exact_curvature)
        self.centre, self.by_setting = keep(tangent.readings), keep(setting.readings)
        self.pull, self.code = keep(self.exact_pull), keep(to_code)
        self.noise = keep(torch.cat([precision, step], dim=1))
        self.noise_variance = keep(precision.diagonal())
        from_noise = precision.square().sum(1) / precision.diagonal()
        self.doubt = keep(
            -0.5 * _outlier_limit(count) * (HEAVY_TAILS - (HEAVY_TAILS - 1) * from_noise)
        )
        self.start = keep(torch.cat([torch.zeros(count), tangent.causes]))
        self.encode = keep(torch.cat([torch.cat(row, dim=1) for row in encode]))
        self.gain, self.variance = keep(gain), keep(variance)
        self.effect, self.widening = keep(effect), keep(effect.square())
        self.log_det = float(2 * lower.diagonal().log().sum())


class Observed:
    """An encoder as it applies to one batch, whose readings may have gaps.

    Attributes:
        count: How many readings each sample has.
    """

    def __init__(self, encoder: Encoder, places: Tensor) -> None:
        self.encoder = encoder
        self.gaps = Gaps(encoder.precision, places) if places.shape[1] else None
        self.curvature: Curvature = encoder.curvature
        self.log_det: Tensor | float = encoder.log_det
        self.count: Tensor | int = len(encoder.centre)
        if self.gaps is not None:
            self._lost = self.gaps.factor(encoder.exact_pull)
            curvature = encoder.exact_curvature - self._lost.mT @ self._lost
            self.curvature = encoder.settings.curvature(curvature)
            self.log_det = (encoder.log_det + self.gaps.log_det).to(encoder.centre.dtype)
            self.count = len(encoder.centre) - self.gaps.count

    def fill(self, r: Tensor) -> Tensor:
        return r if self.gaps is None else self.gaps.fill(r)

    def variance(self, setting_variance: Tensor) -> Tensor:
        """The variance of the targets."""
        encoder = self.encoder
        if self.gaps is None:
            return torch.addmm(encoder.variance, setting_variance, encoder.widening)
        lost = self.gaps.factor(encoder.gain[:, : encoder.spreads])
        # A setting's effect is effect + shiftᵀ lost: with a reading gone, less of it is undone.
        shift = self._lost.to(lost.dtype)
        weighted = shift * setting_variance[:, None, :]
        if len(lost) == 1:
            widening = (encoder.effect + shift[0].T @ lost[0]).square()
            return torch.addmm(encoder.variance + lost.square().sum(1), setting_variance, widening)
        partner = torch.baddbmm(lost + 2 * (weighted @ encoder.effect), weighted @ shift.mT, lost)
        added = encoder.variance + (lost * partner).sum(1)
        return torch.addmm(added, setting_variance, encoder.widening).clamp(min=0)

    def noise_variance(self, exact: bool) -> Tensor:
        """The variance of E[noise]. Unless `exact`, the bound that ignores the gaps."""
        variance = self.encoder.noise_variance
        if self.gaps is None or not exact:
            return variance
        lost = self.gaps.factor(self.encoder.precision).square().sum(1)
        kept = (self.encoder.precision.diagonal() - lost).to(variance.dtype)
        return torch.maximum(kept, 1e-4 * variance)


def _outlier_limit(readings: int) -> float:
    """The square of the normalised residual that one of so many sound readings seldom passes."""
    tail = 2 * math.log(readings / _FALSE_OUTLIER)
    return tail - math.log(math.pi / 2 * tail)
