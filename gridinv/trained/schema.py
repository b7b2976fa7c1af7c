"""What a model file holds: each record's tag and keys, and how older formats are brought up to it.

The file is JSON with arrays beside it. A record is an object whose key "$" holds its tag. Tags and
keys are part of the format, and the names in the code are not: to rename an attribute, write
`key=attribute` here. To add or change a key, raise `FORMAT_VERSION` and add a migration.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from gridinv.physics.edits import Edits, Reconnection
from gridinv.physics.grid import (
    Branch,
    Capacitor,
    Controller,
    Grid,
    Load,
    Node,
    Profile,
    Source,
    Switch,
    Tap,
)
from gridinv.physics.response import VoltageResponse
from gridinv.physics.sensors import Sensor
from gridinv.priors.domains import Domain
from gridinv.priors.forecasts import Pattern
from gridinv.priors.loads import LoadPrior
from gridinv.priors.tolerances import Tolerances, Uncertainty
from gridinv.readings.wiring import Wiring
from gridinv.trained.corrections import Correction
from gridinv.trained.parameters import (
    Calibration,
    Learned,
    ModelParameters,
    Priors,
    SensorStatistics,
)

FORMAT_VERSION = 3


class Record(NamedTuple):
    """A class, and the attribute that each key of the file stands for."""

    kind: type
    attributes: dict[str, str]


def _record(kind: type, keys: str) -> Record:
    return Record(kind, {key.split("=")[0]: key.split("=")[-1] for key in keys.split()})


RECORDS = {
    "Knowledge": _record(
        ModelParameters,
        "grid sensors method domains=priors.domains regimes=priors.loads noise=stats.noise "
        "bias=stats.bias typical=stats.typical spread=stats.spread inverses=learned.inverses "
        "proposal=learned.proposal notes uncertainty=priors.uncertainty wiring=calibration.wiring "
        "edits=calibration.edits corrections=calibration.corrections residual=learned.residual "
        "pinned=priors.pinned listed=priors.listed leading=learned.subset pattern=priors.pattern",
    ),
    "Grid": _record(
        Grid,
        "name nodes branches sources loads switches taps capacitors case notes profiles sensors "
        "controllers dataset",
    ),
    "Node": _record(Node, "bus base_kv phase name hidden position vm_min_pu vm_max_pu"),
    "Branch": _record(
        Branch, "kind index name nodes sides admittance rated_ka conductors length_km line_code"
    ),
    "Source": _record(Source, "kind index name nodes va_degree vm_pu"),
    "Load": _record(
        Load,
        "kind index name port power sign role response rating technology profile profile_base "
        "usual_share",
    ),
    "VoltageResponse": _record(VoltageResponse, "p q rated_pu band edge low ramp cutoff"),
    "Profile": _record(Profile, "name step_s p q"),
    "Switch": _record(Switch, "name poles closed"),
    "Tap": _record(Tap, "name poles ratio step position lowest highest"),
    "Capacitor": _record(Capacitor, "name ports admittance position highest lowest"),
    "Controller": _record(
        Controller,
        "name controls watches low high ports phase branch side drop scalar_drop per_step "
        "reversible delay_s least_reactive",
    ),
    "Sensor": _record(
        Sensor,
        "name measurement_type element_type element std_dev side phase unit scale interval "
        "cumulative",
    ),
    "Domain": _record(Domain, "closed probability share_closed blur=extra_variance rough"),
    "Regime": _record(LoadPrior, "name mean factor weight"),
    "Pattern": _record(Pattern, "table regime=load_prior"),
    "Tolerances": _record(
        Tolerances, "resistance reactance length ratio voltmeter meter unbalance"
    ),
    "Uncertainty": _record(Uncertainty, "factor settled"),
    "Wiring": _record(Wiring, "source gain delay"),
    "Edits": _record(Edits, "errors steps reconnections asymmetries plants removed"),
    "Reconnection": _record(Reconnection, "what place filed found"),
    "Correction": _record(
        Correction, "kind element filed learned std_dev probability finding since elements"
    ),
}

PARTS = {
    "priors": Priors,
    "stats": SensorStatistics,
    "learned": Learned,
    "calibration": Calibration,
}
"""Those of `ModelParameters`, whose attributes the file holds side by side."""

Keys = dict[str, Any]


def _from_1(tag: str, keys: Keys) -> Keys:
    """Format 1 took the grid and the wiring as exact."""
    unknown: Keys = dict.fromkeys(("uncertainty", "wiring", "edits", "pattern"))
    added: dict[str, Keys] = {
        "Knowledge": unknown
        | {"corrections": (), "residual": {}, "pinned": (), "listed": False}
        | {"leading": ()},
        "Branch": {"line_code": ""},
        "Load": {"rating": 0.0, "technology": "", "profile": ""},
        "Sensor": {"interval": 0.0, "cumulative": None},
        "Grid": {"profiles": (), "sensors": (), "controllers": ()},
    }
    return keys | added.get(tag, {})


def _from_2(tag: str, keys: Keys) -> Keys:
    added: dict[str, Keys] = {
        "Grid": {"dataset": ""},
        "Edits": {"asymmetries": (), "plants": (), "removed": ()},
        "Correction": {"since": "", "elements": (keys.get("element"),)},
        "Load": {"profile_base": None, "usual_share": 1.0},
        "Controller": {"least_reactive": 0.5},
    }
    return keys | added.get(tag, {})


_MIGRATIONS: dict[int, Callable[[str, Keys], Keys]] = {1: _from_1, 2: _from_2}


def build(tag: str, keys: Keys, version: int) -> object:
    """The record that a file of this format version holds."""
    for old in range(version, FORMAT_VERSION):
        keys = _MIGRATIONS[old](tag, keys)
    kind, attributes = RECORDS[tag]
    values: Keys = {}
    parts: dict[str, Keys] = defaultdict(dict)
    for key in {*attributes, *keys}:
        part, _, name = attributes[key].rpartition(".")
        (parts[part] if part else values)[name] = keys[key]
    return kind(**values, **{part: PARTS[part](**own) for part, own in parts.items()})
