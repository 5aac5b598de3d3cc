"""Reading from front to back: files, pipes, and compressed data in either.

ISA-L inflates 1.4 (float features) to 1.9 (text) times as fast as zlib.
"""

import bz2
import itertools
import logging
import lzma
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from isal import isal_zlib

from stoker.core.errors import FormatError
from stoker.io.files import Files

log = logging.getLogger("stoker")

Unpacker = Callable[[], Any]  # Makes a decompressor like those of the standard library.

BLOCK_BYTES = 1 << 20
MAGIC_BYTES = 10  # Enough for `unpacker_for`.
GZIP: Unpacker = partial(isal_zlib.decompressobj, 16 + isal_zlib.MAX_WBITS)

_UNPACKERS: dict[bytes, Unpacker] = {
    rb"\x1f\x8b\x08": GZIP,
    rb"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=1 << 31),
    rb"BZh\d1AY&SY": bz2.BZ2Decompressor,
}


def is_single_use(name: str) -> bool:
    """Tell whether this is standard input (`-`), a named pipe or a device."""
    return name == "-" or (os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)))


def blocks_of_file(files: Files, file: int, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    for offset in range(0, int(files.sizes[file]), size):
        yield files.read_range(file, offset, size).tobytes()


def blocks_of_pipe(pipe: BinaryIO, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Yield the rest of a buffered pipe, in blocks that do not depend on timing."""
    while block := pipe.read(size):
        yield block


def unpacker_for(start: bytes) -> Unpacker | None:
    """Return what unpacks data that starts with these bytes, if it is compressed."""
    return next((unpacker for magic, unpacker in _UNPACKERS.items() if re.match(magic, start)), None)


def content_of(name: str, blocks: Iterator[bytes], size: int, *, forgive: bool = False) -> Iterator[bytes]:
    """Yield blocks as they are or, if they start as compressed data does, `unpacked`."""
    first = next(blocks, b"")
    whole, new = itertools.chain([first], blocks), unpacker_for(first)
    yield from unpacked(name, whole, new, size, forgive=forgive) if new else whole


def unpacked(
    name: str, blocks: Iterator[bytes], new: Unpacker, size: int, *, forgive: bool = False
) -> Iterator[bytes]:
    """Yield the content of compressed data, or of several joined by `cat`, at most `size` bytes at a time.

    With `forgive`, damage ends the content with a warning.
    """
    unpacker, problem = new(), None
    try:
        for block in blocks:
            full = False
            while full or (block := block.lstrip(b"\0") if unpacker.eof else block):
                unpacker = new() if unpacker.eof else unpacker
                yield (data := unpacker.decompress(block, size))
                full = len(data) == size and not unpacker.eof
                block = unpacker.unused_data if unpacker.eof else getattr(unpacker, "unconsumed_tail", b"")
    except (OSError, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
        problem = f"damaged ({error})"
    if problem or not unpacker.eof:
        fault = FormatError(f"the compressed data is {problem or 'cut short'}. Copy it again.", file=name)
        if not forgive:
            raise fault
        log.warning("%s", fault)
