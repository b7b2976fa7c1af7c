"""Tasks sorted by the function that each is to run."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

Rows = tuple[Tensor, Tensor | None]
"""A table (samples, columns), and each task's row in it. With None, task k has row k."""


class Tasks:
    """Only `counts` waits for a GPU.

    Args:
        which: Each task's function, of `functions`, or any other number for none. With None,
            all have the first.
        total: How many tasks there are.

    Attributes:
        order: The tasks' numbers, or None if they are in order as they stand.
        starts: Where each function's tasks start in that order, and where the last one's end.
    """

    def __init__(
        self, which: Tensor | None, total: int, functions: int, device: torch.device
    ) -> None:
        self.total, short = total, torch.int16 if functions < 2**14 else torch.int32
        self.order: Tensor | None = None
        if which is None:
            self.starts = torch.arange(functions + 1, device=device).clamp_(max=1).mul_(total)
        elif which.is_cpu:  # numpy is several times quicker at this
            keys = which.to(short).numpy()
            self.order = torch.from_numpy(keys.argsort(kind="stable"))
            counts = np.bincount(np.maximum(keys + 1, 0), minlength=functions + 1)
            self.starts = torch.from_numpy(counts[: functions + 1].cumsum())
        else:
            ordered, self.order = which.to(short).sort(stable=True)
            numbers = torch.arange(functions + 1, dtype=short, device=device)
            self.starts = torch.searchsorted(ordered, numbers)

    @property
    def addresses(self) -> tuple[int, int]:
        return self.starts.data_ptr(), 0 if self.order is None else self.order.data_ptr()

    @cached_property
    def counts(self) -> dict[int, int]:
        """How many tasks each function has, of those that have any."""
        if self.order is None:
            return {0: self.total}
        starts = self._starts
        used = (starts[1:] > starts[:-1]).nonzero()[0].tolist()
        return {k: int(starts[k + 1] - starts[k]) for k in used}

    def of(self, function: int) -> Tensor:
        """The numbers of a function's tasks."""
        if self.order is None:
            return torch.arange(self.total, device=self.starts.device)
        return self.order[self._starts[function] : self._starts[function + 1]]

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.starts.numpy(force=True)
