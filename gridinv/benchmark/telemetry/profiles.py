"""Profiles as priors: a grid file's load shapes, and a user's forecasts, good and bad."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import BATCHED, Subject
from gridinv.benchmark.layouts import position_sensors
from gridinv.benchmark.tables import Barred, Table, barred
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.physics.grid import Grid, Profile
from gridinv.simulation import make_scenario
from gridinv.simulation.profiles import DAYS

_SNAPSHOTS = 672
_SCATTER, _FORECAST_ERROR = 0.1, 0.2
_OVER_NONE, _OVER_INFORMED, _IF_WRONG = 0.5, 1.0, 1.2


def tables(subject: Subject) -> Iterator[Table]:
    yield _forecasts(subject)
    yield _shapes(subject)


def _forecasts(subject: Subject) -> Table:
    grid, options, rng = (
        subject.grid,
        subject.options,
        np.random.default_rng(subject.options.test_seed),
    )
    solar, charging, plain = (
        make_scenario(grid, options.size(_SNAPSHOTS), seed=options.test_seed, shift=shift)
        for shift in ("solar", "charging", "none")
    )
    trial = subject.solved(replace(solar, y=solar.y + charging.y - plain.y))
    names = [f"{load.kind}.{load.index}" for load in grid.loads]
    p = trial.truth.scenario.y[:, grid.layout.p] * [load.sign for load in grid.loads]
    true = pd.DataFrame(p.T, names, solar.time).groupby(level=0).sum().T
    good = true * rng.lognormal(-(_FORECAST_ERROR**2) / 2, _FORECAST_ERROR, true.shape)
    none, rows = trial.score(subject.model().estimate(trial.readings)), []
    for what, table, most, if_wrong in (
        ("none", None, None, None),
        ("each load's P", good, _OVER_INFORMED, None),
        (
            "each load's mean P by the hour of the day",
            good.groupby(good.index.hour).transform("mean"),
            _OVER_INFORMED,
            None,
        ),
        ("twice each load's P", 2 * good, None, _IF_WRONG),
        ("half of it", good / 2, None, _IF_WRONG),
        (
            "twice or half, at random by load",
            good * rng.choice([0.5, 2], good.shape[1]),
            None,
            _IF_WRONG,
        ),
    ):
        result = subject.model().estimate(trial.readings, profiles=table)
        vm, va = trial.score(result).over(trial.informed)
        rows.append(
            {
                "profiles": what,
                "magnitude, × informed WLS": barred(vm, most=most),
                "angle": barred(va, most=most),
                "magnitude, × none": barred(trial.score(result).over(none).vm_pu, most=if_wrong),
                **_honesty(trial, result),
            }
        )
    note = (
        f"{len(p)} simulated quarter-hours with unlisted solar and charging. Each forecast is off "
        f"by {_FORECAST_ERROR:.0%}, at random. The truth is from {BATCHED}."
    )
    return Table(f"Forecasts: {subject.name}", rows, note)


def _shapes(subject: Subject) -> Table:
    grid, options = _with_shapes(subject.grid), subject.options
    taps = [sensor for sensor in position_sensors(grid) if sensor.element_type == "tap"]
    told = Subject.of(grid, (*subject.sensors, *taps), "taps reported", options)
    scenario = make_scenario(
        grid,
        options.size(_SNAPSHOTS),
        seed=options.test_seed,
        controls=bool(grid.controllers),
        profiles=True,
        scatter=_SCATTER,
    )
    trial, params = told.solved(scenario), told.model().params
    plain = replace(grid, loads=tuple(replace(own, profile="") for own in grid.loads), profiles=())
    unshaped = Model(replace(params, grid=plain), options.device)
    untold = trial.readings.drop(columns=[sensor.name for sensor in taps])
    results = {
        "neither": unshaped.estimate(untold),
        "the taps": unshaped.estimate(trial.readings),
        "the shapes": told.model().estimate(untold),
        "both": told.model().estimate(trial.readings),
    }
    none = trial.score(results["neither"])
    rows = [
        {
            "told": what,
            **trial.score(result).cells(),
            "magnitude, × neither": Barred(ratio, most=_OVER_NONE) if what == "both" else ratio,
            **_honesty(trial, result),
        }
        for what, result in results.items()
        for ratio in [trial.score(result).over(none).vm_pu]
    ]
    whose = "the file's shapes" if subject.grid.profiles else "the shapes of three classes"
    note = (
        f"{len(trial.values)} simulated quarter-hours with the controls at work. The loads stray "
        f"by {_SCATTER:.0%} from {whose}. The truth is from {BATCHED}."
    )
    return Table(f"Load shapes and reported taps: {subject.name}", rows, note)


def _honesty(trial: Trial, result: Result) -> dict[str, float]:
    return {"within ±2σ, %": trial.covered(result)[0], "not ok, %": percent(result.status != "ok")}


def _with_shapes(grid: Grid) -> Grid:
    """If it has none: homes, shops and industry in turn."""
    if grid.profiles:
        return grid
    shapes = tuple(Profile(f"class {k}", 7200, day, day) for k, day in enumerate(DAYS[:, 0]))
    turn = pd.factorize(pd.Index([f"{own.kind} {own.index}" for own in grid.loads]))[0] % len(
        shapes
    )
    loads = (
        replace(own, profile=shapes[k].name) if own.role == "demand" else own
        for own, k in zip(grid.loads, turn, strict=True)
    )
    return replace(grid, loads=tuple(loads), profiles=shapes)
