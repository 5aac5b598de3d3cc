"""The header of a CBF file: its streams and chunks."""

from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.strings import decode
from stoker.formats.cbf import layout
from stoker.formats.cntk_streams import MOST_DIM
from stoker.io.files import Files

MOST_STREAMS = 1000
MOST_NAME_BYTES = 1 << 12


class CbfStream(NamedTuple):
    name: str
    sparse: bool
    value_bytes: int
    dim: int

    def __str__(self) -> str:
        storage = "sparse" if self.sparse else "dense"
        return f"{self.name!r} ({storage}, {self.dim} float{8 * self.value_bytes})"


class CbfHeader(NamedTuple):
    streams: list[CbfStream]
    bounds: Ints  # Where each chunk starts, and the last one ends.
    sequences: Ints  # In each chunk.


def read_header(files: Files, file: int) -> CbfHeader:
    """Return a header whose chunks lie in the file, and are large enough for their sequences."""
    path, size, at = files.paths[file], int(files.sizes[file]), 0

    def damaged(problem: str) -> FormatError:
        advice = "The file looks damaged or cut short; copy or write it again."
        return FormatError(f"{problem}. {advice}", file=path, byte=at)

    def take(count: int) -> bytes:
        nonlocal at
        if count > size - layout.END.size - at:
            raise damaged(f"{count} more bytes of the header are needed here, but the file has {size} in all")
        at += count
        return files.read_range(file, at - count, count).tobytes()

    if (start := files.read_range(file, 0, len(layout.MAGIC)).tobytes()) != layout.MAGIC:
        problem = f"expected CBF, which starts with {layout.MAGIC!r}, but found {start!r}."
        raise FormatError(f"{problem} For text, use read_ctf.", file=path)
    if (version := layout.START.unpack(take(layout.START.size))[1]) != layout.VERSION:
        raise FormatError(f"expected version {layout.VERSION} of CBF, but found {version}.", file=path)
    at = size - layout.END.size
    [header_at] = layout.END.unpack(files.read_range(file, at).tobytes())
    if not layout.START.size <= header_at < at:
        raise damaged("the last 8 bytes do not give the place of the header")
    at = header_at
    magic, chunk_count, stream_count = layout.HEADER.unpack(take(layout.HEADER.size))
    if magic != layout.MAGIC:
        raise damaged("the header is not where the last 8 bytes say")
    if not 0 < stream_count <= MOST_STREAMS:
        raise damaged(f"expected 1 to {MOST_STREAMS} streams, but the header has {stream_count}")
    streams = {}
    for _ in range(stream_count):
        storage, name_bytes = layout.STREAM_HEAD.unpack(take(layout.STREAM_HEAD.size))
        if name_bytes > MOST_NAME_BYTES:
            raise damaged(f"a stream's name has {name_bytes} bytes, above the limit of {MOST_NAME_BYTES}")
        name = decode(np.frombuffer(take(name_bytes), np.uint8))
        kind, dim = layout.STREAM_TAIL.unpack(take(layout.STREAM_TAIL.size))
        known = storage in (layout.DENSE, layout.SPARSE) and kind in layout.VALUE_TYPES
        if not (known and 0 < dim < MOST_DIM):
            raise damaged(f"stream {name!r} cannot have storage {storage}, type {kind} and dimension {dim}")
        if name in streams:
            raise damaged(f"two streams are called {name!r}")
        streams[name] = CbfStream(name, storage == layout.SPARSE, layout.VALUE_TYPES[kind].itemsize, dim)
    chunks = np.frombuffer(take(chunk_count * layout.CHUNK.itemsize), layout.CHUNK)
    bounds, sequences = np.append(chunks["offset"], header_at), chunks["sequences"].astype(np.int64)
    inside = bounds[0] == layout.START.size and ((bounds >= 0) & (bounds <= header_at)).all()
    if not inside or (np.diff(bounds) < sequences * 4 * (1 + stream_count)).any():
        raise damaged("the chunks that the header lists do not fit the file")
    return CbfHeader(list(streams.values()), bounds, sequences)
