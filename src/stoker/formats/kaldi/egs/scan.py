"""Indexing egs: which outline each has, and where its payloads lie.

An eg that is not stored as Kaldi writes it today (text, doubles, old weights), that is merged, or that comes
from a pipe, is converted to that form and spooled. So there is one way to read them all.
"""

import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import FormatError, StokerError
from stoker.core.faults import Faults
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.formats.kaldi.cursor import Cursor, placed
from stoker.formats.kaldi.egs.folders import EgsTables
from stoker.formats.kaldi.egs.outline import Eg
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.egs.relabel import language_of
from stoker.formats.kaldi.egs.shapes import EgShapes
from stoker.formats.kaldi.egs.unmerging import unmerged
from stoker.formats.kaldi.inputs import cursor_in, is_sequential
from stoker.formats.kaldi.reading import (
    TableReader,
    is_damage,
    read_float,
    read_object,
    read_token,
    walk_archive,
)
from stoker.formats.kaldi.script import ScriptBlock, commands_among
from stoker.formats.kaldi.specifiers import ReadSpecifier, decode_name, encode_name
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.scans import Advance, map_scans
from stoker.io.spool import spool

T = TypeVar("T")
log = logging.getLogger("stoker")


def _numbered(names: Iterable[str]) -> tuple[list[str], Ints]:
    distinct, numbers = Strings.of(names).unique()
    return list(distinct), numbers


def _binary(eg: Eg) -> bytes:
    return b"".join(eg[0].fill(eg[1]))


class EgScan:
    """The egs met so far. `add` notes one, and returns its bytes if they are to be spooled."""

    def __init__(self, *, in_place: bool = True) -> None:
        self.shapes, self.parser, self._in_place = EgShapes(), EgParser(), in_place
        self._parsed = 0
        self.clear()

    def clear(self) -> None:
        """Forget the egs, but not their shapes."""
        self.keys, self.key_sizes = bytearray(), array("q")
        self.places = array("q")  # Four for each eg: its shape, file, byte, and byte in the spool or -1.
        self.sizes = array("q")  # Of each payload.
        self.left_out = self.spooled_bytes = 0

    def __len__(self) -> int:
        return len(self.key_sizes)

    def add(self, key: bytes, eg: Eg, cursor: Cursor, file: int) -> bytes:
        converted = b""
        try:
            if eg[0].merged:
                name, mark, query = key.partition(b"?")
                return b"".join(
                    self._note(b"%s-%d%s" % (name, n, mark + query), own, file, cursor.mark, _binary(own))
                    for n, own in enumerate(unmerged(eg))
                )
            in_place = self._in_place and cursor.seekable
            if self._parsed != self.parser.parsed or not in_place:
                self._parsed, converted = self.parser.parsed, _binary(eg)
                if in_place and cursor.tell() - cursor.mark == len(converted):
                    cursor.seek(cursor.mark)
                    converted = b"" if cursor.take(len(converted), "an eg") == converted else converted
            return self._note(key, eg, file, cursor.mark, converted)
        except FormatError as error:
            raise placed(error, key, cursor.name, cursor.mark) from None

    def _note(self, key: bytes, eg: Eg, file: int, byte: int, converted: bytes) -> bytes:
        self.places.extend((self.shapes.number(eg[0]), file, byte, self.spooled_bytes if converted else -1))
        self.keys += key
        self.key_sizes.append(len(key))
        self.sizes.extend(map(len, eg[1]))
        self.spooled_bytes += len(converted)
        return converted

    def adopt(self, other: "EgScan") -> bool:
        """Add the egs of another scan, and tell whether they fit in."""
        try:
            numbers = np.array([*map(self.shapes.add, other.shapes.shapes)], np.int64)
        except FormatError:
            return False
        places = np.array(other.places).reshape(-1, 4)
        places[:, 0] = numbers[places[:, 0]]
        self.places.frombytes(places.tobytes())
        self.keys += other.keys
        self.key_sizes += other.key_sizes
        self.sizes += other.sizes
        return True

    def index(self, files: Files) -> Index:
        """Return the index of the egs. The last of `files` holds those that were spooled."""
        ids = Strings.packed(np.frombuffer(self.keys, np.uint8), offsets_of(np.array(self.key_sizes)))
        shape, file, byte, spooled = np.array(self.places).reshape(-1, 4).T.copy()
        sizes = np.array(self.sizes, np.int32).reshape(len(self), -1 if len(self) else 0)
        arrays = {"shape": shape, "file": file, "byte": byte, "spooled": spooled, "sizes": sizes}
        facts: dict[str, Any] = {"shapes": list(self.shapes.shapes), "left_out": self.left_out}
        if b"lang=" in self.keys:  # Kaldi's merge names the output after it.
            named = zip(map(language_of, map(encode_name, ids)), shape.tolist(), strict=True)
            names = [f"output-{decode_name(own)}" if own else facts["shapes"][i].output for own, i in named]
            facts["languages"], arrays["language"] = _numbered(names)
        return Index(ids, files, arrays, facts)

    def forgive(self, error: StokerError) -> None:
        self.left_out += 1
        if self.left_out <= 10:
            log.warning("%s (going on, as the flag 'p' asks)", error)

    def walk(self, files: Files, file: int, *, permissive: bool, number: int) -> Iterator[bytes]:
        """Add the egs of an archive as those of file `number`, and yield for each what `add` returns."""
        for key, eg, cursor in self._records(files, file, permissive):
            yield self.add(key, eg, cursor, number)

    def _records(self, files: Files, file: int, permissive: bool) -> Iterator[tuple[bytes, Eg, Cursor]]:
        try:
            with cursor_in(files, file) as cursor:
                for key, eg in walk_archive(cursor, self.parser):
                    yield key, eg, cursor
        except StokerError as error:
            if not (permissive and is_damage(error, files.paths[file])):
                raise
            self.forgive(error)


def _with_spool(files: Files, blocks: Iterable[bytes]) -> Files:
    """Return the files and, if the blocks hold any bytes, one more with those. It is stamped as the last."""
    if not len(data := spool(filter(None, blocks))):
        return files
    return replace(
        files,
        paths=Strings.concat([files.paths, files.paths[-1:]]),
        stamps=np.concatenate([files.stamps, files.stamps[-1:]]),
        sizes=np.append(files.sizes, len(data)),
        spool=data,
        spooled_at=np.append(files.spooled_at, 0),
    )


def _scan_apart(inputs: Files, file: int, advance: Advance) -> EgScan | None:
    """Return the scan of one archive, if its egs are sound and can stay in place."""
    scan = EgScan()
    with suppress(StokerError):
        if not (
            is_sequential(inputs.paths[file]) or any(scan.walk(inputs, file, permissive=False, number=file))
        ):
            advance(1)
            return scan
    return None


def _none_apart(_: object, archives: Sequence[int]) -> list[None]:
    return [None] * len(archives)  # Threads would gain nothing, as the scan holds the GIL.


def index_archives(inputs: Files, permissive: bool) -> Index:
    scan = EgScan()

    def converted() -> Iterator[bytes]:
        with progress("Indexing egs", len(inputs)) as advance:
            scans = map_scans(
                partial(_scan_apart, inputs), range(len(inputs)), inputs, advance, here=_none_apart
            )
            for file, apart in enumerate(scans):
                if not (apart and scan.adopt(apart)):
                    yield from scan.walk(inputs, file, permissive=permissive, number=file)
                    advance(1)

    return scan.index(_with_spool(inputs, converted()))


def _scan_entries(
    scan: EgScan, lines: ScriptBlock, files: Files, found: "array[int]", faults: dict[int, FormatError]
) -> Iterator[bytes]:
    """Read the entries in their order on disk. Note in `found` the entry of each eg, and the others in `faults`."""
    order = np.lexsort((lines.offsets, lines.file))
    places = zip(order.tolist(), lines.file[order].tolist(), lines.offsets[order].tolist(), strict=True)
    cursor: Cursor | None = None
    current = -1
    with progress("Indexing egs", len(order)) as advance:
        for (entry, file, byte), key in zip(places, map(encode_name, lines.ids.take(order)), strict=True):
            try:
                if cursor and file == current and cursor.seekable:
                    cursor.seek(byte)
                    eg = read_object(cursor, scan.parser, key)
                else:
                    with cursor_in(files, file) as cursor:
                        current = file
                        cursor.seek(byte)
                        eg = read_object(cursor, scan.parser, key)
                        cursor.fill(1 << 20)  # A command's status counts once its output has ended.
            except StokerError as error:
                if not is_damage(error, files.paths[file]):
                    raise
                faults[entry] = error if isinstance(error, FormatError) else FormatError(str(error))
                continue
            yield scan.add(key, eg, cursor, file)
            found.extend([entry] * (len(scan) - len(found)))
            advance(1)


def index_scripts(paths: Strings, blocks: list[ScriptBlock], tables: EgsTables) -> Index:
    """Index the egs that scps list, with the names and weights that the tables beside those give them."""
    if paths.position("-") >= 0 or any(block.ranges is not None for block in blocks):
        raise FormatError("an eg cannot be read from '-', nor have a range", file=tables.names[0])
    none, scan, found, errors = np.zeros(0, np.int64), EgScan(), array("q"), dict[int, FormatError]()
    lines = ScriptBlock(
        0,
        Strings.concat([block.ids for block in blocks]),
        np.concatenate([none, *(block.file for block in blocks)]),
        np.concatenate([none, *(block.offsets for block in blocks)]),
        None,
    )
    files = Files.open(paths).spooling(dict.fromkeys(commands_among(paths), ()))  # As in `stamped`.
    files = _with_spool(files, _scan_entries(scan, lines, files, found, errors))
    faults = {}
    if tables.permissive:
        for error in errors.values():
            scan.forgive(error)
    else:
        faults = Faults(lines.ids).merge(errors).checked()
    index, faulty = scan.index(files), np.array(list(faults), np.int64)
    entries = np.append(np.array(found, np.int64), faulty)
    order = np.argsort(entries, kind="stable")
    rows = np.where(order < len(found), order, 0)  # A faulty entry borrows the facts of a sound one.
    arrays, entries = {name: values[rows] for name, values in index.arrays.items()}, entries[order]
    if tables.outputs:
        index.facts["languages"], numbers = _numbered(_values(tables.outputs, read_token, blocks))
        arrays["language"] = numbers[entries]
    if tables.weights:
        arrays["weight"] = np.array(_values(tables.weights, read_float, blocks), np.float32)[entries]
    faults = dict(zip(np.searchsorted(entries, faulty).tolist(), faults.values(), strict=True))
    ids = Strings.concat([index.ids, lines.ids.take(faulty)]).take(order).compact()
    return replace(index, ids=ids, arrays=arrays, faults=faults)


def _values(archives: Sequence[str], parse: Callable[[Cursor], T], blocks: list[ScriptBlock]) -> list[T]:
    """Return the value of each listed key, from the archive that belongs to its scp."""
    found = []
    for script, own in groupby(blocks, lambda block: block.script):
        values = dict(TableReader(ReadSpecifier("ark", archives[script]), parse))
        for key in (key for block in own for key in block.ids):
            if (value := values.get(encode_name(key))) is None:
                problem = "the scp beside this table lists an eg that is missing here; combine the egs again"
                raise FormatError(problem, file=archives[script], key=key)
            found.append(value)
    return found
