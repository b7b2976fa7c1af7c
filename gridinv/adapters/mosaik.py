"""A mosaik simulator that takes readings and gives estimates.

In a `SimConfig` it is `{"python": "gridinv.adapters.mosaik:Simulator"}`.
"""

from copy import deepcopy
from math import isnan
from typing import Any

import numpy as np

from gridinv.errors import OptionError, ReadingError, listing
from gridinv.model.model import Model, Snapshot, load_model
from gridinv.readings.positions import Positions
from gridinv.simulation.streams import whole_number

try:
    import mosaik_api_v3
except ImportError as error:
    raise ImportError(
        "mosaik is not installed. Install it with: pip install 'gridinv[mosaik]'"
    ) from error

__all__ = ["Simulator"]

_VALUES = ["vm_pu", "va_degree", "p_mw", "q_mvar", "vm_std_pu", "va_std_degree"]
_VERDICTS = ["status", "domain", "rejected", "missing"]


def _entity(inputs: list[str], outputs: list[str], params: tuple[str, ...] = ()) -> dict[str, Any]:
    return {
        "public": bool(params),
        "params": list(params),
        "trigger": inputs,
        "non-trigger": [],
        "persistent": outputs,
        "non-persistent": [],
    }


_META: Any = {
    "type": "hybrid",
    "models": {
        "Estimator": _entity(["readings"], _VERDICTS, ("model_file", "best_effort", "track")),
        "Sensor": _entity(["value", "taken_at"], []),
        "Bus": _entity([], [*_VALUES, "status"]),
    },
}


class _Feeder:
    """One model, the readings that have come since its last estimate, and that estimate."""

    snapshot: Snapshot

    def __init__(self, eid: str, model: Model, best_effort: bool, track: bool) -> None:
        self.eid, self.model = eid, model
        self.tracker = model.tracker() if track else None
        self.positions = Positions(model.params.sensors, model.grid)
        self.shown = ("ok", "corrected", "suspect") if best_effort else ("ok", "corrected")
        self.place = {name: k for k, name in enumerate(model.sensors)}
        self.values = np.full(len(self.place), np.nan)
        self.missing: list[str] = []

    def take(self, readings: list[tuple[str, Any]]) -> None:
        """Keep the readings of one moment."""
        seen = set()
        for name, value in readings:
            if name not in self.place:
                raise ReadingError(
                    f"{self.eid} has no sensor {name!r}. Use one of {listing(self.place)}."
                )
            if value is None:
                continue
            if name in seen:
                raise ReadingError(
                    f"{self.eid} got two readings of {name!r} at once. Connect one source to it."
                )
            seen.add(name)
            try:
                word = self.positions.number(self.place[name], value)
                self.values[self.place[name]] = float(value) if isnan(word) else word
            except (TypeError, ValueError) as error:
                raise ReadingError(
                    f"{self.eid} got {value!r} for {name!r}. Send a number, or None if missing."
                ) from error

    def estimate(self, seconds: float) -> None:
        """Use the readings up, so that none counts twice."""
        if self.tracker:
            values = self.positions.decoded(np.arange(len(self.values)), self.values)
            given = np.isfinite(values)
            self.snapshot = self.tracker.advance(seconds, np.where(given, values, np.nan), given)
        else:
            self.snapshot = self.model.estimate_one(self.values)
        self.missing = [name for name, k in self.place.items() if not np.isfinite(self.values[k])]
        self.values[:] = np.nan

    def output(self, attribute: str, node: int) -> Any:
        if attribute == "missing":
            return self.missing
        if attribute == "rejected":
            return list(self.snapshot.rejected)
        if attribute in _VERDICTS:
            return getattr(self.snapshot, attribute)
        value = float(getattr(self.snapshot, attribute)[node])
        return value if self.snapshot.status in self.shown and not isnan(value) else None


class Simulator(mosaik_api_v3.Simulator):
    """Estimates every `step_size`, from the readings that have arrived since it last did.

    An `Estimator(model_file=...)` has a `Sensor` child for each sensor and a `Bus` child for
    each node. Their `extra_info` holds the sensor's `name` and `unit`, or the `bus` and `phase`.
    """

    def __init__(self) -> None:
        super().__init__(deepcopy(_META))
        self._feeders: dict[str, _Feeder] = {}
        self._sensors: dict[str, tuple[_Feeder, str]] = {}
        self._nodes: dict[str, tuple[_Feeder, int]] = {}

    def init(  # type: ignore[override]
        self, sid: str, time_resolution: float = 1.0, *, step_size: int = 900, device: str = "auto"
    ) -> Any:
        self._step_size, self._device = whole_number("step_size", step_size, 1), device
        self._resolution = time_resolution
        return self.meta

    def create(  # type: ignore[override]
        self,
        num: int,
        model: str,
        *,
        model_file: str = "",
        best_effort: bool = False,
        track: bool = False,
    ) -> list[Any]:
        """`best_effort` gives the values of a suspect estimate, which are otherwise None.

        With `track` a `Tracker` estimates, so readings that do not arrive are held.
        """
        if not model_file:
            raise OptionError("An Estimator needs model_file. Make one with `gridinv train`.")
        loaded, entities = load_model(model_file, device=self._device), []
        for _ in range(num):
            feeder = _Feeder(f"{model}-{len(self._feeders)}", loaded, best_effort, track)
            self._feeders[feeder.eid], self._nodes[feeder.eid] = feeder, (feeder, 0)
            entities.append({"eid": feeder.eid, "type": model, "children": self._children(feeder)})
        return entities

    def _children(self, feeder: _Feeder) -> list[dict[str, Any]]:
        children, grid = [], feeder.model.grid
        for sensor in feeder.model.params.sensors:
            eid = f"{feeder.eid}-Sensor-{sensor.name}"
            self._sensors[eid] = feeder, sensor.name
            about: dict[str, Any] = {"name": sensor.name, "unit": sensor.unit}
            children.append({"eid": eid, "type": "Sensor", "extra_info": about})
        for k, node in enumerate(grid.nodes[k] for k in grid.shown):
            eid = f"{feeder.eid}-Bus-{node.bus}{node.phase and '.'}{node.phase}"
            self._nodes[eid] = feeder, k
            about = {"bus": node.bus, "phase": node.phase}
            children.append({"eid": eid, "type": "Bus", "extra_info": about})
        return children

    def step(self, time: int, inputs: dict[str, Any], max_advance: int) -> int:
        due = time + -time % self._step_size
        arrived: dict[_Feeder, list[tuple[str, Any]]] = {f: [] for f in self._feeders.values()}
        for eid, attributes in inputs.items():
            if eid in self._feeders:
                for readings in attributes["readings"].values():
                    arrived[self._feeders[eid]] += _pairs(eid, readings)
                continue
            feeder, name = self._sensors[eid]
            stamps = attributes.get("taken_at", {}).values()
            if all(stamp is not None and stamp > due - self._step_size for stamp in stamps):
                arrived[feeder] += [(name, value) for value in attributes.get("value", {}).values()]
        for feeder, readings in arrived.items():
            feeder.take(readings)
            if time == due:
                feeder.estimate(time * self._resolution)
        return due if time < due else due + self._step_size

    def get_data(self, outputs: dict[str, list[str]]) -> Any:
        return {
            eid: {name: self._nodes[eid][0].output(name, self._nodes[eid][1]) for name in names}
            for eid, names in outputs.items()
        }


def _pairs(eid: str, readings: Any) -> list[tuple[str, Any]]:
    if readings is not None and not isinstance(readings, dict):
        raise ReadingError(
            f"{eid} got {readings!r} as its readings. Send a dict of values by sensor name, or "
            "connect single values to its Sensor children."
        )
    return list((readings or {}).items())
