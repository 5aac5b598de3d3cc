"""Arrays worked out from indexes. From large cached ones, one process does that, and the others map the result."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.strings import Strings
from stoker.io.index_cache import SMALLEST_MAPPED, remembered


def derived(label: str, arrays: Sequence[Array], compute: Callable[[], Array]) -> Array:
    """Return `compute()`, which depends only on `label` and `arrays`. It must not be changed."""
    if 8 * sum(map(len, arrays)) < SMALLEST_MAPPED:
        return compute()
    once = functools.cache(compute)
    remembered(label, arrays, once)
    return remembered(label, arrays, once)  # Now it is mapped, so that what follows from it is shared too.


def taken(array: Array, records: Ints) -> Array:
    return derived("taken", [array, records], lambda: array[records])


def chained(arrays: Sequence[Array]) -> Array:
    return derived("chained", arrays, lambda: np.concatenate(arrays))


def arrays_of(*strings: Strings) -> list[Array]:
    return [array for each in strings for array in (each.data, each.starts, each.ends)]


def taken_strings(strings: Strings, records: Ints) -> Strings:
    return Strings(strings.data, taken(strings.starts, records), taken(strings.ends, records))


def chained_strings(strings: Sequence[Strings]) -> Strings:
    whole, arrays = functools.cache(lambda: Strings.concat(strings).pack()), arrays_of(*strings)
    data, offsets = (
        derived("bytes", arrays, lambda: whole()[0]),
        derived("offsets", arrays, lambda: whole()[1]),
    )
    return Strings.packed(data, offsets)


def repeats_in(ids: Strings) -> Ints:
    return derived("repeats", arrays_of(ids), ids.repeats)
