"""Runs functions row by row: compiled where that is possible, and in torch elsewhere."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from importlib.util import find_spec
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gridinv.errors import OptionError
from gridinv.jit.check import ROWS
from gridinv.jit.tasks import Rows, Tasks

if TYPE_CHECKING:
    from gridinv.jit.cache import ProgramCache

# In torch a batch holds about this many results: on a CPU, few enough to stay in the cache.
_BATCH_VALUES = {"cpu": 2**20}
_BATCH_VALUES_ELSEWHERE = 2**26
# On a CPU, a batch with fewer rows than this always runs in torch. The longer ones make up a job,
# which repays the compiling once it has so many times as many rows.
_SHORT_BATCH, _LONG_JOB = 500, 8
# A file with more columns than this comes in shorter blocks, which count all the same.
_WIDE = 160
_STREAMING = ContextVar("streaming", default=False)


@contextmanager
def streaming() -> Iterator[None]:
    """For batches that will recur without end, and so repay the compiling however short."""
    token = _STREAMING.set(True)
    try:
        yield
    finally:
        _STREAMING.reset(token)


class Family(NamedTuple):
    """`size` functions from tables to a table, all of the same widths. `key` names them."""

    key: Hashable
    member: Callable[[int], Callable[..., Tensor]]
    size: int = 1


class Runner:
    """Keeps the compiled form of each function.

    A function is compiled if its tables are float32 on a CPU or an NVIDIA GPU, no gradient is
    wanted, and llvmlite is installed. A new program is compared with torch on a few of the rows
    that it is first given. If they differ, or the compiling fails, the function is left to torch.

    Args:
        compiled: False runs everything in torch.
        waits: False never asks which rows need what, so a GPU is never waited for. Then the whole
            of a family is compiled at its first call, and every step visits every row. A
            function that has no rows in that call is not compared with torch.

    Attributes:
        notes: Sentences for the user on why something fell back to torch, each given once.
    """

    def __init__(self, compiled: bool = True, waits: bool = True) -> None:
        self._enabled, self.waits = compiled and find_spec("llvmlite") is not None, waits
        self._caches: dict[Hashable, ProgramCache] = {}
        self._usable: dict[Hashable, dict[int, bool]] = {}
        self.notes: list[str] = []
        self._tracing, self._single_row, self._rows = Lock(), False, 0

    def for_batch(self, table: Tensor, again: bool = False) -> "Runner":
        """The runner for all the work on a batch. A single row is taken to be of a stream.

        Args:
            again: The batch has been counted towards the job already.
        """
        if not (self.waits and table.is_cpu):
            return self
        if (rows := table.shape[0]) == 1:
            return self._for_a_row
        if _STREAMING.get():
            return self
        if max(rows, table.numel() // _WIDE) < _SHORT_BATCH:
            return self._in_torch
        self._rows += 0 if again else rows
        return self if self._rows >= _LONG_JOB * _SHORT_BATCH else self._in_torch

    @cached_property
    def _for_a_row(self) -> "Runner":
        own = copy(self)
        own._single_row = True
        return own

    @cached_property
    def _in_torch(self) -> "Runner":
        return Runner(compiled=False)

    def compiles(self, table: Tensor) -> bool:
        return (
            self._enabled
            and (table.is_cpu or (table.is_cuda and not torch.version.hip))
            and table.dtype == torch.float32
            and not (table.requires_grad and torch.is_grad_enabled())
        )

    def narrow(self, wanted: Tensor) -> Tensor:
        """The numbers of rows that include all those `wanted`."""
        if self.waits:
            return wanted.nonzero().view(-1)
        return torch.arange(len(wanted), device=wanted.device)

    def may_exceed(self, wanted: Tensor, count: int) -> bool:
        """Whether more than `count` entries of a mask may be set."""
        return not self.waits or int(torch.count_nonzero(wanted)) > count

    def __call__(
        self, family: Family, which: Tensor | None, inputs: Sequence[Rows], into: Rows
    ) -> None:
        """For each task, set its row of `into` to its function of its rows of `inputs`.

        `which` is as for `Tasks`.
        """
        table, rows = into
        if not (total := (table if rows is None else rows).shape[0]):
            return
        tasks, tables = Tasks(which, total, family.size, self._single_row), [*inputs, into]
        wanted: Collection[int] = ()
        if all(self.compiles(own) for own, _ in tables):
            wanted = tasks.ranges if self.waits else range(family.size)
        done = self._compiled(family, wanted, tasks, tables) if wanted else ()
        if not self.waits and len(done) < family.size:
            raise OptionError(
                "wait=False needs llvmlite, a CPU or an NVIDIA GPU, and a model small enough to be "
                "compiled whole. Leave it out.",
                *self.notes,
            )
        for number in tasks.ranges if self.waits else ():
            if number not in done:
                in_torch(family.member(number), tasks.of(number), inputs, into)

    def _compiled(
        self, family: Family, wanted: Collection[int], tasks: Tasks, tables: list[Rows]
    ) -> set[int]:
        """Do the tasks of the `wanted` functions that can be compiled, and say which those are."""
        with self._tracing:
            usable = self._usable.setdefault(family.key, {})
            for number in wanted:
                if number not in usable:
                    usable[number] = self._compile(family, number, tasks, tables)
        if done := {number for number in wanted if usable[number]}:
            self._caches[family.key].run(tasks, tables)
        return done

    def _compile(self, family: Family, number: int, tasks: Tasks, tables: list[Rows]) -> bool:
        """Whether a function now has a program. Torch will raise any fault that is its own."""
        function, examples = family.member(number), _examples(tasks, number, tables[:-1])
        try:
            if family.key not in self._caches:
                from gridinv.jit.cache import ProgramCache

                widths, device = [own.shape[1] for own, _ in tables], tables[0][0].device
                self._caches[family.key] = ProgramCache(family.size, widths, device)
            return self._caches[family.key].add(number, function, examples, tasks.single_row)
        except Exception as error:  # the tracer's, LLVM's or a driver's
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            note = (
                f"Part of the work could not be compiled, and runs more slowly in torch. {cause}."
            )
            if note not in self.notes:
                self.notes.append(note)
            return False


def _examples(tasks: Tasks, number: int, inputs: Sequence[Rows]) -> list[Tensor]:
    """The inputs of a few of a function's tasks, from first to last. None if it has no task."""
    if number not in tasks.ranges:
        return []
    own = tasks.of(number)
    some = own[np.linspace(0, len(own) - 1, ROWS, dtype=int)]
    return [table.detach() for table in _gathered(inputs, some)]


def _gathered(inputs: Sequence[Rows], tasks: Tensor) -> list[Tensor]:
    """A copy of these tasks' rows of each table."""
    return [table[tasks if rows is None else rows[tasks]] for table, rows in inputs]


def in_torch(
    function: Callable[..., Tensor], tasks: Tensor, inputs: Sequence[Rows], into: Rows
) -> None:
    """Do the tasks with these numbers."""
    table, rows = into
    values = _BATCH_VALUES.get(table.device.type, _BATCH_VALUES_ELSEWHERE)
    step = values // table.shape[1]
    for part in tasks.to(table.device).split(max(step, min(4 * step, 256), 16)):
        result = function(*_gathered(inputs, part))
        table[part if rows is None else rows[part]] = result.to(table.dtype)


def new_table(rows: int, columns: int, like: Tensor) -> Tensor:
    """Room for results. numpy asks for huge pages, which makes the first write much faster."""
    if like.is_cpu and like.dtype == torch.float32:
        return torch.from_numpy(np.empty((rows, columns), dtype=np.float32))
    return like.new_empty(rows, columns)
