"""Calling the object scanner, and wording what is wrong with a record."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core import memory
from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.strings import decode
from stoker.formats.kaldi.cursor import CUT_SHORT, GZIP_MAGIC, shown
from stoker.formats.kaldi.tables import codes as c
from stoker.io.lines import mark_size

_NAMES = ("a matrix", "a vector", "an alignment", "a posterior", "a float", "an integer", "a line of text")

_FST = rb"\xd6\xfd\xb2\x7e"
_OTHER_TYPES = {
    _FST + rb".{,32}lattice|\r?\n(\d+\t[^\n]*\n)*?\d+\t[^\n]*\d,[-\d]": (
        "lattices, which stoker does not read. Make posteriors or alignments of them with Kaldi's "
        "lattice-to-post or lattice-best-path."
    ),
    _FST + rb"|\r?\n0(\t\d+){3}": (
        "FSTs, such as training graphs. Make egs of them with nnet3-chain-e2e-get-egs, and read those."
    ),
    rb"(\0B|\s*)<Supervision>": (
        "chain supervisions. Make egs of them with 'stoker egs get', and read those with read_egs."
    ),
}


class HoldsEgsError(FormatError):
    """The table is no plain one."""


class ParsedObjects(NamedTuple):
    found: Ints  # A row for each object.
    numbers: NDArray[np.float64]  # Of all, end to end.
    row_offsets: Ints  # Where each frame of a posterior starts among the pairs of numbers, and their total.


def walk(data: Bytes, limit: int, kind: int, most: int, *, keyed: bool = True) -> Ints:
    """Return a row for each of the first records of an archive that goes on to byte `limit`.

    The last row may have a bad status. Unless `keyed`, the first object has no key.
    """
    from stoker.formats.kaldi.tables._objects import scan_archive

    found = np.empty((most, c.FIELDS), np.int64)
    return found[: scan_archive(data, limit, kind, bool(keyed), found)]


def measure_objects(data: Bytes, bounds: Ints, limits: Ints, kind: int) -> Ints:
    """Return a row for the object that starts each range of `data`, whose file goes on to its limit."""
    from stoker.formats.kaldi.tables._objects import scan_objects

    found = np.empty((len(limits), c.FIELDS), np.int64)
    scan_objects(data, bounds, limits, kind, found, np.empty(0), np.empty(0, np.int64))
    return found


def parse_objects(data: Bytes, bounds: Ints, kind: int, *, numbers: int, rows: int = 0) -> ParsedObjects:
    """Parse the text or posterior in each range. In all they have at most `numbers`, and posteriors `rows`."""
    from stoker.formats.kaldi.tables._objects import scan_objects

    found = np.empty((len(bounds) - 1, c.FIELDS), np.int64)
    values, row_offsets = memory.empty((numbers,), np.float64), np.zeros(rows + 1, np.int64)
    scan_objects(data, bounds, bounds[1:], kind, found, values, row_offsets[1:])
    return ParsedObjects(found, values, row_offsets)


def parse_matrix(text: bytes) -> tuple[int, int, bytes]:
    """Return the rows, columns and float32 bytes of what stands between a matrix's brackets."""
    data = np.frombuffer(bytearray().join((b"[", text, b"]")), np.uint8)
    found, numbers, _ = parse_objects(data, np.array([0, len(data)]), c.MATRIX, numbers=len(text) // 2 + 1)
    [(status, _, _, _, end, _, rows, columns)] = found.tolist()
    if status == c.BAD_ROW:
        raise FormatError(f"row {rows} of a matrix does not have as many numbers as those before it")
    if status != c.GOOD:
        raise FormatError(f"row {rows + 1} of a matrix has {shown(text[end - 1 :].split()[0])} for a number")
    with np.errstate(over="ignore", invalid="ignore"):
        return rows, columns, numbers[: rows * columns].astype(np.float32).tobytes()


def is_keyless(data: Bytes) -> bool:
    """Tell whether a file starts with an object, as global CMVN statistics do, and not with a key."""
    start = data[:64].tobytes()
    return start.startswith(b"\0B") or start.split()[:1] == [b"["]


def refusal_of_other(head: bytes, file: str, key: str | None = None) -> FormatError | None:
    """Return the error for an object that starts with `head`, if it is of a type that no source reads."""
    for pattern, what in _OTHER_TYPES.items():
        if re.match(pattern, head, re.DOTALL):
            return FormatError(f"this table holds {what}", file=file, key=key)
    return None


def describe(row: Ints, data: Bytes, limit: int, kind: int, file: str, base: int) -> FormatError:
    """Return the error for a bad row of a scan over `data`, which starts at byte `base` of its file."""
    status, key, key_end, body, end, _, rows, columns = row.tolist()
    name = decode(data[key:key_end]) if key < key_end and status != c.BAD_KEY else None
    near = data[end : end + 24].tobytes()
    if base == 0:
        try:
            mark_size(data, file)
        except FormatError as error:
            return error
        if data[:2].tobytes() == GZIP_MAGIC:
            return FormatError("this is gzipped; read it as an archive whose name ends in .gz.", file=file)
    start = key_end + (key < key_end)
    if other := refusal_of_other(data[start : start + 256].tobytes(), file, name):
        return other
    if status == c.CUT and end > limit:
        shape = f"{rows} x {columns} " if kind == c.MATRIX else ""
        what = _NAMES[kind].replace(" ", f" {shape}", 1)
        problem = f"{what} needs {end - body} bytes, but only {limit - body} remain. {CUT_SHORT}."
        end = body
    elif status in (c.CUT, c.MORE):
        problem = f"the file ends inside this record. {CUT_SHORT}."
    elif status == c.BAD_KEY:
        problem = f"expected a key and a space, but found {data[key : key + 24].tobytes()!r}. "
        problem += "This is no Kaldi archive, or it is damaged."
    elif status == c.BAD_SIZE:
        problem = f"the sizes in {_NAMES[kind]} are impossible. The file is damaged; copy or write it again."
    elif status == c.BAD_ROW and kind == c.MATRIX:
        problem = f"row {rows} is of the wrong length for a matrix."
    elif status == c.BAD_ROW:
        problem = f"this line or bracket cannot end here in {_NAMES[kind]}."
    elif b"<Nnet3" in near:
        return HoldsEgsError("this archive holds egs. Read it with read_egs.", file=file, key=name)
    else:
        expected = _NAMES[kind] if status == c.BAD_TYPE else f"a number that fits {_NAMES[kind]}"
        problem = (
            f"expected {expected}, but found {near!r}. If the table holds something else, say so with kind=."
        )
    return FormatError(problem, file=file, byte=base + end, key=name)
