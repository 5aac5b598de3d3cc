"""The objects that egs are made from: matrices, posteriors, supervisions and vectors, as stored."""

import logging
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import CUT_SHORT, MOST_BYTES, Cursor, shown
from stoker.formats.kaldi.egs.matrices import dense
from stoker.formats.kaldi.egs.outline import graphs_end
from stoker.formats.kaldi.egs.parse import (
    ParsedSupervision,
    read_general_matrix,
    read_supervision,
)
from stoker.formats.kaldi.grammar import range_fits
from stoker.formats.kaldi.specifiers import Range
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.objects import DENSE, Matrix, read_vector
from stoker.formats.kaldi.tables.scanner import walk

log = logging.getLogger("stoker")

_OPENING_BYTES, _CLOSING = 97, b"</Supervision> "  # What stands around a binary supervision's graph.
_MOST_OPENINGS = 1 << 14


class Posterior(NamedTuple):
    payload: bytes
    frames: int
    classes: int  # The largest id, plus 1.


def vector_at(cursor: Cursor) -> bytes:
    cursor.begin_object()
    return read_vector(cursor)


class SupervisionParser:
    """Reads supervisions. One whose opening has been met before is matched whole: in 3 µs, against 11."""

    def __init__(self) -> None:
        self._known: dict[bytes, ParsedSupervision] = {}

    def __call__(self, cursor: Cursor) -> ParsedSupervision:
        opening = cursor.peek(_OPENING_BYTES)
        if known := self._known.get(opening):
            data, start = cursor.data, cursor.at + _OPENING_BYTES
            with suppress(struct.error):  # The graph goes on beyond the bytes at hand.
                if (end := graphs_end(1, data, start)) > 0 and data.startswith(_CLOSING, end):
                    cursor.at = end + len(_CLOSING)
                    return ParsedSupervision(*known[:5], graphs=data[start:end])
        cursor.begin_object()
        if cursor.skip_space() != b"<":
            found = shown(cursor.peek(24))
            raise FormatError(f"expected a chain supervision, but found {found}; posteriors need --num-pdfs")
        supervision = read_supervision(cursor)
        if not cursor.text and opening.endswith(b"<End2End> F") and len(self._known) < _MOST_OPENINGS:
            self._known[opening] = supervision._replace(graphs=b"")
        return supervision


class PosteriorParser:
    """Reads posteriors, whose size shows only at their end. Measuring all at hand at once gains 35%."""

    def __init__(self) -> None:
        self._window, self._found = b"", dict[int, list[int]]()  # By start: the end, frames and classes.
        self._size = 1 << 10

    def __call__(self, cursor: Cursor) -> Posterior:
        if cursor.data is not self._window or cursor.at not in self._found:
            self._measure(cursor)
        end, frames, classes = self._found[start := cursor.at]
        cursor.at = end
        return Posterior(cursor.data[start:end], frames, classes)

    def _measure(self, cursor: Cursor) -> None:
        while True:
            more = cursor.fill(self._size)
            data = np.frombuffer(bytearray(memoryview(cursor.data)[cursor.at :]), np.uint8)
            found = walk(data, c.UNKNOWN_SIZE if more else len(data), c.POSTERIOR, 256, keyed=False)
            status, end = found[0, [c.STATUS, c.END]].tolist()
            if status != c.MORE or self._size > MOST_BYTES:
                break
            self._size = 4 * len(data)
        if status == c.CUT or not len(data):
            raise FormatError(f"the data ends inside a posterior. {CUT_SHORT}")
        if status != c.GOOD:
            near = shown(data[end : end + 24].tobytes())
            raise FormatError(
                f"expected a posterior, but found {near}; turn alignments into them with ali-to-post"
            )
        good = found[found[:, c.STATUS] == c.GOOD][:, [c.BODY, c.END, c.ROWS, c.COLUMNS]]
        good[:, :2] += cursor.at
        self._window, self._found = cursor.data, {start: rest for start, *rest in good.tolist()}
        self._size = 2 * end + 64


def matrix_at(cursor: Cursor) -> Matrix:
    cursor.begin_object()
    return read_general_matrix(cursor)


def cropped(matrix: Matrix, ranges: Range) -> Matrix:
    """Return the part of a matrix that an scp's range names."""
    (_, rows, columns, _), (first_row, last_row, first_column, last_column) = matrix, ranges
    if not range_fits(rows, columns, first_row, last_row, last_column):
        raise ValueError(f"the range does not fit a {rows} x {columns} matrix; both its ends are included")
    if last_row >= rows:
        log.warning("a range ends at row %d of %d rows, and is cut", last_row, rows)
    values = dense(*matrix)[max(first_row, 0) : last_row + 1 or None]
    values = values[:, max(first_column, 0) : last_column + 1 or None]
    return Matrix(DENSE, len(values), values.shape[1], values.tobytes())
