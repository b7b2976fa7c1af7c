"""The learned inverse of the power flow in one switching state: from the inputs y to the state.

The state is s = [Re probes, Im probes, Re v, Im v], with `Network.probes` and the voltages of
`Grid.shown`. The linearised power flow predicts it, and a DipDNN corrects its top modes:

    c = (y − centre) @ into
    s = base + (y − centre) @ linear + (f⁻¹(c) − c) @ out

In modal coordinates the top modes become f⁻¹(c), and the others are shifted by a function of the
top ones. So the map is invertible wherever its linear part is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from gridinv.dipdnn import DipDNN, fit
from gridinv.errors import GridError
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.network import Network
from gridinv.physics.powerflow import Flow, power_flow

# More modes barely lower the error, and inference pays for each.
MODES = 16
# A grid of up to this many nodes is small, and gets the first depth. Others try the rest.
_SMALL_GRID = 32
_SMALL_DEPTH, _DEPTHS = 3, (6, 8, 10)
# A deeper network is slower at every estimate, so it must lower the error by this share.
_DEEPER_GAIN = 0.05
# The share of the steps that each depth gets on trial, with the first switching state alone.
_TRIAL = 0.15
# A mode with less than this share of the first mode's spread is not magnified to unit size.
_FAINTEST_MODE = 1e-3
# Movements of the voltage below this are the power flow's own rounding.
_NOISE_PU = 1e-9
# Keeps the regression from leaning on corrections that are all but zero.
_RIDGE = 1e-6
_POWER_STEPS = 2
WHITEN = 1.0
FIT: dict = {}


@dataclass(frozen=True, eq=False)
class Inverse:
    """The map from inputs to state. Tensors are float64, on the CPU.

    Attributes:
        centre: (inputs,). Where the power flow is linearised.
        base: (S,). The state there, plus `offset`, which is learned.
        linear: (inputs, S).
        into, out: (inputs, modes) and (modes, S).
        error, linear_error: The root-mean-square error of the complex voltages on the validation
            snapshots, in pu: of the whole map, and of the linearised power flow alone.
    """

    centre: Tensor
    base: Tensor
    offset: Tensor
    linear: Tensor
    into: Tensor
    out: Tensor
    network: DipDNN
    error: float
    linear_error: float

    def __call__(self, y: Tensor) -> Tensor:
        """The states (*, S) for the inputs (*, inputs)."""
        moved = y - self.centre
        return self.base + moved @ self.linear + _bend(self.network, moved @ self.into) @ self.out

    @property
    def bound(self) -> float:
        """The certified bi-Lipschitz bound: no Jacobian of the network is worse conditioned."""
        forward, inverse = self.network.lipschitz()
        return float(forward * inverse)

    def tensors(self) -> dict[str, Tensor]:
        """What a model file must hold. `restore` works out the rest."""
        errors = torch.tensor([self.error, self.linear_error], dtype=torch.float64)
        own = {"centre": self.centre, "offset": self.offset, "into": self.into, "out": self.out}
        weights = {f"network.{name}": w for name, w in self.network.state_dict().items()}
        return {name: t.contiguous() for name, t in {**own, **weights, "errors": errors}.items()}

    @classmethod
    def restore(cls, network: Network, tensors: Mapping[str, Tensor]) -> "Inverse":
        """Rebuild the inverse of `network` from `tensors()`."""
        centre, offset, into, out = (tensors[name] for name in ("centre", "offset", "into", "out"))
        state, linear = _linearise(network, centre.numpy())
        weights = {
            name.removeprefix("network."): tensor
            for name, tensor in tensors.items()
            if name.startswith("network.")
        }
        learned = DipDNN.from_state_dict(weights).requires_grad_(False)
        errors = tensors["errors"].tolist()
        return cls(centre, state + offset, offset, linear, into, out, learned, *errors)


def states(network: Network, x: Phasors) -> Tensor:
    """The states s of the solutions x, a row each."""
    return _lay_out(network.probes(x), x[:, network.grid.shown])


def _lay_out(probes: Phasors, v: Phasors) -> Tensor:
    return torch.from_numpy(np.hstack([probes.real, probes.imag, v.real, v.imag]))


def _linearise(network: Network, centre: Reals) -> tuple[Tensor, Tensor]:
    """The state at `centre`, and its derivative (inputs, S)."""
    flow = power_flow(network, centre[None], drawn=True)
    if not flow.solved[0]:
        raise GridError(
            f"The power flow of grid {network.grid.name!r} does not converge at its average load. "
            "Check the loads and the impedances."
        )
    slopes = network.sensitivity(flow.x[0], flow.y[0])
    linear = _lay_out((network.probe @ slopes).T, slopes[network.grid.shown].T)
    return states(network, flow.x)[0], linear.contiguous()


def _bend(network: DipDNN, c: Tensor) -> Tensor:
    return network.inverse(c) - c


class Modes:
    """One switching state's linearised power flow and the top modes of its voltages.

    Attributes:
        state, linear: The state at `centre` and its derivative.
        voltages: Where v lies in s.
        basis: (2 · nodes, width), orthonormal.
        spread: (width,). What one unit of each mode is, in pu.
    """

    def __init__(self, network: Network, training: Flow, rng: np.random.Generator) -> None:
        self.network = network
        self.voltages = slice(2 * network.probe.shape[0], None)
        self.centre = torch.from_numpy(training.y[training.solved].mean(axis=0))
        self.state, self.linear = _linearise(network, self.centre.numpy())
        v = self.centred(training)[1][:, self.voltages]
        width = min(MODES, len(self.centre), *v.shape)
        self.basis = torch.from_numpy(_top_directions(v.numpy(), width, rng))
        spread = (v @ self.basis).square().mean(0).sqrt()
        self.spread = spread.clamp_min(max(_FAINTEST_MODE * float(spread[0]), _NOISE_PU))
        self.spread = self.spread**WHITEN * self.spread[0] ** (1 - WHITEN)
        self.into = self.linear[:, self.voltages] @ self.basis / self.spread

    def centred(self, flow: Flow) -> tuple[Tensor, Tensor]:
        """y − centre and s − state, for the snapshots that were solved."""
        y, x = flow.y[flow.solved], flow.x[flow.solved]
        return torch.from_numpy(y) - self.centre, states(self.network, x) - self.state

    def pairs(self, flow: Flow) -> tuple[Tensor, Tensor]:
        """The top modes as they are, and as the linearised power flow predicts them."""
        y, s = self.centred(flow)
        return s[:, self.voltages] @ self.basis / self.spread, y @ self.into

    def complete(self, network: DipDNN, training: Flow, validation: Flow) -> Inverse:
        """The inverse around a trained network, or the linear part alone if that is better."""
        offset, out = self._regress(network, training)
        y, s = self.centred(validation)
        missed = s[:, self.voltages] - y @ self.linear[:, self.voltages]
        added = (offset + _bend(network, y @ self.into) @ out)[:, self.voltages]
        error, plain = (float((2 * e.square().mean()).sqrt()) for e in (missed - added, missed))
        parts = (self.centre, self.state + offset, offset, self.linear, self.into, out)
        inverse = Inverse(*parts, network, error, plain)
        if error < plain:
            return inverse
        identity = DipDNN(network.width, network.depth).double().requires_grad_(False)
        nothing = {"offset": torch.zeros_like(offset), "out": torch.zeros_like(out)}
        return replace(inverse, base=self.state, network=identity, error=plain, **nothing)

    def _regress(self, network: DipDNN, training: Flow) -> tuple[Tensor, Tensor]:
        """Fit the rest of the state to the network's corrections. The top modes take them whole."""
        y, s = self.centred(training)
        bend = _bend(network, y @ self.into)
        features = torch.cat([torch.ones(len(y), 1), bend], dim=1)
        gram = features.T @ features
        gram += torch.diag(_RIDGE * gram.diagonal() + len(y) * _NOISE_PU**2)
        fitted = torch.linalg.solve(gram, features.T @ s - features.T @ y @ self.linear)
        top = torch.cat([torch.zeros(1, network.width), torch.diag(self.spread)])
        fitted[:, self.voltages] += (top - fitted[:, self.voltages] @ self.basis) @ self.basis.T
        return fitted[0].clone(), fitted[1:].clone()


def _top_directions(rows: Reals, count: int, rng: np.random.Generator) -> Reals:
    """The first right singular vectors, by a randomised SVD: linear in the size of `rows`."""
    sketch = rng.standard_normal((rows.shape[1], min(2 * count, *rows.shape)))
    for _ in range(_POWER_STEPS):
        sketch = linalg.qr(rows.T @ (rows @ sketch), mode="economic")[0]
    return sketch @ linalg.svd(rows @ sketch, full_matrices=False)[2][:count].T


def train_inverses(
    networks: Sequence[Network],
    training: Sequence[Flow],
    validation: Sequence[Flow],
    *,
    seed: int,
    device: torch.device | str,
    progress: Callable[[float], None] | None = None,
    steps: int = 1000,
) -> list[Inverse]:
    """Train the inverse of each switching state of one grid, all at once."""
    rng = np.random.default_rng(seed)
    modes = [Modes(network, flow, rng) for network, flow in zip(networks, training, strict=True)]
    pairs = [own.pairs(flow) for own, flow in zip(modes, training, strict=True)]
    rows = torch.arange(max(len(x) for x, _ in pairs))
    x, y = (torch.stack([pair[k][rows % len(pair[k])] for pair in pairs]) for k in (0, 1))
    weights = torch.stack([own.spread / own.spread[0] for own in modes])
    depth = _SMALL_DEPTH if len(networks[0].grid.shown) <= _SMALL_GRID else _DEPTHS[1]
    learned = DipDNN(x.shape[-1], depth, networks=len(modes), seed=seed).to(device)
    fit(learned, x, y, steps=steps, weights=weights, seed=seed, progress=progress, **FIT)
    parts = (one.to("cpu", torch.float64).requires_grad_(False) for one in learned.split())
    return [
        own.complete(*rest) for own, *rest in zip(modes, parts, training, validation, strict=True)
    ]
