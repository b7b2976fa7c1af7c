"""Flows, currents, loadings and losses of the branches: expected values, with error bars.

Each is of at most the second degree in a few phasors, so the covariance of those settles both. A
loss grows with the square of the current, and so the loss at the expected load is too low.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache, reduce

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.inference.estimate import Estimate
from gridinv.inference.linear_model import Errors, LinearModel, phasors
from gridinv.inference.posterior import Component, Moments
from gridinv.physics.arrays import Indices, Phasors, Reals, stack
from gridinv.physics.derived.flows import Terminals
from gridinv.trained.parameters import ModelParameters

_POWERS = ("branch_p_mw", "branch_q_mvar")
_OF_TERMINALS = (*_POWERS, "branch_i_ka", "branch_p_std_mw", "branch_q_std_mvar", "branch_i_std_ka")
_OF_BRANCHES = ("loading_percent", "loading_std_percent", "losses_mw", "losses_std_mw")
_TOTAL = "total_losses_std_mw"
_STD_OF = {
    "branch_p_mw": "branch_p_std_mw",
    "branch_q_mvar": "branch_q_std_mvar",
    "branch_i_ka": "branch_i_std_ka",
    "loading_percent": "loading_std_percent",
    "losses_mw": "losses_std_mw",
    "total_losses_mw": _TOTAL,
}
# Snapshots are worked in blocks of about this many values, which fit the cache.
_BLOCK_VALUES = 2**16
# A branch's admittance in series is this many times that to ground, at least.
_SERIES = 500


class BranchTables:
    """The tables of an estimate's lines and transformers."""

    def __init__(self, estimate: Estimate) -> None:
        self._posterior = estimate.posterior
        self._branches = branches_of(self._posterior.leader.params)
        self._values: dict[str, Reals] = {}

    def table(self, name: str) -> tuple[Reals, pd.Index]:
        """The values and the columns of one of `Result`'s tables. The powers take no draws."""
        if name in _POWERS and name not in self._values:
            self._values = self._work_out(self._posterior.leader, spread=False)
        elif name not in self._values:
            for mean, (values, std) in self._posterior.moments(self._moments).items():
                self._values = {mean: values, _STD_OF[mean]: std} | self._values
        return self._values[name], self._columns(name)

    @property
    def total_losses_std_mw(self) -> Reals:
        """That of all branches together, whose errors are far from independent."""
        return self.table(_TOTAL)[0][:, 0]

    @property
    def first_terminals(self) -> Indices:
        """Where each branch's own begin among the terminals."""
        return self._branches.first

    def _columns(self, name: str) -> pd.Index:
        if name == _TOTAL:
            return pd.Index([name])
        return self._branches.by_terminal if name in _OF_TERMINALS else self._branches.by_branch

    def _moments(self, own: Component) -> Moments:
        tables = self._work_out(own, spread=True)
        tables["total_losses_mw"] = tables["losses_mw"].sum(1, keepdims=True)
        return {mean: (tables[mean], tables[std]) for mean, std in _STD_OF.items()}

    def _work_out(self, own: Component, spread: bool) -> dict[str, Reals]:
        branches = self._branches
        names = (*_OF_TERMINALS, *_OF_BRANCHES, _TOTAL) if spread else _POWERS
        tables = {k: np.full((len(own.rows), len(self._columns(k))), np.nan) for k in names}
        for group, model in own.groups() if len(branches.by_branch) else ():
            maps = branches.maps(model)
            errors = model.errors("branches", phasors(*maps))
            moments = _Errors(branches, errors) if spread else None
            gaps = (model.used & ~own.used[group]).sum(1).mean()
            for rows, x in self._solutions(own, group, gaps):
                values = (maps[0] @ x.T).T
                if model.params.priors.uncertainty is not None:
                    causes = own.grid_causes(model, rows, model.near.meters.read(x, own.y[rows]))
                    values += errors.quantity(model.follow(causes))
                power = values[:, branches.voltage] * values[:, branches.current].conj()
                found = dict(zip(_POWERS, (power.real, power.imag), strict=True))
                if moments:
                    lost = errors.without(~own.used[rows])
                    found |= moments.tables(values, lost, own.setting_variance[rows])
                for name, table in found.items():
                    tables[name][rows] = table
        return tables

    def _solutions(
        self, own: Component, rows: Indices, gaps: float
    ) -> Iterator[tuple[Indices, Phasors]]:
        step = max(int(_BLOCK_VALUES / self._branches.phasors.shape[0] / (1 + gaps / 8)), 1)
        for block, x in own.solutions(rows):
            for start in range(0, len(block), step):
                yield block[start : start + step], x[start : start + step]


class _Branches:
    """The branches that join buses, and the phasors that their tables are made of.

    Attributes:
        voltage, current: Where those of the terminals lie among the phasors.
        ends: Where the voltages e at the branches' own nodes do, as the filed impedances would
            have them at the true currents. A branch loses eᴴ G e.
        conductance: G, the Hermitian part of the admittances.
        phasors: The matrix that gives them all from a solution.
    """

    def __init__(self, params: ModelParameters) -> None:
        self._params, grid, at = params, params.grid, Terminals(params.grid)
        series = [
            len(set(b.sides) - {""}) > 1 and b.kind != "source_impedance" for b in grid.branches
        ]
        self.places, kept = (
            np.flatnonzero(series),
            np.flatnonzero(np.array(series, bool)[at.branch]),
        )
        self._own = own = [grid.branches[k] for k in self.places]
        self._terminals = list(zip(at.branch[kept].tolist(), at.node[kept].tolist(), strict=True))
        self._ends = [(k, node) for k in self.places.tolist() for node in grid.branches[k].nodes]
        self.base_ka, self.rated_ka = at.base_ka[kept], at.rated_ka[kept]
        self.owner, self.end_owner = (
            np.searchsorted(self.places, [k for k, _ in each])
            for each in (self._terminals, self._ends)
        )
        self.first = np.searchsorted(self.owner, np.arange(len(own)))

        levels = ["element_type", "element", "side", "phase"]
        names = [(branch.kind, branch.index) for branch in own]
        sides = [(at.side[k], grid.nodes[at.node[k]].phase) for k in kept]
        terminals = [(*names[k], *side) for k, side in zip(self.owner, sides, strict=True)]
        self.by_branch = pd.MultiIndex.from_tuples(names, names=levels[:2])
        self.by_terminal = pd.MultiIndex.from_tuples(terminals, names=levels)
        if not isinstance(grid.labels, pd.MultiIndex):
            self.by_terminal = self.by_terminal.droplevel("phase")

        self.voltage, self.current = slice(0, len(kept)), slice(len(kept), 2 * len(kept))
        self.ends = slice(2 * len(kept), None)
        outer, inner = (
            stack([[(node, 1)] for _, node in each], at.current.shape[1])
            for each in (self._terminals, self._ends)
        )
        self.phasors = sparse.vstack([outer, at.current[kept], inner], format="csr")

    def maps(self, model: LinearModel) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """For `phasors`. A branch that is out carries nothing, whatever its ends' voltages."""
        there = ~np.isin(self.places, model.near.network.cut)
        kept = np.concatenate([there[self.owner], there[self.owner], there[self.end_owner]])
        stamped = self.by_stamp if model.params.priors.uncertainty else None
        return sparse.csr_array(sparse.diags_array(1.0 * kept) @ self.phasors), stamped

    @cached_property
    def by_stamp(self) -> sparse.csr_array:
        parameters = self._params.stamps
        stamps = list(zip(parameters.branch.tolist(), parameters.equation.tolist(), strict=True))

        def added(places: list[tuple[int, int]]) -> sparse.csr_array:
            number = {place: k for k, place in enumerate(places)}
            return stack([[(number[s], 1)] if s in number else [] for s in stamps], len(places)).T

        series = sparse.block_diag([np.linalg.pinv(b.admittance, 1 / _SERIES) for b in self._own])
        currents = added(self._terminals)
        return sparse.vstack([0 * currents, currents, series @ added(self._ends)], format="csr")

    @cached_property
    def conductance(self) -> sparse.csr_array:
        y = sparse.block_diag([branch.admittance for branch in self._own], format="csr")
        return sparse.csr_array((y + y.conj().T) / 2)

    @cached_property
    def end_pairs(self) -> tuple[Indices, Indices, sparse.csr_array]:
        """Each pair of one branch's ends, once, and the matrix that sums both ways by branch."""
        each = sparse.eye_array(len(self._own), format="csr")[self.end_owner]
        a, b = sparse.triu(each @ each.T).nonzero()
        return a, b, sparse.csr_array(each[a].T * np.where(a == b, 1, 2))


branches_of = lru_cache(maxsize=1)(_Branches)  # each block of a long file asks again


class _Errors:
    """The moments E[a b̄] and E[a b] of the errors of each pair of phasors that act together."""

    def __init__(self, branches: _Branches, errors: Errors) -> None:
        self._branches, self._errors = branches, errors
        place = np.arange(errors.draws.shape[1])
        v, i, e = place[branches.voltage], place[branches.current], place[branches.ends]
        a, b, _ = branches.end_pairs
        self._a, self._b = np.concatenate([v, i, v, e[a]]), np.concatenate([v, i, i, e[b]])
        self._parts = len(v) * np.arange(1, 4)
        few = max(4 * _BLOCK_VALUES // len(place), 1)  # draws at a time, to bound the memory
        parts = np.split(errors.draws, range(few, len(errors.draws), few))
        self._shared = reduce(np.add, (self._moments(part[None]) for part in parts))
        self._by_setting = self._moments(errors.by_setting[:, None])
        self._coupling = np.ravel(branches.conductance[b, a])
        ends = np.vstack([part[:, branches.ends] for part in (errors.draws, errors.by_setting)])
        self._ends = np.ascontiguousarray(ends).view(float).T
        self._resistances = errors.model.grid_errors(errors.model.grid_draws)[:, branches.places]

    def _moments(self, draws: Phasors) -> Phasors:
        """(rows, 2, pairs), from (rows, draws, phasors)."""
        a, b = draws[..., self._a], draws[..., self._b]
        return np.stack([np.einsum("rkp,rkp->rp", a, other) for other in (b.conj(), b)], 1)

    def tables(self, values: Phasors, gaps: Phasors, settings: Reals) -> dict[str, Reals]:
        """All but the powers. `gaps` are further draws, and `settings` the controls' variances."""
        at, moments = self._branches, self._shared
        if settings.size:
            moments = moments + np.tensordot(settings, self._by_setting, 1)
        if gaps.size:
            moments = moments + self._moments(gaps)
        (vv, ii, vi, ee), (vv2, ii2, vi2, ee2) = (
            np.split(moments[:, k], self._parts, 1) for k in (0, 1)
        )
        # dS = Ī dV + V dĪ
        v, i = values[:, at.voltage], values[:, at.current].conj()
        size, square = i.real**2 + i.imag**2, i * i
        both = size * vv.real + np.abs(v) ** 2 * ii.real + 2 * (i * v.conj() * vi2).real
        apart = (square * vv2 + v * v * ii2.conj() + 2 * i * v * vi).real
        shape = size, (square * ii2).real, ii.real, np.abs(ii2)
        current, variance = (
            _magnitude(*shape, 1 / self._errors.inflation)[0],
            _magnitude(*shape, 1)[1],
        )
        current, current_std = current * at.base_ka, np.sqrt(variance) * at.base_ka
        each = 100 * current / at.rated_ka
        loading = np.fmax.reduceat(each, at.first, 1)
        highest = np.where(each == loading[:, at.owner], 100 * current_std / at.rated_ka, np.nan)
        return {
            "branch_p_std_mw": np.sqrt((both + apart).clip(min=0) / 2),
            "branch_q_std_mvar": np.sqrt((both - apart).clip(min=0) / 2),
            "branch_i_ka": current,
            "branch_i_std_ka": current_std,
            "loading_percent": loading,
            "loading_std_percent": np.fmax.reduceat(highest, at.first, 1),
            **self._losses(values[:, at.ends], ee, ee2, gaps[..., at.ends], settings),
        }

    def _losses(
        self, e: Phasors, ee: Phasors, ee2: Phasors, gaps: Phasors, settings: Reals
    ) -> dict[str, Reals]:
        """(e + de)ᴴ G (e + de), times the error of the resistance.

        The part deᴴ G de rests on the prior's spread alone, and is as uncertain as it is large.
        """
        at = self._branches
        (a, b, by_branch), pull = at.end_pairs, (at.conductance @ e.T).T
        first = np.searchsorted(at.end_owner, np.arange(len(at.places)))
        unseen = ((self._coupling * ee).real @ by_branch.T).clip(min=0)
        losses = np.add.reduceat((e.conj() * pull).real, first, 1) + unseen / self._errors.inflation
        linear = 2 * (pull[:, a].conj() * (pull[:, b] * ee + pull[:, b].conj() * ee2)).real
        variance = (linear @ by_branch.T).clip(min=0) + unseen**2
        variance += losses**2 * (self._resistances**2).sum(0)

        weights = np.hstack([np.ones((len(e), len(self._errors.draws))), settings])
        total = 4 * (weights * (np.ascontiguousarray(pull).view(float) @ self._ends) ** 2).sum(1)
        total += 4 * (np.einsum("rke,re->rk", gaps, pull.conj()).real ** 2).sum(1)
        total += (unseen.sum(1) / self._errors.inflation) ** 2 + (
            (losses @ self._resistances.T) ** 2
        ).sum(1)
        return {
            "losses_mw": losses,
            "losses_std_mw": np.sqrt(variance),
            _TOTAL: np.sqrt(total)[:, None],
        }


def _magnitude(
    size: Reals, along: Reals, spread: Reals, flatness: Reals, scale: float
) -> tuple[Reals, Reals]:
    """The mean and the variance of |I + dI|, from the Nakagami law with those of its square.

    Args:
        size, along, spread, flatness: |I|², Re(Ī² E dI²), E |dI|² and |E dI²|.
        scale: A factor on the variance of dI.
    """
    mean = size + scale * spread
    variance = 2 * scale * (size * spread + along).clip(min=0) + scale**2 * (
        spread**2 + flatness**2
    )
    # With k = mean² / variance, the share 1 − Γ(k + ½)² / (k Γ(k)²) is within 2% of this.
    share = variance / (4 * mean**2 + 0.7 * variance + np.finfo(float).tiny)
    return np.sqrt(mean * (1 - share)), mean * share
