"""The matrices that hold the features of cuts: their headers, and the columns over them."""

from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.fields import Field
from stoker.formats.kaldi.tables.archive import check_index
from stoker.formats.kaldi.tables.source import index_places, matrix_table
from stoker.formats.webdataset import npy
from stoker.io.files import Files
from stoker.io.index import Index, Portable, saved_or_built
from stoker.io.index_file import blank_ids, prefixed
from stoker.source.column import Column, Computed, DenseColumn, Pieces
from stoker.source.combined import Taken, scattered
from stoker.source.file_columns import InFiles

CHUNKY, LILCOM, NUMPY, KALDI = range(4)  # How a matrix is stored.
CHUNK_FRAMES = 500

_Clips = Ints | slice


def with_headers(index: Index, places: Strings, manifests: Files, prefix: str) -> Index:
    """Add to an index of clips what only their matrices tell. This can be saved, under a name with `prefix`.

    `places` are those of the clips in Kaldi's archives.
    """
    arrays, faults = index.arrays, Faults(index.ids).merge(index.faults)
    check, extents = partial(_check_headers, index), (arrays["file"], arrays["offsets"])
    portable = Portable("features", 1, check, lambda _: extents, lambda: index.files, prefix)
    headers = saved_or_built(
        len(index.files), manifests, lambda: _headers(index, places, manifests), portable
    )
    storages = np.unique(np.maximum(arrays["storages"], LILCOM)).tolist()
    facts = headers.facts | index.facts | {"storages": storages}
    index = Index(index.ids, headers.files, headers.arrays | arrays, facts)
    needed, width = arrays["firsts"] + arrays["counts"], facts["width"]

    def lacking(clip: int) -> FormatError:
        problem = f"the manifest promises {needed[clip]} frames of {width} values, but they are not stored."
        return FormatError(problem, file=index.files.paths[arrays["file"][clip]])

    faults.merge(headers.faults)
    for storage in {NUMPY, KALDI}.intersection(storages):
        column = _matrices(index, storage, which := _clips_in(index, storage))
        lengths = column.lengths if column.stream.shape == (width,) else None
        faults.add(which if lengths is None else which[lengths < needed[which]], lacking)
    return replace(index, faults=faults.checked())


def _clips_in(index: Index, storage: int) -> Ints:
    return np.flatnonzero(np.maximum(index.arrays["storages"], LILCOM) == storage)


def _headers(index: Index, places: Strings, manifests: Files) -> Index:
    headers = Index(blank_ids(len(index.ids)), index.files, {"offsets": index.arrays["offsets"]})
    if len(which := _clips_in(index, NUMPY)):
        present = np.flatnonzero(~np.isin(which, list(index.faults)))
        found = npy.read_headers(Field("npy", index.ranges().take(which)), present, None, None)
        headers.arrays["npy"], headers.facts["npy"], errors = found
        headers.faults.update({int(which[i]): error for i, error in errors.items()})
    if len(which := _clips_in(index, KALDI)):
        kaldi = index_places(places, index.ids.take(which), manifests.paths[0])
        kaldi.arrays["file"] = index.arrays["file"][which].astype(np.int32)
        headers.arrays.update(prefixed("kaldi ", kaldi.arrays))
        headers.facts["kaldi"], errors = (
            kaldi.facts,
            dict(matrix_table(replace(kaldi, files=index.files)).faults),
        )
        headers.faults.update({int(which[i]): error for i, error in errors.items()})
    return headers


def _check_headers(index: Index, headers: Index) -> None:
    offsets = index.arrays["offsets"]  # An scp or a tar may now tell others.
    headers.require("offsets", np.int64, offsets.shape, offsets, offsets)
    if len(which := _clips_in(index, NUMPY)):
        rows = headers.require("npy", np.int64, (len(which), 3), 0)
        npy.check_headers(rows, headers.facts["npy"], index.arrays["sizes"][which], gzipped=False)
    if len(which := _clips_in(index, KALDI)):
        file = index.arrays["file"][which]
        headers.require("kaldi file", np.int32, file.shape, file, file)
        check_index(_kaldi_index(headers))


def _kaldi_index(index: Index) -> Index:
    arrays = index.section("kaldi ").arrays
    return Index(blank_ids(len(arrays["file"])), index.files, arrays, index.facts["kaldi"])


def _matrices(index: Index, storage: int, which: _Clips) -> Column:
    """Return the matrices of all the clips that are stored in one way."""
    if storage == NUMPY:
        return npy.NpyColumn(
            Field("npy", index.ranges().take(which)), index.arrays["npy"], index.facts["npy"]
        )
    return (
        matrix_table(_kaldi_index(index)).column("data") if storage == KALDI else _LilcomColumn(index, which)
    )


def feature_column(index: Index, clips: Ints | None) -> Column:
    """Return the features of some of the clips in an index, or of all."""

    def rows(storage: int, which: _Clips) -> Column:
        return _FeatureRows(_matrices(index, storage, which), index, which)

    if len(storages := index.facts["storages"]) == 1:
        column = rows(storages[0], slice(None))
    else:
        groups = [_clips_in(index, storage) for storage in storages]
        column = scattered([*map(rows, storages, groups)], groups)
    return column if clips is None else Taken(column, clips)


def _stream_of(index: Index) -> Stream:
    return Stream("dense", (index.facts["width"],), rate=index.facts["rate"])


class _FeatureRows(Computed, DenseColumn):
    """The rows of matrices that cuts cover. If one is lacking the last repeats, as in Lhotse."""

    def __init__(self, base: Column, index: Index, which: _Clips) -> None:
        self.base, self.stream, self.sliceable = base, _stream_of(index), base.sliceable
        self.firsts, self.counts, self.lengths = (
            index.arrays[x][which] for x in ("firsts", "counts", "lengths")
        )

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

    lengths = None  # Only the manifest tells them.

    def __init__(self, index: Index, which: _Clips) -> None:
        self.files, self.file, self.offsets, self.sizes = index.ranges().take(which)
        self.storages, self.first_chunks = (
            index.arrays["storages"][which],
            index.arrays["first_chunks"][which],
        )
        self.stream, self.chunk_starts = _stream_of(index), index.arrays["chunk_starts"]

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.corpora.lhotse._kernels import SPARE_BYTES, decompress

        ends = pieces.starts + pieces.counts
        frames = np.where(self.storages[pieces.records] == CHUNKY, CHUNK_FRAMES, ends + 1)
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
