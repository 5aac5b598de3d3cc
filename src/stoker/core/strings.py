"""Millions of ids or paths, held as three arrays."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from stoker.core import memory
from stoker.core.arrays import Bytes, Hashes, Ints, offsets_of
from stoker.core.errors import StokerError

MOST_STRINGS = 2**31 - 2

_STEP_STRINGS, _FEWEST_JOINED = 1 << 12, 100


def encode(text: str) -> Bytes:
    """Return `text` as a writable array, the one kind that kernels are compiled for."""
    return np.frombuffer(bytearray(text, "utf-8", "surrogateescape"), np.uint8)


def decode(data: Bytes) -> str:
    """Return UTF-8 as text. Other bytes survive a round trip, as they do in Python's file names."""
    return str(data.data, "utf-8", "surrogateescape")


def check_string_count(count: int) -> None:
    if count > MOST_STRINGS:
        raise StokerError(f"{count:,} records are more than the limit of {MOST_STRINGS:,}")


class Strings(Sequence[str]):
    """A lazy sequence of `str`: string `i` is `data[starts[i]:ends[i]]`.

    >>> ids = Strings.of(["b", "a", "b"])
    >>> ids[1], ids.find(Strings.of(["b", "z"])).tolist()
    ('a', [0, -1])
    """

    def __init__(self, data: Bytes, starts: Ints, ends: Ints) -> None:
        check_string_count(len(starts))
        self.data, self.starts, self.ends = data, starts, ends

    @classmethod
    def packed(cls, data: Bytes, offsets: Ints) -> "Strings":
        """Return the strings that lie end to end in `data`."""
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        if isinstance(strings, Strings):
            return strings
        return cls.of_bytes([string.encode("utf-8", "surrogateescape") for string in strings])

    @classmethod
    def of_bytes(cls, items: Sequence[bytes | memoryview]) -> "Strings":
        """Return a copy of the items, end to end."""
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        return cls.packed(np.frombuffer(bytearray().join(items), np.uint8), offsets_of(sizes))

    @classmethod
    def numbers(cls, numbers: Ints) -> "Strings":
        """Return non-negative numbers in decimal."""
        nothing = np.zeros(len(numbers), np.int64)
        return cls(encode(""), nothing, nothing).numbered("", numbers)

    @classmethod
    def concat(cls, columns: Sequence["Strings"]) -> "Strings":
        packs = [strings.pack() for strings in columns]
        data = np.concatenate([encode(""), *(data for data, _ in packs)])
        sizes = np.concatenate([np.zeros(0, np.int64), *(np.diff(offsets) for _, offsets in packs)])
        return cls.packed(data, offsets_of(sizes))

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Strings": ...
    def __getitem__(self, index: int | slice) -> "str | Strings":
        if isinstance(index, slice):
            starts, ends = (np.ascontiguousarray(bounds[index]) for bounds in (self.starts, self.ends))
            return Strings(self.data, starts, ends)
        return decode(self.data[self.starts[index] : self.ends[index]])

    def __iter__(self) -> Iterator[str]:
        steps = (slice(first, first + _STEP_STRINGS) for first in range(0, len(self), _STEP_STRINGS))
        return chain.from_iterable(Strings(self.data, self.starts[s], self.ends[s])._decoded() for s in steps)

    def _decoded(self) -> list[str]:
        """Return all as `str`. For hundreds of strings, splitting one text is three times as fast."""
        if len(self) >= _FEWEST_JOINED:
            sizes = self.ends - self.starts
            at = offsets_of(sizes + 1)
            joined = np.zeros(at[-1] - 1, np.uint8)
            memory.copy_ranges(self.data, self.starts, sizes, joined, at)
            if len(strings := decode(joined).split("\0")) == len(self):
                return strings
        data, bounds = self.data.data, zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [str(data[start:end], "utf-8", "surrogateescape") for start, end in bounds]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and self.position(value) >= 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Strings | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:5]))
        return f"[{shown}]" if len(self) <= 5 else f"[{shown}, ... {len(self):,} in all]"

    def __reduce__(self) -> tuple[Any, ...]:
        return Strings.packed, self.pack()

    def take(self, positions: Ints) -> "Strings":
        return Strings(self.data, self.starts[positions], self.ends[positions])

    def pack(self) -> tuple[Bytes, Ints]:
        """Return the arguments of `packed`, with no other bytes between the strings."""
        sizes = self.ends - self.starts
        offsets = offsets_of(sizes)
        if np.array_equal(offsets[:-1], self.starts) and offsets[-1] == len(self.data):
            return self.data, offsets
        data = np.empty(offsets[-1], np.uint8)
        memory.copy_ranges(self.data, self.starts, sizes, data, offsets)
        return data, offsets

    def compact(self) -> "Strings":
        """Return the same strings end to end, so that they keep no other bytes alive."""
        return Strings.packed(*self.pack())

    def numbered(self, glue: str, numbers: Ints) -> "Strings":
        """Return each string followed by `glue` and a non-negative number."""
        from stoker.core._string_kernels import append_numbers

        between = encode(glue)
        longest = len(between) + len(str(numbers.max(initial=0)))
        data = np.empty(int((self.ends - self.starts).sum()) + longest * len(self), np.uint8)
        offsets = np.zeros(len(self) + 1, np.int64)
        append_numbers(self.data, self.starts, self.ends, between, numbers, data, offsets)
        return Strings.packed(data[: offsets[-1]], offsets)

    def split(self, gap: bytes = b" \t") -> tuple["Strings", "Strings"]:
        """Return what comes before and after each string's first run of the bytes in `gap`."""
        from stoker.core._string_kernels import split_at

        is_gap = np.zeros(256, np.uint8)
        is_gap[list(gap)] = 1
        head_ends, tail_starts = np.empty_like(self.starts), np.empty_like(self.starts)
        split_at(self.data, self.starts, self.ends, is_gap, head_ends, tail_starts)
        return Strings(self.data, self.starts, head_ends), Strings(self.data, tail_starts, self.ends)

    def hashes(self, key: np.uint64) -> Hashes:
        """Return 64 random bits for each string, which depend only on it and on `key`."""
        from stoker.core._string_kernels import hash_strings

        hashes = np.empty(len(self), np.uint64)
        hash_strings(self.data, self.starts, self.ends, key, hashes)
        return hashes

    @cached_property
    def _table(self) -> tuple[NDArray[np.int32], int]:
        from stoker.core._string_kernels import build_table

        table = np.zeros(1 << (len(self) * 3 // 2).bit_length(), np.int32)
        return table, build_table(self.data, self.starts, self.ends, table)

    def find(self, wanted: "Strings") -> Ints:
        """Return the first position of each wanted string, or -1."""
        from stoker.core._string_kernels import look_up

        table, distinct = self._table
        positions = np.empty(len(wanted), np.int64)
        here, there = (self.data, self.starts, self.ends), (wanted.data, wanted.starts, wanted.ends)
        look_up(table, distinct == len(self), *here, *there, positions)
        return positions

    def position(self, string: str) -> int:
        """Return the first position of `string`, or -1."""
        return int(self.find(Strings.of([string]))[0])

    def repeats(self) -> Ints:
        """Return the positions of the strings that have occurred before."""
        if self._table[1] == len(self):
            return np.zeros(0, np.int64)
        return np.flatnonzero(self.find(self) != np.arange(len(self)))

    def unique(self) -> tuple["Strings", Ints]:
        """Return the distinct strings in order of appearance, and the number of each string among them."""
        first = self.find(self)
        distinct = np.flatnonzero(first == np.arange(len(self)))
        return self.take(distinct).compact(), np.searchsorted(distinct, first)
