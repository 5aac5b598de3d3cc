"""Reading a table of any type in order or by key, from an archive or through an scp."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Generic, Self, TypeVar

from stoker.core.errors import FormatError, StokerError
from stoker.formats.kaldi.egs.cursor import Cursor, open_cursor, shown, written_real
from stoker.formats.kaldi.egs.outline import decode_name
from stoker.formats.kaldi.specifiers import Place, parse_rspecifier, parse_rxfilename

T = TypeVar("T")
log = logging.getLogger("stoker")

_MOST_OPEN_FILES, _MOST_LINE_BYTES = 64, 1 << 20


class Word(Generic[T]):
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


read_float = Word(written_real, lambda cursor: cursor.real("a number"))
read_token = Word(decode_name, lambda cursor: decode_name(cursor.word("a name")))


def script_lines(cursor: Cursor) -> Iterator[tuple[int, bytes, str]]:
    """Yield the number, key and file name of each line of an scp that is not blank."""
    cursor.skip_byte_order_mark()
    number, more = 0, True
    while more:
        more = cursor.fill(_MOST_LINE_BYTES)
        end = cursor.data.rfind(b"\n", cursor.at) + 1 if more else len(cursor.data)
        lines = cursor.take(max(end - cursor.at, 0), "lines")
        if b"\0" in lines or (more and not lines):
            raise FormatError("this is not an scp; for an archive, say 'ark:'", file=cursor.name)
        for line in lines.splitlines():
            number += 1
            fields = line.split(None, 1)
            if len(fields) == 2:
                yield number, fields[0], decode_name(fields[1].rstrip())
            elif fields:
                problem = f"expected a key and a file name, but found {shown(line)}"
                raise FormatError(problem, file=cursor.name, line=number)


def read_script(name: str) -> Iterator[tuple[int, bytes, str]]:
    """Yield the `script_lines` of the scp that an rxfilename names."""
    with open_cursor(parse_rxfilename(name)) as cursor:
        yield from script_lines(cursor)


def walk_archive(cursor: Cursor, parse: Callable[[Cursor], T]) -> Iterator[tuple[bytes, T]]:
    """Yield the key and object of each record, with `cursor.mark` at the start of the object."""
    cursor.skip_byte_order_mark()
    if isinstance(parse, Word):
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


def command_refusal(command: str) -> str:
    return f"this runs the command {command!r}; if you trust it, pass allow_commands=True (--allow-commands)"


class Table(Generic[T]):
    """The table that an rspecifier names. `parse` reads one object, which starts at its `\\0B` or text.

    Iterating gives (key, object). With the flag `p`, what cannot be read is counted in `skipped`.
    A command named inside an scp is run only with `allow_commands`.
    """

    def __init__(
        self,
        rspecifier: str,
        parse: Callable[[Cursor], T],
        *,
        allow_commands: bool = False,
        skipped: Counter[str] | None = None,
    ) -> None:
        self.specifier = parse_rspecifier(str(rspecifier))
        self.name = self.specifier.name if self.specifier.name not in ("", "-") else "standard input"
        self.parse, self.allow_commands = parse, allow_commands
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

    def locate(self, error: StokerError, key: bytes) -> FormatError:
        """Return `error` with the place of the latest object in it."""
        problem, (file, byte) = error.problem if isinstance(error, FormatError) else str(error), self.place
        return FormatError(problem, file=file, byte=byte, key=key.decode(errors="replace"))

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
            if not opened:
                raise
            self._forgive(error, "damaged, with all that followed in the archive")

    def _script(self) -> Generator[tuple[bytes, T]]:
        for line, key, name in read_script(self.specifier.name):
            if (value := self.read_entry(line, key, name)) is not None:
                yield key, value

    def read_entry(self, line: int, key: bytes, name: str) -> T | None:
        """Return the object that a line of the scp names, or `None` if the flag `p` forgives its absence."""
        try:
            path, _, digits = name.rpartition(":")
            if path in self._files and digits.isascii() and digits.isdigit() and len(digits) < 19:
                return self.read_at(path, int(digits), key)
            place = parse_rxfilename(name)
            if place.kind == "file" and place.offset:
                return self.read_at(place.target, place.offset, key)
            if place.kind != "command" or self.allow_commands:
                with open_cursor(place) as cursor:
                    return self._read(cursor, key)
        except (StokerError, ValueError) as error:
            named = None if isinstance(error, FormatError) else key.decode(errors="replace")
            self._forgive(FormatError(str(error), file=self.name, line=line, key=named), "unreadable")
            return None
        problem = command_refusal(place.target)
        raise FormatError(problem, file=self.name, line=line, key=key.decode(errors="replace"))

    def read_at(self, path: str, offset: int, key: bytes) -> T:
        """Return the object at a byte of a file, which is kept open for the next call."""
        if path not in self._files:
            if len(self._files) == _MOST_OPEN_FILES:
                self._files.pop(next(iter(self._files)))[1].close()
            stack = ExitStack()
            self._files[path] = stack.enter_context(open_cursor(Place("file", path))), stack
        cursor = self._files[path][0]
        cursor.seek(offset)
        return self._read(cursor, key)

    def _read(self, cursor: Cursor, key: bytes) -> T:
        self.cursor = cursor
        return read_object(cursor, self.parse, key)


class Lookup(Generic[T]):
    """Looks up keys in a table, reading an archive only as far as needed and holding it to its flags."""

    def __init__(self, table: Table[T]) -> None:
        self._table, self._flags = table, table.specifier
        self._lines: dict[bytes, tuple[int, str]] = {}
        self._values: dict[bytes, T] = {}
        self._last_read = self._last_asked = b""
        self._missed, self._forgets = False, self._flags.sorted and self._flags.called_sorted
        self._rest: Iterator[tuple[bytes, T]] = iter(table if self._flags.kind == "ark" else ())
        if self._flags.kind == "ark":
            self._read_until(b"")  # One record: a table that cannot be opened is an error, even if unused.
        else:
            for line, key, name in read_script(self._flags.name):
                self._admit(key, key in self._lines)
                self._lines[key] = line, name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._table:
            # The keys that seemed absent may stand further on, out of order.
            if kind is None and self._missed:
                self._forgets = True
                self._read_until(None)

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
        raise FormatError(problem, file=self._table.name, key=decode_name(key))

    def _read_until(self, wanted: bytes | None) -> T | None:
        """Read on to the `wanted` key and return its object. In a sorted table, stop past its place."""
        values, in_order, forgets = self._values, self._flags.sorted, self._forgets
        for key, value in self._rest:
            if in_order or key in values:
                self._admit(key, key in values)
            if forgets:
                values.clear()
            values[key] = value
            if key == wanted:
                return value
            if wanted is not None and (not wanted or (in_order and key > wanted)):
                break
        return None

    def get(self, key: bytes) -> T | None:
        """Return the object of `key`, or `None` if there is none."""
        if self._lines:
            line, name = self._lines.get(key, (0, ""))
            return self._table.read_entry(line, key, name) if line else None
        if self._forgets:
            if key < self._last_asked:
                problem = "the flag 'cs' promises look-ups in sorted order, but this is not; drop the flag"
                raise FormatError(problem, file=self._table.name, key=decode_name(key))
            self._last_asked = key
        value = self._values.get(key)
        if value is None and not (self._flags.sorted and self._last_read > key):
            value = self._read_until(key)
        self._missed |= value is None
        return value
