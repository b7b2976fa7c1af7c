"""Hosting capacity: the most extra power at each place, taken alone, within the limits.

1. A linear model ranks the snapshots for each place.
2. The full power flow finds the figure in the first, and checks it in the next ones.
3. The linear model is searched again in draws from the posterior. The share by which its figure
   falls, at the quantile of the risk, gives the safe figure.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gridinv.errors import OptionError
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.customers import customers_of
from gridinv.studies.baseline import Baseline, Linear, blocks
from gridinv.studies.basis import Basis
from gridinv.studies.inverters import Inverter
from gridinv.studies.limits import NOTICEABLE, Constraints, Limits, reach
from gridinv.studies.options import draws_for, names_in, over_time, sign_of
from gridinv.studies.search import NO_SOLUTION, TOLERANCE, Found, search
from gridinv.studies.untrusted import Periods

# The linear model of a place has this many voltages and currents: those nearest to binding.
_VOLTAGES, _CURRENTS = 32, 12
# A slope below this, in pu or ratings for each MW, is rounding.
_NO_SLOPE = 1e-9
_VAST_MW = 1e4


def hosting_capacity(
    basis: Basis,
    at: Any,
    limits: Limits,
    direction: str,
    shape: Any,
    risk: float,
    inverter: Inverter,
    progress: Callable[[float], None] | None,
) -> pd.DataFrame:
    """See `Result.hosting_capacity`."""
    customers, advance = customers_of(basis.grid), progress or (lambda _: None)
    names = customers.names if at is None else pd.Index(names_in(at), tupleize_cols=False)
    places = customers.places if at is None else customers.find_all(names)
    sign, (draws, _) = sign_of(direction), draws_for(risk)
    shares = over_time(1.0 if shape is None else shape, basis.time, "The shape")
    if not places:
        raise OptionError(f"Grid {basis.grid.name!r} has no customers. Name some buses.")
    if (shares < 0).any() or not shares.any():
        raise OptionError(
            "The shape must be above zero in some snapshot, and below it in none. The direction "
            "says which way the power flows."
        )
    periods = Periods(basis, shares > 0, risk)
    table = pd.DataFrame(
        {"p_mw": 0.0, "safe_p_mw": 0.0, "limit": "no estimate", "element": ""},
        names.rename("customer"),
    )
    snapshot = np.full(len(places), np.argmax(shares > 0))
    remarks = np.full(len(places), "", dtype=object)
    notes = periods.notes
    if (collapsed := basis.collapsed & (shares > 0)).any():
        table["limit"], snapshot[:], notes = "no solution", collapsed.argmax(), []
        remarks[:] = "this limit is broken already"
    elif len(periods.snapshot):
        baseline = Baseline(basis, periods.estimated, places, limits, draws, inverter)
        study = _Study(baseline, periods, sign * shares[periods.snapshot], inverter, risk)
        found, period, held = study.best(lambda done: advance(0.1 + 0.6 * done))
        safe = study.safe(lambda done: advance(0.7 + 0.3 * done))
        with np.errstate(all="ignore"):
            share = np.where(np.isinf(safe), 1, np.nan_to_num(safe / study.linear.min(0)))
            safe = np.nan_to_num(
                share.clip(max=1 - TOLERANCE) * np.fmin(found.mw, held), posinf=np.inf
            )
        table["p_mw"], table["safe_p_mw"] = found.mw, safe * periods.bounded
        table["limit"], table["element"] = study.describe(found)
        snapshot, notes = periods.snapshot[period], baseline.constraints.notes + notes
        remarks[safe == 0] = "a limit may be broken already"
        remarks[(found.mw == 0) & study.served] = "this limit is broken already"
    if not periods.bounded:
        remarks[table.p_mw > 0] = "too few estimates can be trusted"
    table["time"], table["remark"] = basis.time[snapshot], remarks
    table.attrs = {"direction": direction, "notes": notes}
    advance(1)
    return table


@dataclass(frozen=True, eq=False)
class _Model:
    """The linear model of each place, in the periods of one switching state.

    Attributes:
        per_mw: (periods, places). What multiplies the slopes, for each MW of capacity.
        chosen: (places, some). The constraints that may bind. The first is the place's own voltage.
        slopes, spread: Theirs, and draws of those slopes' errors.
        bears: (places, constraints). Whether a place's power would move each noticeably.
    """

    part: Linear
    periods: Indices
    per_mw: Phasors
    chosen: Indices
    slopes: Phasors
    spread: Phasors
    bears: Flags

    @cached_property
    def steepest(self) -> Reals:
        """A factor that no draw of a slope exceeds."""
        return 1 + np.abs(self.spread).max(2) / np.fmax(np.abs(self.slopes), _NO_SLOPE)


class _Study:
    """Arrays have a row for each period that counts, and a column for each place.

    Attributes:
        linear: The capacity by the linear model.
    """

    def __init__(
        self, baseline: Baseline, periods: Periods, shares: Reals, inverter: Inverter, risk: float
    ) -> None:
        self._baseline, self._periods = baseline, periods
        self._draws, self._safe_draw = draws_for(risk)
        limit = (
            baseline.constraints.bounds.high if shares[0] < 0 else baseline.constraints.bounds.low
        )
        self._setting = inverter.setting(shares)
        self._drawn = inverter.drawn(shares, float(np.median(limit))).conj()
        self.linear = np.zeros((len(shares), len(baseline.places)))
        self.served = np.zeros(len(baseline.places), bool)
        self._models = []
        for part in baseline.topologies():
            own = np.flatnonzero(np.isin(periods.row, part.rows))
            if len(own):
                self._models.append(self._linearise(part, own))
                self.served |= part.served
        self._excess = baseline.constraints.excess(baseline.w[periods.row])
        self._bears = np.zeros((len(baseline.places), len(baseline.constraints)), bool)
        for model in self._models:
            self._bears |= model.bears
            broken = self._excess[model.periods].max(0) > 0
            self.linear[np.ix_(model.periods, np.flatnonzero(model.bears[:, broken].any(1)))] = 0

    def _linearise(self, part: Linear, periods: Indices) -> _Model:
        baseline, all_of = self._baseline, self._baseline.constraints
        rows, drawn = self._periods.row[periods], self._drawn[periods]
        w, vm = baseline.unbroken[rows], np.abs(baseline.w[rows][:, all_of.own])
        per_mw = drawn[:, None] * np.nan_to_num(vm.mean(0) / vm, nan=1)
        margin, errors, parts = part.margin, baseline.basis.grid_errors(self._draws), []
        ends = _extremes(w, np.abs(drawn), all_of.low, all_of.high)
        for places in blocks(np.arange(len(vm.T)), 8 * (baseline.flows.size + len(all_of))):
            dx = part.solutions(places)
            slopes = (all_of.matrix @ dx.T).T
            slopes[np.abs(slopes) < _NO_SLOPE] = 0
            reached = [
                _cautious_reach(all_of, w[end, np.arange(len(end))], slopes * drawn[end], margin)
                for end in ends
            ]
            chosen = _nearest(all_of, places, np.minimum(*reached))
            steepness, slopes = np.abs(slopes), np.take_along_axis(slopes, chosen, 1)
            for own in blocks(np.arange(len(periods)), 8 * chosen.size):
                sloped = slopes * per_mw[own][:, places, None]
                each = reach(w[own][:, chosen], sloped, all_of.low[chosen], all_of.high[chosen])
                self.linear[np.ix_(periods[own], places)] = each.min(2)
            period = self.linear[periods][:, places].argmin(0)
            mw = np.nan_to_num(self.linear[periods[period], places], posinf=_VAST_MW)
            bears = steepness * mw[:, None] * np.abs(drawn).max() > NOTICEABLE
            bears &= (all_of.only_for < 0) | (all_of.only_for == places[:, None])
            bears[np.arange(len(places)), chosen[:, 0]] = True
            near = np.take_along_axis(bears, chosen, 1)
            chosen, slopes = (np.where(near, own, own[:, :1]) for own in (chosen, slopes))
            spread = np.array(list(part.slope_errors(dx, chosen, errors)))
            # Where the place's own voltage comes out higher, the same power takes less current.
            power = mw * drawn[period]
            higher = ((power * _inverse(w[period, chosen[:, 0]]))[:, None] * spread[:, 0]).real
            spread = (spread - slopes[..., None] * higher[:, None]) * (slopes != 0)[..., None]
            parts.append((chosen, slopes, spread.astype(np.complex64), bears))
        return _Model(part, periods, per_mw, *map(np.concatenate, zip(*parts, strict=True)))

    def best(self, progress: Callable[[float], None]) -> tuple[Found, Indices, Reals]:
        """The figure and its period as the controllers respond, and the figure if they do not."""
        every = np.arange(self.linear.shape[1])
        found, period = self._search(every, True, progress)
        held = found.mw.copy()
        held[found.moved] = self._search(every[found.moved], False, lambda _: None)[0].mw
        found.mw[~self.served] = 0
        return found, period, held

    def _search(
        self, places: Indices, respond: bool, progress: Callable[[float], None]
    ) -> tuple[Found, Indices]:
        """Ever more periods are checked, in their linear order, until none lowers the figure.

        Once a control has moved, that order says little, and all are checked.
        """
        order, count = np.argsort(self.linear[:, places], axis=0), len(places)
        period = order[0].copy()
        found = self._already(period, places)
        active = np.flatnonzero((found.mw > 0) & np.isfinite(found.mw))
        first, width = 0, 1
        while len(active) and first < len(order):
            periods = order[first : first + width, active]
            which = np.broadcast_to(active, periods.shape).ravel()
            own = search(
                self._baseline,
                self._periods.row[periods.ravel()],
                places[which],
                self._setting[periods.ravel()],
                found.mw[which],
                respond=respond,
                ceiling=first > 0,
            )
            least = own.mw.reshape(periods.shape).argmin(0) * len(active) + np.arange(len(active))
            lower = (own.mw[least] < found.mw[active]) | (first == 0)
            going = (own.mw[least] < (1 - TOLERANCE) * found.mw[active]) | (first == 0)
            found.moved[active] |= own.moved.reshape(periods.shape).any(0)
            for whole, part in zip((*found[:3], period), (*own[:3], periods.ravel()), strict=True):
                whole[active[lower]] = part[least[lower]]
            active = active[(going | found.moved[active]) & (found.mw[active] > 0)]
            first, width = first + width, 2 * width
            progress(max(1 - len(active) / count, 1 - 1 / np.log2(width + 2)))
        return found, period

    def _already(self, period: Indices, places: Indices) -> Found:
        """The linear figures. Where one is zero, the period and the limit are the worst broken."""
        mw = self.linear[period, places]
        binding = np.full(len(places), NO_SOLUTION)
        worst, when = self._excess.max(0), self._excess.argmax(0)
        for k in np.flatnonzero(mw == 0):
            own = np.where(self._bears[places[k]], worst, -np.inf)
            if own.max() >= 0:
                binding[k], period[k] = own.argmax(), when[own.argmax()]
        value = self._baseline.w[self._periods.row[period], binding]
        return Found(mw, binding, value, np.zeros(len(places), bool))

    def safe(self, progress: Callable[[float], None]) -> Reals:
        """The linear capacity in the draw at the risk's quantile, or the estimate's if lower."""
        best, done = self.linear.min(0), 0
        found = np.tile(best[:, None], self._draws)
        for model in self._models if best.any() else ():
            near = self._excess[model.periods].max(0) + model.part.margin > 0
            watched = np.union1d(model.chosen, np.flatnonzero(near & model.bears.any(0)))
            size = self._draws * (len(watched) + self._baseline.flows.size)
            for own in blocks(np.arange(len(model.periods)), max(size, 8 * model.chosen.size)):
                self._lower(found, model, own, watched)
                progress((done := done + len(own)) / len(self.linear))
        return np.partition(found, self._safe_draw, axis=1)[:, self._safe_draw]

    def _lower(self, found: Reals, model: _Model, own: Indices, watched: Indices) -> None:
        """Lower `found` to what some of a model's periods allow in each draw."""
        baseline, periods, per_mw = self._baseline, model.periods[own], model.per_mw[own]
        low, high = baseline.constraints.low[watched], baseline.constraints.high[watched]
        rows, column = self._periods.row[periods], np.searchsorted(watched, model.chosen)
        errors = model.part.errors(rows, watched, self._draws)[0]
        errors += self._periods.drift(periods, baseline.w[:, watched], self._draws)
        w, most = baseline.w[rows][:, watched], np.abs(errors).max(1)
        floor, ceiling = low + (low > 0) * most, high - most
        t, j = np.nonzero((np.abs(w) < floor) | (np.abs(w) > ceiling))
        size = np.abs(w[t, j, None] + errors[t, :, j])
        broken = np.zeros((len(watched), self._draws), np.float32)
        np.add.at(broken, j, (size < low[j, None]) | (size > high[j, None]))
        j = np.flatnonzero(broken.any(1))
        found[model.bears[:, watched[j]] @ broken[j] > 0] = 0

        weaker = (errors[:, :, column[:, 0]] * _inverse(w[:, None, column[:, 0]])).real
        steepest = model.slopes * model.steepest * (per_mw * (1 - weaker.min(1)))[..., None]
        worst = reach(w[:, column], steepest, floor[:, column], ceiling[:, column])
        # Only the lowest draws count, so nothing that stays above a place's safe figure does.
        so_far = np.partition(found, self._safe_draw, axis=1)[:, self._safe_draw, None]
        candidates = np.argwhere(worst < so_far)
        for some in blocks(candidates, 16 * self._draws):
            t, c, m = some.T
            slopes = (model.slopes[c, m, None] + model.spread[c, m]) * per_mw[t, c, None]
            j, slopes = column[c, m], slopes * (1 - weaker[t, :, c])
            each = reach(w[t, j, None] + errors[t, :, j], slopes, low[j, None], high[j, None])
            np.minimum.at(found, c, each)

    def describe(self, found: Found) -> tuple[np.ndarray, np.ndarray]:
        """The kind of limit that binds, and where."""
        constraints = self._baseline.constraints
        kinds, elements = (
            constraints.kinds(found.binding, found.value),
            constraints.elements[found.binding],
        )
        for these, kind in (
            (found.binding == NO_SOLUTION, "no solution"),
            (np.isinf(found.mw), "none"),
            (~self.served, "no supply"),
        ):
            kinds[these], elements[these] = kind, ""
        return kinds, elements


def _inverse(v: Phasors) -> Phasors:
    """1 / v, or 0 where there is no supply."""
    return np.divide(1, v, out=np.zeros_like(v), where=~np.isnan(v))


def _extremes(w: Phasors, shares: Reals, low: Reals, high: Reals) -> list[Indices]:
    """For each constraint, the periods with the least room for their share, either way."""
    largest = np.take_along_axis(w, np.nan_to_num(np.abs(w)).argmax(0)[None], 0)
    along = np.nan_to_num((w * np.exp(-1j * np.angle(largest))).real)
    rooms = high - along, along - np.where(low > 0, low, -high)
    return [(room / shares[:, None]).argmin(0) for room in rooms]


def _cautious_reach(all_of: Constraints, w: Phasors, slopes: Phasors, margin: Reals) -> Reals:
    """`reach` within limits drawn in by the margin, but for a little room that keeps the order."""
    size, least = np.abs(w), margin / 4 + _NO_SLOPE
    low = np.where(all_of.low > 0, np.fmin(all_of.low + margin, size - least), 0)
    return reach(w, slopes, low, np.fmax(all_of.high - margin, size + least))


def _nearest(all_of: Constraints, places: Indices, reached: Reals) -> Indices:
    """For each place: its own voltage, and the voltages and the currents that it reaches first."""
    others = (all_of.only_for >= 0) & (all_of.only_for != places[:, None])
    kinds = np.split(np.where(others, np.inf, reached), [all_of.voltages], axis=1)
    voltages, currents = (np.argsort(own, axis=1) for own in kinds)
    own = all_of.own[places, None]
    chosen = np.hstack([own, voltages[:, :_VOLTAGES], all_of.voltages + currents[:, :_CURRENTS]])
    return np.where(np.take_along_axis(others, chosen, 1), own, chosen)
