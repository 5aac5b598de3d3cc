"""The numbers and file names in lists."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._numbers import parse_float
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import kernel

_SLASH, _DOT = b"/."


@kernel
def parse_numbers(text: Bytes, starts: Ints, ends: Ints, numbers: NDArray[np.float64]) -> None:
    """Parse each string as one number, or give NaN."""
    for i in range(len(starts)):
        value, after = parse_float(text, starts[i], ends[i])
        numbers[i] = value if starts[i] < after == ends[i] else np.nan


@kernel
def find_stems(text: Bytes, starts: Ints, ends: Ints, stem_starts: Ints, stem_ends: Ints) -> None:
    """Find each path's last name, without the ending that `os.path.splitext` would give."""
    for i in range(len(starts)):
        at, dot, ending = ends[i], ends[i], ends[i]
        while at > starts[i] and text[at - 1] != _SLASH:
            at -= 1
            if text[at] != _DOT:
                ending = dot
            elif dot == ends[i]:
                dot = at
        stem_starts[i], stem_ends[i] = at, ending
