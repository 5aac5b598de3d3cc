"""Compressed shards. Once they are indexed, each is a block that is unpacked whole when its turn comes."""

from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import scanning
from stoker.formats.webdataset.records import ShardOptions, in_records, index_records
from stoker.io.compressed import for_keeping, unpack_file, unpacked_files
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.scans import Advance, map_scans
from stoker.io.sequential import MAGIC_BYTES, unpacker_for


def any_compressed(files: Files) -> bool:
    everyone = np.arange(len(files))
    data, bounds = files.read(everyone, np.zeros_like(everyone), np.minimum(files.sizes, MAGIC_BYTES))
    return any(unpacker_for(start.tobytes()) for start in np.split(data, bounds[1:-1]))


def _scan(
    files: Files, options: ShardOptions, shard: int, advance: Advance
) -> tuple[scanning.Members, int, FormatError | None]:
    data, tars = unpack_file(files, shard, forgive=options.skip), scanning.new_tars(1)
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
    members, shards = (
        scanning.Members.concat(found),
        unpacked_files(files, np.array(counts), forgive=options.skip),
    )
    return for_keeping(index_records(shards, in_records(members), [*filter(None, damage)], options), files)
