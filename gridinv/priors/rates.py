"""How often each change and each fault happens: the one table of their prior probabilities.

The estimator and the calibration both read it. The figures are judgements of their order of
magnitude, and are not measured on a utility's records.
"""

from math import log
from typing import NamedTuple

_HOURS, _FOR_GOOD = 24.0, 10_000.0


class Rate(NamedTuple):
    """Of one candidate, such as this meter or that switch.

    Attributes:
        chance: That it holds in any one snapshot.
        lasts: The snapshots that it holds for, on average, once it has begun.
    """

    chance: float
    lasts: float = 1.0

    @property
    def cost(self) -> float:
        """The log odds against it, in nats."""
        return log((1 - self.chance) / self.chance)


# The network
TRANSFER = Rate(2.5e-3, _HOURS)
"""A further loop or load transfer that nobody reported."""
SWITCH_TRIP = Rate(1.2e-4, _HOURS)
BRANCH_OUT = Rate(1.7e-5, _HOURS)
CONTROLS_AT_WORK = Rate(0.993, _HOURS)
"""Taps or capacitors are away from their filed positions, where they have controllers,"""
CONTROLS_BY_HAND = Rate(0.05, _HOURS)
"""and where they have none."""
WRONG_LINE = Rate(1e-4, _FOR_GOOD)
"""A stretch of line has several times its filed impedance."""

# The loads
LOAD_BURST = Rate(0.02)
"""A customer's power lies far outside its prior, as with a new charger."""
INTERVAL_BURST = Rate(0.05)
"""The loads stray far from their last readings, or from their intervals' means."""
IDLE_HOUSE = Rate(0.08, _HOURS)
"""A house draws nothing. A larger load is idle more seldom."""
REVERSED_FLOW = Rate(0.02, _FOR_GOOD)
"""Plant or a cable's charging turns a flow against its prior throughout."""
MISFILED_LOADS = Rate(3e-4, _FOR_GOOD)
"""The grid file says next to nothing about the loads' sizes."""
PROFILE_HOLDS = Rate(0.75, _HOURS)

# The meters
GROSS_ERROR = Rate(5.5e-4)
OUT_OF_RANGE = Rate(1e-6)
"""A gross error beyond all that the filed loads could give."""
LASTING_ERROR = Rate(1e-3, _HOURS)
FLIPPED_SIGN = Rate(1e-3, _FOR_GOOD)
SWAPPED_PAIR = Rate(3e-4, _FOR_GOOD)
CONVENTION = Rate(3e-4, _FOR_GOOD)
"""A whole group of meters shares another sign, unit or order of channels."""
NOISY_METERS = Rate(3e-4, _FOR_GOOD)
"""A whole group scatters far more than its std_dev says."""
SILENT_SITE = Rate(0.05, _HOURS)
"""The meters at a live bus give no reading,"""
LOST_LINK = Rate(1e-3, _HOURS)
"""or those of a whole zone give none,"""
ABSENT_METER = Rate(4e-3, _HOURS)
"""or they give a fixed zero in place of one."""
DEAD_VOLTMETER = Rate(1e-7, _HOURS)
"""A working voltmeter reads no voltage on a live bus."""
