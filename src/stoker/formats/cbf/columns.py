"""The streams of a CBF source."""

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.formats.cbf.header import CbfStream
from stoker.formats.cntk_streams import canonical
from stoker.io.checksums import CheckedFiles
from stoker.io.index import Index
from stoker.source.column import DenseColumn, Pieces, SparseColumn, ones
from stoker.source.file_columns import InFiles
from stoker.source.places import Need


def _sizes(lengths: Ints, entries: Array, declared: CbfStream) -> Ints:
    if declared.sparse:
        return entries.astype(np.int64) * (declared.value_bytes + 4) + lengths * 4
    return lengths * (declared.dim * declared.value_bytes)


class CbfColumn(InFiles):
    """Stream `number` of an index. `offsets` point at each sequence's values."""

    lengths: Ints

    def __init__(self, index: Index, number: int, stream: Stream) -> None:
        self.stream, self.declared = stream, CbfStream(*index.facts["streams"][number])
        self.index, self.files, self.file = index, index.files, index.arrays["file"]
        self.offsets = index.arrays[f"offsets {number}"]
        self.lengths = index.arrays.get(f"lengths {number}", ones(len(index.ids)))
        self.entries = index.arrays.get(f"entries {number}", self.lengths)
        self.classes = index.arrays.get(f"classes {number}")
        self.value_type = np.dtype(f"<f{self.declared.value_bytes}")
        self.sliceable = stream.kind != "sparse" or not stream.timed
        self.sizes = lazy.rowwise(_sizes, self.lengths, self.entries, declared=self.declared)

    def needs(self, records: Ints) -> list[Need]:
        listed = self.classes is not None and not isinstance(self.files, CheckedFiles)  # Those confirm them.
        return [] if listed else super().needs(records)

    def _listed_classes(self, records: Ints) -> Array:
        assert self.classes is not None
        self.files.confirm(self._files(records), self.offsets[records])
        return self.classes[records]

    def _files(self, records: Ints) -> Ints:
        return self.file[records].astype(np.int64) if len(self.files) > 1 else np.zeros_like(records)

    def _fault(self, record: int, problem: str) -> FormatError:
        return FormatError(
            f"stream {self.declared.name!r} {problem}. The file looks damaged; copy or write it again.",
            file=self.files.paths[self.file[record]],
            byte=self.offsets[record],
        )

    def _check_indices(self, indices: Array, records: Ints, counts: Array) -> None:
        """Raise unless the unsigned `indices`, `counts` from each record, are below the dimension."""
        if indices.max(initial=0) >= (dim := self.declared.dim):
            entry = indices.argmax()
            problem = f"has the index {indices[entry].astype(np.int32)}, but its dimension is {dim}"
            raise self._fault(np.repeat(records, counts)[entry], problem)


class CbfDenseColumn(CbfColumn, DenseColumn):
    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        size = self.declared.dim * self.declared.value_bytes
        ranges = self._files(pieces.records), self.offsets[pieces.records] + pieces.starts * size
        if self.value_type == out.dtype:
            self.files.read_into(*ranges, pieces.counts * size, out, at * size)
        else:
            data, _ = self.files.read(*ranges, pieces.counts * size)
            with np.errstate(over="ignore", invalid="ignore"):
                out[spread(at, pieces.counts)] = data.view(self.value_type).reshape(-1, self.declared.dim)


class CbfClassColumn(CbfColumn, DenseColumn):
    """A one-hot stream, of which only the indices are read.

    Where each record has one, the index holds them: a sweep over short records then takes 0.5 s in place of 0.9 s.
    """

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        records, counts = pieces.records, pieces.counts
        if self.classes is None:
            firsts = self.offsets[records] + self.lengths[records] * self.declared.value_bytes
            starts = firsts + pieces.starts * 4
            indices = self.files.read(self._files(records), starts, counts * 4)[0].view("<u4")
        else:
            indices = self._listed_classes(records[counts > 0])
        self._check_indices(indices, records, counts)
        out[spread(at, counts)] = indices


class CbfSparseColumn(CbfColumn, SparseColumn):
    def rows(self, pieces: Pieces) -> SparseRows:
        if np.array_equal(pieces.counts, self.lengths[pieces.records]):
            return self._whole(pieces.records)
        records, which = np.unique(pieces.records, return_inverse=True)
        firsts = offsets_of(self.lengths[records])[which] + pieces.starts
        return self._whole(records).take(spread(firsts, pieces.counts))

    def _whole(self, records: Ints) -> SparseRows:
        lengths, entries = self.lengths[records], self.entries[records].astype(np.int64)
        if self.classes is None:
            data, at = self.files.read(*self.ranges(records))
            words, firsts = data.view("<u4"), at[:-1] // 4
            value_words = entries * (self.declared.value_bytes // 4)
            values = words[spread(firsts, value_words)].view(self.value_type)
            indices = words[spread(firsts + value_words, entries)]
            counts = words[spread(firsts + value_words + entries, lengths)]
        else:
            values, indices, counts = np.ones(len(records), "f4"), self._listed_classes(records), lengths
        indptr = offsets_of(counts)
        if (i := first_true(np.diff(indptr[offsets_of(lengths)]) != entries)) is not None:
            problem = f"has {entries[i]} entries, but the counts of its samples give another sum"
            raise self._fault(records[i], problem)
        self._check_indices(indices, records, entries)
        with np.errstate(over="ignore", invalid="ignore"):
            rows = SparseRows(indptr, indices.view(np.int32), values.astype(np.float32, copy=False))
        return canonical(rows, self.declared.dim)
