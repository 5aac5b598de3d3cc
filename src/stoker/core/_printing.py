"""Printing numbers inside kernels. Each helper writes at `at` and returns the position after.

The caller makes room: `FLOAT_BYTES` for a float and `INT_BYTES` for an integer.
"""

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.jit import inline

FLOAT_BYTES = 14  # -1.234567e-308
INT_BYTES = 20

_REACH = 290


def _power_of_ten(exponent: int) -> tuple[float, float]:
    """Return the nearest double, and what it falls short by."""
    top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
    numerator, denominator = (top / bottom).as_integer_ratio()
    return top / bottom, (top * denominator - numerator * bottom) / (bottom * denominator)


_POWERS, _REMAINDERS = np.array([_power_of_ten(n) for n in range(-_REACH, _REACH + 1)]).T.copy()


@inline
def _print_digits(out: Bytes, at: int, value: int, count: int) -> int:
    """Print the last `count` digits of `value`, and return what is left of it."""
    rest = np.uint64(value)
    for i in range(count):
        tenth = rest // np.uint64(10)
        out[np.uint64(at + count - 1 - i)] = rest - tenth * np.uint64(10) + np.uint64(48)
        rest = tenth
    return int(np.int64(rest))


@inline
def print_int(out: Bytes, at: int, value: int) -> int:
    """Print as `%d` does."""
    out[np.uint64(at)] = 45
    at += value < 0
    count, rest = 1, np.uint64(abs(np.int64(value)))
    while rest >= np.uint64(10):
        count, rest = count + 1, rest // np.uint64(10)
    _print_digits(out, at, int(abs(np.int64(value))), count)
    return at + count


@inline
def _halves(value: float) -> tuple[float, float]:
    """Split a double into two whose products with other such halves are exact (Dekker)."""
    spread = value * 134217729.0
    high = spread - (spread - value)
    return high, value - high


@inline
def _round_scaled(value: float, exponent: int) -> int:
    """Return the integer nearest to `value * 10**exponent`, ties going to the even one."""
    power = _POWERS[np.uint64(_REACH + exponent)]
    scaled = value * power
    whole = int(scaled)
    excess = scaled - whole - 0.5
    if abs(excess) < 1e-7:  # Too close to call without the product's rounding error.
        (a, b), (c, d) = _halves(value), _halves(power)
        excess += a * c - scaled + a * d + b * c + b * d + value * _REMAINDERS[np.uint64(_REACH + exponent)]
        if abs(excess) < 1e-22:
            return whole + (whole & 1)
    return whole + int(excess > 0)


@inline
def print_float(out: Bytes, at: int, number: float) -> int:
    """Print as `%.7g` does. That is exact for every float32, and for doubles from 1e-280 to 1e280."""
    out[np.uint64(at)] = 45
    at += int(np.float64(number).view(np.int64) < 0)
    value = abs(float(np.float64(number)))
    if value == 0:
        out[at] = 48
        return at + 1
    if not value < np.inf:
        letters = 0x666E69 if value == np.inf else 0x6E616E  # "inf" and "nan", backwards
        out[at], out[at + 1], out[at + 2] = letters & 255, letters >> 8 & 255, letters >> 16
        return at + 3
    moved = 0
    if not 1e-280 <= value <= 1e280:
        value, moved = (value * 1e60, -60) if value < 1 else (value / 1e60, 60)
    exponent = ((int(np.float64(value).view(np.int64)) >> 52) - 1023) * 78913 >> 18  # Times log10(2).
    exponent += int(value >= _POWERS[np.uint64(_REACH + exponent + 1)])
    digits = _round_scaled(value, 6 - exponent)
    if digits == 10_000_000:
        digits, exponent = 1_000_000, exponent + 1
    exponent += moved
    plain = -4 <= exponent < 7
    point = exponent + 1 if plain else 1  # How many digits stand before the point.
    if point > 0:
        for i in range(6, -1, -1):
            digits = _print_digits(out, at + i + (i >= point), digits, 1)
        out[np.uint64(at + point)] = 46
        at += 8
    else:
        out[at], out[at + 1] = 48, 46
        _print_digits(out, at + 2, digits, 7 - point)
        at += 9 - point
    while out[np.uint64(at - 1)] == 48:
        at -= 1
    at -= int(out[np.uint64(at - 1)] == 46)
    if plain:
        return at
    out[at], out[at + 1] = 101, 45 if exponent < 0 else 43
    count = 2 if abs(exponent) < 100 else 3
    _print_digits(out, at + 2, abs(exponent), count)
    return at + 2 + count
