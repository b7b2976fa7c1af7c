"""Readings with gaps, and running a function over them in groups whose gaps are alike."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from torch import Tensor

from gridinv.lanes.runner import Rows, Runner

# Functions are compiled for these numbers of gaps. More are left to torch.
_COMPILED_GAPS = (0, 2, 4, 8)
# A group of fewer samples than this joins the next one, which saves a compilation.
_SMALL_GROUP = 256
# Compiling costs as much as a dozen calls in torch. It is done for a group of this many samples,
# and for what will surely be called again. The rule has no memory, so that results repeat exactly.
_WORTH_COMPILING = 24
# In torch, a pattern of gaps that this many samples share is solved once for all of them,
_COMMON = 48
# and a batch of other samples holds at most about this many values in one tensor.
_BATCH_VALUES = 2**22


@dataclass(frozen=True)
class Sample:
    """Readings made ready.

    Attributes:
        values: With a rough guess in each gap.
        places: As for `Gaps`, in ascending order. It has no columns if nothing is missing.
        gaps: How many readings each sample lacks.
    """

    values: Tensor
    places: Tensor
    gaps: np.ndarray

    @classmethod
    def of(cls, readings: Tensor) -> "Sample":
        """With NaN still in the gaps."""
        count = len(readings)
        if not math.isnan(readings.detach().sum()):
            return cls(readings, readings.new_empty(count, 0), np.zeros(count, dtype=int))
        missing = readings.isnan().numpy(force=True)
        gaps = missing.sum(1)
        places = np.full((len(missing), max(gaps.max(), _COMPILED_GAPS[-1])), -1, dtype=np.float32)
        places[np.arange(places.shape[1]) < gaps[:, None]] = np.nonzero(missing)[1]
        return cls(readings, readings.new_tensor(places), gaps)

    def __len__(self) -> int:
        return len(self.gaps)

    def run(
        self,
        runner: Runner,
        key: Hashable,
        function: Callable[..., Tensor],
        rows: np.ndarray,
        into: Rows,
        others: Sequence[Tensor] = (),
        routine: bool = False,
    ) -> None:
        """Set `into` to function(values, places, *others) of `rows`.

        Args:
            key: Names the function.
            routine: Every sample goes through such a function, so a lone one is of a stream.
        """
        for group, width, shared in self._groups(runner.compiles(self.values), rows, into[0]):
            tables = (
                self.values,
                self.places[:, :width] if width < self.places.shape[1] else self.places,
                *others,
            )
            call = (lambda x, places, *rest: function(x, places[:1], *rest)) if shared else function
            worth = len(rows[group]) >= _WORTH_COMPILING or (routine and len(self) == 1)
            own = (key, width) if worth and width <= _COMPILED_GAPS[-1] else None
            runner(own, call, [(table, rows[group]) for table in tables], (into[0], into[1][group]))

    def _groups(
        self, compiled: bool, rows: np.ndarray, out: Tensor
    ) -> Iterator[tuple[np.ndarray | slice, int, bool]]:
        """Places in `rows`, how many gaps to allow them, and whether they share one pattern."""
        if not self.places.shape[1]:
            yield slice(None), 0, False
            return
        gaps, widths = self.gaps[rows], _COMPILED_GAPS if compiled else (0,)
        size = np.searchsorted(widths, gaps)
        present = np.unique(size[size < len(widths)])
        for k, following in zip_longest(present, present[1:]):
            group = np.flatnonzero(size == k)
            if following is not None and len(group) < _SMALL_GROUP:
                size[group] = following
            else:
                yield group, widths[k], False
        rest = np.flatnonzero(size == len(widths))
        if not len(rest):
            return
        places = np.ascontiguousarray(self.places[rows[rest]].cpu().numpy())
        patterns = places.view(f"V{places.strides[0]}").ravel()
        _, pattern, shared = np.unique(patterns, return_inverse=True, return_counts=True)
        for k in np.flatnonzero(shared >= _COMMON):
            alike = rest[pattern == k]
            yield alike, gaps[alike[0]], True
        rest = rest[shared[pattern] < _COMMON]
        rest = rest[np.argsort(-gaps[rest], kind="stable")]
        while len(rest):
            width = gaps[rest[0]]
            take = max(_BATCH_VALUES // (width * max(out.shape[1], self.values.shape[1])), 1)
            yield rest[:take], width, False
            rest = rest[take:]
