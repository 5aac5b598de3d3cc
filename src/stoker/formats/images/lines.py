"""What both kinds of map file share: lines of columns, labels, and the faults of single lines."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS

_BLOCK = 1 << 22


class Labels(NamedTuple):
    """Whether labels are read, and how many classes they may have."""

    wanted: bool
    classes: int | None


class Lines(NamedTuple):
    """The lines with data that start in one block of a file."""

    data: Bytes
    starts: Ints
    counts: Ints  # The columns in each.
    spans: Ints  # (3, 2, lines): where the first three columns start and end in `data`.
    numbers: Ints  # The line feeds in the block before each.
    breaks: Ints  # Where any line ends in the block.
    feeds: int  # The line feeds in the block.

    def column(self, which: int | Ints) -> Strings:
        """Return one column of each line. It is empty in lines that are too short."""
        starts, ends = self.spans[which, :, np.arange(len(self.counts))].T.copy()
        return Strings(self.data, starts, ends)


def block_starts(file: Files) -> range:
    return range(0, int(file.sizes[0]), _BLOCK)


def read_lines(file: Files, offset: int, head: int) -> Lines:
    """Return the lines of the block at `offset`. Only the first `head` bytes of a line are looked at."""
    from stoker.formats.images._kernels import find_columns

    data = file.read_range(0, offset, _BLOCK + head)
    controls = np.flatnonzero(data <= 13)
    breaks = controls[(data[controls] == 10) | (data[controls] == 13)]
    own = breaks[breaks < _BLOCK]
    starts = own + 1 if offset else np.append(0, own + 1)
    ends = np.minimum(np.append(breaks, len(data))[np.searchsorted(breaks, starts)], starts + head)
    starts, ends = starts[starts < ends], ends[starts < ends]
    counts, spans = np.empty_like(starts), np.zeros((3, 2, len(starts)), np.int64)
    find_columns(data, starts, ends, counts, spans)
    feeds, filled = own[data[own] == 10], counts > 0
    numbers = np.searchsorted(feeds, starts[filled])
    return Lines(data, starts[filled], counts[filled], spans[:, :, filled], numbers, own, len(feeds))


class Faults:
    """The records of a map file that cannot be read. The first fault of each is kept."""

    def __init__(self, file: str, lines: Ints) -> None:
        self.file, self.lines = file, lines
        self.found: dict[int, FormatError] = {}
        self.bad = np.zeros(len(lines), bool)
        if not len(lines):
            raise FormatError("the map file lists no images.", file=file)

    def add(self, mask: Array, problem: Callable[[int], str]) -> None:
        """Note `problem(record)` for the records in `mask`."""
        for record in np.flatnonzero(mask & ~self.bad)[:MOST_FAULTS].tolist():
            self.found[record] = FormatError(problem(record), file=self.file, line=self.lines[record])
        self.bad |= mask

    def labels(self, texts: Strings, options: Labels) -> Ints:
        """Return the class numbers that `texts` spell, with 0 for the faulty."""
        from stoker.formats.images._kernels import parse_labels

        labels = np.zeros(len(texts), np.int64)
        if options.wanted:
            parse_labels(texts.data, texts.starts, texts.ends, labels)
            limit = options.classes or np.iinfo(np.int64).max
            expected = f"from 0 to {limit - 1}" if options.classes else "from 0 up"
            bad = (labels < 0) | (labels >= limit)
            self.add(bad, lambda i: f"expected a class number {expected}, but found {texts[i][:40]!r}.")
            labels[bad] = 0
        return labels

    def result(self) -> dict[int, FormatError]:
        """Return the faults, or raise the first if they are too many to skip."""
        count = int(self.bad.sum())
        if count == len(self.bad) or count > MOST_FAULTS:
            error = self.found[min(self.found)]
            if count > 1:
                error.problem += f" ({count:,} of the {len(self.bad):,} lines cannot be read.)"
            raise error
        return dict(sorted(self.found.items()))
