"""Kernels on stored sparse rows: "SV ", then cells of a size byte and four more: size, count and pairs."""

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import kernel
from stoker.formats.kaldi.tables._objects import int32_at


@kernel
def read_sparse_rows(data: Bytes, width: int, offsets: Ints, columns: Array, values: Array) -> int:
    """Fill a CSR matrix. Return the first row that has a column outside `width`, or -1."""
    at = used = 0
    offsets[0] = 0
    for row in range(len(offsets) - 1):
        if at + 13 > len(data):
            return row
        count = int32_at(data, at + 9)
        at += 13
        if not 0 <= count <= min((len(data) - at) // 10, len(columns) - used):
            return row
        for _ in range(count):
            columns[used] = int32_at(data, at + 1)
            values[used] = np.int32(int32_at(data, at + 6)).view(np.float32)
            if not 0 <= columns[used] < width:
                return row
            at, used = at + 10, used + 1
        offsets[row + 1] = used
    return -1
