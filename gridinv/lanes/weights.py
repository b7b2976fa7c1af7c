"""Constant matrices, packed for the machine's products.

A matrix is cut into tiles of a few columns, and each tile lists only the rows that it uses, so
zeros cost nothing. A large matrix is first split, block of columns by block, into the rows that
matter one by one and a rest of low rank. That is what a feeder's impedance matrix is like: all
the distant loads act on a neighbourhood through the few lines that lead to it.
"""

from dataclasses import dataclass
from hashlib import blake2b
from weakref import WeakValueDictionary

import numpy as np
from scipy import linalg

from gridinv.lanes.machine import TILE

# An entry below this share of its column's largest is the rounding error of a zero.
_ZERO = 1e-10
# Matrices with this many entries are split, in blocks of this many columns.
_LARGE, _BLOCK = 300_000, 8 * TILE
# A row with less leverage than this is much like many others.
_LEVERAGE = 0.02
# Singular values below this share of the largest are the rounding errors of float32.
_ROUNDING = 3e-7


@dataclass(frozen=True, eq=False)
class Packed:
    """x @ matrix = [x, x @ inner] @ tiles.

    Attributes:
        tiles: For each TILE columns, the rows that they use and the weights in those rows.
    """

    tiles: list[tuple[np.ndarray, np.ndarray]]
    inner: "Packed | None"
    columns: int


_PACKED: WeakValueDictionary[tuple, Packed] = WeakValueDictionary()


def pack(matrix: np.ndarray) -> Packed:
    """Equal matrices share one packing, for as long as a tape holds it."""
    matrix = np.ascontiguousarray(matrix, dtype=np.float32)
    key = (matrix.shape, blake2b(matrix.data, digest_size=16).digest())
    packed = _PACKED.get(key)
    if packed is None:
        packed = _PACKED[key] = _split(matrix) if matrix.size >= _LARGE else _tiled(matrix, None)
    return packed


def _tiled(matrix: np.ndarray, inner: Packed | None) -> Packed:
    size = np.abs(matrix)
    kept = np.where(size > np.maximum(_ZERO * size.max(0), 1e-30), matrix, 0).astype(np.float32)
    kept = np.pad(kept, [(0, 0), (0, -matrix.shape[1] % TILE)]).reshape(len(matrix), -1, TILE)
    used = np.count_nonzero(kept, axis=2) > 0
    used[0] |= ~used.any(0)  # the machine's loops run at least once
    rows = [np.flatnonzero(column) for column in used.T]
    return Packed([(own, kept[own, k]) for k, own in enumerate(rows)], inner, matrix.shape[1])


def _split(matrix: np.ndarray) -> Packed:
    near, lefts, rights = matrix.copy(), [], []
    for start in range(0, matrix.shape[1], _BLOCK):
        columns = slice(start, start + _BLOCK)
        scale = np.abs(matrix[:, columns]).max(0).clip(1e-30)
        block = matrix[:, columns].astype(float) / scale
        used = np.flatnonzero(np.abs(block).max(1) > _ZERO)
        leverage = (_factors(block[used], whiten=True)[0] ** 2).sum(1)
        far = used[leverage < _LEVERAGE]
        left, right = _factors(block[far], whiten=False)
        if (len(right) + TILE) * (len(far) + _BLOCK) < len(far) * right.shape[1]:
            near[far, columns] = 0
            lefts.append(np.zeros((len(matrix), len(right)), dtype=np.float32))
            rights.append(np.zeros((len(right), matrix.shape[1]), dtype=np.float32))
            lefts[-1][far], rights[-1][:, columns] = left, right * scale
    if not sum(map(len, rights)):
        return _tiled(matrix, None)
    return _tiled(np.vstack([near, *rights]), _tiled(np.hstack(lefts), None))


def _factors(block: np.ndarray, whiten: bool) -> tuple[np.ndarray, np.ndarray]:
    """U S, or U, and Vᵀ of the block's singular value decomposition, cut at its rank."""
    squares, axes = linalg.eigh(block.T @ block)
    kept = squares > _ROUNDING**2 * max(squares[-1], 1e-30)
    return block @ axes[:, kept] / (np.sqrt(squares[kept]) if whiten else 1), axes[:, kept].T
