"""Tensors in and tensors out: the estimator with no pandas and no copying between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.tables import Row, Table, barred
from gridinv.benchmark.timing import REPEATS, timed
from gridinv.benchmark.trial import Trial
from gridinv.inference.statuses import STATUS_CODES
from gridinv.model.module import EstimatorModule, Voltages

# On a GPU, batches of about these many snapshots times columns follow the year.
_GPU_VALUES = (2**27, 2**29)
# A value is given this many bytes of the card's free memory, about twice what it takes.
_BYTES_A_VALUE = 128
_MILLIONS = 20


def table(subject: Subject, year: Trial) -> Table:
    model, device = subject.model(), subject.options.device
    readings = torch.tensor(year.values, dtype=torch.float32, device=device)
    readings /= readings.new_tensor([sensor.scale for sensor in subject.sensors])
    counts, on_gpu = [len(readings)], device.type == "cuda"
    if on_gpu:
        most = torch.cuda.mem_get_info(device)[0] // _BYTES_A_VALUE
        width = max(len(subject.grid.shown), len(subject.sensors))
        counts += [subject.options.size(min(values, most) // width) for values in _GPU_VALUES]
    judged = on_gpu and len(subject.sensors) <= len(subject.grid.shown) and not subject.unbalanced
    rows: list[Row] = []
    for wait in (True, False) if on_gpu else (True,):
        module = model.module(wait=wait)
        module(readings)  # the first call compiles
        for count in counts:
            batch = readings[torch.arange(count, device=device) % len(readings)]
            bar = _MILLIONS if judged and count == counts[-1] else None
            rows.append({"wait": str(wait), **_row(module, batch, wait, year, bar)})
    where = torch.cuda.get_device_name(device) if on_gpu else "the processor"
    note = (
        f"The median of {REPEATS} repeats, from readings to voltages, error bars and status, all "
        "on the device. A longer batch is the same year over and over."
    )
    if on_gpu:
        note += " Without wait, torch is set to raise an error at any synchronisation."
    return Table(f"Tensors on {where}: {subject.name}", rows, note)


def _row(module: EstimatorModule, batch: Tensor, wait: bool, year: Trial, bar: int | None) -> Row:
    time = timed(partial(_run, module, batch, wait))
    first = Voltages(*(part[: len(year.values)] for part in time.answer))
    return {
        "snapshots": len(batch),
        "ms": 1e3 * time.median,
        "spread, %": time.spread_percent,
        "millions a second": barred(len(batch) / time.median / 1e6, bar),
        **year.errors(*(part.numpy(force=True) for part in first[:2])).cells("error, "),
        "ok, %": 100 * float((first.status_code == STATUS_CODES["ok"]).float().mean()),
    }


def _run(module: EstimatorModule, batch: Tensor, wait: bool) -> Voltages:
    with torch.inference_mode(), _synchronising(wait):
        voltages = module(batch)
    if batch.is_cuda:
        torch.cuda.synchronize(batch.device)
    return voltages


@contextmanager
def _synchronising(allowed: bool) -> Iterator[None]:
    if allowed:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
