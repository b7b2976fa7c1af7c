"""The programs of a family of functions, kept where a processor can run them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gridinv.jit.check import agrees
from gridinv.jit.interpreter import TABLES, Layout
from gridinv.jit.program import Program, TooLongError, TraceError
from gridinv.jit.tasks import Rows, Tasks
from gridinv.jit.tracing import trace
from gridinv.jit.weights import Data

# A program may have this many words besides its products', and more for each column of its result.
_MOST_WORDS, _MOST_WORDS_A_COLUMN = 2_000_000, 500


class Processor(Protocol):
    """What runs the interpreter."""

    layout: Layout

    def place(self, words: np.ndarray) -> Tensor:
        """The words, in its memory."""

    def run(
        self, programs: Tensor, registers: int, work: int, tasks: Tasks, tables: Sequence[int]
    ) -> None:
        """Run the programs at these addresses. `registers` and `work` are the most of any."""


@cache
def processor(device: torch.device) -> Processor:
    if device.type == "cpu":
        from gridinv.jit import cpu

        return cpu.Processor()
    from gridinv.jit import cuda

    return cuda.Processor(device)


class MismatchError(Exception):
    """A program does not give what its function gives in torch."""


class ProgramCache:
    """The programs of `count` functions. `widths` are those of their inputs, then of the result."""

    def __init__(self, count: int, widths: Sequence[int], device: torch.device) -> None:
        if len(widths) > TABLES:
            raise TraceError(f"A traced function can take at most {TABLES - 1} tables.")
        self._processor, self._device, self._widths = processor(device), device, list(widths)
        self._addresses = np.zeros(count, dtype=np.int64)
        self._programs: Tensor | None = None
        self._kept: list[tuple[list[Data], Tensor]] = []
        self._registers = self._work = 1

    def add(
        self,
        number: int,
        function: Callable[..., Any],
        examples: Sequence[Tensor] = (),
        single_row: bool = False,
    ) -> bool:
        """Compile a function, and keep its program unless that is too long. Says whether it did.

        Args:
            examples: A few rows of each input, on which the program must agree with torch.
            single_row: As for the `Tasks` that it will be given.
        """
        *widths, width = self._widths
        most = _MOST_WORDS + _MOST_WORDS_A_COLUMN * width
        try:
            program = trace(function, widths, self._processor.layout, most)
        except TooLongError:
            return False
        if program.width != width:
            raise TraceError(f"A traced function gives {program.width} columns, and not {width}.")
        words = self._processor.place(program.link(self._address))
        alone = partial(self._run_alone, program, words, single_row)
        if examples and not agrees(alone, function, examples):
            raise MismatchError("The compiled code gave other results than torch.")
        self._kept.append((list(program.data.values()), words))
        self._registers = max(self._registers, program.registers)
        self._work = max(self._work, program.work)
        self._addresses[number] = words.data_ptr()
        self._programs = self._processor.place(self._addresses.copy())
        return True

    def _address(self, data: Data) -> int:
        if self._device not in data.placed:
            data.placed[self._device] = self._processor.place(data.words)
        return data.placed[self._device].data_ptr()

    def run(self, tasks: Tasks, tables: Sequence[Rows]) -> None:
        """Do the tasks that have a program.

        The numbers of rows are not checked: they must lie within their table.
        """
        if (programs := self._programs) is None:
            return
        self._processor.run(
            programs, self._registers, self._work, tasks, self._places(tasks, tables)
        )

    def _run_alone(
        self, program: Program, words: Tensor, single_row: bool, *inputs: Tensor
    ) -> Tensor:
        result = inputs[0].new_empty(len(inputs[0]), program.width)
        tasks = Tasks(None, len(result), 1, single_row)
        programs = self._processor.place(np.array([words.data_ptr()], dtype=np.int64))
        places = self._places(tasks, [(table, None) for table in (*inputs, result)])
        self._processor.run(programs, max(program.registers, 1), program.work, tasks, places)
        return result

    def _places(self, tasks: Tasks, tables: Sequence[Rows]) -> list[int]:
        """The interpreter's `Table` arguments."""
        places: list[int] = []
        for (table, rows), width in zip(tables, self._widths, strict=True):
            stride, shape = table.stride(), table.shape
            assert table.dtype == torch.float32 and table.device == self._device
            assert shape[1] == width and (stride[1] == 1 or width <= 1)
            if rows is None:
                assert shape[0] == tasks.total
            else:
                assert rows.dtype == torch.int64 and rows.device == self._device
                assert rows.shape == (tasks.total,) and rows.is_contiguous()
            places += [table.data_ptr(), 4 * stride[0], 0 if rows is None else rows.data_ptr()]
        return places + [0] * (3 * TABLES - len(places))
