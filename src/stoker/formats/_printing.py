"""Printing frames as text that reads back to the same float32 values."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._numbers import parse_float
from stoker.core._printing import print_float, print_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel

VALUE_BYTES = 18  # " -1.23456789e-45", and room for `print_float`.
INDEX_BYTES = 11


@inline
def _print_exactly(out: Bytes, at: int, value: float) -> int:
    if abs(value) < 2.0**32 and value == np.floor(value) and (value != 0 or not np.signbit(value)):
        return print_int(out, at, int(value))
    end = print_float(out, at, value)
    if not np.isfinite(value) or np.float32(parse_float(out, at, end)[0]) == value:
        return end
    out[at] = 45
    at += value < 0
    exponent = int(np.floor(np.log10(abs(value))))
    end = print_int(
        out, at + 1, int(abs(value) * 10.0 ** (8 - exponent) + 0.5)
    )  # Nine digits are always enough.
    exponent += end - at - 10
    out[at], out[at + 1] = out[at + 1], 46
    out[end] = 101
    return print_int(out, end + 1, exponent) if exponent else end


@kernel
def print_rows(
    values: NDArray[np.float64], indices: NDArray[np.int32], glue: int, rows: Ints, out: Bytes
) -> None:
    """Print " value" or, with indices, " index<glue>value". `rows` turns from bounds of values into those of bytes."""
    at, first = 0, rows[0]
    for row in range(1, len(rows)):
        for i in range(first, rows[row]):
            out[at] = 32
            if len(indices):
                at = print_int(out, at + 1, int(np.int64(indices[i])))
                out[at] = glue
            at = _print_exactly(out, at + 1, values[i])
        first, rows[row] = rows[row], at
