"""Parsing rows of numbers between blanks (spaces, tabs and carriage returns), inside kernels.

The text needs 128 spare bytes before and after a row.

Most numbers are plain: perhaps a minus, up to 7 digits, and perhaps a point and up to 7 more. Those are found
and checked 64 bytes at a time, as bit masks. For each, the 8 bytes on either side of its point are put aside,
and a loop without branches, which the compiler vectorizes, converts them later. A lone 0 costs nothing. Where
64 bytes hold any other number, they go to `parse_float`, which gives the same values for plain ones.
The `ctf/mnist` benchmark takes 1.7 times as long with `parse_float` alone, and `ctf/floats` 1.1 times.
"""

import numpy as np

from stoker.core._bits import WIDTH, count_bits, digit_bits, highest_bit, lowest_bit, matches, word_at
from stoker.core._numbers import parse_float
from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.jit import inline

_ASIDE = 256  # How many numbers can wait for conversion.
SCRATCH_WORDS = 3 * _ASIDE

_BLANKS = (32, 9, 13)
_MINUS, _POINT, _ZERO = b"-.0"
_TWO_TO_52 = 0x4330000000000000  # As the bits of a double.
_EACH_BYTE = 0x0101010101010101


@inline
def is_blank(byte: int) -> bool:
    return (byte == 32) | (byte == 9) | (byte == 13)


@inline
def count_tokens(text: Bytes, at: int, end: int) -> int:
    """Return how many runs of other bytes than blanks `text[at:end]` has."""
    count, after_blank = 0, 1
    for block in range(at, end, WIDTH):
        blanks = matches(text, block, _BLANKS)
        if end - block < WIDTH:
            blanks |= -1 << (end - block)
        count += count_bits(~blanks & (blanks << 1 | after_blank))
        after_blank = int(blanks < 0)
    return count


@inline
def _joined(digits: int) -> int:
    """Return the number whose eight digits are the bytes of a word, by joining neighbours three times."""
    pairs = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF
    fours = (pairs * 100 + (pairs >> 16)) & 0x0000FFFF0000FFFF
    return (fours & 0xFFFF) * 10_000 + (fours >> 32)


@inline
def short_int(text: Bytes, at: int) -> tuple[int, int]:
    """Return the number that 1 to 7 digits at `at` spell and the position after them, or else 0 and `at`."""
    word = word_at(text, at) ^ _ZERO * _EACH_BYTE
    above_nine = (word + 118 * _EACH_BYTE) | word  # In the top bit of each byte.
    digits = lowest_bit(above_nine & ~(127 * _EACH_BYTE)) >> 3
    return (_joined(word << (64 - 8 * digits)), at + digits) if 0 < digits < 8 else (0, at)


@inline
def _plain_value(before: int, after: int) -> float:
    """Return a plain number, given the 8 bytes before its point (or its end) and the 8 from there on."""
    # Of the bytes in and next to a plain number, only digits have bit 4, and only the point has bit 1.
    left = ~before >> 4 & _EACH_BYTE
    right = (~after >> 4 & _EACH_BYTE - 1) | (~after >> 1 & 1)
    for shift in 8, 16, 32:  # Mark all bytes from the first that is no digit outwards.
        left, right = left | left >> shift, right | right << shift
    whole = _joined(before & (left ^ _EACH_BYTE) * 15)
    fraction = _joined(after & (~right & _EACH_BYTE - 1) * 15)
    scaled = (whole & 0xFFFFFFFF) * 10**7 + fraction
    value = (np.int64(scaled | _TWO_TO_52).view(np.float64) - 2.0**52) / 1e7  # AVX2 cannot convert an int64.
    negative = left & ~(left >> 8) & before >> 2 & before >> 5  # No blank has both of these bits.
    return -value if negative else value


@inline
def _convert(scratch: Ints, count: int, out: Array) -> None:
    """Store the numbers put aside. The thirds of `scratch` hold their two words and their places in `out`."""
    for i in range(count):
        scratch[i] = np.float64(_plain_value(scratch[i], scratch[i + _ASIDE])).view(np.int64)
    for i in range(count):
        out[np.uint64(scratch[i + 2 * _ASIDE])] = np.int64(scratch[i]).view(np.float64)


@inline
def _plain_points(text: Bytes, at: int, tokens: int, starts: int) -> int:
    """Return a bit for each token's point, or for its end if it has none. Return 0 unless all are plain."""
    digits, points = digit_bits(text, at) & tokens, matches(text, at, (_POINT,)) & tokens
    signs = matches(text, at, (_MINUS,)) & starts
    body = tokens & ~points
    anchors = (body + starts) & ~body  # Each carry runs from a start to the first point or blank.
    run = digits & digits >> 1
    run &= run >> 2
    odd = (body ^ digits ^ signs) | (points & ~anchors) | (anchors & ~(digits << 1)) | (run & run >> 4)
    return 0 if odd else anchors


@inline
def _put_aside(text: Bytes, at: int, points: int, wanted: int, first: int, scratch: Ints, aside: int) -> int:
    """Add the numbers at the `wanted` points to the `aside` in `scratch`, and return how many it then has."""
    slot, total = aside, aside + count_bits(wanted)
    while slot < total:
        for _ in range(8):  # A few too many cost less than a loop whose end cannot be predicted.
            point = at + lowest_bit(wanted)
            scratch[np.uint64(slot)] = word_at(text, point - 8)
            scratch[np.uint64(slot + _ASIDE)] = word_at(text, point)
            scratch[np.uint64(slot + 2 * _ASIDE)] = first + count_bits(points & (wanted - 1) & ~wanted)
            wanted, slot = wanted & (wanted - 1), slot + 1
    return total


@inline
def parse_floats(
    text: Bytes, at: int, end: int, out: Array, first: int, size: int, scratch: Ints
) -> tuple[int, int]:
    """Read the numbers of `text[at:end]`, which starts at or after a blank, into `out[first:first + size]`.

    Return how many there are, and `end` or else the position of the first token that is no number. If there
    are fewer than `size`, zeros follow; if more, only the count is of use. `scratch` has `SCRATCH_WORDS`.
    """
    for i in range(size):
        out[np.uint64(first) + np.uint64(i)] = 0
    count = aside = misses = 0
    while at < end:
        blanks = matches(text, at, _BLANKS)
        if end - at < WIDTH:
            blanks &= ~(-1 << (end - at))
        last = highest_bit(blanks | 1)
        tokens = ~blanks & ~(-1 << last)  # Only those that end in this block.
        starts = tokens & ~(tokens << 1)
        points = _plain_points(text, at, tokens, starts)
        if points:
            if count + count_bits(points) <= size:
                zeros = (starts & matches(text, at, (_ZERO,))) << 1 & blanks
                aside = _put_aside(text, at, points, points & ~zeros, first + count, scratch, aside)
            at, count, misses = at + last + 1, count + count_bits(points), 0
        else:
            misses += 1  # The more often this happens, the longer until the next try.
            stop = min(at + WIDTH * misses * misses, end)
            while at < stop:
                if not is_blank(text[np.uint64(at)]):
                    value, after = parse_float(text, at, end)
                    if after < end and not is_blank(text[np.uint64(after)]):
                        return count, at
                    if count < size:
                        out[np.uint64(first + count)] = value
                    at, count = after, count + 1
                at += 1
        if aside > _ASIDE - WIDTH // 2 or at >= end:
            _convert(scratch, aside, out)
            aside = 0
    return count, end
