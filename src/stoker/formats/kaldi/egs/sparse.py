"""Stored sparse rows, taken apart and put together with the standard library alone."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache

from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs.outline import Payload, sparse_end

ROW = struct.Struct("<3sBiBi")  # "SV ", its size and its number of entries.
ENTRY = struct.Struct("<BiBf")


def store_row(columns: int, entries: Iterable[tuple[float, float]]) -> bytes:
    """Return a row of `columns` columns with these (column, float32 value) pairs."""
    data = b"".join([ENTRY.pack(4, column, 4, value) for column, value in entries])
    return ROW.pack(b"SV ", 4, columns, 4, len(data) // ENTRY.size) + data


def row_entries(row: bytes) -> list[tuple[int, float]]:
    return [(column, value) for _, column, _, value in ENTRY.iter_unpack(row[ROW.size :])]


def split_rows(payload: Payload) -> list[bytes]:
    data, rows, at = bytes(payload), list[bytes](), 0
    while at < len(data):
        end = at + ROW.size + ENTRY.size * ROW.unpack_from(data, at)[4]
        rows.append(data[at:end])
        at = end
    return rows


def rows_of(payload: Payload, columns: int, runs: Sequence[tuple[int, int]]) -> Payload:
    """Return runs of rows, each given by its first and its stop."""
    first, stop = runs[0]
    if len(runs) == 1 and (start := sparse_end(first, columns, payload, 0)) >= 0:
        end = sparse_end(stop - first, columns, payload, start)
        if end >= 0:  # Else a row is too long to be matched.
            return payload[start:end]
    rows = split_rows(payload)
    return b"".join([row for first, stop in runs for row in rows[first:stop]])


@lru_cache(1 << 15)  # Most rows are one pdf with the value 1.
def scale_row(row: bytes, factor: float) -> bytes:
    entries = [(column, float32(value * factor)) for column, value in row_entries(row)]
    return store_row(ROW.unpack_from(row)[2], entries)
