"""Simulated snapshots to learn from: every load prior, with taps and capacitors moving."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gridinv.physics.arrays import Flags, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import Flow, power_flow
from gridinv.priors.domains import unsolvable
from gridinv.priors.loads import LoadPrior
from gridinv.trained.parameters import ModelParameters

# What is left to go is then finer than any sensor. More steps are needed only next to collapse.
_TOLERANCE_PU, _MOST_STEPS = 1e-5, 30
# Snapshots for each switching state: as many as make up the total, within these bounds.
_SNAPSHOTS, _FEWEST_EACH, _MOST_EACH = 12_000, 400, 2_000
# A large grid has fewer: as many as make up this many values. So many values are held at once.
_SOLVED_VALUES, _HELD_VALUES, _FEWEST_HELD = 4e7, 8e6, 96
_VALIDATION = 300
# A snapshot whose voltage is outside these shares of its no-load value teaches nothing useful.
_COLLAPSED, _RUNAWAY = 0.7, 1.4
_FEWEST_SOLVED = 0.25
# The share of the snapshots in which a control has moved.
_TAP_MOVED, _CAPACITOR_MOVED = 0.7, 0.25


class Samples:
    """Snapshots in each of a model's switching states.

    Attributes:
        training, validation: The few of each state that are held whole.
        readings: Those that CIIRL reads, with no noise: of `training`, and then of `more` as it is
            gone through.
    """

    def __init__(self, params: ModelParameters, rng: np.random.Generator) -> None:
        self._params, self._rng = params, rng
        self.networks = [params.network(k) for k in range(len(params.priors.domains))]
        self._meters = [Meters(network, params.sensors) for network in self.networks]
        states, width = len(self.networks), self.networks[0].variables.size
        total = min(_SNAPSHOTS, _SOLVED_VALUES // width)
        self._count = int(np.clip(total // states, _FEWEST_EACH, _MOST_EACH))
        self._held = int(np.clip(_HELD_VALUES // (states * width), _FEWEST_HELD, self._count))
        self.readings: list[Reals] = []
        self._moments: list[tuple[Reals, Reals]] = []
        self.training = [self._read(k, self._solve(k, self._held)) for k in range(states)]
        self.validation = [self._solve(k, min(_VALIDATION, self._held // 3)) for k in range(states)]

    def more(self, progress: Callable[[float], None]) -> Iterator[tuple[int, Flow]]:
        """The other snapshots, a lot at a time, each with its state."""
        lots = -(-self._count // self._held) - 1
        for k in range(len(self.networks)):
            for _ in range(lots):
                count = max((self._count - self._held) // lots, _FEWEST_HELD)
                yield k, self._read(k, self._solve(k, count))
            progress((k + 1) / len(self.networks))

    def range(self) -> tuple[Reals, Reals]:
        """Each sensor's mean and standard deviation so far."""
        means, variances = np.swapaxes(self._moments, 0, 1)
        counts = [len(own) for own in self.readings]
        mean = np.average(means, 0, counts)
        return mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))

    def _solve(self, state: int, count: int) -> Flow:
        return solve_inputs(self.networks[state], draw_inputs(self._params, count, self._rng))

    def _read(self, state: int, flow: Flow) -> Flow:
        every = self._meters[0].unwrap(self._meters[state].read(flow.x, flow.y))
        self._moments.append((every.mean(0), every.var(0)))
        self.readings.append(every[:, list(self._params.learned.subset) or slice(None)])
        return flow


def draw_inputs(params: ModelParameters, count: int, rng: np.random.Generator) -> Reals:
    """Shuffled inputs y."""
    y = _draw_loads(params.priors.loads, count, rng)
    positions = y[:, params.grid.layout.controls]
    for k, setting in zip(params.moving, params.settings, strict=True):
        if setting.restless:
            moves = np.round(setting.spread * rng.standard_normal(count))
        else:
            others = [v for v in range(setting.lowest, setting.highest + 1) if v]
            moves = rng.choice(others, count)
        moved = rng.random(count) < (_TAP_MOVED if setting.restless else _CAPACITOR_MOVED)
        positions[:, k] += moved * np.clip(moves, setting.lowest, setting.highest)
    return y


def _draw_loads(load_priors: Sequence[LoadPrior], count: int, rng: np.random.Generator) -> Reals:
    weights = np.array([load_prior.weight for load_prior in load_priors])
    counts = rng.multinomial(count, weights / weights.sum())
    parts = [load_prior.sample(n, rng) for load_prior, n in zip(load_priors, counts, strict=True)]
    return rng.permutation(np.concatenate(parts))


def rough_readings(params: ModelParameters, rng: np.random.Generator) -> Reals:
    """A few snapshots' readings. There are none if only Newton's method can solve the grid."""
    meters = Meters(Network(params.grid), params.sensors)
    flow = power_flow(meters.network, draw_inputs(params, 32, rng), drawn=True, tolerance=1e-4)
    sound = _sound(meters.network, flow)
    sound &= sound.mean() >= _FEWEST_SOLVED
    return meters.read(flow.x[sound], flow.y[sound])


def _sound(network: Network, flow: Flow) -> Flags:
    shown = network.grid.shown
    size, usual = np.abs(flow.x[:, shown]), np.abs(network.no_load[shown])
    return np.all((size >= _COLLAPSED * usual) & (size <= _RUNAWAY * usual), axis=1)


def solve_inputs(network: Network, y: Reals) -> Flow:
    """The snapshots among y that the grid can carry."""
    flow = power_flow(network, y, drawn=True, tolerance=_TOLERANCE_PU, most_steps=_MOST_STEPS)
    sound = _sound(network, flow)
    if sound.mean() < _FEWEST_SOLVED:
        raise unsolvable(network.grid)
    return flow if sound.all() else Flow(flow.x[sound], flow.y[sound], flow.solved[sound])
