"""Loops over the pieces of a batch. Piece `i` has `counts[i]` frames and starts at frame `at[i]`.

Arrays of numbers are flat, with `dim` numbers a frame. Inner loops use unsigned indices, so that they need
no test for negatives and can be vectorized. A frame's result never depends on how its record was cut.
"""

import numpy as np

from stoker.core import _libc
from stoker.core._hash import uniform
from stoker.core.arrays import Array, Bytes, Hashes, Ints
from stoker.core.jit import inline, kernel
from stoker.transforms.features._uncached import UNCACHED_BYTES, copy_uncached, fence

_WARP_DRAWS = 1 << 40  # The first random number of the time warp. Those of the masks count from 0.
_TILE = 2048  # How many numbers are worked on at a time, so that they stay in the first cache.


@kernel
def clip_spans(
    starts: Ints, counts: Ints, lengths: Ints, at: Ints, step: int, shift: int, width: int, spans: Ints
) -> None:
    """Find the input under each piece: the start, count and place of what its record has, and its size."""
    for i in range(len(at)):
        first, size = starts[i] * step + shift, (counts[i] - 1) * step + width
        if counts[i] == 0:
            first = size = 0
        start, stop = max(first, 0), min(first + size, lengths[i])
        spans[0, i], spans[1, i], spans[2, i], spans[3, i] = start, stop - start, at[i] + start - first, size


@kernel
def repeat_edges(out: Bytes, size: int, at: Ints, counts: Ints, firsts: Ints, present: Ints) -> None:
    """Complete each piece, of which `present` frames from `firsts` on are there. A frame has `size` bytes."""
    origin = np.int64(out.ctypes.data)
    for i in range(len(at)):
        if 0 < present[i] < counts[i]:
            last = firsts[i] + present[i] - 1
            for frame in range(at[i], firsts[i]):
                _libc.memmove(origin + frame * size, origin + firsts[i] * size, size)
            for frame in range(last + 1, at[i] + counts[i]):
                _libc.memmove(origin + frame * size, origin + last * size, size)


@kernel
def splice(
    frames: Bytes, firsts: Ints, counts: Ints, size: int, step: int, width: int, out: Bytes, at: Ints
) -> None:
    """Make frame `t` of a piece from the `width` frames of `size` bytes at `firsts + t * step`.

    It goes backward, so that a piece may lie at the start of its own place if `step <= width`.
    """
    source, target = np.int64(frames.ctypes.data), np.int64(out.ctypes.data)
    for i in range(len(at)):
        for t in range(counts[i] - 1, -1, -1):
            place, first = (at[i] + t) * width, firsts[i] + t * step
            if len(out) >= UNCACHED_BYTES:
                copy_uncached(target + place * size, source + first * size, width * size)
            else:
                _libc.memmove(target + place * size, source + first * size, width * size)
    fence()


@inline
def _add_pair(
    sums: Array, size: int, values: Array, after: int, before: int, weight: float, odd: int
) -> None:
    ahead, behind = np.uint64(after), np.uint64(before)
    if odd:
        for k in range(np.uint64(size)):
            sums[k] += weight * (values[ahead + k] - values[behind + k])
    else:
        for k in range(np.uint64(size)):
            sums[k] += weight * (values[ahead + k] + values[behind + k])


@kernel
def add_deltas(
    values: Array, firsts: Ints, counts: Ints, dim: int, weights: Array, out: Array, at: Ints
) -> None:
    """Write frames with their derivatives. `values` has each piece from frame `firsts` on, with margins."""
    orders, tile = len(weights), max(_TILE // max(dim, 1), 1)
    sums, size = np.empty(tile * dim, values.dtype), dim * values.itemsize
    stride = size * (orders + 1)
    for i in range(len(at)):
        for start in range(0, counts[i], tile):
            frames, first = min(tile, counts[i] - start), (firsts[i] + start) * dim
            source = np.int64(values.ctypes.data) + first * values.itemsize
            target = np.int64(out.ctypes.data) + (at[i] + start) * stride
            for order in range(orders + 1):
                if order:
                    source, middle = np.int64(sums.ctypes.data), weights[order - 1, 0]
                    for k in range(np.uint64(frames * dim)):
                        sums[k] = middle * values[np.uint64(first) + k]
                    for j in range(1, weights.shape[1]):
                        weight, gap = weights[order - 1, j], j * dim
                        if weight != 0:
                            _add_pair(sums, frames * dim, values, first + gap, first - gap, weight, order & 1)
                for t in range(frames):
                    _libc.memmove(target + t * stride + order * size, source + t * size, size)


@inline
def _draw_span(key: np.uint64, number: int, longest: int, size: int) -> tuple[int, int]:
    """Return the start and the end of mask `number`, which covers up to `longest` of `size` places."""
    width = int(uniform(key, 2 * number) * (longest + 1))
    start = int(uniform(key, 2 * number + 1) * (size - width + 1))
    return start, start + width


@inline
def _mean(values: Array, dim: int, at: int, count: int, sums: Array) -> float:
    """Return the mean of `count` frames. A sum for each column lets the loop be vectorized."""
    for k in range(dim):
        sums[k] = 0.0
    for t in range(at, at + count):
        for k in range(np.uint64(dim)):
            sums[k] += values[np.uint64(t * dim) + k]
    for k in range(1, dim):
        sums[0] += sums[k]
    return float(sums[0] / (count * dim)) if dim else 0.0


@inline
def _set(values: Array, start: int, stop: int, value: float) -> None:
    for k in range(start, stop):
        values[np.uint64(k)] = value


@kernel
def mask(
    values: Array,
    dim: int,
    at: Ints,
    starts: Ints,
    counts: Ints,
    lengths: Ints,
    keys: Hashes,
    bands: int,
    max_bins: int,
    runs: int,
    max_frames: int,
    max_fraction: float,
    value: float,
    use_mean: bool,
) -> None:
    """Mask the pieces, which are the frames from `starts` on of records with these lengths and keys."""
    sums = np.empty(dim)
    for i in range(len(at)):
        if use_mean:
            value = _mean(values, dim, at[i], counts[i], sums)
        for band in range(bands):
            low, high = _draw_span(keys[i], band, max_bins, dim)
            for t in range(at[i], at[i] + counts[i]):
                _set(values, t * dim + low, t * dim + high, value)
        for run in range(runs):
            longest = min(max_frames, int(max_fraction * lengths[i] / runs))
            start, stop = _draw_span(keys[i], bands + run, longest, lengths[i])
            start, stop = max(start - starts[i], 0), min(stop - starts[i], counts[i])
            _set(values, (at[i] + start) * dim, (at[i] + stop) * dim, value)


@kernel
def warp_time(values: Array, dim: int, at: Ints, counts: Ints, keys: Hashes, farthest: int) -> None:
    """Move one frame of each piece that is long enough, and interpolate between it and the two ends."""
    for i in range(len(at)):
        last = counts[i] - 1
        if last < 2 * farthest + 2:
            continue
        old = farthest + 1 + int(uniform(keys[i], _WARP_DRAWS) * (last - 2 * farthest - 1))
        new = old - farthest + int(uniform(keys[i], _WARP_DRAWS + 1) * (2 * farthest + 1))
        frames = values[at[i] * dim : (at[i] + counts[i]) * dim]
        before = frames.copy()
        for t in range(1, last):
            place = t * old / new if t <= new else old + (t - new) * (last - old) / (last - new)
            left, to, share = np.uint64(int(place) * dim), np.uint64(t * dim), np.float32(place % 1)
            right = left + np.uint64(dim)
            for k in range(np.uint64(dim)):
                frames[to + k] = before[left + k] + share * (before[right + k] - before[left + k])
