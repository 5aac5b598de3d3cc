"""Checking that an scp's entries are whole records. Labels have no token that would show it."""

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.formats.kaldi.tables import codes as c
from stoker.io.files import Files

_KEY_BYTES = 64  # Enough to see past a number that stands where the key should.


def misplaced(files: Files, file: Ints, offsets: Ints, found: Ints, kind: int) -> dict[int, FormatError]:
    """Return an error for each text record that follows no key, and each binary one that goes on too far."""
    from stoker.formats.kaldi.tables._kernels import follow_keys

    if kind <= c.VECTOR:
        return {}
    problems = {}
    if len(text := np.flatnonzero(found[:, c.FORM] == c.PRINTED)):
        sizes, keyed = np.minimum(offsets[text], _KEY_BYTES), np.empty(len(text), np.bool_)
        follow_keys(*files.read(file[text], offsets[text] - sizes, sizes), keyed)
        problem = "the list points into the middle of a line. Write the list and its archive again."
        problems.update(dict.fromkeys(text[~keyed].tolist(), problem))
    ends = offsets + found[:, c.END]
    binary = (found[:, c.FORM] > 0) & (found[:, c.FORM] != c.PRINTED)
    if len(inner := np.flatnonzero(binary & (ends < files.sizes[file]))):
        following, _ = files.read(file[inner], ends[inner], np.ones(len(inner), np.int64))
        problem = "more numbers follow where this record should end. Check kind=, or write it again."
        problems.update(dict.fromkeys(inner[following == 4].tolist(), problem))
    return {i: FormatError(text, file=files.paths[file[i]], byte=offsets[i]) for i, text in problems.items()}
