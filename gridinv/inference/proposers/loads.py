"""Proposes other priors on the loads, the source and the noise, where the model's do not fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from gridinv.engines.variants import is_classical
from gridinv.inference.hypotheses import Candidate
from gridinv.inference.scorer import Scorer
from gridinv.inference.screening import FEWEST_JUDGED
from gridinv.physics.arrays import Flags
from gridinv.priors.loads import LoadPrior, misfiled_load_priors, new_load_prior
from gridinv.trained.parameters import ModelParameters


class LoadProposer:
    def __init__(self, params: ModelParameters) -> None:
        self._params = params

    @cached_property
    def _misfiled(self) -> tuple[LoadPrior, ...]:
        return misfiled_load_priors(self._params.grid)

    @cached_property
    def _new(self) -> tuple[LoadPrior, ...]:
        return (new_load_prior(self._params.grid),)

    def __call__(self, scorer: Scorer) -> Iterator[Candidate]:
        faulty, added = scorer.of_leader("faulty"), scorer.batch.added_std
        if added is not None:
            for parent, _, rows in scorer.leaders("bursts", np.flatnonzero(faulty & added.any(1))):
                if not parent.bursts:
                    yield Candidate(replace(parent, bursts=True), rows, parent)
        if any(len(own.nodes) == 3 for own in self._params.grid.sources):
            for parent, start, rows in scorer.leaders("sag", np.flatnonzero(faulty)):
                if not parent.sag:
                    yield Candidate(
                        replace(parent, topology=start, sag=True, faults=frozenset()), rows
                    )
        flows = scorer.observed.sensors.flows
        if self._params.method == "wls":  # the learned methods have this prior among their own
            strained = np.flatnonzero(scorer.lasting(_several_disagree(scorer, flows, least=1)))
            for parent, start, rows in scorer.leaders("new loads", strained):
                if not parent.load_priors:
                    yield Candidate(replace(parent, topology=start, load_priors=self._new), rows)
        many = _several_disagree(scorer, flows)
        if scorer.observed.wild is not None:
            many |= (~np.isnan(scorer.observed.wild)).sum(1) + faulty > 1
        classical = many.any() and is_classical(self._params, self._misfiled)
        for parent, start, rows in scorer.leaders("misfiled", np.flatnonzero(scorer.lasting(many))):
            # The moves and faults that the filed loads called for may be wrong too.
            afresh = replace(
                parent, switchings=(), faults=frozenset(), topology=scorer.topologies[0]
            )
            for own in {replace(parent, topology=start), afresh} if not parent.misfiled else ():
                for priors in [(one,) for one in self._misfiled] if classical else [self._misfiled]:
                    yield Candidate(replace(own, load_priors=priors), rows)
        if len(scorer.rows) < FEWEST_JUDGED or not scorer.observed.in_order:
            return
        for name, group in (("voltmeters", self._params.voltmeters), ("flows", flows)):
            many = _several_disagree(scorer, group)
            for parent, _, rows in scorer.leaders(name, np.flatnonzero(many & (many.mean() > 0.5))):
                noisy = tuple(sorted({*parent.noisy, *np.flatnonzero(group).tolist()}))
                yield Candidate(replace(parent, noisy=noisy), rows, parent)


def _several_disagree(scorer: Scorer, group: Flags, least: int = 2) -> Flags:
    """The snapshots whose leader does not fit, or has set aside so many of a group."""
    several = np.zeros(len(scorer.rows), dtype=bool)
    wanted = scorer.of_leader("faulty") | (scorer.leader > 0)
    for entry, rows, answer in scorer.answers(np.flatnonzero(wanted)):
        count = np.bincount(answer.rejected[0], group[answer.rejected[1]], len(rows))
        lasting = group[entry.hypothesis.left_out].sum()
        several[rows] = ~answer.fits | (count + lasting >= least)
    return several
