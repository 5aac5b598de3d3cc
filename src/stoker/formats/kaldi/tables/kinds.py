"""Telling what a table holds. Kaldi's records have no type tag, so this goes by the first of them."""

import itertools
import re
from collections.abc import Callable

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.scanner import refusal_of_other, walk

_SAMPLE_BYTES = 1 << 14
_SAMPLE_LINES = 64
_MOST_SAMPLE_RECORDS = 1 << 18  # While they are all zero or empty, and so tell nothing.
_BRACKET = re.compile(rb"(?i)[ \t]*\[([-+\s\d.\]]|(nan|inf)\s)")  # A transcript may start with "[noise]".
_NUMBER = re.compile(rb"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # "007" is a name.
_WORD = re.compile(rb"[^\s,;\[\]]+")


def detect_kind(read: Callable[[int], tuple[Bytes, int]], file: str, *, keyed: bool) -> int:
    """Return the kind that explains most of a table's first records, or raise if two do equally well.

    `read(size)` returns that many of its first bytes or all, and how many there are in all.
    """
    size = _SAMPLE_BYTES
    while True:
        data, limit = read(size)
        most = min(len(data) // 2 + 2, _MOST_SAMPLE_RECORDS)
        if not len(lines := walk(data, limit, c.TEXT, 1, keyed=keyed)):
            return c.MATRIX
        first = data[lines[0, c.KEY_END] + keyed :][:256].tobytes()
        if other := refusal_of_other(first, file):
            raise other
        binary, token = first.startswith(b"\0B"), first[2:5]
        if first.startswith(b"<Nnet3") or (binary and token[:1] not in (b"\4", b"\10")):
            return c.VECTOR if token[1:] == b"V " else c.MATRIX
        walks = [walk(data, limit, kind, most, keyed=keyed) for kind in range(c.TEXT + 1)]
        blank = _tells_nothing(data, walks[c.INTEGER if binary else c.TEXT])
        if (all(map(_settled, walks)) and not blank) or len(data) >= min(limit, c.MOST_RECORD_BYTES):
            break
        size *= 8
    if binary:
        kinds = _binary_kinds(data, walks)
    else:
        kinds = _bracketed_kinds(data, walks) if _BRACKET.match(first) else _bare_kinds(data, walks[c.TEXT])
    if isinstance(kinds, str):
        raise FormatError(f"the records could be {kinds}. Say which with read_kaldi(..., kind=).", file=file)
    return max(kinds, key=lambda kind: _score(walks[kind]))


def _binary_kinds(data: Bytes, walks: list[Ints]) -> list[int] | str:
    """Return the possible kinds, the likeliest first, or else the words for a doubt."""
    if _score(walks[c.INTEGER])[0] < max(1, *(_score(walks[k])[0] for k in (c.ALIGNMENT, c.POSTERIOR))):
        return [c.ALIGNMENT, c.POSTERIOR, c.FLOAT]
    values = _integers(data, walks[c.INTEGER])
    values = values[values != 0]
    small = (values > -(1 << 23)) & (values < 1 << 28)  # As floats these would be NaN, or below 1e-28.
    if small.all() == small.any() and len(values):
        return [c.INTEGER if small[0] else c.FLOAT]
    return "integers or floats" if len(values) else "integers, floats or empty alignments, as all are zero"


def _bracketed_kinds(data: Bytes, walks: list[Ints]) -> list[int] | str:
    """A posterior of one frame, such as `[ 7 1 ]`, is also a vector. Kaldi sets their blanks differently."""
    lines = _lines(data, walks[c.POSTERIOR])
    if lines and _score(walks[c.POSTERIOR])[:2] == _score(walks[c.VECTOR])[:2] and lines[0][:1] == b"[":
        totals = [sum(map(float, words[1::2])) for line in lines if (words := _WORD.findall(line))]
        if totals and all(abs(total - 1) < 0.01 for total in totals):
            return [c.POSTERIOR] if lines[0].endswith(b" ] ") else "vectors or posteriors of one frame"
    return [c.VECTOR, c.MATRIX, c.POSTERIOR]


def _bare_kinds(data: Bytes, found: Ints) -> list[int]:
    """Most lines decide, so that one typing error turns no labels into text."""
    lines = [[m[0] for m in itertools.islice(_WORD.finditer(line), 64)] for line in _lines(data, found)]
    numeric = [words for words in lines if all(map(_NUMBER.fullmatch, words))]
    if 2 * len(numeric) < max(len(lines), 1):
        return [c.TEXT]
    if all(word.lstrip(b"-+").isdigit() for words in lines for word in words):
        return [c.INTEGER, c.ALIGNMENT, c.POSTERIOR]  # As floats, those too large for int32 would be rounded.
    return [c.INTEGER, c.FLOAT, c.ALIGNMENT, c.POSTERIOR]


def _lines(data: Bytes, found: Ints) -> list[bytes]:
    """Return the first text records that are not blank."""
    spans = found[(found[:, c.STATUS] == c.GOOD) & (found[:, c.FORM] == c.PRINTED)][:, [c.BODY, c.END]]
    lines = (data[start:end].tobytes() for start, end in spans)
    return list(itertools.islice(filter(bytes.strip, lines), _SAMPLE_LINES))


def _integers(data: Bytes, found: Ints) -> Ints:
    """Return the binary records that lie within the data, read as single integers."""
    whole = (found[:, c.STATUS] == c.GOOD) & (found[:, c.FORM] == c.TAGGED) & (found[:, c.END] <= len(data))
    return np.ravel(data[found[whole, c.END, None] + np.arange(-4, 0)]).view("<i4").astype(np.int64)


def _tells_nothing(data: Bytes, found: Ints) -> bool:
    """Tell whether all records so far are zero or blank, and more can be looked at."""
    goes_on = len(found) < _MOST_SAMPLE_RECORDS and found[-1, c.STATUS] <= c.MORE
    return bool(goes_on and not _integers(data, found).any() and not _lines(data, found))


def _settled(found: Ints) -> bool:
    """Tell whether a walk has failed, or has seen enough: two records, or the whole file."""
    return len(found) > 2 or bool(found[-1, c.STATUS] != c.MORE)


def _score(found: Ints) -> tuple[int, bool, int]:
    """Return what tells a likelier kind: good records, then no fault, then how far it got."""
    good = found[:, c.STATUS] == c.GOOD
    if len(found) > 1 and found[-1, c.STATUS] == c.BAD_KEY:
        good[-2] = False  # What is not followed by a key did not end there.
    sound = bool(found[-1, c.STATUS] <= c.MORE)
    return int(good.sum()), sound, 0 if sound else int(min(found[-1, c.END], found[-1, c.BODY] + 16))
