"""Compressed files with an index. Its positions count unpacked bytes, and a file is unpacked whole in its turn."""

from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.io.files import Files
from stoker.io.index import Index, Portable
from stoker.io.sequential import BLOCK_BYTES, blocks_of_file, content_of
from stoker.io.spool import spool
from stoker.io.unpacked import UnpackedFiles

_SIZES = "unpacked sizes"
_MOST_BYTES = 1 << 46
_REMOTE_BLOCK_BYTES = 1 << 23


def unpack_file(files: Files, file: int, *, forgive: bool) -> Bytes:
    """Return the content of a file, which need not be compressed. With `forgive`, damage ends it."""
    blocks = blocks_of_file(files, file, _REMOTE_BLOCK_BYTES if files.is_remote else BLOCK_BYTES)
    return spool(content_of(files.paths[file], blocks, 2 * BLOCK_BYTES, forgive=forgive))


def unpacked_files(files: Files, sizes: Ints, *, forgive: bool) -> Files:
    return UnpackedFiles.of(files, files.paths, sizes, partial(unpack_file, files, forgive=forgive))


def for_keeping(index: Index, files: Files) -> Index:
    """Return the index of what `files` unpack to, in the form that is cached and saved."""
    return replace(index, files=files, arrays=index.arrays | {_SIZES: index.files.sizes})


def for_reading(index: Index, *, forgive: bool) -> Index:
    """Undo `for_keeping`. Any other index stays as it is."""
    if _SIZES not in index.arrays:
        return index
    return replace(index, files=unpacked_files(index.files, index.arrays[_SIZES], forgive=forgive))


def allowing_compression(portable: Portable) -> Portable:
    """Return what also saves and checks the indexes that `for_keeping` gives."""

    def check(index: Index) -> None:
        if _SIZES in index.arrays:
            index.require(_SIZES, np.int64, (len(index.files),), 0, _MOST_BYTES)
        portable.check(for_reading(index, forgive=False))

    def extents(index: Index) -> tuple[Array, Array]:
        file, starts = portable.extents(index)
        return file, starts * (_SIZES not in index.arrays)

    return replace(portable, check=check, extents=extents)
