"""Cuts, from any of the manifests that describe them."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from stoker.core.errors import FormatError
from stoker.corpora.lhotse.schema import Cut, Features, ListedRecording, ListedSupervision
from stoker.corpora.lhotse.shar import CUTS, sibling
from stoker.corpora.manifests import ItemBlock, first_item, json_items
from stoker.io.files import Files
from stoker.io.seekable import SeekableFile

_MOST_FRAMES = 1 << 39
_SLACK_SECONDS = 0.02


def is_lhotse(inputs: Files) -> bool:
    item = first_item(inputs, 0)
    keys = ("sources", "recording", "tracks", "supervisions")
    nested = any(isinstance(item.get(key), list | dict) for key in keys)
    return "audio_filepath" not in item and (nested or "feat_value" in item)


def kinds_of_data(inputs: Files) -> list[str]:
    """Return the streams of data that the first cut has, with the features first."""
    item, name = first_item(inputs, 0), inputs.paths[0]
    while isinstance(tracks := item.get("tracks"), list) and tracks and isinstance(tracks[0], dict):
        item = tracks[0]["cut"] if isinstance(tracks[0].get("cut"), dict) else {}
    has_features = bool(item.get("features") or item.get("num_features"))
    if CUTS.search(name):  # What a Shar's own tars hold comes first.
        tars = Files.open(sibling(name, field, ".tar") for field in ("features", "recording")).sizes >= 0
        has_features = tars[0] or (has_features and not tars[1])
    return ["audio"] if not has_features else ["feats", "audio"] if item.get("recording") else ["feats"]


class CutManifests:
    """The cuts of the first `count` files or, if there are more, a cut for each supervision in those.

    A shard of Shar may have gained `fields`, and features if `with_features`, in files of their own. Iterating
    notes these `companions`, and the supervisions that are `lost` since their recording is not listed.
    """

    def __init__(self, inputs: Files, count: int, fields: Sequence[str], *, with_features: bool) -> None:
        self.inputs, self.count, self.fields, self.with_features = inputs, count, fields, with_features
        self.companions, self.lost = list[str](), list[str]()

    def __iter__(self) -> Iterator[tuple[str, ItemBlock]]:
        """Yield blocks of cuts, each with the manifest that names their files."""
        if self.count < len(self.inputs):
            yield from ((self.inputs.paths[0], cuts) for cuts in self._supervised())
            return
        for file, name in enumerate(self.inputs.paths):
            item = first_item(self.inputs, file)
            if "audio_filepath" in item:
                raise FormatError("this is NeMo's kind of manifest. Use read_audio().", file=name)
            if "recording_id" in item:
                problem = "expected cuts or recordings. Pass supervisions as supervisions=, and features as their cuts."
                raise FormatError(problem, file=name)
            read = self._recordings if "sources" in item else self._cuts
            yield from ((name, cuts) for cuts in read(file))

    def _recordings(self, file: int) -> Iterator[ItemBlock]:
        for items in json_items(self.inputs, file, ListedRecording):
            cuts = [Cut(one.id, duration=one.duration, recording=one) for one in items.items]
            yield items._replace(items=cuts)

    def _cuts(self, file: int) -> Iterator[ItemBlock]:
        name = self.inputs.paths[file]
        is_shar = CUTS.search(name) is not None
        customs, features = self._beside(name) if is_shar else ({}, None)
        for items in json_items(self.inputs, file, Cut):
            for cut in items.items if is_shar else ():
                _drop_misplaced(cut)
            for cut in items.items if customs or features else ():
                cut.custom = (cut.custom or {}) | customs.get(cut.id, {})
                if features and not (cut.features and cut.features.storage_type == "shar"):
                    cut.features = msgspec.structs.replace(features, start=cut.start, num_frames=_MOST_FRAMES)
            yield items

    def _beside(self, cuts: str) -> tuple[dict[str, dict[str, Any]], Features | None]:
        """Return the further fields of a shard by id, and the description of its first features."""
        lists = [sibling(cuts, name, ".jsonl.gz") for name in self.fields]
        files, customs = Files.open([sibling(cuts, "features", ".tar"), *lists]), dict[str, dict[str, Any]]()
        for file in (1 + np.flatnonzero(files.sizes[1:] >= 0)).tolist():
            self.companions.append(files.paths[file])
            for items in json_items(files, file):
                for item in items.items:
                    customs.setdefault(str(item.pop("cut_id", None)), {}).update(item)
        return customs, _first_features(files) if self.with_features and files.sizes[0] >= 0 else None

    def _supervised(self) -> Iterator[ItemBlock]:
        recordings = dict[str, ListedRecording]()
        for file in range(self.count):
            if "sources" not in first_item(self.inputs, file):
                problem = "supervisions= goes with a manifest of recordings, and this is none."
                raise FormatError(problem, file=self.inputs.paths[file])
            for items in json_items(self.inputs, file, ListedRecording):
                recordings.update((one.id, one) for one in items.items)
        for file in range(self.count, len(self.inputs)):
            for items in json_items(self.inputs, file, ListedSupervision):
                self.lost += [one.id for one in items.items if one.recording_id not in recordings]
                cuts = items.converted(partial(_trimmed, recordings))
                yield ItemBlock(cuts, items.file, partial(_place_of, cuts))


def _drop_misplaced(cut: Cut) -> None:
    """Forget what a Shar has left outside its tars, unless the cut is all of that. Its start there is lost."""
    recording, features = cut.recording, cut.features
    if recording and features and cut.duration:
        audio_in_tar = any(source.type == "shar" for source in recording.sources)
        if features.storage_type == "shar":
            if not audio_in_tar and recording.duration > cut.duration + _SLACK_SECONDS:
                cut.recording = None
        elif audio_in_tar and features.num_frames * features.frame_shift > cut.duration + _SLACK_SECONDS:
            cut.features = None


def _first_features(files: Files) -> Features | None:
    try:
        with tarfile.open(fileobj=SeekableFile(files, 0), mode="r:") as tar:
            notes = (tar.extractfile(member) for member in tar if member.name.endswith(".json"))
            return next((msgspec.convert(json.load(note), Features) for note in notes if note), None)
    except (tarfile.TarError, ValueError) as error:
        raise FormatError(f"expected Shar's features, but: {error}.", file=files.paths[0]) from None


def _trimmed(recordings: dict[str, ListedRecording], supervisions: Sequence[ListedSupervision]) -> list[Cut]:
    cuts = []
    for one in supervisions:
        if one.start < 0:
            raise ValueError(f"the supervision starts at {one.start} s, before its recording")
        if recording := recordings.get(one.recording_id):
            cut = Cut(one.id, start=one.start, duration=one.duration, channel=one.channel)
            cut.recording = recording
            cut.supervisions = (msgspec.structs.replace(one, start=0),)
            cuts.append(cut)
    return cuts


def _place_of(cuts: Sequence[Cut], i: int) -> dict[str, Any]:
    return {"key": cuts[i].id}
