"""The current that a terminal may carry for good, from a CGMES model's operational limits."""

from math import sqrt

from gridinv.adapters.converters.cgmes.model import Object


def rated_ka(equipment: Object, terminal: Object, kv: float) -> float:
    """The lowest permanent limit, or 0 if the model gives none."""
    sets = terminal.linked("OperationalLimitSet", "Terminal") + [
        own
        for own in equipment.linked("OperationalLimitSet", "Equipment")
        if not own.text("Terminal") and equipment.kind != "PowerTransformer"
    ]
    found = [
        scale * limit.number("value", limit.number("normalValue", 0))
        for kind, scale in (("CurrentLimit", 1e-3), ("ApparentPowerLimit", 1 / sqrt(3) / kv))
        for own in sets
        for limit in own.linked(kind, "OperationalLimitSet")
        if _is_permanent(limit.link("OperationalLimitType"))
    ]
    return min((ka for ka in found if ka > 0), default=0.0)


def _is_permanent(kind: Object | None) -> bool:
    if kind is None:
        return True
    if named := kind.choice("limitType") or kind.choice("kind"):
        return named == "patl"
    lasting = kind.flag("isInfiniteDuration", not kind.number("acceptableDuration", 0))
    return lasting and kind.choice("direction") != "low"
