"""Kernels that walk over Kaldi objects: to find and measure them, and to read those of no fixed layout.

An object's reader returns (status, body, end, form, rows, columns); see `codes`. It sees `data[:end]`, and the
file goes on to `limit`.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core import _libc
from stoker.core._numbers import parse_float
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.headers import Found, measure
from stoker.io._line_kernels import MARK_BYTES, is_mark

Numbers = NDArray[np.float64]

_OPEN, _CLOSE, _NEWLINE, _RETURN = 91, 93, 10, 13
_measure = inline(measure)


@inline
def int32_at(data: Bytes, at: int) -> int:
    i = np.uint64(at)
    low = int(data[i]) | int(data[i + np.uint64(1)]) << 8
    return int(np.int32(low | int(data[i + np.uint64(2)]) << 16 | int(data[i + np.uint64(3)]) << 24))


@inline
def _is_blank(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@inline
def _printed(
    data: Bytes, at: int, end: int, limit: int, kind: int, numbers: Numbers, row_ends: Ints
) -> Found:
    """Read a text object. Its numbers, and where each row ends among them, are kept while there is room."""
    body, count, rows, width, row_start, groups, inside, status = at, 0, 0, 0, 0, 0, False, c.GOOD
    bracketed = kind in (c.MATRIX, c.VECTOR, c.POSTERIOR)
    while status == c.GOOD:
        if at >= end:
            status = c.MORE if end < limit else c.CUT if inside else c.GOOD
            break
        byte = data[np.uint64(at)]
        if byte == 32:
            at += 1
        elif byte in (_NEWLINE, _RETURN) and not inside:
            break
        elif kind == c.TEXT:
            status, at = c.GOOD if byte else c.BAD_TYPE, at + 1
        elif byte in (_NEWLINE, _RETURN, _CLOSE, 59) and inside:
            size, inside = count - row_start, byte != _CLOSE
            if kind == c.MATRIX and size:
                status, width, rows = c.BAD_ROW if rows and size != width else c.GOOD, size, rows + 1
            elif kind != c.MATRIX and (inside or (kind == c.POSTERIOR and size % 2)):
                status = c.BAD_ROW
            elif kind == c.POSTERIOR:
                if rows < len(row_ends):
                    row_ends[rows] = count // 2
                rows += 1
            row_start, at = count, at + (status == c.GOOD)
        elif _is_blank(byte):
            at += 1
        elif byte == _OPEN:
            opens = not inside and (kind == c.POSTERIOR or (kind <= c.ALIGNMENT and groups + count == 0))
            status, inside, groups, at = c.GOOD if opens else c.BAD_TYPE, True, groups + 1, at + opens
        else:
            value, after = parse_float(data, at, end)
            if end < limit and max(after, at + 9) >= end:  # The number, or "-infinity", may go on.
                status = c.MORE
            elif not inside and (bracketed or groups):
                status = c.BAD_TYPE
            elif after == at or not (after == end or _is_blank(data[after]) or data[after] in (_CLOSE, 59)):
                status = c.BAD_NUMBER
            else:
                is_id = kind == c.POSTERIOR and count % 2 == 0
                if is_id or kind in (c.ALIGNMENT, c.INTEGER):
                    if not ((0 if is_id else -(2.0**31)) <= value < 2.0**31 and value == np.floor(value)):
                        status, after = c.BAD_NUMBER, at
                    elif is_id:
                        width = max(width, int(value) + 1)
                if count < len(numbers):
                    numbers[count] = value
                count, at = count + 1, after
    if kind != c.MATRIX and kind != c.POSTERIOR:
        rows, width = 1 if kind == c.TEXT else count, 1
    if status == c.GOOD and ((kind >= c.FLOAT and rows != 1) or (kind <= c.VECTOR and not groups)):
        status = c.BAD_TYPE
    return status, body, at, c.PRINTED, rows, width


@inline
def _posterior(data: Bytes, at: int, end: int, limit: int, numbers: Numbers, row_ends: Ints) -> Found:
    """Read a binary posterior, keeping what `_printed` keeps."""
    body, rows, row, left, count, width, status = at, -1, 0, 0, 0, 0, c.GOOD
    while status == c.GOOD and (rows < 0 or row < rows or left):
        if at + (10 if left else 5) > end:
            status = c.MORE if end < limit else c.CUT
            break
        number = int32_at(data, at + 1) if data[at] == 4 else -1
        if number < 0 or (left and data[at + 5] != 4):
            status = c.BAD_SIZE
        elif rows < 0:
            rows, at = number, at + 5
        elif left:
            if count + 1 < len(numbers):
                numbers[count], numbers[count + 1] = number, np.int32(int32_at(data, at + 6)).view(np.float32)
            left, count, width, at = left - 1, count + 2, max(width, number + 1), at + 10
        else:
            if row < len(row_ends):
                row_ends[row] = count // 2 + number
            left, row, at = number, row + 1, at + 5
    return status, body, at, c.TAGGED, rows, width


@inline
def _object(data: Bytes, at: int, end: int, limit: int, kind: int, numbers: Numbers, row_ends: Ints) -> Found:
    if at >= end or data[at]:
        return _printed(data, at, end, limit, kind, numbers, row_ends)
    if at + 3 > end:
        return c.MORE if end < limit else c.CUT, at, at, 0, 0, 0
    if data[at + 1] != 66:
        return c.BAD_TYPE, at, at, 0, 0, 0
    if kind == c.POSTERIOR:
        status, _, stop, form, rows, columns = _posterior(data, at + 2, end, limit, numbers, row_ends)
        return status, at, stop, form, rows, columns
    return _measure(data, at + 2, end, limit, kind)


@inline
def _key(data: Bytes, at: int, end: int, limit: int) -> tuple[int, int, int]:
    """Return the status, start and end of the next key. Start and end are equal at the end of the file."""
    while at < end:
        if is_mark(data, at, end):
            at += MARK_BYTES
        elif _is_blank(data[at]):
            at += 1
        else:
            break
    start = at
    while at < end and data[at] > 32 and at - start <= c.MOST_KEY_BYTES:
        at += 1
    if at >= end:
        return c.MORE if end < limit else c.CUT if at > start else c.GOOD, start, at
    return c.GOOD if at > start and _is_blank(data[at]) else c.BAD_KEY, start, at


@inline
def _note(
    row: Ints, status: int, key: int, key_end: int, body: int, end: int, form: int, rows: int, columns: int
) -> None:
    row[c.STATUS], row[c.KEY], row[c.KEY_END], row[c.BODY] = status, key, key_end, body
    row[c.END], row[c.FORM], row[c.ROWS], row[c.COLUMNS] = end, form, rows, columns


@kernel
def scan_archive(data: Bytes, limit: int, kind: int, keyed: bool, found: Ints) -> int:
    """Fill rows of `found` up to the first record that is not good, and return their number.

    Bodies that lie beyond the data are passed over. Unless `keyed`, the first object has no key.
    """
    at, end, no_numbers, no_rows = int(np.int64(0)), len(data), np.empty(0), np.empty(0, np.int64)
    for count in range(len(found)):
        status, key, key_end = c.GOOD, at, at
        if count or keyed:
            status, key, key_end = _key(data, at, end, limit)
            if status == c.GOOD and key == key_end:
                return count
            if status == c.CUT and kind == c.TEXT:
                status = c.GOOD  # A last line with no words and no newline.
            at = key_end + (status == c.GOOD and key_end < end and data[key_end] not in (_NEWLINE, _RETURN))
        body, form, rows, columns = at, 0, 0, 0
        if status == c.GOOD:
            status, body, at, form, rows, columns = _object(data, at, end, limit, kind, no_numbers, no_rows)
        _note(found[count], status, key, key_end, body, at, form, rows, columns)
        if status != c.GOOD:
            return count + 1
    return len(found)


@kernel
def scan_objects(
    data: Bytes, bounds: Ints, limits: Ints, kind: int, found: Ints, numbers: Numbers, row_ends: Ints
) -> None:
    """Fill a row of `found` for the object in each range, and put their numbers and rows one after another."""
    used = rows_used = 0
    for i in range(len(found)):
        at, room, row_room = bounds[i], numbers[used:], row_ends[rows_used:]
        status, body, end, form, rows, columns = _object(
            data, at, bounds[i + 1], limits[i], kind, room, row_room
        )
        _note(found[i], status, at, at, body, end, form, rows, columns)
        if status == c.GOOD and kind == c.POSTERIOR and rows_used + rows <= len(row_ends):
            for row in range(rows):
                row_room[row] += used // 2
            used, rows_used = 2 * row_room[rows - 1] if rows else used, rows_used + rows
        elif status == c.GOOD and kind != c.POSTERIOR:
            used += rows * columns


@kernel
def hop(
    descriptor: int, base: int, total: int, kind: int, least: int, heads: Bytes, found: Ints, bases: Ints
) -> int:
    """Walk binary records of at least `least` bytes in an open file, reading only their heads into `heads`.

    Row `i` of `found` counts from byte `bases[i]`. Return the number of rows; `scan_archive` takes over from there.
    """
    for count in range(len(found)):
        data, limit = heads[count], total - base
        end = min(len(data), limit)
        if not _libc.read_fully(descriptor, int(np.int64(data.ctypes.data)), end, base):
            return count
        status, key, key_end = _key(data, int(np.int64(0)), end, limit)
        if status != c.GOOD or key_end + 4 > end or data[key_end + 1] != 0 or data[key_end + 2] != 66:
            return count
        status, body, at, form, rows, columns = _measure(data, key_end + 3, end, limit, kind)
        if status != c.GOOD or at < least:
            return count
        _note(found[count], status, key, key_end, body, at, form, rows, columns)
        bases[count], base = base, base + at
    return len(found)
