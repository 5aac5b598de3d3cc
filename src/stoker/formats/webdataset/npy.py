"""`.npy` members: lengths from their headers, and values straight into the batch."""

import io
import math
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.fields import Field, RangeColumn
from stoker.formats.webdataset.codes import HEAD_BYTES
from stoker.io.derived import remembered
from stoker.io.sequential import GZIP
from stoker.source.column import DenseColumn, Pieces

LENGTH, VALUES, FORM = range(3)  # A header's row. VALUES is where they start in the member.

_LONG_HEAD_BYTES = 10_240  # NumPy refuses longer headers too.
_BATCH = 1 << 16
_MOST_VALUES = 1 << 40
_MOST_DEFLATION = 1040
_OTHERWISE = "With decode={{{!r}: 'npy_object'}}, any arrays come as a list."


class Form(NamedTuple):
    """All that a header says except the length. `frame` is `None` for a scalar."""

    dtype: str
    fortran: bool
    frame: tuple[int, ...] | None

    @property
    def is_image(self) -> bool:
        return self.dtype == "|u1" and len(self.frame or ()) == 2

    def __str__(self) -> str:
        shape = "a scalar" if self.frame is None else f"({', '.join(['frames', *map(str, self.frame)])})"
        return f"{np.dtype(self.dtype)} {shape}"


def _parse(head: bytes) -> tuple[int, int, Form, int] | None:
    """Return the length, where the values start, the form and the bytes that the member must have."""
    file, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception:  # NumPy passes on whatever Python's own parser raises.
        return None
    length, values = shape[0] if shape else 1, math.prod(shape[1:])
    if (
        dtype.kind not in "biufc"
        or min(shape, default=0) < 0
        or not values
        or max(length, values) > _MOST_VALUES
    ):
        return None
    form = Form(dtype.str, fortran and len(shape) > 1, tuple(map(int, shape[1:])) if shape else None)
    return length, file.tell(), form, file.tell() + length * values * dtype.itemsize


def _parse_all(heads: Strings, forms: dict[Form, int], *, gzipped: bool) -> Ints:
    """Return for each head its row and the size that its member needs. FORM is -1 if it is no header."""
    distinct, which = heads.unique()
    data, rows = distinct.data.tobytes(), []
    for start, end in zip(distinct.starts.tolist(), distinct.ends.tolist(), strict=True):
        head = data[start:end]
        if gzipped:
            with suppress(isal_zlib.error):  # type: ignore[arg-type]
                head = GZIP().decompress(head, _LONG_HEAD_BYTES)
        if found := _parse(head):
            rows.append((*found[:2], forms.setdefault(found[2], len(forms)), min(found[3], 1 << 62)))
        else:
            rows.append((0, 0, -1, 0))
    return np.array(rows, np.int64).reshape(-1, 4)[which]


def read_headers(
    field: Field, records: Ints, heads: Strings | None, stream: Stream | None
) -> tuple[Ints, dict[str, Any], dict[int, FormatError]]:
    """Return a header for each record, the facts for `npy_stream` and `NpyColumn`, and the faults.

    Only `records` have a member; `heads` may hold the first bytes. Without `stream`, the commonest
    shape rules.
    """
    rows, numbered = np.zeros((len(field.ranges.file), 4), np.int64), dict[Form, int]()
    for first in range(0, len(records), _BATCH):
        some = records[first : first + _BATCH]
        given = field.read(some, HEAD_BYTES) if heads is None else heads.take(some)
        rows[some] = _parse_all(given, numbered, gzipped=field.gzipped)
        for again in np.array_split(some[rows[some, FORM] < 0], 1 + len(some) // 4096):
            if len(again):
                rows[again] = _parse_all(field.read(again, _LONG_HEAD_BYTES), numbered, gzipped=field.gzipped)
    forms, numbers = list(numbered), rows[records, FORM]
    sound = (numbers >= 0) & (
        rows[records, 3] <= field.ranges.sizes[records] * (_MOST_DEFLATION if field.gzipped else 1)
    )
    stream = stream or _common_stream(forms, np.bincount(numbers[sound], minlength=len(forms)).tolist())
    fits = np.array([*(_fits(form, stream) for form in forms), False])
    bad = records[~(sound & fits[numbers])]

    def explain(record: int) -> FormatError:
        length, _, number, size = rows[record].tolist()
        if number < 0:
            problem = f"is not a .npy array of numbers. {_OTHERWISE.format(field.name)}"
        elif size > field.ranges.sizes[record] and (not field.gzipped or fits[number]):
            problem = f"needs {size} bytes for {length} frames, but has {field.ranges.sizes[record]}. Write it again."
        else:
            problem = f"is {forms[number]}, but others are {stream}. Time must be the first axis. "
            problem += _OTHERWISE.format(field.name)
        return field.error(record, problem)

    faults = Faults(len(rows), lenient=True).add(bad, explain)
    rows[bad] = 0
    return rows[:, :3], {"forms": forms, "stream": (stream.shape, stream.dtype.str, stream.timed)}, faults


def _common_stream(forms: list[Form], counts: list[int]) -> Stream:
    votes = Counter[tuple[int, ...] | str | None]()
    for form, count in zip(forms, counts, strict=True):
        votes["image" if form.is_image else form.frame] += count
    frame = max(+votes, key=votes.__getitem__, default=())
    if isinstance(frame, str):
        return Stream.of_arrays(None, np.uint8, timed=False)
    dtypes = {form.dtype for form, count in zip(forms, counts, strict=True) if count and form.frame == frame}
    dtype = np.result_type(*(dtypes or ["f4"])).newbyteorder("=")
    return Stream.of_arrays(frame or (), dtype, timed=frame is not None)


def _fits(form: Form, stream: Stream) -> bool:
    if stream.shape is None:
        return form.is_image
    casting: Any = "same_kind" if stream.dtype.kind == "f" else "safe"
    return form.frame == (stream.shape if stream.timed else None) and np.can_cast(
        form.dtype, stream.dtype, casting
    )


def npy_stream(facts: dict[str, Any]) -> Stream:
    shape, dtype, timed = facts["stream"]
    return Stream.of_arrays(None if shape is None else tuple(shape), dtype, timed=timed)


def check_headers(headers: Ints, facts: dict[str, Any], sizes: Ints, *, gzipped: bool) -> None:
    """Raise `ValueError` unless what a saved index says of some members fits them."""
    stream, forms = npy_stream(facts), facts["forms"]
    types = [stream.dtype, *(np.dtype(dtype) for dtype, _, _ in forms)]
    sound = all(dtype.kind in "biufc" for dtype in types) and isinstance(stream.timed, bool)
    sound = sound and all(type(size) is int and size > 0 for size in stream.shape or ())
    if (
        not sound
        or stream.frame_bytes > _MOST_VALUES
        or headers[:, FORM].max(initial=0) >= max(len(forms), 1)
    ):
        raise ValueError("its types of arrays are damaged")
    most = sizes * (_MOST_DEFLATION if gzipped else 1)
    if (headers[:, VALUES] > most).any() or (
        headers[:, LENGTH] > most // math.prod(stream.shape or ())
    ).any():
        raise ValueError("its lengths of arrays are damaged")


class NpyColumn(RangeColumn, DenseColumn):
    def __init__(self, field: Field, headers: Ints, facts: dict[str, Any]) -> None:
        super().__init__(field)
        self.headers, self.forms, self.stream = headers, facts["forms"], npy_stream(facts)
        if self.stream.timed:
            self.lengths = remembered(np.copy, headers[:, LENGTH])
        plain = not field.gzipped and field.kept is None
        self._direct = np.array([plain and t == self.stream.dtype.str and not f for t, f, _ in self.forms])
        self.sliceable = bool(self._direct.all())

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if not self.sliceable:
            direct = self._direct[self.headers[pieces.records, FORM]]
            self._convert(pieces.take(~direct), out, at[~direct])
            pieces, at = pieces.take(direct), at[direct]
        records, size = pieces.records, self.stream.frame_bytes
        offsets = self.offsets[records] + self.headers[records, VALUES] + pieces.starts * size
        self.files.read_into(self.file[records], offsets, pieces.counts * size, out, at * size)

    def _convert(self, pieces: Pieces, out: Array, at: Ints) -> None:
        """Fill from members that are gzipped, or of another type or order than the batch."""
        records, which = np.unique(pieces.records, return_inverse=True)
        arrays = []
        for record, data in zip(records.tolist(), self.field.contents(records), strict=True):
            length, start, number = self.headers[record].tolist()
            dtype, fortran, _ = self.forms[number]
            shape = (length, *self.stream.frame_shape)
            if len(data) < start + math.prod(shape) * np.dtype(dtype).itemsize:
                raise self.field.error(record, f"is too short for the shape {shape}. Write it again.")
            arrays.append(np.ndarray(shape, dtype, data, start, order="F" if fortran else "C"))
        for i, start, count, first in np.stack([which, pieces.starts, pieces.counts, at], axis=1).tolist():
            out[first : first + count] = arrays[i][start : start + count]
