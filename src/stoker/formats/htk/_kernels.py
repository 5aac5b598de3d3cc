"""Parsing SCP and MLF lines, and writing frames and labels to a batch."""

import numpy as np
from numpy.typing import NDArray

from stoker.core._numbers import parse_float, parse_int
from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline, kernel

_QUOTE, _COMMA, _DOT, _SLASH, _BACKSLASH, _STAR, _EQUALS, _OPEN, _CLOSE = b'",./\\*=[]'
_MLF_HEADER = np.frombuffer(b"#!MLF!#", np.uint8)
_OWN_FOLDER = np.frombuffer(b".../", np.uint8)
_FRAME_TICKS = 100_000  # Labels count frames of 10 ms, whatever the features' period.
MOST_FRAMES = 1 << 24

BAD_NAME, ELSEWHERE, EMPTY, BAD_LINE, NO_CLASS, NOT_IN_TURN, TOO_LONG, UNKNOWN_STATE, TOO_HIGH = range(1, 10)
PROBLEMS = {
    BAD_NAME: "expected the name of an utterance, with a quote at both ends or at neither.",
    ELSEWHERE: "labels in other files (-> or =>) cannot be read. Gather them in one MLF, as HLEd can.",
    EMPTY: "the utterance has no labelled frames.",
    BAD_LINE: "expected a start, an end not before it, and a state. Labels need times from an alignment.",
    NO_CLASS: "without a state list, a line needs exactly 4 columns, the last a class. Pass the state list.",
    NOT_IN_TURN: "segments must follow on with no gap or overlap, the first at 0. Align the utterance again.",
    TOO_LONG: f"an utterance can have at most {MOST_FRAMES:,} frames.",
    UNKNOWN_STATE: "this state is not in {states}. Check that the list belongs to these labels.",
    TOO_HIGH: "this state's class is outside the dimension of {classes}. Raise the number of classes.",
}


@inline
def _is_blank(text: Bytes, at: int) -> bool:
    return bool(text[np.uint64(at)] == 32 or text[np.uint64(at)] == 9)


@inline
def _skip_blanks(text: Bytes, at: int, end: int) -> int:
    while at < end and _is_blank(text, at):
        at += 1
    return at


@inline
def _skip_word(text: Bytes, at: int, end: int) -> int:
    while at < end and not _is_blank(text, at):
        at += 1
    return at


@inline
def _find(text: Bytes, at: int, end: int, letter: int) -> int:
    while at < end and text[np.uint64(at)] != letter:
        at += 1
    return at


@inline
def _bare(text: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the span without the blanks and the quotes around it."""
    start = _skip_blanks(text, start, end)
    while start < end and _is_blank(text, end - 1):
        end -= 1
    if end - start >= 2 and text[start] == _QUOTE and text[end - 1] == _QUOTE:
        return start + 1, end - 1
    return start, end


@kernel
def trim_names(text: Bytes, starts: Ints, ends: Ints, drop_folders: bool) -> None:
    for i in range(len(starts)):
        start, end = starts[i], ends[i]
        base = end
        while base > start and text[base - 1] != _SLASH and text[base - 1] != _BACKSLASH:
            base -= 1
        for at in range(base + 1, end):
            if text[at] == _DOT:
                ends[i] = at
        if drop_folders:
            starts[i] = base
        elif base - start >= 2 and text[start] == _STAR and text[start + 1] == _SLASH:
            starts[i] += 2
        elif base - start >= 4 and (text[start : start + 4] == _OWN_FOLDER).all():
            starts[i] += 4


@inline
def _range(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the numbers of `first,last`, of which one is negative if the text is anything else."""
    at = _skip_blanks(text, at, end)
    first, after = parse_int(text, at, end)
    comma = _skip_blanks(text, after, end)
    if after == at or comma == end or text[comma] != _COMMA:
        return -1, -1
    at = _skip_blanks(text, comma + 1, end)
    last, after = parse_int(text, at, end)
    return first, last if after > at and _skip_blanks(text, after, end) == end else -1


@kernel
def split_script(text: Bytes, starts: Ints, ends: Ints, fields: Ints) -> int:
    """Find the spans of name and path, and the range or -1. Return the first malformed line, or -1."""
    for i in range(len(starts)):
        start, end = _bare(text, starts[i], ends[i]) if text[ends[i] - 1] == _QUOTE else (starts[i], ends[i])
        if _find(text, start, end, _QUOTE) < end:  # The quotes are around the name and the path.
            start, end = starts[i], ends[i]
        first = last = -1
        bracket = end - 1
        while bracket >= start and text[bracket] != _OPEN:
            bracket -= 1
        if start < end and text[end - 1] == _CLOSE:
            first, last = _range(text, bracket + 1, end - 1)
            if bracket < start or min(first, last) < 0:
                return i
            end = bracket
        elif bracket >= start and _find(text, bracket, end, _CLOSE) == end:
            return i
        equals = _find(text, start, end, _EQUALS)
        colon = _find(text, start, equals, ord(":"))
        if colon + 2 < equals and text[colon + 1] == _SLASH and text[colon + 2] == _SLASH:
            in_query = _find(text, colon, equals, ord("?")) < equals  # Of a URL.
            equals = end if in_query else equals
        fields[0, i], fields[1, i] = _bare(text, start, equals)
        fields[2, i], fields[3, i] = _bare(text, start if equals == end else equals + 1, end)
        fields[4, i], fields[5, i] = first, last
        if fields[0, i] == fields[1, i] or fields[2, i] == fields[3, i]:
            return i
    return -1


@inline
def _is_header(text: Bytes, at: int, end: int) -> bool:
    size = 0
    while size < min(end - at, len(_MLF_HEADER)) and text[at + size] == _MLF_HEADER[size]:
        size += 1
    return size == end - at == len(_MLF_HEADER)


@inline
def _name(text: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Return the span of the name on a line, and its problem or 0."""
    if text[at] != _QUOTE:
        return at, end, BAD_NAME if text[end - 1] == _QUOTE else 0
    close = _find(text, at + 1, end, _QUOTE)
    if close == end - 1:
        return at + 1, close, 0 if close > at + 1 else BAD_NAME
    return at + 1, close, ELSEWHERE if _find(text, close, end, ord(">")) < end else BAD_NAME


@inline
def _time(text: Bytes, at: int, end: int) -> tuple[float, int]:
    """Return a column's number, or -1 if it is none, and where the next column starts."""
    value, after = parse_float(text, at, end)
    if not at < after < end or not _is_blank(text, after) or not value < 1e18:
        return -1.0, end
    return value, _skip_blanks(text, after, end)


@inline
def _frame(ticks: float) -> float:
    return float(np.floor(ticks / _FRAME_TICKS + 0.5))


@inline
def _class(text: Bytes, at: int, end: int) -> int:
    """Return the number that is all of the text, or -1."""
    number, after = parse_int(text, at, end)
    return number if at < after == end and number < 2**31 - 1 else -1


@kernel
def parse_labels(
    text: Bytes, starts: Ints, ends: Ints, numbered: bool, utterances: Ints, segments: Ints
) -> tuple[int, int, bool]:
    """Parse lines. Return how many utterances and segments there are, and whether times were in 100 ns.

    The rows of `utterances` are the name's start and end, frames, segments, the problem and its line. Those
    of `segments` are the end frame, the state's start (if `numbered`, its class) and end, and the line.
    """
    u, total, inside, any_ticks = -1, 0, False, False
    for line in range(len(starts)):
        at, end = starts[line], ends[line]
        if (end - at == 1 and text[at] == _DOT) or _is_header(text, at, end):
            inside = False
        elif not inside or text[at] == _QUOTE:
            u += 1
            utterances[0, u], utterances[1, u], problem = _name(text, at, end)
            utterances[2, u], utterances[3, u], utterances[4, u], utterances[5, u] = 0, 0, problem, line
            inside = problem != ELSEWHERE
        elif utterances[4, u] == 0:
            start, at = _time(text, at, end)
            stop, at = _time(text, at, end)
            after, frames, problem = _skip_word(text, at, end), utterances[2, u], 0
            if start < 0 or stop < start:
                problem = BAD_LINE
            elif stop - start >= _FRAME_TICKS - 1 or (start == stop and start != frames):
                start, stop, any_ticks = _frame(start), _frame(stop), True
            elif stop != np.floor(stop):
                problem = BAD_LINE
            if numbered:
                at = _class(text, _skip_blanks(text, after, end), end)
            if problem == 0 and at < 0:
                problem = NO_CLASS
            elif problem == 0:
                problem = NOT_IN_TURN if start != frames else TOO_LONG * (stop > MOST_FRAMES)
            if problem:
                total -= utterances[3, u]
                utterances[3, u], utterances[4, u], utterances[5, u] = 0, problem, line
            elif stop > start:
                segments[0, total], segments[1, total] = int(stop), at
                segments[2, total], segments[3, total] = after, line
                utterances[2, u], utterances[3, u], total = int(stop), utterances[3, u] + 1, total + 1
    for i in range(u + 1):
        if utterances[3, i] == 0 and utterances[4, i] == 0:
            utterances[4, i] = EMPTY
    return u + 1, total, any_ticks


@inline
def _segment_at(firsts: Ints, ends: NDArray[np.int32], record: int, frame: int) -> int:
    """Return the segment that holds a frame of a record."""
    low, size = int(firsts[record]), firsts[record + 1] - firsts[record]
    while size > 1 and frame:
        half = size >> 1
        low += half * (ends[np.uint64(low + half - 1)] <= frame)
        size -= half
    return low


@kernel
def fill_classes(
    firsts: Ints,
    ends: NDArray[np.int32],
    classes: NDArray[np.int32],
    records: Ints,
    starts: Ints,
    counts: Ints,
    out: Ints,
    at: Ints,
) -> None:
    for i in range(len(records)):
        segment = _segment_at(firsts, ends, records[i], starts[i])
        for t in range(counts[i]):
            segment += starts[i] + t >= ends[np.uint64(segment)]
            out[np.uint64(at[i] + t)] = classes[np.uint64(segment)]


@kernel
def fill_boundaries(
    firsts: Ints, ends: NDArray[np.int32], records: Ints, starts: Ints, counts: Ints, out: Bytes, at: Ints
) -> None:
    for i in range(len(records)):
        segment = _segment_at(firsts, ends, records[i], max(starts[i] - 1, 0))
        for t in range(counts[i]):
            new = starts[i] + t >= ends[np.uint64(segment)]
            segment += new
            out[np.uint64(at[i] + t)] = new or starts[i] + t == 0


@kernel
def swap_words(words: NDArray[np.uint32], starts: Ints, sizes: Ints, swapped: NDArray[np.bool_]) -> None:
    """Reverse the bytes of each word in those ranges of bytes that are `swapped`."""
    for i in range(len(starts)):
        start = np.uint64(starts[i] >> 2)
        for k in range(np.uint64((sizes[i] >> 2) * swapped[i])):
            word = words[start + k]
            word = np.uint32(np.uint32(word << np.uint32(16)) | np.uint32(word >> np.uint32(16)))
            low, high = np.uint32(word & np.uint32(0x00FF00FF)), np.uint32(word & np.uint32(0xFF00FF00))
            words[start + k] = np.uint32(low << np.uint32(8)) | np.uint32(high >> np.uint32(8))


@kernel
def expand_frames(
    codes: NDArray[np.uint16],
    firsts: Ints,
    counts: Ints,
    swapped: NDArray[np.bool_],
    vectors: Array,
    which: Ints,
    dim: int,
    out: Array,
    at: Ints,
) -> None:
    """Decode piece `i` from `codes[firsts[i]:]`, with pair number `which[i]` of the vectors A and B."""
    for i in range(len(counts)):
        a, b = np.uint64(2 * which[i] * dim), np.uint64((2 * which[i] + 1) * dim)
        for k in range(np.uint64(counts[i] * dim * swapped[i])):
            code = codes[np.uint64(firsts[i]) + k]
            codes[np.uint64(firsts[i]) + k] = code << np.uint16(8) | code >> np.uint16(8)
        for t in range(counts[i]):
            source, target = np.uint64(firsts[i] + t * dim), np.uint64((at[i] + t) * dim)
            for k in range(np.uint64(dim)):
                out[target + k] = (np.float32(np.int16(codes[source + k])) + vectors[b + k]) / vectors[a + k]
