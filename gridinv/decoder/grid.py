"""CIIRL's decoder for a grid: DipDNN's inverse, a step of the power flow, and the sensors.

The causes are four things side by side, all linear in the inputs y: y itself; how far the control
of each probe has moved; the probes as the linear part of the learned inverse predicts them; and
the modes that its DipDNN corrects. The memory is what must be added to those probes.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gridinv.ciirl.decoder import Effect, Tangent
from gridinv.ciirl.tails import Direct
from gridinv.decoder.flow_step import FlowStep
from gridinv.decoder.inverse import Inverse
from gridinv.decoder.linear import (
    Nuisance,
    average_inputs,
    no_nuisance,
    nuisance,
    operating_point,
)
from gridinv.decoder.modes import Linearised
from gridinv.decoder.residual import Residual
from gridinv.physics.arrays import Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.sensitivity import ReadingSensitivity
from gridinv.priors.loads import LoadPrior
from gridinv.priors.rates import GROSS_ERROR, LOAD_BURST
from gridinv.trained.parameters import ModelParameters

# No tangent follows a current's magnitude through zero. It errs by this share of its spread.
_BENT = 0.7


class GridDecoder:
    """Implements `ciirl.Decoder`, in the type and on the device of `like`. See `FlowStep`."""

    def __init__(self, params: ModelParameters, like: Tensor, dense: bool = True) -> None:
        self.params, self.like, self.dense = params, like, dense
        grid = params.grid
        voltages, fed = 2 * len(grid.shown), 2 * sum(len(s.nodes) for s in grid.sources)
        self.widths = (voltages + fed + grid.layout.size, voltages)
        self.meters = params.normal_meters
        self.reference = np.angle(self.meters.network.no_load[grid.shown], deg=True)
        self._states: dict[int, StateDecoder] = {}

    def state(self, state: int) -> "StateDecoder":
        if state not in self._states:
            self._states[state] = StateDecoder(self, state)
        return self._states[state]

    def tangent(self, state: int, load_prior: int) -> Tangent:
        own, prior = self.state(state), self.params.priors.loads[load_prior]
        near = own.near(prior.mean)
        by_reading, nuisance = near.by_input / own.noise, own.nuisance(near, prior)
        inputs, added = len(by_reading), len(nuisance.readings)

        def cause_change(moves: Tensor) -> Tensor:
            return own.inverse.change(moves[:, :inputs])

        def target_change(moves: Tensor) -> Tensor:
            return torch.cat([block_change(block) for block in near.blocks(moves)])

        def block_change(moves: Tensor) -> Tensor:
            dy, errors = np.hsplit(moves.numpy(), [inputs])
            dx = near.solutions(dy)
            voltages = near.voltages(dx) + errors @ nuisance.voltages[: errors.shape[1]]
            return torch.from_numpy(np.hstack([voltages, near.supplied(dx), dy]))

        steps = torch.from_numpy(1.0 * (self._moving[:, None] == np.arange(inputs)))
        readings = own.meters.read(near.x, near.y) / own.noise + (prior.mean - near.y) @ by_reading
        return Tangent(
            torch.from_numpy(readings),
            own.inverse.causes(torch.from_numpy(prior.mean)),
            _sparse(sparse.block_diag([prior.factor.T, sparse.eye_array(added)])),
            torch.from_numpy(np.vstack([by_reading, nuisance.readings])),
            cause_change,
            target_change,
            Effect(steps @ torch.from_numpy(by_reading), cause_change(steps), target_change(steps)),
            torch.from_numpy(
                self.params.priors.domains[state].extra_variance + nuisance.extra_variance
            ),
            added,
            self._direct(own, inputs + added),
        )

    def _direct(self, own: "StateDecoder", width: int) -> Direct | None:
        """The meters of the loads that have a supply."""
        sensors, directions, _ = self.params.own_meters
        served = np.zeros(directions.shape[1])
        served[: 2 * len(own.network.served)] = np.tile(own.network.served, 2)
        if not (kept := abs(directions) @ served > 0).any():
            return None
        inputs = np.pad(directions[kept].toarray(), ((0, 0), (0, width - len(served))))
        return Direct(
            torch.from_numpy(sensors[kept]),
            torch.from_numpy(inputs),
            LOAD_BURST.cost,
            GROSS_ERROR.cost,
        )

    def sketch(self, state: int, load_prior: int) -> tuple[Tensor, Tensor, Tensor]:
        own, prior = self.state(state), self.params.priors.loads[load_prior]
        start, slope = own.average_readings
        by_code = np.vstack([prior.factor.T @ slope, own.average_nuisance.readings, self._bent])
        parts = start + prior.mean @ slope, by_code, slope[self._moving]
        return torch.from_numpy(parts[0]), torch.from_numpy(parts[1]), torch.from_numpy(parts[2])

    @cached_property
    def _bent(self) -> Reals:
        """A cause of its own for each ammeter, if plant can reverse the flow that it reads."""
        params = self.params
        reversible = any(load.role != "demand" for load in params.grid.loads)
        own = np.flatnonzero(
            [reversible and sensor.quantity.is_ammeter for sensor in params.sensors]
        )
        return (
            (own[:, None] == np.arange(len(params.sensors)))
            * _BENT
            * params.stats.spread
            / params.stats.noise
        )

    @property
    def _moving(self) -> np.ndarray:
        return self.params.grid.layout.controls.start + self.params.moving

    def decode(
        self, state: int, causes: Tensor, memory: Tensor | None, exact: bool
    ) -> tuple[Tensor, Tensor | None]:
        own = self.state(state)
        y, moved, linear, modes = causes.split(own.inverse.sizes, dim=1)
        added = own.inverse.bend(modes) if memory is None else memory
        drives, memory = (
            own.step.drives(y, moved, linear + added),
            None if isinstance(added, float) else added,
        )
        if exact:
            drives = own.step.drives(y, moved, own.step.probes(drives))
            memory = own.step.probes(drives) - linear
        return own.corrected(y, own.step.readings(drives, y))[0], memory

    def finish(self, state: int, causes: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        own = self.state(state)
        y, moved, linear, modes = causes.split(own.inverse.sizes, dim=1)
        drives = own.step.drives(
            y, moved, linear + (own.inverse.bend(modes) if memory is None else memory)
        )
        decoded = own.corrected(y, own.step.readings(drives, y), own.step.targets(drives, y))
        return decoded[0], decoded[1]


def _sparse(matrix: sparse.sparray) -> Tensor:
    own = matrix.tocoo()
    places = torch.from_numpy(np.stack([own.row, own.col]))
    with torch.sparse.check_sparse_tensor_invariants():  # torch warns unless it is told
        return torch.sparse_coo_tensor(places, own.data, own.shape)


class ProbeInverse:
    """The learned inverse of one switching state, as far as it predicts the probes.

    A state that training never saw has no `tensors`, and gets the linearised power flow alone.

    Attributes:
        sizes: Those of the four parts of the causes.
    """

    def __init__(
        self, network: Network, centre: Reals, tensors: dict[str, Tensor], like: Tensor
    ) -> None:
        self._network, self._centre = network, torch.from_numpy(centre)
        self._probes = probes = slice(0, 2 * network.probe.shape[0])
        self._invert: Callable[[Tensor], Tensor] | None = None
        if tensors:
            inverse = Inverse.restore(network, tensors)
            self._linear, base, self._into = inverse.linear, inverse.base, inverse.into
            self._invert = inverse.network.prepared_inverse(like.dtype, like.device)
            self._out = inverse.out[:, probes].to(like).contiguous()
        else:
            self._linear = Linearised(network, self._centre)
            base, self._into = self._linear.solution, self._centre.new_zeros(len(centre), 0)
        moved = self._moved(self._centre[None] - torch.from_numpy(network.grid.nominal))[0]
        parts = [self._centre, moved, base[probes], 0 * self._into[0]]
        self._at_centre, self.sizes = torch.cat(parts), [len(part) for part in parts]

    def _moved(self, dy: Tensor) -> Tensor:
        return dy[:, self._network.grid.layout.controls][:, self._network.control]

    def causes(self, y: Tensor) -> Tensor:
        """For one snapshot."""
        return self._at_centre + self.change((y - self._centre)[None])[0]

    def change(self, dy: Tensor) -> Tensor:
        parts = [dy, self._moved(dy), self._linear(dy, self._probes), dy @ self._into]
        return torch.cat(parts, dim=1)

    def bend(self, modes: Tensor) -> Tensor | float:
        """What DipDNN's inverse adds to the probes that the linear part predicts."""
        return (self._invert(modes) - modes) @ self._out if self._invert else 0.0


class StateDecoder:
    """The decoder in one switching state. Its dense matrices are made when first needed.

    Attributes:
        centre: The inputs of an average day.
    """

    def __init__(self, whole: GridDecoder, state: int) -> None:
        params, self._whole = whole.params, whole
        self._learned = (
            params.learned.inverses[state] if state < len(params.learned.inverses) else {}
        )
        self.noise, self.network = params.stats.noise, params.network(state)
        self.meters = Meters(self.network, params.sensors)
        self.meters.centre = whole.meters.centre  # readings are unwrapped before the state is known
        self._residual = Residual.of(params.learned.residual, state, whole.like, whole.widths[0])
        self.centre = average_inputs(params, state)

    @cached_property
    def step(self) -> FlowStep:
        whole = self._whole
        return FlowStep(self.meters, self.noise, whole.reference, whole.like, whole.dense)

    @cached_property
    def inverse(self) -> ProbeInverse:
        return ProbeInverse(self.network, self.centre, self._learned, self._whole.like)

    def corrected(self, y: Tensor, *decoded: Tensor) -> list[Tensor]:
        """The readings, and then the targets, with what a history showed the physics to miss."""
        return self._residual.add(y, *decoded) if self._residual else list(decoded)

    def near(self, mean: Reals) -> ReadingSensitivity:
        """The derivatives at the inputs `mean`, or as near as the grid can carry."""
        return ReadingSensitivity(self.meters, *operating_point(self.network, self.centre, mean))

    def nuisance(self, near: ReadingSensitivity, load_prior: LoadPrior) -> Nuisance:
        return nuisance(self._whole.params, near, load_prior, len(self.noise))

    @cached_property
    def average_readings(self) -> tuple[Reals, Reals]:
        """The readings over their noise as start + y @ slope, about the average load."""
        near = self.near(self.centre)
        slope = near.by_input / self.noise
        return self.meters.read(near.x, near.y) / self.noise - near.y @ slope, slope

    @cached_property
    def average_nuisance(self) -> Nuisance:
        if self._whole.params.priors.uncertainty is None:
            return no_nuisance(self._whole.params)
        usual = max(self._whole.params.priors.loads, key=lambda load_prior: load_prior.weight)
        return self.nuisance(self.near(self.centre), usual)
