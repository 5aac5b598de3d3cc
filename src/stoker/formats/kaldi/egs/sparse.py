"""Stored sparse rows, taken apart and put together with the standard library alone."""

import re
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs.outline import Payload, one_hot_rows

ROW = struct.Struct("<3sBiBi")  # "SV ", its size and its number of entries.
ENTRY = struct.Struct("<BiBf")
_MOST_MATCHED_ROWS = 64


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


def row_picker(columns: int, runs: Sequence[tuple[int, int]]) -> Callable[[Payload], Payload]:
    """Return what takes these runs of rows, each given by its first and its stop, from a payload.

    One-hot rows are sliced without being split, which makes `copy --frame` 1.3 times as fast.
    """
    (first, stop), size = runs[0], ROW.size + ENTRY.size
    short = len(runs) == 1 and stop <= _MOST_MATCHED_ROWS
    is_one_hot = re.compile(one_hot_rows(stop, columns) if short else b"(?!)", re.DOTALL).match

    def pick(payload: Payload) -> Payload:
        if is_one_hot(payload):
            return payload[first * size : stop * size]
        rows = split_rows(payload)
        return b"".join([row for run in runs for row in rows[slice(*run)]])

    return pick


@lru_cache(1 << 15)  # Most rows are one pdf with the value 1.
def scale_row(row: bytes, factor: float) -> bytes:
    entries = [(column, float32(value * factor)) for column, value in row_entries(row)]
    return store_row(ROW.unpack_from(row)[2], entries)
