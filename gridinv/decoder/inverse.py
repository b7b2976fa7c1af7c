"""The learned inverse of the power flow in one switching state: from the inputs y to the voltages.

The output is s = [Re probes, Im probes, Re v, Im v], with `Network.probes` and the voltages of
`Grid.shown`. The linearised power flow predicts it, and a DipDNN corrects its top modes:

    c = (y − centre) @ into
    s = base + (y − centre) @ linear + (f⁻¹(c) − c) @ out

In modal coordinates the top modes become f⁻¹(c), and the others are shifted by a function of the
top ones. So the map is invertible wherever its linear part is.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from gridinv.decoder.modes import Linearised, Modes
from gridinv.dipdnn import DipDNN, fit
from gridinv.dipdnn.training import BATCH
from gridinv.physics.network import Network
from gridinv.physics.powerflow import Flow

SMALL_GRID = 32
"""A grid of up to this many nodes needs fewer layers."""
# More layers or steps than these lower the inverse's error, but not that of an estimate.
_SMALL_DEPTH, _DEPTH, _STEPS = 3, 6, 600
# A grid whose linearised power flow errs by less than this, in pu, gets fewer steps in proportion.
_CURVED_PU, _FEWEST_STEPS = 1e-3, 120
# The switching states share this many rows a step, so that the time grows slowly with their number.
_ROWS_A_STEP, _SMALLEST_BATCH = 640, 32


@dataclass(frozen=True, eq=False)
class Inverse:
    """The map from inputs to s. Tensors are float64, on the CPU.

    Attributes:
        centre: (inputs,). Where the power flow is linearised.
        base: (S,). s there, plus `offset`, which is learned.
        into, out: (inputs, modes) and (modes, S).
        error, linear_error: The root-mean-square error of the complex voltages on the validation
            snapshots, in pu: of the whole map, and of the linearised power flow alone.
    """

    centre: Tensor
    base: Tensor
    offset: Tensor
    linear: Linearised
    into: Tensor
    out: Tensor
    network: DipDNN
    error: float
    linear_error: float

    def __call__(self, y: Tensor) -> Tensor:
        """s (*, S) for the inputs (*, inputs)."""
        moved = y - self.centre
        return (
            self.base
            + moved @ self.linear.matrix
            + _bend(self.network, moved @ self.into) @ self.out
        )

    @property
    def bound(self) -> float:
        """The network's certified bi-Lipschitz bound."""
        return self.network.bound()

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
        linear = Linearised(network, centre)
        weights = {
            name.removeprefix("network."): tensor
            for name, tensor in tensors.items()
            if name.startswith("network.")
        }
        learned = DipDNN.from_state_dict(weights).requires_grad_(False)
        errors = tensors["errors"].tolist()
        return cls(centre, linear.solution + offset, offset, linear, into, out, learned, *errors)


def _bend(network: DipDNN, c: Tensor) -> Tensor:
    return network.inverse(c) - c


def train_inverses(
    networks: Sequence[Network],
    training: Sequence[Flow],
    validation: Sequence[Flow],
    *,
    seed: int,
    device: torch.device | str,
    progress: Callable[[float], None] | None = None,
    steps: int | None = None,
    more: Iterable[tuple[int, Flow]] = (),
) -> list[Inverse]:
    """Train the inverses of several switching states of one grid, all at once.

    Args:
        training, validation: Snapshots for each state, in any number. Unsolved ones are left out.
        progress: Called now and then with the share of the descent done.
        steps: The steps of gradient descent.
        more: Further snapshots, each lot with its state. Only their top modes are held in memory.
    """
    rng = np.random.default_rng(seed)
    modes = [Modes(network, flow, rng) for network, flow in zip(networks, training, strict=True)]
    lots: list[list[Tensor]] = [[] for _ in modes]
    for state, flow in chain(enumerate(training), more):
        lots[state].append(torch.stack(modes[state].pairs(flow)))
    pairs = [torch.cat(own, dim=1) for own in lots]
    rows = torch.arange(max(own.shape[1] for own in pairs))  # shorter sets repeat
    x, y = torch.stack([own[:, rows % own.shape[1]] for own in pairs], dim=1)
    depth = _SMALL_DEPTH if len(networks[0].grid.shown) <= SMALL_GRID else _DEPTH
    network = DipDNN(x.shape[-1], depth, networks=len(x), seed=seed)
    fit(
        network.to(device, torch.float32),
        x,
        y,
        steps=_steps(modes, validation) if steps is None else steps,
        batch=min(max(_ROWS_A_STEP // len(x), _SMALLEST_BATCH), BATCH),
        weights=torch.stack([own.unit / own.unit[0] for own in modes]),
        seed=seed,
        progress=progress,
    )
    parts = zip(modes, network.split(), training, validation, strict=True)
    return [_complete(*part) for part in parts]


def _steps(modes: Sequence[Modes], validation: Sequence[Flow]) -> int:
    error = max(_size(_missed(*own)[1]) for own in zip(modes, validation, strict=True))
    return max(round(_STEPS * min(1, error / _CURVED_PU)), _FEWEST_STEPS)


def _missed(modes: Modes, flow: Flow) -> tuple[Tensor, Tensor]:
    """y − centre, and what the linearised power flow misses of the voltages."""
    y, s = modes.centred(flow)
    return y, s[:, modes.voltages] - modes.linear(y, modes.voltages)


def _size(errors: Tensor) -> float:
    """The root mean square of complex errors, from their real and imaginary parts."""
    return float((2 * errors.square().mean()).sqrt())


def _complete(modes: Modes, network: DipDNN, training: Flow, validation: Flow) -> Inverse:
    """The inverse around a trained network, or the linear part alone if that is no worse."""
    network = network.to("cpu", torch.float64).requires_grad_(False)
    offset, out = modes.spread_out(network.inverse, training)
    y, missed = _missed(modes, validation)
    added = offset[modes.voltages] + _bend(network, y @ modes.into) @ out[:, modes.voltages]
    error, plain = _size(missed - added), _size(missed)
    if not error < plain:  # NaN too
        network = DipDNN(network.width, network.depth).double().requires_grad_(False)
        offset, out, error = torch.zeros_like(offset), torch.zeros_like(out), plain
    base = modes.linear.solution + offset
    return Inverse(modes.centre, base, offset, modes.linear, modes.into, out, network, error, plain)
