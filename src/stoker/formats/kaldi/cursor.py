"""Opening whatever a Kaldi file name stands for, and reading tokens and numbers there, without NumPy."""

import fcntl
import os
import re
import stat
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from stoker.core.errors import FormatError
from stoker.formats.kaldi.specifiers import Place

if TYPE_CHECKING:
    from stoker.io.files import Files

MOST_BYTES = 2**31 - 1  # Of one matrix or graph.
CUT_SHORT = "The file looks cut short; copy or write it again"

_CHUNK_BYTES, _PIPE_BYTES, _MOST_WORD_BYTES = 1 << 18, 1 << 20, 4096
_WORD = re.compile(rb"\s*([^\x00-\x20\x7f]{1,%d})(?:[ \t]|(?=[\r\n]))" % _MOST_WORD_BYTES)
GZIP_MAGIC = b"\x1f\x8b"
_SPACE = re.compile(rb"\s*")
_INTEGER = re.compile(rb"[-+]?\d{1,10}")


def float32(value: float) -> float:
    """Round to the nearest float32."""
    return array("f", (value,))[0]


def shown(found: bytes) -> str:
    """Quote the start of some bytes in a message."""
    return repr(found[:24])[1:]


def widen_pipe(descriptor: int) -> None:
    """Let a pipe hold more, where the system can: the processes at its ends then take fewer turns."""
    if setting := getattr(fcntl, "F_SETPIPE_SZ", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, setting, _PIPE_BYTES)


class Cursor:
    """Reads forward through a window of bytes: `data[at]` is next, and is byte `base + at` of the file.

    `read(offset, count)` returns some bytes, or none at the end. A file has a `size`, and gives at most `count`
    bytes from `offset`; a pipe has none, and gives what comes next. `text` says which form the object being
    read has, and `mark` is the byte at which it started.
    """

    def __init__(self, name: str, read: Callable[[int, int], bytes], size: int | None = None) -> None:
        self.name, self._read, self._size, self.seekable = name, read, size, size is not None
        self.data, self.at, self.base, self.mark = b"", 0, 0, 0
        self.text = self._ended = False
        self._chunk_bytes = 0

    @classmethod
    def of_blocks(cls, name: str, blocks: Iterable[bytes]) -> "Cursor":
        filled = filter(None, blocks)
        return cls(name, lambda *_: next(filled, b""))

    @classmethod
    def of_file(cls, files: "Files", file: int) -> "Cursor":
        if (size := int(files.sizes[file])) < 0:
            raise files.fault(file, 0, 0)
        return cls(files.paths[file], lambda at, count: files.read_range(file, at, count).tobytes(), size)

    def tell(self) -> int:
        return self.base + self.at

    def seek(self, offset: int) -> None:
        if self.base <= offset <= self.base + len(self.data):
            self.at = offset - self.base
        elif self.seekable:  # After a jump, read no more than is asked for.
            self.data, self.at, self.base, self._ended, self._chunk_bytes = b"", 0, offset, False, 0
        else:
            raise FormatError("only a regular file can be read from an offset", file=self.name, byte=offset)

    def fill(self, count: int) -> bool:
        """Bring the next `count` bytes into the window, or as many as there are; tell if all came."""
        if len(self.data) - self.at < count and not self._ended:
            self.base += self.at
            pieces = [] if self.seekable else [self.data[self.at :]]
            have = sum(map(len, pieces))
            try:
                while have < count and not self._ended:
                    piece = self._read(self.base + have, min(max(count - have, self._chunk_bytes), 1 << 26))
                    self._ended = not piece
                    pieces.append(piece)
                    have += len(piece)
            except OSError as error:
                raise FormatError(error.strerror or str(error), file=self.name, byte=self.base) from None
            self.data, self.at = b"".join(pieces), 0
            self._chunk_bytes = min(2 * max(count, self._chunk_bytes), _CHUNK_BYTES)
        return len(self.data) - self.at >= count

    def peek(self, count: int) -> bytes:
        if len(self.data) - self.at < count:
            self.fill(count)
        return self.data[self.at : self.at + count]

    def take(self, count: int, what: str) -> bytes:
        """Return the next `count` bytes, which hold `what`."""
        if not 0 <= count <= MOST_BYTES:
            raise FormatError(f"{what} cannot have {count} bytes; the file is damaged")
        if len(self.data) - self.at < count:
            # A false size must not make us read the whole file.
            left = count if self._size is None else self._size - self.tell()
            if left < count or not self.fill(count):
                left = left if left < count else len(self.data) - self.at
                raise FormatError(f"{what} needs {count} bytes, but only {left} remain. {CUT_SHORT}")
        self.at += count
        return self.data[self.at - count : self.at]

    def until(self, stop: bytes | re.Pattern[bytes], what: str) -> bytes:
        """Return the text before the next `stop`, which ends `what`, and halt there."""
        while True:
            if isinstance(stop, bytes):
                end = self.data.find(stop, self.at)
            else:
                end = found.start() if (found := stop.search(self.data, self.at)) else -1
            if end >= 0:
                return self.take(end - self.at, what)
            if self._ended:
                raise FormatError(f"{what} has no end. {CUT_SHORT}")
            if b"\0" in self.data[self.at :] or len(self.data) - self.at > MOST_BYTES // 2:
                raise FormatError(f"{what} has no end; the file is damaged")
            self.fill(2 * (len(self.data) - self.at) + 1)

    def skip_space(self) -> bytes:
        """Move to the next byte that is not white space and return it, or nothing at the end."""
        while self.fill(1):
            self.at = _SPACE.match(self.data, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.data):
                break
        return self.data[self.at : self.at + 1]

    def word(self, what: str = "a token") -> bytes:
        """Return a key, token or written number, and pass the space after it."""
        found = _WORD.match(self.data, self.at)
        if not found:
            self.skip_space()
            rest = self.peek(_MOST_WORD_BYTES + 2)
            found = _WORD.match(self.data, self.at)
            if not found:
                if _WORD.fullmatch(rest + b" ") and self.text:  # An editor may drop the last white space.
                    return self.take(len(rest), what)
                if _WORD.fullmatch(rest + b" ") or not rest:
                    raise FormatError(f"the data ends in {what}, at {shown(rest)}. {CUT_SHORT}")
                advice = "; unzip it, or give it a name that ends in .gz" if rest[:2] == GZIP_MAGIC else ""
                raise FormatError(f"expected {what}, but found {shown(rest)}{advice}")
        self.at = found.end()
        return found[1]

    def key(self) -> bytes | None:
        """Return the next key of an archive, or `None` at its end."""
        if found := _WORD.match(self.data, self.at):
            self.at = found.end()
            return found[1]
        self.text = False
        return self.word("a key") if self.skip_space() else None

    def expect(self, token: str) -> None:
        if (found := self.word(token)) != token.encode():
            raise FormatError(f"expected {token}, but found {shown(found)}; the file is damaged or cut short")

    def begin_object(self) -> None:
        """Learn whether the next object is binary or text."""
        self.text = self.peek(2) != b"\0B"
        self.at += 0 if self.text else 2

    def integer(self, what: str, least: int = 0) -> int:
        if self.text:
            found = self.word(what)
            value = int(found) if _INTEGER.fullmatch(found) else None
        else:
            found = self.take(5, what)
            value = int.from_bytes(found[1:], "little", signed=True) if found[0] == 4 else None
        if value is None or not least <= value < 2**31:
            raise FormatError(f"expected {what}, but found {shown(found) if value is None else value}")
        return value

    def real(self, what: str) -> float:
        """Return a number, rounded to float32."""
        if self.text:
            word = self.word(what)
            try:
                return float32(float(word))
            except ValueError:
                raise FormatError(f"expected {what}, but found {shown(word)}") from None
        if (size := self.take(1, what)) not in (b"\4", b"\x08"):
            raise FormatError(f"expected {what}, but found {shown(size)}")
        return float32(struct.unpack("<f" if size == b"\4" else "<d", self.take(size[0], what))[0])

    def boolean(self, what: str) -> bool:
        if self.text:
            self.skip_space()
        if (found := self.take(1, what)) not in (b"T", b"F"):
            raise FormatError(f"expected T or F for {what}, but found {shown(found)}")
        return found == b"T"

    def locate(self, error: FormatError, key: bytes | None) -> FormatError:
        """Return `error` with this place in it."""
        return placed(error, key, self.name, self.tell())


def placed(error: FormatError, key: bytes | None, file: str | None, byte: int | None = None) -> FormatError:
    """Return `error` with a record's key and place in it."""
    return FormatError(error.problem, file=file, byte=byte, key=(key or b"").decode(errors="replace"))


def _in_descriptor(descriptor: int, name: str) -> Cursor:
    """Return a cursor in an open file or pipe, from where that stands."""
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        widen_pipe(descriptor)
        return Cursor(name, lambda *_: os.read(descriptor, _CHUNK_BYTES))
    cursor = Cursor(name, lambda at, count: os.pread(descriptor, count, at), status.st_size)
    cursor.base = os.lseek(descriptor, 0, os.SEEK_CUR)
    return cursor


def _in_file(stack: ExitStack, path: str) -> Cursor:
    if "://" in path:
        from stoker.io.files import open_lists

        return Cursor.of_file(open_lists([path]), 0)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise FormatError(f"cannot read it: {error.strerror}", file=path) from None
    stack.callback(os.close, descriptor)
    return _in_descriptor(descriptor, path)


def blocks_at(cursor: Cursor, size: int = 1 << 20) -> Iterator[bytes]:
    """Yield all that is left, in blocks that do not depend on timing."""
    while block := cursor.peek(size):
        cursor.at += len(block)
        yield block


@contextmanager
def open_cursor(place: Place, *, permissive: bool = False) -> Iterator[Cursor]:
    """Give a cursor in a file, local or remote and perhaps gzipped, standard input or a command's output.

    With `permissive`, damaged gzip data ends at the damage, with a warning.
    """
    with ExitStack() as stack:
        if place.kind == "command":
            from stoker.io.pipes import read_command

            cursor = _in_descriptor(stack.enter_context(read_command(place.target)).fileno(), place.name)
        elif place.kind == "standard":
            cursor = _in_descriptor(0, place.name)
        else:
            cursor = _in_file(stack, place.target)
            if place.target.lower().endswith(".gz") and cursor.peek(2) == GZIP_MAGIC:
                from stoker.io.sequential import GZIP, unpacked

                blocks = unpacked(
                    place.name, blocks_at(cursor, _CHUNK_BYTES), GZIP, 1 << 22, forgive=permissive
                )
                cursor = Cursor.of_blocks(place.name, blocks)
            cursor.seek(place.offset)
        yield cursor
