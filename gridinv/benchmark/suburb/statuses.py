"""Statuses in a suburb with a right file and no history: new loads, and readings that are false."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from gridinv.api import train
from gridinv.benchmark.suburb.loads import CHARGER_KW
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Table
from gridinv.benchmark.trial import percent
from gridinv.model.model import Model

_DAYS, _HALF_HOURS_FALSE = 4, 8


def tables(network: Network) -> Iterator[Table]:
    options, homes = network.options, len(network.street.homes)
    days = 1 if options.quick else _DAYS
    suburb = network.simulate(days=days, further_days=days, chargers=homes // 8)
    rows: list[Row] = []
    with TemporaryDirectory() as folder:
        path = suburb.write_grids(folder)[0]
        for method in ("ciirl", "wls"):
            model = train(path, suburb.sensors, method=method, seed=options.seed, device="cpu")
            usual, charging = (
                Barred(percent(model.estimate(own).status != "ok"), most=2)
                for own in (suburb.history, suburb.further)
            )
            once, lasting = (
                Barred(_named(model, suburb.history, span, options.test_seed), least=90)
                for span in (1, _HALF_HOURS_FALSE)
            )
            rows.append(
                {
                    "method": method,
                    "ordinary days: % not ok": usual,
                    "new chargers: % not ok": charging,
                    "false once: % named": once,
                    "false for 4 h: % named": lasting,
                }
            )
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
