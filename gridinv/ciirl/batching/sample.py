"""Readings with gaps, and running functions over them in groups whose gaps are alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gridinv.ciirl.gaps import Pattern
from gridinv.jit import Family, Rows, Runner, in_torch

# Functions are compiled for up to these numbers of gaps. More are left to torch,
_GAPS = (0, 2, 6, 12, 18, 26)
# or get no answer if the runner may not wait. It compiles everything, and so has fewer limits.
MOST_GAPS_UNSEEN = 16
_GAPS_UNSEEN = (0, 3, MOST_GAPS_UNSEEN)
# Fewer samples than this all take the programs that the one with the most gaps needs.
_FEW = 1000
# In torch, a pattern of gaps that this many samples share is solved once for all of them,
_COMMON = 48
# and a batch of other samples holds at most about this many values in one tensor.
_BATCH_VALUES = 2**22


@dataclass(frozen=True)
class Sample:
    """Readings made ready.

    Attributes:
        readings: NaN in each gap.
        values: A rough guess in each gap.
        gaps: How many readings each sample lacks. None if none lacks any.
        kind: Which of the limits on gaps each sample keeps to, or −1 if it is to be left alone.
            None if all keep to the first.
        offset: As for `Shifted`, if the samples' priors differ.
    """

    runner: Runner
    readings: Tensor
    values: Tensor
    gaps: Tensor | None = None
    kind: Tensor | None = None
    offset: Tensor | None = None

    @classmethod
    def of(cls, runner: Runner, readings: Tensor) -> "Sample":
        """With NaN still in the values."""
        if runner.waits and not math.isnan(readings.detach().sum()):
            return cls(runner, readings, readings)
        gaps = readings.isnan().sum(1, dtype=torch.int32)
        limits = _limits(runner)
        if runner.waits and not runner.compiles(readings):  # torch takes any number at once
            return cls(runner, readings, readings, gaps, gaps.sign() * len(limits))
        kind = sum((gaps > most for most in limits), torch.zeros_like(gaps))
        if not runner.waits:
            kind = kind.where(kind < len(limits), -1)
        elif 1 < len(kind) < _FEW:
            compiled = (kind > 0) & (kind < len(limits))
            kind = kind.where(~compiled, (kind * compiled).max())
        return cls(runner, readings, readings, gaps, kind)

    def only(self, wanted: Tensor) -> "Sample":
        """The same, with the samples outside a mask to be left alone."""
        kind = wanted.int() - 1 if self.kind is None else self.kind.where(wanted, -1)
        return replace(self, kind=kind)

    def __len__(self) -> int:
        return self.readings.shape[0]

    def run(
        self,
        family: Family,
        which: Tensor | None,
        rows: Tensor | None,
        into: Rows,
        others: Sequence[Tensor] = (),
    ) -> None:
        """As the runner does, for functions of a `Pattern`, the readings and the `others`.

        `rows` says which sample each task is about.
        """
        limits, size = _limits(self.runner), family.size
        inputs = [(table, rows) for table in (self.readings, *others)]

        def member(k: int) -> Callable[..., Tensor]:
            most = min(limits[k // size], self.readings.shape[1])
            return partial(family.member(k % size), Pattern(most))

        if self.kind is not None:
            kind = self.kind if rows is None else self.kind[rows]
            which = (
                kind if which is None else (which + kind * size).where(which.minimum(kind) >= 0, -1)
            )
        self.runner(Family(family.key, member, size * len(limits)), which, inputs, into)
        if self.gaps is None or which is None or not self.runner.waits:
            return
        left = (which >= size * len(limits)).nonzero().view(-1)
        for k in which[left].unique().tolist() if len(left) else ():
            own = left[which[left] == k]
            missing = self.readings[own if rows is None else rows[own]].isnan().numpy(force=True)
            for group, pattern in _alike(missing, max(into[0].shape[1], missing.shape[1])):
                in_torch(partial(family.member(k % size), pattern), own[group], inputs, into)


def _limits(runner: Runner) -> tuple[int, ...]:
    """The numbers of gaps that `Sample.kind` counts along."""
    return _GAPS if runner.waits else _GAPS_UNSEEN


def _alike(missing: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, Pattern]]:
    """Groups of the rows of a mask, for results of this `width`."""
    packed, gaps = np.ascontiguousarray(np.packbits(missing, axis=1)), missing.sum(1)
    patterns = packed.view(f"V{packed.shape[1]}").ravel()
    _, pattern, shared = np.unique(patterns, return_inverse=True, return_counts=True)
    for k in np.flatnonzero(shared >= _COMMON):
        alike = np.flatnonzero(pattern == k)
        yield alike, Pattern(int(gaps[alike[0]]), shared=True)
    rest = np.flatnonzero(shared[pattern] < _COMMON)
    rest = rest[np.argsort(-gaps[rest], kind="stable")]
    while len(rest):
        most = int(gaps[rest[0]])
        take = max(_BATCH_VALUES // (most * width), 1)
        yield rest[:take], Pattern(most)
        rest = rest[take:]
