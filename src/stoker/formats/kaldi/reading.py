"""Reading a table of any type in order or by key, from an archive or through an scp, without NumPy."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext
from typing import IO, Any, Generic, Self, TypeVar, cast

from stoker.core.errors import FormatError, StokerError
from stoker.formats.kaldi.cursor import Cursor, blocks_at, open_cursor, placed, shown, written_real
from stoker.formats.kaldi.specifiers import (
    Place,
    Range,
    ReadSpecifier,
    command_refusal,
    decode_name,
    parse_rspecifier,
    parse_rxfilename,
    split_entry,
)
from stoker.io.lines import mark_size, numbered_lines

T = TypeVar("T")
log = logging.getLogger("stoker")

_MOST_OPEN_FILES = 64
_KEPT_BYTES = 1 << 24  # Of a pipe's records that may yet be looked up. The rest wait on disk.


class WordParser(Generic[T]):
    """Parses objects whose text is one word, which lets an archive's lines be split many at a time."""

    def __init__(self, from_text: Callable[[bytes], T], from_binary: Callable[[Cursor], T]) -> None:
        self._from_text, self._from_binary = from_text, from_binary

    def __call__(self, cursor: Cursor) -> T:
        cursor.begin_object()
        return self._from_text(cursor.word("a value")) if cursor.text else self._from_binary(cursor)

    def plain_lines(self, cursor: Cursor) -> Iterator[tuple[bytes, T]]:
        """Yield records for as long as they are lines of just a key and a word."""
        while words := cursor.pairs():
            values: dict[bytes, T] = {}  # There are few different ones.
            for key, word in zip(words[::2], words[1::2], strict=True):
                if word not in values:
                    try:
                        values[word] = self._from_text(word)
                    except FormatError as error:
                        raise FormatError(error.problem, file=cursor.name, key=decode_name(key)) from None
                yield key, values[word]


read_float = WordParser(written_real, lambda cursor: cursor.real("a number"))
read_token = WordParser(decode_name, lambda cursor: decode_name(cursor.word("a name")))


def read_script(name: str) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the number, key and place of each line of the scp that an rxfilename names."""
    with open_cursor(parse_rxfilename(name)) as cursor:
        refuse_archive(cursor.peek(256), cursor.name)
        for number, line in numbered_lines(blocks_at(cursor, 1 << 16), cursor.name):
            if len(fields := line.split(None, 1)) < 2:
                problem = f"expected a key and a file name, but found {shown(line)}"
                raise FormatError(problem, file=cursor.name, line=number)
            yield number, fields[0], fields[1]


def refuse_archive(head: bytes, file: str) -> None:
    if b" \0B" in head:
        raise FormatError("this is an archive, not an scp. Name it with 'ark:' instead of 'scp:'.", file=file)


def walk_archive(cursor: Cursor, parse: Callable[[Cursor], T]) -> Iterator[tuple[bytes, T]]:
    """Yield the key and object of each record, with `cursor.mark` at the start of the object."""
    size = mark_size(cursor.peek(3), cursor.name)
    cursor.at += size
    if isinstance(parse, WordParser):
        yield from parse.plain_lines(cursor)
    while True:
        key = None
        try:
            if (key := cursor.key()) is None:
                return
            cursor.mark = cursor.base + cursor.at
            value = parse(cursor)
        except FormatError as error:
            raise cursor.locate(error, key) from None
        yield key, value


def read_object(cursor: Cursor, parse: Callable[[Cursor], T], key: bytes) -> T:
    """Return the object at which `cursor` stands."""
    cursor.mark = cursor.base + cursor.at
    try:
        return parse(cursor)
    except FormatError as error:
        raise cursor.locate(error, key) from None


def is_damage(error: Exception, name: str) -> bool:
    """Tell a fault of an input, or its failed command, from one of the network, which no flag may forgive."""
    return isinstance(error, FormatError | ValueError) or name.endswith("|")


class TableReader(Generic[T]):
    """The table that an rspecifier names. `parse` reads one object, which starts at its `\\0B` or text.

    Iterating gives (key, object). With the flag `p`, what cannot be read is counted in `skipped`.
    A command named inside an scp is run only with `allow_commands`, and a range needs `crop` to apply it.
    """

    def __init__(
        self,
        table: str | ReadSpecifier,
        parse: Callable[[Cursor], T],
        *,
        allow_commands: bool = False,
        skipped: Counter[str] | None = None,
        crop: Callable[[T, Range], T] | None = None,
    ) -> None:
        self.specifier = table if isinstance(table, ReadSpecifier) else parse_rspecifier(str(table))
        place = parse_rxfilename(self.specifier.name)
        self.name, self.paths = place.name, {place.target} if place.kind == "file" else set()  # Read so far.
        self.parse, self.allow_commands, self._crop = parse, allow_commands, crop
        self.skipped: Counter[str] = Counter() if skipped is None else skipped
        self.cursor: Cursor | None = None  # That of the latest object.
        self._files: dict[str, tuple[Cursor, ExitStack]] = {}
        self._passes: list[Generator[tuple[bytes, T]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._passes:
            self._passes.pop().close()
        while self._files:
            self._files.popitem()[1][1].close()

    def __iter__(self) -> Iterator[tuple[bytes, T]]:
        self._passes.append(self._archive() if self.specifier.kind == "ark" else self._script())
        return self._passes[-1]

    @property
    def place(self) -> tuple[str, int]:
        """The file and the byte at which the latest object started."""
        return (self.cursor.name, self.cursor.mark) if self.cursor else (self.name, 0)

    def locate(self, error: FormatError, key: bytes) -> FormatError:
        """Return `error` with the place of the latest object in it."""
        return placed(error, key, *self.place)

    def _forgive(self, error: StokerError, reason: str) -> None:
        if not self.specifier.permissive:
            raise error
        log.warning("%s (going on, as the flag 'p' asks)", error)
        self.skipped[reason] += 1

    def _archive(self) -> Generator[tuple[bytes, T]]:
        opened = False
        try:
            with open_cursor(parse_rxfilename(self.specifier.name)) as cursor:
                opened, self.cursor = True, cursor
                yield from walk_archive(cursor, self.parse)
        except StokerError as error:
            if not (opened and is_damage(error, self.specifier.name)):
                raise
            self._forgive(error, "damaged, with all that followed in the archive")

    def _script(self) -> Generator[tuple[bytes, T]]:
        for line, key, name in read_script(self.specifier.name):
            if (value := self.read_entry(line, key, name)) is not None:
                yield key, value

    def read_entry(self, line: int, key: bytes, entry: bytes) -> T | None:
        """Return the object that a line of the scp names, or `None` if the flag `p` forgives its absence."""
        if b"|" in entry and not self.allow_commands:  # No flag forgives this.
            problem = command_refusal(decode_name(entry))
            raise FormatError(problem, file=self.name, line=line, key=decode_name(key))
        try:
            name, offset, ranges = split_entry(entry)
            if offset > 0:
                value = self.read_at(name, offset, key)
            else:
                self.paths.add(name)
                with open_cursor(parse_rxfilename(name)) as self.cursor:
                    value = read_object(self.cursor, self.parse, key)
            if ranges is None:
                return value
            if self._crop is None:
                raise ValueError("only a matrix can have a range")
            return self._crop(value, ranges)
        except (StokerError, ValueError) as error:
            if not is_damage(error, decode_name(entry)):
                raise
            named = None if getattr(error, "key", None) else key.decode(errors="replace")
            self._forgive(FormatError(str(error), file=self.name, line=line, key=named), "unreadable")
            return None

    def read_at(self, path: str, offset: int, key: bytes) -> T:
        """Return the object at a byte of a file, which is kept open for the next call."""
        if path not in self._files:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files)))[1].close()
            stack = ExitStack()
            self.paths.add(path)
            self._files[path] = stack.enter_context(open_cursor(Place("file", path))), stack
        self.cursor = self._files[path][0]
        self.cursor.seek(offset)
        return read_object(self.cursor, self.parse, key)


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
        self._keeps_places = not (self._forgets or isinstance(table.parse, WordParser))
        self._rest: Iterator[tuple[bytes, T]] = iter(table if self._flags.kind == "ark" else ())
        if self._flags.kind == "ark":
            self._place = parse_rxfilename(self._flags.name)
            self._read_until(b"")  # One record: a table that cannot be opened is an error, even if unused.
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
                self._read_until(None)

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

    def _read_until(self, wanted: bytes | None) -> T | None:
        """Read on to the `wanted` key and return its object. In a sorted table, stop past its place."""
        values, in_order, forgets = self._kept, self._flags.sorted, self._forgets
        self.table.cursor = self._archive or self.table.cursor
        for key, value in self._rest:
            if in_order or key in values:
                self._admit(key, key in values)
            if forgets:
                values.clear()
            values[key] = self._put_aside(value) if self._keeps_places else value
            if key == wanted:
                return value
            if wanted is not None and (not wanted or (in_order and key > wanted)):
                break
        return None

    def get(self, key: bytes) -> T | None:
        """Return the object of `key`, or `None` if there is none."""
        if self._lines:
            line, entry = self._lines.get(key, (0, b""))
            return self.table.read_entry(line, key, entry) if line else None
        if self._forgets:
            if key < self._last_asked:
                problem = "the flag 'cs' promises look-ups in sorted order, but this is not; drop the flag"
                raise FormatError(problem, file=self.table.name, key=decode_name(key))
            self._last_asked = key
        if (kept := self._kept.get(key)) is not None:
            return self._take_back(key, kept) if self._keeps_places else cast(T, kept)
        value = None if self._flags.sorted and self._last_read > key else self._read_until(key)
        self._missed |= value is None
        return value
