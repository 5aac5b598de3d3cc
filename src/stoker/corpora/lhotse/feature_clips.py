"""The stored features of cuts: lilcom in chunks or files, NumPy files, Kaldi's archives, and Shar's tars."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.strings import Strings
from stoker.corpora.growing import Growing, GrowingPaths, GrowingStrings
from stoker.corpora.lhotse.clips import Clips
from stoker.corpora.lhotse.features import CHUNK_FRAMES, CHUNKY, KALDI, LILCOM, NUMPY, with_headers
from stoker.corpora.lhotse.schema import Cut, Features, count_frames
from stoker.corpora.lhotse.shar import PREFIX, shar_members, sibling
from stoker.corpora.names import Locator, replaced
from stoker.corpora.scp import KeyedList
from stoker.formats.kaldi.script import split_places
from stoker.io.checksums import CheckedFiles
from stoker.io.files import Files
from stoker.io.index import Index

_SHAR = KALDI + 1  # Until the member's name tells which of the others it is.
_IN_TAR = "/"  # In place of a path.
_STORAGES = {
    "lilcom_chunky": CHUNKY,
    "lilcom_files": LILCOM,
    "lilcom_url": LILCOM,
    "numpy_files": NUMPY,
    "kaldiio": KALDI,
    "shar": _SHAR,
}
# A clip has `lengths` frames, of which `counts` lie in its matrix from `firsts` on. The last may repeat.
_ARRAYS = ("storages", "firsts", "counts", "lengths", "offsets", "chunks")

FeatureClip = tuple[Cut, Features]


class FeatureClips(Clips[FeatureClip]):
    def __init__(self, inputs: Files) -> None:
        super().__init__()
        self.inputs, self.shapes = inputs, set[tuple[int, float]]()
        self.paths, self.kaldi_keys, self.chunk_sizes = GrowingPaths(), GrowingStrings(), Growing(np.int64)
        self.arrays = {name: Growing(np.int8 if name == "storages" else np.int64) for name in _ARRAYS}

    def whole(self, cut: Cut) -> FeatureClip | None:
        return None if cut.features is None else (cut, cut.features)

    def channels(self, cut: Cut) -> list[FeatureClip]:
        return [(cut, _features_of(cut))]

    def frames(self, seconds: float, like: Cut) -> int:
        _, rate = self.shape(like)
        return int(count_frames(seconds, 1 / rate, like.sampling_rate or _features_of(like).sampling_rate))

    def padding_frames(self, cut: Cut, like: Cut) -> int:
        return super().padding_frames(cut, like) if cut.num_frames is None else cut.num_frames

    def shape(self, cut: Cut) -> tuple[int, float]:
        if (cut := cut.first()).num_features and cut.frame_shift:
            return cut.num_features, 1 / cut.frame_shift
        features = _features_of(cut)
        return features.num_features, 1 / features.frame_shift

    def check_mix(self, cut: Cut) -> None:
        super().check_mix(cut)
        tracks = sorted((one for one in cut.tracks if not one.cut.is_padding()), key=lambda one: one.offset)
        apart = all(a.offset + a.cut.seconds() <= b.offset + 1e-6 for a, b in itertools.pairwise(tracks))
        if not apart or any(track.snr is not None for track in tracks):
            for features in (track.cut.first().features for track in tracks):
                if features and "fbank" not in features.type:
                    raise ValueError(
                        f"only filter banks can be mixed, not {features.type}. Pass streams=['audio']"
                    )

    def add_clips(self, clips: Sequence[FeatureClip], manifest: str, locate: Locator) -> None:
        cuts, features = zip(*clips, strict=True)
        storages = [_STORAGES.get(one.storage_type) for one in features]
        if None in storages:
            found = features[storages.index(None)].storage_type
            raise ValueError(f"features stored as {found!r:.60} cannot be read, only {', '.join(_STORAGES)}")
        if any(not isinstance(x, int) and len(x) > 1 for x in {one.channels or 0 for one in features}):
            raise ValueError("features of several channels cannot be read. Pass streams=['audio', ...]")
        self.shapes |= {(one.num_features, one.frame_shift) for one in features}
        if len(self.shapes) > 1:
            found = " and ".join(f"{width} every {shift} s" for width, shift in sorted(self.shapes))
            raise FormatError(
                f"the features must have one size and frame shift, but there are {found}.", file=manifest
            )
        firsts, counts, lengths = _frames(cuts, features)
        offsets, chunks, sizes = _chunks(features, np.array(storages) == CHUNKY, firsts, counts)
        for name, values in zip(_ARRAYS, (storages, firsts, counts, lengths, offsets, chunks), strict=True):
            self.arrays[name].add(values)
        self.chunk_sizes.add(sizes)
        paths = [_path(one, storage) for one, storage in zip(features, storages, strict=True)]
        tar = sibling(manifest, "features", ".tar") if _SHAR in storages else ""
        self.paths.add(paths, lambda found: [tar if path == _IN_TAR else path for path in locate(found)])
        self.kaldi_keys.add([one.storage_key for one in features if one.storage_type == "kaldiio"])

    def index_clips(self, ids: Strings, companions: Sequence[str]) -> Index:
        arrays = {name: growing.array() for name, growing in self.arrays.items()}
        storages, offsets, faults = arrays["storages"], arrays["offsets"], Faults(ids)
        (paths, file), places, lists = self.paths.unique(), Strings.of([]), list[str]()
        if len(kaldi := np.flatnonzero(storages == KALDI)):
            places, lists = _kaldi_places(paths.take(file[kaldi]), self.kaldi_keys.strings(), ids.take(kaldi))
            split = split_places(places)
            offsets[kaldi] = split.offsets
            paths, file = replaced(paths.take(file), kaldi, split.paths).unique()
        files = Files.open(Strings.concat([paths, Strings.of([*companions, *lists])]))
        sizes, tars = np.maximum(files.sizes[file], 0) * (storages != KALDI), None
        if len(shar := np.flatnonzero(storages == _SHAR)):
            members, lost = shar_members(*paths.take(file[shar]).unique(), ids.take(shar))
            faults.merge({int(shar[i]): error for i, error in lost.items()})
            tars = members.ranges.files if len(shar) == len(ids) else None  # A saved index may check them.
            offsets[shar], sizes[shar] = members.ranges.offsets, members.ranges.sizes
            storages[shar] = np.where(members.names.data[members.names.ends - 1] == ord("y"), NUMPY, LILCOM)
        chunk_sizes, bounds = self.chunk_sizes.array(), offsets_of(arrays.pop("chunks"))
        chunk_sizes[bounds[:-1][storages != CHUNKY]] = sizes[storages != CHUNKY]
        chunk_starts = offsets_of(chunk_sizes)
        sizes = np.diff(chunk_starts[bounds])
        short = np.flatnonzero((offsets + sizes > files.sizes[file]) & (storages != KALDI))
        faults.add(short, lambda i: files.fault(int(file[i]), int(offsets[i]), int(sizes[i])))
        arrays.update(file=file, sizes=sizes, first_chunks=bounds[:-1], chunk_starts=chunk_starts)
        width, shift = max(self.shapes, default=(1, 1))
        index = Index(ids, files, arrays, {"width": width, "rate": 1 / shift, "commands": False}, faults)
        index = with_headers(index, places, self.inputs, PREFIX if len(shar) else "")
        return index if tars is None or isinstance(index.files, CheckedFiles) else replace(index, files=tars)


def _features_of(cut: Cut) -> Features:
    if cut.features is None:
        raise ValueError(
            f"the {cut.type or 'cut'} has no stored features. Pass streams=['audio', ...] for its audio"
        )
    return cut.features


def _path(features: Features, storage: int | None) -> str:
    if storage == _SHAR:
        return _IN_TAR
    if not (path := features.storage_path):
        raise ValueError("the features have no storage_path")
    return f"{path.rstrip('/')}/{features.storage_key.lstrip('/')}" if storage in (LILCOM, NUMPY) else path


def _frames(cuts: Sequence[Cut], features: Sequence[Features]) -> tuple[Ints, Ints, Ints]:
    """Return the first frame of each cut in its features, how many of its frames are there, and its length."""
    shift, rates = features[0].frame_shift, np.array([one.sampling_rate for one in features])
    starts = np.array([cut.start for cut in cuts]) - [one.start for one in features]
    firsts = count_frames(np.maximum(starts, 0), shift, rates)
    lengths = count_frames(np.array([cut.duration or cut.seconds() for cut in cuts]), shift, rates)
    counts = np.minimum(lengths, [one.num_frames for one in features] - firsts)
    if (i := first_true((starts < -0.001) | (counts < np.minimum(lengths, 1)))) is not None:
        there = f"{features[i].num_frames} frames from {features[i].start} s"
        raise ValueError(f"the cut starts at {cuts[i].start} s, outside its {there}")
    return firsts, counts, np.where(counts == lengths - 1, lengths, counts)


def _chunks(
    features: Sequence[Features], chunky: Array, firsts: Ints, counts: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the first byte and the number of the chunks that each cut needs, and all their sizes.

    `firsts` then count from the first of those. A matrix that is not in chunks has one, of a size not yet known.
    """
    keys = [one.storage_key if own else "0,0" for one, own in zip(features, chunky.tolist(), strict=True)]
    listed = np.array([key.count(",") for key in keys])  # A key is an offset, and the size of each chunk.
    numbers, bounds = np.array([*map(int, ",".join(keys).split(","))], np.int64), offsets_of(listed + 1)
    skipped = firsts // CHUNK_FRAMES * chunky
    needed = np.where(chunky, -(-(firsts + counts) // CHUNK_FRAMES), 1)
    absurd = np.logical_or.reduceat((numbers < 0) | (numbers >= 1 << 44), bounds[:-1])
    if (i := first_true(absurd | (listed < needed))) is not None:
        raise ValueError(f"the storage key {keys[i]!r:.60} does not fit {features[i].num_frames} frames")
    firsts -= skipped * CHUNK_FRAMES
    starts, totals = bounds[:-1] + 1 + skipped, offsets_of(numbers)
    return totals[starts] - totals[bounds[:-1]], needed - skipped, numbers[spread(starts, needed - skipped)]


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
        for clip, place in zip(which.tolist(), scp.values.take(lines), strict=True):
            places[clip] = place
    return Strings.of(places), list(lists.values())
