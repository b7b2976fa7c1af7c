"""An answer with its statuses and rejections, as arrays. `Result` puts labels on it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gridinv.bad_data import most_rejected
from gridinv.engines.answer import Answer, Batch, Found
from gridinv.engines.variants import Variant
from gridinv.inference.posterior import Component, Posterior, meters_in
from gridinv.inference.screening import Reason, Screened
from gridinv.inference.statuses import FAILED, Cause, judge, status_of, too_many
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.trained.parameters import ModelParameters

# A rejection corrects nothing where most snapshots do not fit: of all, or within this many.
_AROUND = 6
_STATUS = status_of(np.array(list(Cause))).astype(np.int8)


@dataclass(frozen=True, eq=False)
class Estimate:
    """What came of some readings, which are in pandapower's units and with `Wiring` undone.

    Attributes:
        knowledge: The model's, with the domains that the search found.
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
        cls, params: ModelParameters, readings: Reals, screened: Screened, found: Found
    ) -> "Estimate":
        answer, cause = found.answer, np.zeros(len(readings), dtype=np.int8)
        rejected = rows, sensors, reasons = _rejected(screened, found)
        empty = np.isnan(screened.kept[:, 0])
        if len(rows) or len(found.unsure) or screened.doubts or (empty | ~answer.fits).any():
            cause[found.unsure] = Cause.SUPPLY
            for own, why in screened.doubts:
                cause[own] = np.maximum(cause[own], why)
            kept = (
                screened.kept[empty]
                if found.taken is None
                else np.where(found.taken[empty], readings[empty], screened.kept[empty])
            )
            empty[empty] = np.isnan(kept[:, ~params.positions]).all(1)
            cause = judge(
                cause,
                rejected=np.bincount(rows, minlength=len(cause)) > 0,
                excess=_excess(params, screened.kept, rows, sensors, reasons),
                fits=answer.fits,
                solved=answer.solved,
                empty=empty,
            ).astype(np.int8)
            if screened.in_order:
                cause[(cause == Cause.REJECTED) & _amid_misfits(cause)] = Cause.NEIGHBOURS
            for values in (answer.targets, answer.spread, answer.evidence, answer.settings):
                values[status_of(cause) == FAILED] = np.nan
        model = params
        if found.domains:
            params = params.with_priors(domains=(*params.priors.domains, *found.domains))
        rows, topologies = np.arange(len(cause)), tuple(d.topology for d in params.priors.domains)
        leader = Component(
            model,
            rows,
            np.ones(len(rows)),
            (Variant(),),
            0 * rows,
            topologies,
            answer,
            Batch(screened.kept),
        )
        return cls(params, readings, Posterior(leader), cause, rejected, tuple(screened.notes))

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


def _rejected(screened: Screened, found: Found) -> tuple[Indices, Indices, Indices]:
    rows, sensors = found.answer.rejected
    parts = [(rows, sensors, np.full(len(rows), Reason.OUTLIER.value))]
    for rows, sensors, reason in screened.rejected:
        if found.taken is not None and reason in (Reason.DEAD, Reason.ABSENT, Reason.RANGE):
            still = ~found.taken[rows, sensors]
            rows, sensors = rows[still], sensors[still]
        parts.insert(-1, (rows, sensors, np.full(len(rows), reason.value)))
    if len(parts) == 1:
        return parts[0]
    rows, sensors, reasons = (np.concatenate(own) for own in zip(*parts, strict=True))
    return rows, sensors, reasons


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
