"""The windows of a timeline over indexed files, and the checkpoints of any timeline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.cntk.bundle import Bundle, invalid_sequences
from stoker.cntk.minibatch import StreamForm
from stoker.cntk.timeline import ENDLESS, ReadLimit, ShuffleWindow, TimelinePosition, Unfinished, WindowStart
from stoker.core.arrays import Ints, offsets_of, runs
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.frames import FramePlan, plan_frames
from stoker.plan.order import Records
from stoker.reader.windows import Window
from stoker.source.table import Table

POSITION = "minibatchSourcePosition"
_FRAME_STEP = 1 << 12  # Windows of frames are a multiple of this.


@dataclass(frozen=True)
class SourceSettings:
    """The options of a reader, whether they come from Python or from a config."""

    limit: ReadLimit = ReadLimit()  # noqa: RUF009 - a tuple
    randomize: bool = True
    seed: int = 0
    window: int | None = None  # `None`: all the data.
    window_in_samples: bool = False
    frame_mode: bool = False
    truncation_length: int = 0
    slots: int = 0  # If set, the minibatch size is the truncation length.
    max_errors: int = 0

    @property
    def truncated(self) -> bool:
        return bool(self.truncation_length or self.slots)

    def order(self, sweep: int) -> EpochSeed:
        """Return what shuffles a sweep. As in CNTK, the next sweep has the next seed."""
        return EpochSeed(self.seed + sweep)


class Sweeps(ABC):
    """A timeline with its data."""

    forms: Mapping[str, StreamForm]
    faults: Mapping[int, FormatError]  # The sequences known to be invalid from the start.
    remote = False
    saves_window = False  # Whether finding a sample without its window's start means reading all before it.

    @abstractmethod
    def find(self, sample: int, start: WindowStart) -> ShuffleWindow:
        """Return a window that starts at or before a sample: if `saves_window`, the one at `start`."""

    def saved(self, at: TimelinePosition) -> dict[str, Any]:
        """Return CNTK's position, with the window to load first and the unfinished sequences of slots."""
        state: dict[str, Any] = {POSITION: at.sample}
        if self.saves_window:
            state["window"] = list(at.settled().window.start)
        if at.unfinished:
            state["slots"] = [list(sequence) for sequence in at.unfinished]
        return state

    def restored(self, state: Mapping[str, Any]) -> TimelinePosition:
        try:
            sample, start = int(state[POSITION]), WindowStart(*map(int, state.get("window", ())))
            unfinished = [Unfinished(*map(int, row)) for row in state.get("slots", ())]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise StokerError(f"{state!r:.100} is not a checkpoint of a MinibatchSource") from error
        first = min([sample, *(each.start for each in unfinished)])
        if not 0 <= start.sample <= first <= sample < ENDLESS or any(e.start >= sample for e in unfinished):
            raise StokerError(f"the checkpoint has an impossible position: {state!r:.100}")
        earliest = self.find(first, start)
        for each in unfinished:
            window = earliest.reaching(each.start + 1)
            item = window.items_at(each.start)
            start_there, stop_there = window.samples_of(np.array([item, min(item + 1, len(window))]))
            if start_there != each.start or not 0 <= each.done < stop_there - start_there:
                raise StokerError("the checkpoint does not fit: the data or its order has changed")
        window = earliest.reaching(sample)
        sample = int(window.samples_of(window.items_at(sample)))
        return TimelinePosition(earliest, sample, unfinished).settled()

    def same_as(self, other: "Sweeps") -> bool:
        """Tell whether the sequences are known to be those of another timeline."""
        return False

    def close(self) -> None:  # noqa: B027 - most have nothing to stop
        """Stop reading ahead."""


class FileSweeps(Sweeps):
    """Every sweep has the same size, so a position alone tells the place."""

    def __init__(self, bundle: Bundle, settings: SourceSettings) -> None:
        self._bundle, self._settings, self.forms = bundle, settings, bundle.forms
        frame_mode, truncated = settings.frame_mode, settings.truncated
        self._table, self._first_sizes = bundle.sweep(EpochSeed(settings.seed))
        self.faults = invalid_sequences(self._table, frame_mode=frame_mode, truncated=truncated)
        timed = [name for name, stream in self._table.streams.items() if stream.timed]
        self._split = timed[0] if settings.frame_mode and timed else None
        self._sizes, empty = self._first_sizes, np.zeros(0, np.int64)
        if self._split or settings.truncated:
            lengths = self._table.counted(self._split)[1]
            self._sizes, empty = np.maximum(lengths, 1), np.flatnonzero(lengths == 0)
        invalid = np.union1d(list(self.faults), empty).astype(np.int64)
        if len(invalid) == len(self._table):
            raise next(iter(self.faults.values()), StokerError("the sequences have no samples"))
        self._invalid, self.remote = invalid.tolist(), bundle.remote
        self._size = int(self._sizes.sum())
        self._count = self._size if self._split else len(self._table)
        self._window, self._block = self._window_samples()
        self._planned: tuple[int, Table, list[int], Ints | FramePlan] | None = None
        self._only: Window | None = None

    def find(self, sample: int, start: WindowStart) -> ShuffleWindow:
        sweep = sample // self._size
        return self._load(WindowStart(sweep, 0, sweep * self._size, sweep * self._count))

    def same_as(self, other: Sweeps) -> bool:
        return (
            isinstance(other, FileSweeps)
            and (self.forms, self.faults.keys()) == (other.forms, other.faults.keys())
            and np.array_equal(self._sizes, other._sizes)
            and np.array_equal(self._table.ids.hashes(np.uint64(0)), other._table.ids.hashes(np.uint64(0)))
        )

    def _window_samples(self) -> tuple[int | None, int | None]:
        """Return the size of a shuffle window and of the runs that it mixes, unless it holds all the data."""
        settings, chunks = self._settings, self._bundle.chunks
        if not settings.randomize or settings.window is None or chunks is None:
            return None, None
        chunk = -(-self._size // chunks)
        window = max(settings.window, chunk) if settings.window_in_samples else settings.window * chunk
        return (window, chunk if window > 16 * chunk else None) if window < self._size else (None, None)

    def _plan(self, sweep: int) -> tuple[int, Table, list[int], Ints | FramePlan]:
        """Return a sweep's table, the bounds of its windows, and its order."""
        settings, table = self._settings, self._table
        if self._bundle.varies and sweep:
            table, sizes = self._bundle.sweep(EpochSeed(settings.seed, sweep))
            if not np.array_equal(sizes, self._first_sizes):
                raise StokerError(f"sweep {sweep} differs from the first in its sequences' number or lengths")
        draw, shuffle = settings.order(sweep), settings.randomize
        records = Records(self._sizes, draw, shuffle, window_frames=self._window, block_frames=self._block)
        if not self._split:
            order, windows = records.ordered()
            return sweep, table, [0, len(order)] if windows is None else runs(windows).tolist(), order
        plan = plan_frames(records, _FRAME_STEP)
        return sweep, table, plan.window_bounds.tolist(), plan

    def _load(self, start: WindowStart) -> ShuffleWindow:
        if self._planned is None or self._planned[0] != start.sweep:
            self._planned = None  # Frees the old plan first.
            self._planned = self._plan(start.sweep)
        sweep, table, bounds, order = self._planned
        first, stop = bounds[start.window : start.window + 2]
        firsts, reads, to_fetch, samples = None, None, None, stop - first
        if isinstance(order, FramePlan):
            locate = partial(_frames_at, order, first)
            reads = self._only or Window(table, self._sizes, frames=order.decoded_frames)
            if len(bounds) == 2 and not self._bundle.varies:
                self._only = reads  # What it holds serves every sweep.
        else:
            records = order[first:stop]
            locate, firsts = partial(sequences_at, records), offsets_of(self._sizes[records])
            samples = int(firsts[-1])
            if len(bounds) > 2 and not self._settings.truncated:
                to_fetch = records
        following = (sweep + 1, 0) if stop == bounds[-1] else (sweep, start.window + 1)
        end = WindowStart(*following, start.sample + samples, start.item + stop - first)
        return ShuffleWindow(
            start,
            end,
            firsts,
            locate,
            table,
            self._load,
            reads=reads,
            to_fetch=to_fetch,
            invalid=self._invalid,
        )


def sequences_at(order: Ints, items: Ints) -> tuple[Ints, Ints | None]:
    return order[items], None


def _frames_at(plan: FramePlan, first: int, items: Ints) -> tuple[Ints, Ints | None]:
    layout = plan.lay_out(items + first, np.array([0, len(items)]))
    return layout.records, layout.starts
