"""Whether a finding is true, where the true grid and the planted faults are known."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from gridinv.physics.grid import Grid
from gridinv.physics.parameters import impedance
from gridinv.physics.topology import element_name
from gridinv.priors.tolerances import Tolerances, grid_errors

_MATTERS = 0.1

Planted = Collection[tuple[str, str]]
"""Kinds of finding, each with an element that it is true of."""


def judged(found: pd.DataFrame, filed: Grid, true: Grid, planted: Planted) -> pd.DataFrame:
    """With the column `true`. An impedance must be off by 10% or more, in the direction found."""
    branches = {element_name(own).lower(): [k] for k, own in enumerate(filed.branches)}
    branches |= {
        error.element.lower(): list(error.branches)
        for error in grid_errors(filed, Tolerances(), infers_taps=True)
        if error.kind == "resistance"
    }

    def is_true(row: Any) -> bool:
        names = row.elements.split("; ")
        if row.kind not in ("resistance", "reactance"):
            return any((row.kind, name) in planted for name in names)
        own = [k for name in names for k in branches[name.lower()]]
        part = np.real if row.kind == "resistance" else np.imag
        now, before = (
            sum(part(impedance(g.branches[k]).trace()) for k in own) for g in (true, filed)
        )
        way = np.sign(float(row.learned) - float(row.filed))
        return bool(way * np.log(now / before) >= np.log1p(_MATTERS))

    return found.assign(true=np.array([is_true(row) for row in found.itertuples()], dtype=bool))
