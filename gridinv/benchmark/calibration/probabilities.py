"""Whether findings are as often true as they say, on grids with planted faults."""

from collections.abc import Iterator
from itertools import pairwise
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.api import load_sensors
from gridinv.benchmark.bench import Subject
from gridinv.benchmark.calibration.draws import (
    LINE_ERRORS,
    findings,
    history_length,
    seeds,
    trial_of,
    with_line_errors,
)
from gridinv.benchmark.calibration.truth import Planted, judged
from gridinv.benchmark.suburb import simulate, street
from gridinv.benchmark.tables import Row, Table, barred
from gridinv.calibration.findings import SURE
from gridinv.physics.sensors import Sensor
from gridinv.simulation import make_scenario

_DRAWS, _SUBURBS, _WEEK, _HOMES = 12, 6, 7 * 96, 30
_BANDS, _TRUE = (0, 0.6, 0.8, SURE, 1.01), 90
_FAULTS = 3


def tables(subject: Subject) -> Iterator[Table]:
    options, count, found, planted = subject.options, history_length(subject, _WEEK), [], 0
    for seed in seeds(options, _DRAWS):
        true, sensors = with_line_errors(subject.grid, seed), subject.sensors
        readings = trial_of(true, sensors, make_scenario(true, count, seed=seed), seed).readings
        faults = plant_faults(readings, sensors, seed)
        found.append(judged(findings(subject.grid, sensors, readings), subject.grid, true, faults))
        planted += _FAULTS
    note = (
        f"{len(found)} histories of {count:,} quarter-hours. {LINE_ERRORS} Each has {_FAULTS} "
        "faulty sensors besides: a sign, a gain or a clock."
    )
    yield _table(subject.name, found, planted, note)

    found, planted = [], 0
    for draw, seed in enumerate(seeds(options, _SUBURBS)):
        suburb = simulate(street(_HOMES, seed), seed, days=(2, 7, 21)[draw % 3])
        with TemporaryDirectory() as folder:
            true, filed = map(load_grid, suburb.write_grids(folder))
        readings, sensors = suburb.history.copy(), load_sensors(suburb.sensors, filed)
        faults = {*plant_faults(readings, sensors, seed)}
        faults |= {("phase", own) for own in suburb.errors.query("kind == 'phase'").element}
        faults |= {("generation", own) for own in suburb.solar_kw.index[suburb.solar_kw > 0]}
        found.append(judged(findings(filed, sensors, readings), filed, true, faults))
        planted += len(faults)
    note = (
        f"{len(found)} misfiled suburbs of {_HOMES} homes, with two days to three weeks of "
        f"history, and {_FAULTS} faulty sensors each."
    )
    yield _table("suburbs", found, planted, note)


def plant_faults(readings: pd.DataFrame, sensors: tuple[Sensor, ...], seed: int) -> Planted:
    """Change some columns, each by a fault whose size runs from slight to gross."""
    rng, planted = np.random.default_rng(seed), set()
    own = [s for s in sensors if s.quantity.is_voltmeter or s.quantity.is_power]
    for k in rng.permutation(len(own))[:_FAULTS]:
        name, voltmeter = own[k].name, own[k].quantity.is_voltmeter
        kind = str(rng.choice(["gain", "clock", "sign"][: 3 - voltmeter]))
        size = rng.choice([-1, 1]) * (0.006 if voltmeter else 0.05) * 10 ** rng.random()
        if kind == "clock":
            readings[name] = readings[name].shift(int(rng.choice([-4, -2, 1, 2])))
        else:
            readings[name] *= -1 if kind == "sign" else np.exp(size)
        planted.add((kind, name))
    return planted


def _table(name: str, each: list[pd.DataFrame], planted: int, note: str) -> Table:
    found, rows = pd.concat(each, ignore_index=True), list[Row]()
    for low, high in pairwise(_BANDS):
        own = found[found.probability.between(low, high, inclusive="left")]
        rows.append(
            {
                "stated probability": f"{low:.0%} to {min(high, 1):.0%}",
                "findings": len(own),
                "their mean, %": 100 * own.probability.mean(),
                "true, %": barred(100 * own.true.mean(), least=_TRUE if low == SURE else None),
            }
        )
    sure = found[found.true & (found.probability >= SURE)]
    others = (~sure.kind.isin(["resistance", "reactance"])).sum()
    note += (
        f" Of {planted} planted faults other than impedances, {others} are found at {SURE:.0%}. "
        "An impedance's finding is true if it is off by 10% or more, in the direction found."
    )
    return Table(f"Stated probability against the share that is true: {name}", rows, note)
