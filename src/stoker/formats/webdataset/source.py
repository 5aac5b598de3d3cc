"""`read_webdataset`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal, get_args

import numpy as np

from stoker.core.checks import check_choice
from stoker.core.pixels import ColorMode
from stoker.formats.audio.column import Channel, pick_of
from stoker.formats.fields import Decoder
from stoker.formats.webdataset.decoders import KINDS
from stoker.formats.webdataset.indexing import any_compressed, indexed_table, saved_table
from stoker.formats.webdataset.names import is_command, shard_names
from stoker.formats.webdataset.records import ShardOptions
from stoker.formats.webdataset.sequential import SequentialShards
from stoker.io.files import Files, PathLike
from stoker.io.index import is_saving
from stoker.io.sequential import is_single_use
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

    `shards` are paths, folders, URLs, globs, brace patterns, `pipe:COMMAND` or `-`. Pipes, and compressed
    tars without a saved index, are read sequentially. `fields` lists the fields to read, or maps stream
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
    options = ShardOptions(
        _choices(fields),
        dict(decode or {}),
        last_dot=split == "last",
        channel=channel,
        color=color,
        allow_pickle=bool(allow_pickle),
        skip=on_error == "skip",
    )
    names = shard_names(shards)
    files = Files.open(names)
    unsized = np.flatnonzero(files.sizes < 0).tolist()
    for i in unsized:
        if not (is_command(names[i]) or is_single_use(names[i])):
            raise files.fault(i, 0, 0)
    if unsized:
        once, pipes = any(is_single_use(names[i]) for i in unsized), SequentialShards(files, options)
        return SequentialSource(
            "the shards", pipes, pipes.spool, once=once, shuffles=not once, reads=files, commands=True
        )
    if (table := saved_table(files, options)) is not None:
        return Indexed(table, reads=files)
    # An index in this machine's cache does not make compressed shards indexed: other ranks may lack it.
    if (compressed := any_compressed(files)) and not is_saving():
        whole = partial(indexed_table, files, options, compressed=True)
        return SequentialSource(
            "the shards", SequentialShards(files, options), whole, shuffles=True, reads=files
        )
    return Indexed(indexed_table(files, options, compressed=compressed), reads=files)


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
