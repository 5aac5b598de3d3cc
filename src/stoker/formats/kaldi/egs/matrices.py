"""The matrices of egs: from their stored forms to arrays, and back."""

from collections.abc import Sequence

import numpy as np

from stoker.core.arrays import Array, Ints, as_bytes
from stoker.core.errors import ItemError
from stoker.core.strings import Strings
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs import sparse
from stoker.formats.kaldi.egs.outline import SPARSE, Payload
from stoker.formats.kaldi.tables.objects import DENSE


def sparse_arrays(payload: Payload, rows: int, columns: int) -> tuple[Ints, Array, Array]:
    """Return the CSR offsets, int32 columns and float32 values of `rows` sparse rows."""
    from stoker.formats.kaldi.egs._matrices import read_sparse_rows

    data = np.frombuffer(bytes(payload), np.uint8)
    count = max(len(data) - sparse.ROW.size * rows, 0) // sparse.ENTRY.size
    arrays = np.empty(rows + 1, np.int64), np.empty(count, np.int32), np.empty(count, np.float32)
    if (bad := read_sparse_rows(data, columns, *arrays)) >= 0:
        raise ItemError(f"a sparse row of {columns} columns has an entry outside them", bad)
    return arrays


def decode_into(out: Array, forms: Sequence[bytes], payloads: Sequence[Payload]) -> None:
    """Fill `out`, which is C-contiguous float32 (matrices, rows, columns), from matrices of any forms."""
    _, rows, columns = out.shape
    compressed = [i for i, form in enumerate(forms) if form in compression.KINDS]
    if compressed:
        chosen, frames = Strings.of_bytes([payloads[i] for i in compressed]), out.reshape(-1, columns)
        kinds, at = np.array([compression.KINDS[forms[i]] for i in compressed]), np.array(compressed) * rows
        first = np.zeros_like(at)
        compression.decode(
            chosen.data, chosen.starts, kinds, frames, at, first_rows=first, stop_rows=first + rows
        )
    for i, form in enumerate(forms):
        if form == DENSE:
            out[i] = np.frombuffer(payloads[i], np.float32).reshape(rows, columns)
        elif form == SPARSE:
            offsets, places, values = sparse_arrays(payloads[i], rows, columns)
            out[i] = 0
            np.add.at(out[i], (np.repeat(np.arange(rows), np.diff(offsets)), places), values)


def dense(form: bytes, rows: int, columns: int, payload: Payload) -> Array:
    """Return a matrix of any form as a new float32 array."""
    if form in compression.KINDS:
        return compression.decode_matrix(payload, compression.KINDS[form])
    out = np.empty((1, rows, columns), np.float32)
    decode_into(out, [form], [payload])
    matrix: Array = out[0]
    return matrix


def store_dense(matrix: Array, *, compress: bool = False) -> tuple[bytes, Payload]:
    """Return the form and payload of a matrix. The payload may share the matrix's memory."""
    if compress and matrix.size:
        kind, payload = compression.encode(matrix)
        return compression.TOKENS[kind], payload.data
    return DENSE, as_bytes(np.ascontiguousarray(matrix, np.float32)).data
