"""The currents that branches are rated for. OpenDSS makes one up where the script gives none."""

import re

import numpy as np

from gridinv.adapters.opendss.circuit import Circuit, Element

_DEFAULT_AMPERES = 400  # of a line and of a line code. A wire has none


def rated_amperes(circuit: Circuit, element: Element) -> float:
    """The normal rating of a line, a reactor or a series capacitor, or 0 if it was given none."""
    amperes = max(circuit.number(element, "normamps"), 0)
    if element.kind == "line" and amperes != _DEFAULT_AMPERES:
        return amperes
    given = circuit.script.definitions.values(element.key, "normamps")
    if element.kind == "line":  # a code that comes after the line's own rating undoes it
        given = [text for text in given if re.fullmatch(rf"{_DEFAULT_AMPERES}(\.0*)?", text)]
    return amperes if given else 0.0


def winding_amperes(circuit: Circuit, transformer: Element) -> list[float]:
    """Each winding's current at its kVA, or 0 if the script gives no kVA."""
    kva, kv = (np.array(circuit.array(transformer, name), float) for name in ("kvas", "kvs"))
    given = bool(circuit.script.definitions.values(transformer.key, "kva", "kvas"))
    phases = transformer.phases
    return (given * kva / kv / (1 if phases == 1 else phases / np.sqrt(3))).tolist()
