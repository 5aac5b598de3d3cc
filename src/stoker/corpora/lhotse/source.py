"""`read_lhotse`."""

import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import msgspec
import numpy as np

from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.core.urls import public_name
from stoker.corpora.fields import FIELDS, Fields, Missing, names_in, report_lost, table_with_fields
from stoker.corpora.lhotse.features import FeatureParts, feature_column
from stoker.corpora.lhotse.mixing import assembled, part_ids
from stoker.corpora.lhotse.recordings import AudioParts
from stoker.corpora.lhotse.schema import Cut, Features, ListedRecording, ListedSupervision
from stoker.corpora.lhotse.shar import CUTS, sibling
from stoker.corpora.lhotse.supervisions import fields_of
from stoker.corpora.listing import audio_index, column_of
from stoker.corpora.manifests import Items, json_items
from stoker.corpora.names import Locator, folder_of
from stoker.corpora.tarred import expand_ranges
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, expand, is_folder, list_folder, open_lists
from stoker.io.index import Index, cached_index
from stoker.io.seekable import SeekableFile
from stoker.source.base import Indexed, Source
from stoker.source.combined import Taken
from stoker.source.table import Table

_DATA = ("audio", "feats")


@dataclass(frozen=True)
class LhotseOptions:
    data: (
        Sequence[str] | None
    )  # Some of `_DATA`. By default the features if there are any, or else the audio.
    fields: Sequence[str] | None
    pick: int
    missing: Missing
    allow_commands: bool
    read_headers: bool
    root: str | None = None


def read_lhotse(
    path: PathLike | Iterable[PathLike],
    streams: Sequence[str] | None = None,
    *,
    supervisions: PathLike | Iterable[PathLike] | None = None,
    channel: Channel = None,
    root: PathLike | None = None,
    missing: Missing = "raise",
    allow_commands: bool = False,
    read_headers: bool = False,
) -> Source:
    """Return the cuts in manifests or a Shar folder, or the recordings in a manifest of them.

    With `supervisions`, each of those is a record, cut from its recording. `streams` can be `feats`, `audio`,
    and any field of the supervisions or of `custom`. The default is `feats` if they are stored or else `audio`,
    and text, speaker, language, gender and label where the cuts have them. The rest is as in `read_audio`.
    """
    check_choice("missing", missing, get_args(Missing))
    data = fields = streams = names_in(streams)
    if streams is not None:
        data, fields = (
            [name for name in streams if name in _DATA],
            [name for name in streams if name not in _DATA],
        )
        if not streams:
            raise ValueError("streams must name at least one stream")
    folder = None if root is None else os.path.expanduser(root)
    options = LhotseOptions(data, fields, pick_of(channel), missing, allow_commands, read_headers, folder)
    manifests = [manifest for name in expand_ranges(path) for manifest in _manifests_in(name)]
    others = [] if supervisions is None else expand(supervisions)
    return read_cuts(open_lists([*manifests, *others]), len(manifests), options, streams)


def _manifests_in(name: str) -> list[str]:
    if ".json" in os.path.basename(public_name(name)).lower() or not is_folder(name):
        if public_name(name).removesuffix(".gz").endswith((".yaml", ".yml")):
            raise FormatError(
                "YAML manifests cannot be read. Convert it with `lhotse copy` to .jsonl.gz.", file=name
            )
        return [name]
    if not (found := [path for path in list_folder(name, recursive=False) if CUTS.search(path)]):
        raise FormatError(
            "expected a Shar folder, but found no cuts.N.jsonl.gz. Name a manifest itself.", file=name
        )
    return found


def _first_item(inputs: Files, file: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a manifest's first object, and the keywords for an error about it."""
    items = next(json_items(inputs, file, first_only=True))
    return items.items[0], {"file": items.file, **items.place(0)}


def is_lhotse(inputs: Files) -> bool:
    keys = _first_item(inputs, 0)[0].keys()
    return "audio_filepath" not in keys and bool(
        keys & {"sources", "recording", "tracks", "feat_value", "supervisions"}
    )


def read_cuts(
    inputs: Files, count: int, options: LhotseOptions, order: Sequence[str] | None = None
) -> Source:
    """Read the first `count` files. Any others have the supervisions of their recordings."""
    data, tables, indexes = options.data, list[Table](), list[Index]()
    if data is None or not data:
        stored = _stores_features(inputs) and (data is None or "recording" not in _first_item(inputs, 0)[0])
        data = ["feats" if stored else "audio"]
    for name in data:
        own = replace(options, data=[name], fields=[] if tables else options.fields, pick=0)
        build, key = _CutReader(inputs, count, own).index, ("lhotse", count, own)
        if name == "audio":
            index = audio_index(key, inputs, build, options.read_headers)
            tables.append(
                assembled(index, name, partial(column_of, index, options.pick), index.faults, options.pick)
            )
        else:
            index = cached_index(key, inputs, build)
            tables.append(_feature_table(index, inputs))
        indexes.append(index)
    columns = {name: column for table in tables for name, column in table.columns.items()}
    faults = {record: error for table in tables for record, error in table.faults.items()}
    table = table_with_fields(indexes[0], indexes[0].ids, columns, faults, options.missing)
    table = replace(table, columns={name: table.columns[name] for name in order or table.columns})
    reads = [inputs, *(index.files for index in indexes)]
    return Indexed(table, reads=reads, commands=any(index.facts["commands"] for index in indexes))


def _feature_table(index: Index, inputs: Files) -> Table:
    ids = part_ids(index.ids, index.arrays["recipe facts"])
    column, faults = feature_column(index, ids, inputs) if len(ids) else (None, {})

    def parts(which: Any) -> Any:
        return column if isinstance(which, slice) or column is None else Taken(column, which)

    return assembled(index, "feats", parts, faults, None)


def _stores_features(inputs: Files) -> bool:
    item = _first_item(inputs, 0)[0]
    while isinstance(tracks := item.get("tracks"), list) and tracks and isinstance(tracks[0], dict):
        item = tracks[0]["cut"] if isinstance(tracks[0].get("cut"), dict) else {}
    if item.get("features") or item.get("num_features"):
        return True
    name = inputs.paths[0]
    return bool(CUTS.search(name) and Files.open([sibling(name, "features", ".tar")]).sizes[0] >= 0)


class _CutReader:
    """Makes the index of one stream of data, and of the fields."""

    def __init__(self, inputs: Files, count: int, options: LhotseOptions) -> None:
        self.inputs, self.count, self.options = inputs, count, options
        self.names = FIELDS if options.fields is None else options.fields
        self.companions, self.lost = list[str](), list[str]()

    def index(self) -> Index:
        options, fields = self.options, Fields()
        audio = options.data == ["audio"]
        parts = AudioParts(options.allow_commands, options.read_headers) if audio else FeatureParts()
        locators = dict[str, Locator]()
        for manifest, cuts in self._cuts() if self.count == len(self.inputs) else self._supervised():
            folders = ["", folder_of(manifest)] if options.root is None else [options.root]
            parts.take(
                cuts.converted(parts.block), manifest, locators.setdefault(folders[-1], Locator(folders))
            )
            values, has_words = cuts.converted(partial(fields_of, names=self.names))
            if has_words and "text" in self.names:
                fields.expect("text")
            fields.add(len(cuts.items), values)
        name, count = self.inputs.paths[-1], len(parts.ids.strings())
        if self.lost:
            report_lost("recording", Strings.of(self.lost), count + len(self.lost), name, options.missing)
        index = parts.index(self.companions)
        index.facts["left_out"] = {"no recording": len(self.lost)} if self.lost else {}
        return fields.store(index, name, options.fields)

    def _cuts(self) -> Iterator[tuple[str, Items]]:
        for file, name in enumerate(self.inputs.paths):
            item, place = _first_item(self.inputs, file)
            if "sources" in item:
                for items in json_items(self.inputs, file, ListedRecording):
                    yield (
                        name,
                        items._replace(
                            items=[Cut(one.id, duration=one.duration, recording=one) for one in items.items]
                        ),
                    )
                continue
            if "recording_id" in item or "audio_filepath" in item:
                kind = (
                    "NeMo's; use read_audio" if "audio_filepath" in item else "one of features; use its cuts"
                )
                kind = (
                    "one of supervisions; pass it as supervisions="
                    if "id" in item and "recording_id" in item
                    else kind
                )
                raise FormatError(f"expected cuts or recordings, but this manifest is {kind}.", **place)
            customs, features = self._beside(name) if CUTS.search(name) else ({}, None)
            for items in json_items(self.inputs, file, Cut):
                for cut in items.items if customs or features else ():
                    cut.custom = (cut.custom or {}) | customs.get(cut.id, {})
                    if features and not (cut.features and cut.features.storage_type == "shar"):
                        cut.features = msgspec.structs.replace(features, start=cut.start, num_frames=1 << 39)
                yield name, items

    def _beside(self, cuts: str) -> tuple[dict[str, dict[str, Any]], Features | None]:
        """Return what a shard of Shar may have gained after its cuts were written: fields by id, and features."""
        paths = [
            sibling(cuts, "features", ".tar"),
            *(sibling(cuts, name, ".jsonl.gz") for name in self.names),
        ]
        files, customs = Files.open(paths), dict[str, dict[str, Any]]()
        self.companions += files.paths.take(np.flatnonzero(files.sizes >= 0))
        for file in np.flatnonzero(files.sizes[1:] >= 0).tolist():
            for items in json_items(files, file + 1):
                for item in items.items:
                    customs.setdefault(str(item.pop("cut_id", None)), {}).update(item)
        if files.sizes[0] < 0 or self.options.data != ["feats"]:
            return customs, None
        try:
            with tarfile.open(fileobj=SeekableFile(files, 0), mode="r:") as tar:
                notes = (tar.extractfile(member) for member in tar if member.name.endswith(".json"))
                return customs, next(
                    (msgspec.convert(json.load(note), Features) for note in notes if note), None
                )
        except (tarfile.TarError, ValueError) as error:
            raise FormatError(f"expected Shar's features, but: {error}.", file=paths[0]) from None

    def _supervised(self) -> Iterator[tuple[str, Items]]:
        recordings = dict[str, ListedRecording]()
        for file in range(self.count):
            item, place = _first_item(self.inputs, file)
            if "sources" not in item:
                raise FormatError(
                    "supervisions= goes with a manifest of recordings, and this is none.", **place
                )
            recordings.update(
                (one.id, one)
                for items in json_items(self.inputs, file, ListedRecording)
                for one in items.items
            )

        def cuts(segments: Sequence[ListedSupervision]) -> list[Cut]:
            if any(one.start < 0 for one in segments):
                raise ValueError("expected a supervision with a start from 0")
            return [
                Cut(
                    one.id,
                    None,
                    one.start,
                    one.duration,
                    one.channel,
                    (msgspec.structs.replace(one, start=0),),
                    recordings[one.recording_id],
                )
                for one in segments
                if one.recording_id in recordings
            ]

        for file in range(self.count, len(self.inputs)):
            for items in json_items(self.inputs, file, ListedSupervision):
                self.lost += [one.id for one in items.items if one.recording_id not in recordings]
                found = items.converted(cuts)
                yield self.inputs.paths[0], Items(found, items.file, partial(_place_of, found))


def _place_of(cuts: Sequence[Cut], i: int) -> dict[str, Any]:
    return {"key": cuts[i].id}
