"""Normalizing a batch in place. Piece `i` has `counts[i]` frames of `dim` numbers, from `at[i]` on."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel

_LEAST_SLIDING_VARIANCE = 1e-10  # As in Kaldi.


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
def _add_frames(frames: Array, start: int, stop: int, sign: float, sums: Array, squares: Array) -> None:
    for t in range(start, stop):
        frame = np.uint64(t * len(sums))
        for k in range(np.uint64(len(sums))):
            value = np.float64(frames[frame + k])
            sums[k] += sign * value
            squares[k] += sign * value * value


@kernel
def normalize_each(values: Array, dim: int, at: Ints, counts: Ints, variance: bool, floor: float) -> None:
    """Normalize each piece by its own frames."""
    sums, squares = np.empty(dim), np.empty(dim)
    means, scales = np.empty(dim, values.dtype), np.empty(dim, values.dtype)
    for i in range(len(at)):
        sums[:] = squares[:] = 0.0
        _add_frames(values, at[i], at[i] + counts[i], 1.0, sums, squares)
        for k in range(dim):
            means[k] = mean = sums[k] / counts[i]
            scales[k] = 1 / np.sqrt(max(squares[k] / counts[i] - mean * mean, floor)) if variance else 1.0
        _shift_and_scale(values, dim, at[i], counts[i], means, scales, 0)


@inline
def _window(t: int, count: int, window: int, min_window: int, center: bool) -> tuple[int, int]:
    """Return the first frame by which frame `t` is normalized, and the one after the last."""
    start = max(t - (window // 2 if center else window), 0)
    stop = start + window if center else max(t + 1, min_window)
    return max(start - max(stop - count, 0), 0), min(stop, count)


@kernel
def normalize_sliding(
    values: Array,
    dim: int,
    at: Ints,
    counts: Ints,
    window: int,
    min_window: int,
    center: bool,
    variance: bool,
) -> None:
    """Normalize each frame by a window of its piece."""
    for i in range(len(at)):
        frames = values[at[i] * dim : (at[i] + counts[i]) * dim]
        before, sums, squares = frames.copy(), np.zeros(dim), np.zeros(dim)
        old_start = old_stop = 0
        for t in range(counts[i]):
            start, stop = _window(t, counts[i], window, min_window, center)
            _add_frames(before, old_start, start, -1.0, sums, squares)
            _add_frames(before, old_stop, stop, 1.0, sums, squares)
            old_start, old_stop, frame, share = start, stop, np.uint64(t * dim), 1 / (stop - start)
            for k in range(np.uint64(dim)):
                mean = sums[k] * share
                value = before[frame + k] - mean
                if variance:
                    value /= np.sqrt(max(squares[k] * share - mean * mean, _LEAST_SLIDING_VARIANCE))
                frames[frame + k] = value
