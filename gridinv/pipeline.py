"""From a file of readings to a file of estimates, in blocks, at constant memory.

Each block is estimated together with a margin of its neighbours' snapshots, which is then cut
off, so that a frozen meter and smoothing carry over from one block to the next.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from gridinv.errors import listing
from gridinv.io.readings import Loaded, iter_readings, read_profiles
from gridinv.io.results import Layout, Target, by_node, estimates_writer
from gridinv.model.model import Model
from gridinv.model.result import Result
from gridinv.readings.intake import located
from gridinv.readings.profiles import Profiles
from gridinv.readings.record import Readings, joined
from gridinv.readings.times import seconds
from gridinv.readings.wiring import Wiring, usual_step
from gridinv.results.misfit import misfit_notes
from gridinv.summary import RunSummary

__all__ = ["RunSummary", "block_rows", "estimate_blocks", "estimate_file"]

# A block has about this many nodes and sensors times snapshots: some tens of MB of results.
_BLOCK_VALUES = 2**19
_FEWEST_ROWS, _MOST_ROWS = 96, 8192
# Far more than the repeats that show a frozen meter, and than smoothing remembers.
_MARGIN = 96
# Rows up to a meter's last move: enough to show its rounding, and that it is no set point.
_LAST_MOVES = 16
_MOST_REMEMBERED = 4 * _MARGIN


def estimate_file(
    model: Model,
    measurements: str | Path | Sequence[str | Path],
    output: Target | None,
    *,
    smooth: bool = False,
    profiles: str | Path | None = None,
    progress: Callable[[float], None] | None = None,
    each: Callable[[Result], None] | None = None,
    rows: int | None = None,
    **options: Any,
) -> RunSummary:
    """Estimate every snapshot of files and folders. An output file appears whole or not at all.

    Args:
        output: A `.csv` or `.parquet` path, a text stream, or None to write nothing.
        profiles: A file of forecasts or billing data.
        progress: Is called with the share done, from 0 to 1.
        each: Is called with each block's result.
        rows: The snapshots in a block. By default they suit the size of the grid.
        options: Those of `ReadOptions.of`.
    """
    sensors, rows = model.params.sensors, rows or block_rows(model)
    spread = model.params.stats.spread
    blocks = iter_readings(
        measurements, sensors, rows=rows, grid=model.grid, spread=spread, **options
    )
    source = measurements if isinstance(measurements, str | Path) else listing(measurements, 3)
    return estimate_blocks(
        model,
        blocks,
        output,
        str(source),
        smooth=smooth,
        profiles=read_profiles(profiles, model.grid, **options) if profiles else None,
        progress=progress,
        each=each,
    )


def block_rows(model: Model) -> int:
    """How many snapshots to estimate at a time."""
    width = len(model.grid.shown) + len(model.sensors)
    return int(np.clip(_BLOCK_VALUES // width, _FEWEST_ROWS, _MOST_ROWS))


def estimate_blocks(
    model: Model,
    blocks: Iterable[Loaded],
    output: Target | None,
    source: str,
    *,
    smooth: bool = False,
    profiles: Profiles | None = None,
    progress: Callable[[float], None] | None = None,
    each: Callable[[Result], None] | None = None,
    layout: Layout = by_node,
) -> RunSummary:
    """As `estimate_file`, for readings from anywhere. `source` names them in errors."""
    totals, faults, misfit = RunSummary(), _ColumnFaults(), list[str]()
    with ExitStack() as stack:
        write = None if output is None else stack.enter_context(estimates_writer(output, layout))
        for block, readings, own in _with_margins(blocks, model.params.calibration.wiring):
            began = perf_counter()
            with located(source):
                time, estimate = model._estimate(readings, smooth, profiles)
            result = Result(estimate.take(own), time[own])
            totals.seconds += perf_counter() - began
            totals.add(result)
            misfit = misfit or misfit_notes(result.estimate)
            faults.add(block.own.time, estimate.notes)
            if write:
                write(result)
            if each:
                each(result)
            if progress:
                progress(block.done)
    totals.notes = [*misfit, *faults.notes(), *block.notes, *(profiles.notes if profiles else ())]
    return totals


class _ColumnFaults:
    """What each block shows of whole columns, with its times if the other blocks do not show it.

    A remedy for a whole column, such as another unit, would spoil those.
    """

    def __init__(self) -> None:
        self._spans: list[tuple[object, object]] = []
        self._found: dict[str, tuple[str, list[int]]] = {}

    def add(self, times: pd.Index, notes: Iterable[str]) -> None:
        """The next block's times and notes."""
        self._spans.append((times[0], times[-1]))
        for note in notes:
            gist = re.sub(r"(about|which is) [-+\d.,e]+", "", note)  # each quotes its own level
            self._found.setdefault(gist, (note, []))[1].append(len(self._spans) - 1)

    def notes(self) -> list[str]:
        return [
            note if len(at) == len(self._spans) else f"{self._where(at[0], at[-1])} {note}"
            for note, at in self._found.values()
        ]

    def _where(self, first: int, last: int) -> str:
        return (
            f"The following was found between {self._spans[first][0]} and {self._spans[last][1]}, "
            "and not throughout, so apply its remedy only to the rows that need it."
        )


def _with_margins(
    blocks: Iterable[Loaded], wiring: Wiring | None
) -> Iterator[tuple[Loaded, Readings, slice]]:
    """Each block, its rows with those on either side, and where its own lie among them."""
    before: list[Readings] = []
    for block, following in pairwise(chain(blocks, [None])):
        assert block is not None
        margin = min(_MARGIN, max(len(block.own), _FEWEST_ROWS) // 4)
        if wiring and wiring.delay.any() and (at := seconds(block.own.time)) is not None:
            margin += int(np.abs(wiring.delay).max() / (usual_step(at) or np.inf))
        after = [following.own.take(slice(margin))] if following else []
        start = sum(map(len, before))
        whole, stop = joined([*before, block.own, *after]), start + len(block.own)
        yield block, whole.scaled(block.sensors), slice(start, stop)
        before = [_remembered(whole.take(slice(stop)), margin)]


def _remembered(readings: Readings, margin: int) -> Readings:
    """The last `margin` rows and, for a meter that stands still in them, those where it last moved.

    Without these, a meter that is frozen at a round value for a whole block passes for a set point.
    """
    keep, values = np.arange(len(readings)) >= len(readings) - margin, readings.values
    if readings.held is not None:
        values = np.where(readings.held, np.nan, values)
    level = np.fmax.reduce(values[keep], axis=0)
    for k in np.flatnonzero((level == np.fmin.reduce(values[keep], axis=0)) & (level != 0)):
        column = values[:, k]
        keep[np.flatnonzero((column != level[k]) & ~np.isnan(column))[-_LAST_MOVES:]] = True
    return readings.take(np.flatnonzero(keep)[-max(_MOST_REMEMBERED, margin) :])
