"""What follows from large cached indexes. One process of a machine works it out, and the others map the result."""

import hashlib
import io
import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, as_bytes, offsets_of, runs
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.io.index import code_version
from stoker.io.index_cache import building, entry_path, place_in_entry, read_entry, write_entry

T = TypeVar("T")
R = TypeVar("R", bound=Array | Strings | tuple[Array, ...])

_VERSION = "derived"
# The packages whose code works the results out.
_LAYERS = ("core", "io", "plan", "source", "formats", "transforms", "corpora", "reader")
FEWEST_REMEMBERED = 1 << 18
PORTION = 1 << 15  # The records that are looked at at a time. They stay in the processor's cache.
# Results that differ from epoch to epoch would pile up. Of those that nobody has just opened, so much is kept.
_KEPT_BYTES, _IN_USE_SECONDS = 1 << 32, 3600


def remembered(function: Callable[..., R], *arguments: Any) -> R:
    """Return `function(*arguments)`, which must depend on nothing else, and must not be changed."""
    if not (path := _path_for(function, arguments)):
        return function(*arguments)
    if not (entry := read_entry(path, _VERSION)):
        with building(path):
            if not (entry := read_entry(path, _VERSION)):
                result = function(*arguments)
                _write(path, result)
                if not (entry := read_entry(path, _VERSION)):  # Mapped, what follows from it is shared too.
                    return result
    kind, found = entry[0]["type"], tuple(entry[1].values())
    return cast(R, Strings.packed(*found) if kind == "Strings" else found if kind == "tuple" else found[0])


def _write(path: Path, result: Any) -> None:
    arrays = (
        result.pack() if isinstance(result, Strings) else result if isinstance(result, tuple) else [result]
    )
    header = {"version": _VERSION, "type": type(result).__name__}
    if write_entry(path, header, {str(i): array for i, array in enumerate(arrays)}) > _KEPT_BYTES >> 12:
        _trim(path.parent)  # Small entries are left to the monthly sweep.


class _ArrayFinder(pickle.Pickler):
    """Pickles all but the arrays, which it lists."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.fast = True  # Blind to which objects are one and the same.
        self.arrays: list[Array] = []
        self.most_records = 0

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            self.most_records = max(self.most_records, value.size if value.dtype != np.uint8 else 0)
            return value.dtype.str, value.shape
        if isinstance(value, lazy.Recipe):
            self.most_records = max(self.most_records, len(value))
        return (value.data, value.starts, value.ends) if type(value) is Strings else None


def _path_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Path | None:
    """Return the entry for a call, if it is over many records that are not only in this process."""
    if all(isinstance(each, np.ndarray) and each.size < FEWEST_REMEMBERED for each in arguments):
        return None
    finder = _ArrayFinder(call := io.BytesIO())
    try:
        finder.dump((function, arguments))
    except (pickle.PicklingError, TypeError, AttributeError):
        return None  # Such as with a session in the options for a server.
    if finder.most_records < FEWEST_REMEMBERED:
        return None
    distinct = {id(array): array for array in finder.arrays}
    places = {number: place_in_entry(array) for number, array in distinct.items()}
    if not any(places.values()) and any(array.size >= finder.most_records for array in finder.arrays):
        return None
    names = {number: (place or _checksum(distinct[number])).encode() for number, place in places.items()}
    key = code_version(*_LAYERS), call.getvalue(), *(names[id(array)] for array in finder.arrays)
    return entry_path(*key).with_suffix(".derived")


def _checksum(array: Array) -> str:
    array = array[:1] if lazy.is_constant(array) else array
    return hashlib.sha256(as_bytes(np.ascontiguousarray(array)).data).hexdigest()


def _trim(folder: Path) -> None:
    with suppress(OSError):
        entries = sorted(
            ((path.stat(), path) for path in folder.glob("*.derived")), key=lambda e: -e[0].st_atime
        )
        idle = [(status, path) for status, path in entries if time.time() - status.st_atime > _IN_USE_SECONDS]
        for (_, path), total in zip(idle, np.cumsum([status.st_size for status, _ in idle]), strict=True):
            if total > _KEPT_BYTES:
                os.unlink(path)


def in_portions(function: Callable[[slice], T], count: int) -> list[T]:
    """Return `function` of each span of `count` records, using this process's cores. No records are one span."""
    spans = [slice(start, min(start + PORTION, count)) for start in range(0, max(count, 1), PORTION)]
    return map_threads(function, spans) if len(spans) > 1 else [function(spans[0])]


class NumberSummary(NamedTuple):
    least: Any
    most: Any
    total: Any


def summary(values: Array) -> NumberSummary:
    """Return the extremes and the sum of some numbers. Those of none are 0."""
    if not len(values):
        return NumberSummary(0, 0, 0)
    if lazy.is_constant(values):
        return NumberSummary(value := values[0].item(), value, value * len(values))
    return NumberSummary(*remembered(_summary, values).tolist())


def _summary(values: Array) -> Array:
    def of(span: slice) -> list[Any]:
        some = values[span]
        return [some.min().item(), some.max().item(), some.sum().item()]

    least, most, totals = zip(*in_portions(of, len(values)), strict=True)
    return np.array([min(least), max(most), sum(totals)])


def distinct(values: Array) -> Array:
    """Return `np.unique(values)`, of which there should be few."""
    return remembered(_distinct, values)


def _distinct(values: Array) -> Array:
    def of(span: slice) -> Array:
        some = values[span]
        return np.unique(some[runs(some)[:-1]])

    return np.unique(np.concatenate(in_portions(of, len(values))))


def changes(values: Array) -> Ints:
    """Return `runs(values)`, of which there should be few."""
    return remembered(_changes, values)


def _changes(values: Array) -> Ints:
    def within(span: slice) -> Ints:
        return runs(values[span.start : span.stop + 1])[1:-1] + int(span.start)

    bounds: Ints = np.concatenate([[0], *in_portions(within, len(values)), [len(values)]])
    return bounds if len(values) else bounds[:1]


def flagged(flags: Array) -> Ints:
    """Return `np.flatnonzero(flags)`. Of many records, only where each run of them starts takes memory."""
    if len(flags) < lazy.FEWEST_LAZY:
        return np.flatnonzero(flags)
    if lazy.is_constant(flags):
        return lazy.all_but(len(flags) if flags[0] else 0)
    return lazy.counting(*remembered(_flagged_runs, flags))


def _flagged_runs(flags: Array) -> tuple[Ints, Ints]:
    edges = _changes(flags)[0 if flags[0] else 1 :]
    starts, stops = edges[:-1:2], edges[1::2]
    return offsets_of(stops - starts), starts.copy()


def first_flagged(flags: Array) -> int | None:
    return int(records[0]) if len(records := flagged(flags)) else None
