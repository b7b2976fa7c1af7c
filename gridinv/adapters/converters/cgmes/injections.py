"""The loads, plant and infeeds of a CGMES model. All their powers are positive when drawn."""

from dataclasses import dataclass
from math import degrees, inf

from gridinv.adapters.converters.cgmes.model import Object
from gridinv.adapters.technology import technology
from gridinv.physics.grid import GROUND, Load
from gridinv.physics.response import Terms, VoltageResponse

_CONSUMERS = ("EnergyConsumer", "ConformLoad", "NonConformLoad", "StationSupply")
KINDS = dict.fromkeys(_CONSUMERS, ("load", "load")) | {
    "AsynchronousMachine": ("motor", "motor"),
    "SynchronousMachine": ("sgen", "gen"),
    "ExternalNetworkInjection": ("sgen", "gen"),
    "EnergySource": ("sgen", "sgen"),
    "PowerElectronicsConnection": ("sgen", "sgen"),
    "EquivalentInjection": ("ward", "xward"),
    "StaticVarCompensator": ("ward", "ward"),
}
"""Each class's `element_type`, and the one that it has when it holds a voltage."""
# Exporters write a limit of this or more, in MW, where there is none.
_NO_LIMIT = 9999


@dataclass(frozen=True)
class Target:
    """The voltage that a control holds at a terminal, and the width of its band, in kV."""

    terminal: Object
    kv: float
    band: float = 0.0


def control_of(own: Object, mode: str = "") -> Object | None:
    """Its control, if that is enabled, and in this mode or in any."""
    control = own.link("RegulatingControl") or own.link("TapChangerControl")
    enabled = control and own.flag("controlEnabled", True) and control.flag("enabled", True)
    return control if control and enabled and mode in ("", control.choice("mode")) else None


def voltage_target(own: Object) -> Target | None:
    """What a machine, a shunt or a tap changer is set to hold."""
    if control := control_of(own, "voltage"):
        terminal = control.link("Terminal") or next(iter(own.terminals), None)
        scale = {"none": 1e-3, "M": 1e3}.get(control.choice("targetValueUnitMultiplier"), 1)
        kv, band = (scale * control.number(k, 0) for k in ("targetValue", "targetDeadband"))
        return Target(terminal, kv, band) if terminal and kv > 0 else None
    kv = own.number("voltageMagnitude", 0)
    if own.flag("regulationStatus", False) and own.flag("regulationCapability", True):
        kv = own.number("regulationTarget", 0)
    return Target(own.terminals[0], kv) if kv > 0 else None


class Injection:
    """Equipment that draws or feeds a power at `node`.

    Attributes:
        solved: Its power in SV.
    """

    def __init__(self, own: Object, node: int) -> None:
        self.own, self.node, self.target = own, node, voltage_target(own)
        flow = own.terminals[0].solved("SvPowerFlow", "Terminal")
        self.solved = complex(flow.number("p", 0), flow.number("q", 0)) if flow else None
        self.is_infeed = own.kind == "ExternalNetworkInjection" or (
            own.kind == "EnergySource" and self.target is not None
        )
        self.priority = own.number("referencePriority", 0) or inf
        self.va_degree = degrees(own.number("voltageAngle", 0))

    @property
    def power(self) -> complex:
        """As SV has it, or else SSH or EQ. An infeed or a compensator may be given none."""
        own = self.own
        if self.solved is not None and not _response(own.link("LoadResponse")):
            return self.solved
        names = ("activePower", "reactivePower") if own.kind == "EnergySource" else ("p", "q")
        if not any(map(own.text, names)) and (self.solved is not None or own.text("pfixed")):
            return self.solved or complex(own.number("pfixed", 0), own.number("qfixed", 0))
        optional = self.is_infeed or own.kind == "StaticVarCompensator"
        p, q = own.number(names[0], 0 if optional else None), own.number(names[1], 0)
        control = control_of(own, "reactivePower")
        if control and control.link("Terminal") in own.terminals:
            q = control.number("targetValue", q)
        return complex(p, q)

    @property
    def reactive_limits(self) -> tuple[float, float]:
        """The least and the most that it can draw. The file's are of what it feeds in."""
        own, kv = self.own, self.target.kv if self.target else 0
        least, most = -own.number("maxQ", inf), -own.number("minQ", -inf)
        if own.number("inductiveRating", 0) and own.number("capacitiveRating", 0):
            least, most = (
                kv**2 / abs(own.number(f"{k}Rating")) for k in ("capacitive", "inductive")
            )
            least = -least
        return (least, most) if least < most else (-inf, inf)

    @property
    def load(self) -> Load:
        own, power = self.own, self.power
        kind = KINDS[own.kind][self.target is not None]
        if kind == "motor" and power.real < 0:
            kind = "sgen"
        start = kind, own.id, own.name, (self.node, GROUND), power
        if kind in ("load", "motor"):
            return Load(*start, response=_response(own.link("LoadResponse")))
        if kind.endswith("ward"):
            return Load(*start, role="free")
        units = [
            own.link(k) for k in ("GeneratingUnit", "PowerElectronicsUnit", "EnergySchedulingType")
        ]
        units += own.linked("", "PowerElectronicsConnection")
        parts = [own, *filter(None, units)]
        sizes = [abs(p.number(k, 0)) for p in parts for k in ("ratedS", "maxOperatingP", "maxP")]
        either_way = self.is_infeed or any(part.kind == "BatteryUnit" for part in parts)
        words = [part.kind.removesuffix("Unit") for part in parts] + [p.name for p in parts[::-1]]
        return Load(
            *start,
            sign=-1,
            role="free" if either_way or self.target or power.real > 0 else "generation",
            rating=max(
                [abs(power.real), *(s for s in sizes if s < _NO_LIMIT and not self.is_infeed)]
            ),
            technology=technology(
                (w.replace("Generating", " ").replace("Electronics", " ") for w in words), None
            ),
        )


def _response(own: Object | None) -> VoltageResponse | None:
    if own is None:
        return None

    def terms(part: str) -> Terms:
        if own.flag("exponentModel", False):
            return ((1, own.number(f"{part}VoltageExponent", 0)),)
        shares = [own.number(f"{part}Constant{k}", 0) for k in ("Power", "Current", "Impedance")]
        total = sum(shares)
        return tuple((s / total, k) for k, s in enumerate(shares) if s) if total else ((1, 0),)

    p, q = terms("p"), terms("q")
    return None if p == q == ((1, 0),) else VoltageResponse(p, q)
