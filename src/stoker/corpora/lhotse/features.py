"""The columns over the stored features of cuts."""

from collections.abc import Mapping

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.corpora.lhotse import feature_clips as c
from stoker.corpora.lhotse.clips import clip_ids
from stoker.corpora.lhotse.mixing import assembled
from stoker.formats.kaldi.tables.source import read_places
from stoker.formats.webdataset.npy import npy_column
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.source.column import Column, Computed, DenseColumn, Pieces
from stoker.source.combined import Taken, scattered
from stoker.source.file_columns import InFiles
from stoker.source.memory_columns import ArrayColumn
from stoker.source.table import Table


def feature_table(index: Index, inputs: Files) -> Table:
    """Return the cuts in an index of features. `inputs` are their manifests."""
    ids = clip_ids(index.ids, index.arrays["composites"])
    column, faults = _feature_column(index, ids, inputs) if len(ids) else (ArrayColumn(np.zeros(0)), {})
    return assembled(index, "feats", lambda which: Taken(column, np.arange(len(ids))[which]), faults, None)


def _feature_column(index: Index, ids: Strings, inputs: Files) -> tuple[Column, dict[int, FormatError]]:
    """Return the features of the clips in an index, whose ids these are, and the clips that cannot be read."""
    arrays, faults = index.arrays, Faults(ids).merge(index.faults)
    numbers, stream = arrays["numbers"], Stream("dense", (index.facts["width"],), rate=index.facts["rate"])
    kinds, needed = np.maximum(numbers[:, c.KIND], c.LILCOM), numbers[:, c.FIRST] + numbers[:, c.COUNT]
    columns, groups = list[Column](), [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]

    def lacking(clip: int) -> FormatError:
        promised = f"{needed[clip]} frames of {index.facts['width']} values"
        problem = f"the manifest promises {promised}, but they are not stored."
        return FormatError(problem, file=index.files.paths[arrays["file"][clip]])

    for which in groups:
        found: Mapping[int, FormatError] = {}
        if kinds[which[0]] == c.LILCOM:
            column: Column = _LilcomColumn(index, which, needed[which], stream)
        elif kinds[which[0]] == c.NUMPY:
            places = arrays["file"][which], numbers[which, c.OFFSET], arrays["sizes"][which]
            column, found = npy_column(index.files, *places)
        else:
            in_archives = Strings.packed(arrays["places"], arrays["place offsets"])
            table = read_places(in_archives, ids.take(which), inputs)
            column, found = table.column("data"), table.faults
        faults.merge({int(which[i]): error for i, error in found.items()})
        lengths = column.lengths if column.stream.shape == stream.shape else None
        faults.add(which if lengths is None else which[lengths < needed[which]], lacking)
        columns.append(_FeatureRows(column, numbers[which], stream))
    return scattered(columns, groups), faults.checked()


class _FeatureRows(Computed, DenseColumn):
    """The rows of stored matrices that cuts cover. If one is lacking the last repeats, as in Lhotse."""

    def __init__(self, base: Column, numbers: Ints, stream: Stream) -> None:
        self.base, self.stream, self.sliceable = base, stream, base.sliceable
        self.firsts, self.counts, self.lengths = numbers[:, [c.FIRST, c.COUNT, c.LENGTH]].T.copy()

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        records, firsts, there = pieces.records, self.firsts[pieces.records], self.counts[pieces.records]
        starts = np.clip(pieces.starts, 0, np.maximum(there - 1, 0))
        counts = np.minimum(pieces.counts, there - starts)
        inner = Pieces(records, firsts + starts, counts, pieces.memo)
        if self.base.stream.dtype == out.dtype:
            self.base.fill(inner, out, at)
        else:
            out[spread(at, counts)] = inner.gather(self.base)[0]
        lasts = (at + counts)[counts < pieces.counts]
        out[lasts] = out[lasts - 1]

    def rates(self) -> Array | None:
        return np.broadcast_to(np.float64(self.stream.rate or 0), len(self.firsts))


class _LilcomColumn(InFiles, DenseColumn):
    """Matrices that are compressed whole, or in chunks of 500 frames that lie end to end."""

    def __init__(self, index: Index, which: Ints, lengths: Ints, stream: Stream) -> None:
        numbers, self.stream, self.lengths = index.arrays["numbers"], stream, lengths
        self.files, self.file = index.files, index.arrays["file"][which]
        self.offsets, self.sizes = numbers[which, c.OFFSET], index.arrays["sizes"][which]
        self.chunk_frames = np.where(
            numbers[which, c.KIND] == c.CHUNKY, c.CHUNK_FRAMES, np.maximum(lengths, 1)
        )
        self.first_chunks = offsets_of(numbers[:, c.CHUNKS])[which]
        self.chunk_starts = offsets_of(index.arrays["chunk sizes"])

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.corpora.lhotse._kernels import SPARE_BYTES, decompress

        frames, ends = self.chunk_frames[pieces.records], pieces.starts + pieces.counts
        lowest = pieces.starts // frames
        numbers = np.where(pieces.counts > 0, -(-ends // frames) - lowest, 0)
        piece, chunk = np.repeat(np.arange(len(at)), numbers), spread(lowest, numbers)
        records, begins = pieces.records[piece], chunk * frames[piece]
        starts, stops = (
            np.maximum(begins, pieces.starts[piece]),
            np.minimum(begins + frames[piece], ends[piece]),
        )
        first, places = self.first_chunks[records], self.chunk_starts
        offsets = self.offsets[records] + places[first + chunk] - places[first]
        bounds = offsets_of(sizes := places[first + chunk + 1] - places[first + chunk])
        data = memory.empty((int(bounds[-1]) + SPARE_BYTES,))
        self.files.read_into(self.file[records], offsets, sizes, data, bounds)
        rows = at[piece] + starts - pieces.starts[piece]
        bad = decompress(data, bounds, starts - begins, stops - starts, out, rows)
        if bad >= 0:
            raise FormatError(
                f"expected lilcom data with {stops[bad] - begins[bad]} frames of {out.shape[1]} values. "
                "The file is damaged, or is not the one that the manifest was made with.",
                file=self.files.paths[self.file[records[bad]]],
                byte=offsets[bad],
            )
