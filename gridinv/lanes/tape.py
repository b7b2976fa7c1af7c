"""Recording instructions, and turning them into the machine's words."""

from dataclasses import dataclass

import numpy as np

from gridinv.lanes.machine import CODES, TILE
from gridinv.lanes.weights import Packed, pack


@dataclass
class _Step:
    """One instruction, or a product's run of them.

    Attributes:
        results, operands: Values by number. A formula has a row of operands for each result.
        detail: A constant's numbers, a product's matrix, or the table of a load or a store.
    """

    name: str
    results: np.ndarray
    operands: np.ndarray
    detail: np.ndarray | Packed | int | None = None


@dataclass(frozen=True)
class Program:
    """The words of a tape, how many registers it needs, and the matrices that it points to."""

    words: np.ndarray
    registers: int
    matrices: list[Packed]


class TooLongError(Exception):
    """The function is better left to torch, as when it factorises a large matrix."""


class Tape:
    """Each method records a step, and returns an array of the numbers of its new values."""

    def __init__(self, most_values: float) -> None:
        self._steps: list[_Step] = []
        self._values, self._most_values = 0, most_values

    def load(self, table: int, columns: int) -> np.ndarray:
        return self._record("load", columns, np.empty(0, dtype=int), table)

    def store(self, table: int, values: np.ndarray) -> None:
        self._record("store", 0, values.ravel(), table)

    def constant(self, numbers: np.ndarray) -> np.ndarray:
        flat = numbers.astype(np.float32).ravel()
        if len(flat) == 1 or (flat == flat[:1]).all():
            flat = flat[:1]
        values = self._record("constant", len(flat), np.empty(0, dtype=int), flat)
        return (
            np.resize(values, numbers.shape)
            if len(flat) != 1
            else np.full(numbers.shape, values[0])
        )

    def formula(self, name: str, *operands: np.ndarray) -> np.ndarray:
        """Elementwise, with broadcasting."""
        table = np.empty((*np.broadcast(*operands).shape, len(operands)), dtype=int)
        for k, operand in enumerate(operands):
            table[..., k] = operand
        rows = table.reshape(-1, len(operands))
        return self._record(name, len(rows), rows).reshape(table.shape[:-1])

    def product(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """rows @ matrix, for values (*, n) and numbers (n, m)."""
        shape = (*rows.shape[:-1], matrix.shape[1])
        if not matrix.size or not rows.size:
            return self.constant(np.zeros(shape))
        packed = pack(matrix)
        return np.stack([self._product(x, packed) for x in rows.reshape(-1, len(matrix))]).reshape(
            shape
        )

    def _product(self, x: np.ndarray, packed: Packed) -> np.ndarray:
        if packed.inner is not None:
            x = np.concatenate([x, self._product(x, packed.inner)])
        return self._record("product", TILE * len(packed.tiles), x, packed)[: packed.columns]

    def _record(
        self,
        name: str,
        count: int,
        operands: np.ndarray,
        detail: np.ndarray | Packed | int | None = None,
    ) -> np.ndarray:
        results = np.arange(self._values, self._values + count)
        self._values += count
        if self._values > self._most_values:
            raise TooLongError
        if count or operands.size:
            self._steps.append(_Step(name, results, operands, detail))
        return results

    def finish(self) -> Program:
        """Drop what no store needs, and use each value's register again after its last use."""
        last = np.full(self._values, -1)
        steps: list[tuple[_Step, np.ndarray]] = []
        for step in reversed(self._steps):
            if step.name == "store" or (last[step.results] >= 0).any():
                fresh = step.operands[last[step.operands] < 0]
                last[fresh] = len(steps)
                unused = step.results[last[step.results] < 0]
                steps.append((step, np.concatenate([np.unique(fresh), unused])))
        register = np.empty(self._values, dtype=np.int32)
        free, registers, words = np.empty(0, dtype=np.int32), 0, []
        for step, ended in reversed(steps):
            lacking = max(len(step.results) - len(free), 0)
            free = np.concatenate([np.arange(registers, registers + lacking), free])
            registers += lacking
            free, register[step.results] = np.split(free, [len(free) - len(step.results)])
            words += _words(step, register[step.results], register[step.operands])
            free = np.concatenate([free, register[ended]])
        matrices = [step.detail for step, _ in steps if isinstance(step.detail, Packed)]
        return Program(
            np.concatenate([*words, [CODES["end"], 0]]).astype(np.int32), registers, matrices
        )


def _words(step: _Step, results: np.ndarray, operands: np.ndarray) -> list:
    code, detail = CODES[step.name], step.detail
    if isinstance(detail, Packed):
        words = []
        for (rows, weights), own in zip(detail.tiles, results.reshape(-1, TILE), strict=True):
            address = np.array([weights.ctypes.data], dtype=np.int64).view(np.int32)
            words += [[code, len(rows)], address, own, operands[rows]]
        return words
    if isinstance(detail, int):
        return [[code, len(results) + len(operands), detail], results, operands]
    rest = operands if detail is None else detail.view(np.int32)
    return [[code, len(results)], np.column_stack([results, rest]).ravel()]
