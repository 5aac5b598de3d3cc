"""`UserDeserializer`: chunks from Python, whose sizes are known only once they are loaded."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.cntk.bundle import invalid_sequences, single_samples
from stoker.cntk.deserializers import Record
from stoker.cntk.minibatch import StreamForm, StreamInformation, samples_of
from stoker.cntk.options import OptionError
from stoker.cntk.timeline import ShuffleWindow, SourceSettings, Timeline, WindowStart
from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.sparse import SparseRows
from stoker.core.strings import Strings
from stoker.plan.order import permutation
from stoker.reader.prefetch import read_ahead
from stoker.source.column import Column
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


def _column_of(info: StreamInformation, chunks: Sequence[tuple[Any, Ints]]) -> Column:
    """Return the results of `samples_of`, one after another."""
    samples, lengths = [samples for samples, _ in chunks], np.concatenate([lengths for _, lengths in chunks])
    if info.storage_format == "sparse":
        return SparseArrayColumn(SparseRows.concat(samples), math.prod(info.sample_shape), lengths)
    return ArrayColumn(samples[0] if len(samples) == 1 else np.concatenate(samples), lengths)


class _LoadedWindow(NamedTuple):
    table: Table
    sizes: Ints
    order: Ints
    next_chunk: int  # 0 if it ends a sweep.


class _ChunkLoader:
    """Loads windows. It is apart from `UserTimeline` so that the thread which runs it keeps no source alive."""

    def __init__(
        self, user: UserDeserializer, infos: Sequence[StreamInformation], settings: SourceSettings
    ) -> None:
        self._user, self._infos, self._settings = user, infos, settings
        self._count, self._lock = int(user.num_chunks()), threading.Lock()
        if self._count < 1:
            raise ValueError("a UserDeserializer must have at least one chunk")

    def windows(self, sweep: int, first: int, stop: threading.Event) -> Iterator[_LoadedWindow]:
        """Yield the windows from chunk number `first` of a sweep's order."""
        settings = self._settings
        if not 0 <= first < self._count:
            raise StokerError(f"the checkpoint is at chunk {first}, but there are {self._count} chunks")
        most = (settings.window or math.inf) if settings.randomize else 1

        def order_of(count: int, *purpose: str | int) -> Ints:
            key = settings.order(sweep).key(*purpose)
            return permutation(count, key) if settings.randomize else np.arange(count)

        while True:
            chunks: list[dict[str, tuple[Any, Ints]]] = []
            amount = 0
            for used, number in enumerate(order_of(self._count, "chunks")[first:].tolist(), first + 1):
                if stop.is_set():
                    return
                chunks.append(self._chunk(number))
                samples = max(int(lengths.sum()) for _, lengths in chunks[-1].values())
                amount += samples if settings.window_in_samples else 1
                if amount >= most or used == self._count:
                    (table, sizes), chunks, amount = self._table(chunks), [], 0
                    order, first = order_of(len(table), "window", first), used
                    yield _LoadedWindow(table, sizes, order, used % self._count)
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

    def _table(self, chunks: Sequence[Mapping[str, tuple[Any, Ints]]]) -> tuple[Table, Ints]:
        """Return the sequences of these chunks, and the size of each."""
        columns = {info.name: _column_of(info, [each[info.name] for each in chunks]) for info in self._infos}
        counted = [info.name for info in self._infos if info.m_defines_mb_size] or list(columns)
        lengths = [np.concatenate([chunk[name][1] for chunk in chunks]) for name in counted]
        sizes: Ints = np.max(lengths, axis=0, initial=1)
        table = Table(Strings.numbers(np.arange(len(sizes))), columns)
        if self._settings.frame_mode:
            table = single_samples(list(columns), table, EpochSeed())
        invalid_sequences(table, frame_mode=False, truncated=self._settings.truncated)
        return table, sizes


class UserTimeline(Timeline):
    """A window is one chunk or, when shuffling, several. The next is loaded while one is in use."""

    saves_window = True

    def __init__(self, user: UserDeserializer, settings: SourceSettings) -> None:
        infos = list(user.stream_infos())
        if not infos:
            raise ValueError("a UserDeserializer must have at least one stream")
        if len({info.name for info in infos}) < len(infos):
            raise OptionError(f"the names of streams must differ, but are {infos}")
        if sum(info.m_defines_mb_size for info in infos) > 1:
            raise OptionError("only one stream can define the minibatch size")
        user.streams = Record({info.name: info for info in infos})
        self.forms, self.faults = {info.name: StreamForm(info, not settings.frame_mode) for info in infos}, {}
        self._chunks, self._max_sweeps = _ChunkLoader(user, infos, settings), settings.limit.sweeps
        self._ahead: tuple[WindowStart, Generator[_LoadedWindow, None, None]] | None = None

    def find(self, sample: int, start: WindowStart) -> ShuffleWindow:
        return self._load(start)

    def close(self) -> None:
        if self._ahead:
            self._ahead[1].close()
        self._ahead = None

    def _load(self, start: WindowStart) -> ShuffleWindow:
        if self._ahead is None or self._ahead[0] != start:
            self.close()
            self._ahead = start, read_ahead(partial(self._chunks.windows, start.sweep, start.window))
        windows, self._ahead = self._ahead[1], None  # After an error, the next attempt starts afresh.
        table, sizes, order, next_chunk = next(windows)
        firsts = offsets_of(sizes[order])
        end = WindowStart(start.sweep, next_chunk, start.sample + int(firsts[-1]), start.item + len(order))
        if not next_chunk:
            if not end.item:
                raise StokerError("the chunks of the UserDeserializer have no sequences")
            end = end._replace(sweep=end.sweep + 1, item=0)  # Every sweep's first sequence goes to worker 0.
        if end.sweep < self._max_sweeps:
            self._ahead = end, windows
        return ShuffleWindow(start, end, order, table, self._load, firsts=firsts)
