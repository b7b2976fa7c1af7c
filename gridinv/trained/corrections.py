"""What a history showed to be wrong with the grid file and the meters."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal, Self

import pandas as pd

from gridinv.readings.times import as_dates

Kind = Literal[
    "ratio",
    "resistance",
    "reactance",
    "phase",
    "transformer",
    "generation",
    "channel",
    "sign",
    "gain",
    "swap",
    "clock",
]


@dataclass(frozen=True)
class Correction:
    """One finding.

    Attributes:
        element: The user's own name for the transformer, line, conductor, load or sensor.
        filed, learned: A number, a phase, or a sensor's or a transformer's name.
        std_dev: Of `learned`, or NaN if that is one of a few choices.
        probability: That the filed value is wrong in this way, by enough to matter.
        finding: The same in words.
        since: The time at which it began, if that lies within the history.
        elements: All that it bears on: the lines of a stretch, or the sensors of a meter.
    """

    kind: Kind
    element: str
    filed: float | str
    learned: float | str
    std_dev: float
    probability: float
    finding: str
    since: str = ""
    elements: tuple[str, ...] = ()

    def saying(self, more: str) -> Self:
        return replace(self, finding=self.finding + more)


def correction_table(corrections: Sequence[Correction]) -> pd.DataFrame:
    rows = [asdict(one) | {"elements": "; ".join(one.elements)} for one in corrections]
    table = pd.DataFrame(rows, columns=[field.name for field in fields(Correction)])
    since = table["since"][table["since"] != ""]
    if since.str.contains("-").all():  # and not the numbers of rows
        dates = as_dates(pd.Index(since, dtype=str)) if len(since) else pd.DatetimeIndex([])
        since = since if dates is None else pd.Series(dates, since.index)
    return table.assign(since=since).astype({"std_dev": float, "probability": float})


def new_corrections(these: Sequence[Correction], others: Sequence[Correction]) -> list[Correction]:
    """Those that say something which none of the others does.

    Two agree if they are of one kind and share an element, and either name the same phase,
    transformer or sensor, or are off in the same direction.
    """

    def claims(one: Correction) -> set[tuple[str, str, str | bool]]:
        said = one.learned if isinstance(one.learned, str) else one.learned > float(one.filed)
        return {(one.kind, name, said) for name in one.elements}

    known = {claim for one in others for claim in claims(one)}
    return [one for one in these if known.isdisjoint(claims(one))]
