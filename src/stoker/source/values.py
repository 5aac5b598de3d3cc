"""Columns for what users' code returns: its streams are learnt from one record and checked on all."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.sparse import is_sparse
from stoker.core.stream import OBJECT, TEXT, Stream
from stoker.source.column import Column, Memo, Pieces, RecordError, copy_pieces, ones
from stoker.source.places import Need, Places, heaviest


def as_array(value: Any) -> Any:
    """Return numbers, lists of numbers and tensors as an array, and anything else as it is."""
    if type(value) is np.ndarray:
        return value
    if is_sparse(value):
        return value.tocsr()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        value = value.numpy(force=True)
    if isinstance(value, list | tuple | int | float) or hasattr(value, "__array__"):
        try:
            array = np.array(value)
        except ValueError:  # A ragged list.
            return value
        if isinstance(value, list | tuple) and not array.size:
            return array.astype(np.int64)  # Most likely no tokens.
        return array if array.dtype.kind in "biufc" else value
    return value


def stream_of(value: Any, *, timed: bool = True) -> Stream:
    """Return the stream that holds values like this one. `timed` says whether a first axis is time."""
    if isinstance(value, str):
        return TEXT
    if is_sparse(value):
        return Stream("sparse", value.shape[1:], timed=timed or value.shape[0] != 1)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return OBJECT
    timed = timed and value.ndim > 0
    return Stream.of_arrays(value.shape[timed:], value.dtype.newbyteorder("="), timed=timed)


def conform(value: Any, stream: Stream) -> Any:
    """Return a user's value in the form that `stream` has."""
    return value if stream.kind in ("text", "object") else as_array(value)


def owned(values: Iterable[Any]) -> list[Any]:
    """Return copies of the arrays among users' values, which their code may still refer to."""
    return [value.copy() if isinstance(value, np.ndarray) or is_sparse(value) else value for value in values]


def as_record(value: Any, origin: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not value:
        raise TypeError(f"{origin} must return a dict of streams, but returned {value!r:.60}")
    return value


class FieldColumn(Column):
    """One stream of the dicts that `read(records, memo)` yields. Each dict is made once for all streams."""

    def __init__(
        self,
        read: Callable[[Ints, Memo], Iterable[Mapping[str, Any]]],
        name: str,
        stream: Stream,
        lengths: Ints | None,
        size: int,
        *,
        exact: bool,
        inputs: Mapping[str, Column] | None = None,
    ) -> None:
        inputs = inputs or {}
        self.read, self.name, self.stream, self.inputs = read, name, stream, inputs
        self.lengths = lengths if stream.timed else ones(size)
        self.exact = exact or not stream.timed

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return owned(self._borrowed(records, memo))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        copy_pieces(self, self._borrowed, pieces, out, at)

    def _borrowed(self, records: Ints, memo: Memo) -> list[Any]:
        made, values = memo.shared(id(self.read), dict[int, Mapping[str, Any]]), []
        if new := [record for record in dict.fromkeys(records.tolist()) if record not in made]:
            made.update(zip(new, self.read(np.array(new), memo), strict=True))
        for record in records.tolist():
            if self.name not in made[record]:
                raise RecordError(f"it is missing: this record has only {list(made[record])}.")
            values.append(conform(made[record][self.name], self.stream))
        return values

    def needs(self, records: Ints) -> list[Need]:
        return [need for column in self.inputs.values() for need in column.needs(records)]

    def places(self) -> Places | None:
        known = {name: places for name, column in self.inputs.items() if (places := column.places())}
        chosen = known.get(self.name) or heaviest(known.values())
        return chosen and replace(chosen, slow=any(places.slow for places in known.values()))

    def rates(self) -> Array | None:
        return self.inputs[self.name].rates() if self.name in self.inputs else None
