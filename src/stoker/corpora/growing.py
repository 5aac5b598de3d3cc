"""Arrays and strings that are gathered a block at a time, with no Python object for each item."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.strings import Strings
from stoker.io.spool import Spool

_MOST_TEXT_IN_MEMORY = 1 << 24  # Transcripts are most of an index, and are not needed while it is built.


class Growing:
    """An array that grows in place."""

    def __init__(self, dtype: Any) -> None:
        self._dtype, self._data = np.dtype(dtype), bytearray()

    def __len__(self) -> int:
        return len(self._data) // int(self._dtype.itemsize)

    def add(self, values: Any) -> None:
        self._data += np.asarray(values, self._dtype, "C").data

    def array(self) -> Array:
        return np.frombuffer(self._data, self._dtype)


class GrowingStrings:
    def __init__(self) -> None:
        self._data, self._sizes = Spool(_MOST_TEXT_IN_MEMORY), Growing(np.int64)
        self._sizes.add([0])

    def add(self, texts: Sequence[str]) -> None:
        if (joined := "".join(texts)).isascii():
            self._data.add(joined.encode())
            self._sizes.add(np.fromiter(map(len, texts), np.int64, len(texts)))
        else:
            encoded = [text.encode("utf-8", "surrogateescape") for text in texts]
            self._data.add(b"".join(encoded))
            self._sizes.add([*map(len, encoded)])

    def packed(self) -> tuple[Bytes, Ints]:
        """Return the arguments of `Strings.packed`. This uses up the object."""
        sizes = self._sizes.array()
        return self._data.array(), np.cumsum(sizes, out=sizes)

    def strings(self) -> Strings:
        return Strings.packed(*self.packed())


class GrowingPaths:
    """Paths that often repeat, as those of segments do."""

    def __init__(self) -> None:
        self._paths, self._numbers, self._count = GrowingStrings(), Growing(np.int32), 0

    def add(self, paths: Sequence[str], locate: Callable[[list[str]], list[str]] = list) -> None:
        numbers = dict(zip(dict.fromkeys(paths), itertools.count(self._count)))
        self._paths.add(locate(list(numbers)))
        self._numbers.add(np.fromiter(map(numbers.__getitem__, paths), np.int32, len(paths)))
        self._count += len(numbers)

    def unique(self) -> tuple[Strings, Ints]:
        """Return the distinct paths, and the number of each path among them. This empties the object."""
        (paths, which), numbers = self._paths.strings().unique(), self._numbers.array()
        self._paths, self._numbers = GrowingStrings(), Growing(np.int32)
        return paths, which[numbers]
