"""Kernels on stored sparse rows: "SV ", then cells of a size byte and four more: size, count and pairs."""

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel


@inline
def _cell(data: Bytes, at: int) -> np.int32:
    return np.int32(data[at + 1] | data[at + 2] << 8 | data[at + 3] << 16 | data[at + 4] << 24)


@kernel
def read_sparse_rows(data: Bytes, width: int, offsets: Ints, columns: Array, values: Array) -> int:
    """Fill a CSR matrix. Return the first row that has a column outside `width`, or -1."""
    at = used = 0
    offsets[0] = 0
    for row in range(len(offsets) - 1):
        if at + 13 > len(data):
            return row
        count = _cell(data, at + 8)
        at += 13
        if not 0 <= count <= min((len(data) - at) // 10, len(columns) - used):
            return row
        for _ in range(count):
            columns[used], values[used] = _cell(data, at), np.int32(_cell(data, at + 5)).view(np.float32)
            if not 0 <= columns[used] < width:
                return row
            at, used = at + 10, used + 1
        offsets[row + 1] = used
    return -1
