"""Reading a table of any type in order, from an archive or through an scp, without NumPy."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Generic, Self, TypeVar

from stoker.core.errors import FormatError, StokerError
from stoker.formats.kaldi.cursor import Cursor, blocks_at, open_cursor, placed, shown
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


def read_float(cursor: Cursor) -> float:
    cursor.begin_object()
    return cursor.real("a number")


def read_token(cursor: Cursor) -> str:
    cursor.begin_object()
    return decode_name(cursor.word("a name"))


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
