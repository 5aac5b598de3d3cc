"""Kernels for compressed matrices. Every float32 and float64 step is Kaldi's, so the bits are too.

Indexes are unsigned in the inner loops, which spares a test for negatives and lets them vectorize.
"""

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel

f32, f64, i32, u64 = np.float32, np.float64, np.int32, np.uint64

_CM, _CM2, _CM3 = 1, 2, 3
_HEADER = 16
_TILE_ROWS = 64


@inline
def _uint16(data: Bytes, at: int) -> int:
    return int(data[u64(at)]) | int(data[u64(at + 1)]) << 8


@inline
def _uint32(data: Bytes, at: int) -> int:
    return _uint16(data, at) | _uint16(data, at + 2) << 16


@inline
def _float32(data: Bytes, at: int) -> np.float32:
    return np.uint32(_uint32(data, at)).view(f32)


@inline
def _knot(data: Bytes, header: int, column: int, which: int) -> np.float32:
    stored = f32(_uint16(data, header + _HEADER + 8 * column + 2 * which))
    return _float32(data, header) + _float32(data, header + 4) * f32(1 / 65535) * stored


@inline
def _turn(data: Bytes, at: int, rows: int, count: int, width: int, tile: Array, stride: int) -> None:
    """Copy `count` rows of `width` columns, stored by columns, into `tile` by rows, four bytes a word."""
    for word in range((width + 3) // 4):
        a = u64(at + 4 * word * rows)
        b = u64(at + min(4 * word + 1, width - 1) * rows)
        c = u64(at + min(4 * word + 2, width - 1) * rows)
        d = u64(at + min(4 * word + 3, width - 1) * rows)
        for row in range(u64(count)):
            packed = data[a + row] | data[b + row] << 8 | data[c + row] << 16 | data[d + row] << 24
            tile[row * u64(stride) + u64(word)] = packed


@inline
def _expand(codes: Bytes, knots: Array, count: int, out: Array, to: int) -> None:
    for i in range(u64(count)):
        code = f32(codes[i])
        a, b, c, d = knots[0, i], knots[1, i], knots[2, i], knots[3, i]
        upper, top = code > f32(64), code > f32(192)
        low = c if top else b if upper else a
        high = d if top else c if upper else b
        base = f32(192) if top else f32(64) if upper else f32(0)
        step = 1 / 63 if top else 1 / 128 if upper else 1 / 64
        out[u64(to) + i] = f64(low) + f64((high - low) * (code - base)) * step


@kernel
def decode_matrices(data: Bytes, items: Ints, out: Array, frames: int, width: int) -> int:
    """Decode the items (see `compression.decode`) into the flat `out`. Return the first bad one, or -1."""
    stride = (width + 3) // 4
    tile = np.empty(_TILE_ROWS * stride, np.uint32)
    codes = tile.view(np.uint8)
    knots = np.empty((4, width), f32)
    for item in range(items.shape[1]):
        header, kind, first, stop = items[0, item], items[1, item], items[2, item], items[3, item]
        column, destination = items[4, item], items[5, item]
        if not (0 <= header <= len(data) - _HEADER and _CM <= kind <= _CM3):
            return item
        rows, columns = _uint32(data, header + 8), _uint32(data, header + 12)
        if max(rows, columns) >= 1 << 31:
            return item
        per_column = rows + 8 if kind == _CM else 2 * rows if kind == _CM2 else rows
        if columns * per_column > len(data) - header - _HEADER:
            return item
        if not (0 <= first <= stop <= rows and 0 <= column <= columns - width):
            return item
        if not 0 <= destination <= frames - (stop - first):
            return item
        low, span, body = _float32(data, header), f64(_float32(data, header + 4)), header + _HEADER
        to = (destination - first) * width
        if kind == _CM:
            for i in range(width):
                for which in range(4):
                    knots[which, i] = _knot(data, header, column + i, which)
            for top in range(first, stop, _TILE_ROWS):
                count = min(_TILE_ROWS, stop - top)
                _turn(data, body + 8 * columns + column * rows + top, rows, count, width, tile, stride)
                for row in range(count):
                    _expand(codes[4 * stride * row :], knots, width, out, to + (top + row) * width)
        elif kind == _CM2:
            step = f32(span * (1 / 65535))
            for row in range(first, stop):
                at, start = u64(body + 2 * (row * columns + column)), u64(to + row * width)
                for j in range(u64(width)):
                    code = data[at + j + j] | data[at + j + j + u64(1)] << 8
                    out[start + j] = low + f32(i32(code)) * step
        else:
            step = f32(span * (1 / 255))
            for row in range(first, stop):
                at, start = u64(body + row * columns + column), u64(to + row * width)
                for j in range(u64(width)):
                    out[start + j] = low + f32(data[at + j]) * step
    return -1


@inline
def _quantize(value: np.float32, low: np.float32, span: np.float32, most: int) -> np.int32:
    share = min(max((value - low) / span, f32(0)), f32(1))
    return i32(f64(share * f32(most)) + 0.499)


@inline
def _select(levels: Array, rank: int, least: int, most: int) -> int:
    """Return item `rank` of the sorted levels. Halving by counts vectorizes, and no order slows it."""
    while least < most:
        middle, count = i32((least + most) >> 1), i32(0)
        for i in range(len(levels)):
            count = i32(count + (levels[i] <= middle))
        least, most = (least, int(middle)) if count > rank else (int(middle) + 1, most)
    return least


@inline
def _store_knots(levels: Array, stored: Bytes, at: int) -> None:
    rows, least, most = len(levels), i32(65535), i32(0)
    for i in range(rows):
        least, most = min(least, levels[i]), max(most, levels[i])
    knot = -1
    for which in range(4):
        rank = which if rows < 5 else rows - 1 if which == 3 else rows // 4 * (3 if which == 2 else which)
        if 0 < rank < rows - 1:
            level = _select(levels, rank, int(least), int(most))
        else:
            level = int(least if rank == 0 else most)
        knot = min(max(level, knot + 1), 65532 + which)
        stored[at + 2 * which], stored[at + 2 * which + 1] = knot & 255, knot >> 8


@inline
def _store_column(values: Array, stored: Bytes, column: int, to: int) -> None:
    a, b = _knot(stored, 0, column, 0), _knot(stored, 0, column, 1)
    c, d = _knot(stored, 0, column, 2), _knot(stored, 0, column, 3)
    for i in range(len(values)):
        value = values[i]
        bottom, middle = value < b, value < c
        low = a if bottom else b if middle else c
        high = b if bottom else c if middle else d
        steps = f32(64) if bottom else f32(128) if middle else f32(63)
        base = i32(0) if bottom else i32(64) if middle else i32(192)
        place = (value - low) / (high - low) * steps
        place = (
            min(place, steps) if (place > f32(0)) & (place < f32(2**31)) else f32(0)
        )  # Knots can coincide.
        stored[u64(to) + u64(i)] = base + i32(f64(place) + 0.5)


@kernel
def encode_matrix(values: Array, rows: int, columns: int, kind: int, stored: Bytes) -> None:
    """Fill in what follows the header of `stored`, from the flat `values`."""
    low, span = _float32(stored, 0), _float32(stored, 4)
    if kind == _CM2:
        for i in range(len(values)):
            level = _quantize(values[i], low, span, 65535)
            stored[u64(_HEADER + 2 * i)], stored[u64(_HEADER + 2 * i + 1)] = level & 255, level >> 8
    elif kind == _CM3:
        for i in range(len(values)):
            stored[u64(_HEADER + i)] = _quantize(values[i], low, span, 255)
    else:
        band, levels = np.empty((16, rows), f32), np.empty(rows, i32)  # 16 columns are one cache line.
        for column in range(columns):
            if column % 16 == 0:
                for row in range(rows):
                    for j in range(min(16, columns - column)):
                        band[j, row] = values[u64(row * columns + column + j)]
            picked = band[column % 16]
            for row in range(rows):
                levels[row] = _quantize(picked[row], low, span, 65535)
            _store_knots(levels, stored, _HEADER + 8 * column)
            _store_column(picked, stored, column, _HEADER + 8 * columns + column * rows)
