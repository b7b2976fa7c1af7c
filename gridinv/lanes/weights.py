"""Constant matrices, packed for the machine's products.

A matrix is cut into tiles of a few columns, and each tile lists only the rows that it uses, so
zeros cost nothing. A large matrix is first split, block of columns by block, into the rows that
matter one by one and a rest of low rank. That is what a feeder's impedance matrix is like: all
the distant loads act on a neighbourhood through the few lines that lead to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha1
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from scipy import linalg

from gridinv.lanes.machine import Layout

# An entry below this share of its column's largest is the rounding error of a zero.
_ZERO = 1e-10
# Matrices with this many entries are split, in blocks of this many columns.
_LARGE, _BLOCK = 300_000, 96
# A row with less leverage than this is much like many others.
_LEVERAGE = 0.02
# Singular values below this share of the largest are the rounding errors of float32.
_ROUNDING = 3e-7


@dataclass(frozen=True, eq=False)
class Data:
    """Constants that programs share, and their copy on each device."""

    words: np.ndarray
    placed: dict[torch.device, torch.Tensor] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True, eq=False)
class Packed(Data):
    """x @ matrix = ([x, x @ inner] @ tiles)[columns].

    Attributes:
        words: Where each tile's rows start, and the last one's end. Then, from `offset` on, the
            weights of each of those rows.
        rows: The row of the matrix that each is.
    """

    offset: int
    tiles: int
    rows: np.ndarray
    columns: np.ndarray
    inner: "Packed | None"


_SHARED: WeakValueDictionary[tuple, Any] = WeakValueDictionary()


def listed(numbers: np.ndarray) -> Data:
    """The numbers one after another."""
    return _shared(numbers, None, lambda own: Data(own.flatten().view(np.int32)))


def pack(matrix: np.ndarray, layout: Layout) -> Packed:
    build = _split if matrix.size >= _LARGE else _tiled
    return _shared(matrix, layout, lambda own: build(own, layout))


def _shared(numbers: np.ndarray, form: Layout | None, make: Callable[[np.ndarray], Data]) -> Any:
    """Equal numbers share one copy, for as long as a program holds it."""
    numbers = np.ascontiguousarray(numbers, dtype=np.float32)
    key = (form, numbers.shape, sha1(numbers.data, usedforsecurity=False).digest())
    if (data := _SHARED.get(key)) is None:
        data = _SHARED[key] = make(numbers)
    return data


def _tiled(matrix: np.ndarray, layout: Layout, inner: Packed | None = None) -> Packed:
    (height, width), (tile, stride) = matrix.shape, layout
    size, tiles = np.abs(matrix), -(-width // tile)
    kept = np.zeros((tiles * tile, height), dtype=np.float32)
    np.copyto(kept[:width].T, matrix, where=size > np.maximum(_ZERO * size.max(0), 1e-30))
    kept = kept.reshape(tiles, tile, height)
    owner, rows = (kept != 0).any(1).nonzero()
    counts = np.bincount(owner, minlength=tiles)
    padded = -(-counts // stride) * stride
    starts = np.concatenate([[0], padded.cumsum()])
    places = np.arange(len(rows)) + (starts[:-1] - (counts.cumsum() - counts))[owner]
    offset = -(-len(starts) // 4) * 4  # a GPU loads four weights at once
    words = np.zeros(offset + tile * starts[-1], dtype=np.int32)
    words[: len(starts)] = starts
    words[offset:].view(np.float32).reshape(-1, tile)[places] = kept[owner, :, rows]
    used = np.zeros(starts[-1], dtype=np.intp)  # the padding repeats a row, with no weight
    used[places] = np.arange(len(rows))
    return Packed(words, offset, tiles, rows[np.maximum.accumulate(used)], np.arange(width), inner)


def _split(matrix: np.ndarray, layout: Layout) -> Packed:
    near, lefts, rights = matrix.copy(), [], []
    for start in range(0, matrix.shape[1], _BLOCK):
        columns = slice(start, start + _BLOCK)
        scale = np.abs(matrix[:, columns]).max(0).clip(1e-30)
        block = matrix[:, columns].astype(float) / scale
        used = np.flatnonzero(np.abs(block).max(1) > _ZERO)
        leverage = (_factors(block[used], whiten=True)[0] ** 2).sum(1)
        far = used[leverage < _LEVERAGE]
        left, right = _factors(block[far], whiten=False)
        if (len(right) + layout.tile) * (len(far) + _BLOCK) < len(far) * right.shape[1]:
            near[far, columns] = 0
            lefts.append(np.zeros((len(matrix), len(right)), dtype=np.float32))
            rights.append(np.zeros((len(right), matrix.shape[1]), dtype=np.float32))
            lefts[-1][far], rights[-1][:, columns] = left, right * scale
    if not sum(map(len, rights)):
        return _tiled(matrix, layout)
    return _tiled(np.vstack([near, *rights]), layout, _tiled(np.hstack(lefts), layout))


def _factors(block: np.ndarray, whiten: bool) -> tuple[np.ndarray, np.ndarray]:
    """U S, or U, and Vᵀ of the block's singular value decomposition, cut at its rank."""
    squares, axes = linalg.eigh(block.T @ block)
    kept = squares > _ROUNDING**2 * max(squares[-1], 1e-30)
    return block @ axes[:, kept] / (np.sqrt(squares[kept]) if whiten else 1), axes[:, kept].T
