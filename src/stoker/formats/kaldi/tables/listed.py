"""Indexing the objects that scps point to, by their headers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar, cast

import numpy as np

from stoker.core.arrays import Bytes, Ints, first_true, runs
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import default_threads, map_on_threads
from stoker.formats.kaldi.grammar import range_fits
from stoker.formats.kaldi.inputs import blocks_from
from stoker.formats.kaldi.script import ScriptBlock, commands_among
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.archive import Entries, entries_of, kind_in_file, table_index
from stoker.formats.kaldi.tables.scanner import describe, measure_objects
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.scans import map_scans

R = TypeVar("R")

_HEADER_BYTES = 32
_READ_BYTES = 1 << 23
_BYTES_PER_READ = 1 << 10  # What a system call costs, in bytes.
_GROUPS_AT_ONCE = 8
_KEY_BYTES = 64  # Enough to see past a number that stands where the key should.


def index_listed(paths: Strings, blocks: list[ScriptBlock], kind: int | None, *, permissive: bool) -> Index:
    """Return the index of the objects that scps point to. Those that cannot be read are its faults."""
    files = Files.open(paths).spooling({file: blocks_from(paths[file]) for file in commands_among(paths)})
    kind = _kind_of_first(files, blocks) if kind is None else kind
    ranged = any(block.ranges is not None for block in blocks)
    ids = Strings.concat([block.ids for block in blocks])
    measured, faults = [], Faults(ids, lenient=permissive)
    with progress("Indexing", len(ids)) as advance:
        first, measure = 0, partial(_measure, files, kind, ranged=ranged)
        for entries, errors in map_scans(measure, blocks, files, advance, here=_in_turn):
            faults.merge(errors, first)
            entries["forms"][list(errors)] = 0
            measured.append(entries)
            first += len(entries["rows"])
    return table_index(ids, files, measured, kind, faults.checked())


def _kind_of_first(files: Files, blocks: list[ScriptBlock]) -> int:
    for block in blocks:
        if (i := first_true(block.offsets < files.sizes[block.file])) is not None:
            return kind_in_file(files, int(block.file[i]), int(block.offsets[i]), keyed=False)
    return c.MATRIX


def _in_turn(measure: Callable[[ScriptBlock], R], blocks: Sequence[ScriptBlock]) -> Iterator[R]:
    """Measure one block at a time, as that uses all threads, and let go of each."""
    while blocks:
        yield measure(cast(list[ScriptBlock], blocks).pop(0))


def _measure(
    files: Files, kind: int, lines: ScriptBlock, advance: Callable[[int], None], *, ranged: bool
) -> tuple[Entries, dict[int, FormatError]]:
    left = files.sizes[lines.file] - lines.offsets
    found, faults = np.zeros((len(left), c.FIELDS), np.int64), {}
    explained: dict[int, FormatError] = {}
    for i in np.flatnonzero(left <= 0).tolist():
        file, offset = int(lines.file[i]), int(lines.offsets[i])
        if files.sizes[file] >= 0:
            problem = f"the list points past the file's {files.sizes[file]} bytes. The file looks cut short."
            faults[i] = FormatError(problem, file=files.paths[file], byte=offset)
        else:
            faults[i] = explained[file] = explained.get(file) or files.fault(file, 0, 0)
    for group, data, bounds, rows in _read_heads(files, lines, left, kind):
        rows[:, c.KEY : c.END + 1] -= bounds[:-1, None]
        good = rows[:, c.STATUS] == c.GOOD
        for j in np.flatnonzero(rows[:, c.STATUS] > c.MORE).tolist():
            i, own = int(group[j]), data[bounds[j] : bounds[j + 1]]
            name, offset = files.paths[lines.file[i]], int(lines.offsets[i])
            faults[i] = describe(rows[j], own, int(left[i]), kind, name, offset)
        found[group[good]] = rows[good]
        advance(int(good.sum()))
    for i, error in _misplaced(files, lines.file, lines.offsets, found, kind).items():
        found[i], faults[i] = 0, error
    entries = entries_of(found, lines.file, np.where(left > 0, lines.offsets, 0))
    if ranged:
        faults = {**_apply_ranges(entries, lines, files, kind), **faults}
    return entries, faults


def _read_heads(
    files: Files, lines: ScriptBlock, left: Ints, kind: int
) -> Iterator[tuple[Ints, Bytes, Ints, Ints]]:
    """Yield groups of entries with their bytes, the bounds in those, and their rows, until none needs more."""

    def read(group: Ints) -> tuple[Ints, Bytes, Ints, Ints]:
        data, bounds = files.read(
            lines.file[group], lines.offsets[group], np.minimum(left[group], sizes[group])
        )
        rows = measure_objects(data, bounds, bounds[:-1] + left[group], kind)
        rows[(rows[:, c.STATUS] == c.MORE) & (sizes[group] > c.MOST_RECORD_BYTES), c.STATUS] = c.BAD_SIZE
        return group, data, bounds, rows

    pending, sizes = np.flatnonzero(left > 0), np.full(len(left), _HEADER_BYTES)
    while len(pending):
        costs = np.cumsum(np.minimum(left, sizes)[pending] + _BYTES_PER_READ) // _READ_BYTES
        groups, again = np.split(pending, runs(costs)[1:-1]), []
        threads = default_threads() if len(groups) > 1 else 0
        for group, data, bounds, rows in map_on_threads(read, groups, threads, ahead=_GROUPS_AT_ONCE):
            again.append(group[rows[:, c.STATUS] == c.MORE])
            yield group, data, bounds, rows
        pending = np.concatenate(again)
        # Text and posteriors must be read to their end, which is most likely where the next entry starts.
        likely = np.append(np.diff(lines.offsets) * (np.diff(lines.file) == 0), 0) + _HEADER_BYTES
        sizes = np.where((sizes < likely) & (likely <= _READ_BYTES), likely, np.maximum(sizes * 4, 1 << 14))


def _misplaced(files: Files, file: Ints, offsets: Ints, found: Ints, kind: int) -> dict[int, FormatError]:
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


def _apply_ranges(entries: Entries, lines: ScriptBlock, files: Files, kind: int) -> dict[int, FormatError]:
    """Add the part of each matrix that its record is, and return the ranges that do not fit."""
    rows, columns = entries["rows"], entries["columns"].astype(np.int64)
    ranges = np.full((4, len(rows)), -1) if lines.ranges is None else lines.ranges
    first_row, last_row, first_column, last_column = ranges
    bad = ~range_fits(rows, columns, first_row, last_row, last_column)
    bad |= (kind != c.MATRIX) & (ranges >= 0).any(axis=0)
    faults = {}
    for i in np.flatnonzero(bad).tolist():
        asked = "rows {}:{}, columns {}:{}".format(*ranges[:, i]).replace("-1:-1", ":")
        problem = f"the range ({asked}) does not fit a matrix of {rows[i]} x {columns[i]}. "
        problem += "Both ends of a range are included."
        faults[i] = FormatError(problem, file=files.paths[lines.file[i]], byte=lines.offsets[i])
    entries["first_rows"], entries["first_columns"] = ranges[::2].clip(0) * ~bad
    entries["whole_rows"], entries["whole_columns"] = rows, columns
    entries["rows"] = np.where(last_row < 0, rows, np.minimum(last_row + 1, rows) - first_row) * ~bad
    entries["columns"][:] = np.where(last_column < 0, columns, last_column + 1 - first_column) * ~bad
    return faults
