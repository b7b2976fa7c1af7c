"""Tracing a function, and running its tape over the rows of tables."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_char
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gridinv.lanes import operations  # noqa: F401  (it fills the table of operations)
from gridinv.lanes.machine import FEW_LANES, LANES, machine
from gridinv.lanes.symbols import Symbol
from gridinv.lanes.tape import Tape, TooLongError

# Starting a thread pays once it has this many words of tape to run.
_WORDS_A_THREAD = 400_000
# A tape may hold this many values, and so many more for each column of its result.
_MOST_VALUES, _MOST_VALUES_A_COLUMN = 100_000, 60


def compile_rows(
    function: Callable[..., Any], widths: Sequence[int], width: int
) -> "Compiled | None":
    """The compiled function, unless its tape would be too long to pay."""
    try:
        return Compiled(function, widths, _MOST_VALUES + _MOST_VALUES_A_COLUMN * width)
    except TooLongError:
        return None


class Compiled:
    """`function`, which maps tables (samples, widths[k]) to one table, row by row."""

    def __init__(
        self, function: Callable[..., Any], widths: Sequence[int], most_values: float = inf
    ) -> None:
        tape = Tape(most_values)
        result = function(*(Symbol(tape, tape.load(k, n)[None]) for k, n in enumerate(widths)))
        tape.store(len(widths), result.values)
        self.width = result.shape[1]
        self._widths = (*widths, self.width)
        self._program = tape.finish()
        self._words = _address(self._program.words)

    def __call__(self, tables: Sequence[tuple[Tensor, np.ndarray]]) -> None:
        """Run on the inputs and then the output, each with the numbers of its rows to visit.

        The numbers are not checked: they must lie within the table.
        """
        count, places = tables[0][1].shape[0], []
        if not count:
            return
        for (table, rows), width in zip(tables, self._widths, strict=True):
            stride = table.stride()
            assert table.dtype == torch.float32 and table.shape[1] == width
            assert stride[1] == 1 or width <= 1
            assert rows.dtype == np.int64 and rows.shape == (count,)
            places += [table.data_ptr(), 4 * stride[0], _address(rows)]
        described = np.array(places, dtype=np.int64)
        blocks = -(-count // LANES)
        threads = blocks * len(self._program.words) // _WORDS_A_THREAD
        threads = min(threads, blocks, torch.get_num_threads())
        if threads <= 1:
            self._run(described, 0, count)
            return
        ends = [min(LANES * (blocks * k // threads), count) for k in range(threads + 1)]
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [
                pool.submit(self._run, described, *ends[k : k + 2]) for k in range(1, threads)
            ]
            self._run(described, *ends[:2])
            for other in others:
                other.result()

    def _run(self, tables: np.ndarray, first: int, last: int) -> None:
        lanes = FEW_LANES if last - first <= FEW_LANES else LANES
        size = 4 * lanes
        room = np.empty((self._program.registers + 1) * size, dtype=np.uint8)
        machine(lanes)(
            self._words, -(-_address(room) // size) * size, _address(tables), first, last
        )


def _address(array: np.ndarray) -> int:
    """Quicker than `array.ctypes.data`, and it refuses an array that is not contiguous."""
    return addressof(c_char.from_buffer(array.data))
