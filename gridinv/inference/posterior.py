"""The posterior: weighted components, each a Gaussian with the prior and noise that it really had.

Every error bar is read from it, and it can be sampled jointly.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from gridinv.engines.answer import Answer, Batch, joined
from gridinv.engines.noise import steps_of
from gridinv.engines.variants import Variant, is_classical, varied
from gridinv.inference.linear_model import Effect, LinearModel, phasors
from gridinv.physics.arrays import Flags, Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.topology import Topology
from gridinv.trained.parameters import ModelParameters

# Snapshots that lack the same readings get a factorisation of their own from this many gaps in all,
_OWN_FACTORS = 2000
# or with more gaps than this in each.
_MOST_GAPS = 256
_SOLUTION_VALUES = 2**22  # whole solutions are held for about this many values at a time
# The linear models kept: as many as make up this many nodes and inputs, within these bounds.
_ROOM, _FEWEST_KEPT, _MOST_KEPT = 20_000, 2, 32

Moments = Mapping[str, tuple[Reals, Reals]]
"""The mean and the standard deviation of some quantities, each (snapshots, columns)."""


@dataclass(frozen=True, eq=False)
class Component:
    """One explanation of each of some snapshots.

    Attributes:
        rows: Those snapshots, rising. Every other array has a row for each.
        variants, variant: The engines' variants, and the one that gave each answer.
        topologies: Those that `answer.state` counts along.
        batch: The readings as the engine took them.
    """

    params: ModelParameters
    rows: Indices
    weight: Reals
    variants: tuple[Variant, ...]
    variant: Indices
    topologies: tuple[Topology, ...]
    answer: Answer
    batch: Batch

    def take(self, which: Indices | slice, rows: Indices) -> "Component":
        """Some of its rows, as the snapshots `rows`."""
        weight, variant = self.weight[which], self.variant[which]
        answer, batch = self.answer.take(which), self.batch.take(which)
        return replace(self, rows=rows, answer=answer, batch=batch, weight=weight, variant=variant)

    @property
    def y(self) -> Reals:
        return self.answer.targets[:, -self.params.grid.layout.size :]

    @cached_property
    def solved(self) -> Indices:
        """The places of the rows that have an estimate."""
        return np.flatnonzero(self.answer.solved & np.isfinite(self.y[:, -1]))

    @cached_property
    def used(self) -> Flags:
        used = ~np.isnan(self.batch.values)
        used[self.answer.rejected] = False
        return used

    @cached_property
    def setting_variance(self) -> Reals:
        ranges = [np.arange(s.lowest, s.highest + 1) for s in self.params.settings]
        values, chance = linalg.block_diag(np.zeros((0, 0)), *ranges).T, self.answer.settings
        return (chance @ values**2 - (chance @ values) ** 2).clip(min=0)

    def meters(self, place: int) -> Meters:
        return meters_in(self.params, self.topologies[self.answer.state[place]])

    def solutions(self, places: Indices) -> Iterator[tuple[Indices, Phasors]]:
        """The power flow of the estimated inputs, in blocks that each have one topology."""
        state = self.answer.state[places]
        for alike in (places[state == k] for k in np.unique(state)):
            network = self.meters(alike[0]).network
            step = max(_SOLUTION_VALUES // network.variables.size, 1)
            for block in np.split(alike, range(step, len(alike), step)):
                if self.answer.x is not None:
                    yield block, self.answer.x[block]
                else:
                    y = self.y[block].astype(float)
                    yield block, power_flow(network, y, drawn=True, tolerance=1e-8).x

    def grid_causes(self, model: LinearModel, places: Indices, read: Reals) -> Reals:
        """The grid's errors that these rows show, given what their power flow would read."""
        off = model.near.meters.unwrap(self.batch.values[places]) - self.params.stats.bias - read
        return model.grid_causes(np.where(self.used[places], off, np.nan))

    def groups(self, places: Indices | None = None) -> Iterator[tuple[Indices, LinearModel]]:
        """The solved rows that share a linear model, those with the fewest gaps first."""
        places = self.solved if places is None else np.intersect1d(places, self.solved)
        if not len(places):
            return
        used, noise = self.used[places], self.params.stats.noise
        gaps, (mask, count) = (~used).sum(1), _patterns(np.packbits(used, axis=1))
        own = (gaps * count[mask] > _OWN_FACTORS) | (gaps > _MOST_GAPS)
        added = self.batch.added_std
        steps = (
            np.zeros((len(places), 1), np.int8) if added is None else steps_of(added[places], noise)
        )
        keys = [self.variant, self.answer.state, self.answer.load_prior]
        table = np.stack(
            [gaps, np.where(own, mask, -1), _patterns(steps)[0], *(k[places] for k in keys)]
        )
        order = np.lexsort(table)
        for group in np.split(order, np.flatnonzero(np.diff(table[1:, order]).any(0)) + 1):
            first, (*_, variant, state, prior) = group[0], table[:, group[0]].tolist()
            key = self.variants[variant]._replace(
                topology=self.topologies[state],
                steps=steps[first].tobytes() * bool(steps[first].any()),
            )
            read = used[first] | ~own[first]
            yield places[group], _linear_models(self.params)(key, prior, read.tobytes())


class Draws(NamedTuple):
    """Joint samples, each (snapshots, draws, ...). They are NaN where there is no estimate.

    Attributes:
        topology: Counts along `topologies`.
        y: The inputs, with the controls at whole positions.
        x: The solution to first order, or the phasors that were asked for.
        errors: Gives `physics.parameters`' vector, (draws, errors). Draw j has the same errors in
            every snapshot. They keep the spread that the model has for them: what one snapshot
            shows of them goes into `y` and `x` alone.
    """

    topologies: tuple[Topology, ...]
    topology: Indices
    y: Reals
    x: Phasors
    errors: Callable[[], Reals]


class Mean(NamedTuple):
    """The likeliest component's, as `Draws` with no axis for the draws."""

    topologies: tuple[Topology, ...]
    topology: Indices
    y: Reals
    x: Phasors
    errors: Reals


@dataclass(frozen=True, eq=False)
class Posterior:
    """`leader` has every snapshot. Each of `rivals` takes its weight from it in some."""

    leader: Component
    rivals: tuple[Component, ...] = ()

    @classmethod
    def of(cls, params: ModelParameters, batch: Batch, answer: Answer) -> "Posterior":
        """The trained engine's answer, with no rival."""
        return cls.of_parts(params, batch, [(np.arange(len(answer.state)), Variant(), answer)])

    @classmethod
    def of_parts(
        cls, params: ModelParameters, batch: Batch, parts: Sequence[tuple[Indices, Variant, Answer]]
    ) -> "Posterior":
        """The answers of some variants in trained topologies, each with its rows."""
        rows = np.arange(len(batch.values))
        variants, variant = tuple(own[1] for own in parts), 0 * rows
        for k, (own, *_) in enumerate(parts):
            variant[own] = k
        answer = joined([(own, answer) for own, _, answer in parts])
        topologies = params.topologies
        return cls(
            Component(params, rows, rows * 0 + 1.0, variants, variant, topologies, answer, batch)
        )

    def take(self, which: Indices | slice) -> "Posterior":
        """Some of the snapshots, each at most once, in the order given."""
        place = np.full(len(self.leader.rows), -1)
        place[which] = rows = np.arange(len(place[which]))
        rivals = []
        for own in self.rivals:
            inside = np.flatnonzero(place[own.rows] >= 0)
            if len(inside := inside[np.argsort(place[own.rows[inside]])]):
                rivals.append(own.take(inside, place[own.rows[inside]]))
        return Posterior(self.leader.take(which, rows), tuple(rivals))

    @cached_property
    def components(self) -> tuple[Component, ...]:
        """The rivals, with the trained topologies that an engine has already averaged over."""
        leader, found = self.leader, list(self.rivals)
        evidence = np.nan_to_num(leader.answer.evidence.astype(float), nan=-np.inf)
        with np.errstate(invalid="ignore"):
            chance = np.exp(evidence - np.logaddexp.reduce(evidence, axis=1, keepdims=True))
        chance[np.arange(len(chance)), leader.answer.state] = 0
        for own in self.rivals:
            for k, topology in enumerate(leader.topologies):
                if topology in own.topologies:
                    chance[own.rows[own.answer.state == own.topologies.index(topology)], k] = 0
        for k in np.flatnonzero((chance > NEGLIGIBLE).any(0)).tolist():
            rows = np.flatnonzero(chance[:, k] > NEGLIGIBLE)
            found.append(rerouted(leader, rows, leader.topologies[k], chance[rows, k]))
        return tuple(found)

    def moments(self, of: Callable[[Component], Moments]) -> Moments:
        """The leader's means, with error bars that cover its rivals too."""
        found = of(self.leader)
        variance = {name: std**2 for name, (_, std) in found.items()}
        for rival in self.components:
            for name, (mean, std) in of(rival).items():
                own_mean, own_std = (part[rival.rows] for part in found[name])
                variance[name][rival.rows] += added_variance(
                    rival.weight, mean - own_mean, std, own_std
                )
        return {
            name: (mean, np.sqrt(variance[name].clip(min=0))) for name, (mean, _) in found.items()
        }

    def mean(self, rows: Indices | None = None, of: sparse.sparray | None = None) -> Mean:
        """Of some snapshots, each at most once. With `of`, `x` is of @ x."""
        own = self.leader if rows is None else self.leader.take(rows, np.arange(len(rows)))
        of = _every_variable(own) if of is None else of
        x = np.full((len(own.rows), of.shape[0]), np.nan, dtype=complex)
        errors = np.zeros((len(own.rows), own.params.stamps.places.size))
        for places, model in own.groups():
            for block, centre, causes in _centres(own, places, model, of, None):
                x[block], errors[block] = centre, model.grid_errors(causes)
        return Mean(own.topologies, own.answer.state, own.y.astype(float), x, errors)

    def sample(
        self,
        rows: Indices | None,
        n: int,
        seed: int = 0,
        of: sparse.sparray | None = None,
        of_stamps: sparse.sparray | None = None,
    ) -> Draws:
        """Draw the topology, the inputs, the solution and the grid's errors together.

        Args:
            rows: The snapshots, each at most once, or None for all.
            of, of_stamps: As for `phasors`, in place of the whole solution.
        """
        own = self if rows is None else self.take(np.asarray(rows))
        leader, rng = own.leader, np.random.default_rng(seed)
        of = _every_variable(leader) if of is None else of
        shape, inputs = (len(leader.rows), n), leader.y.shape[1]
        values = np.full((*shape, inputs + 2 * of.shape[0]), np.nan)
        topologies, topology = list(leader.topologies), np.zeros(shape, dtype=int)
        lot = (rng.permuted(np.tile(np.arange(n), (shape[0], 1)), axis=1) + rng.random(shape)) / n
        models = []
        for component in (leader, *own.components):
            chosen = np.ones(shape, dtype=bool)
            if component is not leader:
                chosen = (lot[component.rows] >= 0) & (
                    lot[component.rows] < component.weight[:, None]
                )
                lot[component.rows] -= component.weight[:, None]
            topologies += [t for t in component.topologies if t not in topologies]
            number = np.array([topologies.index(t) for t in component.topologies])
            for places, model in component.groups(np.flatnonzero(chosen.any(1))):
                models.append(model)
                for block, drawn in _sampled(component, places, model, n, seed, of, of_stamps):
                    at = component.rows[block]
                    if component is leader:
                        values[at] = drawn
                    else:
                        values[at] = np.where(chosen[block, :, None], drawn, values[at])
                    state = number[component.answer.state[block], None]
                    topology[at] = np.where(chosen[block], state, topology[at])

        def errors() -> Reals:
            if not models:
                return np.zeros((n, leader.params.stamps.places.size))
            return models[0].grid_errors(models[0].random_errors(n, seed))

        x = values[..., inputs:].view(complex)
        return Draws(tuple(topologies), topology, values[..., :inputs], x, errors)


NEGLIGIBLE = 2e-3
"""A rival with less weight than this is left out."""


def added_variance(weight: Reals, apart: Reals, std: Reals, own_std: Reals) -> Reals:
    """What a rival adds to the leader's variance. Where it has no value, it adds nothing."""
    return weight[:, None] * np.nan_to_num(apart**2 + std**2 - own_std**2)


def rerouted(leader: Component, rows: Indices, topology: Topology, weight: Reals) -> Component:
    """The leader's loads and positions, in another topology."""
    own = leader.take(rows, rows)
    answer = replace(own.answer, state=np.zeros(len(rows), dtype=int), x=None)
    return replace(own, weight=weight, topologies=(topology,), answer=answer)


@lru_cache(maxsize=8)  # each block of a long file asks again
def meters_in(params: ModelParameters, topology: Topology) -> Meters:
    return Meters(Network(params.grid, topology.closed, topology.cut), params.sensors)


@lru_cache(maxsize=1)
def _linear_models(params: ModelParameters) -> Callable[[Variant, int, bytes], LinearModel]:
    @lru_cache(maxsize=int(np.clip(_ROOM // params.grid.size, _FEWEST_KEPT, _MOST_KEPT)))
    def make(variant: Variant, prior: int, used: bytes) -> LinearModel:
        assert variant.topology is not None
        own = varied(params, variant._replace(topology=None))
        meters, read = meters_in(params, variant.topology), np.frombuffer(used, bool)
        loads = own.priors.loads[prior]
        if own.learned.subset or is_classical(own, variant.load_priors):
            from gridinv.engines.classical import with_room  # loads scipy.special

            loads = with_room(own, loads)
        return LinearModel(own, meters, loads, read)

    return make


def _patterns(rows: np.ndarray) -> tuple[Indices, Indices]:
    """A number for each row of bytes, and how many rows have each number."""
    keys = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    return np.unique(keys, return_inverse=True, return_counts=True)[1:]


def _digest(matrix: sparse.sparray | None) -> object:
    if matrix is None:
        return None
    own = sparse.csr_array(matrix)
    return own.shape, hash((own.data.tobytes(), own.indices.tobytes(), own.indptr.tobytes()))


def _every_variable(own: Component) -> sparse.csr_array:
    return sparse.eye_array(own.params.normal_meters.network.variables.size, format="csr")


def _centres(
    own: Component,
    places: Indices,
    model: LinearModel,
    of: sparse.sparray,
    of_stamps: sparse.sparray | None,
) -> Iterator[tuple[Indices, Phasors, Reals]]:
    """Blocks of rows, their phasors with the errors that the readings show, and those causes."""
    for block, x in own.solutions(places):
        centre = (of @ x.T).T
        causes: Reals = np.zeros((len(block), 0))
        if model.params.priors.uncertainty is not None:
            causes = own.grid_causes(model, block, model.near.meters.read(x, own.y[block]))
            centre = centre + phasors(of, of_stamps)(model.follow(causes))
        yield block, centre, causes


def _sampled(
    own: Component,
    places: Indices,
    model: LinearModel,
    n: int,
    seed: int,
    of: sparse.sparray,
    of_stamps: sparse.sparray | None,
) -> Iterator[tuple[Indices, Reals]]:
    """Blocks of rows, with y and then the phasors' real and imaginary parts for each draw.

    The rows share one set of draws. Those of the loads and the noise are shuffled in each.
    """

    def quantity(effect: Effect) -> Reals:
        parts = np.ascontiguousarray(phasors(of, of_stamps)(effect), dtype=complex).view(float)
        return np.hstack([effect.dy, parts])

    errors = model.errors(("sample", _digest(of), _digest(of_stamps)), quantity)
    lasting, passing = errors.random(n, seed)
    rng = np.random.default_rng([seed, *own.rows[places[:1]]])
    for block, centre, _ in _centres(own, places, model, of, of_stamps):
        y = own.y[block].astype(float)
        means = np.hstack([y, np.ascontiguousarray(centre).view(float)])
        step = max(_SOLUTION_VALUES // (n * means.shape[1]), 1)
        for part in np.split(np.arange(len(block)), range(step, len(block), step)):
            drawn: Reals = passing[rng.permuted(np.tile(np.arange(n), (len(part), 1)), axis=1)]
            drawn += lasting
            drawn += means[part, None]
            if (gaps := errors.without(~own.used[block[part]])).size:
                drawn += rng.standard_normal((len(part), n, gaps.shape[1])) @ gaps
            if len(own.params.moving):
                drawn += _moves(own, block[part], n, rng) @ errors.by_setting
            yield block[part], drawn


def _moves(own: Component, places: Indices, n: int, rng: np.random.Generator) -> Reals:
    """The steps from each control's estimate to a position drawn, (rows, draws, controls)."""
    params, start, moves = own.params, 0, []
    at = params.grid.layout.controls
    estimated = (own.y[places, at] - params.grid.nominal[at])[:, params.moving]
    for k, setting in enumerate(params.settings):
        stop = start + setting.highest - setting.lowest + 1
        below = own.answer.settings[places, start : stop - 1].cumsum(1)
        position = (rng.random((len(places), n, 1)) > below[:, None]).sum(2) + setting.lowest
        moves.append(position - estimated[:, [k]])
        start = stop
    return np.stack(moves, axis=2)
