"""An index, and the layout in which both the cache and a saved index store one.

The layout is `MAGIC`, the size and the CRC-32 of a JSON header as little-endian 32-bit numbers, the header,
and then the arrays that it lists by name, type and shape. Each starts at a multiple of 64 bytes.
"""

import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stoker.core.arrays import Array, Bytes, Ints, as_bytes
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.io.files import Files
from stoker.io.ranges import Ranges

MAGIC = b"STOKERIX"
_PREFIX = struct.Struct("<8sII")
_ALIGNMENT = 64
_NUMBER_TYPE = re.compile(r"\|[biu]1|<[iuf][248]")


@dataclass(frozen=True, eq=False)
class Index:
    """What a format knows about its records without decoding them."""

    ids: Strings
    files: Files
    arrays: dict[str, Array]  # Lengths, byte positions and the like: plain numbers.
    facts: dict[str, Any] = field(default_factory=dict)  # Small values that survive JSON.
    faults: dict[int, FormatError] = field(default_factory=dict)  # Records that are listed but unreadable.

    def section(self, prefix: str, **shared: Array) -> "Index":
        """Return the index of one field: the arrays that `prefixed` has named so, and any that it shares."""
        own = {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}
        return replace(self, arrays=shared | own)

    def ranges(self) -> Ranges:
        return Ranges(self.files, self.arrays["file"], self.arrays["offsets"], self.arrays["sizes"])

    def strings(self, data: str, offsets: str) -> Strings:
        return Strings.packed(self.arrays[data], self.arrays[offsets])

    def require(
        self,
        name: str,
        dtype: DTypeLike,
        shape: tuple[int | None, ...],
        low: float | Array | None = None,
        high: float | Array | None = None,
    ) -> Array:
        """Return an array, or raise `ValueError` unless it is as said. Both bounds are included; `None` is any."""
        array = self.arrays.get(name)
        if array is None or array.dtype != dtype or array.ndim != len(shape):
            raise ValueError(f"the array {name!r} is missing or of another type")
        if any(wanted not in (None, found) for wanted, found in zip(shape, array.shape, strict=True)):
            raise ValueError(f"the array {name!r} has the shape {array.shape}, not {shape}")
        if (low is not None and not (array >= low).all()) or (high is not None and not (array <= high).all()):
            raise ValueError(f"the array {name!r} has a value out of range")
        return array

    def require_places(self, offsets: str = "offsets") -> Ints:
        """Raise unless each record has a `file` and an offset in it. Return how many bytes follow that."""
        shape, dtype = (len(self.ids),), self.arrays["file"].dtype
        file = self.require("file", dtype if dtype.kind in "iu" else np.int64, shape, 0, len(self.files) - 1)
        sizes = np.maximum(self.files.sizes, 0)[file]
        left: Ints = sizes - self.require(offsets, np.int64, shape, 0, sizes)
        return left

    def require_strings(self, data: str, offsets: str, count: int | None) -> None:
        """Raise unless two arrays are `count` packed strings, or any number."""
        size = len(self.require(data, np.uint8, (None,)))
        bounds = self.require(offsets, np.int64, (None if count is None else count + 1,), 0, size)
        if not len(bounds) or (np.diff(bounds) < 0).any():
            raise ValueError(f"the strings in {data!r} overlap")


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def blank_ids(count: int) -> Strings:
    """Return the ids of an index whose records are named by another. They take no memory."""
    return Strings.packed(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))


def index_arrays(index: Index) -> dict[str, Array]:
    """Return the ids and the format's own arrays, under the names by which they are stored."""
    text, offsets = index.ids.pack()
    return {"ids": text, "id_offsets": offsets, **prefixed("format/", index.arrays)}


def index_of(
    arrays: dict[str, Array], files: Files, facts: dict[str, Any], faults: dict[int, FormatError]
) -> Index:
    """Undo `index_arrays`."""
    return Index(Strings.packed(arrays["ids"], arrays["id_offsets"]), files, arrays, facts, faults).section(
        "format/"
    )


def laid_out(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a file."""
    listed = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    text = json.dumps({**header, "arrays": listed}).encode()
    yield _PREFIX.pack(MAGIC, len(text), zlib.crc32(text)) + text
    at = _PREFIX.size + len(text)
    for array in arrays.values():
        yield bytes(-at % _ALIGNMENT)
        yield as_bytes(np.ascontiguousarray(array)).data
        at += -at % _ALIGNMENT + array.nbytes


def parse(data: Bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header, and the arrays as views of `data`, which are not touched. It raises `ValueError`."""
    try:
        magic, size, checksum = _PREFIX.unpack_from(data.data)
        at = _PREFIX.size + size
        text = data[_PREFIX.size : at].tobytes()
        if magic != MAGIC or zlib.crc32(text) != checksum:
            raise ValueError("its header is damaged")
        header, arrays = json.loads(text), {}
        for name, dtype, shape in header["arrays"]:
            if not (isinstance(name, str) and _NUMBER_TYPE.fullmatch(dtype) and min(shape, default=0) >= 0):
                raise ValueError("it lists an array that is not one of numbers")
            start = at + -at % _ALIGNMENT
            at = start + math.prod(map(int, shape)) * np.dtype(dtype).itemsize
            arrays[name] = data[start:at].view(dtype).reshape(shape)
    except (struct.error, TypeError, KeyError, OverflowError, RecursionError):
        raise ValueError("its header is not that of an index") from None
    if at != len(data):
        raise ValueError("its size is not what its header says")
    return header, arrays
