"""The meters' series, and the likelihood that they give: see `likelihood` for the model.

A missing voltage, or a missing current, is one more hidden factor in its snapshot.
"""

import numpy as np
from scipy import linalg

from gridinv.physics.arrays import Flags, Phasors, Reals
from gridinv.recovery.bursts import Trends
from gridinv.recovery.likelihood import Likelihood, SunResponse
from gridinv.recovery.tree import Tree, real_form

KVAR_A_KW = 0.2
"""Taken for a meter with no kvar. Large appliances draw none, and small ones about 0.4."""
# No voltmeter is trusted to less than this share of its reading.
_FINEST = 1e-4
# A voltage this many standard deviations from what all other readings imply is left out.
_OUTLIER = 7.0
_FACTOR_STEPS, _BLOCK_ROWS = 4, 24
# A hidden factor's correlation with the sun is taken to be of this size.
_FOLLOWS_SUN = 0.5


class _Regression:
    """A ridge regression on the currents. Generalised cross-validation picks its penalty."""

    def __init__(self, c: Reals, freedom: float) -> None:
        self._axes, sizes, _ = linalg.svd(c, full_matrices=False)
        ridges = (np.mean(sizes**2) + 1e-12) * np.logspace(-5, 3, 9)[:, None]
        kept = sizes**2 / (sizes**2 + ridges)
        self._kept, self._freedom = kept[kept.sum(axis=1) < 0.7 * freedom], freedom

    def left(self, e: Reals) -> Reals:
        """What no Z at all would explain of e, scaled up for what the fit takes of mere noise."""
        projected = self._axes.T @ e
        taken = 2 * self._kept - self._kept**2
        squares = (e**2).sum(axis=0) - taken @ projected**2
        best = np.argmin(np.median(squares, axis=1) / (self._freedom - self._kept.sum(axis=1)) ** 2)
        left = e - self._axes @ (self._kept[best, :, None] * projected)
        return left / np.sqrt(1 - taken[best].sum() / self._freedom)


class MeterSeries:
    """A history, with what is known so far of its gaps, its outliers and Σ.

    Args:
        volts, amps: (snapshots, meters), with NaN in the gaps. `amps` is conj(S) / |V|.
        seconds: Each snapshot's time, in order, or None.

    Attributes:
        volts, amps: The same with the gaps filled.
        noise, factors: Σ = diag(noise²) + factors @ factors.T.
        outliers: The voltages that are left out.
        residuals: e, with its expected value in the gaps.
    """

    def __init__(self, volts: Reals, amps: Phasors, seconds: Reals | None) -> None:
        self.meters, self.lacks_kvar = volts.shape[1], np.isnan(amps.imag).all(axis=0)
        amps = np.where(self.lacks_kvar, amps.real, amps)
        amps[np.isnan(amps)] = complex(np.nan, np.nan)
        self.trends = Trends(seconds, amps)
        amps[:, self.lacks_kvar] *= 1 - 1j * KVAR_A_KW
        self._given = np.hstack([volts, amps.real, amps.imag])
        self.has_volts, self.has_amps = ~np.isnan(volts), ~np.isnan(amps)
        self.outliers = np.zeros(volts.shape, dtype=bool)
        self._filled = self.trends.filled(self._given)
        self._filled[:, : self.meters][:, ~self.has_volts.any(axis=0)] = np.nanmean(volts)
        self._floor = _FINEST * float(np.nanmean(volts))
        self.freedom = self.trends.freedom * len(volts)
        self._regression = _Regression(self._bursts(self._filled)[1], self.freedom)
        self.residuals = self._regression.left(self._bursts(self._filled)[0])
        self._factorise(self.residuals.T @ self.residuals / self.freedom)

    @property
    def volts(self) -> Reals:
        return self._filled[:, : self.meters]

    @property
    def amps(self) -> Phasors:
        _, active, reactive = np.hsplit(self._filled, 3)
        return active + 1j * reactive

    @property
    def covariance(self) -> Reals:
        return np.diag(self.noise**2) + self.factors @ self.factors.T

    def _linear(self, tree: Tree | None) -> Reals:
        """[v, Re c, Im c]. The tree's angles make their relation exactly linear."""
        volts, amps = self.volts, self.amps
        if tree is not None:
            turn = np.exp(1j * tree.angles(volts, amps))
            volts, amps = volts * turn.real, amps * turn
        return np.hstack([volts, amps.real, amps.imag])

    def hidden_bursts(self) -> Reals:
        """The residuals, less all that the metered currents could explain."""
        return self._regression.left(self.residuals)

    def misfit(self) -> float:
        """The share of the residuals' variance that the metered currents would explain."""
        return 1 - float(np.sum(self.hidden_bursts() ** 2) / np.sum(self.residuals**2))

    def dispersion(self) -> float:
        """The variance of a fitted impedance, over what independent snapshots would give.

        Bursts last for several snapshots, and hidden ones come at the same hours as metered ones.
        It is the scatter of Σₜ e c between blocks of snapshots, for each voltage and each current.
        """
        series = self.residuals, self._bursts(self._filled)[1][:, : self.meters]
        e, c = (own / np.linalg.norm(own, axis=0).clip(min=1e-30) for own in series)
        blocks = np.array_split(np.arange(len(e)), len(e) // _BLOCK_ROWS)
        found = sum(np.sum((e[rows].T @ c[rows]) ** 2) for rows in blocks)
        return max(float(found * self.freedom / (np.sum(e**2) * np.sum(c**2))), 1.0)

    def unexplained(self, tree: Tree) -> Reals:
        """Each voltage with the drop of all metered loads added back, trends and all."""
        series = self._linear(tree)
        return series[:, : self.meters] + series[:, self.meters :] @ real_form(tree.matrix).T

    def _bursts(self, series: Reals) -> tuple[Reals, Reals]:
        """v and c, with zero in the gaps."""
        given = np.hstack([self.has_volts & ~self.outliers, self.has_amps, self.has_amps])
        bursts = given * (series - self.trends(series))
        return bursts[:, : self.meters], bursts[:, self.meters :]

    def _sun(self, series: Reals, a: Reals) -> SunResponse:
        """The response to the sun, as one more snapshot, in which the hidden factors are wide.

        Solar draws no kvar, so this tells R from X even if each home keeps to one power factor.
        """
        response = self.trends.sun @ series
        volts, active, reactive = np.split(response, 3)
        hidden = self.factors @ self.factors.T if self.factors.size else self.covariance
        covariance = self.covariance + _FOLLOWS_SUN**2 * self.freedom * hidden
        unsure = np.abs(response[self.meters :]) * np.tile(1 - self.has_amps.mean(axis=0), 2)
        covariance += (a * unsure**2) @ a.T
        covariance += np.diag((volts * (1 - self.has_volts.mean(axis=0))) ** 2)
        weight = linalg.inv(covariance + np.diag(1e12 * ~self.has_volts.any(axis=0)))
        e = volts + a @ response[self.meters :]
        return SunResponse(volts, active + 1j * reactive, weight / max(e @ weight @ e / len(e), 1))

    def _factorise(self, covariance: Reals) -> None:
        """Keep the factors that stand out of the spectrum of pure noise (Marchenko and Pastur)."""
        covariance = covariance + self._floor**2 * np.eye(self.meters)
        edge = (1 + np.sqrt(self.meters / self.freedom)) ** 2
        variance = 1 / linalg.inv(covariance + 1e-3 * np.diag(covariance.diagonal())).diagonal()
        variance = variance.clip(min=np.median(variance)) * edge**0.5
        for _ in range(_FACTOR_STEPS):
            scale = np.sqrt(variance)
            sizes, axes = linalg.eigh(covariance / np.outer(scale, scale))
            kept = sizes > 1.1 * edge
            factors = scale[:, None] * axes[:, kept] * np.sqrt(sizes[kept] - 1)
            variance = (covariance.diagonal() - (factors**2).sum(axis=1)).clip(min=self._floor**2)
        self.noise, self.factors = np.sqrt(variance), factors

    def likelihood(self, tree: Tree | None, trusted: bool = True) -> Likelihood:
        """The quadratic about a tree, or about Z = 0. With a tree, Σ and the gaps are updated.

        Args:
            trusted: Σ may take up the tree's misfit. Until then the misfit is kept in sight.
        """
        series = self._linear(tree)
        v, c = self._bursts(series)
        a = np.zeros((self.meters, 2 * self.meters)) if tree is None else real_form(tree.matrix)
        e = v + c @ a.T
        spread = (c**2).sum(axis=0) / np.tile(self.has_amps.sum(axis=0), 2).clip(min=1)
        weighted, weight, hidden = self._weigh(e, a, spread)
        if tree is not None:
            for _ in range(2):
                covariance = self.covariance
                self.residuals = weighted @ covariance
                unseen = covariance - covariance @ weight @ covariance
                left = self.residuals if trusted else self._regression.left(self.residuals)
                self._factorise(left.T @ left / self.freedom + unseen)
                weighted, weight, hidden = self._weigh(e, a, spread)
            fill = np.hstack([self.residuals - (c + hidden) @ a.T, hidden])
            self._set_aside(np.abs(weighted) > _OUTLIER * np.sqrt(weight.diagonal()), fill)
        scatter, k = c.T @ c, np.arange(self.meters)
        present = self.has_volts.mean(axis=0).clip(min=1e-9)
        together = (self.has_volts & self.has_amps).sum(axis=0) / self.has_amps.sum(axis=0).clip(1)
        more = weight.diagonal() * (together / present - 1).clip(min=0)
        own = more[:, None, None] * scatter.reshape(2, self.meters, 2, -1)[:, k, :, k]
        likelihood = Likelihood(weight, scatter, own, -weighted.T @ c, self._sun(series, a))
        likelihood.pull[:] += likelihood.curvature(a)
        return likelihood

    def _set_aside(self, outliers: Flags, fill: Reals) -> None:
        self.outliers |= outliers & self.has_volts
        given = self._given.copy()
        given[:, : self.meters][self.outliers] = np.nan
        self._filled = self.trends.filled(given, self._filled, fill)

    def _weigh(self, e: Reals, a: Reals, spread: Reals) -> tuple[Reals, Reals, Reals]:
        """Σₜ⁻¹ e for each snapshot, the mean of Σₜ⁻¹, and the expected missing currents."""
        full, count = linalg.inv(self.covariance), self.meters
        effects = np.hstack([np.eye(count), a * np.sqrt(spread)])
        seen = full @ effects
        gram = effects.T @ seen + np.diag(np.repeat([0, 1, 1], count))
        gaps = ~np.hstack([self.has_volts & ~self.outliers, self.has_amps, self.has_amps])
        evidence, causes, lost = e @ seen, np.zeros(gaps.shape), np.zeros(gram.shape)
        patterns: dict[bytes, list[int]] = {}
        for row, pattern in enumerate(np.packbits(gaps, axis=1)):
            patterns.setdefault(pattern.tobytes(), []).append(row)
        for rows in map(np.array, patterns.values()):
            own = np.flatnonzero(gaps[rows[0]])
            posterior = np.linalg.inv(gram[np.ix_(own, own)])
            causes[np.ix_(rows, own)] = evidence[np.ix_(rows, own)] @ posterior
            lost[np.ix_(own, own)] += len(rows) / len(e) * posterior
        weight = full - seen @ lost @ seen.T
        weight += 1e-9 * np.diag(full.diagonal())
        return e @ full - causes @ seen.T, weight, -causes[:, count:] * np.sqrt(spread)
