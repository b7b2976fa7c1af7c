"""What every network is asked to learn, and how its answers are scored.

The task is the noise-free inverse of the power flow on simulated ordinary days, with the normal
switches and taps. Every network gets the estimator's preconditioner.
"""

from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import Tensor

from gridinv.decoder.modes import Modes
from gridinv.dipdnn.training import Map, Pairs
from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.grid import Grid
from gridinv.physics.network import Network
from gridinv.physics.powerflow import Flow, power_flow
from gridinv.simulation import make_scenario, possible_shifts

# A simulated year is this many snapshots, this many quarter-hours apart.
_SNAPSHOTS, _STEP = 1000, 35
# Each seed gives the loads other customers, so training takes several years.
_TRAINING_YEARS = 4
# Every load is scaled by this to leave the training range.
_HEAVY = 1.6

Voltages = Callable[[Tensor], Tensor]
"""From inputs y to (snapshots, 2 · nodes): the magnitudes, and then the angles in radians."""


class Task:
    """Training, validation and test snapshots of one grid. No two sets share a seed.

    Attributes:
        outside: Sets beyond the training range: `heavy` loads, and `solar` if there are consumers.
        pairs: The training snapshots in the top modes, as the networks see them.
    """

    def __init__(self, grid: Grid) -> None:
        self.network = Network(grid)
        seeds = count()

        def year(shift: str = "none") -> Reals:
            return make_scenario(grid, _SNAPSHOTS, seed=next(seeds), shift=shift, step=_STEP).y

        self.training = self._solve(np.vstack([year() for _ in range(_TRAINING_YEARS)]))
        self.validation, self.test = self._solve(year()), self._solve(year())
        heavy = year()
        heavy[:, : grid.layout.q.stop] *= _HEAVY
        self.outside = {"heavy": self._solve(heavy)}
        if "solar" in possible_shifts(grid):
            self.outside["solar"] = self._solve(year("solar"))
        self.modes = Modes(self.network, self.training, np.random.default_rng(0))
        x, y = self.modes.pairs(self.training)
        weights = self.modes.unit / self.modes.unit[0]
        self.pairs = Pairs(x.float()[None], y.float()[None], weights.float()[None, None])

    def _solve(self, y: Reals) -> Flow:
        flow = power_flow(self.network, y)
        return Flow(flow.x[flow.solved], flow.y[flow.solved], flow.solved[flow.solved])

    def _true(self, flow: Flow) -> Phasors:
        return flow.x[:, self.network.grid.shown]

    def learned(self, inverse: Map) -> Voltages:
        """The whole inverse around a float32 network's inverse."""
        modes, v = self.modes, self.modes.voltages
        offset, out = modes.spread_out(lambda c: inverse(c.float()).double(), self.training)
        base, linear, out = (
            (modes.linear.solution + offset)[v],
            modes.linear.matrix[:, v],
            out[:, v],
        )

        def voltages(y: Tensor) -> Tensor:
            moved = y - modes.centre
            c = moved @ modes.into
            real, imaginary = (base + moved @ linear + (inverse(c.float()) - c) @ out).chunk(2, 1)
            return torch.cat([real.hypot(imaginary), imaginary.atan2(real)], dim=1)

        return voltages

    def linear(self) -> Voltages:
        """The best linear inverse: least squares from the inputs to the magnitudes and angles."""
        v = self._true(self.training)
        mean = np.angle(v.mean(axis=0))
        angles = mean + np.angle(v * np.exp(-1j * mean))  # no jump at ±180°
        return least_squares(
            torch.tensor(self.training.y), torch.tensor(np.hstack([abs(v), angles]))
        )

    def errors(self, voltages: Voltages, flow: Flow) -> tuple[float, float]:
        """The root-mean-square error over live nodes: of magnitude in pu, of angle in degrees."""
        live = self.network.live[self.network.grid.shown]
        vm, va = (part.numpy()[:, live] for part in voltages(torch.tensor(flow.y)).chunk(2, 1))
        true = self._true(flow)[:, live]
        missed = vm - abs(true), np.angle(np.exp(1j * va) / true, deg=True)
        magnitude, angle = (float(np.sqrt(np.mean(part**2))) for part in missed)
        return magnitude, angle

    def forward_error(self, forward: Map) -> float:
        """The root-mean-square error of a float32 f in the top modes, in pu a node."""
        x, y = self.modes.pairs(self.test)
        missed = (forward(x.float()) - y) * self.modes.unit
        return float((missed.square().sum(1).mean() / len(self.network.grid.shown)).sqrt())


def least_squares(given: Tensor, wanted: Tensor) -> Map:
    """The affine map that fits best, in float64. Inputs that never vary get no weight."""
    centre, base = given.double().mean(0), wanted.double().mean(0)
    slopes = torch.linalg.lstsq(given - centre, wanted - base, driver="gelsd").solution
    return lambda values: base + (values - centre) @ slopes
