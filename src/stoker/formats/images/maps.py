"""Map files. A line is `[key] path label` or `[key] label base64`, with tabs between the columns."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.pixels import MOST_BYTES
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.formats.images import zips
from stoker.formats.images.lines import Faults, Labels, Lines, block_starts, read_lines
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.lines import refuse_wide_text

_LONGEST_PATH_LINE = 8192
_LONGEST_KEY_AND_LABEL = 1024
_BASE64_LINE = re.compile(rb"\t *[A-Za-z0-9+/]{32}[A-Za-z0-9+/=]*+[ \t]*+(?:[\r\n]|\Z)")


class _Scan(NamedTuple):
    """The lines with data of a whole file."""

    counts: Ints  # The columns in each.
    numbers: Ints
    columns: list[Strings]  # What `keep` chose.
    starts: Ints  # In the file: where the line starts, where its last column does, and where it ends.
    last_starts: Ints
    ends: Ints


def _scan(file: Files, head: int, keep: Callable[[Lines], list[Strings]]) -> _Scan:
    def block(offset: int) -> tuple[_Scan, int]:
        lines = read_lines(file, offset, head)
        columns = [column.compact() for column in keep(lines)]  # So that the block can go.
        last = lines.column(np.minimum(lines.counts, 3) - 1).starts
        advance(1)
        places = (lines.starts + offset, last + offset, lines.breaks + offset)
        return _Scan(lines.counts, lines.numbers, columns, *places), lines.feeds

    refuse_wide_text(file.read_range(0, 0, 64), file.paths[0])
    offsets = block_starts(file) or range(1)
    with progress(f"Indexing {file.paths[0]}", len(offsets)) as advance:
        scans, feeds = zip(*map_threads(block, offsets), strict=True)
    counts, numbers, columns, line_starts, last_starts, breaks = zip(*scans, strict=True)
    firsts = offsets_of(np.array(feeds))[:-1] + 1
    starts, ends = np.concatenate(line_starts), np.concatenate([*breaks, file.sizes[:1]])
    return _Scan(
        np.concatenate(counts),
        np.concatenate([part + first for part, first in zip(numbers, firsts, strict=True)]),
        [Strings.concat(parts) for parts in zip(*columns, strict=True)],
        starts,
        np.concatenate(last_starts),
        ends[np.searchsorted(ends, starts)],
    )


def _ids(keys: Strings, keyed: Array) -> Strings:
    """Return the key of each line that has one, and the number of any other."""
    numbers = np.arange(len(keys))
    return Strings.concat([Strings.numbers(numbers), keys]).take(numbers + keyed * len(keys))


def _wrong_columns(expected: str, count: int) -> str:
    found = "no tab" if count == 1 else f"{count} columns"
    return f"expected {expected}, with tabs between them, but found {found}."


def holds_base64(file: Files) -> bool:
    """Tell whether one of a map file's first lines ends in base64."""
    return bool(_BASE64_LINE.search(file.read_range(0, 0, 4096).tobytes()))


def index_base64(file: Files, options: Labels) -> Index:
    def keep(lines: Lines) -> list[Strings]:
        return [lines.column(0), lines.column(np.clip(lines.counts, 2, 3) - 2)]

    scan = _scan(file, _LONGEST_KEY_AND_LABEL, keep)
    counts, faults = scan.counts, Faults(file.paths[0], scan.numbers)
    # One line decides for all, or a key would pass for the label that its line has lost.
    columns = int(counts[np.argmax((counts == 2) | (counts == 3))].clip(2, 3))
    expected = "a key, a label and an image" if columns == 3 else "a label and an image"
    faults.add(counts != columns, lambda i: _wrong_columns(expected, counts[i]))
    keys, texts = scan.columns
    sizes = scan.ends - scan.last_starts
    arrays: dict[str, Array] = {
        "labels": faults.labels(texts, options),
        "file": np.zeros(len(counts), np.int32),
        "offsets": scan.last_starts,
        "sizes": sizes,
        "lines": scan.numbers,
    }
    faults.add(sizes > MOST_BYTES, lambda i: _too_large(sizes[i]))
    return Index(_ids(keys, (counts == 3) & (columns == 3)), file, arrays, faults=faults.result())


def _too_large(size: int) -> str:
    return f"the image has {size:,} bytes, more than the limit of {MOST_BYTES:,}."


def index_paths(file: Files, options: Labels) -> Index:
    def keep(lines: Lines) -> list[Strings]:
        keyed = (lines.counts >= 3).astype(np.int64)
        return [lines.column(0), lines.column(keyed), lines.column(keyed + 1)]

    scan = _scan(file, _LONGEST_PATH_LINE, keep)
    counts, faults = scan.counts, Faults(file.paths[0], scan.numbers)
    keys, paths, texts = scan.columns
    too_long = scan.ends - scan.starts > _LONGEST_PATH_LINE
    faults.add(too_long, lambda i: f"the line is longer than the limit of {_LONGEST_PATH_LINE:,} bytes.")
    wrong = (counts > 3) | (counts < 1 + options.wanted)
    faults.add(wrong, lambda i: _wrong_columns("[a key,] a path and a label", counts[i]))
    labels = faults.labels(texts, options)

    folder = os.path.dirname(file.paths[0]) or "."
    names = [folder + path[3:] if path.startswith("...") else path for path in paths]
    members = zips.split_members(names)
    distinct, number = Strings.of(names).unique()
    files = Files.open(distinct)
    sizes = files.sizes[number]
    faults.add(sizes < 0, lambda i: str(files.fault(int(number[i]), 0, 0)))
    arrays: dict[str, Array] = {
        "labels": labels,
        "file": number.astype(np.int32),
        "offsets": np.zeros_like(sizes),
        "sizes": sizes,
    }
    if members:
        arrays |= zips.locate(files, number, members, faults)
    sizes = arrays["sizes"]
    faults.add(sizes > MOST_BYTES, lambda i: _too_large(sizes[i]))
    sizes[faults.bad] = 0
    return Index(_ids(keys, counts == 3), files, arrays, faults=faults.result())
