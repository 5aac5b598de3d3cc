"""One training step's arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

T = TypeVar("T")


class StreamData(NamedTuple):
    """One stream of a batch: the padded data, and the number of real frames in each row."""

    data: Any
    lengths: Any

    @property
    def offsets(self) -> Any:
        """Where each record starts when they lie end to end, as under `Packed`, and then their total: int32."""
        lengths = self.lengths
        if hasattr(lengths, "is_cuda"):
            offsets = lengths.new_zeros(len(lengths) + 1)
            offsets[1:] = lengths.cumsum(0)
            return offsets.int()
        xp = np if isinstance(lengths, np.ndarray) else lengths.__array_namespace__()
        return xp.pad(lengths.cumsum(), (1, 0)).astype(np.int32)


class _Names(Generic[T]):
    """A string for each row, made into a list only if somebody looks."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_{name}"

    def __get__(self, batch: "Batch | None", owner: type) -> T:
        names = getattr(batch, self._name, None)
        if not (names is None or isinstance(names, list)):
            setattr(batch, self._name, names := list(names))
        return cast(T, names)

    def __set__(self, batch: "Batch", names: Sequence[str] | None) -> None:
        setattr(batch, self._name, names)


# Lightning and FSDP cast a dataclass field by field. Any other mapping they rebuild from its items alone.
@dataclass(init=False, repr=False, eq=False)
class Batch(Mapping[str, StreamData]):
    """Maps stream names to `(data, lengths)`. It belongs to the caller and is never overwritten.

    `data` is (rows, frames, ...) for sequences, and (rows, ...) under `Frames` and for streams without
    a time axis. Sparse data is one CSR matrix with a row per real frame. Text is a list of `str`.
    `ids` has the id of each row's record, and the empty string for a row without one. `corpus` and `weights`
    (from a mix or multilingual egs) and `resets` (under `Truncated`) have one value per row, or are `None`.
    """

    _streams: Mapping[str, StreamData]
    ids: _Names[list[str]] = _Names()
    corpus: _Names[list[str] | None] = _Names()
    weights: Any = None
    resets: Any = None

    def __init__(
        self,
        _streams: Mapping[str, StreamData],
        ids: Sequence[str] = (),
        corpus: Sequence[str] | None = None,
        weights: Any = None,
        resets: Any = None,
    ) -> None:
        self._streams, self._ids, self._corpus = _streams, ids, corpus
        self.weights, self.resets = weights, resets

    def map_arrays(self, function: Callable[[Any], Any]) -> "Batch":
        """Return the batch with `function` applied to all data, lengths, weights and resets."""

        def apply(value: Any) -> Any:
            if hasattr(value, "_fields"):  # A named tuple of arrays, such as chain supervision.
                return type(value)(*map(apply, value))
            return None if value is None else function(value)

        streams = {
            name: StreamData(apply(data), function(lengths))
            for name, (data, lengths) in self._streams.items()
        }
        return Batch(streams, self._ids, self._corpus, apply(self.weights), apply(self.resets))

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Return the batch with its PyTorch tensors on `device`."""
        return self.map_arrays(
            lambda x: x.to(device, non_blocking=non_blocking) if hasattr(x, "is_cuda") else x
        )

    def pin_memory(self) -> "Batch":
        """Return the batch with its dense PyTorch tensors in pinned memory."""
        return self.map_arrays(
            lambda x: x.pin_memory() if hasattr(x, "is_cuda") and not x.is_sparse_csr else x
        )

    def __getitem__(self, stream: str) -> StreamData:
        try:
            return self._streams[stream]
        except KeyError:
            raise KeyError(f"no stream {stream!r}; the batch has {list(self._streams)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._streams)

    def __len__(self) -> int:
        return len(self._streams)

    def __repr__(self) -> str:
        shapes = (
            f"{name}: {tuple(getattr(data, 'shape', [len(lengths)]))}"
            for name, (data, lengths) in self.items()
        )
        return f"Batch({', '.join(shapes)})"
