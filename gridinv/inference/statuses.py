"""The one place where a snapshot gets its status, and the reason for it.

`judge` takes numpy arrays or torch tensors, and never looks at their values.
"""

from enum import IntEnum
from typing import Any

STATUSES = ("ok", "corrected", "suspect", "failed")
OK, CORRECTED, SUSPECT, FAILED = range(4)
STATUS_CODES = {name: FAILED - k for k, name in enumerate(STATUSES)}
"""For users who need a number. A log fills a skipped step with zeros, so 0 must mean failed."""

# A few rejections correct a snapshot. More than one that are over this share of the voltmeters,
# or of the other sensors, only leave too few readings to disagree.
_TOO_MANY = 1 / 3


class Cause(IntEnum):
    """Why a snapshot is not `ok`. Of several, the last counts."""

    NONE = 0
    REJECTED = 1
    NEIGHBOURS = 2
    TOO_MANY = 3
    MISFIT = 4
    COLUMNS = 5
    SUPPLY = 6
    DIVERGED = 7
    EMPTY = 8
    STALLED = 9


REASONS = {
    Cause.NONE: "",
    Cause.REJECTED: "readings were rejected",
    Cause.NEIGHBOURS: "readings were rejected, and most snapshots near it do not fit",
    Cause.TOO_MANY: "too many readings were rejected",
    Cause.MISFIT: "the readings fit no state of the grid",
    Cause.COLUMNS: "too many sensors are at fault throughout",
    Cause.SUPPLY: "part of the grid may be without supply",
    Cause.DIVERGED: "no estimate converged",
    Cause.EMPTY: "there are no usable readings",
    Cause.STALLED: "the readings only repeat the last snapshot",
}


def too_many(rejected: Any, present: Any) -> Any:
    """Whether so many rejections, of so many readings of one kind, are no longer a few."""
    return (rejected > 1) & (rejected > _TOO_MANY * present)


def judge(cause: Any, *, rejected: Any, excess: Any, fits: Any, solved: Any, empty: Any) -> Any:
    """Each snapshot's `Cause`, from the one found before the estimate and from these masks."""
    for holds, own in (
        (rejected, Cause.REJECTED),
        (excess, Cause.TOO_MANY),
        (~fits, Cause.MISFIT),
        (~solved, Cause.DIVERGED),
        (empty, Cause.EMPTY),
    ):
        cause = cause + holds * (int(own) - cause).clip(0)
    return cause


def status_of(cause: Any) -> Any:
    firsts = Cause.REJECTED, Cause.NEIGHBOURS, Cause.DIVERGED
    return sum(1 * (cause >= int(first)) for first in firsts)
