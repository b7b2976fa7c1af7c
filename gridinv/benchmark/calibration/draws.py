"""True grids that differ from their file, and the readings that they give."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import Options, Subject
from gridinv.benchmark.parts.process import Cost, run_gridinv
from gridinv.benchmark.tables import Skipped
from gridinv.benchmark.trial import Errors, Trial
from gridinv.calibration.history import FEWEST_SNAPSHOTS, History, calibrate, taught
from gridinv.physics.grid import Grid
from gridinv.physics.parameters import Places, corrected, is_line
from gridinv.physics.sensors import Sensor
from gridinv.priors.domains import normal_domain
from gridinv.priors.loads import standard_load_priors
from gridinv.priors.tolerances import Tolerances, grid_errors, incidence
from gridinv.readings.times import minutes, seconds
from gridinv.simulation import Scenario, Truth, make_scenario, noisy, solve_batched
from gridinv.simulation.streams import stream
from gridinv.trained.corrections import correction_table
from gridinv.trained.parameters import ModelParameters, Priors, SensorStatistics

LINE_ERRORS = (
    "Ordinary line errors are lognormal: 20% in R and 10% in X for each type of conductor, and "
    "15% in each line's length."
)
_ORDINARY = Tolerances(resistance=0.2, reactance=0.1, length=0.15)
MONTH = 30 * 96


def seeds(options: Options, draws: int) -> range:
    """One for each draw. Those of two training seeds do not overlap."""
    first = 100 * options.test_seed
    return range(first, first + options.size(draws))


def with_line_errors(grid: Grid, seed: int) -> Grid:
    """The grid with one draw of ordinary line errors."""
    errors = [
        error
        for error in grid_errors(grid, _ORDINARY, infers_taps=True)
        if is_line(grid.branches[error.branches[0]])
    ]
    if not errors:
        raise Skipped("the grid has no lines.")
    drawn = stream(seed, "line errors").normal(0, [error.spread for error in errors])
    return corrected(grid, incidence(errors, Places.of(grid).size) @ drawn)


def with_noise(grid: Grid, sensors: Sequence[Sensor], truth: Truth, seed: int) -> Trial:
    values = np.ascontiguousarray(noisy(truth, sensors, seed).to_numpy())
    return Trial(grid, tuple(sensors), truth, values)


def trial_of(grid: Grid, sensors: Sequence[Sensor], scenario: Scenario, seed: int) -> Trial:
    """`grid` is the true one, which informed WLS is told."""
    return with_noise(grid, sensors, solve_batched(grid, sensors, scenario), seed)


def history_length(subject: Subject, full: int) -> int:
    if subject.method == "wls":
        raise Skipped("the method wls learns nothing from history.")
    return max(subject.options.size(full), FEWEST_SNAPSHOTS)


def past_and_future(
    subject: Subject, count: int, seed: int, shift: str = "none"
) -> tuple[Scenario, Scenario]:
    """So many quarter-hours, and as many after them, which alone have the shift."""
    named = subject.feeder.case.shifts
    both = make_scenario(subject.grid, 2 * count, seed=seed, shift=shift, named=named, start=count)
    return rows_of(both, slice(count)), rows_of(both, slice(count, None))


def rows_of(scenario: Scenario, rows: slice) -> Scenario:
    return Scenario(scenario.time[rows], scenario.y[rows], scenario.closed[rows])


def pooled(errors: Sequence[Errors]) -> Errors:
    """Over trials of one size."""
    return Errors(*np.sqrt(np.mean(np.square(errors), axis=0)).tolist())


def trained_by_command(
    folder: Path, grid: Path, sensors: pd.DataFrame, history: pd.DataFrame, options: Options
) -> tuple[pd.DataFrame, Cost]:
    """The findings of `gridinv train`, and its cost. It leaves `corrected.dss` in the folder."""
    sensors.to_csv(folder / "sensors.csv", index=False)
    history.to_csv(folder / "history.csv", float_format="%.7g")
    given = {
        "--grid": grid.resolve(),
        "--sensors": folder / "sensors.csv",
        "--history": folder / "history.csv",
        "--corrections": folder / "corrections.csv",
        "--save-grid": folder / "corrected.dss",
        "--seed": options.seed,
        "--device": options.device,
        "-o": folder / "model.safetensors",
    }
    words = (str(word) for own in given.items() for word in own)
    cost = run_gridinv(folder, "train", *words, threads=1)
    texts = dict.fromkeys(("element", "elements", "learned"), str)
    return pd.read_csv(folder / "corrections.csv", dtype=texts), cost


def findings(grid: Grid, sensors: Sequence[Sensor], readings: pd.DataFrame) -> pd.DataFrame:
    return correction_table(calibrated(grid, sensors, readings).calibration.corrections)


def calibrated(grid: Grid, sensors: Sequence[Sensor], readings: pd.DataFrame) -> ModelParameters:
    """By a history in the normal switching state, with no training of the networks."""
    priors = Priors((normal_domain(grid),), standard_load_priors(grid))
    stats = SensorStatistics.of(np.array([sensor.std_dev for sensor in sensors]))
    filed, time = ModelParameters(grid, tuple(sensors), "ciirl", priors, stats), readings.index
    values = readings[[s.name for s in sensors]].to_numpy() * [s.scale for s in sensors]
    history = History(values, seconds(time), minutes(time), grid.size, time)
    states = np.full(len(values), -1)
    states[history.some_rows()] = 0
    fit = calibrate(filed, Tolerances(), history, states, lambda _: None)
    return taught(fit, Tolerances(), states, history)
