"""DipDNN on its own: its round trip, its inverse, and the comparison with other networks."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.networks import compare_networks
from gridinv.benchmark.networks.task import Task
from gridinv.benchmark.tables import Barred, Row, Table
from gridinv.benchmark.variants import Pipeline, voltages
from gridinv.decoder.inverse import Inverse, train_inverses

_COLUMNS = {
    "method": "method",
    "parameters": "parameters",
    "forward_error_pu": "forward, pu",
    "vm_error_pu": "inverse, pu",
    "va_error_degree": "inverse, °",
    "heavy_vm_error_pu": "heavy load, pu",
    "solar_vm_error_pu": "solar, pu",
    "bound": "certified bound",
    "training_s": "training, s",
    "network_us": "network, µs",
    "inference_us": "inverse, µs",
}
_JUDGED = ("forward, pu", "inverse, pu", "inverse, °", "heavy load, pu", "solar, pu", "network, µs")
_QUICK_STEPS = 30


def tables(subject: Subject) -> Iterator[Table]:
    task, options = Task(subject.grid), subject.options
    (ordinary,) = train_inverses(
        [task.network],
        [task.training],
        [task.validation],
        seed=options.seed,
        device=options.device,
        steps=_QUICK_STEPS if options.quick else None,
    )
    inverses = {
        "the method ciirl's: every regime, taps moving": Pipeline(subject.model("ciirl")).inverses[
            0
        ],
        "the method dipdnn's: every regime": Pipeline(subject.model("dipdnn")).inverses[0],
        "trained on ordinary days alone": ordinary,
    }
    linear = task.errors(task.linear(), task.test)[0]
    rows = [{"inverse": name, **_score(task, one, linear)} for name, one in inverses.items()]
    rows.append({"inverse": "best linear: least squares on ordinary days", "error, pu": linear})
    note = (
        f"The error is in magnitude, on {len(task.test.y):,} noise-free snapshots of ordinary days "
        "with the normal switches and taps. No physics step follows."
    )
    yield Table(f"DipDNN's inverse alone: {subject.grid.name}", rows, note)


def _score(task: Task, inverse: Inverse, linear: float) -> Row:
    def polar(y: torch.Tensor) -> torch.Tensor:
        v = voltages(inverse(y), len(task.network.grid.shown))
        return torch.from_numpy(np.hstack([np.abs(v), np.angle(v)]))

    def round_trip(dtype: torch.dtype) -> float:
        network = copy.deepcopy(inverse.network).to(dtype)
        x = ((torch.from_numpy(task.test.y) - inverse.centre) @ inverse.into).to(dtype)
        return float((network.prepared_inverse(dtype)(network(x)) - x).abs().max())

    error = task.errors(polar, task.test)[0]
    return {
        "layers": inverse.network.depth,
        "error, pu": Barred(error, most=1e-4),
        "× best linear": Barred(error / linear, most=0.5),
        "round trip, float64": Barred(round_trip(torch.float64), most=1e-9),
        "round trip, float32": Barred(round_trip(torch.float32), most=1e-4),
        "certified bound": inverse.bound,
    }


def comparison(subject: Subject) -> Iterator[Table]:
    brief = {"seeds": 1, "steps": _QUICK_STEPS} if subject.options.quick else {}
    found = compare_networks(subject.grid, progress=None, **brief)
    rows = [{column: row[key] for key, column in _COLUMNS.items()} for row in found]
    note = ""
    for column in _JUDGED:
        best = min(
            (r for r in rows if r[column] is not None), key=lambda r: r[column], default=None
        )
        if best and not best["method"].startswith("DipDNN"):
            note += f" DipDNN loses to {best['method']} in “{column}”."
    yield Table(f"DipDNN against other networks: {subject.grid.name}", rows, note)
    trips = [
        {"method": row["method"]}
        | {
            f"float{bits}, {trip['depth']} layers": trip[f"round_trip_float{bits}"]
            for bits in (32, 64)
            for trip in row["round_trip_by_depth"]
        }
        for row in found
        if row["round_trip_by_depth"]
    ]
    yield Table(f"Round-trip error against depth: {subject.grid.name}", trips)
