"""The machine that runs a tape: one function, compiled for this CPU when it is first needed.

A tape is int32 words. An instruction is its code, a count, and then:

    a formula     count × (result, operands...)
    constant      count × (result, the bits of a float32)
    product       the address of count × TILE weights (two words), TILE results, count operands
    load, store   the number of a table, and the register of each of its count columns

A table is three int64: the address of its float32 rows, the bytes from one row to the next, and
the address of the int64 numbers of the rows to visit.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import factorial, log, pi
from threading import Lock
from typing import Any

from llvmlite import binding, ir

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_COMPILING = Lock()
_FEATURES = binding.get_host_cpu_features()

# The samples in a register, and the results of a product that the CPU's own registers can hold.
LANES, TILE = (32, 12) if _FEATURES.get("avx512f") else (16, 6)
# A machine with fewer lanes runs the same tape sooner when there are only a few samples.
FEW_LANES = 8

_WORD, _LONG, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
# Adding this to a float32 leaves the nearest whole number in its low bits.
_ROUNDER = 1.5 * 2**23


class _Code:
    """Writes LLVM instructions. Addresses are int64, and a Python number is a constant."""

    def __init__(self, function: ir.Function, lanes: int) -> None:
        self.lanes = lanes
        self.vector, self.words = ir.VectorType(_FLOAT, lanes), ir.VectorType(_WORD, lanes)
        self.b, self.function = ir.IRBuilder(function.append_basic_block()), function

    def read(self, kind: ir.Type, address: Any, offset: Any = 0, size: int = 4) -> Any:
        return self.b.load(self._pointer(kind, address, offset, size), align=4)

    def write(self, value: Any, address: Any, offset: Any = 0, size: int = 4) -> None:
        self.b.store(value, self._pointer(value.type, address, offset, size), align=4)

    def word(self, address: Any, offset: Any = 0) -> Any:
        return self.b.zext(self.read(_WORD, address, offset), _LONG)

    def at(self, address: Any, offset: Any, size: int = 4) -> Any:
        offset = _LONG(offset) if isinstance(offset, int) else offset
        return self.b.add(address, self.b.mul(offset, _LONG(size)))

    def _pointer(self, kind: ir.Type, address: Any, offset: Any, size: int) -> Any:
        return self.b.inttoptr(self.at(address, offset, size), kind.as_pointer())

    def spread(self, scalar: Any) -> Any:
        first = self.b.insert_element(self.vector(None), scalar, _WORD(0))
        return self.b.shuffle_vector(first, first, self.words(None))

    def do(self, name: str, *operands: Any) -> Any:
        """An instruction such as `fadd`, a comparison such as `<`, or an intrinsic `llvm.*`."""
        values = [
            self.vector([float(v)] * self.lanes) if isinstance(v, int | float) else v
            for v in operands
        ]
        if name in ("<", "=="):
            return self.b.fcmp_ordered(name, *values)
        if not name.startswith("llvm."):
            return getattr(self.b, name)(*values)
        module, name = self.function.module, f"{name}.v{self.lanes}f32"
        signature = ir.FunctionType(self.vector, [self.vector] * len(values))
        return self.b.call(module.globals.get(name) or ir.Function(module, signature, name), values)

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = self.do("llvm.fmuladd", total, x, coefficient)
        return total

    @contextmanager
    def loop(self, count: Any, carried: list[Any] | None = None) -> Iterator[Any]:
        """Repeat `count` ≥ 1 times. The body may replace the values in `carried`."""
        b, carried, before = self.b, carried or [], self.b.block
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        merges = [b.phi(value.type) for value in (_LONG(0), *carried)]
        for merge, value in zip(merges, (_LONG(0), *carried), strict=True):
            merge.add_incoming(value, before)
        carried[:] = merges[1:]
        yield merges[0]
        following = b.add(merges[0], _LONG(1))
        for merge, value in zip(merges, (following, *carried), strict=True):
            merge.add_incoming(value, b.block)
        b.cbranch(b.icmp_signed("<", following, count), body, after)
        b.position_at_end(after)


def _larger(code: _Code, x: Any, y: Any) -> Any:
    return _either(code, code.do("<", y, x), x, y)


def _smaller(code: _Code, x: Any, y: Any) -> Any:
    return _either(code, code.do("<", x, y), x, y)


def _either(code: _Code, test: Any, x: Any, y: Any) -> Any:
    """x if the test holds and else y, but NaN if either is."""
    return code.do("select", code.do("==", x, x), code.do("select", test, x, y), x)


def _exp(code: _Code, x: Any) -> Any:
    """2ⁿ · exp(x − n ln 2), the second factor by its Taylor series."""
    x = _smaller(code, _larger(code, x, -87), 88)
    rounded = code.do("llvm.fmuladd", x, 1 / log(2), _ROUNDER)
    rest = code.do("llvm.fmuladd", code.do("fsub", rounded, _ROUNDER), -log(2), x)
    bits = code.b.add(code.b.bitcast(rounded, code.words), code.words([127] * code.lanes))
    power = code.b.bitcast(code.b.shl(bits, code.words([23] * code.lanes)), code.vector)
    return code.do("fmul", power, code.polynomial(rest, [1 / factorial(k) for k in range(8)]))


def _atan(code: _Code, x: Any) -> Any:
    """By its Taylor series, once a turn of 0, π/4 or π/2 has brought |x| within tan(π/8)."""
    size = code.do("llvm.fabs", x)
    middle, far = code.do("<", 2**0.5 - 1, size), code.do("<", 2**0.5 + 1, size)

    def pick(*options: Any) -> Any:
        return code.do("select", far, options[2], code.do("select", middle, options[1], options[0]))

    over, under = pick(size, code.do("fsub", size, 1), -1), pick(1, code.do("fadd", size, 1), size)
    near = code.do("fdiv", over, under)
    series = code.polynomial(
        code.do("fmul", near, near), [(-1) ** k / (2 * k + 1) for k in range(8)]
    )
    angle = code.do("llvm.fmuladd", series, near, pick(0, pi / 4, pi / 2))
    return code.do("llvm.copysign", angle, x)


def _plain(name: str) -> Callable[..., Any]:
    return lambda code, *operands: code.do(name, *operands)


# Each formula's number of operands, and its code. Truth is 1 and falsehood 0.
FORMULAS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (2, _plain(f"f{name}")) for name in ("add", "sub", "mul", "div")},
    **{name: (1, _plain(f"llvm.{name}")) for name in ("sqrt", "log", "rint")},
    "exp": (1, _exp),
    "atan": (1, _atan),
    "maximum": (2, _larger),
    "minimum": (2, _smaller),
    "lt": (2, lambda c, x, y: c.do("select", c.do("<", x, y), 1, 0)),
    "eq": (2, lambda c, x, y: c.do("select", c.do("==", x, y), 1, 0)),
    "choose": (3, lambda c, test, x, y: c.do("select", c.do("==", test, 0), y, x)),
    "prelu": (2, lambda c, x, slope: c.do("select", c.do("<", x, 0), c.do("fmul", x, slope), x)),
    "addmul": (3, lambda c, z, x, y: c.do("llvm.fmuladd", x, y, z)),
    "submul": (3, lambda c, z, x, y: c.do("llvm.fmuladd", c.do("fneg", x), y, z)),
}
CODES = {
    name: k for k, name in enumerate(["end", "constant", "product", "load", "store", *FORMULAS])
}


class _Machine(_Code):
    """run(tape, registers, tables, first, last) works through rows first to last of the tables."""

    def __init__(self, module: ir.Module, lanes: int) -> None:
        super().__init__(
            ir.Function(module, ir.FunctionType(ir.VoidType(), [_LONG] * 5), "run"), lanes
        )
        b = self.b
        tape, self.registers, self.tables, first, self.last = self.function.args
        blocks = b.sdiv(b.add(b.sub(self.last, first), _LONG(self.lanes - 1)), _LONG(self.lanes))
        with self.loop(blocks) as block:
            self.start, before = self.at(first, block, self.lanes), b.block
            fetch, done = self.function.append_basic_block(), self.function.append_basic_block()
            b.branch(fetch)
            b.position_at_end(fetch)
            place = b.phi(_LONG)
            place.add_incoming(tape, before)
            count, operands = self.word(place, 1), self.at(place, 2)
            cases = b.switch(self.word(place), done)
            for name in list(CODES)[1:]:
                b.position_at_end(self.function.append_basic_block())
                cases.add_case(_LONG(CODES[name]), b.block)
                emit = self._formula if name in FORMULAS else getattr(self, f"_{name}")
                place.add_incoming(emit(name, count, operands), b.block)
                b.branch(fetch)
            b.position_at_end(done)
        b.ret_void()

    def _register(self, address: Any, offset: Any) -> Any:
        return self.at(self.registers, self.word(address, offset), 4 * self.lanes)

    def _formula(self, name: str, count: Any, operands: Any) -> Any:
        arity, formula = FORMULAS[name]
        with self.loop(count) as k:
            own = self.at(operands, k, 4 * (arity + 1))
            values = [self.read(self.vector, self._register(own, j + 1)) for j in range(arity)]
            self.write(formula(self, *values), self._register(own, 0))
        return self.at(operands, count, 4 * (arity + 1))

    def _constant(self, _: str, count: Any, operands: Any) -> Any:
        with self.loop(count) as k:
            own = self.at(operands, k, 8)
            self.write(self.spread(self.read(_FLOAT, own, 1)), self._register(own, 0))
        return self.at(operands, count, 8)

    def _product(self, _: str, count: Any, operands: Any) -> Any:
        weights, sources = self.read(_LONG, operands), self.at(operands, 2 + TILE)
        sums = [self.vector(None)] * TILE
        with self.loop(count, sums) as k:
            x, row = (
                self.read(self.vector, self._register(sources, k)),
                self.at(weights, k, 4 * TILE),
            )
            for j in range(TILE):
                sums[j] = self.do(
                    "llvm.fmuladd", x, self.spread(self.read(_FLOAT, row, j)), sums[j]
                )
        for j, total in enumerate(sums):
            self.write(total, self._register(operands, 2 + j))
        return self.at(sources, count)

    def _load(self, name: str, count: Any, operands: Any) -> Any:
        """Lanes past the last row repeat it, which harms neither a load nor a store."""
        b, table = self.b, self.at(self.tables, self.word(operands), 24)
        rows, stride, numbers = (self.read(_LONG, table, k, 8) for k in range(3))
        left, columns = b.sub(self.last, self.start), self.at(operands, 1)
        filled = b.select(b.icmp_signed("<", left, _LONG(self.lanes)), left, _LONG(self.lanes))
        groups = (
            b.sdiv(b.add(filled, _LONG(7)), _LONG(8)) if name == "store" else _LONG(self.lanes // 8)
        )
        with self.loop(groups) as group:  # eight lanes at a time share a cache line of a register
            lanes = [self.at(_LONG(j), group, 8) for j in range(8)]
            real = [
                b.select(b.icmp_signed("<", j, filled), j, b.sub(filled, _LONG(1))) for j in lanes
            ]
            visited = [self.read(_LONG, numbers, b.add(self.start, j), 8) for j in real]
            starts = [b.add(rows, b.mul(number, stride)) for number in visited]
            with self.loop(count) as k:
                register = self.at(self._register(columns, k), group, 32)
                for j, row in enumerate(starts):
                    if name == "load":
                        self.write(self.read(_FLOAT, row, k), register, j)
                    else:
                        self.write(self.read(_FLOAT, register, j), row, k)
        return self.at(columns, count)

    _store = _load


@cache
def _engine(lanes: int) -> binding.ExecutionEngine:
    module = ir.Module()
    _Machine(module, lanes)
    target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=_FEATURES.flatten(), opt=2, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
    engine.finalize_object()
    return engine


def machine(lanes: int) -> Callable[..., None]:
    """The compiled `run`. It releases the interpreter's lock."""
    with _COMPILING:  # a second engine would replace the first, and free the code that it runs
        return _machine(lanes)


@cache
def _machine(lanes: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(_engine(lanes).get_function_address("run"))
