"""The stored features of cuts: lilcom in chunks or files, NumPy files, Kaldi's archives, and Shar's tars."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.corpora.fields import Growing, GrowingStrings
from stoker.corpora.lhotse.mixing import PartBlock, Parts, Row, assembled, part_ids
from stoker.corpora.lhotse.schema import Cut, Features, count_frames
from stoker.corpora.lhotse.shar import shar_members, sibling
from stoker.corpora.names import Locator, replaced
from stoker.corpora.scp import KeyedList
from stoker.formats.kaldi.script import split_places
from stoker.formats.kaldi.tables.source import read_places
from stoker.formats.webdataset.npy import npy_column
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.source.column import Column, Computed, DenseColumn, Pieces
from stoker.source.combined import Chained, Taken
from stoker.source.file_columns import InFiles
from stoker.source.memory_columns import ArrayColumn
from stoker.source.table import Table

CHUNKY, LILCOM, NUMPY, KALDI, SHAR = range(5)
_KINDS = {
    "lilcom_chunky": CHUNKY,
    "lilcom_files": LILCOM,
    "lilcom_url": LILCOM,
    "numpy_files": NUMPY,
    "kaldiio": KALDI,
    "shar": SHAR,
}
_CHUNK_FRAMES = 500
# The columns of a part's numbers. It has LENGTH frames, of which STORED lie from FIRST on; the last may repeat.
KIND, FIRST, STORED, LENGTH, OFFSET, CHUNKS = range(6)


class FeatureParts(Parts):
    """A part is the storage's path, its key, the sizes of the chunks that are needed, its shape and its numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.paths, self.keys, self.shapes = GrowingStrings(), GrowingStrings(), set[tuple[int, float]]()
        self.numbers, self.chunk_sizes = Growing(np.int64), Growing(np.int64)

    def whole(self, cut: Cut) -> Row | None:
        return None if cut.features is None else _part(cut, cut.features)

    def channels(self, cut: Cut) -> list[Row]:
        return [_part(cut, _features_of(cut))]

    def frames(self, seconds: float, like: Cut) -> int:
        _, rate = self.shape(like)
        return count_frames(seconds, 1 / rate, like.sampling_rate or _features_of(like).sampling_rate)

    def shape(self, cut: Cut) -> tuple[int, float]:
        if (cut := cut.first()).num_features and cut.frame_shift:
            return cut.num_features, 1 / cut.frame_shift
        features = _features_of(cut)
        return features.num_features, 1 / features.frame_shift

    def check_mix(self, cut: Cut) -> None:
        super().check_mix(cut)
        tracks = sorted(
            (track for track in cut.tracks if track.cut.sampling_rate is None), key=lambda track: track.offset
        )
        apart = all(a.offset + a.cut.seconds() <= b.offset + 1e-6 for a, b in itertools.pairwise(tracks))
        if not apart or any(track.snr is not None for track in tracks):
            for features in (track.cut.first().features for track in tracks):
                if features and "fbank" not in features.type:
                    raise ValueError(
                        f"only filter banks can be mixed, not {features.type}. Pass streams=['audio']"
                    )

    def take(self, block: PartBlock, manifest: str, locate: Locator) -> None:
        super().take(block, manifest, locate)
        if not block.rows:
            return
        paths, keys, chunk_sizes, shapes, numbers = zip(*block.rows, strict=True)
        self.paths.add(
            locate(list(paths))
            if all(paths)
            else [path or sibling(manifest, "features", ".tar") for path in paths]
        )
        self.keys.add(keys)
        self.chunk_sizes.add([*itertools.chain(*chunk_sizes)])
        self.numbers.add(numbers)
        self.shapes.update(shapes)
        if len(self.shapes) > 1:
            found = " and ".join(f"{width} every {shift} s" for width, shift in sorted(self.shapes))
            raise FormatError(
                f"the features must have one size and frame shift, but there are {found}.", file=manifest
            )

    def index(self, companions: Sequence[str]) -> Index:
        ids, paths, numbers = (
            self.part_ids(),
            self.paths.strings(),
            self.numbers.array().reshape(-1, CHUNKS + 1),
        )
        faults, kinds, chunk_sizes = Faults(ids), numbers[:, KIND], self.chunk_sizes.array()
        kaldi = np.flatnonzero(kinds == KALDI)
        places, lists = _kaldi_places(paths.take(kaldi), self.keys.strings().take(kaldi), ids.take(kaldi))
        names, file = replaced(paths, kaldi, split_places(places).paths).unique()
        files = Files.open([*names, *companions, *lists])
        sizes = files.sizes[file]
        if len(shar := np.flatnonzero(kinds == SHAR)):
            members, lost = shar_members(*paths.take(shar).unique(), ids.take(shar))
            faults.merge({int(shar[i]): error for i, error in lost.items()})
            files = members.files if len(shar) == len(ids) else files
            numbers[shar, OFFSET], sizes[shar] = members.offsets, members.sizes
            kinds[shar] = np.where(members.names.data[members.names.ends - 1] == ord("y"), NUMPY, LILCOM)
        bounds = offsets_of(numbers[:, CHUNKS])
        chunk_sizes[bounds[:-1][kinds != CHUNKY]] = np.maximum(sizes, 0)[kinds != CHUNKY]
        sizes = np.diff(offsets_of(chunk_sizes)[bounds])
        short = np.flatnonzero(numbers[:, OFFSET] + sizes > files.sizes[file])
        faults.add(short, lambda i: files.fault(int(file[i]), int(numbers[i, OFFSET]), int(sizes[i])))
        arrays: dict[str, Array] = {
            "numbers": numbers,
            "file": file,
            "sizes": sizes,
            "chunk sizes": chunk_sizes,
        }
        arrays["places"], arrays["place offsets"] = places.pack()
        width, shift = max(self.shapes, default=(1, 1))
        facts = {"width": width, "rate": 1 / shift, "commands": False}
        return self.with_recipes(Index(ids, files, arrays, facts, faults.checked()))


def _features_of(cut: Cut) -> Features:
    if cut.features is None:
        raise ValueError(
            f"the {cut.type or 'cut'} has no stored features. Pass streams=['audio', ...] for its audio"
        )
    return cut.features


def _part(cut: Cut, features: Features) -> Row:
    path, key, kind = features.storage_path, features.storage_key, _KINDS.get(features.storage_type)
    if kind is None:
        raise ValueError(
            f"features stored as {features.storage_type!r:.60} cannot be read, only {', '.join(_KINDS)}"
        )
    if isinstance(features.channels, tuple) and len(features.channels) > 1:
        raise ValueError("features of several channels cannot be read. Pass streams=['audio', ...]")
    shift, rate = features.frame_shift, features.sampling_rate
    first = count_frames(max(cut.start - features.start, 0), shift, rate)
    length = count_frames(cut.seconds(), shift, rate)
    stored = min(length, features.num_frames - first)
    if cut.start < features.start - 0.001 or stored < min(length, 1) or not (path or kind == SHAR):
        raise ValueError(
            f"the cut starts at {cut.start} s, outside its {features.num_frames} frames from {features.start} s"
        )
    offset, sizes = 0, [0]
    if kind == CHUNKY:
        offset, *sizes = map(int, key.split(","))
        skipped, last = first // _CHUNK_FRAMES, -(-(first + stored) // _CHUNK_FRAMES)
        if len(sizes) < last or not 0 <= min(offset, *sizes, 0) <= offset + sum(sizes) < 1 << 50:
            raise ValueError(f"the storage key {key!r:.60} does not fit {features.num_frames} frames")
        offset, sizes, first = offset + sum(sizes[:skipped]), sizes[skipped:last], first % _CHUNK_FRAMES
    elif kind in (LILCOM, NUMPY):
        path = f"{path.rstrip('/')}/{key.lstrip('/')}"
    numbers = kind, first, stored, length if stored == length - 1 else stored, offset, len(sizes)
    return "" if kind == SHAR else path, key * (kind == KALDI), sizes, (features.num_features, shift), numbers


def _kaldi_places(paths: Strings, keys: Strings, ids: Strings) -> tuple[Strings, list[str]]:
    """Return `archive:byte` for features that give that or else an scp and a key, and those scp files."""
    places, (names, file) = list(paths), paths.unique()
    lists = {i: name for i, name in enumerate(names) if name.endswith(".scp")}
    for i, name in lists.items():
        scp, which = KeyedList(Files.open([name]).require(), 0), np.flatnonzero(file == i)
        lines = scp.keys.find(keys.take(which))
        if (lost := first_true(lines < 0)) is not None:
            raise FormatError(
                f"the list lacks the features of cut {ids[which[lost]]!r}.", file=name, key=keys[which[lost]]
            )
        for part, place in zip(which.tolist(), scp.values.take(lines), strict=True):
            places[part] = place
    return Strings.of(places), list(lists.values())


def feature_table(index: Index, inputs: Files) -> Table:
    """Return the cuts in an index of features. `inputs` are their manifests."""
    ids = part_ids(index.ids, index.arrays["recipe facts"])
    column, faults = _feature_column(index, ids, inputs) if len(ids) else (ArrayColumn(np.zeros(0)), {})
    return assembled(index, "feats", lambda which: Taken(column, np.arange(len(ids))[which]), faults, None)


def _feature_column(index: Index, ids: Strings, inputs: Files) -> tuple[Column, dict[int, FormatError]]:
    """Return the features of the parts in an index, whose ids these are, and the parts that cannot be read."""
    arrays, faults = index.arrays, Faults(ids).merge(index.faults)
    numbers, stream = arrays["numbers"], Stream("dense", (index.facts["width"],), rate=index.facts["rate"])
    kinds, needed = np.maximum(numbers[:, KIND], LILCOM), numbers[:, FIRST] + numbers[:, STORED]
    columns, groups = list[Column](), [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    for which in groups:
        found: Any = {}
        if kinds[which[0]] == LILCOM:
            column: Column = _Lilcom(index, which, needed[which], stream)
        elif kinds[which[0]] == NUMPY:
            column, found = npy_column(
                index.files, arrays["file"][which], numbers[which, OFFSET], arrays["sizes"][which]
            )
        else:
            table = read_places(
                Strings.packed(arrays["places"], arrays["place offsets"]), ids.take(which), inputs
            )
            column, found = table.column("data"), table.faults
        faults.merge({int(which[i]): error for i, error in found.items()})
        fits = (
            column.stream.shape == stream.shape
            and column.lengths is not None
            and column.lengths >= needed[which]
        )
        problem = (
            f"the manifest promises {{}} frames of {index.facts['width']} values, but they are not stored."
        )
        faults.add(
            which[~np.broadcast_to(fits, len(which))],
            lambda i: FormatError(problem.format(needed[i]), file=index.files.paths[arrays["file"][i]]),  # noqa: B023
        )
        columns.append(_Rows(column, numbers[which], stream))
    if len(columns) == 1:
        return columns[0], faults.checked()
    return Taken(Chained(columns, [*map(len, groups)]), np.argsort(np.concatenate(groups))), faults.checked()


class _Rows(Computed, DenseColumn):
    """The rows of stored matrices that cuts cover. If one is lacking the last repeats, as in Lhotse."""

    def __init__(self, base: Column, numbers: Ints, stream: Stream) -> None:
        self.base, self.stream, self.sliceable = base, stream, base.sliceable
        self.firsts, self.stored, self.lengths = numbers[:, [FIRST, STORED, LENGTH]].T.copy()

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        records, firsts, stored = pieces.records, self.firsts[pieces.records], self.stored[pieces.records]
        starts = np.clip(pieces.starts, 0, np.maximum(stored - 1, 0))
        counts = np.minimum(pieces.counts, stored - starts)
        stored_pieces = Pieces(records, firsts + starts, counts, pieces.memo)
        if self.base.stream.dtype == out.dtype:
            self.base.fill(stored_pieces, out, at)
        else:
            out[spread(at, counts)] = self.base.gather(stored_pieces)[0]
        lasts = (at + counts)[counts < pieces.counts]
        out[lasts] = out[lasts - 1]

    def rates(self) -> Array | None:
        return np.broadcast_to(np.float64(self.stream.rate or 0), len(self.firsts))


class _Lilcom(InFiles, DenseColumn):
    """Matrices that are compressed whole, or in chunks of 500 frames that lie end to end."""

    def __init__(self, index: Index, which: Ints, lengths: Ints, stream: Stream) -> None:
        numbers, self.stream, self.lengths = index.arrays["numbers"], stream, lengths
        self.files, self.file = index.files, index.arrays["file"][which]
        self.offsets, self.sizes = numbers[which, OFFSET], index.arrays["sizes"][which]
        self.chunk_frames = np.where(numbers[which, KIND] == CHUNKY, _CHUNK_FRAMES, np.maximum(lengths, 1))
        self.first_chunks = offsets_of(numbers[:, CHUNKS])[which]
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
        bad = decompress(
            data, bounds, starts - begins, stops - starts, out, at[piece] + starts - pieces.starts[piece]
        )
        if bad >= 0:
            raise FormatError(
                f"expected lilcom data with {stops[bad] - begins[bad]} frames of {out.shape[1]} values. "
                "The file is damaged, or is not the one that the manifest was made with.",
                file=self.files.paths[self.file[records[bad]]],
                byte=offsets[bad],
            )
