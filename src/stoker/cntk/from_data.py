"""Sources that make their own minibatches: `UserMinibatchSource` and `MinibatchSourceFromData`."""

import operator
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.cntk.minibatch import Minibatch, MinibatchData, StreamInformation, as_batched, form_of, samples_of
from stoker.cntk.source import FULL_DATA_SWEEP, INFINITELY_REPEAT, HasStreams, checked_request
from stoker.core.arrays import Ints, offsets_of, spread
from stoker.core.batch import Batch
from stoker.core.errors import StokerError
from stoker.core.sparse import SparseRows


class UserMinibatchSource(HasStreams):
    """Subclass this, and write `stream_infos` and `next_minibatch`. `super().__init__()` calls the first."""

    @abstractmethod
    def next_minibatch(
        self, num_samples: int, number_of_workers: int, worker_rank: int, device: object = None
    ) -> Mapping[StreamInformation, MinibatchData]:
        """Return this worker's share of the next minibatch, or nothing after the last."""

    def is_infinite(self) -> bool:
        return False

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoint:
            raise NotImplementedError(f"{type(self).__name__} must define restore_from_checkpoint to resume")


class MinibatchSourceFromData(UserMinibatchSource):
    """Minibatches of `{name: data}`, never shuffled. A minibatch stops at the end of the data.

    An array or CSR matrix has a sample in each row, and its minibatches have no time axis. A list holds one
    such array for each sequence.

    >>> source = MinibatchSourceFromData({"x": np.arange(3.0)}, max_samples=FULL_DATA_SWEEP)
    >>> [source.next_minibatch(2)[source.streams.x].asarray().tolist() for _ in range(2)]
    [[0.0, 1.0], [2.0]]
    """

    def __init__(self, data_streams: Mapping[str, Any], max_samples: int = INFINITELY_REPEAT) -> None:
        if not data_streams:
            raise ValueError("expected at least one stream, as in {'features': array}")
        given = {name: data_streams[name] for name in data_streams}
        for name, data in given.items():  # CNTK pairs sequences with their type.
            given[name] = data[0] if isinstance(data, tuple) else data
        self._forms = {name: form_of(given[name], name, number) for number, name in enumerate(given)}
        self._samples: dict[str, Any] = {}
        self._firsts: dict[str, Ints] = {}  # Of the streams that are sequences.
        for name, data in given.items():
            if self._forms[name].timed:
                self._samples[name], lengths = samples_of(data, self._forms[name].info)
                self._firsts[name] = offsets_of(lengths)
            else:
                self._samples[name] = data if isinstance(data, np.ndarray) else data.tocsr()
        counts = {name: len(data) if name in self._firsts else data.shape[0] for name, data in given.items()}
        if len(set(counts.values())) > 1:
            raise TypeError(f"all streams must have the same first dimension, but have {counts}")
        [self._count] = set(counts.values())
        if not self._count:
            raise ValueError("the data is empty")
        super().__init__()
        self._one_sweep, self._max_samples = max_samples == FULL_DATA_SWEEP, operator.index(max_samples)
        self._cursor = self._total = 0

    def stream_infos(self) -> list[StreamInformation]:
        return [form.info for form in self._forms.values()]

    def is_infinite(self) -> bool:
        return self._max_samples == INFINITELY_REPEAT

    def next_minibatch(
        self, num_samples: int, number_of_workers: int = 1, worker_rank: int = 0, device: object = None
    ) -> Minibatch:
        """Return this worker's share of the next rows. After the last, the result is empty."""
        size, (rank, workers) = checked_request(num_samples, number_of_workers, worker_rank)
        start = self._cursor
        if self._is_over():
            return Minibatch()
        room = min(size, self._max_samples - self._total, 1 << 62)
        stops = [int(each.searchsorted(each[start] + room, "right")) - 1 for each in self._firsts.values()]
        stop = max(min(self._count, start + room, *stops), start + 1)
        self._total += self._size(start, stop)
        self._cursor = stop % self._count
        ends = stop == self._count or self._is_over()

        own, streams = np.arange(start + rank, stop, workers), {}
        for name, form in self._forms.items():
            rows, lengths = own, np.ones_like(own)
            if (firsts := self._firsts.get(name)) is not None:
                lengths = firsts[own + 1] - firsts[own]
                rows = spread(firsts[own], lengths)
            streams[name] = as_batched(form, _rows_of(self._samples[name], rows), lengths)
        return Minibatch.of(Batch(streams), self._forms, ends)

    def _size(self, start: int, stop: int) -> int:
        return max([stop - start, *(int(firsts[stop] - firsts[start]) for firsts in self._firsts.values())])

    def _is_over(self) -> bool:
        if self._one_sweep:
            return self._cursor == 0 and self._total > 0
        return self._total + self._size(self._cursor, self._cursor + 1) > self._max_samples

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "total_num_samples": self._total}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        cursor, total = int(checkpoint["cursor"]), int(checkpoint["total_num_samples"])
        if not 0 <= cursor < self._count or total < 0:
            raise StokerError(f"the checkpoint {checkpoint} does not fit data of {self._count} rows")
        self._cursor, self._total = cursor, total


def _rows_of(data: Any, rows: Ints) -> Any:
    """Return a float32 copy of some rows of an array, or of sparse rows."""
    if isinstance(data, np.ndarray):
        return np.asarray(data[rows], np.float32)
    whole = data if isinstance(data, SparseRows) else SparseRows(data.indptr, data.indices, data.data)
    indptr, indices, values = whole.take(rows)
    return SparseRows(indptr, indices.astype(np.int32), values.astype(np.float32))
