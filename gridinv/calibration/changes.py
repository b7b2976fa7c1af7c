"""A step in the search among the discrete faults."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gridinv.calibration.connections import Move
from gridinv.calibration.effects import Effect
from gridinv.calibration.miswiring import Miswiring
from gridinv.calibration.segment import Segment

Fault = Miswiring | Move


@dataclass(frozen=True, eq=False)
class Change:
    """One fault is added, and those that it contradicts are dropped.

    Attributes:
        odds: What that adds to the log prior.
        touches: Its sensors and links. Two faults that share one are not added in the same round.
        effect: On the predictions of a segment, with whitened columns.
        apart: It only changes which voltmeter reads what, so it need not wait for other errors.
    """

    added: Fault | None
    dropped: tuple[Fault, ...]
    odds: float
    touches: frozenset[Hashable]
    effect: Callable[[Segment], Effect]
    apart: bool = False

    def clashes(self, other: "Change") -> bool:
        both = self.added is not None and other.added is not None
        shared = not self.touches.isdisjoint(other.touches)
        return shared and (both or any(own in other.dropped for own in self.dropped))
