"""Columns whose frames are picked from those of another: chunks, crops and voiced frames."""

from abc import abstractmethod
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.sparse import SparseRows
from stoker.source.column import Computed, DenseColumn, Memo, Pieces, SparseColumn


class PickedFrames(Computed, DenseColumn, SparseColumn):
    """Dense or sparse frames of `base`. Of each record, only the range that a piece spans is read."""

    @abstractmethod
    def picks(self, pieces: Pieces) -> tuple[Ints, Ints]:
        """Return each piece's record of `base`, and each frame's number in it. Sparse frames may be -1, for none."""

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return (SparseColumn if self.stream.kind == "sparse" else DenseColumn).load(self, records, memo)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        spans, positions = self._spans(pieces)
        out[spread(at[: len(pieces.counts)], pieces.counts)] = spans.gather(self.base)[0][positions]

    def rows(self, pieces: Pieces) -> SparseRows:
        spans, positions = self._spans(pieces)
        rows = self.base.rows(spans)
        with_empty = rows._replace(indptr=np.append(rows.indptr, rows.indptr[-1]))
        return with_empty.take(np.where(positions < 0, len(rows.indptr) - 1, positions))

    def _spans(self, pieces: Pieces) -> tuple[Pieces, Ints]:
        """Return the range of `base` that each piece spans, and where its frames are among these ranges."""
        records, frames = self.picks(pieces)
        some, starts, sizes = pieces.counts > 0, np.zeros_like(records), np.zeros_like(records)
        firsts = offsets_of(pieces.counts)[:-1][some]
        starts[some] = np.minimum.reduceat(frames, firsts).clip(0)
        sizes[some] = np.maximum.reduceat(frames, firsts) + 1 - starts[some]
        positions = frames + np.repeat(offsets_of(sizes)[:-1] - starts, pieces.counts)
        return Pieces(records, starts, sizes, pieces.memo), np.where(frames < 0, -1, positions)
