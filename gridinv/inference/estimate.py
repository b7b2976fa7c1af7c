"""A posterior with its statuses and rejections, as arrays. `Result` puts labels on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gridinv.bad_data import most_rejected
from gridinv.engines.answer import Answer, Batch
from gridinv.inference.posterior import Posterior, meters_in
from gridinv.inference.screening import Reason, Screened
from gridinv.inference.statuses import FAILED, Cause, judge, status_of, too_many
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.priors.domains import Domain
from gridinv.trained.parameters import ModelParameters

# A rejection corrects nothing where most snapshots do not fit: of all, or within this many.
_AROUND = 6
_STATUS = status_of(np.array(list(Cause))).astype(np.int8)


@dataclass(frozen=True, eq=False)
class Estimate:
    """What came of some readings, which are in pandapower's units and with `Wiring` undone.

    Attributes:
        params: The model's, with the domains that the search found.
        cause: The `Cause` of each snapshot's status.
        rejected: The rows, the sensors and the `Reason` of the readings that were not used.
    """

    params: ModelParameters
    readings: Reals
    posterior: Posterior
    cause: Indices
    rejected: tuple[Indices, Indices, Indices]
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        params: ModelParameters,
        readings: Reals,
        screened: Screened,
        posterior: Posterior,
        domains: Sequence[Domain] = (),
        *,
        forecast: bool = False,
    ) -> "Estimate":
        """`domains` are those that the search found. A `forecast` needs no readings."""
        answer, used = posterior.leader.answer, posterior.leader.batch.values
        cause = np.zeros(len(readings), dtype=np.int8)
        rejected = rows, sensors, reasons = _rejected(screened, answer)
        empty = np.isnan(used[:, 0]) & (not forecast)
        if len(rows) or screened.distrusted or (empty | ~answer.fits).any():
            for own, why in screened.distrusted:
                cause[own] = np.maximum(cause[own], why)
            empty[empty] = np.isnan(used[empty][:, ~params.positions]).all(1)
            counts = ~np.broadcast_to(screened.never_heard, readings.shape)[rows, sensors]
            cause = judge(
                cause,
                rejected=np.bincount(rows[counts], minlength=len(cause)) > 0,
                excess=_excess(params, screened.kept, rows, sensors, reasons),
                fits=answer.fits | forecast,
                solved=answer.solved,
                empty=empty,
            ).astype(np.int8)
            if screened.in_order:
                cause[(cause == Cause.REJECTED) & _amid_misfits(cause)] = Cause.NEIGHBOURS
            for values in (answer.targets, answer.spread, answer.evidence, answer.settings):
                values[status_of(cause) == FAILED] = np.nan
        if domains:
            params = params.with_priors(domains=(*params.priors.domains, *domains))
        return cls(params, readings, posterior, cause, rejected, tuple(screened.notes))

    @classmethod
    def of_answer(cls, params: ModelParameters, readings: Reals, answer: Answer) -> "Estimate":
        """Of the trained engine alone, with no screen and no search."""
        return cls.of(
            params, readings, Screened(readings), Posterior.of(params, Batch(readings), answer)
        )

    def verdict(self, row: int) -> tuple[int, str, frozenset[int]]:
        """A snapshot's `Cause`, its domain and the sensors rejected."""
        (rows, sensors, _), domain = self.rejected, self.params.domain_names[self.answer.state[row]]
        return int(self.cause[row]), domain, frozenset(sensors[rows == row].tolist())

    @property
    def answer(self) -> Answer:
        """The leading hypothesis's, with error bars that cover its rivals."""
        return self.posterior.leader.answer

    @cached_property
    def status(self) -> Indices:
        return _STATUS[self.cause]

    def take(self, which: Indices | slice) -> "Estimate":
        """Some of the snapshots, each at most once, in the order given."""
        cause, place = self.cause[which], np.full(len(self.cause), -1)
        place[which] = np.arange(len(cause))
        rows, sensors, reasons = self.rejected
        inside = place[rows] >= 0
        return replace(
            self,
            readings=self.readings[which],
            posterior=self.posterior.take(which),
            cause=cause,
            rejected=(place[rows[inside]], sensors[inside], reasons[inside]),
        )

    @property
    def vm(self) -> Reals:
        return self.answer.targets[:, : self._nodes]

    @property
    def va(self) -> Reals:
        return self.answer.targets[:, self._nodes : 2 * self._nodes]

    @property
    def vm_std(self) -> Reals:
        return self.answer.spread[:, : self._nodes]

    @property
    def va_std(self) -> Reals:
        return self.answer.spread[:, self._nodes :]

    @property
    def y(self) -> Reals:
        return self.answer.targets[:, -self.params.grid.layout.size :]

    @property
    def _nodes(self) -> int:
        return len(self.params.grid.shown)

    @cached_property
    def power(self) -> Phasors:
        """The power drawn at each node."""
        p, q = np.hsplit(self.answer.targets[:, 2 * self._nodes : -self.y.shape[1]], 2)
        power = self.params.injections(self.vm, self.va, self.y, p + 1j * q)
        power[self.status == FAILED] = complex(np.nan, np.nan)
        return power

    def used(self, rows: Indices) -> Flags:
        """Whether each reading of these rows, which are in rising order, went into the estimate."""
        used, (rejected, sensors, _) = ~np.isnan(self.readings[rows]), self.rejected
        inside = np.isin(rejected, rows)
        used[np.searchsorted(rows, rejected[inside]), sensors[inside]] = False
        return used


def _rejected(screened: Screened, answer: Answer) -> tuple[Indices, Indices, Indices]:
    """Each reading once, with the first reason that was found for it."""
    parts = [*screened.rejected, (*answer.rejected, Reason.OUTLIER)]
    columns = zip(*((*own[:2], np.full(len(own[0]), own[2].value)) for own in parts), strict=True)
    rows, sensors, reasons = map(np.concatenate, columns)
    if len(parts) == 1:
        return rows, sensors, reasons
    first = np.unique(rows * screened.kept.shape[1] + sensors, return_index=True)[1]
    return rows[first], sensors[first], reasons[first]


def _excess(
    params: ModelParameters, kept: Reals, rows: Indices, sensors: Indices, reasons: Indices
) -> Flags:
    """The snapshots with more than a few readings out of range, or at odds with the others."""

    def count(which: Flags) -> Indices:
        return np.bincount(rows[which], minlength=len(kept))

    excess = count(reasons == Reason.RANGE) > most_rejected(len(params.sensors))
    for kind in (params.voltmeters, ~params.voltmeters & ~params.positions):
        outliers = count((reasons == Reason.OUTLIER) & kind[sensors])
        own = np.flatnonzero(outliers > 1)
        excess[own] |= too_many(outliers[own], (~np.isnan(kept[own][:, kind])).sum(1))
    return excess


def _amid_misfits(cause: Indices) -> Flags:
    before = np.append(0, np.isin(cause, (Cause.TOO_MANY, Cause.MISFIT)).cumsum())
    first, last = ((np.arange(len(cause)) + k).clip(0, len(cause)) for k in (-_AROUND, _AROUND + 1))
    return (before[last] - before[first] > (last - first) / 2) | (before[-1] > len(cause) / 2)


def meters_of(params: ModelParameters, domain: int) -> Meters:
    return meters_in(params, params.priors.domains[domain].topology)
