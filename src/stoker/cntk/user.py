"""`UserDeserializer`: chunks from Python, whose sizes are known only once they are loaded."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.cntk.bundle import invalid_sequences, single_samples
from stoker.cntk.deserializers import Record
from stoker.cntk.minibatch import Form, StreamInformation
from stoker.cntk.options import OptionError
from stoker.cntk.sweeps import Settings, Shelf, Sweeps
from stoker.cntk.timeline import Cursor, Leg, Mark, SequenceItems, seek
from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.sparse import SparseRows, is_sparse
from stoker.core.strings import Strings
from stoker.plan.order import permutation
from stoker.reader.prefetch import read_ahead
from stoker.source.column import Column, ones
from stoker.source.memory_columns import ArrayColumn, SparseArrayColumn
from stoker.source.table import Table


class UserDeserializer(ABC):
    """Subclass this to give a `MinibatchSource` data from Python, a chunk at a time."""

    streams: Record

    @abstractmethod
    def stream_infos(self) -> Sequence[StreamInformation]:
        """Return the description of each stream."""

    @abstractmethod
    def num_chunks(self) -> int:
        """Return how many chunks a sweep has."""

    @abstractmethod
    def get_chunk(self, chunk_id: int) -> Mapping[str, Any]:
        """Return `{stream name: data}`. It is called on a background thread, for one chunk at a time.

        The data is an array or CSR matrix whose rows are sequences of one sample, or a list of those with one
        for each sequence.
        """


def samples_of(data: Any, info: StreamInformation) -> tuple[Any, Ints]:
    """Return a copy of the samples of one stream, end to end as float32, and the length of each sequence."""
    listed, size = isinstance(data, list | tuple), math.prod(info.sample_shape)
    parts = list(data) if listed else [data]
    if info.storage_format == "sparse":
        from scipy.sparse import csr_matrix

        parts = [part if is_sparse(part) else csr_matrix(np.reshape(part, (-1, size))) for part in parts]
    else:
        parts = [part.toarray() if is_sparse(part) else np.asarray(part) for part in parts]
    for part in parts:
        if not part.ndim or math.prod(part.shape[1:]) != size:
            raise StokerError(
                f"stream {info.name!r} has samples of shape {info.sample_shape}, so its data must be "
                f"(samples, {', '.join(map(str, info.sample_shape))}), not {part.shape}"
            )
    counts = [part.shape[0] for part in parts]
    lengths = np.array(counts, np.int64) if listed else ones(counts[0])
    if info.storage_format == "sparse":
        return SparseRows.concat([SparseRows.of(part) for part in parts]), lengths
    flat = [part.reshape(len(part), size) for part in parts]
    return np.concatenate(flat or [np.zeros((0, size))], dtype=np.float32), lengths


def column_of(info: StreamInformation, parts: Sequence[tuple[Any, Ints]]) -> Column:
    """Return the results of `samples_of`, one after another."""
    samples, lengths = [samples for samples, _ in parts], np.concatenate([lengths for _, lengths in parts])
    if info.storage_format == "sparse":
        return SparseArrayColumn(SparseRows.concat(samples), math.prod(info.sample_shape), lengths)
    return ArrayColumn(samples[0] if len(samples) == 1 else np.concatenate(samples), lengths)


_Loaded = tuple[Shelf, Ints, bool]  # A window, the order of its sequences, and whether it ends a sweep.


class _Chunks:
    """Loads windows. It is apart from `UserSweeps` so that the thread which runs it keeps no source alive."""

    def __init__(
        self, user: UserDeserializer, infos: Sequence[StreamInformation], settings: Settings
    ) -> None:
        self._user, self._infos, self._settings = user, infos, settings
        self._count, self._lock = int(user.num_chunks()), threading.Lock()
        if self._count < 1:
            raise ValueError("a UserDeserializer must have at least one chunk")

    def windows(self, sweep: int, first: int, stop: threading.Event) -> Iterator[tuple[int, _Loaded]]:
        """Yield the windows from chunk number `first` of a sweep's order, each with the number after it."""
        settings = self._settings
        if not 0 <= first < self._count:
            raise StokerError(f"the checkpoint is at chunk {first}, but there are {self._count} chunks")
        while True:
            draw = settings.order(sweep)
            order = (
                permutation(self._count, draw.key("chunks")) if settings.randomize else np.arange(self._count)
            )
            while first < self._count:
                chunks: list[dict[str, tuple[Any, Ints]]] = []
                used, amount = first, 0
                while used < self._count and amount < (
                    (settings.window or math.inf) if settings.randomize else 1
                ):
                    if stop.is_set():
                        return
                    chunks.append(self._chunk(int(order[used])))
                    used += 1
                    amount += (
                        max(int(n.sum()) for _, n in chunks[-1].values()) if settings.window_in_samples else 1
                    )
                shelf = self._shelf(chunks)
                del chunks
                count = len(shelf.table)
                turns = (
                    permutation(count, draw.key("window", first)) if settings.randomize else np.arange(count)
                )
                first = used
                yield used, (shelf, turns, used == self._count)
            sweep, first = sweep + 1, 0
            if sweep >= settings.limit.sweeps:
                return

    def _chunk(self, number: int) -> dict[str, tuple[Any, Ints]]:
        try:
            with self._lock:
                data = self._user.get_chunk(number)
                if missing := [info.name for info in self._infos if info.name not in data]:
                    raise StokerError(f"the chunk has no stream {missing[0]!r}")
                chunk = {info.name: samples_of(data[info.name], info) for info in self._infos}
            counts = {name: len(lengths) for name, (_, lengths) in chunk.items()}
            if len(set(counts.values())) > 1:
                raise StokerError(f"the streams must have the same number of sequences, but have {counts}")
        except Exception as error:
            error.add_note(f"while loading chunk {number} of {type(self._user).__name__}")
            raise
        return chunk

    def _shelf(self, chunks: Sequence[Mapping[str, tuple[Any, Ints]]]) -> Shelf:
        columns = {info.name: column_of(info, [chunk[info.name] for chunk in chunks]) for info in self._infos}
        counted = [info.name for info in self._infos if info.m_defines_mb_size] or list(columns)
        lengths = [np.concatenate([chunk[name][1] for chunk in chunks]) for name in counted]
        sizes: Ints = np.max(lengths, axis=0, initial=1)
        table = Table(Strings.numbers(np.arange(len(sizes))), columns)
        if self._settings.frame_mode:
            table = single_samples(list(columns), table, EpochSeed())
        invalid_sequences(table, frame_mode=False, truncated=self._settings.truncated)
        return Shelf(table, sizes)


class UserSweeps(Sweeps):
    """A leg is one chunk or, when shuffling, a window of them. The next is loaded while one is in use."""

    needs_marks = True

    def __init__(self, user: UserDeserializer, settings: Settings) -> None:
        infos = list(user.stream_infos())
        if not infos:
            raise ValueError("a UserDeserializer must have at least one stream")
        if len({info.name for info in infos}) < len(infos):
            raise OptionError(f"the names of streams must differ, but are {infos}")
        if sum(info.m_defines_mb_size for info in infos) > 1:
            raise OptionError("only one stream can define the minibatch size")
        user.streams = Record({info.name: info for info in infos})
        self.forms, self.faults = {info.name: Form(info, not settings.frame_mode) for info in infos}, {}
        self._chunks, self._max_sweeps = _Chunks(user, infos, settings), settings.limit.sweeps
        self._ahead: tuple[Mark, Generator[tuple[int, _Loaded], None, None]] | None = None

    def find(self, position: int, mark: Mark | None = None) -> Cursor:
        return seek(self._load(mark or Mark()), position)

    def close(self) -> None:
        if self._ahead:
            self._ahead[1].close()
        self._ahead = None

    def _load(self, mark: Mark) -> Leg:
        if self._ahead is None or self._ahead[0] != mark:
            self.close()
            self._ahead = mark, read_ahead(partial(self._chunks.windows, mark.sweep, mark.window))
        windows, self._ahead = self._ahead[1], None  # After an error, the next attempt starts afresh.
        used, (shelf, order, last) = next(windows)
        items = SequenceItems(order, offsets_of(shelf.sizes[order]))
        leg = Leg(mark, items, last, shelf, self._load, deals_anew=True, span=used - mark.window)
        if last and not mark.turn + len(items):
            raise StokerError("the chunks of the UserDeserializer have no sequences")
        if leg.end.sweep < self._max_sweeps:
            self._ahead = leg.end, windows
        return leg
