"""The terms in which CTF's kernels and the code around them speak to each other."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, offsets_of
from stoker.core.strings import Strings
from stoker.formats.cntk_streams import MOST_DIM as MOST_DIM
from stoker.io.files import Files

MARGIN = 128  # The spare bytes that kernels may look at, on either side of the text.

# What the text before a line's first bar is: an id; any id, to be ignored; at most a number, to be ignored.
IDS, SKIPPED_IDS, NO_IDS = range(3)
UNKNOWN, DENSE, SPARSE = range(3)
FINE, STRAY_TEXT, NO_NAME, BAD_NUMBER, BAD_PAIR, TOO_MANY, BAD_INDEX = range(7)


class KnownField(NamedTuple):
    """What is known of a field before a scan."""

    kind: int = UNKNOWN
    dim: int = MOST_DIM


def _integers(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names], align=True)


FIELD = _integers(
    "name_start",
    "name_end",
    "kind",
    "dim",  # Or MOST_DIM if it is not known.
    # A scan adds to the rest.
    "dense",  # How many samples look dense,
    "sparse",  # and how many sparse.
    "narrowest",  # The fewest and most values in a dense sample.
    "widest",
    "top",  # The highest sparse index.
    "one_hot",  # 1 until a sample is not a single 1.
)

# Lines in a row that belong to one sequence. `line` counts from where the scan began.
RUN = _integers("start", "line", "id_start", "id_end", "lines", "errors")

# The first error of a scan.
FAULT = _integers("problem", "position", "line", "field")


def read_padded(files: Files, file: Ints, offsets: Ints, sizes: Ints) -> tuple[Bytes, Ints]:
    """Return what `Files.read` does, but with a margin before and after the text."""
    at = offsets_of(sizes) + MARGIN
    text = memory.empty((int(at[-1]) + MARGIN,))
    files.read_into(file, offsets, sizes, text, at)
    return text, at


def pack_fields(known: Mapping[str, KnownField]) -> tuple[Bytes, Array]:
    """Return the names end to end, and a `FIELD` for each."""
    spelt, fields = Strings.of(known), np.zeros(len(known), FIELD)
    fields["name_start"], fields["name_end"] = spelt.starts, spelt.ends
    fields["kind"], fields["dim"] = np.array(list(known.values()), np.int64).reshape(-1, 2).T
    fields["narrowest"], fields["top"], fields["one_hot"] = MOST_DIM, -1, 1
    return np.pad(spelt.data, (0, MARGIN)), fields
