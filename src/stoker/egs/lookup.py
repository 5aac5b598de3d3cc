"""Looking up keys in the tables that accompany a command's main input."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO, Any, Generic, Self, TypeVar, cast

from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.reading import TableReader, read_float, read_script, read_token
from stoker.formats.kaldi.specifiers import decode_name, parse_rxfilename

T = TypeVar("T")

_KEPT_BYTES = 1 << 24  # Of a pipe's records that may yet be looked up. The rest wait on disk.


class Lookup(Generic[T]):
    """Looks up keys in a table, reading an archive only as far as needed and holding it to its flags.

    Unless those say otherwise, any record may be asked for later. Memory stays flat, since of large records
    only the place is kept: in the archive if that is a file, and else in a temporary copy.
    """

    def __init__(self, table: TableReader[T]) -> None:
        self.table, self._flags = table, table.specifier
        self._lines: dict[bytes, tuple[int, bytes]] = {}
        self._kept: dict[bytes, Any] = {}  # Objects, or their places.
        self._copies: IO[bytes] | None = None
        self._archive: Cursor | None = None  # Where to read on, after going back.
        self._last_read = self._last_asked = b""
        self._missed, self._forgets = False, self._flags.sorted and self._flags.called_sorted
        self._keeps_places = not (self._forgets or table.parse in (read_float, read_token))
        if self._flags.kind == "ark":
            self._place, self._rest = parse_rxfilename(self._flags.name), self._records()
            next(self._rest, None)  # A table that cannot be opened is an error, even if unused.
        else:
            for line, key, entry in read_script(self._flags.name):
                self._admit(key, key in self._lines)
                self._lines[key] = line, entry

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self.table, self._copies or nullcontext():
            # The keys that seemed absent may stand further on, out of order.
            if kind is None and self._missed:
                self._forgets, self._keeps_places = True, False
                deque(self._rest, 0)

    def _put_aside(self, value: T) -> int:
        cursor = cast(Cursor, self.table.cursor)
        if cursor.seekable:
            return cursor.mark
        import pickle
        import tempfile

        self._copies = self._copies or tempfile.SpooledTemporaryFile(_KEPT_BYTES)  # noqa: SIM115
        place = self._copies.seek(0, os.SEEK_END)
        pickle.dump((cursor.mark, value), self._copies)
        return place

    def _take_back(self, key: bytes, place: int) -> T:
        if self._copies is None:
            self._archive = self._archive or self.table.cursor
            return self.table.read_at(self._place.path, place, key)
        import pickle

        self._copies.seek(place)
        cast(Cursor, self.table.cursor).mark, value = pickle.load(self._copies)
        return cast(T, value)

    def _admit(self, key: bytes, repeated: bool) -> None:
        if repeated or key == self._last_read:
            problem = "this key is in the table twice, so it cannot be looked up"
        elif self._flags.sorted and key < self._last_read:
            problem = (
                f"the flag 's' promises sorted keys, but this one follows {decode_name(self._last_read)!r}; "
                "drop the flag, or sort with LC_ALL=C"
            )
        else:
            self._last_read = key
            return
        raise FormatError(problem, file=self.table.name, key=decode_name(key))

    def _records(self) -> Iterator[tuple[bytes, T]]:
        """Yield the records of the archive, once each is checked and kept."""
        for key, value in self.table:
            self.table.cursor = self._archive or self.table.cursor
            if self._flags.sorted or key in self._kept:
                self._admit(key, key in self._kept)
            if self._forgets:
                self._kept.clear()
            self._kept[key] = self._put_aside(value) if self._keeps_places else value
            yield key, value

    def get(self, key: bytes) -> T | None:
        """Return the object of `key`, or `None` if there is none."""
        if self._flags.kind == "scp":
            line, entry = self._lines.get(key, (0, b""))
            return self.table.read_entry(line, key, entry) if line else None
        if self._forgets:
            if key < self._last_asked:
                problem = "the flag 'cs' promises look-ups in sorted order, but this is not; drop the flag"
                raise FormatError(problem, file=self.table.name, key=decode_name(key))
            self._last_asked = key
        if (kept := self._kept.get(key)) is not None:
            return self._take_back(key, kept) if self._keeps_places else cast(T, kept)
        while not (self._flags.sorted and self._last_read > key) and (record := next(self._rest, None)):
            if record[0] == key:
                return record[1]
        self._missed = True
        return None
