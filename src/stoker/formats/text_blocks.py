"""Scanning large text files in blocks of whole lines, on all threads: CTF, MLF and image map files."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.io.files import Files
from stoker.io.scans import Advance, map_scans

T = TypeVar("T")

MOST_LINE_BYTES = 1 << 28

_SEARCH_BYTES = 1 << 14
_LONGEST_ENDING = 256


class TextBlock(NamedTuple):
    """A range of bytes, cut anywhere."""

    file: int
    start: int
    stop: int

    def aligned(self, files: Files, ending: re.Pattern[bytes]) -> tuple[int, int]:
        """Return the bounds moved on to just after an `ending`, as the neighbours move theirs."""
        size = int(files.sizes[self.file])
        start = self._after(files, ending, self.start, self.stop) if self.start else 0
        if start is None:  # The block lies inside one line.
            return self.start, self.start
        stop = self._after(files, ending, self.stop, min(self.stop + MOST_LINE_BYTES, size))
        if stop is None and self.stop + MOST_LINE_BYTES < size:
            problem = f"this line or record is longer than the limit of {MOST_LINE_BYTES >> 20} MiB."
            raise FormatError(problem, file=files.paths[self.file], byte=self.stop)
        return start, stop or size

    def _after(self, files: Files, ending: re.Pattern[bytes], at: int, limit: int) -> int | None:
        """Return the end of the first `ending` that starts from `at` and before `limit`."""
        step = _SEARCH_BYTES
        while at < limit:
            step = min(step, limit - at)
            found = ending.search(files.read_range(self.file, at, step + _LONGEST_ENDING).data)
            if found and found.start() < step:
                return at + found.end()
            at, step = at + step, 2 * step
        return None


def scan_blocks(scan: Callable[[TextBlock], T], files: Files, count: int, block_bytes: int) -> list[T]:
    """Return `scan` of each block of the first `count` files. It must pickle, for an executor."""
    sizes = files.sizes[:count].tolist()
    blocks = [
        TextBlock(file, start, min(start + block_bytes, size))
        for file, size in enumerate(sizes)
        for start in range(0, max(size, 1), block_bytes)
    ]
    with progress(f"Indexing {files.paths[0]}", sum(sizes)) as advance:
        return list(map_scans(partial(_scan_block, scan), blocks, files, advance))


def _scan_block(scan: Callable[[TextBlock], T], block: TextBlock, advance: Advance) -> T:
    result = scan(block)
    advance(block.stop - block.start)
    return result
