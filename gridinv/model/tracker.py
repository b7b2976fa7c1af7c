"""Estimating live, with a memory of what the readings have shown."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gridinv.atomic import whole
from gridinv.errors import ModelError, listing
from gridinv.inference import memory
from gridinv.physics.arrays import Flags, Reals
from gridinv.readings.align import OneRow
from gridinv.readings.profiles import Profiles
from gridinv.readings.times import seconds_of
from gridinv.readings.timing.memory import Memory

if TYPE_CHECKING:
    from gridinv.model.model import Model, Snapshot

_KIND, _VERSION = "gridinv tracker", 2
_AFRESH = "Remove it to begin afresh."


class Tracker:
    """Takes readings as they come, and uses none that is later than the estimate.

    Make one with `Model.tracker`. It holds each position and each sensor's last value, whose
    noise grows with its age, and it rejects the readings of a meter that has frozen.
    """

    def __init__(
        self, model: "Model", path: str | Path | None = None, profiles: Profiles | None = None
    ) -> None:
        params, self._profiles = model.params, profiles
        self.model, self._sensors = model, params.sensors
        self._row = OneRow(params.sensors, params.grid)
        source, unit = params.recorded_as
        noise = np.maximum(params.stats.noise, [sensor.std_dev for sensor in params.sensors])
        back, scale = np.argsort(source), np.array([sensor.scale for sensor in params.sensors])
        spread = (params.stats.spread / np.abs(unit))[back] * scale
        self._memory = Memory(params.sensors, spread, (noise / np.abs(unit))[back])
        self._past = memory.Memory(params.voltmeters[back])
        if path is not None:
            self._restore(path)

    def __repr__(self) -> str:
        return f"<Tracker for {self.model.grid.name!r}: {len(self._sensors)} sensors>"

    def update(self, time: Any, readings: Any) -> "Snapshot":
        """Take the readings of one time, and estimate for that time.

        Args:
            time: A date, or a number of seconds.
            readings: A dict or a Series of any of the sensors, or a value for each. A sensor that
                is left out holds its last value. One that is NaN or None is missing this time.
        """
        return self.advance(seconds_of(time), *self._row(readings, watch=True), time=time)

    def advance(
        self,
        now: float | None,
        values: Reals,
        given: Flags | None,
        stamps: Reals | None = None,
        *,
        time: object = None,
    ) -> "Snapshot":
        """`update` for gridinv's own tools, with the arguments of `Memory.recall`.

        `time` is `now` as the user gave it. Profiles serve only if that is a date.
        """
        return self.model._snapshot(
            self._memory.recall(now, values, given, stamps), time, self._profiles, self._past
        )

    def save(self, path: str | Path) -> None:
        """Write the memory to a safetensors file, for `Model.tracker(path)` to go on from."""
        about = {"kind": _KIND, "version": str(_VERSION), "sensors": json.dumps(self._about())}
        with whole(path) as draft:
            draft.write_bytes(save(self._memory.arrays | self._past.arrays, about))

    def _about(self) -> dict[str, Any]:
        """What gives the memory its meaning. A model that is trained again can go on from it."""
        return {
            s.name: [s.measurement_type, s.unit, s.interval, s.cumulative] for s in self._sensors
        }

    def _restore(self, path: str | Path) -> None:
        try:
            with safe_open(path, "np") as file:
                about, arrays = file.metadata() or {}, {}
                if about.get("kind") == _KIND:
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            sensors = dict(json.loads(about.get("sensors", "{}")))
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            raise ModelError(
                f"{path} cannot be read as a tracker's memory: {error}. Give a file that "
                "Tracker.save or --memory wrote."
            ) from error
        if about.get("kind") != _KIND:
            raise ModelError(f"{path} is no tracker's memory. Give one, or the name of a new file.")
        if about.get("version") not in [str(k + 1) for k in range(_VERSION)]:
            raise ModelError(f"{path} is from a later release of gridinv. Upgrade gridinv.")
        if list(sensors.items()) != list((own := self._about()).items()):
            others = [name for name in own | sensors if own.get(name) != sensors.get(name)]
            what = f"differ in {listing(others)}" if others else "are in another order"
            raise ModelError(f"{path} is the memory of sensors that {what}. {_AFRESH}")
        past = {} if about["version"] == "1" else self._past.arrays  # version 1 kept none
        for name, array in (self._memory.arrays | past).items():
            saved = arrays.get(name)
            if saved is None or (saved.shape, saved.dtype) != (array.shape, array.dtype):
                raise ModelError(f"{path} is damaged: its array {name!r} is wrong. {_AFRESH}")
            array[...] = saved
