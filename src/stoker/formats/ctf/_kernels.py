"""Scanning and parsing CTF. Every `text` has `MARGIN` spare bytes on either side of the bytes in use."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._bits import WIDTH, lowest_bit, matches, word_at
from stoker.core._numbers import parse_float, parse_int
from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.ctf._rows import SCRATCH_WORDS, count_tokens, is_blank, parse_floats, short_int
from stoker.formats.ctf.grammar import (
    BAD_INDEX,
    BAD_NUMBER,
    BAD_PAIR,
    DENSE,
    FINE,
    IDS,
    MOST_DIM,
    NO_IDS,
    NO_NAME,
    SPARSE,
    STRAY_TEXT,
    TOO_MANY,
    UNKNOWN,
)
from stoker.io._line_kernels import MARK_BYTES, is_mark

_NEWLINE, _HASH, _COLON, _BAR = b"\n#:|"
_COLON_ONE = int.from_bytes(b":1", "little")


@inline
def _byte(text: Bytes, at: int) -> int:
    return int(text[np.uint64(at)])  # The unsigned index spares a test for negatives.


@inline
def _find(text: Bytes, at: int, end: int, wanted: tuple[int, ...]) -> int:
    """Return the position of the first byte that is one of `wanted`, or `end`."""
    while at < end:
        found = matches(text, at, wanted)
        if found:
            return min(at + lowest_bit(found), end)
        at += WIDTH
    return end


@inline
def _next_stop(text: Bytes, block: int, stops: int, end: int) -> tuple[int, int, int]:
    """Return the position of the next bar or newline, or `end`, and the next call's `block` and `stops`.

    `stops` has a bit for each that is left in the `WIDTH` bytes before `block`.
    """
    while not stops and block < end:
        block, stops = block + WIDTH, matches(text, block, (_BAR, _NEWLINE))
    return min(block - WIDTH + lowest_bit(stops), end), block, stops & (stops - 1)


@inline
def _skip_blanks(text: Bytes, at: int, end: int) -> int:
    while at < end and is_blank(_byte(text, at)):
        at += 1
    return at


@inline
def _same(text: Bytes, at: int, other: Bytes, other_at: int, size: int) -> bool:
    """Compare at least one byte, eight at a time."""
    while size > 8 and word_at(text, at) == word_at(other, other_at):
        at, other_at, size = at + 8, other_at + 8, size - 8
    return size <= 8 and (word_at(text, at) ^ word_at(other, other_at)) << (64 - 8 * size) == 0


@inline
def _which_field(text: Bytes, at: int, end: int, names: Bytes, fields: Array, last: int) -> tuple[int, int]:
    """Return the field whose name `text[at:end]` begins with, or -1, and where its values start.

    Fields mostly come in one order, so the search starts after the `last` one found.
    """
    for _ in range(len(fields)):
        last = last + 1 if last + 1 < len(fields) else 0
        field = fields[np.uint64(last)]
        after = at + field["name_end"] - field["name_start"]
        ends_there = after == end or (after < end and is_blank(_byte(text, after)))
        if ends_there and _same(text, at, names, field["name_start"], after - at):
            return last, after
    return -1, at


@inline
def _pair(text: Bytes, at: int, end: int, dim: int) -> tuple[int, int, float, int]:
    """Read `index:value`. Return the problem, the index, the value and the position of the next token."""
    index, colon = short_int(text, at)
    if colon == at:
        index, colon = parse_int(text, at, end)
    if colon == at or colon >= end or _byte(text, colon) != _COLON:
        return BAD_PAIR, 0, 0.0, at
    value, after = parse_float(text, colon + 1, end)
    if after == colon + 1 or (after < end and not is_blank(_byte(text, after))):
        return BAD_PAIR, 0, 0.0, at
    if not 0 <= index < dim:
        return BAD_INDEX, 0, 0.0, at
    return FINE, index, value, _skip_blanks(text, after, end)


@inline
def _check_sparse(text: Bytes, at: int, end: int, dim: int) -> tuple[int, int, int, bool]:
    """Return a sample's problem, its position, the highest index, and whether the sample is a single 1."""
    index, colon = short_int(
        text, at + 1
    )  # Most are a blank, an index and ":1", and are done in half the time.
    is_one = word_at(text, colon) & 0xFFFF == _COLON_ONE and _skip_blanks(text, colon + 2, end) == end
    if is_one and colon > at + 1 and index < dim and is_blank(_byte(text, at)):
        return FINE, end, index, True
    at, count, top, value = _skip_blanks(text, at, end), 0, -1, 0.0
    while at < end:
        problem, index, value, at = _pair(text, at, end, dim)
        if problem:
            return problem, at, -1, False
        count, top = count + 1, max(top, index)
    return FINE, at, top, count == 1 and value == 1.0


@kernel
def _check_dense(text: Bytes, at: int, end: int, nowhere: Ints) -> tuple[int, int]:
    """Return the number of values, and `end` or the position of a bad one. This is compiled only once."""
    return parse_floats(text, at, end, nowhere, 0, 0, nowhere)


@inline
def _survey(
    text: Bytes, at: int, end: int, fields: Array, which: int, check: bool, nowhere: Ints
) -> tuple[int, int]:
    """Note what a sample tells about its field, and return its problem and where that is.

    Without `check`, values are read only as far as the kind, dimension or type of the stream depend on them.
    """
    field = fields[np.uint64(which)]
    kind, dim = field["kind"], field["dim"]
    if kind == UNKNOWN:
        at = _skip_blanks(text, at, end)
        if at == end:
            field["narrowest"] = field["one_hot"] = 0
            return FINE, at
        gap = _find(text, at, end, (_COLON, 32, 9))
        kind = SPARSE if gap < end and _byte(text, gap) == _COLON else DENSE
        field["sparse"] += kind == SPARSE
        field["dense"] += kind == DENSE
    if kind == SPARSE:
        if check or field["one_hot"] or dim == MOST_DIM:
            problem, position, top, one_hot = _check_sparse(text, at, end, dim)
            if problem:
                return problem, position
            field["top"], field["one_hot"] = max(field["top"], top), field["one_hot"] & one_hot
    elif check or dim == MOST_DIM:
        if check:
            count, position = _check_dense(text, at, end, nowhere)
        else:
            count, position = count_tokens(text, at, end), end
        if position < end:
            return BAD_NUMBER, position
        if count > dim:
            return TOO_MANY, at
        field["narrowest"], field["widest"] = min(field["narrowest"], count), max(field["widest"], count)
    return FINE, at


@inline
def _read_id(text: Bytes, at: int, bar: int, mode: int) -> tuple[int, int, int]:
    """Return the bounds of the id in `text[at:bar]`, and the position of any text that cannot be one."""
    if is_mark(text, at, bar):  # Joined files have one on any line.
        at += MARK_BYTES
    first = last = _skip_blanks(text, at, bar)
    while last < bar and _byte(text, last) > 32:
        last += 1
    if mode == NO_IDS and parse_int(text, first, last)[1] < last:
        return first, first, first
    return first, last, _skip_blanks(text, last, bar)


@inline
def _note(fault: Array, problem: int, position: int, line: int, field: int) -> None:
    first = fault[0]
    if not first["problem"]:
        first["problem"], first["position"], first["line"], first["field"] = problem, position, line, field


@kernel
def line_end(text: Bytes, at: int, end: int) -> int:
    """Return the position of the first newline, or `end`."""
    return _find(text, at, end, (_NEWLINE,))


@kernel
def scan(
    text: Bytes,
    at: int,
    end: int,
    mode: int,
    names: Bytes,
    fields: Array,
    runs: Array,
    counts: NDArray[np.int32],
    fault: Array,
    discover: bool,
    check: bool,
) -> tuple[int, int, int, int]:
    """Divide lines into `runs`, and count the good samples of each field in each, until `runs` is full.

    Return the position reached, and the numbers of runs and of lines. Last comes -1, or with `discover` the
    position of a name that is not among `fields`, at which the scan gave up.
    """
    nowhere = np.empty(0, np.int64)
    run, line, last, known_start, known_size = -1, 0, -1, 0, 0
    block, stops = at, 0
    while at < end:
        bar, block, stops = _next_stop(text, block, stops, end)
        id_start, id_end, stray = _read_id(text, at, bar, mode)
        if bar == end or _byte(text, bar) == _NEWLINE:
            id_end = stray = id_start
        size = id_end - id_start
        goes_on = mode == IDS and run >= 0
        if goes_on and size:
            goes_on = size == known_size and _same(text, id_start, text, known_start, size)
        if not goes_on:
            if run + 1 == len(runs):
                break
            run, known_start, known_size = run + 1, id_start, size
            new = runs[run]
            new["start"], new["line"], new["id_start"], new["id_end"] = at, line, id_start, id_end
            new["lines"] = new["errors"] = 0
            for which in range(len(fields)):
                counts[which, run] = 0
        errors, has_data = 0, False
        if stray < bar:
            errors += 1
            _note(fault, STRAY_TEXT, stray, line, -1)
        while bar < end and _byte(text, bar) == _BAR:
            name = bar + 1
            bar, block, stops = _next_stop(text, block, stops, end)
            if name == bar or is_blank(_byte(text, name)):
                errors += 1
                _note(fault, NO_NAME, name - 1, line, -1)
            elif _byte(text, name) != _HASH:
                has_data = True
                which, values = _which_field(text, name, bar, names, fields, last)
                if which >= 0:
                    last = which
                    problem, position = _survey(text, values, bar, fields, which, check, nowhere)
                    if problem:
                        errors += 1
                        _note(fault, problem, position, line, which)
                    else:
                        counts[np.uint64(which), np.uint64(run)] += 1
                elif discover:
                    return at, run + 1, line, name
        current = runs[np.uint64(run)]
        current["lines"] += has_data
        current["errors"] += errors
        if mode != IDS and not has_data and not errors:
            run -= 1
        at, line = bar + 1, line + 1
    return min(at, end), run + 1, line, -1


@kernel
def locate(
    text: Bytes, bounds: Ints, names: Bytes, fields: Array, check: Bytes, firsts: Ints, spans: Ints
) -> int:
    """Find the values of every sample in the records `text[bounds[i]:bounds[i + 1]]`.

    Those of field `f` go to `spans[firsts[f, i]:firsts[f, i + 1]]`; where `check[i]`, only the good ones.
    Return the first record that has other numbers of samples than that, or -1.
    """
    nowhere, cursors, last = np.empty(0, np.int64), np.empty(len(fields), np.int64), -1
    for which in range(len(fields)):
        cursors[which] = firsts[which, 0]
    for record in range(len(bounds) - 1):
        end = bounds[record + 1]
        bar, block, stops = _next_stop(text, bounds[record], 0, end)
        while bar < end:
            name = bar + 1
            bar, block, stops = _next_stop(text, block, stops, end)
            if _byte(text, name - 1) == _NEWLINE:
                continue
            which, values = _which_field(text, name, bar, names, fields, last)
            if which >= 0 and not (
                check[record] and _survey(text, values, bar, fields, which, True, nowhere)[0]
            ):
                last, cursor = which, cursors[np.uint64(which)]
                if cursor == firsts[np.uint64(which), record + 1]:
                    return record
                spans[np.uint64(cursor), 0], spans[np.uint64(cursor), 1] = values, bar
                cursors[np.uint64(which)] = cursor + 1
        for which in range(len(fields)):
            if cursors[which] != firsts[which, record + 1]:
                return record
    return -1


# These three read piece `i` from the samples `spans[firsts[i]:firsts[i] + counts[i]]`, and return the first
# piece with a faulty sample, or -1.


@kernel
def fill_dense(text: Bytes, spans: Ints, firsts: Ints, counts: Ints, dim: int, out: Array, at: Ints) -> int:
    scratch = np.empty(SCRATCH_WORDS, np.int64)
    for piece in range(len(firsts)):
        for i in range(counts[piece]):
            start, end, row = spans[firsts[piece] + i, 0], spans[firsts[piece] + i, 1], (at[piece] + i) * dim
            count, position = parse_floats(text, start, end, out, row, dim, scratch)
            if position < end or count > dim:
                return piece
    return -1


@kernel
def fill_classes(text: Bytes, spans: Ints, firsts: Ints, counts: Ints, dim: int, out: Ints, at: Ints) -> int:
    for piece in range(len(firsts)):
        for i in range(counts[piece]):
            sample = np.uint64(firsts[piece] + i)
            _, _, index, one_hot = _check_sparse(text, spans[sample, 0], spans[sample, 1], dim)
            if not one_hot:
                return piece
            out[np.uint64(at[piece] + i)] = index
    return -1


@kernel
def fill_sparse(
    text: Bytes,
    spans: Ints,
    firsts: Ints,
    counts: Ints,
    dim: int,
    indptr: Ints,
    indices: NDArray[np.int32],
    values: NDArray[np.float32],
) -> int:
    row = entry = indptr[0] = 0
    for piece in range(len(firsts)):
        for sample in range(firsts[piece], firsts[piece] + counts[piece]):
            end = spans[sample, 1]
            at = _skip_blanks(text, spans[sample, 0], end)
            while at < end:
                problem, index, value, at = _pair(text, at, end, dim)
                if problem:
                    return piece
                indices[np.uint64(entry)], values[np.uint64(entry)] = index, value
                entry += 1
            row += 1
            indptr[row] = entry
    return -1
