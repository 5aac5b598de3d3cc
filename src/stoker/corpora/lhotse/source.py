"""`read_lhotse`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from stoker.core.errors import FormatError, StokerError
from stoker.core.urls import public_name
from stoker.corpora.fields import FIELDS, GrowingFields, Missing, names_in, report_lost, table_with_fields
from stoker.corpora.lhotse.audio_clips import AudioClips
from stoker.corpora.lhotse.clips import Clips
from stoker.corpora.lhotse.cuts import CutManifests, is_lhotse, kinds_of_data
from stoker.corpora.lhotse.feature_clips import FeatureClips
from stoker.corpora.lhotse.features import feature_column
from stoker.corpora.lhotse.mixing import assembled
from stoker.corpora.lhotse.shar import CUTS
from stoker.corpora.lhotse.supervisions import fields_of
from stoker.corpora.listing import ListOptions, audio_index, column_of
from stoker.corpora.names import Locator, folder_of
from stoker.corpora.tarred import expand_ranges
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, expand, is_folder, list_folder, open_lists
from stoker.io.index import Index, cached_index, is_saving
from stoker.source.base import Indexed, Source
from stoker.source.column import Column

_DATA = ("audio", "feats")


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
    if (streams := names_in(streams)) == []:
        raise ValueError("streams must name at least one stream")
    options = ListOptions(
        fields=streams and [name for name in streams if name not in _DATA],
        columns={},
        root=None if root is None else os.path.expanduser(root),
        pick=pick_of(channel),
        missing=missing,
        allow_commands=allow_commands,
        read_headers=read_headers,
    )
    manifests = [manifest for name in expand_ranges(path) for manifest in _manifests_in(name)]
    others = [] if supervisions is None else expand(supervisions)
    inputs = open_lists([*manifests, *others])
    data = [name for name in streams or () if name in _DATA]
    if not data:  # Even fields alone need some data, and audio is the likeliest to be there for every cut.
        kinds = kinds_of_data(inputs)
        data = [kinds[-1 if streams else 0]]
        if is_saving() and len(kinds) > 1:
            with suppress(FormatError):  # Features often travel without their audio.
                read_cuts(inputs, len(manifests), ["audio"], replace(options, fields=[]))
    return read_cuts(inputs, len(manifests), data, options, streams)


def is_lhotse_file(path: str) -> bool:
    """Tell whether the first file that a path or glob names is a manifest of Lhotse's. A pipe is not read."""
    try:
        files = Files.open(expand_ranges(path)[:1])
        return bool(files.sizes[0] > 0) and is_lhotse(files)
    except StokerError:
        return False


def _manifests_in(name: str) -> list[str]:
    if ".json" in os.path.basename(public_name(name)).lower() or not is_folder(name):
        if public_name(name).removesuffix(".gz").endswith((".yaml", ".yml")):
            raise FormatError(
                "YAML manifests cannot be read. Make it .jsonl.gz with `lhotse copy`.", file=name
            )
        return [name]
    if not (found := [path for path in list_folder(name, recursive=False) if CUTS.search(path)]):
        raise FormatError(
            "expected a Shar folder, but found no cuts.N.jsonl.gz. Name a manifest itself.", file=name
        )
    return found


def read_cuts(
    inputs: Files, count: int, data: Sequence[str], options: ListOptions, order: Sequence[str] | None = None
) -> Source:
    """Read `data`, which is some of `_DATA`, from the first `count` files. Any others have supervisions."""
    columns, indexes = dict[str, Column](), list[Index]()
    for name in data:
        own = replace(options, fields=[]) if columns else options
        build, kind = partial(_index, inputs, count, name, own), ("lhotse", count, name)
        if name == "audio":
            index = audio_index(kind, own, inputs, build)
            columns[name] = assembled(index, partial(column_of, index, options.pick), options.pick)
        else:
            index = cached_index((kind, own.key()), inputs, build)
            columns[name] = assembled(index, partial(feature_column, index), None)
        indexes.append(index)
    faults = {record: error for index in indexes for record, error in index.faults.items()}
    table = table_with_fields(indexes[0], columns, faults, options.missing)
    table = replace(table, columns={name: table.columns[name] for name in order or table.columns})
    reads = [inputs, *(index.files for index in indexes)]
    return Indexed(table, reads=reads, commands=any(index.facts["commands"] for index in indexes))


def _index(inputs: Files, count: int, data: str, options: ListOptions) -> Index:
    """Return the index of one stream of data, and of the fields."""
    names = FIELDS if options.fields is None else options.fields
    clips: Clips[Any] = AudioClips(inputs, options) if data == "audio" else FeatureClips(inputs)
    manifests = CutManifests(inputs, count, names, with_features=data == "feats")
    fields, locator, name = GrowingFields(), cache(Locator), inputs.paths[-1]
    for manifest, cuts in manifests:
        folders = ("", folder_of(manifest)) if options.root is None else (options.root,)
        cuts.converted(partial(clips.add, manifest, locator(folders)))
        values, has_words = cuts.converted(partial(fields_of, names=names))
        if has_words and "text" in names:
            fields.expect("text")
        fields.add(len(cuts.items), values)
    if lost := manifests.lost:
        report_lost("recording", len(lost), lost[:3], fields.count + len(lost), name, options.missing)
    if not fields.count:
        raise FormatError("the manifest is empty.", file=name)
    index = clips.index(manifests.companions)
    del clips  # Its arrays need not lie beside those of the fields.
    index.facts["left_out"] = {"no recording": len(lost)} if lost else {}
    return fields.store(index, name, options.fields)
