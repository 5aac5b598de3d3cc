"""Walking the headers of ustar, PAX and GNU tars, in blocks of several tars at once."""

import numpy as np

from stoker.core import _libc
from stoker.core._numbers import parse_int
from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.webdataset import codes as c

_PATH, _LINK_PATH, _SIZE, _SPARSE, _USTAR = (
    np.frombuffer(word, np.uint8) for word in (b"path=", b"linkpath=", b"size=", b"GNU.sparse.", b"ustar\0")
)


@inline
def _starts_with(data: Bytes, at: int, end: int, word: Bytes) -> bool:
    same = 0
    while same < min(len(word), end - at) and data[at + same] == word[same]:
        same += 1
    return same == len(word)


@inline
def _string_end(data: Bytes, at: int, end: int) -> int:
    while at < end and data[at]:
        at += 1
    return at


@inline
def _number(data: Bytes, at: int, end: int) -> int:
    """Return an octal or base-256 field, or -1."""
    value = 0
    if data[at] == 0x80:
        for i in range(at + 1, end):
            if value >> 52:
                return -1
            value = value << 8 | int(data[i])
        return value
    while at < end and data[at] == 32:
        at += 1
    while at < end and 48 <= data[at] <= 55:
        value, at = value * 8 + int(data[at]) - 48, at + 1
    return value if at == end or data[at] == 0 or data[at] == 32 else -1


@inline
def _sum(data: Bytes, at: int, size: int, shift: int) -> int:
    total = np.uint32(0)
    for i in range(size):
        total = np.uint32(total + (data[np.uint64(at + i)] >> shift))
    return int(total)


@inline
def _dot(text: Bytes, start: int, end: int, last: bool) -> int:
    """Return the place of the dot between a name's key and its field."""
    top, base = start, end
    while top < end and text[top] != 47:
        top += 1
    while base > start and text[base - 1] != 47:
        base -= 1
    if base == end or text[base] == 46:
        return c.IGNORED
    if top - start >= 4 and text[start] == text[start + 1] == text[top - 2] == text[top - 1] == 95:
        return c.IGNORED
    dot = c.IGNORED
    for at in range(base, end - 1):
        if text[at] == 46:
            gz = at == end - 3 and text[at + 1] | 32 == 103 and text[at + 2] | 32 == 122
            if dot == c.IGNORED or (last and not gz):
                dot = at
    return dot


@inline
def _append(text: Bytes, used: int, data: Bytes, start: int, end: int) -> int:
    _libc.memmove(text.ctypes.data + used, data.ctypes.data + start, end - start)
    return used + end - start


@inline
def _read_pax(data: Bytes, at: int, end: int, given: Ints) -> int:
    """Enter the records, each "LENGTH KEY=VALUE" and a newline, in `given`. Return the tar's state."""
    while at < end and data[at]:
        length, key = parse_int(data, at, end)
        stop = at + length - 1
        if not key < stop < end or data[key] != 32 or data[stop] != 10:
            return c.BAD_EXTENSION
        key += 1
        if _starts_with(data, key, stop, _PATH):
            given[0], given[1] = key + len(_PATH), stop
        elif _starts_with(data, key, stop, _LINK_PATH):
            given[2], given[3] = key + len(_LINK_PATH), stop
        elif _starts_with(data, key, stop, _SIZE):
            given[4], after = parse_int(data, key + len(_SIZE), stop)
            if after != stop or given[4] < 0:
                return c.BAD_EXTENSION
        elif _starts_with(data, key, stop, _SPARSE):
            return c.SPARSE
        at = stop + 1
    return c.IN_MEMBERS


@inline
def _find_header(data: Bytes, start: int, end: int, given: Ints) -> tuple[int, int]:
    """Pass the extension headers at `start`. Return the tar's state and the place of the member's own header.

    That place is less than a header from `end` if more data is needed. `given` gets the bounds of the name
    and of the link's target, and the size; each is -1 where the header itself holds it.
    """
    for i in range(5):
        given[i] = -1
    at = start
    while at + 512 <= end:
        total = _sum(data, at, 512, 0)
        if total == 0 and at == start:
            return c.AT_END, at
        total += 8 * 32 - _sum(data, at + 148, 8, 0)
        stated, size, kind = (
            _number(data, at + 148, at + 156),
            _number(data, at + 124, at + 136),
            data[at + 156],
        )
        # Some old programs sum signed bytes.
        if size < 0 or (stated != total and stated != total - 256 * _sum(data, at, 512, 7)):
            return c.BAD_HEADER, at
        if kind == 83:
            return c.SPARSE, at
        if not (kind == 120 or kind == 88 or kind == 76 or kind == 75):  # x, X, L, K
            given[4] = 0 if 49 <= kind <= 54 else size if given[4] < 0 else given[4]
            break
        body, after = at + 512, at + 512 + (size + 511) // 512 * 512
        if after - start > c.MOST_EXTENSION_BYTES:
            return c.BAD_EXTENSION, at
        if after <= end:
            if kind == 76 or kind == 75:
                which = 0 if kind == 76 else 2
                given[which], given[which + 1] = body, _string_end(data, body, body + size)
            else:
                state = _read_pax(data, body, body + size, given)
                if state != c.IN_MEMBERS:
                    return state, at
        at = after
    return c.IN_MEMBERS, at


@kernel
def scan_blocks(
    data: Bytes, bounds: Ints, shards: Ints, tars: Ints, last_dot: bool, keep: bool, rows: Ints, text: Bytes
) -> tuple[int, int]:
    """Go on in tar `shards[i]`, whose bytes from its position are `data[bounds[i]:bounds[i + 1]]`.

    `rows` has room for a member in every 512 bytes and `text` is as long as `data`. With `keep`, the first
    bytes of each file are kept. Return how much of `rows` and of `text` is used.
    """
    count = used = 0
    given = np.empty(5, np.int64)
    for block in range(len(shards)):
        tar, start, end = tars[shards[block]], bounds[block], bounds[block + 1]
        shift = tar[c.POSITION] - start
        while True:
            state, at = _find_header(data, start, end, given)
            if state == c.AT_END:  # Tars joined by `cat` go on after it.
                tar[c.STATE], start = c.AT_END, start + 512
                continue
            if state != c.IN_MEMBERS:
                tar[c.STATE], start = state, at
                break
            tar[c.NEEDED] = at + 512 - start
            if at + 512 > end:
                break
            size, kind = given[4], data[at + 156]
            is_file = kind == 0 or kind == 48 or kind == 55
            kept = (size if size <= c.SMALL_BYTES else c.HEAD_BYTES) if keep and is_file else 0
            tar[c.NEEDED] += kept
            if at + 512 + kept > end:
                break
            if is_file or kind == 49:
                row, name, count = rows[count], used, count + 1
                if given[0] < 0:
                    if data[at + 345] and _starts_with(data, at + 257, end, _USTAR):
                        used = _append(text, used, data, at + 345, _string_end(data, at + 345, at + 500))
                        text[used], used = 47, used + 1
                    given[0], given[1] = at, _string_end(data, at, at + 100)
                used = _append(text, used, data, given[0], given[1])
                row[c.SHARD], row[c.START], row[c.DATA] = shards[block], start + shift, at + 512 + shift
                row[c.NAME], row[c.DOT], row[c.NAME_END] = name, _dot(text, name, used, last_dot), used
                if is_file:
                    given[2], given[3] = at + 512, at + 512 + kept
                elif given[2] < 0:
                    given[2], given[3] = at + 157, _string_end(data, at + 157, at + 257)
                used = _append(text, used, data, given[2], given[3])
                row[c.SIZE], row[c.TEXT_END] = size if is_file else c.LINK, used
            tar[c.STATE], start = c.IN_MEMBERS, at + 512 + (size + 511) // 512 * 512
        tar[c.POSITION] = start + shift
    return count, used
