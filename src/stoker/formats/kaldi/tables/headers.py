"""The headers of binary objects, in plain Python that Numba can compile.

Commands call it for each object, and start without NumPy; an index runs it in a kernel over whole archives.
"""

from typing import Any

from stoker.formats.kaldi.tables import codes as c

HEADER_BYTES = 24  # Enough for `measure`.

Found = tuple[int, int, int, int, int, int]  # Status, body, end, form, rows and columns; see `codes`.


def measure(data: Any, at: int, end: int, limit: int, kind: int) -> Found:
    r"""Measure the object after a `\0B`, of any kind but a posterior. It sees `data[:end]` of `limit` bytes.

    >>> measure(b"FV \4\2\0\0\0", 0, 8, 100, c.VECTOR) == (c.GOOD, 8, 16, c.FLOATS, 2, 1)
    True
    """

    def int32(i: int) -> int:
        value = (
            int(data[i])
            + 0x100 * int(data[i + 1])
            + 0x10000 * int(data[i + 2])
            + 0x1000000 * int(data[i + 3])
        )
        return (value ^ 0x80000000) - 0x80000000

    def count(i: int) -> int:
        return int32(i + 1) if data[i] == 4 else -1

    short = c.MORE if end < limit else c.CUT
    if at + (4 if kind <= c.VECTOR else 1) > end:
        return short, at, at, 0, 0, 0
    form, header, first = c.TAGGED, 0 if kind == c.INTEGER else 5, int(data[at])
    if kind == c.FLOAT and first in (4, 8):
        form, header = c.FLOATS if first == 4 else c.DOUBLES, 1
    elif kind <= c.VECTOR:
        token = int32(at)
        letter = 0x204D00 if kind == c.MATRIX else 0x205600
        if token & 0xFFFF00 == letter and first in (70, 68):  # "FM ", "DV "
            form, header = c.FLOATS if first == 70 else c.DOUBLES, 13 if kind == c.MATRIX else 8
        elif kind == c.MATRIX and token & 0xFFFFFF == 0x204D43:  # "CM "
            form, header = 1, 19
        elif kind == c.MATRIX and token in (0x20324D43, 0x20334D43):  # "CM2 ", "CM3 "
            form, header = int(data[at + 2]) - 48, 20
        else:
            return c.BAD_TYPE, at, at, 0, 0, 0
    elif first != 4 or kind == c.TEXT:
        return c.BAD_TYPE, at, at, 0, 0, 0
    body, rows, columns = at + header, 1, 1
    if body + 4 * (form == 1) > end and (end < limit or body > end):
        return short, at, at, 0, 0, 0
    if form <= c.COMPRESSED:
        body, rows, columns = body - 16, int32(body - 8), int32(body - 4)
    elif kind == c.MATRIX:
        rows, columns = count(body - 10), count(body - 5)
    elif kind <= c.ALIGNMENT:
        rows = count(body - 5)
    if min(rows, columns) < 0 or (rows and not columns) or rows * columns > c.MOST_RECORD_BYTES:
        return c.BAD_SIZE, body, at, form, rows, columns
    value_bytes = 8 if form == c.DOUBLES else 4 if form == c.FLOATS else 5 if form == c.TAGGED else 1
    size = rows * columns * value_bytes
    if form <= c.COMPRESSED:
        size += 16 + (8 * columns if form == 1 else size if form == 2 else 0)
        if form == 1 and size == 16 and body + 20 <= end and int32(body + 16) == 0:
            size += 4  # Kaldi writes an empty one with four bytes too many.
    return c.CUT if body + size > limit else c.GOOD, body, body + size, form, rows, columns
