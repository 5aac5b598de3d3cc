"""Where records lie, so that a plan can read neighbours together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.io.files import Files


@dataclass(frozen=True, eq=False)
class Places:
    positions: Ints  # Of each record, on a line through all files.

    @classmethod
    def in_files(cls, files: Files, file: Array, offsets: Ints) -> "Places":
        return cls(offsets_of(np.maximum(files.sizes, 0))[file] + offsets)

    @classmethod
    def chain(cls, parts: Sequence["Places | None"], sizes: Sequence[int]) -> "Places":
        """Return places that put each part after the one before. One without any keeps its order."""
        positions, end = [], 0
        for part, size in zip(parts, sizes, strict=True):
            own = np.arange(size) if part is None else part.positions
            positions.append(own + end)
            end += int(own.max(initial=0)) + 1
        return cls(np.concatenate(positions))

    def take(self, records: Ints) -> "Places":
        return Places(self.positions[records])
