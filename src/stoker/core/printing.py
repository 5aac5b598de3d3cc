"""Frames as text."""

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array
from stoker.core.sparse import SparseRows
from stoker.core.strings import Strings, encode

_VALUE_BYTES = 18  # " -1.23456789e-45", and room for `print_float`.
_INDEX_BYTES = 11


def print_rows(
    frames: Array | SparseRows, *, glue: str = ":", ending: str = "", exact: bool = True
) -> Strings:
    """Return each frame as text: a space before each value, or each index, `glue` and value; then `ending`.

    The strings lie end to end in their `data`. `exact` text reads back to the same float32 values. Otherwise
    values are printed as by `%.7g`, as Kaldi does.

    >>> print_rows(np.array([[1, 0.5], [-2, 1 / 3]], np.float32), ending=";")
    [' 1 0.5;', ' -2 3.33333343e-1;']
    """
    from stoker.core._printing_kernels import fill_rows

    if isinstance(frames, SparseRows):
        values, indices = frames.values, np.array(frames.indices, np.int32)
        bounds = np.array(frames.indptr, np.int64)
    else:
        values, indices = frames.reshape(-1), np.zeros(0, np.int32)
        bounds = np.arange(len(frames) + 1) * frames.shape[1]
    out = memory.empty(
        (len(values) * _VALUE_BYTES + len(indices) * _INDEX_BYTES + len(bounds) * len(ending),)
    )
    with np.errstate(invalid="ignore"):
        fill_rows(values.astype(np.float64), indices, ord(glue), encode(ending), exact, bounds, out)
    return Strings.packed(out[: bounds[-1]], bounds)
