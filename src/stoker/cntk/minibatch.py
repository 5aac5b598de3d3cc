"""What `next_minibatch` returns."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.batch import Batch, StreamData
from stoker.core.errors import StokerError
from stoker.core.sparse import SparseRows, is_sparse
from stoker.core.stream import IGNORED_CLASS
from stoker.reader.handover import hand_over


class StreamInformation:
    """The description of a stream, and its key in a minibatch. `storage_format` is "dense" or "sparse"."""

    def __init__(
        self,
        name: str,
        stream_id: int,
        storage_format: str,
        dtype: DTypeLike,
        shape: int | Sequence[int],
        defines_mb_size: bool = False,
    ) -> None:
        if storage_format not in ("dense", "sparse"):
            raise ValueError(f"{storage_format=} must be 'dense' or 'sparse'")
        self.m_name = self.name = name
        self.m_id, self.storage_format, self.dtype = stream_id, storage_format, np.dtype(dtype)
        self.sample_shape: tuple[int, ...] = tuple(np.ravel(shape).tolist())
        self.m_defines_mb_size = bool(defines_mb_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StreamInformation) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.m_name)

    def __repr__(self) -> str:
        return f"{self.m_name}({list(self.sample_shape)})"


class StreamForm(NamedTuple):
    """How the data of a native batch is shown as a CNTK stream."""

    info: StreamInformation
    timed: bool  # Whether its arrays have a time axis.
    one_hot: bool = False  # Whether they hold class numbers.
    boundaries: str | None = None  # The native stream that marks the frames whose one-hot value is 2.
    shows_time: bool = True  # Whether results have a time axis.
    dtype: np.dtype[Any] = np.dtype(np.float32)


class SlotRows(NamedTuple):
    """For each row of truncated minibatches: its samples, its slot, and whether it is new in that slot."""

    starts: Ints
    counts: Ints
    slots: Ints
    resets: NDArray[np.bool_]
    width: int

    def take(self, rows: Ints | slice) -> "SlotRows":
        return SlotRows(self.starts[rows], self.counts[rows], self.slots[rows], self.resets[rows], self.width)


def form_of(data: Any, name: str, number: int) -> StreamForm:
    """Return the form of an array or CSR matrix with a sample in each row, or of a list of such sequences."""
    listed = isinstance(data, list)
    if listed and not data:
        raise ValueError(f"the data of {name!r} is empty")
    first = data[0] if listed else data
    if not (isinstance(first, np.ndarray) or is_sparse(first)) or not first.ndim:
        raise TypeError(f"{name!r} must be a NumPy array or a CSR matrix, or a list of those")
    storage = "sparse" if is_sparse(first) else "dense"
    info = StreamInformation(name, number, storage, np.float32, first.shape[1:])
    return StreamForm(info, timed=listed, shows_time=listed)


def samples_of(data: Any, info: StreamInformation) -> tuple[Any, Ints]:
    """Return a copy of the samples of one stream, end to end as float32, and the length of each sequence."""
    listed, size = isinstance(data, list | tuple), math.prod(info.sample_shape)
    blocks = list(data) if listed else [data]
    if info.storage_format == "sparse":
        from scipy.sparse import csr_matrix

        blocks = [
            block if is_sparse(block) else csr_matrix(np.reshape(block, (-1, size))) for block in blocks
        ]
    else:
        blocks = [block.toarray() if is_sparse(block) else np.asarray(block) for block in blocks]
    for block in blocks:
        if not block.ndim or math.prod(block.shape[1:]) != size:
            raise StokerError(
                f"stream {info.name!r} has samples of shape {info.sample_shape}, so its data must be "
                f"(samples, {', '.join(map(str, info.sample_shape))}), not {block.shape}"
            )
    counts = [block.shape[0] for block in blocks]
    lengths = np.array(counts, np.int64) if listed else np.ones(counts[0], np.int64)
    if info.storage_format == "sparse":
        return SparseRows.concat([SparseRows.of(block) for block in blocks]), lengths
    flat = [block.reshape(len(block), size) for block in blocks]
    return np.concatenate(flat or [np.zeros((0, size))], dtype=np.float32), lengths


def as_batched(form: StreamForm, samples: Any, lengths: Ints) -> StreamData:
    """Return what `samples_of` gives as a native batch has it: padded, or as one CSR matrix."""
    if isinstance(samples, SparseRows):
        return StreamData(samples.matrix(math.prod(form.info.sample_shape)), lengths)
    width = int(lengths.max(initial=0))
    return StreamData(_padded(samples, lengths, width) if form.timed else samples, lengths)


def _real(lengths: Ints, width: int) -> NDArray[np.bool_]:
    return np.arange(width) < lengths[:, None]


def _padded(samples: Array, lengths: Ints, width: int, pad: int = 0) -> Array:
    result = np.full((len(lengths), width, *samples.shape[1:]), pad, samples.dtype)
    result[_real(lengths, width)] = samples
    return result


class MinibatchData:
    """One stream of a minibatch, which stays valid for as long as it is kept.

    A `UserMinibatchSource` makes its own: `value` is an array or CSR matrix with a sample in each row, a list
    of such sequences, or an array (sequences, samples, ...).
    """

    def __init__(self, value: Any, num_sequences: int, num_samples: int, sweep_end: bool) -> None:
        if isinstance(value, np.ndarray) and value.ndim > 1 and num_samples != num_sequences:
            value = list(value)
        form = form_of(value, "value", 0)
        self._hold(form, as_batched(form, *samples_of(value, form.info)), bool(sweep_end))
        if (len(self), self.num_samples) != (num_sequences, num_samples):
            raise ValueError(
                f"the value has {len(self)} sequences and {self.num_samples} samples, not {num_sequences} "
                f"and {num_samples}. Give sequences of different lengths as a list."
            )

    def _hold(
        self,
        form: StreamForm,
        stream: StreamData,
        end_of_sweep: bool,
        slot_rows: SlotRows | None = None,
        boundaries: Array | None = None,
    ) -> None:
        self._form, (self._values, self._lengths), self.end_of_sweep = form, stream, end_of_sweep
        self._slot_rows, self._boundaries = slot_rows, boundaries

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def num_sequences(self) -> int:
        return len(self._lengths)

    @property
    def num_samples(self) -> int:
        """The real samples, without padding."""
        return int(np.add.reduce(self._lengths)) if self._form.timed else len(self._lengths)

    @property
    def sweep_end(self) -> bool:
        return self.end_of_sweep

    @property
    def is_sparse(self) -> bool:
        return self._form.info.storage_format == "sparse" and self._slot_rows is None

    @property
    def data(self) -> "MinibatchData":
        """In CNTK a separate object, with the same members."""
        return self

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._form.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sequences, the samples in the longest (or the truncation length), then a sample's shape."""
        form = self._form
        if not form.shows_time:
            return len(self), *form.info.sample_shape
        return len(self), self._width(), *form.info.sample_shape

    @property
    def mask(self) -> NDArray[np.int8]:
        """2 at the first sample of a sequence, 1 at its others, and 0 at padding."""
        mask = _real(self._lengths, self._width()).astype(np.int8)
        mask[slice(None) if self._slot_rows is None else self._slot_rows.starts == 0, :1] *= 2
        return mask

    @property
    def slots(self) -> Ints | None:
        """In truncated mode, the slot of each row. The rows of a slot are in order of time."""
        return None if self._slot_rows is None else self._slot_rows.slots

    def asarray(self) -> Any:
        """Return a dense array of `shape`, padded with zeros.

        Sparse rows of a `MinibatchSourceFromData` come as a CSR matrix, as they were given.
        """
        form, values = self._form, self._values
        if form.one_hot or not isinstance(values, np.ndarray):
            return self._expanded() if form.shows_time else values
        if self._slot_rows is not None and not form.timed:
            values = _padded(values, self._lengths, self._width())
        return values.astype(self.dtype, copy=False).reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        values = self.asarray()
        return np.array(values if isinstance(values, np.ndarray) else values.toarray(), dtype, copy=copy)

    def as_sequences(self, variable: object = None) -> list[Any]:
        """Return each sequence without padding: an array, or for a sparse stream a CSR matrix."""
        if not self.is_sparse:
            values = self.asarray()
            rows = values if self._form.shows_time else values[:, None]
            return [row[:length] for row, length in zip(rows, self._lengths.tolist(), strict=True)]
        samples, columns = self._sparse_rows(), math.prod(self._form.info.sample_shape)
        spans = pairwise(offsets_of(self._lengths).tolist())
        return [samples.slice(*span).matrix(columns).astype(self.dtype, copy=False) for span in spans]

    def __repr__(self) -> str:
        return f"<MinibatchData of {self._form.info.name!r}: {self.shape}, {self.num_samples} samples>"

    def _width(self) -> int:
        if self._slot_rows is not None:
            return self._slot_rows.width
        if not self._form.timed:
            return 1
        if isinstance(self._values, np.ndarray):
            return int(self._values.shape[1])
        return int(self._lengths.max(initial=0))

    def _samples(self, values: Array) -> Array:
        """Return the real samples end to end."""
        return values[_real(self._lengths, self._width())] if self._form.timed else values

    def _sparse_rows(self) -> SparseRows:
        if not self._form.one_hot:
            return SparseRows.of(self._values)
        classes = self._samples(self._values).astype(np.int32)
        values = np.ones(len(classes), np.float32)
        if self._boundaries is not None:
            values += self._samples(self._boundaries)
        return SparseRows(np.arange(len(classes) + 1), classes, values)

    def _expanded(self) -> Array:
        rows, result = self._sparse_rows(), np.zeros(self.shape, self.dtype)
        samples = np.repeat(np.flatnonzero(_real(self._lengths, self._width())), np.diff(rows.indptr))
        places = samples * math.prod(self._form.info.sample_shape) + rows.indices
        np.add.at(result.reshape(-1), places, rows.values)
        return result

    def _as_native(self, *, label: bool) -> StreamData:
        """Return the stream as in a batch of `stoker.Reader`; a `label` always as class numbers."""
        form, values = self._form, self._values
        if form.one_hot:
            values = values.astype(np.int64, copy=False)
        elif label:
            values = self._classes()
            values = _padded(values, self._lengths, self._width(), IGNORED_CLASS) if form.timed else values
        else:
            values = values.astype(self.dtype, copy=False)
            if isinstance(values, np.ndarray):
                values = values.reshape(*values.shape[: 1 + form.timed], *form.info.sample_shape)
        return StreamData(values, self._lengths)

    def _classes(self) -> Ints:
        """Return the place of the single 1 in each sample."""
        from scipy.sparse import csr_matrix

        values, info = self._values, self._form.info
        if isinstance(values, np.ndarray):
            values = self._samples(values).reshape(self.num_samples, math.prod(info.sample_shape))
        rows = csr_matrix(values, copy=True)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        if (np.diff(rows.indptr) != 1).any() or (rows.data != 1).any():
            raise StokerError(f"stream {info.name!r} has samples that are not one-hot, so they have no class")
        return np.asarray(rows.indices, np.int64)


class Minibatch(dict[Any, MinibatchData]):
    """The dict that `next_minibatch` returns."""

    _native = Batch({})

    @classmethod
    def of(
        cls, batch: Batch, forms: Mapping[str, StreamForm], ends_sweep: bool, rows: SlotRows | None = None
    ) -> Self:
        """Return a native batch as CNTK shows it. One-hot vectors stay class numbers until they are asked for."""
        if rows and not (lengths := next(iter(batch.values())).lengths).all():  # Some could not be read.
            kept = np.flatnonzero(lengths)
            streams = batch.map_arrays(lambda x: x[kept] if isinstance(x, np.ndarray) else x)
            batch, rows = Batch(dict(streams), [batch.ids[row] for row in kept]), rows.take(kept)
        minibatch = cls()
        minibatch._native = batch
        for name, form in forms.items():
            minibatch[form.info] = data = MinibatchData.__new__(MinibatchData)
            data._hold(
                form, batch[name], ends_sweep, rows, batch[form.boundaries].data if form.boundaries else None
            )
        return minibatch

    @property
    def ids(self) -> list[str]:
        """The key of each row's sequence."""
        return self._native.ids

    @property
    def slots(self) -> Ints | None:
        """In truncated mode, the slot of each row."""
        return next((data.slots for data in self.values()), None)

    @property
    def resets(self) -> NDArray[np.bool_] | None:
        """In truncated mode, whether each row starts from a fresh state, or else from that of its slot."""
        return next((data._slot_rows.resets for data in self.values() if data._slot_rows), None)

    def to_torch(self, device: Any = None, *, labels: str | Collection[str] = ()) -> Batch:
        """Return a batch of tensors, like those of `stoker.Reader`: `batch[name]` is `(data, lengths)`.

        One-hot sparse streams of files come as class numbers, padded with -100. So do the streams named in
        `labels`, which may be dense. Frames, images and streams of single samples have no time axis.
        """
        named = {key.name if isinstance(key, StreamInformation) else key: data for key, data in self.items()}
        wanted = {labels} if isinstance(labels, str) else set(labels)
        if named and (unknown := wanted - named.keys()):
            raise ValueError(f"labels names {unknown.pop()!r}, but the minibatch has {list(named)}")
        streams = {name: data._as_native(label=name in wanted) for name, data in named.items()}
        batch = Batch(streams, self._native._ids, resets=self.resets)
        convert = _to_torch(device)
        convert.begin()
        return convert.deliver(convert(batch))


_to_torch = functools.cache(functools.partial(hand_over, "torch"))
