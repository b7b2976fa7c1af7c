"""The search for the likeliest tree.

Each round takes the best of the last tree and of trees clustered afresh, tries the other phase
sequence, moves single meters, and then learns the hidden factors and the gaps again.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gridinv.physics.arrays import Reals
from gridinv.recovery.clustering import find_phases, grow_tree
from gridinv.recovery.impedances import TreeFit, fit_impedances
from gridinv.recovery.likelihood import Likelihood
from gridinv.recovery.moves import Prices, move_meters, price_places
from gridinv.recovery.records import Records
from gridinv.recovery.series import MeterSeries
from gridinv.recovery.transformers import parted, regrouped
from gridinv.recovery.tree import Tree

_ROUNDS, _PHASING_ROUNDS, _MOST_SWEEPS = 4, 2, 3
_LEAST_GAIN = 2.0


def search(
    series: MeterSeries, records: Records, progress: Callable[[float], None]
) -> tuple[TreeFit, Reals]:
    """The fit, and each meter's probability of each phase of each line, (3, lines, meters)."""
    near = None
    for done in range(_ROUNDS):
        likelihood = series.likelihood(near, trusted=done == _ROUNDS - 1)
        step = _Round(likelihood, records)
        phases = find_phases(likelihood, near) if done < _PHASING_ROUNDS else []
        trees = [grow_tree(likelihood, phase, near) for phase in phases]
        trees += [] if near is None else [grow_tree(likelihood, near.phase, near)]
        fit = min([*map(step.fit, trees), *([step.fit(near, True)] if near else [])], key=_cost)
        if done <= _PHASING_ROUNDS:
            fit = step.regrouped(step.in_sequence(fit))
        fit = step.polished(fit)
        near = fit.tree
        progress((done + 1) / _ROUNDS)
    fit = step.fit(parted(fit.tree, likelihood, records))
    costs = step.places(fit.tree).cost
    odds = np.exp((costs.min(axis=(0, 1)) - costs) / 2)
    covariance = fit.covariance * series.dispersion()
    return replace(fit, covariance=covariance), odds / odds.sum(axis=(0, 1))


def _cost(fit: TreeFit) -> float:
    return fit.cost


class _Round:
    def __init__(self, likelihood: Likelihood, records: Records) -> None:
        self._likelihood, self._records = likelihood, records

    def fit(self, tree: Tree, fitted: bool = False) -> TreeFit:
        fit = fit_impedances(tree, self._likelihood, fitted)
        return replace(fit, cost=fit.cost + self._records.held(fit.tree).sum())

    def places(self, tree: Tree) -> Prices:
        places, records = price_places(tree, self._likelihood), self._records
        return replace(places, cost=places.cost + records.costs(tree) - records.held(tree))

    def in_sequence(self, fit: TreeFit) -> TreeFit:
        """Try each source with two of its phases exchanged. Clustering cannot tell the two."""
        roots = fit.tree.roots[: fit.tree.meters]
        for own in (roots == root for root in np.unique(roots)):
            if np.ptp(phase := fit.tree.phase[own]) and len(phase) > 2:
                mirrored = replace(
                    fit.tree, phase=np.where(own, -fit.tree.phase % 3, fit.tree.phase)
                )
                fit = min(fit, self.fit(mirrored), key=_cost)
        return fit

    def regrouped(self, fit: TreeFit) -> TreeFit:
        phase, joined = regrouped(fit.tree, self._likelihood, self._records)
        if not joined:
            return fit
        other = self.fit(grow_tree(self._likelihood, phase, fit.tree, joined))
        return min(fit, self.polished(self.in_sequence(other)), key=_cost)

    def polished(self, fit: TreeFit) -> TreeFit:
        """Move all meters that gain by it; or, if together they lose, the one that gains most."""
        for _ in range(_MOST_SWEEPS):
            places = self.places(fit.tree)
            change = places.cost.min(axis=(0, 1))
            movers = np.argsort(change)[: (change < -_LEAST_GAIN).sum()]
            for count in sorted({len(movers), min(len(movers), 1)} - {0}, reverse=True):
                moved = self.fit(move_meters(fit.tree, places, movers[:count]), True)
                if moved.cost < fit.cost:
                    fit = moved
                    break
            else:
                break
        return fit
