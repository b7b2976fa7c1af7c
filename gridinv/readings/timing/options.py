"""What decides the snapshots' times."""

from dataclasses import dataclass
from datetime import tzinfo

from gridinv.errors import ReadingError
from gridinv.physics.arrays import Reals
from gridinv.readings.timing.reports import Span, span_of
from gridinv.readings.timing.zones import zone_named


@dataclass(frozen=True, eq=False)
class Timing:
    """How readings become snapshots.

    Attributes:
        every: The span from one to the next. With None, each distinct time is one.
        zone: That of the times that name none.
        spread: `SensorStatistics.spread`, if there is a model.
    """

    every: int | None = None
    zone: tzinfo | None = None
    spread: Reals | None = None

    @classmethod
    def of(
        cls, every: Span | None, timezone: str | None = None, spread: Reals | None = None
    ) -> "Timing":
        span = None if every is None else span_of(every, "--every (every=)")
        return cls(span, None if timezone is None else zone_named(timezone), spread)


AS_STAMPED = Timing()


def not_dates(example: object) -> ReadingError:
    return ReadingError(
        f"The time {str(example)!r} is not a date that can be read, and --every (every=) needs "
        "dates. Write the times as 2024-01-31 13:15, or convert them with pandas.to_datetime."
    )
