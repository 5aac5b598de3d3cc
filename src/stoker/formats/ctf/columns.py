"""The streams of a CTF source."""

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints, spread
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.formats.cntk_streams import canonical
from stoker.formats.ctf.text import CtfText
from stoker.source.column import DenseColumn, Pieces, SparseColumn
from stoker.source.file_columns import InFiles

_SHORTEST_ENTRY = len(" 0:1")


class _CtfField(InFiles):
    def __init__(self, text: CtfText, field: int, stream: Stream, *, sliceable: bool) -> None:
        self.text, self.field, self.stream, self.sliceable = text, field, stream, sliceable
        self.files, self.file, self.offsets, self.sizes = text.files, text.file, text.offsets, text.sizes
        self.lengths, self.dim = text.lengths[field], int(text.fields["dim"][field])

    def _samples(self, pieces: Pieces) -> tuple[Bytes, Ints, Ints, Ints]:
        """Return the text, the spans of its samples, and the first and number of those in each piece."""
        records, which = pieces.records, None
        if pieces.starts.any():  # Then a record may be there many times.
            records, which = np.unique(records, return_inverse=True)
        text, all_firsts, spans = self.text.located(records, pieces.memo)
        firsts = all_firsts[self.field, :-1]
        firsts = firsts if which is None else firsts[which] + pieces.starts
        return text, spans, firsts, np.ascontiguousarray(pieces.counts)

    def _check(self, pieces: Pieces, failed: int) -> None:
        if failed >= 0:
            raise self.text.fault(int(pieces.records[failed]))


class ArrayField(_CtfField, DenseColumn):
    """A dense field, or a one-hot one as class numbers."""

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.ctf._kernels import fill_classes, fill_dense

        fill = fill_dense if self.stream.kind == "dense" else fill_classes
        self._check(pieces, fill(*self._samples(pieces), self.dim, out.reshape(-1), np.ascontiguousarray(at)))


class SparseField(_CtfField, SparseColumn):
    def rows(self, pieces: Pieces) -> SparseRows:
        from stoker.formats.ctf._kernels import fill_sparse

        text, spans, firsts, counts = self._samples(pieces)
        starts, ends = spans[spread(firsts, counts)].sum(axis=0)
        room = (ends - starts) // _SHORTEST_ENTRY
        rows = SparseRows(
            np.empty(counts.sum() + 1, np.int64), np.empty(room, np.int32), np.empty(room, np.float32)
        )
        self._check(pieces, fill_sparse(text, spans, firsts, counts, self.dim, *rows))
        return canonical(rows.slice(0, len(rows.indptr) - 1), self.dim)
