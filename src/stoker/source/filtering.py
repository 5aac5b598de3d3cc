"""Choosing records by id and length."""

from collections.abc import Iterable

import numpy as np

from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.source.table import Table


class Filter:
    def __init__(
        self, ids: Iterable[str] | None, min_frames: int | None, max_frames: int | None, by: str | None
    ) -> None:
        if isinstance(ids, str):
            raise TypeError("ids must be a collection of ids, not one string")
        if min_frames is not None and max_frames is not None and min_frames > max_frames:
            raise ValueError(f"{min_frames=} is above {max_frames=}")
        self.ids = ids if ids is None or isinstance(ids, Strings) else Strings.of(map(str, ids))
        self.min_frames, self.max_frames, self.by = min_frames, max_frames, by

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        keep = np.ones(len(table), bool)
        if self.min_frames is not None:
            keep &= table.counted(self.by)[1] >= self.min_frames
        if self.max_frames is not None:
            keep &= table.counted(self.by)[1] <= self.max_frames
        keep[list(table.faults)] = True  # Their lengths are unknown, and they must not vanish unseen.
        if self.ids is not None:
            keep &= self.ids.find(table.ids) >= 0
        return table if keep.all() else table.take(np.flatnonzero(keep), "filtered")
