"""The grids, sensors, models and simulated data of one run. Each is made once, on demand."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gridinv.adapters import opendss
from gridinv.adapters.cases import Case, list_cases, open_case
from gridinv.adapters.converters import PGM, format_of
from gridinv.api import load_sensors, train
from gridinv.benchmark.calibration.protocol import Protocol
from gridinv.benchmark.layouts import sparse_sensors
from gridinv.benchmark.trial import Trial
from gridinv.errors import GridError, OptionError
from gridinv.io.sensors import sensor_table
from gridinv.model.model import Model, load_model
from gridinv.physics.grid import Grid
from gridinv.physics.sensors import Sensor
from gridinv.simulation import (
    OUTSIDE,
    Scenario,
    Truth,
    make_scenario,
    noisy,
    possible_shifts,
    solve_batched,
    solve_outside,
)
from gridinv.trained.parameters import Method
from gridinv.training.learning import learn

DEFAULT_CASE = "ieee123"
CONTROLLED = "regulators in control"
BATCHED = "gridinv's batched power flow"

# Snapshots for each change. At 12¼ hours apart, they cover a year and every time of day.
_SNAPSHOTS, _STEP = 700, 49
_QUICK_SHARE = 0.05
# Added to the training seed to give the seed of the test data, apart from any used for tuning.
_TEST_SEED = 9000


@dataclass(frozen=True)
class Options:
    quick: bool = False
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    recordings: Protocol | None = None
    feeders: tuple[str, ...] = ()
    opendss: tuple[Path, ...] = ()
    suburbs: tuple[str, ...] = ()
    networks: int | None = None

    @property
    def test_seed(self) -> int:
        return _TEST_SEED + self.seed

    def size(self, full: int) -> int:
        """A number of snapshots, steps or repeats, which a quick run cuts down."""
        return max(round(_QUICK_SHARE * full), 2) if self.quick else full


@dataclass(eq=False)
class Feeder:
    """A case, and its true states under each change.

    Attributes:
        net: Its pandapower network, if it came as one and not as a file.
        sensors: Those of all its subjects, so that one solution serves them all.
    """

    case: Case
    options: Options
    net: Any = None
    sensors: list[Sensor] = field(default_factory=list)
    _truths: dict[tuple[str, int], Truth] = field(default_factory=dict)

    @property
    def solver(self) -> str:
        """What gives the truth."""
        if self.case.path is None or format_of(self.case.path) is PGM:
            return BATCHED if self.net is None else "pandapower"
        return "OpenDSS" if self.case.path.suffix.lower() == ".dss" else "pandapower"

    @cached_property
    def changes(self) -> list[str]:
        """The changes that the grid has the equipment for, and that a model should follow."""
        grid = self.case.grid
        possible = possible_shifts(grid, named=self.case.shifts)
        found = [shift for shift in possible if shift not in (*OUTSIDE, "outage")]
        return [*found, CONTROLLED] if self.solver == "OpenDSS" and grid.taps else found

    def truth(self, change: str) -> Truth:
        key = change, len(self.sensors)
        if key not in self._truths:
            self._truths[key] = self._solve(change)
        return self._truths[key]

    def _solve(self, change: str) -> Truth:
        case, options = self.case, self.options
        scenario = make_scenario(
            case.grid,
            options.size(_SNAPSHOTS),
            seed=options.test_seed,
            shift="none" if change in (*OUTSIDE, CONTROLLED) else change,
            named=case.shifts,
            step=1 if change == "hourly-taps" else _STEP,
        )
        if change in OUTSIDE:
            return solve_outside(case.grid, self.sensors, scenario, change)
        if change == CONTROLLED and case.path:
            return opendss.solve(case.path, case.grid, self.sensors, scenario, control=True)
        return case.solve(self.sensors, scenario)


class Subject:
    """A feeder with one set of sensors: what a part of the benchmark runs on.

    Attributes:
        label: The name of the set of sensors.
        method: That of `model()`.
        training_s: The wall time that each model took, if this run trained it.
    """

    def __init__(
        self, feeder: Feeder, sensors: Sequence[Sensor], label: str, saved: Model | None = None
    ) -> None:
        self.feeder, self.sensors, self.label = feeder, tuple(sensors), label
        self.grid, self.options, self.saved = feeder.case.grid, feeder.options, saved
        self.name = f"{self.grid.name}, {label}"
        self.method: Method = saved.params.method if saved else "ciirl"
        self.training_s: dict[str, float] = {}
        self._models = {self.method: saved} if saved else {}
        self._trials: dict[str, Trial] = {}
        known = set(feeder.sensors)
        feeder.sensors += [sensor for sensor in self.sensors if sensor not in known]

    @classmethod
    def of(cls, grid: Grid, sensors: Sequence[Sensor], label: str, options: Options) -> "Subject":
        """A subject whose truth comes from the batched power flow."""
        return cls(Feeder(open_case(grid), options), sensors, label)

    @property
    def unbalanced(self) -> bool:
        return any(node.phase for node in self.grid.nodes)

    def model(self, method: Method | None = None) -> Model:
        method, options = method or self.method, self.options
        if method not in self._models:
            start = time.perf_counter()
            params = learn(
                self.grid, self.sensors, method=method, seed=options.seed, device=options.device
            )
            self.training_s[method] = time.perf_counter() - start
            self._models[method] = Model(params, options.device)
        return self._models[method]

    def trained(self, **settings: Any) -> Model:
        """A model of its own, with these settings of `gridinv.train`."""
        options = self.options
        settings = {"method": self.method, "seed": options.seed} | settings
        return train(self.grid, sensor_table(self.sensors), device=str(options.device), **settings)

    @cached_property
    def tolerant(self) -> Model:
        """A model with the usual tolerances and no history."""
        return self.trained(exact_grid=False)

    def trial(self, change: str = "none") -> Trial:
        """Snapshots from a year under one change, with the truth from `Feeder.solver`."""
        if change not in self._trials:
            truth = self.feeder.truth(change)
            column = {sensor: k for k, sensor in enumerate(self.feeder.sensors)}
            exact = truth.exact[:, [column[sensor] for sensor in self.sensors]]
            self._trials[change] = self.read(replace(truth, exact=exact))
        return self._trials[change]

    def bulk(self, snapshots: int, shift: str = "none") -> Trial:
        """Consecutive quarter-hours, with the truth from the batched power flow."""
        options = self.options
        scenario = make_scenario(self.grid, snapshots, seed=options.test_seed, shift=shift)
        return self.solved(scenario)

    def solved(self, scenario: Scenario) -> Trial:
        """With the truth from the batched power flow."""
        return self.read(solve_batched(self.grid, self.sensors, scenario))

    def read(self, truth: Truth) -> Trial:
        values = noisy(truth, self.sensors, self.options.test_seed).to_numpy()
        return Trial(self.grid, self.sensors, truth, np.ascontiguousarray(values))


class Bench:
    """The subjects that the user chose, and others that some parts add.

    Args:
        sensors: By default a built-in case has each of its sets, and a file `sparse_sensors`.
        models: Saved models, which bring their own grids and sensors.
    """

    def __init__(
        self,
        options: Options,
        case: str | None = None,
        sensors: str | None = None,
        models: Sequence[str | Path] = (),
    ) -> None:
        if models and (case or sensors):
            raise OptionError("A model holds its grid and sensors. Leave out --grid and --sensors.")
        self.options, self.is_default = options, not (case or models)
        self._feeders: dict[str, Feeder] = {}
        self._opened: dict[tuple[str, str | None], Subject] = {}
        self._chosen = [self._load(Path(path)) for path in models]
        if not models:
            case = case or DEFAULT_CASE
            built_in = list_cases().get(case)
            sets = built_in.sensor_sets if built_in and not sensors else (sensors,)
            self._chosen = [self.open(case, each) for each in sets]

    def chosen(self) -> list[Subject]:
        return self._chosen

    def grids(self) -> list[Subject]:
        """The first of the chosen subjects on each grid."""
        return list({s.feeder: s for s in reversed(self._chosen)}.values())[::-1]

    def grids_and(self, *cases: str) -> Iterator[Subject]:
        """`grids`, and these built-in cases too if the user named none."""
        yield from self.grids()
        yield from (self.open(case) for case in cases if self.is_default)

    def grids_or(self, case: str) -> list[Subject]:
        """`grids`, or this built-in case if the user named none."""
        return [self.open(case)] if self.is_default else self.grids()

    def open(self, case: str, sensors: str | None = None) -> Subject:
        if (case, sensors) not in self._opened:
            feeder = self._feeder(case, partial(open_case, case))
            grid = feeder.case.grid
            if sensors or grid.case:
                label = Path(sensors or list_cases()[case].sensor_sets[0]).name
                subject = Subject(feeder, load_sensors(sensors, grid), label)
            else:
                subject = Subject(feeder, sparse_sensors(grid), "sparse sensors")
            self._opened[case, sensors] = subject
        return self._opened[case, sensors]

    def _feeder(self, key: str, make: Callable[[], Case]) -> Feeder:
        if key not in self._feeders:
            self._feeders[key] = Feeder(make(), self.options)
        return self._feeders[key]

    def _load(self, path: Path) -> Subject:
        model = load_model(path, device=str(self.options.device))
        feeder = self._feeder(model.grid.case or str(path), partial(_case_of, model.grid))
        return Subject(feeder, model.params.sensors, path.name, model)


def _case_of(grid: Grid) -> Case:
    """The built-in case that a saved grid is, where this host can open it."""
    if grid.case not in list_cases():
        return open_case(grid)
    try:
        return open_case(grid.case)
    except (ImportError, GridError):  # pandapower or OpenDSS is not installed
        return replace(open_case(grid), shifts=list_cases()[grid.case].shifts)
