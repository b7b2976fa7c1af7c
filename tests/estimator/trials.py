"""Simulated snapshots, with their truth, for the sensors of a trained model."""

from functools import cache

import numpy as np
import pandas as pd
import torch

from gridinv.adapters.cases import list_cases, open_case
from gridinv.benchmark.trial import Trial
from gridinv.model.model import Model
from gridinv.simulation import OUTSIDE, make_scenario, noisy, solve_batched, solve_outside


@cache
def trial(model, shift="none", count=400, *, step=49, seed=4321, by_case=False):
    """The truth is from the batched power flow, or `by_case` from pandapower or OpenDSS."""
    grid, sensors = model.grid, model.params.sensors
    named = list_cases()[grid.case].shifts if grid.case else None
    inside = "none" if shift in OUTSIDE else shift
    scenario = make_scenario(grid, count, seed=seed, shift=inside, named=named, step=step)
    if shift in OUTSIDE:
        truth = solve_outside(grid, sensors, scenario, shift)
    elif by_case:
        truth = open_case(grid.case).solve(sensors, scenario)
    else:
        truth = solve_batched(grid, sensors, scenario)
    return Trial(grid, sensors, truth, noisy(truth, sensors, seed).to_numpy())


def with_gaps(readings, share, seed=0):
    return readings.mask(np.random.default_rng(seed).random(readings.shape) < share)


def apart(first, second):
    """How far two results' magnitudes and angles differ, in the first one's error bars."""
    vm = (first.vm_pu - second.vm_pu.to_numpy()).abs() / (first.vm_std_pu + 1e-5)
    va = (first.va_degree - second.va_degree.to_numpy()).abs() / (first.va_std_degree + 1e-4)
    assert (first.vm_pu.isna().to_numpy() == second.vm_pu.isna().to_numpy()).all()
    return np.nan_to_num(np.hstack([vm, va])).max(1)


def fresh(model):
    return Model(model.params, torch.device("cpu"))


def mixed(model, gaps, each=100):
    """Three kinds of snapshot in turn, with gaps and a few gross errors."""
    parts = [trial(model, shift, each).readings for shift in ("none", "all", "random-taps")]
    readings = pd.concat(parts).sample(frac=1, random_state=0).reset_index(drop=True)
    readings.iloc[::10, 3] += 0.05
    return with_gaps(readings, gaps)
