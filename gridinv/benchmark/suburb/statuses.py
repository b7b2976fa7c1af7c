"""Statuses in a suburb with a right file and no history: new loads, and readings that are false."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.api import train
from gridinv.benchmark.suburb.loads import CHARGER_KW
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Table, measured
from gridinv.benchmark.trial import percent
from gridinv.model.model import Model

_DAYS, _HALF_HOURS_FALSE = 2, 8


def tables(network: Network) -> Iterator[Table]:
    options, homes = network.options, len(network.street.homes)
    days = 1 if options.quick else _DAYS
    suburb = network.simulate(days=days, further_days=days, chargers=homes // 8)
    with TemporaryDirectory() as folder:
        model = train(
            suburb.write_grids(folder)[0], suburb.sensors, seed=options.seed, device="cpu"
        )
    rows: list[Row] = []
    for what, readings in ("ordinary days", suburb.history), ("new chargers", suburb.further):
        not_ok = percent(model.estimate(readings).status != "ok")
        rows.append(measured(f"{what}: % not ok", Barred(not_ok, most=2)))
    for what, span in ("false once", 1), ("false for four hours", _HALF_HOURS_FALSE):
        named = _named(model, suburb.history, span, options.test_seed)
        rows.append(measured(f"{what}: % named", Barred(named, least=90)))
    note = (
        f"{homes} homes, an eighth of which get a charger. A false reading is {CHARGER_KW:g} kW "
        "too high, at a home picked at random, and every snapshot has one."
    )
    yield Table(f"Statuses with no history: {network.name}", rows, note)


def _named(model: Model, readings: pd.DataFrame, span: int, seed: int) -> float:
    """The percentage of false readings that are rejected, if each lasts `span` snapshots."""
    power = np.flatnonzero(readings.columns.str.startswith("p_"))
    values, rows = readings.to_numpy(copy=True), np.arange(len(readings))
    columns = np.random.default_rng(seed).choice(power, len(rows))[rows // span]
    values[rows, columns] += CHARGER_KW
    rejected = model.estimate(pd.DataFrame(values, readings.index, readings.columns)).rejected
    false = pd.MultiIndex.from_arrays([readings.index, readings.columns[columns]])
    named = false.isin(pd.MultiIndex.from_frame(rejected[["time", "sensor"]]))
    return percent(named[~np.isnan(values[rows, columns])])
