"""Indexing the records of archives: in files, or in a pipe."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.strings import Strings, decode
from stoker.core.urls import is_url
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.kinds import detect_kind
from stoker.formats.kaldi.tables.scanner import describe, is_keyless, walk
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.scans import map_scans
from stoker.source.sequential import TABLE_BYTES

log = logging.getLogger("stoker")

_FIRST_BYTES = 1 << 14
_SCAN_BYTES = 1 << 20
_LARGE_RECORD = 1 << 13  # From here on it is quicker to read each header than to read through.
_HEAD_BYTES = 256
_HOPS = 2048

Entries = dict[str, Array]
# For an scp with ranges: where each record starts in its matrix, and the size of that.
RANGE_ARRAYS = ("first_rows", "first_columns", "whole_rows", "whole_columns")


def entries_of(found: Ints, file: Ints | int, base: Ints | int) -> Entries:
    """Return the index of scanned records, whose positions count from byte `base` of their file."""
    return {
        "file": np.broadcast_to(file, len(found)).astype(np.int32),
        "offsets": found[:, c.BODY] + base,
        "sizes": found[:, c.END] - found[:, c.BODY],
        "forms": found[:, c.FORM].astype(np.uint8),
        "rows": found[:, c.ROWS].copy(),
        "columns": found[:, c.COLUMNS].astype(np.uint32),
    }


def table_index(
    ids: Strings, files: Files, blocks: Sequence[Entries], kind: int, faults: Mapping[int, FormatError] = {}
) -> Index:
    """Return the index. The blocks are emptied on the way, which halves the peak memory."""
    blocks = blocks or [entries_of(np.zeros((0, c.FIELDS), np.int64), 0, 0)]
    arrays = {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
    return Index(ids, files, arrays, {**_facts_of(arrays, kind), "damage": []}, dict(faults))


def _facts_of(arrays: Entries, kind: int) -> dict[str, Any]:
    """Return what spares each later opening a pass over the arrays."""
    rows, columns, forms = arrays["rows"], arrays["columns"], arrays["forms"]
    sizes = columns[rows > 0] if kind == c.MATRIX else rows[forms > 0]  # Faults have form 0.
    usual, share = int(sizes.max(initial=0)), 1.0
    if kind <= c.VECTOR and sizes.min(initial=usual) < usual:
        values, firsts, counts = np.unique(sizes, return_index=True, return_counts=True)
        usual, share = int(values[np.lexsort((firsts, -counts))[0]]), int(counts.max()) / len(sizes)
    return {
        "kind": kind,
        "forms": (np.flatnonzero(np.bincount(forms)[1:]) + 1).tolist(),
        "most_columns": int(columns.max(initial=1)),
        "usual_size": usual,  # Of a matrix's rows, or of a vector.
        "usual_share": share,
    }


def check_index(index: Index) -> None:
    """Raise `ValueError` unless a saved index is one that `table_index` may have made."""
    shape, facts = (len(index.ids),), dict(index.facts)
    sizes = index.require("sizes", np.int64, shape, 0, index.require_places())
    index.require("forms", np.uint8, shape, 0, c.PRINTED)
    index.require("columns", np.uint32, shape, 0, 2**31)
    for name in ("rows", *(RANGE_ARRAYS if index.arrays.keys() & {*RANGE_ARRAYS} else ())):
        index.require(name, np.int64, shape, 0, sizes + 1 if name.endswith("rows") else 2**31)
    del facts["damage"]
    damage_of(index)
    if facts["kind"] not in c.KINDS.values() or facts != _facts_of(index.arrays, facts["kind"]):
        raise ValueError("its facts are not those of its records")


def index_archives(files: Files, kind: int | None, *, permissive: bool) -> Index:
    """Return the index of whole archives. With `permissive`, a damaged one ends at the damage."""
    filled = np.flatnonzero(files.sizes > 0).tolist()
    if kind is None:
        keyed = bool(filled) and not is_keyless(files.read_range(filled[0], 0, 64))
        kind = kind_in_file(files, filled[0], 0, keyed=keyed) if filled else c.MATRIX
    with progress("Indexing", int(files.sizes.sum())) as advance:
        results = list(
            map_scans(partial(_index_file, files, kind, permissive=permissive), filled, files, advance)
        )
    ids = Strings.concat([ids for runs, _ in results for ids, _ in runs])
    index = table_index(ids, files, [entries for runs, _ in results for _, entries in runs], kind)
    for file, (_, error) in zip(filled, results, strict=True):
        if error:
            index.facts["damage"].append([file, error.problem, error.byte, error.key])
    return index


def damage_of(index: Index) -> list[FormatError]:
    """Return the errors at which archives with the flag `p` have ended."""
    return [
        FormatError(problem, file=index.files.paths[file], byte=byte, key=key)
        for file, problem, byte, key in index.facts["damage"]
    ]


def kind_in_file(files: Files, file: int, offset: int, *, keyed: bool) -> int:
    left = int(files.sizes[file]) - offset
    return detect_kind(
        lambda size: (files.read_range(file, offset, size), left), files.paths[file], keyed=keyed
    )


def _index_file(
    files: Files, kind: int, file: int, advance: Callable[[int], None], *, permissive: bool
) -> tuple[list[tuple[Strings, Entries]], FormatError | None]:
    name, total = files.paths[file], int(files.sizes[file])
    runs, base, size = [], 0, _FIRST_BYTES
    while base < total:
        data = files.read_range(file, base, size)
        keyed = bool(base) or not is_keyless(data)
        found = walk(data, total - base, kind, len(data) // 32 + 2, keyed=keyed)
        if not len(found):
            break
        good = found[found[:, c.STATUS] == c.GOOD]
        runs.append((_keys(data, good, None if keyed else name), entries_of(good, file, base)))
        if found[-1, c.STATUS] > c.MORE or (not len(good) and size > c.MOST_RECORD_BYTES):
            error = describe(found[-1], data, total - base, kind, name, base)
            if not permissive:
                raise error
            return runs, error
        step = int(good[-1, c.END]) if len(good) else 0
        size = _SCAN_BYTES if step else size * 4
        if kind <= c.ALIGNMENT and step > _LARGE_RECORD * len(good):
            step += _hop(files, file, base + step, kind, runs)
        base += step
        advance(step)
    return runs, None


def _hop(files: Files, file: int, start: int, kind: int, runs: list[tuple[Strings, Entries]]) -> int:
    """Add a run of large records from byte `start` of a local file to `runs`, and return its size."""
    from stoker.formats.kaldi.tables._objects import hop

    if files.spooled_at[file] >= 0 or is_url(files.paths[file]):
        return 0
    heads, found = np.empty((_HOPS, _HEAD_BYTES), np.uint8), np.empty((_HOPS, c.FIELDS), np.int64)
    bases, total, count = np.empty(_HOPS, np.int64), int(files.sizes[file]), 0
    # If the file cannot be opened, the next ordinary read says why.
    with suppress(OSError), open(os.path.join(decode(files.folder), files.paths[file]), "rb", 0) as opened:
        count = hop(opened.fileno(), start, total, kind, _LARGE_RECORD // 8, heads, found, bases)
    if not count:
        return 0
    found, entries = found[:count], entries_of(found[:count], file, bases[:count])
    found[:, c.KEY : c.KEY_END + 1] += np.arange(count)[:, None] * _HEAD_BYTES
    runs.append((_keys(heads.reshape(-1), found, None), entries))
    return int(bases[count - 1] + found[-1, c.END]) - start


def _keys(data: Bytes, found: Ints, keyless_file: str | None) -> Strings:
    """Return the keys of scanned records. The first object of a keyless file is named after the file."""
    keys = Strings(data, found[:, c.KEY].copy(), found[:, c.KEY_END].copy()).compact()
    return Strings.of([PurePath(keyless_file).stem, *keys[1:]]) if keyless_file and len(keys) else keys


def indexes_at(name: str, cursor: Cursor, kind: int | None, *, permissive: bool) -> Iterator[Index]:
    """Yield the index of each run of whole records at a cursor, with their bytes in memory."""

    def read(size: int) -> tuple[Bytes, int]:
        more = cursor.fill(size)
        data = np.frombuffer(cursor.data, np.uint8)[cursor.at :][:size].copy()
        return data, c.UNKNOWN_SIZE if more else len(data)

    keyed, size = not is_keyless(read(64)[0]), TABLE_BYTES
    kind = detect_kind(read, name, keyed=keyed) if kind is None else kind
    while True:
        data, limit = read(size)
        found = walk(data, limit, kind, len(data) // 64 + 2, keyed=keyed)
        good = found[(found[:, c.STATUS] == c.GOOD) & (found[:, c.END] <= len(data))]
        if len(good):
            ids = _keys(data, good, None if keyed else name or "-")
            yield table_index(ids, Files.in_memory(name, data), [entries_of(good, 0, 0)], kind)
        if not len(found):
            return
        if found[-1, c.STATUS] > c.MORE or (not len(good) and size > c.MOST_RECORD_BYTES):
            error = describe(found[-1], data, limit, kind, name, cursor.tell())
            if not permissive:
                raise error
            return warn_of_damage(error)
        step = int(good[-1, c.END]) if len(good) else 0
        cursor.at += step
        size, keyed = TABLE_BYTES if step else 4 * size, keyed or bool(step)


def warn_of_damage(damage: FormatError) -> None:
    log.warning("the rest of a damaged archive is left out, as its 'p' flag asks: %s", damage)
