"""Kaldi's random numbers, draw for draw, whatever the C library of this machine."""

from collections import deque
from collections.abc import MutableSequence
from typing import Any

from stoker.formats.kaldi.cursor import float32

_MASK = 2**32 - 1


class Rand:
    """glibc's `rand()` after `srand(seed)`, and the draws that Kaldi builds on it.

    >>> Rand(1)()
    1804289383
    """

    def __init__(self, seed: int) -> None:
        state = [((seed & _MASK) ^ 2**31) - 2**31 or 1]
        while len(state) < 31:
            state.append(16807 * state[-1] % 2147483647)
        self._state = deque(state + state[:3], 31)
        for _ in range(310):
            self()

    def __call__(self) -> int:
        value = (self._state[0] + self._state[28]) & _MASK
        self._state.append(value)
        return value >> 1

    def integer(self, first: int, last: int) -> int:
        """Return one of `first..last`, both included."""
        return first if first == last else first + self() % (last - first + 1)

    def chance(self, probability: float) -> bool:
        """Return true with a probability, which must be a float32."""
        return probability == 1 or (probability != 0 and float32(self()) < 2**31 * probability)


def shuffle_in_place(items: MutableSequence[Any], seed: int) -> None:
    """Shuffle as libstdc++'s `std::shuffle` does with `std::mt19937(seed)`."""
    import random

    state = [seed & _MASK]
    for i in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + i) & _MASK)
    twister = random.Random()
    twister.setstate((3, (*state, 624), None))

    def below(limit: int) -> int:
        while (product := twister.getrandbits(32) * limit) & _MASK < 2**32 % limit:
            pass
        return product >> 32

    def swap(i: int, j: int) -> None:
        items[i], items[j] = items[j], items[i]

    count = len(items)
    alone = count if count >= 2**16 else 2 - count % 2  # Below 2**16, one draw serves two swaps.
    for i in range(1, min(alone, count)):
        swap(i, below(i + 1))
    for i in range(alone, count, 2):
        first, second = divmod(below((i + 1) * (i + 2)), i + 2)
        swap(i, first)
        swap(i + 1, second)
