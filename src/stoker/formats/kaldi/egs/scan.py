"""Indexing egs: which outline each has, and where its payloads lie.

An eg that is not stored as Kaldi writes it today (text, doubles, old weights), or that comes from a pipe, is
converted to that form and spooled. So there is one way to read them all.
"""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.arrays import offsets_of
from stoker.core.errors import FormatError, StokerError, amended
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.formats.kaldi.egs.cursor import Cursor
from stoker.formats.kaldi.egs.folders import EgsTables
from stoker.formats.kaldi.egs.outline import Eg, Outline, decode_name
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.egs.shapes import Shapes
from stoker.formats.kaldi.egs.tables import (
    command_refusal,
    read_float,
    read_object,
    read_token,
    script_lines,
    walk_archive,
)
from stoker.formats.kaldi.inputs import blocks_from, is_command, is_sequential
from stoker.formats.kaldi.specifiers import parse_rxfilename
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS, Index
from stoker.io.scans import Advance, map_scans

log = logging.getLogger("stoker")


class _FilesCursor(Cursor):
    def __init__(self, files: Files, file: int) -> None:
        super().__init__(files.paths[file], seekable=True)
        self._files, self._file = files, file
        if files.sizes[file] < 0:
            raise files.fault(file, 0, 0)

    def _read(self, offset: int, size: int) -> bytes:
        return self._files.read_range(self._file, offset, size).tobytes()

    def _size(self) -> int:
        return int(self._files.sizes[self._file])


class _BlocksCursor(Cursor):
    def __init__(self, name: str, blocks: Iterator[bytes]) -> None:
        super().__init__(name if name not in ("", "-") else "standard input", seekable=False)
        self._blocks = filter(None, blocks)

    def _read(self, offset: int, size: int) -> bytes:
        return next(self._blocks, b"")

    def _size(self) -> int:
        return -1


@contextmanager
def cursor_in(files: Files, file: int) -> Iterator[Cursor]:
    """Give a cursor in one of `files`, which may be gzipped, remote, a command or standard input."""
    if is_sequential(name := files.paths[file]):
        with closing(blocks_from(name)) as blocks:
            yield _BlocksCursor(name, blocks)
    else:
        yield _FilesCursor(files, file)


class Scan:
    """The egs met so far. `add` notes one, and returns its bytes if they are to be spooled."""

    def __init__(self, shapes: Shapes, parser: EgParser, *, in_place: bool = True) -> None:
        self.shapes, self.parser, self._in_place = shapes, parser, in_place
        self.keys, self.key_sizes = bytearray(), array("q")
        self.places = array("q")  # Four for each eg: its shape, file, byte, and byte in the spool or -1.
        self.sizes = array("q")  # Of each payload.
        self.faults: dict[int, FormatError] = {}
        self.left_out = self.spooled_bytes = 0
        self._parsed = parser.parsed

    def __len__(self) -> int:
        return len(self.key_sizes)

    def add(self, key: bytes, eg: Eg, cursor: Cursor, file: int) -> bytes:
        outline, payloads = eg
        try:
            shape = self.shapes.number(outline)
        except FormatError as error:
            raise FormatError(
                error.problem, file=cursor.name, byte=cursor.mark, key=decode_name(key)
            ) from None
        converted = b""
        in_place = self._in_place and cursor.seekable
        if self._parsed != self.parser.parsed or not in_place:
            self._parsed = self.parser.parsed
            converted = b"".join(outline.fill(payloads))
            if in_place and cursor.tell() - cursor.mark == len(converted):
                cursor.seek(cursor.mark)
                converted = b"" if cursor.take(len(converted), "an eg") == converted else converted
        self.keys += key
        self.key_sizes.append(len(key))
        self.places.extend((shape, file, cursor.mark, self.spooled_bytes if converted else -1))
        self.sizes.extend(map(len, payloads))
        self.spooled_bytes += len(converted)
        return converted

    def adopt(self, other: "Scan", outlines: list[Outline]) -> bool:
        """Add the egs of another scan, whose shapes are those of `outlines`, and tell whether they fit in."""
        try:
            numbers = np.array([*map(self.shapes.number, outlines)], np.int64)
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
        return Index(ids, files, arrays, {"shapes": self.shapes.facts(), "left_out": self.left_out})

    def forgive(self, error: StokerError) -> None:
        self.left_out += 1
        if self.left_out <= 10:
            log.warning("%s (going on, as the flag 'p' asks)", error)


def _is_damage(error: StokerError, name: str) -> bool:
    """Tell a fault of the input, or its failed command, from one of the network, which must lose no egs."""
    return isinstance(error, FormatError) or is_command(name)


def walk(
    files: Files, file: int, parser: EgParser, forgive: Callable[[StokerError], None] | None
) -> Iterator[tuple[bytes, Eg, Cursor]]:
    """Yield the egs of an archive. With `forgive`, damage is passed to it and ends the archive."""
    try:
        with cursor_in(files, file) as cursor:
            for key, eg in walk_archive(cursor, parser):
                yield key, eg, cursor
    except StokerError as error:
        if forgive is None or not _is_damage(error, files.paths[file]):
            raise
        forgive(error)


def _scan_apart(inputs: Files, file: int, advance: Advance) -> tuple[Scan, list[Outline]] | None:
    """Return the scan of one archive and an outline of each shape, if its egs are sound and can stay in place."""
    if is_sequential(inputs.paths[file]):
        return None
    scan, outlines = Scan(Shapes(), EgParser()), dict[int, Outline]()
    try:
        for key, eg, cursor in walk(inputs, file, scan.parser, None):
            if scan.add(key, eg, cursor, file):
                return None
            outlines[scan.places[-4]] = eg[0]
    except StokerError:
        return None
    advance(1)
    scan.shapes, scan.parser = Shapes(), EgParser()  # What these remember is not worth sending.
    return scan, list(outlines.values())


def _none_apart(_: object, archives: Sequence[int]) -> list[None]:
    return [None] * len(archives)  # Threads would gain nothing, as the scan holds the GIL.


def index_archives(inputs: Files, permissive: bool) -> Index:
    """Index the egs of all inputs but the last, which is a spare for the spool."""
    scan = Scan(Shapes(), EgParser())

    def converted() -> Iterator[bytes]:
        with progress("Indexing egs", len(inputs) - 1) as advance:
            archives = range(len(inputs) - 1)
            scans = map_scans(partial(_scan_apart, inputs), archives, inputs, advance, here=_none_apart)
            for file, apart in enumerate(scans):
                if apart and scan.adopt(*apart):
                    continue
                for key, eg, cursor in walk(inputs, file, scan.parser, scan.forgive if permissive else None):
                    if data := scan.add(key, eg, cursor, file):
                        yield data
                advance(1)

    return scan.index(inputs.spooling({len(inputs) - 1: converted()}))


class _Lists:
    """The lines of scps: for each its key, and the number and byte of the file that it points into."""

    def __init__(self, inputs: Files, count: int, allow_commands: bool) -> None:
        self.keys: list[bytes] = []
        self.paths: dict[str, int] = {}
        self.firsts = [0]  # The first entry of each list, and then their number.
        places = array("q")
        for script in range(count):
            with cursor_in(inputs, script) as cursor:
                for line, key, name in script_lines(cursor):
                    try:
                        places.extend(self._place(name, allow_commands))
                    except ValueError as error:
                        raise FormatError(
                            str(error), file=cursor.name, line=line, key=decode_name(key)
                        ) from None
                    self.keys.append(key)
            self.firsts.append(len(self.keys))
        self.places = np.array(places).reshape(-1, 2)

    def _place(self, name: str, allow_commands: bool) -> tuple[int, int]:
        path, _, digits = name.rpartition(":")
        if path in self.paths and digits.isascii() and digits.isdigit() and len(digits) < 19:
            return self.paths[path], int(digits)
        place = parse_rxfilename(name)
        if place.kind == "standard" or (place.kind == "command" and not allow_commands):
            raise ValueError(
                command_refusal(place.target) if place.target else "an eg cannot be read from '-'"
            )
        return self.paths.setdefault(
            place.target if place.kind == "file" else name, len(self.paths)
        ), place.offset


def _scan_entries(scan: Scan, lists: _Lists, files: Files, found: "array[int]") -> Iterator[bytes]:
    """Read the entries in their order on disk. Note in `found` which could be, and the others as faults."""
    order = np.lexsort((lists.places[:, 1], lists.places[:, 0]))
    cursor: Cursor | None = None
    current = -1
    with progress("Indexing egs", len(order)) as advance:
        for entry, (file, byte) in zip(order.tolist(), lists.places[order].tolist(), strict=True):
            key = lists.keys[entry]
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
                if not _is_damage(error, files.paths[file]):
                    raise
                scan.faults[entry] = error if isinstance(error, FormatError) else FormatError(str(error))
                continue
            found.append(entry)
            yield scan.add(key, eg, cursor, file)
            advance(1)


def index_scripts(inputs: Files, tables: EgsTables, allow_commands: bool) -> Index:
    """Index the egs that scps list. The inputs are the scps, then their tables of names and of weights."""
    count = len(tables.names)
    lists, scan, found = _Lists(inputs, count, allow_commands), Scan(Shapes(), EgParser()), array("q")
    files = Files.open([*lists.paths, *list(lists.paths)[-1:]] or tables.names[:1])
    files = files.spooling({len(files) - 1: filter(None, _scan_entries(scan, lists, files, found))})
    index, faults = scan.index(files), dict(sorted(scan.faults.items()))
    if faults and not tables.permissive and (not found or len(faults) > MOST_FAULTS):
        entry, error = next(iter(faults.items()))
        raise amended(error, key=decode_name(lists.keys[entry]))
    rows = np.zeros(len(lists.keys), np.int64)  # A faulty entry borrows the facts of a sound one.
    rows[np.array(found)] = np.arange(len(found))
    entries = np.arange(len(rows))
    if tables.permissive:
        for error in faults.values():
            scan.forgive(error)
        entries, faults = np.sort(found), {}
    arrays = {name: values[rows[entries]] for name, values in index.arrays.items()}
    facts = {**index.facts, "left_out": scan.left_out}
    if tables.outputs:
        names, weights = (
            [value for i in range(count) for value in _look_up(inputs, first + i, parse, lists, i)]
            for first, parse in ((count, read_token), (2 * count, read_float))
        )
        facts["languages"] = list(dict.fromkeys(names))
        numbers = {name: number for number, name in enumerate(facts["languages"])}
        arrays["language"] = np.array([numbers[name] for name in names], np.int64)
        arrays["weight"] = np.array(weights, np.float32)
    ids = Strings.of_bytes(lists.keys)
    return replace(index, ids=ids.take(entries), arrays=arrays, facts=facts, faults=faults)


def _look_up(
    inputs: Files, file: int, parse: Callable[[Cursor], object], lists: _Lists, i: int
) -> list[object]:
    """Return the value that a table gives to each key of list `i`."""
    with cursor_in(inputs, file) as cursor:
        values = dict(walk_archive(cursor, parse))
    try:
        return [values[key] for key in lists.keys[lists.firsts[i] : lists.firsts[i + 1]]]
    except KeyError as error:
        problem = f"{inputs.paths[i]} lists this eg, but it is missing here; combine the egs again"
        raise FormatError(problem, file=cursor.name, key=decode_name(error.args[0])) from None
