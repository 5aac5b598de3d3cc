"""The index of shards, which may be compressed: saved beside them, cached, or new."""

from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.formats.fields import check_field
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import npy, scanning
from stoker.formats.webdataset.decoders import KINDS
from stoker.formats.webdataset.records import (
    ShardOptions,
    WantedStream,
    in_records,
    index_records,
    table_of_index,
)
from stoker.io.compressed import allowing_compression, for_keeping, unpack_file, unpacked_files
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index, saved_index
from stoker.io.scans import Advance, map_scans
from stoker.io.sequential import MAGIC_BYTES, unpacker_for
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
            return _index_compressed(files, options)
        members, damage = scanning.scan(files, last_dot=options.last_dot)
        return index_records(files, in_records(members), damage, options)

    return table_of_index(cached_index(options.key(), files, build, portable=_PORTABLE), options)


def any_compressed(files: Files) -> bool:
    everyone = np.arange(len(files))
    data, bounds = files.read(everyone, np.zeros_like(everyone), np.minimum(files.sizes, MAGIC_BYTES))
    return any(unpacker_for(start.tobytes()) for start in np.split(data, bounds[1:-1]))


def _scan_compressed(
    files: Files, options: ShardOptions, shard: int, advance: Advance
) -> tuple[scanning.Members, int, FormatError | None]:
    data = unpack_file(files, shard, forgive=options.skip)
    members, tar = scanning.scan_tar(data, last_dot=options.last_dot, keep=True)
    members.rows[:, c.SHARD] = shard
    advance(int(files.sizes[shard]))
    damage = scanning.damage(files.paths[shard], tar, len(data), data[tar[c.POSITION] :][:512])
    return scanning.whole(members, len(data)), len(data), damage


def _index_compressed(files: Files, options: ShardOptions) -> Index:
    """Return an index whose positions count unpacked bytes, with the sizes that the shards then have."""
    scan = partial(_scan_compressed, files, replace(options, decode={}))
    with progress("Indexing shards", int(files.sizes.sum())) as advance:
        found, counts, damage = zip(*map_scans(scan, range(len(files)), files, advance), strict=True)
    members, shards = (
        scanning.Members.concat(found),
        unpacked_files(files, np.array(counts), forgive=options.skip),
    )
    return for_keeping(index_records(shards, in_records(members), [*filter(None, damage)], options), files)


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
        own = check_field(section := index.section(f"{i}."), room, is_audio=kind == "audio")
        if kind == "npy":
            headers = section.require("headers", np.int64, (count, 3), 0)
            npy.check_headers(headers, index.facts[str(i)], own, gzipped=gzipped)


_PORTABLE = allowing_compression(
    Portable("webdataset", 1, _check, lambda index: (index.arrays["file"], index.arrays["starts"]))
)
