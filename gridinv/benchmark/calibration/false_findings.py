"""Whether a history from a right grid with sound meters is found at fault."""

from collections.abc import Iterator
from math import floor
from tempfile import TemporaryDirectory

import pandas as pd

from gridinv.adapters.cases import load_grid
from gridinv.api import load_sensors
from gridinv.benchmark.bench import Bench, Subject
from gridinv.benchmark.calibration.draws import findings, history_length, seeds, trial_of
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.suburb.subjects import subjects as suburbs
from gridinv.benchmark.tables import Barred, Table, measured
from gridinv.calibration.findings import SURE
from gridinv.errors import listing
from gridinv.simulation import make_scenario

_RUNS, _MAY_FAIL = 20, 0.05
_DAYS = (2, 7, 30, 2, 365)


def subjects(bench: Bench) -> list[Subject | Network]:
    """With no `--grid`, the smallest built-in case and the suburbs too."""
    return [*bench.grids_and("ieee8"), *(suburbs(bench) if bench.is_default else ())]


def tables(subject: Subject | Network) -> Iterator[Table]:
    run = _of_suburb if isinstance(subject, Network) else _of_feeder
    found = [
        run(subject, _DAYS[k % len(_DAYS)], seed)  # type: ignore[arg-type]
        for k, seed in enumerate(seeds(subject.options, _RUNS))
    ]
    sure = [table[table.probability >= SURE] for table in found]
    clean, least = sum(table.empty for table in sure), len(found) - floor(_MAY_FAIL * len(found))
    rows = [
        measured("runs", len(found)),
        measured(f"with no finding at {SURE:.0%}", Barred(clean, least=least)),
        measured("with none listed at all", sum(table.empty for table in found)),
        measured(
            "highest probability, %", 100 * max(p for t in found for p in (0, *t.probability))
        ),
    ]
    note = (
        "Each run has other loads and noise, two days to a year of history, and the usual "
        "tolerances. Solar that is there and is not listed does not count."
    )
    if wrong := [f"the {row.kind} of {row.element}" for t in sure for row in t.itertuples()]:
        note += f" Found at fault: {listing(wrong)}."
    yield Table(f"False findings: {subject.name}", rows, note)


def _of_feeder(subject: Subject, days: int, seed: int) -> pd.DataFrame:
    grid, count = subject.grid, history_length(subject, 96 * days)
    past = trial_of(grid, subject.sensors, make_scenario(grid, count, seed=seed), seed)
    return findings(grid, subject.sensors, past.readings)


def _of_suburb(network: Network, days: int, seed: int) -> pd.DataFrame:
    suburb = network.simulate(seed % 100, days=max(network.options.size(days), 2))
    with TemporaryDirectory() as folder:
        grid = load_grid(suburb.write_grids(folder)[0])
    found = findings(grid, load_sensors(suburb.sensors, grid), suburb.history)
    return found[(found.kind != "generation") | (found.element.map(suburb.solar_kw) == 0)]
