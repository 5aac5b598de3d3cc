"""The arrays of a table's index, made from the rows of scans."""

from collections.abc import Sequence

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.formats.kaldi.tables import codes as c

Entries = dict[str, Array]


def entries_of(found: Ints, file: Ints | int, base: Ints | int) -> Entries:
    """Return the index of scanned records, whose positions count from byte `base` of their file."""
    return {
        "file": np.broadcast_to(file, len(found)).astype(np.int32),
        "offsets": found[:, c.BODY] + base,
        "sizes": found[:, c.END] - found[:, c.BODY],
        "forms": found[:, c.FORM].astype(np.uint8),
        "rows": found[:, c.ROWS].copy(),
        "columns": found[:, c.COLUMNS].astype(np.uint32),
    }


def joined(parts: Sequence[Entries]) -> Entries:
    """Return the parts as one. They are emptied on the way, which halves the peak memory."""
    parts = parts or [entries_of(np.zeros((0, c.FIELDS), np.int64), 0, 0)]
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
