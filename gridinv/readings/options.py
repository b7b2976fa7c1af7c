"""The options that say how readings are read, in Python and on the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo

from gridinv.errors import OptionError
from gridinv.readings.parsing.clock import zone_named
from gridinv.readings.timing.reports import Span, span_of


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """Make one with `of`. Spans are in nanoseconds."""

    every: int | None = None
    zone: tzinfo | None = None
    order: str | None = None
    decimal: str | None = None
    skip_unknown: bool = False
    stamps: str | None = None
    interval: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        *,
        every: Span | None = None,
        timezone: str | None = None,
        dayfirst: bool | None = None,
        yearfirst: bool = False,
        decimal: str | None = None,
        skip_unknown: bool = False,
        stamps: str | None = None,
        interval: Span | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> "ReadOptions":
        """Check the options, as `docs/files.md` describes them."""
        if decimal not in (None, ".", ","):
            raise OptionError(f"The decimal mark {decimal!r} is unknown. Use '.' or ','.")
        if stamps not in (None, "start", "end"):
            raise OptionError(f"stamps is {stamps!r}. Give start or end.")
        if not isinstance(columns or {}, Mapping):
            raise OptionError("columns is no dict. Give one such as {'Usage': 'import kWh'}.")
        if (zone := None if timezone is None else zone_named(str(timezone))) is None and timezone:
            raise OptionError(
                f"The time zone {timezone!r} is unknown. Give one such as Europe/London or UTC."
            )
        return cls(
            None if every is None else span_of(every, "--every (every=)"),
            zone,
            "ymd" if yearfirst else None if dayfirst is None else "dmy" if dayfirst else "mdy",
            decimal,
            skip_unknown,
            stamps,
            None if interval is None else span_of(interval, "--interval (interval=)"),
            {str(old).strip().casefold(): str(new) for old, new in (columns or {}).items()},
        )

    def meant(self, text: str) -> str:
        """A header or a channel's name, as `columns` says that it is to be read."""
        return self.columns.get(text.casefold(), text)
