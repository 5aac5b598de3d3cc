"""Normalizing a batch in place. Piece `i` has `counts[i]` frames of `dim` numbers, from `at[i]` on."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel


@inline
def _shift_and_scale(
    values: Array, dim: int, at: int, count: int, means: Array, scales: Array, row: int
) -> None:
    norm = np.uint64(row * dim)
    for t in range(at, at + count):
        frame = np.uint64(t * dim)
        for k in range(np.uint64(dim)):
            values[frame + k] = (values[frame + k] - means[norm + k]) * scales[norm + k]


@kernel
def normalize(
    values: Array, dim: int, at: Ints, counts: Ints, rows: Ints, means: Array, scales: Array
) -> None:
    for i in range(len(at)):
        _shift_and_scale(values, dim, at[i], counts[i], means, scales, rows[i])


@inline
def _moments(values: Array, dim: int, at: int, count: int, sums: Array, squares: Array) -> None:
    for k in range(dim):
        sums[k] = squares[k] = 0.0
    for t in range(at, at + count):
        frame = np.uint64(t * dim)
        for k in range(np.uint64(dim)):
            value = np.float64(values[frame + k])
            sums[k] += value
            squares[k] += value * value


@kernel
def normalize_each(values: Array, dim: int, at: Ints, counts: Ints, variance: bool, floor: float) -> None:
    """Normalize each piece by its own frames."""
    sums, squares = np.empty(dim), np.empty(dim)
    means, scales = np.empty(dim, values.dtype), np.empty(dim, values.dtype)
    for i in range(len(at)):
        _moments(values, dim, at[i], counts[i], sums, squares)
        for k in range(dim):
            means[k] = mean = sums[k] / counts[i]
            scales[k] = 1 / np.sqrt(max(squares[k] / counts[i] - mean * mean, floor)) if variance else 1.0
        _shift_and_scale(values, dim, at[i], counts[i], means, scales, 0)
