"""Simulated histories from a grid that differs from its file, and their calibration alone."""

import numpy as np

from gridinv.benchmark.trial import Trial
from gridinv.calibration.findings import corrections
from gridinv.calibration.history import History, calibrate
from gridinv.physics.parameters import Places, corrected, is_line
from gridinv.priors.domains import normal_domain
from gridinv.priors.loads import standard_load_priors
from gridinv.priors.tolerances import Tolerances, grid_errors, incidence
from gridinv.readings.times import minutes, seconds
from gridinv.simulation import make_scenario, noisy, solve_batched
from gridinv.trained.corrections import correction_table
from gridinv.trained.parameters import ModelParameters, Priors, SensorStatistics


def with_line_errors(grid, seed):
    errors = [
        e for e in grid_errors(grid, Tolerances(), True) if is_line(grid.branches[e.branches[0]])
    ]
    sizes = np.random.default_rng(seed).standard_normal(len(errors)) * [e.spread for e in errors]
    return corrected(grid, incidence(errors, Places.of(grid).size) @ sizes)


def recorded(grid, sensors, count=480, seed=0, **scenario):
    truth = solve_batched(grid, sensors, make_scenario(grid, count, seed=seed, **scenario))
    return Trial(grid, tuple(sensors), truth, noisy(truth, sensors, seed).to_numpy())


def findings(grid, sensors, readings):
    """The corrections that are at least 95% sure, in the normal switching state."""
    noise = np.array([sensor.std_dev for sensor in sensors])
    priors = Priors((normal_domain(grid),), standard_load_priors(grid))
    filed = ModelParameters(grid, tuple(sensors), "ciirl", priors, SensorStatistics.of(noise))
    values = readings.to_numpy() * [sensor.scale for sensor in sensors]
    history = History(values, seconds(readings.index), minutes(readings.index))
    fit = calibrate(filed, Tolerances(), history, np.zeros(len(values), int), lambda _: None)
    return correction_table(corrections(fit)).query("probability >= 0.95")


def swapped(readings, *pairs):
    names = {a: b for first, second in pairs for a, b in ((first, second), (second, first))}
    return readings.rename(columns=names)[readings.columns]
