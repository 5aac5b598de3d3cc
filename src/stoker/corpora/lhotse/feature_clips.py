"""The stored features of cuts: lilcom in chunks or files, NumPy files, Kaldi's archives, and Shar's tars."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import first_true, offsets_of
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.strings import Strings
from stoker.corpora.fields import Growing, GrowingStrings
from stoker.corpora.lhotse.clips import ClipBlock, Clips
from stoker.corpora.lhotse.schema import Cut, Features, count_frames
from stoker.corpora.lhotse.shar import shar_members, sibling
from stoker.corpora.names import Locator, replaced
from stoker.corpora.scp import KeyedList
from stoker.formats.kaldi.script import split_places
from stoker.io.files import Files
from stoker.io.index import Index

CHUNKY, LILCOM, NUMPY, KALDI, SHAR = range(5)
_KINDS = {
    "lilcom_chunky": CHUNKY,
    "lilcom_files": LILCOM,
    "lilcom_url": LILCOM,
    "numpy_files": NUMPY,
    "kaldiio": KALDI,
    "shar": SHAR,
}
CHUNK_FRAMES = 500
# The columns of a clip's numbers. It has LENGTH frames, of which COUNT lie from FIRST on; the last may repeat.
KIND, FIRST, COUNT, LENGTH, OFFSET, CHUNKS = range(6)


class FeatureClip(NamedTuple):
    path: str  # Empty in a Shar.
    key: str  # In a Kaldi list.
    chunk_sizes: list[int]  # Of those that are needed.
    shape: tuple[int, float]  # The values in a frame, and the frame shift.
    numbers: tuple[int, ...]


class FeatureClips(Clips[FeatureClip]):
    def __init__(self) -> None:
        super().__init__()
        self.paths, self.keys, self.shapes = GrowingStrings(), GrowingStrings(), set[tuple[int, float]]()
        self.numbers, self.chunk_sizes = Growing(np.int64), Growing(np.int64)

    def whole(self, cut: Cut) -> FeatureClip | None:
        return None if cut.features is None else _clip(cut, cut.features)

    def channels(self, cut: Cut) -> list[FeatureClip]:
        return [_clip(cut, _features_of(cut))]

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
        tracks = sorted((one for one in cut.tracks if not one.cut.is_padding()), key=lambda one: one.offset)
        apart = all(a.offset + a.cut.seconds() <= b.offset + 1e-6 for a, b in itertools.pairwise(tracks))
        if not apart or any(track.snr is not None for track in tracks):
            for features in (track.cut.first().features for track in tracks):
                if features and "fbank" not in features.type:
                    raise ValueError(
                        f"only filter banks can be mixed, not {features.type}. Pass streams=['audio']"
                    )

    def add(self, block: ClipBlock[FeatureClip], manifest: str, locate: Locator) -> None:
        super().add(block, manifest, locate)
        if not block.clips:
            return
        paths, keys, chunk_sizes, shapes, numbers = zip(*block.clips, strict=True)
        located = locate([path or "/" for path in paths])
        in_tar = "" if all(paths) else sibling(manifest, "features", ".tar")
        self.paths.add([place if path else in_tar for path, place in zip(paths, located, strict=True)])
        self.keys.add(keys)
        self.chunk_sizes.add([*itertools.chain(*chunk_sizes)])
        self.numbers.add(numbers)
        self.shapes.update(shapes)
        if len(self.shapes) > 1:
            found = " and ".join(f"{width} every {shift} s" for width, shift in sorted(self.shapes))
            raise FormatError(
                f"the features must have one size and frame shift, but there are {found}.", file=manifest
            )

    def index_clips(self, ids: Strings, companions: Sequence[str]) -> Index:
        paths, numbers = self.paths.strings(), self.numbers.array().reshape(-1, CHUNKS + 1)
        faults, kinds, chunk_sizes = Faults(ids), numbers[:, KIND], self.chunk_sizes.array()
        kaldi = np.flatnonzero(kinds == KALDI)
        places, lists = _kaldi_places(paths.take(kaldi), self.keys.strings().take(kaldi), ids.take(kaldi))
        names, file = replaced(paths, kaldi, split_places(places).paths).unique()
        files = Files.open([*names, *companions, *lists])
        sizes = files.sizes[file]
        if len(shar := np.flatnonzero(kinds == SHAR)):
            members, lost = shar_members(*paths.take(shar).unique(), ids.take(shar))
            faults.merge({int(shar[i]): error for i, error in lost.items()})
            files = members.ranges.files if len(shar) == len(ids) else files
            numbers[shar, OFFSET], sizes[shar] = members.ranges.offsets, members.ranges.sizes
            kinds[shar] = np.where(members.names.data[members.names.ends - 1] == ord("y"), NUMPY, LILCOM)
        bounds = offsets_of(numbers[:, CHUNKS])
        chunk_sizes[bounds[:-1][kinds != CHUNKY]] = np.maximum(sizes, 0)[kinds != CHUNKY]
        sizes = np.diff(offsets_of(chunk_sizes)[bounds])
        short = np.flatnonzero(numbers[:, OFFSET] + sizes > files.sizes[file])
        faults.add(short, lambda i: files.fault(int(file[i]), int(numbers[i, OFFSET]), int(sizes[i])))
        arrays = {"numbers": numbers, "file": file, "sizes": sizes, "chunk sizes": chunk_sizes}
        arrays["places"], arrays["place offsets"] = places.pack()
        width, shift = max(self.shapes, default=(1, 1))
        facts = {"width": width, "rate": 1 / shift, "commands": False}
        return Index(ids, files, arrays, facts, faults.checked())


def _features_of(cut: Cut) -> Features:
    if cut.features is None:
        raise ValueError(
            f"the {cut.type or 'cut'} has no stored features. Pass streams=['audio', ...] for its audio"
        )
    return cut.features


def _clip(cut: Cut, features: Features) -> FeatureClip:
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
    count = min(length, features.num_frames - first)
    if cut.start < features.start - 0.001 or count < min(length, 1) or not (path or kind == SHAR):
        raise ValueError(
            f"the cut starts at {cut.start} s, outside its {features.num_frames} frames from {features.start} s"
        )
    offset, sizes = 0, [0]
    if kind == CHUNKY:
        offset, *sizes = map(int, key.split(","))
        skipped, last = first // CHUNK_FRAMES, -(-(first + count) // CHUNK_FRAMES)
        if len(sizes) < last or not 0 <= min(offset, *sizes, 0) <= offset + sum(sizes) < 1 << 50:
            raise ValueError(f"the storage key {key!r:.60} does not fit {features.num_frames} frames")
        offset, sizes, first = offset + sum(sizes[:skipped]), sizes[skipped:last], first % CHUNK_FRAMES
    elif kind in (LILCOM, NUMPY):
        path = f"{path.rstrip('/')}/{key.lstrip('/')}"
    numbers = kind, first, count, length if count == length - 1 else count, offset, len(sizes)
    path, key = "" if kind == SHAR else path, key if kind == KALDI else ""
    return FeatureClip(path, key, sizes, (features.num_features, shift), numbers)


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
