"""The tables that egs are made from: matrices, posteriors, supervisions and vectors, as stored."""

import logging
import os
import pickle
import struct
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import encode
from stoker.formats.kaldi.egs.cursor import CUT_SHORT, MOST_BYTES, Cursor, shown
from stoker.formats.kaldi.egs.matrices import dense, store_dense
from stoker.formats.kaldi.egs.outline import DENSE, decode_name, graphs_end
from stoker.formats.kaldi.egs.parse import Matrix, Supervision, read_matrix, read_supervision, read_vector
from stoker.formats.kaldi.egs.tables import Lookup, Table
from stoker.formats.kaldi.specifiers import parse_rxfilename
from stoker.formats.kaldi.tables import codes
from stoker.formats.kaldi.tables.objects import UNKNOWN_SIZE, read_objects

T = TypeVar("T")
log = logging.getLogger("stoker")

_KEPT_BYTES = 1 << 24  # Of a pipe's records that may yet be looked up. The rest wait on disk.
_OPENING_BYTES, _CLOSING = 97, b"</Supervision> "  # What stands around a binary supervision's graph.
_MOST_OPENINGS = 1 << 14


class Posterior(NamedTuple):
    stored: bytes
    frames: int
    classes: int  # The largest id, plus 1.


def vector_at(cursor: Cursor) -> bytes:
    cursor.begin_object()
    return read_vector(cursor)


class SupervisionAt:
    """Reads supervisions. One whose opening has been met before is matched whole, without parsing."""

    def __init__(self) -> None:
        self._known: dict[bytes, Supervision] = {}

    def __call__(self, cursor: Cursor) -> Supervision:
        opening = cursor.peek(_OPENING_BYTES)
        if known := self._known.get(opening):
            data, start = cursor.data, cursor.at + _OPENING_BYTES
            with suppress(struct.error):  # The graph goes on beyond the bytes at hand.
                if (end := graphs_end(1, data, start)) > 0 and data.startswith(_CLOSING, end):
                    cursor.at = end + len(_CLOSING)
                    return Supervision(*known[:5], data[start:end], b"")
        cursor.begin_object()
        if cursor.skip_space() != b"<":
            found = shown(cursor.peek(24))
            raise FormatError(f"expected a chain supervision, but found {found}; posteriors need --num-pdfs")
        supervision = read_supervision(cursor)
        if not cursor.text and opening.endswith(b"<End2End> F") and len(self._known) < _MOST_OPENINGS:
            self._known[opening] = supervision._replace(graphs=b"")
        return supervision


class PosteriorAt:
    """Reads posteriors, whose size shows only at their end."""

    def __init__(self) -> None:
        self._size = 1 << 10

    def __call__(self, cursor: Cursor) -> Posterior:
        while True:
            whole = cursor.fill(self._size)
            data = np.frombuffer(bytearray(cursor.data[cursor.at : cursor.at + self._size]), np.uint8)
            bounds = np.array([0, len(data), UNKNOWN_SIZE if whole else len(data)])
            [found] = read_objects(data, bounds[:2], bounds[2:], codes.POSTERIOR).tolist()
            if found[codes.STATUS] != codes.MORE or self._size > MOST_BYTES:
                break
            self._size *= 4
        status, end = found[codes.STATUS], found[codes.END]
        if status == codes.CUT or not len(data):
            raise FormatError(f"the data ends inside a posterior. {CUT_SHORT}")
        if status != codes.GOOD:
            near = shown(data[end : end + 24].tobytes())
            raise FormatError(
                f"expected a posterior, but found {near}; turn alignments into them with ali-to-post"
            )
        self._size = max(self._size * 63 // 64, 2 * end + 64)
        return Posterior(cursor.take(end, "a posterior"), found[codes.ROWS], found[codes.COLUMNS])


class MatrixTable(Table[Matrix]):
    """A table of matrices, whose scp may give ranges."""

    def __init__(self, rspecifier: str, *, allow_commands: bool, skipped: Counter[str] | None = None) -> None:
        super().__init__(rspecifier, self._matrix_at, allow_commands=allow_commands, skipped=skipped)
        self._range: list[int] | None = None

    def read_entry(self, line: int, key: bytes, name: str) -> Matrix | None:
        self._range = None
        if name.endswith("]"):
            from stoker.formats.kaldi.tables._kernels import parse_places

            data, fields = encode(name), np.empty((codes.LAST_COLUMN + 1, 1), np.int64)
            if parse_places(data, np.array([0]), np.array([len(data)]), fields) >= 0:
                problem = f"expected a range such as [0:9] or [0:9,0:12] at the end of {name!r}"
                raise FormatError(problem, file=self.name, line=line, key=decode_name(key))
            name, self._range = name.rpartition("[")[0], fields[codes.FIRST_ROW :, 0].tolist()
        return super().read_entry(line, key, name)

    def _matrix_at(self, cursor: Cursor) -> Matrix:
        cursor.begin_object()
        matrix = read_matrix(cursor)
        if self._range is None:
            return matrix
        (_, rows, columns, _), (first_row, last_row, first_column, last_column) = matrix, self._range
        if first_row >= rows or last_row >= rows + codes.ROWS_PAST_END or last_column >= columns:
            raise FormatError(
                f"the range does not fit a {rows} x {columns} matrix; both its ends are included"
            )
        if last_row >= rows:
            log.warning("%s: a range ends at row %d of %d rows, and is cut", self.name, last_row, rows)
        part = dense(*matrix)[
            max(first_row, 0) : last_row + 1 or None, max(first_column, 0) : last_column + 1 or None
        ]
        return DENSE, part.shape[0], part.shape[1], store_dense(part)[1]


class Keyed(Generic[T]):
    """Looks up keys in flat memory.

    Unless its flags say otherwise, any record of an archive may be asked for later. So only its place is
    kept: in the archive if that is a file, and else in a temporary copy.
    """

    def __init__(self, stack: ExitStack, rspecifier: str, table: Table[T]) -> None:
        self.table, flags = stack.enter_context(table), table.specifier
        self.get: Callable[[bytes], T | None] = self._fetch
        if flags.kind == "scp" or (flags.sorted and flags.called_sorted):
            self.get = stack.enter_context(Lookup(table)).get
            return
        self._latest: dict[int, T] = {}
        place = parse_rxfilename(flags.name)
        self._path = place.target if place.kind == "file" and os.path.isfile(place.target) else None
        self._copies = stack.enter_context(tempfile.SpooledTemporaryFile(_KEPT_BYTES))  # noqa: SIM115
        self._places = stack.enter_context(Lookup(Table(rspecifier, self._note, skipped=table.skipped)))

    def _note(self, cursor: Cursor) -> int:
        self.table.cursor, place, value = cursor, cursor.mark, self.table.parse(cursor)
        if self._path is None:
            place = self._copies.seek(0, os.SEEK_END)
            pickle.dump((cursor.mark, value), self._copies)
        self._latest = {place: value}
        return place

    def _fetch(self, key: bytes) -> T | None:
        if (place := self._places.get(key)) is None:
            return None
        if place in self._latest:
            return self._latest.pop(place)
        if self._path is not None:
            return self.table.read_at(self._path, place, key)
        self._copies.seek(place)
        value: T
        assert self.table.cursor is not None
        self.table.cursor.mark, value = pickle.load(self._copies)
        return value
