"""Kernels that cut stored matrices, posteriors and graphs into the payloads of egs."""

import numpy as np

from stoker.core import _libc
from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.kaldi.egs._graphs import ARCS, OFFSETS, STATES

f32, i32, u64 = np.float32, np.int32, np.uint64

_ROWS_AT = 8  # In the header of a compressed matrix.


@inline
def _put(out: Bytes, at: int, value: int) -> None:
    for i in range(4):
        out[u64(at + i)] = value >> 8 * i & 255


@inline
def _put_cell(out: Bytes, at: int, value: int) -> None:
    out[u64(at)] = 4
    _put(out, at + 1, value)


@kernel
def cut_matrices(
    data: Bytes, places: Ints, header: int, lines: int, step: int, out: Bytes, offsets: Ints
) -> None:
    """Copy rows of stored matrices, repeating the first or last row beyond the ends.

    The rows of `places` give each piece's matrix (first byte and rows) and its own first row and rows.
    After its `header`, a matrix has `lines` runs of `step` bytes for each row.
    """
    source, target = np.int64(data.ctypes.data), np.int64(out.ctypes.data)
    for i in range(places.shape[1]):
        at, rows, first, count, to = places[0, i], places[1, i], places[2, i], places[3, i], offsets[i]
        before = min(max(-first, 0), count)
        after = min(max(first + count - rows, 0), count)
        if header:
            _libc.memmove(target + to, source + at, header)
            _put(out, to + _ROWS_AT, count)
        at, to, inside = at + header, to + header, count - before - after
        for _ in range(lines):
            _libc.memmove(target + to + before * step, source + at + (first + before) * step, inside * step)
            if step == 1:
                for row in range(before):
                    out[u64(to + row)] = data[u64(at)]
                for row in range(count - after, count):
                    out[u64(to + row)] = data[u64(at + rows - 1)]
            else:
                for row in range(before):
                    _libc.memmove(target + to + row * step, source + at, step)
                for row in range(count - after, count):
                    _libc.memmove(target + to + row * step, source + at + (rows - 1) * step, step)
            at, to = at + rows * step, to + count * step


@inline
def sort_pairs(pairs: Array) -> None:
    """Sort (id, value) pairs that lie flat, by Shell's method."""
    count, gap = len(pairs) // 2, 1
    while gap < count // 3:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, count):
            column, value, j = pairs[2 * i], pairs[2 * i + 1], i
            while j >= gap and (
                pairs[2 * (j - gap)] > column
                or (pairs[2 * (j - gap)] == column and pairs[2 * (j - gap) + 1] > value)
            ):
                pairs[2 * j], pairs[2 * j + 1] = pairs[2 * (j - gap)], pairs[2 * (j - gap) + 1]
                j -= gap
            pairs[2 * j], pairs[2 * j + 1] = column, value
        gap //= 3


@kernel
def cut_posteriors(
    pairs: Array, row_ends: Ints, places: Ints, weights: Array, columns: int, out: Bytes, offsets: Ints
) -> None:
    """Write weighted frames as stored sparse rows: sorted, with equal columns added and zeros dropped.

    The rows of `places` give each chunk's first frame, its frames, and the end of its utterance's frames.
    """
    to = done = offsets[0] = 0
    for i in range(places.shape[1]):
        for frame in range(places[0, i], places[0, i] + places[1, i]):
            head, weight = to, weights[done]
            to, done = to + 13, done + 1
            if frame < places[2, i]:
                at, stop = 2 * row_ends[frame], 2 * row_ends[frame + 1]
                if stop - at > 2:
                    sort_pairs(pairs[at:stop])
                while at < stop:
                    column, total = pairs[u64(at)], f32(0)
                    while at < stop and pairs[u64(at)] == column:
                        total += f32(pairs[u64(at + 1)]) * weight
                        at += 2
                    if total != 0:
                        _put_cell(out, to, int(column))
                        _put_cell(out, to + 5, int(f32(total).view(i32)))
                        to += 10
            out[u64(head)], out[u64(head + 1)], out[u64(head + 2)] = 83, 86, 32  # "SV "
            _put_cell(out, head + 3, columns)
            _put_cell(out, head + 8, (to - head - 13) // 10)
        offsets[i + 1] = to


@kernel
def cut_graphs(words: Array, places: Ints, out: Array, starts: Ints) -> None:
    """Write the states of a range of times between a new start and a new end. Properties are left to fill in.

    The rows of `places` give each chunk's graph, its first state, its first state of the second frame, and
    the state after its last.
    """
    for i in range(places.shape[1]):
        graph, first, second, stop = places[0, i], places[1, i], places[2, i], places[3, i]
        offsets, own = words[graph + OFFSETS :], out[starts[i] :]
        entries = offsets[words[graph + STATES] + 1 + 3 * offsets[first] :]
        last, epsilons, arcs = stop - first + 1, second - first, offsets[stop] - offsets[first]
        for j in range(OFFSETS):
            own[j] = words[graph + j]
        own[STATES], own[ARCS], own[ARCS + 1], own[OFFSETS] = last + 1, epsilons + arcs, 0, 0
        for state in range(last):
            own[u64(OFFSETS + 1 + state)] = offsets[u64(first + state)] - offsets[first] + epsilons
        own[OFFSETS + 1 + last] = epsilons + arcs + 1
        to = OFFSETS + last + 2
        for state in range(epsilons):
            own[to], own[to + 1], own[to + 2] = 0, 0, state + 1
            to += 3
        for j in range(0, 3 * arcs, 3):
            own[u64(to + j)], own[u64(to + j + 1)] = entries[u64(j)], entries[u64(j + 1)]
            own[u64(to + j + 2)] = min(entries[u64(j + 2)] - first + 1, last)
        to += 3 * arcs
        own[to], own[to + 1], own[to + 2] = -1, 0, -1
