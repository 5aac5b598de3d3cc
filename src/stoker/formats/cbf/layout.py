"""The bytes of a CBF file. All numbers are little-endian, and there is no padding.

    file             START, the chunks, the header, END
    header           HEADER, each stream, a CHUNK for each chunk
    stream           STREAM_HEAD, its name, STREAM_TAIL
    chunk            a u32 size for each sequence; all sequences of stream 0; all of stream 1; ...
    dense sequence   u32 samples, samples x dim values
    sparse sequence  u32 samples, u32 entries, the values, their i32 indices, an i32 count for each sample

A sequence's size is what it counts towards a minibatch: by custom, the length of its longest stream.
"""

import struct
from typing import Any

import numpy as np

MAGIC = b"nib_ktnc"
VERSION = 1

START = struct.Struct("<8sI")  # Magic, version.
END = struct.Struct("<q")  # The offset of the header.
HEADER = struct.Struct("<8sII")  # Magic, chunks, streams.
STREAM_HEAD = struct.Struct("<BI")  # Storage, bytes of the name.
STREAM_TAIL = struct.Struct("<BI")  # Type, dimension.
CHUNK = np.dtype([("offset", "<i8"), ("sequences", "<u4"), ("samples", "<u4")])  # `samples` sums the sizes.

DENSE, SPARSE = 0, 1  # Storage.
FLOAT32, FLOAT64 = 0, 1  # Type.
VALUE_TYPES: dict[int, np.dtype[Any]] = {FLOAT32: np.dtype("<f4"), FLOAT64: np.dtype("<f8")}
