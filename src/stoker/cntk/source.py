"""`MinibatchSource`: CNTK's calls, limits and checkpoints over a timeline."""

import itertools
import logging
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from stoker.cntk.bundle import bundle, open_deserializer
from stoker.cntk.cutting import MinibatchRequest
from stoker.cntk.deserializers import Record
from stoker.cntk.file_timeline import FileTimeline
from stoker.cntk.members import BundleMember
from stoker.cntk.minibatch import Minibatch, StreamInformation
from stoker.cntk.options import Default, OptionBlock, OptionError, suggestion
from stoker.cntk.tasks import MinibatchStep, MinibatchTasks
from stoker.cntk.timeline import (
    ENDLESS,
    POSITION,
    Partition,
    ReadLimit,
    SourceSettings,
    Timeline,
    TimelinePosition,
)
from stoker.cntk.user import UserDeserializer, UserTimeline
from stoker.core import memory
from stoker.core.errors import ChangedFileError, StokerError
from stoker.core.threads import REMOTE_THREADS, default_threads
from stoker.reader.prefetch import prefetch
from stoker.reader.stats import Stats

log = logging.getLogger("stoker")

INFINITELY_REPEAT = 2**64 - 1
FULL_DATA_SWEEP = 2**64 - 2
DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS: int = Default(128)

_LARGEST_ENDLESS = 2**31 - 1  # The largest minibatch of a source that never ends.
_MOST_EMPTY_SWEEPS = 100


class UnknownStreamError(StokerError, KeyError):
    """A source has no stream of this name."""

    __str__ = StokerError.__str__


class HasStreams(ABC):
    """What all minibatch sources have."""

    def __init__(self) -> None:
        self.streams = Record({info.m_name: info for info in self.stream_infos()})

    @abstractmethod
    def stream_infos(self) -> Sequence[StreamInformation]:
        """Return the description of each stream."""

    def stream_info(self, name: str) -> StreamInformation:
        if name not in self.streams:
            hint = suggestion(str(name), self.streams)
            raise UnknownStreamError(
                f"there is no stream {name!r}; the streams are {list(self.streams)}.{hint}"
            )
        info: StreamInformation = self.streams[name]
        return info

    def __getitem__(self, name: str) -> StreamInformation:
        return self.stream_info(name)


def checked_request(size: int, workers: int | None, rank: int | None) -> tuple[int, Partition]:
    """Return the arguments of a `next_minibatch` as Python's integers."""
    rank, workers = 0 if rank is None else rank, 1 if workers is None else workers
    worker = Partition(_whole(partition=rank), _whole(partitions=workers))
    if worker.rank >= worker.workers:
        raise ValueError(f"there is no partition {worker.rank} of {worker.workers}; they count from 0")
    if (size := _whole(minibatch_size=size)) == 0:
        raise ValueError("the minibatch size must be at least 1")
    return size, worker


def _whole(**option: Any) -> int:
    [(name, value)] = option.items()
    number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if number < 0:
        raise ValueError(f"{name}={value} cannot be negative")
    return int(number)


class MinibatchSource(HasStreams):
    """Minibatches from one or more deserializers, joined by key, as `cntk.io.MinibatchSource` gives them.

    Sweeps follow each other until `max_samples` or `max_sweeps`. With `frame_mode`, each frame of an HTK
    utterance is a sequence. With `truncation_length`, sequences come in pieces. Up to `max_errors` invalid
    sequences are left out. `trace_level` and `multithreaded_deserializer` have no effect.
    """

    def __init__(
        self,
        deserializers: Mapping[str, Any] | UserDeserializer | Sequence[Mapping[str, Any] | UserDeserializer],
        max_samples: int = INFINITELY_REPEAT,
        max_sweeps: int = INFINITELY_REPEAT,
        randomization_window_in_chunks: int = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
        randomization_window_in_samples: int = 0,
        randomization_seed: int = 0,
        trace_level: object = 1,
        multithreaded_deserializer: bool | None = None,
        frame_mode: bool = False,
        truncation_length: int = 0,
        randomize: bool = True,
        max_errors: int = 0,
    ) -> None:
        chunks = _whole(randomization_window_in_chunks=randomization_window_in_chunks)
        samples = _whole(randomization_window_in_samples=randomization_window_in_samples)
        if randomize and chunks and samples and not isinstance(randomization_window_in_chunks, Default):
            raise OptionError("give the randomization window in chunks or in samples, not both")
        if frame_mode and truncation_length:
            raise OptionError("frame_mode and truncation_length exclude each other")
        settings = SourceSettings(
            limit=_limit(_whole(max_samples=max_samples), _whole(max_sweeps=max_sweeps)),
            randomize=bool(randomize and (chunks or samples)),
            seed=_whole(randomization_seed=randomization_seed),
            window=samples or chunks,
            window_in_samples=bool(samples and randomize),
            frame_mode=bool(frame_mode),
            truncation_length=_whole(truncation_length=truncation_length),
            max_errors=_whole(max_errors=max_errors),
        )
        given = _snapshot(deserializers if isinstance(deserializers, list | tuple) else [deserializers])
        self._start(partial(_open_timeline, given, settings), settings)

    def _start(self, open_timeline: Callable[[], Timeline], settings: SourceSettings) -> None:
        self._open_timeline, self._settings = open_timeline, settings
        self._position: Callable[[], TimelinePosition] | None = None  # It is worked out when it is needed.
        self._asked: tuple[Any, ...] | None = None
        self._ahead: Generator[list[MinibatchStep], None, None] | None = None
        self._steps: Iterator[MinibatchStep] = iter(())
        self._stats = Stats()
        self._threaded = False
        self._use(open_timeline())
        super().__init__()
        self._stats.skip(self._timeline.faults.values(), settings.max_errors)

    def _use(self, timeline: Timeline) -> None:
        """Read from this timeline, at the place reached so far."""
        state = self._position and self.get_checkpoint_state()
        self._timeline, self._pid = timeline, os.getpid()
        self._tasks = MinibatchTasks(timeline.forms, skip=self._settings.max_errors > 0)
        if state:
            self.restore_from_checkpoint(state)

    def stream_infos(self) -> list[StreamInformation]:
        return [form.info for form in self._timeline.forms.values()]

    def __del__(self) -> None:
        if hasattr(self, "_timeline"):
            self.close()

    def close(self) -> None:
        """End the threads that read ahead. Dropping the source does this too; reading starts them again."""
        self._stop()
        self._timeline.close()

    def _stop(self) -> None:
        ahead, self._ahead, self._steps = self._ahead, None, iter(())
        if ahead is not None:
            ahead.close()

    def is_infinite(self) -> bool:
        return self._settings.limit == ReadLimit()

    def next_minibatch(
        self,
        minibatch_size_in_samples: int,
        input_map: Mapping[Any, StreamInformation] | None = None,
        device: object = None,
        num_data_partitions: int | None = None,
        partition_index: int | None = None,
    ) -> Minibatch:
        """Return `{stream: MinibatchData}`, or with `input_map={key: stream}` `{key: MinibatchData}`.

        The size is that of all partitions together. After the last data the result is empty. `device` has
        no effect; see `to_torch` of the result.
        """
        wanted = {key: self[stream.m_name] for key, stream in input_map.items()} if input_map else None
        asked = minibatch_size_in_samples, num_data_partitions, partition_index
        if self._pid != os.getpid():  # After a fork the threads are gone, and their work may be half done.
            self._use(self._open_timeline() if self._position else self._timeline)
        try:
            minibatch = self._take(asked)
        except ChangedFileError as error:
            if not (timeline := self._open_timeline()).same_as(self._timeline):
                raise
            log.warning("%s was written again, with the same keys and lengths. Reading goes on.", error.file)
            self._use(timeline)
            minibatch = self._take(asked)
        if wanted and minibatch:
            streams = dict(minibatch)
            minibatch.clear()
            minibatch.update({key: streams[info] for key, info in wanted.items()})
        return minibatch

    def _take(self, asked: tuple[Any, ...]) -> Minibatch:
        if self._ahead is None or asked != self._asked:
            request = self._request(*asked)
            self._stop()
            self._position = self._position or self._timeline.restored({POSITION: 0}).settled
            # A size that has just changed may change again, and then all that was read ahead would be lost.
            steady = self._asked in (None, asked)
            threads = max(default_threads(), REMOTE_THREADS if self._timeline.remote else 0) if steady else 0
            self._ahead = prefetch(self._tasks.tasks(self._position(), request), threads)
            self._steps = itertools.chain.from_iterable(self._ahead)
            self._asked, self._threaded = asked, threads > 0
        try:
            minibatch = self._next()
        except BaseException:
            self._stop()
            raise
        if not self._threaded or not minibatch:
            self._stop()
        if not minibatch:
            self._timeline.close()
            memory.release()
        return minibatch

    def _next(self) -> Minibatch:
        ends_sweep = 0
        for minibatch, step, plan, number in self._steps:
            self._stats.skip(step.skipped, self._settings.max_errors)
            if step.error:
                raise step.error
            if minibatch is None:  # All its sequences were invalid.
                ends_sweep += plan.ends_sweep[number]
                if ends_sweep > _MOST_EMPTY_SWEEPS:
                    raise StokerError(f"{_MOST_EMPTY_SWEEPS} sweeps in a row had no valid sequence")
                continue
            self._position = partial(plan.after, number)
            if ends_sweep:
                for data in minibatch.values():
                    data.end_of_sweep = True
            return minibatch
        return Minibatch()

    def _request(self, size: int, workers: int | None, rank: int | None) -> MinibatchRequest:
        size, worker = checked_request(size, workers, rank)
        settings = self._settings
        if size > _LARGEST_ENDLESS and (self.is_infinite() or settings.truncated):
            raise ValueError(f"the minibatch size {size} is above the limit of {_LARGEST_ENDLESS:,}")
        if not settings.truncated:
            return MinibatchRequest(settings.limit, worker, min(max(worker.share(size), 1), ENDLESS))
        length = settings.truncation_length or size
        slots = settings.slots or max(size // length, 1)
        if slots < worker.workers:
            raise OptionError(
                f"{worker.workers} partitions need a slot each, but the size {size} gives {slots} slots"
            )
        return MinibatchRequest(settings.limit, worker, worker.share(slots), length)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """Return the position after the last minibatch, as a small dict that survives JSON."""
        return self._timeline.saved(self._position()) if self._position else {POSITION: 0}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Go on from a state of this source, or of one with the same arguments."""
        if "slots" in checkpoint and not self._settings.truncated:
            raise StokerError("the checkpoint has unfinished sequences, so it needs truncated mode")
        self._stop()
        self._position, self._asked = self._timeline.restored(checkpoint).settled, None

    current_position = property(get_checkpoint_state, restore_from_checkpoint)


def _limit(max_samples: int, max_sweeps: int) -> ReadLimit:
    if INFINITELY_REPEAT not in (max_samples, max_sweeps):
        raise OptionError("give max_samples or max_sweeps, not both")
    if max_samples == 0:
        raise OptionError("max_samples must be at least 1")
    if FULL_DATA_SWEEP in (max_samples, max_sweeps):
        return ReadLimit(sweeps=1)
    return ReadLimit(min(max_samples, ENDLESS), min(max_sweeps, ENDLESS))


def _snapshot(value: Any) -> Any:
    """Return a copy of nested options, which the caller may go on to change."""
    if isinstance(value, dict):
        return {name: _snapshot(item) for name, item in dict.items(value)}
    return [_snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def _open_timeline(deserializers: Sequence[Any], settings: SourceSettings) -> Timeline:
    if not deserializers:
        raise OptionError("expected at least one deserializer")
    if len(deserializers) == 1 and isinstance(deserializers[0], UserDeserializer):
        return UserTimeline(deserializers[0], settings)
    reader, members = OptionBlock({"maxErrors": settings.max_errors}, "MinibatchSource"), list[BundleMember]()
    for given in deserializers:
        if isinstance(given, UserDeserializer):
            raise OptionError("a UserDeserializer has no keys, so it cannot be combined with another")
        if not isinstance(given, Mapping):
            raise TypeError(f"expected a deserializer, such as CTFDeserializer returns; got {given!r:.60}")
        members += open_deserializer(OptionBlock(given, str(given.get("type")), reader))
    return FileTimeline(bundle(members, reader, frame_mode=settings.frame_mode), settings)
