"""Map files. A line is `[key] path label` or `[key] label base64`, with tabs between the columns."""

import os
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.pixels import MOST_BYTES
from stoker.core.strings import Strings
from stoker.formats.images import zips
from stoker.formats.text_blocks import TextBlock, scan_blocks
from stoker.io.files import Files
from stoker.io.index import Index, Portable
from stoker.io.lines import split_lines

BLOCK_BYTES = 1 << 22

_LONGEST_PATH_LINE = 8192
_LONGEST_KEY_AND_LABEL = 1024
_LINE_END = re.compile(rb"[\r\n]")
_BASE64_LINE = re.compile(rb"\t *[A-Za-z0-9+/]{32}[A-Za-z0-9+/=]*+[ \t]*+(?:[\r\n]|\Z)")


def _scan(file: Files, base64: bool, block: TextBlock) -> tuple[int, Strings, Ints]:
    """Return a block's line ends, and for each line three cells and the rows that `_MapLines` names."""
    from stoker.formats.images._kernels import find_columns

    start, stop = block.aligned(file, _LINE_END)
    text = file.read_range(0, start, stop - start)
    lines, newlines = split_lines(text, file.paths[0]), np.flatnonzero(text == 10)
    counts, (starts, ends) = np.empty(len(lines), np.int64), np.zeros((2, 3 * len(lines)), np.int64)
    head = _LONGEST_KEY_AND_LABEL if base64 else _LONGEST_PATH_LINE
    find_columns(text, lines.starts, np.minimum(lines.ends, lines.starts + head), counts, starts, ends)
    last = 3 * np.arange(len(lines)) + np.minimum(counts, 3) - 1
    if base64:
        ends[last] = starts[last]  # The image stays in the file.
    places = (place + start for place in (lines.starts, starts[last], lines.ends))
    rows = np.array([np.searchsorted(newlines, lines.starts), counts, *places])
    return len(newlines), Strings(text, starts, ends).compact(), rows


class _MapLines:
    """The lines with data: the number of each, its columns, where it and its last column start, and its end."""

    def __init__(self, file: Files, *, base64: bool) -> None:
        blocks = scan_blocks(partial(_scan, file, base64), file, 1, BLOCK_BYTES)
        newlines, cells, rows = zip(*blocks, strict=True)
        self._name, self._cells = file.paths[0], Strings.concat(cells)
        self.numbers, self.counts, self.starts, self.last_starts, self.ends = np.hstack(rows)
        self.numbers += np.repeat(offsets_of(np.array(newlines))[:-1] + 1, [block.shape[1] for block in rows])
        self.records = np.arange(len(self.counts))
        if not len(self.records):
            raise FormatError("the map file lists no images.", file=self._name)
        self.faults = Faults(len(self.records))

    def column(self, which: int | Array) -> Strings:
        """Return one column of each line. It is empty in lines that are too short."""
        return self._cells.take(3 * self.records + which)

    def refuse(self, mask: Array, problem: Callable[[int], str]) -> None:
        self.faults.add(
            np.flatnonzero(mask), lambda i: FormatError(problem(i), file=self._name, line=self.numbers[i])
        )

    def refuse_columns(self, mask: Array, expected: str) -> None:
        def problem(record: int) -> str:
            found = "no tab" if self.counts[record] == 1 else f"{self.counts[record]} columns"
            return f"expected {expected}, with tabs between them, but found {found}."

        self.refuse(mask, problem)

    def labels(self, column: int | Array, classes: int | None) -> Ints:
        """Return the class numbers that a column spells, with 0 for the faulty."""
        from stoker.formats.images._kernels import parse_labels

        texts, labels = self.column(column), np.empty_like(self.records)
        parse_labels(texts.data, texts.starts, texts.ends, labels)
        expected = f"from 0 to {classes - 1}" if classes else "from 0 up"
        bad = (labels < 0) | (labels >= (classes or np.inf))
        self.refuse(bad, lambda i: f"expected a class number {expected}, but found {texts[i][:40]!r}.")
        return np.where(bad, 0, labels)

    def index(self, keyed: Array, files: Files, arrays: dict[str, Array]) -> Index:
        """Return the index. A line that is not `keyed` has its position as its id."""
        sizes = arrays["sizes"]
        too_large = f"the image has {{:,}} bytes, more than the limit of {MOST_BYTES:,}."
        self.refuse(sizes > MOST_BYTES, lambda i: too_large.format(sizes[i]))
        sizes[list(self.faults)] = 0
        ids = Strings.concat([Strings.numbers(self.records), self.column(0)])
        return Index(ids.take(self.records + keyed * len(sizes)), files, arrays, faults=self.faults.checked())


def holds_base64(file: Files) -> bool:
    """Tell whether one of a map file's first lines ends in base64."""
    return bool(_BASE64_LINE.search(file.read_range(0, 0, 4096).tobytes()))


def index_base64(file: Files, labels: bool, classes: int | None) -> Index:
    lines = _MapLines(file, base64=True)
    counts = lines.counts
    # One line decides for all, or a key would pass for the label that its line has lost.
    keyed = bool(counts[np.argmax((counts == 2) | (counts == 3))] >= 3)
    lines.refuse_columns(counts != 2 + keyed, "a key, " * keyed + "a label and an image")
    arrays: dict[str, Array] = {
        "file": np.zeros(len(counts), np.int32),
        "offsets": lines.last_starts,
        "sizes": lines.ends - lines.last_starts,
        "lines": lines.numbers,
        "starts": lines.starts,
    }
    if labels:
        arrays["labels"] = lines.labels(keyed, classes)
    return lines.index((counts == 3) & keyed, file, arrays)


def portable_base64(labels: bool) -> Portable:
    def check(index: Index) -> None:
        index.require("sizes", np.int64, (len(index.ids),), 0, index.require_places())
        for name in ["lines", "starts", *["labels"] * labels]:
            index.require(name, np.int64, (len(index.ids),), 0)

    return Portable("base64", 1, check, lambda index: (index.arrays["file"], index.arrays["starts"]))


def index_paths(file: Files, labels: bool, classes: int | None) -> Index:
    lines = _MapLines(file, base64=False)
    counts, keyed = lines.counts, lines.counts >= 3
    too_long = f"the line is longer than the limit of {_LONGEST_PATH_LINE:,} bytes."
    lines.refuse(lines.ends - lines.starts > _LONGEST_PATH_LINE, lambda i: too_long)
    lines.refuse_columns((counts > 3) | (counts < 1 + labels), "[a key,] a path and a label")
    arrays: dict[str, Array] = {"labels": lines.labels(keyed + 1, classes)} if labels else {}

    folder = os.path.dirname(file.paths[0]) or "."
    names = [folder + path[3:] if path.startswith("...") else path for path in lines.column(keyed)]
    members = zips.split_members(names)
    distinct, number = Strings.of(names).unique()
    files = Files.open(distinct)
    sizes = files.sizes[number]
    lines.refuse(sizes < 0, lambda i: str(files.fault(int(number[i]), 0, 0)))
    arrays |= {"file": number.astype(np.int32), "offsets": np.zeros_like(sizes), "sizes": sizes}
    if members := {record: member for record, member in members.items() if record not in lines.faults}:
        arrays["packing"], problems = zips.locate(files, members, number, arrays["offsets"], sizes)
        lines.refuse(np.isin(lines.records, list(problems)), problems.__getitem__)
    return lines.index(counts == 3, files, arrays)
