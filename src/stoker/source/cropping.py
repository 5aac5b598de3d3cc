"""Keeping some frames of each record, in all streams that run alongside: `random_crop` and `select_frames`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.checks import check_choice, check_count
from stoker.core.errors import ChangedFileError, FormatError, StokerError
from stoker.core.faults import Faults
from stoker.core.seeds import EpochSeed, uniform
from stoker.core.strings import Strings
from stoker.source.alignment import Alignment, Streams, names_in
from stoker.source.column import Column, Pieces, RecordError
from stoker.source.keys import with_own_keys
from stoker.source.picking import PickedFrames
from stoker.source.places import Need
from stoker.source.portions import Portion, portions_of
from stoker.source.table import Table
from stoker.source.traits import Varies
from stoker.source.transform import Scope

log = logging.getLogger("stoker")

Short = Literal["pad", "repeat", "keep"]

# A minute of audio. Fetching more than this in vain is slower than another request.
_MOST_UNREAD_BYTES = 1 << 22


@dataclass(eq=False)
class Cropper:
    """Turns a table into a random window of each record. `Source.random_crop` explains the options."""

    frames: int | None
    seconds: float | None
    _: KW_ONLY
    short: Short
    by: str | None
    streams: Streams

    def __post_init__(self) -> None:
        if (self.frames is None) == (self.seconds is None):
            raise ValueError("give the size of the crop either in frames or in seconds")
        if self.frames is not None:
            check_count("frames", self.frames, 1)
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise ValueError(f"seconds={self.seconds} must be above 0")
        check_choice("short", self.short, ("pad", "repeat", "keep"))
        self._alignment: Alignment | None = None

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if self._alignment is None:
            by = table.counted(self.by or next(iter(names_in(self.streams)), None))[0]
            self._alignment = Alignment(table, by, self.streams)
        ratios, frames = self._alignment.ratios, self._frames(table, self._alignment.by)
        # An offset is a number of strides, each of which is a whole number of frames in every stream.
        stride = math.lcm(*(ratio.denominator for ratio in ratios.values()))
        spans = {}
        for name, ratio in ratios.items():
            widths = lazy.rowwise(_rounded, frames, factor=float(ratio), least=1)
            spans[name] = _CropSpan(table.counted(name)[1], widths, int(stride * ratio))
        table = with_own_keys(table, draw)
        offsets = _CropOffsets(Scope(table, "crop", draw), list(spans.values()))
        cropped = {
            name: _Cropped(table.columns[name], span, offsets, self.short) for name, span in spans.items()
        }
        faults = self._alignment.faults(table)
        return replace(table, columns={**table.columns, **cropped}, faults=faults, steps=table.steps + 1)

    def _frames(self, table: Table, by: str) -> Array:
        """Return the size of the crop in each record."""
        if self.seconds is None:
            return lazy.constant(self.frames, len(table))
        if (rates := table.rates(by)) is None:
            raise ValueError(f"the frame rate of {by!r} is not known, so give the size of the crop in frames")
        return lazy.rowwise(_rounded, rates, factor=self.seconds, least=0)


def _rounded(values: Array, *, factor: float, least: int) -> Ints:
    rounded: Ints = np.maximum(np.rint(values * factor), least).astype(np.int64)
    return rounded


class _CropSpan(NamedTuple):
    """In one stream: the frames of each record, those of its crop, and those of a stride."""

    sizes: Ints
    widths: Ints
    stride: int


@dataclass(frozen=True, eq=False)
class _CropOffsets:
    """Draws the strides before each record's crop. That waits for the read, so a rank draws only its own."""

    scope: Scope
    spans: Sequence[_CropSpan]

    def __call__(self, records: Ints) -> Ints:
        room = np.min(
            [(sizes[records] - widths[records]) // stride for sizes, widths, stride in self.spans], axis=0
        )
        offsets: Ints = (uniform(self.scope.keys(records), 1)[:, 0] * (room.clip(0) + 1)).astype(np.int64)
        return offsets


class _Cropped(PickedFrames):
    """A window of each record of `base`. Past the record's end come padding or repeats."""

    def __init__(self, base: Column, span: _CropSpan, offsets: _CropOffsets, short: Short) -> None:
        self.base, self.stream, self.sliceable = base, base.stream, base.sliceable
        self.sizes, self.stride = span.sizes, span.stride
        self.offsets, self.repeat = offsets, short == "repeat"
        self.lengths = lazy.rowwise(np.minimum, span.widths, span.sizes) if short == "keep" else span.widths

    def _firsts(self, pieces: Pieces) -> Ints:
        return self.offsets(pieces.records) * self.stride + pieces.starts

    def picks(self, pieces: Pieces) -> tuple[Ints, Ints]:
        frames = spread(self._firsts(pieces), pieces.counts)
        sizes = np.repeat(self.sizes[pieces.records], pieces.counts)
        frames = frames % sizes.clip(1) if self.repeat else frames
        return pieces.records, np.where(frames < sizes, frames, -1)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        sizes, firsts = self.sizes[pieces.records], self._firsts(pieces)
        inside, at = (sizes - firsts).clip(0, pieces.counts), at[: len(sizes)]
        repeated = (inside < pieces.counts) & (sizes > 0) & self.repeat
        if repeated.any():
            super().fill(pieces.take(repeated), out, at[repeated])
        if (rest := ~repeated).any():  # These go straight to their place: for audio, over 30 times as fast.
            spans = Pieces(pieces.records, np.minimum(firsts, sizes), inside, pieces.memo)
            self.base.fill(spans.take(rest), out, at[rest])
            out[spread(at + inside, (pieces.counts - inside) * rest)] = self.stream.padding

    def needs(self, records: Ints) -> list[Need]:
        assert self.lengths is not None
        unread = (self.sizes[records] - self.lengths[records]) * self.stream.frame_bytes
        return self.base.needs(records[unread <= _MOST_UNREAD_BYTES])


class FrameSelector:
    """Turns a table into the frames at which stream `by` is not 0. `Source.select_frames` explains more."""

    def __init__(self, by: str, streams: Streams, *, base: Varies) -> None:
        # What is random before this may have made `by`. Then it is counted in every epoch.
        self.varies = (
            Varies.LENGTHS | Varies.RECORDS if base & (Varies.VALUES | Varies.LENGTHS) else Varies.NOTHING
        )
        self.by, self.streams = by, streams
        self._alignment: Alignment | None = None
        self._last: tuple[Column, Strings, Ints, Faults] | None = None

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        voiced = table.column(self.by)
        if self._alignment is None:
            self._alignment = self._align(table)
        if (
            (last := self._last) is None
            or last[1] is not table.ids
            or (self.varies and last[0] is not voiced)
        ):
            last = voiced, table.ids, *self._count(table, self._alignment.faults(table, exactly=True))
        _, _, counts, faults = last
        silent = np.setdiff1d(np.flatnonzero(counts == 0), list(faults))
        if len(silent) and self._last is None:
            log.warning(
                "%d records have no voiced frames, such as %s.", len(silent), table.ids.take(silent[:3])
            )
        self._last = last
        columns = {name: column for name, column in table.columns.items() if name != self.by}
        for name in self._alignment.ratios.keys() - {self.by}:
            columns[name] = _Voiced(columns[name], voiced, counts)
        table = replace(table, columns=columns, faults=faults)
        return (
            table.take(np.delete(np.arange(len(table)), silent), "no voiced frames") if len(silent) else table
        )

    def _align(self, table: Table) -> Alignment:
        stream = table.columns[self.by].stream
        if not (stream.timed and stream.is_array and math.prod(stream.frame_shape) == 1):
            raise ValueError(f"{self.by!r} must hold one number for each frame, but is {stream}")
        alignment = Alignment(table, self.by, self.streams)
        if other := [name for name, ratio in alignment.ratios.items() if ratio != 1]:
            raise ValueError(
                f"{other[0]!r} has another frame rate than {self.by!r}. Select frames of features made at its rate, "
                "or name the streams to select from with streams=."
            )
        if len(alignment.ratios) < 2:
            raise StokerError(f"no other stream has as many frames as {self.by!r}; they are {table.streams}")
        return alignment

    def _count(self, table: Table, faults: Faults) -> tuple[Ints, Faults]:
        counts, alone = np.zeros(len(table), np.int64), replace(table.select([self.by]), faults=faults)
        waiting = list(portions_of(alone, alone.readable()))
        while waiting:
            portion = waiting.pop()
            try:
                frames, sizes = portion.frames(self.by)
            except ChangedFileError:
                raise
            except FormatError as error:
                if len(portion) == 1:
                    faults.merge({int(portion.records[0]): error})
                else:
                    waiting += [Portion(alone, half) for half in np.array_split(portion.records, 2)]
                continue
            if portion.memo.drew and not self.varies:
                raise ValueError(
                    f"{self.by!r} comes from a function that draws random numbers, so it cannot be counted"
                )
            counts[portion.records] = np.diff(offsets_of(frames.ravel() != 0)[offsets_of(sizes)])
        return counts, faults


class _Voiced(PickedFrames):
    """The frames of `base` at which `voiced` is not 0."""

    def __init__(self, base: Column, voiced: Column, lengths: Ints) -> None:
        self.base, self.voiced, self.stream, self.lengths = base, voiced, base.stream, lengths

    def picks(self, pieces: Pieces) -> tuple[Ints, Ints]:
        flags, bounds = Pieces.whole(self.voiced, pieces.records, pieces.memo).gather(self.voiced)
        frames = np.flatnonzero(flags.ravel())
        firsts = np.searchsorted(frames, bounds)
        assert self.lengths is not None
        if (np.diff(firsts) != self.lengths[pieces.records]).any():
            raise RecordError("its voiced frames are no longer those that were counted.")
        chosen = frames[spread(firsts[:-1] + pieces.starts, pieces.counts)]
        return pieces.records, chosen - np.repeat(bounds[:-1], pieces.counts)

    def needs(self, records: Ints) -> list[Need]:
        return [*self.base.needs(records), *self.voiced.needs(records)]
