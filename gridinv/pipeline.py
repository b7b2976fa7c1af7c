"""From a file of readings to a file of estimates, in blocks, at constant memory.

Each block is estimated together with a margin of its neighbours' snapshots, which is then cut
off, so that a frozen meter and smoothing carry over from one block to the next.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from gridinv.estimator.model import Model
from gridinv.estimator.result import Result
from gridinv.io.readings import Readings, iter_readings
from gridinv.io.results import Target, estimates_writer
from gridinv.io.tables import located
from gridinv.tally import Tally

__all__ = ["Tally", "block_rows", "estimate_blocks", "estimate_file"]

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
    measurements: str | Path,
    output: Target | None,
    *,
    smooth: bool = False,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    progress: Callable[[float], None] | None = None,
    each: Callable[[Result], None] | None = None,
    rows: int | None = None,
) -> Tally:
    """Estimate every snapshot of a file. An output file appears whole or not at all.

    Args:
        output: A `.csv` or `.parquet` path, a text stream, or None to write nothing.
        progress: Is called with the share done, from 0 to 1.
        each: Is called with each block's result.
        rows: The snapshots in a block. By default they suit the size of the grid.
    """
    sensors, rows = model._knowledge.sensors, rows or block_rows(model)
    blocks = iter_readings(
        measurements, sensors, rows=rows, grid=model.grid, dayfirst=dayfirst, decimal=decimal
    )
    return estimate_blocks(
        model, blocks, output, str(measurements), smooth=smooth, progress=progress, each=each
    )


def block_rows(model: Model) -> int:
    """How many snapshots to estimate at a time."""
    width = len(model.grid.shown) + len(model.sensors)
    return int(np.clip(_BLOCK_VALUES // width, _FEWEST_ROWS, _MOST_ROWS))


def estimate_blocks(
    model: Model,
    blocks: Iterable[Readings],
    output: Target | None,
    source: str,
    *,
    smooth: bool = False,
    progress: Callable[[float], None] | None = None,
    each: Callable[[Result], None] | None = None,
) -> Tally:
    """As `estimate_file`, for readings from anywhere. `source` names them in errors."""
    tally = Tally()
    with ExitStack() as stack:
        write = None if output is None else stack.enter_context(estimates_writer(output))
        for block, frame, own in _with_margins(blocks):
            began = perf_counter()
            with located(source):
                time, outcome = model._estimate(frame, smooth)
            result = Result(outcome.take(own), time[own])
            tally.seconds += perf_counter() - began
            tally.add(result)
            tally.note(result.notes)
            if write:
                write(result)
            if each:
                each(result)
            if progress:
                progress(block.done)
    tally.note(block.notes)
    return tally


def _with_margins(blocks: Iterable[Readings]) -> Iterator[tuple[Readings, pd.DataFrame, slice]]:
    """Each block, its rows with those on either side, and where its own lie among them."""
    before: list[pd.DataFrame] = []
    for block, following in pairwise(chain(blocks, [None])):
        assert block is not None
        margin = min(_MARGIN, max(len(block.frame), _FEWEST_ROWS) // 4)
        after = [following.frame.iloc[:margin]] if following else []
        start = sum(map(len, before))
        frame = pd.concat([*before, block.frame, *after])
        yield block, frame, slice(start, start + len(block.frame))
        before = [_remembered(frame.iloc[: start + len(block.frame)], margin)]


def _remembered(frame: pd.DataFrame, margin: int) -> pd.DataFrame:
    """The last `margin` rows and, for a meter that stands still in them, those where it last moved.

    Without these, a meter that is frozen at a round value for a whole block passes for a set point.
    """
    keep = np.arange(len(frame)) >= len(frame) - margin
    recent = frame.to_numpy()[keep]
    level = np.fmax.reduce(recent, axis=0)
    for k in np.flatnonzero((level == np.fmin.reduce(recent, axis=0)) & (level != 0)):
        column = frame.iloc[:, k].to_numpy()
        keep[np.flatnonzero((column != level[k]) & ~np.isnan(column))[-_LAST_MOVES:]] = True
    return frame[keep].iloc[-_MOST_REMEMBERED:]
