"""Randomness as a pure function of seed, epoch and record."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Hashes, Ints


class EpochSeed(NamedTuple):
    """The seed and epoch that every random choice of one pass derives from, and what kind of pass it is."""

    seed: int = 0
    epoch: int = 0
    # It stands for all epochs at once: every record that can come, at its longest. With an `epoch` of 1, a record
    # whose length is random has its second longest, and so on down to its shortest.
    bounding: bool = False
    shuffle_shards: bool = False  # A sequential source reads its files in random order.
    in_runs: bool = False  # The reader goes by blocks, so a mix gives turns to runs of neighbours.
    version_1: bool = False  # A checkpoint of that version has begun the epoch. See `reader/version_1.py`.

    def key(self, *labels: int | str) -> np.uint64:
        """Return 64 bits that are unrelated to those of any other seed, epoch or labels."""
        text = "\0".join(str(part) for part in (self.seed, self.epoch, *labels))
        return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))

    def branch(self, *labels: int | str) -> "EpochSeed":
        """Return the same epoch under an unrelated seed."""
        return self._replace(seed=int(EpochSeed(self.seed).key(*labels)))


def hashed(key: np.uint64, counters: Ints) -> Hashes:
    """Return a new key for each counter."""
    from stoker.core._kernels import fill_hashes

    keys = np.empty(len(counters), np.uint64)
    fill_hashes(key, counters, keys)
    return keys


def uniform(keys: Hashes, count: int) -> NDArray[np.float64]:
    """Return `count` numbers in [0, 1) for each key, as an array of shape (keys, count)."""
    from stoker.core._kernels import fill_uniform

    numbers = np.empty((len(keys), count))
    fill_uniform(keys, numbers)
    return numbers
