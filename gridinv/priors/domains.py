"""The switching states that a model tells apart, and those that it lumps together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gridinv.errors import GridError, OptionError, listing
from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.physics.sensors import Sensor
from gridinv.physics.topology import Topology, live_nodes, topology_name
from gridinv.priors.loads import broad_load_prior

Switching = Mapping[str, bool]
"""Switches by name, each True if it is closed."""

MOST_STATES = 12
# Training takes longer for each state of a large grid, so it keeps fewer: this many at least,
_FEWEST_STATES = 4
# and as many as make up this number of loads.
_LOADS_IN_ALL = 12_000
# The prior probability that no switch has moved.
_NORMAL = 0.95
# States whose readings differ by less than this χ², under the same loads, are as one.
_TOLD_APART = 9.0
# Nobody would switch to a state that takes this much off the lowest voltage on a usual day.
_WORST_DROP_PU = 0.12
_TRIAL_LOADS = 8
# The states tried: as many as make up this number of nodes and inputs, and this many at least.
_TRIAL_VALUES, _FEWEST_TRIALS = 800_000, 12


@dataclass(frozen=True, eq=False)
class Domain:
    """A switching state, with those that it stands for.

    Attributes:
        closed: Whether each switch is closed.
        probability: The prior probability of all of them.
        share_closed: The probability that each switch is closed, given one of them.
        extra_variance: The variance that they add to each magnitude and then to each angle.
        rough: The sensors could tell some of them apart, if the model had room for them.
        cut: The branches that are out. Only a state that the search found has any,
        rivals: or has other outages that explain the same readings.
    """

    closed: Flags
    probability: float
    share_closed: Reals
    extra_variance: Reals
    rough: bool = False
    cut: tuple[int, ...] = ()
    rivals: tuple[Topology, ...] = ()

    @property
    def topology(self) -> Topology:
        return Topology.of(self.closed, self.cut)

    def name(self, grid: Grid) -> str:
        names = (topology_name(grid, own.closed, own.cut) for own in (self.topology, *self.rivals))
        return " or ".join(names)

    def live(self, grid: Grid) -> Flags:
        """Whether each node has a supply, whichever of the rivals is true."""
        each = [live_nodes(grid, own.closed, own.cut) for own in (self.topology, *self.rivals)]
        return np.all(each, axis=0)


@dataclass(frozen=True)
class _Trial:
    """One state under the trial loads. Readings are in units of their noise."""

    closed: Flags
    readings: Reals
    v: np.ndarray


def normal_domain(grid: Grid) -> Domain:
    return lone_domain(grid, Topology.of(grid.closed))


def lone_domain(grid: Grid, state: Topology) -> Domain:
    """One that stands for no other state."""
    extra_variance = np.zeros(2 * len(grid.shown))
    return Domain(state.closed, 1.0, state.closed.astype(float), extra_variance, cut=state.cut)


def find_domains(
    grid: Grid,
    sensors: Sequence[Sensor],
    states: Sequence[Switching] | None,
    known: Sequence[str],
    leading: Sequence[int] = (),
) -> tuple[list[Domain], list[str]]:
    """The domains, the normal one first, and notes on what was merged or left out.

    Args:
        states: The user's own states, as changes from normal, in place of the plausible ones.
        known: Switches that never leave their normal position.
        leading: As for `ModelParameters`.
    """
    from gridinv.physics.operation.switching import (
        plausible_states,
    )  # networkx, which only training needs

    pinned = switch_numbers(grid, known)
    listed = plausible_states(grid) if states is None else _listed(grid, states)
    listed = [state for state in listed if (state == grid.closed)[pinned].all()]
    every = 1 if states else -(-len(listed) // max(_TRIAL_VALUES // grid.size, _FEWEST_TRIALS))
    listed, sensors = listed[::every], [sensors[k] for k in leading] or sensors
    usual = broad_load_prior(grid)
    y = (usual.mean + usual.sample(_TRIAL_LOADS, np.random.default_rng(0))) / 2
    trials = [_try(grid, sensors, state, y) for state in listed]
    if trials[0] is None:
        raise unsolvable(grid)
    floor = _lowest(trials[0]) - _WORST_DROP_PU if states is None else 0
    usable = [trial for trial in trials if trial is not None and _lowest(trial) >= floor]
    kept = {trial.closed.tobytes() for trial in usable}
    dropped = [topology_name(grid, state) for state in listed if state.tobytes() not in kept]
    notes = []
    if every > 1:
        notes.append(
            f"Of the grid's many switching states, training looked at one in {every}. The others "
            "are searched when readings call for them."
        )
    if dropped:
        notes.append(
            f"{len(dropped)} switching states are left out because the voltage would sag too "
            f"far in them: {listing(map(repr, dropped), 3)}."
        )
    most = int(np.clip(_LOADS_IN_ALL // max(len(grid.loads), 1), _FEWEST_STATES, MOST_STATES))
    leader, distance = _leaders(usable, most if states is None else len(usable))
    merged = leader != np.arange(len(usable))
    for these, why in (
        (merged & (distance < _TOLD_APART), "the sensors cannot tell them from another"),
        (distance >= _TOLD_APART, f"the model keeps only the {most} that differ most"),
    ):
        if these.any():
            names = (repr(topology_name(grid, usable[k].closed)) for k in np.flatnonzero(these))
            notes.append(
                f"{these.sum()} switching states are merged with their nearest because {why}: "
                f"{listing(names, 3)}."
            )
    prior = np.full(len(usable), (1 - _NORMAL) / max(len(usable) - 1, 1))
    prior[0] = _NORMAL
    rough = leader[merged if leading else distance >= _TOLD_APART].tolist() + [0] * (every > 1)
    return [_merge(usable, prior * (leader == k), k, k in rough) for k in np.unique(leader)], notes


def unsolvable(grid: Grid) -> GridError:
    return GridError(
        f"The power flow of grid {grid.name!r} does not converge on a usual day, so nothing can "
        "be learned from it. Check its loads and impedances. For a transmission grid, use the "
        "method wls."
    )


def switch_numbers(grid: Grid, names: Sequence[str]) -> list[int]:
    number = {switch.name.casefold(): k for k, switch in enumerate(grid.switches)}
    unknown = [repr(name) for name in names if str(name).casefold() not in number]
    if unknown:
        known = listing(switch.name for switch in grid.switches) or "none"
        raise OptionError(
            f"Grid {grid.name!r} has no switch {listing(unknown)}. Its switches are: {known}."
        )
    return [number[str(name).casefold()] for name in names]


def _listed(grid: Grid, states: Sequence[Switching]) -> list[Flags]:
    found = {grid.closed.tobytes(): grid.closed}
    for state in states:
        if not isinstance(state, Mapping) or not all(v in (True, False) for v in state.values()):
            raise OptionError(
                f"states cannot hold {state!r}. Give a list of states, each a dict from the names "
                "of switches to True for closed or False for open."
            )
        closed = grid.closed
        closed[switch_numbers(grid, list(state))] = list(state.values())
        found.setdefault(closed.tobytes(), closed)
    return list(found.values())


def _try(grid: Grid, sensors: Sequence[Sensor], closed: Flags, y: Reals) -> _Trial | None:
    network = Network(grid, closed)
    try:
        flow = power_flow(network, y, drawn=True, tolerance=1e-6)
    except GridError:  # the state ties two sources together
        return None
    if not flow.solved.all():
        return None
    meters = Meters(network, sensors)
    v = np.where(network.live[grid.shown], flow.x[:, grid.shown], 0)
    return _Trial(closed, meters.read(flow.x, flow.y) / meters.std_dev, v)


def _lowest(trial: _Trial) -> float:
    return float(np.abs(trial.v[trial.v != 0]).min())


def _leaders(trials: list[_Trial], most: int) -> tuple[np.ndarray, Reals]:
    """For each state, the kept state whose readings are nearest, and their χ² distance.

    The next state to be kept is always the one whose voltages would otherwise be most wrong.
    """
    readings, v = np.stack([t.readings for t in trials]), np.stack([t.v for t in trials])
    leader, distance = np.zeros(len(trials), dtype=int), np.full(len(trials), np.inf)
    harm, newest = np.zeros(len(trials)), 0
    for _ in range(most):
        apart = ((readings - readings[newest]) ** 2).sum(2).mean(1)
        nearer = apart < distance
        leader[nearer], distance[nearer] = newest, apart[nearer]
        harm[nearer] = (np.abs(v[nearer] - v[newest]) ** 2).mean((1, 2))
        if distance.max() < _TOLD_APART:
            break
        newest = int(np.where(distance >= _TOLD_APART, harm, -1).argmax())
    return leader, distance


def _merge(trials: list[_Trial], prior: Reals, leader: int, rough: bool) -> Domain:
    members = np.flatnonzero(prior)
    weight = prior[members] / prior.sum()
    own, v = trials[leader], np.stack([trials[k].v for k in members])
    gaps = np.concatenate([np.abs(v) - np.abs(own.v), np.angle(v * own.v.conj(), deg=True)], 2)
    share_closed = weight @ np.array([trials[k].closed for k in members], dtype=float)
    return Domain(own.closed, float(prior.sum()), share_closed, weight @ (gaps**2).mean(1), rough)
