"""What a history showed to be wrong with the grid file and the meters."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import Literal

import pandas as pd

Kind = Literal[
    "ratio", "resistance", "reactance", "phase", "channel", "sign", "gain", "swap", "clock"
]


@dataclass(frozen=True)
class Correction:
    """One finding.

    Attributes:
        element: The user's own name for the transformer, line, conductor, load or sensor.
        filed, learned: A number, a phase or a sensor's name.
        std_dev: Of `learned`, or NaN if that is one of a few choices.
        probability: That the filed value is wrong in this way, by enough to matter.
        finding: The same in words.
    """

    kind: Kind
    element: str
    filed: float | str
    learned: float | str
    std_dev: float
    probability: float
    finding: str


def correction_table(corrections: Sequence[Correction]) -> pd.DataFrame:
    columns = [field.name for field in fields(Correction)]
    table = pd.DataFrame([astuple(one) for one in corrections], columns=columns)
    return table.astype({"std_dev": float, "probability": float})
