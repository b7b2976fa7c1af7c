"""Runs functions row by row: compiled where that is possible, and in torch elsewhere."""

from collections.abc import Callable, Hashable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from gridinv.lanes.program import Compiled

# In torch a batch holds about this many results: on a CPU, few enough to stay in the cache.
_BATCH_VALUES = {"cpu": 2**20}
_BATCH_VALUES_ELSEWHERE = 2**28

Rows = tuple[Tensor, np.ndarray]
"""A table (samples, columns), and the numbers of some of its rows."""


class Runner:
    """Keeps the compiled form of each function, under a key that the caller gives.

    A function is compiled if its tables are float32 on the CPU, no gradient is wanted, and
    llvmlite is installed.

    Args:
        compiled: False runs everything in torch.
    """

    def __init__(self, compiled: bool = True) -> None:
        self._enabled = compiled and find_spec("llvmlite") is not None
        self._compiled: dict[Hashable, Compiled | None] = {}

    def compiles(self, table: Tensor) -> bool:
        return (
            self._enabled
            and table.is_cpu
            and table.dtype == torch.float32
            and not (table.requires_grad and torch.is_grad_enabled())
        )

    def __call__(
        self,
        key: Hashable | None,
        function: Callable[..., Tensor],
        inputs: Sequence[Rows],
        into: Rows,
    ) -> None:
        """Set the rows of `into` to `function` of the rows of `inputs`. No key: run in torch."""
        if key is not None and all(self.compiles(table) for table, _ in (*inputs, into)):
            if key not in self._compiled:
                from gridinv.lanes.program import compile_rows

                widths = [table.shape[1] for table, _ in inputs]
                self._compiled[key] = compile_rows(function, widths, into[0].shape[1])
            if compiled := self._compiled[key]:
                compiled([*inputs, into])
                return
        table, rows = into
        size = max(
            _BATCH_VALUES.get(table.device.type, _BATCH_VALUES_ELSEWHERE) // table.shape[1], 256
        )
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            table[rows[part]] = function(*(own[numbers[part]] for own, numbers in inputs))


def new_table(rows: int, columns: int, like: Tensor) -> Tensor:
    """Room for results. numpy asks for huge pages, which makes the first write much faster."""
    if like.is_cpu and like.dtype == torch.float32:
        return torch.from_numpy(np.empty((rows, columns), dtype=np.float32))
    return like.new_empty(rows, columns)
