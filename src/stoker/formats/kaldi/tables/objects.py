"""Reading one matrix or vector at a cursor, as commands do. Only a matrix in text loads NumPy."""

import struct
from array import array
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.cursor import CUT_SHORT, Cursor, shown
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.headers import HEADER_BYTES, measure

DENSE = b"FM"


class Matrix(NamedTuple):
    """A matrix as Kaldi stores it: its token, and in `payload` its float32 values or its compressed form."""

    form: bytes
    rows: int
    columns: int
    payload: bytes | memoryview


def parse_numbers(code: str, words: list[bytes], what: str) -> "array[int] | array[float]":
    """Return words as float32 if `code` is "f", and else as int32."""
    try:
        return array("f", map(float, words)) if code == "f" else array("i", map(int, words))
    except (ValueError, OverflowError) as error:
        raise FormatError(f"{what} holds something other than its numbers: {error}") from None


def read_bracketed(cursor: Cursor, what: str) -> bytes:
    if cursor.skip_space() != b"[":
        raise FormatError(f"expected '[' to open {what}, but found {shown(cursor.peek(24))}")
    cursor.at += 1
    inside = cursor.until(b"]", what)
    cursor.at += 1
    return inside


def _read_binary(cursor: Cursor, kind: int, what: str) -> Matrix:
    head = cursor.peek(HEADER_BYTES)
    status, body, end, form, rows, columns = measure(head, 0, len(head), c.UNKNOWN_SIZE, kind)
    if status == c.MORE:
        raise FormatError(f"the data ends in the header of a {what}. {CUT_SHORT}")
    if status != c.GOOD:
        raise FormatError(f"expected a {what}, but found {shown(head)}")
    cursor.at += body
    payload = cursor.take(end - body, f"a {rows} x {columns} {what}")
    if form == c.DOUBLES:
        payload = array("f", iter(array("d", payload))).tobytes()
    if form <= c.COMPRESSED and not rows:
        return Matrix(DENSE, 0, 0, b"")
    return Matrix(compression.TOKENS.get(form, DENSE), rows, columns, payload)


def read_matrix(cursor: Cursor) -> Matrix:
    """Return a dense or compressed matrix. Doubles and text become float32."""
    if not cursor.text:
        return _read_binary(cursor, c.MATRIX, "matrix")
    from stoker.formats.kaldi.tables.scanner import parse_matrix

    return Matrix(DENSE, *parse_matrix(read_bracketed(cursor, "a matrix")))


def read_vector(cursor: Cursor) -> bytes:
    """Return the values of a vector as float32 bytes."""
    if cursor.text:
        return parse_numbers("f", read_bracketed(cursor, "a vector").split(), "a vector").tobytes()
    return bytes(_read_binary(cursor, c.VECTOR, "vector").payload)


def read_ints(cursor: Cursor, item_bytes: int = 4) -> bytes:
    """Return a list of integers, of the kind found inside objects, as bytes."""
    what = "a list of integers"
    if cursor.text:
        return parse_numbers("i", read_bracketed(cursor, what).split(), what).tobytes()
    size, count = struct.unpack("<Bi", cursor.take(5, what))
    if size != item_bytes:
        raise FormatError(f"expected integers of {item_bytes} bytes, but found the size {size}")
    return cursor.take(count * size, what)
