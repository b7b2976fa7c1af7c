"""Proposes faults of meters, and lines far from their filed impedance, by the linearised grid.

Most of them change a few readings by δ, which changes the log evidence by −δ·Wr − ½ δ·Wδ.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from gridinv.engines.answer import log_range, rejection_cost
from gridinv.errors import GridError
from gridinv.inference.chain import PRIOR_SHARE
from gridinv.inference.gaussian import Conditioned, gain_of_cause
from gridinv.inference.hypotheses import Candidate, Hypothesis, MeterFault
from gridinv.inference.linear_model import LinearModel
from gridinv.inference.posterior import meters_in
from gridinv.inference.scorer import RIVAL, Scorer
from gridinv.inference.screening import FEWEST_JUDGED, Reason, some_rows
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.parameters import is_line
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.priors.loads import broad_load_prior
from gridinv.priors.tolerances import WRONG_LINE_SPREAD
from gridinv.trained.parameters import ModelParameters

# The loads' spread is widened this much for any day, and the noise to cover the curvature.
_WIDER = 1.5
# An ammeter's tangent errs by this share of its readings' spread.
_BENT = 0.2
# So many snapshots are looked at: as many as make up this many readings, within these bounds.
_READINGS, _FEWEST_ROWS, _MOST_ROWS = 50_000, 12, 40
# So many sensors of each kind of fault are looked into, and so many faults are scored in a round.
_SUSPECTS, _MOST_SCORED = 6, 4
INTERVALS = {2: "half an hour", 4: "15 minutes", 6: "10 minutes", 12: "5 minutes"}
"""By how many there are in an hour."""
# A meter of one phase taken for all three, or the reverse; and a factor of √3 lost or gained.
_FACTORS = 3, 1 / 3, 3**0.5, 3**-0.5


class AnyDay:
    """The readings in one topology as one wide Gaussian, with the controls free."""

    def __init__(self, params: ModelParameters, topology: Topology) -> None:
        grid, stats, broad = params.grid, params.stats, broad_load_prior(params.grid)
        steps = sparse.eye_array(grid.layout.size, format="csc")
        steps = steps[:, grid.layout.controls.start + params.moving]
        spreads = np.array([own.relaxed for own in params.settings])
        factor = sparse.hstack([_WIDER * broad.factor, steps * spreads, params.own_meters.room])
        bent = (
            _BENT * stats.spread.clip(max=1e3) * [own.quantity.is_ammeter for own in params.sensors]
        )
        self._params, self._meters = params, meters_in(params, topology)
        self._model = LinearModel(
            params.with_stats(noise=np.hypot(_WIDER * stats.noise, bent)),
            self._meters,
            replace(broad, factor=sparse.csr_array(factor)),
            np.ones(len(params.sensors), dtype=bool),
        )
        self.gaussian, self.noise = self._model.gaussian, self._model.noise

    def condition(self, values: Reals) -> Conditioned:
        values = self._params.normal_meters.unwrap(values) - self._params.stats.bias
        return self.gaussian.condition((values - self._model.readings) / self.noise)

    @cached_property
    def _weighted_draws(self) -> Reals:
        """Rows whose squares add up to W."""
        draws = [own.dh for own in self._model.prior_draws()] + [self._model.noise_draws()]
        return self.gaussian.weigh(np.vstack(draws) / self.noise)

    @cached_property
    def diagonal(self) -> Reals:
        """W's."""
        dense = self.gaussian.precision
        return (self._weighted_draws**2).sum(0) if dense is None else dense.diagonal()

    def line_gains(self, weighted: Reals) -> Reals:
        """(snapshots, branches): what each gains if its impedance may be far from the filed one."""
        return gain_of_cause(self._along_lines(weighted), self._line_precision, WRONG_LINE_SPREAD)

    @cached_property
    def _line_precision(self) -> Reals:
        return (self._along_lines(self._weighted_draws) ** 2).sum(0)

    def _along_lines(self, weighted: Reals) -> Reals:
        near, stamps = self._model.near, self._params.stamps
        currents, places = stamps.currents(near.x), stamps.places
        parts = (near.by_stamp(stamps, own / self.noise) for own in near.blocks(weighted))
        along = np.vstack([(own * currents).real @ stamps.gather.T for own in parts])
        lines = [
            is_line(own) and k not in near.network.cut
            for k, own in enumerate(self._params.grid.branches)
        ]
        return (along[:, places.resistance] + along[:, places.reactance]) * lines


class MeterProposer:
    def __init__(self, params: ModelParameters) -> None:
        self._params, self._unit = params, np.abs(params.recorded_as[1])
        self._any_day = lru_cache(maxsize=4)(lambda topology: AnyDay(params, topology))
        self._power = np.array([own.quantity.is_power for own in params.sensors])
        self._real = np.array([own.quantity.part == "real" for own in params.sensors])
        self._signal = np.unique(
            [own.quantity.signal for own in params.sensors], return_inverse=True
        )[1]

    def __call__(self, scorer: Scorer) -> Iterator[Candidate]:
        faulty, state = scorer.of_leader("faulty"), scorer.of_leader("state")
        timed = scorer.observed.in_order and len(scorer.rows) >= FEWEST_JUDGED
        rows = np.flatnonzero(scorer.lasting(faulty | (state > 0)))
        count = int(np.clip(_READINGS // len(self._unit), _FEWEST_ROWS, _MOST_ROWS))
        rows = np.union1d(some_rows(rows, count), some_rows(scorer.rows, count * timed))
        groups: dict[Hypothesis, list[tuple[Hypothesis, Topology, Indices]]] = defaultdict(list)
        for own in scorer.leaders("meters", rows):
            groups[replace(own[0], topology=None, free=False, bursts=False)].append(own)
        for group in groups.values():
            group.sort(key=lambda own: -len(own[2]))
            try:
                yield from self._faults(scorer, group[:3], timed)
            except GridError:  # only Newton's method can solve this grid
                continue
        if timed:
            yield from self._lasting_errors(scorer)

    def _faults(
        self, scorer: Scorer, group: list[tuple[Hypothesis, Topology, Indices]], timed: bool
    ) -> Iterator[Candidate]:
        """For leaders that differ only in their topology, which a fault may have been taken for."""
        parent, rows = group[0][0], np.sort(np.concatenate([own[2] for own in group]))
        topologies = list(dict.fromkeys([scorer.topologies[0], *(own[1] for own in group)]))
        models = [self._any_day(own) for own in topologies]
        batch = scorer.readings(replace(parent, topology=None), rows)[0]
        values, rejected = batch.values, np.zeros(batch.values.shape, dtype=bool)
        if batch.added_std is not None:  # a value that is not of its snapshot's time proves nothing
            values = np.where(batch.added_std > self._params.stats.noise, np.nan, values)
        for _, own, answer in scorer.answers(rows):
            rejected[np.searchsorted(rows, own[answer.rejected[0]]), answer.rejected[1]] = True
        given = [model.condition(values) for model in models]
        faults = {
            own: None
            for pair in zip(models, given, strict=True)
            for own in self._shortlist(*pair, values)
        }
        strained = scorer.of_leader("faulty") | (scorer.of_leader("state") > 0)
        taken = {*parent.faulty_sensors}
        ranked, before = [], self._evidence(models, values, rejected, given).max(0)
        for fault in (own for own in faults if taken.isdisjoint(own.sensors)):
            others = rejected & ~np.isin(range(len(self._unit)), fault.sensors)
            after = self._evidence(models, fault.undone(values, self._unit), others)
            gain = after.max(0) - before + fault.log_jacobian(values, log_range(self._params.stats))
            gain = np.where(strained[rows], gain, gain.clip(max=self._ceiling(fault)))
            if (promise := _promise(gain, fault.rate, timed)) > 0:
                ranked.append((promise, fault, topologies[after.sum(1).argmax()]))
        for _, fault, topology in sorted(ranked, key=lambda own: -own[0])[:_MOST_SCORED]:
            base = next((own[0] for own in group if own[1] == topology), None)
            faulted = (base or replace(parent, topology=None)).with_fault(fault)
            yield Candidate(
                faulted, rows, base, ceiling=np.where(strained, np.inf, self._ceiling(fault))
            )
        if not timed or parent.lines or strained[rows].sum() < FEWEST_JUDGED // 2:
            return
        for topology, model, seen in zip(topologies, models, given, strict=True):
            gains = model.line_gains(seen.weighted) + (seen.log_evidence - before)[:, None]
            if lines := _wrong_lines(gains[strained[rows]]):
                base = next((own[0] for own in group if own[1] == topology), parent)
                yield Candidate(replace(base, topology=topology, lines=lines), rows[strained[rows]])

    def _evidence(
        self,
        models: list[AnyDay],
        values: Reals,
        rejected: Flags,
        given: Sequence[Conditioned] = (),
    ) -> Reals:
        """(models, snapshots), with or without the readings that the engine rejected."""
        evidence = np.array(
            [own.log_evidence for own in given or (m.condition(values) for m in models)]
        )
        if len(rows := np.flatnonzero(rejected.any(1))):
            kept = np.where(rejected, np.nan, values)[rows]
            without = np.array([own.condition(kept).log_evidence for own in models])
            cost = rejected[rows] @ rejection_cost(self._params.stats)
            evidence[:, rows] = np.maximum(evidence[:, rows], without - cost)
        return evidence

    def _shortlist(self, model: AnyDay, given: Conditioned, values: Reals) -> Iterator[MeterFault]:
        weighted, diagonal, noise = given.weighted, model.diagonal, model.noise

        def best(gain: Reals, count: int) -> Indices:
            total = (np.nan_to_num(gain) - 1).clip(0, 10 * RIVAL).sum(0) * ~self._params.positions
            return np.argsort(-total, kind="stable")[: min(count, (total > len(gain) / 8).sum())]

        flip = -2 * values / noise * self._power
        for k in best(-flip * (weighted + 0.5 * diagonal * flip), _SUSPECTS // 2).tolist():
            yield MeterFault(Reason.SIGN, (k,), rates.FLIPPED_SIGN, -1)
            for both in (own for own in self._meters if k in own):
                yield MeterFault(Reason.SIGN, both, rates.FLIPPED_SIGN, -1)
        suspects = best(0.5 * weighted**2 / diagonal.clip(min=1e-12) - 1, _SUSPECTS)
        for k, w in zip(suspects.tolist(), model.gaussian.rows(suspects), strict=True):
            apart = values / self._unit - values[:, [k]] / self._unit[k]
            own, other = apart * self._unit[k] / noise[k], -apart * self._unit / noise
            gain = -own * (weighted[:, [k]] + 0.5 * w[k] * own + w * other)
            gain -= other * (weighted + 0.5 * diagonal * other)
            typical = np.nan_to_num(gain).clip(-10 * RIVAL, 100 * RIVAL).mean(0)
            typical[self._signal != self._signal[k]] = -np.inf
            for j in np.argsort(-typical)[:2].tolist():
                if typical[j] > 0:
                    yield MeterFault(Reason.SWAP, (min(j, k), max(j, k)), rates.SWAPPED_PAIR)
            for factor in _FACTORS if self._power[k] else ():
                change = (factor - 1) * values[:, k] / noise[k]
                if np.nansum(-change * (weighted[:, k] + 0.5 * w[k] * change)) > RIVAL * len(
                    values
                ):
                    yield MeterFault(Reason.UNIT, (k,), rates.CONVENTION, factor)
        if len(suspects):
            yield from self._conventions

    @cached_property
    def _meters(self) -> list[tuple[int, ...]]:
        """The channels of each meter of power that has several."""
        return [tuple(own) for own in self._channels(by_phase=False) if len(own) > 1]

    def _channels(self, by_phase: bool) -> list[list[int]]:
        places: dict[tuple, list[int]] = defaultdict(list)
        for k in np.flatnonzero(self._power).tolist():
            own = self._params.sensors[k]
            places[own.element_type, own.element, own.side, own.phase * by_phase].append(k)
        return list(places.values())

    @cached_property
    def _conventions(self) -> list[MeterFault]:
        """What a whole group of meters may have in common."""
        own = np.isin(range(len(self._power)), self._params.own_meters.sensors)
        found: list[MeterFault] = []

        def add(reason: Reason, group: Flags, *factors: float) -> None:
            if len(sensors := tuple(np.flatnonzero(group & self._power).tolist())) > 1:
                found.extend(MeterFault(reason, sensors, rates.CONVENTION, k) for k in factors)

        for group in (self._power, own, ~own):
            for part in (self._power, self._real, ~self._real):
                add(Reason.SIGN, group & part, -1)
        add(Reason.UNIT, own, *INTERVALS)
        add(Reason.UNIT, own & self._real, *INTERVALS)
        add(Reason.UNIT, ~own, *_FACTORS, *INTERVALS)
        if len(pairs := [own for own in self._channels(by_phase=True) if len(own) == 2]) > 1:
            found.append(MeterFault(Reason.SWAP, tuple(np.ravel(pairs).tolist()), rates.CONVENTION))
        return list(dict.fromkeys(found))

    def _ceiling(self, fault: MeterFault) -> float:
        """Where the readings fit as they are, only the loads' prior speaks against them."""
        if fault.reason == Reason.UNIT:
            return 0.0
        own = list(fault.sensors)
        reversible = any(load.role != "demand" for load in self._params.grid.loads)
        reversible |= not self._real[own].any() or {*own} <= {*self._params.own_meters.sensors}
        return rates.REVERSED_FLOW.cost if fault.reason == Reason.SIGN and reversible else np.inf

    def _lasting_errors(self, scorer: Scorer) -> Iterator[Candidate]:
        """The engine pays for a gross error in every snapshot. One that lasts is likelier."""
        faulty = scorer.of_leader("faulty")
        for parent, _, rows in scorer.leaders("errors", np.flatnonzero(scorer.lasting(faulty))):
            for _, own, answer in scorer.answers(rows):
                cells = np.sort(answer.rejected[1] * len(scorer.rows) + own[answer.rejected[0]])
                again = cells[2:][cells[2:] - cells[:-2] == 2] // len(scorer.rows)
                sensors, counts = np.unique(again, return_counts=True)
                order = sensors[np.argsort(-counts)][:_MOST_SCORED].tolist()
                for k in order:
                    fault = MeterFault(Reason.OUTLIER, (k,), rates.LASTING_ERROR)
                    where = np.sort(own[answer.rejected[0][answer.rejected[1] == k]])
                    yield Candidate(
                        parent.with_fault(fault), where, parent, None, np.where(faulty, np.inf, 0)
                    )


def _wrong_lines(gains: Reals) -> tuple[int, ...]:
    """All that explain about as much as the best, since the readings show only their sum."""
    typical = np.median(gains, axis=0)
    return tuple(np.flatnonzero(typical > max(typical.max(initial=0) - 2, 1)).tolist())


def _promise(gain: Reals, rate: rates.Rate, timed: bool) -> float:
    """Positive if a fault with this log evidence over the leaders' could be in contention."""
    if not timed:
        return float((gain - rate.cost).clip(min=0).sum())
    total = np.append(0, np.cumsum(gain - PRIOR_SHARE * rate.cost))
    best_run = (total - np.minimum.accumulate(total)).max() - rate.cost - np.log(rate.lasts)
    return float(max(best_run, (gain - rate.cost + RIVAL).sum()))
