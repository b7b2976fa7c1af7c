"""A suburb's weeks with their gaps, as a user first meets them. Times are CPU's, on one thread."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

from gridinv.api import train
from gridinv.benchmark.peers.race import PGM, TOLERANCES_PU
from gridinv.benchmark.suburb import Suburb
from gridinv.benchmark.suburb.subjects import Network
from gridinv.benchmark.tables import Barred, Row, Skipped, Table, barred
from gridinv.engines.hardware import one_thread
from gridinv.model.model import Model
from gridinv.physics.arrays import Reals

T = TypeVar("T")

_LONGER, _PROBE = 10, 48
_FIRST_ESTIMATE = """
import sys, time, pandas, gridinv
from gridinv.engines.hardware import one_thread
model, readings = gridinv.load_model(sys.argv[1], device="cpu"), pandas.read_parquet(sys.argv[2])
with one_thread():
    start = time.process_time()
    result = model.estimate(readings)
    result.vm_pu, result.va_degree, result.vm_std_pu, result.va_std_degree, result.status
    print(time.process_time() - start, (result.status != "ok").mean())
"""


def tables(network: Network) -> Iterator[Table]:
    suburb = network.simulate()
    replay = suburb.replay_seconds()

    def row(what: str, seconds: float, times: int = 1, most: float | None = None) -> Row:
        return {"what": what, "s": seconds, "replays": barred(seconds / replay / times, most=most)}

    with TemporaryDirectory() as name:
        folder = Path(name)
        grid = suburb.write_grids(folder)[0]
        training, model = _cpu_time(lambda: train(grid, suburb.sensors, device="cpu"))
        model.save(folder / "model")
        rows = [row("a replay in OpenDSS", replay), row("training", training, most=4)]
        longer = network.simulate(days=_LONGER * suburb.days)
        for what, own, times in (
            ("first estimate", suburb, 1),
            ("of ten times as many", longer, 10),
        ):
            seconds, not_ok = _first_estimate(folder, own)
            rows.append({**row(what, seconds, times, most=3), "not ok, %": 100 * not_ok})
    note = (
        f"{len(suburb.homes)} homes, and {len(suburb.history):,} half-hours with gaps. Training "
        "has no history. Each first estimate is in a new process, and leaves out its imports."
    )
    yield Table(f"First calls: {network.name}", rows, note)
    yield _race(network.name, longer, model)


def _cpu_time(job: Callable[[], T]) -> tuple[float, T]:
    with one_thread():
        start = time.process_time()
        answer = job()
        return time.process_time() - start, answer


def _first_estimate(folder: Path, suburb: Suburb) -> tuple[float, float]:
    """Its seconds, and the share of the snapshots that are not `ok`."""
    suburb.history.to_parquet(folder / "readings")
    command = [sys.executable, "-c", _FIRST_ESTIMATE, folder / "model", folder / "readings"]
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True)
    seconds, not_ok = map(float, done.stdout.split())
    return seconds, not_ok


def _race(name: str, suburb: Suburb, model: Model) -> Table:
    """Each is warm, and is timed on the same snapshots."""
    try:
        from gridinv.benchmark.peers.street import StreetModel
    except ModuleNotFoundError as error:
        raise Skipped(f"{PGM} is not installed. Install gridinv[benchmark].") from error

    peer, readings, count = StreetModel(suburb), suburb.history, len(suburb.history)

    def row(who: str, seconds: float, vm_pu: Reals) -> Row:
        error = vm_pu - suburb.vm_pu.to_numpy()[: len(vm_pu)]
        return {
            "estimator": who,
            "µs a snapshot": 1e6 * seconds / len(vm_pu),
            "error at the homes, 1e-4 pu": 1e4 * float(np.sqrt(np.nanmean(error**2))),
        }

    model.estimate(readings)
    ours, result = _cpu_time(lambda: model.estimate(readings))
    settings = [(method, tolerance) for method in peer.methods for tolerance in TOLERANCES_PU]
    best = min(settings, key=lambda own: _cpu_time(peer.prepare(min(_PROBE, count), *own))[0])
    theirs, answer = _cpu_time(peer.prepare(count, *best))
    rows = [
        row("gridinv", ours, result.load_vm_pu[suburb.homes].to_numpy()),
        row(f"{PGM}, {best[0]}, tolerance {best[1]:g}", theirs, peer.voltages(answer)),
    ]
    rows[1] = {**rows[1], "× gridinv's time": Barred(theirs / ours, least=5)}
    note = (
        f"{count:,} half-hours with gaps. {PGM} takes no voltmeter on one phase, so it has one on "
        "the transformer's three phases in place of the homes'. It gives no error bars."
    )
    return Table(f"Three phases: {name}", rows, note)
