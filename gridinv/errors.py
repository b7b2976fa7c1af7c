"""Errors that a user can cause and mend: one root, and a type for each cause."""

from collections.abc import Iterable

_NAMES_SHOWN = 8


def listing(names: Iterable[object], most: int = _NAMES_SHOWN) -> str:
    """Join names for a message, cutting a long list to its first few."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


class GridinvError(Exception):
    """Bad input. `problems` holds a sentence for each fault found; the message joins them."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        rest = len(self.problems) - 2 * _NAMES_SHOWN
        shown = self.problems[: 2 * _NAMES_SHOWN]
        return "\n".join([*shown, f"... and {rest} more."] if rest > 0 else shown)


class GridError(GridinvError):
    """The grid cannot be read or solved, or holds an element that is not supported."""


class SensorError(GridinvError):
    """The sensor table cannot be read, or does not fit the grid."""


class ReadingError(GridinvError):
    """The readings cannot be read, or do not fit the sensors."""


class ModelError(GridinvError):
    """A model file is damaged, foreign, or from a newer release."""


class OptionError(GridinvError):
    """An option has a value that cannot be used."""


class OutputError(GridinvError):
    """A file cannot be written."""


class LimitError(GridinvError):
    """The input is past a stated limit."""


class UnobservableError(GridinvError):
    """The readings do not determine the voltage at `buses`."""

    def __init__(self, *problems: str, buses: Iterable[int | str] = ()) -> None:
        super().__init__(*problems)
        self.buses = tuple(buses)
