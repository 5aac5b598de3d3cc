"""Printing rows of numbers."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._printing import print_float, print_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

_REACH = 60
_POWERS = np.array([float(f"1e{n}") for n in range(-_REACH, _REACH + 1)])


@inline
def _print_exactly(out: Bytes, at: int, value: float) -> int:
    if abs(value) < 2.0**32 and value == np.floor(value) and (value != 0 or not np.signbit(value)):
        return print_int(out, at, int(value))
    size = abs(value)
    if not 0 < size < np.inf:
        return print_float(out, at, value)
    exponent = ((int(np.float64(size).view(np.int64)) >> 52) - 1023) * 78913 >> 18  # Times log10(2).
    exponent += int(size >= _POWERS[np.uint64(_REACH + exponent + 1)])
    seven = (
        np.rint(size * _POWERS[np.uint64(_REACH + 6 - exponent)]) * _POWERS[np.uint64(_REACH + exponent - 6)]
    )
    # The margin covers the rounding errors above, and those of any reader.
    if np.float32(seven * (1 - 1e-12)) == size == np.float32(seven * (1 + 1e-12)):
        return print_float(out, at, seven if value > 0 else -seven)
    out[at] = 45
    at += value < 0
    end = print_int(
        out, at + 1, int(size * _POWERS[np.uint64(_REACH + 8 - exponent)] + 0.5)
    )  # Always enough.
    exponent += end - at - 10
    whole = exponent + 1 if 0 <= exponent < 8 else 1  # The digits before the point.
    for i in range(at, at + whole):
        out[np.uint64(i)] = out[np.uint64(i + 1)]
    out[at + whole], out[end] = 46, 101
    return end if whole == exponent + 1 else print_int(out, end + 1, exponent)


@kernel
def fill_rows(
    values: NDArray[np.float64],
    indices: NDArray[np.int32],
    glue: int,
    ending: Bytes,
    exact: bool,
    bounds: Ints,
    out: Bytes,
) -> None:
    """Print each row. `bounds` turns from those of the values into those of the bytes."""
    at, first = 0, bounds[0]
    for row in range(1, len(bounds)):
        for i in range(first, bounds[row]):
            out[np.uint64(at)] = 32
            if len(indices):
                at = print_int(out, at + 1, int(np.int64(indices[i])))
                out[at] = glue
            value = values[np.uint64(i)]
            at = _print_exactly(out, at + 1, value) if exact else print_float(out, at + 1, value)
        for letter in ending:
            out[at] = letter
            at += 1
        first, bounds[row] = bounds[row], at
