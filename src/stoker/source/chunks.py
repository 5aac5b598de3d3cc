"""`source.chunks`: records cut into chunks with context, on the index alone."""

import logging
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Hashes, Ints, offsets_of, spread
from stoker.core.errors import FormatError, StokerError
from stoker.core.faults import Faults
from stoker.core.seeds import EpochSeed, hashed, uniform
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.io.derived import distinct, flagged, in_portions, remembered, summary
from stoker.plan.splitting import MOST_FRAMES, Cuts, Splitter
from stoker.source.column import Column, DenseColumn, Pieces, Rearranged, ones
from stoker.source.keys import keys_of, with_own_keys
from stoker.source.picking import PickedFrames
from stoker.source.places import Places
from stoker.source.table import Table

log = logging.getLogger("stoker")


@dataclass(eq=False)
class Chunker:
    """Turns a table into its chunks; `Source.chunks` explains the options.

    What role each stream has is settled on the first table. With `sequential`, that is only part of a source.
    """

    splitter: Splitter
    _: KW_ONLY
    left: int
    right: int
    inputs: Sequence[str]
    periods: Mapping[str, int]
    weights: str | None
    tolerance: int
    jitter: bool
    sequential: bool

    def __post_init__(self) -> None:
        for name, value in {"left": self.left, "right": self.right, "tolerance": self.tolerance}.items():
            if not 0 <= operator.index(value) <= MOST_FRAMES:
                raise ValueError(f"{name}={value} must be from 0 to {MOST_FRAMES:,}")
        if any(operator.index(period) < 1 for period in self.periods.values()):
            raise ValueError(f"periods={self.periods} must all be at least 1")
        self.spans: dict[str, int] = {}  # The input frames that a frame of each stream stands for.
        self.warned = False

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        if not self.spans:
            self._settle_roles(table)
        lengths, faults = self._usable_lengths(table)
        narrowest = lazy.constant(min(self.splitter.widths), len(table))
        bad = replace(table, faults=faults).are_bad()
        lengths = lazy.rowwise(np.where, bad, narrowest, lengths)  # One chunk stands for each bad record.
        short = flagged(lazy.rowwise(np.less, lengths, narrowest))
        self._report_short(table, short, lengths)
        table = with_own_keys(table, draw)
        keys = keys_of(table, draw.key("chunks"))
        cuts = Cuts(
            *remembered(_cut, self.splitter, table.ids, lengths, keys, self.jitter), self.splitter.subsampling
        )

        records = cuts.utterances
        carried = {name: column for name, column in table.columns.items() if not column.stream.timed}
        taken = replace(table, columns=carried, faults={}).take(records)
        columns = {
            name: taken.columns[name] if name in carried else self._column(name, column, cuts)
            for name, column in table.columns.items()
        }
        if self.weights is not None:
            columns[self.weights] = _Weights(cuts)
        groups = cuts.widths
        if table.groups is not None:
            numbers = lazy.taken(lazy.positions_in(distinct(table.groups), table.groups), records)
            groups = lazy.rowwise(_scaled, numbers, groups, times=2 * MOST_FRAMES)
        return replace(
            taken,
            ids=lazy.rowwise(_chunk_ids, taken.ids, cuts.starts),
            columns=columns,
            groups=groups,
            cut=True,
            faults=dict(zip(np.searchsorted(records, list(faults)).tolist(), faults.values(), strict=True)),
            left_out=Counter(table.left_out) + Counter({"too short": len(short)}),
        )

    def _settle_roles(self, table: Table) -> None:
        if self.weights in table.columns:
            raise ValueError(
                f"weights={self.weights!r} names a new stream, but the source has one of that name"
            )
        for name in (*self.inputs, *self.periods):
            if not table.column(name).stream.timed:
                raise ValueError(f"{name!r} has no time axis; every chunk gets it whole, without being asked")
        streams = {name: stream for name, stream in table.streams.items() if stream.timed}
        for name, stream in streams.items():
            if table.columns[name].lengths is None or not (stream.is_array or stream.kind == "sparse"):
                raise ValueError(f"{name!r} cannot be cut: its lengths or shape are not known before reading")
        framed = [name for name in streams if name not in self.periods]
        if not framed or not set(self.inputs) <= set(framed):
            raise ValueError(
                f"chunks need an input with a time axis and no period; the streams are {list(streams)}"
            )
        lengths = {name: table.counted(name)[1][table.spaced()] for name in framed}
        dense = [name for name in framed if streams[name].kind == "dense"] or framed[:1]
        frames = lengths[self.inputs[0]] if self.inputs else max(map(lengths.__getitem__, dense), key=np.sum)
        factor, spans = self.splitter.subsampling, {}
        for name, counts in lengths.items():
            is_subsampled = np.abs(counts * factor - frames).sum() < np.abs(counts - frames).sum()
            spans[name] = factor if is_subsampled and name not in self.inputs else 1
        self.inputs, self.spans = self.inputs or [name for name in dense if spans[name] == 1], spans

    def _usable_lengths(self, table: Table) -> tuple[Ints, dict[int, FormatError]]:
        """Return the input frames that all streams cover, and the records that cannot be cut."""
        frames = table.counted(self.inputs[0])[1]
        usable, faults = frames, Faults(table.ids).merge(table.faults)
        for name, span in {**self.spans, **self.periods}.items():
            counts = table.counted(name)[1]
            if counts is frames and span == 1:
                continue
            periodic = name in self.periods
            wrong = lazy.rowwise(
                _disagree, frames, counts, span=span, tolerance=self.tolerance, periodic=periodic
            )
            if not periodic:
                usable = lazy.rowwise(np.minimum, usable, lazy.rowwise(_scaled, counts, times=span))
            records = replace(table, faults=faults).readable(flagged(wrong))
            faults.add(records, partial(self._explain, table, name, span, len(records)))
            if len(records) == len(table) > 0 and not self.sequential:
                raise faults[records[0]]
        return usable, faults

    def _explain(self, table: Table, name: str, span: int, count: int, record: int) -> FormatError:
        by, expected = self.inputs[0], f"one for every {span}" if span > 1 else "as many"
        frames, own = (table.counted(stream)[1][record] for stream in (by, name))
        return FormatError(
            f"{table.ids[record]!r} has {frames} frames of {by!r} and {own} of {name!r}, where chunks need "
            f"{expected}. {count:,} of {len(table):,} records differ. Check the streams and subsampling=, or "
            "allow small differences with tolerance=."
        )

    def _report_short(self, table: Table, short: Ints, lengths: Ints) -> None:
        if not len(short):
            return
        narrowest = min(self.splitter.widths)
        if len(short) == len(table) and not self.sequential:
            raise StokerError(
                f"no record is as long as a chunk of {narrowest} frames; the longest has {summary(lengths).most}"
            )
        if not self.warned:
            self.warned = True
            log.warning(
                f"{len(short):,} of {len(table):,} records are shorter than a chunk of {narrowest} frames, "
                f"such as {table.ids.take(short[:3])}. They are left out; a smaller width would keep them."
            )

    def _column(self, name: str, column: Column, cuts: Cuts) -> Column:
        records, factor = cuts.utterances, cuts.subsampling
        if name in self.periods:
            middles = lazy.rowwise(_middles, cuts.starts, cuts.widths, period=self.periods[name])
            row = _Chunked(column, records, middles, ones(len(cuts)))
            row.stream = replace(row.stream, timed=False, rate=None)
            return row
        if name in self.inputs:
            starts = lazy.rowwise(_scaled, cuts.starts, plus=-self.left)
            return _Chunked(
                column, records, starts, lazy.rowwise(_scaled, cuts.widths, plus=self.left + self.right)
            )
        span = self.spans[name]
        starts, widths = (
            lazy.rowwise(_scaled, cuts.starts, over=span),
            lazy.rowwise(_scaled, cuts.widths, over=factor),
        )
        return _Chunked(column, records, starts, widths, factor // span)


def _scaled(values: Ints, plus: Ints | int = 0, *, times: int = 1, over: int = 1) -> Ints:
    return values * times // over + plus


def _middles(starts: Ints, widths: Ints, *, period: int) -> Ints:
    return (starts + widths // 2) // period


def _chunk_ids(ids: Strings, starts: Ints) -> Strings:
    return ids.numbered("-", starts)


def _disagree(frames: Ints, counts: Ints, *, span: int, tolerance: int, periodic: bool) -> Array:
    """Tell for each record whether its `counts` are not about one for every `span` of its `frames`."""
    slack = tolerance + periodic
    wrong: Array = (counts < frames // span - slack) | (counts > -(-frames // span) + slack)
    wrong |= (counts == 0) & (frames > 0) & periodic
    return wrong


def _cut(
    splitter: Splitter, ids: Strings, lengths: Ints, keys: Hashes, jitter: bool
) -> tuple[Ints, Ints, Ints]:
    """Return the record, the start and the width of each chunk."""

    def cut_some(span: slice) -> tuple[Ints, Ints, Ints]:
        choices, own = splitter.choices(lengths[span]), keys[span]
        # A record has the same widths whatever the seed and epoch, so that epochs are equally long.
        picks = ids[span].hashes(EpochSeed().key("widths")) % np.maximum(choices.counts, 1).astype(np.uint64)
        cuts = splitter.cut(choices, picks.astype(np.int64), own % 2 == 0, own).distinct()
        cuts = _moved(cuts, choices.lengths, own) if jitter else cuts
        return cuts.utterances + span.start, cuts.starts, cuts.widths

    records, starts, widths = zip(*in_portions(cut_some, len(ids)), strict=True)
    return np.concatenate(records), np.concatenate(starts), np.concatenate(widths)


def _moved(cuts: Cuts, lengths: Ints, keys: Hashes) -> Cuts:
    """Move each chunk at random: up to the edges of its record, and halfway to where its neighbours are."""
    records, step, ends = cuts.utterances, cuts.subsampling, cuts.starts + cuts.widths
    back, on = cuts.starts // step, np.maximum(lengths[records] - ends, 0) // step
    pairs = np.flatnonzero(records[:-1] == records[1:])
    distances = np.minimum(np.diff(cuts.starts), np.diff(ends))[pairs] // step
    on[pairs] = np.minimum(on[pairs], distances // 2).clip(0)
    back[pairs + 1] = np.minimum(back[pairs + 1], (distances - 1) // 2).clip(0)
    draws = uniform(keys[records] ^ hashed(EpochSeed().key("jitter"), cuts.starts), 1)[:, 0]
    return replace(cuts, starts=cuts.starts + ((draws * (back + on + 1)).astype(np.int64) - back) * step)


class _Chunked(Rearranged, PickedFrames):
    """Frame `j` of chunk `i` is frame `starts[i] + j * step` of `records[i]`, or the nearest that it has."""

    records: Ints

    def __init__(self, base: Column, records: Ints, starts: Ints, lengths: Ints, step: int = 1) -> None:
        assert base.lengths is not None
        self.base, self.records, self.starts, self.lengths, self.step = base, records, starts, lengths, step
        self.stream = replace(base.stream, rate=base.stream.rate and base.stream.rate / step)
        self.sliceable, self.sizes = base.sliceable, base.lengths

    def places(self) -> Places | None:
        if (places := super().places()) is None:
            return None
        return replace(places, sizes=lazy.rowwise(_share_of, places.sizes, self.records, every=self.records))

    def picks(self, pieces: Pieces) -> tuple[Ints, Ints]:
        records, counts = self.in_base(pieces.records), pieces.counts
        frames = np.repeat(self.starts[pieces.records], counts) + spread(pieces.starts, counts) * self.step
        return records, frames.clip(0, np.repeat(self.sizes[records] - 1, counts))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if self.step > 1:
            super().fill(pieces, out, at)
            return
        # The frames inside a record go straight to their place, and its edges are repeated: 2.5 times as fast.
        records, firsts = self.in_base(pieces.records), self.starts[pieces.records] + pieces.starts
        last = self.sizes[records] - 1
        low = np.minimum(np.maximum(firsts, 0), last)
        high = np.minimum(np.maximum(firsts + pieces.counts - 1, low), last)
        inside = (high + 1 - low) * (pieces.counts > 0)
        missing = pieces.counts - inside
        before = np.minimum(np.maximum(low - firsts, 0), missing)
        begins = at + before
        self.base.fill(Pieces(records, low, inside, pieces.memo), out, begins)
        if missing.any():
            ends, after = begins + inside, missing - before
            out[spread(at, before)] = out[np.repeat(begins, before)]
            out[spread(ends, after)] = out[np.repeat(ends - 1, after)]


def _share_of(sizes: Array, records: Ints, *, every: Ints) -> Ints:
    """The chunks of a record share its bytes. `every` has the record of every chunk."""
    if not len(records):
        return sizes
    near = every[np.searchsorted(every, records.min()) : np.searchsorted(every, records.max(), "right")]
    shares: Ints = sizes // (np.searchsorted(near, records, "right") - np.searchsorted(near, records))
    return shares


class _Weights(DenseColumn):
    """One over the number of chunks that hold each output frame."""

    sliceable = True

    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.stream = cuts, Stream("dense")
        self.lengths = lazy.rowwise(_scaled, cuts.widths, over=cuts.subsampling)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        firsts = offsets_of(Pieces.whole(self, pieces.records, pieces.memo).counts)[:-1] + pieces.starts
        weights = self.cuts.weights(np.array(pieces.records, np.int64))
        out[spread(at, pieces.counts)] = weights[spread(firsts, pieces.counts)]
