"""The numbers that the table kernels and their callers share."""

from typing import Literal

Kind = Literal["matrix", "vector", "frame_values", "alignment", "posterior", "float", "integer", "text"]

# What a table holds. Records have no type tag, so the reader must know.
MATRIX, VECTOR, ALIGNMENT, POSTERIOR, FLOAT, INTEGER, TEXT = range(7)
KINDS: dict[Kind, int] = {
    "matrix": MATRIX,
    "vector": VECTOR,
    "frame_values": VECTOR,
    "alignment": ALIGNMENT,
    "posterior": POSTERIOR,
    "float": FLOAT,
    "integer": INTEGER,
    "text": TEXT,
}

# How one record is stored. Forms 1 to 3 are the kinds of compressed matrix. `TAGGED` numbers follow a size byte.
COMPRESSED, FLOATS, DOUBLES, TAGGED, PRINTED = 3, 4, 5, 6, 7

# The columns of a scan's result. `BODY` is where the values start, or the header of a compressed matrix.
# `COLUMNS` is, for a posterior, its largest id plus 1. After an error, `END` is where the error is.
STATUS, KEY, KEY_END, BODY, END, FORM, ROWS, COLUMNS = range(8)
FIELDS = 8

# A record's status. `MORE`: the bytes at hand do not reach far enough to tell.
GOOD, MORE, CUT, BAD_KEY, BAD_TYPE, BAD_SIZE, BAD_NUMBER, BAD_ROW = range(8)

MOST_KEY_BYTES = 4096
MOST_RECORD_BYTES = 1 << 33
UNKNOWN_SIZE = 1 << 62  # Of a pipe that has not ended.
