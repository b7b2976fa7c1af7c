"""The voltages and the flows of a what-if, with error bars from its draws."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.derived.flows import Terminals
from gridinv.results.flows import branches_of
from gridinv.studies.limits import DEAD_PU
from gridinv.studies.what_if import WhatIf
from gridinv.trained.parameters import ModelParameters

_STD = {
    "branch_p_mw": "branch_p_std_mw",
    "branch_q_mvar": "branch_q_std_mvar",
    "branch_i_ka": "branch_i_std_ka",
    "loading_percent": "loading_std_percent",
    "losses_mw": "losses_std_mw",
    "total_losses_mw": "total_losses_std_mw",
}


def _mean(draws: np.ndarray, counts: Flags) -> np.ndarray:
    """Over axis 1, of the draws that count."""
    return np.where(counts, draws, 0).sum(1) / np.fmax(counts.sum(1), 1)


def _variance(draws: Reals, counts: Flags) -> Reals:
    return _mean((draws - _mean(draws, counts)[:, None]) ** 2, counts)


class Voltages:
    """The phasors `of @ v`, in each snapshot. They are NaN where there is no supply or solution."""

    def __init__(self, study: WhatIf, of: sparse.csr_array) -> None:
        self._study, self._of = study, of
        rows = np.flatnonzero(study.solved)
        self.mean = np.full((len(study.time), of.shape[0]), complex(np.nan, np.nan))
        v = (of @ study.mean(rows).v.T).T
        self.mean[rows] = np.where(np.abs(v) > DEAD_PU, v, complex(np.nan, np.nan))

    @cached_property
    def _variances(self) -> Reals:
        """(before and after, magnitude and angle, snapshots, phasors)."""
        found = np.full((2, 2, *self.mean.shape), np.nan)
        for rows, _, *both in self._study.in_blocks():
            turn = np.exp(-1j * np.angle(np.nan_to_num(self.mean[rows, None])))
            for own, drawn in zip(found, both, strict=True):
                v = (self._of @ drawn.v.reshape(-1, drawn.v.shape[2]).T).T
                v = v.reshape(len(rows), -1, v.shape[1]) * turn
                counts = np.abs(v) > DEAD_PU
                own[:, rows] = _variance(np.abs(v), counts), _variance(np.angle(v, True), counts)
        return found

    def std(self, columns: slice, stated: Reals, *, angle: bool = False) -> Reals:
        """Of some columns, given those that the estimate stated, or NaN.

        The draws give only what the change adds, so no change leaves the error bars as they were.
        """
        before, after = self._variances[:, int(angle), :, columns]
        least = np.fmin(after / 2, stated**2)
        variance = np.fmax(after + np.nan_to_num(stated**2 - before), least)
        return np.where(np.isnan(self.mean[:, columns]), np.nan, np.sqrt(variance))


class Branches:
    """The tables of `BranchTables` for a what-if."""

    def __init__(self, study: WhatIf, params: ModelParameters) -> None:
        self._study, self._like = study, branches_of(params)
        self.first_terminals = self._like.first

    def table(self, name: str) -> tuple[Reals, pd.Index]:
        return self._tables[name], self._columns(name)

    def _columns(self, name: str) -> pd.Index:
        if name.startswith("total"):
            return pd.Index([name])
        return self._like.by_terminal if name.startswith("branch") else self._like.by_branch

    @property
    def total_losses_std_mw(self) -> Reals:
        return self._tables["total_losses_std_mw"][:, 0]

    @cached_property
    def _tables(self) -> dict[str, Reals]:
        """A current or a loss is expected to be larger than that of the expected loads."""
        study, found = self._study, {}
        for mean, std in _STD.items():
            shape = len(study.time), len(self._columns(std))
            found[mean], found[std] = np.full((2, *shape), np.nan)
        flows = self._flows()
        for rows, mean_state, _, drawn in study.in_blocks() if len(self.first_terminals) else ():
            counts, cut = drawn.solved[..., None], self._in_service(rows)
            centre = flows(mean_state.x, mean_state.v, cut, 0)
            middle = flows(_mean(drawn.x, counts), mean_state.v, cut, 0)
            errors = study.grid_errors(counts.shape[1])[:, self._like.places]
            for name, own in flows(drawn.x, drawn.v, cut[:, None], errors).items():
                found[name][rows] = centre[name] + _mean(own, counts) - middle[name]
                found[_STD[name]][rows] = np.sqrt(_variance(own, counts))
            for name in ("branch_p_mw", "branch_q_mvar"):
                found[name][rows] = centre[name]
        return found

    def _in_service(self, rows: Indices) -> Flags:
        cuts = (self._study.topologies[k].cut for k in self._study.mean(rows).topology)
        return np.array([~np.isin(self._like.places, cut) for cut in cuts])

    def _flows(self) -> Callable[[Phasors, Phasors, Flags, Reals | int], dict[str, Reals]]:
        at, first = Terminals(self._study.flows.grid), self.first_terminals
        kept = np.flatnonzero(np.isin(at.branch, self._like.places))
        current, node = at.current[kept], at.node[kept]
        owner = np.searchsorted(self._like.places, at.branch[kept])

        def flows(
            x: Phasors, v: Phasors, there: Flags, resistance: Reals | int
        ) -> dict[str, Reals]:
            i = (current @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], -1)
            i = i.conj() * there[..., owner]
            power, i_ka = v[..., node] * i, np.abs(i) * at.base_ka[kept]
            losses = np.add.reduceat((x[..., node] * i).real, first, -1) * (1 + resistance)
            return {
                "branch_p_mw": power.real,
                "branch_q_mvar": power.imag,
                "branch_i_ka": i_ka,
                "loading_percent": np.fmax.reduceat(100 * i_ka / at.rated_ka[kept], first, -1),
                "losses_mw": losses,
                "total_losses_mw": losses.sum(-1, keepdims=True),
            }

        return flows
