"""A table's index, made from the rows of scans."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.formats.kaldi.tables import codes as c
from stoker.io.files import Files
from stoker.io.index import Index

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


def index_of(
    ids: Strings, files: Files, blocks: Sequence[Entries], kind: int, faults: Mapping[int, FormatError] = {}
) -> Index:
    """Return the index, whose facts spare each later opening a pass over the arrays.

    The blocks are emptied on the way, which halves the peak memory.
    """
    blocks = blocks or [entries_of(np.zeros((0, c.FIELDS), np.int64), 0, 0)]
    arrays = {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
    rows, columns, forms = arrays["rows"], arrays["columns"], arrays["forms"]
    sizes = columns[rows > 0] if kind == c.MATRIX else rows[forms > 0]  # Faults have form 0.
    usual, share = int(sizes.max(initial=0)), 1.0
    if kind <= c.VECTOR and sizes.min(initial=usual) < usual:
        values, firsts, counts = np.unique(sizes, return_index=True, return_counts=True)
        usual, share = int(values[np.lexsort((firsts, -counts))[0]]), int(counts.max()) / len(sizes)
    facts = {
        "kind": kind,
        "forms": (np.flatnonzero(np.bincount(forms)[1:]) + 1).tolist(),
        "most_columns": int(columns.max(initial=1)),
        "usual_size": usual,  # Of a matrix's rows, or of a vector.
        "usual_share": share,
        "damage": [],
    }
    return Index(ids, files, arrays, facts, dict(faults))
