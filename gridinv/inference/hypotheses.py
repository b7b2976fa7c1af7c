"""What may explain a snapshot's readings."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gridinv.inference.screening import Reason
from gridinv.physics.arrays import Indices, Reals
from gridinv.physics.topology import Topology
from gridinv.priors import rates
from gridinv.priors.loads import MISFILED, LoadPrior
from gridinv.priors.rates import Rate


class MeterFault(NamedTuple):
    """Of one meter or a group.

    Attributes:
        reason: `SIGN` or `UNIT` for readings that are right once multiplied by `factor`; `SWAP` for
            `sensors` that are exchanged in pairs; `OUTLIER` for a lasting error of unknown size.
    """

    reason: Reason
    sensors: tuple[int, ...]
    rate: Rate
    factor: float = 1.0

    def undone(self, values: Reals, unit: Reals) -> Reals:
        """The readings as they should have been. `unit` is what 1 means in each column."""
        values, own = values.copy(), np.array(self.sensors)
        if self.reason == Reason.SWAP:
            other = own.reshape(-1, 2)[:, ::-1].ravel()
            values[:, own] = values[:, other] / unit[other] * unit[own]
        else:
            values[:, own] *= np.nan if self.reason == Reason.OUTLIER else self.factor
        return values

    def log_jacobian(self, values: Reals, log_range: Reals) -> Reals:
        """What turns the evidence of the undone readings into that of the readings given.

        Args:
            log_range: For each sensor, the log of the range of a wrong reading over its noise.
        """
        own = list(self.sensors)
        each = -log_range[own] if self.reason == Reason.OUTLIER else np.log(abs(self.factor))
        return (~np.isnan(values[:, own]) * each).sum(1)


@dataclass(frozen=True)
class Hypothesis:
    """How things differ from what the model was trained for.

    Attributes:
        topology: None for any of the trained ones, which the engine weighs by itself.
        switchings: The rate of each change that leads to it.
        load_priors: In place of the model's, for loads that those do not cover.
        free: The controls that the method holds have moved.
        lines: One of these branches is far from its filed impedance.
        sag: A three-phase source is far out of balance.
        bursts: Held values and intervals' means are far from the loads of the moment.
        noisy: These sensors scatter far more than their std_dev says.
    """

    topology: Topology | None = None
    switchings: tuple[Rate, ...] = field(default=(), compare=False)
    load_priors: tuple[LoadPrior, ...] = ()
    free: bool = False
    lines: tuple[int, ...] = ()
    sag: bool = False
    bursts: bool = False
    noisy: tuple[int, ...] = ()
    faults: frozenset[MeterFault] = frozenset()

    def switched(self, topology: Topology, *more: Rate) -> "Hypothesis":
        return replace(self, topology=topology, switchings=(*self.switchings, *more))

    def with_fault(self, fault: MeterFault) -> "Hypothesis":
        return replace(self, faults=self.faults | {fault})

    def unused(self) -> "Hypothesis":
        """With the faulty readings left out. Undoing a fault proves it, but is still a guess."""
        faults = frozenset(own._replace(reason=Reason.OUTLIER) for own in self.faults)
        return replace(self, faults=faults)

    @property
    def misfiled(self) -> bool:
        """The file says next to nothing about the loads' sizes."""
        return any(own.name == MISFILED for own in self.load_priors)

    @property
    def faulty_sensors(self) -> list[int]:
        return [k for fault in self.faults for k in fault.sensors]

    @property
    def left_out(self) -> list[int]:
        """The sensors with a lasting error."""
        return [k for fault in self.faults if fault.reason == Reason.OUTLIER for k in fault.sensors]

    def changes(self, controls: Rate) -> dict[object, Rate]:
        """All but those of the topology. `controls` is the rate of `free`."""
        found: dict[object, Rate] = {fault: fault.rate for fault in self.faults}
        for name, rate in (
            ("load_priors", rates.MISFILED_LOADS if self.misfiled else rates.NEW_LOADS),
            ("free", controls),
            ("lines", rates.WRONG_LINE),
            ("sag", rates.SAG),
            ("bursts", rates.INTERVAL_BURST),
            ("noisy", rates.NOISY_METERS),
        ):
            if value := getattr(self, name):
                found[name, value] = rate
        return found


class Candidate(NamedTuple):
    """A hypothesis, and the snapshots to begin scoring it in.

    Attributes:
        parent: The hypothesis that it adds one change to.
        indicated: For every snapshot, the log odds that evidence which no engine sees adds to its
            prior, or −inf where it cannot hold.
        ceiling: For every snapshot, the most evidence that it can gain on the leader. That is the
            cost of an innocent cause of the same readings, such as idle loads for a zero flow.
    """

    hypothesis: Hypothesis
    rows: Indices
    parent: Hypothesis | None = None
    indicated: Reals | None = None
    ceiling: Reals | None = None
