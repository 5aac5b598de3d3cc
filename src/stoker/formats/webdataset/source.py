"""`read_webdataset`."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import numpy as np

from stoker.core.checks import check_choice
from stoker.core.pixels import ColorMode
from stoker.formats.audio.column import Channel, pick_of
from stoker.formats.fields import Decoder
from stoker.formats.webdataset.decoders import KINDS
from stoker.formats.webdataset.names import is_command, shard_names
from stoker.formats.webdataset.records import Options, in_records, index_of, table_of_index
from stoker.formats.webdataset.scanning import scan
from stoker.formats.webdataset.sequential import Shards
from stoker.io.files import Files, PathLike
from stoker.io.index import Index, cached_index
from stoker.io.sequential import MAGIC_BYTES, is_single_use, unpacker_for
from stoker.source.base import Indexed, Source
from stoker.source.sequential import SequentialSource


def read_webdataset(
    shards: PathLike | Iterable[PathLike],
    fields: Iterable[str] | Mapping[str, str] | None = None,
    *,
    decode: Mapping[str, str | Decoder] | None = None,
    split: Literal["first", "last"] = "first",
    channel: Channel = None,
    color: ColorMode = "rgb",
    allow_pickle: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
) -> Source:
    """Return the records of tar shards, with a stream for each field, decoded by its extension.

    `shards` are paths, URLs, globs, brace patterns, `pipe:COMMAND` or `-`. Plain tars are indexed; with any
    compressed one or pipe among them, all are streamed. `fields` lists the fields to read, or maps stream
    names to them; `"jpg;png"` means either. `decode` gives a stream another decoding, by name or as a
    function of bytes. `split` is the dot of a member's name that ends the id. Pickles stay bytes without
    `allow_pickle`. `on_error="skip"` leaves out and counts bad records, and what follows damage in a tar.
    """
    check_choice("split", split, ("first", "last"))
    check_choice("color", color, get_args(ColorMode))
    check_choice("on_error", on_error, ("raise", "skip"))
    for way in (decode or {}).values():
        if not callable(way):
            check_choice("decode", way, KINDS)
    pick_of(channel)
    last_dot, skip = split == "last", on_error == "skip"
    options = Options(
        _choices(fields), dict(decode or {}), last_dot, channel, color, bool(allow_pickle), skip
    )
    names = shard_names(shards)
    files = Files.open(names)
    unsized = np.flatnonzero(files.sizes < 0).tolist()
    for i in unsized:
        if not (is_command(names[i]) or is_single_use(names[i])):
            raise files.fault(i, 0, 0)
    if unsized or _any_compressed(files):
        in_order, once = Shards(files, options), any(is_single_use(names[i]) for i in unsized)
        return SequentialSource(
            "the shards", in_order, in_order.spool, once=once, reads=files, commands=bool(unsized)
        )

    def build() -> Index:
        members, damage = scan(files, last_dot)
        return index_of(files, in_records(members), damage, options)

    return Indexed(table_of_index(cached_index(options.key(), files, build), options), reads=files)


def _choices(fields: Iterable[str] | Mapping[str, str] | None) -> dict[str, list[str]] | None:
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        fields = {
            field.partition(";")[0]: field for field in ([fields] if isinstance(fields, str) else fields)
        }
    if not fields:
        raise ValueError("fields must name at least one field")
    return {name: field.lower().split(";") for name, field in fields.items()}


def _any_compressed(files: Files) -> bool:
    everyone = np.arange(len(files))
    data, bounds = files.read(everyone, np.zeros_like(everyone), np.minimum(files.sizes, MAGIC_BYTES))
    return any(unpacker_for(start.tobytes()) for start in np.split(data, bounds[1:-1]))
