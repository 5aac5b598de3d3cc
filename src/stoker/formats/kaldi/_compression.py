"""Kernels for compressed matrices. Every float32 and float64 step is Kaldi's, so the bits are too.

Indexes are unsigned in the inner loops, which spares a test for negatives and lets them vectorize.
"""

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel

f32, f64, i32, u64 = np.float32, np.float64, np.int32, np.uint64

_CM, _CM2, _CM3 = 1, 2, 3
_HEADER = 16
_TABLE_ROWS = 320
_BAND_COLUMNS = 16  # One cache line of each row.
_CODES = np.arange(256).astype(np.uint8)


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
    level = f32(_uint16(data, header + _HEADER + 8 * column + 2 * which))
    return _float32(data, header) + _float32(data, header + 4) * f32(1 / 65535) * level


@inline
def _expand(data: Bytes, header: int, column: int, codes: Bytes, out: Array) -> None:
    """Decode `codes` of one column of a `CM` matrix."""
    a, b = _knot(data, header, column, 0), _knot(data, header, column, 1)
    c, d = _knot(data, header, column, 2), _knot(data, header, column, 3)
    zero = f32(0)
    for i in range(len(codes)):
        code = f32(codes[i])
        bottom, middle = code - f32(64), code - f32(192)
        low = c if middle > zero else b if bottom > zero else a
        rise = (d - c) * middle if middle > zero else (c - b) * bottom if bottom > zero else (b - a) * code
        out[i] = f64(low) + f64(rise) * (1 / 63 if middle > zero else 1 / 128 if bottom > zero else 1 / 64)


@inline
def _decode_band(
    data: Bytes, header: int, column: int, at: int, rows: int, count: int, band: Array, out: Array, width: int
) -> None:
    """Decode `count` rows of four columns, which start at `data[at]`, into rows of `width` in `out`."""
    a, b, c, d = data[at:], data[at + rows :], data[at + 2 * rows :], data[at + 3 * rows :]
    to = u64(0)
    if count > _TABLE_ROWS:  # Decoding each of the 256 codes once is then less work.
        for i in range(4):
            _expand(data, header, column + i, _CODES, band[i * _TABLE_ROWS :])
        for row in range(u64(count)):
            out[to], out[to + u64(1)] = band[a[row]], band[u64(_TABLE_ROWS) + b[row]]
            out[to + u64(2)] = band[u64(2 * _TABLE_ROWS) + c[row]]
            out[to + u64(3)] = band[u64(3 * _TABLE_ROWS) + d[row]]
            to += u64(width)
    else:
        for i in range(4):
            start = at + i * rows
            _expand(data, header, column + i, data[start : start + count], band[i * _TABLE_ROWS :])
        for row in range(u64(count)):
            for i in range(4):
                out[to + u64(i)] = band[u64(i * _TABLE_ROWS) + row]
            to += u64(width)


@kernel
def decode_matrices(data: Bytes, items: Ints, out: Array, frames: int, width: int) -> int:
    """Decode the items (see `compression.decode`) into the flat `out`. Return the first bad one, or -1."""
    band = np.empty(4 * _TABLE_ROWS, f32)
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
            at, count, rest = (
                body + 8 * columns + column * rows + first,
                stop - first,
                out[destination * width :],
            )
            if width >= 4:
                for left in range(0, width, 4):
                    i = min(left, width - 4)  # The last band may overlap the one before it.
                    _decode_band(data, header, column + i, at + i * rows, rows, count, band, rest[i:], width)
            else:
                for i in range(width):
                    _expand(data, header, column + i, _CODES, band)
                    for row in range(count):
                        rest[row * width + i] = band[data[at + i * rows + row]]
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
def _padded(rows: int) -> int:
    """Return the length at which a vectorized loop leaves no items over for a slow one."""
    return (rows + 31) // 32 * 32


@inline
def _store_knots(levels: Array, rows: int, payload: Bytes, at: int) -> None:
    least, most = i32(65535), i32(0)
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
        payload[at + 2 * which], payload[at + 2 * which + 1] = knot & 255, knot >> 8


@inline
def _store_column(values: Array, payload: Bytes, column: int, to: int) -> None:
    a, b = _knot(payload, 0, column, 0), _knot(payload, 0, column, 1)
    c, d = _knot(payload, 0, column, 2), _knot(payload, 0, column, 3)
    for i in range(len(values)):
        value = values[i]
        bottom, middle = value < b, value < c
        low = a if bottom else b if middle else c
        high = b if bottom else c if middle else d
        steps = f32(64) if bottom else f32(128) if middle else f32(63)
        base = i32(0) if bottom else i32(64) if middle else i32(192)
        place = (value - low) / (high - low) * steps  # Not finite if the knots coincide.
        place = min(place, steps) if (place > f32(0)) & (place < f32(2**31)) else f32(0)
        payload[u64(to) + u64(i)] = base + i32(f64(place) + 0.5)


@inline
def _extremes(values: Array) -> tuple[np.float32, np.float32]:
    """Return the least and the greatest value, or a NaN. As integers in the floats' order, it vectorizes."""
    least, most = i32(2**31 - 1), i32(-(2**31))
    for i in range(len(values)):
        bits = f32(values[i]).view(i32)
        ordered = i32(bits ^ (bits >> 31 & 0x7FFFFFFF))
        least, most = min(least, ordered), max(most, ordered)
    low = i32(least ^ (least >> 31 & 0x7FFFFFFF)).view(f32)
    if low == 0:  # Kaldi keeps the first of 0 and -0.
        for i in range(len(values)):
            if values[i] == 0:
                low = values[i]
                break
    return low, i32(most ^ (most >> 31 & 0x7FFFFFFF)).view(f32)


@inline
def _store_int32(payload: Bytes, at: int, value: int) -> None:
    for i in range(4):
        payload[at + i] = value >> 8 * i & 255


@inline
def _store_columns(
    values: Array, rows: int, columns: int, band: Array, levels: Array, payload: Bytes
) -> None:
    low, span = _float32(payload, 0), _float32(payload, 4)
    padded = levels[: _padded(rows)]
    for row in range(rows, len(padded)):
        padded[row] = 1 << 16
    for column in range(columns):
        if column % _BAND_COLUMNS == 0:
            for row in range(rows):
                for j in range(min(_BAND_COLUMNS, columns - column)):
                    band[u64(j * rows + row)] = values[u64(row * columns + column + j)]
        picked = band[column % _BAND_COLUMNS * rows :][:rows]
        for row in range(rows):
            padded[row] = _quantize(picked[row], low, span, 65535)
        _store_knots(padded, rows, payload, _HEADER + 8 * column)
        _store_column(picked, payload, column, _HEADER + 8 * columns + column * rows)


@kernel
def encode_matrices(frames: Array, columns: int, kinds: Ints, counts: Ints, offsets: Ints, out: Bytes) -> int:
    """Encode the matrices in the flat `frames`. Return the first that cannot be, or -1."""
    longest = first = 0
    for item in range(len(counts)):
        longest = max(longest, counts[item] if kinds[item] == _CM else 0)
    band, levels = np.empty(min(_BAND_COLUMNS, columns) * longest, f32), np.empty(_padded(longest), i32)
    for item in range(len(counts)):
        rows, payload = counts[item], out[offsets[item] : offsets[item + 1]]
        values = frames[first : first + rows * columns]
        first += rows * columns
        low, high = _extremes(values)
        span = f32(f32(f64(low) + (1 + abs(f64(low)))) if high == low else high) - low
        if not 0 < span < np.inf:
            return item
        _store_int32(payload, 0, int(f32(low).view(i32)))
        _store_int32(payload, 4, int(f32(span).view(i32)))
        _store_int32(payload, 8, rows)
        _store_int32(payload, 12, columns)
        if kinds[item] == _CM2:
            for i in range(len(values)):
                level = _quantize(values[i], low, span, 65535)
                payload[u64(_HEADER + 2 * i)], payload[u64(_HEADER + 2 * i + 1)] = level & 255, level >> 8
        elif kinds[item] == _CM3:
            for i in range(len(values)):
                payload[u64(_HEADER + i)] = _quantize(values[i], low, span, 255)
        else:
            _store_columns(values, rows, columns, band, levels, payload)
    return -1
