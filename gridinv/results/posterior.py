"""Draws of what an estimate leaves open, for the error bars of whatever follows from it.

To first order in one switching state and regime, standard normal causes c, which are the loads'
codes and the grid's errors, move the solution and the readings over their noise:

    F dx + B c = 0,     r = H dx + D c + noise.

A draw from the prior, less the estimate that its own readings would give, is a draw of the
estimate's error. That estimate takes one sparse solve, so the cost is linear in the grid's size.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from gridinv.ciirl.encoder import MISFIT
from gridinv.inference.estimate import Estimate
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.wls.bordered import DENSE_COLUMN, Bordered
from gridinv.results.expected import linearised
from gridinv.trained.parameters import ModelParameters

# Draws take up about this many values. The most give a standard deviation to 4%, the fewest to 9%.
_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 2**22, 64, 256
# Snapshots that lack the same readings get a factorisation of their own from this many gaps in all.
_OWN_FACTORS = 2000
# The least share of a reading's variance that is taken to stay in its residual.
_CRITICAL = 1e-14
_MOST_KEPT = 24

Maps = tuple[sparse.csr_array, sparse.csr_array | None]
"""The `phasors` and `by_stamp` of a `Posterior`."""


def alike(estimate: Estimate, rows: Indices) -> Iterator[tuple[Indices, int, int, Flags]]:
    """The rows that can share a `Posterior`, with its state, its regime and its readings.

    `rows` are in rising order, and none has failed. Those given have the fewest gaps first.
    """
    answer, used = estimate.answer, estimate.used(rows)
    gaps, packed = (~used).sum(1), np.packbits(used, axis=1)
    masks = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    mask, count = np.unique(masks, return_inverse=True, return_counts=True)[1:]
    own = (gaps * count[mask] > _OWN_FACTORS) | (gaps > _MOST_DRAWS)
    keys = np.stack([gaps, np.where(own, mask, -1), answer.load_prior[rows], answer.state[rows]])
    order = np.lexsort(keys)
    for group in np.split(order, np.flatnonzero(np.diff(keys[1:, order]).any(0)) + 1):
        if len(group):
            _, _, load_prior, state = keys[:, group[0]].tolist()
            yield rows[group], state, load_prior, used[group[0]] | ~own[group[0]]


def _draw_count(width: int) -> int:
    return int(np.clip(_VALUES // width, _FEWEST_DRAWS, _MOST_DRAWS))


class Posteriors:
    """Makes the `Posterior` of some phasors, and keeps the last few for a file's next block."""

    def __init__(self, params: ModelParameters, maps: Callable[[int], Maps]) -> None:
        """`maps` gives those of a switching state."""
        shape = maps(0)[0].shape
        size = max(shape) * _draw_count(max(shape))

        @lru_cache(maxsize=int(np.clip(_VALUES // size, 1, _MOST_KEPT)))
        def make(state: int, load_prior: int, used: bytes) -> Posterior:
            return Posterior(params, state, load_prior, np.frombuffer(used, bool), *maps(state))

        self._make = make

    def __call__(self, state: int, load_prior: int, used: Flags) -> "Posterior":
        return self._make(state, load_prior, used.tobytes())


class Posterior:
    """The errors of some phasors, a column each, in one state and regime.

    Args:
        used: The readings that the snapshots have, but for the few that `without` takes out.
        phasors, by_stamp: The phasors are phasors @ x + by_stamp @ `Parameters.currents`.

    Attributes:
        x: The solution about which the grid is linearised.
        resistances: Draws of each branch's relative error in resistance, from the prior.
    """

    def __init__(
        self,
        params: ModelParameters,
        state: int,
        load_prior: int,
        used: Flags,
        phasors: sparse.csr_array,
        by_stamp: sparse.csr_array | None = None,
    ) -> None:
        self.used, self._params, self._prior = used, params, params.priors.loads[load_prior]
        self._phasors, self._by_stamp = phasors, by_stamp
        self._near = linearised(params, state, load_prior)
        self.x, self._y = self._near.x, self._near.y[: params.grid.layout.size]
        self._count = _draw_count(max(phasors.shape))
        self._rng = np.random.default_rng(0)
        self._linearise()
        self._draw_from_prior()

    def _linearise(self) -> None:
        """F, H, and for the causes B, D and the stamps' currents. The grid's errors come last."""
        params, near, factor = self._params, self._near, self._prior.factor
        self._by_solution, by_input = near.network.tangent(self.x, self._y)
        self._seen = near.meters.tangent(self.x)
        self._mismatch = (by_input[: len(self.x)] + 1j * by_input[len(self.x) :]) @ factor
        self._direct, self._codes = near.meters.direct @ factor, factor.shape[1]
        if params.priors.uncertainty is not None:
            parameters, errors = params.stamps, params.priors.uncertainty.factor
            self._in_service = ~np.isin(parameters.branch, near.network.cut)
            currents = sparse.diags_array(parameters.currents(self.x) * self._in_service)
            self._stamps = currents @ errors[parameters.owner]
            read = sparse.diags_array(near.meters.read(self.x, self._y))
            direct = (near.read_directly(parameters) @ self._stamps).real
            direct += read @ errors[parameters.places.size :]
            self._mismatch = sparse.hstack([self._mismatch, parameters.spread @ self._stamps])
            self._direct = sparse.hstack([self._direct, direct])

    def _draw_from_prior(self) -> None:
        """An error's effect grows with the load. To the estimate, that growth is more noise."""
        params, near, self._noise = self._params, self._near, self._params.stats.noise
        causes = self._normal(self._count, self._direct.shape[1])
        if params.priors.uncertainty is not None:
            causes[:, self._codes :] = params.priors.uncertainty.left(causes[:, self._codes :])
        dx, self._drawn = self._follow(causes)
        self._read = ((self._seen @ dx.T).real + self._direct @ causes.T).T
        self.resistances = np.zeros((0, len(params.grid.branches)))
        if params.priors.uncertainty is not None:
            parameters = params.stamps
            errors = causes[:, self._codes :] @ params.priors.uncertainty.factor.T
            self.resistances = errors[:, parameters.places.resistance]
            by_load = near.solutions(causes[:, : self._codes] @ self._prior.factor.T)
            stamps = parameters.currents(by_load) * errors[:, parameters.owner] * self._count**0.5
            stamps *= self._in_service
            dx, read = near.with_stamps(parameters, stamps)
            self._drawn += self._of(dx, stamps)
            self._read += read
            self._noise = np.sqrt(self._noise**2 + (read**2).sum(0))

    def _normal(self, count: int, width: int) -> Reals:
        """Rows whose squares add up to a unit variance: exactly, if there are enough of them."""
        draws = self._rng.standard_normal((count, width))
        return np.linalg.qr(draws)[0] if width <= count else draws / np.sqrt(count)

    def _follow(self, causes: Reals) -> tuple[Phasors, Phasors]:
        """The change in the solution and in the phasors."""
        dx, errors = self._near.after((self._mismatch @ causes.T).T), causes[:, self._codes :]
        return dx, self._of(dx, (self._stamps @ errors.T).T if errors.size else None)

    def _of(self, dx: Phasors, stamps: Phasors | None = None) -> Phasors:
        values = self._phasors @ dx.T
        if stamps is not None and self._by_stamp is not None:
            values += self._by_stamp @ stamps.T
        return values.T

    def _estimator(self, first: int) -> "_Estimator":
        """That which moves only the causes from `first` on."""
        weigh, uncertainty = (
            sparse.diags_array(self.used / self._noise),
            self._params.priors.uncertainty,
        )
        free = sparse.diags_array(1.0 * (np.arange(self._direct.shape[1]) >= first))
        mismatch = sparse.vstack([self._mismatch.real, self._mismatch.imag]) @ free
        seen = weigh @ sparse.hstack([self._seen.real, -self._seen.imag])
        settled = uncertainty.settled if uncertainty else np.zeros((0, 0))
        return _Estimator(self._by_solution, mismatch, seen, weigh @ self._direct @ free, settled)

    @cached_property
    def _all(self) -> "_Estimator":
        return self._estimator(0)

    @cached_property
    def _grid_alone(self) -> "_Estimator":
        return self._estimator(self._codes)

    def _estimate(self, readings: Reals) -> Phasors:
        return self._follow(self._all(readings / self._noise)[0])[1]

    @cached_property
    def draws(self) -> Phasors:
        """Rows whose squares add up to the variance, with the taps and capacitors known."""
        noise = self._normal(self._count // 2, len(self.used)) * self._params.stats.noise
        unexplained = self._drawn - self._estimate(self._read)
        return np.vstack([np.sqrt(MISFIT) * unexplained, self._estimate(noise)])

    @cached_property
    def by_setting(self) -> Phasors:
        """The effect of one step of each moving control, once the loads have made up for it."""
        layout, moving = self._params.grid.layout, self._params.moving
        if not len(moving):
            return self._drawn[:0]
        dy = 1.0 * (np.arange(layout.size) == layout.controls.start + moving[:, None])
        dx = self._near.solutions(dy)
        return self._of(dx) - self._estimate(self._near.readings(dx, dy))

    def without(self, lost: Flags) -> Phasors:
        """The draws to add for snapshots that lack readings: (snapshots, gaps, phasors)."""
        which, root = self._all.gaps(lost & self.used)
        sensors, place = np.unique(which, return_inverse=True)
        effect = np.array([self._by_reading(k) for k in sensors.tolist()], complex)
        effect = effect.reshape(len(sensors), self._drawn.shape[1])[place.reshape(which.shape)]
        return np.sqrt(MISFIT) * (root @ effect.view(float)).view(complex)

    @cached_property
    def _by_reading(self) -> Callable[[int], Phasors]:
        @lru_cache(maxsize=_VALUES // max(self._drawn.shape[1], 1))
        def by_reading(sensor: int) -> Phasors:
            return self._estimate(self._noise * np.eye(1, len(self.used), sensor))[0]

        return by_reading

    def explained(self, off: Reals) -> Phasors:
        """What the grid's errors add, given what the estimated loads leave of the readings.

        Args:
            off: (snapshots, sensors), with NaN for a reading that was not used.
        """
        estimator, lost, off = self._grid_alone, np.isnan(off), np.nan_to_num(off / self._noise)
        which, root = estimator.gaps(lost & self.used)
        if which.size:  # a gap is given the value that leaves it no residual
            left = np.take_along_axis(estimator(off)[1], which, 1)[..., None]
            filled = root.transpose(0, 2, 1) @ (root @ left)
            off[np.arange(len(off))[:, None], which] -= filled[..., 0]
        return self._follow(estimator(off)[0])[1]


class _Estimator:
    """The likeliest causes c for readings r, and the residuals μ that they leave:

        ⎡ 0   0   Fᵀ  Hᵀ  0 ⎤ ⎡ dx ⎤   ⎡ 0 ⎤
        ⎢ 0  −I   Bᵀ  Dᵀ  S ⎥ ⎢ c  ⎥   ⎢ 0 ⎥
        ⎢ F   B   0   0   0 ⎥ ⎢ λ  ⎥ = ⎢ 0 ⎥
        ⎢ H   D   0   I   0 ⎥ ⎢ μ  ⎥   ⎢ r ⎥
        ⎣ 0   Sᵀ  0   0   X ⎦ ⎣ ν  ⎦   ⎣ 0 ⎦

    S is `Uncertainty.settled`. With X = (2 I − SᵀS)⁻¹ − SᵀS, it leaves the last causes the
    covariance (I − S Sᵀ)².
    """

    def __init__(
        self, f: sparse.sparray, b: sparse.sparray, h: sparse.sparray, d: sparse.sparray, s: Reals
    ) -> None:
        (sensors, causes), gram = d.shape, s.T @ s
        x = sparse.csr_array(np.linalg.inv(2 * np.eye(len(gram)) - gram) - gram)
        settled = sparse.csr_array(np.pad(s, ((causes - len(s), 0), (0, 0))))
        blocks = [
            [None, None, f.T, h.T, None],
            [None, -sparse.eye_array(causes), b.T, d.T, settled],
            [f, b, None, None, None],
            [h, d, None, sparse.eye_array(sensors), None],
            [None, settled.T, None, None, x],
        ]
        matrix = sparse.block_array(blocks, format="csc")
        matrix.eliminate_zeros()
        self._causes, self._size = slice(f.shape[0], f.shape[0] + causes), matrix.shape[0]
        border = np.zeros(self._size, dtype=bool)
        border[self._causes] = (sparse.vstack([b, d]) != 0).sum(axis=0) > DENSE_COLUMN
        self._factors = Bordered(matrix, border)
        self._mu = slice(self._causes.stop + f.shape[0], self._causes.stop + f.shape[0] + sensors)
        self._by_reading = lru_cache(maxsize=_VALUES // sensors)(
            lambda sensor: self(np.eye(1, sensors, sensor))[1][0].copy()
        )

    def __call__(self, readings: Reals) -> tuple[Reals, Reals]:
        right = np.zeros((len(readings), self._size))
        right[:, self._mu] = readings
        solution = self._factors.solve(right.T).T
        return solution[:, self._causes], solution[:, self._mu]

    def gaps(self, lost: Flags) -> tuple[Indices, Reals]:
        """Each row's lost readings M, padded to one width, and a root R with RᵀR = W_MM⁻¹.

        W is ∂μ/∂r. R is zero for the padding.
        """
        width = int(lost.sum(1).max(initial=0))
        which = np.argsort(~lost, axis=1, kind="stable")[:, :width]
        if not width:
            return which, np.zeros((len(lost), 0, 0))
        real = np.take_along_axis(lost, which, 1)
        sensors, place = np.unique(which, return_inverse=True)
        shares = np.array([self._by_reading(k)[sensors] for k in sensors.tolist()])
        place = place.reshape(which.shape)
        block = shares[place[:, :, None], place[:, None, :]]
        sizes, turn = np.linalg.eigh(
            np.where(real[:, :, None] & real[:, None], block, np.eye(width))
        )
        root = turn / np.sqrt(sizes.clip(min=_CRITICAL))[:, None]
        return which, root.transpose(0, 2, 1) * real[:, None]
