"""The optimality conditions linearised at one point, and the uncertainty that follows from them.

With A = ∂F/∂x, B = ∂F/∂y, and H, D the derivatives of h / σ, the sparse symmetric system is

    ⎡ 0   0   Aᵀ  Hᵀ ⎤
    ⎢ 0  −Λ   Bᵀ  Dᵀ ⎥      Λ = Eᵀ E / spread²
    ⎢ A   B   0   0  ⎥
    ⎣ H   D   0   I  ⎦

It never forms the gain matrix, whose condition number is the square of this one's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.wls.bordered import DENSE_COLUMN, Bordered
from gridinv.physics.wls.conditions import TINY, Conditions

# A free input is given this many times the largest load as its spread, in the matrix alone. That
# keeps the matrix regular where the readings say nothing, and does not move the minimum.
_FREE_SPREAD = 1e3
# Past this many values in (unknowns × causes of noise), the covariance is sampled: first the
# pseudo-measurements' part, and with many readings theirs too.
_EXACT_VALUES = 2e7
# A sampled standard deviation is then good to 7%.
DRAWS = 100
# The causes are followed in blocks of about this many values, and of so many at least.
_BLOCK_VALUES, _FEWEST_COLUMNS = 2**20, 16
_BALANCING_ROUNDS = 3
# A reading that keeps less than this share of its variance in its residual is critical.
CRITICAL_SHARE = 1e-8


@dataclass(frozen=True)
class Noise:
    """How noise in the readings and pseudo-measurements spreads.

    Attributes:
        variance: Of each magnitude, each angle in radians, and each μ.
        by_reading: The change in the same for a change of one σ in each reading, a row each.
        steps: The change in w for the same, a column each.
        determined: How many of the free inputs the readings fix.
        draws: Unless `is_exact`, columns whose squares add up to `variance`. There is then nothing
            in `by_reading` or `steps`.
    """

    variance: Reals
    by_reading: Reals
    steps: Reals
    determined: int
    draws: Reals | None


def is_exact(conditions: Conditions) -> bool:
    """Whether the readings are few enough to follow the noise of each on its own."""
    return _affords(conditions, len(conditions.meters))


def _affords(conditions: Conditions, causes: int) -> bool:
    return causes * conditions.lift.shape[0] <= _EXACT_VALUES


def causes_of(size: Reals, exact: bool) -> Reals:
    """Changes of w whose squares add up to size²: one for each entry, or a few random ones."""
    each = sparse.diags_array(size).tocsc()[:, np.flatnonzero(size)]
    if exact:
        return each.toarray()
    return each @ np.random.default_rng(0).standard_normal((each.shape[1], DRAWS)) / DRAWS**0.5


class Tangent:
    """The factorised system at the unknowns w of one snapshot, with the readings `used`.

    Attributes:
        spread: The inputs' spreads as the matrix has them.

    Args:
        curved: Add the curvature of currents that read less than their estimate. Without it,
            Gauss-Newton swings a small current from side to side.
    """

    def __init__(
        self, conditions: Conditions, w: Reals, used: Flags, *, curved: bool = False
    ) -> None:
        self.conditions, self.w, self.used = conditions, w, used
        self._x = conditions.solution(w)
        power = np.abs(w[conditions.y][: conditions.network.grid.layout.q.stop]).max(initial=1.0)
        spread = np.where(conditions.free, _FREE_SPREAD * power, conditions.spread)
        self.spread = np.where(conditions.moving, spread, 1.0)
        matrix = self._matrix(curved)
        self._scale = _balance(matrix)
        scale = sparse.diags_array(self._scale)
        first, added = 2 * len(self._x), conditions.network.grid.layout.size
        border = np.bincount(matrix.col, minlength=matrix.shape[1]) > DENSE_COLUMN
        border[: first + added] = border[first + len(spread) :] = False
        self._factors = Bordered(scale @ matrix @ scale, border)
        self._lift = sparse.csr_array(scale @ conditions.lift)

    def _matrix(self, curved: bool) -> sparse.coo_array:
        conditions, meters = self.conditions, self.conditions.meters
        by_solution, by_input = conditions.network.tangent(self._x, self.w[conditions.y])
        weigh = sparse.diags_array(self.used / meters.std_dev)
        moving = sparse.diags_array(conditions.moving.astype(float))
        slope = weigh @ meters.tangent(self._x)
        reads = sparse.hstack([slope.real, -slope.imag])
        by_input, direct = by_input @ moving, weigh @ meters.direct @ moving
        prior = conditions.own.T @ sparse.diags_array(self.spread**-2.0) @ conditions.own
        blocks = [
            [-self._curvature(slope) if curved else None, None, by_solution.T, reads.T],
            [None, -prior, by_input.T, direct.T],
            [by_solution, by_input, None, None],
            [reads, direct, None, sparse.eye_array(len(meters))],
        ]
        matrix = sparse.block_array(blocks, format="coo")
        matrix.eliminate_zeros()
        return matrix

    def _curvature(self, slope: sparse.csr_array) -> sparse.csr_array:
        """−μ/σ times the Hessian of |u|, which is 1/|u| across the direction of u."""
        conditions = self.conditions
        currents = np.flatnonzero(conditions.ammeters)
        size = np.abs(conditions.phasors(self.w, conditions.ammeters))
        size /= conditions.meters.std_dev[currents]
        excess = np.maximum(-self.w[conditions.mu][currents], 0)
        sideways = sparse.hstack([slope[currents].imag, slope[currents].real])
        return sideways.T @ sparse.diags_array(excess / (size + TINY)) @ sideways

    def _solve_sparse(self, lack: Reals) -> Reals:
        found = self._factors.solve(self._lift @ lack)
        found *= self._scale[:, None]
        return found

    def step(self, lack: Reals) -> Reals:
        """The change in w that makes up for `lack`, if the conditions were linear."""
        return self.conditions.lower @ self._solve_sparse(lack)

    @cached_property
    def noise(self) -> Noise:
        """Disturb each reading and pseudo-measurement by its own spread, and follow the effect."""
        at, exact = self.conditions, is_exact(self.conditions)
        of_prior, of_readings = np.zeros((2, at.size))
        of_prior[at.y], of_readings[at.mu] = at.moving / self.spread, 1
        if exact:
            few = at.moving.sum() <= DRAWS or _affords(at, at.moving.sum() + len(at.meters))
            causes = np.hstack([causes_of(of_prior, few), causes_of(of_readings, True)])
        else:
            causes = causes_of(of_prior + of_readings, False)
        causes[at.y] = at.own.T @ causes[at.y]
        steps, effects = self._follow(causes)
        left = np.square(steps[at.y][at.free] / self.spread[at.free, None]).sum()
        readings = slice(causes.shape[1] - exact * len(at.meters), None)
        variance = np.square(effects).sum(axis=1)
        if exact and not few:  # the covariance of μ is also its derivative by the readings
            variance[len(variance) - len(at.meters) :] = steps[at.mu, readings].diagonal()
        return Noise(
            variance=variance.clip(min=0),
            by_reading=effects[:, readings].T.copy(),
            steps=steps[:, readings].copy(),
            determined=round(at.free.sum() - left),
            draws=None if exact else effects,
        )

    def of_readings(self, readings: Indices) -> tuple[Reals, Reals]:
        """`Noise.steps` and `Noise.by_reading` for a few readings."""
        causes = np.zeros((self.conditions.size, len(readings)))
        causes[self.conditions.mu.start + readings, np.arange(len(readings))] = 1
        steps, effects = self._follow(causes)
        return steps, effects.T

    def _follow(self, causes: Reals) -> tuple[Reals, Reals]:
        """The change in w, and in the magnitudes, the angles and μ."""
        at, count = self.conditions, causes.shape[1]
        steps = np.empty(causes.shape)
        effects = np.empty((at.offsets.shape[1] + len(at.meters), count))
        width = max(_BLOCK_VALUES // at.lift.shape[0], _FEWEST_COLUMNS)
        for own in (slice(start, start + width) for start in range(0, count, width)):
            solution = self._solve_sparse(causes[:, own])
            steps[:, own] = at.lower @ solution
            effects[:, own] = np.concatenate([*self._polar(solution), steps[at.mu, own]])
        effects[: at.offsets.shape[1]] += at.offsets.T @ steps[at.y][at.offsetting]
        return steps, effects

    def _polar(self, solution: Reals) -> tuple[Reals, Reals]:
        """The change in the magnitude and in the angle of each node shown."""
        shown = self.conditions.network.grid.shown
        v: Phasors = self._x[shown, None]
        size = np.abs(v) + TINY
        along = (solution[shown] + 1j * solution[len(self._x) + shown]) * (v.conj() / size)
        return along.real, along.imag / size


class Gaps:
    """Takes readings out of a tangent for some snapshots, with no new factorisation.

    A missing reading is given the value that leaves it no residual. With W = ∂μ/∂z and M the
    missing readings, that takes W_MM⁻¹, which also widens the covariance (Woodbury's identity).

    Attributes:
        sound: False for a snapshot that lacks a critical reading, and needs its own tangent.
    """

    def __init__(self, tangent: Tangent, used: Flags) -> None:
        self.tangent = tangent
        missing = (tangent.used[:, None] & ~used).T
        self._width = width = int(missing.sum(axis=1).max(initial=0))
        self.sound = np.ones(len(missing), dtype=bool)
        if not width:
            return
        self._which = np.argsort(~missing, axis=1, kind="stable")[:, :width]
        real = np.take_along_axis(missing, self._which, axis=1)
        pairs = real[:, :, None] & real[:, None, :]
        noise = tangent.noise
        self._steps, self._by_reading, self._place = noise.steps, noise.by_reading, self._which
        if noise.draws is not None:
            readings, place = np.unique(self._which, return_inverse=True)
            self._steps, self._by_reading = tangent.of_readings(readings)
            self._place = place.reshape(self._which.shape)
        shares = self._steps[tangent.conditions.mu]
        block = shares[self._which[:, :, None], self._place[:, None, :]] * pairs
        block += np.where(real, TINY, 1)[:, :, None] * np.eye(width)
        self._inverse = np.linalg.inv(block) * pairs
        self.sound = np.abs(self._inverse).max(axis=(1, 2)) < 1 / CRITICAL_SHARE

    def step(self, w: Reals, lack: Reals, columns: np.ndarray) -> Reals:
        """The step for the snapshots `columns`, whose unknowns are w."""
        step = self.tangent.step(lack)
        if self._width:
            mu, each = self.tangent.conditions.mu, np.arange(len(columns))[:, None]
            left = (w[mu] + step[mu])[self._which[columns], each]
            shift = np.zeros((self._steps.shape[1], len(columns)))
            shift[self._place[columns], each] = (self._inverse[columns] @ left[..., None])[..., 0]
            step -= self._steps @ shift
        return step

    def variance(self) -> Reals:
        """The variance of each magnitude, angle and μ, a row a snapshot."""
        noise = self.tangent.noise
        variance = np.tile(noise.variance, (len(self.sound), 1))
        if self._width and noise.draws is not None:
            mu = noise.draws[-len(self.tangent.used) :]
            for k, (which, place) in enumerate(zip(self._which, self._place, strict=True)):
                draws = noise.draws - self._by_reading[place].T @ (self._inverse[k] @ mu[which])
                variance[k] = np.einsum("od,od->o", draws, draws)
        elif self._width:
            effects = noise.by_reading[self._which]
            change = np.einsum("bko,bko->bo", effects, self._inverse @ effects)
            change[:, -len(self.tangent.used) :] *= -1
            variance += change
        return np.maximum(variance, 0)


def _balance(matrix: sparse.coo_array) -> Reals:
    """A scale s that gives each row of diag(s) · matrix · diag(s) a largest entry near 1."""
    scale, size = np.ones(matrix.shape[0]), np.abs(matrix.data)
    for _ in range(_BALANCING_ROUNDS):
        largest = np.full(len(scale), TINY)
        np.maximum.at(largest, matrix.row, size * scale[matrix.row] * scale[matrix.col])
        scale /= np.sqrt(largest)
    return scale
