"""Text files and line lists, such as an scp, as people really save them.

A UTF-8 byte order mark is dropped, on any line, since `cat` joins files that start with one. UTF-16 is
refused. Lines end with LF, CRLF or CR. Only `split_lines` and `line_number` load NumPy.
"""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from stoker.core.errors import FormatError

if TYPE_CHECKING:
    from stoker.core.arrays import Bytes
    from stoker.core.strings import Strings

MARK = b"\xef\xbb\xbf"
MOST_LINE_BYTES = 1 << 26

_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff")


def mark_size(head: "bytes | bytearray | Bytes", file: str | None) -> int:
    """Return the size of the byte order mark that a file starts with, or 0. The file may be binary."""
    head = bytes(head[: len(MARK)])
    if head.startswith(_WIDE_MARKS):
        raise FormatError("this is UTF-16; save it as UTF-8.", file=file)
    return len(MARK) if head == MARK else 0


def refuse_wide_text(head: "bytes | bytearray | Bytes", file: str | None) -> None:
    """Raise if a file that should be text starts as UTF-16, UTF-32 or binary data does."""
    head = bytes(head[:64])
    if head.startswith(_WIDE_MARKS) or b"\0" in head:
        problem = "expected text, but this is UTF-16 or binary. Check the path, or save the file as UTF-8."
        raise FormatError(problem, file=file)


def decode_text(data: bytes, file: str | None, errors: str = "surrogateescape") -> str:
    r"""Return the content of a text file, with every line end as LF.

    >>> decode_text(b"\xef\xbb\xbfa\r\nb", "list")
    'a\nb'
    """
    refuse_wide_text(data, file)
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read().replace("\n\ufeff", "\n")


def read_text(path: str | os.PathLike[str], most_bytes: int = -1) -> str:
    """Return `decode_text` of a local file, or of its first bytes. It raises `OSError` as `open` does."""
    with open(path, "rb") as file:
        return decode_text(file.read(most_bytes), os.fspath(path))


def line_blocks(blocks: Iterable[bytes], file: str | None) -> Iterator[tuple[int, bytes]]:
    r"""Yield runs of whole lines, each with the number of its first line, from blocks that are cut anywhere.

    Every line ends as LF. Blank lines stay, so that lines can be counted. A line of over `MOST_LINE_BYTES` is
    refused once a block ends inside it.

    >>> list(line_blocks([b"a\r\n\r\nb", b"c"], "list"))
    [(1, b'a\n\n'), (3, b'bc\n')]
    """
    number, rest, rest_bytes, after_return = 1, list[bytes](), 0, False
    for block in itertools.chain(filter(None, blocks), [b""]):
        ended = not block
        if after_return:
            block = block.removeprefix(b"\n")
        if after_return := b"\r" in block:
            after_return, block = block.endswith(b"\r"), block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if number == 1 and rest_bytes < 64:
            refuse_wide_text(b"".join([*rest, block[:64]]), file)
        if ended and rest_bytes:
            block = b"\n"
        if end := block.rfind(b"\n") + 1:
            lines, rest, rest_bytes = b"".join([*rest, memoryview(block)[:end]]), [], 0
            if MARK[0] in lines:  # One byte is found much faster than three.
                lines = lines.removeprefix(MARK).replace(b"\n" + MARK, b"\n")
            yield number, lines
            number += len(lines) - len(lines.replace(b"\n", b""))  # `count` is 5 times slower on manifests.
        rest.append(block[end:])
        if (rest_bytes := rest_bytes + len(rest[-1])) > MOST_LINE_BYTES:
            raise FormatError(f"a line must have at most {MOST_LINE_BYTES:,} bytes.", file=file, line=number)


def numbered_lines(blocks: Iterable[bytes], file: str | None) -> Iterator[tuple[int, bytes]]:
    r"""Yield each line that is not blank, without its outer blanks, and its number from 1.

    >>> list(numbered_lines([b" a 1\r\n\r\nb"], "list"))
    [(1, b'a 1'), (3, b'b')]
    """
    for first, lines in line_blocks(blocks, file):
        for number, line in enumerate(lines.split(b"\n"), first):
            if line := line.strip():
                yield number, line


def split_lines(data: "Bytes", file: str) -> "Strings":
    """Return the lines that `numbered_lines` gives, for a whole list at once and as views of `data`."""
    import numpy as np

    from stoker.core.strings import Strings
    from stoker.io._line_kernels import find_lines

    refuse_wide_text(data, file)
    none = np.empty(0, np.int64)
    starts, ends = np.empty((2, find_lines(data, none, none)), np.int64)
    find_lines(data, starts, ends)
    return Strings(data, starts, ends)


def line_number(data: "Bytes", position: int) -> int:
    """Return the line, from 1, that holds the byte at `position`. It counts from the start: for errors only."""
    import numpy as np

    step = 1 << 24
    blocks = (data[at : min(at + step, position)] for at in range(0, position, step))
    return 1 + sum(int(np.count_nonzero(block == 10)) for block in blocks)
