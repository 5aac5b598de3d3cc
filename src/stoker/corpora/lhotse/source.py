"""`read_lhotse`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.core.urls import public_name
from stoker.corpora.fields import FIELDS, Fields, Missing, names_in, report_lost, table_with_fields
from stoker.corpora.lhotse.cuts import CutManifests, stored_kinds
from stoker.corpora.lhotse.features import FeatureParts, feature_table
from stoker.corpora.lhotse.mixing import assembled
from stoker.corpora.lhotse.recordings import AudioParts
from stoker.corpora.lhotse.shar import CUTS
from stoker.corpora.lhotse.supervisions import fields_of
from stoker.corpora.listing import audio_index, column_of
from stoker.corpora.names import Locator, folder_of
from stoker.corpora.tarred import expand_ranges
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, expand, is_folder, list_folder, open_lists
from stoker.io.index import Index, cached_index
from stoker.source.base import Indexed, Source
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


def read_cuts(
    inputs: Files, count: int, options: LhotseOptions, order: Sequence[str] | None = None
) -> Source:
    """Read the first `count` files. Any others have the supervisions of their recordings."""
    # Even fields alone need an index of some data, and audio is the likeliest to be there for every cut.
    data = options.data or [stored_kinds(inputs)[0 if options.data is None else -1]]
    tables, indexes = list[Table](), list[Index]()
    for name in data:
        own = replace(options, data=[name], fields=[] if tables else options.fields, pick=0)
        build, key = partial(_index, inputs, count, own), ("lhotse", count, own)
        if name == "audio":
            index = audio_index(key, inputs, build, options.read_headers)
            parts = partial(column_of, index, options.pick)
            tables.append(assembled(index, name, parts, index.faults, options.pick))
        else:
            index = cached_index(key, inputs, build)
            tables.append(feature_table(index, inputs))
        indexes.append(index)
    columns = {name: column for table in tables for name, column in table.columns.items()}
    faults = {record: error for table in tables for record, error in table.faults.items()}
    table = table_with_fields(indexes[0], indexes[0].ids, columns, faults, options.missing)
    table = replace(table, columns={name: table.columns[name] for name in order or table.columns})
    reads = [inputs, *(index.files for index in indexes)]
    return Indexed(table, reads=reads, commands=any(index.facts["commands"] for index in indexes))


def _index(inputs: Files, count: int, options: LhotseOptions) -> Index:
    """Return the index of one stream of data, and of the fields."""
    names, is_audio = FIELDS if options.fields is None else options.fields, options.data == ["audio"]
    parts = AudioParts(options.allow_commands, options.read_headers) if is_audio else FeatureParts()
    manifests = CutManifests(inputs, count, names, with_features=not is_audio)
    fields, locators, name = Fields(), dict[str, Locator](), inputs.paths[-1]
    for manifest, cuts in manifests:
        folders = ["", folder_of(manifest)] if options.root is None else [options.root]
        parts.take(cuts.converted(parts.block), manifest, locators.setdefault(folders[-1], Locator(folders)))
        values, has_words = cuts.converted(partial(fields_of, names=names))
        if has_words and "text" in names:
            fields.expect("text")
        fields.add(len(cuts.items), values)
    if lost := manifests.lost:
        report_lost("recording", Strings.of(lost), fields.count + len(lost), name, options.missing)
    if not fields.count:
        raise FormatError("the manifest is empty.", file=name)
    index = parts.index(manifests.companions)
    index.facts["left_out"] = {"no recording": len(lost)} if lost else {}
    return fields.store(index, name, options.fields)
