"""One posterior: the tracker against the batch call, and samples against the error bars."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.tables import Barred, Cell, Row, Table
from gridinv.benchmark.trial import Trial, percent
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals
from gridinv.results.flows import branches_of
from gridinv.simulation import OUTSIDE, make_scenario, solve_outside

_DAY, _LEARNING, _FAULTS, _DRAWS = 96, 48, 4, 1000
_SAME_PU = 0.001


def tables(subject: Subject) -> Iterator[Table]:
    model, day = subject.model(), subject.bulk(_DAY).readings
    rng = np.random.default_rng(subject.options.test_seed)
    count = 1 if subject.options.quick else _FAULTS
    rows: list[Row] = []
    for fault in ("swapped", "flipped", "three times too large"):
        alike = [_alike(model, with_column_fault(model, day, fault, rng)) for _ in range(count)]
        rows.append({"columns": fault, "% alike": Barred(percent(alike), least=95)})
    note = (
        f"{count} days of each fault, at flows picked at random. Alike is the same status and "
        f"voltages within {_SAME_PU} pu, once the tracker has had {_LEARNING} snapshots."
    )
    yield Table(f"The tracker against the batch call: {subject.name}", rows, note)
    note = (
        f"The spread of {_DRAWS} samples about the estimate over the stated one, for each node or "
        "branch and snapshot: the median, and the percentage within 10%."
    )
    yield Table(f"Samples against error bars: {subject.name}", [*_spreads(subject)], note)


def with_column_fault(
    model: Model, readings: pd.DataFrame, fault: str, rng: np.random.Generator
) -> pd.DataFrame:
    flows = [own.name for own in model.params.sensors if own.measurement_type == "p"]
    first, second = rng.choice(flows, 2, replace=False)
    if fault == "swapped":
        return readings.assign(**{first: readings[second], second: readings[first]})
    return readings.assign(**{first: readings[first] * (-1 if fault == "flipped" else 3)})


def _alike(model: Model, readings: pd.DataFrame) -> list[bool]:
    tracker, batch = model.tracker(), model.estimate(readings)
    live = [tracker.update(time, row) for time, row in readings.iterrows()]
    return [
        own.status == status and np.allclose(own.vm_pu, vm, 0, _SAME_PU, equal_nan=True)
        for own, status, vm in zip(live, batch.status, batch.vm_pu.to_numpy(), strict=True)
    ][_LEARNING:]


def _spreads(subject: Subject) -> Iterator[Row]:
    grid, seed = subject.grid, subject.options.test_seed
    days = {"none": subject.bulk(_LEARNING), "transfer": subject.bulk(_LEARNING, "transfer")}
    for change in OUTSIDE:
        truth = solve_outside(
            grid, subject.sensors, make_scenario(grid, _LEARNING, seed=seed), change
        )
        days[change] = subject.read(truth)
    for kind, model in (("exact", subject.model()), ("tolerances", subject.tolerant)):
        for change, day in days.items():
            yield {"grid": kind, "change": change, **_spread(model, day)}


def _spread(model: Model, day: Trial) -> Row:
    result = model.estimate(day.readings)
    vm = np.abs(result.posterior.sample(None, _DRAWS).x[..., model.grid.shown])
    branches = branches_of(model.params)
    x = result.posterior.sample(None, _DRAWS, 0, branches.phasors, branches.by_stamp).x
    p = (x[..., branches.voltage] * x[..., branches.current].conj()).real
    cells: dict[str, Cell] = {}
    for name, ratio in (
        ("voltages", _ratio(vm, result.vm_pu, result.vm_std_pu)),
        ("flows", _ratio(p, result.branch_p_mw, result.branch_p_std_mw)),
    ):
        cells[name] = Barred(float(np.median(ratio)), least=0.9, most=1.1)
        cells[f"{name}: % within"] = percent(abs(ratio - 1) < 0.1)
    return cells


def _ratio(draws: Reals, mean: pd.DataFrame, std: pd.DataFrame) -> Reals:
    spread = np.sqrt(((draws - mean.to_numpy()[:, None]) ** 2).mean(1))
    stated = std.to_numpy()
    known = np.isfinite(spread) & (stated > 1e-3 * np.nanmedian(stated))
    return spread[known] / stated[known]
