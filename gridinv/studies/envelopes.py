"""Operating envelopes: the net power that each of some customers may have, whatever the others do.

Each limit is one or more half-planes Re(ū w) ≤ b. The worst case for one has the customers that
push it at their envelopes, and the others at zero, so to first order it reads

    Σ max(slope, 0) · envelope ≤ b − Re(ū w₀),

where w₀ has all of them at zero, with their reactive power as estimated. The envelopes share that
room. The full power flow of the worst cases then corrects the slopes, and draws from the posterior
give the share that is safe.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from gridinv.errors import OptionError, listing
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.customers import Place, customers_of
from gridinv.studies.baseline import Baseline, Linear, blocks
from gridinv.studies.basis import Basis
from gridinv.studies.flow import Cases
from gridinv.studies.limits import NOTICEABLE, Limits
from gridinv.studies.options import by_name, draws_for, names_in, over_time, sign_of
from gridinv.studies.sharing import SHARES, Share

_UNLIMITED_MW = 1e6
# A rating's circle is a polygon inside it, which gives away 0.9% at the most.
_SIDES = 24
# The ratings that may bind are taken in this many at a time.
_RATINGS_AT_ONCE = 8
# A limit is near from this share of its room. A worst case stands for each limit whose own worst
# rise it reaches by this share.
_NEAR, _COVERED, _MOST_CASES = 0.7, 0.85, 12
# Envelopes may grow in the first rounds. They have settled when they change by less than this.
_GROWING, _MOST_ROUNDS, _SETTLED = 4, 30, 0.015


def envelopes(
    basis: Basis,
    customers: Any,
    limits: Limits,
    direction: str,
    share: str,
    most_mw: Any,
    risk: float,
    progress: Callable[[float], None] | None,
) -> pd.DataFrame:
    """See `Result.envelopes`."""
    names = pd.Index(names_in(customers), name="customer", tupleize_cols=False)
    places = customers_of(basis.grid).find_all(names, buses=False)
    sign, (draws, _) = sign_of(direction), draws_for(risk)
    if share not in SHARES:
        raise OptionError(f"share {share!r} is unknown. Use one of {listing(SHARES)}.")
    if share == "proportional" and most_mw is None:
        raise OptionError("Envelopes in proportion need the most that each customer may have.")
    most, rows = _most(basis, places, most_mw), np.flatnonzero(basis.trusted)
    found, notes, done = np.zeros(most.shape), [], 0
    if len(rows):
        baseline = Baseline(basis, rows, places, limits, draws)
        notes, size = baseline.constraints.notes, baseline.flows.size + len(baseline.constraints)
        for part in baseline.topologies():
            slopes = sign * _slopes(part)
            for own in blocks(part.rows, 16 * size):
                problem = _Problem(part, own, sign, slopes, most[rows[own]] * part.served)
                found[rows[own]] = problem.solve(SHARES[share], risk)
                if progress:
                    progress((done := done + len(own)) / len(rows))
    for these, why in (
        (~basis.trusted, "the estimate is suspect or failed"),
        (basis.trusted & ~found.any(1) & most.any(1), "a limit may be broken even so"),
    ):
        if these.any():
            notes.append(f"The envelopes are zero at {listing(basis.time[these], 3)}: {why}.")
    table = pd.DataFrame(np.where(found < _UNLIMITED_MW / 2, found, np.inf), basis.time, names)
    table.attrs = {"direction": direction, "notes": notes}
    return table


def _most(basis: Basis, places: list[Place], most_mw: Any) -> Reals:
    """(snapshots, places), from one number, or from a number or a series for each customer."""
    if most_mw is None or np.isscalar(most_mw):
        given = dict.fromkeys(places, _UNLIMITED_MW if most_mw is None else most_mw)
    else:
        if isinstance(most_mw, list | tuple | np.ndarray) and len(most_mw) == len(places):
            most_mw = {place.name: own for place, own in zip(places, most_mw, strict=True)}
        named = by_name(most_mw, "most_mw")
        found = customers_of(basis.grid).find_all(named, buses=False)
        given = dict(zip(found, named.values(), strict=True))
    if absent := [place for place in places if place not in given]:
        raise OptionError(f"most_mw has no value for {listing(absent)}. Give one for each.")
    most = [
        over_time(given[place], basis.time, f"The most for {place}", _UNLIMITED_MW)
        for place in places
    ]
    if np.min(most) < 0:
        raise OptionError(
            "The most that a customer may have cannot be negative, in either direction."
        )
    return np.column_stack(most)


def _slopes(part: Linear) -> Phasors:
    """(constraints, places), for each MW drawn."""
    baseline = part.baseline
    some = blocks(np.arange(len(baseline.places)), baseline.flows.size)
    return np.hstack([baseline.constraints.matrix @ part.solutions(own).T for own in some])


class _Problem:
    """Some snapshots in one switching state. Arrays have a row for each, and a column a half-plane.

    Attributes:
        _of, _turn, _bound: Each half-plane's constraint, ū and b.
    """

    def __init__(
        self, part: Linear, rows: Indices, sign: float, slopes: Phasors, most: Reals
    ) -> None:
        self._part, self._rows, self._sign, self._most = part, rows, sign, most
        self._baseline = baseline = part.baseline
        self._all_slopes, self._constraints = slopes, baseline.constraints
        self._loads = np.concatenate([place.loads for place in baseline.places])
        self._first = baseline.shares.indptr[:-1]
        self._cases = baseline.cases.take(rows)
        self._cases.y[:, self._loads] = 0
        self._at_zero = self._flow(self._cases)

    def _flow(self, cases: Cases) -> Phasors:
        """w before any controller acts and, if one does, after: (1 or 2, cases, constraints).

        It is infinite where there is no solution.
        """
        found = []
        for respond in (False, True)[: 1 + bool(np.isfinite(cases.shift).any())]:
            solved = self._baseline.flows.solve(cases, respond=respond)
            w = self._constraints.values(solved.v, solved.x)
            found.append(np.where(solved.solved[:, None], w, np.inf))
        return np.array(found)

    def _values(self, w: Phasors) -> Reals:
        """Re(ū w), the higher of before and after. A voltage's ū turns with it."""
        w, is_voltage = w[..., self._of], self._of < self._constraints.voltages
        with np.errstate(invalid="ignore"):
            values = np.where(is_voltage, np.abs(w) * np.sign(self._bound), (w * self._turn).real)
        return np.where(np.isinf(w), np.inf, values).max(0)

    def _watch(self, currents: Indices) -> None:
        """Take the half-planes of every live voltage, and of these currents."""
        all_of, w = self._constraints, self._baseline.w[self._rows]
        voltages = np.flatnonzero(~np.isnan(w[:, : all_of.voltages]).any(0))
        along = np.exp(-1j * np.angle(w[:, voltages].mean(0)))
        around = np.exp(2j * np.pi * np.arange(_SIDES) / _SIDES)
        self._of = np.concatenate([voltages, voltages, currents.repeat(_SIDES)])
        self._turn = np.concatenate([along, -along, np.tile(around, len(currents))])
        sides = np.full(_SIDES * len(currents), np.cos(np.pi / _SIDES))
        lows = np.fmax(all_of.low[voltages], np.finfo(float).tiny)
        self._bound = np.concatenate([all_of.high[voltages], -lows, sides])
        self._settle_planes()

    def _settle_planes(self) -> None:
        self._slopes = (self._turn[:, None] * self._all_slopes[self._of]).real
        self._pushing = self._slopes.clip(min=0)
        self._base = self._values(self._at_zero)
        self._room = self._bound - self._base

    def _choose_planes(self, share: Share) -> Reals:
        """Keep those that may bind, and give the envelopes of the linear model."""
        all_of, margin = self._constraints, self._part.margin
        currents, size = np.zeros(0, int), np.abs(self._all_slopes[all_of.voltages :]).T
        rated = np.abs(self._at_zero[..., all_of.voltages :]).max(0) + margin[all_of.voltages :]
        while True:
            self._watch(currents + all_of.voltages)
            found = share(self._pushing, np.where(self._room > 0, self._room, np.inf), self._most)
            added = found @ size
            usage = np.nan_to_num((rated + added / _NEAR) * (added > NOTICEABLE), posinf=0).max(0)
            usage[currents] = 0
            worst = np.argsort(-usage)[: max(_RATINGS_AT_ONCE, len(currents))]
            if not (usage[worst] > 1).any():
                break
            currents = np.append(currents, worst[usage[worst] > 1])
        bears = (found @ np.abs(self._all_slopes).T > NOTICEABLE)[:, self._of]
        near = (bears & (found @ self._pushing.T / _NEAR + margin[self._of] >= self._room)).any(0)
        found[(bears & (self._room <= 0)).any(1) | np.isinf(self._at_zero).any((0, 2))] = 0
        self._of, self._turn, self._bound = self._of[near], self._turn[near], self._bound[near]
        self._settle_planes()
        return found

    def _worst_cases(self, typical: Reals) -> tuple[Flags, Indices]:
        """A few sets of customers, and the one that comes nearest to each half-plane's worst.

        The slopes between phases are weak, and their signs can change as the power grows. So each
        set of whole phases is tried, and then the slopes' own worst where none comes near it.
        """
        rise, nodes = self._pushing @ typical, self._baseline.flows.grid.nodes
        on = [{nodes[node].phase for node, _ in place.ports} for place in self._baseline.places]
        phases = sorted(set().union(*on))
        subsets = (own for count in (1, 2, 3) for own in combinations(phases, count))
        sets = np.unique([[not own.isdisjoint(used) for own in on] for used in subsets], axis=0)
        reached = (typical * sets) @ self._slopes.T
        for plane in np.argsort(-rise / self._room.clip(min=1e-9).mean(0)):
            if len(sets) < _MOST_CASES and reached[:, plane].max() < _COVERED * rise[plane]:
                sets = np.vstack([sets, self._slopes[plane] > 0])
                reached = np.vstack([reached, self._slopes @ (typical * sets[-1])])
        return sets, reached.argmax(0)

    def _errors(
        self, typical: Reals, sets: Flags, case: Indices, draws: int
    ) -> tuple[Reals, Reals]:
        """Draws of the error at zero, (snapshots, draws, planes), and of the rise as a share."""
        part, baseline, rows = self._part, self._baseline, self._rows
        watched, column = np.unique(self._of, return_inverse=True)
        errors, power = part.errors(rows, watched, draws)
        own = np.add.reduceat(power.real[..., self._loads], self._first, 2).astype(np.float32)
        at_zero = (errors[..., column] * self._turn.astype(np.complex64)).real
        at_zero = at_zero - own @ (self._sign * self._slopes.T).astype(np.float32)
        dx = np.zeros((len(sets), baseline.flows.size), complex)
        for places in blocks(np.arange(len(typical)), baseline.flows.size):
            dx += (self._sign * typical * sets)[:, places] @ part.solutions(places)
        grid_errors = baseline.basis.grid_errors(draws)
        each = part.slope_errors(dx, np.tile(watched, (len(sets), 1)), grid_errors)
        rise = (np.array(list(each))[case, column].T * self._turn).real
        share = (rise / np.fmax(self._pushing @ typical, 1e-9)).clip(min=-0.99).astype(np.float32)
        to_zero = self._base - self._values(baseline.w[None, rows])
        return at_zero + share * np.nan_to_num(to_zero, posinf=0)[:, None].astype(np.float32), share

    def _gains(self, rows: Indices, envelopes: Reals, sets: Flags) -> Reals:
        """The worst rise by the power flow, over that by the slopes.

        It is infinite with no solution, or if a limit breaks that the slopes did not foresee, as
        when a regulator moves.
        """
        excess = self._constraints.excess
        sound, broken = excess(self._at_zero[:, rows]).max(0) <= 0, np.zeros(len(rows), bool)
        baseline, cases = self._baseline, self._cases.take(rows)
        by_flow, by_slopes = np.full((2, len(rows), len(self._of)), -np.inf)
        for used in sets:
            power = self._sign * envelopes * used @ baseline.shares
            values = self._values(w := self._flow(baseline.flows.add(cases, power)))
            foreseen = ((values > self._bound) & (envelopes @ self._pushing.T > 0)).any(1)
            broken |= ((excess(w).max(0) > NOTICEABLE) & sound).any(1) & ~foreseen
            by_flow = np.maximum(by_flow, values - self._base[rows])
            by_slopes = np.maximum(by_slopes, envelopes * used @ self._slopes.T)
        gains = 1 + (by_flow - by_slopes) / np.fmax(envelopes @ self._pushing.T, 1e-9)
        gains[broken] = np.inf
        return np.nan_to_num(gains, nan=1, posinf=np.inf).clip(min=1e-3)

    def solve(self, share: Share, risk: float) -> Reals:
        found = self._choose_planes(share)
        if not found.any() or not len(self._of):
            return found
        (draws, safe_draw), typical = draws_for(risk), found.mean(0)
        sets, case = self._worst_cases(typical)
        at_zero, steeper = self._errors(typical, sets, case, draws)
        left = (self._room[:, None].astype(np.float32) - at_zero) / (1 + steeper)
        room = (self._room + ndtri(risk) * at_zero.std(1)).clip(min=0)
        rows = np.flatnonzero(found.any(1))
        found, gains, scale = np.zeros(found.shape), np.ones(room.shape), np.ones((len(room), 1))
        trial = share(self._pushing, room[rows], self._most[rows])
        for step in range(_MOST_ROUNDS):
            own = self._gains(rows, trial, sets)
            solved = np.isfinite(own).all(1)
            gains[rows[solved]] = own[solved]
            rise = np.fmax(gains[rows] * (trial @ self._pushing.T), 1e-12).astype(np.float32)
            safe = np.sort((left[rows] / rise[:, None]).min(2), axis=1)[:, safe_draw].clip(min=0)
            safe = np.where(solved, safe, 0.5)[:, None]
            following = trial * safe.clip(max=1)
            if step < _GROWING:
                used = (rise / np.fmax(room[rows], 1e-12)).max(1, keepdims=True)
                scale[rows] = used * safe
                following = share(
                    self._pushing, scale[rows] * room[rows] / gains[rows], self._most[rows]
                )
            done = np.abs(following.sum(1) - trial.sum(1)) <= _SETTLED * trial.sum(1)
            done &= (safe[:, 0] >= 1 - _SETTLED) | ~trial.any(1)
            found[rows[done]] = (trial * safe.clip(max=1))[done]
            rows, trial = rows[~done], following[~done]
            if not len(rows):
                break
        return found
