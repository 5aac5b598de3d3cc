"""Bytes that can be read only once (a pipe, a gzipped file), kept for random access."""

import mmap
import tempfile
from collections.abc import Iterable

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import StokerError

_MOST_IN_MEMORY = 1 << 27


def spool(blocks: Iterable[bytes]) -> Bytes:
    """Return all the blocks as one array: in memory if small, or else mapped from a nameless temporary file."""
    blocks, kept = iter(blocks), bytearray()
    for block in blocks:
        kept += block
        if len(kept) > _MOST_IN_MEMORY:
            break
    else:
        return np.frombuffer(kept, np.uint8)
    with tempfile.TemporaryFile() as file:
        rest: bytes | bytearray | None = kept
        while rest is not None:
            try:
                file.write(rest)
                file.flush()
            except OSError as error:
                folder = tempfile.gettempdir()
                raise StokerError(
                    f"cannot spool to {folder}: {error.strerror}. Set TMPDIR to a roomier folder."
                ) from error
            rest = next(blocks, None)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
