"""Train each method on the same task with the same budget, and tabulate the results."""

import copy
import math
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from gridinv.benchmark.networks.rivals import Autoencoder, IResNet, Nice, Plain, Rival
from gridinv.benchmark.networks.task import Task, Voltages, least_squares
from gridinv.decoder.inverse import SMALL_GRID
from gridinv.dipdnn import DipDNN, fit
from gridinv.dipdnn.training import REGULARISATION, Map, Pairs
from gridinv.physics.grid import Grid
from gridinv.simulation.streams import whole_number

# Some thirty trainings of this length take about three minutes on a grid of a hundred buses.
_STEPS = 600
# The search starts with the middle three, and goes on outwards while the outermost is the best.
_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_ROUND_TRIP_DEPTHS = (3, 6, 12, 24)
# The share of the steps that the networks in the table of round trips are trained for.
_ROUND_TRIP_TRAINING = 0.1
_TIMINGS = 5

Model = DipDNN | Rival
Method = Callable[[Pairs, int, int, float, int], Model]
"""Trains a network, given the pairs, its depth, the steps, the learning rate and a seed."""
Row = dict[str, Any]


def _dipdnn(penalty: float, pairs: Pairs, depth: int, steps: int, rate: float, seed: int) -> Model:
    network, weights = DipDNN(pairs.x.shape[-1], depth, seed=seed), pairs.weights[0]
    options: Row = {"steps": steps, "rate": rate, "seed": seed, "regularisation": penalty}
    fit(network, pairs.x, pairs.y, weights=weights, **options)
    return network


def _rival(
    kind: type[Rival], pairs: Pairs, depth: int, steps: int, rate: float, seed: int
) -> Model:
    network = kind(pairs.x.shape[-1], depth, torch.Generator().manual_seed(seed))
    network.fit(pairs, steps=steps, rate=rate, seed=seed)
    return network


_METHODS: dict[str, Method] = {
    "DipDNN": partial(_dipdnn, REGULARISATION),
    "DipDNN, no regulariser": partial(_dipdnn, 0.0),
    "NICE": partial(_rival, Nice),
    "i-ResNet": partial(_rival, IResNet),
    "autoencoder": partial(_rival, Autoencoder),
    "plain network": partial(_rival, Plain),
}


@dataclass(frozen=True)
class _Trained:
    model: Model
    voltages: Voltages
    seconds: float


def compare_networks(
    grid: Grid,
    *,
    seeds: int = 3,
    steps: int = _STEPS,
    progress: Callable[[float], None] | None = None,
) -> list[Row]:
    """Compare the ways to learn the inverse of the power flow of `grid`, on the CPU.

    Every network gets the same preconditioner, depth, batches and steps, and the learning rate
    that does best on validation with the first seed. Errors are root-mean-square, on test data.

    Returns:
        A row for each method, ready for JSON. A figure is the mean over the seeds, or None where
        it does not apply or is not finite.

        method, depth, parameters, rate: What was trained.
        forward_error_pu: Of f, in the top modes.
        vm_error_pu, va_error_degree: Of the inverse. `vm_error_by_seed_pu` lists each seed's.
        heavy_vm_error_pu, solar_vm_error_pu: Of the inverse, outside the training range.
        round_trip_float32, round_trip_float64: The largest entry of f⁻¹(f(x)) − x.
        round_trip_by_depth: `depth` and those two figures, for briefly trained networks.
        bound: The certified bi-Lipschitz bound.
        training_s: The wall time of one training.
        inference_us, network_us: The wall time a snapshot, in a batch: from the inputs to the
            voltages, and in the network alone.
    """
    seeds, steps = whole_number("seeds", seeds, 1), whole_number("steps", steps, 1)
    task, depth = Task(grid), 3 if len(grid.shown) <= SMALL_GRID else 8
    rows = []
    for name, method in _METHODS.items():
        rows.append({"method": name, **_study(task, method, depth, steps, seeds)})
        if progress:
            progress(len(rows) / len(_METHODS))
    return [*rows, dict.fromkeys(rows[0]) | _linear_row(task)]


def _study(task: Task, method: Method, depth: int, steps: int, seeds: int) -> Row:
    def train(rate: float, seed: int) -> _Trained:
        start = time.perf_counter()
        model = method(task.pairs, depth, steps, rate, seed).requires_grad_(False)
        seconds = time.perf_counter() - start
        return _Trained(model, task.learned(_inverse(model, torch.float32)), seconds)

    rate, first = _best_rate(task, partial(train, seed=0))
    scores = [_score(task, run) for run in (first, *(train(rate, k) for k in range(1, seeds)))]
    brief = math.ceil(_ROUND_TRIP_TRAINING * steps)
    return {
        "depth": depth,
        "parameters": sum(weights.numel() for weights in first.model.parameters()),
        "rate": rate,
        **{key: _mean([score[key] for score in scores]) for key in scores[0]},
        "vm_error_by_seed_pu": [score["vm_error_pu"] for score in scores],
        "round_trip_by_depth": [
            {"depth": layers, **_round_trips(task, method(task.pairs, layers, brief, rate, 0))}
            for layers in (_ROUND_TRIP_DEPTHS if _two_way(first.model) else ())
        ],
    }


def _best_rate(task: Task, train: Callable[[float], _Trained]) -> tuple[float, _Trained]:
    runs: dict[int, _Trained] = {}
    errors: dict[int, float] = {}
    best = len(_RATES) // 2
    while untried := [k for k in range(len(_RATES)) if abs(k - best) <= 1 and k not in runs]:
        for k in untried:
            runs[k] = train(_RATES[k])
            errors[k] = np.nan_to_num(task.errors(runs[k].voltages, task.validation)[0], nan=np.inf)
        best = min(errors, key=errors.__getitem__)
    return _RATES[best], runs[best]


def _score(task: Task, run: _Trained) -> Row:
    return {
        "forward_error_pu": _finite(task.forward_error(run.model)) if _two_way(run.model) else None,
        **_inverse_score(task, run.voltages),
        **_round_trips(task, run.model),
        "bound": _finite(run.model.bound()),
        "training_s": run.seconds,
        "network_us": _microseconds(_inverse(run.model, torch.float32), task.pairs.y[0]),
    }


def _linear_row(task: Task) -> Row:
    start = time.perf_counter()
    voltages = task.linear()
    seconds = time.perf_counter() - start
    score = _inverse_score(task, voltages)
    return {
        "method": "linear inverse",
        "forward_error_pu": task.forward_error(least_squares(task.pairs.x[0], task.pairs.y[0])),
        **score,
        "training_s": seconds,
        "vm_error_by_seed_pu": [score["vm_error_pu"]],
        "round_trip_by_depth": [],
    }


def _inverse_score(task: Task, voltages: Voltages) -> Row:
    vm, va = task.errors(voltages, task.test)
    outside = {name: task.errors(voltages, flow)[0] for name, flow in task.outside.items()}
    return {
        "vm_error_pu": _finite(vm),
        "va_error_degree": _finite(va),
        "heavy_vm_error_pu": _finite(outside.get("heavy")),
        "solar_vm_error_pu": _finite(outside.get("solar")),
        "inference_us": _microseconds(voltages, torch.tensor(task.test.y)),
    }


def _microseconds(function: Map, rows: torch.Tensor) -> float:
    return 1e6 * min(timeit.repeat(lambda: function(rows), number=1, repeat=_TIMINGS)) / len(rows)


def _round_trips(task: Task, model: Model) -> Row:
    def error(dtype: torch.dtype) -> float | None:
        if not _two_way(model):
            return None
        cast = copy.deepcopy(model).to(dtype).requires_grad_(False)
        x = task.modes.pairs(task.test)[0].to(dtype)
        return _finite(float((_inverse(cast, dtype)(cast(x)) - x).abs().max()))

    return {"round_trip_float32": error(torch.float32), "round_trip_float64": error(torch.float64)}


def _inverse(model: Model, dtype: torch.dtype) -> Map:
    return model.prepared_inverse(dtype) if isinstance(model, DipDNN) else model.inverse


def _two_way(model: Model) -> bool:
    return isinstance(model, DipDNN) or model.two_way


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _mean(values: list[Any]) -> float | None:
    return None if None in values else float(np.mean(values))
