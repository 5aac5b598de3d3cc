"""Parsing decimal numbers inside kernels. Every text format uses these."""

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.jit import inline

_POWERS = np.array([float(f"1e{n}") for n in range(309)])
_MOST_DIGITS = 18  # What an int64 always holds.


@inline
def _digit(text: Bytes, at: int) -> int:
    """Return the digit at `at`, or a number above 9. The unsigned index spares a test for negatives."""
    return int(np.uint8(text[np.uint64(at)] - np.uint8(48)))


@inline
def parse_int(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the integer at `at` and the position after it, which is `at` if there is none.

    More than 18 digits count as no integer. The caller checks what follows the number.
    """
    first = at + 1 if at < end and (text[at] == 45 or text[at] == 43) else at
    value, after = 0, first
    while after < end and _digit(text, after) <= 9:
        value = value * 10 + _digit(text, after)
        after += 1
    if after == first or after - first > _MOST_DIGITS:
        return 0, at
    return (-value if text[at] == 45 else value), after


@inline
def _spells(text: Bytes, at: int, end: int, word: int, size: int) -> bool:
    """Tell whether the letters at `at`, in any case, are those packed into `word`."""
    if at + size > end:
        return False
    letters = 0
    for i in range(size):
        letters = letters << 8 | (int(text[at + i]) | 32)
    return letters == word


@inline
def _parse_word(text: Bytes, at: int, end: int) -> tuple[float, int]:
    if _spells(text, at, end, 0x696E66, 3):  # "inf", and then perhaps "inity"
        return np.inf, at + (8 if _spells(text, at + 3, end, 0x696E697479, 5) else 3)
    if _spells(text, at, end, 0x6E616E, 3):  # "nan"
        return np.nan, at + 3
    return 0.0, at


@inline
def _long_mantissa(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the leading significant digits of `text[at:end]`, and how many digits were left off."""
    mantissa = left_off = 0
    for i in range(at, end):
        if text[i] != 46:
            if mantissa < 10 ** (_MOST_DIGITS - 1):
                mantissa = mantissa * 10 + _digit(text, i)
            else:
                left_off += 1
    return mantissa, left_off


@inline
def parse_float(text: Bytes, at: int, end: int) -> tuple[float, int]:
    """Return the number at `at` and the position after it, which is `at` if there is none.

    Takes `1`, `-.5`, `5.e1`, `inf` and `nan`. The caller checks what follows the number. The result is
    the nearest double for up to 15 digits and powers of ten up to 22, and within two steps of it beyond.
    """
    if at >= end:
        return 0.0, at
    negative = text[np.uint64(at)] == 45
    first = at + (negative | (text[np.uint64(at)] == 43))
    mantissa, power, after = 0, 0, first
    while after < end and _digit(text, after) <= 9:
        mantissa = mantissa * 10 + _digit(text, after)
        after += 1
    digits = after - first
    if after < end and text[np.uint64(after)] == 46:
        after += 1
        while after < end and _digit(text, after) <= 9:
            mantissa = mantissa * 10 + _digit(text, after)
            after += 1
            power -= 1
        digits -= power
    if digits == 0:
        value, after = _parse_word(text, first, end)
        return (-value if negative else value), (at if after == first else after)
    if digits > _MOST_DIGITS:
        mantissa, left_off = _long_mantissa(text, first, after)
        power += left_off
    if after < end and text[np.uint64(after)] | 32 == 101:
        exponent, past = parse_int(text, after + 1, end)
        if past > after + 1:
            power, after = power + exponent, past
    value = float(mantissa)
    if power < 0:
        if power < -308:
            value, power = value / 1e308, max(power + 308, -308)
        value /= _POWERS[np.uint64(-power)]
    elif power > 0 and mantissa:
        value = value * _POWERS[np.uint64(power)] if power <= 308 else np.inf
    return (-value if negative else value), after
