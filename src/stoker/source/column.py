"""A column is one stream of every record of a source: its lengths, and the code that reads it.

A format subclasses the column that suits it and writes one method:

| Subclass       | Method | For                                                            |
|----------------|--------|----------------------------------------------------------------|
| `Column`       | `load` | whatever is decoded one record at a time                       |
| `DenseColumn`  | `fill` | arrays that go straight to their place, a whole batch per call |
| `SparseColumn` | `rows` | sparse rows, a whole batch per call                            |

Columns are called from many threads at once, and are pickled for worker processes. A bad record raises
`FormatError`; the caller finds out which record it was and adds the key.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from stoker.core import lazy, memory
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.source.places import Need, Places

T = TypeVar("T")


class Memo:
    """Lives for one fill of all streams, so that columns which share a decoding step can do it once."""

    def __init__(self) -> None:
        self.drew = False  # Whether a user's function has drawn from its `rng`.
        self._values: dict[Hashable, Any] = {}

    def shared(self, owner: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` returned when `owner` first asked."""
        if owner not in self._values:
            self._values[owner] = make()
        value: T = self._values[owner]
        return value


@dataclass(frozen=True, slots=True, eq=False)
class Pieces:
    """Frames `starts[i] .. starts[i] + counts[i]` of `records[i]`. A record may occur many times."""

    records: Ints
    starts: Ints
    counts: Ints
    memo: Memo

    @classmethod
    def whole(cls, column: "Column", records: Ints, memo: Memo) -> "Pieces":
        """Return all the frames that these records have in a column."""
        assert column.lengths is not None
        return cls(records, np.zeros(len(records), np.int64), column.lengths[records], memo)

    def take(self, which: Array) -> "Pieces":
        return Pieces(self.records[which], self.starts[which], self.counts[which], self.memo)

    def of(self, records: Ints) -> "Pieces":
        """Return the same frames of other records."""
        return Pieces(records, self.starts, self.counts, self.memo)

    def gather(self, column: "Column") -> tuple[Array, Ints]:
        """Return these frames of an array stream end to end, and where each piece starts, followed by their total."""
        at = offsets_of(self.counts)
        out = memory.empty((int(at[-1]), *column.stream.frame_shape), column.stream.dtype)
        column.fill(self, out, at[:-1])
        return out, at


class Column(ABC):
    """One stream of every record. A stream without a time axis has one frame per record."""

    stream: Stream
    lengths: Ints | None
    """The frames in each record, or `None` if they are known only once it is read."""
    exact = True
    """False if a user's function may have changed the lengths. `fill` and `rows` then check them."""
    sliceable = False
    """Whether reading part of a record costs only that part."""
    light = False
    """Whether all values can be had without decoding audio, images or features: speakers, text, numbers."""

    @abstractmethod
    def load(self, records: Ints, memo: Memo) -> list[Any]:
        """Return the values of whole records. They belong to the caller."""

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        """Write piece `i` to `out[at[i]:]`. `out` is contiguous, of shape (frames, *stream.shape)."""
        copy_pieces(self, self.load, pieces, out, at)

    def rows(self, pieces: Pieces) -> SparseRows:
        """Return the frames of a sparse stream, piece after piece."""
        starts, stops = pieces.starts.tolist(), (pieces.starts + pieces.counts).tolist()
        values = _checked(self, self.load, pieces)
        rows = {i: SparseRows.of(value).slice(starts[i], stops[i]) for i, value in values}
        return SparseRows.concat([rows[i] for i in range(len(rows))])

    def needs(self, records: Ints) -> list[Need]:
        """Return the byte ranges that reading these whole records will ask for."""
        return []

    def places(self) -> Places | None:
        """Return where the records lie in their files, if they do."""
        return None

    def rates(self) -> Array | None:
        """Return the frame rate of each record, if the stream's own `rate` may not tell it."""
        return None

    def undecoded(self) -> "Column | None":
        """Return the same records as lazy objects that a built-in transform can decode in part.

        They may also be the values themselves, borrowed and not to be changed.
        """
        return None


def ones(count: int) -> Ints:
    """Return the lengths of a stream without a time axis. They take no memory."""
    return lazy.constant(np.int64(1), count)


class DenseColumn(Column):
    """Arrays of known lengths. Subclasses write `fill`."""

    @abstractmethod
    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None: ...

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        out, at = Pieces.whole(self, records, memo).gather(self)
        if not self.stream.timed:
            return [out[i, ...] for i in range(len(out))]
        return [out[start:stop] for start, stop in zip(at[:-1].tolist(), at[1:].tolist(), strict=True)]


class SparseColumn(Column):
    """Sparse rows of known lengths, of dimension `stream.shape[0]`. Subclasses write `rows`."""

    @abstractmethod
    def rows(self, pieces: Pieces) -> SparseRows: ...

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        pieces = Pieces.whole(self, records, memo)
        rows, at = self.rows(pieces), offsets_of(pieces.counts).tolist()
        return [rows.slice(at[i], at[i + 1]).matrix(self.stream.frame_shape[0]) for i in range(len(records))]


_Decode = Callable[[Ints, Memo], Iterable[Any]]


def copy_pieces(column: Column, decode: _Decode, pieces: Pieces, out: Array, at: Ints) -> None:
    """Fill from the values that `decode` yields. Each need last only until the next is asked for.

    For users' arrays that spares the copy which `load` must make, and is 1.6 times as fast.
    """
    starts, counts, firsts = pieces.starts.tolist(), pieces.counts.tolist(), at.tolist()
    for i, value in _checked(column, decode, pieces):
        frames = value[starts[i] : starts[i] + counts[i]] if column.stream.timed else value
        out[firsts[i] : firsts[i] + counts[i]] = frames


def _checked(column: Column, decode: _Decode, pieces: Pieces) -> Iterator[tuple[int, Any]]:
    """Yield each piece's number and its record's value, which is decoded once."""
    assert column.lengths is not None
    wanted: dict[int, list[int]] = {}
    for i, record in enumerate(pieces.records.tolist()):
        wanted.setdefault(record, []).append(i)
    records = np.fromiter(wanted, np.int64, len(wanted))
    values, lengths = decode(records, pieces.memo), column.lengths[records].tolist()
    for value, length, numbers in zip(values, lengths, wanted.values(), strict=True):
        check_value(value, column.stream, length)
        yield from ((i, value) for i in numbers)


class Computed(Column):
    """A column that is worked out from the same records of `base`."""

    base: Column

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(records)

    def places(self) -> Places | None:
        return self.base.places()

    def rates(self) -> Array | None:
        return self.base.rates()


class Rearranged(Computed):
    """A column that only picks or repeats the frames of `base`, so that it is `base` which is worth caching."""

    records: Ints | None = None  # The record of `base` that each comes from, unless it is the same.
    step = 1  # The frames of `base` for each of its own.

    def in_base(self, records: Ints) -> Ints:
        return records if self.records is None else self.records[records]

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(self.in_base(records))

    def places(self) -> Places | None:
        places = self.base.places()
        return places if places is None or self.records is None else places.take(self.records)

    def rates(self) -> Array | None:
        rates = self.base.rates() if self.step == 1 else None
        return rates if rates is None or self.records is None else lazy.taken(rates, self.records)


class RecordError(StokerError):
    """A record does not fit its stream. The caller knows the record and the stream, and names them."""


def check_value(value: Any, stream: Stream, length: int | None) -> None:
    """Raise unless `value` has the stream's shape and type and, if given, this many frames."""
    shape, axes = getattr(value, "shape", None), stream.timed or stream.kind == "sparse"
    fits = shape is not None and len(shape) >= axes and (stream.shape is None or shape[axes:] == stream.shape)
    if not fits or (
        value.dtype != stream.dtype and stream.kind != "sparse" and not _holds(stream.dtype, value)
    ):
        found = type(value).__name__ if shape is None else f"{value.dtype} {shape}"
        raise RecordError(f"expected {stream} like the other records, but found {found}.")
    if axes and length is not None and value.shape[0] != length:
        raise RecordError(
            f"the plan counts {length} frames, but there are {value.shape[0]}. An index must give the true "
            "length. A function that changes the length of a stream that is packed or cut must declare it: "
            "stoker.transforms.Apply(function, length=lambda n: ...), or map(function, lengths={...})."
        )


def _holds(dtype: np.dtype[Any], value: Array) -> bool:
    """Tell whether `value` can be stored as `dtype` with no loss but the rounding of floats."""
    return not value.size or np.can_cast(value.dtype, dtype, "same_kind" if dtype.kind == "f" else "safe")
