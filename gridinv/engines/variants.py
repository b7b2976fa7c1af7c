"""The engines of one model: the trained one, and variants that are built as readings call for them.

A variant has another switching state, wider priors on the loads, fewer sensors or more noise. Any
engine takes gaps, at a cost that grows with the square of their number. So it is only for many
snapshots that lack many of the same sensors that an engine without those is built.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from gridinv.ciirl.proposal import StateProposal
from gridinv.engines.answer import Answer, Batch, Engine, joined
from gridinv.engines.learned import LearnedEngine
from gridinv.engines.noise import NOISE_STEP, loosened, noise_groups
from gridinv.physics.arrays import Flags, Indices
from gridinv.physics.topology import Topology
from gridinv.priors.domains import lone_domain
from gridinv.priors.loads import MISFILED, LoadPrior
from gridinv.priors.tolerances import with_sag, with_wrong_line
from gridinv.readings.absence import FEWEST_ROWS, absence_groups
from gridinv.trained.parameters import Controls, Learned, ModelParameters, SensorStatistics

_FEWEST_ABSENT = 7
# An engine for m sensors takes as long to build as rows with k gaps, where rows · k² is this · m².
_BUILDING = 40
# The engines kept: as many as make up this many sensors × targets, within these bounds.
_ROOM, _FEWEST_KEPT, _MOST_KEPT = 20_000_000, 2, 64
# Dense matrices and compiled code serve up to this many nodes × loads,
_MOST_DENSE = 3_000_000
# and pay for themselves in a variant from so many rows on.
_LONG = 400
# Where the processor is left open, a GPU takes only the batches with this many readings or more.
_FOR_A_GPU = 2**22
_CPU = torch.device("cpu")


class Variant(NamedTuple):
    """How an engine differs from the trained one.

    Attributes:
        topology: The only one that it knows, in place of the model's domains.
        load_priors: In place of the model's.
        free: It estimates the controls that are `ModelParameters.held`.
        lines: One of these branches may be far from its filed impedance.
        sag: A source may be far out of balance.
        steps: For each sensor, the steps by which its noise is widened, or −1 to leave it out.
    """

    topology: Topology | None = None
    load_priors: tuple[LoadPrior, ...] = ()
    free: bool = False
    lines: tuple[int, ...] = ()
    sag: bool = False
    steps: bytes = b""


TRAINED = Variant()


def is_dense(params: ModelParameters) -> bool:
    grid = params.grid
    return max(len(grid.shown), len(grid.loads)) * len(grid.loads) <= _MOST_DENSE


def is_classical(params: ModelParameters, load_priors: tuple[LoadPrior, ...]) -> bool:
    """Whether least squares serves these load priors, and so takes only the first.

    It does for any method where the loads are anyone's guess and there are ammeters, since those
    must then be linearised afresh in each snapshot.
    """
    misfiled = bool(load_priors) and load_priors[0].name == MISFILED
    return params.method == "wls" or (
        misfiled and any(s.quantity.is_ammeter for s in params.sensors)
    )


class Engines:
    """Keeps those that were used last.

    Args:
        by_size: `device` serves only large batches, and the CPU all the others.
    """

    def __init__(
        self, params: ModelParameters, device: torch.device, by_size: bool = False
    ) -> None:
        self.params, self._for_large = params, device
        self._device = _CPU if by_size else device
        self._built: dict[tuple[Variant, bool, torch.device], Engine] = {}
        size = len(params.sensors) * params.grid.size
        self._kept = int(np.clip(_ROOM // size, _FEWEST_KEPT, _MOST_KEPT))

    @cached_property
    def trained(self) -> Engine:
        return self._build(self.params, is_dense(self.params), self._device)

    @property
    def notes(self) -> list[str]:
        """Why some of the work could not be compiled."""
        engines = self.trained, *self._built.values()
        runners = (own.ciirl.runner for own in engines if isinstance(own, LearnedEngine))
        return list(dict.fromkeys(note for runner in runners for note in runner.notes))

    def solve(self, batch: Batch, variant: Variant = TRAINED, often: bool = False) -> Answer:
        """`often` says that many such calls follow."""
        if batch.added_std is None and len(batch.values) < FEWEST_ROWS and variant == TRAINED:
            return self.trained.solve(batch)
        parts = []
        for rows, steps in self._groups(batch):
            count = _LONG if often else len(rows)
            own = batch if len(rows) == len(batch.values) else batch.take(rows)
            if not steps.any():
                parts.append((rows, self._engine(variant, count).solve(own)))
                continue
            kept, engine = steps >= 0, self._engine(variant._replace(steps=steps.tobytes()), count)
            answer = engine.solve(own._replace(values=own.values[:, kept]))
            answer.rejected = answer.rejected[0], np.flatnonzero(kept)[answer.rejected[1]]
            answer.score -= np.log(NOISE_STEP) * (~np.isnan(own.values) @ steps.astype(float))
            parts.append((rows, answer))
        return joined(parts)

    def _groups(self, batch: Batch) -> Iterator[tuple[Indices, Indices]]:
        """Rows that one engine serves, and its `Variant.steps`."""
        values, none = batch.values, np.zeros(batch.values.shape[1], dtype=bool)
        groups: list[tuple[Indices, Flags]] = [(np.arange(len(values)), none)]
        learned = self.params.method != "wls"
        if learned and len(values) >= FEWEST_ROWS and np.isnan(values.sum()):
            groups = _long_absences(np.isnan(values))
        for rows, absent in groups:
            absent[list(self.params.learned.subset[:1])] = False  # so that there is still one
            if batch.added_std is None:
                yield rows, -absent.astype(np.int8)
                continue
            for own, steps in noise_groups(batch.take(rows), self.params.stats.noise):
                yield rows[own], np.where(absent, -1, steps).astype(np.int8)

    def _engine(self, variant: Variant, rows: int) -> Engine:
        params = self.params
        device = self._for_large if rows * len(params.sensors) >= _FOR_A_GPU else self._device
        if variant == TRAINED and (device == self._device or not is_dense(params)):
            return self.trained
        like_trained = variant.topology is None and (rows == 1 or rows >= FEWEST_ROWS)
        key = variant, is_dense(params) and (like_trained or rows >= _LONG), device
        engine = self._built.pop(key, None) or self._build(
            varied(params, variant), *key[1:], is_classical(params, variant.load_priors)
        )
        self._built = dict([*self._built.items(), (key, engine)][-self._kept :])
        return engine

    def _build(
        self, params: ModelParameters, dense: bool, device: torch.device, classical: bool = False
    ) -> Engine:
        if classical or params.method == "wls":
            from gridinv.engines.classical import ClassicalEngine  # loads scipy.special

            return ClassicalEngine(params)
        device = device if dense else _CPU
        engine = LearnedEngine(subset_part(params), torch.float32, device, dense=dense)
        if not params.learned.subset:
            return engine
        from gridinv.engines.refined import RefinedEngine

        return RefinedEngine(params, engine)


def _long_absences(missing: Flags) -> list[tuple[Indices, Flags]]:
    """Groups of rows with the sensors that they lack, where that repays an engine, and the rest."""
    groups = [
        (rows, absent)
        for rows, absent in absence_groups(missing, _FEWEST_ABSENT)
        if len(rows) * absent.sum() ** 2 >= _BUILDING * (~absent).sum() ** 2
    ]
    rest = np.ones(len(missing), dtype=bool)
    for rows, _ in groups:
        rest[rows] = False
    none = np.zeros(missing.shape[1], dtype=bool)
    return groups + [(np.flatnonzero(rest), none)] * bool(rest.any())


def varied(params: ModelParameters, variant: Variant) -> ModelParameters:
    """What the engine of a variant knows."""
    if variant.topology is not None:
        params = _in_topology(params, variant.topology)
    if variant.load_priors:
        params = params.with_priors(loads=variant.load_priors)
    if variant.lines:
        wider = with_wrong_line(
            params.priors.uncertainty, params.grid, len(params.sensors), variant.lines
        )
        params = params.with_priors(uncertainty=wider)
    if variant.sag:
        wider = with_sag(params.priors.uncertainty, params.grid, len(params.sensors))
        params = params.with_priors(uncertainty=wider)
    params = replace(params, controls=Controls(params.moving, params.held & (not variant.free)))
    return _with_noise(params, np.frombuffer(variant.steps, np.int8)) if variant.steps else params


def subset_part(params: ModelParameters) -> ModelParameters:
    """What CIIRL itself knows."""
    if not (subset := params.learned.subset):
        return params
    steps = np.where(np.isin(np.arange(len(params.sensors)), subset), 0, -1)
    part = _with_noise(params.with_learned(proposal={}, subset=()), steps)
    return part.with_learned(proposal=params.learned.proposal)


def _in_topology(params: ModelParameters, topology: Topology) -> ModelParameters:
    domains, learned = params.priors.domains, params.learned
    trained = [domain.topology for domain in domains]
    if topology not in trained:
        params = params.with_learned(inverses=(), proposal={}, residual={})
        return params.with_priors(domains=(lone_domain(params.grid, topology),))
    k = trained.index(topology)
    applies = learned.residual and int(learned.residual["state"]) == k
    residual = learned.residual | {"state": torch.tensor([0])} if applies else {}
    params = params.with_learned(inverses=learned.inverses[k : k + 1], residual=residual)
    return params.with_priors(domains=domains[k : k + 1])


def _with_noise(params: ModelParameters, steps: Indices) -> ModelParameters:
    kept, stats, learned = steps >= 0, params.stats, params.learned
    mask, wider = torch.from_numpy(kept), NOISE_STEP ** steps[kept].astype(float)
    uncertainty, residual, proposal = params.priors.uncertainty, learned.residual, learned.proposal
    if uncertainty is not None:
        rows = np.concatenate([np.ones(uncertainty.factor.shape[0] - len(kept), dtype=bool), kept])
        uncertainty = replace(uncertainty, factor=uncertainty.factor[rows])
    if residual:
        residual = residual | {"readings": residual["readings"][:, mask] / torch.from_numpy(wider)}
    read = np.array(learned.subset or range(len(kept)))
    subset = (np.cumsum(kept) - 1)[read[kept[read]]]
    if proposal:
        unit = torch.from_numpy(wider[subset])
        proposal = StateProposal(proposal).only(mask[read], unit).state_dict()
    return ModelParameters(
        params.grid,
        tuple(params.sensors[k] for k in np.flatnonzero(kept)),
        params.method,
        replace(params.priors, loads=loosened(params, steps), uncertainty=uncertainty),
        SensorStatistics(
            stats.noise[kept] * wider, stats.bias[kept], stats.typical[kept], stats.spread[kept]
        ),
        Learned(
            learned.inverses, proposal, residual, tuple(subset.tolist()) if learned.subset else ()
        ),
        controls=Controls(params.moving, params.held),  # even if one's own sensor is left out
    )
