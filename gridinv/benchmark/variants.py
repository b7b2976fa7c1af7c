"""The estimator with one part taken out or swapped, and a plain network in its place.

Each variant maps a trial to the magnitudes and the angles side by side, (snapshots, 2 · nodes).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from gridinv.benchmark.trial import Trial
from gridinv.ciirl.batching.sample import Sample
from gridinv.decoder.inverse import Inverse
from gridinv.decoder.modes import solutions
from gridinv.engines.learned import LearnedEngine
from gridinv.model.model import Model
from gridinv.physics.arrays import Indices, Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.powerflow import power_flow
from gridinv.trained.parameters import ModelParameters
from gridinv.training.samples import draw_inputs, solve_inputs

Variant = Callable[[Trial], Reals]

_FEWEST_SAMPLES = 20
_OFFSET_SAMPLES = 500
# The plain network: its hidden width, its batch, and the peak of its learning rate.
# On validation data, three and eight times that rate do no better.
_WIDTH, _BATCH, _RATE = 192, 256, 5e-3


@dataclass(frozen=True)
class Samples:
    """Snapshots as training draws them: noise-free readings, the voltages shown, and the state."""

    readings: Reals
    v: Phasors
    state: Indices


def fresh_samples(params: ModelParameters, count: int, rng: np.random.Generator) -> Samples:
    """About `count` snapshots, equally from each switching state."""
    grid, parts = params.grid, []
    normal = Meters(Network(grid), params.sensors)
    each = max(count // len(params.priors.domains), _FEWEST_SAMPLES)
    for k, domain in enumerate(params.priors.domains):
        network = Network(grid, domain.closed)
        flow = solve_inputs(network, draw_inputs(params, each, rng))
        readings = normal.unwrap(Meters(network, params.sensors).read(flow.x, flow.y))
        parts.append((readings, flow.x[:, grid.shown], np.full(len(flow.x), k)))
    return Samples(*(np.concatenate(part) for part in zip(*parts, strict=True)))


def own_engine(model: Model) -> LearnedEngine:
    return LearnedEngine(model.params, torch.float32, model._device)


class Pipeline:
    """A learned model, whose methods are its variants."""

    def __init__(self, model: Model) -> None:
        self.model, self.params = model, model.params
        self.networks = [Network(model.grid, d.closed) for d in self.params.priors.domains]

    @cached_property
    def inverses(self) -> list[Inverse]:
        return list(map(Inverse.restore, self.networks, self.params.learned.inverses))

    @cached_property
    def _engine(self) -> LearnedEngine:
        return own_engine(self.model)

    def whole(self, trial: Trial) -> Reals:
        result = self.model.estimate(trial.readings)
        return np.hstack([result.vm_pu, result.va_degree])

    def without_physics(self, trial: Trial) -> Reals:
        """The learned inverse's own voltages, at the inferred inputs and in the inferred states."""
        result = self.model.estimate(trial.readings)
        y, chance = torch.tensor(result.estimate.y).double(), result.domain_probability.to_numpy()
        each = np.stack([voltages(f(y), len(trial.grid.shown)) for f in self.inverses])
        return polar(np.einsum("sk,ksn->sn", chance, each))

    def code_alone(self, trial: Trial) -> Reals:
        """The voltages that Zc, the inferred injections, would cause if Zs were normal."""
        y, grid = self.model.estimate(trial.readings).estimate.y.astype(float), trial.grid
        y[:, grid.layout.controls] = grid.nominal[grid.layout.controls]
        return polar(power_flow(self.networks[0], y, drawn=True).x[:, grid.shown])

    def found_clusters(self, trial: Trial) -> Reals:
        """do(Zs) over the states that the clusters propose, with no bad-data pass."""
        return self._do(trial, self._engine.ciirl.propose)

    def clusters_alone(self, trial: Trial) -> Reals:
        """In the one state that the clusters find likeliest, unweighed by the decoder."""
        ciirl = self._engine.ciirl
        return self._do(
            trial,
            lambda sample: self._only(ciirl.clusters(sample.values, ciirl.state_prior).argmax(1)),
        )

    def true_labels(self, trial: Trial) -> Reals:
        """In the true state, or the known state that stands for it."""
        closed = trial.truth.scenario.closed[0]
        shares = np.array([domain.share_closed for domain in self.params.priors.domains])
        state = int(np.where(closed, shares, 1 - shares).clip(1e-6).prod(1).argmax())
        return self._do(trial, lambda sample: self._only(torch.full((len(sample),), state)))

    def _only(self, state: Tensor) -> Tensor:
        return nn.functional.one_hot(state, len(self.networks)).to(self.model.device, torch.bool)

    def _do(self, trial: Trial, tried: Callable[[Sample], Tensor]) -> Reals:
        with torch.inference_mode():
            ciirl = self._engine.ciirl
            sample = ciirl.prepare(self._engine.scaled(trial.values))
            mean = ciirl.do(sample, tried(sample), exact=True).mean
        return mean[:, : 2 * len(trial.grid.shown)].cpu().numpy()

    def linear(self, rng: np.random.Generator) -> "Pipeline":
        """With no DipDNN: each inverse is the linearised power flow plus its median miss."""
        swapped = []
        for network, inverse in zip(self.networks, self.inverses, strict=True):
            flow = solve_inputs(network, draw_inputs(self.params, _OFFSET_SAMPLES, rng))
            plain = replace(inverse, out=torch.zeros_like(inverse.out))
            missed = solutions(network, flow.x) - plain(torch.from_numpy(flow.y))
            swapped.append(replace(plain, offset=plain.offset + missed.median(0).values).tensors())
        return Pipeline(
            Model(self.params.with_learned(inverses=tuple(swapped)), self.model._device)
        )


def voltages(state: Tensor, nodes: int) -> Phasors:
    """The voltages shown, which end a state of `Inverse`."""
    return torch.complex(*state[:, -2 * nodes :].chunk(2, 1)).numpy()


def polar(v: Phasors) -> Reals:
    return np.hstack([np.abs(v), np.angle(v, deg=True)])


def plain_network(params: ModelParameters, samples: Samples, steps: int, seed: int) -> Variant:
    """A perceptron from whitened readings to voltages, which learns what least squares misses.

    Every batch has fresh noise, and the loss is the mean length of the error, as DipDNN's is.
    """
    meters = Meters(Network(params.grid), params.sensors)
    reference = np.angle(meters.network.no_load[params.grid.shown], deg=True)
    x = torch.from_numpy(samples.readings / params.stats.noise)
    y = torch.from_numpy(polar(samples.v * np.exp(-1j * np.radians(reference))))
    centre, base = x.mean(0), y.mean(0)
    covariance = torch.atleast_2d(x.T.cov()) + torch.eye(len(centre))
    whiten = torch.linalg.cholesky(covariance).inverse().T
    x, y = (x - centre) @ whiten, y - base
    slopes = x.T @ y / len(x)
    rest = y - x @ slopes
    unit = torch.cat([part.std().expand(part.shape[1]) for part in rest.chunk(2, 1)])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = _fit(
            x.float(), (y / unit).float(), whiten.float(), (slopes / unit).float(), steps
        )
    base[len(reference) :] += torch.from_numpy(reference)

    def estimate(trial: Trial) -> Reals:
        white = (
            torch.from_numpy(meters.unwrap(trial.values) / params.stats.noise) - centre
        ) @ whiten
        return (base + unit * network(white.float()).detach()).numpy()

    return estimate


def _fit(
    x: Tensor, y: Tensor, noise: Tensor, slopes: Tensor, steps: int
) -> Callable[[Tensor], Tensor]:
    hidden = [m for n in (x.shape[1], _WIDTH, _WIDTH) for m in (nn.Linear(n, _WIDTH), nn.SiLU())]
    layers, skip = nn.Sequential(*hidden, nn.Linear(_WIDTH, y.shape[1])), nn.Parameter(slopes)

    def network(white: Tensor) -> Tensor:
        return torch.addmm(layers(white), white, skip)

    optimiser = torch.optim.Adam([*layers.parameters(), skip])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=steps)
    for rows in torch.randint(len(x), (steps, _BATCH)):
        optimiser.zero_grad()
        noisy = x[rows] + torch.randn(_BATCH, len(noise)) @ noise
        (network(noisy) - y[rows]).norm(dim=1).mean().backward()
        optimiser.step()
        schedule.step()
    return network
