"""Reading the records of an indexed table into batches."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError, ItemError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.model import TransitionModel
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.scanner import parse_objects
from stoker.io.index import Index
from stoker.source.column import DenseColumn, Memo, Pieces, SparseColumn, ones
from stoker.source.file_columns import InFiles
from stoker.source.places import Need


class TableColumn(InFiles):
    """Record `i` is stored in `forms[i]`. Its bytes are its values, or for other forms all that is parsed."""

    def __init__(self, index: Index, stream: Stream) -> None:
        arrays = self.arrays = index.arrays
        self.files, self.kind, self.stream = index.files, index.facts["kind"], stream
        self.file, self.offsets, self.sizes, self.forms = (
            arrays[key] for key in ("file", "offsets", "sizes", "forms")
        )
        self.lengths = arrays["rows"] if stream.timed else ones(len(self.forms))
        self.light = not stream.timed and self.kind >= c.FLOAT
        self.used_forms = index.facts["forms"]
        self.sliceable = {*self.used_forms} <= {c.FLOATS, c.DOUBLES, c.TAGGED}

    def error(self, record: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.files.paths[self.file[record]], byte=self.offsets[record])

    def by_form(self, pieces: Pieces, at: Ints) -> Iterator[tuple[int, Pieces, Ints]]:
        if len(self.used_forms) == 1:
            yield self.used_forms[0], pieces, at
            return
        forms = self.forms[pieces.records]
        for form in np.unique(forms).tolist():
            yield form, pieces.take(forms == form), at[forms == form]

    def parse(self, records: Ints, count: int, rows: Ints) -> tuple[NDArray[np.float64], Ints]:
        """Return the numbers of whole records, of which there are at most `count`, and where their rows end."""
        data, bounds = self.files.read(*self.ranges(records))
        frames = int(rows.sum()) if self.kind == c.POSTERIOR else 0
        found, numbers, row_ends = parse_objects(data, bounds, self.kind, numbers=count, rows=frames)
        if (i := first_true((found[:, c.STATUS] != c.GOOD) | (found[:, c.ROWS] != rows))) is not None:
            raise self.error(records[i], "the record is not what it was when indexed. Open the source again.")
        return numbers, row_ends


class FloatColumn(TableColumn, DenseColumn):
    """Matrices, vectors and single floats. A vector is read as a matrix of one column."""

    def needs(self, records: Ints) -> list[Need]:
        files, offsets, sizes = self.ranges(records)
        if "first_rows" in self.arrays:  # A range may be a small part of a long recording.
            plain = np.isin(self.forms[records], (c.FLOATS, c.DOUBLES))
            row_bytes = sizes // np.maximum(self.arrays["whole_rows"][records], 1)
            offsets = offsets + plain * row_bytes * self.arrays["first_rows"][records]
            sizes = np.where(plain, row_bytes * self.arrays["rows"][records], sizes)
        return [Need(self.files, files, offsets, sizes)]

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if not out.size:
            return
        if self.kind != c.MATRIX:
            size = out[0].size
            pieces = Pieces(pieces.records, pieces.starts, pieces.counts * size, pieces.memo)
            out, at = out.reshape(-1, 1), at * size
        if not pieces.counts.all():  # An empty matrix has no columns.
            pieces, at = pieces.take(pieces.counts > 0), at[pieces.counts > 0]
        if "first_rows" in self.arrays:
            starts = pieces.starts + self.arrays["first_rows"][pieces.records]
            pieces = Pieces(pieces.records, starts, pieces.counts, pieces.memo)
        for form, some, places in self.by_form(pieces, at):
            if form <= c.COMPRESSED:
                self._decompress(form, some, out, places)
            elif "first_columns" not in self.arrays:
                self._copy(form, some, out.shape[1], 0, out, places)
            else:
                shapes = np.stack(
                    [self.arrays[key][some.records] for key in ("whole_columns", "first_columns")], 1
                )
                for width, first in np.unique(shapes, axis=0).tolist():
                    alike = (shapes == (width, first)).all(axis=1)
                    self._copy(form, some.take(alike), width, first, out, places[alike])

    def _decompress(self, form: int, pieces: Pieces, out: Array, at: Ints) -> None:
        records, counts = pieces.records, pieces.counts
        data, bounds = self.files.read(*self.ranges(records))
        first = self.arrays["first_columns"][records] if "first_columns" in self.arrays else records * 0
        direct = out.dtype == np.float32
        target = out if direct else np.empty((counts.sum(), out.shape[1]), np.float32)
        rows = {"first_rows": pieces.starts, "stop_rows": pieces.starts + counts, "first_columns": first}
        try:
            places = at if direct else offsets_of(counts)[:-1]
            compression.decode(data, bounds[:-1], np.full(len(records), form), target, places, **rows)
        except ItemError as error:
            raise self.error(records[error.item], error.problem) from None
        if not direct:
            out[spread(at, counts)] = target

    def _copy(self, form: int, pieces: Pieces, width: int, first: int, out: Array, at: Ints) -> None:
        """Copy columns from `first` of matrices that are stored `width` wide."""
        records, counts = pieces.records, pieces.counts
        if form == c.PRINTED:
            rows = self.arrays.get("whole_rows", self.arrays["rows"])[records]
            frames = self.parse(records, int(rows.sum()) * width, rows)[0].reshape(-1, width)
            if counts.sum() < len(frames) or pieces.starts.any():
                frames = frames[spread(offsets_of(rows)[:-1] + pieces.starts, counts)]
        else:
            dtype = np.dtype(np.float32 if form == c.FLOATS else np.float64)
            size = width * dtype.itemsize
            files, offsets, _ = self.ranges(records)
            ranges = files, offsets + pieces.starts * size, counts * size
            if dtype == out.dtype and width == out.shape[1]:
                return self.files.read_into(*ranges, out, at * size)
            frames = self.files.read(*ranges)[0].view(dtype).reshape(-1, width)
        with np.errstate(over="ignore", invalid="ignore"):
            out[spread(at, counts)] = frames[:, first : first + out.shape[1]]
        return None


class _Labels(TableColumn):
    """Ids that may be transition ids, and may have a known number of classes."""

    def __init__(
        self, index: Index, stream: Stream, model: TransitionModel | None, classes: int | None
    ) -> None:
        super().__init__(index, stream)
        self.model, self.classes = model, classes

    def to_classes(self, records: Ints, ids: Ints, at: Ints, counts: Ints) -> None:
        """Check runs of ids, and turn transition ids into pdfs, in place."""
        from stoker.formats.kaldi.tables._kernels import find_outside, look_up

        if self.model is not None:
            bad, value = find_outside(ids, at, counts, 1, len(self.model.pdfs))
            if bad >= 0:
                raise self.error(
                    records[bad],
                    f"the model has transition ids 1 to {len(self.model.pdfs) - 1}, but this record has {value}. "
                    "Give the model that made the alignments, or leave out pdfs_from if they are pdfs.",
                )
            look_up(ids, at, counts, self.model.pdfs)
        elif self.classes is not None:
            bad, value = find_outside(ids, at, counts, 0, self.classes)
            if bad >= 0:
                problem = f"class {value} is outside 0 to {self.classes - 1}. Check classes=."
                raise self.error(records[bad], problem)


class AlignmentColumn(_Labels, DenseColumn):
    """Alignments and single integers."""

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.kaldi.tables._kernels import unpack_integers

        for form, some, places in self.by_form(pieces, at):
            records = some.records
            if form == c.PRINTED:
                rows = self.arrays["rows"][records]
                numbers, _ = self.parse(records, int(rows.sum()), rows)
                firsts = offsets_of(rows)[:-1] + some.starts
                out[spread(places, some.counts)] = numbers[spread(firsts, some.counts)]
                continue
            files = self.file[records].astype(np.int64)
            data, _ = self.files.read(files, self.offsets[records] + some.starts * 5, some.counts * 5)
            if (bad := unpack_integers(data, some.counts, out, places)) >= 0:
                problem = "this is not an alignment, or it is damaged. Check kind=, or write it again."
                raise self.error(records[bad], problem)
        self.to_classes(pieces.records, out, at, pieces.counts)


class PosteriorColumn(_Labels, SparseColumn):
    def rows(self, pieces: Pieces) -> SparseRows:
        records, rows = pieces.records, self.arrays["rows"][pieces.records]
        per_number = 2 if c.PRINTED in self.used_forms else 5  # The fewest bytes that one takes.
        numbers, indptr = self.parse(records, int(self.sizes[records].sum()) // per_number + 2, rows)
        pairs, firsts = numbers[: 2 * indptr[-1]].reshape(-1, 2), offsets_of(rows)
        ids = pairs[:, 0].astype(np.int64)
        self.to_classes(records, ids, indptr[firsts[:-1]], np.diff(indptr[firsts]))
        with np.errstate(over="ignore", invalid="ignore"):
            frames = SparseRows(indptr, ids.astype(np.int32), pairs[:, 1].astype(np.float32))
        if np.array_equal(pieces.counts, rows):
            return frames
        return frames.take(spread(firsts[:-1] + pieces.starts, pieces.counts))


class LineColumn(TableColumn):
    """The rest of each line, as in `text` and `utt2spk`."""

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        data, bounds = self.files.read(*self.ranges(records))
        text, lines = data.tobytes(), []
        for record, (start, end) in zip(records, itertools.pairwise(bounds.tolist()), strict=True):
            try:
                lines.append(text[start:end].decode().strip(" \t"))
            except UnicodeDecodeError:
                problem = "this line is not UTF-8. Convert the file, with iconv for one."
                raise self.error(record, problem) from None
        return lines
