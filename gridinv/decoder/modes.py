"""The preconditioner of the learned inverse: the linearised power flow, and its top modes.

The admittance matrix is too ill-conditioned for a network to learn its inverse. So the network
sees the voltages only through the linearised power flow, and learns the little that this misses.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from gridinv.errors import GridError
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.network import Network
from gridinv.physics.powerflow import Flow, power_flow
from gridinv.physics.sensitivity import Sensitivity

# More modes barely lower the error, and every estimate pays for each.
MODES = 16
# A mode's unit is never less than that of a mode with this share of the first one's spread.
_FAINTEST_MODE = 1e-3
# Movements of the voltage below this are the power flow's own rounding.
_NOISE_PU = 1e-9
# Keeps the regression from leaning on corrections that all but repeat each other.
_RIDGE = 1e-6
# Enough for the randomised SVD, since the spread falls fast from mode to mode.
_POWER_STEPS = 2


def solutions(network: Network, x: Phasors) -> Tensor:
    """s = [Re probes, Im probes, Re v, Im v] for the solutions x, a row each."""
    return _lay_out(network.probes(x), x[:, network.grid.shown])


def _lay_out(probes: Phasors, v: Phasors) -> Tensor:
    return torch.from_numpy(np.hstack([probes.real, probes.imag, v.real, v.imag]))


class Linearised:
    """The power flow to first order about the inputs `centre`.

    Attributes:
        solution: s there.
    """

    def __init__(self, network: Network, centre: Tensor) -> None:
        flow = power_flow(network, centre.numpy()[None], drawn=True)
        _require_solution(network, flow)
        self._network, self._near = network, Sensitivity(network, flow.x[0], flow.y[0])
        self.solution = solutions(network, flow.x)[0]

    def __call__(self, dy: Tensor, part: slice = slice(None)) -> Tensor:
        """Some columns of ds, for rows of changes in the inputs."""
        if len(dy) > dy.shape[1] or "matrix" in vars(self):
            return dy @ self.matrix[:, part]
        return self._solved(dy.numpy())[:, part]

    @cached_property
    def matrix(self) -> Tensor:
        """ds/dy, (inputs, S). A large grid never needs it."""
        return self._solved(None).contiguous()

    def _solved(self, dy: Reals | None) -> Tensor:
        dx = self._near.solutions(dy)
        return _lay_out((self._network.probe @ dx.T).T, dx[:, self._network.grid.shown])

    def along(self, directions: Tensor) -> Tensor:
        """The derivatives of [Re v, Im v] @ directions."""
        real, imaginary = directions.T.chunk(2, dim=1)
        seen = np.zeros((len(real), self._network.variables.size), dtype=complex)
        seen[:, self._network.grid.shown] = real.numpy() - 1j * imaginary.numpy()
        return torch.from_numpy(self._near.by_inputs(seen))


def _require_solution(network: Network, flow: Flow) -> None:
    if not flow.solved.any():
        raise GridError(
            f"The power flow of grid {network.grid.name!r} does not converge at the loads that "
            "training uses. Check the loads and the impedances."
        )


class Modes:
    """The preconditioner of one switching state. Snapshots that were not solved are left out.

    Attributes:
        centre: The mean of the training inputs.
        linear: The power flow linearised there.
        voltages: Where v lies in s.
        basis: (2 · nodes, width). The orthonormal directions in which v moves most. If there are
            too few, the last are zero, so that nothing is added where v cannot move.
        unit: (width,). What one unit of each mode is, in pu: the geometric mean of its spread and
            the first mode's. That trains better than either equal units or equal spreads.
        into: (inputs, width). The modes that the linearised power flow predicts.
    """

    def __init__(self, network: Network, training: Flow, rng: np.random.Generator) -> None:
        _require_solution(network, training)
        self.network = network
        self.voltages = slice(2 * network.probe.shape[0], None)
        self.centre = torch.from_numpy(training.y[training.solved].mean(axis=0))
        self.linear = Linearised(network, self.centre)
        v = self._moved(training)
        width = min(MODES, len(self.centre), v.shape[1])
        self.basis = torch.from_numpy(_top_directions(v.numpy(), width, rng))
        spread = (v @ self.basis).square().mean(0).sqrt().clamp_min(_NOISE_PU)
        self.basis *= spread > _NOISE_PU
        self.unit = (spread.clamp_min(_FAINTEST_MODE * spread[0]) * spread[0]).sqrt()
        self.into = self.linear.along(self.basis / self.unit)

    def centred(self, flow: Flow) -> tuple[Tensor, Tensor]:
        """y − centre and s − solution."""
        _require_solution(self.network, flow)
        y, x = flow.y[flow.solved], flow.x[flow.solved]
        return torch.from_numpy(y) - self.centre, solutions(self.network, x) - self.linear.solution

    def pairs(self, flow: Flow) -> tuple[Tensor, Tensor]:
        """The top modes as they are, and as the linearised power flow predicts them."""
        y = torch.from_numpy(flow.y[flow.solved]) - self.centre
        return self._moved(flow) @ self.basis / self.unit, y @ self.into

    def _moved(self, flow: Flow) -> Tensor:
        """The part of s − solution that is v."""
        v = flow.x.take(self.network.grid.shown, axis=1)[flow.solved]
        return torch.from_numpy(np.hstack([v.real, v.imag])) - self.linear.solution[self.voltages]

    def spread_out(self, inverse: Callable[[Tensor], Tensor], flow: Flow) -> tuple[Tensor, Tensor]:
        """The offset (S,) and the matrix (width, S) that carry inverse(c) − c to all of s.

        The top modes take their corrections as they are. The rest of the solution is fitted to them
        by least squares, in which a snapshot that `inverse` misses by far counts for less.
        """
        y, s = self.centred(flow)
        c = y @ self.into
        corrected = inverse(c)
        missed = (s[:, self.voltages] @ self.basis - corrected * self.unit).norm(dim=1)
        trust = 1 / (1 + missed / (missed.median() + _NOISE_PU))
        features = torch.cat([torch.ones_like(c[:, :1]), corrected - c], dim=1)
        weighted = features.T * trust
        gram = weighted @ features
        gram += torch.diag(_RIDGE * gram.diagonal() + len(y) * _NOISE_PU**2)
        fitted = torch.linalg.solve(gram, weighted @ s - self.linear(weighted @ y))
        top = torch.cat([torch.zeros_like(c[:1]), torch.diag(self.unit)])
        fitted[:, self.voltages] += (top - fitted[:, self.voltages] @ self.basis) @ self.basis.T
        return fitted[0].clone(), fitted[1:].clone()


def _top_directions(rows: Reals, count: int, rng: np.random.Generator) -> Reals:
    """The first right singular vectors, by a randomised SVD: linear in the size of `rows`."""
    sketch = rng.standard_normal((rows.shape[1], min(2 * count, rows.shape[1])))
    for _ in range(_POWER_STEPS):
        sketch = linalg.qr(rows.T @ (rows @ sketch), mode="economic")[0]
    small = rows @ sketch
    return sketch @ linalg.svd(small.T @ small)[0][:, :count]
