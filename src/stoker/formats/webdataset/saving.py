"""The index of shards: saved beside them, cached, or new."""

from dataclasses import replace

import numpy as np

from stoker.formats.audio.headers import require_headers
from stoker.formats.webdataset import npy
from stoker.formats.webdataset.compressed import index_compressed
from stoker.formats.webdataset.decoders import KINDS
from stoker.formats.webdataset.records import (
    ShardOptions,
    WantedStream,
    in_records,
    index_records,
    table_of_index,
)
from stoker.formats.webdataset.scanning import scan
from stoker.io.compressed import allowing_compression
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index, saved_index
from stoker.source.table import Table


def saved_table(files: Files, options: ShardOptions) -> Table | None:
    """Return the records if a saved index has them. That of all fields serves for any choice among those."""
    plain = replace(options, fields=None, decode={}, allow_pickle=False, skip=False)
    if (
        options.key() != plain.key()
        and (index := saved_index(plain.key(), files, _PORTABLE))
        and not index.faults
    ):
        saved = [WantedStream(*stream) for stream in index.facts["streams"]]
        names = [stream.name for stream in saved]
        wanted = options.wanted(names)
        numbers = [next((names.index(name) for name in each.fields if name in names), -1) for each in wanted]
        pairs = list(zip(numbers, wanted, strict=True))
        if all(
            i >= 0 and (each.kind not in ("audio", "npy") or each.kind == saved[i].kind) for i, each in pairs
        ):
            return table_of_index(index, options, pairs)
    index = saved_index(options.key(), files, _PORTABLE)
    return None if index is None else table_of_index(index, options)


def indexed_table(files: Files, options: ShardOptions, *, compressed: bool) -> Table:
    def build() -> Index:
        if compressed:
            return index_compressed(files, options)
        members, damage = scan(files, options.last_dot)
        return index_records(files, in_records(members), damage, options)

    return table_of_index(cached_index(options.key(), files, build, portable=_PORTABLE), options)


def _check(index: Index) -> None:
    count, sizes = len(index.ids), index.files.sizes
    room = sizes[index.require("file", np.int64, (count,), 0, len(sizes) - 1)]
    index.require("starts", np.int64, (count,), 0, room)
    if "sound" in index.arrays:
        index.require("sound", np.int64, (None,), 0, count - 1)
    left_out = index.facts["left_out"]
    if not (isinstance(left_out, dict) and all(type(number) is int for number in left_out.values())):
        raise ValueError("its counts are damaged")
    for i, (name, fields, kind, gzipped) in enumerate(index.facts["streams"]):
        if not (
            kind in KINDS and isinstance(name, str) and isinstance(fields, list) and isinstance(gzipped, bool)
        ):
            raise ValueError("its streams are damaged")
        offsets = index.require(f"{i}.offsets", np.int64, (count,), 0)
        own = index.require(f"{i}.sizes", np.int64, (count,), 0, np.maximum(room - offsets, 0))
        if f"{i}.kept" in index.arrays:
            kept = index.require(f"{i}.kept", np.uint8, (None,))
            if (np.diff(index.require(f"{i}.kept_at", np.int64, (count + 1,), 0, len(kept))) < 0).any():
                raise ValueError("its values overlap")
        if kind == "audio":
            require_headers(index, f"{i}.headers", own)
        elif kind == "npy":
            npy.check_headers(
                index.require(f"{i}.headers", np.int64, (count, 3), 0), index.facts[str(i)], own, gzipped
            )


_PORTABLE = allowing_compression(
    Portable("webdataset", 1, _check, lambda index: (index.arrays["file"], index.arrays["starts"]))
)
