"""The ways in which a line's conductors can differ from each other."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gridinv.physics.arrays import Phasors, Reals

RETURN = "return"
"""The neutral or the earth, where a line's matrix has it folded into the phases."""


class Shape(NamedTuple):
    """A part of an impedance.

    Attributes:
        conductors: "" for all. Otherwise one phase, the loop of two, or `RETURN`.
    """

    kind: str
    conductors: str = ""


RESISTANCE, REACTANCE = Shape("resistance"), Shape("reactance")


def unequal_parts(z: Phasors, phases: Sequence[str]) -> dict[Shape, tuple[complex, Reals]]:
    """Each as a size s and a pattern v, for the part s vvᵀ of the impedance z.

    A line with one phase has none, since only its loop impedance shows.
    """
    neutral = any(phase.startswith("n") for phase in phases)
    if len(phases) - neutral < 2:
        return {}
    each, mutual = np.eye(len(z)), (z.sum() - z.trace()) / (z.size - len(z))
    own, parts = z.diagonal() - mutual, dict[Shape, tuple[complex, Reals]]()
    for k, phase in enumerate(phases):
        parts[Shape("resistance", phase)] = own[k].real, each[k]
        if not neutral:
            parts[Shape("reactance", phase)] = 1j * own[k].imag, each[k]
    for j, k in combinations(range(len(z)), 2):
        pair = "".join(sorted((phases[j], phases[k])))
        parts[Shape("reactance", pair)] = 0.5j * own.imag.mean(), each[j] - each[k]
    if not neutral:
        parts[Shape("resistance", RETURN)] = mutual.real, each.sum(0)
        parts[Shape("reactance", RETURN)] = 1j * mutual.imag, each.sum(0)
    return {shape: part for shape, part in parts.items() if abs(part[0]) > 1e-6 * abs(z[0, 0])}
