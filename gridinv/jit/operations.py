"""Torch's arithmetic, in terms of the interpreter's instructions.

`tracing` has had torch check the operands' shapes and types before a function here is called. An
operand is an `Array`, or a constant: a numpy array or a number. Each function takes only the
arguments that it honours, under torch's names, so any other is refused.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np

from gridinv.jit.program import Tape, TraceError

_LARGEST = float(np.finfo(np.float32).max)


def _operator(name: str, reflected: bool = False) -> Callable[..., "Array"]:
    return lambda x, y: formula(name, y, x) if reflected else formula(name, x, y)


class Array:
    """Float32 values on a tape.

    Attributes:
        ids: The number of each value.
        factors: The ids of the two arrays that it is the elementwise product of, if it is one.
    """

    __array_ufunc__ = None  # so that numpy leaves `constant + array` to `__radd__`
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)

    def __init__(self, tape: Tape, ids: np.ndarray) -> None:
        self.tape, self.ids = tape, np.asarray(ids)
        self.factors: tuple[np.ndarray, ...] = ()

    def __getitem__(self, index: Any) -> "Array":
        return self.like(self.ids[index])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    def swapaxes(self, first: int, second: int) -> "Array":
        return self.like(self.ids.swapaxes(first, second))

    def like(self, ids: np.ndarray) -> "Array":
        return Array(self.tape, ids)

    def lift(self, operand: Any) -> np.ndarray:
        """The ids of an array or a constant."""
        if isinstance(operand, Array):
            return operand.ids
        return self.tape.constant(np.asarray(operand))


def formula(name: str, /, *operands: Any) -> Array:
    """One of the interpreter's elementwise formulas. At least one operand is an array."""
    some = _array_among(*operands)
    lifted = tuple(map(some.lift, operands))
    result = some.like(some.tape.formula(name, *lifted))
    result.factors = lifted if name == "mul" else ()
    return result


def _array_among(*operands: Any) -> Array:
    for operand in operands:
        if isinstance(operand, Array):
            return operand
    raise TraceError("only a constant may stand where the traced value does")


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, int | float | np.number):
        raise TraceError(f"{name} must be a plain number")
    return value


def _axis(dim: Any) -> int:
    if not isinstance(dim, int | np.integer):
        raise TraceError("dim must be one whole number")
    return int(dim)


def _unary(name: str) -> Callable[..., Array]:
    return lambda x, /: formula(name, x)


def _binary(name: str) -> Callable[..., Array]:
    return lambda x, /, other: formula(name, x, other)


def _add(x: Any, /, other: Any, *, alpha: float = 1) -> Array:
    return x + other if _number("alpha", alpha) == 1 else formula("addmul", x, other, alpha)


def _sub(x: Any, /, other: Any, *, alpha: float = 1) -> Array:
    return x - other if _number("alpha", alpha) == 1 else formula("submul", x, other, alpha)


def _addcmul(z: Any, x: Any, y: Any, /, *, value: float = 1) -> Array:
    if abs(_number("value", value)) != 1:
        x, value = x * value, 1
    return formula("addmul" if value > 0 else "submul", z, x, y)


def _pow(x: Array, /, exponent: float) -> Array:
    if _number("the exponent", exponent) == 0.5:
        return formula("sqrt", x)
    if exponent < 1 or exponent % 1:
        raise TraceError("the exponent must be 0.5 or a whole number above 0")
    return reduce(mul, [x] * int(exponent))


def _clamp(x: Any, /, min: Any = None, max: Any = None) -> Array:
    some = _array_among(x, min, max)
    x = some.like(some.lift(x))
    x = x if min is None else formula("maximum", x, min)
    return x if max is None else formula("minimum", x, max)


def _prelu(x: Any, slopes: Any, /) -> Array:
    """There is one slope, or one for each index of axis 1."""
    slopes = slopes[(..., *[None] * (len(x.shape) - 2))]
    return formula("prelu", x, slopes)


def _fold(name: str, x: Array, /, dim: int, keepdim: bool = False) -> Array:
    """Reduce an axis by halves."""
    ids = np.moveaxis(x.ids, _axis(dim), 0)
    while len(ids) > 1:
        half = len(ids) // 2
        pairs = x.tape.formula(name, ids[:half], ids[half : 2 * half])
        ids = np.concatenate([pairs, ids[2 * half :]])
    return x.like(np.moveaxis(ids, 0, dim) if keepdim else ids[0])


def _sum(x: Array, /, dim: int, keepdim: bool = False) -> Array:
    """A product is summed as it is made."""
    factors = np.broadcast_arrays(*(x.factors or (x.ids, x.lift(1))))
    total = x.tape.dot(*(np.moveaxis(factor, _axis(dim), -1) for factor in factors))
    return x.like(np.expand_dims(total, dim) if keepdim else total)


def _vecdot(x: Any, y: Any, /) -> Array:
    some = _array_among(x, y)
    return some.like(some.tape.dot(some.lift(x), some.lift(y)))


def _cumsum(x: Array, /, dim: int) -> Array:
    """By steps that double."""
    ids = x.ids.swapaxes(_axis(dim), -1)
    for step in 2 ** np.arange((ids.shape[-1] - 1).bit_length()):
        sums = x.tape.formula("add", ids[..., step:], ids[..., :-step])
        ids = np.concatenate([ids[..., :step], sums], axis=-1)
    return x.like(ids.swapaxes(dim, -1))


def _max(x: Array, /, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """The largest, and where it first is. NaN counts as the largest."""
    largest, count = _fold("maximum", x, dim, keepdim=True), x.shape[dim]
    indices = np.arange(count).reshape(-1, *[1] * (len(x.shape) - 1 - dim % len(x.shape)))
    first = _fold("minimum", formula("index_of", x, largest, indices), dim, keepdim)
    return largest if keepdim else x.like(largest.ids.squeeze(dim)), first


def _logsumexp(x: Array, /, dim: int, keepdim: bool = False) -> Array:
    shift = formula("nan_to_num", _fold("maximum", x, dim, keepdim=True), 0, 0, 0)
    total = formula("log", _sum(formula("exp", x - shift), dim, keepdim=True)) + shift
    return total if keepdim else x.like(total.ids.squeeze(dim))


def _logaddexp(x: Any, /, other: Any) -> Array:
    some = _array_among(x, other)
    return _logsumexp(some.like(np.stack(np.broadcast_arrays(some.lift(x), some.lift(other)))), 0)


def _softmax(x: Array, /, dim: int) -> Array:
    weight = formula("exp", x - _fold("maximum", x, dim, keepdim=True))
    return weight / _sum(weight, dim, keepdim=True)


def _matmul(x: Any, y: Any, bias: Any = None) -> Array:
    """x @ y + bias, for matrices or stacks of them."""
    if min(len(x.shape), len(y.shape)) < 2:
        raise TraceError("both factors must be matrices")
    if not isinstance(x, Array) and not isinstance(y, Array):
        return bias + x @ y
    if not isinstance(x, Array):
        if bias is not None:
            bias = bias[(None,) * (2 - len(bias.shape))].swapaxes(-1, -2)
        return _matmul(y.swapaxes(-1, -2), x.swapaxes(-1, -2), bias).swapaxes(-1, -2)
    if isinstance(y, Array) or np.prod(y.shape[:-2]) != 1:
        total = _product(x, y.swapaxes(-1, -2))
        return total if bias is None else total + bias
    matrix, rows = y.reshape(y.shape[-2:]), x.ids[(None,) * (y.ndim - x.ids.ndim)]
    is_row = isinstance(bias, np.ndarray) and bias.shape[-1:] == (bias.size,) == matrix.shape[1:]
    if is_row and np.isfinite(bias).all():
        rows = np.concatenate([rows, x.lift(np.ones((*rows.shape[:-1], 1)))], axis=-1)
        matrix, bias = np.vstack([matrix, bias.ravel()]), None
    total = x.like(x.tape.product(rows, matrix))
    return total if bias is None else total + bias


def _product(x: Array, columns: Any) -> Array:
    """x @ columnsᵀ. If x is lower triangular, its zeros cost nothing."""
    height, width = x.shape[-2:]
    above = x.ids[..., ~np.tri(height, width, dtype=bool)]
    if height != width or height < 2 or (above != x.lift(0)).any():
        return _vecdot(x[..., None, :], columns[..., None, :, :])
    rows = (_vecdot(x[..., k : k + 1, : k + 1], columns[..., : k + 1]) for k in range(height))
    return x.like(np.stack([row.ids for row in rows], axis=-2))


def _addmm(bias: Any, x: Any, y: Any, /, *, alpha: float = 1) -> Array:
    if _number("alpha", alpha) == 0:
        raise TraceError("alpha must not be 0")
    return _matmul(x, y if alpha == 1 else y * alpha, bias)


def _take(table: Any, places: Any, /) -> Array:
    if isinstance(table, Array):
        raise TraceError("the table must be a constant")
    return places.like(places.tape.gather(table, places.ids))


def _embedding(table: Any, row: Any, /) -> Array:
    return _take(table, (row * table.shape[1])[..., None] + np.arange(table.shape[1]))


def _diag_embed(x: Array, /) -> Array:
    return x.like(np.where(np.eye(x.shape[-1], dtype=bool), x.ids[..., None], x.lift(0)))


def _inverse_root(matrices: Array, /) -> Array:
    """As CIIRL's function of that name, which reads only the lower triangles."""
    side, ids = matrices.shape[-1], matrices.ids
    if not ids.size:
        return matrices
    below = np.tri(side, k=-1, dtype=bool)
    stack = np.where(below, ids, ids.swapaxes(-1, -2)).reshape(-1, side, side)
    found = matrices.like(np.stack([*map(matrices.tape.eliminate, stack)]).reshape(ids.shape))
    scale = 1 / formula("sqrt", found.like(found.ids.diagonal(0, -2, -1)))
    return found.like(np.where(below, (found * scale[..., None]).ids, _diag_embed(scale).ids))


COMPARISONS: dict[str, Callable[..., Array]] = {
    **{name: _binary(name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda x, /, other: formula("lt", other, x),
    "ge": lambda x, /, other: formula("le", other, x),
    "isnan": lambda x, /: formula("ne", x, x),
}
SELECTIONS: dict[str, Callable[..., Any]] = {
    **{name: _binary(name) for name in ("maximum", "minimum")},
    "clamp": _clamp,
    "where": lambda condition, x, /, other: formula("choose", condition, x, other),
    "amax": partial(_fold, "maximum"),
    "max": _max,
    "argmax": lambda x, /, dim, keepdim=False: _max(x, dim, keepdim)[1],
    "diag_embed": _diag_embed,
    "take": _take,
    "embedding": _embedding,
}
"""These and the comparisons are right as they are for every type."""

ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": _add,
    "sub": _sub,
    "mul": _binary("mul"),
    "neg": lambda x, /: x * -1,
    "abs": _unary("fabs"),
    "square": lambda x, /: x * x,
    "pow": _pow,
    "round": _unary("rint"),
    "sum": _sum,
    "cumsum": _cumsum,
    "masked_fill": lambda x, /, mask, value: formula("choose", mask, value, x),
    "new_full": lambda x, size, value, /: x.like(x.lift(np.full(size, _number("the fill", value)))),
}
"""Where torch gives integers or truths, these results must be converted."""

LOGIC: dict[str, Callable[..., Array]] = {
    "bitwise_and": _binary("mul"),
    "bitwise_or": _binary("maximum"),
    "bitwise_not": lambda x, /: 1 - x,
}
"""For truths alone."""

REAL: dict[str, Callable[..., Array]] = {
    **{name: _unary(name) for name in ("sqrt", "exp", "log", "atan")},
    "div": _binary("div"),
    "addcmul": _addcmul,
    "addcdiv": lambda z, x, y, /, *, value=1: _add(z, x / y, alpha=value),
    "lerp": lambda x, y, /, weight: _addcmul(x, y - x, weight),
    "prelu": _prelu,
    "sigmoid": lambda x, /: 1 / (1 + formula("exp", x * -1)),
    "nan_to_num": lambda x, /, nan=None: formula("nan_to_num", x, nan or 0, _LARGEST, -_LARGEST),
    "logaddexp": _logaddexp,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "vecdot": _vecdot,
    "vector_norm": lambda x, /, *, dim, keepdim=False: formula("sqrt", _sum(x * x, dim, keepdim)),
    "matmul": lambda x, y, /: _matmul(x, y),
    "addmm": _addmm,
    "baddbmm": _addmm,
    "inverse_root": _inverse_root,
}
"""For floating-point results alone."""
