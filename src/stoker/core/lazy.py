"""A value for each of many records, worked out only for the records that are looked at.

A rank reads a small share of a large corpus, so composing sources must not cost it every record. From
`FEWEST_LAZY` records on, the functions here return a recipe in place of an array or of `Strings`. Indexing a recipe
works out those records alone. Any other use works out all of them, once: that is slower, but gives the same.

The functions in a recipe must depend on their arguments alone, and pickle by name.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stoker.core.arrays import Array, Bytes, Ints, grouped, offsets_of, stable_order
from stoker.core.strings import Strings, check_string_count

V = TypeVar("V", Array, Strings)
Which = Ints | slice

FEWEST_LAZY = 1 << 16  # Low, since a large corpus may be made of hundreds of small ones.
_FEWEST_SORTED = 1 << 14  # So many records are looked up several times as fast in rising order.


def rowwise(
    function: Callable[..., V], first: Array | Strings, *others: Array | Strings | None, **options: Any
) -> V:
    """Return `function` of these columns and options. Its item `i` depends only on item `i` of each column.

    A column that is `None` is passed as that.

    >>> rowwise(np.add, np.array([1, 2]), constant(10, 2))
    array([11, 12])
    """
    count, columns = len(first), (first, *others)
    if count < FEWEST_LAZY or not all(column is None or is_constant(column) for column in columns):
        return cast(V, _lazy(count, _rowwise, partial(function, **options), columns))
    return cast(V, taken(_rowwise(slice(0, 1), partial(function, **options), columns), constant(0, count)))


def taken(values: V, records: Ints) -> V:
    """Return `values[records]`."""
    same = is_constant(values) or is_constant(records)
    if same and len(records) >= FEWEST_LAZY and not isinstance(values, Strings):
        return constant(values[records[0]], len(records))
    return cast(V, _lazy(len(records), _taken, values, records))


def positions_in(rising: Array, values: Array) -> Ints:
    """Return `np.searchsorted(rising, values)`."""
    search: Callable[..., Any] = partial(np.searchsorted, rising)
    return cast(Ints, rowwise(search, values))


def chained(columns: Sequence[V]) -> V:
    """Return one or more columns end to end."""
    if len(columns) == 1:
        return columns[0]
    columns = [each for column in columns for each in _links(column)]
    firsts = offsets_of(np.array([len(column) for column in columns]))
    if firsts[-1] < FEWEST_LAZY:
        return cast(V, _joined([_at(column, slice(None)) for column in columns]))
    starts = _joined([_at(column, slice(0, 1)) for column in columns])
    if all(map(is_constant, columns)):
        return cast(V, _lazy(int(firsts[-1]), _repeated, starts, np.unique(firsts)))
    return cast(V, _lazy(int(firsts[-1]), _chained, columns, firsts, getattr(starts, "dtype", None)))


def constant(value: Any, count: int) -> Array:
    """Return a number `count` times. It takes no memory."""
    return np.broadcast_to(value, (count,))


def is_constant(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.strides == (0,)


def repeated(values: Array, bounds: Ints) -> Array:
    """Return `values[k]` for the records from `bounds[k]` to `bounds[k + 1]`. The first bound is 0."""
    return cast(Array, _lazy(int(bounds[-1]), _repeated, values, bounds))


def counting(bounds: Ints, starts: Ints) -> Ints:
    """Return the numbers from `starts[k]` on, for the records from `bounds[k]` to `bounds[k + 1]`.

    >>> counting(np.array([0, 2, 5]), np.array([10, 4]))
    array([10, 11,  4,  5,  6])
    """
    return cast(Ints, _lazy(int(bounds[-1]), _counting, bounds, starts))


def all_but(count: int, excluded: Sequence[int] = ()) -> Ints:
    """Return the numbers below `count` that are not excluded."""
    gaps = np.array([-1, *sorted(excluded), count])
    return counting(offsets_of(np.diff(gaps) - 1), gaps[:-1] + 1)


def _lazy(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return what `function(which, *arguments)` gives for all of `count` records, or a recipe for that."""
    if count < FEWEST_LAZY:
        return function(slice(0, count), *arguments)
    kind = _LazyStrings if isinstance(function(slice(0, 1), *arguments), Strings) else _LazyArray
    return kind(count, function, arguments)


def _links(column: Any) -> Sequence[Any]:
    """Return the columns that one is a chain of, so that chains of chains do not nest."""
    return column._arguments[0] if isinstance(column, Recipe) and column._function is _chained else [column]


def _at(values: Any, which: Which) -> Any:
    if isinstance(values, Strings) and not isinstance(which, slice):
        return values.take(which)
    found = values[which]
    return found.copy() if is_constant(found) else found  # Kernels take contiguous arrays.


def _joined(columns: Sequence[Any]) -> Any:
    return Strings.concat(columns) if isinstance(columns[0], Strings) else np.concatenate(columns)


def _rowwise(which: Which, function: Callable[..., Any], columns: Sequence[Any]) -> Any:
    return function(*(None if column is None else _at(column, which) for column in columns))


def _taken(which: Which, values: Any, records: Ints) -> Any:
    return _at(values, records[which])


def _chained(which: Which, columns: Sequence[Any], firsts: Ints, dtype: np.dtype[Any] | None) -> Any:
    found, order = [], None
    if isinstance(which, slice):
        for k in range(*_touched(firsts, which)):
            found.append(_at(columns[k], slice(max(which.start - firsts[k], 0), which.stop - firsts[k])))
    else:
        numbers = np.searchsorted(firsts, which, "right") - 1
        groups = grouped(numbers)
        for group in groups:
            found.append(_at(columns[k := numbers[group[0]]], which[group] - firsts[k]))
        order = np.concatenate(groups).argsort() if len(groups) > 1 else None
    values = found[0] if len(found) == 1 else _joined(found or [_at(columns[0], slice(0, 0))])
    values = values if dtype is None else values.astype(dtype, copy=False)
    return values if order is None else values.take(order)


def _touched(bounds: Ints, span: slice) -> tuple[int, int]:
    """Return the first of the ranges between `bounds` that a span touches, and the one after the last."""
    first = int(np.searchsorted(bounds, span.start, "right")) - 1
    return first, max(int(np.searchsorted(bounds, span.stop)), first)


def _repeated(which: Which, values: Array, bounds: Ints) -> Array:
    if not isinstance(which, slice):
        return values[np.searchsorted(bounds, which, "right") - 1]
    first, last = _touched(bounds, which)
    return values[first:last].repeat(np.diff(bounds[first : last + 1].clip(which.start, which.stop)))


def _counting(which: Which, bounds: Ints, starts: Ints) -> Ints:
    if not isinstance(which, slice):
        runs = np.searchsorted(bounds, which, "right") - 1
        return which + (starts[runs] - bounds[runs])
    first, last = _touched(bounds, which)
    shifts = _repeated(which, starts[first:last] - bounds[first:last], bounds[first : last + 1])
    return shifts + np.arange(which.start, which.stop)


class Recipe:
    """The values of `count` records. `function(which, *arguments)` returns those of a slice or an array of them."""

    def __init__(self, count: int, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._count, self._function, self._arguments = count, function, arguments
        # Each layer of columns asks for the same records in turn.
        self._last: tuple[bytes, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._count, self._function, self._arguments)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _all(self) -> Any:
        return self._function(slice(0, self._count), *self._arguments)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, int | np.integer):
            return self.take(np.array([which]))[0]
        if not isinstance(which, slice):
            return self._all[which] if np.asarray(which).dtype == bool else self.take(which)
        span = range(self._count)[which]
        if "_all" in vars(self) or span.step != 1 or len(span) == self._count:
            return self._all[which]
        return self._function(slice(span.start, span.start + len(span)), *self._arguments)

    def take(self, positions: Ints) -> Any:
        positions = np.asarray(positions, np.int64)
        if (
            "_all" in vars(self)
            or positions.ndim != 1
            or positions.view(np.uint64).max(initial=0) >= self._count
        ):
            return self._all.take(positions)  # It knows what to do with positions from the end, or past it.
        if len(positions) < _FEWEST_SORTED:
            if (last := self._last) is None or last[0] != positions.tobytes():
                last = self._last = positions.tobytes(), self._function(positions, *self._arguments)
            return last[1] if isinstance(last[1], Strings) else last[1].copy()
        order, back = stable_order(positions), np.empty_like(positions)
        back[order] = np.arange(len(order))
        return self._function(positions[order], *self._arguments).take(back)


class _LazyArray(Recipe, NDArrayOperatorsMixin):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._all, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(x._all if isinstance(x, Recipe) else x for x in inputs), **options)

    def __iter__(self) -> Any:
        return iter(self._all)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._all, name)


class _LazyStrings(Recipe, Strings):
    def __init__(self, count: int, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        check_string_count(count)
        super().__init__(count, function, arguments)

    data: Bytes = property(lambda self: self._all.data)  # type: ignore[assignment]
    starts: Ints = property(lambda self: self._all.starts)  # type: ignore[assignment]
    ends: Ints = property(lambda self: self._all.ends)  # type: ignore[assignment]
