"""List files, such as an scp, as people really save them."""

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.core.strings import Strings


def refuse_wide_text(data: Bytes, file: str) -> None:
    """Raise if a file that should be text starts as UTF-16, UTF-32 or binary data does."""
    if data[:2].tobytes() in (b"\xff\xfe", b"\xfe\xff") or not data[:64].all():
        problem = "expected text, but this is UTF-16 or binary. Check the path, or save the file as UTF-8."
        raise FormatError(problem, file=file)


def split_lines(data: Bytes, file: str) -> Strings:
    """Return the lines of a text file, without blank lines, outer blanks or byte order marks."""
    from stoker.core._string_kernels import find_lines

    refuse_wide_text(data, file)
    none = np.empty(0, np.int64)
    starts, ends = np.empty((2, find_lines(data, none, none)), np.int64)
    find_lines(data, starts, ends)
    return Strings(data, starts, ends)


def line_number(data: Bytes, position: int) -> int:
    """Return the line, from 1, that holds the byte at `position`. It counts from the start: for errors only."""
    step = 1 << 24
    blocks = (data[at : min(at + step, position)] for at in range(0, position, step))
    return 1 + sum(int(np.count_nonzero(block == 10)) for block in blocks)
