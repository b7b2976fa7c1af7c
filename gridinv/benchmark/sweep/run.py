"""The sweep on one feeder. Models and days are made when first asked for, and kept."""

from collections.abc import Sequence

from gridinv.adapters.cases import Case
from gridinv.api import load_sensors, train
from gridinv.benchmark.sweep.days import Day, Days
from gridinv.benchmark.sweep.faults import FAULTS, Draw
from gridinv.benchmark.sweep.scoring import Score, refusal, score
from gridinv.benchmark.sweep.sensors import utility_sensors
from gridinv.errors import GridinvError, OptionError, listing
from gridinv.io.sensors import sensor_table
from gridinv.model.model import Model
from gridinv.physics.sensors import Sensor

CLEAN = "clean"


class Sweep:
    """Both methods run as a user has them, with no history and no option.

    Args:
        case: From `open_feeder`. Opened again from its `grid`, the truth comes from gridinv's own
            power flow, which is far quicker.
        sensors: By default a built-in case's own, and otherwise `utility_sensors`.
        seed: Of the sensors, the days and the faults.

    Attributes:
        models: By method. Put a saved model here to spare its training.
    """

    def __init__(
        self,
        case: Case,
        sensors: Sequence[Sensor] | None = None,
        *,
        seed: int = 0,
        training_seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.grid = grid = case.grid
        if sensors is None:
            sensors = load_sensors(None, grid) if grid.case else utility_sensors(grid, seed)
        self.sensors, self._training_seed, self._device = tuple(sensors), training_seed, device
        self.models: dict[str, Model] = {}
        self._days = Days(case, self.sensors, seed)
        self._faulty: dict[tuple[str, int], Day | None] = {}

    def model(self, method: str) -> Model:
        if method not in self.models:
            table, seed = sensor_table(self.sensors), self._training_seed
            self.models[method] = train(
                self.grid, table, method=method, seed=seed, device=self._device
            )
        return self.models[method]

    def day(self, fault: str = CLEAN, draw: int = 0) -> Day | None:
        """A day with one of `FAULTS`, or None if the feeder lacks the equipment for it."""
        if fault == CLEAN:
            return self._days.clean(draw)
        if fault not in FAULTS:
            known = listing([CLEAN, *FAULTS], most=20)
            raise OptionError(f"Fault {fault!r} is unknown. Use one of {known}.")
        if (fault, draw) not in self._faulty:
            self._faulty[fault, draw] = FAULTS[fault](Draw(self._days, fault, draw))
        return self._faulty[fault, draw]

    def score(self, method: str, fault: str = CLEAN, draw: int = 0) -> Score:
        """Of one day. The changes are those listed with smoothing, and the rest is without."""
        if (day := self.day(fault, draw)) is None:
            return Score()
        model = self.model(method)
        try:
            result = model.estimate(day.readings)
            smoothed = model.estimate(day.readings, smooth=True) if method == "ciirl" else result
        except GridinvError:
            return refusal(day)
        return score(day, result, smoothed.changes)
