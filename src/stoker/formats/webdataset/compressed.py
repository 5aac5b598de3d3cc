"""Compressed shards. Once they are indexed, each is a block that is unpacked whole when its turn comes."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import scanning
from stoker.formats.webdataset.records import ShardOptions, in_records, index_records
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.scans import Advance, map_scans
from stoker.io.sequential import MAGIC_BYTES, blocks_of_file, unpacked, unpacker_for
from stoker.io.spool import spool
from stoker.io.unpacked import UnpackedFiles

READ_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 23


def any_compressed(files: Files) -> bool:
    everyone = np.arange(len(files))
    data, bounds = files.read(everyone, np.zeros_like(everyone), np.minimum(files.sizes, MAGIC_BYTES))
    return any(unpacker_for(start.tobytes()) for start in np.split(data, bounds[1:-1]))


def tar_in(name: str, blocks: Iterator[bytes], forgive: bool) -> Generator[bytes, None, None]:
    """Yield the bytes of a tar that may be compressed. Damage that is forgiven here shows as a tar cut short."""
    first = next(blocks, b"")
    whole, new = itertools.chain([first], blocks), unpacker_for(first)
    yield from unpacked(name, whole, new, 2 * READ_BYTES, forgive=forgive) if new else whole


def _unpack(files: Files, forgive: bool, shard: int) -> Bytes:
    blocks = blocks_of_file(files, shard, _REMOTE_READ_BYTES if files.is_remote else READ_BYTES)
    return spool(tar_in(files.paths[shard], blocks, forgive))


def unpacked_shards(files: Files, sizes: Ints, options: ShardOptions) -> Files:
    return UnpackedFiles.of(files, files.paths, sizes, partial(_unpack, files, options.skip))


def _scan(
    files: Files, options: ShardOptions, shard: int, advance: Advance
) -> tuple[scanning.Members, int, FormatError | None]:
    data, tars = _unpack(files, options.skip, shard), scanning.new_tars(1)
    members = scanning.scan_blocks(
        data, np.array([0, len(data)]), np.array([0]), tars, options.last_dot, keep=True
    )
    members.rows[:, c.SHARD] = shard
    advance(int(files.sizes[shard]))
    damage = scanning.damage(files.paths[shard], tars[0], len(data), data[tars[0, c.POSITION] :][:512])
    return scanning.whole(members, len(data)), len(data), damage


def index_compressed(files: Files, options: ShardOptions) -> Index:
    """Return an index whose positions count unpacked bytes, with the sizes that the shards then have."""
    scan = partial(_scan, files, replace(options, decode={}))
    with progress("Indexing shards", int(files.sizes.sum())) as advance:
        found, counts, damage = zip(*map_scans(scan, range(len(files)), files, advance), strict=True)
    members, sizes = in_records(scanning.Members.concat(found)), np.array(counts)
    index = index_records(unpacked_shards(files, sizes, options), members, [*filter(None, damage)], options)
    return replace(index, files=files, arrays=index.arrays | {"unpacked sizes": sizes})
