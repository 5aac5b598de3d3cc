"""Kaldi's compressed matrices, bit for bit. Importing this module loads neither NumPy nor Numba.

After its token, a matrix has a header (float32 min and range, int32 rows and columns) and then: for `CM`,
four uint16 knots per column and a byte per value, by columns; for `CM2` and `CM3`, a uint16 or a byte per
value, by rows.
"""

from __future__ import annotations

import itertools
import struct
from typing import TYPE_CHECKING

from stoker.core.errors import ItemError

if TYPE_CHECKING:
    from stoker.core.arrays import Array, Bytes, Ints
    from stoker.core.strings import Strings

CM, CM2, CM3 = 1, 2, 3
KINDS = {b"CM": CM, b"CM2": CM2, b"CM3": CM3}
TOKENS = {kind: token for token, kind in KINDS.items()}
HEADER = struct.Struct("<ffii")


def payload_size(kind: int, rows: int, columns: int) -> int:
    """Return the number of bytes after the token, header included."""
    return HEADER.size + columns * (rows + 8 if kind == CM else 2 * rows if kind == CM2 else rows)


def decode(
    data: Bytes,
    headers: Ints,
    kinds: Ints,
    out: Array,
    at: Ints,
    *,
    first_rows: Ints,
    stop_rows: Ints,
    first_columns: Ints | None = None,
) -> None:
    """Decode pieces of many matrices into `out`, which is C-contiguous float32 (frames, columns).

    Item `i` has its header at `data[headers[i]]`. Its rows `first_rows[i]:stop_rows[i]`, from column
    `first_columns[i]` or 0, go to `out[at[i]:]`. Sizes that do not fit raise `ItemError`.
    """
    import numpy as np

    if out.dtype != np.float32 or out.ndim != 2 or not out.flags.c_contiguous:
        raise ValueError("out must be a C-contiguous float32 matrix")
    columns = np.zeros_like(headers) if first_columns is None else first_columns
    items = np.array((headers, kinds, first_rows, stop_rows, columns, at), np.int64)
    data = data.view()
    data.flags.writeable = False
    _decode(data, items, out)


def decode_all(payloads: Strings, kinds: Ints, *, first_rows: Ints, stop_rows: Ints, columns: int) -> Array:
    """Return some rows of each of many matrices, end to end."""
    from stoker.core import arrays, memory

    at = arrays.offsets_of(stop_rows - first_rows)
    out = memory.empty((int(at[-1]), columns), "f4")
    decode(payloads.data, payloads.starts, kinds, out, at[:-1], first_rows=first_rows, stop_rows=stop_rows)
    return out


def _decode(data: Bytes, items: Ints, out: Array) -> None:
    from stoker.formats.kaldi._compression import decode_matrices

    item = decode_matrices(data, items, out.reshape(-1), *out.shape)
    if item < 0:
        return
    header, kind, first, stop, column, destination = items[:, item].tolist()
    if not 0 <= header <= len(data) - HEADER.size:
        problem = "the file ends inside the header of a compressed matrix; copy or write it again"
    else:
        rows, columns = HEADER.unpack_from(data.data, header)[2:]
        needed, left = payload_size(kind, rows, columns), len(data) - header
        problem = f"a {rows} x {columns} compressed matrix " + (
            f"needs {needed} bytes, but only {left} remain. The file looks cut short; copy or write it again"
            if needed > left
            else f"cannot give rows {first}:{stop} and columns {column}:{column + out.shape[1]} "
            f"for row {destination} of {len(out)}"
        )
    raise ItemError(problem, item)


def decode_matrix(payload: bytes | memoryview, kind: int) -> Array:
    """Return as float32 the matrix whose header starts `payload`."""
    import numpy as np

    rows, columns = HEADER.unpack_from(payload)[2:] if len(payload) >= HEADER.size else (0, 0)
    sound = min(rows, columns) >= 0 and payload_size(kind, rows, columns) <= len(payload)
    out = np.empty((rows, columns) if sound else (0, 0), np.float32)
    data = np.frombuffer(memoryview(payload).toreadonly(), np.uint8)
    _decode(data, np.array((0, kind, 0, rows, 0, 0), np.int64).reshape(6, 1), out)
    return out


def encode(matrix: Array, kind: int | None = None) -> tuple[int, Bytes]:
    """Return the kind and the bytes after the token. Kaldi's choice is `CM` above 8 rows, else `CM2`.

    The matrix must not be empty: Kaldi cannot read an empty compressed one back, so write that as `FM`.

    >>> import numpy as np
    >>> kind, payload = encode(np.array([[0.0, 1.0], [0.25, 0.5]]))
    >>> TOKENS[kind], decode_matrix(payload.data, kind).round(3).tolist()
    (b'CM2', [[0.0, 1.0], [0.25, 0.5]])
    """
    import numpy as np

    kinds, payload, _ = encode_all(matrix, np.array([len(matrix)]), kind)
    return int(kinds[0]), payload


def encode_all(frames: Array, counts: Ints, kind: int | None = None) -> tuple[Ints, Bytes, Ints]:
    """Encode matrices of `counts` rows that lie end to end in `frames`, each as `encode` does.

    Return their kinds, their bytes, and where each starts in those, followed by the total. A matrix with a
    value that is not finite raises `ItemError`.
    """
    import numpy as np

    from stoker.formats.kaldi._compression import encode_matrices

    if frames.ndim != 2 or kind not in (None, *TOKENS):
        raise ValueError(f"cannot compress an array of shape {frames.shape} as kind {kind}")
    sizes, columns = counts.tolist(), frames.shape[1]
    if sum(sizes) != len(frames) or not min([columns, *sizes]) > 0:
        raise ValueError(f"cannot compress an empty matrix, or cut {frames.shape} into {sum(sizes)} rows")
    kinds = [kind or (CM if rows > 8 else CM2) for rows in sizes]
    ends = itertools.accumulate(map(payload_size, kinds, sizes, itertools.repeat(columns)))
    items = np.array([[0, *kinds], [0, *sizes], [0, *ends]], np.int64)
    values = np.ascontiguousarray(frames, np.float32).reshape(-1)
    values.flags.writeable = False
    payload = np.empty(items[2, -1], np.uint8)
    item = encode_matrices(values, columns, items[0, 1:], items[1, 1:], items[2], payload)
    if item >= 0:
        raise ItemError("cannot compress a matrix that holds NaN or infinity, or spans over 3.4e38", item)
    return items[0, 1:], payload, items[2]
