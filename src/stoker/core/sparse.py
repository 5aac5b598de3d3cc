"""Sparse rows as three bare arrays, which cost less to pass around than SciPy's matrices."""

import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Ints, offsets_of, spread

_SMALL = 1024


class SparseRows(NamedTuple):
    """The arrays of a CSR matrix with one row per frame."""

    indptr: Ints
    indices: NDArray[np.int32]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, matrix: Any) -> "SparseRows":
        """Return the rows of any SciPy sparse matrix."""
        csr = matrix.tocsr()
        return cls(csr.indptr.astype(np.int64), csr.indices.astype(np.int32), csr.data.astype(np.float32))

    @classmethod
    def concat(cls, matrices: Sequence["SparseRows"]) -> "SparseRows":
        if len(matrices) == 1:
            return matrices[0]
        matrices = [cls(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32)), *matrices]
        return cls(
            offsets_of(np.concatenate([np.diff(rows.indptr) for rows in matrices])),
            np.concatenate([rows.indices for rows in matrices]),
            np.concatenate([rows.values for rows in matrices]),
        )

    def slice(self, start: int, stop: int) -> "SparseRows":
        first, last = self.indptr[start], self.indptr[stop]
        return SparseRows(
            self.indptr[start : stop + 1] - first, self.indices[first:last], self.values[first:last]
        )

    def take(self, rows: Ints) -> "SparseRows":
        counts = self.indptr[rows + 1] - self.indptr[rows]
        entries = spread(self.indptr[rows], counts)
        return SparseRows(offsets_of(counts), self.indices[entries], self.values[entries])

    def matrix(self, columns: int) -> Any:
        """Return a `scipy.sparse.csr_matrix` that shares the entries.

        A small one is a copy of an empty matrix, which takes 2 microseconds. SciPy's constructor takes 10.
        """
        rows = len(self.indptr) - 1
        if rows > _SMALL or max(columns, len(self.values)) >= 2**31:
            from scipy.sparse import csr_matrix

            return csr_matrix((self.values, self.indices, self.indptr), shape=(rows, columns))
        matrix = copy.copy(_empty(rows, columns))
        matrix.data, matrix.indices, matrix.indptr = self.values, self.indices, self.indptr.astype(np.int32)
        return matrix


@functools.lru_cache(maxsize=_SMALL)
def _empty(rows: int, columns: int) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((rows, columns), dtype=np.float32)


def is_sparse(value: object) -> bool:
    """Tell whether `value` is a SciPy sparse matrix, without paying for SciPy's import."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))
