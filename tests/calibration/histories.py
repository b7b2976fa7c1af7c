"""Simulated histories from a grid that differs from its file, and their calibration alone."""

import numpy as np

from gridinv.benchmark.calibration import draws
from gridinv.benchmark.trial import Trial
from gridinv.physics.parameters import Places, corrected, is_line
from gridinv.priors.tolerances import Tolerances, grid_errors, incidence
from gridinv.simulation import make_scenario, noisy, solve_batched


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
    return draws.findings(grid, sensors, readings).query("probability >= 0.95")


def swapped(readings, *pairs):
    names = {a: b for first, second in pairs for a, b in ((first, second), (second, first))}
    return readings.rename(columns=names)[readings.columns]
