"""A simulated day in which the equipment is elsewhere for a while."""

from dataclasses import replace

from gridinv.benchmark.trial import Trial
from gridinv.simulation import make_scenario, noisy, solve_batched

DURING = slice(44, 60)


def day_with(model, closed=None, steps=0, during=DURING, seed=7):
    """`steps` is added to the position of each tap and capacitor."""
    grid = model.grid
    scenario = make_scenario(grid, 96, seed=seed)
    y, switches = scenario.y.copy(), scenario.closed.copy()
    y[during, grid.layout.controls] += steps
    switches[during] = grid.closed if closed is None else closed
    return solved(model, replace(scenario, y=y, closed=switches), seed)


def solved(model, scenario, seed=5):
    grid, sensors = model.grid, model.params.sensors
    truth = solve_batched(grid, sensors, scenario)
    return Trial(grid, sensors, truth, noisy(truth, sensors, seed).to_numpy())
