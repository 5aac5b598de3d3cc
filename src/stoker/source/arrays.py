"""`from_arrays`: a source from data in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core.errors import StokerError
from stoker.core.sparse import SparseRows, is_sparse
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.base import Indexed, Source
from stoker.source.column import Column, RecordError, check_value
from stoker.source.memory_columns import ArrayColumn, ListColumn, SparseArrayColumn, TextColumn
from stoker.source.table import Table
from stoker.source.values import as_array, stream_of


def from_arrays(
    streams: Mapping[str, Any] | None = None, /, *, ids: Iterable[str] | None = None, **named: Any
) -> Source:
    """Return a source with these streams. The ids default to "0", "1", ...

    An array or sparse matrix has one row per record, and no time axis. A list has one item per record: an
    array or sparse matrix whose first axis is time, a uint8 image (height, width, channels), a number or a
    string. Arrays are read in place; lists are copied.

    >>> source = from_arrays(feats=[np.zeros((5, 2)), np.ones((3, 2))], speaker=np.array([7, 9]))
    >>> source["1"]["feats"].shape, int(source["1"]["speaker"])
    ((3, 2), 9)
    """
    given = streams if isinstance(streams, Mapping | None) else {"data": streams}
    named = {**(given or {}), **named}
    sizes = {name: values.shape[0] if is_sparse(values) else len(values) for name, values in named.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"expected one or more streams with the same number of records; got {sizes}")
    size = next(iter(sizes.values()))
    keys = Strings.numbers(np.arange(size)) if ids is None else Strings.of(map(str, ids))
    if len(keys) != size:
        raise ValueError(f"there are {len(keys)} ids for {size} records")
    return Indexed(Table(keys, {name: _column(name, values, keys) for name, values in named.items()}))


def _column(name: str, values: Any, ids: Strings) -> Column:
    if is_sparse(values):
        return SparseArrayColumn(SparseRows.of(values), values.shape[1])
    if isinstance(values, Mapping):
        raise TypeError(
            f"{name!r} must be an array or a list; for a dict, pass its values, and its keys as ids="
        )
    if hasattr(values, "__array__") and (array := np.asarray(values)).dtype.kind in "biufc":
        return ArrayColumn(array)
    return column_of(
        name, [value if isinstance(value, np.ndarray) else as_array(value) for value in values], ids
    )


def column_of(name: str, values: Sequence[Any], ids: Strings, stream: Stream | None = None) -> Column:
    """Return a column that holds these values, one for each record. By default it learns the stream from them."""
    if not values:
        return ArrayColumn(np.zeros(0, np.float32), np.zeros(0, np.int64))
    stream = stream or _common_stream(values)
    if stream.kind == "text" and all(isinstance(value, str) for value in values):
        return TextColumn(Strings.of(values))
    if stream.kind in ("text", "object") or stream.shape is None:
        return ListColumn(values, stream)
    for i, value in enumerate(values):
        try:
            check_value(value, stream, None)
        except RecordError as error:
            raise StokerError(f"record {ids[i]!r}, stream {name!r}: {error}") from None
    lengths = np.array([value.shape[0] for value in values], np.int64) if stream.timed else None
    if stream.kind == "sparse":
        return SparseArrayColumn(
            SparseRows.concat([SparseRows.of(value) for value in values]), stream.shape[0], lengths
        )
    frames = (
        np.concatenate(values, dtype=stream.dtype, casting="unsafe")
        if stream.timed
        else np.array(values, stream.dtype)
    )
    return ArrayColumn(frames, lengths, stream)


def _common_stream(values: Sequence[Any]) -> Stream:
    stream = stream_of(values[0])
    if not stream.is_array:
        return stream
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if stream.dtype == np.uint8 and len(stream.frame_shape) == 2:
        shapes = {array.shape for array in arrays}
        return replace(stream, timed=False, shape=shapes.pop() if len(shapes) == 1 else None)
    dtype = np.result_type(*({array.dtype for array in arrays if array.size} or {stream.dtype}))
    return Stream.of_arrays(stream.shape, dtype, timed=stream.timed)
