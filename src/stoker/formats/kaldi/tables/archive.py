"""Finding the records of archives: in files, or in a stream of bytes."""

import logging
from collections.abc import Callable, Iterator
from pathlib import PurePath

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.files import Files
from stoker.core.index import Index
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.entries import Entries, entries_of, joined
from stoker.formats.kaldi.tables.objects import UNKNOWN_SIZE, describe, detect_kind, is_keyless, walk
from stoker.source.streaming import BLOCK_BYTES

log = logging.getLogger("stoker")

_HEADER_BYTES = 512  # Read after a large record, where reading on would mostly fetch bodies.
_LARGE_RECORD = 1 << 16
_SCAN_BYTES = 1 << 20


def index_archives(files: Files, kind: int | None, permissive: bool) -> Index:
    """Return the index of whole archives. With `permissive`, a damaged one ends at the damage."""
    filled = np.flatnonzero(files.sizes > 0).tolist()
    if kind is None:
        keyed = bool(filled) and not is_keyless(files.read_range(filled[0], 0, 64))
        kind = kind_in_file(files, filled[0], 0, keyed=keyed) if filled else c.MATRIX
    with progress("Indexing", int(files.sizes.sum())) as advance:
        results = map_threads(lambda file: _index_file(files, file, kind, permissive, advance), filled)
    ids = Strings.concat([ids for parts, _ in results for ids, _ in parts])
    arrays = joined([entries for parts, _ in results for _, entries in parts])
    return Index(ids, files, arrays, {"kind": kind, "damage": [damage for _, damage in results if damage]})


def kind_in_file(files: Files, file: int, offset: int, *, keyed: bool) -> int:
    return detect_kind(
        lambda size: (files.read_range(file, offset, size), int(files.sizes[file]) - offset), keyed=keyed
    )


def _index_file(
    files: Files, file: int, kind: int, permissive: bool, advance: Callable[[int], None]
) -> tuple[list[tuple[Strings, Entries]], str | None]:
    name, total = files.paths[file], int(files.sizes[file])
    parts, gathered = [], _Gathered(file)
    base, size, damage = 0, _HEADER_BYTES, None
    while base < total:
        data = files.read_range(file, base, size)
        keyed = bool(base) or not is_keyless(data)
        found = walk(data, total - base, kind, len(data) // 8 + 2, keyed=keyed)
        status = found[-1, c.STATUS] if len(found) else c.GOOD
        good = found if status == c.GOOD else found[:-1]
        if not keyed and len(good):
            parts.append((Strings.of([PurePath(name).stem]), entries_of(good[:1], file, 0)))
        gathered.add(data, good[not keyed :], base)
        if status > c.MORE or (not len(good) and size > c.MOST_RECORD_BYTES):
            error = describe(found[-1], data, total - base, kind, name, base)
            if not permissive:
                raise error
            damage = str(error)
            break
        if not len(found):
            break
        step = int(good[-1, c.END]) if len(good) else 0
        skipped = step - len(data) > 0 and step > _LARGE_RECORD * len(good)
        base, size = base + step, _HEADER_BYTES if skipped else max(_SCAN_BYTES, size * (1 if step else 4))
        advance(step)
        if gathered.size > _SCAN_BYTES:
            parts.append(gathered.flush())
    return [*parts, gathered.flush()], damage


class _Gathered:
    """Scans that wait to be turned into arrays together, which spares work where each holds one record."""

    def __init__(self, file: int) -> None:
        self.file, self.size = file, 0
        self._scans: list[tuple[Bytes, Ints, int]] = []

    def add(self, data: Bytes, found: Ints, base: int) -> None:
        self._scans.append((data, found, base))
        self.size += len(data)

    def flush(self) -> tuple[Strings, Entries]:
        scans = self._scans or [(np.zeros(0, np.uint8), np.zeros((0, c.FIELDS), np.int64), 0)]
        blocks, rows, bases = zip(*scans, strict=True)
        self._scans, self.size = [], 0
        found, counts = np.concatenate(rows), [len(part) for part in rows]
        shift = np.repeat(np.cumsum([0, *map(len, blocks[:-1])]), counts)
        keys = Strings(np.concatenate(blocks), found[:, c.KEY] + shift, found[:, c.KEY_END] + shift)
        return Strings.packed(*keys.pack()), entries_of(found, self.file, np.repeat(bases, counts))


def stream_archive(name: str, blocks: Iterator[bytes], kind: int | None, permissive: bool) -> Iterator[Index]:
    """Yield the index of each run of whole records in a stream, with their bytes in memory."""
    pending, base, ended = bytearray(), 0, False

    def read(size: int) -> tuple[Bytes, int]:
        nonlocal ended
        while len(pending) < size and not ended:
            block = next(blocks, None)
            ended = block is None
            pending.extend(block or b"")
        return np.frombuffer(pending[:size], np.uint8), len(pending) if ended else UNKNOWN_SIZE

    keyed, size = not is_keyless(read(64)[0]), BLOCK_BYTES
    kind = detect_kind(read, keyed=keyed) if kind is None else kind
    while True:
        data, limit = read(size)
        found = walk(data, limit, kind, len(data) // 64 + 2, keyed=keyed)
        good = found[(found[:, c.STATUS] == c.GOOD) & (found[:, c.END] <= len(data))]
        if len(good):
            ids = Strings(data, good[:, c.KEY].copy(), good[:, c.KEY_END].copy())
            ids = ids if keyed else Strings.of([PurePath(name).stem, *ids[1:]])
            yield Index(ids, Files.in_memory(name, data), entries_of(good, 0, 0), {"kind": kind})
        if not len(found):
            return
        if found[-1, c.STATUS] > c.MORE or (not len(good) and size > c.MOST_RECORD_BYTES):
            return _damaged(describe(found[-1], data, limit, kind, name, base), permissive)
        step = int(good[-1, c.END]) if len(good) else 0
        del pending[:step]
        base, size, keyed = base + step, BLOCK_BYTES if step else 4 * size, keyed or bool(step)


def _damaged(error: FormatError, permissive: bool) -> None:
    if not permissive:
        raise error
    warn_of_damage(str(error))


def warn_of_damage(damage: str) -> None:
    log.warning("the rest of a damaged archive is left out, as its 'p' flag asks: %s", damage)
