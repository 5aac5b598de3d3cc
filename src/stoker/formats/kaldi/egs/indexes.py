"""The (n, t, x) that label each row of an eg: sequence in the minibatch, frame, and a spare."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from stoker.core.errors import FormatError

ESCAPE = 127  # Announces a whole triple. Any other byte is a step in t.
TRIPLE = struct.Struct("<BBiBiBi")
_LONGEST_STEP = 124


class Indexes(NamedTuple):
    """A list of triples in Kaldi's binary form, which is compact and quick to compare."""

    rows: int
    data: bytes


def encode_indexes(triples: Iterable[Sequence[int]]) -> Indexes:
    """Return the stored form of (n, t, x) triples.

    >>> encode_indexes([(0, 2, 0), (0, 5, 0)])
    Indexes(rows=2, data=b'\\x02\\x03')
    """
    data = bytearray()
    rows = last_n = last_t = last_x = 0
    for n, t, x in triples:
        if not -(2**31) <= t < 2**31 or not -(2**31) <= n < 2**31:
            raise FormatError(f"the index ({n}, {t}, {x}) does not fit in 32 bits")
        if n == last_n and x == last_x and abs(t - last_t) <= _LONGEST_STEP:
            data.append((t - last_t) & 255)
        else:
            data += TRIPLE.pack(ESCAPE, 4, n, 4, t, 4, x)
        rows, last_n, last_t, last_x = rows + 1, n, t, x
    return Indexes(rows, bytes(data))


@lru_cache(64)
def decode_indexes(indexes: Indexes) -> tuple[tuple[int, int, int], ...]:
    """Return the (n, t, x) triples."""
    data, triples = indexes.data, list[tuple[int, int, int]]()
    at = n = t = x = 0
    while at < len(data):
        step = (data[at] ^ 128) - 128
        if abs(step) <= _LONGEST_STEP:
            at, t = at + 1, t + step
        else:
            _, size_n, n, size_t, t, size_x, x = TRIPLE.unpack(data[at : at + TRIPLE.size].ljust(TRIPLE.size))
            if (step, size_n, size_t, size_x) != (ESCAPE, 4, 4, 4):
                raise FormatError(f"index {len(triples)} is damaged")
            at += TRIPLE.size
        triples.append((n, t, x))
    return tuple(triples)


def frame_step(indexes: Indexes) -> int | None:
    """Return the step in t from the first frame to the next, or `None` if there is only one."""
    triples = decode_indexes(indexes)
    return next((t - triples[0][1] for _, t, _ in triples if t != triples[0][1]), None)


@lru_cache(1024)
def shift_indexes(indexes: Indexes, shift: int) -> Indexes:
    """Return the same indexes with `shift` added to each t."""
    return encode_indexes((n, t + shift, x) for n, t, x in decode_indexes(indexes))
