"""The timeline of indexed files. Its order, decoded windows and fetching are those of `stoker.Reader`."""

import numpy as np

from stoker.cntk.bundle import Bundle, invalid_sequences
from stoker.cntk.timeline import ShuffleWindow, SourceSettings, Timeline, WindowStart
from stoker.core.arrays import Ints, offsets_of, runs
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.frames import FramePlan, plan_frames
from stoker.plan.order import Records
from stoker.reader.windows import Window
from stoker.source.table import Table

_FRAME_STEP = 1 << 12  # Windows of frames are a multiple of this.


class FileTimeline(Timeline):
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

    def same_as(self, other: Timeline) -> bool:
        return (
            isinstance(other, FileTimeline)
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
            reads = self._only or Window(table, self._sizes, frames=order.decoded_frames)
            if len(bounds) == 2 and not self._bundle.varies:
                self._only = reads  # What it holds serves every sweep.
        else:
            order = order[first:stop]
            firsts = offsets_of(self._sizes[order])
            samples = int(firsts[-1])
            if len(bounds) > 2 and not self._settings.truncated:
                to_fetch = order
        following = (sweep + 1, 0) if stop == bounds[-1] else (sweep, start.window + 1)
        end = WindowStart(*following, start.sample + samples, start.item + stop - first)
        return ShuffleWindow(
            start,
            end,
            order,
            table,
            self._load,
            firsts=firsts,
            reads=reads,
            to_fetch=to_fetch,
            invalid=self._invalid,
        )
