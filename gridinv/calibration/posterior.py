"""The posterior of the errors and the faults, in the linear model of one round."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit, logit, logsumexp, ndtr

from gridinv.calibration.changes import Change, Fault
from gridinv.calibration.effects import Effect, Misfit
from gridinv.calibration.segment import Segment
from gridinv.calibration.selection import Faults, Regression, Selection
from gridinv.calibration.unknowns import Unknowns
from gridinv.physics.arrays import Flags, Indices, Reals

# So many unknowns are weighed as faults in a round: of stretches of cable, and of all others.
_MOST_STRETCHES, _MOST_OTHERS = 400, 500
# What a change must gain in log posterior, so that the search does not dither.
_WORTH = 0.5
# A fault that is not selected widens the error bars from this probability on.
_DOUBT = 0.1
# An entry of the posterior's factor is dropped if it is this share of its row's precision.
_NEGLIGIBLE = 0.02
_PROBES = 24
# Two faults are all but the same if their effects have this correlation.
_ALIKE = 0.9


class Posterior:
    """Its faults are some of the unknowns, and then the changes.

    Args:
        sensors: Those whose gain and offset are fitted.
        start: The unknowns that were at fault in the last round.
        search: Whether changes may be selected.

    Attributes:
        best: The likeliest set of faults.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        segments: Sequence[Segment],
        sensors: Flags,
        changes: Sequence[Change],
        start: Sequence[int],
        search: bool,
    ) -> None:
        self.unknowns, self.changes = unknowns, changes
        self._tolerance, self._means = unknowns.tolerance.copy(), []
        information, score = np.zeros((2, 1))
        for segment in segments:
            of_grid = unknowns.effects(segment)
            if segment is segments[0]:
                basis = unknowns.basis(segment, of_grid, sensors)
            effects = [unknowns.effect(group, segment, of_grid) for group in basis.groups]
            del of_grid
            effects += [change.effect(segment) for change in changes]
            sizes = np.append(basis.sizes, np.ones(len(changes)))
            apart = np.pad(np.array([own.apart for own in changes], bool), (len(basis.groups), 0))
            own = segment.misfit.normal_equations(effects, sizes, apart)
            del effects
            information, score = (
                np.add(information, own.information, out=own.information),
                score + own.score,
            )
            self._means.append(own.means)
            if segment is segments[0]:
                terms, owners = own.terms, own.owners
        size = len(basis.groups) + len(changes)
        self._incidence = sparse.vstack(
            [basis.incidence, sparse.csc_array((len(changes), len(unknowns.all)))], format="csc"
        )
        self._seen = np.diff(self._incidence.indptr) > 0
        self._score = score + information @ (self._incidence @ unknowns.values)
        self._tolerated = np.flatnonzero(self._seen & (self._tolerance > 0))
        tolerances = self._incidence[:, self._tolerated] * self._tolerance[self._tolerated]
        self._regression = Regression(information, self._score, sparse.csc_array(tolerances))

        self._sized = self._promising(start)
        each = sparse.eye_array(size, format="csc")[:, len(basis.groups) :]
        self._directions = sparse.hstack([self._incidence[:, self._sized], each], format="csc")
        first = len(self._sized)
        clash = np.zeros((first + len(changes),) * 2, dtype=bool)
        for j, one in enumerate(changes):
            clash[first + j, first : first + j] = [one.clashes(other) for other in changes[:j]]
            # To first order a new gain could make up for a sign that is taken back. No gain can.
            if one.added is None:
                clash[first + j, :first] = [
                    k not in start
                    and (own := unknowns.all[k]).of in ("sensor", "meter")
                    and not one.touches.isdisjoint(unknowns.places(own).tolist())
                    for k in self._sized
                ]
        faults = Faults(
            self._regression.curvature(self._directions),
            self._regression.gradient @ self._directions,
            np.append(unknowns.fault[self._sized], np.zeros(len(changes))),
            np.append(logit(unknowns.chance[self._sized]), [own.odds - _WORTH for own in changes]),
            clash | clash.T,
        )
        self._changes = first + np.arange(len(changes))
        begun = Selection(faults, np.flatnonzero(np.isin(self._sized, start)).tolist())
        undoing = [first + k for k, own in enumerate(changes) if own.added is None]
        begun = begun.climbed(self._changes)
        fitted = [k for k in begun.chosen if self._sized[k] in start] + undoing
        begun = self._tempered(begun, fitted, segments[0].misfit, terms, owners)
        self.best = begun.best(undoing) if search else begun.climbed(self._changes)
        self.values = cache(self._values)

    def _tempered(
        self,
        begun: Selection,
        fitted: Sequence[int],
        misfit: Misfit,
        terms: Effect,
        owners: sparse.csr_array,
    ) -> Selection:
        """With odds that take off what the linear model overstates of the last round's faults.

        Each is measured against the best set that has neither it nor a fault that is all but it.
        """
        faults, first = begun.faults, len(self._sized)
        sizes, odds = np.sqrt(faults.curvature.diagonal().clip(min=1e-300)), faults.odds.copy()
        for k in fitted:
            alike = np.abs(faults.curvature[k]) > _ALIKE * sizes * sizes[k]
            alike = np.flatnonzero(alike[:first]) if k < first else np.array([k])
            other = begun.flipped(k).climbed([k, *alike, *self._changes])
            prior = faults.odds[list(begun.chosen)].sum() - faults.odds[list(other.chosen)].sum()
            if (evidence := begun.score - other.score - prior) > 0:
                # A logarithm θ is undone by 1 − exp(−θ) of the present value, and not by θ.
                logarithm = k < first and self._sized[k] in self.unknowns.logarithms
                size = max(begun.sizes[k] * logarithm, 1e-9)
                linear = evidence * (np.expm1(-size) / size) ** 2
                direction = self._directions[:, [k]]
                own = (owners @ direction).toarray()[:, 0] > 0
                effect = Effect(terms.columns[own], terms.series[own])
                left = misfit.tempered(effect, self._size(direction), linear)
                odds[alike] -= (evidence - left) * (1 if k < first else -1)
                if k >= first:
                    odds[self._changes] -= (evidence - left) * self._stand_ins(begun, k)
        return Selection(replace(faults, odds=odds), begun.chosen)

    def _stand_ins(self, begun: Selection, undoing: int) -> Reals:
        """The share of a fault's evidence that each change would take over if it were undone.

        That is overstated alike. Otherwise a fault would give way to any that mimics it, such as
        the same fault in another meter of the same flow.
        """
        undone = begun.flipped(undoing)
        shares = undone.gains / max(begun.score - undone.score, _WORTH)
        adds = np.array([own.added is not None for own in self.changes])
        return (shares.clip(0, 1) * (begun.gains <= 0))[self._changes] * adds

    def _promising(self, start: Sequence[int]) -> Indices:
        """The unknowns that are weighed as faults, by a rough measure of their gain."""
        at, regression, incidence = self.unknowns, self._regression, self._incidence
        alone = 1 / (regression.information.diagonal() + 1e-300) + incidence @ self._tolerance**2
        factor = 1 + at.fault**2 * ((1 / alone) @ incidence)
        gain = ((at.fault * (regression.gradient @ incidence)) ** 2 / factor - np.log(factor)) / 2
        gain += logit(at.chance.clip(min=1e-300))
        gain[list(start)] = np.inf
        stretch, found = np.array([own.of == "stretch" for own in at.all]), []
        for mask, most in ((stretch, _MOST_STRETCHES), (~stretch, _MOST_OTHERS)):
            own = np.flatnonzero(mask & self._seen & (at.fault * at.chance > 0))
            found.append(own[np.argsort(-gain[own])[: most + len(start)]])
        likely = np.flatnonzero(self._seen & (at.fault > 0) & (at.chance >= _DOUBT))
        return np.unique(np.concatenate([*found, likely]))

    def taken(self, selection: Selection) -> list[Change]:
        first = len(self._sized)
        return [self.changes[k - first] for k in sorted(selection.chosen) if k >= first]

    def at_fault(self, selection: Selection) -> list[int]:
        return [int(self._sized[k]) for k in sorted(selection.chosen) if k < len(self._sized)]

    def _values(self, selection: Selection) -> Reals:
        """The unknowns' posterior mean, given a set of faults."""
        gradient = self._regression.after(self._directions @ selection.sizes)
        values = self._tolerance**2 * (gradient @ self._incidence)
        values[self._sized] += selection.sizes[: len(self._sized)]
        return values

    def mean_changes(self, step: Reals) -> list[Reals]:
        """In each segment's mean prediction, by a step of the unknowns and the changes taken."""
        moved = (
            self._incidence @ step
            + self._directions[:, self._changes] @ self.best.sizes[self._changes]
        )
        return [moved @ means for means in self._means]

    def determined(self, unknowns: Indices) -> float:
        """The sum of the shares of their prior variance that the history takes off, by sampling."""
        own = np.isin(self._tolerated, unknowns)
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(own), _PROBES)) * own[:, None]
        left = linalg.solve_triangular(self._regression.upper, probes, trans="T")
        return float(own.sum() - (left**2).sum() / _PROBES)

    @cached_property
    def chances(self) -> Reals:
        """The probability that each unknown is at fault, given the other faults of the best set."""
        chances, count = self.unknowns.chance * (self.unknowns.fault > 0), len(self._sized)
        way = np.where(np.isin(np.arange(count), list(self.best.chosen)), -1, 1)
        chances[self._sized] = expit(way * self.best.gains[:count])
        return chances

    @cached_property
    def alternatives(self) -> dict[int | None, list[tuple[float, Selection]]]:
        """For each unknown at fault, and for None, as in `Selection.alternatives`."""
        own = [k for k in self.best.chosen if k < len(self._sized)]
        found: dict[int | None, list[tuple[float, Selection]]] = {
            None: self.best.alternatives(None)
        }
        return found | {int(self._sized[k]): self.best.alternatives(k) for k in own}

    def rivals(self, fault: Fault) -> list[tuple[float, Selection]]:
        """The best set and those that drop a discrete fault, with their probabilities."""
        sets = [self.best]
        for k, change in zip(self._changes.tolist(), self.changes, strict=True):
            if fault in change.dropped:
                other = self.best.flipped(k)
                sets.append(other if change.added else other.climbed([k]))
        scores = np.array([own.score + _WORTH * (own is not self.best) for own in sets])
        return list(zip(np.exp(scores - logsumexp(scores)).tolist(), sets, strict=True))

    def left_out(self) -> list[tuple[float, Change]]:
        """The faults that are not selected, with the probability of each."""
        chances = expit(self.best.gains[self._changes] + _WORTH).tolist()
        return [own for own in zip(chances, self.changes, strict=True) if not own[1].dropped]

    def as_fault(self, unknown: int) -> tuple[float, float]:
        """The size that an unknown has if it is at fault, and the probability that it is."""
        own = int(np.searchsorted(self._sized, unknown))
        if own == len(self._sized) or self._sized[own] != unknown:
            return 0.0, 0.0
        sets = [self.best, *(other for each in self.alternatives.values() for _, other in each)]
        having = next((other for other in sets if own in other.chosen), self.best)
        chances = [
            sum(w for w, other in each if own in other.chosen)
            for each in self.alternatives.values()
        ]
        return float(having.sizes[own]), (min if own in self.best.chosen else max)(chances)

    def disturbance(self, unknown: int) -> float:
        """By how many σ one unit of an unknown moves the readings."""
        return float(np.sqrt(self._size(self._incidence[:, [unknown]])))

    def _size(self, direction: sparse.csc_array) -> float:
        """The information on one direction, if all else were known."""
        cells = np.ix_(direction.indices, direction.indices)
        return max(
            float(direction.data @ self._regression.information[cells] @ direction.data), 1e-300
        )

    def disturbance_of(self, fault: Fault) -> float:
        diagonal = self._regression.information.diagonal()[-len(self.changes) :]
        own = (
            k
            for k, one in enumerate(self.changes)
            if (one.added, one.dropped) in ((None, (fault,)), (fault, ()))
        )
        return float(np.sqrt(max((diagonal[k] for k in own), default=0)))

    @cached_property
    def factor(self) -> sparse.csr_array:
        """(unknowns, causes): a root of the posterior covariance, given the best set.

        A fault that is in doubt stays free in it, by its probability.
        """
        at, chances = self.unknowns, np.where(self.chances >= _DOUBT, self.chances, 0)
        chances[self.at_fault(self.best)] = 1
        spread = np.sqrt(self._tolerance**2 + chances * at.fault**2)
        own = np.flatnonzero(self._seen & (spread > 0))
        own = own[np.argsort(np.diff(self._incidence.indptr)[own], kind="stable")]
        scaled = self._incidence[:, own] * spread[own]
        precision = scaled.T @ self._regression.information @ scaled + np.eye(len(own))
        needed = _NEGLIGIBLE / np.sqrt(precision.diagonal())[:, None]
        root = linalg.cholesky(precision, overwrite_a=True)
        root = linalg.lapack.dtrtri(root, overwrite_c=True)[0] if len(own) else root
        root[np.abs(root) < needed] = 0
        each = sparse.diags_array(spread, format="csc")
        unseen = np.flatnonzero(~self._seen & (spread > 0))
        return sparse.hstack([each[:, own] @ sparse.csr_array(root), each[:, unseen]], format="csr")

    def doubts(self) -> Reals:
        """More causes, (causes, unknowns): how far each likely alternative is from the best set."""
        best = self.values(self.best)
        rows = [
            np.sqrt(weight) * (self.values(other) - best)
            for unknown, sets in self.alternatives.items()
            for weight, other in sets
            if unknown is not None and weight >= _DOUBT and other.chosen != self.best.chosen
        ]
        return np.reshape(rows, (len(rows), len(best)))

    def beyond(self, sums: sparse.csr_array, sizes: Reals) -> tuple[Reals, Reals, Reals]:
        """For weighted sums of the unknowns: each one's mean and standard deviation, and the
        probability that it is further from zero than its size, on the side of its mean.

        That is averaged over the alternatives of whichever fault lowers it most.
        """
        mean = sums @ self.values(self.best)
        spread = np.sqrt((sums @ self.factor).power(2).sum(axis=1)) + 1e-12
        way, lowest = np.where(mean < 0, -1, 1), np.ones(len(mean))
        for sets in self.alternatives.values():
            chance = np.zeros(len(mean))
            for weight, other in sets:
                if weight > 1e-3:
                    chance += weight * ndtr((way * (sums @ self.values(other)) - sizes) / spread)
            lowest = np.minimum(lowest, chance / sum(own for own, _ in sets if own > 1e-3))
        return mean, spread, lowest
