"""All that a trained model holds, and so all that its file does."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from torch import Tensor

from gridinv.ciirl.settings import Setting
from gridinv.physics.arrays import Flags, Indices, Reals
from gridinv.physics.derived.injections import Injections
from gridinv.physics.edits import Edits
from gridinv.physics.grid import Grid, Tap
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network
from gridinv.physics.parameters import Parameters
from gridinv.physics.sensors import Sensor, View, views_of
from gridinv.physics.topology import Topology
from gridinv.priors.domains import Domain
from gridinv.priors.forecasts import Pattern
from gridinv.priors.loads import LoadPrior
from gridinv.priors.own_meters import OwnMeters
from gridinv.priors.tolerances import Uncertainty
from gridinv.readings.wiring import Wiring
from gridinv.trained.corrections import Correction

Method = Literal["ciirl", "dipdnn", "wls"]
METHODS: tuple[Method, ...] = ("ciirl", "dipdnn", "wls")

# Each variant of a model asks again.
_stamps, _injections = lru_cache(maxsize=2)(Parameters), lru_cache(maxsize=2)(Injections)
_normal_meters = lru_cache(maxsize=2)(lambda grid, sensors: Meters(Network(grid), sensors))
_TAP_MOVE_STEPS = 4.0
_CAPACITOR_MOVE = 0.4  # of its range


@dataclass(frozen=True, eq=False)
class Priors:
    """What is assumed of the grid before a snapshot's readings are seen.

    Attributes:
        domains: The topologies that were trained, the normal one first.
        uncertainty: What is not known of the grid and the meters' gains. None if they are exact.
        pinned: The switches that never move.
        listed: The user listed the topologies, so there are no others but outages.
        pattern: The loads' habits, if a history showed any.
    """

    domains: tuple[Domain, ...]
    loads: tuple[LoadPrior, ...]
    uncertainty: Uncertainty | None = None
    pinned: tuple[int, ...] = ()
    listed: bool = False
    pattern: Pattern | None = None


@dataclass(frozen=True, eq=False)
class SensorStatistics:
    """For each sensor, in pandapower's units.

    Attributes:
        typical, spread: The mean and the standard deviation of its readings, over all domains.
    """

    noise: Reals
    bias: Reals
    typical: Reals
    spread: Reals

    @classmethod
    def of(cls, noise: Reals) -> Self:
        """Before training."""
        return cls(noise, *np.zeros((3, len(noise))))


@dataclass(frozen=True, eq=False)
class Learned:
    """The networks' weights.

    Attributes:
        inverses: `Inverse.tensors()` of each domain.
        proposal: Those of CIIRL's `StateProposal`.
        residual: `residual_tensors`, if a history showed that the physics misses something.
        subset: The sensors that CIIRL reads, and that `proposal` is of, unless that is all.
    """

    inverses: tuple[dict[str, Tensor], ...] = ()
    proposal: dict[str, Tensor] = field(default_factory=dict)
    residual: dict[str, Tensor] = field(default_factory=dict)
    subset: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a history showed, if there was one.

    Attributes:
        wiring, edits: Of the meters, and of the grid file. The model's grid and sensors have the
            edits in them already.
        corrections: The same as findings, worst first.
    """

    wiring: Wiring | None = None
    edits: Edits | None = None
    corrections: tuple[Correction, ...] = ()


class Controls(NamedTuple):
    """How taps and capacitors are estimated.

    Attributes:
        moving: Those that have a position in an estimate.
        held: Whether each of those stays as filed.
    """

    moving: Indices
    held: Flags


@dataclass(frozen=True, eq=False)
class ModelParameters:
    """A grid and its sensors, with what training found.

    Attributes:
        notes: What the user should know of the training.
        controls: In place of what the method and the sensors imply. No file holds this.
    """

    grid: Grid
    sensors: tuple[Sensor, ...]
    method: Method
    priors: Priors
    stats: SensorStatistics
    learned: Learned = field(default_factory=Learned)
    calibration: Calibration = field(default_factory=Calibration)
    notes: tuple[str, ...] = ()
    controls: Controls | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy leaves out what is worked out from the fields, such as factorisations."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def with_priors(self, **changes: Any) -> Self:
        return replace(self, priors=replace(self.priors, **changes))

    def with_stats(self, **changes: Any) -> Self:
        return replace(self, stats=replace(self.stats, **changes))

    def with_learned(self, **changes: Any) -> Self:
        return replace(self, learned=replace(self.learned, **changes))

    @cached_property
    def topologies(self) -> tuple[Topology, ...]:
        return tuple(domain.topology for domain in self.priors.domains)

    @cached_property
    def domain_names(self) -> list[str]:
        return [domain.name(self.grid) for domain in self.priors.domains]

    @cached_property
    def live(self) -> list[Flags]:
        """Whether each node shown surely has a supply, in each domain."""
        return [domain.live(self.grid)[self.grid.shown] for domain in self.priors.domains]

    def network(self, domain: int) -> Network:
        own = self.priors.domains[domain]
        return Network(self.grid, own.closed, own.cut)

    @cached_property
    def normal_meters(self) -> Meters:
        return _normal_meters(self.grid, self.sensors)

    @cached_property
    def views(self) -> list[View]:
        return views_of(self.grid, self.sensors)

    @cached_property
    def voltmeters(self) -> Flags:
        return np.array([sensor.quantity.is_voltmeter for sensor in self.sensors])

    @cached_property
    def positions(self) -> Flags:
        """The sensors that report a position."""
        return np.array([sensor.quantity.is_position for sensor in self.sensors])

    @cached_property
    def sites(self) -> Indices:
        """A number for each sensor's bus."""
        buses = [str(self.grid.nodes[view.node].bus) for view in self.views]
        return np.unique(buses, return_inverse=True)[1]

    @cached_property
    def own_meters(self) -> OwnMeters:
        return OwnMeters.of(self.grid, self.sensors, self.views)

    @property
    def injections(self) -> Injections:
        return _injections(self.grid)

    @property
    def stamps(self) -> Parameters:
        """What each error of the grid file does to the equations."""
        return _stamps(self.grid)

    @cached_property
    def recorded_as(self) -> tuple[Indices, Reals]:
        """For each sensor: the column that the user has its readings in, and what 1 there means."""
        wiring = self.calibration.wiring or Wiring.straight(len(self.sensors))
        scale = np.array([sensor.scale for sensor in self.sensors])
        return wiring.source, wiring.gain * scale[wiring.source]

    @cached_property
    def _controls(self) -> Controls:
        """dipdnn moves only those that are reported, and wls holds the others."""
        if self.controls is not None:
            return self.controls
        told = [view.control for view in self.views] if self.positions.any() else []
        reported = np.isin(np.arange(len(self.grid.controls)), told)
        movable = np.array([own.highest > own.lowest for own in self.grid.controls], dtype=bool)
        moving = np.flatnonzero(movable & (reported | (self.method != "dipdnn")))
        return Controls(moving, ~reported[moving] & (self.method == "wls"))

    @property
    def moving(self) -> Indices:
        return self._controls.moving

    @property
    def held(self) -> Flags:
        return self._controls.held

    @property
    def settings(self) -> list[Setting]:
        """How far each of the moving controls can go from its normal position."""
        settings, controlled = [], {k for own in self.grid.controllers for k in own.controls}
        for k in self.moving:
            control = self.grid.controls[k]
            lowest = min(control.lowest - control.position, 0)
            highest = max(control.highest - control.position, 0)
            spread = _CAPACITOR_MOVE * (highest - lowest)
            if is_tap := isinstance(control, Tap):
                spread = min(spread, _TAP_MOVE_STEPS)
            settings.append(Setting(lowest, highest, spread, is_tap, k in controlled))
        return settings
