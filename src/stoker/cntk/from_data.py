"""`MinibatchSourceFromData`: arrays in memory, read in order again and again."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.cntk.minibatch import Form, Minibatch, MinibatchData, StreamInformation
from stoker.cntk.source import FULL_DATA_SWEEP, INFINITELY_REPEAT, HasStreams, checked_request
from stoker.cntk.user import column_of, samples_of
from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.sparse import SparseRows, is_sparse
from stoker.core.strings import Strings
from stoker.plan.layout import Layout
from stoker.reader.fill import Filler
from stoker.source.table import Table


class MinibatchSourceFromData(HasStreams):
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
        self._rows: dict[str, Any] = {}
        columns, counts, forms = {}, {}, dict[str, Form]()
        for name in data_streams:
            data = data_streams[name]
            data = data[0] if isinstance(data, tuple) else data  # CNTK pairs sequences with their type.
            listed = isinstance(data, list)
            first = data[0] if listed and data else data
            if listed and not data:
                raise ValueError(f"the data of {name!r} is empty")
            if not (isinstance(first, np.ndarray) or is_sparse(first)) or not first.ndim:
                raise TypeError(f"{name!r} must be a NumPy array or a CSR matrix, or a list of those")
            info = StreamInformation(
                name, len(forms), "sparse" if is_sparse(first) else "dense", np.float32, first.shape[1:]
            )
            forms[name], counts[name] = (
                Form(info, listed, shows_time=listed),
                len(data) if listed else data.shape[0],
            )
            if listed:
                columns[name] = column_of(info, [samples_of(data, info)])
            else:
                self._rows[name] = data.tocsr() if is_sparse(data) else data
        if len(set(counts.values())) > 1:
            raise TypeError(f"all streams must have the same first dimension, but have {counts}")
        [self._count] = set(counts.values())
        if not self._count:
            raise ValueError("the data is empty")
        super().__init__(forms)
        self._sequences = Table(Strings.numbers(np.arange(self._count)), columns) if columns else None
        self._firsts = [
            offsets_of(column.lengths) for column in columns.values() if column.lengths is not None
        ]
        self._one_sweep, self._max_samples = max_samples == FULL_DATA_SWEEP, operator.index(max_samples)
        self._cursor = self._total = 0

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
        stops = [int(firsts.searchsorted(firsts[start] + room, "right")) - 1 for firsts in self._firsts]
        stop = max(min([self._count, *stops, *[start + room] * bool(self._rows)]), start + 1)
        self._total += self._size(start, stop)
        self._cursor = stop % self._count
        ends = stop == self._count or self._is_over()

        own = np.arange(start + rank, stop, workers)
        ones = np.ones_like(own)
        streams = {name: (_rows_of(data, own), ones) for name, data in self._rows.items()}
        if self._sequences is not None:
            layout = Layout(own, np.array([0, len(own)]))
            [step] = Filler().fill(self._sequences, layout, None)
            if step.error:
                raise step.error
            streams.update(step.batch or {})
        return Minibatch(
            {form.info: MinibatchData(form, *streams[name], ends) for name, form in self._forms.items()}
        )

    def _size(self, start: int, stop: int) -> int:
        return max([stop - start, *(int(firsts[stop] - firsts[start]) for firsts in self._firsts)])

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
    """Return a float32 copy of some rows of an array or a CSR matrix."""
    if isinstance(data, np.ndarray):
        return np.asarray(data[rows], np.float32)
    indptr, indices, values = SparseRows(data.indptr, data.indices, data.data).take(rows)
    return SparseRows(indptr, indices.astype(np.int32), values.astype(np.float32)).matrix(data.shape[1])
