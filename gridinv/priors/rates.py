"""How often each change and each fault happens: the one table of their prior probabilities.

The estimator and the calibration both read it. The figures are judgements of their order of
magnitude, and are not measured on a utility's records.
"""

from math import log
from typing import NamedTuple

_HOURS, FOR_GOOD = 24.0, 1e6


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
WRONG_LINE = Rate(1e-3, FOR_GOOD)
"""A stretch of line has several times its filed impedance."""
SAG = Rate(1e-3, 3.0)
"""A source is far out of balance."""

# The loads
LOAD_BURST = Rate(0.02)
"""A customer's power lies far outside its prior, as with a new charger."""
INTERVAL_BURST = Rate(0.05)
"""The loads stray far from their last readings, or from their intervals' means."""
IDLE_HOUSE = Rate(0.08, _HOURS)
"""A house draws nothing. A larger load is idle more seldom."""
REVERSED_FLOW = Rate(0.02, FOR_GOOD)
"""Plant or a cable's charging turns a flow against its prior throughout."""
NEW_LOADS = Rate(0.1, _HOURS)
"""Chargers or unlisted solar put the loads outside the one prior of wls."""
MISFILED_LOADS = Rate(3e-4, FOR_GOOD)
"""The grid file says next to nothing about the loads' sizes."""
PROFILE_HOLDS = Rate(0.75, _HOURS)

# The meters
GROSS_ERROR = Rate(5.5e-4)
OUT_OF_RANGE = Rate(1e-6)
"""A gross error beyond all that the filed loads could give."""
LASTING_ERROR = Rate(1e-3, _HOURS)
FLIPPED_SIGN = Rate(1e-3, FOR_GOOD)
SWAPPED_PAIR = Rate(3e-4, FOR_GOOD)
CONVENTION = Rate(3e-4, FOR_GOOD)
"""A whole group of meters shares another sign, unit or order of channels."""
NOISY_METERS = Rate(3e-4, FOR_GOOD)
"""A whole group scatters far more than its std_dev says."""
SILENT_SITE = Rate(0.05, _HOURS)
"""The meters at a live bus give no reading,"""
LOST_LINK = Rate(1e-3, _HOURS)
"""or those of a whole zone give none,"""
ABSENT_METER = Rate(4e-3, _HOURS)
"""or they give a fixed zero in place of one."""
DEAD_VOLTMETER = Rate(1e-7, _HOURS)
"""A working voltmeter reads no voltage on a live bus."""

# The records, as a history can check them
WRONG_TYPE = Rate(0.02, FOR_GOOD)
"""A type of conductor, or a transformer, has an impedance far outside its tolerance,"""
WRONG_CONDUCTOR = Rate(5e-3, FOR_GOOD)
"""or one conductor of a type has."""
WRONG_STRETCH = Rate(4e-3, FOR_GOOD)
"""A stretch that ends with this section has another length or size than is filed,"""
BAD_JOINT = Rate(4e-4, FOR_GOOD)
"""or one conductor of the section has another resistance."""
OFF_LOAD_TAP = Rate(0.5, FOR_GOOD)
"""A transformer whose tap nobody reports is on another than is filed."""
WRONG_RATIO = Rate(0.02, FOR_GOOD)
"""Any other transformer's ratio is far off."""
STANDS_ELSEWHERE = Rate(0.1, FOR_GOOD)
"""A tap or a capacitor that never moves is not in its filed position."""
WRONG_PHASE = Rate(5e-3, FOR_GOOD)
WRONG_TRANSFORMER = Rate(0.01, FOR_GOOD)
"""A customer is on any other transformer of the grid,"""
FOREIGN_METER = Rate(5e-3, FOR_GOOD)
"""or on one outside it."""
UNLISTED_PLANT = Rate(0.05, FOR_GOOD)
DATED_CHANGE = Rate(0.01, FOR_GOOD)
"""One of those four began on this day of the history, and not before it."""
ALWAYS_BACKWARDS = Rate(5e-4, FOR_GOOD)
"""A customer feeds active power in at all hours, or a plant draws it."""
WRONG_GAIN = Rate(7e-3, FOR_GOOD)
WRONG_OFFSET = Rate(2e-3, FOR_GOOD)
WRONG_CHANNELS = Rate(7e-3, FOR_GOOD)
"""A meter's channels are in this other order."""
WRONG_CLOCK = Rate(3e-4, FOR_GOOD)
FAR_SWAP = Rate(1e-6, FOR_GOOD)
"""Two columns from different buses are swapped."""
NOISY_METER = Rate(1e-3, FOR_GOOD)
"""One meter scatters far more than its std_dev says."""
