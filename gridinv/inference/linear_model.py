"""The grid to first order in one topology and load prior, and the errors that an estimate leaves.

Standard normal causes c, which are the loads' codes and the grid's errors, move the solution and
the readings over their noise:

    F dx + B c = 0,     r = H dx + D c + noise.

A draw from the prior, less the estimate that its own readings would give, is a draw of the
estimate's error. That estimate takes one sparse solve, so the cost is linear in the grid's size.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from gridinv.ciirl.encoder import MISFIT
from gridinv.decoder.linear import operating_point
from gridinv.inference.gaussian import Gaussian
from gridinv.physics.arrays import Flags, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.physics.wls.bordered import DENSE_COLUMN, Bordered
from gridinv.priors.loads import LoadPrior, broad_load_prior
from gridinv.trained.parameters import ModelParameters

# Draws take up about this many values. The most give a standard deviation to 4%, the fewest to 9%.
_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 2**21, 48, 256
# The dense solver squares a cause's effect over the noise, so it keeps its digits only below this.
_DENSE_RANGE = 1e4
_FAINTEST = 0.3  # σ of the readings


class Effect(NamedTuple):
    """What some causes do, a row each.

    Attributes:
        dx, dy, dh: The change in the solution, the inputs and the readings.
        stamps: What the grid's errors add to the equations, as `Parameters.currents`, if any.
    """

    dx: Phasors
    dy: Reals
    dh: Reals
    stamps: Phasors | None = None


Quantity = Callable[[Effect], np.ndarray]
"""Something that is linear in an `Effect`, with a row for each of its rows."""


def phasors(of_solution: sparse.sparray, of_stamps: sparse.sparray | None = None) -> Quantity:
    """The phasors of_solution @ x + of_stamps @ `Parameters.currents`."""

    def quantity(effect: Effect) -> Phasors:
        values = of_solution @ effect.dx.T
        if effect.stamps is not None and of_stamps is not None:
            values = values + of_stamps @ effect.stamps.T
        return values.T

    return quantity


def normals(width: int, n: int, seed: int, stream: str) -> Reals:
    """(n, width). The first columns do not depend on the width."""
    return np.random.default_rng([seed, *stream.encode()]).standard_normal((width, n)).T


def linearised(params: ModelParameters, meters: Meters, mean: Reals) -> ReadingSensitivity:
    """The grid's derivatives near these inputs, where the model's method takes them."""
    if params.method == "wls":
        from gridinv.engines import classical  # loads scipy.special

        return classical.start(meters)
    centre = broad_load_prior(params.grid).mean
    return ReadingSensitivity(meters, *operating_point(meters.network, centre, mean))


class LinearModel:
    """The causes are the prior's codes, how the grid's errors grow with the load, and those errors.

    Args:
        meters: In the topology.
        used: The readings that the snapshots have, but for a few gaps.

    Attributes:
        near: The derivatives, and the solution at which they are taken.
        noise: With the growth that is too faint to be a cause.
    """

    def __init__(
        self, params: ModelParameters, meters: Meters, prior: LoadPrior, used: Flags
    ) -> None:
        self.params, self.prior, self.used = params, prior, used
        self.near = near = linearised(params, meters, prior.mean)
        self._uncertainty, self._codes = params.priors.uncertainty, prior.factor.shape[1]
        self._count = int(np.clip(_VALUES // len(near.x), _FEWEST_DRAWS, _MOST_DRAWS))
        self._errors: dict[Hashable, Errors] = {}
        y, size = near.y[: params.grid.layout.size], len(near.x)
        self._by_solution, by_input = near.network.tangent(near.x, y)
        self._seen, self.readings = meters.tangent(near.x), meters.read(near.x, y)
        self._mismatch = (by_input[:size] + 1j * by_input[size:]) @ prior.factor
        self._direct, self.noise = meters.direct @ prior.factor, params.stats.noise
        self._first_error, self._faint = self._codes, np.zeros((0, 0), dtype=complex)
        if self._uncertainty is not None:
            stamps, errors = params.stamps, self._uncertainty.factor
            self._in_service = ~np.isin(stamps.branch, near.network.cut)
            currents = sparse.diags_array(stamps.currents(near.x) * self._in_service)
            grown, self._faint = self._growth()
            self._first_error += len(grown)
            self._stamps = sparse.hstack(
                [sparse.csr_array(grown.T), currents @ errors[stamps.owner]]
            ).tocsr()
            errors = sparse.hstack(
                [sparse.csr_array((errors.shape[0], len(grown))), errors]
            ).tocsr()
            direct = (near.read_directly(stamps) @ self._stamps).real
            direct += sparse.diags_array(self.readings) @ errors[stamps.places.size :]
            self._mismatch = sparse.hstack([self._mismatch, stamps.spread @ self._stamps]).tocsr()
            self._direct = sparse.hstack([self._direct, direct]).tocsr()
            faint = sum((self._with_stamps(own).dh ** 2).sum(0) for own in near.blocks(self._faint))
            self.noise = np.sqrt(self.noise**2 + faint)

    def errors(self, key: Hashable, quantity: Quantity) -> "Errors":
        """Those of a quantity. They are kept under `key`, for a file's next block."""
        if key not in self._errors:
            self._errors[key] = Errors(self, quantity)
        return self._errors[key]

    @cached_property
    def gaussian(self) -> Gaussian:
        """Of the readings over `noise`."""
        return Gaussian(lambda r: self._all(r)[1], len(self.used))

    def follow(self, causes: Reals) -> Effect:
        dx = self.near.after((self._mismatch @ causes.T).T)
        dh = ((self._seen @ dx.T).real + self._direct @ causes.T).T
        codes, errors = np.hsplit(causes, [self._codes])
        stamps = (self._stamps @ errors.T).T if errors.size else None
        return Effect(dx, (self.prior.factor @ codes.T).T, dh, stamps)

    def estimate(self, readings: Reals) -> Effect:
        """What the estimate makes of these changes in the readings."""
        return self.follow(self._all(readings * self.used / self.noise)[0])

    def grid_causes(self, off: Reals) -> Reals:
        """The grid's errors as causes, given what the estimated loads leave of the readings.

        Args:
            off: (snapshots, sensors), with NaN for a reading that was not used.
        """
        solve, gaussian = self._grid_alone
        return solve(gaussian.condition(np.where(self.used, off / self.noise, 0)).filled)[0]

    def grid_errors(self, causes: Reals) -> Reals:
        """`physics.parameters`' vector for rows of causes."""
        size = self.params.stamps.places.size
        if self._uncertainty is None:
            return np.zeros((len(causes), size))
        return (self._uncertainty.factor[:size] @ causes[:, self._first_error :].T).T

    @cached_property
    def grid_draws(self) -> Reals:
        """Causes whose squares add up to the prior of the grid's errors, the same in any model."""
        if self._uncertainty is None:
            return np.zeros((0, self._codes))
        errors = self._uncertainty.left(self._root(self._uncertainty.factor.shape[1], "grid"))
        return np.pad(errors, ((0, 0), (self._first_error, 0)))

    def prior_draws(self) -> Iterator[Effect]:
        """Rows whose squares add up to the prior's covariance. Those of `grid_draws` are first."""
        codes = linalg.block_diag(
            self._root(self._codes, "loads"),
            np.eye(self._first_error - self._codes, self._direct.shape[1] - self._codes),
        )
        yield from map(self.follow, self.near.blocks(np.vstack([self.grid_draws, codes])))
        if len(self._faint):
            yield from map(self._with_stamps, self.near.blocks(self._faint))

    def random_draws(self, n: int, seed: int) -> Iterator[tuple[Effect, Reals]]:
        """n draws from the prior, in parts that add up. The grid's errors, which last, are first.

        Each comes with the noise of its readings.
        """
        causes = np.zeros((2, n, self._direct.shape[1]))
        if self._uncertainty is not None:
            causes[0] = self.random_errors(n, seed)
        causes[1, :, : self._first_error] = normals(self._first_error, n, seed, "loads")
        noise = normals(len(self.used), n, seed, "noise") * self.params.stats.noise
        yield self.follow(causes[0]), 0 * noise
        yield self.follow(causes[1]), noise
        if len(self._faint):
            faint = normals(len(self._faint), n, seed, "growth").astype(complex) @ self._faint
            yield self._with_stamps(faint), 0 * noise

    def random_errors(self, n: int, seed: int) -> Reals:
        """n draws of the grid's errors as causes, the same in any model."""
        if self._uncertainty is None:
            return np.zeros((n, self._codes))
        causes = normals(self._uncertainty.factor.shape[1], n, seed, "grid")
        return np.pad(self._uncertainty.left(causes), ((0, 0), (self._first_error, 0)))

    def noise_draws(self) -> Reals:
        return self._root(len(self.used), "noise") * self.params.stats.noise

    def _growth(self) -> tuple[Phasors, Phasors]:
        """The stamps' currents of random errors, each together with a random change of the loads.

        Their squares add up to a variance. The first array has the sums that the readings show.
        """
        assert self._uncertainty is not None
        stamps, near, rng = self.params.stamps, self.near, np.random.default_rng(0)
        drawn = np.empty((self._count // 2, len(stamps.owner)), dtype=complex)
        for own in near.blocks(np.arange(len(drawn))):
            dy = self.prior.sample(len(own), rng) - self.prior.mean
            causes = rng.standard_normal((len(own), self._uncertainty.factor.shape[1]))
            errors = self._uncertainty.errors(causes)[:, stamps.owner] * self._in_service
            drawn[own] = stamps.currents(near.solutions(dy)) * errors / np.sqrt(len(drawn))
        dh = np.vstack([self._with_stamps(own).dh for own in near.blocks(drawn)])
        sums, sizes, _ = linalg.svd(dh * self.used / self.noise, full_matrices=False)
        sums = sums[:, sizes > _FAINTEST][:, : self._count // 8]
        return sums.T @ drawn, drawn - sums @ (sums.T @ drawn)

    def _with_stamps(self, currents: Phasors) -> Effect:
        dx, dh = self.near.with_stamps(self.params.stamps, currents)
        return Effect(dx, np.zeros((len(dx), len(self.prior.mean))), dh, currents)

    def _root(self, width: int, stream: str) -> Reals:
        """Rows whose squares add up to a unit variance: exactly, if there is room."""
        if width <= self._count:
            return np.eye(width)
        signs = np.random.default_rng(list(stream.encode())).choice([-1, 1], (width, self._count))
        return signs.T / np.sqrt(self._count)

    @cached_property
    def _by_cause(self) -> Reals:
        """dh for each cause, (sensors, causes)."""
        return (self.near.by_mismatch @ self._mismatch).real + self._direct.toarray()

    def _solver(self, first: int) -> "Solver":
        """One that moves only the causes from `first` on."""
        settled = self._uncertainty.settled if self._uncertainty else np.zeros((0, 0))
        if len(self.used) * max(len(self.near.x), self._direct.shape[1]) <= _VALUES:
            effect = self._by_cause * (self.used / self.noise)[:, None]
            effect[:, :first] = 0
            if np.abs(effect).max(initial=0) < _DENSE_RANGE:
                return _DenseSolver(effect, settled)
        weigh = sparse.diags_array(self.used / self.noise)
        free = sparse.diags_array(1.0 * (np.arange(self._direct.shape[1]) >= first))
        mismatch = sparse.vstack([self._mismatch.real, self._mismatch.imag]) @ free
        seen = weigh @ sparse.hstack([self._seen.real, -self._seen.imag])
        return _Solver(self._by_solution, mismatch, seen, weigh @ self._direct @ free, settled)

    @cached_property
    def _all(self) -> "Solver":
        return self._solver(0)

    @cached_property
    def _grid_alone(self) -> tuple["Solver", Gaussian]:
        solve = self._solver(self._codes)
        return solve, Gaussian(lambda r: solve(r)[1], len(self.used))


class Errors:
    """The estimate's errors in a quantity, as rows whose squares add up to their covariance.

    Attributes:
        inflation: No load prior is quite the true one. The learned methods allow this much more
            variance for what the readings leave open.
    """

    def __init__(self, model: LinearModel, quantity: Quantity) -> None:
        self.model, self.quantity = model, quantity
        self.inflation = 1.0 if model.params.method == "wls" else MISFIT
        self._by_reading: dict[int, np.ndarray] = {}
        self._random: tuple[object, Any] = None, None

    @cached_property
    def _nothing(self) -> np.ndarray:
        return self.quantity(self.model.estimate(np.zeros((1, len(self.model.used)))))[:0]

    def _left(self, effect: Effect) -> np.ndarray:
        return self.quantity(effect) - self.quantity(self.model.estimate(effect.dh))

    @cached_property
    def draws(self) -> np.ndarray:
        """With the taps and capacitors known. The first rows go with `LinearModel.grid_draws`."""
        model = self.model
        unexplained = [np.sqrt(self.inflation) * self._left(own) for own in model.prior_draws()]
        noise = map(model.estimate, model.near.blocks(model.noise_draws()))
        return np.vstack([*unexplained, *map(self.quantity, noise)])

    def random(self, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """n draws of the part that goes with `LinearModel.random_errors`, and n of the rest."""
        if self._random[0] != (n, seed):
            model, wider = self.model, np.sqrt(self.inflation)
            lasting, *rest = (
                wider * self.quantity(own) + self.quantity(model.estimate(noise - wider * own.dh))
                for own, noise in model.random_draws(n, seed)
            )
            self._random = (n, seed), (lasting, np.sum(rest, axis=0))
        return self._random[1]

    @cached_property
    def by_setting(self) -> np.ndarray:
        """The effect of one step of each moving control, once the loads have made up for it."""
        near, params = self.model.near, self.model.params
        if not len(params.moving):
            return self._nothing
        layout = params.grid.layout
        dy = 1.0 * (np.arange(layout.size) == layout.controls.start + params.moving[:, None])
        dx = near.solutions(dy)
        return self._left(Effect(dx, dy, near.readings(dx, dy)))

    def without(self, lost: Flags) -> np.ndarray:
        """The rows to add for snapshots that lack readings: (snapshots, gaps, quantity)."""
        model, width = self.model, self._nothing.shape[1]
        if not (lost := lost & model.used).any():
            return np.zeros((len(lost), 0, width), self._nothing.dtype)
        which, root, _ = model.gaussian.missing(lost)
        sensors, place = np.unique(which, return_inverse=True)
        if len(self._by_reading) * width > _VALUES:
            self._by_reading.clear()
        new = np.array([k for k in sensors.tolist() if k not in self._by_reading], dtype=int)
        for own in model.near.blocks(new) if len(new) else ():
            units = (own[:, None] == np.arange(len(model.used))) * model.noise
            self._by_reading.update(
                zip(own.tolist(), self.quantity(model.estimate(units)), strict=True)
            )
        effect = np.array([self._by_reading[k] for k in sensors.tolist()])
        real = root @ effect.view(float)[place.reshape(which.shape)]
        return np.sqrt(self.inflation) * real.view(effect.dtype)


Solver = Callable[[Reals], tuple[Reals, Reals]]


class _DenseSolver:
    """`_Solver` for a small grid, from G = ∂r/∂c. With c = L ξ, W is (I + G L Lᵀ Gᵀ)⁻¹."""

    def __init__(self, effect: Reals, settled: Reals) -> None:
        self._settled = np.pad(settled, ((effect.shape[1] - len(settled), 0), (0, 0)))
        effect = self._left(effect)
        upper = linalg.cholesky(effect @ effect.T + np.eye(len(effect)))
        self._root, self._gain = linalg.lapack.dtrtri(upper)[0], self._left(effect)

    def _left(self, rows: Reals) -> Reals:
        return rows - rows @ self._settled @ self._settled.T

    def __call__(self, readings: Reals) -> tuple[Reals, Reals]:
        weighted = readings @ self._root @ self._root.T
        return weighted @ self._gain, weighted


class _Solver:
    """The likeliest causes c for readings r, and the weighted residuals μ = W r:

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

    def __call__(self, readings: Reals) -> tuple[Reals, Reals]:
        found = np.empty((len(readings), self._causes.stop - self._causes.start)), 0 * readings
        step = max(_VALUES // self._size, 16)
        for rows in (slice(start, start + step) for start in range(0, len(readings), step)):
            right = np.zeros((self._size, len(readings[rows])))
            right[self._mu] = readings[rows].T
            solution = self._factors.solve(right)
            found[0][rows], found[1][rows] = solution[self._causes].T, solution[self._mu].T
        return found
