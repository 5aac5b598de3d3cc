"""Reading one of `Files` from front to back, plain or gzipped."""

import zlib
from collections.abc import Iterator

from stoker.core.errors import FormatError
from stoker.core.files import Files

BLOCK_BYTES = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


def blocks_of_file(files: Files, file: int, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    for offset in range(0, int(files.sizes[file]), size):
        yield files.read_range(file, offset, size).tobytes()


def inflated(files: Files, file: int) -> Iterator[bytes]:
    """Yield the content of a gzip file, or of several joined by `cat`."""
    inflater, started = zlib.decompressobj(_GZIP), False
    try:
        for block in blocks_of_file(files, file, BLOCK_BYTES // 4):
            while block:
                if inflater.eof:
                    inflater = zlib.decompressobj(_GZIP)
                started = True
                yield inflater.decompress(block, 4 * BLOCK_BYTES)
                block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise FormatError(
            f"this is not a sound gzip file ({error}). Copy or write it again.", file=files.paths[file]
        ) from None
    if not (started and inflater.eof):
        raise FormatError("the gzip data is cut short. Copy or write it again.", file=files.paths[file])
