"""`gridinv fleet` on a region of suburbs: from one export to the ranked page."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd

from gridinv.benchmark.bench import Bench, Options
from gridinv.benchmark.parts.process import Cost, run_gridinv
from gridinv.benchmark.suburb import LIMITS_V
from gridinv.benchmark.suburb.region import write_region
from gridinv.benchmark.tables import Barred, Row, Table, barred, measured
from gridinv.fleet.manifest import SUMMARY, Settings
from gridinv.fleet.region import Region

_NETWORKS, _HOMES, _DAYS = 100, (50, 150), 21
_QUICK_NETWORKS, _QUICK_HOMES, _SHORT_DAYS = 2, (8, 12), 3
_WORKERS, _NOMINAL_V, _TIMES = 2, 240, 10
_MINUTES, _GIGABYTES = 30, 1.5


@dataclass(frozen=True)
class Suburbs:
    options: Options

    @property
    def count(self) -> int:
        return self.options.networks or (_QUICK_NETWORKS if self.options.quick else _NETWORKS)

    @property
    def name(self) -> str:
        return f"{self.count} suburbs"

    def write(self, folder: Path, count: int, days: int) -> pd.DataFrame:
        """Their sizes are spread evenly, so that a few cost as much each as many do."""
        least, most = _QUICK_HOMES if self.options.quick else _HOMES
        homes = least + (most - least) * (np.arange(count) + 0.5) / count
        sizes = np.random.default_rng(self.options.test_seed).permutation(homes.round())
        days = max(days // 7, _SHORT_DAYS) if self.options.quick else days
        return write_region(
            folder, sizes.astype(int).tolist(), days=days, seed=self.options.test_seed
        )


def subjects(bench: Bench) -> list[Suburbs]:
    return [Suburbs(bench.options)]


def tables(suburbs: Suburbs) -> Iterator[Table]:
    count = suburbs.count
    with TemporaryDirectory() as name:
        folder = Path(name)
        truth = suburbs.write(folder, count, _DAYS)
        megabytes, split = (folder / "export.csv").stat().st_size / 1e6, _split_seconds(folder)
        first = _run(folder)
        found = pd.read_csv(folder / "out" / SUMMARY, index_col="name").loc[truth.index]
        written = sum(path.stat().st_size for path in (folder / "out").rglob("*.*")) / 1e6
        again = _run(folder)
    whole = count == _NETWORKS and not suburbs.options.quick
    rest = max(first.cpu_seconds - again.cpu_seconds, 0)
    scaled = (again.cpu_seconds + rest * _NETWORKS / count) / _WORKERS / 60
    rows = [
        measured("customers", int(truth["customers"].sum())),
        measured("the export, MB", megabytes),
        measured("minutes", barred(first.seconds / 60, most=_MINUTES if whole else None)),
        measured("minutes of CPU, in all processes", first.cpu_seconds / 60),
        measured("the largest process, GB", Barred(first.gigabytes, most=_GIGABYTES)),
        measured("splitting the export, s of CPU", split),
        measured("written, MB", written),
        measured("a second run with nothing to do, s of CPU", again.cpu_seconds),
    ]
    if not whole:
        rows.append(measured(f"scaled to {_NETWORKS} on two idle cores, minutes", scaled))
    note = f"{_WORKERS} workers. Every other suburb has a misfiled grid, and the rest have none."
    yield Table(f"The whole job: {suburbs.name}", rows, note)
    groups = (_answers(str(grid), own, found.loc[own.index]) for grid, own in truth.groupby("grid"))
    yield Table("The ranking's figures against the truth", list(groups))


def _answers(grid: str, truth: pd.DataFrame, found: pd.DataFrame) -> Row:
    low, high = LIMITS_V
    beyond = [
        int(((own.lowest_v < low) | (own.highest_v > high)).sum()) for own in truth.itertuples()
    ]
    return {
        "grid": grid,
        "networks": len(truth),
        "customers over a limit": sum(beyond),
        "known": found["over_limit"].sum(),
        "cannot tell": found["maybe_over"].sum(),
        "networks with more known than true": Barred((found["over_limit"] > beyond).sum(), most=0),
        "wrong phases": truth["wrong_phase"].sum(),
        "found": found["wrong_phase"].sum(),
        "solar systems": truth["solar"].sum(),
        "found unlisted": found["unlisted_solar"].sum(),
    }


def growth(suburbs: Suburbs) -> Iterator[Table]:
    """Ten times the networks, with a short history; and ten times the history, on two."""
    few, rows = max(suburbs.count // _TIMES, _WORKERS), list[Row]()
    for what, sizes in (
        ("networks", [(few, _SHORT_DAYS), (_TIMES * few, _SHORT_DAYS)]),
        ("history", [(_WORKERS, _DAYS), (_WORKERS, _TIMES * _DAYS)]),
    ):
        costs = []
        for count, length in sizes:
            with TemporaryDirectory() as name:
                truth = suburbs.write(Path(name), count, length)
                costs.append(cost := _run(Path(name)))
            job = f"{count} suburbs of {truth['days'].iloc[0]} days"
            rows.append({"job": job, "s of CPU": cost.cpu_seconds, "GB": cost.gigabytes})
        small, large = costs
        rows.append(
            {
                "job": f"{_TIMES} times the {what}, over the smaller",
                "s of CPU": Barred(large.cpu_seconds / small.cpu_seconds, most=_TIMES),
                "GB": Barred(large.gigabytes / small.gigabytes, most=_TIMES),
            }
        )
    yield Table("How a fleet's cost grows", rows, "GB is of the largest process.")


def _split_seconds(folder: Path) -> float:
    with TemporaryDirectory() as name:
        began, settings = process_time(), Settings(nominal_v=_NOMINAL_V)
        region = Region(
            folder / "export.csv", folder / "meters.csv", None, [], Path(name), settings
        )
        region.split(lambda _: None)
        return process_time() - began


def _run(folder: Path) -> Cost:
    """A network with an error fails the run."""
    files = {"--export": "export.csv", "--meters": "meters.csv", "--grids": "grids", "-o": "out"}
    words = [word for option, name in files.items() for word in (option, str(folder / name))]
    words += ["--nominal", f"{_NOMINAL_V}V", "--limits", *(f"{volts}V" for volts in LIMITS_V)]
    return run_gridinv(folder, "fleet", *words, "--workers", str(_WORKERS), threads=1)
