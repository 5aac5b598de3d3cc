"""The legs of a timeline over indexed files, and what each is read from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stoker.cntk.bundle import Bundle, invalid_sequences
from stoker.cntk.minibatch import Form
from stoker.cntk.timeline import (
    Cursor,
    Items,
    Leg,
    Limit,
    Mark,
    SequenceItems,
    frame_windows,
    seek,
    sequence_windows,
)
from stoker.core.arrays import Ints
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.frames import plan_frames
from stoker.plan.order import Records
from stoker.reader.packing import Packed
from stoker.reader.windows import Window
from stoker.source.table import Table

_FRAME_STEP = 1 << 12  # Windows of frames are a multiple of this.


@dataclass(frozen=True)
class Settings:
    """The options of a reader, whether they come from Python or from a config."""

    limit: Limit = Limit()  # noqa: RUF009 - a tuple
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


@dataclass(eq=False)
class Shelf:
    """What the records of one leg are read from."""

    table: Table
    sizes: Ints
    window: Window | None = None
    _samples_left = 0

    @cached_property
    def _longest(self) -> int:
        return int(self.sizes.max())

    def window_for_pieces(self, samples: int, slots: int) -> Window:
        """Return a window that keeps whole records decoded for as long as slots may be in them."""
        if self.window is None or self._samples_left <= 0:
            self.window, self._samples_left = Window(self.table, self.sizes, hold=True), self._longest * slots
        self._samples_left -= samples
        return self.window


class Sweeps(ABC):
    """A timeline with its data."""

    forms: Mapping[str, Form]
    faults: Mapping[int, FormatError]  # The sequences known to be invalid from the start.
    needs_marks = False  # Whether finding a position without its leg's mark means reading all before it.

    @abstractmethod
    def find(self, position: int, mark: Mark | None = None) -> Cursor:
        """Return the place of a position. `mark` is that of its leg, if `needs_marks`."""

    def same_as(self, other: "Sweeps") -> bool:
        """Tell whether the sequences are known to be those of another timeline."""
        return False

    def close(self) -> None:  # noqa: B027 - most have nothing to stop
        """Stop reading ahead."""


class FileSweeps(Sweeps):
    """Every sweep has the same size, so a position alone tells the place."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._bundle, self._settings, self.forms = bundle, settings, bundle.forms
        self._table, self._first_sizes = bundle.sweep(EpochSeed(settings.seed))
        self.faults = invalid_sequences(
            self._table, frame_mode=settings.frame_mode, truncated=settings.truncated
        )
        timed = [name for name, stream in self._table.streams.items() if stream.timed]
        self._split = timed[0] if settings.frame_mode and timed else None
        self._sizes, empty = self._first_sizes, np.zeros(0, np.int64)
        if self._split or settings.truncated:
            lengths = self._table.counted(self._split)[1]
            self._sizes, empty = np.maximum(lengths, 1), np.flatnonzero(lengths == 0)
        invalid = np.union1d(list(self.faults), empty).astype(np.int64)
        if len(invalid) == len(self._table):
            raise next(iter(self.faults.values()), StokerError("the sequences have no samples"))
        self._invalid = invalid if len(invalid) else None
        self._size = int(self._sizes.sum())
        self._count = self._size if self._split else len(self._table)
        self._window, self._block = self._window_samples()
        self._planned: tuple[int, Table, list[Items], bool] | None = None
        self._only: Shelf | None = None

    def find(self, position: int, mark: Mark | None = None) -> Cursor:
        sweep = position // self._size
        return seek(self._load(Mark(sweep, 0, sweep * self._size, sweep * self._count)), position)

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

    def _plan(self, sweep: int) -> tuple[int, Table, list[Items], bool]:
        settings, table = self._settings, self._table
        if self._bundle.varies and sweep:
            table, sizes = self._bundle.sweep(EpochSeed(settings.seed, sweep))
            if not np.array_equal(sizes, self._first_sizes):
                raise StokerError(
                    f"the sequences of sweep {sweep} differ in number or length from the first's"
                )
        records = Records(
            self._sizes,
            settings.order(sweep),
            settings.randomize,
            window_frames=self._window,
            block_frames=self._block,
        )
        if not self._split:
            return sweep, table, list(sequence_windows(records)), False
        plan = plan_frames(records, _FRAME_STEP)
        return (
            sweep,
            table,
            list(frame_windows(plan)),
            Packed(table, self._split, records, plan, {}).holds_everything,
        )

    def _load(self, mark: Mark) -> Leg:
        if self._planned is None or self._planned[0] != mark.sweep:
            self._planned = None  # Frees the old plan first.
            self._planned = self._plan(mark.sweep)
        _, table, windows, everything = self._planned
        items = windows[mark.window]
        shelf = self._only or Shelf(table, self._sizes)
        if not isinstance(items, SequenceItems):
            shelf.window = shelf.window or Window(table, self._sizes, hold=True, everything=everything)
        elif len(windows) > 1 and not self._settings.truncated:
            shelf.window = Window(table, self._sizes, records=np.sort(items.order))
        if len(windows) == 1 and not self._bundle.varies:
            self._only = shelf  # What it holds serves every sweep.
        return Leg(mark, items, mark.window == len(windows) - 1, shelf, self._load, self._invalid)
