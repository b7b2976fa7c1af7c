"""The parts of a finding, and numbers in words. All text is plain, and not yet escaped."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gridinv.physics.grid import Grid
from gridinv.studies.limits import branch_name

MOST_ROWS = 12


@dataclass(frozen=True)
class Table:
    """The first rows of `total`. The page shows at most `most`."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    total: int
    most: int = MOST_ROWS


@dataclass(frozen=True)
class Finding:
    """One topic. `alarm` says that it needs the reader's attention."""

    title: str
    headline: str
    alarm: bool
    remark: str = ""
    tables: Sequence[Table] = field(default_factory=list)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(chance: float) -> str:
    """A probability, never rounded to certainty."""
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def share(part: float, whole: float) -> str:
    return f"{figure(100 * part / whole)}%"


def figure(value: float) -> str:
    """Three figures, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def branch_names(grid: Grid) -> dict[tuple[str, object], str]:
    """By the columns of a result's tables."""
    return {(branch.kind, branch.index): branch_name(branch) for branch in grid.branches}
