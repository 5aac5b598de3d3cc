"""Bytes that can be read only once (a pipe, a gzipped file), kept for random access."""

import io
import mmap
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import StokerError

_MOST_IN_MEMORY = 1 << 27


class Spool:
    """Bytes that grow in memory, and once there are over `most_in_memory` in a nameless temporary file."""

    def __init__(self, most_in_memory: int) -> None:
        self._kept, self._most_in_memory = bytearray(), most_in_memory
        self._file: io.BufferedRandom | None = None

    def add(self, block: bytes) -> None:
        if self._file is None and len(self._kept) + len(block) <= self._most_in_memory:
            self._kept += block
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this
                weakref.finalize(self, self._file.raw.close)
            self._file.writelines([self._kept, block])
            self._file.flush()
        except OSError as error:
            problem = f"cannot spool to {tempfile.gettempdir()}: {error.strerror}"
            raise StokerError(f"{problem}. Set TMPDIR to a roomier folder.") from error
        self._kept = bytearray()

    def array(self) -> Bytes:
        """Return all that has been added. No more can be added after this."""
        data = (
            self._kept if self._file is None else mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        )
        return np.frombuffer(data, np.uint8)


def spool(blocks: Iterable[bytes]) -> Bytes:
    """Return all the blocks as one array, which is mapped from a file if it is large."""
    whole = Spool(_MOST_IN_MEMORY)
    for block in blocks:
        whole.add(block)
    return whole.array()
