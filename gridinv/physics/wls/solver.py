"""Weighted least squares for a batch: which snapshots share a tangent, and which readings stay."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from gridinv.bad_data import most_rejected, reject_bad_data
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.wls.conditions import Conditions, Given
from gridinv.physics.wls.fit import Fit, describe, normalise, residual_limit, unsolved
from gridinv.physics.wls.iterate import Stop, at_voltages, chord, gauss_newton, starting_point
from gridinv.physics.wls.single import fit_at, release_gains, reweighted
from gridinv.physics.wls.tangent import Gaps, Tangent, is_exact
from gridinv.physics.wls.weights import Weights

# Snapshots are iterated in blocks of about this many values, which fit the cache,
_BLOCK_VALUES = 2**17
# and are shared out among tangents in batches of about this many, which bounds the memory.
_BATCH_VALUES = 2**22
# Snapshots that lack the same k readings get their own tangent once snapshots · k² passes this.
_OWN_TANGENT_WORK = 2e5
# Among many readings, each gap takes a solve, and more than this many cost more than a tangent.
_MOST_GAPS = 64
# A snapshot that needed its own tangent lends it to this many of those most like it.
_FOLLOWERS = 64
# A reading this many σ off may keep a snapshot from converging at all.
_WILD = 50.0
_LEAST_PRECISION = 1e-12
# Rounding leaves steps of about this size, in pu.
FINEST = Stop(1e-10, 10)


class WLS:
    """The solution that best explains the readings and the pseudo-measurements.

    It minimises |(z − h) / σ|² + |(y − mean) / spread|² under the network's equations. All
    snapshots first try one shared factorisation; those too far from it get their own.

    Args:
        mean, spread: Over the inputs y. A spread of 0 holds an input at its mean, and one of
            inf leaves it free, with the mean as its starting value.
        tolerance: The iteration ends once the voltages are within about a tenth of this, in pu.
        most_steps: The limit for each iteration.
        start: Node voltages to start from, in place of the power flow of the mean.
        offsets, common: As for `Conditions`.
    """

    def __init__(
        self,
        meters: Meters,
        mean: Reals,
        spread: Reals,
        *,
        tolerance: float = 1e-6,
        most_steps: int = 50,
        start: Phasors | None = None,
        offsets: Reals | None = None,
        common: Reals | sparse.sparray | None = None,
    ) -> None:
        self.meters, self.mean = meters, np.array(mean, dtype=float)
        self._stop = Stop(tolerance, most_steps)
        self._conditions = Conditions(meters, np.asarray(spread, dtype=float), offsets, common)
        if start is None:
            self._start = starting_point(self._conditions, self.mean)
        else:
            self._start = at_voltages(self._conditions, self.mean, start)

    @cached_property
    def _shared(self) -> Tangent:
        everything = np.ones(len(self.meters), dtype=bool)
        return Tangent(self._conditions, self._start, everything)

    @property
    def start(self) -> tuple[Phasors, Reals]:
        """The solution and the inputs that the iteration starts from."""
        return self._conditions.solution(self._start), self._start[self._conditions.y]

    def solve(self, readings: Reals, *, mean: Reals | None = None, robust: bool = False) -> Fit:
        """Estimate each snapshot.

        Args:
            readings: (snapshots, sensors), with NaN for a missing reading.
            mean: In place of the usual mean, for all snapshots or a row for each.
            robust: Reject gross errors one by one, the largest normalised residual first.
        """
        readings = np.asarray(readings, dtype=float)
        count = len(readings)
        means = np.broadcast_to(self.mean if mean is None else mean, (count, len(self.mean)))
        fit = unsolved(self._conditions, count)
        for rows in _blocks(np.arange(count), _BATCH_VALUES // self._conditions.size):
            given = self._given(readings[rows], means[rows])
            with np.errstate(all="ignore"):  # a snapshot that diverges is found by its steps
                (self._reject if robust and len(self.meters) else self._minimise)(fit, rows, given)
        return fit

    def evidence(self, fit: Fit, used: Flags) -> Reals:
        """log p(readings over their σ) up to a constant, by Laplace's method at the start.

        What the readings that are not `used` had in common is left out.
        """
        log_det, each = self._log_precision
        return 0.5 * (log_det - ~used @ each - fit.cost)

    @cached_property
    def _log_precision(self) -> tuple[float, Reals]:
        """The log determinant of the readings' precision, and the log of its diagonal."""
        noise, count = self._shared.noise, len(self.meters)
        each = np.log(noise.variance[-count:].clip(min=_LEAST_PRECISION))
        if not is_exact(self._conditions):
            return float(each.sum()), each
        sizes = np.linalg.eigvalsh(noise.by_reading[:, -count:])
        return float(np.log(np.abs(sizes).clip(min=_LEAST_PRECISION)).sum()), each

    def wild(self, readings: Reals) -> Reals:
        """For snapshots that do not converge: the σ by which each reading is wildly off, or 0."""
        return self._wild(self._given(readings, np.tile(self.mean, (len(readings), 1))))

    def polished(self, readings: Reals, fit: Fit) -> Fit:
        """The fit of one snapshot, taken on to the minimum as far as rounding allows."""
        w, given = self._at(readings, fit)
        with np.errstate(all="ignore"):
            w, done = gauss_newton(self._conditions, w, given, FINEST)
            return fit_at(self._conditions, w, given, fit.steps[0]) if done else fit

    def reweighted(self, readings: Reals, fit: Fit, stages: Sequence[Weights]) -> Fit:
        """A robust estimate of one snapshot, starting from its fit if that is solved."""
        with np.errstate(all="ignore"):
            return reweighted(self._conditions, *self._at(readings, fit), stages, self._stop)

    def release_gains(self, readings: Reals, fit: Fit, loads: Indices) -> Reals:
        """By how much one snapshot's cost would fall if each of these held loads were free."""
        return release_gains(self._conditions, *self._at(readings, fit), loads)

    def _at(self, readings: Reals, fit: Fit) -> tuple[Reals, Given]:
        w = self._conditions.unknowns(fit.x[0], fit.y[0]) if fit.solved[0] else self._start
        return w[:, None], self._given(readings, self.mean[None])

    def _given(self, readings: Reals, means: Reals) -> Given:
        used = np.isfinite(readings)
        values = self.meters.unwrap(np.where(used, readings, 0)) * used
        values[(values < 0) & self._conditions.ammeters] = 0  # no magnitude is less
        return Given(values.T.copy(), used.T.copy(), means.T.copy())

    def _reject(self, fit: Fit, rows: Indices, given: Given) -> None:
        """Estimate, and again without the worst reading for as long as one stands out."""
        limit, count = residual_limit(self._conditions), len(self.meters)

        def estimate(active: Flags, rejected: Flags) -> tuple[Flags, Indices]:
            own, kept = rows[active], given[active].only(~rejected[active].T)
            last = rejected[active].sum(axis=1).max() == most_rejected(count)
            self._minimise(fit, own, kept, spare_wild=not last)
            size = np.nan_to_num(np.abs(fit.normalised[rows]))
            if (lost := ~fit.solved[own]).any():
                size[np.flatnonzero(active)[lost]] = self._wild(kept[lost])
            return size.max(axis=1) > limit, size.argmax(axis=1)

        rejected = reject_bad_data(estimate, np.ones(len(rows), dtype=bool), np.arange(count))
        fit.rejected[rows] = rejected & fit.solved[rows, None]

    def _wild(self, given: Given) -> Reals:
        """The size of the wild normalised residuals after one linear step from the start."""
        at, size = self._conditions, np.zeros(given.used.T.shape)
        for tangent, columns in self._share_out(given.used):
            part, w = given[columns], np.tile(self._start[:, None], len(columns))
            gaps = Gaps(tangent, part.used)
            step = gaps.step(w, at.residual(w, at.seen(w), part), np.arange(len(columns)))
            share = gaps.variance()[:, -len(self.meters) :]
            size[columns] = np.abs(normalise(step[at.mu].T, share, part.used.T))
        return np.where(size > _WILD, size, 0)

    def _minimise(self, fit: Fit, rows: Indices, given: Given, spare_wild: bool = False) -> None:
        """Fill some rows of `fit`.

        A current's magnitude does not say which way it flows, and its angle is far from linear
        in the loads, so the other readings go first.
        """
        at = self._conditions
        w = np.tile(self._start[:, None], len(rows))
        if given.used[at.currents].any():
            self._descend(fit, rows, given.only(~at.currents[:, None]), w, spare_wild)
        self._descend(fit, rows, given, w, spare_wild)

    def _descend(self, fit: Fit, rows: Indices, given: Given, w: Reals, spare_wild: bool) -> None:
        """Move each column of w to its minimum, where it converges."""
        at = self._conditions
        waiting, lost = np.ones((2, len(rows)), dtype=bool)

        def attempt(tangent: Tangent, columns: Indices) -> None:
            part = given[columns]
            gaps = Gaps(tangent, part.used)
            found, steps = chord(gaps, w.take(columns, axis=1), part, self._stop)
            record(gaps, columns, found, steps)

        def record(gaps: Gaps, columns: Indices, found: Reals, steps: Indices) -> None:
            result = describe(gaps, found, given[columns], steps)
            good = result.solved
            fit.put(rows[columns[good]], result if good.all() else result.take(good))
            lost[columns[good]] = waiting[columns[steps > 0]] = False
            if at.currents.any():
                w[:, columns[steps > 0]] = found[:, steps > 0]

        for tangent, columns in self._share_out(given.used):
            attempt(tangent, columns)
        if spare_wild and waiting.any():
            waiting[waiting] = ~self._has_wild_reading(given[waiting])
        while waiting.any():
            leader = np.flatnonzero(waiting)[:1]
            waiting[leader], own = False, given[leader]
            found, steps = gauss_newton(at, w[:, leader], own, self._stop)
            if steps:
                tangent = Tangent(at, found[:, 0], own.used[:, 0])
                record(Gaps(tangent, own.used), leader, found, np.array([steps]))
                if len(followers := self._most_alike(given, leader, waiting)):
                    complete = np.any(given.used[:, followers], axis=1)
                    attempt(Tangent(at, found[:, 0], complete), followers)
        fit.put(rows[lost], unsolved(at, int(lost.sum())))

    def _has_wild_reading(self, given: Given) -> Flags:
        """Whether the shared tangent fails only for one reading, and converges without it."""
        size = self._wild(given)
        rest = given.only((size < np.maximum(size.max(axis=1, initial=0), _WILD)[:, None]).T)
        wild = size.max(axis=1, initial=0) > _WILD
        for tangent, columns in self._share_out(rest.used):
            part = rest[columns]
            found = chord(Gaps(tangent, part.used), self._start[:, None], part, self._stop)
            wild[columns] &= found[1] > 0
        return wild

    def _most_alike(self, given: Given, leader: Indices, waiting: Flags) -> Indices:
        others = np.flatnonzero(waiting)
        if not is_exact(self._conditions):
            others = others[(given.used[:, others] == given.used[:, leader]).all(axis=0)]
        apart = (given.readings[:, others] - given.readings[:, leader]).T / self.meters.std_dev
        both = (given.used[:, others] & given.used[:, leader]).T
        return others[np.argsort(np.square(apart * both).sum(axis=1))[:_FOLLOWERS]]

    def _share_out(self, used: Flags) -> Iterator[tuple[Tangent, Indices]]:
        """Blocks of snapshots, each with a tangent at the start that serves it."""
        at = self._conditions
        size = max(_BLOCK_VALUES // at.size, 16)
        lacking = (~used).sum(axis=0)
        common = np.ones(len(lacking), dtype=bool)
        if len(gapped := np.flatnonzero(lacking)):
            keys = np.packbits(used[:, gapped], axis=0).T.copy()
            patterns = keys.view(f"V{keys.shape[1]}").ravel()
            _, first, which, counts = np.unique(patterns, True, True, True)
            gaps, most = lacking[gapped[first]], np.inf if is_exact(at) else _MOST_GAPS
            for k in np.flatnonzero((counts * gaps**2 > _OWN_TANGENT_WORK) | (gaps > most)):
                columns = gapped[which == k]
                common[columns] = False
                tangent = Tangent(at, self._start, used[:, columns[0]])
                yield from ((tangent, block) for block in _blocks(columns, size))
        order = np.argsort(lacking, kind="stable")
        yield from ((self._shared, block) for block in _blocks(order[common[order]], size))


def _blocks(items: Indices, size: int) -> Iterator[Indices]:
    size = max(size, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
